"""What a report keeps of one estimator on one data set. It never keeps rows × classes, or every pixel.

Each prediction has a "truth", the class that it should name, and the class that it "said". A sigmoid's output names its
own label or `NOTHING`, so the same counts give recall and precision for every task.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from ..evaluation.measures import defined_measures, measure_of, prediction_measure
from ..evaluation.metrics import BINS, brier_per_row, nll_per_row
from ..inference.predictor import FIELDS
from ..results import Uncertainty
from ..runtime.arrays import Arrays, joined, row_means, spread_over
from ..tasks.labels import UNLABELLED
from ..tasks.task import Task

NOTHING = -1
SAMPLE_SIZE = 100_000  # predictions, or as many as there are rows if that is more


def taken(table: Arrays, index: np.ndarray) -> Arrays:
    return {name: column[index] for name, column in table.items()}


@dataclass(frozen=True)
class Tally:
    """Tables, all but the first of which point into it by their column "row". Only that one needs no labels."""

    task: Task
    n_classes: int
    rows: Arrays  # each measure, and the row's "position" in the data, its independent "unit" and its "subgroup"
    cells: Arrays  # exact sums over the predictions that share their row, "truth" and "said"
    sample: Arrays  # single predictions, least doubtful first, for what sums cannot give: ranks and bins
    spans: Arrays  # the entities that a tagger found

    def __len__(self) -> int:
        return len(self.rows["position"])

    def weighed(self) -> "Tally":
        """The rules' targets weigh each unit the same: its predictions for abstaining, and its truths for sets."""
        if not self.cells:
            return self
        unit = np.unique(self.rows["unit"], return_inverse=True)[1][self.cells["row"]]
        count, is_true = self.cells["count"], self.cells["truth"] != NOTHING
        weights = {"weight": 1 / np.bincount(unit, count)[unit]}
        weights["truth_weight"] = is_true / np.bincount(unit, count * is_true)[unit].clip(1)
        return replace(self, cells=self.cells | weights)

    def where(self, keep: np.ndarray) -> "Tally":
        return self.repeated(keep).weighed()

    def repeated(self, times: np.ndarray) -> "Tally":
        """With each row that many `times`, as in a resample. Each copy keeps its weight."""
        drawn = times > 0
        index = drawn.nonzero()[0]
        index, renumbered = index.repeat(times[index]), np.empty(len(self), int)
        renumbered[index] = np.arange(len(index))

        def spread(table: Arrays) -> Arrays:
            if not table:
                return table
            kept = drawn[table["row"]].nonzero()[0]
            table = taken(table, kept.repeat(times[table["row"][kept]]))
            return table | {"row": renumbered[table["row"]]}

        rows = taken(self.rows, index)
        return replace(self, rows=rows, cells=spread(self.cells), sample=spread(self.sample), spans=spread(self.spans))


@dataclass
class Counting:
    """Builds a `Tally`, a batch at a time. With the same seed and labels, it samples the same predictions."""

    task: Task
    n_classes: int
    measure: str  # that finds unfamiliar rows
    error_measure: str  # that finds mistakes
    costs: np.ndarray | None
    rng: np.random.Generator
    share: float = 1.0  # of the predictions that are sampled, which falls as the sample fills
    by_class: Arrays = field(default_factory=dict)  # sums over the predictions that count toward each output

    def __post_init__(self) -> None:
        self.parts: dict[str, list[Arrays]] = defaultdict(list)
        self.count = self.sampled = 0

    def add(self, outputs: Arrays, columns: Arrays, spans: Arrays | None = None) -> Arrays:
        """A predictor's `outputs`, with further `columns` for their rows. Returns all of those rows' columns."""
        result = Uncertainty(*map(outputs.get, FIELDS))  # type: ignore[arg-type]
        defined = defined_measures(result)
        if missing := [name for name in (self.measure, self.error_measure) if name not in defined]:
            raise ValueError(f"An estimator does not define the measure {missing[0]!r}. Pass 'score' or 'total'.")
        slow = set() if self.task.single else {"differential_entropy"} - {self.measure, self.error_measure}
        rows = columns | {name: measure_of(result, name) for name in defined if name not in slow}
        rows |= {} if result.is_ood is None else {"flagged": result.is_ood}
        rows |= {} if result.abstains is None else {"answered": row_means(~result.abstains, result.mask)}
        rows |= {} if result.in_set is None else {"set_size": row_means(result.in_set.sum(-1), result.mask)}
        self.parts["rows"].append(rows)
        if "y" in outputs:
            self._add_predictions(outputs, prediction_measure(result, self.error_measure))
        if spans:
            self.parts["spans"].append(spans | {"row": self.count + spans["row"]})
        self.count += len(result)
        return rows

    def _add_predictions(self, outputs: Arrays, doubt: np.ndarray) -> None:
        likelihood, known = self.task.likelihood, outputs["y"] != UNLABELLED
        row, y, label = known.nonzero()[0], outputs["y"][known], outputs["label"][known]
        owner = likelihood.owners(outputs["y"])[known]
        probs = likelihood.by_class(outputs["probs"][known])
        truth = np.where(likelihood.must_cover(y), owner, NOTHING)
        said = np.where(label == 1, owner, NOTHING) if likelihood.independent else label
        values = self._values(outputs, known, probs)
        self._add_cells(row, truth, said, values)
        if likelihood.independent:
            values["probability"] = probs[:, 1]
            bins = owner * BINS + (probs[:, 1] * BINS).astype(int).clip(max=BINS - 1)
            gaps = np.bincount(bins, y - probs[:, 1], self.n_classes * BINS).reshape(-1, BINS)
            self.by_class["gaps"] = self.by_class.get("gaps", 0) + gaps
        for name, column in (values | {"right": label == y}).items():
            self.by_class[name] = self.by_class.get(name, 0) + np.bincount(owner, column, self.n_classes)
        single = {"row": self.count + row, "correct": label == y, "said": said, "doubt": doubt[known]}
        single |= {name: values[name] for name in ("confidence", "cost") if name in values}
        single |= {"expected_cost": outputs["cost"][known]} if "cost" in outputs else {}
        single |= {"positive": probs[:, 1], "y": y} if self.n_classes == 2 and not likelihood.independent else {}
        self._add_sample(single, len(known))

    def _values(self, outputs: Arrays, known: np.ndarray, probs: np.ndarray) -> Arrays:
        """What is summed, for each prediction that has a label."""
        y, label, each = outputs["y"][known], outputs["label"][known], np.arange(len(probs))
        values = {
            "count": np.ones(len(y)),
            "nll": nll_per_row(probs, y),
            "brier": brier_per_row(probs, y),
            "confidence": probs[each, label],
            "entropy": outputs["total"][known],
            "risk": outputs["risk"][known],
        }
        if "position_is_ood" in outputs:
            flags = np.broadcast_to(spread_over(outputs["position_is_ood"], known), known.shape)
            values["positions_flagged"] = flags[known]
        elif "is_ood" in outputs and self.task.single:
            values["flagged"] = outputs["is_ood"][known]
        if "abstains" in outputs:
            values["answered"] = ~outputs["abstains"][known]
        if "in_set" in outputs and self.task.likelihood.independent:  # a position's set holds all of its labels
            values |= {"covered": (y == 1) & (held := outputs["in_set"][known]), "set_size": self.n_classes * held}
        elif "in_set" in outputs:
            values |= {"covered": (sets := outputs["in_set"][known])[each, y], "set_size": sets.sum(1)}
        if self.costs is not None:
            values["cost"] = self.costs[y, label]
            values |= {"answer_cost": values["cost"] * values["answered"]} if "answered" in values else {}
        return values

    def _add_cells(self, row: np.ndarray, truth: np.ndarray, said: np.ndarray, values: Arrays) -> None:
        size = self.n_classes + 1
        _, first, cell = np.unique((row * size + truth + 1) * size + said + 1, True, True)
        cells = {name: np.bincount(cell, column, len(first)) for name, column in values.items()}
        cells |= {"row": self.count + row[first], "truth": truth[first], "said": said[first]}
        self.parts["cells"].append(cells)

    def _add_sample(self, predictions: Arrays, rows: int) -> None:
        keys = self.rng.random(len(predictions["row"]))
        self.parts["sample"].append(taken(predictions | {"key": keys}, keys < self.share))
        self.sampled += len(self.parts["sample"][-1]["key"])
        if self.sampled > 2 * (most := max(SAMPLE_SIZE, self.count + rows)):
            self._thin(most)

    def _thin(self, most: int) -> None:
        sample = joined(self.parts["sample"])
        if len(sample["key"]) > most:
            self.share = float(np.partition(sample["key"], most)[most])
        self.parts["sample"] = [taken(sample, sample["key"] < self.share)]
        self.sampled = min(self.sampled, most)

    def tally(self) -> Tally:
        sample: Arrays = {}
        if self.parts["sample"]:
            self._thin(max(SAMPLE_SIZE, self.count))
            sample = {name: column for name, column in self.parts["sample"][0].items() if name != "key"}
            sample = taken(sample, sample["doubt"].argsort(kind="stable"))
        rows, cells, spans = (joined(self.parts[name] or [{}]) for name in ("rows", "cells", "spans"))
        return Tally(self.task, self.n_classes, rows, cells, sample, spans).weighed()
