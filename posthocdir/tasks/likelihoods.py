"""What a model's outputs stand for: one choice among classes, or a yes or no for each label.

Both become choices among classes. A label is a choice between absent and present, so its Beta is a Dirichlet, and one
implementation serves both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.arrays import as_array
from .one_class import UNLABELLED, encode_labels


class Categorical:
    """A softmax over the outputs."""

    independent = False  # whether each output is a prediction of its own

    def choices(self, logits: Tensor, axis: int = 1) -> Tensor:
        """From the model's outputs along `axis` to classes along it."""
        return logits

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

    def encode(self, labels: Any, classes: np.ndarray, void: int | None) -> Tensor:
        """Class indices of any shape. `void` is ignored as `UNLABELLED` is, unless it names a class."""
        values = as_array(labels)
        if values.dtype.kind == "f" and (values != values.round()).any():
            raise ValueError(
                "The labels are not whole numbers. Regression and soft labels are not offered: pass class indices, and "
                "resize masks with mode='nearest'."
            )
        if values.dtype.kind in "biuf" and (isinstance(classes[0], str) or (classes == np.arange(len(classes))).all()):
            y = torch.tensor(values).long()
            y = y if void is None or void < len(classes) else y.masked_fill(y == void, UNLABELLED)
            if not (stray := y[(y != UNLABELLED) & ((y < 0) | (y >= len(classes)))]).numel():
                return y
            raise ValueError(
                f"The label {int(stray[0])} is out of range: the model has {len(classes)} classes. Give the positions "
                f"that should be ignored the label {UNLABELLED}{f' or {void}' * (void is not None)}."
            )
        ignored = () if void is None or void in classes.tolist() else (void,)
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

    def per_position(self, values: Tensor) -> Tensor:
        return values.mean(1)

    def fisher_diagonal(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() * logits.neg().sigmoid()

    def group(self, logits: Tensor, y: Tensor) -> Tensor:
        """Its likeliest label, since a row may have none or several."""
        return logits.argmax(1)

    def encode(self, labels: Any, classes: np.ndarray, void: int | None) -> Tensor:
        try:
            values = as_array(labels.toarray() if hasattr(labels, "toarray") else labels)
        except ValueError:  # lists of names
            values = np.empty(0)
        if values.shape[1:2] != (len(classes),) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"task='multilabel' needs a 0 or a 1 for each of the model's labels, shaped (rows, {len(classes)}), "
                f"and the labels are shaped {values.shape}. scikit-learn's MultiLabelBinarizer makes those. For one "
                "class per row, leave task= out."
            )
        if not (valid := np.isin(values, (0, 1, UNLABELLED))).all():
            raise ValueError(
                f"The labels hold {values[~valid][0]:g}, and task='multilabel' needs 0, 1, or {UNLABELLED} where the "
                "answer is not known. Regression and soft labels are not offered."
            )
        return torch.tensor(values).long()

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


def likelihood_of(probs: Any, label: Any) -> Categorical:
    """That of an answer, by the shapes of its fields."""
    return Bernoulli() if probs.ndim == label.ndim else Categorical()
