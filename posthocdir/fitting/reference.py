"""What a fit keeps of its held-out rows, so that a monitor and an update need no data."""

import hashlib

import numpy as np
import torch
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
    validated: bool  # whether the rows were given as ones that the model has not seen
    mark: str  # tells the answers of one calibration from those of another
    sketch: Sketch | None  # None where the rows were too few
    sketches: Tensor | None  # (rows, rank)


def signals_of(score: np.ndarray, total: np.ndarray, causes: np.ndarray | None) -> np.ndarray:
    return np.column_stack([score, total] if causes is None else [score, total, causes]).astype(np.float32)


def watched_probabilities(probs: np.ndarray) -> np.ndarray:
    """Their logarithms, which move under a mild shift before any prediction does."""
    return np.log(probs[:, : MOST_WATCHED * (probs.shape[1] <= MOST_WATCHED)] + 1e-30).astype(np.float32)


def outcomes_of(predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.where(labels == UNLABELLED, UNKNOWN, predicted == labels).astype(np.int8)


def held_columns(outputs: Arrays) -> Arrays:
    """The reference's columns, from a predictor's outputs. A row with several predictions counts once, by its means."""
    label, total = outputs["label"], outputs["total"]
    rows = row_summary(likelihood_of(outputs["probs"], label), outputs["probs"], label, total, outputs.get("mask"))
    signals = signals_of(outputs.get("own_score", outputs["score"]), rows["total"], outputs.get("causes"))
    y = outputs["y"] if "y" in outputs else np.full(label.shape, UNLABELLED)
    return {
        "signals": np.column_stack([signals, watched_probabilities(rows["probs"])]),
        "confidence": rows["confidence"],
        "predicted": rows["label"].astype(np.int16),
        "outcomes": outcomes_of(label, y) if label.ndim == 1 else share_right(label, y),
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
