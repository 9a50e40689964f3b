"""Operations that take tensors or NumPy arrays alike.

On a few rows the default head's time is all in the overhead of its many small operations, and NumPy's is a fifth of
torch's. So its maths is written once for both, with operators, `namespace` and the functions here.
"""

from typing import Any

import numpy as np
import torch
from scipy import special
from torch.nn import functional as F

Array = Any  # a Tensor or an ndarray
SMALL_MATRIX = 8192


def namespace(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else torch


def matmul(x: Array, matrix: Array) -> Array:
    """Large products run in torch either way, since NumPy's threads would contend with torch's."""
    if isinstance(x, np.ndarray) and matrix.size > SMALL_MATRIX:
        return torch.from_numpy(x).mm(torch.from_numpy(matrix)).numpy()
    return x @ matrix


def at_least(x: Array, low: float) -> Array:
    return np.maximum(x, low) if isinstance(x, np.ndarray) else x.clamp_min(low)


def at_most(x: Array, high: float) -> Array:
    return np.minimum(x, high) if isinstance(x, np.ndarray) else x.clamp_max(high)


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0) if isinstance(x, np.ndarray) else F.softplus(x)


def softmax(x: Array) -> Array:
    if not isinstance(x, np.ndarray):
        return x.softmax(1)
    powers = np.exp(x - np.maximum.reduce(x, 1)[:, None])
    return powers / np.add.reduce(powers, 1)[:, None]


def top_log_probs(logits: Array, count: int) -> Array:
    """The largest values of the log-softmax, in falling order."""
    if not isinstance(logits, np.ndarray):
        return logits.log_softmax(1).topk(count).values
    ordered = logits - np.logaddexp.reduce(logits, 1)[:, None]
    ordered.sort()
    return ordered[:, : -count - 1 : -1]


def digamma(x: Array) -> Array:
    return special.digamma(x) if isinstance(x, np.ndarray) else x.digamma()


def cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if isinstance(x, np.ndarray) else x.to(dtype)
