"""One batch of rows, on its way to the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.arrays import picker
from ..runtime.precision import has_float64
from ..tasks.labels import UNLABELLED
from .values import tensors_in

BATCH_ROWS = 256
BATCH_VALUES = 2**23  # large inputs go in smaller batches


def rows_per_batch(width: int) -> int:
    """The size of a batch that is cut here, from rows of `width` values."""
    return max(8, min(BATCH_ROWS, BATCH_VALUES // max(width, 1)))


class Whole(dict):
    """Inputs that run only as the user gave them. Taking rows from them notes which of the answers are wanted."""

    def __init__(self, inputs: Mapping[str, Any], count: int | Callable[[], int], picked: Tensor | None = None) -> None:
        super().__init__(inputs)
        self.count, self.picked = count, picked  # some objects tell their number of rows only by a forward pass

    @property
    def wanted(self) -> Tensor:
        self.count = self.count() if callable(self.count) else self.count
        return torch.arange(self.count) if self.picked is None else self.picked

    def take(self, index: Tensor | slice) -> "Whole":
        picked = self.wanted[index]
        return Whole(self, self.count, picked)


@dataclass(frozen=True)
class Batch:
    """Values that stay paired row by row.

    `inputs` is keyed by position ("0", "1") or by keyword. `y` holds class indices, or `UNLABELLED`. `extra` carries
    anything else.
    """

    inputs: dict[str, Any]
    y: Tensor | None = None
    extra: dict[str, Tensor] = field(default_factory=dict)
    limit: int | None = None  # the size of the user's batches, which no call of their model may exceed
    start: int = 0  # how many rows were read before it
    items: np.ndarray | None = None  # the raw items that its inputs were made from, for a report to show

    def __len__(self) -> int:
        return len(self.inputs.wanted if isinstance(self.inputs, Whole) else next(iter(self.inputs.values())))

    @property
    def separable(self) -> bool:
        """Whether its rows can be sliced, reordered and joined to others."""
        return not isinstance(self.inputs, Whole)

    @property
    def labels(self) -> Tensor:
        return torch.full((len(self),), UNLABELLED) if self.y is None else self.y

    @property
    def has_label(self) -> Tensor:
        """Whether each row has any."""
        return (self.labels != UNLABELLED).reshape(len(self), -1).any(1)

    @property
    def positions(self) -> Tensor:
        """Where its rows came in the data."""
        return self.extra["position"] if "position" in self.extra else self.start + torch.arange(len(self))

    @property
    def shape(self) -> tuple:
        """Equal for batches that can be concatenated."""
        if not self.separable:
            return (id(self),)
        return (self.y is None, *((key, value.shape[1:]) for key, value in self.inputs.items()))

    @property
    def nbytes(self) -> int:
        values = (*tensors_in(self.inputs, depth=5), *self.extra.values())
        return sum(value.nbytes for value in values if value.layout is torch.strided)

    def size_within(self, wanted: int | None = None) -> int:
        """How many of its rows to run at a time."""
        if not self.separable:
            return len(self)
        wanted = wanted or rows_per_batch(sum(value.shape[1:].numel() for value in self.inputs.values()))
        return min(wanted, self.limit or wanted)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With every tensor changed, but for inputs that must stay whole."""
        return replace(
            self,
            inputs={key: change(value) for key, value in self.inputs.items()} if self.separable else self.inputs,
            y=None if self.y is None else change(self.y),
            extra={key: change(value) for key, value in self.extra.items()},
        )

    def to(self, device: torch.device) -> "Batch":
        """On `device`, and in float32 where that has no float64."""
        narrow = not has_float64(device)
        return self.map(lambda x: (x.float() if narrow and x.dtype is torch.float64 else x).to(device))

    def take(self, index: Tensor | slice) -> "Batch":
        taken = self.map(picker(index))
        if self.items is not None:
            taken = replace(taken, items=self.items[index if isinstance(index, slice) else index.numpy(force=True)])
        return taken.with_inputs(self.inputs.take(index)) if isinstance(self.inputs, Whole) else taken

    def with_inputs(self, inputs: dict[str, Any]) -> "Batch":
        return replace(self, inputs=inputs)

    def with_input(self, key: str, value: Tensor) -> "Batch":
        return self.with_inputs({**self.inputs, key: value})

    def with_extra(self, **extra: Tensor) -> "Batch":
        return replace(self, extra={**self.extra, **extra})


def concatenate(batches: list[Batch]) -> Batch:
    first = batches[0]
    shared = [key for key in first.extra if all(key in batch.extra for batch in batches)]
    return Batch(
        {key: torch.cat([batch.inputs[key] for batch in batches]) for key in first.inputs},
        None if first.y is None else torch.cat([batch.labels for batch in batches]),
        {key: torch.cat([batch.extra[key] for batch in batches]) for key in shared},
        max((batch.limit for batch in batches if batch.limit), default=None),
        items=None if any(batch.items is None for batch in batches) else np.concatenate([b.items for b in batches]),
    )


def check_finite(tensors: Iterable[Tensor], what: str, cure: str, batch: Batch | None = None) -> None:
    """Refuse NaN and infinity, naming their rows in `batch` where the tensors have those on their first axis."""
    for tensor in tensors:
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            where = ""
            if batch is not None and tensor.ndim and len(tensor) == len(batch):
                rows = batch.positions[~tensor.isfinite().reshape(len(batch), -1).all(1).cpu()].sort().values.tolist()
                listed = ", ".join(map(str, rows[:5])) + (f" and {len(rows) - 5} or more others" * (len(rows) > 5))
                where = f" in row{'s' * (len(rows) > 1)} {listed}, counting from 0"
            elif batch is not None:
                where = f" in the batch that starts at row {int(batch.positions[0])}"
            raise ValueError(f"{what} contain {'NaN' if tensor.isnan().any() else 'infinity'}{where}. {cure}")


def _input_tensors(batch: Batch) -> list[Tensor]:
    return [x for x in tensors_in(batch.inputs, depth=5) if x.layout is torch.strided and x.is_floating_point()]


def has_gaps(batch: Batch) -> bool:
    """Whether any input is NaN or infinite."""
    return not all(x.sum().isfinite() or x.isfinite().all() for x in _input_tensors(batch))


def check_inputs(batch: Batch, may_be_filled: bool = True) -> None:
    """Refuse infinity, and NaN too unless it `may_be_filled` by the model."""
    if has_gaps(batch):
        tensors = (x.masked_fill(x.isnan(), 0) if may_be_filled else x for x in _input_tensors(batch))
        check_finite(tensors, "The inputs", "Impute or drop those values first.", batch)


def check_logits(logits: Tensor, batch: Batch | None = None) -> None:
    """Refuse logits that are not finite, and blame the inputs of those rows if they are not either."""
    if logits.sum().isfinite() or logits.isfinite().all():
        return
    if batch is not None and len(logits) == len(batch):
        failed = ~logits.isfinite().reshape(len(batch), -1).all(1).cpu()
        check_inputs(batch.with_extra(position=batch.positions).take(failed) if batch.separable else batch, False)
    check_finite([logits], "The model's logits", "Check its weights, and the scale of the inputs.", batch)
