"""What teachers share: predictions come from samples of the logits."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.network import Network, Observation, check_inputs, check_logits
from ..adapters.rows import Batch
from ..base import UncertaintyEstimator
from ..dirichlet.measures import summarise_samples
from ..parts import Part
from ..readout import Outputs, Readout
from ..runtime import full_precision

Known = tuple[Network, Tensor]  # a network that has already run on the inputs, and its logits


def logits_of(network: Network, inputs: dict[str, Tensor]) -> Tensor:
    """One of several passes over `inputs`, which a model that works in place must not spoil for the next."""
    return network({key: value.clone() for key, value in inputs.items()}).logits


class SampledHead(Part):
    """The head of a `Readout` whose posterior covers the last layer only, so that one forward pass serves."""

    def sample_logits(self, seen: Observation) -> Tensor:
        raise NotImplementedError

    def forward(self, seen: Observation) -> Outputs:
        return summarise_samples(self.sample_logits(seen))


class SampledNetwork(Part):
    """A posterior that needs a forward pass per sample."""

    def sample_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: dict[str, Tensor]) -> Outputs:
        autocast = torch.is_autocast_enabled(next(self.buffers()).device.type)
        with full_precision() if autocast else nullcontext():  # rounding would pass for disagreement
            logits = self.sample_logits(inputs)
            outputs = summarise_samples(logits)
        # a value that is not finite must reach the score
        taint = logits.sum((1, 2)) + sum(x.reshape(x.shape[0], -1).to(logits).sum(1) for x in inputs.values())
        return {**outputs, "score": outputs["score"] + (taint - taint)}


class Members(SampledNetwork):
    """One network per sample."""

    networks: list[Network]

    def sample_logits(self, inputs: dict[str, Tensor], known: Known | None = None) -> Tensor:
        logits = [
            known[1].to(network.device) if known and network is known[0] else logits_of(network, inputs)
            for network in self.networks
        ]
        return self.combine(torch.stack(logits, 1))

    def combine(self, logits: Tensor) -> Tensor:
        """The samples, from each network's logits."""
        return logits


@dataclass(kw_only=True, eq=False, repr=False)
class Teacher(UncertaintyEstimator):
    """A posterior over networks. `_fit` returns a `SampledNetwork`, or a `Readout` with a `SampledHead`."""

    @torch.no_grad()
    @full_precision()
    def _samples(self, batch: Batch, seen: Observation | None = None) -> Tensor:
        """Logits on the CPU, shaped (rows, samples, classes). `seen`, from `network_`, may save a forward pass."""
        module: Any = self.module_
        if isinstance(module, Members) and seen is not None:
            logits = module.sample_logits(batch.inputs, (self.network_, seen.logits))
        elif not isinstance(module, Readout):
            logits = module.sample_logits(batch.inputs)
        else:
            head: Any = module.head
            if seen is None or module.network is not self.network_:
                seen = module.network.observe([batch])
            logits = torch.cat([head.sample_logits(part) for part in seen.chunks(module.network.device)])
        check_logits(logits)
        return logits.cpu()

    def sample_logits(self, x: Any) -> np.ndarray:
        """Logits drawn from the posterior, shaped (rows, samples, classes). The same `x` gives the same draws."""
        parts = []
        for batch in self._batches(x):
            check_inputs(batch)
            parts.append(self._samples(batch).numpy())
        return np.concatenate(parts)
