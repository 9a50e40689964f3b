"""The batches that a network student trains on, made afresh in every epoch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data.batch import Batch, rows_per_batch
from ..data.rows import Rows
from ..data.stream import Stream
from ..fitting.context import FitContext
from ..fitting.read import MAX_TRAINING_BYTES
from ..runtime.progress import progress
from ..tasks.one_class import UNLABELLED
from .views import Moves, views

VIEW_SHARE = 0.5  # views for each training row
POOL_BATCHES = 4  # of the largest size, whose rows and views are shuffled together
QUERY_ROWS = 64

Teach = Callable[[Batch], dict[str, Tensor]]


@dataclass
class Course:
    """The training rows, views of them, and the transfer rows.

    Each batch has the columns that `teach` gives, "mean" among them. They hold zeros for rows that come with their
    label alone.
    """

    context: FitContext
    teach: Teach
    perturb: bool
    moves: Moves
    labels_suffice: bool  # whether labelled rows that change in every epoch can go without the teacher's answer

    def taught(self, rows: Rows, verbose: bool | str = False) -> Rows:
        """`rows` with the teacher's answers."""
        groups = []
        for group in rows.groups:
            size = group.size_within(min(QUERY_ROWS, group.size_within()))
            starts = progress(range(0, len(group), size), "Querying the teacher", verbose)
            answers = [self.teach(group.take(slice(start, start + size))) for start in starts]
            columns = {name: torch.cat([answer[name] for answer in answers]) for name in answers[0]}
            groups.append(replace(group, y=group.labels, extra=columns))
        return Rows(groups)

    def with_views(self, rows: Rows) -> Rows:
        """`rows` and one set of their views, taught."""
        changed = [view for batch in rows for view in views(batch, self.context.network)] if self.perturb else []
        return self.taught(rows) + self.taught(Rows(changed))

    @cached_property
    def _source(self) -> Rows | Stream:
        """Rows that never change are taught once, if the answers fit in memory."""
        rows = self.context.training
        if (
            isinstance(rows, Stream)
            or self.moves
            or 8 * len(rows) * self.context.network.n_classes > MAX_TRAINING_BYTES
        ):
            return rows
        return self.taught(rows, self.context.verbose)

    @cached_property
    def _transfer(self) -> Rows:
        return self.taught(self.context.transfer)

    def _pool(self, rows: Batch) -> Rows:
        rows = self.moves(rows)
        some = rows.take(slice(math.ceil(VIEW_SHARE * len(rows))))
        changed = self.taught(Rows(views(some, self.context.network) if self.perturb else ()))
        if "mean" in rows.extra:
            return Rows([rows]) + changed
        if not (self.labels_suffice and len(changed)) or (rows.labels == UNLABELLED).any():
            return self.taught(Rows([rows])) + changed
        blank = {
            name: column.new_zeros(len(rows), *column.shape[1:]) for name, column in changed.groups[0].extra.items()
        }
        return Rows([replace(rows, extra=blank)]) + changed

    def shuffled(self, size: int) -> Iterator[Batch]:
        transfer, done, sent = self._transfer.shuffled(size), 0, 0
        due = self._transfer.batches_per_epoch(size) / len(self._source)
        for block in self._source.blocks():
            limit = block.limit  # no model sees a whole pool
            for rows in Rows(replace(group, limit=None) for group in block.groups).shuffled(self._pool_rows):
                yield from self._pool(replace(rows, limit=limit)).shuffled(size)
                done += len(rows)
                while sent < done * due and (batch := next(transfer, None)) is not None:
                    sent += 1
                    yield batch
            del block  # before the next is read

    @property
    def _pool_rows(self) -> int:
        first = self.context.rows.groups[0]
        return POOL_BATCHES * rows_per_batch(sum(x.shape[1:].numel() for x in first.inputs.values()))

    def batches_per_epoch(self, size: int) -> int:
        """For a stream, an estimate."""
        rows, steps = self.context.rows, 0
        for group in rows.groups:
            count = len(group) * len(self.context.training) / len(rows)
            pools, growth = math.ceil(count / self._pool_rows), 1 + VIEW_SHARE * self.perturb
            steps += pools * math.ceil(growth * count / pools / min(size, rows.limit or size))
        return steps + self.context.transfer.batches_per_epoch(size)
