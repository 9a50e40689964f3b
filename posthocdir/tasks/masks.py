"""Classes that are not on offer for a row, which a model marks with −∞ or a huge negative logit."""

import torch
from torch import Tensor

FILL = -9e3  # no fill in common use is higher: BERT's is −10,000
MASKED = -1e8  # what every such logit becomes. It has no probability at any temperature, and sums of it stay finite


def _may_be_masked(logits: Tensor) -> bool:
    """Only the CPU is asked. An accelerator would have to wait for the answer, and an export cannot branch."""
    if torch.compiler.is_compiling() or not logits.is_cpu:
        return True
    try:
        return not logits.detach().numpy().min() > FILL
    except (RuntimeError, TypeError, ValueError):  # under `vmap` there are no values to see
        return True


def with_masks(logits: Tensor) -> Tensor:
    """With `MASKED` for each fill. A huge input gives huge logits of both signs, and those are no fills."""
    if not _may_be_masked(logits):
        return logits
    return logits.masked_fill(logits < (-100 * logits.amax(1, keepdim=True).abs()).clamp_max(FILL), MASKED)


def on_offer(logits: Tensor) -> Tensor | None:
    """False where a logit is `MASKED`, or a mean of such, and so true for NaN. None if there is no need to look."""
    return ~((logits - MASKED).abs() <= 1e3) if _may_be_masked(logits) else None


def mean_logit(logits: Tensor) -> Tensor:
    """Over the classes on offer, which lie on the second axis and keep it."""
    if (offered := on_offer(logits)) is None:
        return logits.mean(1, keepdim=True)
    return logits.where(offered, 0).sum(1, keepdim=True) / offered.sum(1, keepdim=True).clamp_min(1)


def centred(logits: Tensor) -> Tensor:
    """Less their mean, which a softmax ignores, and with 0 for a class that is not on offer."""
    offsets, offered = logits - mean_logit(logits), on_offer(logits)
    return offsets if offered is None else offsets.where(offered, 0)
