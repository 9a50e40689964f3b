"""The usual shape of a fitted method: one run of a network, then a small head."""

from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .adapters.network import Network, Observation
from .parts import Part
from .runtime import full_precision

NUMPY_ROWS = 8
HUGE = 1e12
Outputs = dict[str, Tensor]


class Readout(Part):
    """Maps a dict of inputs to tensors keyed as `Uncertainty` is.

    `head` takes an `Observation`, and gives at least "probs", "total" and "score". It may give "label" as indices.
    """

    network: Network
    head: Part

    def forward(self, inputs: dict[str, Tensor]) -> Outputs:
        seen = self.network(inputs)
        if _autocasting():
            with full_precision():
                return self.read(seen)
        return self.read(seen)

    def read(self, seen: Observation) -> Outputs:
        outputs = self.head(seen)
        taint = seen.logits.sum(1) + seen.scale  # a value that is not finite must reach the score
        return {**outputs, "score": outputs["score"] + (taint - taint), "logits": seen.logits}

    def quick(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """`forward`, but with the head on NumPy where that is faster: a few rows on the CPU."""
        network, rows = self.network, next(iter(inputs.values())).shape[0]
        if rows > NUMPY_ROWS or not self.head.runs_on_numpy or not network.anchor.is_cpu or _autocasting():
            return self(inputs)
        seen = network.observe_few(inputs)
        size = sum(map(abs, chain(seen.scale.tolist(), *seen.logits.tolist())))
        if not size < HUGE:  # or NaN; NumPy would warn of such values
            return self.read(Observation.from_columns({k: torch.as_tensor(v) for k, v in seen.columns().items()}))
        return {**self._view.forward(seen), "logits": seen.logits}

    @cached_property
    def _view(self) -> Any:
        return self.head.on_numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_view"}


def _autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
