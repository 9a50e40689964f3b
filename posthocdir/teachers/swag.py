"""SWAG: a Gaussian fitted to the path of stochastic gradient descent."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..fitting.context import FitContext, Need
from ..fitting.training import Schedule, train
from ..inference.sampling import Members
from ..models.network import Network
from ..runtime import draws
from ..runtime.arguments import check_count, check_positive
from .base import PosteriorEstimator
from .objective import Objective
from .weights import Logits, check_copies, flatten, networks_at, working_copy

MIN_STEPS = 900
STEP_FRACTION = 1.0  # learning rate × largest curvature; with momentum 0.9, descent is stable up to 3.8


def swag_draws(snapshots: Tensor, n_samples: int, scale: float) -> Iterator[Tensor]:
    """Draws from N(mean, scale · (diag(Σ) + Σ)), where Σ is the covariance of the rows of `snapshots`."""
    mean = snapshots.mean(0)
    deviations = (snapshots - mean) / math.sqrt(len(snapshots) - 1)
    spread = deviations.norm(dim=0)
    for _ in range(n_samples):
        yield mean + math.sqrt(scale) * (
            spread * draws.randn_like(mean) + draws.randn(len(snapshots)).to(mean) @ deviations
        )


@dataclass(kw_only=True, eq=False, repr=False)
class SWAG(PosteriorEstimator):
    """Stochastic weight averaging with a Gaussian (Maddox et al., 2019), from the trained model.

    SGD runs at a constant rate η, as v ← 0.9 v + ∇loss, θ ← θ − η v. Evenly spaced snapshots give a mean and a
    covariance Σ, and samples come from N(mean, scale · (diag(Σ) + Σ)), each with its own BatchNorm statistics. There is
    no temperature: η and the batch size set the spread.

    Parameters
    ----------
    n_samples : int
    rank : int
        The number of snapshots.
    epochs : int or None
        None is as many as it takes to reach 900 steps.
    learning_rate : float or None
        η. None is the inverse of the loss's largest curvature.
    scale : float
        The paper's is 0.5.
    batch_size : int
    weight_decay : float

    Attributes
    ----------
    learning_rate_ : float
    """

    n_samples: int = 10
    rank: int = 20
    epochs: int | None = None
    learning_rate: float | None = None
    scale: float = 0.5
    batch_size: int = 64
    weight_decay: float = 1e-4

    def _data_needed(self) -> Need:
        return Need.ALL_ROWS

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_count(self.n_samples, "n_samples", 2)
        check_count(self.rank, "rank", 2)
        check_count(1 if self.epochs is None else self.epochs, "epochs")
        check_count(self.batch_size, "batch_size")
        check_positive(self.learning_rate, "learning_rate", optional=True)
        check_positive(self.scale, "scale")
        if self.weight_decay != 0:
            check_positive(self.weight_decay, "weight_decay")

    def _check_network(self, network: Network) -> None:
        check_copies(network, self.n_samples + self.rank, "Pass a smaller n_samples or rank, or use Laplace().")

    def _solve(self, context: FitContext) -> nn.Module:
        context = context.only_labelled("SWAG")
        weights = swag_draws(self._snapshots(context), self.n_samples, self.scale)
        return Members(networks=networks_at(context.network, weights, context.rows))

    def _stable_rate(self, context: FitContext) -> float:
        objective = Objective(Logits(working_copy(context.network)), context.rows, self.batch_size)
        return STEP_FRACTION / max(objective.top_curvature(torch.ones_like(objective.trained)), 1.0)

    def _snapshots(self, context: FitContext) -> Tensor:
        network, epoch = working_copy(context.network), context.rows.batches_per_epoch(self.batch_size)
        epochs = self.epochs or -(-MIN_STEPS // epoch)
        steps = epochs * epoch
        if steps < 2:
            raise ValueError(f"epochs={epochs} is one step on so few rows, and SWAG needs two. Pass more epochs.")
        self.learning_rate_ = self.learning_rate or self._stable_rate(context)
        moments = {-(-i * steps // self.rank) for i in range(1, self.rank + 1)}
        clock = count(1)
        snapshots = []

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(network(batch.inputs).logits, batch.labels)

        def collect(batch: Batch) -> None:
            if next(clock) in moments:
                snapshots.append(flatten(network.parameters()))

        schedule = Schedule(epochs, self.learning_rate_, self.batch_size, self.weight_decay, optimizer="sgd")
        train(network, loss, context.rows, schedule, after_step=collect, description="SWAG", verbose=context.verbose)
        return torch.stack(snapshots)
