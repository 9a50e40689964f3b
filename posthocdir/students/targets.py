"""What a student is taught: a teacher's samples on each row, reduced to a few numbers, and the losses on them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.losses import (
    NARROW,
    gaussian_expected_log_probs,
    kl_divergence,
    negative_log_likelihood,
    proxy_concentration,
)
from ..dirichlet.measures import summarise_samples
from ..inference.sampling import own_predictor, query
from ..models.activations import Activations
from ..models.network import Network
from ..ood.constants import MAX_LOG_EVIDENCE, PRIOR
from ..runtime.precision import like, wide
from ..teachers.laplace.kronecker import KroneckerHead

LOSSES = ("mutual_information", "likelihood", "reverse_kl")
EXPECTATIONS = ("auto", "closed_form", "sampled")


@torch.no_grad()
def lesson(
    teacher: Any, network: Network, batch: Batch, seen: Activations | None, loss: str, expectation: str = "auto"
) -> dict[str, Tensor]:
    """The teacher's "mean" probabilities on each row, and the "target" of `loss`."""
    predictor: Any = own_predictor(teacher)
    head: Any = None if predictor is None else predictor.head
    gaussian = isinstance(head, KroneckerHead) and predictor.network is network
    gaussian &= loss == "likelihood" and expectation != "sampled"
    if gaussian and seen is None:
        seen = network.observe([batch])
    means: list[Tensor] = []
    targets = []
    for logits in query(teacher, network, batch, seen):
        done, outputs = sum(map(len, means)), summarise_samples(logits)
        means.append(outputs["probs"])
        if loss == "mutual_information":
            targets.append(outputs["epistemic"][:, None])
        elif loss == "reverse_kl":
            proxy = proxy_concentration(logits.double().log_softmax(2))
            targets.append((proxy / (proxy.sum(1, keepdim=True) / 1e6).clamp_min(1)).float())
        elif gaussian and seen is not None and head is not None:
            part = seen.take(slice(done, done + len(logits)))
            trace = torch.cat([head.softmax_trace(chunk).cpu() for chunk in part.chunks(network.device)])
            widest = math.inf if expectation == "closed_form" else NARROW
            targets.append(gaussian_expected_log_probs(logits.double(), part.logits.double(), trace, widest).float())
        elif expectation == "closed_form":
            targets.append(
                gaussian_expected_log_probs(logits.double(), logits.double().mean(1), None, math.inf).float()
            )
        else:
            targets.append(logits.double().log_softmax(2).mean(1).float())
    return {"mean": torch.cat(means), "target": torch.cat(targets)}


def regulariser(loss: str, logits: Tensor, log_evidence: Tensor, target: Tensor, prior: bool = True) -> Tensor:
    """How far each row's Dirichlet is from the teacher. For "mutual_information", `target` is the matching ln e."""
    if loss == "mutual_information":
        return F.smooth_l1_loss(log_evidence, target, reduction="none")[:, 0]
    evidence = (wide(log_evidence.clamp_max(MAX_LOG_EVIDENCE)) + wide(logits).log_softmax(1)).exp()
    floor = PRIOR / logits.shape[1] if prior else 1e-8
    if loss == "likelihood":
        return like(negative_log_likelihood(evidence + floor, target), logits)
    return like(kl_divergence(evidence + 1, target + 1), logits)  # Ryabinin et al. add one to both sides
