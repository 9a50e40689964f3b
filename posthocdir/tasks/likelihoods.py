"""What a model's outputs stand for: one choice among classes, or a yes or no for each label.

Both become choices among classes. A label is a choice between absent and present, so its Beta is a Dirichlet, and one
implementation serves both.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.arrays import as_array
from .labels import UNLABELLED, encode_labels


class Categorical:
    """A softmax over the outputs."""

    independent = False  # whether each output is a prediction of its own

    def choices(self, logits: Tensor, axis: int = 1) -> Tensor:
        """From the model's outputs along `axis` to classes along it."""
        return logits

    def label(self, logits: Tensor) -> Tensor:
        """The model's own choice, from its outputs on the second axis."""
        if logits.ndim == 2 or not logits.is_cpu:
            return logits.argmax(1)
        last = logits.shape[1] - 1  # across a map, `argmax` takes several times as long as the first gap of zero does
        rank = torch.arange(last, -1, -1, dtype=logits.dtype).view(-1, *[1] * (logits.ndim - 2))
        gaps = (logits - logits.amax(1, keepdim=True)).sign()
        return (last - torch.add(rank, gaps, alpha=last + 1).amax(1).nan_to_num(0.0)).clamp_max(last).long()

    def per_position(self, values: Tensor) -> Tensor:
        """One value for each position, from one for each prediction."""
        return values

    def fisher_diagonal(self, logits: Tensor) -> Tensor:
        """Of the Fisher information about each of the logits, shaped (positions, outputs)."""
        probs = logits.softmax(1)
        return probs * (1 - probs)

    def group(self, logits: Tensor, y: Tensor) -> Tensor:
        """The class whose training rows each one is filed with."""
        return torch.where(y == UNLABELLED, logits.argmax(1), y)

    def encode(self, labels: Any, classes: np.ndarray, ignored: Sequence[Any]) -> Tensor:
        """Class indices of any shape, with `UNLABELLED` for the `ignored` labels."""
        values = as_array(labels)
        if values.dtype.kind == "f" and (values != values.round()).any():
            raise ValueError(
                "The labels are not whole numbers. Regression and soft labels are not offered: pass class indices, and "
                "resize masks with mode='nearest'."
            )
        if values.dtype.kind in "biuf" and (isinstance(classes[0], str) or (classes == np.arange(len(classes))).all()):
            y = torch.tensor(values).long()
            y = y.masked_fill(torch.tensor(np.isin(values, ignored)), UNLABELLED)
            if not (stray := y[(y != UNLABELLED) & ((y < 0) | (y >= len(classes)))]).numel():
                return y
            raise ValueError(
                f"The label {int(stray[0])} is out of range: the model has {len(classes)} classes. If it marks "
                f"positions that should be ignored, as {UNLABELLED} does, pass ignore_index={int(stray[0])}."
            )
        distinct, index = np.unique(values, return_inverse=True)
        named = [UNLABELLED if value in (*ignored, str(UNLABELLED)) else value for value in distinct.tolist()]
        return encode_labels(np.array(named, object), classes)[index.reshape(values.shape)]

    def named(self, index: Any, classes: Any) -> Any:
        """The field ``label``, from class indices."""
        plain = isinstance(classes, np.ndarray) and classes.dtype == index.dtype and index.ndim > 1
        return index if plain and (classes == np.arange(len(classes))).all() else classes[index]

    def public(self, by_class: Any) -> Any:
        """The fields ``probs`` and ``in_set``, from values with the classes last."""
        return by_class

    def by_class(self, probs: np.ndarray) -> np.ndarray:
        """The inverse of `public`."""
        return probs

    def owners(self, y: np.ndarray) -> np.ndarray:
        """The output that each prediction counts toward, for labels arranged as `Uncertainty` is."""
        return y

    def must_cover(self, y: np.ndarray) -> np.ndarray:
        """The predictions whose truth a prediction set should hold."""
        return y != UNLABELLED


class Bernoulli(Categorical):
    """A sigmoid on each output."""

    independent = True

    def choices(self, logits: Tensor, axis: int = 1) -> Tensor:
        return torch.stack([torch.zeros_like(logits), logits], axis)

    def label(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def per_position(self, values: Tensor) -> Tensor:
        return values.mean(1)

    def fisher_diagonal(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() * logits.neg().sigmoid()

    def group(self, logits: Tensor, y: Tensor) -> Tensor:
        """Its likeliest label, since a row may have none or several."""
        return logits.argmax(1)

    def encode(self, labels: Any, classes: np.ndarray, ignored: Sequence[Any]) -> Tensor:
        """0 or 1 for each output, on the second axis, from those or from each row's list of its labels."""
        if _lists_labels(labels, len(classes)):
            y = torch.zeros(len(labels), len(classes), dtype=torch.long)
            for row, present in zip(y, labels, strict=True):
                row[encode_labels(np.array(list(present)), classes)] = 1
            return y
        values = as_array(labels.toarray() if hasattr(labels, "toarray") else labels)
        if values.ndim > 2 and values.shape[1] != len(classes) == values.shape[-1]:
            values = np.moveaxis(values, -1, 1)
        if values.shape[1:2] != (len(classes),) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"task='multilabel' needs a 0 or a 1 for each of the model's labels, shaped (rows, {len(classes)}), or "
                f"a list of each row's labels, and the labels are shaped {values.shape}. Overlapping regions need a "
                "channel each. For one class per row, leave task= out."
            )
        unknown = np.isin(values, (UNLABELLED, *ignored)) | (values != values)
        if not (valid := unknown | np.isin(values, (0, 1))).all():
            raise ValueError(
                f"The labels hold {values[~valid][0]:g}, and each of several labels needs 0 or 1, or else {UNLABELLED} "
                "or NaN where the answer is not known. Regression and soft labels are not offered."
            )
        return torch.tensor(values == 1).long().masked_fill(torch.tensor(unknown), UNLABELLED)

    def named(self, index: Any, classes: Any) -> Any:
        return index == 1

    def public(self, by_class: Any) -> Any:
        return by_class[..., 1]

    def by_class(self, probs: np.ndarray) -> np.ndarray:
        return np.stack([1 - probs, probs], -1)

    def owners(self, y: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.arange(y.shape[-1]), y.shape)

    def must_cover(self, y: np.ndarray) -> np.ndarray:
        return y == 1


def _lists_labels(labels: Any, count: int) -> bool:
    """Whether each row lists its labels, and is no row of `count` zeros and ones."""
    rows = labels if isinstance(labels, list | tuple) or getattr(labels, "dtype", None) == np.dtype(object) else ()
    if not len(rows) or not all(isinstance(row, list | tuple | set) or np.ndim(row) == 1 for row in rows):
        return False
    if any(len(row) != count or isinstance(row, set) for row in rows):
        return True
    return all(len(set(map(str, row))) == count for row in rows) and count > 2  # every row has every label


def likelihood_of(probs: Any, label: Any) -> Categorical:
    """That of an answer, by the shapes of its fields."""
    return Bernoulli() if probs.ndim == label.ndim else Categorical()
