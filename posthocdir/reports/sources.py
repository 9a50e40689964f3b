"""One reading of a data set, in chunks that every subject shares, with a bounded sample kept for later."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..data.batch import BATCH_ROWS, BATCH_VALUES, Batch
from ..data.batches import NO_ROWS
from ..data.columns import checked_columns
from ..data.rows import Reservoir, Rows
from ..data.values import is_array, to_tensor
from ..inference.reading import read_batches
from ..tasks.labels import UNLABELLED, encode_labels
from .subjects import Subject

SAMPLE_BYTES = 2**28
NO_LABELS = f"Every label is {UNLABELLED}, which means none. Pass labelled rows; ood= sets need no labels."


def _count(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


@dataclass(frozen=True)
class Chunk:
    """Some rows of a data set."""

    rows: Any  # a `Batch`, or what a pipeline's first transformer takes
    y: np.ndarray | None
    positions: np.ndarray  # in the order of reading
    key: str | None = None  # the input of a `Batch` that shifts change
    discrete: bool = False  # whether the model takes that input as integers, such as tokens

    @property
    def x(self) -> Any:
        return self.rows if self.key is None else self.rows.inputs[self.key]

    def take(self, index: np.ndarray) -> "Chunk":
        """Some rows of a `Batch` or an array."""
        rows = self.rows[index] if self.key is None else self.rows.take(torch.tensor(index))
        return replace(self, rows=rows, y=None if self.y is None else self.y[index], positions=self.positions[index])

    def with_x(self, x: Any, shift: str) -> "Chunk":
        if not (is_array(x) or isinstance(x, list)) or getattr(x, "ndim", 1) < 1 or _count(x) != len(self.positions):
            raise ValueError(
                f"The shift {shift!r} got {len(self.positions)} rows, and returned a {type(x).__name__} that does not "
                "hold as many. Return the same rows, changed."
            )
        return replace(self, rows=x if self.key is None else self.rows.with_input(self.key, to_tensor(x)))


class BatchSource:
    """Any data that the estimators take. The first of them splits it into inputs and labels for all."""

    def __init__(self, subjects: list[Subject], data: Any, labels: bool, keep: int, seed: int) -> None:
        self.estimator, self.data, self.labels = subjects[0].estimator, data, labels
        if hasattr(data[0] if isinstance(data, tuple) and data else data, "columns"):
            for subject in subjects[1:]:
                checked_columns(subject.estimator, data)
        self.reservoir = Reservoir(keep, SAMPLE_BYTES, min_rows=8) if keep else None
        self.generator, self.kept = torch.Generator().manual_seed(seed), Rows()

    def _chunk(self, batch: Batch) -> Chunk:
        y, positions = None if batch.y is None else batch.y.numpy(force=True), batch.positions.numpy()
        if not batch.separable:
            return Chunk(Batch(batch.inputs), y, positions, discrete=True)
        always = all(self.estimator.predictor_.network.float_inputs)
        real = [key for key, x in batch.inputs.items() if always or x.is_floating_point()]
        mask = (self.estimator.predictor_.network.mask or [None])[0]
        key = next((key for key in real if key != mask), next(iter(batch.inputs)))
        return Chunk(Batch(batch.inputs), y, positions, key, key not in real)

    def __iter__(self) -> Iterator[Chunk]:
        start = 0
        for batch in read_batches(self.estimator, self.data, labels=self.labels):
            if batch.y is not None and not (known := batch.y != UNLABELLED).all():
                if not known.any():
                    continue
                batch = batch.take(known)
            batch = batch.with_extra(position=torch.arange(start, start := start + len(batch)))
            if self.reservoir is not None:
                keys = torch.rand(len(batch), dtype=torch.float64, generator=self.generator)
                self.reservoir.add(batch.map(torch.Tensor.cpu), keys)
            yield self._chunk(batch)
        if not start:
            raise ValueError(NO_LABELS)
        if self.reservoir is not None:
            self.kept = self.reservoir.rows()

    def _sample(self, count: int) -> Rows:
        keys = self.kept.column("key")
        return self.kept.where(keys <= keys.kthvalue(min(count, len(keys))).values)

    def sample(self, count: int) -> list[Chunk]:
        """At most `count` of the rows that were read, at random."""
        return [self._chunk(batch) for batch in self._sample(count)]

    def reference(self) -> Any:
        """Inputs from which a shift can read their scale."""
        return self._chunk(max(self.kept.groups, key=len)).x


class TableSource:
    """Raw rows, ``X`` or ``(X, y)``, which each pipeline transforms for itself."""

    def __init__(self, subjects: list[Subject], data: Any, labels: bool, keep: int, seed: int) -> None:
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        if not (is_array(x) or isinstance(x, list)):
            raise TypeError(
                f"A pipeline's data is a {type(x).__name__}. Pass X or (X, y), with X an array, a DataFrame or a list."
            )
        self.x = x.tocsr() if sparse.issparse(x) else x
        self.y = encode_labels(y, subjects[0].estimator.classes_).numpy() if labels and y is not None else None
        if not (count := _count(x)):
            raise ValueError(NO_ROWS)
        if self.y is not None and len(self.y) != count:
            raise ValueError(f"The data has {count} rows but {len(self.y)} labels. Pass one label per row.")
        if self.y is not None and (known := np.flatnonzero(self.y != UNLABELLED)).size < count:
            if not (count := known.size):
                raise ValueError(NO_LABELS)
            self.x, self.y = self._rows(known), self.y[known]
        self.kept = np.random.default_rng(seed).choice(count, min(keep, count), replace=False)

    def _rows(self, positions: np.ndarray) -> Any:
        if isinstance(self.x, list):
            return [self.x[position] for position in positions]
        return getattr(self.x, "iloc", self.x)[positions]

    def _chunks(self, positions: np.ndarray) -> Iterator[Chunk]:
        width = int(np.prod(getattr(self.x, "shape", (0,))[1:]))
        size = max(8, min(4 * BATCH_ROWS, BATCH_VALUES // max(width, 1)))
        for start in range(0, len(positions), size):
            part = positions[start : start + size]
            yield Chunk(self._rows(part), None if self.y is None else self.y[part], part)

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks(np.arange(_count(self.x)))

    def sample(self, count: int) -> list[Chunk]:
        return list(self._chunks(np.sort(self.kept[:count])))

    def reference(self) -> Any:
        return self._rows(self.kept)


def open_source(
    subjects: list[Subject], data: Any, labels: bool, keep: int = 0, seed: int = 0
) -> BatchSource | TableSource:
    """`keep` bounds the rows that `sample` can give once the source has been read."""
    kind = TableSource if any(subject.transformers for subject in subjects) else BatchSource
    return kind(subjects, data, labels, keep, seed)
