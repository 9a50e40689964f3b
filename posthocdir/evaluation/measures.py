"""The measures of uncertainty that can be asked for by name."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..dirichlet import differential_entropy
from ..results import Uncertainty
from ..runtime.arguments import check_choice
from ..runtime.arrays import row_means, spread_over
from ..tasks.likelihoods import likelihood_of

MEASURES = ("score", "risk", "total", "aleatoric", "epistemic", "max_probability", "differential_entropy", "precision")
FIELD_OF = {"max_probability": "probs", "differential_entropy": "alpha", "precision": "alpha"}  # for the others, itself


def defined_measures(result: Uncertainty) -> list[str]:
    return [name for name in MEASURES if getattr(result, FIELD_OF.get(name, name)) is not None]


def measure_of(result: Uncertainty, name: str | None = None) -> np.ndarray:
    """One value per row, signed so that higher is more uncertain.

    Parameters
    ----------
    result : Uncertainty
    name : str or None
        "score" (or None), "risk", "total", "aleatoric", "epistemic", "max_probability" (−max p), or, for a
        Dirichlet, "differential_entropy" and "precision" (−α₀).

    Returns
    -------
    ndarray of shape (rows,)
        With a ``task``, every measure but "score" is the mean over the row.
    """
    name = "score" if name is None else name
    check_choice(name, "measure", MEASURES)
    if name == "score":
        return result.score
    values = prediction_measure(result, name)
    return values if values.ndim == 1 else row_means(values, result.mask)


def prediction_measure(result: Uncertainty, name: str) -> np.ndarray:
    """`measure_of` for each prediction, shaped as ``label`` is."""
    fields = {FIELD_OF.get(name, name), *(("label", "position_score") if name == "score" else ())}
    values = {field: np.asarray(x) for field in fields if (x := getattr(result, field)) is not None}
    if name == "max_probability":
        values["probs"] = likelihood_of(result.probs, result.label).by_class(values["probs"])
    if name == "score":
        values["label"] = np.zeros(result.label.shape, bool)  # only its shape counts
    return measured({field: torch.tensor(x) for field, x in values.items()}, name).numpy()


def measured(outputs: Mapping[str, Tensor], name: str) -> Tensor:
    """A measure of each prediction, from tensors arranged as `Uncertainty` is, with every class in "probs"."""
    if (field := FIELD_OF.get(name, name)) not in outputs:
        raise ValueError(f"This method does not define {name!r}. Pass measure='score' or 'total'.")
    values = outputs[field]
    if name == "score":
        return spread_over(outputs.get("position_score", values), outputs["label"]).expand_as(outputs["label"])
    if name == "max_probability":
        return -values.amax(-1)
    if name == "differential_entropy":
        return differential_entropy(values)
    return -values.sum(-1) if name == "precision" else values
