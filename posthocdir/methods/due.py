"""Deterministic uncertainty estimation: a sparse Gaussian process on the last features."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.measures import summarise_samples
from ..fitting.context import FitContext
from ..models.activations import Activations
from ..models.headed import Outputs
from ..models.network import Network
from ..runtime.arguments import check_count
from ..runtime.generators import draw_seed
from ..runtime.imports import require
from ..runtime.precision import has_float64, like, wide
from ..teachers.laplace.kronecker import antithetic_noise
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import LOGIT_PRIOR_SCALE, CentredHead, FeatureScale, count_single, squared_distances
from .shared.settings import check_size

MIN_INDUCING = 20


class InducingHead(CentredHead):
    """A trained variational process as plain tensors. With u = L⁻¹ k(Z, φ), class c has the mean uᵀ m_c and the
    variance k(φ, φ) + uᵀ (S_c − I) u."""

    scale: FeatureScale  # in length scales
    points: Tensor  # Z, (inducing, features)
    whitener: Tensor  # L⁻ᵀ times the kernel's amplitude
    means: Tensor  # (inducing, classes)
    roots: Tensor  # (classes, inducing, inducing), of S_c
    prior_variance: float
    noise: Tensor  # (samples, classes), fixed so that predictions repeat

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits' means and variances, each shaped (rows, classes)."""
        white = (-squared_distances(self.scale(features), self.points) / 2).exp() @ self.whitener
        unexplained = (self.prior_variance - white.square().sum(1, keepdim=True)).clamp_min(0)
        return white @ self.means, unexplained + (white @ self.roots).square().sum(2).T

    def forward(self, seen: Activations) -> Outputs:
        mean, variance = self.moments(seen.features)
        return summarise_samples(mean[:, None] + variance.sqrt()[:, None] * self.noise)


def variational_process(points: Tensor, n_classes: int, length_scale: float) -> Any:
    """GPyTorch's whitened variational process: one output per class, which share an RBF kernel and `points`."""
    gp = require("gpytorch", "gp")

    class Process(gp.models.ApproximateGP):  # type: ignore[name-defined]
        def __init__(self) -> None:
            values = gp.variational.CholeskyVariationalDistribution(len(points), batch_shape=torch.Size([n_classes]))
            super().__init__(gp.variational.VariationalStrategy(self, points, values))
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel())
            self.kernel.base_kernel.lengthscale = length_scale
            self.kernel.outputscale = LOGIT_PRIOR_SCALE**2

        def forward(self, x: Tensor) -> Any:
            return gp.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))

    return Process()


@torch.no_grad()
def inducing_head(process: Any, scale: FeatureScale, noise: Tensor) -> InducingHead:
    """What `process` predicts from features scaled by `scale`, without GPyTorch."""
    strategy, amplitude = process.variational_strategy, float(process.kernel.outputscale)
    length = float(process.kernel.base_kernel.lengthscale)
    points, values = wide(strategy.inducing_points) / length, strategy.variational_distribution
    identity = torch.eye(len(points)).to(points)
    root = torch.linalg.cholesky(
        amplitude * (-squared_distances(points, points) / 2).exp() + strategy.jitter_val * identity
    )
    return InducingHead(
        scale=FeatureScale(mean=scale.mean, radius=scale.radius * length),
        points=like(points, noise),
        whitener=amplitude * like(torch.linalg.solve_triangular(root, identity, upper=False).T, noise),
        means=values.mean.T.clone(),
        roots=values.lazy_covariance_matrix.cholesky().to_dense(),
        prior_variance=amplitude + strategy.jitter_val,
        noise=noise,
    )


@dataclass(kw_only=True, eq=False, repr=False)
class DUE(FineTuned):
    """van Amersfoort et al. (2021): an inducing-point Gaussian process on a spectrally normalised network.

    It maximises the ELBO, Σ E[ln softmax(f)_y] − KL(q(u) ‖ p(u)), over the process and the network together. The
    score is the mutual information. The paper's is ``total``, which also rises where classes overlap. Fitting needs
    GPyTorch, from the extra "gp"; predicting does not.

    As in the paper, the inducing points start at k-means centres and the length scale at the typical distance between
    rows. Here the classes share the kernel and the points, and BatchNorm is not bounded. The paper's guarantee
    against collapsed features needs residual connections, which are the model's to have. classes × n_inducing² may be
    at most 2²⁷.

    Parameters
    ----------
    n_inducing : int or None
        None is one per class, and at least 20.
    n_samples : int
        Draws of the logits, in training and prediction.
    """

    spectral_norm: float | None = 3.0
    n_inducing: int | None = None
    n_samples: int = 64

    def _check(self, data: Any) -> None:
        super()._check(data)
        if self.n_inducing is not None:
            check_count(self.n_inducing, "n_inducing")
        check_count(self.n_samples, "n_samples", least=2)
        require("gpytorch", "gp")

    def _inducing_count(self, n_classes: int) -> int:
        return self.n_inducing or max(n_classes, MIN_INDUCING)

    def _check_network(self, network: Network) -> None:
        count = self._inducing_count(network.n_classes)
        check_size("DUE's covariances", (network.n_classes, count, count), "Pass a smaller n_inducing, or use SNGP.")

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        scale, n_classes = FeatureScale.of(seen.features), network.n_classes
        clusters = KMeans(min(self._inducing_count(n_classes), len(labels)), n_init=1, random_state=draw_seed())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # equal points are harmless, given the jitter
            points = torch.tensor(clusters.fit(scale(seen.features).numpy()).cluster_centers_)
        process = variational_process(points, n_classes, length_scale=2**0.5)  # the root mean square distance
        half = antithetic_noise(self.n_samples, n_classes)
        noise = torch.cat([half, -half]).to(network.device)
        solved_in = torch.float64 if has_float64(network.device) else torch.float32

        def loss(seen: Activations, batch: Batch) -> Tensor:
            # not SoftmaxLikelihood, which transposes a batch with as many rows as there are classes
            with require("gpytorch").settings.linalg_dtypes(solved_in):
                f = process(scale(seen.features))
            logits = (
                f.mean.T[..., None] + f.stddev.T[..., None] * (torch.randn_like(noise) if process.training else noise).T
            )
            misfit = F.cross_entropy(logits, batch.labels[:, None].expand(-1, len(noise)))
            return misfit + process.variational_strategy.kl_divergence().sum() / len(context.rows)

        def finish() -> InducingHead:
            single = count_single(torch.tensor(clusters.labels_))
            return inducing_head(process, scale, noise).replaced(single_rows=single)

        return Objective(nn.ModuleList([scale, process]), loss, finish=finish)
