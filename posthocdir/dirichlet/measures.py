"""Uncertainty of a Dirichlet, or of samples from any distribution over class probabilities. All in nats.

The textbook mutual information subtracts two nearly equal entropies. With h(x) = x (ψ(x + 1) − ln x), which rises
from 0 to 1/2, it is (Σ h(α_k) − h(α₀)) / α₀. Here h comes from a series, so float32 is enough and ONNX can run it.
"""

import math

import torch
from torch import Tensor

from ..runtime.precision import like, wide

SHIFT = 6.0  # the asymptotic series is accurate from here up
TINY = 1e-37


def entropy(probs: Tensor, axis: int = -1) -> Tensor:
    """−Σ p ln p."""
    return -(probs * probs.clamp_min(TINY).log()).sum(axis)


def total_uncertainty(alpha: Tensor) -> Tensor:
    """Entropy of the mean, H[α / α₀].

    Returns
    -------
    Tensor
        In nats, shaped as `alpha` without its last axis.
    """
    return entropy(alpha / alpha.sum(-1, keepdim=True))


def _h_deficit(x: Tensor) -> Tensor:
    """1/2 − h(x), for x ≥ SHIFT."""
    r = x.reciprocal()
    r2 = r * r
    return r * (1 / 12 - r2 * (1 / 120 - r2 * (1 / 252 - r2 / 240)))


def _h(x: Tensor) -> Tensor:
    small = x.clamp(TINY, SHIFT)
    up = small + SHIFT
    # ψ(x + 1) = ψ(x + 7) − Σ_{j=1..6} 1 / (x + j); terms j and 7 − j share a numerator
    q = small * (small + 7)
    steps = (2 * small + 7) * (1 / (q + 6) + 1 / (q + 10) + 1 / (q + 12))
    low = small * ((up / small).log() + (0.5 - _h_deficit(up)) / up - steps)
    return torch.where(x < SHIFT, low, 0.5 - _h_deficit(x.clamp_min(SHIFT)))


def _h_slope(x: Tensor) -> Tensor:
    """h′(x) = ψ(x + 1) − ln x + x ψ′(x + 1) − 1, by the same recurrence."""
    small = x.clamp(TINY, SHIFT)
    up = torch.where(x < SHIFT, small + SHIFT, x)
    r2 = up.reciprocal().square()
    high = r2 * (1 / 12 - r2 * (1 / 40 - r2 * (5 / 252 - r2 * 7 / 240)))
    # h(x) = (x / u) h(u) + x ln(u / x) − Σ x / (x + j), with u = x + SHIFT
    steps = sum(j / (small + j).square() for j in range(1, 7))
    low = SHIFT * r2 * (0.5 - _h_deficit(up)) + small / up * high + (up / small).log() - SHIFT / up - steps
    return torch.where(x < SHIFT, low, high)


def epistemic_uncertainty(alpha: Tensor) -> Tensor:
    """Mutual information between the label and the class probabilities. It is never negative.

    Returns
    -------
    Tensor
        In nats, shaped as `alpha` without its last axis.

    Examples
    --------
    >>> round(epistemic_uncertainty(torch.ones(2)).item(), 4)  # ln 2 − 1/2
    0.1931
    """
    top, index = alpha.max(-1, keepdim=True)
    others = torch.arange(alpha.shape[-1], device=alpha.device) != index
    rest = (alpha * others).sum(-1, keepdim=True)
    # h(α₀) − h(α_top) cancels when the rest is small, so integrate h′ by Simpson's rule there
    nodes = torch.cat([top, top + rest / 2, top + rest], -1)
    start, middle, end = _h_slope(nodes).unbind(-1)
    h_top, _, h_all = _h(nodes).unbind(-1)
    top, rest = top[..., 0], rest[..., 0]
    rise = torch.where(rest < 0.2 * top, rest * (start + 4 * middle + end) / 6, h_all - h_top)
    return (((_h(alpha) * others).sum(-1) - rise) / (top + rest)).clamp_min(0)


def aleatoric_uncertainty(alpha: Tensor) -> Tensor:
    """Expected entropy, E[H[λ]] = total − epistemic.

    Returns
    -------
    Tensor
        In nats, shaped as `alpha` without its last axis.
    """
    return (total_uncertainty(alpha) - epistemic_uncertainty(alpha)).clamp_min(0)


def differential_entropy(alpha: Tensor) -> Tensor:
    """ln B(α) + (α₀ − K) ψ(α₀) − Σ (α_k − 1) ψ(α_k), arranged so that large α does not cancel.

    Returns
    -------
    Tensor
        In nats, shaped as `alpha` without its last axis.
    """

    def g(x: Tensor, offset: int) -> Tensor:  # ln Γ(x) − (x − offset) ψ(x) + x
        r = x.reciprocal()
        series = (offset - 0.5) * x.log() + 0.5 * math.log(2 * math.pi * math.e) + r * (1 / 6 - offset / 2)
        return torch.where(x > 1e4, series - offset * r * r / 12, x.lgamma() - (x - offset) * x.digamma() + x)

    a = wide(alpha)
    return like(g(a, 1).sum(-1) - g(a.sum(-1), alpha.shape[-1]), alpha)


def epistemic_with_prior(alpha: Tensor) -> Tensor:
    """`epistemic_uncertainty` in a tenth of the operations, for α whose smaller entries sum to 0.01 or more.

    There h(α₀) − h(α_top) needs no care. With v = x + 5/2, ψ(x + 1) = ψ(v + 1/2) − 1 / (x + 1) − 1 / (x + 2), and three
    terms of the series for ψ(v + 1/2) − ln v are enough. ONNX has no log1p, so x ln(v / x) is taken as
    2.5 ln u / (u − 1) with u = v / x, in which the rounding of u cancels.
    """
    precision = alpha.sum(-1)
    x = torch.cat([alpha, precision[..., None]], -1).clamp(TINY, 1e5)  # h has levelled off
    u, r = (v := x + 2.5) / x, v.reciprocal().square()
    series = r * (1 / 24 + r * (31 / 8064 * r - 7 / 960))
    h = 2.5 * u.log() / (u - 1) + x * (series - (x + 1).reciprocal() - (x + 2).reciprocal())
    return (h.sum(-1) - 2 * h[..., -1]) / precision


def summarise(alpha: Tensor, has_prior: bool = False) -> dict[str, Tensor]:
    """The fields of `Uncertainty` that a Dirichlet defines, scored by mutual information."""
    epistemic = epistemic_with_prior(alpha) if has_prior else epistemic_uncertainty(alpha)
    return {"alpha": alpha, **decomposition(alpha / alpha.sum(-1)[..., None], epistemic)}


def summarise_samples(logits: Tensor) -> dict[str, Tensor]:
    """The same for logits shaped (rows, samples, classes).

    Mutual information is the mean KL from each sample to their average, summed as terms that are each at least
    zero, p (ln p − ln m) − p + m, so that confident rows keep their order.
    """
    classes, samples = -1, -2
    if logits.shape[classes] < logits.shape[samples]:  # kernels are slow along a short last axis
        logits, classes, samples = logits.transpose(-1, -2).contiguous(), samples, classes
    log_p = logits.log_softmax(classes)
    log_mean = log_p.logsumexp(samples, keepdim=True) - math.log(logits.shape[samples])
    gap, mean = (log_p - log_mean).clamp_min(-80), log_mean.exp().squeeze(samples)
    terms = torch.where(gap.abs() < 0.01, gap.square() * (0.5 + gap / 3), gap.exp() * (gap - 1) + 1)
    return decomposition(mean, (mean * terms.mean(samples)).sum(-1))


def decomposition(probs: Tensor, epistemic: Tensor) -> dict[str, Tensor]:
    """Split the entropy of `probs`, given its epistemic part, which is also the score."""
    total = torch.maximum(entropy(probs), epistemic)
    return {"probs": probs, "total": total, "aleatoric": total - epistemic, "epistemic": epistemic, "score": epistemic}
