"""Seeded changes to a batch of inputs, at several severities."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...data.values import to_tensor
from ...runtime.arguments import check_choice
from ...runtime.generators import borrowed, isolated, resolve_seed
from ..images import ValueRange, from_unit, infer_range, is_images, to_unit
from . import columns, corruptions
from .corruptions import CORRUPTIONS

MAX_SHIFTS = 24
MAX_SEVERITIES = 12
# Wang and Ji call these variances, as "noise" does. Their accuracies fit standard deviations, which "auto" takes.
NOISE_LEVELS = (0, 0.05, 0.1, 0.15, 0.2, 0.25)
NAMES = ("rotation", "noise", "feature_noise", "missing_features", *CORRUPTIONS)


@dataclass(frozen=True, eq=False)
class Shift:
    """A change to a batch of inputs, at several severities. `make_shift` gives the built-in ones.

    Parameters
    ----------
    name : str
    function : callable
        ``function(x, severity)`` gets a copy of a batch, and returns the same rows changed. The generators of Python,
        NumPy and torch are seeded for the call, and put back after it.
    severities : sequence of float
        At most 12 that a report tries. Zero always means no change.
    unit : str
        What a severity counts, for the axis of a plot.

    Examples
    --------
    >>> dimmer = Shift("dimmer", lambda x, severity: x * (1 - severity), [0.25, 0.5])
    >>> dimmer(torch.ones(1, 2), 0.25)
    tensor([[0.7500, 0.7500]])
    """

    name: str
    function: Callable[..., Any]
    severities: Sequence[float] = (1,)
    unit: str = "severity"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"The shift {self.name!r} has no function. Pass Shift(name, function, severities).")
        if not 0 < len(self.severities) <= MAX_SEVERITIES:
            raise ValueError(
                f"The shift {self.name!r} has {len(self.severities)} severities. Pass from 1 to {MAX_SEVERITIES}."
            )
        for severity in self.severities:
            self._check(severity)

    def _check(self, severity: Any) -> None:
        if not (isinstance(severity, Real) and math.isfinite(severity)):
            raise ValueError(f"The shift {self.name!r} got the severity {severity!r}. Pass a finite number.")

    def _apply(self, x: Any, severity: float) -> Any:
        return self.function(_copy(x), severity)

    def fitted(self, x: Any) -> "Shift":
        """This shift with its scale read from the rows `x`. Until then, a built-in one reads it from each batch.

        Returns
        -------
        Shift
            A new one, or this one if it has no scale to read.
        """
        return self

    def __call__(self, x: Any, severity: float, random_state: Any = 0) -> Any:
        """A shifted copy of the batch `x`. Give each batch of a data set its own `random_state`.

        Returns
        -------
        batch
            The same rows, changed.
        """
        self._check(severity)
        borrowing = nullcontext() if isinstance(self, BuiltInShift) else borrowed()
        with isolated(resolve_seed(random_state)), borrowing, torch.no_grad():
            return self._apply(x, severity) if severity else _copy(x)


@dataclass(frozen=True, eq=False)
class BuiltInShift(Shift):
    """A shift of real numbers, with limits on its severity."""

    limits: tuple[float, float] = (0, math.inf)
    whole: bool = False

    def _check(self, severity: Any) -> None:
        super()._check(severity)
        low, high = self.limits
        if not low <= severity <= high or (self.whole and severity % 1):
            kind = "a whole number" if self.whole else "a number"
            raise ValueError(f"The shift {self.name!r} got the severity {severity}. Pass {kind} from {low} to {high}.")


@dataclass(frozen=True, eq=False)
class ImageShift(BuiltInShift):
    """Its function sees images in [0, 1]."""

    value_range: ValueRange | None = None
    moves: bool = False  # whether it takes pixels elsewhere, so that masks must follow

    def fitted(self, x: Any) -> Shift:
        seen = infer_range(x)
        return self if self.value_range is not None else replace(self, value_range=seen)

    def _apply(self, x: Any, severity: float) -> Any:
        value_range = infer_range(x) if self.value_range is None else self.value_range
        shifted = from_unit(self.function(to_unit(x, value_range), severity), value_range, to_tensor(x))
        return shifted if isinstance(x, Tensor) else shifted.numpy()


@dataclass(frozen=True, eq=False)
class TableShift(BuiltInShift):
    """Its function sees the numeric columns and their statistics."""

    statistics: columns.Columns | None = None

    def fitted(self, x: Any) -> Shift:
        return self if self.statistics is not None else replace(self, statistics=columns.Columns.of(x))

    def _apply(self, x: Any, severity: float) -> Any:
        return columns.change_columns(self.function, x, severity, self.statistics or columns.Columns.of(x))


def _copy(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else copy.deepcopy(x)


def make_shift(
    name: str,
    severities: Sequence[float] | None = None,
    *,
    value_range: ValueRange | None = None,
    fill: float | None = None,
) -> Shift:
    """A built-in shift, to pass to a report or to call as ``shift(x, severity)``.

    Parameters
    ----------
    name : str
        For images, "rotation" (0° to 180°), "noise" (variance 0 to 0.25), or one of `CORRUPTIONS` (1 to 5). For
        tables, "feature_noise" (in standard deviations of each column) or "missing_features" (a share of the values).
    severities : sequence of float or None
        Replaces those defaults.
    value_range : (black, white) or None
        For images: each a number, or one per channel; see `normalised_range`. None infers it from the images.
    fill : float or None
        For "missing_features": what stands for a missing value. None is the column's median.

    Returns
    -------
    Shift
    """
    check_choice(name, "shift", NAMES)
    shift: Shift
    if name == "rotation":
        degrees = tuple(range(0, 181, 20))
        shift = ImageShift(name, corruptions.rotation, degrees, "degrees", limits=(-360, 360), moves=True)
    elif name == "noise":
        shift = ImageShift(name, corruptions.noise, NOISE_LEVELS, "variance")
    elif name == "feature_noise":
        shift = TableShift(name, columns.feature_noise, (0, 0.1, 0.25, 0.5, 1, 2), "standard deviations")
    elif name == "missing_features":
        change = partial(columns.missing_features, fill=fill)
        shift = TableShift(name, change, (0, 0.1, 0.2, 0.3, 0.5, 0.7), "share missing", limits=(0, 1))
    else:
        corrupt = partial(corruptions.corrupt, name)
        shift = ImageShift(name, corrupt, (1, 2, 3, 4, 5), limits=(0, 5), whole=True, moves=name == "elastic")
    if fill is not None and name != "missing_features":
        raise ValueError(f"fill= belongs to 'missing_features', not to {name!r}. Leave it out.")
    if value_range is not None:
        if not isinstance(shift, ImageShift):
            raise ValueError(f"value_range= belongs to image shifts, not to {name!r}. Leave it out.")
        shift = replace(shift, value_range=value_range)
    return shift if severities is None else replace(shift, severities=tuple(severities))


def _expanded(item: Any, x: Any) -> list[Shift]:
    if isinstance(item, Shift):
        return [item]
    if isinstance(item, str):
        check_choice(item, "shifts", ("auto", "corruptions", *NAMES))
        if item == "auto" and is_images(x):
            return [make_shift("rotation"), make_shift("noise", [round(sigma**2, 4) for sigma in NOISE_LEVELS])]
        groups = {"auto": ("feature_noise", "missing_features"), "corruptions": CORRUPTIONS}
        return [make_shift(name) for name in groups.get(item, (item,))]
    if callable(item):
        return [Shift(getattr(item, "__name__", type(item).__name__), lambda x, severity: item(x))]
    raise TypeError(
        f"shifts= got a {type(item).__name__}. Pass names, Shift objects or callables; a labelled data set goes in "
        "domains={'name': data}."
    )


def resolve_shifts(wanted: Any, x: Any) -> list[Shift]:
    """The `shifts` argument of a report as a list, for inputs like the batch `x`."""
    if wanted is None:
        return []
    if isinstance(wanted, Mapping):
        groups = {str(key): _expanded(item, x) for key, item in wanted.items()}
        shifts = [replace(s, name=key if len(g) == 1 else f"{key}: {s.name}") for key, g in groups.items() for s in g]
    else:
        shifts = [s for item in (wanted if isinstance(wanted, list | tuple) else [wanted]) for s in _expanded(item, x)]
    names = [shift.name for shift in shifts]
    if len(names) > MAX_SHIFTS:
        raise ValueError(f"There are {len(names)} shifts, and a report holds {MAX_SHIFTS}. Split them between reports.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two shifts are named {repeated[0]!r}. Pass a dict from distinct names to shifts.")
    return shifts
