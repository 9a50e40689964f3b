"""A last-layer Laplace posterior, refined by a flow in weight space."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..data.rows import Rows
from ..fitting.context import FitContext, Need
from ..fitting.summary import check_width
from ..fitting.training import train
from ..inference.sampling import SampledHead
from ..models.activations import Activations
from ..models.headed import NetworkWithHead
from ..models.network import Network
from ..runtime import draws
from ..runtime.arguments import check_count, check_positive
from ..teachers.base import PosteriorEstimator
from ..teachers.laplace.kronecker import KroneckerHead, fit_kronecker, head_weights
from .post_net import RadialFlow
from .shared.settings import check_size, schedule_of

TRAINING_SAMPLES = 8


class WeightSamples(SampledHead):
    changes: Tensor  # (features + 1, samples, classes): each sample's weights and bias, less the model's

    def sample_logits(self, seen: Activations) -> Tensor:
        return seen.logits[:, None] + torch.tensordot(F.pad(seen.features, (0, 1), value=1.0), self.changes, 1)


class RefinedPosterior(nn.Module):
    """θ = θ₀ + σ · flow(ε) with ε standard normal, in the eigenbasis of the Laplace posterior N(θ₀, σ²)."""

    feature_basis: Tensor
    class_basis: Tensor
    spread: Tensor
    mode: Tensor

    def __init__(self, laplace: KroneckerHead, weights: Tensor, prior_precision: float, flow_length: int) -> None:
        """`weights` is shaped (classes, features + 1), with the bias last."""
        super().__init__()
        self.register_buffer("feature_basis", torch.block_diag(laplace.feature_basis, torch.ones(1)))
        self.register_buffer("class_basis", laplace.class_basis)
        self.register_buffer("spread", torch.cat([laplace.weight_variances, laplace.bias_variances[None]]).sqrt())
        self.register_buffer("mode", self.feature_basis.T @ weights.T @ self.class_basis.T)
        self.prior_precision = prior_precision
        self.flow = RadialFlow.identity(flow_length, weights.numel())

    def draw(self, pairs: int) -> tuple[Tensor, Tensor]:
        """Antithetic draws of θ − θ₀, and their estimate of KL(posterior ‖ prior), up to a constant."""
        noise = draws.randn(pairs, self.mode.numel(), device=self.mode.device)
        moved, log_determinant = self.flow(torch.cat([noise, -noise]))
        change = self.spread * moved.view(-1, *self.mode.shape)
        return change, (self.prior_precision * (self.mode + change).square().sum((1, 2)) / 2 - log_determinant).mean()

    def negative_elbo(self, batch: Batch, n_rows: int) -> Tensor:
        """Per row of the data, up to a constant."""
        change, divergence = self.draw(TRAINING_SAMPLES // 2)
        features = F.pad(batch.inputs["features"], (0, 1), value=1.0) @ self.feature_basis
        logits = batch.inputs["logits"] + features @ change @ self.class_basis
        return F.cross_entropy(logits.flatten(0, 1), batch.labels.repeat(len(change))) + divergence / n_rows

    @torch.no_grad()
    def head(self, n_samples: int) -> WeightSamples:
        changes = self.feature_basis @ self.draw(-(-n_samples // 2))[0] @ self.class_basis
        return WeightSamples(changes=changes.transpose(0, 1).contiguous())


@dataclass(kw_only=True, eq=False, repr=False)
class RefinedLaplace(PosteriorEstimator):
    """Kristiadi et al. (2022): a radial flow moves samples of the last layer's Laplace posterior toward the true one.

    The flow maximises the ELBO on cached features, so the network is not trained. The score is the mutual information
    of a fixed set of samples. It has ``sample_logits``, and can serve as a teacher.

    The Gaussian is Kronecker-factored, and the flow acts in its whitened coordinates. The likelihood is estimated on
    at most 20,000 rows. n_samples × features × classes may be at most 2²⁷.

    Parameters
    ----------
    epochs, learning_rate, batch_size, weight_decay, optimizer
        Of the flow's training, as for the methods that fine-tune.
    prior_precision : float or None
        None maximises the Laplace marginal likelihood.
    flow_length : int
    n_samples : int
        Rounded up to an even number.

    Attributes
    ----------
    prior_precision_ : float
    """

    epochs: int | None = None
    learning_rate: float = 1e-2
    batch_size: int = 128
    weight_decay: float = 0.0
    optimizer: str = "adam"
    prior_precision: float | None = None
    flow_length: int = 5
    n_samples: int = 64

    def _check(self, data: Any) -> None:
        super()._check(data)
        schedule_of(self)
        if self.prior_precision is not None:
            check_positive(self.prior_precision, "prior_precision")
        check_count(self.flow_length, "flow_length")
        check_count(self.n_samples, "n_samples", least=2)

    def _data_needed(self) -> Need:
        return Need.SQUARES

    def _check_network(self, network: Network) -> None:
        check_width(network)
        shape = (self.n_samples, network.n_features, network.n_classes)
        check_size("RefinedLaplace's samples", shape, "Pass a smaller n_samples, or use Laplace.")

    def _solve(self, context: FitContext) -> nn.Module:
        context = context.only_labelled("RefinedLaplace")
        summary = context.summary
        laplace, self.prior_precision_ = fit_kronecker(context.network, summary, self.prior_precision, self.n_samples)
        weight, bias = head_weights(context.network, summary)
        weights = torch.column_stack([weight, torch.zeros(len(weight)) if bias is None else bias])
        posterior = RefinedPosterior(laplace, weights, self.prior_precision_, self.flow_length)
        cached = Batch({"features": summary.sample.features, "logits": summary.sample.logits}, summary.sample_classes)
        train(
            posterior.to(context.network.device),
            lambda batch: posterior.negative_elbo(batch, summary.count),
            Rows([cached]),
            schedule_of(self),
            description="Refining the posterior",
            verbose=context.verbose,
        )
        return NetworkWithHead(network=context.network, head=posterior.head(self.n_samples))
