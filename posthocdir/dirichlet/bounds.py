"""Wang and Ji's bounds on a student's error in each uncertainty (Eq. 14), and the divergence that they need."""

import math

import torch
from torch import Tensor

from .losses import log_beta


def samples_needed(classes: int) -> int:
    """The fewest teacher samples from which `estimate_divergence` is worth having."""
    return 4 * classes


def estimate_divergence(log_probs: Tensor, alpha: Tensor) -> Tensor:
    """KL(teacher ‖ Dir(α)) in nats, from samples shaped (rows, samples, classes). Infinite if they are degenerate.

    The teacher's entropy is taken to be that of a Gaussian over its log-ratios ln(λ_k / λ_K), as it is for a Laplace
    teacher. Any other teacher has less, so its divergence is understated.
    """
    log_probs, alpha = log_probs.double(), alpha.double()
    ratios = log_probs[..., :-1] - log_probs[..., -1:]
    ratios = ratios - ratios.mean(1, keepdim=True)
    sign, log_det = torch.linalg.slogdet(ratios.mT @ ratios / (ratios.shape[1] - 1))
    entropy = (ratios.shape[2] * math.log(2 * math.pi * math.e) + torch.where(sign > 0, log_det, -math.inf)) / 2
    return (log_beta(alpha) - (alpha * log_probs.mean(1)).sum(1) - entropy).clamp_min(0)


def error_bounds(divergence: Tensor, probs: Tensor, teacher_probs: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Eq. 14 for each row, and whether its condition (Eq. 55) holds there.

    The paper's √(2 ln 2 · d) takes d in bits. With d in nats it is √(2d).
    """
    classes, distance = probs.shape[-1], (2 * divergence).sqrt()
    total, aleatoric = -torch.xlogy(distance, distance / classes), math.log(classes) * distance
    holds = ((probs - teacher_probs).abs().sum(-1) <= 0.5) & (distance <= classes / math.e)
    return {"total": total, "aleatoric": aleatoric, "epistemic": total + aleatoric}, holds
