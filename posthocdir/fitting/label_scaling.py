"""Platt scaling for each label of a multi-label model, shrunk toward that of all labels together.

Each label's slope and offset have a Gaussian prior around the common ones, so a rare label keeps those and a frequent
one finds its own. The prior's widths maximise the marginal likelihood, in Laplace's approximation.
"""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tasks.labels import UNLABELLED

FIXED = 1e-4  # a width that holds its parameter still
SLOPE_WIDTHS, OFFSET_WIDTHS = (FIXED, 0.05, 0.15, 0.4, 1.0), (FIXED, 0.15, 0.4, 1.0, 2.5)
COMMON_WIDTHS = (0.5, 2.0)
OFFSET_COST = 5.0  # nats that offsets must gain, since they part probs > 0.5 from the model's own labels
JUDGED_VALUES = 2**17  # rows × labels that choose the widths
STEPS = 12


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
    """A positive slope and an offset for each column of `logits`, which have their common temperature already."""
    x, plain = logits.double().clamp(-30, 30), torch.tensor([1.0, 0.0], dtype=torch.float64)
    step = math.ceil(x.numel() / JUDGED_VALUES)
    few = x[:, ::step], y[:, ::step]
    common = _fitted(few[0].reshape(-1, 1), few[1].reshape(-1, 1), plain, COMMON_WIDTHS)[0][0]
    priors = [(plain, (slope, FIXED), 0.0) for slope in SLOPE_WIDTHS]
    priors += [(common, widths, OFFSET_COST) for widths in product(SLOPE_WIDTHS, OFFSET_WIDTHS)]
    centre, widths, cost = max(priors, key=lambda prior: _fitted(*few, prior[0], prior[1])[1] - prior[2])
    slopes, offsets = _fitted(x, y, centre, widths)[0].float().T
    return slopes.contiguous(), offsets * bool(cost)
