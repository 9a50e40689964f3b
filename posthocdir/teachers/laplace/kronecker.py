"""A last-layer Laplace posterior with Kronecker-factored curvature, in closed form.

The precision of the weights is G ⊗ A + δ I, with G = Σ diag(p) − p pᵀ and A = ΦᵀΦ / N, and that of the bias is
G + δ I. With eigenpairs (U, g) of G and (V, a) of A, the logits' covariance at features φ is U diag(s) Uᵀ, where
s_i = Σ_j (Vᵀφ)_j² / (g_i a_j + δ) + 1 / (g_i + δ). Nothing of size rows × classes × classes is built.

A factor too wide to keep is approximated: G by its diagonal, and A by its leading eigenpairs and the mean of the rest.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F
from torch.quasirandom import SobolEngine

from ...fitting.context import HeldOut
from ...fitting.statistics import leading_spectrum
from ...fitting.summary import Summary
from ...inference.sampling import SampledHead
from ...models.activations import Activations
from ...models.network import Network
from ...runtime import draws
from ...runtime.generators import draw_seed
from ...tasks import masks
from ...tasks.labels import UNLABELLED

JUDGING_ROWS, JUDGING_VALUES, JUDGING_PAIRS = 1024, 2**16, 16  # the most rows, rows × classes and draws that judge a δ
RANK = 256  # of a feature factor that is too wide to keep
SOBOL_WIDTH = 1024  # past this, Sobol points are slow to scramble and no better than random ones
SLACK = 0.01  # nats of held-out NLL that the posterior's spread may cost


class KroneckerHead(SampledHead):
    class_basis: Tensor  # Uᵀ, centred: softmax ignores a shift of all logits. Empty where G is diagonal
    feature_basis: Tensor  # V, or its leading columns
    weight_variances: Tensor  # (axes, classes), 1 / (g_i a_j + δ), with a last row for all that those leave out
    bias_variances: Tensor  # (classes,)
    noise: Tensor  # (samples, classes), fixed so that predictions repeat

    def variances(self, features: Tensor) -> Tensor:
        """s, shaped (rows, classes)."""
        along = features @ self.feature_basis
        squares = along.square()
        if along.shape[1] < features.shape[1]:
            squares = torch.cat([squares, (features - along @ self.feature_basis.T).square().sum(1, keepdim=True)], 1)
        return torch.addmm(self.bias_variances, squares, self.weight_variances)

    def sample_logits(self, seen: Activations) -> Tensor:
        spread = self.variances(seen.features).sqrt()[:, None] * self.noise
        spread = spread @ self.class_basis if len(self.class_basis) else spread
        return seen.logits[:, None] + torch.cat([spread, -spread], 1)

    def thinned(self, pairs: int) -> "KroneckerHead":
        """With its first draws only."""
        return self.replaced(noise=_unit_variance(self.noise[:pairs]))

    def softmax_trace(self, seen: Activations) -> Tensor:
        """tr((diag(p) − p pᵀ) Σ), the correction in Wang and Ji's Eq. 19."""
        p, basis = seen.logits.softmax(1), self.class_basis.T
        shares = p @ basis.square() - (p @ basis).square() if len(basis) else p * (1 - p)
        return (self.variances(seen.features) * shares).sum(1).clamp_min(0)


def _unit_variance(noise: Tensor) -> Tensor:
    return noise / noise.square().mean(0).sqrt()


def head_weights(network: Network, summary: Summary) -> tuple[Tensor, Tensor | None]:
    """The last layer's weights or, where the head is not linear, those of the least-squares linear stand-in."""
    if (weights := network.head_weights()) is not None:
        return weights
    features, logits = summary.sample.features.double(), summary.sample.logits.double()
    centred, logits = features - features.mean(0), masks.centred(logits)
    tall = len(centred) >= centred.shape[1]  # the same ridge solution, from the smaller of two squares
    gram = centred.T @ centred if tall else centred @ centred.T
    gram.diagonal().add_(1e-4 * gram.trace() / centred.shape[1] + 1e-12)
    offsets = logits - logits.mean(0)
    weight = (
        torch.linalg.solve(gram, centred.T @ offsets) if tall else centred.T @ torch.linalg.solve(gram, offsets)
    ).T
    return weight.float(), (logits.mean(0) - weight @ features.mean(0)).float()


def best_prior_precision(curvatures: Tensor, squared_norm: float, repeats: Tensor | float = 1.0) -> float:
    """The δ that maximises the marginal likelihood: δ ‖θ‖² = Σ λ / (λ + δ), over the curvature's eigenvalues λ."""

    def excess(log_precision: float) -> float:
        precision = math.exp(log_precision)
        return precision * squared_norm - float((repeats * curvatures / (curvatures + precision)).sum())

    low, high = math.log(1e-6), math.log(1e8)
    return math.exp(low if excess(low) >= 0 else high if excess(high) <= 0 else brentq(excess, low, high, xtol=1e-5))


def antithetic_noise(n_samples: int, width: int) -> Tensor:
    """Half of the draws, whose negatives are the other half, scaled to unit variance in each column.

    Every row meets the same draws, so their error does not average out over rows. Sobol points make it smaller.
    """
    pairs = -(-n_samples // 2)
    if width > SOBOL_WIDTH:
        return _unit_variance(draws.randn(pairs, width))
    points = SobolEngine(width, scramble=True, seed=draw_seed()).draw(pairs, dtype=torch.float64)
    return _unit_variance(torch.special.ndtri(points.clamp(1e-9, 1 - 1e-9)).float())


def _validated_precision(posterior: Callable[[float], KroneckerHead], least: float, held_out: HeldOut) -> float:
    """The least δ from `least` up whose mean predicts the held-out rows about as well as the model does.

    The marginal likelihood gives far too wide a posterior on an overfitted model, or with many classes. Both are judged
    at the model's best temperature, or width would pass for calibration. A row without a trusted label is taken to
    follow the model's own probabilities.
    """
    seen, labels = held_out.activations, held_out.calibration_labels
    choices = partial(held_out.network.task.likelihood.choices, axis=-1)
    temperature = held_out.temperature
    rows = draws.randperm(len(seen.logits))[: min(JUDGING_ROWS, max(JUDGING_VALUES // seen.logits.shape[1], 64))]
    seen = seen._replace(layers=()).take(rows)
    truth = choices(seen.logits / temperature).softmax(-1)
    if labels is not None:
        known = labels[rows] != UNLABELLED
        truth[known] = F.one_hot(labels[rows][known], truth.shape[-1]).float()

    def loss(samples: Tensor) -> float:
        return float(-(truth * (choices(samples / temperature).softmax(-1).mean(1) + 1e-6).log()).sum(-1).mean())

    allowed, precision, before = loss(seen.logits[:, None]) + SLACK, least, None
    while (excess := loss(posterior(precision).sample_logits(seen)) - allowed) > 0 and precision < least * 2**20:
        precision, before = 2 * precision, excess
    if before is None or excess > 0:
        return precision
    return precision * 2 ** (excess / (before - excess))  # interpolated, so that like models get like priors


def _class_factor(summary: Summary) -> tuple[Tensor, Tensor]:
    if (fisher := summary.fisher) is None:
        return summary.fisher_diagonal.clamp_min(0), torch.empty(0, 0)
    g, basis = torch.linalg.eigh(fisher)
    return g.clamp_min(0), (basis - basis.mean(0)).T.float()


def _feature_factor(summary: Summary) -> tuple[Tensor, Tensor]:
    if summary.gram is None:
        basis, a, rest = leading_spectrum(summary.sample.features, RANK)
        return F.pad(a.double(), (0, 1), value=rest), basis.contiguous()
    a, basis = torch.linalg.eigh(summary.gram / summary.count)
    return a.clamp_min(0), basis.float().contiguous()


def fit_kronecker(
    network: Network, summary: Summary, prior_precision: float | None, n_samples: int, held_out: HeldOut | None = None
) -> tuple[KroneckerHead, float]:
    """The posterior, and its prior precision, which `held_out` rows may raise."""
    (g, class_basis), (a, feature_basis) = _class_factor(summary), _feature_factor(summary)
    weight, bias = head_weights(network, summary)
    curvatures = a[:, None] * g
    if prior_precision is None:
        norm = float(torch.linalg.vector_norm(weight) ** 2 + (0 if bias is None else bias.square().sum()))
        repeats = torch.ones(len(a) + 1, 1)
        repeats[-2], repeats[-1] = network.n_features - len(a) + 1, bias is not None
        prior_precision = best_prior_precision(torch.cat([curvatures, g[None]]), norm, repeats)

    def posterior(precision: float, noise: Tensor) -> KroneckerHead:
        return KroneckerHead(
            class_basis=class_basis,
            feature_basis=feature_basis,
            weight_variances=(curvatures + precision).reciprocal().float(),
            bias_variances=(g + precision).reciprocal().float() * (bias is not None),
            noise=noise,
        )

    noise = antithetic_noise(n_samples, len(g))
    if held_out is not None:
        prior_precision = _validated_precision(
            partial(posterior, noise=noise[:JUDGING_PAIRS]), prior_precision, held_out
        )
    return posterior(prior_precision, noise), prior_precision
