"""Distance to the k-th nearest training row."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base import UncertaintyEstimator
from ..fitting.context import FitContext
from ..fitting.summary import SAMPLE_ROWS
from ..models.activations import Activations
from ..models.headed import NetworkWithHead
from ..runtime import draws
from ..runtime.arguments import check_count
from .shared.heads import DistanceHead

ROWS_PER_NEIGHBOUR = 1000  # the paper takes k = 50 for CIFAR-10's 50,000 rows


class NeighbourHead(DistanceHead):
    bank: Tensor  # (rows, features), of unit length or zero
    offsets: Tensor  # (rows,), −‖bank‖² / 2
    k: int

    def rows_kept(self) -> str:
        return f"the last features of {len(self.bank)} training rows, as KNN's bank"

    def coordinates(self, seen: Activations) -> Tensor:
        return F.normalize(seen.features, dim=1)

    def distance(self, seen: Activations) -> Tensor:
        unit = self.coordinates(seen)
        index = F.linear(unit, self.bank, self.offsets).topk(self.k).indices[:, -1]
        # measured again, because a dot product rounds short distances away
        return torch.linalg.vector_norm(unit - self.bank[index], dim=1)


@dataclass(kw_only=True, eq=False, repr=False)
class KNN(UncertaintyEstimator):
    """The score of Sun et al. (2022): the distance from the normalised last features to their k-th nearest neighbour.

    The neighbours come from a bounded random sample of the training rows, where the paper keeps all. Probabilities
    are the model's own, and no labels are needed.

    Parameters
    ----------
    k : int or None
        None takes one per thousand rows of the bank, the paper's ratio on CIFAR-10.
    bank_size : int
        The most rows kept, up to 20,000. Fewer are kept if their activations would pass 256 MiB.

    Attributes
    ----------
    k_ : int
    """

    k: int | None = None
    bank_size: int = 10_000

    _takes_tasks = True

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_count(self.bank_size, "bank_size")
        if self.bank_size > SAMPLE_ROWS:
            raise ValueError(f"bank_size={self.bank_size} is over the limit. Pass at most {SAMPLE_ROWS}.")
        if self.k is not None:
            check_count(self.k, "k")

    def _solve(self, context: FitContext) -> nn.Module:
        features = context.summary.sample.features
        bank = F.normalize(features[draws.randperm(len(features))[: self.bank_size]], dim=1)
        self.k_ = -(-len(bank) // ROWS_PER_NEIGHBOUR) if self.k is None else int(self.k)
        if self.k_ > len(bank):
            raise ValueError(f"k={self.k_} is more than the {len(bank)} rows in the bank. Pass a smaller k.")
        return NetworkWithHead(
            network=context.network, head=NeighbourHead(bank=bank, offsets=-bank.square().sum(1) / 2, k=self.k_)
        )
