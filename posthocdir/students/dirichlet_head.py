"""From activations to a Dirichlet, for every task.

The sum of the scores sets how much mutual information a position should have, and its evidence is chosen to give it
that. The mean is the model's own softmax, at a temperature that the scores raise where they leave their clean range.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..dirichlet.measures import summarise
from ..fitting.context import FitContext, HeldOut
from ..fitting.copies import Copies, perturbed_copies
from ..fitting.diagnostics import extreme_rows
from ..fitting.temperature import label_scaling, softmax_temperature
from ..models.activations import Activations
from ..models.headed import Outputs, PositionHead
from ..ood import constants
from ..ood.scores import NAMES, Scored, Scores, fit_scores
from ..ood.weighing import WeightedSum, fit_sum
from ..runtime.generators import draw_seed, isolated
from ..tasks.labels import UNLABELLED
from ..tasks.likelihoods import Categorical
from ..teachers.laplace.kronecker import head_weights
from .adaptive_temperature import AdaptiveTemperature, Examples, fit_adaptive_temperature
from .evidence import ambiguity, log_information, plain_doubt
from .head import InformationNetwork

MEASURED_VALUES = 2**19  # positions × prototypes at a time
RIVAL = NAMES.index("rival_class")


class DirichletHead(PositionHead):
    student: nn.Module  # from `Activations` to the ln e that imitates the teacher, shaped (positions, 1)
    scores: Scores | None  # None where the teacher's is the only one
    weighing: WeightedSum | None
    adaptive: AdaptiveTemperature | None
    slopes: Tensor | None  # of each label's logit, where each has a sigmoid, after the temperature
    offsets: Tensor | None
    seed: int  # of the perturbed copies, so that the same rows calibrate it alike
    single: bool  # whether a row has one prediction. Its score is then its mutual information, and otherwise the sum
    plain: float  # `plain_doubt` of one prediction
    knee: float  # as in a `Recipe`
    steps: int
    temperature: float = 1.0
    gain: float = 1.0  # the nats of mutual information that one unit of the sum is worth
    level: float = 0.0  # the ln e of a position whose sum is 0, if its class is plain
    prior: float = constants.PRIOR
    in_doubt: float = constants.IN_DOUBT
    max_log_evidence: float = constants.MAX_LOG_EVIDENCE

    def scored(self, seen: Activations) -> Scored:
        student, scores = self.student, self.scores
        if isinstance(student, InformationNetwork):
            teacher = student.output(seen)
        else:
            teacher = log_information(student(seen), seen.logits.softmax(1))
        if scores is None:
            return Scored(teacher, seen.logits.argmax(1, keepdim=True), seen.features)
        return scores.forward(seen, teacher)

    def _summed(self, raw: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised scores, and their sum."""
        if (weighing := self.weighing) is None:
            return raw, raw[:, :1]
        return (z := weighing.standardised(raw)), weighing.forward(z, label)

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        raw, label, points = self.scored(seen)
        z, total = self._summed(raw, label)
        found = {"sum": total, "causes": z[:, : raw.shape[1]]}
        if self.single:
            found |= {"label": label.view(-1), "points": points}
        if self.single and raw.shape[1] > RIVAL:  # what it tells of a position's errors does not carry to new sources
            found["rival"] = z[:, RIVAL]
        return found if (adaptive := self.adaptive) is None else found | {"sharpness": adaptive.forward(z)}

    def _plain_evidence(self, total: Tensor) -> Tensor:
        """The e of a plain position. Under the knee it falls slowly, so that the prior hardly flattens the mean."""
        wanted = torch.rsub(total, self.level, alpha=self.gain)
        return wanted.clamp(self.knee, self.max_log_evidence).exp() / torch.rsub(wanted, 1 + self.knee).clamp_min(1)

    def _evidence(self, total: Tensor, probs: Tensor) -> Tensor:
        evidence = plain = self._plain_evidence(total)
        for _ in range(min(self.steps, 8)):
            factor = ambiguity(evidence, probs, self.plain, self.in_doubt)
            shared = factor if factor.shape == plain.shape else factor.mean(2, keepdim=True)  # by a row's labels
            evidence = plain * shared
        return evidence

    def _probs(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Tensor:
        logits = logits / self.temperature
        if "sharpness" in measured:
            logits = logits * measured["sharpness"]
        if self.slopes is not None and self.offsets is not None:
            logits = torch.addcmul(self.offsets, self.slopes, logits.movedim(1, -1)).movedim(-1, 1)
        return likelihood.choices(logits).softmax(1)

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        probs, total = self._probs(logits, measured, likelihood), measured["sum"]
        evidence = self._evidence(total[:, :, None] if likelihood.independent else total, probs)
        outputs = summarise((evidence * probs).add_(self.prior / probs.shape[1]), has_prior=True)
        if not self.single:
            outputs |= {"label": likelihood.label(logits), "score": total[:, 0]}
        return outputs | {name: measured[name] for name in ("label", "rival") if name in measured}

    def positions_at_once(self, outputs: int) -> int:
        return MEASURED_VALUES // max(constants.RECIPES[None].prototypes, outputs) + 256

    @property
    def cause_names(self) -> list[str]:
        return ["teacher"] if self.scores is None else self.scores.names

    def coordinates(self, seen: Activations) -> Tensor:
        return seen.features if self.scores is None else self.scores.space.coordinates((*seen.layers, seen.features))

    def explain(self, seen: Activations) -> Outputs:
        """The log evidence that each score takes. With what is given back, they add up to `level` − ln e."""
        raw, label, _ = self.scored(seen)
        z, total = self._summed(raw, label)
        terms = {"teacher": total[:, 0]} if self.weighing is None else self.weighing.parts(z, label)
        parts = {name: self.gain * term for name, term in terms.items()}
        if not self.single:
            return parts
        evidence = self._evidence(total, self._probs(seen.logits, self.measure(seen, Categorical()), Categorical()))
        return parts | {"given_back": (self.level - self.gain * total - evidence.log())[:, 0]}

    def cross_fitted(self, fold: Any, held_out: HeldOut, false_alarm_rate: float) -> "DirichletHead":
        return self.replaced(student=fold.student, scores=fold.scores)

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "DirichletHead":
        """With its weights, its level of evidence and its temperatures set on these rows."""
        with isolated(self.seed):
            ordinary = ~extreme_rows(held_out.activations, "validation" if held_out.validated else "held-out")
            copies = None
            if self.scores is not None and self.single:
                copies = perturbed_copies(held_out.rows.where(ordinary), held_out.network)
            fitted = {"student": copy.deepcopy(self.student).cpu(), "scores": copy.deepcopy(self.scores)}
            fitted["weighing"] = copy.deepcopy(self.weighing) if held_out.keeps_scores else None
            blank = dict.fromkeys(("adaptive", "slopes", "offsets"))
            return _calibrate(self.replaced(**fitted, **blank).cpu(), held_out, ordinary, copies)


@torch.no_grad()
def dirichlet_head(student: nn.Module, context: FitContext, support: bool) -> DirichletHead:
    """All that the head learns from the training rows. It answers once it has been calibrated."""
    network, scores, recipe = context.network, None, constants.RECIPES[context.network.task.name]
    if support:
        summary = context.summary
        readings = [network.readers[slot].reading for slot in network.layer_slots]
        ordinary, weights = ~extreme_rows(summary.sample, "training"), head_weights(network, summary)[0]
        seen, y = summary.sample.take(ordinary), summary.sample_classes[ordinary]
        scores = fit_scores(seen, y, readings, weights, summary.class_counts, recipe.prototypes)
    return DirichletHead(
        student=student,
        scores=scores,
        **dict.fromkeys(("weighing", "adaptive", "slopes", "offsets")),
        seed=draw_seed(),
        single=network.task.single,
        plain=plain_doubt(2 if network.task.likelihood.independent else network.n_classes),
        knee=recipe.knee if support else constants.TEACHER_KNEE,
        steps=constants.STEPS if network.task.single or not support else 0,  # over a map they would cost much
    )


def _calibrate(head: DirichletHead, held_out: HeldOut, ordinary: Tensor, copies: Copies | None) -> DirichletHead:
    task = held_out.network.task
    seen = held_out.activations.take(ordinary)
    labels = held_out.calibration_labels
    logits = seen.logits
    folds = held_out.positions.extra["fold"][ordinary]
    labels = None if labels is None else labels[ordinary]
    heads = [head.cross_fitted(copy.deepcopy(fold).cpu(), held_out, 0) for fold in held_out.fold_heads] or [head]

    def raw_scores(rows: Activations, own_folds: Tensor) -> Tensor:
        """Each row's, by a fit that did not see it."""
        found = torch.empty(len(own_folds), len(head.cause_names))
        for fold, fitted in enumerate(heads):
            for some in (own_folds == fold).nonzero()[:, 0].split(2048):
                found[some] = fitted.scored(rows.take(some)).columns if len(some) else found[:0]
        return found

    held = raw_scores(seen, folds)
    moved = None if copies is None else raw_scores(copies.seen, folds[copies.source])
    if head.scores is None:
        head.level = math.log(head.plain)  # each position gets the teacher's mutual information
    elif head.weighing is None:
        misleading = None if moved is None or copies is None else moved[copies.misled(logits)]
        weighing = fit_sum(head.scores, held, misleading, constants.RECIPES[task.name], relieve=task.single)
        # The median position gets the teacher's median mutual information, and about its spread
        gain = float(held[:, 0].std(correction=0).clamp(*constants.GAINS))
        median = min(math.log(head.plain) - float(held[:, 0].median()), constants.MAX_MEDIAN_LOG_EVIDENCE)
        level = median + gain * float(weighing(weighing.standardised(held), logits.argmax(1, keepdim=True)).median())
        head = head.replaced(weighing=weighing, gain=gain, level=level)

    def examples(rows: Tensor, raw: Tensor, y: Tensor) -> Examples:
        z, total = head._summed(raw, rows.argmax(1, keepdim=True))
        evidence = head._evidence(total, (rows / head.temperature).softmax(1))[:, 0]
        columns = rows / head.temperature, z, y, head.prior / (evidence + head.prior)
        return Examples(*(column[y != UNLABELLED] for column in columns))

    head.temperature = 1.0
    if labels is None:
        return head
    if task.likelihood.independent:
        slopes, offsets = label_scaling(logits / held_out.temperature, labels)
        return head.replaced(temperature=held_out.temperature, slopes=slopes, offsets=offsets)
    clean = examples(logits, held, labels)
    head.temperature = softmax_temperature(clean.logits, clean.labels, clean.flattened)
    if copies is None or moved is None or head.weighing is None:
        return head
    clean = examples(logits, held, labels)
    shifted = examples(copies.seen.logits, moved, copies.labels(labels))
    images = len(held_out.network.input_shape) == 3
    return head.replaced(adaptive=fit_adaptive_temperature(head.weighing.names, clean, shifted, images))
