"""Evidential deep learning."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.losses import kl_divergence
from ..fitting.context import FitContext
from ..flow.estimator import DirichletEstimator
from ..models.activations import Activations
from ..models.network import Network
from ..runtime.arguments import check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import ConcentrationHead

ANNEALING_EPOCHS = 10


def evidential_loss(alpha: Tensor, labels: Tensor, kl_weight: float) -> Tensor:
    """E‖y − λ‖² + kl_weight · KL(Dir(α̃) ‖ Dir(1)), averaged over the rows. α̃ is α with 1 for the true class."""
    truth, precision = F.one_hot(labels, alpha.shape[1]), alpha.sum(1, keepdim=True)
    mean = alpha / precision
    risk = ((truth - mean).square() + mean * (1 - mean) / (precision + 1)).sum(1)
    return (risk + kl_weight * kl_divergence(alpha.masked_fill(truth.bool(), 1), torch.ones_like(alpha))).mean()


@dataclass(kw_only=True, eq=False, repr=False)
class Evidential(FineTuned, DirichletEstimator):
    """Sensoy et al. (2018), Wang and Ji's EvNet: α = 1 + evidence, scored by the vacuity K / α₀.

    It minimises the expected squared error E‖y − λ‖² plus a KL term that removes evidence from the wrong classes.
    The evidence is an exponential, not the paper's ReLU, which gives no gradient to a row with no evidence and keeps
    probabilities far from 1. The head starts without the KL term, and so takes only 50 `head_steps`.

    Wang and Ji cite the code of Kopetzki et al. (2021). Its KL term has the weight 1 and takes all of α, so it also
    removes the true class's evidence. Here the true class is left out, as Sensoy et al. have it.

    Parameters
    ----------
    kl_weight : float or None
        The weight of the KL term, which rises to this from 0 over ten epochs. None is 1 / (K − 1), an average over
        the wrong classes. The paper's 1 outweighs the squared error when classes are many, and no evidence is left.
    """

    head_steps: int = 50
    kl_weight: float | None = None

    def _check(self, data: Any) -> None:
        super()._check(data)
        if self.kl_weight is not None:
            check_positive(self.kl_weight, "kl_weight", zero=True)

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        head = ConcentrationHead.around(seen, "vacuity", prior=1.0)
        weight = 1 / (network.n_classes - 1) if self.kl_weight is None else self.kl_weight
        steps, ramp = count(), ANNEALING_EPOCHS * context.rows.batches_per_epoch(self.batch_size)

        def loss(seen: Activations, batch: Batch, share: float = 0.0) -> Tensor:
            return evidential_loss(head.alpha(seen), batch.labels, share * weight)

        def annealed(batch: Batch) -> Tensor:
            return loss(network(batch.inputs), batch, min(next(steps) / ramp, 1))

        return Objective(head, loss, annealed, lambda batch: loss(network(batch.inputs), batch, 1.0))
