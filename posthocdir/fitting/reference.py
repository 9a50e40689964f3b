"""What a fit keeps of its held-out rows, so that a monitor and an update need no data."""

import hashlib

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor

from ..runtime.arrays import Arrays
from ..runtime.fitted import FittedModule
from ..tasks.answers import row_summary, share_right
from ..tasks.labels import UNLABELLED
from ..tasks.likelihoods import likelihood_of
from .sketch import Sketch

WRONG, RIGHT, UNKNOWN = 0, 1, -1
MOST_WATCHED = 32  # classes; past that their probabilities are no signals
PROBABILITY = "class {} probability"


class Reference(FittedModule):
    """A few numbers for each row, in the order of their scores."""

    names: list[str]  # of the signals: "score", "total", any causes, and any classes' probabilities
    signals: Tensor  # (rows, signals); the score is the method's own, before any update's term
    confidence: Tensor  # (rows,), the predicted class's probability
    predicted: Tensor  # (rows,)
    outcomes: Tensor  # (rows,): `WRONG`, `RIGHT` or `UNKNOWN`; for a task, the share of the row that is right
    labels: Tensor | None  # (rows,): the true class or `UNLABELLED`, as all are for a task; None in older files
    validated: bool  # whether the rows were given as ones that the model has not seen
    mark: str  # tells the answers of one calibration from those of another
    sketch: Sketch | None  # None where the rows were too few
    sketches: Tensor | None  # (rows, rank)


def _watched_probabilities(probs: np.ndarray) -> np.ndarray:
    """Their logarithms, which move under a mild shift before any prediction does."""
    return np.log(probs[:, : MOST_WATCHED * (probs.shape[1] <= MOST_WATCHED)] + 1e-30).astype(np.float32)


def unadjusted(outputs: Arrays) -> Arrays:
    """The "probs", "total" and "label" of `outputs` before any prior or costs, which come later than a reference."""
    probs, label = outputs.get("own_probs", outputs["probs"]), outputs["label"]
    if label.ndim > 1 and "own_probs" not in outputs:
        return outputs
    by_class = likelihood_of(probs, label).by_class(probs)
    likeliest = np.take_along_axis(by_class, label[..., None], -1)[..., 0] >= by_class.max(-1)
    total = entr(by_class).sum(-1) if "own_probs" in outputs else outputs["total"]
    return outputs | {"probs": probs, "total": total, "label": np.where(likeliest, label, by_class.argmax(-1))}


def row_means_of(outputs: Arrays) -> Arrays:
    """`row_summary` of a predictor's outputs. A row of padding alone has a confidence of 0."""
    probs, label = outputs["probs"], outputs["label"]
    return row_summary(likelihood_of(probs, label), probs, label, outputs["total"], outputs.get("mask"))


def signals_of(outputs: Arrays, means: Arrays) -> np.ndarray:
    """The score, the entropy, any causes and any classes' probabilities, by row."""
    score = outputs.get("own_score", outputs["score"])
    causes = [outputs["causes"]] if "causes" in outputs else []
    return np.column_stack([score, means["total"], *causes, _watched_probabilities(means["probs"])]).astype(np.float32)


def held_columns(outputs: Arrays) -> Arrays:
    """The reference's columns, from a predictor's outputs. A row with several predictions counts once, by its means."""
    outputs = unadjusted(outputs)
    label, means = outputs["label"], row_means_of(outputs)
    y = outputs["y"] if "y" in outputs else np.full(label.shape, UNLABELLED)
    return {
        "signals": signals_of(outputs, means),
        "confidence": means["confidence"],
        "predicted": means["label"].astype(np.int16),
        "outcomes": share_right(label, y).astype(np.int8 if label.ndim == 1 else np.float32),
        "labels": (y if label.ndim == 1 else np.full(len(y), UNLABELLED)).astype(np.int16),
    }


def reference_of(columns: Arrays, causes: list[str], validated: bool, sketch: Sketch | None = None) -> Reference:
    order, names = columns["signals"][:, 0].argsort(kind="stable"), ["score", "total", *causes]
    kept = {name: torch.tensor(column[order]) for name, column in columns.items()}
    # Each class's column is sorted on its own, since a row's probabilities could give a linear model's input away
    probabilities = kept["signals"][:, len(names) :]
    probabilities.copy_(probabilities.sort(0).values)
    return Reference(
        names=[*names, *map(PROBABILITY.format, range(probabilities.shape[1]))],
        **{"sketches": None} | kept,
        sketch=sketch,
        validated=validated,
        mark=hashlib.sha256(columns["signals"][order].tobytes()).hexdigest()[:16],
    )


def signal_names(reference: Reference, classes: np.ndarray) -> list[str]:
    """With each class's name in place of its index."""
    named = {PROBABILITY.format(index): PROBABILITY.format(name) for index, name in enumerate(classes)}
    return [named.get(name, name) for name in reference.names]


def probability_names(names: list[str]) -> list[str]:
    """Those of the signals that are classes' probabilities."""
    start, end = PROBABILITY.split("{}")
    return [name for name in names if name.startswith(start) and name.endswith(end)]
