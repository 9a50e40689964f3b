"""Uncertainty of a Dirichlet, or of samples from any distribution over class probabilities. All in nats.

The textbook mutual information subtracts two nearly equal entropies. With h(x) = x (ψ(x + 1) − ln x), which rises
from 0 to 1/2, it is (Σ h(α_k) − h(α₀)) / α₀. Here h needs no digamma, so float32 is enough and ONNX can run it.
"""

import math

import torch
from torch import Tensor

from ..runtime.precision import like, wide

TINY = 1e-37
LEVELLED = 1e5  # h is within 1e-6 of its limit from here up
NARROWEST = 0.02  # share of x, over which float32 can still tell how much h rises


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


def _h(x: Tensor) -> Tensor:
    """x ln(1 + g / x), with a continued fraction fitted to g = exp ψ(x + 1) − x. It is within 1.2e-5 of h, relatively.

    ONNX has no log1p, so this is taken as g ln u / (u − 1) with u = 1 + g / x, in which the rounding of u cancels.
    """
    x = x.clamp(TINY, LEVELLED)
    t = x + 1.17872183
    g = torch.rsub(torch.add(t, t.reciprocal(), alpha=0.22540194).sub_(0.69174201).reciprocal(), 0.5, alpha=-1 / 24)
    u = (g / x).add_(1)
    return g * u.log() / (u - 1)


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
    # h(α₀) − h(α_top) cancels when the rest is small, so there it is read off the slope over a wider stretch
    width = torch.maximum(rest, NARROWEST * top)
    start = top - (width - rest) / 2
    rise = (_h(start + width) - _h(start)) * (rest / width)
    return (((_h(alpha) * others).sum(-1, keepdim=True) - rise) / (top + rest)).clamp_min(0)[..., 0]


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


def summarise(alpha: Tensor, has_prior: bool = False) -> dict[str, Tensor]:
    """The fields of `Uncertainty` that a Dirichlet defines, with the classes on the second axis.

    If α `has_prior`, so that its smaller entries sum to 0.01 or more, nothing cancels and fewer operations serve.
    """
    precision = alpha.sum(1, keepdim=True)
    probs = alpha / precision
    if not has_prior:
        return {"alpha": alpha, **decomposition(probs, epistemic_uncertainty(alpha.movedim(1, -1)), entropy(probs, 1))}
    h = _h(torch.cat([alpha, precision], 1))
    epistemic = torch.sub(h.sum(1), h[:, -1], alpha=2) / precision[:, 0]
    return {"alpha": alpha, **decomposition(probs, epistemic, -(probs * probs.log()).sum(1))}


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


def decomposition(probs: Tensor, epistemic: Tensor, total: Tensor | None = None) -> dict[str, Tensor]:
    """Split the entropy of `probs`, which is `total` if that is known, given its epistemic part, the score."""
    total = torch.maximum(entropy(probs) if total is None else total, epistemic)
    return {"probs": probs, "total": total, "aleatoric": total - epistemic, "epistemic": epistemic, "score": epistemic}
