"""The Dirichlet that both students predict: α = 0.3 / K + e · softmax(logits / T).

A weak prior plus e observations. As e falls the mean moves toward uniform and keeps its label. Mutual information
cannot exceed the entropy of the mean, so the prior is what lets a confident mistake be caught.
"""

import math

import torch
from torch import Tensor, nn

from ..adapters.network import Observation
from ..dirichlet.measures import summarise
from ..job import Job
from ..parts import Part
from ..readout import Outputs
from ..training import fit_temperature
from .discount import CAUSES, Discount, fit_discount
from .support import fit_support

PRIOR = 0.3
FLOOR = 3.0  # the held-out 5th percentile of ln e is raised to this
KNEE = 1.0  # ln e is compressed logarithmically below this
MAX_LOG_EVIDENCE = 27.0
RARE_SHARE = 0.5  # of an even share of the rows


def concentration(log_evidence: Tensor, probs: Tensor) -> Tensor:
    return log_evidence.exp() * probs + PRIOR / probs.shape[-1]


class DirichletHead(Part):
    student: nn.Module  # from an Observation to logits and the ln e that imitates the teacher, shaped (rows, 1)
    discount: Discount | None
    levels: Tensor  # (classes, 1): added to ln e, by predicted class
    temperature: float

    def causes(self, seen: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the predicted class, and the log evidence lost to each cause."""
        logits, log_evidence = self.student(seen)
        top, label = logits.max(1)
        discount = self.discount
        if discount is None:
            return logits, label, -log_evidence
        return logits, label, discount(seen, label, (top - logits.mean(1))[:, None], log_evidence)

    def log_evidence(self, label: Tensor, causes: Tensor) -> Tensor:
        raw = self.levels.index_select(0, label) - causes.sum(1, keepdim=True)
        return raw.clamp(KNEE, MAX_LOG_EVIDENCE) - (KNEE - raw).relu().log1p()

    def forward(self, seen: Observation) -> Outputs:
        logits, label, causes = self.causes(seen)
        alpha = concentration(self.log_evidence(label, causes), (logits / self.temperature).softmax(1))
        return {"label": label, **summarise(alpha, has_prior=True)}

    def explain(self, seen: Observation) -> dict[str, Tensor]:
        return dict(zip(CAUSES, self.causes(seen)[2].unbind(1), strict=False))

    def imitation(self, seen: Observation) -> Tensor:
        """α as it was distilled, before the discount, the floor and the temperature."""
        logits, log_evidence = self.student(seen)
        return concentration(log_evidence.clamp_max(MAX_LOG_EVIDENCE), logits.softmax(1))


@torch.no_grad()
def fit_dirichlet_head(student: nn.Module, job: Job, support: bool, false_alarm_rate: float) -> DirichletHead:
    """Set the discount, the level of evidence and the temperature on the job's held-out rows."""
    held, classes = job.held_seen, job.network.n_classes
    logits, learnt = student.cpu()(held)
    discount = None
    if support:
        largest = float(job.summary.sample.scale.max())
        discount = fit_discount(fit_support(job.network, job.summary), held._replace(logits=logits), learnt, largest)
    head = DirichletHead(student=student, discount=discount, levels=torch.zeros(classes, 1), temperature=1.0)
    _, label, causes = head.causes(held)
    lost = causes.sum(1)
    if support:
        head.levels[:, 0] = _rare_class_relief(lost, label, job.summary.class_counts, false_alarm_rate)
    raw = head.levels[label, 0] - lost
    # The teacher sets the typical evidence. But a teacher that is far too diffuse, as Laplace is on an overfitted
    # model or with many classes, must not spoil the probabilities.
    head.levels += max(min(learnt.median(), MAX_LOG_EVIDENCE / 2) - raw.median(), FLOOR - raw.quantile(0.05))
    if (labels := job.calibration_labels) is not None:
        log_evidence = head.log_evidence(label, causes)
        head.temperature = fit_temperature(
            lambda t: concentration(log_evidence, (logits / t).softmax(1)).log().log_softmax(1), labels
        )
    return head


def _rare_class_relief(lost: Tensor, label: Tensor, counts: Tensor, rate: float) -> Tensor:
    """Extra log evidence for rare classes, which lie far from their few prototypes without being unfamiliar."""

    def upper(values: Tensor) -> Tensor:
        return values.kthvalue(min(len(values), math.ceil((len(values) + 1) * (1 - rate)))).values

    relief = torch.zeros(len(counts))
    rare = counts < RARE_SHARE * counts.sum() / (counts > 0).sum()
    common = lost[~rare[label]]
    for index in label[rare[label] & (counts[label] > 0)].unique().tolist() if len(common) else []:
        relief[index] = (upper(lost[label == index]) - upper(common)).clamp_min(0)
    return relief
