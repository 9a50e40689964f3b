"""The monitor, as users meet it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from ..fitting.label_audit import LabelAudit
from ..fitting.reference import UNKNOWN, Reference, probability_names, signal_names
from ..inference.reading import predictor_of, read_batches
from ..models.feeding import preprocess_of
from ..reports.subjects import Subject
from ..results import MonitorStatus, Uncertainty, origin_of
from ..runtime.arguments import check_count, check_fraction
from ..runtime.arrays import Arrays, joined
from ..runtime.imports import require
from ..storage.checks import damaged
from ..storage.files import save_estimator
from ..storage.pickling import VersionedEstimator
from ..tasks.answers import padded_together, share_right
from ..tasks.labels import UNLABELLED
from ..tasks.task import TASKS, Task
from .accuracy import is_random_sample
from .answers import are_texts, as_outputs, by_row, is_answer, paired, real_predictions, seconds_of, summarise
from .detector import NOT_YET
from .martingales import DIRECTIONS
from .matching import NOT_FOUND, hashed_ids
from .page import TITLE, Details, MonitorReport, as_dates
from .recent import packed, unpacked
from .tracker import COLUMNS, Tracker, check_state, first_state

MAX_WINDOW = 100_000
FIRST_AUDIT = 50  # labelled rows. The labels are audited again each time that they have doubled
ANOTHER = (
    "These answers come from another estimator than the monitor's, or from that one after a new fit, a flow or "
    "update(validation=...). Their scores would pass for drift. Start a new monitor() on it."
)


@dataclass(kw_only=True, eq=False, repr=False)
class Monitor(VersionedEstimator, BaseEstimator):
    """Watches a stream for drift and estimates its accuracy, in bounded memory. An estimator's `monitor` makes one.

    It keeps that estimator as it was then. Several threads may call it.

    Attributes
    ----------
    false_alarm_rate : float
        The chance of ever raising the alarm on independent rows drawn like the reference rows.
    window : int
        How many of the latest rows ``flagged``, ``accuracy`` and ``prior`` cover.
    """

    false_alarm_rate: float = 0.01
    window: int = 1000

    def _start(self, estimator: Any, reference: Reference) -> "Monitor":
        classes, network = (predictor := predictor_of(estimator)).classes, predictor.network
        self.estimator_ = estimator
        self.classes_ = classes
        self.signals_ = signal_names(reference, classes)
        self.mark_, self.updated_ = predictor.mark, predictor.correction is not None
        self.task_key_, self.ignore_index_ = network.task_key, estimator.ignore_index
        self.state_: Any = Tracker(first_state(reference, len(classes), network.task.single), self.window)
        return self

    @property
    def task_(self) -> str | None:
        """The estimator's ``task``."""
        return self._task.name

    @property
    def _task(self) -> Task:
        return TASKS[self.task_key_]

    @property
    def _tracker(self) -> Tracker:
        if "state_" not in vars(self):
            raise NotFittedError("This Monitor has no estimator. Call monitor() on a fitted one.")
        check_settings(self)
        with self.state_.lock:
            self.state_.resize(self.window)
        return self.state_

    def observe(
        self, x: Any, y: Any = None, ids: Any = None, times: Any = None, *, seen_before: bool = False
    ) -> MonitorStatus:
        """Take the next rows of the stream. After an error, nothing has changed.

        Parameters
        ----------
        x : data, Uncertainty or dict
            Rows, in any form that the estimator takes. Labels inside `x` are not read. Or the answer to them, which
            saves running the model again: from `predict_uncertainty`, or all outputs of `to_module()` or ONNX by name.
        y : array or None
            A label for each row, or -100 for none. With a ``task``, the rows' masks, tags or labels. If every row has
            a label and is among the last ten windows, these are late labels, and the rows are not counted again.
        ids : array or None
            A different number or string for each row, by which `add_labels` finds it. Without them, a row is known by
            its outputs.
        times : array, time or None
            When each row came, or all of them: datetimes, ISO strings or seconds since 1970. The history and the page
            then use the clock. Rows count in the order given.
        seen_before : bool
            Whether all these rows have been observed already. Any that are not recognised are then left out.

        Returns
        -------
        MonitorStatus
            After the last row.
        """
        if seen_before and y is None:
            raise ValueError("seen_before=True hands in the labels of earlier rows, and there are none. Pass y.")
        tracker = self._tracker
        rows, maps, pair = self._read(x, y, keep_maps=ids is not None and not self._task.single)
        count = len(rows["keys"])
        rows |= {} if ids is None else {"ids": hashed_ids(ids, count)}
        rows |= {} if times is None else {"times": seconds_of(times, count)}
        rows["outcomes"] = np.full(count, UNKNOWN) if pair is None else share_right(pair["label"], pair["y"])
        with tracker.lock:
            numbers, vote = self._earlier(tracker, rows, seen_before)
            if numbers is not None and pair is not None:
                found = numbers != NOT_FOUND
                pair = {name: values[found] for name, values in pair.items()}
                if self._task.single:  # what was served then, whatever an update has changed since
                    pair["label"] = tracker.recent[numbers[found]]["answered"]
                self._take_labels(tracker, numbers, [pair] * bool(found.any()))
            else:
                self._audit(tracker, [] if pair is None else [pair], stacklevel=3)
                tracker.extend(rows, self.false_alarm_rate)
                tracker.recent.keep_maps(tracker.rows - count, maps)
            tracker.log["lateness"] = np.array(tracker.log["lateness"] + vote)
            return self._status(tracker)

    def add_labels(self, ids: Any, y: Any) -> MonitorStatus:
        """Take the labels of rows that were observed with `ids`. A second label for a row replaces the first.

        Parameters
        ----------
        ids : array
            Of rows among the last ten windows. Any others are left out, with a warning.
        y : array
            A label for each, or -100 for none. With a ``task``, its mask, its labels, or a tag for each token.

        Returns
        -------
        MonitorStatus
            With those labels.
        """
        tracker, task, keys = self._tracker, self._task, hashed_ids(ids)
        y = by_row(y)
        if len(y) != len(keys):
            raise ValueError(f"ids has {len(keys)} rows but y has {len(y)}. Pass one label per row.")
        with tracker.lock:
            recent = tracker.recent
            numbers = np.array([recent.by_id.get(key, NOT_FOUND) for key in keys.tolist()], int)
            if task.single:
                found = np.flatnonzero(numbers != NOT_FOUND)
                parts = [(recent[numbers[found]]["answered"], self._encoded(y)[found])] if len(found) else []
            else:  # rows differ in size, so each is compared on its own
                numbers[[number not in recent.maps for number in numbers.tolist()]] = NOT_FOUND
                found = np.flatnonzero(numbers != NOT_FOUND)
                parts = [(unpacked(recent.maps[numbers[i]])[None], self._encoded(y[i : i + 1])) for i in found]
            self._take_labels(tracker, numbers, [paired(task, *part, len(self.classes_)) for part in parts])
            return self._status(tracker)

    def _encoded(self, y: Any) -> torch.Tensor:
        return self._task.encode(by_row(y), self.classes_, self.ignore_index_)

    def _read(self, x: Any, y: Any, keep_maps: bool) -> tuple[Arrays, list[bytes], Arrays | None]:
        """The rows' summaries, their packed predictions if wanted, and their predictions `paired` with `y`."""
        rows, maps, judged = [], list[bytes](), list[Arrays]()
        for outputs in [self._checked(x)] if is_answer(x) else self._predicted(x, y):
            rows.append(summarise(outputs, len(self.signals_)))
            maps += map(packed, real_predictions(outputs)) if keep_maps else ()
            if y is not None:
                judged.append({name: outputs[name] for name in ("label", "mask", "y") if name in outputs})
        if y is None:
            return joined(rows), maps, None
        whole = padded_together(judged, len(self.classes_))
        labels = torch.from_numpy(whole["y"]) if "y" in whole else self._encoded(y)
        if len(labels) != len(whole["label"]):
            raise ValueError(f"x has {len(whole['label'])} rows but y has {len(labels)}. Pass one label per row.")
        return joined(rows), maps, paired(self._task, real_predictions(whole), labels, len(self.classes_))

    def _predicted(self, x: Any, y: Any) -> Iterator[Arrays]:
        if self.estimator_ is None:
            raise ValueError(
                "This monitor was loaded without its model, so it cannot predict. Pass it an Uncertainty or the dict "
                "of an export's outputs, or load it with load(path, model)."
            )
        subject = Subject("estimator", self.estimator_)
        x = subject.transformed(subject.without(x, getattr(self.estimator_, "apart_", ())))
        estimator = subject.estimator
        # Only the reader of the text can put the tag of a word on its tokens
        words = y is not None and self.task_ == "tokens" and preprocess_of(estimator) is not None and are_texts(x)
        for batch in read_batches(estimator, (x, y) if words else x, labels=words):
            yield subject.predictor.outputs(batch)

    def _checked(self, x: Any) -> Arrays:
        origin = origin_of(x) if isinstance(x, Uncertainty) else None
        if origin and origin.mark != self.mark_:
            raise ValueError(ANOTHER)
        outputs = as_outputs(x, self._task, self.classes_)
        causes = len(self.signals_) - 2 - len(probability_names(self.signals_))
        lacking: Arrays = {"causes": np.full((len(outputs["score"]), causes), np.nan)} if causes else {}
        lacking |= {"own_score": np.full(len(outputs["score"]), np.nan)} if self.updated_ else {}
        if outputs.get("causes", np.empty((0, causes))).shape[1] != causes:
            raise ValueError(ANOTHER)
        if missing := lacking.keys() - outputs.keys():
            warnings.warn(
                f"These answers were built by hand, without {' and '.join(map(repr, sorted(missing)))}, so mild drift "
                "may be missed. Pass all that predict_uncertainty or the export gave, or the rows themselves.",
                stacklevel=4,
            )
        return lacking | outputs

    def _earlier(self, tracker: Tracker, rows: Arrays, seen_before: bool) -> tuple[np.ndarray | None, int]:
        """The numbers of the rows whose late labels these are, or None for new rows. Also the call's "lateness"."""
        known = rows["outcomes"] != UNKNOWN
        labelled = known.any() and (known | (rows["confidence"] == 0)).all()  # padding alone can have no label
        if "ids" not in rows:
            if seen_before:
                return tracker.recent.by_key.find(rows["forms"], whole=False).numbers, 0
            return tracker.recognised(rows["forms"]) if labelled else (None, 0)
        numbers = np.array([tracker.recent.by_id.get(key, NOT_FOUND) for key in rows["ids"].tolist()], int)
        if seen_before or (labelled and (numbers != NOT_FOUND).all()):
            return numbers, 0
        if repeated := int((numbers != NOT_FOUND).sum()) or len(numbers) - len(set(rows["ids"].tolist())):
            raise ValueError(
                f"{repeated} of these ids belong to another row, in this call or in the last ten windows. Give each "
                "row its own, and pass late labels to add_labels(ids, y)."
            )
        return None, 0

    def _take_labels(self, tracker: Tracker, numbers: np.ndarray, pairs: list[Arrays]) -> None:
        """`pairs` holds the rows of `numbers` that were found."""
        if lost := int((numbers == NOT_FOUND).sum()):
            warnings.warn(
                f"{lost} of these rows are not among those that await a label, so their labels are left out. A monitor "
                "remembers ten windows, and one with a larger window= remembers longer.",
                stacklevel=3,
            )
        self._audit(tracker, pairs, stacklevel=4)
        if pairs:
            outcomes = np.concatenate([share_right(pair["label"], pair["y"]) for pair in pairs])
            tracker.recent.label(numbers[numbers != NOT_FOUND], outcomes)

    def _audit(self, tracker: Tracker, pairs: list[Arrays], stacklevel: int) -> None:
        if tracker.log["warned"] or not pairs:
            return
        audit = tracker.audit = tracker.audit or LabelAudit(self._task, self.classes_, "the monitor's rows")
        doublings = (audit.rows // FIRST_AUDIT).bit_length()
        for pair in pairs:
            if (known := (pair["y"] != UNLABELLED).reshape(len(pair["y"]), -1).any(1)).any():
                audit.add({name: values[known] for name, values in pair.items()})
        if (audit.rows // FIRST_AUDIT).bit_length() > doublings and audit.warn(stacklevel):
            tracker.log["warned"] = np.array(True)

    @property
    def status(self) -> MonitorStatus:
        """What `observe` or `add_labels` last returned."""
        with (tracker := self._tracker).lock:
            return self._status(tracker)

    def _name(self, channel: int) -> str:
        index = channel - len(self.signals_)
        return self.signals_[channel] if index < 0 else f"class {self.classes_[index]}"

    def _status(self, tracker: Tracker) -> MonitorStatus:
        found: Any = tracker.test["moves"].tolist()
        moves = {self._name(channel): (DIRECTIONS[way], row) for channel, way, row in found}
        detected_at, since = (None if row == NOT_YET else int(row) for row in tracker.test["alarm"])
        entry = tracker.entry().tolist() if tracker.rows else []
        now = {name: value for name, value in zip(COLUMNS, entry, strict=False) if value == value}  # not NaN
        return MonitorStatus(
            rows=tracker.rows,
            drifted=detected_at is not None,
            since=since,
            detected_at=detected_at,
            causes=list(moves),
            moves=moves,
            flagged=now.get("flagged"),
            accuracy=now.get("accuracy"),
            accuracy_interval=(now["accuracy_low"], now["accuracy_high"]) if "accuracy" in now else None,
            labelled=int(now.get("labelled", 0)),
            prior=tracker.prior,
        )

    def _history(self, tracker: Tracker) -> Arrays:
        entries, times = tracker.history()
        columns = dict(zip([*COLUMNS, *(f"rank:{name}" for name in self.signals_)], entries.T, strict=True))
        columns |= {k: columns[k].astype(kind) for k, kind in {"rows": int, "labelled": int, "drifted": bool}.items()}
        return columns if np.isnan(times).all() else columns | {"time": as_dates(times)}

    def history(self) -> Any:
        """The status every 100 rows, and now. Past 512 entries every other one is dropped. Needs pandas.

        Returns
        -------
        DataFrame
            ``rows``, ``drifted``, ``evidence`` (the most so far; the alarm is at 1 / `false_alarm_rate`), and over the
            window: ``flagged``, ``accuracy``, ``accuracy_low``, ``accuracy_high``, ``labelled``, ``class_mix`` (the
            total variation from the reference's) and each signal's mean ``rank:`` among the reference rows, usually
            0.5. If `observe` got ``times``, then ``time`` is the latest of them so far, in UTC.
        """
        with (tracker := self._tracker).lock:
            return require("pandas", "report").DataFrame(self._history(tracker))

    def report(self, title: str = TITLE) -> MonitorReport:
        """The history as a page.

        Returns
        -------
        MonitorReport
            Print it, or save it as a page or as JSON.
        """
        with (tracker := self._tracker).lock:
            status = self._status(tracker)
            history = self._history(tracker)
            window, labelled, _ = tracker.recent.sums()
            shares = zip(tracker.usual["mix"].tolist(), tracker.mix.tolist(), strict=True)
            blame = {self._name(channel): share for channel, share in enumerate(tracker.test["blame"].tolist())}
            details = Details(blame, tracker.log["marks"], bool(labelled.rows) and is_random_sample(window, labelled))
        mix = dict(zip((f"class {name}" for name in self.classes_), shares, strict=True))
        return MonitorReport(status, history, mix, self.false_alarm_rate, self.window, str(title), details=details)

    def save(self, path: str | Path) -> None:
        """Write the monitor and its estimator to one file, atomically, for `posthocdir.load`. It holds no input row."""
        save_estimator(self._stored(), path)

    def _stored(self) -> "Monitor":
        """A twin whose ``state_`` is a snapshot in tensors, as files and pickles hold it, until `_restore`."""
        twin = super().__copy__()
        if "state_" in vars(self):
            with self.state_.lock:
                state = self.state_.state()
            twin.state_ = {part: {k: torch.tensor(v) for k, v in arrays.items()} for part, arrays in state.items()}
        return twin

    def _restore(self) -> None:
        if "state_" in vars(self):
            check_settings(self)
            state = {part: {k: v.numpy() for k, v in arrays.items()} for part, arrays in self.state_.items()}
            check_state(state, len(self.signals_), len(self.classes_))
            self.state_ = Tracker(state, self.window)
            if self.task_key_ not in TASKS or self.status.rows < 0:
                raise damaged("its monitor has no known task, or no count of its rows")

    def __copy__(self) -> "Monitor":
        (twin := self._stored())._restore()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return VersionedEstimator.__getstate__(self._stored())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore()


def check_settings(monitor: Monitor) -> None:
    check_fraction(monitor.false_alarm_rate, "false_alarm_rate")
    check_count(monitor.window, "window")
    if monitor.window > MAX_WINDOW:
        raise ValueError(f"window={monitor.window} is over the limit. Pass at most {MAX_WINDOW:,}.")
