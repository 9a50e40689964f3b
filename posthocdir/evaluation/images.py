"""Batches of images, in any layout and normalisation, to and from (rows, channels, height, width) in [0, 1]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.values import to_tensor

SMALLEST_SIDE = 5  # so that a side is never mistaken for the channels
ValueRange = tuple[Any, Any]


def is_images(x: Any) -> bool:
    """Whether a batch is surely of pictures: one or three channels, or square with none."""
    shape = tuple(getattr(x, "shape", ()))
    if len(shape) == 4:
        return any(s[0] in (1, 3) and min(s[1:]) >= SMALLEST_SIDE for s in (shape[1:], shape[:0:-1]))
    return len(shape) == 3 and shape[1] == shape[2] >= SMALLEST_SIDE


def has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[3] < SMALLEST_SIDE <= x.shape[1]


def channels_first(x: Any) -> Tensor:
    shape = tuple(getattr(x, "shape", ()))
    if len(shape) in (3, 4) and shape[0]:
        x = to_tensor(x)
        x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2) if has_channels_last(x) else x
        if min(x.shape[2:]) >= SMALLEST_SIDE:
            return x
    raise ValueError(
        f"This needs images of at least {SMALLEST_SIDE} pixels a side, such as (rows, channels, height, width), "
        f"and the input is shaped {shape}. For a table, the shifts are 'feature_noise' and 'missing_features'."
    )


def normalised_range(mean: Any, std: Any) -> ValueRange:
    """The ``value_range`` of images in [0, 1] that then went through ``Normalize(mean, std)``.

    Returns
    -------
    tuple
        Black and white, as numbers or with one value per channel.

    Examples
    --------
    >>> normalised_range(0.5, 0.25)
    (-2.0, 2.0)
    """
    mean, std = np.asarray(mean, dtype=np.float64), np.asarray(std, dtype=np.float64)
    if not (std > 0).all():
        raise ValueError(f"std={std.tolist()} is not positive. Pass what Normalize was given.")
    return (-mean / std).tolist(), ((1 - mean) / std).tolist()


def infer_range(x: Any) -> ValueRange:
    """Black and white: 0 and 1, or 0 and 255, where the values fit those; otherwise each channel's extremes."""
    images = channels_first(x)
    low, high = images.amin((0, 2, 3)).double(), images.amax((0, 2, 3)).double()
    if not (low.isfinite() & high.isfinite()).all():
        raise ValueError("The images contain NaN or infinity. Impute or drop those values first.")
    if images.dtype == torch.uint8 or (low.min() >= 0 and 127 < high.max() <= 255):
        return 0, 255
    if low.min() >= -1e-3 and high.max() <= 1 + 1e-3:
        return 0, 1
    return low.tolist(), torch.where(high > low, high, low + 1).tolist()


def _bounds(value_range: ValueRange, images: Tensor) -> tuple[Tensor, Tensor]:
    ends = [torch.as_tensor(end, dtype=torch.float32, device=images.device).reshape(-1, 1, 1) for end in value_range]
    if len(ends) != 2 or any(len(end) not in (1, images.shape[1]) for end in ends) or not (ends[0] < ends[1]).all():
        raise ValueError(
            f"value_range={value_range!r} does not fit images with {images.shape[1]} channels. Pass (black, white), "
            "each a number or one per channel, with black the lower."
        )
    return ends[0], ends[1]


def to_unit(x: Any, value_range: ValueRange) -> Tensor:
    images = channels_first(x)
    low, high = _bounds(value_range, images)
    return ((images.float() - low) / (high - low)).clamp(0, 1)


def from_unit(unit: Tensor, value_range: ValueRange, like: Tensor) -> Tensor:
    """Undo `to_unit`, clipping to the range and restoring the layout and type of `like`."""
    low, high = _bounds(value_range, unit)
    images = low + unit.clamp(0, 1) * (high - low)
    images = images[:, 0] if like.ndim == 3 else images.permute(0, 2, 3, 1) if has_channels_last(like) else images
    return (images if like.is_floating_point() else images.round()).to(like.dtype).contiguous()


def thumbnails(x: Any, value_range: ValueRange, side: int = 64) -> np.ndarray:
    """Bytes shaped (rows, height, width, 3), at most `side` pixels a side."""
    unit = to_unit(x, value_range).cpu()
    if (longest := max(unit.shape[2:])) > side:
        size = [max(1, round(length * side / longest)) for length in unit.shape[2:]]
        unit = torch.nn.functional.interpolate(unit, size, mode="area")
    colour = unit if unit.shape[1] == 3 else unit.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    return (255 * colour).round().byte().permute(0, 2, 3, 1).numpy()
