"""The rule for abstaining. Rows, or their groups, are the independent units, however many predictions each has."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..evaluation.abstention import check_target, error_threshold, unmet
from ..evaluation.conformal import conformal_quantile, listed, rows_needed
from ..evaluation.joint_rule import Traffic, joint_thresholds
from ..evaluation.measures import MEASURES, prediction_measure
from ..fitting.threshold import tie_margin
from ..runtime import draws
from ..runtime.arguments import check_choice, check_fraction
from ..runtime.arrays import Arrays, as_array, joined
from ..tasks.answers import sampled_predictions
from .calibration_rows import CalibrationRows, with_margin
from .predictor import Predictor
from .spans import finds_spans, first_of_its_type, spans

PREDICTIONS_PER_ROW = 1024  # that set a rule
SPANS_PER_ROW = 4  # up to this many, each of a row's spans weighs as much as any other row's
NEVER = -1e30  # a threshold that no measure is within


def with_costs(predictor: Predictor, costs: Any) -> Predictor:
    """With no rule but that `label` is the cheapest answer, if there are `costs`."""
    if costs is None:
        return predictor.replaced(abstention=None)
    names, independent = predictor.classes.tolist(), predictor.network.task.likelihood.independent
    if hasattr(costs, "loc") and set(costs.index) == set(costs.columns) == set(names):
        costs = costs.loc[names, names]
    matrix, count = as_array(costs), 2 if independent else len(names)
    if matrix.shape != (count, count) or matrix.dtype.kind not in "biuf" or not np.isfinite(matrix).all():
        order = "absent and present" if independent else "classes_"
        raise ValueError(
            f"costs must be {count} × {count} finite numbers, costs[true, answer], in the order of {order}."
        )
    return predictor.replaced(abstention={"costs": matrix.astype(np.float64), "measure": "cost", "threshold": np.inf})


def _ranked(rows: CalibrationRows, measure: str, as_spans: bool) -> tuple[Arrays, np.ndarray]:
    """Flat predictions or spans, with all that a rule reads of each; and the rows' own scores."""
    predictor, parts, own_scores = rows.predictor, [], []
    for outputs, batch in rows:
        values = {
            "measure": outputs["cost"]
            if measure == "cost"
            else prediction_measure(predictor.uncertainty(outputs), measure)
        }
        if as_spans:
            found = spans(predictor, outputs, batch, values=values)
            judged = found.get("judged", np.ones(len(found["row"]), bool))
            found = {name: found.get(name, ~judged)[judged] for name in ("measure", "tag", "row", "right")}
        else:  # where some positions have labels, the others are not what the user asks about
            found = sampled_predictions(
                outputs, values | {"tag": outputs["label"]}, PREDICTIONS_PER_ROW, "y" in outputs
            )
        parts.append(found | {name: outputs[name][found["row"]] for name in ("score", "unit", "subgroup")})
        own_scores.append(outputs.get("own_score", outputs["score"]))
    found = joined(parts)
    return found | {name: found[name].astype(np.float64) for name in ("measure", "score")}, np.concatenate(own_scores)


def abstention_rule(
    rows: CalibrationRows,
    measure: str,
    class_conditional: bool,
    outliers: CalibrationRows | None,
    outlier_share: float | None,
    **targets: Any,
) -> dict[str, Any]:
    """`targets` are the keywords of `abstention_threshold`."""
    predictor, costed = rows.predictor, rows.predictor.abstention
    check_target(**targets)
    check_choice(measure, "measure", MEASURES)
    _check_outliers(outliers, outlier_share, class_conditional or "by" in rows.data.values)
    if costed and measure != "risk":
        raise ValueError(
            f"costs= orders the rows by their expected cost, so measure={measure!r} would be ignored. Leave it out."
        )
    measure = "cost" if costed else measure
    as_spans = finds_spans(predictor) and targets["error_rate"] is not None
    score_margin = partial(with_margin, tie=tie_margin(predictor.observed))
    margin = partial(score_margin, of_probability=measure in ("max_probability", "risk"))
    inside = _ranked(rows, measure, as_spans)[0]
    if not len(inside["measure"]):
        raise ValueError(
            f"These rows have no {'predicted entities' if as_spans else 'predictions'} to judge. Pass more rows."
        )
    rows.warn("The error rate" if targets["coverage"] is None else "The share answered")
    rule = {name: float(value) for name, value in targets.items() if value is not None} | {"measure": measure}
    rule |= rows.record() | ({"costs": costed["costs"]} if costed else {}) | ({"spans": True} if as_spans else {})
    if outliers is None:
        return rule | _thresholds(rows, inside, class_conditional, as_spans, margin, **targets)
    outside, own_scores = _ranked(outliers, measure, as_spans)
    if predictor.correction is not None and predictor.correction.has_learnt(own_scores):
        warnings.warn(
            "These outliers are the ones that update() learnt from, so they are easier than new ones, and the target "
            "will not hold on new data. Keep some outliers back for calibrate_abstention.",
            stacklevel=3,
        )
    if targets["confidence"] is not None:  # those bounds count independent predictions
        inside, outside = _one_of_each_unit(inside), _one_of_each_unit(outside)
    values = np.stack([np.concatenate([inside[name], outside[name]]) for name in ("measure", "score")])
    outlier = np.arange(values.shape[1]) >= len(inside["measure"])
    share = outliers.count / (outliers.count + rows.count) if outlier_share is None else float(outlier_share)
    wrong = np.concatenate([~inside["right"] & (targets["coverage"] is None), outlier[outlier]])
    thresholds = joint_thresholds(Traffic(values, outlier, wrong, share), (margin, score_margin), **targets)
    return rule | {
        "outliers": outliers.count,
        "outlier_share": share,
        "threshold": thresholds[0],
        "score_threshold": thresholds[1],
    }


def _check_outliers(outliers: Any, share: float | None, in_cells: bool) -> None:
    if share is not None:
        check_fraction(share, "outlier_share")
        if outliers is None:
            raise ValueError("outlier_share= says how common outliers are, and none were given. Pass outliers= too.")
    if outliers is not None and in_cells:
        raise ValueError(
            "Outliers belong to no class and no subgroup, so outliers= cannot be joined with by= or "
            "class_conditional=. Leave one out, and decline the rows with is_ood yourself."
        )


def _one_of_each_unit(found: Arrays) -> Arrays:
    order = draws.randperm(len(found["unit"])).numpy()
    chosen = np.sort(order[np.unique(found["unit"][order], return_index=True)[1]])
    return {name: values[chosen] for name, values in found.items()}


def _thresholds(
    rows: CalibrationRows,
    found: Arrays,
    class_conditional: bool,
    as_spans: bool,
    margin: Callable,
    error_rate: Any,
    coverage: Any,
    confidence: Any,
) -> dict[str, Any]:
    """One for all answers, or one for those of each class. For spans the classes of one type share theirs."""
    predictor = rows.predictor
    names = [False, True] if predictor.network.task.likelihood.independent else predictor.classes.tolist()
    cell_of = first_of_its_type(predictor.classes) if as_spans else np.arange(len(names))
    cells = (
        {int(cell): cell_of[found["tag"]] == cell for cell in np.unique(cell_of[found["tag"]])}
        if class_conditional
        else {None: slice(None)}
    )
    values, binding, too_few, failures = np.full(len(names), NEVER), {}, [], []
    for cell, own in cells.items():
        measure, right, units, subgroups = (found[name][own] for name in ("measure", "right", "unit", "subgroup"))
        if coverage is None:
            ordered = np.sort(measure)  # predictions within a margin are answered together, so they are judged together
            measure = ordered[np.searchsorted(ordered, margin(measure), "right") - 1]
            miss = None if confidence is None else (1 - confidence) / len(cells)
            value, lowest, binds, short = error_threshold(
                measure, right, error_rate, miss, units, subgroups, SPANS_PER_ROW if as_spans else 1
            )
            whose = (
                f"the rows of {rows.subgroups[binds]!r}"
                if rows.subgroups
                else f"these {len(np.unique(units))} {'groups' if 'groups' in rows.record() else 'rows'}"
            )
            failures.append((lowest, whose))
        else:
            value, binds, short = _covering_threshold(measure, coverage, units, subgroups, alone=len(cells) == 1)
        too_few += [(cell, *pair) for pair in short]
        if value is not None:
            values[slice(None) if cell is None else cell_of == cell] = margin(value)
            binding[cell] = binds
    if not binding:
        raise unmet(error_rate, confidence, *min(failures))
    notes = rows.subgroup_notes(binding, too_few)
    if not class_conditional:
        return {"threshold": float(values[0])} | notes
    if coverage is not None:
        values[values == NEVER] = -NEVER  # a class that was never predicted
    elif as_spans:
        values[cell_of < 0] = values.max()  # the tags outside every entity
    if declined := [repr(name) for name, value in zip(names, values, strict=True) if value == NEVER]:
        warnings.warn(
            f"These rows cannot show error_rate={error_rate} for the answers {listed(declined)}, so those are always "
            "declined. Pass more rows, or a higher error_rate.",
            stacklevel=4,
        )
    return {"class_conditional": True, "threshold": float(values.max()), "thresholds": values} | notes


def _covering_threshold(
    measure: np.ndarray, coverage: float, units: np.ndarray, subgroups: np.ndarray, alone: bool
) -> tuple[float, int, list[tuple[int, int]]]:
    """The least that answers `coverage` of every subgroup, the one that needs it, and those with too few rows."""
    counts = {subgroup: len(np.unique(units[subgroups == subgroup])) for subgroup in np.unique(subgroups).tolist()}
    short = [(subgroup, count) for subgroup, count in counts.items() if count < rows_needed(coverage)]
    if len(short) == len(counts) and not alone:
        return -NEVER, short[0][0], short
    able = [subgroup for subgroup in counts if subgroup not in dict(short)] or [max(counts, key=counts.__getitem__)]
    needs = {
        subgroup: conformal_quantile(measure[subgroups == subgroup], coverage, units[subgroups == subgroup])
        for subgroup in able
    }
    return max(needs.values()), max(needs, key=needs.__getitem__), short
