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
SMALL_PRODUCT = 250_000  # multiplications; NumPy keeps to one thread below this
FEW_COLUMNS = 8


def namespace(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else torch


def matmul(x: Array, matrix: Array) -> Array:
    """Large products run in torch either way, since NumPy's threads would contend with torch's."""
    if not isinstance(x, np.ndarray):  # a product with few columns is three times as fast in this layout
        return F.linear(x, matrix.T.contiguous()) if matrix.shape[1] <= FEW_COLUMNS else x @ matrix
    if len(x) * matrix.size > SMALL_PRODUCT:
        return torch.from_numpy(x).mm(torch.from_numpy(matrix)).numpy()
    return x.dot(matrix)  # less overhead than the operator


def at_least(x: Array, low: float) -> Array:
    return np.maximum(x, low) if isinstance(x, np.ndarray) else x.clamp_min(low)


def at_most(x: Array, high: float) -> Array:
    return np.minimum(x, high) if isinstance(x, np.ndarray) else x.clamp_max(high)


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0) if isinstance(x, np.ndarray) else F.softplus(x)


def softmax(x: Array) -> Array:
    if not isinstance(x, np.ndarray):
        return x.softmax(1)
    powers = np.exp(x - row_max(x))
    return powers / row_sum(powers)


def top_log_probs(logits: Array, count: int) -> Array:
    """The largest values of the log-softmax, in falling order."""
    if not isinstance(logits, np.ndarray):
        return logits.log_softmax(1).topk(count).values
    ordered = logits - row_max(logits)
    ordered -= np.log(row_sum(np.exp(ordered)))
    ordered.sort()
    return ordered[:, : -count - 1 : -1]


def digamma(x: Array) -> Array:
    return special.digamma(x) if isinstance(x, np.ndarray) else x.digamma()


def cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if isinstance(x, np.ndarray) else x.to(dtype)


def row_sum(x: Array) -> Array:
    """Shaped (rows, 1), like the two below."""
    return np.add.reduce(x, 1, keepdims=True) if isinstance(x, np.ndarray) else x.sum(1, keepdim=True)


def row_min(x: Array) -> Array:
    return np.minimum.reduce(x, 1, keepdims=True) if isinstance(x, np.ndarray) else x.amin(1, keepdim=True)


def row_max(x: Array) -> Array:
    return np.maximum.reduce(x, 1, keepdims=True) if isinstance(x, np.ndarray) else x.amax(1, keepdim=True)


def pick(x: Array, index: Array, axis: int) -> Array:
    return x.take(index, axis) if isinstance(x, np.ndarray) else x.index_select(axis, index)


def row_norm(x: Array) -> Array:
    """The Euclidean length of each row, whatever its shape."""
    if not isinstance(x, np.ndarray):
        return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)))
    flat = x.reshape(len(x), -1)
    return np.sqrt(np.add.reduce(flat * flat, 1))
