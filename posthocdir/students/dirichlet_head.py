"""From activations to a Dirichlet.

The teacher and the support set how much mutual information a row should have, and its evidence is chosen to give it
that. The mean is left to the temperature, which the causes raise where they leave their clean range.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..dirichlet.measures import summarise
from ..fitting.context import FitContext, HeldOut
from ..fitting.copies import Copies, perturbed_copies
from ..fitting.extremes import extreme_rows
from ..fitting.temperature import softmax_temperature
from ..models.activations import Activations
from ..models.headed import Head, Outputs
from ..runtime.generators import draw_seed, isolated
from ..support.discount import Discount, Support
from ..support.training_rows import fit_support
from ..support.weighing import fit_discount
from ..tasks.labels import UNLABELLED
from .evidence import MAX_LOG_EVIDENCE, PRIOR, ambiguity
from .softening import Examples, Softening, fit_softening

GAINS = (1.0, 2.5)  # bounds on the nats that one standard deviation of the discount is worth
MAX_LEVEL = 16.0  # of the median row, which leaves room above it in float32
KNEES = (1.0, 2.0, 3.0, 3.5, 4.0, 4.5, 5.0)
SUPPORTED_KNEE = 3.0  # the least where there is a discount, which takes far more evidence than a teacher does
FLATTENED = 0.005  # the prior's share of the held-out rows' mean, at most, which bounds its cost in NLL


class Doubt(NamedTuple):
    logits: Tensor
    lost: Tensor  # (rows,), the log of the mutual information that each row should have, but for a constant
    z: Tensor  # (rows, causes), in deviations where there is a discount. With no floor, so a monitor sees all


class DirichletHead(Head):
    student: nn.Module  # from Activations to the ln e that imitates the teacher, shaped (rows, 1)
    support: Support | None
    discount: Discount | None
    softening: Softening | None
    seed: int  # of the perturbed copies, so that the same rows calibrate it alike
    gain: float = 1.0
    level: float = 0.0  # the ln e of a row that loses none, if its class is plain
    temperature: float = 1.0
    prior: float = PRIOR
    knee: float = KNEES[0]  # x nats under it, e is divided by 1 + tail · x, so that the mean is hardly flattened
    tail: float = 1.0
    max_log_evidence: float = MAX_LOG_EVIDENCE
    steps: int = 2  # toward the e that gives a row its mutual information, and one more where classes are many

    def measures(self, seen: Activations, label: Tensor | None = None) -> Tensor:
        """A column for each cause, the teacher's first. `label` is the predicted class, if that is to hand."""
        evidence = self.student(seen).clamp_max(self.max_log_evidence).exp()
        teacher = (ambiguity(evidence, seen.logits.softmax(1), self.prior) / (evidence + self.prior)).log()
        if self.support is None:
            return teacher
        return self.support.measures(seen, seen.logits.argmax(1) if label is None else label, teacher[:, 0])

    def doubt(self, logits: Tensor, measures: Tensor, label: Tensor | None = None) -> Doubt:
        if (discount := self.discount) is None:
            return Doubt(logits, measures[:, 0], measures)
        z, label = discount.deviations(measures), logits.argmax(1) if label is None else label
        return Doubt(logits, self.gain * discount.total(z.clamp_min(discount.lowest), label), z)

    def evidence(self, doubt: Doubt) -> tuple[Tensor, Tensor]:
        """e, shaped (rows, 1), and the probabilities that it is spread over."""
        logits, softening = doubt.logits / self.temperature, self.softening
        probs = (logits if softening is None else logits / softening.factor(doubt.z)).softmax(1)
        wanted = (self.level - doubt.lost[:, None]).clamp_max(self.max_log_evidence)
        kept = wanted.clamp_min(self.knee)
        plain = kept.exp() / (self.tail * (kept - wanted) + 1)
        evidence = plain / torch.linalg.vector_norm(probs, dim=1, keepdim=True).square()  # by the classes in doubt
        for _ in range(self.steps + (probs.shape[1] > 32)):
            evidence = plain * ambiguity(evidence, probs, self.prior)
        return evidence, probs

    def forward(self, seen: Activations) -> Outputs:
        label = seen.logits.argmax(1)
        evidence, probs = self.evidence(doubt := self.doubt(seen.logits, self.measures(seen, label), label))
        alpha = evidence * probs + self.prior / probs.shape[1]
        return {"label": label, **summarise(alpha, has_prior=True), "causes": doubt.z}

    @property
    def cause_names(self) -> list[str]:
        return ["teacher"] if self.support is None else self.support.names

    def coordinates(self, seen: Activations) -> Tensor:
        """Where distances are measured: in the joint space of all depths, or else in the last features."""
        return seen.features if self.support is None else self.support.coordinates(self.support.prepared(seen))

    def explain(self, seen: Activations) -> dict[str, Tensor]:
        """The log evidence that each cause takes, and what is given back. They add up to `level` − ln e."""
        doubt = self.doubt(seen.logits, self.measures(seen))
        parts = {"teacher": doubt.lost}
        if self.discount is not None and self.support is not None:
            z = doubt.z.clamp_min(self.discount.lowest)
            named = self.discount.explain(z, seen.logits.argmax(1), self.support.names)
            parts = {name: self.gain * part for name, part in named.items()}
        return {**parts, "given_back": self.level - doubt.lost - self.evidence(doubt)[0][:, 0].log()}

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "DirichletHead":
        """The head with its discount, its level of evidence and its temperatures set on these rows."""
        with isolated(self.seed):
            ordinary = ~extreme_rows(held_out.activations, "validation" if held_out.validated else "held-out")
            seen, labels = held_out.activations.take(ordinary), held_out.calibration_labels
            copies = None if self.support is None else perturbed_copies(held_out.rows.where(ordinary), held_out.network)
            blank = _uncalibrated(copy.deepcopy(self.student).cpu(), copy.deepcopy(self.support), self.seed)
            return _calibrate(blank.cpu(), seen, None if labels is None else labels[ordinary], copies)


def _uncalibrated(student: nn.Module, support: Support | None, seed: int) -> DirichletHead:
    return DirichletHead(student=student, support=support, discount=None, softening=None, seed=seed)


@torch.no_grad()
def dirichlet_head(student: nn.Module, context: FitContext, support: bool) -> DirichletHead:
    """All that the head learns from the training rows. It answers once it has been calibrated."""
    return _uncalibrated(student, fit_support(context.network, context.summary) if support else None, draw_seed())


def _calibrate(head: DirichletHead, seen: Activations, labels: Tensor | None, copies: Copies | None) -> DirichletHead:
    logits, held = seen.logits, head.measures(seen)
    moved = None if copies is None else head.measures(copies.seen)
    if head.support is not None:
        misled = None if moved is None or copies is None else moved[copies.misled(logits)]
        gain = float(held[:, 0].std(correction=0).clamp(*GAINS))
        head = head.replaced(discount=fit_discount(head.support, held, logits.argmax(1), misled), gain=gain, tail=0.25)
        # The median row gets the teacher's median mutual information
        head.level = min(-float(held[:, 0].median()), MAX_LEVEL) + float(head.doubt(logits, held).lost.median())
    doubt = head.doubt(logits, held)

    def flattened(rows: Doubt) -> Tensor:
        return head.prior / (head.evidence(rows)[0][:, 0] + head.prior)

    for head.knee in (knee for knee in KNEES if head.support is None or knee >= SUPPORTED_KNEE):
        if flattened(doubt).mean() <= FLATTENED:
            break
    head.temperature = softmax_temperature(logits, labels, flattened(doubt))
    if labels is None or copies is None or moved is None or head.support is None:
        return head

    def examples(rows: Doubt, y: Tensor) -> Examples:
        columns = rows.logits / head.temperature, rows.z, y, flattened(rows)
        return Examples(*(column[y != UNLABELLED] for column in columns))

    shifted = examples(head.doubt(copies.seen.logits, moved), copies.labels(labels))
    return head.replaced(softening=fit_softening(head.support.names, examples(doubt, labels), shifted, copies.images))
