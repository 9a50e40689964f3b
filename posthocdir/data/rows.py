"""Rows in memory: a set of batches, and a bounded random sample of a stream."""

import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..runtime import draws
from .batch import Batch, concatenate


class Rows:
    """Rows held on the CPU, grouped by shape, so that sequences of different lengths need no new padding."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        groups: dict[tuple, list[Batch]] = {}
        for batch in batches:
            if len(batch):
                groups.setdefault(batch.shape, []).append(batch)
        self.groups = [concatenate(group) if len(group) > 1 else group[0] for group in groups.values()]

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __add__(self, other: "Rows") -> "Rows":
        return Rows([*self.groups, *other.groups])

    def __iter__(self) -> Iterator[Batch]:
        """Batches in the order of `column` and `labels`."""
        for group in self.groups:
            size = group.size_within()
            yield from (group.take(slice(start, start + size)) for start in range(0, len(group), size))

    @property
    def labelled(self) -> bool:
        """Whether any row has a label."""
        return any(bool(group.has_label.any()) for group in self.groups)

    @property
    def separable(self) -> bool:
        return all(group.separable for group in self.groups)

    @property
    def limit(self) -> int | None:
        return max((group.limit for group in self.groups if group.limit), default=None)

    def only_labelled(self) -> "Rows":
        known = torch.cat([torch.ones(0, dtype=torch.bool), *(group.has_label for group in self.groups)])
        return self if known.all() else self.where(known)

    @property
    def labels(self) -> Tensor:
        return torch.cat([group.labels for group in self.groups])

    def column(self, name: str) -> Tensor:
        return torch.cat([group.extra[name] for group in self.groups])

    def with_extra(self, **columns: Tensor) -> "Rows":
        sizes = list(map(len, self.groups))
        pieces = {name: column.split(sizes) for name, column in columns.items()}
        return Rows(g.with_extra(**{name: pieces[name][i] for name in pieces}) for i, g in enumerate(self.groups))

    def where(self, keep: Tensor) -> "Rows":
        masks = keep.split(list(map(len, self.groups)))
        return Rows(group.take(mask) for group, mask in zip(self.groups, masks, strict=True))

    def sample(self, count: int) -> "Rows":
        """At most `count` rows, at random."""
        return self if count >= len(self) else self.where(draws.randperm(len(self)) < count)

    def shuffled(self, size: int) -> Iterator[Batch]:
        """One epoch, in batches of nearly equal size so that none is left with a single row."""
        picks = []
        for group in self.groups:
            order = draws.randperm(len(group))[: _usable(group, size)]
            picks += [(group, rows) for rows in order.tensor_split(-(-len(order) // group.size_within(size)))]
        for position in draws.randperm(len(picks)).tolist():
            group, rows = picks[position]
            yield group.take(rows)

    def blocks(self) -> Iterator["Rows"]:
        """One pass, as a `Stream` gives it."""
        yield self

    def batches_per_epoch(self, size: int) -> int:
        return sum(-(-_usable(group, size) // group.size_within(size)) for group in self.groups)


def _usable(group: Batch, size: int) -> int:
    """The rows of an epoch. In batches of two an odd one sits out, since BatchNorm cannot train on it."""
    return len(group) - (len(group) % 2 if group.size_within(size) == 2 < len(group) else 0)


class Reservoir:
    """A uniform sample of a stream: the rows with the smallest random keys, which stay in ``extra["key"]``.

    Batches that must stay whole are kept or dropped whole.
    """

    def __init__(self, max_rows: int, max_bytes: int, min_rows: int = 256) -> None:
        self.capacity, self.max_bytes, self.min_rows = max_rows, max_bytes, min_rows
        self.batches: list[Batch] = []
        self.ranks: list[Tensor] = []  # what decides which rows stay
        self.count, self.cutoff = 0, 1.0

    def add(self, batch: Batch, keys: Tensor | None = None) -> None:
        keys = draws.rand(len(batch), dtype=torch.float64) if keys is None else keys
        ranks = keys if batch.separable else (keys.sum() % 1).expand(len(keys))
        self.capacity = min(self.capacity, max(self.min_rows, self.max_bytes * len(batch) // max(batch.nbytes, 1)))
        if (chosen := ranks <= self.cutoff).any():
            kept = batch.with_extra(key=keys).take(chosen)
            self.batches.append(kept if kept.separable else copy.deepcopy(kept))  # a loader may reuse its buffers
            self.ranks.append(ranks[chosen])
            self.count += len(kept)
        if self.count > 1.25 * self.capacity:
            self._trim()

    def _trim(self) -> None:
        if self.count > self.capacity:
            self.cutoff = float(torch.cat(self.ranks).kthvalue(self.capacity).values)
            for i, ranks in enumerate(self.ranks):  # in place, to free each old batch at once
                self.batches[i] = self.batches[i].take(ranks <= self.cutoff)
                self.ranks[i] = ranks[ranks <= self.cutoff]
            self.batches = [b for b in self.batches if len(b)]
            self.ranks = [r for r in self.ranks if len(r)]
            self.count = self.capacity

    def rows(self) -> Rows:
        self._trim()
        rows, self.batches, self.ranks = Rows(self.batches), [], []
        return rows
