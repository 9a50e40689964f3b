"""The Dirichlet that both students predict, α = prior / K + e · p, and the way between e and mutual information.

It is a weak prior plus e observations. As e falls the mean moves toward uniform and keeps its label. Mutual information
cannot exceed the entropy of the mean, so the prior is what lets a confident mistake be caught.

The mutual information is c / α₀, where each class in doubt beyond the first adds up to 1/2 to c. So an ambiguous row
needs more evidence than a plain one for the same mutual information.
"""

import math

import torch
from scipy.special import digamma
from torch import Tensor

from ..dirichlet.measures import summarise
from ..ood.constants import IN_DOUBT, MAX_LOG_EVIDENCE, PRIOR

LEAST_LOG_INFORMATION = -21.0  # a teacher's samples say nothing finer


def concentration(log_evidence: Tensor, probs: Tensor) -> Tensor:
    return log_evidence.exp() * probs + PRIOR / probs.shape[1]


def plain_doubt(classes: int) -> float:
    """c for a row whose class is certain, where only the prior leaves any doubt."""
    each = PRIOR / classes
    return (classes - 1) * each * (float(digamma(each + 1)) - math.log(each))


def ambiguity(evidence: Tensor, probs: Tensor, plain: float, in_doubt: float = IN_DOUBT) -> Tensor:
    """About a row's c over that of a `plain` one, shaped as `evidence` is."""
    rise = 0.5 / plain - 1 / (probs.shape[1] - 1)  # for each class in doubt, beyond what the prior gave it
    observed = evidence * probs
    count = (observed / (observed + in_doubt)).sum(1, keepdim=True)
    return torch.rsub(count, 1 - rise, alpha=-rise).clamp_min(1)


def log_information(log_evidence: Tensor, probs: Tensor) -> Tensor:
    """The logarithm of the Dirichlet's mutual information, as a column."""
    return summarise(concentration(log_evidence.clamp_max(MAX_LOG_EVIDENCE), probs), has_prior=True)["epistemic"].log()[
        :, None
    ]


def matching_log_evidence(probs: Tensor, information: Tensor) -> Tensor:
    """The ln e at which the Dirichlet around `probs` has the given mutual information, by bisection."""
    low = torch.full_like(information, -3.0)
    high = torch.full_like(information, -1 - LEAST_LOG_INFORMATION)
    for _ in range(11):
        middle = (low + high) / 2
        diffuse = log_information(middle, probs).exp() > information
        low, high = torch.where(diffuse, middle, low), torch.where(diffuse, high, middle)
    return (low + high) / 2
