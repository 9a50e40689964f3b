"""All that a monitor remembers: the drift test, the latest rows, and a history of bounded length."""

import threading
from collections.abc import Iterator

import numpy as np

from ..fitting.label_audit import LabelAudit
from ..fitting.reference import UNKNOWN, Reference
from ..runtime.arrays import Arrays
from ..storage.checks import damaged
from . import detector
from .accuracy import accuracy_of, alignment_of, calibration, expected_right, margins_of, prior_of, unmixing
from .martingales import MOST_ROWS, dated
from .matching import NOT_FOUND
from .recent import UNIT, RecentRows

MOST_ENTRIES = 512  # of the history, which then drops every other one
COLUMNS = (
    "rows",
    "drifted",
    "evidence",
    "flagged",
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "labelled",
    "class_mix",
)

State = dict[str, Arrays]


def first_state(reference: Reference, classes: int, single: bool) -> State:
    """Labels count only if the model was not trained on their rows. `single` is whether a row has one prediction."""
    signals, predicted, confidence, outcomes = (
        getattr(reference, name).numpy(force=True) for name in ("signals", "predicted", "confidence", "outcomes")
    )
    outcomes = outcomes if reference.validated else np.full(len(outcomes), UNKNOWN)
    test = detector.start(signals, predicted, classes, int(reference.mark[:8], 16))
    column = reference.names.index("alignment") if "alignment" in reference.names else -1
    usual = calibration(confidence, alignment_of(signals, column), outcomes, thresholded=single)
    usual |= {"alignment": np.array(column), "mix": test["class_counts"] / len(signals)}
    if single:
        labels = None if reference.labels is None else reference.labels.numpy(force=True)
        usual["unmixing"] = unmixing(predicted, confidence, outcomes, labels, classes)
    log = {"entries": np.zeros((0, len(COLUMNS) + signals.shape[1])), "step": np.array(MOST_ROWS)}
    return {"test": test, "usual": usual, "recent": {}, "log": log}


class Tracker:
    """Hold its `lock` to use it."""

    def __init__(self, state: State, window: int) -> None:
        signals, classes = len(state["test"]["floors"]), len(state["usual"]["mix"])
        self.lock = threading.Lock()
        self.audit: LabelAudit | None = None  # it starts again after a restart
        self.test = {"blame": np.zeros(signals + classes)} | state["test"]  # the detector's state
        self.usual = {"unmixing": np.zeros(0)} | state["usual"]  # what the reference rows say
        self.recent = RecentRows.restored(state["recent"], window, signals, classes, self.rows)
        self.log = {  # besides "entries" of `COLUMNS` and the signals' mean ranks, one every "step" rows
            "times": np.full(len(state["log"]["entries"]), np.nan),  # of the entries, in seconds
            "clock": np.array(np.nan),  # the latest time so far
            "marks": np.zeros((0, 2)),  # the number and the time of each row that the page names
            "lateness": np.array(0),  # how many more labelled calls were of earlier rows than of new ones
            "warned": np.array(False),  # of the labels
        } | state["log"]

    def state(self) -> State:
        """A copy. Arrays other than the recent rows' are replaced and never changed, so it shares those."""
        return {"test": {**self.test}, "usual": {**self.usual}, "recent": self.recent.saved(), "log": {**self.log}}

    def resize(self, window: int) -> None:
        if window != self.recent.window:
            sizes = len(self.test["floors"]), len(self.usual["mix"])
            self.recent = RecentRows.restored(self.recent.saved(), window, *sizes, self.rows)

    @property
    def rows(self) -> int:
        return int(self.test["rows"])

    @property
    def mix(self) -> np.ndarray:
        """Each class's share of the window's predictions."""
        return self.recent.counts / max(self.recent.size, 1)

    @property
    def prior(self) -> tuple[float, ...] | None:
        known = self.usual["unmixing"].size and self.rows
        return prior_of(self.recent.votes / UNIT / self.recent.size, self.usual["unmixing"]) if known else None

    def entry(self) -> np.ndarray:
        """`COLUMNS` and the mean ranks, as they are now."""
        window, labelled, older = self.recent.sums()
        figures = [
            self.rows,
            self.test["alarm"][0] != detector.NOT_YET,
            self.test["evidence"],
            self.recent.flagged / self.recent.size,
            *accuracy_of(window, labelled, older, self.usual),
            labelled.rows,
            np.abs(self.mix - self.usual["mix"]).sum() / 2,
        ]
        return np.concatenate([figures, window.ranks])

    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries so far and that of now, and their times."""
        entries, times = self.log["entries"], self.log["times"]
        if not self.rows:
            return entries, times
        earlier = entries[:, 0] < self.rows
        return np.vstack([entries[earlier], self.entry()]), np.r_[times[earlier], self.log["clock"]]

    def recognised(self, keys: np.ndarray) -> tuple[np.ndarray | None, int]:
        """The earlier rows that a wholly labelled call without ids repeats, or None. Also its vote on "lateness".

        A call of common inputs alone may be either. It is read as most of the calls that left no doubt were.
        """
        numbers, repeats = self.recent.by_key.find(keys, whole=True)
        if (numbers == NOT_FOUND).any():
            return None, -1
        if (self.recent[numbers]["outcomes"] != UNKNOWN).all():
            return None, 0
        return (numbers if self.log["lateness"] >= 0 else None, 0) if repeats else (numbers, 1)

    def _pieces(self, rows: Arrays) -> Iterator[Arrays]:
        """Cut where the stream passes a multiple of `MOST_ROWS`, since the history's entries fall there."""
        count = len(rows["predicted"])
        cuts = sorted({0, *range(-self.rows % MOST_ROWS, count, MOST_ROWS), count})
        for start, end in zip(cuts, cuts[1:], strict=False):
            yield {name: column[start:end] for name, column in rows.items()}

    def extend(self, rows: Arrays, rate: float) -> None:
        """Take new rows, as `summarise` gives them."""
        confidence = rows["confidence"]
        alignment = alignment_of(rows["signals"], int(self.usual["alignment"]))
        # The reference has not seen answers under a prior or costs, so those are taken at their word
        expected = np.where(np.isnan(rows["served"]), expected_right(confidence, alignment, self.usual), rows["served"])
        times = np.fmax.accumulate(np.r_[self.log["clock"], rows.get("times", np.full(len(expected), np.nan))])[1:]
        if np.isnan(self.log["clock"]) and "times" in rows and len(times):
            self._mark(self.rows, times[0])
        rows = rows | {"expected": expected, "margins": margins_of(confidence, len(self.usual["mix"])), "times": times}
        for piece in self._pieces(rows):
            self.test, piece["ranks"], named_at = detector.advance(
                self.test, piece["signals"], piece["predicted"], rate
            )
            self.recent.append(piece)
            self.log["clock"] = np.array(piece["times"][-1])
            for move, seen in enumerate(named_at, len(self.test["moves"]) - len(named_at)):
                self._date(move, seen)
            if not self.rows % int(self.log["step"]):
                self._record()

    def _date(self, move: int, seen: int) -> None:
        """Estimate again where a signal's move began, if the rows since then are all remembered."""
        (channel, way, start), moves = self.test["moves"][move].tolist(), self.test["moves"].copy()
        oldest = max(seen + MOST_ROWS - self.recent.capacity, self.recent.first)  # however the stream was batched
        if channel < len(self.test["floors"]) and start >= oldest:
            first = max(oldest, start - (seen - start) - MOST_ROWS)
            ranks = self.recent[np.arange(first, seen)]["ranks"][:, channel].astype(np.float64)
            moves[move, 2] = start = dated(1 - ranks if way else ranks, first)
            self.test = self.test | {"moves": moves, "alarm": np.array([self.test["alarm"][0], moves[0, 2]])}
        for number in (start, seen - 1):
            if number >= self.recent.first:
                self._mark(number, self.recent[np.array([number])]["times"][0])

    def _mark(self, number: int, time: float) -> None:
        if not np.isnan(time):
            self.log["marks"] = np.vstack([self.log["marks"], [number, time]])

    def _record(self) -> None:
        log = self.log
        log |= {"entries": np.vstack([log["entries"], self.entry()]), "times": np.r_[log["times"], log["clock"]]}
        if len(log["entries"]) >= MOST_ENTRIES:
            log |= {"entries": log["entries"][1::2], "times": log["times"][1::2], "step": np.array(2 * log["step"])}


def check_state(state: State, signals: int, classes: int) -> None:
    """Refuse saved arrays that do not fit each other, by the shapes of a new monitor's."""
    test, usual, recent, log = (state[part] for part in ("test", "usual", "recent", "log"))
    fresh = detector.start(np.zeros((1, signals)), np.zeros(1, int), classes, 0)
    bins, rows, entries = len(test["levels"]), len(recent.get("predicted", ())), len(log["entries"])
    shapes: dict[str, dict[str, tuple]] = {
        "test": {name: array.shape for name, array in fresh.items()}
        | {"edges": (signals, bins - 1), "levels": (bins,), "urns": (signals, bins), "moves": (len(test["moves"]), 3)},
        "usual": {"cuts": (2,), "bias": (2,), "usual": (), "alignment": (), "mix": (classes,)}
        | {"unmixing": (classes, classes) if np.size(usual.get("unmixing", ())) else (0,)},
        "recent": dict.fromkeys(recent, (rows,))
        | {"keys": (rows, 3), "ranks": (rows, signals), "maps": (np.size(recent.get("maps", ())),)},
        "log": {"entries": (entries, len(COLUMNS) + signals), "times": (entries,)}
        | {"marks": (len(log.get("marks", ())), 2)},
    }
    wrong = [name for part in shapes for name, x in state[part].items() if x.shape != shapes[part].get(name, ())]
    wrong += fresh.keys() - test.keys() - {"blame"}
    if wrong or not (rows <= test["rows"] and log["step"] > 0 and usual["alignment"] < signals):
        raise damaged(f"its monitor's {', '.join(wrong) or 'counts'} do not fit the rest")
