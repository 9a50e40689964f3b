"""The latest rows of a stream, in a ring. Running sums make the cost of a row the same for any window."""

import zlib
from typing import NamedTuple

import numpy as np

from ..fitting.reference import UNKNOWN
from ..runtime.arrays import Arrays
from .matching import KeyIndex

WINDOWS_KEPT = 10  # so that labels may come that late
MOST_MAP_BYTES = 2**28  # of compressed predictions, past which the oldest are forgotten
UNIT = 2**32  # sums are whole multiples of 1 / UNIT, so that taking a row out again leaves no rounding behind
NO_ID = 0
COLUMNS = {  # the type of each, and its value in a row that was given none
    "predicted": (np.int32, 0),  # the likeliest class, before any prior or costs
    "answered": (np.int32, 0),  # the class that was served
    "margins": (np.float32, 0),
    "flagged": (np.bool_, False),
    "expected": (np.float32, 0),  # the chance of being right, which is 0 only for a row of padding alone
    "outcomes": (np.float32, UNKNOWN),
    "ids": (np.int64, NO_ID),
    "times": (np.float64, np.nan),
    "keys": (np.float32, 0),
    "ranks": (np.float32, np.nan),
}


class Sums(NamedTuple):
    """The moments of some rows, but for those of padding alone. "Right" is a labelled row's outcome."""

    rows: float
    number: float  # the mean of the rows' numbers in the stream
    expected: float
    right: float
    expected_variance: float
    right_variance: float
    covariance: float
    ranks: np.ndarray  # by signal, over all rows, and NaN for one that no row had

    @classmethod
    def of(cls, totals: np.ndarray) -> "Sums":
        """From the sum of `_terms`."""
        rows, number = totals[:2].tolist()
        e, r, ee, rr, er = (totals[2:7] / UNIT / max(rows, 1)).tolist()
        ranks, counts = totals[7:].reshape(2, -1)
        spreads = max(ee - e * e, 0), max(rr - r * r, 0), er - e * r
        return cls(rows, number / max(rows, 1), e, r, *spreads, ranks / np.where(counts > 0, counts, np.nan))

    def residual_variance(self, weight: float) -> float:
        """That of right − `weight` · expected."""
        return max(self.right_variance - 2 * weight * self.covariance + weight**2 * self.expected_variance, 0)


def _terms(rows: Arrays, numbers: np.ndarray) -> np.ndarray:
    e, r, seen = rows["expected"].astype(np.float64), rows["outcomes"].clip(0), ~np.isnan(rows["ranks"])
    fractions = np.column_stack([e, r, e * e, r * r, e * r, np.where(seen, rows["ranks"], 0), seen])
    return np.column_stack([e > 0, numbers * (e > 0), (fractions * UNIT).astype(np.int64)])


def packed(predictions: np.ndarray) -> bytes:
    """One row's map, tags or labels, with their shape. Runs of one class compress to next to nothing."""
    values = np.concatenate([[predictions.ndim], predictions.shape, predictions.ravel()])
    return zlib.compress(values.astype("<i4").tobytes(), 1)


def unpacked(data: bytes) -> np.ndarray:
    values = np.frombuffer(zlib.decompress(data), "<i4")
    return values[1 + values[0] :].reshape(values[1 : 1 + values[0]]).astype(np.int64)


class RecentRows:
    """Rows are addressed by their number in the stream. Those from `first` up to `end` are remembered."""

    def __init__(self, window: int, signals: int, classes: int, first: int) -> None:
        self.window, self.capacity, self.first, self.end = window, WINDOWS_KEPT * window, first, first
        widths = {"keys": (3,), "ranks": (signals,)}
        self.ring = {name: np.zeros((self.capacity, *widths.get(name, ())), c[0]) for name, c in COLUMNS.items()}
        self.totals = np.zeros((2, 2, 7 + 2 * signals), np.int64)  # by being in the window, and having a label
        self.flagged, (self.counts, self.votes) = 0, np.zeros((2, classes), np.int64)  # these three of the window
        self.by_id: dict[int, int] = {}
        self.by_key = KeyIndex(self.ring["keys"])
        self.maps: dict[int, bytes] = {}  # a task's predictions, for rows with an id
        self.map_bytes = 0

    @classmethod
    def restored(cls, saved: Arrays, window: int, signals: int, classes: int, end: int) -> "RecentRows":
        columns = {name: saved[name] for name in COLUMNS if name in saved}
        recent = cls(window, signals, classes, first := end - len(saved.get("predicted", ())))
        if columns:
            recent.append(columns)
        if "maps" in saved:
            data, ends = saved["maps"].tobytes(), saved["map_ends"].tolist()
            recent.keep_maps(first, [data[start:stop] for start, stop in zip([0, *ends], ends, strict=False)])
        return recent

    def saved(self) -> Arrays:
        """Oldest first."""
        maps = [self.maps.get(number, b"") for number in range(self.first, self.end)] if self.maps else []
        kept = {"maps": np.frombuffer(b"".join(maps), np.uint8).copy(), "map_ends": np.cumsum([*map(len, maps)])}
        return self[np.arange(self.first, self.end)] | (kept if maps else {})

    def __getitem__(self, numbers: np.ndarray) -> Arrays:
        slots = numbers % self.capacity
        return {name: column[slots] for name, column in self.ring.items()}

    @property
    def size(self) -> int:
        """How many rows the window holds."""
        return min(self.end - self.first, self.window)

    def sums(self) -> tuple[Sums, Sums, Sums]:
        """Of the window, of its labelled rows, and of the older labelled rows."""
        return Sums.of(self.totals[1].sum(0)), Sums.of(self.totals[1, 1]), Sums.of(self.totals[0, 1])

    def _count(self, numbers: np.ndarray, sign: int) -> None:
        """Put these rows into the sums, or take them out."""
        if not len(numbers):
            return
        rows, inside = self[numbers], numbers >= self.end - self.window
        where = inside.astype(int), (rows["outcomes"] != UNKNOWN).astype(int)
        np.add.at(self.totals, where, sign * _terms(rows, numbers))
        np.add.at(self.counts, rows["predicted"][inside], sign)
        np.add.at(self.votes, rows["predicted"][inside], sign * (rows["margins"][inside] * UNIT).astype(np.int64))
        self.flagged += sign * int(rows["flagged"][inside].sum())

    def _is_labelled(self, numbers: np.ndarray) -> np.ndarray:
        return self.ring["outcomes"][numbers % self.capacity] != UNKNOWN

    def append(self, rows: Arrays) -> None:
        for start in range(0, len(rows["predicted"]), self.capacity):
            self._append({name: column[start : start + self.capacity] for name, column in rows.items()})

    def _append(self, rows: Arrays) -> None:
        new = np.arange(self.end, end := self.end + len(rows["predicted"]))
        forgotten = np.arange(self.first, first := max(self.first, end - self.capacity))
        leaving = np.arange(max(first, self.end - self.window), min(self.end, end - self.window))  # the window
        self._count(np.concatenate([forgotten, leaving]), -1)
        self.by_key.remove(forgotten, self._is_labelled(forgotten))
        for number, key in zip(forgotten.tolist(), self.ring["ids"][forgotten % self.capacity].tolist(), strict=True):
            self.by_id.pop(key, None)
            self.map_bytes -= len(self.maps.pop(number, b""))
        self.first, self.end = first, end
        for name, (_, absent) in COLUMNS.items():
            self.ring[name][new % self.capacity] = rows.get(name, absent)
        self._count(np.concatenate([leaving, new]), 1)
        self.by_key.add(new, self._is_labelled(new))
        self.by_key.measure_gap(first, end)
        if "ids" in rows:
            self.by_id.update(pair for pair in zip(rows["ids"].tolist(), new.tolist(), strict=True) if pair[0] != NO_ID)

    def keep_maps(self, first: int, maps: list[bytes]) -> None:
        """Those of the rows from `first` on."""
        for number, data in enumerate(maps, first):
            if data and number >= self.first:
                self.maps[number] = data
                self.map_bytes += len(data)
        while self.map_bytes > MOST_MAP_BYTES:
            self.map_bytes -= len(self.maps.pop(next(iter(self.maps))))

    def label(self, numbers: np.ndarray, outcomes: np.ndarray) -> None:
        """Give remembered rows their outcomes. A row's latest label replaces any earlier one."""
        known = outcomes != UNKNOWN
        numbers, last = np.unique(numbers[known][::-1], return_index=True)
        self._count(numbers, -1)
        self.by_key.remove(numbers, self._is_labelled(numbers))
        self.ring["outcomes"][numbers % self.capacity] = outcomes[known][::-1][last]
        self._count(numbers, 1)
        self.by_key.add(numbers, self._is_labelled(numbers))
