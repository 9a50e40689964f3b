"""The uncertainty above which a model should not answer."""

from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, logsumexp

from ..runtime.arguments import check_fraction
from .checks import check_judged, check_scores
from .conformal import conformal_quantile

CANDIDATES = 20  # thresholds tried when the error rate must hold with some confidence
STAKES = np.array([0.1, 0.25, 0.5, 0.75, 0.95])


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
    return error_threshold(*check_judged(uncertainty, correct), error_rate, confidence)


def error_threshold(
    uncertainty: np.ndarray,
    correct: np.ndarray,
    error_rate: Any,
    confidence: float | None,
    rows: np.ndarray | None = None,
) -> float:
    """The highest threshold that meets `error_rate`. `rows` says which row each prediction is from.

    The rows are what is independent, so each has the same weight however many predictions it has.
    """
    _, row, sizes = np.unique(
        np.arange(len(correct)) if rows is None else rows, return_inverse=True, return_counts=True
    )
    thresholds, level = np.unique(uncertainty, return_inverse=True)
    weights = 1 / sizes[row]
    answered, wrong = np.bincount(level, weights).cumsum(), np.bincount(level, weights * ~correct).cumsum()
    risk = wrong / answered
    if confidence is not None:
        tried = np.unique(np.searchsorted(answered, np.arange(1, CANDIDATES + 1) * len(sizes) / CANDIDATES - 1e-9))
        tried = tried.clip(max=len(thresholds) - 1)
        thresholds, answered, wrong, miss = (
            thresholds[tried],
            answered[tried],
            wrong[tried],
            (1 - confidence) / len(tried),
        )
        if sizes.max() == 1:
            risk = np.where(wrong == answered, 1, betaincinv(wrong + 1, np.maximum(answered - wrong, 1), 1 - miss))
        else:
            given = (weights * (level <= i) for i in tried)
            risk = np.array([ratio_bound(np.bincount(row, x), np.bincount(row, x * ~correct), miss) for x in given])
    if not (met := risk <= error_rate).any():
        how = "reach" if confidence is None else f"show with confidence {confidence}"
        raise ValueError(
            f"No threshold meets error_rate={error_rate}: the lowest that these {len(sizes)} rows {how} is "
            f"{risk.min():.3g}. Pass a higher error_rate, or more rows."
        )
    return float(thresholds[met][-1])


def ratio_bound(answered: np.ndarray, wrong: np.ndarray, miss: float) -> float:
    """An upper bound on E[wrong] / E[answered] that fails with probability at most `miss`, from independent rows.

    Each row gives shares with 0 ≤ wrong ≤ answered ≤ 1. If the ratio is r or more, then for any stake s in [0, 1) the
    product of 1 + s (r · answered − wrong) / (1 − r) has a mean of at most 1, and so has its average over stakes. By
    Markov's inequality, r is ruled out once that average reaches 1 / miss (Waudby-Smith and Ramdas, 2024).
    """

    def evidence(r: float) -> float:
        logs = np.log1p(STAKES[:, None] * (r * answered - wrong) / (1 - r)).sum(1)
        return float(logsumexp(logs) - np.log(len(STAKES)) + np.log(miss))

    return 1.0 if evidence(1 - 1e-9) <= 0 else brentq(evidence, 0, 1 - 1e-9, xtol=1e-6)
