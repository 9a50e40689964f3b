"""Scaling logits to fit held-out labels: one temperature (Guo et al., 2017), or Platt scaling for each label."""

import math
from itertools import product

import torch
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from ..tasks.labels import UNLABELLED

LOG_RANGE = 10  # of ln T, either side of 0
MAX_LOSS = 20.0  # nats; one extreme row that is wrong counts for no more
SPARE_ERRORS = 2.0
TELLING_ROWS = 50  # fewer, with no error among them, are no grounds to sharpen

# Platt scaling
FIXED = 1e-4  # a width that holds its parameter still
SLOPE_WIDTHS, OFFSET_WIDTHS = (FIXED, 0.05, 0.15, 0.4, 1.0), (FIXED, 0.15, 0.4, 1.0, 2.5)
COMMON_WIDTHS = (0.5, 2.0)
OFFSET_COST = 5.0  # nats that offsets must gain, since they part probs > 0.5 from the model's own labels
JUDGED_VALUES = 2**17  # rows × labels that choose the widths
STEPS = 12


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


def _fitted(x: Tensor, y: Tensor, centre: Tensor, widths: tuple[float, float]) -> tuple[Tensor, float]:
    """Each column's slope and offset, shaped (labels, 2), by damped Newton steps; and the log marginal likelihood."""
    known, truth = (y != UNLABELLED).double(), (y == 1).double()
    precision, theta = torch.tensor(widths, dtype=torch.float64) ** -2, centre.repeat(x.shape[1], 1)
    for _ in range(STEPS):
        p = (theta[:, 0] * x + theta[:, 1]).sigmoid()
        residual, weight = known * (p - truth), known * p * (1 - p)
        gradient = torch.stack([(residual * x).sum(0), residual.sum(0)], 1) + precision * (theta - centre)
        moments = torch.stack([(weight * x**power).sum(0) for power in (2, 1, 1, 0)], 1)
        hessian = moments.view(-1, 2, 2) + precision.diag()
        step = torch.linalg.solve(hessian, gradient)
        theta -= step / (step.abs() / torch.stack([theta[:, 0] / 2, theta[:, 0] * 0 + 1], 1)).amax(1, True).clamp_min(1)
        if step.abs().max() < 1e-3:
            break
    loss = F.binary_cross_entropy_with_logits(theta[:, 0] * x + theta[:, 1], truth, known, reduction="sum")
    occam = (hessian.logdet() - precision.log().sum()).sum() + (precision * (theta - centre).square()).sum()
    return theta, -float(loss + occam / 2)


def label_scaling(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A positive slope and an offset for each column of `logits`, which have their common temperature already.

    Each label's two have a Gaussian prior around the common ones, so a rare label keeps those and a frequent one finds
    its own. The prior's widths maximise the marginal likelihood, in Laplace's approximation.
    """
    x, plain = logits.double().clamp(-30, 30), torch.tensor([1.0, 0.0], dtype=torch.float64)
    step = math.ceil(x.numel() / JUDGED_VALUES)
    few = x[:, ::step], y[:, ::step]
    common = _fitted(few[0].reshape(-1, 1), few[1].reshape(-1, 1), plain, COMMON_WIDTHS)[0][0]
    priors = [(plain, (slope, FIXED), 0.0) for slope in SLOPE_WIDTHS]
    priors += [(common, widths, OFFSET_COST) for widths in product(SLOPE_WIDTHS, OFFSET_WIDTHS)]
    centre, widths, cost = max(priors, key=lambda prior: _fitted(*few, prior[0], prior[1])[1] - prior[2])
    slopes, offsets = _fitted(x, y, centre, widths)[0].float().T
    return slopes.contiguous(), offsets * bool(cost)
