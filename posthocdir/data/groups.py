"""A value for each row that is neither input nor label: its independent unit, or its subgroup."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import draws
from ..runtime.arrays import as_array
from .unshuffled import unshuffled
from .values import is_sequence

FEWEST_HELD = 60  # groups, if two fifths of them are as many


class RowValues:
    """What ``groups=`` or ``by=`` was given, handed out batch by batch as indices into `names`."""

    def __init__(self, argument: str, given: Any) -> None:
        self.argument, self.codes, self.waiting = argument, dict[Any, int](), deque[int]()
        listed = isinstance(given, list) and 0 < len(given) < 4 and all(isinstance(key, str) for key in given)
        self.keys: list[str] = (
            [given] if isinstance(given, str) else given if listed else []
        )  # columns to read them from
        self.given, self.whole = 0, False  # how many so far, and whether they came from one table
        if not self.keys:
            self.add(given)

    @property
    def names(self) -> list[str]:
        return [", ".join(map(str, value)) if isinstance(value, tuple) else str(value) for value in self.codes]

    def add(self, values: Any) -> None:
        """A value for each row, or several, which stand for their combination."""
        values = as_array(values)
        if values.ndim not in (1, 2):
            raise ValueError(
                f"{self.argument}= is shaped {values.shape}. Pass a value for each row, or a column's name."
            )
        rows = values.tolist()
        if missing := sum(any(x is None or x != x for x in row) for row in (rows if values.ndim == 2 else zip(rows))):
            raise ValueError(f"{self.argument}= has no value for {missing} rows. Fill those in, or drop the rows.")
        self.waiting.extend(
            self.codes.setdefault(tuple(row) if values.ndim == 2 else row, len(self.codes)) for row in rows
        )
        self.given += len(rows)

    def read(self, table: Any) -> None:
        """From the columns `keys` of a DataFrame, or of a batch that is a dict or has one among its items."""
        parts = table if is_sequence(table) else [table]
        holders = (part for part in parts if isinstance(part, Mapping) or hasattr(part, "columns"))
        holder = next((part for part in holders if all(key in part for key in self.keys)), None)
        if holder is None:
            raise ValueError(
                f"{self.argument}= names {', '.join(map(repr, self.keys))}, and the data has no such key or column. "
                "Pass a value for each row instead."
            )
        self.whole = not self.given and holder is table and hasattr(table, "columns")
        columns = [as_array(holder[key]).astype(object) for key in self.keys]
        self.add(columns[0] if len(columns) == 1 else np.stack(columns, 1))

    def take(self, count: int) -> Tensor:
        if count > len(self.waiting):
            raise ValueError(
                f"{self.argument}= has {self.given} values, and the data has more rows. Pass one for each."
            )
        return torch.tensor([self.waiting.popleft() for _ in range(count)], dtype=torch.long)

    def check_used(self) -> None:
        if self.waiting:
            raise ValueError(
                f"{self.argument}= has {self.given} values, and the data has {self.given - len(self.waiting)} rows. "
                "Pass one for each."
            )


@dataclass(frozen=True)
class Grouped:
    """Data with its rows' values, by the name of their argument. Its batches have those among their ``extra``."""

    data: Any
    values: dict[str, RowValues]

    @property
    def keys(self) -> list[str]:
        return [key for values in self.values.values() for key in values.keys]


def grouped(data: Any, **given: Any) -> Grouped:
    """Values that are given by row are those of a loader's data set, which is then read in its own order."""
    values = {argument: RowValues(argument, value) for argument, value in given.items() if value is not None}
    if by_row := [column for column in values.values() if not column.keys]:
        loader, (data, indices) = data, unshuffled(data)
        for column in by_row:
            if indices is not None and column.given == len(loader.dataset):
                column.waiting = deque(np.array(column.waiting)[indices].tolist())
                column.given = len(indices)
    return Grouped(data, values)


def held_groups(groups: RowValues, fraction: float) -> Callable[[Tensor], Tensor]:
    """Which rows to hold out, by their groups' codes: an even share of the groups, and more if they are few."""
    known = len(groups.codes) if not groups.keys or groups.whole else 0  # a stream's groups show only as it is read
    share, start = max(fraction, min(FEWEST_HELD / known, 0.4) if known else 0.3), float(draws.rand(()))
    order = draws.randperm(known)

    def is_held(codes: Tensor) -> Tensor:
        place = torch.where(codes < known, order[codes % known], codes) if known else codes
        return (start + share * (place.double() + 1)).floor() > (start + share * place.double()).floor()

    return is_held
