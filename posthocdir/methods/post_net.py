"""Posterior networks: evidence from class densities in a small latent space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.losses import expected_log_probs, kl_divergence
from ..dirichlet.measures import summarise
from ..fitting.context import FitContext
from ..fitting.statistics import class_means
from ..flow.estimator import DirichletEstimator
from ..models.activations import Activations
from ..models.headed import Outputs
from ..models.network import Network
from ..runtime import draws
from ..runtime.arguments import check_count, check_positive
from ..runtime.fitted import FittedModule
from ..runtime.imports import require
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import LOG_ALPHA_RANGE, CentredHead, FeatureScale, bounded_exp, count_single

LATENT_RANGE = (4, 32)


class RadialFlow(FittedModule):
    """Radial transforms in sequence (Rezende and Mohamed, 2015). Axes after the weights' first hold separate flows."""

    centres: nn.Parameter  # (layers, ..., width)
    alphas: nn.Parameter  # (layers, ..., 1), before pyro's softplus
    betas: nn.Parameter

    @classmethod
    def identity(cls, layers: int, *shape: int) -> "RadialFlow":
        """A flow on points shaped (rows, *shape) that starts by moving nothing."""
        alphas, betas = (nn.Parameter(torch.zeros(layers, *shape[:-1], 1)) for _ in range(2))
        return cls(centres=nn.Parameter(0.1 * draws.randn(layers, *shape)), alphas=alphas, betas=betas)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The moved points, and ln |det J|."""
        radial = require("pyro.distributions.transforms.radial").ConditionedRadial
        # in this unit a standard normal has radius 1, so the weights have the same scale at any width
        unit = points.shape[-1] ** 0.5
        points, log_determinant = points / unit, torch.zeros_like(points[..., 0])
        for centre, alpha, beta in zip(self.centres / unit, self.alphas, self.betas, strict=True):
            transform = radial((centre, alpha, beta))  # new on each call, since it caches its last input
            moved = transform(points)
            points, log_determinant = moved, log_determinant + transform.log_abs_det_jacobian(points, moved)
        return points * unit, log_determinant


class DensityHead(CentredHead):
    scale: FeatureScale
    projection: nn.Parameter  # (features, latent), times √features so that its entries, like the rest, are near 1
    means: nn.Parameter  # (classes, latent); with `log_spreads`, the first layer of each class's flow
    log_spreads: nn.Parameter
    flow: RadialFlow
    log_counts: Tensor  # (classes,)
    log_alpha_range: Sequence[float] = LOG_ALPHA_RANGE

    def log_density(self, latent: Tensor) -> Tensor:
        """ln p(z | c), shaped (rows, classes)."""
        base, log_determinant = self.flow((latent[:, None] - self.means) * (-self.log_spreads).exp())
        return log_determinant - (self.log_spreads + (base.square() + math.log(2 * math.pi)) / 2).sum(-1)

    def log_evidence(self, seen: Activations) -> Tensor:
        return self.log_counts + self.log_density(
            self.scale(seen.features) @ self.projection / len(self.projection) ** 0.5
        )

    def forward(self, seen: Activations) -> Outputs:
        log_evidence = self.log_evidence(seen)
        # far from the data α rounds to 1, so the score and the label are read before that
        outputs = summarise(1 + bounded_exp(log_evidence, self.log_alpha_range))
        return {**outputs, "score": -log_evidence.logsumexp(1), "label": log_evidence.argmax(1)}


@dataclass(kw_only=True, eq=False, repr=False)
class PostNet(FineTuned, DirichletEstimator):
    """Charpentier et al. (2020): α_c = 1 + N_c · p(z | c), with a radial flow per class on a latent z.

    N_c counts the class's training rows. It minimises −E[ln λ_y] − entropy_weight · H[Dir(α)], and the score is
    −ln Σ_c N_c p(z | c), which falls as the precision α₀ rises.

    z is a linear map of the last features. In place of the paper's BatchNorm it starts as their principal components,
    and each flow begins with a shift and scale that start at the class's own. The first classifier is thus a Gaussian
    one, which a few epochs can refine. It takes only 50 `head_steps`: the loss rewards ratios of densities, and many
    fast steps trade the densities themselves for those.

    Parameters
    ----------
    latent_dim : int or None
        None is classes − 1, the dimension that the class means span, kept between 4 and 32. It is never more than
        the number of features.
    flow_length : int
    entropy_weight : float
    """

    head_steps: int = 50
    latent_dim: int | None = None
    flow_length: int = 6
    entropy_weight: float = 1e-5

    def _check(self, data: Any) -> None:
        super()._check(data)
        if self.latent_dim is not None:
            check_count(self.latent_dim, "latent_dim")
        check_count(self.flow_length, "flow_length")
        check_positive(self.entropy_weight, "entropy_weight", zero=True)

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        fewest, most = LATENT_RANGE
        width = min(self.latent_dim or min(max(network.n_classes - 1, fewest), most), network.n_features)
        scale = FeatureScale.of(seen.features)
        features = scale(seen.features)
        directions = torch.pca_lowrank(features, min(width, len(features)), center=False)[2]
        projection = F.pad(directions, (0, width - directions.shape[1]))
        latent = features @ projection
        means = class_means(latent, labels, network.n_classes)
        spread = (latent - means[labels]).square().mean().sqrt().clamp_min(1e-3)
        head = DensityHead(
            scale=scale,
            projection=nn.Parameter(projection * network.n_features**0.5),
            means=nn.Parameter(means),
            log_spreads=nn.Parameter(torch.full_like(means, float(spread.log()))),
            flow=RadialFlow.identity(self.flow_length, *means.shape),
            log_counts=context.rows.labels.bincount(minlength=network.n_classes).float().log(),
            single_rows=count_single(context.rows.labels),
        )

        def loss(seen: Activations, batch: Batch) -> Tensor:
            alpha = 1 + bounded_exp(head.log_evidence(seen))
            flatness = kl_divergence(alpha, torch.ones_like(alpha)).mean()  # a constant minus the entropy
            return F.nll_loss(expected_log_probs(alpha), batch.labels) + self.entropy_weight * flatness

        return Objective(head, loss)
