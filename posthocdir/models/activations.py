"""What one forward pass shows."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.arrays import picker
from ..runtime.pieces import in_slices
from ..tasks.layouts import Row

HUGE = 1e9  # the square of a larger value, once whitened, could overflow float32


class Activations(NamedTuple):
    """What one forward pass shows, in float32. Where a row has positions, their axes follow the ones below."""

    logits: Tensor  # (rows, classes)
    features: Tensor  # (rows, features), the input of the head
    layers: tuple[Tensor, ...]  # the pooled input and inner activations, each (rows, width)
    scale: Tensor  # (rows,), Euclidean length of the floating-point inputs

    def columns(self) -> dict[str, Tensor]:
        layers = {f"layer{i}": layer for i, layer in enumerate(self.layers)}
        return {"logits": self.logits, "features": self.features, "scale": self.scale, **layers}

    @classmethod
    def from_columns(cls, columns: dict[str, Tensor]) -> "Activations":
        layers = tuple(value for name, value in columns.items() if name.startswith("layer"))
        return cls(columns["logits"], columns["features"], layers, columns["scale"])

    def take(self, index: Tensor | slice) -> "Activations":
        pick = picker(index)
        return self.from_columns({name: pick(value) for name, value in self.columns().items()})

    def flattened(self, layout: Row) -> "Activations":
        """With each position at which features are read as a row. This is all that a head measures."""
        if not layout.has_positions:
            return self
        logits, flatten = layout.picked(self.logits, self.features), layout.flatten
        return Activations(flatten(logits), flatten(self.features), (*map(flatten, self.layers),), self.scale.flatten())

    def in_slices(self, work: Callable[["Activations"], dict[str, Tensor]], size: int) -> dict[str, Tensor]:
        """What `work` gives for all rows, from about `size` of them at a time."""
        return in_slices(lambda some: work(self if some is None else self.take(some)), self.logits.shape[0], size)

    def to(self, device: torch.device) -> "Activations":
        return self.from_columns({name: value.to(device) for name, value in self.columns().items()})

    def within_range(self) -> "Activations":
        """With each row that passes `HUGE` scaled down to it, which keeps its direction and its label."""

        def shrunk(x: Tensor) -> Tensor:
            if not x.numel() or max(-x.min(), x.max()) <= HUGE:
                return x
            x = x.nan_to_num(HUGE)
            return x / (x.abs().reshape(len(x), -1).amax(1) / HUGE).clamp_min(1).view(-1, *[1] * (x.ndim - 1))

        return self.from_columns({name: shrunk(value) for name, value in self.columns().items()})

    def chunks(self, device: torch.device) -> Iterator["Activations"]:
        size = max(8, min(256, 2**14 // self.logits.shape[1]))  # a teacher multiplies rows × classes by its samples
        for start in range(0, len(self.logits), size):
            yield self.take(slice(start, start + size)).to(device)

    @classmethod
    def join(cls, parts: Iterable["Activations"]) -> "Activations":
        tables = [part.columns() for part in parts]
        return cls.from_columns({name: torch.cat([table[name] for table in tables]) for name in tables[0]})
