"""The scores of a row, each higher for the unfamiliar.

With φ the last features, and m the margin of the top logit over the mean logit:

- "teacher": the logarithm of the teacher's mutual information.
- "alignment": −m / ‖φ‖. The features point toward no class in particular.
- "logit_size": −m. Unlike the energy score of Liu et al. (2020), this ignores a shift of all logits.
- "prototypes": ln d², for the distance d to the predicted class's nearest prototype in the joint space.
- "rival_class": ln (d² / r²), for the distance r to the nearest of another class. It tells errors, and is not summed.
- "input_scale": ln ‖x‖, since a leading normalisation hides the size of an input x from every layer. It also
  tells when a table's row lies past a bound of one of its columns.
- "feature_scale": ln ‖φ‖. Far from its data a network's features and logits grow without bound (Hein et al., 2019).
- "layers:<name>": the logarithm of an inner layer's squared Mahalanobis distance. A table's columns count as a layer.
- "features": the same for φ, only where there is no inner layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.activations import Activations
from ..models.taps import INPUT, Reading
from ..runtime import draws
from ..runtime.fitted import FittedModule
from ..tasks.masks import mean_logit
from . import constants
from .space import JointSpace, Layer, fit_space

NAMES = ("teacher", "alignment", "logit_size", "prototypes", "rival_class", "input_scale", "feature_scale")
LAYER = "layers:"
OPEN = 3e38  # a bound that no float32 row passes
TINY = 1e-30  # keeps a logarithm finite
SPARSE = 0.3  # a vector with this share of zeros is a bag of words or the like, and no table
MOST_CHANNELS = 1024  # of the last features. Past that, neighbours are summed


class Scored(NamedTuple):
    columns: Tensor  # one for each score, the teacher's first
    label: Tensor  # the predicted class, as a column
    points: Tensor  # the coordinates in which distances are measured


class Scores(FittedModule):
    """What the training rows teach."""

    space: JointSpace
    layer_names: list[str]
    limits: dict[str, float]  # of the two scores that count only when they are out of range
    class_counts: Tensor

    @property
    def names(self) -> list[str]:
        return [*NAMES, *self.layer_names]

    def forward(self, seen: Activations, teacher: Tensor) -> Scored:
        top, label = seen.logits.max(1, keepdim=True)
        deficit = mean_logit(seen.logits) - top
        own, rival, channels, length, points = self.space.forward((*seen.layers, seen.features), label)
        logs = torch.cat([own, own / rival, seen.scale.unsqueeze(1), length, channels], 1).clamp_min(TINY).log()
        return Scored(torch.cat([teacher, deficit / length, deficit, logs], 1), label, points)


class BoundedScores(Scores):
    """For a table with codes, counts or capped values. A row past such a column's bound is out of range."""

    low: Tensor  # of each column, or −`OPEN` where it has no bound
    high: Tensor
    units: Tensor  # the inverse of each column's standard deviation

    def forward(self, seen: Activations, teacher: Tensor) -> Scored:
        x = seen.layers[0]
        beyond = ((x - x.clamp(self.low, self.high)) * self.units).abs().amax(1)
        length = (beyond.sign() + beyond) * math.exp(self.limits["input_scale"])
        return super().forward(seen._replace(scale=seen.scale.maximum(length)), teacher)


def _bounds(table: Tensor) -> dict[str, Tensor]:
    """An extreme that many rows reach and none passes is a bound. Any other is only the extreme so far."""
    (low, high), spread = table.aminmax(dim=0), table.std(0, correction=0)
    has_low, has_high = (((table == end).sum(0) >= constants.ROWS_AT_BOUND) & (high > low) for end in (low, high))
    if not (has_low | has_high).any():
        return {}
    units = torch.where(high > low, spread.reciprocal(), 0)
    return {"low": low.where(has_low, -OPEN), "high": high.where(has_high, OPEN), "units": units}


def fit_scores(
    seen: Activations,
    y: Tensor,
    readings: Sequence[Reading],
    class_weights: Tensor,
    class_counts: Tensor,
    prototypes: int,
) -> Scores:
    """From training rows of the classes `y`. `readings` are of their layers, and `class_counts` of all rows."""
    longest, rows = max(float(seen.scale.max()), TINY), _balanced(y)
    sample, y, layers = seen.take(rows), y[rows], []
    for x, reading in zip(sample.layers, readings, strict=True):
        if reading.name == INPUT:
            table = reading.style in ("flat", "columns") and bool((x == 0).float().mean() < SPARSE)
            layers.append(Layer(x, int(table), True, table))
        else:
            layers.append(Layer(x, 4 if reading.style == "grid2" else 1))
    names = [LAYER + reading.name for reading, layer in zip(readings, layers, strict=True) if layer.cells]
    inner = any(not layer.is_input for layer in layers)
    layers.append(Layer(sample.features, 0 if inner else -(-sample.features.shape[1] // MOST_CHANNELS)))
    is_table = layers[0].is_table  # the input comes first
    longest *= 1 if is_table else constants.LONGEST_INPUT  # which may vary in size
    largest = max(float(sample.features.norm(dim=1).quantile(constants.LONGEST_FEATURES)), TINY)
    bounds = _bounds(seen.layers[0]) if is_table else {}
    return (BoundedScores if bounds else Scores)(
        **bounds,
        space=fit_space(layers, y, class_weights, prototypes),
        layer_names=names + ["features"] * (not inner),
        limits={"input_scale": math.log(longest), "feature_scale": math.log(largest)},
        class_counts=class_counts.float(),
    )


def _balanced(y: Tensor) -> Tensor:
    """At most `FIT_ROWS` rows in random order, taken first from the rare classes."""
    shuffled = draws.randperm(len(y))
    by_class = shuffled[y[shuffled].argsort(stable=True)]
    counts = y.bincount()
    rank_in_class = torch.arange(len(y)) - (counts.cumsum(0) - counts)[y[by_class]]
    chosen = by_class[rank_in_class.argsort(stable=True)[: constants.FIT_ROWS]]
    return chosen[draws.randperm(len(chosen))]
