"""What stands in for a model where the user gives none: a network for tables, and saved outputs."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from ..runtime import draws
from ..runtime.fitted import FittedModule


class TableNetwork(FittedModule):
    """The network of ``fit(X, y)`` when no model is given: standardised columns, then two hidden layers."""

    mean: Tensor
    scale: Tensor
    n_classes: int
    width: int

    def __init__(self, mean: Tensor, scale: Tensor, n_classes: int, width: int = 128) -> None:
        super().__init__(mean=mean, scale=scale, n_classes=n_classes, width=width)
        self.layers = nn.Sequential(
            draws.linear(len(mean), width),
            nn.ReLU(),
            draws.linear(width, width),
            nn.ReLU(),
            draws.linear(width, n_classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x.flatten(1) - self.mean) / self.scale)


class Precomputed(FittedModule):
    """The model of ``fit("precomputed", arrays)``. It returns them, as a model that names its features does."""

    def forward(self, logits: Tensor, features: Any = None, attention_mask: Any = None, **layers: Tensor) -> dict:
        return {"logits": logits, "features": features, "layers": list(layers.values())}


def table_network(x: Any, n_classes: int) -> TableNetwork:
    """Dense columns are standardised. Sparse ones share one scale, since standardising would blow up rare words."""
    if sparse.issparse(x):
        mean, scale = np.zeros(x.shape[1]), np.full(x.shape[1], abs(x).max() or 1.0)
    else:
        scaler = StandardScaler().fit(np.asarray(x).reshape(len(x), -1))
        mean, scale = scaler.mean_, scaler.scale_
    return TableNetwork(torch.tensor(mean).float(), torch.tensor(scale).float(), n_classes)
