"""The usual shape of a fitted method: one run of a network, then a small head."""

import torch
from torch import Tensor, nn

from .adapters.network import Network, Observation
from .parts import Part
from .runtime import full_precision

Outputs = dict[str, Tensor]


class Readout(Part):
    """Maps a dict of inputs to tensors keyed as `Uncertainty` is.

    `head` takes an `Observation`, and gives at least "probs", "total" and "score". It may give "label" as indices.
    """

    network: Network
    head: nn.Module

    def forward(self, inputs: dict[str, Tensor]) -> Outputs:
        seen = self.network(inputs)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            with full_precision():
                return self.read(seen)
        return self.read(seen)

    def read(self, seen: Observation) -> Outputs:
        outputs = self.head(seen)
        # a value that is not finite must reach the score, whatever the head made of it
        taint = seen.logits.sum(1) + seen.scale
        return {**outputs, "score": torch.add(outputs["score"], taint - taint), "logits": seen.logits}
