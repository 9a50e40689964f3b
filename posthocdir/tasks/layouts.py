"""Where in a row the predictions lie.

A map is shaped (rows, channels, *positions). Features are read at the logits' own positions or, for pixels, on a grid
that may be coarser.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .labels import UNLABELLED

MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


class Row:
    """The identity layout: a row is its only position."""

    unit = "row"
    has_positions = False
    void: int | None = None  # a label that is ignored, besides `UNLABELLED`

    def flatten(self, x: Tensor) -> Tensor:
        """A map as a table, shaped (all rows' positions, channels)."""
        return x

    def unflatten(self, x: Tensor, like: Tensor) -> Tensor:
        """The inverse of `flatten`, on the positions of `like`, for values of any shape."""
        return x

    def resized(self, x: Tensor, like: Tensor) -> Tensor:
        """Values shaped (rows, ..., *positions), on the positions of `like`."""
        return x

    def picked(self, x: Tensor, like: Tensor) -> Tensor:
        """The values of a map at the positions of `like`, picked and not interpolated."""
        return x

    def aligned(self, y: Tensor, logits: Tensor) -> Tensor:
        """Labels on the positions of `logits`."""
        return y

    def stacked(self, labels: Any) -> Any:
        """The user's labels, in a form that makes one array."""
        return labels


class Positions(Row):
    """Several positions in a row."""

    has_positions = True

    def flatten(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(0, -2)

    def unflatten(self, x: Tensor, like: Tensor) -> Tensor:
        axes = like.ndim - 2
        x = x.reshape(like.shape[0], *like.shape[2:], *x.shape[1:])
        return x.movedim(tuple(range(1, axes + 1)), tuple(range(-axes, 0)))


class Sequence(Positions):
    """Tokens, or the nodes of a graph."""

    unit = "token"

    def stacked(self, labels: Any) -> Any:
        if not isinstance(labels, list) or not all(isinstance(row, list) for row in labels):
            return labels
        length = max(map(len, labels), default=0)
        return [row + [UNLABELLED] * (length - len(row)) for row in labels]

    def aligned(self, y: Tensor, logits: Tensor) -> Tensor:
        length = logits.shape[2]
        if y.ndim == 2 and y.shape[1] > length and (y[:, length:] == UNLABELLED).all():
            return y[:, :length]
        if y.shape[1:] != (length,):
            raise ValueError(
                f"The labels are shaped {tuple(y.shape)}, and the model tags {length} positions in each row. Pass a "
                f"label for each position, with {UNLABELLED} on padding and on tokens that have none."
            )
        return y


class Grid(Positions):
    """Pixels or voxels."""

    unit = "pixel"
    void = 255  # a mask of bytes cannot hold `UNLABELLED`

    def resized(self, x: Tensor, like: Tensor) -> Tensor:
        grid = like.shape[2:]
        planes = to_grid(x.reshape(x.shape[0], -1, *x.shape[-len(grid) :]), grid)
        return planes.reshape(*x.shape[: -len(grid)], *grid)

    def picked(self, x: Tensor, like: Tensor) -> Tensor:
        return at_centres(x, like.shape[2:])

    def aligned(self, y: Tensor, logits: Tensor) -> Tensor:
        return self.picked(self.masks(y, logits)[:, None], logits)[:, 0]

    def masks(self, y: Tensor, logits: Tensor) -> Tensor:
        """Labels shaped (rows, *grid), on the grid that the user gave."""
        grid = logits.shape[2:]
        if y.ndim == logits.ndim and y.shape[1] == 1:
            y = y[:, 0]
        elif y.ndim == logits.ndim and y.shape[1] == logits.shape[1] and y.max() <= 1 and y.sum(1).max() <= 1:
            y = y.argmax(1).masked_fill(y.amax(1) < 1, UNLABELLED)  # one-hot
        if y.ndim != logits.ndim - 1 or not in_proportion(grid, y.shape[1:]):
            raise ValueError(
                f"The labels are shaped {tuple(y.shape)}, and the model's logits lie on a grid of {tuple(grid)}. Pass "
                "masks with one class for each pixel, shaped (rows, *grid) or as the images are. If they are regions "
                "that overlap, let the first batch of fit show that."
            )
        return y


def at_centres(x: Tensor, grid: torch.Size | list[int]) -> Tensor:
    """The value nearest to the centre of each cell of `grid`. In memory the channels come last, for `flatten`."""
    if not torch.compiler.is_compiling() and list(x.shape[2:]) == list(grid):
        return x
    index = torch.zeros((), dtype=torch.long, device=x.device)
    for size, count in zip(x.shape[2:], grid, strict=True):
        index = index[..., None] * size + (2 * torch.arange(count, device=x.device) + 1) * size // (2 * count)
    return x.flatten(2).mT[:, index].movedim(-1, 1)


def to_grid(x: Tensor, grid: torch.Size | list[int]) -> Tensor:
    """Linear interpolation, up or down."""
    same = not torch.compiler.is_compiling() and list(x.shape[2:]) == list(grid)
    return x if same else F.interpolate(x, list(grid), mode=MODES[x.ndim], align_corners=False)


def covers(grid: torch.Size, image: torch.Size) -> bool:
    """Whether `grid` could lie over the `image`: at some scale, or with a border cut off."""
    cropped = len(grid) == len(image) and len({a - b for a, b in zip(image, grid, strict=True)}) == 1
    return (cropped or in_proportion(grid, image)) and all(a <= 4 * b for a, b in zip(grid, image, strict=True))


def in_proportion(small: torch.Size, large: torch.Size) -> bool:
    """Whether one grid could be the other at another scale, allowing for rounding. A volume's depth is free."""
    if len(small) != len(large):
        return False
    small, large = sorted((small[-2:], large[-2:]), key=sum)
    lows, highs = zip(*(((a - 1) / b, (a + 1) / b) for a, b in zip(small, large, strict=True)), strict=True)
    return max(lows) <= min(highs)
