"""How far a student's uncertainties are from its teacher's."""

from collections.abc import Iterable

import torch
from scipy.stats import spearmanr
from torch import Tensor

from ..dirichlet.bounds import error_bounds, estimate_divergence, samples_needed
from ..dirichlet.measures import summarise, summarise_samples
from ..results import Fidelity, Gap

MEASURES = ("total", "aleatoric", "epistemic")


def measure_fidelity(answers: Iterable[tuple[Tensor, Tensor]]) -> Fidelity:
    """From pairs of the student's α and the teacher's sampled logits."""
    parts = []
    note = "No row meets the bounds' condition: the Dirichlet is too far from the teacher's samples."
    for alpha, logits in answers:
        student, teacher = summarise(alpha), summarise_samples(logits)
        _, samples, classes = logits.shape
        divergence = torch.full((len(alpha),), torch.inf)
        if samples >= samples_needed(classes):
            divergence = estimate_divergence(logits.double().log_softmax(2), alpha)
        else:
            note = f"No bounds: the divergence needs {samples_needed(classes)} teacher samples, not {samples}."
        bounds, holds = error_bounds(divergence, student["probs"], teacher["probs"])
        same = student["probs"].argmax(1) == teacher["probs"].argmax(1)
        values = [torch.stack([side[name].double() for name in MEASURES], 1) for side in (student, teacher, bounds)]
        parts.append((*values, holds, same))
    ours, theirs, bound, holds, same = map(torch.cat, zip(*parts, strict=True))

    def gap(a: Tensor, b: Tensor, limit: Tensor) -> Gap:
        varies, error = a.min() < a.max() and b.min() < b.max(), (a - b).abs()
        bounded = (float(limit[holds].mean()), float(error[holds].mean())) if holds.any() else (None, None)
        return Gap(float(error.mean()), float(spearmanr(a, b).statistic) if varies else None, *bounded)

    total, aleatoric, epistemic = map(gap, ours.T, theirs.T, bound.T)
    shares = float(same.double().mean()), float(holds.double().mean())
    return Fidelity(total, aleatoric, epistemic, *shares, note="" if holds.any() else note)
