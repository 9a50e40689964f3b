"""Tables: their columns' checks, and their rows as batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.validation import validate_data
from torch import Tensor

from ..runtime import draws
from ..tasks.labels import UNLABELLED
from .batch import Batch, check_inputs, rows_per_batch
from .duplicates import first_of_each, keyed
from .values import is_array, is_opaque, is_sequence, to_tensor

TABLE_CHECKS = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False}  # our own check names the rows
FEWEST_HELD = 19  # what a 5% threshold needs, if a small table can spare them


class Checked(tuple):
    """An ``(X, y)`` pair that has been checked, and has lost its column names on the way."""


def checked_columns(estimator: Any, data: Any, reset: bool = False) -> Any:
    """`data`, checked if it is a DataFrame or if `estimator` was fitted on a table."""
    if data is None or isinstance(data, Tensor | Checked) or is_opaque(data):
        return data
    if isinstance(data, tuple) and data:
        return (checked_columns(estimator, data[0], reset), *data[1:])
    table = is_array(data) or hasattr(data, "__array__") or sparse.issparse(data)
    if hasattr(data, "columns") or (table and hasattr(estimator, "n_features_in_")):
        return validate_data(estimator, data, reset=reset, **TABLE_CHECKS)
    return data


def with_checked_names(estimator: Any, batches: Iterable[Any], reset: bool = False) -> Iterator[Any]:
    """Raw batches, with the column names checked in those that are or begin with a DataFrame."""
    for batch in batches:
        first = batch[0] if is_sequence(batch) and len(batch) else batch
        if hasattr(first, "columns"):
            validate_data(estimator, first, reset=reset, skip_check_array=True)
            reset = False
        yield batch


class Table:
    """Rows to train on, read from an array on demand."""

    def __init__(self, x: Any, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __iter__(self) -> Iterator[Batch]:
        size = rows_per_batch(int(np.prod(self.x.shape[1:])))
        for start in range(0, len(self), size):
            yield Batch({"0": to_tensor(self.x[start : start + size])}, self.y[start : start + size], start=start)

    def check(self) -> None:
        if not np.isfinite(self.x.data if sparse.issparse(self.x) else self.x).all():
            for batch in self:
                check_inputs(batch, may_be_filled=False)

    def where(self, keep: np.ndarray) -> "Table":
        return self if keep.all() else Table(self.x[keep], self.y[keep])

    def only_labelled(self) -> "Table":
        return self.where((self.y != UNLABELLED).numpy())

    def hold_back(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the rows to validate on, and of those with all their copies, which must not be trained on."""
        keys = torch.cat([keys for _, keys in keyed(iter(self))])
        held = (first := first_of_each(keys)).numpy().copy()
        fraction = max(fraction, min(FEWEST_HELD / int(first.sum()), 0.35))
        held[held] = stratified_share(self.y[first], fraction)
        return held, torch.isin(keys, keys[held]).numpy()

    def batches_per_epoch(self, size: int) -> int:
        return -(-len(self) // size)

    def shuffled(self, size: int) -> Iterator[Batch]:
        for rows in draws.randperm(len(self)).tensor_split(self.batches_per_epoch(size)):
            yield Batch({"0": to_tensor(self.x[rows.numpy()])}, self.y[rows])


def stratified_share(y: Tensor, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of each class, which never takes a class's last row."""
    position = torch.empty(len(y))
    for label in y.unique():
        count = int((y == label).sum())
        ranks = draws.randperm(count)
        position[y == label] = torch.where(ranks == count - 1, 2, (ranks + draws.rand(())) / count)
    chosen = position.argsort().argsort() < max(round(fraction * len(y)), 1)
    return (chosen & (position < 2)).numpy()
