"""Fitting the parts of a `Correction`: an approved source, and a lift of the score from known outliers.

Both rest on a kernel ridge regression that tells the new rows from the held-out ones, on their sketches. Every row's
prediction is the one that leaves it out, which has a closed form. Those predictions make every later choice and set
the threshold, so that none is flattered by the rows that were learnt.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from ..fitting.sketch import RANK, ROWS_PER_AXIS, principal_axes
from ..fitting.statistics import class_means, clusters
from ..fitting.threshold import alarm_threshold
from ..runtime import draws
from .correction import Cloud, Kernel, Source, squared_distances

# The regression
MOST_HELD = 1000  # held-out rows among the kernel's centres
RIDGE = 0.5
NEAR_COPY = 0.05  # of the held-out rows' variance, within which two are taken for one

# An approved source
FEWEST_ROWS = 10
FOLDS = 5
MOST_CLUSTERS, ROWS_PER_CLUSTER = 32, 15
PENALTY, LIKE = 3.0, 0.4  # deviations for no likeness to the source, and none from this share of its median
CAUSE_ROOM = 1.0  # deviations by which a cause may pass the source's highest

# Known outliers
KNOTS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)  # in deviations of the held-out rows' predictions
SLOPES = np.geomspace(0.02, 4, 48)
# A lift raises some familiar rows too, which costs every other kind of outlier. This much AUROC, with one standard
# error added, may go on a kind that it does not help at all. These are the ranks of three such kinds, with AUROCs of
# 0.81, 0.93 and 0.98.
BUDGET = 0.0105
OTHER_KINDS = ndtr(np.array([[1.2], [2.0], [2.8]]) + 0.9 * np.linspace(-2, 2, 81))
FOCUS = 0.3  # an outlier's target is this power of the share of held-out rows that outscore it


class Located(NamedTuple):
    points: Tensor
    levels: Tensor
    causes: Tensor | None


def _representatives(held: Tensor, width: float) -> tuple[Tensor, Tensor]:
    """At most `MOST_HELD` rows with no near-copies among them, and for each row the one that it copies, or −1."""
    tried = torch.arange(0, len(held), -(-len(held) // (2 * MOST_HELD)))
    near = (squared_distances(held[tried], held[tried]) <= NEAR_COPY * width).numpy()
    kept: list[int] = []
    for row in range(len(tried)):
        if not near[row, kept].any():
            kept.append(row)
    used = tried[kept][:: -(-len(kept) // MOST_HELD)]
    least, nearest = squared_distances(held, held[used]).min(1)
    return used, nearest.where(least <= NEAR_COPY * width, -1)


def fit_kernel(held: Tensor, others: Tensor, new: Tensor, targets: Tensor) -> tuple[Kernel, Tensor, Tensor]:
    """To 0 on `held` and `others`, and to `targets` on `new`. Also returns the predictions for `held` and `new`.

    Each is made without that row. A copy would vouch for it, so of `held` only one in each set of near-copies is used.
    """
    width = max(float(held.double().var(0).sum()), 1.0)
    used, original = _representatives(held.double(), width)
    centres = torch.cat([held[used], others, new])
    points, zeros = centres.double(), len(centres) - len(new)
    target = torch.cat([points.new_zeros(zeros), targets])
    ridge = RIDGE * torch.where(torch.arange(len(centres)) >= zeros, min(len(new) / zeros, 1) ** 0.5, 1)
    gram = (-squared_distances(points, points) / width).exp() + ridge.diag()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = inverse @ target
    left_out = (target - weights / inverse.diagonal()).float()
    kernel = Kernel(centres=centres, weights=weights.float(), width=width)
    fitted = kernel(held.float())
    return kernel, fitted + (left_out[: len(used)] - fitted[used])[original] * (original >= 0), left_out[zeros:]


def fit_cloud(points: Tensor) -> Cloud:
    """Each mean covers at least two rows, so that no file holds one."""
    count = max(1, min(MOST_CLUSTERS, len(points.unique(dim=0)) // ROWS_PER_CLUSTER))
    cluster = clusters(points, count)
    means, shared = class_means(points, cluster, count), cluster.bincount(minlength=count) > 1
    residuals = (points - means[cluster])[shared[cluster]]
    axes, variances = principal_axes(residuals, min(RANK, len(points) // ROWS_PER_AXIS))
    ridge = residuals.square().mean().clamp_min(1e-12) / 2
    shrinking = 1 - (ridge / (ridge + variances)).sqrt()
    cloud = Cloud(origin=means[shared].mean(0), axes=axes, shrinking=shrinking, centres=means[:0])
    return cloud.replaced(centres=cloud.whitened(means[shared]))


def distinct(rows: Located) -> Located:
    """Each row once, since copies would vouch for one another."""
    first = torch.tensor(np.sort(np.unique(rows.points.round(decimals=3), axis=0, return_index=True)[1]))
    if len(first) < FEWEST_ROWS:
        raise ValueError(f"familiar= has {len(first)} distinct rows. Pass at least {FEWEST_ROWS}; hundreds are better.")
    return Located(rows.points[first], rows.levels[first], None if rows.causes is None else rows.causes[first])


def fit_source(rows: Located, sketches: Tensor, held: Tensor) -> Source:
    """From `distinct` rows. `held` is sketches too. Its cut is left to `with_cut`."""
    points, levels, causes = rows
    folds, distances, count = draws.randperm(len(points)) % FOLDS, torch.empty(len(points)), len(points)
    for fold in range(FOLDS):
        distances[folds == fold] = fit_cloud(points[folds != fold])(points[folds == fold])
    likeness, _, left_out = fit_kernel(held, held[:0], sketches, torch.ones(count))
    slope = PENALTY / max(LIKE * float(left_out.median()), 1e-3)
    measures = torch.stack([distances, levels], 1)
    # Each row against the mean, the spread and the highest causes of the others
    offsets = measures - measures.mean(0)
    spreads = ((offsets.square().sum(0) - offsets.square() * count / (count - 1)) / (count - 2)).clamp_min(0).sqrt()
    beyond = (offsets * count / (count - 1) / spreads.clamp_min(0.05)).amax(1) + (PENALTY - slope * left_out).clamp_min(
        0
    )
    if causes is not None:
        beyond += (causes - causes.topk(2, 0).values[1] - CAUSE_ROOM).amax(1).clamp_min(0)
    return Source(
        cloud=fit_cloud(points),
        means=measures.mean(0),
        spreads=measures.std(0).clamp_min(0.05),
        unlikeness=likeness.replaced(weights=-slope * likeness.weights, offset=PENALTY),
        ceilings=torch.empty(0) if causes is None else causes.amax(0) + CAUSE_ROOM,
        left_out=torch.stack([beyond, levels], 1),
    )


def with_cut(source: Source, anchor: float, rate: float) -> Source:
    """So that a new row of the source stays over the level `anchor` with probability at most `rate`."""
    if source.left_out is None:  # from an older file
        return source
    beyond, levels = source.left_out.cpu().numpy().T
    if len(beyond) * rate >= 1:  # the rows under the anchor need no help. With so few rows, all must show the tail
        beyond = np.where(levels > anchor, beyond, beyond.min() - PENALTY)
    return source.replaced(cut=alarm_threshold(beyond - beyond.max(), rate) + float(beyond.max()))


def _ranks(familiar: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(familiar), values) / len(familiar)


def _shrunk(levels: tuple[np.ndarray, np.ndarray], z: tuple[np.ndarray, np.ndarray]) -> tuple[float, float]:
    """The knot and the slope whose gain in AUROC, less its noise, is greatest. No gain gives a slope of 0."""
    (inside, outside), best = levels, (0.0, 0.0, 0.0)
    other, before = np.quantile(inside, OTHER_KINDS), _ranks(inside, outside)
    # The next familiar row may look more like the outliers than any so far, so one such row is added
    inside = np.r_[inside, np.median(inside)]
    z = (np.r_[z[0], max(z[0].max(), np.quantile(z[1], 0.75))], z[1])

    def outscored(values: np.ndarray) -> np.ndarray:
        return np.stack([_ranks(kind, values) for kind in other])

    usual = outscored(inside)
    for knot in KNOTS:
        rise_inside, rise_outside = ((values - knot).clip(0) for values in z)
        for slope in SLOPES:
            costs = outscored(lifted := inside + slope * rise_inside) - usual
            if (costs.mean(1) + costs.std(1) / np.sqrt(len(inside))).max() > BUDGET:
                break
            gains = _ranks(lifted, outside + slope * rise_outside) - before
            best = max(best, (gains.mean() - np.sqrt(np.square(gains).sum()) / len(gains), knot, slope))
    return best[1:] if best[0] > 0 else (0.0, 0.0)


def fit_lift(
    held: Tensor, approved: Tensor, outliers: Tensor, levels: tuple[Tensor, Tensor]
) -> tuple[Kernel | None, Tensor]:
    """From sketches, and the levels of `held` and `outliers`. Also returns the lift of each held-out row."""
    room = torch.tensor(1 - _ranks(levels[0].numpy(), levels[1].numpy()))
    kernel, inside, outside = fit_kernel(held, approved, outliers, (room + 1 / len(held)) ** FOCUS)
    centre, spread = float(inside.mean()), max(float(inside.std()), 1e-3)
    z = (inside - centre) / spread, (outside - centre) / spread
    knot, slope = _shrunk((levels[0].numpy(), levels[1].numpy()), (z[0].numpy(), z[1].numpy()))
    factor = float(slope / spread)
    lift = kernel.replaced(weights=factor * kernel.weights, offset=-factor * (centre + knot * spread))
    return lift if slope else None, slope * (z[0] - knot).clamp_min(0).float()
