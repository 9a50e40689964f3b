"""Reading the data folder. docs/results/data.md says how to fill it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

Labelled = tuple[Tensor, Tensor]


@dataclass
class Task:
    """A trained model, its data, and inputs of kinds that it never saw."""

    model: nn.Module
    train: Any
    validation: Any
    test: Any
    ood: dict[str, Any]
    members: list[nn.Module] = field(default_factory=list)
    shifted: dict[str, Labelled] = field(default_factory=dict)  # the same classes, changed or from another source
    grow: Callable[[int], nn.Module] | None = None  # the network trained from another start, by its number
    votes: np.ndarray | None = None  # how many people chose each class, for each test row
    about: dict[str, Any] = field(default_factory=dict)  # recorded with each result


@dataclass(frozen=True)
class Folder:
    path: Path

    def weights(self, name: str) -> Path:
        return self.path / "weights" / f"{name}.safetensors"

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.path / f"{name}.csv")

    def images(self, name: str, rows: int | None = None, seed: int | None = 0) -> Labelled:
        """Random rows, or with no seed the first, scaled to [0, 1]. Unlabelled sets get zeros for labels."""
        with np.load(self.path / f"{name}.npz") as arrays:
            x = arrays["x"]
            y = arrays["y"] if "y" in arrays else np.zeros(len(x))
        chosen = slice(rows) if seed is None else np.random.default_rng(seed).permutation(len(x))[:rows]
        return torch.tensor(x[chosen]) / 255, torch.tensor(y[chosen]).long()


def split(data: Labelled, *sizes: int) -> list[Labelled]:
    """Consecutive parts of the given sizes, then the rest."""
    ends = np.cumsum(sizes).tolist()
    return list(zip(*(tensor.tensor_split(ends) for tensor in data), strict=True))
