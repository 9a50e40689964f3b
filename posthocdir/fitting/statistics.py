"""Statistics of plain tensors, for every method: class means, principal axes, whitening, clusters and small fits."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ..runtime.generators import draw_seed

EXACT_WIDTH = 512  # past this, leading axes are found by iteration
AXES_ROWS = 4096  # the most that are searched for leading axes


def class_means(values: Tensor, labels: Tensor, n_classes: int, fewest: int = 1) -> Tensor:
    """The mean row of each class. One with under `fewest` rows takes the overall mean."""
    sums = values.new_zeros(n_classes, values.shape[1]).index_add_(0, labels, values)
    return means_of_sums(sums, labels.bincount(minlength=n_classes), fewest)


def means_of_sums(sums: Tensor, counts: Tensor, fewest: int = 1) -> Tensor:
    """`class_means`, from each class's sum and count."""
    return torch.where(counts[:, None] >= fewest, sums / counts[:, None].clamp_min(1), sums.sum(0) / counts.sum())


def offsets_from(means: Tensor, labels: Tensor, values: Tensor) -> Tensor:
    """Each row less its class's mean, with no second array of that size."""
    return means.neg().index_select(0, labels).add_(values)


def mean_square(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dim=1).square().mean()) / values.shape[1]


def variance_floor(covariance: Tensor, ridge: float) -> float:
    """`ridge` times the mean variance, or `ridge` itself where nothing varies."""
    variance = float(covariance.diagonal().mean())
    return ridge * (variance if variance > 0 else 1.0)


def whitening(covariance: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """A with A Aᵀ = (covariance + floor · I)⁻¹, and the log-determinant of that sum. `covariance` may be singular."""
    values, vectors = torch.linalg.eigh(covariance)
    values = values.clamp_min(0) + max(floor, 1e-12)
    return vectors * values.rsqrt(), values.log().sum()


def principal_axes(centred: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Leading axes as columns, and their variances, by subspace iteration from a fixed start."""
    start = torch.Generator().manual_seed(0)
    basis = torch.randn(centred.shape[1], min(rank + 8, *centred.shape), generator=start, device="cpu").to(centred)
    for _ in range(3):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    _, lengths, turn = torch.linalg.svd(centred @ basis, full_matrices=False)
    return (basis @ turn.T)[:, :rank], lengths[:rank].square() / len(centred)


def leading_axes(centred: Tensor, rank: int) -> Tensor:
    """As columns, by whichever way is quicker."""
    if centred.shape[1] > EXACT_WIDTH:
        return principal_axes(centred[:: -(-len(centred) // AXES_ROWS)], rank)[0]
    return torch.linalg.eigh((centred.T @ centred).double()).eigenvectors[:, -rank:].float()


def leading_spectrum(rows: Tensor, rank: int) -> tuple[Tensor, Tensor, float]:
    """The mean of x xᵀ in memory linear in the width: leading axes, their variances, and the mean along all others."""
    rows = rows[:: -(-len(rows) // AXES_ROWS)]
    axes, variances = principal_axes(rows, min(rank, max(len(rows) // 4, 1)))
    left = rows.shape[1] * mean_square(torch.addmm(rows, rows @ axes, axes.T, alpha=-1))
    return axes, variances, left / max(rows.shape[1] - axes.shape[1], 1)


def clusters(points: Tensor, count: int, **options: Any) -> Tensor:
    """Each point's k-means cluster. Where points are tied, some clusters stay empty."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return torch.tensor(
            KMeans(count, n_init=1, random_state=draw_seed(), **options).fit_predict(points.numpy())
        ).long()


def winsorised(values: Tensor) -> Tensor:
    """Each column cut off at twice its range from the 10th to the 90th percentile, either side of its median."""
    low, middle, high = values.quantile(values.new_tensor([0.1, 0.5, 0.9]), 0)
    reach = torch.where(high > low, 2 * (high - low), torch.inf)
    return values.clamp(middle - reach, middle + reach)


def minimise(loss: Callable[[Tensor], Tensor], bounds: Sequence[tuple[float, float]], steps: int = 30) -> Tensor:
    """The vector within `bounds` that minimises `loss`, by L-BFGS from zero."""

    @torch.enable_grad()
    def with_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].double().numpy()

    options = {"maxiter": steps, "ftol": 1e-6}
    found = minimize(with_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return torch.tensor(found.x, dtype=torch.float32)
