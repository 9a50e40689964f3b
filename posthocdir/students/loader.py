"""The batches that a network student trains on, made afresh in every epoch.

A teacher's samples agree on the training rows, so those teach little. Each epoch adds views: unlabelled, changed copies
of rows, which teacher and student see alike.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data.batch import Batch, rows_per_batch
from ..data.rows import Rows
from ..data.stream import Stream
from ..evaluation.images import channels_first, is_images
from ..fitting.context import FitContext
from ..fitting.perturbations import perturb
from ..fitting.read import MAX_TRAINING_BYTES
from ..models.network import Network
from ..runtime import draws
from ..runtime.progress import progress
from ..tasks.labels import UNLABELLED

VIEW_SHARE = 0.5  # views for each training row
POOL_BATCHES = 4  # of the largest size, whose rows and views are shuffled together
QUERY_ROWS = 64
CHECKED_ROWS = 768
KEPT = 0.85  # the share of the model's predictions that a harmless augmentation leaves alone
KEPT_IN_CLASS, CLASS_ROWS = 0.5, 6  # and in each class that has this many of the checked rows
SHIFTS = (1 / 32, 1 / 16, 1 / 8)  # of an image's side
WILD_SHARE = 1 / 8  # of the views, which are perturbed far beyond a mix
WILD_ROWS = 32  # that share one kind of perturbation

Teach = Callable[[Batch], dict[str, Tensor]]


def _shifted(x: Tensor, most: int, share: float) -> Tensor:
    """That share of the images, each moved by its own offset, with its edge repeated."""
    offsets = draws.randint(-most, most + 1, (2, len(x), 1)) * (draws.rand(len(x), 1) < share)
    down, across = ((torch.arange(n) + offset).clamp(0, n - 1) for n, offset in zip(x.shape[2:], offsets, strict=True))
    return x.gather(2, down[:, None, :, None].expand_as(x)).gather(3, across[:, None, None].expand_as(x))


@dataclass(frozen=True)
class Augmentation:
    """Changes to an image that keep its label."""

    shift: int = 0  # the most pixels
    flip: bool = False

    def __bool__(self) -> bool:
        return bool(self.shift or self.flip)

    def __call__(self, batch: Batch, share: float = 0.5) -> Batch:
        """The batch with that share of its rows flipped, and that share shifted."""
        key, x = next(iter(batch.inputs.items()))
        if not (self and is_images(x)):
            return batch
        moved, images = x.clone(), channels_first(x)
        if self.flip:
            images = torch.where(draws.rand(len(x), 1, 1, 1) < share, images.flip(3), images)
        channels_first(moved).copy_(_shifted(images, self.shift, share))
        return batch.with_input(key, moved)


@torch.no_grad()
def harmless_augmentation(network: Network, rows: Rows) -> Augmentation:
    """The flip and the longest shift that the model itself mostly ignores, if its one input is an image."""
    inputs = next(iter(rows)).inputs
    x = next(iter(inputs.values()))
    if len(inputs) > 1 or not is_images(x):
        return Augmentation()
    rows = rows.sample(CHECKED_ROWS)

    def predicted(augmentation: Augmentation) -> Tensor:
        return torch.cat([network(augmentation(batch, 1.0).inputs).logits.argmax(1).cpu() for batch in rows])

    before = predicted(Augmentation())

    def harmless(augmentation: Augmentation) -> bool:
        kept, counts = (predicted(augmentation) == before).float(), before.bincount()
        turned = (before.bincount(kept) < KEPT_IN_CLASS * counts) & (counts >= CLASS_ROWS)  # as a flip turns b into d
        return bool(kept.mean() >= KEPT and not turned.any())

    longest, side = 0, min(channels_first(x).shape[2:])
    for shift in sorted({max(round(share * side), 1) for share in SHIFTS}):
        if not harmless(Augmentation(shift)):
            break
        longest = shift
    return Augmentation(longest, harmless(Augmentation(flip=True)))


def _mixed(batch: Batch, network: Network) -> Batch:
    """Each row, moved up to halfway to another."""
    partners = draws.randperm(len(batch))
    weights = draws.rand(len(batch)) / 2
    inputs = dict(batch.inputs)
    for key, x in batch.inputs.items():
        if key != network.padding.key(batch.inputs) and (x.is_floating_point() or all(network.float_inputs)):
            wide = x if x.dtype is torch.float64 else x.float()
            inputs[key] = wide.lerp(wide[partners], weights.to(wide).view(-1, *[1] * (x.ndim - 1))).to(x.dtype)
    return Batch(inputs)


def views(batch: Batch, network: Network) -> list[Batch]:
    """An unlabelled view of each row: most are mixes (Beyer et al., 2022), but for token ids, which cannot be."""
    mixable = next(iter(batch.inputs.values())).is_floating_point() or all(network.float_inputs)
    parts = [batch.take(slice(start, start + WILD_ROWS)) for start in range(0, len(batch), WILD_ROWS)]
    changed = (_mixed(p, network) if mixable and draws.rand(()) > WILD_SHARE else perturb(p, network) for p in parts)
    return [replace(view, limit=batch.limit) for view in changed]


@dataclass
class DistillationLoader:
    """The training rows, views of them, and the transfer rows.

    Each batch has the columns that `teach` gives, "mean" among them. They hold zeros for rows that come with their
    label alone.
    """

    context: FitContext
    teach: Teach
    perturb: bool
    augmentation: Augmentation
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
            or self.augmentation
            or 8 * len(rows) * self.context.network.n_classes > MAX_TRAINING_BYTES
        ):
            return rows
        return self.taught(rows, self.context.verbose)

    @cached_property
    def _transfer(self) -> Rows:
        return self.taught(self.context.transfer)

    def _pool(self, rows: Batch) -> Rows:
        rows = self.augmentation(rows)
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
            limit = block.limit  # a pool is larger than a batch may be, so the limit returns when the pool is split
            for rows in Rows(replace(group, limit=None) for group in block.groups).shuffled(self._pool_rows):
                yield from self._pool(replace(rows, limit=limit)).shuffled(size)
                done += len(rows)
                while sent < done * due and (batch := next(transfer, None)) is not None:
                    sent += 1
                    yield batch
            del block  # so that two blocks are never in memory at once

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
