"""The monitor, as users meet it."""

import copy
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from ..fitting.reference import Reference, outcomes_of, signal_names
from ..inference.reading import read_batches
from ..reports.subjects import Subject
from ..results import MonitorStatus, Uncertainty, origin_of
from ..runtime.arguments import check_count, check_fraction
from ..runtime.arrays import Arrays, joined
from ..runtime.imports import require
from ..storage.files import save_estimator
from ..storage.pickling import VersionedEstimator
from ..tasks.labels import encode_labels
from .detector import NOT_YET
from .page import TITLE, MonitorReport
from .rows import summarise
from .stream import COLUMNS, Stream
from .task_rows import judged_places, summarise_places
from .wealth import DIRECTIONS

MAX_WINDOW = 100_000
_LOCKS: "WeakKeyDictionary[Monitor, threading.Lock]" = WeakKeyDictionary()


@dataclass(kw_only=True, eq=False, repr=False)
class Monitor(VersionedEstimator, BaseEstimator):
    """Watches a stream for drift and estimates its accuracy, in bounded memory. An estimator's `monitor` makes one.

    It keeps that estimator as it was then. Several threads may call `observe`.

    Attributes
    ----------
    false_alarm_rate : float
        The chance of ever raising the alarm on independent rows drawn like the reference rows.
    window : int
        How many of the latest rows ``flagged`` and ``accuracy`` cover.
    """

    false_alarm_rate: float = 0.01
    window: int = 1000

    def _start(self, estimator: Any, reference: Reference) -> "Monitor":
        classes = (predictor := Subject("estimator", estimator).predictor).classes
        self.estimator_, self.classes_, self.signals_ = estimator, classes, signal_names(reference, classes)
        self.mark_, self.updated_ = predictor.mark, predictor.correction is not None
        self.task_ = predictor.network.task.name
        self._stream = Stream.start(reference, len(predictor.classes))
        return self

    @property
    def _stream(self) -> Stream:
        if "state_" not in vars(self):
            raise NotFittedError("This Monitor has no estimator. Call monitor() on a fitted one.")
        return Stream(**{part: {k: v.numpy() for k, v in arrays.items()} for part, arrays in self.state_.items()})

    @_stream.setter
    def _stream(self, stream: Stream) -> None:
        self.state_ = {
            part: {k: torch.from_numpy(v) for k, v in arrays.items()} for part, arrays in vars(stream).items()
        }

    def observe(self, x: Any, y: Any = None, *, seen_before: bool = False) -> MonitorStatus:
        """Take the next rows of the stream, or the labels of earlier ones. After an error, nothing has changed.

        Parameters
        ----------
        x : data or Uncertainty
            Rows, in any form that the estimator takes, or what its `predict_uncertainty` gave for them, which saves
            running the model again. Labels inside `x` are not read.
        y : array or None
            A label for each row, or -100 for none. A row that is among the last ten windows and had no label is
            recognised, gets this one, and is not counted again. With a ``task``, the rows' masks, tags or labels,
            padded as `predict_uncertainty` pads.
        seen_before : bool
            Whether all these rows have been observed already. Any that are not recognised are then left out.

        Returns
        -------
        MonitorStatus
            After the last row.
        """
        if seen_before and y is None:
            raise ValueError("seen_before=True hands in the labels of earlier rows, and there are none. Pass y.")
        check_settings(self)
        with _LOCKS.setdefault(self, threading.Lock()):
            stream, parts = self._stream, self._summaries(x)
            if y is not None:
                stream, rows = stream.labelled(*self._judged(x, y))
                parts = iter([] if seen_before else [rows])
                if seen_before and (lost := len(rows["keys"])):
                    warnings.warn(
                        f"{lost} of these rows are labelled already, or are not among the last ten windows, so their "
                        "labels are left out. A monitor with a larger window= remembers longer.",
                        stacklevel=2,
                    )
            for rows in parts:
                stream = stream.extended(rows, self.false_alarm_rate, self.window)
            self._stream = stream
        return self._status(stream)

    def _judged(self, x: Any, y: Any) -> tuple[Arrays, np.ndarray]:
        """The rows' summaries, and their outcomes."""
        if self.task_ is not None:
            results = [x] if isinstance(x, Uncertainty) else self._results(x)
            return judged_places([*map(self._checked, results)], self.classes_, len(self.signals_), y)
        labels, rows = encode_labels(y, self.classes_).numpy(), joined(list(self._summaries(x)))
        if len(labels) != len(rows["keys"]):
            raise ValueError(f"x has {len(rows['keys'])} rows but y has {len(labels)}. Pass one label per row.")
        return rows, outcomes_of(rows["predicted"], labels)

    def _summaries(self, x: Any) -> Iterator[Arrays]:
        for result in [self._checked(x)] if isinstance(x, Uncertainty) else self._results(x):
            if self.task_ is not None:
                yield summarise_places(result, self.classes_, len(self.signals_))
            else:
                predicted = encode_labels(result.label, self.classes_).numpy()
                yield summarise(result, predicted, len(self.signals_), self.updated_)

    def _results(self, x: Any) -> Iterator[Uncertainty]:
        if self.estimator_ is None:
            raise ValueError(
                "This monitor was loaded without its model, so it cannot predict. Pass it an Uncertainty, or load it "
                "with load(path, model)."
            )
        subject = Subject("estimator", self.estimator_)
        for batch in read_batches(subject.estimator, subject.transformed(x)):
            yield subject.predictor.uncertainty(subject.predictor.outputs(batch))

    def _checked(self, result: Uncertainty) -> Uncertainty:
        origin = origin_of(result)
        alike = result.probs.shape[-1] == len(self.classes_) and (result.label.ndim > 1) == (self.task_ is not None)
        if not alike or (origin and origin.mark != self.mark_):
            raise ValueError(
                "This Uncertainty comes from another estimator than the monitor's, or from that one after a new fit, "
                "a flow or update(validation=...). Its scores would pass for drift. Start a new monitor() on it."
            )
        if not all(np.isfinite(values).all() for values in (result.score, result.total, result.probs)):
            raise ValueError("This Uncertainty contains NaN or infinity. Drop those rows first.")
        if origin is None and (len(self.signals_) > 2 or self.updated_):
            warnings.warn(
                "This Uncertainty was built by hand, so it does not carry the causes, and mild drift may be missed. "
                "Pass what predict_uncertainty returned, or the rows themselves.",
                stacklevel=4,
            )
        return result

    @property
    def status(self) -> MonitorStatus:
        """What `observe` last returned."""
        return self._status(self._stream)

    def _status(self, stream: Stream) -> MonitorStatus:
        def name(channel: int) -> str:
            index = channel - len(self.signals_)
            return self.signals_[channel] if index < 0 else f"class {self.classes_[index]}"

        moves = {name(channel): (DIRECTIONS[way], row) for channel, way, row in stream.test["moves"].tolist()}
        detected_at, since = (None if row == NOT_YET else row for row in stream.test["alarm"].tolist())
        now = dict(zip(COLUMNS, stream.entry(self.window).tolist(), strict=False)) if stream.rows else {}
        return MonitorStatus(
            rows=stream.rows,
            drifted=detected_at is not None,
            since=since,
            detected_at=detected_at,
            causes=list(moves),
            moves=moves,
            flagged=now.get("flagged"),
            accuracy=now.get("accuracy"),
            accuracy_interval=(now["accuracy_low"], now["accuracy_high"]) if now else None,
            labelled=int(now.get("labelled", 0)),
        )

    def _history(self, stream: Stream) -> Arrays:
        entries = stream.log["entries"]
        entries = (
            np.vstack([entries[entries[:, 0] < stream.rows], stream.entry(self.window)]) if stream.rows else entries
        )
        columns = dict(zip([*COLUMNS, *(f"rank:{name}" for name in self.signals_)], entries.T, strict=True))
        return columns | {
            k: columns[k].astype(kind) for k, kind in {"rows": int, "labelled": int, "drifted": bool}.items()
        }

    def history(self) -> Any:
        """The status every 100 rows, and now. Past 512 entries every other one is dropped. Needs pandas.

        Returns
        -------
        DataFrame
            ``rows``, ``drifted``, ``evidence`` (the alarm is at 1 / `false_alarm_rate`), and over the window:
            ``flagged``, ``accuracy``, ``accuracy_low``, ``accuracy_high``, ``labelled``, ``class_mix`` (the total
            variation from the reference's) and each signal's mean ``rank:`` among the reference rows, usually 0.5.
        """
        return require("pandas", "report").DataFrame(self._history(self._stream))

    def report(self, title: str = TITLE) -> MonitorReport:
        """The history as a page.

        Returns
        -------
        MonitorReport
            Print it, or save it as a page or as JSON.
        """
        stream = self._stream
        names = (f"class {name}" for name in self.classes_)
        mix = dict(
            zip(names, zip(stream.usual["mix"].tolist(), stream.mix(self.window).tolist(), strict=True), strict=True)
        )
        return MonitorReport(
            self._status(stream), self._history(stream), mix, self.false_alarm_rate, self.window, str(title)
        )

    def save(self, path: str | Path) -> None:
        """Write the monitor and its estimator to one file, atomically, for `posthocdir.load`. It holds no input row."""
        save_estimator(copy.copy(self), path)


def check_settings(monitor: Monitor) -> None:
    check_fraction(monitor.false_alarm_rate, "false_alarm_rate")
    check_count(monitor.window, "window")
    if monitor.window > MAX_WINDOW:
        raise ValueError(f"window={monitor.window} is over the limit. Pass at most {MAX_WINDOW:,}.")
