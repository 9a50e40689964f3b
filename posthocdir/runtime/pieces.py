"""Work on many positions a piece at a time, so that its temporaries stay in the cache."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

PIECE_VALUES = 2**17


def in_tiles(work: Callable[..., dict[str, Tensor]], *maps: Tensor) -> dict[str, Tensor]:
    """``work(*maps)``, for maps shaped (rows, channels, *positions) and work that treats each position alone."""
    rows, channels, *grid = maps[0].shape
    if torch.compiler.is_compiling() or maps[0].numel() <= PIECE_VALUES or not maps[0].is_cpu:
        return work(*maps)
    if len(grid) < 2:
        size = max(PIECE_VALUES // 2 // maps[0][0].numel(), 1)
        return in_slices(lambda some: work(*(x if some is None else x[some] for x in maps)), rows, size)
    lines = -(-grid[0] // -(-maps[0][0].numel() // PIECE_VALUES))
    step = max(PIECE_VALUES // maps[0][0].numel(), 1)
    whole: dict[str, Tensor] = {}
    for row, line in product(range(0, rows, step), range(0, grid[0], lines)):
        place: Any = slice(row, row + step), ..., slice(line, line + lines), *[slice(None)] * (len(grid) - 1)
        for name, part in work(*(x[place] for x in maps)).items():
            if name not in whole:
                whole[name] = part.new_empty(rows, *part.shape[1 : -len(grid)], *grid)
            whole[name][place] = part
    return whole


def in_slices(work: Callable[[slice | None], dict[str, Tensor]], count: int, size: int) -> dict[str, Tensor]:
    """What `work` gives for all of `count` positions, joined from slices of about `size`. None stands for all."""
    if torch.compiler.is_compiling() or count <= size:
        return work(None)
    size = -(-count // -(-count // size))
    parts = [work(slice(start, start + size)) for start in range(0, count, size)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
