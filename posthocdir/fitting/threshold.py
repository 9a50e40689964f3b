"""The `is_ood` threshold."""

import math
import warnings

import numpy as np
import torch
from torch import nn

from ..evaluation.conformal import conformal_quantile
from ..models.network import Network

TIE = 1e-4  # copies of the row that sets the threshold must not flip with rounding
TF32_TIE = 2e-2  # the same where convolutions keep ten bits, which moves a score by up to 1.5%
FEWEST_ROWS = 7
MEMORISED_ROWS = 40  # on fewer training rows than this, the rate aimed at is lower in proportion


def tie_margin(network: Network, device: torch.device | None = None) -> float:
    """The relative margin of a threshold. By default cuDNN runs convolutions in TF32, whatever products do."""
    on_cuda = (device or network.device).type == "cuda"
    convolves = on_cuda and any(isinstance(part, nn.modules.conv._ConvNd) for part in network.modules())
    return TF32_TIE if convolves and torch.backends.cudnn.conv.fp32_precision == "tf32" else TIE  # type: ignore[attr-defined]


def alarm_threshold(
    scores: np.ndarray, rate: float, trained_on: bool = False, tie: float = TIE, units: np.ndarray | None = None
) -> float:
    """The score that a new row from the same source exceeds with probability at most `rate`.

    This is the ⌈(n + 1)(1 − rate)⌉-th smallest score. Where n is too small to have one, a tail extends the largest.
    Rows that the model was `trained_on` look too familiar, the more so the fewer they are, so they aim lower.
    Rows that share one of `units` count as one.
    """
    if units is not None and (count := len(np.unique(units))) < len(units):
        top = float(conformal_quantile(scores, 1 - rate, units) if (count + 1) * rate >= 1 else scores.max())
        return max(top + tie * abs(top), alarm_threshold(scores, rate, trained_on, tie))
    scores = np.sort(scores.astype(np.float64))
    aim = rate * min(len(scores) / MEMORISED_ROWS, 1) if trained_on else rate
    rank = math.ceil((len(scores) + 1) * (1 - aim) - 1e-9)
    if rank <= len(scores):
        return float(scores[rank - 1] + tie * abs(scores[rank - 1]))
    if len(scores) < FEWEST_ROWS:
        warnings.warn(
            f"Only {len(scores)} held-out row{'s' * (len(scores) > 1)} set the is_ood threshold, so its false alarm "
            f"rate is a guess. A rate of {rate:g} needs {math.ceil(1 / rate - 1)}. Pass more validation= rows.",
            stacklevel=2,
        )
    top = _extended(scores, aim)
    if scores[0] > 0:  # such scores may span orders of magnitude. A tail on their logarithm alone flags far too few
        top = top ** (2 / 3) * math.exp(min(_extended(np.log(scores), aim), 80) / 3)
    return float(top + tie * abs(top))


def _extended(scores: np.ndarray, rate: float) -> float:
    """The value that a new score exceeds with probability `rate`, if the upper half have an exponential tail.

    With k scores over u, by s in all, a new one exceeds u + t s with probability (k + 1) / (n + 1) · (1 + t)^−k. That
    allows for not knowing the tail's scale, which matters most when the rows are few.
    """
    count = min(max(len(scores) // 2, 2), len(scores) - 1)
    if not count:
        return float(scores[0] + abs(scores[0]) / 2)
    start = scores[-count - 1]
    reach = ((count + 1) / (len(scores) + 1) / rate) ** (1 / count) - 1
    return float(max(start + reach * (scores[-count:] - start).sum(), scores[-1]))
