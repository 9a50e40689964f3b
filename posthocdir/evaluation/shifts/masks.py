"""Keeping a segmenter's masks true under a shift."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.values import to_tensor
from ..images import channels_first
from .catalogue import BuiltInShift, ImageShift, Shift

PROBES = ((0.2, 0.3), (0.7, 0.25), (0.35, 0.8))  # as shares of the sides, off every axis of symmetry


def moved_masks(shift: Shift, x: Any, masks: Tensor, severity: float, seed: int, void: int) -> Tensor:
    """The `masks` of ``shift(x, severity, seed)``, on their own grid. What came from outside the image is `void`.

    An image of each pixel's coordinates goes through the same shift, and so shows where each pixel came from.
    """
    if not (isinstance(shift, ImageShift) and shift.moves):
        return masks
    (rows, _, *size), grid = channels_first(x).shape, masks.shape[-2:]
    centres = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in size), indexing="ij")
    coordinates = torch.stack([*centres, torch.ones(size)]).expand(rows, -1, -1, -1)
    moved = replace(shift, value_range=(0, 1))(coordinates, severity, seed)
    down, across, inside = F.interpolate(moved, grid, mode="bilinear").unbind(1)
    cells = [(share * side).long().clamp(0, side - 1) for share, side in zip((down, across), grid, strict=True)]
    planes = masks.reshape(rows, -1, grid.numel())
    found = planes.gather(2, (cells[0] * grid[1] + cells[1]).view(rows, 1, -1).expand_as(planes))
    return found.masked_fill(inside.view(rows, 1, -1) < 0.999, void).view(masks.shape)


def check_masks_can_follow(shift: Shift, x: Any) -> None:
    """Refuse a shift that moves pixels in a way that `moved_masks` does not know.

    A user's function is tested by changing single pixels of the batch `x`. If it leaves them where they are, its
    answer changes there too.
    """
    row, severity = to_tensor(x[:1]).cpu(), max(shift.severities, key=abs)
    if isinstance(shift, BuiltInShift):
        moves = isinstance(shift, ImageShift) and shift.moves and row.ndim != 4
    else:

        def answer(image: Tensor) -> Tensor:
            return to_tensor(shift(image.to(x.device) if isinstance(x, Tensor) else image.numpy(), severity)).cpu()

        plain, strays = answer(row), 0
        for shares in PROBES if plain.shape == row.shape else ():
            at: Any = (..., *(int(share * side) for share, side in zip(shares, row.shape[2:][-2:], strict=False)))
            probe, (low, high) = row.clone(), row.aminmax()
            probe[at] = torch.where(row[at] - low > high - row[at], low, high)
            change = (answer(probe).double() - plain.double()).abs()
            strays += bool(change[at].max() < 0.1 * change.max())
        moves = plain.shape != row.shape or 2 * strays > len(PROBES)
    if moves:
        raise ValueError(
            f"The shift {shift.name!r} moves pixels, so the masks would no longer fit them. Masks follow 'rotation' "
            "and 'elastic' on images. For any other, pass the moved images with their masks in domains=."
        )
