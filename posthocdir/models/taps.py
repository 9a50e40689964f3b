"""Hooks that capture activations. They hold no state, so copies and threads cannot mix their captures."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..tasks.layouts import at_centres
from .outputs import from_logits

INPUT = "<input>"  # stands for the model's first input among the names of modules
POOLED_WIDTH = 512  # the most values kept from an inner layer
# How a tensor holds a vector for each position: (rows, channels, *grid), (rows, *grid) for one channel,
# (rows, channels, length), (rows, length, channels), and (all rows' positions, channels)
MAP_STYLES = ("grid", "plane", "channels", "sequence", "list")
FEWEST_WINDOW_POSITIONS = 8  # that are kept along each axis of a window


class Reading(NamedTuple):
    """How one side of a module's calls becomes a vector for each row, or for each position."""

    name: str
    side: str  # "input" or "output"
    style: str  # one of `MAP_STYLES`, or one that `pool` takes, or "picked"; or "columns", for all inputs side by side
    masked: Any = False  # True if it has the padding mask's positions; (a, b) if it has ⌊a n + b⌋ for n real ones
    slots: str = "last"  # how `by_row` shares out the first axis of its calls; or "windows", for `windows.stitched`


@dataclass
class Capture:
    """What the hooks need of one forward pass, and what they leave behind."""

    mask: Tensor | None = None  # true where a position is not padding
    rows: int = 1
    grid: list[int] = field(default_factory=list)  # where an image's features are read
    step: int = 1  # between the positions that are kept of a window
    values: dict[str, list[Tensor]] = field(default_factory=dict)  # by slot, one for each call


class _Running(threading.local):
    capture: Capture | None = None


RUNNING = _Running()


def first_tensor(value: Any) -> Tensor | None:
    """The tensor that a module's input or output carries."""
    if isinstance(value, Tensor):
        return value.to_padded_tensor(0.0) if value.is_nested else value.dequantize() if value.is_quantized else value
    if isinstance(value, Mapping):
        value = list(value.values())
    return first_tensor(value[0]) if isinstance(value, tuple | list) and value else None


def single(x: Tensor) -> Tensor:
    """float32, without the cost of a call to torch when it is so already."""
    return x if x.dtype is torch.float32 else x.float()


@lru_cache(maxsize=32)
def _quarters(height: int, width: int) -> Tensor:
    """The weights, shaped (4, pixels), with which adaptive pooling averages an image's 2 × 2 cells."""

    def halves(size: int) -> np.ndarray:
        length, position = -(-size // 2), np.arange(size)
        return np.stack([position < length, position >= size - length]) / length

    with torch.inference_mode(False):
        return torch.tensor(np.kron(halves(height), halves(width)), dtype=torch.float32, device="cpu")


def _grid(x: Tensor, cells: int) -> Tensor:
    """Cell means. On the CPU a product is several times as fast as pooling."""
    if cells == 2 and not torch.compiler.is_compiling() and x.is_cpu and x.is_contiguous():
        rows, _, height, width = x.shape
        return single(x.view(-1, height * width) @ _quarters(height, width).T).view(rows, -1)
    return F.adaptive_avg_pool2d(x, cells).flatten(1)


def pool(x: Tensor, style: str, mask: Tensor | None, masked: Any) -> Tensor:
    """One vector for each entry of the first axis, or for "time" of the second.

    `style` is "flat" for every value; "first" or "last" for a mean over all but that channel axis; "time" for the same
    as "last" on (length, rows, channels); or "grid2", say, for the means of an image's 2 × 2 cells.
    """
    x = single(x)
    if x.ndim == 2 or style == "flat":
        return x if x.ndim == 2 else x.flatten(1)
    if style.startswith("grid"):
        return _grid(x, int(style[4:]))
    if style != "first":
        x = x.permute(1, 2, 0) if style == "time" else x.flatten(1, -2).mT
    if mask is None or not masked:
        return x.flatten(2).mean(2)
    x = x if x.ndim == 3 else x.flatten(2, -2).mean(2)
    if masked is True:
        shown = mask.reshape(x.shape[0], 1, -1)[:, :, : x.shape[2]]
    else:
        counts = masked[0] * mask.reshape(x.shape[0], 1, -1).sum(2, keepdim=True) + masked[1]
        shown = torch.arange(x.shape[2], device=x.device) < counts.floor().clamp_min(1)
    return torch.where(shown, x, 0).sum(2) / shown.sum(2).clamp_min(1)


def by_row(calls: Sequence[Tensor], slots: str, rows: int) -> Tensor:
    """Pooled calls as (rows, slots, values). A slot is a frame, a crop or an option that was folded into the batch.

    With "blocks" each call holds every row's slots, a row at a time; with "cycle" the rows take turns; and with
    "serial" a row's slots follow one another across the calls.
    """
    width = calls[0].shape[1]
    if slots == "blocks":
        return torch.cat([call.reshape(rows, -1, width) for call in calls], 1)
    joined = torch.cat(list(calls))
    return joined.view(-1, rows, width).transpose(0, 1) if slots == "cycle" else joined.view(rows, -1, width)


def as_map(x: Tensor, style: str, rows: int = 1) -> Tensor:
    """Shaped (rows, channels, *positions)."""
    x = x.unflatten(0, (rows, -1)) if style == "list" else x[:, None] if style == "plane" else x
    return x.mT if style in ("sequence", "list") else x


def pick(positions: Tensor, scores: Tensor, kind: str, scale: float) -> Tensor:
    """The features at the position whose scores the model returned, from each position's features and head output."""
    width = positions.shape[2] - scores.shape[1]
    index = (from_logits(scale * positions[..., width:], kind) - scores[:, None]).abs().sum(2).argmin(1)
    return positions.gather(1, index[:, None, None].expand(-1, 1, width))[:, 0]


class Tap:
    """A forward hook that keeps a `Reading` of its module under `slot`.

    The style "picked" is for a head that scores every position, of which the model returns one, as decoders do. It
    keeps them all for `pick`.
    """

    def __init__(self, slot: str, reading: Reading, width: int | None = None, columns: list[int] | None = None) -> None:
        self.slot, self.reading = slot, reading
        self.width, self.columns = width, columns  # the most values kept; the outputs of a head that the model reads

    def read(self, inputs: Any, output: Any, capture: Capture) -> Tensor:
        _, side, style, masked, slots = self.reading
        tensor = first_tensor(inputs if side == "input" else output)
        assert tensor is not None
        if style == "picked":
            return torch.cat([single(tensor), single(output if self.columns is None else output[..., self.columns])], 2)
        if style not in MAP_STYLES:
            x = pool(tensor, style, capture.mask, masked)
        else:  # thinned at once, so that no large activation outlives its use in the model
            x = as_map(single(tensor), style, capture.rows)
            if slots == "windows":
                x = at_centres(x.detach(), window_grid(x.shape[2:], capture.step))
            elif capture.grid:
                x = at_centres(x, capture.grid)
        if self.width and x.shape[1] > self.width:
            size = -(-x.shape[1] // self.width)
            return x[:, : x.shape[1] // size * size].unflatten(1, (-1, size)).mean(2)
        # a later in-place layer must not reach into the capture
        return x.clone() if side == "output" and (style in MAP_STYLES or tensor.ndim == 2) else x

    def __call__(self, module: nn.Module, arguments: Any, keywords: Any, output: Any) -> Any:
        if (capture := RUNNING.capture) is None:
            return None
        earlier = [] if self.reading.slots == "last" else capture.values.get(self.slot, [])
        capture.values[self.slot] = [*earlier, self.read((*arguments, *keywords.values()), output, capture)]
        if self.reading.slots != "windows" or self.slot != "features":
            return None
        traced = output if output.requires_grad else output.detach().requires_grad_()  # to see where it ends up
        capture.values.setdefault("windows", []).append(traced)
        return traced.clone()


def window_grid(sizes: Sequence[int], step: int) -> list[int]:
    return [min(size, max(-(-size // step), FEWEST_WINDOW_POSITIONS)) for size in sizes]


def remove_taps(model: nn.Module) -> None:
    for module in model.modules():
        for key in [key for key, hook in module._forward_hooks.items() if isinstance(hook, Tap)]:
            del module._forward_hooks[key]
            module._forward_hooks_with_kwargs.pop(key, None)
