"""The Dirichlet that both students predict: α = 0.3 / K + e · softmax(logits / T).

A weak prior plus e observations. As e falls the mean moves toward uniform and keeps its label. Mutual information
cannot exceed the entropy of the mean, so the prior is what lets a confident mistake be caught.
"""

import torch
from torch import Tensor, nn

from ..adapters.network import Observation
from ..arrays import Array, at_least, at_most, namespace, pick, row_sum, softmax
from ..dirichlet.measures import summarise
from ..job import Job
from ..parts import Part
from ..readout import Outputs
from ..threshold import alarm_threshold
from ..training import fit_temperature
from .discount import CAUSES, Discount, fit_discount
from .support import fit_support

PRIOR = 0.3
FLOOR = 4.0  # the held-out 5th percentile of ln e is raised to this
KNEE = 1.0  # ln e is compressed logarithmically below this
MAX_LOG_EVIDENCE = 27.0
RARE_SHARE = 0.5  # of an even share of the rows


def concentration(log_evidence: Array, probs: Array) -> Array:
    return namespace(probs).exp(log_evidence) * probs + PRIOR / probs.shape[-1]


class DirichletHead(Part):
    """It runs on NumPy too, so it calls its parts' methods directly."""

    runs_on_numpy = True

    student: nn.Module  # from an Observation to the ln e that imitates the teacher, shaped (rows, 1)
    discount: Discount | None
    levels: Tensor  # (classes, 1): added to ln e, by predicted class
    temperature: float

    def causes(self, seen: Observation) -> tuple[Array, Array]:
        """The predicted class, and the log evidence lost to each cause."""
        log_evidence, label, discount = self.student.forward(seen), seen.logits.argmax(1), self.discount
        if discount is None:
            return label, -log_evidence
        return label, discount.weigh(discount.signals(seen, label, log_evidence))

    def log_evidence(self, label: Array, causes: Array) -> Array:
        raw = at_most(pick(self.levels, label, 0) - row_sum(causes), MAX_LOG_EVIDENCE)
        kept = at_least(raw, KNEE)
        return kept - namespace(raw).log1p(kept - raw)

    def forward(self, seen: Observation) -> Outputs:
        label, causes = self.causes(seen)
        alpha = concentration(self.log_evidence(label, causes), softmax(seen.logits / self.temperature))
        return {"label": label, **summarise(alpha, has_prior=True)}

    def explain(self, seen: Observation) -> dict[str, Tensor]:
        return dict(zip(CAUSES, self.causes(seen)[1].unbind(1), strict=False))

    def imitation(self, seen: Observation) -> Tensor:
        """α as it was distilled, before the discount, the floor and the temperature."""
        return concentration(self.student(seen).clamp_max(MAX_LOG_EVIDENCE), seen.logits.softmax(1))


@torch.no_grad()
def fit_dirichlet_head(student: nn.Module, job: Job, support: bool, false_alarm_rate: float) -> DirichletHead:
    """Set the discount, the level of evidence and the temperature on the job's held-out rows."""
    held, classes = job.held_seen, job.network.n_classes
    logits, learnt = held.logits, student.cpu()(held)
    discount = None
    if support:
        largest = float(job.summary.sample.scale.max())
        discount = fit_discount(fit_support(job.network, job.summary), held, learnt, largest)
    head = DirichletHead(student=student, discount=discount, levels=torch.zeros(classes, 1), temperature=1.0)
    label, causes = head.causes(held)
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

    relief = torch.zeros(len(counts))
    rare = counts < RARE_SHARE * counts.sum() / (counts > 0).sum()
    common = lost[~rare[label]].numpy()
    for index in label[rare[label] & (counts[label] > 0)].unique().tolist() if len(common) else []:
        relief[index] = max(alarm_threshold(lost[label == index].numpy(), rate) - alarm_threshold(common, rate), 0)
    return relief
