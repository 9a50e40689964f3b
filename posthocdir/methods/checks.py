"""Checks of the methods' settings and sizes."""

import math
from numbers import Real
from typing import Any

MAX_VALUES = 2**27  # numbers in one fitted tensor: 512 MiB in float32


def check_positive(value: Any, name: str, zero: bool = False) -> None:
    """Refuse all but a finite number above zero, or zero itself if `zero`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < math.inf
        or not (value or zero)
    ):
        raise ValueError(
            f"{name}={value!r} is not valid. Pass a finite number {'of 0 or more' if zero else 'above 0'}."
        )


def check_size(what: str, shape: tuple[int, ...], cure: str) -> None:
    """Refuse a tensor of this shape if it is over `MAX_VALUES`."""
    if (values := math.prod(shape)) > MAX_VALUES:
        raise ValueError(
            f"{what} would hold {' × '.join(f'{size:,}' for size in shape)} numbers, or {values / 2**28:.1f} GiB of "
            f"memory, and the limit is {MAX_VALUES / 2**28:g} GiB. {cure}"
        )
