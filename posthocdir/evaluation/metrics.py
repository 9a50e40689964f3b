"""Metrics on arrays. `probs` is (rows, classes), `y` holds class indices, and a higher score is more uncertain."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr
from sklearn.metrics import accuracy_score, auc, average_precision_score, roc_curve

from ..results import OODScore
from ..runtime.arguments import check_choice, check_count
from .checks import check_judged, check_labelled, check_probs, check_scores

BINS = 15
SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)  # so that one underflow costs 87 nats, not infinity


class UndefinedMetricError(ValueError):
    """The metric has no value on these rows. The message says why."""


def accuracy(probs: Any, y: Any) -> float:
    """The share of rows whose most probable class is `y`.

    Returns
    -------
    float
        From 0 to 1.
    """
    probs, y = check_labelled(probs, y)
    return float(accuracy_score(y, probs.argmax(1)))


def nll_per_row(probs: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -np.log(probs[np.arange(len(y)), y].astype(np.float64).clip(SMALLEST_PROBABILITY, 1))


def brier_per_row(probs: np.ndarray, y: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->i", probs, probs, dtype=np.float64)
    return (squares - 2 * probs[np.arange(len(y)), y] + 1).clip(0)


def nll(probs: Any, y: Any) -> float:
    """Mean negative log-likelihood, −ln p_y, in nats. Probabilities are floored at 1.2e-38.

    Returns
    -------
    float
        Lower is better.
    """
    return float(nll_per_row(*check_labelled(probs, y)).mean())


def brier_score(probs: Any, y: Any) -> float:
    """Mean of Σ_k (p_k − [y = k])², from 0 to 2 for any number of classes.

    Returns
    -------
    float
        Lower is better.
    """
    return float(brier_per_row(*check_labelled(probs, y)).mean())


def mean_entropy(probs: Any) -> float:
    """Mean of −Σ_k p_k ln p_k, in nats.

    Returns
    -------
    float
        From 0 to ln(classes).
    """
    return float(entr(check_probs(probs)).sum(1, dtype=np.float64).mean())


class Bins(NamedTuple):
    """The occupied bins of a reliability diagram."""

    rows: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def error(self) -> float:
        return float(np.average(abs(self.accuracy - self.confidence), weights=self.rows))

    @property
    def chance_error(self) -> float:
        """About the 95th percentile of `error` for a perfectly calibrated model: a sum of half-normal terms."""
        spread = np.sqrt(self.rows * (self.confidence * (1 - self.confidence)).clip(0)) / self.rows.sum()
        return float(spread.sum() * np.sqrt(2 / np.pi) + 1.645 * np.sqrt((spread**2).sum() * (1 - 2 / np.pi)))


def confidence_bins(confidence: np.ndarray, correct: np.ndarray, bins: int = BINS, binning: str = "width") -> Bins:
    """Rows grouped by confidence. A bin holds its upper edge, and equal confidences share a bin."""
    check_count(bins, "bins")
    check_choice(binning, "binning", ("width", "mass"))
    steps = np.arange(1, bins) / bins
    index = np.searchsorted(steps if binning == "width" else np.quantile(confidence, steps), confidence)
    rows = np.bincount(index)
    used = rows > 0
    return Bins(rows[used], *(np.bincount(index, values)[used] / rows[used] for values in (confidence, correct)))


def expected_calibration_error(probs: Any, y: Any, bins: int = BINS, binning: str = "width") -> float:
    """Σ_b (n_b / n) |accuracy_b − confidence_b|, over bins of the top probability, as in Guo et al. (2017).

    Parameters
    ----------
    binning : {"width", "mass"}
        Bins of equal width, or of equal numbers of rows.

    Returns
    -------
    float
        From 0 to 1. Lower is better.
    """
    probs, y = check_labelled(probs, y)
    return confidence_bins(probs.max(1).astype(np.float64), probs.argmax(1) == y, bins, binning).error


def pooled(inside: Any, outside: Any) -> tuple[np.ndarray, np.ndarray]:
    """Truth and scores as scikit-learn takes them, with `outside` positive."""
    inside, outside = check_scores(inside, "inside"), check_scores(outside, "outside")
    return np.repeat([0, 1], [len(inside), len(outside)]), np.concatenate([inside, outside])


def auroc_and_fpr95(inside: Any, outside: Any) -> tuple[float, float]:
    false_rate, true_rate, _ = roc_curve(*pooled(inside, outside), drop_intermediate=False)
    return float(auc(false_rate, true_rate)), float(false_rate[np.searchsorted(true_rate, 0.95)])


def ood_score(inside: Any, outside: Any) -> OODScore:
    """AUROC, AUPR and FPR95 of scores that should be higher on `outside`, the positive class.

    Returns
    -------
    OODScore
        All three as fractions.

    Examples
    --------
    >>> ood_score([0.1, 0.2, 0.6], [0.5, 0.9])
    OODScore(auroc=0.8333, aupr=0.8333, fpr95=0.3333)
    """
    auroc, fpr95 = auroc_and_fpr95(inside, outside)
    return OODScore(auroc, float(average_precision_score(*pooled(inside, outside))), fpr95)


def _need_both(correct: np.ndarray) -> None:
    if correct.all() or not correct.any():
        seen = "right" if correct.all() else "wrong"
        raise UndefinedMetricError(f"Every prediction is {seen}, so right and wrong rows cannot be ranked.")


def tie_ranks(values: np.ndarray) -> np.ndarray:
    """Each value's position among the distinct ones. A bootstrap passes sorted values, which need no second sort."""
    if (values[1:] >= values[:-1]).all():
        return np.append(0, values[1:] > values[:-1]).cumsum()
    return np.unique(values, return_inverse=True)[1]


def error_auroc(uncertainty: Any, correct: Any) -> float:
    """The chance that a wrong row is more uncertain than a right one, with ties counting half.

    Returns
    -------
    float
        1 for a perfect order, and 0.5 for a random one.

    Raises
    ------
    UndefinedMetricError
        At 0% or 100% accuracy.
    """
    uncertainty, correct = check_judged(uncertainty, correct)
    _need_both(correct)
    # Mann and Whitney's count of pairs, since a bootstrap calls this hundreds of times
    tie = tie_ranks(uncertainty)
    right, wrong = np.bincount(tie, correct), np.bincount(tie, ~correct)
    return float(wrong @ (right.cumsum() - right / 2) / (right.sum() * wrong.sum()))


def error_auprc(uncertainty: Any, correct: Any, positive: str = "wrong") -> float:
    """Mai et al.'s AUPRC: the average precision of telling wrong rows from right ones.

    Parameters
    ----------
    positive : {"wrong", "correct"}
        The rows to find. Their Section 6.2 takes the wrong ones, and their Section 5 the correct ones.

    Returns
    -------
    float
        1 for a perfect order, and about the positive rows' share for a random one.

    Raises
    ------
    UndefinedMetricError
        At 0% or 100% accuracy.
    """
    check_choice(positive, "positive", ("wrong", "correct"))
    uncertainty, correct = check_judged(uncertainty, correct)
    _need_both(correct)
    truth, scores = (~correct, uncertainty) if positive == "wrong" else (correct, -uncertainty)
    return float(average_precision_score(truth, scores))


def risk_coverage_curve(uncertainty: Any, correct: Any) -> tuple[np.ndarray, np.ndarray]:
    """Coverage i / n, and the error rate of the i least uncertain rows, for i = 1 to n.

    Tied rows count by their mean error, which is the average over all their orders.

    Returns
    -------
    coverage, risk : ndarray of shape (rows,)
    """
    uncertainty, correct = check_judged(uncertainty, correct)
    sizes = np.bincount(group := tie_ranks(uncertainty))
    answered = np.arange(1, len(correct) + 1)
    return answered / len(correct), np.repeat(np.bincount(group, ~correct) / sizes, sizes).cumsum() / answered


def aurc(uncertainty: Any, correct: Any) -> float:
    """The area under the risk-coverage curve: its mean risk.

    Returns
    -------
    float
        From 0 to 1. Lower is better.
    """
    return float(risk_coverage_curve(uncertainty, correct)[1].mean())


def alc(uncertainty: Any, correct: Any) -> float:
    """The relative area under the lift curve, of Postels et al. (2021).

    With A_i the accuracy of the i least uncertain rows, it is mean(A_i) / A_n − 1, over the same for a perfect
    order. Ties count as in `risk_coverage_curve`.

    Returns
    -------
    float
        1 for a perfect order, and 0 for a random one.

    Raises
    ------
    UndefinedMetricError
        At 0% or 100% accuracy, where every order is perfect.
    """
    uncertainty, correct = check_judged(uncertainty, correct)
    _need_both(correct)
    error = 1 - correct.mean()
    return float((error - aurc(uncertainty, correct)) / (error - aurc(~correct, correct)))
