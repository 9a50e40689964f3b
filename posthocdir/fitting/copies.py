"""Perturbed copies of held-out rows, which show how a model behaves away from its data."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.rows import Rows
from ..models.activations import Activations
from ..models.network import Network
from ..runtime.progress import progress
from ..tasks.labels import UNLABELLED
from .perturbations import traced_copies

MOST_COPIES = 2048


class Copies(NamedTuple):
    seen: Activations
    source: Tensor  # (copies,), the held-out row that each was made from
    keeps_label: Tensor  # (copies,), false where a person might now name another class

    def misled(self, logits: Tensor) -> Tensor:
        """Which copies get another class than their source does by `logits`."""
        return self.seen.logits.argmax(1) != logits.argmax(1)[self.source]

    def labels(self, of_sources: Tensor) -> Tensor:
        return torch.where(self.keeps_label, of_sources[self.source], UNLABELLED)


def perturbed_copies(rows: Rows, network: Network) -> Copies | None:
    """What the network makes of two copies of each row, or more if rows are few. None if they cannot be perturbed."""
    copies = traced_copies(rows, network, min(MOST_COPIES, max(2 * len(rows), 512), 16 * (len(rows) - 1)))
    if not len(copies):
        return None
    try:
        seen = network.observe(progress(copies, "Running perturbed copies"))
    except (ValueError, IndexError, AssertionError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        warnings.warn(
            f"The model failed on perturbed copies of the held-out rows: {error} So the scores keep their usual "
            "weights, and the probabilities are calibrated for clean rows only.",
            stacklevel=2,
        )
        return None
    return Copies(seen, copies.column("source"), copies.column("keeps_label"))
