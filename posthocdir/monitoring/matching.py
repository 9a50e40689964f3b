"""How a monitor knows a row again when its label comes: by its id or, failing that, by its outputs."""

import hashlib
from bisect import bisect_left, insort
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ..runtime.arrays import as_array

ROUNDING = 1e-3  # the most by which two runs on one row differ in their keys
CHANCE = 0.01  # the share of the usual gap between keys within which two rows count as one
CELL = 8 * ROUNDING  # so that most keys are looked for in one or two cells
MOST_COMPARED = 1024  # of the latest rows of a cell
NOT_FOUND = -1


def hashed_ids(ids: Any, count: int | None = None) -> np.ndarray:
    """64 bits for each, so that ids of any type take the same room, and a file does not spell them out."""
    values: list = list(ids) if isinstance(ids, list | tuple | range) else np.atleast_1d(as_array(ids)).tolist()
    if count is not None and len(values) != count:
        raise ValueError(f"x has {count} rows but ids has {len(values)}. Pass one id per row.")
    values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
    if any(value is None or isinstance(value, list) or str(value) in ("nan", "<NA>") for value in values):
        raise ValueError("Some ids are missing, or are lists. Pass one number or string for each row.")
    texts = (str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values)
    digests = (hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<i8") | 1  # 0 stands for no id


def keys_of(probs: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Three numbers that tell rows apart: two mixtures of the log-probabilities, and the log of the score."""
    classes = probs.shape[1]
    mixing = np.sin(np.outer(np.arange(1, classes + 1) ** 2, [1, 2])) / np.sqrt(classes)
    return np.column_stack([np.log(probs + 1e-20) @ mixing, np.log(np.abs(score) + 1e-20)]).astype(np.float32)


class Matches(NamedTuple):
    numbers: np.ndarray  # of the remembered rows, or `NOT_FOUND`
    repeats: bool  # whether every row found has copies, so that it might as well be one more of them


class KeyIndex:
    """The numbers of remembered rows, by whether they have a label and by the cell of a grid that their key is in."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys  # a ring, which its owner fills
        self.cells: dict[int, list[int]] = {}  # each in rising order
        self.tolerance, self.measured = ROUNDING, 0  # and on how many rows

    def _cells_of(self, numbers: np.ndarray, labelled: np.ndarray) -> zip:
        cells = np.floor(self.keys[numbers % len(self.keys)].astype(np.float64) / CELL).tolist()
        names = [hash((flag, *cell)) for flag, cell in zip(labelled.tolist(), cells, strict=True)]
        return zip(names, numbers.tolist(), strict=True)

    def add(self, numbers: np.ndarray, labelled: np.ndarray) -> None:
        for cell, number in self._cells_of(numbers, labelled):
            insort(self.cells.setdefault(cell, []), number)

    def remove(self, numbers: np.ndarray, labelled: np.ndarray) -> None:
        for cell, number in self._cells_of(numbers, labelled):
            del self.cells[cell][bisect_left(self.cells[cell], number)]
            if not self.cells[cell]:
                del self.cells[cell]

    def measure_gap(self, first: int, end: int) -> None:
        """The denser the keys, the nearer a match must be. This is measured again whenever the rows have doubled."""
        if (rows := end - first) < 2 * self.measured:
            return
        keys = self.keys[np.arange(first, end) % len(self.keys)]
        distinct = keys[np.unique(keys.sum(1, np.float64), return_index=True)[1]]
        if len(distinct) > 1:
            gap = np.median(KDTree(distinct).query(distinct[:: len(distinct) // 200 + 1], [2], p=np.inf)[0])
            self.tolerance = min(ROUNDING, CHANCE * gap)
        self.measured = rows

    def _nearest(self, key: np.ndarray, labelled: bool) -> tuple[int, int]:
        """The latest of the nearest rows, and how many rows are near enough."""
        lows, highs = (np.floor((key.astype(np.float64) + side) / CELL).tolist() for side in (-ROUNDING, ROUNDING))
        sides = map(set, zip(lows, highs, strict=True))
        cells = (self.cells.get(hash((labelled, *cell)), []) for cell in product(*sides))
        numbers = np.array(sorted((n for cell in cells for n in cell[-MOST_COMPARED:]), reverse=True), int)
        distances = np.abs(self.keys[numbers % len(self.keys)] - key).max(1)
        near = int((distances <= self.tolerance).sum())
        return int(numbers[distances.argmin()]) if near else NOT_FOUND, near

    def find(self, keys: np.ndarray, whole: bool) -> Matches:
        """A different row for each of `keys`, which is shaped (rows, the forms that a key may have, 3).

        Rows without a label are looked at first. Only for a `whole` match do the others count too, and then the search
        ends at the first miss.
        """
        numbers, labelled, repeats = np.full(len(keys), NOT_FOUND), np.zeros(len(keys), bool), True
        for row, forms in enumerate(keys):
            for flag, key in product((False, True)[: 1 + whole], forms):
                numbers[row], near = self._nearest(key, flag)
                if near:
                    labelled[row], repeats = flag, repeats and near > 1
                    self.remove(numbers[row : row + 1], labelled[row : row + 1])
                    break
            if whole and not near:
                break
        self.add(numbers[numbers != NOT_FOUND], labelled[numbers != NOT_FOUND])
        return Matches(numbers, repeats)
