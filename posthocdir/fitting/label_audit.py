"""Labels against predictions: signs that the two do not mean the same classes."""

import math
import warnings
from collections import Counter
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..data.batch import Batch
from ..models.feeding import OTHER
from ..runtime.arrays import Arrays
from ..tasks.labels import UNLABELLED
from ..tasks.task import Task

FEWEST = 10  # rows with a class, before its absence on the other side means something
SELDOM = 0.02  # of a class's count on one side, under which it is taken to be absent on the other
FAR_BETTER = 0.1  # of accuracy, beyond three standard errors
MOSTLY = 0.5  # the least accuracy after a renumbering. An untrained model's clusters match the classes a little
MOST_MATCHED = 2048  # classes, past which no renumbering is sought
MOST_PER_ROW = 1024  # predictions that are looked at


class LabelAudit:
    """Counts what was labelled against what was predicted, a batch at a time. Each row weighs one in all."""

    def __init__(self, task: Task, classes: np.ndarray, what: str) -> None:
        self.task, self.names, self.what = task, classes.tolist(), what  # as in "the validation rows"
        self.pairs: tuple[Counter, Counter] = Counter(), Counter()  # of (label, prediction), in two halves of the rows
        self.present = np.zeros((2, len(classes)), int)  # how many rows have each class labelled, and predicted
        self.void = np.zeros(len(classes))  # predictions where there is no label
        self.others: Any = Counter()  # how often each other item of the batches agrees with the predictions
        self.rows = self.count = 0  # with a label, and their labelled predictions

    def add(self, outputs: Arrays, batch: Batch | None = None) -> None:
        """`outputs` has each prediction's "label" and, unless there is none, its "y". It may have a "mask"."""
        if "y" not in outputs:
            return
        y, predicted = (self._flat(outputs[name]) for name in ("y", "label"))
        known = y != UNLABELLED
        weights, rows = known / np.maximum(known.sum(1, keepdims=True), 1), np.indices(y.shape)[0]
        if self.task.likelihood.independent:  # each output's "present" is a class, and nothing is renumbered but those
            self._add_labels(*(outputs[name].reshape(len(y), -1, len(self.names)) for name in ("y", "label")))
            return
        halves = (self.rows + np.cumsum(known.any(1)))[rows] % 2
        triples, index = np.unique(np.stack([halves, y, predicted])[:, known], axis=1, return_inverse=True)
        for (half, *pair), weight in zip(triples.T.tolist(), np.bincount(index.ravel(), weights[known]), strict=True):
            self.pairs[half][tuple(pair)] += weight
        for side, values in zip(self.present, (y, predicted), strict=True):
            side += np.bincount(np.unique((rows * len(side) + values)[known]) % len(side), minlength=len(side))
        if self.task.layout.void is not None:
            self.void += np.bincount(predicted[~known], minlength=len(self.void)) / y.shape[1]
        for key, item in batch.extra.items() if batch else ():
            if key.startswith(OTHER) and item.numel() == outputs["y"].size:
                self.others[key.removeprefix(OTHER)] += float(((self._flat(item.numpy()) == predicted) * weights).sum())
        self.rows, self.count = self.rows + int(known.any(1).sum()), self.count + int(known.sum())

    def _flat(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), -1)
        return x[:, :: -(-x.shape[1] // MOST_PER_ROW) | 1].astype(np.int64)

    def _add_labels(self, y: np.ndarray, predicted: np.ndarray) -> None:
        """From arrays shaped (rows, positions, labels)."""
        on = (y == 1).any(1), ((predicted == 1) & (y != UNLABELLED)).any(1)
        self.present += np.stack(on).sum(1)
        for half in (0, 1):
            ours, theirs = (x[(self.rows + half) % 2 :: 2].astype(float) for x in on)
            together = ours.T @ theirs if len(self.names) <= MOST_MATCHED else np.zeros((0, 0))
            self.pairs[half].update({pair: together[pair] for pair in zip(*together.nonzero(), strict=True)})
        self.rows += len(y)

    def finding(self) -> str | None:
        """The plainest sign so far, with its cure."""
        if self.rows < FEWEST:
            return None
        return self._other_item() or self._renumbering() or self._void_class() or self._chance() or self._absent_class()

    def warn(self, stacklevel: int = 3) -> bool:
        """Returns whether there was something to warn of."""
        if found := self.finding():
            warnings.warn(found, stacklevel=stacklevel + 1)
        return bool(found)

    @property
    def _total(self) -> Counter:
        return self.pairs[0] + self.pairs[1]

    @property
    def _accuracy(self) -> float:
        return sum(weight for (y, predicted), weight in self._total.items() if y == predicted) / self.rows

    def _is_far_better(self, accuracy: float, own: float) -> bool:
        return accuracy - own > FAR_BETTER and (accuracy - own) * self.rows > 3 * math.sqrt((1 - own) * self.rows)

    def _other_item(self) -> str | None:
        for key, right in self.others.most_common(1):
            constant = max(np.bincount([p for _, p in self._total], [*self._total.values()])) / self.rows
            if self._is_far_better(right / self.rows, max(self._accuracy, constant)):
                return (
                    f"In {self.what}, the model agrees with the labels {self._accuracy:.0%} of the time, and with "
                    f"item {key} of each batch {right / self.rows:.0%}. If that item holds the labels, pass unpack= "
                    "to say so."
                )
        return None

    def _renumbering(self) -> str | None:
        """The best matching of labels to predictions on each half of the rows is judged on the other half."""
        used = sorted({index for pair in self._total for index in pair})
        if not 1 < len(used) <= MOST_MATCHED:
            return None
        place = dict(zip(used, range(len(used)), strict=True))
        counts = np.zeros((2, len(used), len(used)))
        for half, pairs in enumerate(self.pairs):
            for (y, predicted), weight in pairs.items():
                counts[half, place[y], place[predicted]] = weight

        def best(table: np.ndarray) -> np.ndarray:
            return linear_sum_assignment(table + 1e-6 * np.eye(len(used)), maximize=True)[1]

        total = self.present[0].sum() if self.task.likelihood.independent else self.rows
        own = counts.sum(0).trace() / total
        matched = sum(counts[half][np.arange(len(used)), best(counts[1 - half])].sum() for half in (0, 1)) / total
        by_shares = np.sort(counts.sum((0, 1))) @ np.sort(counts.sum((0, 2))) / max(counts.sum() * total, 1e-9)
        if matched < MOSTLY or not self._is_far_better(matched, max(own, by_shares)):
            return None
        whole = counts.sum(0)
        moves = sorted(enumerate(best(whole)), key=lambda move: whole[move[0], move[0]] - whole[move])[:3]
        seen = ", ".join(
            f"{self.names[used[a]]!r} as {self.names[used[b]]!r}" for a, b in moves if a != b and whole[a, b]
        )
        return (
            f"In {self.what}, the labels seem to number the classes otherwise than the model does. It agrees with "
            f"{own:.0%} of them, and would with {matched:.0%} if they were renumbered: it predicts {seen}. A folder "
            "that lacks a class does this. Renumber the labels, or pass classes= so that they are matched by name."
        )

    def _void_class(self) -> str | None:
        labelled = self.present[0]
        if (missing := (self.void > SELDOM * self.rows) & (labelled == 0)).any() and self.void[
            missing
        ].sum() > self.void.sum() / 2:
            return (
                f"In {self.what}, the class {self.names[(self.void * missing).argmax()]!r} is never labelled, and the "
                f"model predicts it where the masks hold {self.task.layout.void} or another ignored label. If "
                f"{self.task.layout.void} marks the objects, pass masks // {self.task.layout.void}."
            )
        return None

    def _absent_class(self) -> str | None:
        labelled, predicted = self.present
        if self.task.likelihood.independent:  # a rare label may well never pass a half
            return None
        shares = np.zeros((2, len(self.names)))
        for pair, weight in self._total.items():
            shares[(0, 1), pair] += weight
        if (
            never := (labelled >= 2 * FEWEST) & (shares[1] <= SELDOM * shares[0]) & (shares[0] > SELDOM * self.rows)
        ).any():
            index = (shares[0] * never).argmax()
            return (
                f"In {self.what}, the class {self.names[index]!r} has {shares[0, index] / self.rows:.0%} of the "
                "labels, and the model next to never predicts it. If its training ignored that class, pass "
                f"ignore_index={self.names[index]!r}."
            )
        typical = self.rows / max((labelled > 0).sum(), 2)
        if (never := (labelled == 0) & (predicted >= 2 * FEWEST) & (shares[1] > typical / 2)).any():
            index = (shares[1] * never).argmax()
            return (
                f"In {self.what}, the model predicts the class {self.names[index]!r} "
                f"{shares[1, index] / self.rows:.0%} of the time, and it is never labelled. Check that the labels "
                "have the model's classes, in its numbering."
            )
        return None

    def _chance(self) -> str | None:
        """Whether the model agrees with the labels about as often as it would with shuffled ones."""
        if self.task.likelihood.independent:
            return None
        pairs, weights = np.array([*self._total]), np.array([*self._total.values()]) / self.rows
        shares = [np.bincount(side, weights, len(self.names)) for side in pairs.T]
        chance = float(shares[0] @ shares[1]) if (shares[0] > 0).sum() > 1 else 1 / len(self.names)
        if self._accuracy - chance > min(3 * math.sqrt(chance * max(1 - chance, 0) / self.count), 0.3 * (1 - chance)):
            return None
        return (
            f"The model's accuracy is at chance: {self._accuracy:.1%} on {self.rows} labelled rows of {self.what}, "
            f"where guessing gives {chance:.1%}. Check that its weights are loaded, that the inputs are prepared as "
            f"in training, and that the labels match its {len(self.names)} outputs. If those are not its class "
            "scores, pass head= to choose others."
        )
