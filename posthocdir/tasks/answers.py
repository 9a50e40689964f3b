"""A task's answers as arrays: joined over batches of different sizes, and reduced to a few numbers for each row."""

import numpy as np

from ..runtime import draws
from ..runtime.arrays import Arrays, row_means, spread_over
from .labels import UNLABELLED
from .likelihoods import Categorical


def padding_of(name: str, classes: int) -> float:
    """What a field holds where there is no position."""
    return {"probs": 1 / classes, "own_probs": 1 / classes, "alpha": 1.0, "y": UNLABELLED, "abstains": 1}.get(name, 0)


def padded_together(parts: list[Arrays], classes: int) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name, first in parts[0].items():
        shapes = np.array([part[name].shape for part in parts])
        if (shapes[:, 1:] == shapes[0, 1:]).all():
            joined[name] = np.concatenate([part[name] for part in parts])
            continue
        joined[name] = np.full((shapes[:, 0].sum(), *shapes.max(0)[1:]), padding_of(name, classes), first.dtype)
        for part, shape, end in zip(parts, shapes, shapes[:, 0].cumsum(), strict=True):
            joined[name][(slice(end - shape[0], end), *map(slice, shape[1:]))] = part[name]
    return joined


def share_right(predicted: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of each row's labelled predictions, or −1 where it has none."""
    known = y != UNLABELLED
    return np.where(known.reshape(len(y), -1).any(1), row_means(predicted == y, known), -1).astype(np.float32)


def row_summary(
    likelihood: Categorical, probs: np.ndarray, predicted: np.ndarray, total: np.ndarray, mask: np.ndarray | None
) -> Arrays:
    """Each row's mean "probs", "total" and "confidence", and as its "label" the output with the most probability."""
    confidence = np.take_along_axis(likelihood.by_class(probs), predicted[..., None].astype(int), -1)[..., 0]
    means = probs if mask is None else np.stack([row_means(p, mask) for p in np.moveaxis(probs, -1, 0)], 1)
    found = {"probs": means, "total": row_means(total, mask), "confidence": row_means(confidence, mask)}
    label = predicted if predicted.ndim == 1 else means.argmax(1)
    return {name: values.astype(np.float32) for name, values in found.items()} | {"label": label}


def sampled_predictions(outputs: Arrays, values: Arrays, most: int, labelled: bool) -> Arrays:
    """`values` of at most `most` random predictions of each row, flat, with their "row" and whether they are "right".

    Padding is left out and, if `labelled`, so is a prediction without a label. Each value is shaped as "label" is, or
    lacks some of its last axes.
    """
    label = outputs["label"]
    y = outputs["y"] if "y" in outputs else np.full(label.shape, UNLABELLED)
    used = y != UNLABELLED if labelled else spread_over(outputs.get("mask", np.ones(len(y), bool)), label)
    used, most = np.broadcast_to(used, label.shape).reshape(len(y), -1), max(most, 1)
    if used.shape[1] > most:
        keys = np.where(used, draws.rand(used.shape).numpy(), 2)
        used = used & (keys <= np.partition(keys, most - 1, 1)[:, most - 1, None])
    row, index = used.nonzero()
    values = {**values, "right": label == y}
    flat = {name: np.broadcast_to(spread_over(x, label), label.shape).reshape(used.shape) for name, x in values.items()}
    return {name: x[row, index] for name, x in flat.items()} | {"row": row}
