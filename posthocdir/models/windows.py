"""Models that score windows of a row, or flipped copies of it, and stitch the logits together.

Where each window lies is read from the stitching's own derivative. Weighing the model's output by a coordinate
multiplies each window's gradient by the coordinate of the place that it went to.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..tasks.layouts import at_centres
from .taps import as_map, window_grid

SHARPNESS = 8.0  # of the Gaussian weight that a value has in its cell, by its distance from the centre, in cells


def placements(
    scores: Tensor, windows: list[Tensor], style: str, grid: Sequence[int], step: int
) -> list[tuple[Tensor, Tensor]]:
    """For each call of the head: the flat cell that each kept position falls in, and its weight there.

    `scores` is the model's output as a map, `windows` the head's outputs, and `grid` the cells of a row.
    """
    if not scores.requires_grad:
        raise ValueError("The model stitches its windows with gradients off, so they cannot be placed. Remove that.")

    def along(axis: int, values: Tensor) -> Tensor:
        return values.to(scores).view(-1, *[1] * (scores.ndim - axis - 1))

    def response(weight: Tensor) -> list[Tensor]:
        by_class = along(1, torch.arange(1, scores.shape[1] + 1))  # unequal, or a softmax would cancel them
        found = torch.autograd.grad(
            scores, windows, (by_class * weight).expand_as(scores), True, materialize_grads=True
        )
        maps = (as_map(x, style).abs().sum(1, keepdim=True) for x in found)
        return [at_centres(x, window_grid(x.shape[2:], step))[:, 0] for x in maps]

    plain, rows = response(scores.new_ones(())), response(along(0, torch.arange(len(scores)) + 0.5))
    sizes = enumerate(zip(scores.shape[2:], grid, strict=True), 2)
    axes = [response(along(axis, (torch.arange(size) + 0.5) * count / size)) for axis, (size, count) in sizes]
    found = []
    for unit, row, *coordinates in zip(plain, rows, *axes, strict=True):
        cell = (row / unit).nan_to_num().long().clamp_max(len(scores) - 1)
        squares = torch.zeros_like(unit)
        for weighed, count in zip(coordinates, grid, strict=True):
            place = (weighed / unit).nan_to_num()
            cell = cell * count + place.long().clamp_max(count - 1)
            squares = squares + (place % 1 - 0.5).square()
        found.append((cell, (-SHARPNESS * squares).exp() * (unit > 0)))
    return found


def stitched(calls: list[Tensor], places: list[tuple[Tensor, Tensor]], rows: int, grid: Sequence[int]) -> Tensor:
    """A layer's windows as one map for each row, shaped (rows, channels, *grid)."""
    total = calls[0].new_zeros(rows * math.prod(grid), calls[0].shape[1])
    weights = total.new_zeros(len(total), 1)
    for x, (cell, weight) in zip(calls, places, strict=True):
        values = at_centres(x, cell.shape[1:]).movedim(1, -1).flatten(0, -2)
        weight = weight.reshape(-1, 1)
        total.index_add_(0, cell.flatten(), weight * values)
        weights.index_add_(0, cell.flatten(), weight)
    return (total / weights.clamp_min(1e-30)).view(rows, *grid, -1).movedim(-1, 1)
