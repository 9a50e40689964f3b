"""Users' labels to class indices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def is_one_hot(values: np.ndarray) -> bool:
    """True for soft labels too."""
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        return False
    return bool((values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-2))


def looks_like_labels(values: Any) -> bool:
    array = as_array(values)
    return array.ndim <= 1 or array.shape[1:] == (1,) or is_one_hot(array)


def check_classes(classes: Any, count: int) -> np.ndarray:
    if classes is None:
        return np.arange(count)
    names = np.array(as_array(classes))
    if names.shape != (count,) or len(set(names.tolist())) != count:
        raise ValueError(
            f"The model has {count} classes, but classes= has {names.size} names, {len(set(names.ravel().tolist()))} "
            "of them distinct. Pass one distinct name per output, in order."
        )
    return names


def encode_labels(labels: Any, classes: np.ndarray) -> Tensor:
    """Indices into `classes`, from its values, from one-hot rows or, when the names are strings, from indices."""
    values = as_array(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 2 and values.shape[1] == len(classes):
        if not is_one_hot(values):
            raise ValueError(
                "The labels have rows that do not sum to one, as multi-label targets do. posthocdir needs exactly "
                "one class per row: wrap each label's output as its own binary classifier."
            )
        return torch.tensor(values.argmax(1))
    if values.ndim != 1:
        raise ValueError(
            f"The labels are shaped {values.shape}, but one class per row was expected: (rows,), or one-hot "
            f"(rows, {len(classes)}). Per-pixel, per-token and multi-label targets are not supported."
        )
    names = classes.tolist()
    if values.dtype.kind in "biuf" and isinstance(names[0], str):
        names = list(range(len(names)))
    index = {name: position for position, name in enumerate(names)}
    try:
        return torch.tensor([index[value] for value in values.tolist()], dtype=torch.long)
    except KeyError as error:
        known = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        raise ValueError(
            f"The label {error.args[0]!r} is out of range: the model's {len(names)} classes are {known}. "
            "Correct the label, or pass classes=[...] to name the model's outputs in order."
        ) from None
