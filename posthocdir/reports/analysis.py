"""A study's numbers, as a tree of JSON values. Each None has its reason in the "undefined" entry beside it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from ..evaluation import metrics
from ..evaluation.bootstrap import bootstrap_interval
from ..evaluation.measures import MEASURES
from ..evaluation.metrics import UndefinedMetricError
from ..runtime.arrays import Arrays
from .figures import MEANS, Formula, answers, class_counts, class_sums, effective_rows, formulas, ratio, row_mean
from .paired import Disagreements, paired_block
from .tally import Tally

Block = dict[str, Any]
SHARES = ("accuracy", "sensitivity", "specificity", "ppv", "npv", "set_coverage", "answered", "answer_error", "span_f1")
WITH_INTERVALS = (*SHARES, "nll", "brier", "ece", "error_auroc", "aurc", "diagnostic_auroc", "cost")
OF_TASKS = ("mean_iou", "macro_f1", "span_precision", "span_recall")  # which have intervals too
COVERAGES = (0.5, 0.8, 0.9, 0.95)
HANDOVERS = (0.0, 0.05, 0.1, 0.2, 0.5)
FEWEST_UNITS = 30  # of a subgroup or class that is judged. With fewer, a share may be 18 points off


@dataclass
class Record:
    """One estimator, or the softmax, on every data set. Changed sets are many, so only their figures are kept."""

    name: str
    measure: str  # that finds unfamiliar rows
    error_measure: str  # that finds mistakes
    threshold: float | None = None  # of "flagged", if that is by `measure`
    targets: dict[str, dict] = field(default_factory=dict)  # of the conformal sets and of abstention
    test: Tally = field(init=False)
    by_class: Arrays = field(init=False)  # of the test rows
    ood: dict[str, Tally] = field(default_factory=dict)
    domains: dict[str, Block] = field(default_factory=dict)
    shifts: dict[str, list[Block]] = field(default_factory=dict)  # severity 0 is the same rows, unchanged
    teacher: tuple[Arrays, Arrays] | None = None  # the student, then the teacher, on the same rows


@dataclass
class Study:
    """Everything that a report is made from."""

    classes: list
    records: list[Record]  # the estimators, and then the softmax of the first one's model
    disagreements: Disagreements
    subgroups: list[str] = field(default_factory=list)
    shift_units: dict[str, str] = field(default_factory=dict)  # of each shift's severity
    examples: dict[str, Any] = field(default_factory=dict)  # rows to show, from `Gallery.examples`


def plain(value: Any) -> Any:
    """As JSON values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def evaluate(wanted: Mapping[str, Callable[..., Any]], *given: Any) -> Block:
    block: Block = {}
    undefined = {}
    for name, formula in wanted.items():
        try:
            block[name] = float(formula(*given))
        except UndefinedMetricError as error:
            block[name], undefined[name] = None, str(error)
    return {**block, "undefined": undefined}


def _resampler(tally: Tally) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The independent units, and a function from a draw of them to how many times each row is drawn."""
    units, unit_of = np.unique(tally.rows["unit"], return_inverse=True)
    return np.arange(len(units)), lambda drawn: np.bincount(drawn, minlength=len(units))[unit_of]


def _add_intervals(block: Block, tally: Tally, names: Iterable[str], resampling: dict[str, Any]) -> None:
    (units, times), every = _resampler(tally), formulas(tally)
    wanted = {name: every[name] for name in names if name in every and resampling and len(units) > 1}

    def figures(drawn: np.ndarray) -> np.ndarray:
        found = evaluate(wanted, tally.repeated(times(drawn)))
        return np.array([found[name] for name in wanted], float)

    block["intervals"] = {}
    for name, ends in zip(wanted, bootstrap_interval(figures, units, **resampling).T if wanted else (), strict=True):
        block["intervals"][name] = None if np.isnan(ends).any() else ends.tolist()
        if np.isnan(ends).any():
            block["undefined"].setdefault(name, "The metric is undefined on most resamples, so it has no interval.")


def _sizes(tally: Tally) -> Block:
    sizes: Block = {"rows": len(tally), "groups": len(np.unique(tally.rows["unit"]))}
    sizes |= (
        {"spans": len(tally.spans["row"]), "true_spans": int(tally.rows["true_spans"].sum())} if tally.spans else {}
    )
    return sizes | ({} if tally.task.single else {"places": int(tally.cells["count"].sum()), "unit": tally.task.unit})


def _labelled_block(tally: Tally) -> Block:
    worth = {name: float(values[0]) for name, values in effective_rows(tally, by_class=False).items()}
    return {**_sizes(tally), **evaluate(formulas(tally), tally)} | ({"effective_rows": worth} if worth else {})


def handover_curve(sample: Arrays) -> np.ndarray:
    """The mean cost when 0, 1, … and all predictions are handed over, dearest first. Those then cost nothing."""
    sizes = np.bincount(tie := metrics.tie_ranks(sample.get("expected_cost", sample["doubt"])))
    kept = np.repeat(np.bincount(tie, sample["cost"]) / sizes, sizes).cumsum()
    return np.append(kept[::-1], 0) / len(kept)


def _test_block(tally: Tally, resampling: dict[str, int]) -> Block:
    block, sample = _labelled_block(tally), tally.sample
    _add_intervals(block, tally, WITH_INTERVALS + OF_TASKS * (not tally.task.single), resampling)
    risk = metrics.risk_coverage_curve(sample["doubt"], sample["correct"])[1]
    block["error_at_coverage"] = {str(share): float(risk[max(round(share * len(risk)), 1) - 1]) for share in COVERAGES}
    if "cost" in sample:
        costs = handover_curve(sample)
        block["cost_at_handover"] = {str(share): float(costs[round(share * len(risk))]) for share in HANDOVERS}
    return block


def _per_class(tally: Tally, classes: list, by_class: Arrays | None = None) -> list[Block]:
    """With the sums `by_class` of the whole set, each class has its calibration too."""
    (hits, true, said), cells, size = class_counts(tally), tally.cells, len(classes) + 1
    absent, unsaid = "The test data has no row of this class.", "The model never predicts it."
    ratios = {"recall": (hits, true, absent), "precision": (hits, said, unsaid)}
    if tally.task.name == "pixels":
        ratios["iou"] = hits, true + said - hits, absent
    if "covered" in cells:
        ratios["set_coverage"] = class_sums(tally, "truth", cells["covered"]), true, absent
    if "answered" in cells:
        answered, wrong = (class_sums(tally, "said", values) for values in answers(tally))
        ratios["answer_error"] = wrong, answered, "It is never given as an answer."
    if sums := by_class:
        means = MEANS | {"accuracy": "right", "flagged": "flagged", "mean_probability": "probability"}
        ratios |= {name: (sums[key], sums["count"], absent) for name, key in means.items() if key in sums}
        if "gaps" in sums:
            ratios |= {
                "frequency": (true, sums["count"], absent),
                "ece": (abs(sums["gaps"]).sum(1), sums["count"], absent),
            }
            ratios.pop("set_size", None)

    def holders(owners: np.ndarray, side: str, used: Any = slice(None)) -> np.ndarray:
        """How many rows or units have each class."""
        return np.bincount(np.unique((owners * size + cells[side] + 1)[used]) % size, minlength=size)[1:]

    units = tally.rows["unit"][cells["row"]]
    counts = {"rows": holders(cells["row"], "truth"), "groups": holders(units, "truth")}
    counts |= {"groups_answered": holders(units, "said", cells["answered"] > 0)} if "answered" in cells else {}
    counts |= {} if tally.task.single else {"places": true}
    worth = effective_rows(tally, by_class=True)
    return [
        {
            "class": label,
            **{name: int(values[k]) for name, values in counts.items()},
            **{name: float(part[k] / whole[k]) if whole[k] else None for name, (part, whole, _) in ratios.items()},
            **({"effective_rows": {name: float(values[k]) for name, values in worth.items()}} if worth else {}),
            "undefined": {name: reason for name, (_, whole, reason) in ratios.items() if not whole[k]},
        }
        for k, label in enumerate(classes)
    ]


def _ood_block(record: Record, outside: Tally, resampling: dict[str, Any]) -> Block:
    pairs = {name: (record.test.rows[name], outside.rows[name]) for name in MEASURES if name in outside.rows}
    # a differential entropy can overflow, where the score cannot
    usable = [name for name, pair in pairs.items() if name == record.measure or all(np.isfinite(v).all() for v in pair)]
    scores = {name: asdict(metrics.ood_score(*pairs[name])) for name in usable}
    block = {"rows": len(outside), **scores[record.measure], "intervals": {}, "by_measure": scores}
    if resampling:
        (units, times), (inside, unfamiliar) = _resampler(record.test), pairs[record.measure]

        def detection(drawn: np.ndarray, others: np.ndarray) -> tuple[float, float]:
            return metrics.auroc_and_fpr95(inside.repeat(times(drawn)), others)

        ends = bootstrap_interval(detection, units, unfamiliar, paired=False, **resampling)
        block["intervals"] = dict(zip(("auroc", "fpr95"), ends.T.tolist(), strict=True))
    wanted: dict[str, Formula] = {"mean_entropy": partial(row_mean, "total"), "flagged": partial(row_mean, "flagged")}
    wanted |= {name: partial(row_mean, name) for name in ("answered", "set_size") if name in outside.rows}
    rule = record.targets.get("abstention", {})
    if (share := rule.get("outlier_share")) and not rule.get("spans"):
        wanted["mixed_error"] = partial(_mixed_error, share, record.test)
    return {**block, **evaluate(wanted, outside)}


def _mixed_error(share: float, inside: Tally, outside: Tally) -> float:
    """The share of answers that are wrong, in traffic with that `share` of unfamiliar rows."""
    outlying = share * outside.rows["answered"].mean()
    units = inside.cells["count"] @ inside.cells["weight"]
    answered, wrong = ((1 - share) * values.sum() / units + outlying for values in answers(inside))
    return ratio(wrong, answered, "No row is answered.")


def changed_block(record: Record, clean: Tally, changed: Tally, classes: list) -> Block:
    """Of shifted rows or another domain's. Its "auroc" is for telling them from the `clean` ones."""
    block = _labelled_block(changed)
    block["auroc"] = metrics.auroc_and_fpr95(clean.rows[record.measure], changed.rows[record.measure])[0]
    by_class = any(map(holds_by_class, record.targets.values()))
    return block | ({"per_class": _per_class(changed, plain(classes))} if by_class else {})


def holds_by_class(rule: Block) -> bool:
    return bool(rule.get("class_conditional")) or isinstance(rule.get("coverage"), list)


def _subgroup_block(tally: Tally, classes: list, resampling: dict[str, int]) -> Block:
    block = _labelled_block(tally)
    _add_intervals(block, tally, SHARES, resampling if block["groups"] >= FEWEST_UNITS else {})
    # where a few rows all agree, so does every resample, and that is no certainty
    block["intervals"] = {name: ends for name, ends in block["intervals"].items() if ends and ends[0] < ends[1]}
    per_class = [entry for entry in _per_class(tally, classes) if entry["rows"] or entry["precision"] is not None]
    return {**block, "too_few": block["groups"] < FEWEST_UNITS, "per_class": per_class}


def _rank_correlation(name: str, student: Arrays, teacher: Arrays) -> float:
    if not np.ptp(student[name]) or not np.ptp(teacher[name]):
        raise UndefinedMetricError("The student's or the teacher's uncertainty is the same on every row.")
    return float(spearmanr(student[name], teacher[name]).statistic)


def _teacher_block(student: Arrays, teacher: Arrays) -> Block:
    wanted = {
        f"{name}_rank_correlation": partial(_rank_correlation, name)
        for name in ("total", "epistemic")
        if name in student
    }
    agreement = float(np.mean(student["predicted"] == teacher["predicted"]))
    return {"rows": len(student["total"]), "agreement": agreement, **evaluate(wanted, student, teacher)}


def _record_block(record: Record, classes: list, subgroups: list[str], resampling: dict[str, int]) -> Block:
    test = record.test
    block = {
        "measure": record.measure,
        "error_measure": record.error_measure,
        **record.targets,
        "test": _test_block(test, resampling),
        "ood": {name: _ood_block(record, outside, resampling) for name, outside in record.ood.items()},
        "domains": record.domains,
        "shifts": record.shifts,
        "per_class": _per_class(test, classes, record.by_class),
    }
    if subgroups:
        members = {subgroups[k]: test.rows["subgroup"] == k for k in np.unique(test.rows["subgroup"])}
        block["by"] = {
            name: _subgroup_block(test.where(members[name]), classes, resampling) for name in sorted(members)
        }
    return block if record.teacher is None else {**block, "teacher": _teacher_block(*record.teacher)}


def analyse(study: Study, n_resamples: int, seed: int) -> Block:
    """Every record is resampled on the same units."""
    resampling = {"n_resamples": n_resamples, "random_state": seed} if n_resamples else {}
    classes, estimators = plain(study.classes), study.records[:-1]
    *blocks, softmax = (_record_block(record, classes, study.subgroups, resampling) for record in study.records)
    paired: Block = {}
    for (i, old), (j, new) in permutations(enumerate(estimators), 2):
        paired.setdefault(old.name, {})[new.name] = paired_block(study.disagreements.between(i, j), old.test, classes)
    named = {record.name: block for record, block in zip(estimators, blocks, strict=True)}
    return {"classes": classes, "estimators": named, "softmax": softmax} | ({"against": paired} if paired else {})
