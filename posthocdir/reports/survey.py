"""The passes over the data that a report needs."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.batch import Batch
from ..evaluation.shifts.catalogue import BuiltInShift, Shift, resolve_shifts
from ..evaluation.shifts.masks import check_masks_can_follow, moved_masks
from ..fitting.label_audit import LabelAudit
from ..inference.spans import finds_spans, spans, true_span_rows
from ..runtime.arrays import Arrays, joined
from ..runtime.progress import progress
from ..tasks.labels import UNLABELLED
from ..tasks.layouts import Grid
from .analysis import Record, Study, changed_block, plain
from .examples import Gallery, TokenNames
from .paired import Disagreements
from .sources import Chunk, Use, open_source
from .subjects import Subject
from .tally import NOTHING, Counting, taken

TEACHER_ROWS = 500
MOST_SUBGROUPS = 100


class Survey:
    """Fills a `Study`. Lists here run over the subjects, and then the first one's softmax."""

    def __init__(
        self, subjects: list[Subject], measure: str, error_measure: str, token_names: TokenNames | None, seed: int
    ) -> None:
        self.subjects, self.seed, self.first = subjects, seed, subjects[0].predictor
        self.task, self.classes = self.first.network.task, self.first.classes.tolist()
        self.gallery = Gallery(subjects[0], measure, error_measure, token_names)
        records = [_record(subject, measure, error_measure) for subject in subjects]
        usable = [name if name in ("max_probability", "risk") else "total" for name in (measure, error_measure)]
        name = "Unwrapped sigmoids" if self.task.likelihood.independent else "Unwrapped softmax"
        self.study = Study(
            self.classes, [*records, Record(name, usable[0], usable[1])], Disagreements(len(self.classes))
        )
        own = [(subject.predictor.abstention or {}).get("costs") for subject in subjects]
        shared = next((costs for costs in own if costs is not None), None)  # so that the others can be compared
        self.costs = [None if shared is None else np.asarray(shared if c is None else c, float) for c in (*own, None)]

    def _count(
        self, chunks: Iterable[Chunk], watch: Callable[..., None] | None = None, pair: bool = False, share: float = 1.0
    ) -> list[Counting]:
        """`watch` gets each of the first subject's chunks, with its batch, its outputs and its rows' measures."""
        counts = [
            Counting(
                self.task, len(self.classes), r.measure, r.error_measure, costs, np.random.default_rng(self.seed), share
            )
            for r, costs in zip(self.study.records, self.costs, strict=True)
        ]
        for chunk in chunks:
            judged: list[list[Arrays]] = [[] for _ in self.subjects]
            for i, subject in enumerate(self.subjects):
                for part, batch in self._parts(subject, chunk):
                    outputs = subject.predictor.judged(batch)
                    rows = self._add(counts[i], subject, part, batch, outputs)
                    if not i:
                        self._add(counts[-1], subject, part, batch, subject.unwrapped(batch, outputs))
                    if not i and watch is not None:
                        watch(part, batch, outputs, rows)
                    if pair and len(self.subjects) > 1:
                        judged[i].append(self._judged(part, outputs))
            if judged[0]:
                first = joined(judged[0])
                self.study.disagreements.add(first["unit"], first["truth"], [joined(own)["right"] for own in judged])
        return counts

    def _parts(self, subject: Subject, chunk: Chunk) -> Iterator[tuple[Chunk, Batch]]:
        """The chunk, cut as the subject's batches are."""
        is_tagged = self.task.name == "tokens" and chunk.y is not None and isinstance(chunk.rows, Batch)
        if is_tagged and not subject.prepares_alike(chunk.rows, ["offsets"]):
            raise ValueError(
                f"{subject.name!r} and {self.subjects[0].name!r} cut the text into different tokens, so their "
                "predictions cannot be paired. Make a report for each."
            )
        start = 0
        for batch in subject.batches(chunk.rows, chunk.y):
            index = np.arange(start, start := start + len(batch))
            yield chunk if len(index) == len(chunk) else chunk.take(index), batch

    def _add(self, counting: Counting, subject: Subject, chunk: Chunk, batch: Batch, outputs: Arrays) -> Arrays:
        columns = dict(chunk.columns)
        if self.task.single:  # to compare with a teacher, which knows no costs
            columns["predicted"] = outputs["probs"].argmax(1) if "cost" in outputs else outputs["label"]
        if "y" not in outputs or not finds_spans(subject.predictor):
            return counting.add(outputs, columns)
        columns["true_spans"] = np.bincount(true_span_rows(subject.predictor, outputs), minlength=len(chunk))
        found = spans(subject.predictor, outputs, batch, on_labels=True)
        entities = {"row": found["row"], "correct": found["right"], "confidence": 1 - found["risk"]}
        entities |= {"flagged": found["is_ood"]} if "is_ood" in outputs else {}
        entities |= {"answered": ~found["abstains"]} if "abstains" in outputs else {}
        return counting.add(outputs, columns, entities)

    def _judged(self, chunk: Chunk, outputs: Arrays) -> Arrays:
        y, likelihood = outputs["y"], self.task.likelihood
        truth = np.where(likelihood.must_cover(y), likelihood.owners(y), NOTHING)
        known = y != UNLABELLED
        unit = chunk.columns["unit"][known.nonzero()[0]]
        return {"unit": unit, "truth": truth[known], "right": (outputs["label"] == y)[known]}

    def _labelled(self, chunks: Iterable[Chunk], what: str, is_test: bool) -> list[Counting]:
        audit = LabelAudit(self.task, self.first.classes, what)

        def watch(chunk: Chunk, batch: Batch, outputs: Arrays, rows: Arrays) -> None:
            audit.add(outputs, batch)
            if is_test:
                self.gallery.add(None, chunk, outputs, rows)

        counts = self._count(chunks, watch, pair=is_test)
        if not counts[0].sampled:
            raise ValueError(f"In {what}, every label lies on padding. Pass labels for the real positions.")
        audit.warn(stacklevel=5)
        return counts

    def test(self, data: Any, wanted_shifts: Any, shift_rows: int, **by_row: Any) -> None:
        """The test rows, and all that is drawn from them: examples, shifts and the teacher's answers."""
        study, shifts, self.units = self.study, list[Shift](), by_row["groups"]
        use = Use(True, "test_data", max(TEACHER_ROWS, shift_rows if wanted_shifts else 0), self.seed, by_row)
        source = open_source(self.subjects, data, use)
        for subject in self.subjects:
            subject.apart += [key for values in source.values.values() for key in values.keys]

        def checked() -> Iterator[Chunk]:
            for i, chunk in enumerate(source):
                shifts.extend(() if i else self._checked_shifts(wanted_shifts, chunk))
                if "by" in source.values and len(source.values["by"].codes) > MOST_SUBGROUPS:
                    raise ValueError(
                        f"by= has over {MOST_SUBGROUPS} subgroups. Pass coarser ones, or pass units such as patients "
                        "as groups=."
                    )
                yield chunk

        counts = self._labelled(checked(), "the test rows", is_test=True)
        for record, counting in zip(study.records, counts, strict=True):
            record.test, record.by_class = counting.tally(), counting.by_class
        study.subgroups = source.values["by"].names if "by" in source.values else []
        self.reference, self.sample = source.reference(), source.sample(TEACHER_ROWS)
        for subject, record in zip(self.subjects, study.records, strict=False):
            if subject.teacher is not None and self.task.single:
                asked = np.searchsorted(record.test.rows["position"], _positions(self.sample))
                answers = joined([subject.ask_teacher(chunk.rows) for chunk in self.sample])
                record.teacher = taken(record.test.rows, asked), answers
        if shifts:
            self._shift([shift.fitted(self.reference) for shift in shifts], source.sample(shift_rows), counts[0].share)

    def _changes_items(self, shift: Shift, chunk: Chunk) -> bool:
        """The user's own shift gets the raw items, unless the labels are tied to the positions of the input."""
        raw = isinstance(chunk.rows, Batch) and chunk.items is not None
        return raw and not isinstance(shift, BuiltInShift) and not self.task.layout.has_positions

    def _checked_shifts(self, wanted: Any, chunk: Chunk) -> list[Shift]:
        """The shifts, refused now if they do not suit the inputs, before the rest of the data is predicted."""
        if wanted:
            self.first.network.require_model("A report with shifts=")
            self.first.network.require_separable("A shift")
        shifts = resolve_shifts(wanted, chunk.x)
        for shift in (shift for shift in shifts if not self._changes_items(shift, chunk)):
            if chunk.discrete and isinstance(shift, BuiltInShift):
                raise ValueError(
                    f"The shift {shift.name!r} changes real numbers, but the model takes integers, such as tokens. "
                    "Pass your own callable, or another domain's rows in domains=."
                )
            if chunk.key is not None and not all(subject.prepares_alike(chunk.rows) for subject in self.subjects):
                raise ValueError(
                    f"The shift {shift.name!r} changes the model's inputs, and the estimators prepare different ones "
                    "from the raw items. Make a report for each, or pass changed items in domains=."
                )
            shift.fitted(chunk.x)
            if isinstance(self.task.layout, Grid):
                check_masks_can_follow(shift, chunk.x)
        return shifts

    def _shifted(self, chunk: Chunk, shift: Shift, severity: float, seed: int) -> Chunk:
        as_items = self._changes_items(shift, chunk)
        changed = chunk.with_x(shift(list(chunk.items) if as_items else chunk.x, severity, seed), shift.name, as_items)
        if isinstance(self.task.layout, Grid) and chunk.y is not None:
            one_hot = not self.task.likelihood.independent and chunk.y.ndim == 4 and chunk.y.shape[1] > 1
            return replace(
                changed, y=moved_masks(shift, chunk.x, chunk.y, severity, seed, 0 if one_hot else UNLABELLED)
            )
        return changed

    def _shift(self, shifts: list[Shift], sample: list[Chunk], share: float) -> None:
        """Shifted predictions are sampled at the clean ones' `share`, since ECE depends on their number."""
        records = self.study.records
        clean = [record.test.where(np.isin(record.test.rows["position"], _positions(sample))) for record in records]
        for record, tally in zip(records, clean, strict=True):
            unchanged = changed_block(record, tally, tally, self.classes)
            record.shifts = {shift.name: [{"severity": 0.0, **unchanged}] for shift in shifts}
        self.study.shift_units = {shift.name: str(shift.unit) for shift in shifts}
        steps = [(shift, severity) for shift in shifts for severity in dict.fromkeys(shift.severities) if severity]
        for shift, severity in progress(steps, "Shifting", self.subjects[0].estimator.verbose):
            # a shift's draws depend on neither the other shifts nor the severity
            seed = self.seed + zlib.crc32(shift.name.encode(errors="replace"))
            try:
                counts = self._count(
                    (self._shifted(c, shift, severity, seed + i) for i, c in enumerate(sample)), share=share
                )
            except ValueError as error:
                raise ValueError(f"Under the shift {shift.name!r} at severity {severity}: {error}") from error
            for record, tally, counting in zip(records, clean, counts, strict=True):
                block = changed_block(record, tally, counting.tally(), self.classes)
                record.shifts[shift.name].append({"severity": float(severity), **block})
                record.shifts[shift.name].sort(key=lambda step: step["severity"])

    def _open(self, data: Any, use: Use) -> Iterable[Chunk]:
        """Another set, which may have the columns that ``groups=`` and ``by=`` name."""
        first, table = self.subjects[0], data[0] if isinstance(data, tuple) and data else data
        units = self.units if isinstance(self.units, str) and self.units in getattr(table, "columns", ()) else None
        if not any(subject.transformers for subject in self.subjects):
            data = first.without(data, [key for key in first.apart if key != units])
        return open_source(self.subjects, data, replace(use, by_row={"groups": units}))

    def ood(self, sets: Mapping[str, Any]) -> None:
        for name, data in sets.items():

            def watch(chunk: Chunk, _: Batch, outputs: Arrays, rows: Arrays, name: str = name) -> None:
                self.gallery.add(name, chunk, outputs, rows)

            for record, counting in zip(self.study.records, self._count(self._open(data, Use()), watch), strict=True):
                record.ood[name] = counting.tally()

    def domains(self, sets: Mapping[str, Any]) -> None:
        for name, data in sets.items():
            counts = self._labelled(self._open(data, Use(True, f"domains[{name!r}]")), f"the domain {name!r}", False)
            for record, counting in zip(self.study.records, counts, strict=True):
                record.domains[name] = changed_block(record, record.test, counting.tally(), self.classes)

    def examples(self, neighbours: Any) -> None:
        """With the neighbours found in that data, or else in a sample of the test rows."""
        familiar = self.sample if neighbours is None else self._open(neighbours, Use(labels=True))
        self.study.examples = self.gallery.examples(familiar, neighbours is None, self.reference)


def _record(subject: Subject, measure: str, error_measure: str) -> Record:
    predictor = subject.predictor
    rules = {"conformal": predictor.conformal, "abstention": predictor.abstention}
    targets = {
        name: plain({k: v for k, v in rule.items() if k != "thresholds"}) for name, rule in rules.items() if rule
    }
    return Record(subject.name, measure, error_measure, predictor.threshold if measure == "score" else None, targets)


def _positions(chunks: list[Chunk]) -> np.ndarray:
    return np.concatenate([chunk.columns["position"] for chunk in chunks])
