"""Each figure of a report, as a function of a tally. So one formula serves a set, a subgroup and a resample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..evaluation import metrics
from ..evaluation.metrics import UndefinedMetricError
from ..runtime.arrays import Arrays
from .tally import NOTHING, Tally, taken

Formula = Callable[[Tally], Any]
MEANS = {  # over the predictions, with the sum that each divides
    "nll": "nll",
    "brier": "brier",
    "mean_confidence": "confidence",
    "mean_entropy": "entropy",
    "mean_risk": "risk",
    "positions_flagged": "positions_flagged",
    "set_size": "set_size",
    "cost": "cost",
    "answer_cost": "answer_cost",
}
NO_PREDICTIONS = "These rows have too few labelled predictions."
NO_SPANS, NO_TRUE_SPANS = "The model finds no span.", "The labels hold no span."


def ratio(part: Any, whole: Any, reason: str = NO_PREDICTIONS) -> float:
    if not (total := np.sum(whole, dtype=np.float64)):
        raise UndefinedMetricError(reason)
    return float(np.sum(part, dtype=np.float64) / total)


def _mean(name: str, tally: Tally) -> float:
    return ratio(tally.cells[name], tally.cells["count"])


def row_mean(name: str, tally: Tally) -> float:
    if name not in tally.rows:
        raise UndefinedMetricError("The softmax has no is_ood threshold.")
    return ratio(tally.rows[name], len(tally))


def _is_right(cells: Arrays) -> np.ndarray:
    return cells["truth"] == cells["said"]


def _accuracy(tally: Tally) -> float:
    return ratio(tally.cells["count"][_is_right(tally.cells)], tally.cells["count"])


def _sample(tally: Tally) -> Arrays:
    if not len(tally.sample["row"]):
        raise UndefinedMetricError(NO_PREDICTIONS)
    return tally.sample


def _ranked(metric: Callable[..., float], tally: Tally) -> float:
    return metric(_sample(tally)["doubt"], tally.sample["correct"])


def _ece(predictions: Arrays, binning: str = "width") -> float:
    return metrics.confidence_bins(
        predictions["confidence"].astype(float), predictions["correct"], binning=binning
    ).error


def _ece_by_chance(predictions: Arrays, units: np.ndarray) -> float:
    """`Bins.chance_error` takes predictions as independent. Those of one unit err together, by the design effect."""
    confidence, correct = predictions["confidence"].astype(float), predictions["correct"]
    bins = np.searchsorted(np.arange(1, metrics.BINS) / metrics.BINS, confidence)
    residuals = correct - confidence
    residuals -= (np.bincount(bins, residuals) / np.bincount(bins).clip(1))[bins]
    shared = np.unique(units[predictions["row"]] * metrics.BINS + bins, return_inverse=True)[1]
    effect = np.square(np.bincount(shared, residuals)).sum() / max(np.square(residuals).sum(), 1e-30)
    return metrics.confidence_bins(confidence, correct).chance_error * max(effect, 1) ** 0.5


def _mean_over_classes(metric: Callable[[Arrays], float], tally: Tally) -> float:
    """Of a metric on the predictions that name each class: top-label calibration, in Gupta and Ramdas (2022)."""
    order = tally.sample["said"].argsort(kind="stable")
    classes, starts = np.unique(tally.sample["said"][order], return_index=True)
    parts = zip(classes, np.split(order, starts[1:]), strict=False)
    values = [metric(taken(tally.sample, index)) for said, index in parts if said != NOTHING]
    return ratio(values, len(values), "The model predicts no label.")


def class_sums(tally: Tally, side: str, values: np.ndarray) -> np.ndarray:
    """Of one value for each cell, by its "truth" or by what was "said"."""
    return np.bincount(tally.cells[side] + 1, values, tally.n_classes + 1)[1:]


def class_counts(tally: Tally) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class, how many predictions rightly name it, should name it, and do name it."""
    count = tally.cells["count"]
    hits = class_sums(tally, "truth", count * _is_right(tally.cells))
    return hits, class_sums(tally, "truth", count), class_sums(tally, "said", count)


def _class_mean(fraction: Callable[..., tuple[np.ndarray, np.ndarray]], tally: Tally) -> float:
    """Over the classes for which it is defined, as scikit-learn's macro averages are."""
    part, whole = fraction(*class_counts(tally))
    return ratio(part[whole > 0] / whole[whole > 0], whole > 0, "No class is labelled or predicted.")


def _of_class(index: int, side: str, tally: Tally) -> float:
    hits, true, said = class_counts(tally)
    whole, verb = (true, "labelled") if side == "truth" else (said, "predicted")
    return ratio(hits[index], whole[index], f"The {('first', 'second')[index]} class is never {verb}.")


def _diagnostic_auroc(tally: Tally) -> float:
    if not np.ptp(_sample(tally)["y"]):
        raise UndefinedMetricError("Only one of the two classes is labelled.")
    return metrics.error_auroc(tally.sample["positive"], tally.sample["y"] == 0)


def _set_coverage(tally: Tally) -> float:
    cells = tally.cells
    return ratio(cells["covered"] * cells["truth_weight"], cells["count"] * cells["truth_weight"], "No label is true.")


def answers(tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, the share of its unit's predictions that are answered there, and that are answered wrongly."""
    answered = tally.cells["answered"] * tally.cells["weight"]
    return answered, answered * ~_is_right(tally.cells)


def effective_rows(tally: Tally, by_class: bool) -> dict[str, np.ndarray]:
    """How many independent rows each rule's share of misses is worth: overall, or for each class.

    That is p (1 − p) over the variance of p between units, as in Kish (1965). It is 0 where p is 0 or 1.
    """
    cells, shares = tally.cells, dict[str, tuple[np.ndarray, ...]]()
    if "covered" in cells:
        weight = 1 if by_class else cells["truth_weight"]
        shares["set_coverage"] = cells["row"], cells["truth"], cells["covered"] * weight, cells["count"] * weight
    if "answered" in cells:
        shares["answer_error"] = cells["row"], cells["said"], *answers(tally)[::-1]
    if "answered" in (spans := tally.spans) and not by_class:
        shares["span_error"] = spans["row"], spans["row"], spans["answered"] & ~spans["correct"], spans["answered"]
    found, size = {}, tally.n_classes + 1 if by_class else 1
    for name, (row, owner, *sums) in shares.items():
        keys, index = np.unique(tally.rows["unit"][row] * size + by_class * (owner + 1), return_inverse=True)
        part, whole = (np.bincount(index, values, len(keys)) for values in sums)
        total = np.bincount(owners := keys % size, whole, size)
        p = np.bincount(owners, part, size) / total.clip(1e-30)
        spread = np.bincount(owners, np.square(part - p[owners] * whole), size)
        found[name] = (p * (1 - p) * total**2 / spread.clip(1e-12))[by_class:]
    return found


def _span_formulas(spans: Arrays) -> dict[str, Formula]:
    def calibration(tally: Tally) -> Arrays:
        if not len(tally.spans["row"]):
            raise UndefinedMetricError(NO_SPANS)
        return tally.spans

    def f1(tally: Tally) -> float:
        return ratio(
            2 * tally.spans["correct"], len(tally.spans["row"]) + tally.rows["true_spans"].sum(), NO_TRUE_SPANS
        )

    def mean(name: str) -> Formula:
        return lambda t: ratio(t.spans[name], len(t.spans["row"]), NO_SPANS)

    def error(tally: Tally) -> float:
        answered = tally.spans["answered"]
        return ratio(answered & ~tally.spans["correct"], answered, "No span is answered.")

    found: dict[str, Formula] = {
        "span_f1": f1,
        "span_precision": mean("correct"),
        "span_recall": lambda t: ratio(t.spans["correct"], t.rows["true_spans"], NO_TRUE_SPANS),
        "span_confidence": mean("confidence"),
        "span_ece": lambda t: _ece(calibration(t)),
        "span_ece_by_chance": lambda t: _ece_by_chance(calibration(t), t.rows["unit"]),
    }
    found |= {"spans_flagged": mean("flagged")} if "flagged" in spans else {}
    return found | ({"spans_answered": mean("answered"), "span_error": error} if "answered" in spans else {})


def formulas(tally: Tally) -> dict[str, Formula]:
    """Every figure that has a meaning for these labelled rows."""
    found: dict[str, Formula] = {
        "accuracy": _accuracy,
        **{name: partial(_mean, column) for name, column in MEANS.items() if column in tally.cells},
        "ece": lambda t: _ece(_sample(t)),
        "ece_equal_mass": lambda t: _ece(_sample(t), "mass"),
        "ece_by_chance": lambda t: _ece_by_chance(_sample(t), t.rows["unit"]),
        **{
            m.__name__: partial(_ranked, m)
            for m in (metrics.error_auroc, metrics.error_auprc, metrics.aurc, metrics.alc)
        },
        "flagged": partial(row_mean, "flagged"),
        "mean_recall": partial(_class_mean, lambda hits, true, said: (hits, true)),
        "macro_f1": partial(_class_mean, lambda hits, true, said: (2 * hits, true + said)),
    }
    if tally.task.name == "pixels":
        found["mean_iou"] = partial(_class_mean, lambda hits, true, said: (hits, true + said - hits))
    if not tally.task.single:
        found["class_ece"] = partial(_mean_over_classes, _ece)
        found["class_ece_by_chance"] = lambda t: _mean_over_classes(partial(_ece_by_chance, units=t.rows["unit"]), t)
    if "positive" in tally.sample:
        sides = {"sensitivity": (1, "truth"), "specificity": (0, "truth"), "ppv": (1, "said"), "npv": (0, "said")}
        found |= {name: partial(_of_class, *side) for name, side in sides.items()}
        found["diagnostic_auroc"] = _diagnostic_auroc
    if "covered" in tally.cells:
        found["set_coverage"] = _set_coverage
    if "answered" in tally.cells:
        found["answered"] = lambda t: ratio(answers(t)[0], t.cells["count"] * t.cells["weight"])
        found["answer_error"] = lambda t: ratio(*answers(t)[::-1], "No row is answered.")
    return found | (_span_formulas(tally.spans) if tally.spans else {})
