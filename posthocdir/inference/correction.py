"""What `update` has taught: a term added to any method's score.

It works on the level t of a score: its logarithm, or the score itself if that can be negative, standardised on the
held-out rows. An approved source can only lower t, and known outliers can only raise it.
"""

import numpy as np
import torch
from torch import Tensor

from ..fitting.sketch import Sketch
from ..runtime.fitted import FittedModule

TINY = 1e-30
MAX_EXPONENT = 30.0


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T).clamp_min(0)


class Scale(FittedModule):
    logarithmic: bool
    centre: float
    spread: float

    def level(self, score: Tensor) -> Tensor:
        return ((score.clamp_min(TINY).log() if self.logarithmic else score) - self.centre) / self.spread

    def moved(self, score: Tensor, change: Tensor) -> Tensor:
        """The score whose level is higher by `change`. With no change it is the same to the bit."""
        if not self.logarithmic:
            return score + self.spread * change
        return score * (self.spread * change).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()


class Cloud(FittedModule):
    """Some rows, as cluster means with a shared covariance of low rank."""

    origin: Tensor
    axes: Tensor  # (coordinates, rank)
    shrinking: Tensor  # (rank,), what whitening takes off along each axis
    centres: Tensor  # (clusters, coordinates), whitened

    def whitened(self, points: Tensor) -> Tensor:
        centred = points - self.origin
        return centred - (centred @ self.axes * self.shrinking) @ self.axes.T

    def forward(self, points: Tensor) -> Tensor:
        """The log of the squared Mahalanobis distance to the nearest mean."""
        return squared_distances(self.whitened(points), self.centres).amin(1).clamp_min(TINY).log()


class Kernel(FittedModule):
    """Σ weight · exp(−‖sketch − centre‖² / width) + offset."""

    centres: Tensor  # (centres, rank): rounded sketches of held-out rows, approved rows and outliers
    weights: Tensor
    width: float
    offset: float = 0.0

    def forward(self, sketches: Tensor) -> Tensor:
        kernel = (squared_distances(sketches, self.centres.to(sketches.dtype)) / -self.width).exp()
        return (kernel * self.weights).sum(1) + self.offset


class Source(FittedModule):
    """An approved source. A row is like it only if its distance, its level, its likeness and its causes all say so."""

    cloud: Cloud
    means: Tensor  # (2,), of the distance and the level on rows of the source
    spreads: Tensor
    unlikeness: Kernel  # over 0 for a row like the held-out ones, or like nothing that it has seen
    ceilings: Tensor  # (causes,)
    cut: float = 0.0
    left_out: Tensor | None  # (rows, 2): `beyond` and the level of its own rows, each as if it were new

    def beyond(self, points: Tensor, sketches: Tensor, level: Tensor, causes: Tensor | None) -> Tensor:
        """Over `cut` for a row that is unfamiliar even to this source."""
        z = (torch.stack([self.cloud(points), level], 1) - self.means) / self.spreads
        beyond = z.amax(1) + self.unlikeness(sketches).clamp_min(0)
        return beyond if causes is None else beyond + (causes - self.ceilings).amax(1).clamp_min(0)


class Taught(FittedModule):
    """What is kept of the rows given to `update`, so that a later call adds to them."""

    outliers: Tensor  # (rows, rank), rounded sketches
    outlier_levels: Tensor  # (rows,)
    approved: Tensor  # (rows, rank)
    floor: float | None  # the threshold that the held-out rows set, before any of this
    held_beyond: Tensor | None  # (held-out rows, sources): `Source.beyond`, for those approved before the rows came


class Correction(FittedModule):
    scale: Scale
    sketch: Sketch
    anchor: float  # the level of the threshold, before any lift
    sources: list[Source]
    lift: Kernel | None  # it counts where it is over 0
    taught: Taught | None  # None in an export

    def forward(self, points: Tensor, score: Tensor, causes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The new score, and the change of its level."""
        sketches, level = self.sketch(points), self.scale.level(score)
        lowest = level
        for source in self.sources:
            lowest = lowest.minimum(self.anchor - source.cut + source.beyond(points, sketches, level, causes))
        change = lowest - level if self.lift is None else lowest - level + self.lift(sketches).clamp_min(0)
        return self.scale.moved(score, change), change

    def has_learnt(self, own_scores: np.ndarray) -> bool:
        """Whether many of these rows, or many of the outliers behind the lift, are found among the others."""
        if self.lift is None or self.taught is None:
            return False
        known, given = self.taught.outlier_levels.cpu(), self.scale.level(torch.tensor(own_scores))
        gaps = (known[:, None] - given[:: len(given) // 8192 + 1]).abs()
        by_chance = (gaps - 1e-3).abs() < 1e-5
        return any((gaps < 1e-5).any(axis).float().mean() - by_chance.any(axis).float().mean() > 0.3 for axis in (0, 1))
