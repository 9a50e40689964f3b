"""Rules for prediction sets and for abstaining, set on held-out rows.

Rows are the independent units, however many predictions each has.
"""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from ..data.batch import Batch
from ..evaluation.abstention import check_target, error_threshold
from ..evaluation.conformal import SCORES, class_thresholds, conformal_quantile, label_scores, thinned
from ..evaluation.joint_rule import Traffic, joint_thresholds
from ..evaluation.measures import MEASURES, prediction_measure
from ..fitting.diagnostics import error_count, usual_error, warn_if_too_easy
from ..fitting.threshold import tie_margin
from ..runtime.arguments import check_choice, check_fraction
from ..runtime.arrays import Arrays, joined
from ..tasks.answers import sampled_predictions, share_right
from .predictor import Predictor

PREDICTIONS_PER_ROW = 1024  # that set a rule for abstaining
ROUNDING = 2e-7  # of a probability near 1 in float32


def _answers(predictor: Predictor, batches: Iterable[Batch], needs_labels: str | None) -> Iterator[tuple[Arrays, int]]:
    """The outputs of each batch, and how many rows came before. If a call `needs_labels`, other rows are left out."""
    count = 0
    for batch in batches:
        if needs_labels and not (known := batch.has_label).all():
            if not known.any():
                continue
            batch = batch.take(known)
        yield predictor.outputs(batch), count
        count += len(batch)
    if needs_labels and not count:
        raise _no_labels(needs_labels)


def _no_labels(call: str) -> ValueError:
    return ValueError(f"{call} needs labels, and the data has none. Pass (X, y), or batches of (inputs, labels).")


def _warn_if_too_easy(predictor: Predictor, outcomes: np.ndarray, promise: str) -> None:
    usual = usual_error(predictor.reference) if predictor.held_out_errors else 0.0
    warn_if_too_easy(error_count(outcomes, usual), predictor.held_out_errors, promise, usual)


def _with_margin(values: Any, tie: float, of_probability: bool = False) -> Any:
    """Just over `values`. A probability's rounding shrinks toward both of its ends."""
    size = np.abs(values)
    if not of_probability:
        return values + tie * size
    return values + tie * np.minimum(size, 1 - size).clip(0) + ROUNDING * (np.abs(size - (values < 0)) < 0.5)


def conformal_rule(
    predictor: Predictor, batches: Iterable[Batch], coverage: float, score: str, class_conditional: bool
) -> dict[str, Any]:
    check_fraction(coverage, "coverage")
    check_choice(score, "score", SCORES)
    likelihood, parts, outcomes, rescale = predictor.network.task.likelihood, [], [], score == "adaptive"
    for outputs, start in _answers(predictor, batches, "conformalize"):
        y = outputs["y"]
        wanted = likelihood.must_cover(y)
        scores = label_scores(likelihood.by_class(outputs["probs"][wanted]), y[wanted], score, rescale)
        found = {"scores": scores, "classes": likelihood.owners(y)[wanted], "rows": start + wanted.nonzero()[0]}
        kept = thinned(scores, found["rows"], found["classes"] * class_conditional)
        parts.append({name: values[kept] for name, values in found.items()})
        outcomes.append(share_right(outputs["label"], y))
    scores, classes, rows = joined(parts).values()
    if not len(rows):
        raise _no_labels("conformalize")
    thresholds = class_thresholds(scores, classes, predictor.classes.tolist(), coverage, class_conditional, rows)
    _warn_if_too_easy(predictor, np.concatenate(outcomes), "The coverage")
    return {
        "coverage": float(coverage),
        "score": score,
        "class_conditional": bool(class_conditional),
        "rows": len(np.unique(rows)),
        **({"rescaled": True} if rescale else {}),  # the first release's rules were not
        "thresholds": _with_margin(thresholds, tie_margin(predictor.observed), of_probability=True),
    }


def _ranked(
    predictor: Predictor, batches: Iterable[Batch], measure: str, most: int, needs_labels: str | None = None
) -> tuple[Arrays, Arrays]:
    """At most `most` predictions of each row, with their "measure" and "score"; and a few values for each row."""
    predictions, rows = [], []
    for outputs, start in _answers(predictor, batches, needs_labels):
        values = {"measure": prediction_measure(predictor.uncertainty(outputs), measure), "score": outputs["score"]}
        predictions.append(sampled_predictions(outputs, values, most, bool(needs_labels)))
        predictions[-1]["row"] += start
        rows.append({"own_score": outputs.get("own_score", outputs["score"])})
        rows[-1] |= {"outcomes": share_right(outputs["label"], outputs["y"])} if needs_labels else {}
    found = joined(predictions)
    return found | {name: found[name].astype(np.float64) for name in ("measure", "score")}, joined(rows)


def abstention_rule(
    predictor: Predictor,
    batches: Iterable[Batch],
    measure: str,
    outliers: Iterable[Batch] | None = None,
    outlier_share: float | None = None,
    **targets: float | None,
) -> dict[str, Any]:
    """`targets` are the keywords of `abstention_threshold`."""
    check_target(**targets)
    check_choice(measure, "measure", MEASURES)
    if outlier_share is not None:
        check_fraction(outlier_share, "outlier_share")
        if outliers is None:
            raise ValueError("outlier_share= says how common outliers are, and none were given. Pass outliers= too.")
    error_rate, coverage, confidence = (targets[name] for name in ("error_rate", "coverage", "confidence"))
    score_margin = partial(_with_margin, tie=tie_margin(predictor.observed))
    margin = partial(score_margin, of_probability=measure in ("max_probability", "risk"))
    # The bounds of the rule with outliers count independent predictions, so they get one from each row
    most = 1 if outliers is not None and confidence is not None else PREDICTIONS_PER_ROW
    inside, rows = _ranked(predictor, batches, measure, most, None if error_rate is None else "error_rate=")
    uncertainty = inside["measure"]
    if error_rate is not None:
        _warn_if_too_easy(predictor, rows["outcomes"], "The error rate")
    rule: dict[str, Any] = {name: float(value) for name, value in targets.items() if value is not None}
    rule = {**rule, "measure": measure, "rows": len(rows["own_score"])}
    if outliers is None and coverage is not None:
        return {**rule, "threshold": float(margin(conformal_quantile(uncertainty, coverage, inside["row"])))}
    if outliers is None:
        ordered = np.sort(uncertainty)  # predictions within a margin are answered together, so they are judged together
        uncertainty = ordered[np.searchsorted(ordered, margin(uncertainty), "right") - 1]
        threshold = error_threshold(uncertainty, inside["right"], error_rate, confidence, inside["row"])
        return {**rule, "threshold": float(margin(threshold))}
    outside, outlier_rows = _ranked(predictor, outliers, measure, most)
    if predictor.correction is not None and predictor.correction.has_learnt(outlier_rows["own_score"]):
        warnings.warn(
            "These outliers are the ones that update() learnt from, so they are easier than new ones, and the target "
            "will not hold on new data. Keep some outliers back for calibrate_abstention.",
            stacklevel=3,
        )
    values = np.stack([np.concatenate([inside[name], outside[name]]) for name in ("measure", "score")])
    outlier, count = np.arange(values.shape[1]) >= len(uncertainty), len(outlier_rows["own_score"])
    wrong, share = outlier.copy(), count / (count + rule["rows"]) if outlier_share is None else float(outlier_share)
    wrong[~outlier] = False if error_rate is None else ~inside["right"]
    thresholds = joint_thresholds(Traffic(values, outlier, wrong, share), (margin, score_margin), **targets)
    mix = {"outliers": count, "outlier_share": share}
    return {**rule, **mix, "threshold": thresholds[0], "score_threshold": thresholds[1]}


def require_rule(rule: dict[str, Any] | None, cure: str) -> None:
    if rule is None:
        raise NotFittedError(f"{cure} first, on held-out rows, and again after a fit, a flow or an update clears it.")
