"""The last step of `fit`: the head's scales, the risk and the thresholds, set on held-out rows.

It needs no training row, so `update` runs it on a loaded estimator too.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.stats import betabinom
from torch import Tensor

from ..data.batch import Batch
from ..data.rows import Rows
from ..fitting.context import HeldOut, folds_of
from ..fitting.diagnostics import error_count, usual_error
from ..fitting.positions import all_are_familiar, no_positions_error, small_batches
from ..fitting.reference import held_columns, reference_of
from ..fitting.risk import fit_risk
from ..fitting.row_score import fit_row_score
from ..fitting.sketch import fit_sketch
from ..fitting.threshold import alarm_threshold, tie_margin
from ..models.activations import Activations
from ..runtime import draws
from ..runtime.arrays import Arrays, joined
from ..tasks.answers import sampled_predictions
from ..tasks.labels import UNLABELLED
from .predictor import Predictor

JUDGED_POSITIONS = 2**20  # that set the positions' threshold
JUDGED_PREDICTIONS = 2**16  # that fit the risk
CHECKED_ROWS, BY_CHANCE = 100, 0.01  # the training rows that test the rows' threshold, and the test's level


def calibrated(predictor: Predictor, held_out: HeldOut, false_alarm_rate: float) -> Predictor:
    """A predictor whose head and thresholds suit `held_out`."""
    if predictor.one_pass:
        held_out, method = held_out.seen_by(predictor.observed), predictor.method
        with torch.no_grad():
            head = predictor.head.calibrated(held_out, false_alarm_rate)
        predictor = predictor.replaced(method=method.replaced(head=head.to(held_out.network.device).eval()))  # type: ignore[operator]
    return thresholded(predictor, held_out, false_alarm_rate)


def thresholded(predictor: Predictor, held_out: HeldOut, false_alarm_rate: float) -> Predictor:
    """`calibrated`, with the head left as it is. Decisions and updates are cleared: they held for other scores."""
    rate, judged = float(false_alarm_rate), held_out.validated and held_out.rows.labelled
    cleared = dict.fromkeys(("row_score", "risk_model", "conformal", "abstention", "correction"))
    blank = predictor.replaced(**cleared, false_alarm_rate=rate, threshold=0.0)
    columns, points, predictions, position_scores = (
        [],
        [],
        [],
        _PositionScores(len(held_out.rows), all_are_familiar(predictor.network)),
    )
    for judge, batch, maps in _judges(blank, held_out):
        outputs = judge.outputs(batch, maps)
        columns.append(
            held_columns(outputs) | ({"groups": batch.extra["groups"].numpy()} if "groups" in batch.extra else {})
        )
        points.append(blank.place(batch, maps))
        position_scores.add(outputs)
        if judged and "y" in outputs:
            values: Arrays = {name: outputs[name] for name in ("risk", "rival") if name in outputs}
            predictions.append(sampled_predictions(outputs, values, JUDGED_PREDICTIONS // len(held_out.rows), True))
    held, fitted, tie = joined(columns), dict[str, Any](), tie_margin(predictor.observed)
    if predictor.network.task.layout.has_positions:
        fitted, held["signals"][:, 0] = position_scores.pooled(rate, tie)
    units = held.pop("groups", None)
    earlier, located = predictor.correction, torch.cat(points)
    sketch = earlier.sketch if earlier else fit_sketch(located, predictor.network)
    held |= {} if sketch is None else {"sketches": sketch.rounded(located, earlier is None).numpy()}
    reference = reference_of(held, predictor.head.cause_names, held_out.validated, sketch)
    new = blank.replaced(
        **fitted,
        threshold=alarm_threshold(held["signals"][:, 0], rate, not held_out.validated, tie, units),
        risk_model=fit_risk(joined(predictions)) if judged else predictor.risk_model,
        held_out_errors=error_count(held["outcomes"], usual_error(reference)) if held_out.validated else None,
        reference=reference.to(predictor.network.device),
    )
    return (
        _covering(new, held_out.training, len(held_out.rows))
        if fitted and held_out.validated and len(held_out.training)
        else new
    )


def _judges(predictor: Predictor, held_out: HeldOut) -> Iterator[tuple[Predictor, Batch, Activations]]:
    """The held-out rows, each with a predictor that was not fitted on it."""
    method: Any = predictor.method
    heads = (predictor.head.cross_fitted(fold, held_out, predictor.false_alarm_rate) for fold in held_out.fold_heads)
    judges = [predictor.replaced(method=method.replaced(head=head.eval())) for head in heads]
    for batch, maps in held_out.seen_by(predictor.observed).maps():
        if not judges:
            yield predictor, batch, maps
        for fold, judge in enumerate(judges):
            if (own := folds_of(batch) == fold).any():
                yield judge, batch.take(own), maps.take(own)


class _PositionScores:
    """Those of the held-out rows. A row is judged on all its real positions, and a position only if it is familiar."""

    def __init__(self, rows: int, all_familiar: bool) -> None:
        self.rows, self.all_familiar = rows, all_familiar
        self.maps: list[tuple[Tensor, Tensor]] = []
        self.familiar: list[Tensor] = []

    def add(self, outputs: Arrays) -> None:
        if "mask" not in outputs:
            return
        scores, mask = torch.tensor(outputs["position_score"]), outputs["mask"]
        self.maps.append((scores, torch.tensor(mask)))
        labelled = (
            (outputs["y"] != UNLABELLED).reshape(*mask.shape, -1).any(-1)
            if "y" in outputs and not self.all_familiar
            else mask
        )
        values, share = scores[torch.tensor(labelled)], JUDGED_POSITIONS / self.rows / mask[0].size
        self.familiar.append(values if share >= 1 else values[draws.rand(len(values)) < share])

    def pooled(self, rate: float, tie: float) -> tuple[dict[str, Any], np.ndarray]:
        """The predictor's fields for positions, and the score of each row."""
        if not len(values := torch.cat(self.familiar)):
            raise no_positions_error("held-out")
        row_score = fit_row_score(self.maps, values, logarithm=bool(values.min() >= 0))
        # What is uncertain is the rows drawn, however many positions each has
        level = float(np.quantile(values, 1 - rate * max(1 - 1 / self.rows, 0.9), method="higher"))
        fields = {"row_score": row_score, "position_threshold": level + tie * abs(level)}
        return fields, torch.cat([row_score(*pair) for pair in self.maps]).numpy()


def _covering(predictor: Predictor, training: Rows, held: int) -> Predictor:
    """With the rows' threshold raised to that of these training rows, if clearly too many of them pass it.

    Validation rows from one video or one document are nearly one row, and their scores hardly vary.
    """
    rate, batches = predictor.false_alarm_rate, small_batches(predictor.network, training.sample(CHECKED_ROWS))
    scores = predictor.collected(batches, ["score"])["score"]
    flagged = int((scores > predictor.threshold).sum())
    over = min(2 * rate * (held + 1), held)  # so many of the `held` rows over the threshold would give twice the rate
    if betabinom.sf(flagged - 1, len(scores), over, held + 1 - over) > BY_CHANCE:
        return predictor
    warnings.warn(
        f"The threshold from the validation rows flagged {flagged} of {len(scores)} training rows, so they are "
        "less varied than those, as the frames of one video are. The training rows set the threshold of is_ood "
        "instead, and false alarms may still run high. Pass validation rows from many sources.",
        stacklevel=3,
    )
    return predictor.replaced(threshold=max(predictor.threshold, alarm_threshold(scores, rate)))
