"""The spectral-normalised neural Gaussian process."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..fitting.context import FitContext, HeldOut
from ..fitting.temperature import softmax_temperature
from ..models.activations import Activations
from ..models.headed import Head, Outputs
from ..models.network import Network
from ..runtime.arguments import check_count, check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import LOGIT_PRIOR_SCALE, FeatureScale, categorical
from .shared.settings import check_size


class FourierHead(Head):
    scale: FeatureScale
    frequencies: Tensor  # (random features, features)
    phases: Tensor
    weight: nn.Parameter  # β, (random features, classes)
    covariance_root: Tensor  # R, where R Rᵀ is the posterior covariance of each column of β
    temperature: float
    prior_scale: float = LOGIT_PRIOR_SCALE

    def basis(self, features: Tensor) -> Tensor:
        """Φ, whose inner products approximate the RBF kernel."""
        waves = F.linear(self.scale(features), self.frequencies, self.phases).cos()
        return self.prior_scale * math.sqrt(2 / len(self.phases)) * waves

    @torch.no_grad()
    def set_posterior(self, features: Iterable[Tensor]) -> None:
        """Set the Laplace covariance, the inverse of I + Σ p (1 − p) Φ Φᵀ with p the top probability."""
        identity = torch.eye(len(self.phases), dtype=torch.float64)
        precision = identity.clone()
        for part in features:
            basis = self.basis(part)
            top = (basis @ self.weight).softmax(1).amax(1, keepdim=True)
            precision += ((top * (1 - top) * basis).T @ basis).cpu()
        root = torch.linalg.solve_triangular(torch.linalg.cholesky(precision), identity, upper=False).T
        self.covariance_root = root.float().to(self.phases)

    def logits(self, features: Tensor) -> Tensor:
        """With the mean-field correction for their variance."""
        basis = self.basis(features)
        variance = (basis @ self.covariance_root).square().sum(1, keepdim=True)
        return basis @ self.weight * (1 + math.pi / 8 * variance).rsqrt()

    def forward(self, seen: Activations) -> Outputs:
        logits = self.logits(seen.features)
        return categorical(logits / self.temperature, (math.log(logits.shape[1]) - logits.logsumexp(1)).sigmoid())

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "FourierHead":
        logits = [self.logits(seen.features).cpu() for seen in held_out.activations.chunks(self.phases.device)]
        return self.replaced(temperature=softmax_temperature(torch.cat(logits), held_out.calibration_labels))


@dataclass(kw_only=True, eq=False, repr=False)
class SNGP(FineTuned):
    """Liu et al. (2020): random Fourier features Φ of a spectrally normalised network, and logits g = Φᵀβ.

    It minimises Σ cross-entropy + ‖β‖² / 2. One more pass then gives β a Laplace posterior, and the logits are divided
    by √(1 + π/8 · variance). The score is the Dempster-Shafer measure K / (K + Σ exp g). Labelled validation rows
    set a temperature for the probabilities.

    The classes share one covariance, computed exactly instead of by a moving average, and the mean-field formula
    replaces sampling. Features are centred and scaled once, not layer-normalised, so that distance from the data is
    kept. The paper's guarantee against collapsed features needs residual connections, which are the model's to have.

    Parameters
    ----------
    n_random_features : int
        At most 11,585, for their covariance.
    length_scale : float
        Of the kernel, in units of the features' root mean square distance from their mean.
    """

    spectral_norm: float | None = 6.0
    n_random_features: int = 1024
    length_scale: float = 0.5

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_count(self.n_random_features, "n_random_features")
        check_positive(self.length_scale, "length_scale")

    def _check_network(self, network: Network) -> None:
        widest = max(self.n_random_features, network.n_features, network.n_classes)
        check_size("SNGP's head", (self.n_random_features, widest), "Pass a smaller n_random_features.")

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        count = self.n_random_features
        head = FourierHead(
            scale=FeatureScale.of(seen.features),
            frequencies=torch.randn(count, network.n_features) / self.length_scale,
            phases=2 * math.pi * torch.rand(count),
            weight=nn.Parameter(torch.zeros(count, network.n_classes)),
            covariance_root=torch.empty(0),
            temperature=1.0,
        )

        def loss(seen: Activations, batch: Batch) -> Tensor:
            misfit = F.cross_entropy(head.basis(seen.features) @ head.weight, batch.labels)
            return misfit + head.weight.square().sum() / (2 * len(context.rows))

        def finish() -> nn.Module:
            head.set_posterior(network.observe([batch]).features.to(network.device) for batch in context.rows)
            return head

        return Objective(head, loss, finish=finish)
