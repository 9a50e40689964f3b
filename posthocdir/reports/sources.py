"""One reading of a data set, in chunks that every subject shares, with a bounded sample kept for later."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..data.batch import BATCH_ROWS, BATCH_VALUES, Batch
from ..data.batches import NO_ROWS
from ..data.groups import grouped
from ..data.items import is_raw
from ..data.rows import Reservoir, Rows
from ..data.tables import checked_columns
from ..data.values import is_array, to_tensor
from ..inference.reading import read_batches
from ..runtime.arrays import Arrays
from ..tasks.labels import UNLABELLED
from .subjects import Subject

SAMPLE_BYTES = 2**28
CHUNK_VALUES = 2**24  # labels × classes in a chunk of several rows, which bounds its answers on the masks' grid
COLUMNS = {"groups": "unit", "by": "subgroup"}  # the arguments with a value for each row, and their names in a tally


def _count(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def _rows_at(table: Any, index: np.ndarray) -> Any:
    return [table[i] for i in index] if isinstance(table, list) else getattr(table, "iloc", table)[index]


def _no_labels(what: str, any_given: bool) -> ValueError:
    why = f" Every label is {UNLABELLED} or ignore_index, which mean none." * any_given
    return ValueError(f"{what} has no labels.{why} Pass (X, y) or labelled batches; ood= sets need none.")


@dataclass(frozen=True)
class Chunk:
    """Some rows of a data set."""

    rows: Any  # a `Batch`, or what a pipeline's first transformer takes
    y: Tensor | None
    columns: Arrays  # each row's "position" in the data, its "unit" and, with ``by=``, its "subgroup"
    key: str | None = None  # the input of a `Batch` that shifts change
    discrete: bool = False  # whether that input is no real numbers of the user's, as tokens and saved outputs are not

    def __len__(self) -> int:
        return len(self.columns["position"])

    @property
    def x(self) -> Any:
        return self.rows if self.key is None else self.rows.inputs[self.key]

    @property
    def items(self) -> Any:
        """The raw items that the rows came as, or None."""
        if isinstance(self.rows, Batch):
            return self.rows.items
        values = getattr(self.rows, "values", self.rows)
        listed = isinstance(values, list) or getattr(values, "ndim", None) == 1
        return values if listed and is_raw(values[0]) else None

    def take(self, index: np.ndarray) -> "Chunk":
        rows = self.rows.take(torch.tensor(index)) if isinstance(self.rows, Batch) else _rows_at(self.rows, index)
        columns = {name: values[index] for name, values in self.columns.items()}
        return replace(self, rows=rows, y=None if self.y is None else self.y[index], columns=columns)

    def with_x(self, x: Any, shift: str, as_items: bool) -> "Chunk":
        if not (is_array(x) or isinstance(x, list)) or getattr(x, "ndim", 1) < 1 or _count(x) != len(self):
            raise ValueError(
                f"The shift {shift!r} got {len(self)} rows, and returned a {type(x).__name__} that does not hold as "
                "many. Return the same rows, changed."
            )
        if as_items or self.key is None:
            return replace(self, rows=x, key=None)
        return replace(self, rows=replace(self.rows.with_input(self.key, to_tensor(x)), items=None))


@dataclass(frozen=True)
class Use:
    """How a data set is read."""

    labels: bool = False
    needs_labels: str = ""  # its name, if it does. Rows without any are then left out
    keep: int = 0  # the most rows that `sample` can give, once it has been read
    seed: int = 0
    by_row: dict[str, Any] = field(default_factory=dict)  # ``groups=`` and ``by=``


class BatchSource:
    """Any data that the estimators take. The first of them splits it into inputs and labels for all."""

    def __init__(self, subjects: list[Subject], data: Any, use: Use) -> None:
        self.estimator, self.network = subjects[0].estimator, subjects[0].predictor.network
        self.data, self.use = grouped(data, **use.by_row), use
        self.values = self.data.values
        if hasattr(data[0] if isinstance(data, tuple) and data else data, "columns"):
            for subject in subjects[1:]:
                checked_columns(subject.estimator, subject.without(data, self.data.keys))
        self.reservoir = Reservoir(use.keep, SAMPLE_BYTES, min_rows=8) if use.keep else None
        self.generator, self.kept = torch.Generator().manual_seed(use.seed), Rows()

    def _chunks(self, batch: Batch) -> Iterator[Chunk]:
        columns = {"position": batch.positions.numpy(), "unit": batch.positions.numpy()}
        columns |= {column: batch.extra[name].numpy() for name, column in COLUMNS.items() if name in batch.extra}
        if not batch.separable:
            yield Chunk(batch, batch.y, columns, discrete=True)
            return
        real = [key for key, x in batch.inputs.items() if all(self.network.float_inputs) or x.is_floating_point()]
        key = next((key for key in real if key != (self.network.mask or [None])[0]), next(iter(batch.inputs)))
        chunk = Chunk(batch, batch.y, columns, key, key not in real or self.network.signature.stored)
        size = len(batch) if batch.y is None else CHUNK_VALUES // (batch.y[0].numel() * self.network.n_classes or 1)
        if size >= len(batch):
            yield chunk
        else:
            yield from map(chunk.take, np.array_split(np.arange(len(batch)), -(-len(batch) // max(size, 1))))

    def _wanted(self) -> Iterator[Batch]:
        needs_labels, any_given, any_known = self.use.needs_labels, False, False
        for batch in read_batches(self.estimator, self.data if self.values else self.data.data, self.use.labels):
            batch = replace(batch, y=None if batch.y is None else batch.y.cpu()).with_extra(position=batch.positions)
            any_given |= batch.y is not None
            if not needs_labels or (known := batch.has_label).any():
                any_known = True
                yield batch if not needs_labels or known.all() else batch.take(known)
        if not any_known:
            raise _no_labels(needs_labels, any_given)

    def __iter__(self) -> Iterator[Chunk]:
        for batch in self._wanted():
            if self.reservoir is not None:
                keys = torch.rand(len(batch), dtype=torch.float64, generator=self.generator)
                self.reservoir.add(batch.map(torch.Tensor.cpu), keys)
            yield from self._chunks(batch)
        if self.reservoir is not None:
            self.kept = self.reservoir.rows()

    def sample(self, count: int) -> list[Chunk]:
        """At most `count` of the rows that were read, at random."""
        keys = self.kept.column("key")
        rows = self.kept.where(keys <= keys.kthvalue(min(count, len(keys))).values)
        return [chunk for batch in rows for chunk in self._chunks(batch)]

    def reference(self) -> Any:
        """Inputs from which a shift can read their scale."""
        largest = max(self.kept.groups, key=len)
        return next(self._chunks(replace(largest, y=None))).x


class TableSource:
    """Raw rows, ``X`` or ``(X, y)``, which each pipeline transforms for itself."""

    def __init__(self, subjects: list[Subject], data: Any, use: Use) -> None:
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        if not (is_array(x) or isinstance(x, list)):
            raise TypeError(
                f"A pipeline's data is a {type(x).__name__}. Pass X or (X, y), with X an array, a DataFrame or a list."
            )
        if not (count := _count(x)):
            raise ValueError(NO_ROWS)
        estimator = subjects[0].estimator
        self.network = subjects[0].predictor.network
        given = grouped(x, **use.by_row)
        self.values, columns = given.values, dict.fromkeys(("position", "unit"), np.arange(count))
        for name, values in self.values.items():
            if values.keys:
                values.read(x)
            columns[COLUMNS[name]] = values.take(count).numpy()
            values.check_used()
        if use.needs_labels and y is None:
            raise _no_labels(use.needs_labels, False)
        labelled = use.labels and y is not None
        y = self.network.task.encode(y, estimator.classes_, estimator.ignore_index) if labelled else None
        if y is not None and len(y) != count:
            raise ValueError(f"The data has {count} rows but {len(y)} labels. Pass one label per row.")
        self.whole = Chunk(x.tocsr() if sparse.issparse(x) else x, y, columns)
        self.used = np.arange(count)
        if y is not None and use.needs_labels:
            self.used = np.flatnonzero((y != UNLABELLED).reshape(count, -1).any(1))
        if not len(self.used):
            raise _no_labels(use.needs_labels, True)
        self.width = max(int(np.prod(getattr(x, "shape", (0,))[1:])), 1)
        keep = use.keep if sparse.issparse(x) else min(use.keep, max(SAMPLE_BYTES // (4 * self.width), 8))
        self.kept = np.random.default_rng(use.seed).choice(self.used, min(keep, len(self.used)), replace=False)

    def _chunks(self, index: np.ndarray) -> Iterator[Chunk]:
        size = self.network.most_rows or max(8, min(4 * BATCH_ROWS, BATCH_VALUES // self.width))
        return (self.whole.take(index[start : start + size]) for start in range(0, len(index), size))

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks(self.used)

    def sample(self, count: int) -> list[Chunk]:
        return list(self._chunks(np.sort(self.kept[:count])))

    def reference(self) -> Any:
        return _rows_at(self.whole.rows, self.kept)


def open_source(subjects: list[Subject], data: Any, use: Use) -> BatchSource | TableSource:
    return (TableSource if any(subject.transformers for subject in subjects) else BatchSource)(subjects, data, use)
