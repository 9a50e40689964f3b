"""A task's numbers, in the tree that every report has. Figures pool the places, and intervals resample rows."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from ...evaluation import metrics
from ...evaluation.bootstrap import bootstrap_interval
from ...evaluation.metrics import BINS, UndefinedMetricError
from ..analysis import COVERAGES, Block, add_intervals, evaluate
from .survey import PlaceRecord, PlaceStudy
from .tally import Tally

MEANS = ("accuracy", "nll", "brier", "mean_confidence", "mean_entropy", "positions_flagged", "set_size")
WITH_INTERVALS = ("accuracy", "nll", "brier", "ece", "error_auroc", "set_coverage")
Metric = Callable[[np.ndarray], float]  # of the indices of some rows, which may repeat


def _ratio(sums: np.ndarray, counts: np.ndarray) -> Metric:
    def metric(rows: np.ndarray) -> float:
        if not (count := counts[rows].sum()):
            raise UndefinedMetricError("No row has a label that counts for this.")
        return sums[rows].sum() / count

    return metric


def _sampled_metrics(tally: Tally) -> dict[str, Metric]:
    """A place weighs as many times as its row was drawn."""
    row, correct, confidence = (tally.sample[name] for name in ("row", "correct", "confidence"))
    bins, ranks = (
        np.searchsorted(np.arange(1, BINS) / BINS, confidence),
        np.unique(tally.sample["doubt"], False, True)[1],
    )

    def ece(rows: np.ndarray) -> float:
        weights = np.bincount(rows, minlength=tally.count)[row]
        return np.abs(np.bincount(bins, weights * (correct - confidence))).sum() / max(weights.sum(), 1)

    def error_auroc(rows: np.ndarray) -> float:
        weights = np.bincount(rows, minlength=tally.count)[row]
        right, wrong = np.bincount(ranks, weights * correct), np.bincount(ranks, weights * ~correct)
        if not (pairs := right.sum() * wrong.sum()):
            raise UndefinedMetricError("The predictions are all right or all wrong.")
        return wrong @ (right.cumsum() - right / 2) / pairs

    return {"ece": ece, "error_auroc": error_auroc}


def _labelled_block(tally: Tally, unit: str, resampling: dict[str, int]) -> Block:
    rows, sample, everyone = tally.rows, tally.sample, np.ones(tally.count)
    found = {name: _ratio(rows[name], rows["places"]) for name in MEANS if name in rows} | _sampled_metrics(tally)
    found |= {"flagged": _ratio(rows["flagged"], everyone)} if "flagged" in rows else {}
    if "covered" in rows:  # what risk control bounds is the mean over rows
        found["set_coverage"] = _ratio(rows["covered"] / np.maximum(rows["wanted"], 1), rows["wanted"] > 0)
        found["set_size"] = _ratio(rows["set_size"], everyone) if tally.likelihood.independent else found["set_size"]
    formulas: dict[str, Any] = {name: (metric, (np.arange(tally.count),)) for name, metric in found.items()}
    formulas["aurc"] = metrics.aurc, (sample["doubt"], sample["correct"])
    block = {"rows": tally.count, "places": int(rows["places"].sum()), "unit": unit, **evaluate(formulas)}
    resampled = [name for name in WITH_INTERVALS if name in found and resampling and tally.count > 1]
    add_intervals(formulas, resampled, resampling, block)
    risk = metrics.risk_coverage_curve(sample["doubt"], sample["correct"])[1]
    block["error_at_coverage"] = {str(share): float(risk[max(round(share * len(risk)), 1) - 1]) for share in COVERAGES}
    block["ece_by_chance"] = metrics.confidence_bins(sample["confidence"].astype(float), sample["correct"]).chance_error
    return block


def _ood_block(test: Tally, outside: Tally, resampling: dict[str, Any]) -> Block:
    pair = test.rows["measure"], outside.rows["measure"]
    block = {"rows": outside.count, **asdict(metrics.ood_score(*pair)), "intervals": {}, "undefined": {}}
    if resampling:
        ends = bootstrap_interval(metrics.auroc_and_fpr95, *pair, paired=False, **resampling)
        block["intervals"] = dict(zip(("auroc", "fpr95"), ends.T.tolist(), strict=True))
    return block | ({"flagged": float(outside.rows["flagged"].mean())} if "flagged" in outside.rows else {})


def _per_class(tally: Tally, classes: list) -> list[Block]:
    sums = tally.by_class
    ratios = {name: (name, "places") for name in MEANS if name in sums and name != "set_size"}
    ratios |= {"set_coverage": ("covered", "wanted")} if "covered" in sums else {}
    if tally.likelihood.independent:
        sums = sums | {"gap": np.abs(tally.gaps).reshape(len(classes), BINS).sum(1)}
        ratios |= {"frequency": ("wanted", "places"), "mean_probability": ("mean_probability", "places")}
        ratios |= {"precision": ("found", "said"), "recall": ("found", "wanted"), "ece": ("gap", "places")}
    reasons = {"said": "The model never predicts it.", "wanted": "The test data has none of it."}
    return [
        {
            "class": label,
            "places": int(sums["wanted"][k]),
            **{name: float(sums[a][k] / sums[b][k]) if sums[b][k] else None for name, (a, b) in ratios.items()},
            "undefined": {name: reasons.get(b, reasons["wanted"]) for name, (_, b) in ratios.items() if not sums[b][k]},
        }
        for k, label in enumerate(classes)
    ]


def _record_block(record: PlaceRecord, study: PlaceStudy, classes: list, resampling: dict[str, int]) -> Block:
    def domain(tally: Tally) -> Block:
        auroc = metrics.ood_score(record.test.rows["measure"], tally.rows["measure"]).auroc
        return _labelled_block(tally, study.unit, {}) | {"auroc": auroc}

    sets = record.sets.items()
    return {
        "measure": record.measure,
        "error_measure": record.error_measure,
        **record.targets,
        "test": _labelled_block(record.test, study.unit, resampling),
        "ood": {name: _ood_block(record.test, tally, resampling) for (kind, name), tally in sets if kind == "ood"},
        "domains": {name: domain(tally) for (kind, name), tally in sets if kind == "domains"},
        "shifts": {},
        "per_class": _per_class(record.test, classes),
    }


def analyse_places(study: PlaceStudy, n_resamples: int, seed: int) -> Block:
    resampling = {"n_resamples": n_resamples, "random_state": seed} if n_resamples else {}
    classes = [label if isinstance(label, bool | int | float | str) else str(label) for label in study.classes]
    *blocks, plain = (_record_block(record, study, classes, resampling) for record in study.records)
    estimators = {record.name: block for record, block in zip(study.records, blocks, strict=False)}
    return {"classes": classes, "estimators": estimators, "softmax": plain}
