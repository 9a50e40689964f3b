"""The temperature of a classifier's probabilities (Guo et al., 2017)."""

import math

from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from ..tasks.labels import UNLABELLED

LOG_RANGE = 10  # of ln T, either side of 0
MAX_LOSS = 20.0  # nats; one extreme row that is wrong counts for no more
SPARE_ERRORS = 2.0
TELLING_ROWS = 50  # fewer, with no error among them, are no grounds to sharpen


def softmax_temperature(logits: Tensor, labels: Tensor | None, flattened: Tensor | None = None) -> float:
    """The T for which softmax(logits / T) best predicts `labels`, or 1 if there are none.

    Only errors stop the likelihood from sharpening for ever, and a few are a poor guide. So a T under 1 is raised, at
    most to 1, until the probabilities expect two more errors on these rows. Unlike a pull toward 1, that does not
    depend on the logits' scale. `flattened` is the share of each row's probability that is then spread evenly.
    """
    if labels is None or not (known := labels != UNLABELLED).any():
        return 1.0
    logits, labels = logits[known].double(), labels[known]
    even = logits.new_zeros(len(logits)) if flattened is None else flattened[known].double()
    gaps = logits - logits.amax(1, keepdim=True)
    own = gaps.gather(1, labels[:, None])[:, 0]

    def loss(log_t: float) -> float:
        right = (own / math.exp(log_t) - (gaps / math.exp(log_t)).logsumexp(1)).exp()
        return -float((right * (1 - even) + even / logits.shape[1] + math.exp(-MAX_LOSS)).log().mean())

    def expected_errors(log_t: float) -> float:
        return float((1 - (gaps / math.exp(log_t)).exp().sum(1).reciprocal()).sum())

    if (logits.argmax(1) != labels).any():
        start = min(sorted(range(-LOG_RANGE, LOG_RANGE + 1), key=abs), key=loss)  # the loss has level stretches
        best = minimize_scalar(loss, bounds=(start - 1, start + 1), method="bounded", options={"xatol": 1e-3}).x
    else:
        best = -LOG_RANGE if len(labels) >= TELLING_ROWS else 0
    if best >= 0:
        return math.exp(best)
    wanted = expected_errors(best) + SPARE_ERRORS
    if expected_errors(0) <= wanted:
        return 1.0
    return math.exp(brentq(lambda log_t: expected_errors(log_t) - wanted, best, 0, xtol=1e-3))
