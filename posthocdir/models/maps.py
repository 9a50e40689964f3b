"""Hooks that keep a vector for each site, where the others keep one for each row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tasks.layouts import at_centres
from .taps import CAPTURE, Tap, first_tensor, single

# How a tensor holds its sites: (rows, channels, *grid), (rows, channels, length), (rows, length, channels), and
# (all rows' positions, channels)
STYLES = ("grid", "channels", "sequence", "list")


def as_map(x: Tensor, style: str, rows: int = 1) -> Tensor:
    """Shaped (rows, channels, *positions)."""
    x = x.unflatten(0, (rows, -1)) if style == "list" else x
    return x.mT if style in ("sequence", "list") else x


class MapTap(Tap):
    """Grids are brought to their sites at once, so that no large activation outlives its use in the model."""

    def read(self, inputs: Any, output: Any, mask: Tensor | None) -> Tensor:
        if self.style not in STYLES:
            return super().read(inputs, output, mask)
        tensor = first_tensor(inputs if self.side == "input" else output)
        assert tensor is not None
        x = as_map(single(tensor), self.style, CAPTURE.rows)
        x = at_centres(x, CAPTURE.grid) if self.style == "grid" else x
        if self.width and x.shape[1] > self.width:
            size = -(-x.shape[1] // self.width)
            return x[:, : x.shape[1] // size * size].unflatten(1, (-1, size)).mean(2)
        # a later in-place layer must not reach into the capture
        return x.clone() if self.side == "output" and (self.style != "grid" or x is tensor) else x


def padded(x: Tensor, graph: Tensor | None) -> Tensor:
    """From nodes shaped (1, channels, nodes) to (graphs, channels, the most nodes), with zeros for padding."""
    if graph is None:
        return x
    parts = x[0].T[graph.argsort(stable=True)].split(graph.bincount().tolist())
    return torch.stack([F.pad(part.T, (0, max(map(len, parts)) - len(part))) for part in parts])
