"""The rule for prediction sets. Rows, or their groups, are the independent units, however many predictions each has."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..evaluation.conformal import SCORES, class_thresholds, label_scores, thinned
from ..fitting.threshold import tie_margin
from ..runtime.arguments import check_choice, check_fraction
from ..runtime.arrays import Arrays, joined
from .calibration_rows import CalibrationRows, no_labels, with_margin

COVERAGE = 0.9  # of a class that is given no level of its own
BACKGROUND = 2 / 3  # the share of the labels from which one class can hide the others
FEWEST_HIDDEN = 30  # rows that have another class


def _levels(coverage: Any, classes: np.ndarray) -> float | list[float]:
    if not isinstance(coverage, Mapping):
        check_fraction(coverage, "coverage")
        return float(coverage)
    for name, level in coverage.items():
        if name not in classes.tolist():
            raise ValueError(
                f"coverage= names the class {name!r}, and the classes are {classes[:10].tolist()}. Correct it."
            )
        check_fraction(level, f"coverage[{name!r}]")
    return [float(coverage.get(name, COVERAGE)) for name in classes.tolist()]


def conformal_rule(
    rows: CalibrationRows, coverage: Any, score: str, class_conditional: bool, confidence: float | None
) -> dict[str, Any]:
    predictor, parts, rescale = rows.predictor, [], score == "adaptive"
    levels, likelihood = _levels(coverage, predictor.classes), predictor.network.task.likelihood
    class_conditional = bool(class_conditional) or isinstance(levels, list)
    check_choice(score, "score", SCORES)
    if confidence is not None:
        check_fraction(confidence, "confidence")
    for outputs, _ in rows:
        y = outputs["y"]
        row = (wanted := likelihood.must_cover(y)).nonzero()[0]
        scores = label_scores(likelihood.by_class(outputs["probs"][wanted]), y[wanted], score, rescale)
        found = {"scores": scores, "classes": likelihood.owners(y)[wanted]}
        found |= {name: outputs[name][row] for name in ("unit", "subgroup")}
        kept = thinned(scores, row, found["classes"] * class_conditional)
        parts.append({name: values[kept] for name, values in found.items()})
    if not len((found := joined(parts))["scores"]):
        raise no_labels("conformalize")
    cells = found["unit"], found["subgroup"], confidence
    thresholds = class_thresholds(
        found["scores"], found["classes"], predictor.classes.tolist(), levels, class_conditional, *cells
    )
    rows.warn("The coverage")
    if not class_conditional:
        _warn_if_hidden(found, thresholds.values[0], float(coverage), predictor.classes)
    return {
        "coverage": levels,
        "score": score,
        "class_conditional": class_conditional,
        **({} if confidence is None else {"confidence": float(confidence)}),
        **rows.record(),
        **rows.subgroup_notes(thresholds.binding, thresholds.too_few),
        **({"rescaled": True} if rescale else {}),  # the first release's rules were not
        "thresholds": with_margin(thresholds.values, tie_margin(predictor.observed), of_probability=True),
    }


def _warn_if_hidden(found: Arrays, threshold: float, coverage: float, classes: np.ndarray) -> None:
    """Warn if one class has most of the labels, and the sets miss the others over twice as often as asked."""
    others = found["classes"] != (commonest := np.bincount(found["classes"]).argmax())
    if others.mean() > 1 - BACKGROUND or len(np.unique(found["unit"][others])) < FEWEST_HIDDEN:
        return
    if (covered := (found["scores"][others] <= threshold).mean()) < min(1 - 2 * (1 - coverage), coverage - 0.1):
        warnings.warn(
            f"The class {classes.tolist()[commonest]!r} has {1 - others.mean():.0%} of the labels, and hides the "
            f"others: the sets hold {coverage:.0%} in all, and only {covered:.0%} of those. Pass "
            "class_conditional=True.",
            stacklevel=4,
        )
