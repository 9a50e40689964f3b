"""What the window says of the true labels: its accuracy, with an interval, and the shares of the classes."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ..fitting.reference import RIGHT, UNKNOWN
from ..runtime.arrays import Arrays
from ..tasks.labels import UNLABELLED
from .recent import Sums

Z, TAIL = 1.96, 0.025
# The deviation allowed for a shift, for each point that the estimate moves and for each that a signal's mean rank does
PER_ESTIMATE, PER_RANK = 0.3, 0.1
UNCHECKED = 0.05  # the deviation of confidence that no label has checked
NOT_RANDOM = 3  # standard errors between the labelled rows and the window, past which they are no random sample of it
MOST_CLASSES = 1024  # whose shares are estimated, since that takes a square matrix


class Estimate(NamedTuple):
    mean: float
    variance: float

    def joined(self, other: "Estimate") -> "Estimate":
        """Weighed by precision. If `other`, which labels gave, is further off than both allow, this one is doubted."""
        variance = self.variance + max((other.mean - self.mean) ** 2 - Z**2 * (self.variance + other.variance), 0)
        weight = variance / (variance + other.variance)
        return Estimate(self.mean + weight * (other.mean - self.mean), weight * other.variance)


def calibration(confidence: np.ndarray, alignment: np.ndarray, outcomes: np.ndarray, thresholded: bool) -> Arrays:
    """What the reference rows say of confidence. A mean over a row's predictions cannot be `thresholded`."""
    real = (confidence > 0) | (not confidence.any())  # rows of padding alone have none
    confidence, alignment, outcomes = confidence[real], alignment[real], outcomes[real]
    right = outcomes[known := outcomes != UNKNOWN].astype(np.float64)
    error = np.clip(1 - (right if known.any() else confidence).mean(), 0, 1)
    state = {"cuts": np.quantile([confidence, alignment], error, axis=1) if thresholded else np.full(2, np.nan)}
    expected = expected_right(confidence, alignment, state)
    bias = Estimate(0, UNCHECKED**2)
    if known.any():
        residuals = right - expected[known]
        bias = _bias(residuals.mean(), residuals.var(), len(residuals))
    return state | {"bias": np.array(bias), "usual": np.array(expected.mean())}


def alignment_of(signals: np.ndarray, column: int) -> np.ndarray:
    """How plainly each row's features point toward its class, or NaN where the method does not say."""
    return -signals[:, column] if column >= 0 else np.full(len(signals), np.nan, np.float32)


def expected_right(confidence: np.ndarray, alignment: np.ndarray, state: Arrays) -> np.ndarray:
    """Halfway between the confidence and a thresholded score (Garg et al., 2022), whose errors partly cancel.

    That score is the alignment, which does not fall when an input only fades, or else the confidence again.
    """
    if np.isnan(state["cuts"][0]):
        return confidence.astype(np.float64)
    passes = np.where(np.isnan(alignment), confidence >= state["cuts"][0], alignment >= state["cuts"][1])
    return (confidence + passes) / 2


def _bias(mean: float, variance: float, rows: float) -> Estimate:
    """From residuals, with one wrong and one right row added to their spread, since a few rows may show no error."""
    return Estimate(mean, (rows * variance + 1) / (rows + 2) / rows)


def _moved(estimates: float, ranks: np.ndarray, rows: float) -> float:
    """The variance to allow between two sets of rows, whose estimates and mean ranks differ by these amounts."""
    by_chance = 2 / np.sqrt(12 * rows)
    return (PER_ESTIMATE * abs(estimates) + PER_RANK * max(np.nanmax(np.abs(ranks)) - by_chance, 0)) ** 2


def accuracy_of(window: Sums, labelled: Sums, older: Sums, state: Arrays) -> tuple[float, float, float]:
    """The estimate for the `window` and the ends of its interval. The other two are its and earlier labelled rows.

    Labels correct the estimate by their mean residual. The older ones count for less, the more the stream has moved.
    """
    if not (rows := window.rows):
        return np.nan, np.nan, np.nan
    plain, (bias, doubt) = window.expected, state["bias"]
    mean = min(max(plain + bias, 0), 1)
    smoothed = (mean * rows + 2) / (rows + 4)
    sampling = smoothed * (1 - smoothed) / rows
    estimate = Estimate(mean, doubt + sampling + _moved(plain - float(state["usual"]), window.ranks - 0.5, rows))

    def corrected(known: Sums, variance: float) -> Estimate:
        residual = _bias(known.right - known.expected, known.residual_variance(1), known.rows)
        return estimate.joined(Estimate(plain + residual.mean, residual.variance + variance))

    if older.rows:
        moved = _moved(plain - older.expected, window.ranks - older.ranks, min(rows, older.rows))
        estimate = corrected(older, sampling + moved)
    low, high = rough = np.clip(estimate.mean + Z * np.sqrt(estimate.variance) * np.array([-1, 1]), 0, 1)
    if labelled.rows:
        estimate = corrected(labelled, window.expected_variance / rows)
        low, high = ends = prediction_powered(window, labelled)
        if not is_random_sample(window, labelled):  # then the other rows may be anywhere in the rough range
            mixed = rough + labelled.rows / rows * (ends - rough)
            low, high = min(low, mixed[0]), max(high, mixed[1])
    return min(max(estimate.mean, low), high), low, high


def prediction_powered(window: Sums, labelled: Sums) -> np.ndarray:
    """The ends of a 95% interval that holds however wrong the confidence is.

    The labels' mean is moved by λ times the amount by which the window's confidence exceeds the labelled rows', with λ
    from their regression, as in PPI++ (Angelopoulos et al., 2023). A normal interval fails on a few labels that are
    nearly all right. So this is Clopper and Pearson's, for as many coin flips as would give the same variance.
    """
    count, share, right = labelled.rows, labelled.rows / window.rows, labelled.right
    weight, unexplained = 0.0, labelled.right_variance
    if count > 2 and labelled.expected_variance > 0:
        weight = min(max(labelled.covariance / labelled.expected_variance, 0), 1)
        unexplained = labelled.residual_variance(weight) * (count - 1) / (count - 2) if weight else unexplained
    mean = min(max(right + weight * (window.expected - labelled.expected), 0), 1)
    variance = share * labelled.right_variance + (1 - share) * unexplained
    flips = count * (count * right * (1 - right) + 1) / (count * variance + 1)  # the 1s are those of `_bias`
    heads, tails = mean * flips, (1 - mean) * flips
    low = betaincinv(heads, tails + 1, TAIL) if heads else 0
    return np.array([low, betaincinv(heads + 1, tails, 1 - TAIL) if tails else 1])


def is_random_sample(window: Sums, labelled: Sums) -> bool:
    """False if the labelled rows are plainly older, newer, surer or less sure than the window's."""
    reach = NOT_RANDOM**2 * (1 / labelled.rows - 1 / window.rows)
    return bool(
        (labelled.number - window.number) ** 2 <= reach * window.rows**2 / 12
        and (labelled.expected - window.expected) ** 2 <= reach * window.expected_variance
    )


def margins_of(confidence: np.ndarray, classes: int) -> np.ndarray:
    """A row votes with this weight for its predicted class, and with the rest for all classes alike."""
    return np.clip((classes * confidence - 1) / max(classes - 1, 1), 0, 1)


def unmixing(
    predicted: np.ndarray, confidence: np.ndarray, outcomes: np.ndarray, labels: np.ndarray | None, classes: int
) -> np.ndarray:
    """The inverse of the reference rows' soft confusion matrix, or an empty array if they do not give one."""
    if labels is None:  # an older file tells whether a row was right, which names its class only if there are two
        labels = np.where((outcomes != UNKNOWN) & (classes == 2), predicted ^ (outcomes != RIGHT), UNLABELLED)
    known = (labels != UNLABELLED) & (outcomes != UNKNOWN)
    counts = np.bincount(labels[known], minlength=classes)
    if classes > MOST_CLASSES or not counts.all():
        return np.zeros(0)
    votes = np.zeros((classes, classes))
    np.add.at(votes, (predicted[known], labels[known]), margins_of(confidence[known], classes))
    confusion = _spread(votes / counts)
    return np.linalg.inv(confusion) if np.linalg.matrix_rank(confusion) == classes else np.zeros(0)


def _spread(votes: np.ndarray) -> np.ndarray:
    return votes + (1 - votes.sum(0)) / len(votes)


def prior_of(votes: np.ndarray, inverse: np.ndarray) -> tuple[float, ...]:
    """Black-box shift estimation (Lipton et al., 2018), from each class's mean vote in the window.

    If only the shares of the classes have changed, the mean vote is the confusion matrix times those shares. That
    holds for any model, calibrated or not.
    """
    shares = (inverse @ _spread(votes)).clip(0)
    return tuple((shares / shares.sum()).tolist())
