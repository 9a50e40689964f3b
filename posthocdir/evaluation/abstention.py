"""The uncertainty above which a model should not answer."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..runtime.arguments import check_fraction
from .checks import check_judged, check_scores
from .conformal import conformal_quantile, ratio_bound, rows_needed

CANDIDATES = 20  # thresholds tried when the error rate must hold with some confidence


def check_target(error_rate: float | None, coverage: float | None, confidence: float | None) -> None:
    if (error_rate is None) == (coverage is None):
        raise ValueError("Abstention needs exactly one target. Pass error_rate= or coverage=, as a fraction.")
    if confidence is not None and error_rate is None:
        raise ValueError("confidence= bounds an error rate. Pass it with error_rate=, or leave it out.")
    for name, value in {"error_rate": error_rate, "coverage": coverage, "confidence": confidence}.items():
        if value is not None:
            check_fraction(value, name)


def abstention_threshold(
    uncertainty: Any,
    correct: Any = None,
    *,
    error_rate: float | None = None,
    coverage: float | None = None,
    confidence: float | None = None,
) -> float:
    """A threshold from held-out rows: answer where ``uncertainty <= threshold``.

    Parameters
    ----------
    correct : array of bool or None
        Whether each row was predicted rightly. Only `error_rate` needs it.
    error_rate : float or None
        Answer as many rows as possible, with at most this share of the answers wrong.
    coverage : float or None
        Answer at least this share of new rows, on average.
    confidence : float or None
        The probability that `error_rate` holds on new rows, by Clopper-Pearson bounds at 20 thresholds with
        Bonferroni's correction, after Geifman and El-Yaniv (2017). With None it holds on these rows, and new ones may
        fall on either side.

    Returns
    -------
    float
        One of the values of `uncertainty`.
    """
    check_target(error_rate, coverage, confidence)
    if coverage is not None:
        return conformal_quantile(check_scores(uncertainty, "uncertainty"), coverage)
    if correct is None:
        raise ValueError("error_rate= needs to know which rows were right. Pass correct=predicted == y.")
    values, correct = check_judged(uncertainty, correct)
    found = error_threshold(values, correct, error_rate, None if confidence is None else 1 - confidence)
    if found.value is None:
        raise unmet(error_rate, confidence, found.lowest, f"these {len(values)} rows")
    return found.value


class Threshold(NamedTuple):
    value: float | None  # None if no threshold meets the target
    lowest: float  # the best error rate that any shows
    binding: int  # the subgroup that keeps it from being higher
    too_few: list[tuple[int, int]]  # the subgroups that could not show the target with no error at all, and their rows


def error_threshold(
    uncertainty: np.ndarray,
    correct: np.ndarray,
    error_rate: Any,
    miss: float | None,
    rows: np.ndarray | None = None,
    subgroups: np.ndarray | None = None,
    fewest: int = 1,
) -> Threshold:
    """The highest threshold that meets `error_rate` in every subgroup, on these rows or but for a chance `miss`.

    `rows` says which independent row each prediction is from. Each row has the same weight, which its predictions share
    as if there were at least `fewest` of them. A threshold that fails does so in some subgroup, and must pass that
    one's test, so only the thresholds share the chance.
    """
    rows = np.arange(len(correct)) if rows is None else rows
    subgroups = np.zeros(len(correct), int) if subgroups is None else subgroups
    thresholds, level = np.unique(uncertainty, return_inverse=True)
    tried, risks, too_few = np.arange(len(thresholds)), {}, []
    if miss is not None:
        shares = np.bincount(level).cumsum() / len(level)
        tried = np.unique(np.searchsorted(shares, np.arange(1, CANDIDATES + 1) / CANDIDATES - 1e-9))
        miss /= len(tried)
    for subgroup in (distinct := np.unique(subgroups).tolist()):
        own = subgroups == subgroup
        _, row, sizes = np.unique(rows[own], return_inverse=True, return_counts=True)
        if len(distinct) > 1 and len(sizes) < rows_needed(1 - error_rate, miss):
            too_few.append((subgroup, len(sizes)))
            continue
        weights = 1 / np.maximum(sizes, min(fewest, sizes.max()))[row]
        answered, wrong = (
            np.bincount(level[own], x, len(thresholds)).cumsum()[tried] for x in (weights, weights * ~correct[own])
        )
        if miss is None:
            risks[subgroup] = wrong / np.maximum(answered, 1e-12)
        elif sizes.max() == 1:
            risks[subgroup] = np.where(
                wrong == answered, 1, betaincinv(wrong + 1, np.maximum(answered - wrong, 1), 1 - miss)
            )
        else:
            given = (weights * (level[own] <= index) for index in tried)
            risks[subgroup] = np.array(
                [ratio_bound(np.bincount(row, x), np.bincount(row, x * ~correct[own]), miss) for x in given]
            )
    if not risks:
        return Threshold(None, 1.0, too_few[0][0], too_few)
    worst = (table := np.stack(list(risks.values()))).max(0)
    met = np.flatnonzero(worst <= error_rate)
    binding = list(risks)[table[:, min(met[-1] + 1, len(tried) - 1) if len(met) else worst.argmin()].argmax()]
    return Threshold(float(thresholds[tried[met[-1]]]) if len(met) else None, float(worst.min()), binding, too_few)


def unmet(error_rate: Any, confidence: float | None, lowest: float, rows: str) -> ValueError:
    how = "reach" if confidence is None else f"show with confidence {confidence}"
    return ValueError(
        f"No threshold meets error_rate={error_rate}: the lowest that {rows} {how} is {lowest:.3g}. Pass a higher "
        "error_rate, or more rows."
    )
