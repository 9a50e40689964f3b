"""Belief matching: variational inference on each row's class probabilities."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.losses import expected_log_probs, kl_divergence
from ..fitting.context import FitContext
from ..flow.estimator import DirichletEstimator
from ..models.activations import Activations
from ..models.network import Network
from ..runtime.arguments import check_choice, check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import ConcentrationHead


def negative_elbo(alpha: Tensor, labels: Tensor, prior: float, kl_weight: float) -> Tensor:
    """ψ(α₀) − ψ(α_y) + kl_weight · KL(Dir(α) ‖ Dir(prior)), averaged over the rows."""
    divergence = kl_divergence(alpha, torch.full_like(alpha, prior)).mean()
    return F.nll_loss(expected_log_probs(alpha), labels) + kl_weight * divergence


@dataclass(kw_only=True, eq=False, repr=False)
class BeliefMatching(FineTuned, DirichletEstimator):
    """Joo et al. (2020): α = exp(logits), trained on −E[ln λ_y] + kl_weight · KL(Dir(α) ‖ Dir(prior)).

    The minimum is at α = prior + p(y | x) / kl_weight. The network is fine-tuned, where the paper trains it from
    scratch, and the level of ln α is a learnt function of the last features.

    Parameters
    ----------
    prior : float
        The prior's concentration for each class.
    kl_weight : float
        Joo et al.'s value. 1 gives the plain ELBO of Mai et al.'s Eq. 4.
    measure : {"epistemic", "differential_entropy"}
        The score: mutual information, or the Dirichlet's own entropy as in Mai et al. ONNX cannot run the second.
    """

    prior: float = 1.0
    kl_weight: float = 0.01
    measure: str = "epistemic"

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_positive(self.prior, "prior")
        check_positive(self.kl_weight, "kl_weight")
        check_choice(self.measure, "measure", ("epistemic", "differential_entropy"))

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        head = ConcentrationHead.around(seen, self.measure)

        def loss(seen: Activations, batch: Batch) -> Tensor:
            return negative_elbo(head.alpha(seen), batch.labels, self.prior, self.kl_weight)

        return Objective(head, loss)

    def export_onnx(self, path: str | Path, example: Any) -> None:
        """As for every estimator, unless the score is the differential entropy."""
        if self.measure == "differential_entropy":
            raise ValueError("ONNX has no log-gamma, which differential entropy needs. Fit with measure='epistemic'.")
        super().export_onnx(path, example)
