"""Results as NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """In one copy, since each waits for the accelerator. Indices of classes are exact in float32."""
    away = {name: x for name, x in tensors.items() if not x.is_cpu}
    if not away:
        return tensors
    packed = torch.cat([x.detach().flatten().float() for x in away.values()]).cpu()
    parts = zip(away.items(), packed.split([x.numel() for x in away.values()]), strict=True)
    return tensors | {name: part.view(x.shape).to(x.dtype, copy=True) for (name, x), part in parts}


def picker(index: Tensor | slice) -> Callable[[Tensor], Tensor]:
    """``x[index]`` along the rows, in a third of the time."""
    if isinstance(index, slice) or index.ndim != 1:
        return lambda x: x[index]
    rows = index.nonzero()[:, 0] if index.dtype is torch.bool else index
    return lambda x: x.index_select(0, rows) if x.is_cpu and x.is_contiguous() else x[index]


Arrays = dict[str, np.ndarray]


def joined(parts: list[Arrays]) -> Arrays:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def spread_over(mask: Any, values: Any) -> Any:
    """A mask of positions, with an axis of length 1 for each further one that `values` has."""
    return mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim))


def row_means(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Over each row's real positions, and 0 where it has none."""
    axes = tuple(range(1, values.ndim))
    if mask is None:
        return values.mean(axes, np.float64)
    mask = np.broadcast_to(spread_over(mask, values), values.shape)
    return np.where(mask, values, 0).sum(axes, np.float64) / np.maximum(mask.sum(axes), 1)


def float32_floor(value: Any) -> np.ndarray:
    """The largest float32 that is at most `value`, so that ``x <= value`` is decided exactly in float32."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(value, np.float32)
    return np.where(nearest > np.asarray(value, np.float64), np.nextafter(nearest, np.float32(-np.inf)), nearest)
