"""How a batch marks the positions of its first input that are no data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .calling import Inputs

EXTRA = 3  # positions that a longer version has, at the least


@dataclass(frozen=True)
class Padding:
    """By another input, or else by a value that fills the first. With neither there is none."""

    keys: Sequence[str] = ()  # the names that the other input may have
    kind: Any = None  # the value that marks real positions in it; or "lengths"; or "shares" of the padded length
    axis: int = 1  # of the first input's positions
    fill: float | None = None

    def key(self, inputs: Inputs) -> str | None:
        for key in self.keys:
            if key in inputs:
                return key
        return None

    def real(self, inputs: Inputs) -> Tensor | None:
        """True at the real positions, which lie on the last axis."""
        if (key := self.key(inputs)) is None:
            return None if self.fill is None else _unpadded(next(iter(inputs.values())), self.fill)
        if not isinstance(self.kind, str):
            return inputs[key] == self.kind
        size, lengths = next(iter(inputs.values())).shape[self.axis], inputs[key].reshape(-1, 1)
        return torch.arange(size, device=lengths.device) < (
            lengths if self.kind == "lengths" else (size * lengths).round()
        )

    def spread(self, real: Tensor, main: Tensor) -> Tensor:
        """`real`, in a shape that broadcasts over the first input."""
        if real.ndim == main.ndim:
            return real
        return (
            real.view(*real.shape, *[1] * (main.ndim - 2))
            if self.axis == 1
            else real.view(len(real), *[1] * (main.ndim - 2), -1)
        )

    def showing(self, inputs: Inputs, real: Tensor) -> Inputs:
        """`inputs`, saying that just these positions are real. Lengths can only hide the end of a row."""
        (name, main), key = next(iter(inputs.items())), self.key(inputs)
        if key is None:
            return {**inputs, name: main.where(self.spread(real, main), self.fill or 0)}
        if not isinstance(self.kind, str):
            return {**inputs, key: (real == bool(self.kind)).to(inputs[key].dtype)}
        counts = real.sum(1) if self.kind == "lengths" else real.float().mean(1)
        return {**inputs, key: counts.to(inputs[key].dtype).view_as(inputs[key])}

    def shortened(self, inputs: Inputs) -> Inputs | None:
        """With rows of falling lengths, or None if there is no way to say so."""
        if (real := self.real(inputs)) is None:
            return None
        shares = torch.linspace(0.9, 0.3, len(real), device=real.device).view(-1, *[1] * (real.ndim - 1))
        return self.showing(inputs, real & (real.cumsum(-1) <= (shares * real.sum(-1, keepdim=True)).ceil()))

    def refilled(self, inputs: Inputs, real: Tensor | None = None) -> Iterator[Inputs]:
        """With other values at the padding, or wherever `real` is false."""
        if self.key(inputs) is not None and (real := self.real(inputs) if real is None else real) is not None:
            name, main = next(iter(inputs.items()))
            other = main + 1 if main.is_floating_point() else torch.where(main == main.max(), main.min(), main.max())
            yield {**inputs, name: main.where(self.spread(real, main), other)}

    def longer(self, inputs: Inputs) -> Iterator[Inputs]:
        """The same rows with more padding, in each way that the model might recognise it."""
        main, real = next(iter(inputs.values())), self.real(inputs)
        if main.ndim not in (2, 3) and real is None:
            return
        size = main.shape[self.axis]
        more = min(size, EXTRA if real is None or not main.is_floating_point() else size // 4 + EXTRA)
        fills = [0] if main.is_floating_point() else {0, int(main.select(self.axis, -1).flatten().cpu().mode().values)}

        def extended(x: Tensor, axis: int, fill: Any) -> Tensor:
            return torch.cat([x, torch.full_like(x.narrow(axis, 0, more), fill)], axis)

        for fill in fills if self.fill is None else [self.fill]:
            padded = {k: x for k, x in inputs.items() if x.ndim > 1 and x.shape[self.axis] == size}
            longer = inputs | {k: extended(x, self.axis, fill if x is main else 0) for k, x in padded.items()}
            yield longer if real is None else self.showing(longer, extended(real, -1, False))


def _unpadded(main: Tensor, fill: float) -> Tensor:
    """True from each row's first value that is no `fill` to its last."""
    filled = (main != fill if main.ndim == 2 else (main != fill).any(2)).long()
    before = filled.cumsum(1)
    return (before > 0) & (before - filled < before[:, -1:])
