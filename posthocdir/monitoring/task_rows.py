"""A row of pixels, tokens or labels as one item of a stream, since its places are not independent."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..results import Uncertainty, origin_of, with_origin
from ..runtime.arrays import Arrays, joined
from ..tasks.answers import padded_together, row_summary, share_right, task_of
from ..tasks.labels import UNLABELLED
from .rows import summarise


def _predicted(result: Uncertainty, classes: np.ndarray) -> np.ndarray:
    return task_of(result).likelihood.encode(result.label, classes, ()).numpy()


def summarise_places(result: Uncertainty, classes: np.ndarray, width: int) -> Arrays:
    """What `summarise` keeps, of each row's means."""
    likelihood = task_of(result).likelihood
    means = row_summary(likelihood, result.probs, _predicted(result, classes), result.total, result.mask)
    by_row = replace(result, label=means["label"], probs=means["probs"], total=means["total"])
    if origin := origin_of(result):
        by_row = with_origin(by_row, *vars(origin).values())
    rows = summarise(by_row, means["label"], width, updated=False)
    return rows | {"confidence": means["confidence"], "outcomes": rows["outcomes"].astype(np.float32)}


def judged_places(results: list[Uncertainty], classes: np.ndarray, width: int, y: Any) -> tuple[Arrays, np.ndarray]:
    """The summaries of all `results`, and the share of each row that is right by the labels `y`."""
    layout, likelihood = (task := task_of(results[0])).layout, task.likelihood
    parts = [
        {
            "label": _predicted(part, classes),
            "mask": np.ones(part.label.shape, bool) if part.mask is None else part.mask,
        }
        for part in results
    ]
    whole, labels = padded_together(parts, len(classes)), likelihood.encode(y, classes, layout.void)
    if len(labels) != (count := len(whole["label"])):
        raise ValueError(f"x has {count} rows but y has {len(labels)}. Pass the labels of each row.")
    truth = layout.aligned(labels, torch.empty(count, len(classes), *whole["label"].shape[1:], device="meta")).numpy()
    rows = joined([summarise_places(part, classes, width) for part in results])
    return rows, share_right(whole["label"], np.where(whole["mask"], truth, UNLABELLED))
