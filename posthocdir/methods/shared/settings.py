"""The checks of settings and sizes that several methods share."""

import math
from typing import Any

from ...fitting.training import Schedule
from ...runtime.arguments import check_choice, check_count, check_positive

MAX_VALUES = 2**27  # numbers in one fitted tensor: 512 MiB in float32


def check_size(what: str, shape: tuple[int, ...], cure: str) -> None:
    """Refuse a tensor of this shape if it is over `MAX_VALUES`."""
    if (values := math.prod(shape)) > MAX_VALUES:
        raise ValueError(
            f"{what} would hold {' × '.join(f'{size:,}' for size in shape)} numbers, or {values / 2**28:.1f} GiB of "
            f"memory, and the limit is {MAX_VALUES / 2**28:g} GiB. {cure}"
        )


def schedule_of(method: Any) -> Schedule:
    """From a method's ``epochs``, ``learning_rate``, ``batch_size``, ``weight_decay`` and ``optimizer``, checked."""
    if method.epochs is not None:
        check_count(method.epochs, "epochs")
    check_positive(method.learning_rate, "learning_rate")
    check_count(method.batch_size, "batch_size")
    check_positive(method.weight_decay, "weight_decay", zero=True)
    check_choice(method.optimizer, "optimizer", ("adam", "sgd"))
    return Schedule(
        method.epochs, method.learning_rate, method.batch_size, method.weight_decay, method.optimizer, min_epochs=2
    )
