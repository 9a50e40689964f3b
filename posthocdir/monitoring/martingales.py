"""Conformal test martingales (Vovk et al., 2003): p-values from ranks, and bets against their being uniform.

Each new row's rank among all rows before it is exactly uniform, and independent of the past. Ranks against a fixed
sample would not be: its luck would count as evidence again at every row, and raise an alarm in the end. So each row
joins the sample. Bounded memory comes from bins whose edges are order statistics of the n reference rows. The n + 1
gaps between those have Dirichlet(1, …, 1) probabilities, so new rows fill the bins as a Pólya urn that starts with one
ball a gap.

Every bet is a density on [0, 1], so its expected return is 1 while nothing has changed. One unit of wealth is shared
among the signals, both directions, several bets and every row at which a change could start. By Ville's inequality the
total ever reaches 1 / α with probability at most α.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

TAIL = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075)
LEVELS = np.r_[TAIL, np.arange(2, 19) / 20, 1 - np.flip(TAIL)]
DITHER = 3e-3  # of a value's size: far over the rounding that differs from batch to batch

DIRECTIONS = ("up", "down")
# A bet (k, ε) is 1 − ε + ε k (1 − p)^(k − 1): a share ε of the rows has moved into about the top 1 / k
SHARPNESS, SHARES = np.array([(2, 0.12), (2, 0.3), (2, 0.8), (5, 0.08), (5, 0.25), (5, 0.8), (20, 0.06), (100, 0.03)]).T
FROM_THE_START = 0.5  # the share of wealth that bets from the first row
PATIENCE = 100  # the rest waits past row s with probability ln c / ln(s + c), so a late start costs about ln s nats
MOST_WEALTH = 1e50  # giving wealth up never harms the guarantee
MOST_ROWS = 100  # at a time, which keeps the products within float64


def dithered(values: np.ndarray, floors: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """With ties broken at random, so that neither they nor rounding can pass for a change."""
    return values + DITHER * (np.abs(values) + floors) * (2 * uniform - 1)


def open_urns(reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows by signals: the edges, shaped (signals, bins − 1), and each bin's number of gaps."""
    count = len(reference)
    ranks = np.unique(np.round(LEVELS * (count + 1)).clip(1, count).astype(int))
    return np.sort(reference, 0)[ranks - 1].T, np.diff(np.r_[0, ranks, count + 1]).astype(np.float64)


def bins_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """One-hot, shaped (rows, signals, bins). A NaN, which stands for a signal not seen, is in none."""
    index = np.where(np.isnan(values), -1, (values[:, :, None] > edges).sum(2))
    return index[:, :, None] == np.arange(edges.shape[1] + 1)


def upper_p_values(bins: np.ndarray, counts: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Small for high values, given the urns' `counts` before these rows."""
    before = counts + bins.cumsum(0) - bins
    above = np.where(bins.cumsum(2) > bins, before, 0).sum(2)
    return (above + uniform * np.where(bins, before, 0).sum(2)) / before.sum(2)


def class_p_values(predicted: np.ndarray, counts: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """The conformal p-value of being predicted as each class, shaped (rows, classes). Small for the row's own."""
    member = predicted[:, None] == np.arange(len(counts))
    members, rows = counts + member.cumsum(0), counts.sum() + np.arange(1, len(predicted) + 1)[:, None]
    return np.where(member, uniform * members, members + uniform * (rows - members)) / rows


def signal_returns(p: np.ndarray) -> np.ndarray:
    """From upper p-values shaped (rows, signals) to (rows, signals, directions, bets)."""
    return 1 - SHARES + SHARES * SHARPNESS * np.stack([1 - p, p], 2)[..., None] ** (SHARPNESS - 1)


def class_returns(p: np.ndarray) -> np.ndarray:
    """The same for classes: that one with an even share of the rows, or an eighth of it, has grown or shrunk."""
    usual = np.array([1, 1, 1 / 8, 1 / 8]) / p.shape[1]
    change = np.array([[0.3, 0.9, 1, 4], [-0.3, -0.85, -0.5, -0.85]])
    return np.where(p[:, :, None, None] < usual, 1 + change, 1 - change * usual / (1 - usual))


def stakes(signals: int, classes: int) -> np.ndarray:
    """Shaped (signals + classes, directions). A rise of the score, the first signal, is the likeliest change."""
    shares = np.repeat([0.4 / (signals - 1), 0.2 / classes], [signals, classes])[:, None] * [0.5, 0.5]
    shares[0] = 0.35, 0.05
    return shares


def waiting(rows: np.ndarray) -> np.ndarray:
    """The wealth that has not started to bet after so many rows."""
    return np.where(rows > 0, (1 - FROM_THE_START) * np.log(PATIENCE) / np.log(rows + PATIENCE), 1)


class Bets(NamedTuple):
    """Each is shaped (channels, directions, bets)."""

    wealth: np.ndarray  # of all starts so far, for a unit stake
    best: np.ndarray  # the return of the best start
    start: np.ndarray  # that row


class Round(NamedTuple):
    """What became of some bets over a few rows."""

    wealth: np.ndarray  # (rows, channels, directions, bets)
    growth: np.ndarray  # the product of the returns so far, with a first row of ones
    before: Bets
    first_row: int

    def bets(self, row: int = -1) -> Bets:
        """As they stand after `row`."""
        growth = self.growth[: row % len(self.wealth) + 2]
        restart = growth[:-1].argmin(0)
        fresh = 1 / np.take_along_axis(growth, restart[None], 0)[0]
        best = growth[-1] * np.maximum(fresh, self.before.best)
        start = np.where(fresh > self.before.best, self.first_row + restart, self.before.start)
        return Bets(self.wealth[row], best, start)

    def likeliest_start(self, row: int, channel: int, direction: int) -> int:
        bets = self.bets(row)
        return int(bets.start[channel, direction, bets.best[channel, direction].argmax()])


def play(bets: Bets, returns: np.ndarray, first_row: int) -> Round:
    """W_t = (W_(t−1) + the wealth that starts at t) · the return at t, up to the next multiple of `MOST_ROWS`."""
    if not first_row % MOST_ROWS:
        bets = Bets(np.minimum(bets.wealth, MOST_WEALTH), np.minimum(bets.best, MOST_WEALTH), bets.start)
    growth = np.concatenate([np.ones_like(returns[:1]), returns]).cumprod(0)
    starting = -np.diff(waiting(first_row + np.arange(len(returns) + 1)))[:, None, None, None]
    return Round(growth[1:] * (bets.wealth + (starting / growth[:-1]).cumsum(0)), growth, bets, first_row)


def dated(ranks: np.ndarray, first_row: int) -> int:
    """The median of the posterior on where a rise began, from the `ranks` of the rows up to its detection.

    The best bet's own start is a poor estimate: a cautious bet loses so little on ordinary rows that one lucky row,
    long before the change, draws its start there. This averages over bold and cautious forms of the change instead.
    """
    sharpness, shares = np.unique(SHARPNESS)[:, None], np.array([0.03, 0.1, 0.3, 0.6, 0.9, 0.99])
    ratios = np.nan_to_num(np.log(1 - shares + shares * sharpness * ranks[:, None, None] ** (sharpness - 1)))
    prior = -np.diff(waiting(first_row + np.arange(len(ranks) + 1)))
    posterior = softmax(logsumexp(ratios[::-1].cumsum(0)[::-1], (1, 2)) + np.log(prior))
    return first_row + int(np.searchsorted(posterior.cumsum(), 0.5))
