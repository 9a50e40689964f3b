"""The distiller's heads as format 2 has them. They answer and explain, and only their temperature is ever set again."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...dirichlet.measures import summarise
from ...models.activations import Activations
from ...models.headed import Head, Outputs, PositionHead
from ...runtime.fitted import FittedModule
from ...tasks.likelihoods import Categorical
from ...tasks.masks import mean_logit

TINY = 1e-30
LAYER = "layers:"


class Depth(FittedModule):
    unit: bool  # whether each row is scaled to unit length
    centre: Tensor
    axes: Tensor

    def prepared(self, x: Tensor) -> Tensor:
        return x / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min(1e-12) if self.unit else x


class Prototypes(FittedModule):
    points: Tensor  # (places × groups, coordinates): a group for each class that has any, and then an empty one
    squared_lengths: Tensor
    groups: Tensor  # (classes,)
    n_groups: int
    absent: Tensor  # (classes,): 1 for a class without prototypes, which borrows the others'
    squarings: int
    least_ratio: float
    least_square: float

    def forward(self, x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithms of the soft-nearest squared distances to the predicted class's prototypes, and to the rest."""
        squares = F.linear(-2 * x, self.points, self.squared_lengths) + (x * x).sum(1, keepdim=True)
        squares = squares.clamp_min(self.least_square)
        nearest, power = squares.amin(1, keepdim=True), 2.0 ** min(self.squarings, 8)
        weights = (nearest / squares).clamp_min(self.least_ratio) ** power
        sums = weights.unflatten(1, (-1, self.n_groups)).sum(1)
        group = self.groups.index_select(0, label)[:, None]
        rival = sums.scatter(1, group, 0.0).sum(1)
        own = sums.gather(1, group)[:, 0] + rival * self.absent.index_select(0, label)
        level = nearest[:, 0].log()
        return level - own.clamp_min(1e-33).log() / power, level - rival.clamp_min(1e-33).log() / power


class Cause(FittedModule):
    """One score. Format 2 had a class for each `kind`, with those of these fields that it needs."""

    kind: str
    name: str
    longest: Any
    largest: Any
    turn: Any
    means: Any
    whitener: Any
    rest: Any
    depth: Any
    cells: Any

    def log_distance(self, x: Tensor, label: Tensor) -> Tensor:
        offset = x - self.means.index_select(0, label)
        squares = torch.linalg.vector_norm(offset @ self.whitener, dim=1).square()
        if self.rest:
            squares = self.rest * torch.linalg.vector_norm(offset, dim=1).square() - squares
        return squares.clamp_min(TINY).log()


class Support(FittedModule):
    depths: list[Depth]
    prototypes: Prototypes
    causes: list[Cause]
    class_counts: Tensor

    def prepared(self, seen: Activations) -> list[Tensor]:
        return [depth.prepared(x) for depth, x in zip(self.depths, (*seen.layers, seen.features), strict=True)]

    def coordinates(self, prepared: list[Tensor]) -> Tensor:
        return torch.cat([(x - depth.centre) @ depth.axes for depth, x in zip(self.depths, prepared, strict=True)], 1)

    def forward(self, seen: Activations, label: Tensor, teacher: Tensor) -> Tensor:
        depths, margin = self.prepared(seen), seen.logits.amax(1) - mean_logit(seen.logits)[:, 0]
        length = torch.linalg.vector_norm(seen.features, dim=1).clamp_min(1e-12)
        own, rival = self.prototypes(self.coordinates(depths), label)
        plain = {"teacher": teacher, "alignment": -margin / length, "faintness": -length.log(), "own-class": own}
        plain |= {"rival-class": own - rival, "input-scale": seen.scale.clamp_min(TINY).log()}

        def measure(cause: Cause) -> Tensor:
            if cause.kind == "logit-size":
                size = margin / cause.largest
                return cause.largest * (cause.turn * size.clamp_min(1).log() - size.clamp_max(1))
            if cause.kind == "layer":
                return cause.log_distance(depths[cause.depth].unflatten(1, (-1, cause.cells)).sum(2), label)
            return cause.log_distance(seen.features, label) if cause.kind == "features" else plain[cause.kind]

        return torch.stack([measure(cause) for cause in self.causes], 1)


class Discount(FittedModule):
    """Each standardised score z counts slope · z + hinge · softplus(2 (z − knot))."""

    centres: Tensor
    spreads: Tensor
    names: list[str]
    pooling: Tensor  # (causes, parts)
    slopes: Tensor
    hinges: Tensor
    offsets: Tensor
    relief: Tensor  # (classes,)
    deference: float  # how far the total of a familiar row is moved to the teacher's z
    knot: float
    lowest: float
    familiar: float
    steepness: float

    def parts(self, z: Tensor) -> Tensor:
        pooled = z.clamp_min(self.lowest) @ self.pooling
        return self.offsets + self.slopes * pooled + self.hinges * F.softplus(2 * (pooled - self.knot))

    def total(self, z: Tensor, label: Tensor) -> Tensor:
        total = self.parts(z).sum(1) - self.relief.index_select(0, label)
        share = self.deference * torch.sigmoid(self.steepness * (self.familiar - total))
        return total + share * (z[:, 0].clamp(self.lowest, self.familiar) - total)

    def explain(self, z: Tensor, label: Tensor, causes: list[str], gain: float) -> Outputs:
        parts = dict(zip(self.names, self.parts(z).unbind(1), strict=True))
        parts["prototypes"] = parts["prototypes"] - self.relief[label]
        parts["teacher"] = parts["teacher"] + self.total(z, label) - sum(parts.values())
        if layers := [column for column, name in enumerate(causes) if name.startswith(LAYER)]:
            together, farthest = parts.pop("layers"), z[:, layers].clamp_min(self.lowest).argmax(1)
            parts |= {causes[column]: together * (farthest == i) for i, column in enumerate(layers)}
        return {name: gain * part for name, part in parts.items()}


class Softening(FittedModule):
    weights: Tensor
    knot: float
    least: float
    most: float

    def forward(self, z: Tensor) -> Tensor:
        return ((z + (1 - self.knot)).clamp_min(1).log() @ self.weights).clamp(self.least, self.most).exp()


def _ambiguity(evidence: Tensor, probs: Tensor, prior: float) -> Tensor:
    """How many times the evidence of a plain row this one needs for the same mutual information."""
    classes = probs.shape[1]
    twice = (2 * evidence * probs + 2 * prior / classes).clamp_max(2e3)
    plain = (classes - 1) * prior / classes * math.log1p(classes / prior / 2)
    return (((twice * twice.reciprocal().log1p()).sum(1, keepdim=True) - 1) / (2 * plain)).clamp_min(1)


def _past_knee(wanted: Tensor, knee: float, tail: float) -> Tensor:
    kept = wanted.clamp_min(knee)
    return kept.exp() / (tail * (kept - wanted) + 1)


class DirichletHead(Head):
    """For one class per row."""

    student: nn.Module
    support: Support | None
    discount: Discount | None
    softening: Softening | None
    seed: int
    gain: float
    level: float
    temperature: float
    prior: float
    knee: float
    tail: float
    max_log_evidence: float
    steps: int

    def scores(self, seen: Activations, discount: Discount | None) -> Tensor:
        evidence = self.student(seen).clamp_max(self.max_log_evidence).exp()
        z = (_ambiguity(evidence, seen.logits.softmax(1), self.prior) / (evidence + self.prior)).log()
        z = z if self.support is None else self.support(seen, seen.logits.argmax(1), z[:, 0])
        return z if discount is None else (z - discount.centres) / discount.spreads

    def evidence(self, logits: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """e, the probabilities that it is spread over, and the log evidence that was lost."""
        lost = z[:, 0] if self.discount is None else self.gain * self.discount.total(z, logits.argmax(1))
        logits = logits / self.temperature
        probs = (logits if self.softening is None else logits / self.softening(z)).softmax(1)
        plain = _past_knee((self.level - lost[:, None]).clamp_max(self.max_log_evidence), self.knee, self.tail)
        evidence = plain / torch.linalg.vector_norm(probs, dim=1, keepdim=True).square()
        for _ in range(min(self.steps, 8) + (probs.shape[1] > 32)):
            evidence = plain * _ambiguity(evidence, probs, self.prior)
        return evidence, probs, lost

    def forward(self, seen: Activations) -> Outputs:
        evidence, probs, _ = self.evidence(seen.logits, z := self.scores(seen, self.discount))
        alpha = evidence * probs + self.prior / probs.shape[1]
        return {"label": seen.logits.argmax(1), **summarise(alpha, has_prior=True), "causes": z}

    @property
    def cause_names(self) -> list[str]:
        return ["teacher"] if self.support is None else [cause.name for cause in self.support.causes]

    def coordinates(self, seen: Activations) -> Tensor:
        return seen.features if self.support is None else self.support.coordinates(self.support.prepared(seen))

    def explain(self, seen: Activations) -> Outputs:
        evidence, _, lost = self.evidence(seen.logits, z := self.scores(seen, self.discount))
        label = seen.logits.argmax(1)
        parts = (
            {"teacher": lost} if self.discount is None else self.discount.explain(z, label, self.cause_names, self.gain)
        )
        return {**parts, "given_back": self.level - lost - evidence[:, 0].log()}

    def calibrated(self, held_out: Any, false_alarm_rate: float) -> "DirichletHead":
        return self.replaced(temperature=held_out.temperature)


class TaskHead(PositionHead):
    """For the other tasks."""

    sites: DirichletHead  # the student and the support
    discount: Discount | None
    slopes: Tensor | None  # of each label's logit, after the temperature
    offsets: Tensor | None
    temperature: float
    gain: float
    level: float
    knee: float
    tail: float
    detail: float  # the doubt that one unit of a pixel's own margin takes away
    widest_margin: float
    most_doubt: float

    @property
    def cause_names(self) -> list[str]:
        return self.sites.cause_names

    def _read(self, seen: Activations) -> tuple[Tensor, Tensor]:
        z, most = self.sites.scores(seen, self.discount), self.most_doubt
        doubt = z[:, 0] if self.discount is None else self.discount.parts(z).sum(1)
        return doubt.nan_to_num(most).clamp(-most, most), z.nan_to_num(most).clamp(-most, most)

    def _detail(self, logits: Tensor) -> Tensor:
        return self.detail * (logits.amax(1, keepdim=True) - mean_logit(logits)).clamp_max(self.widest_margin)

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        doubt, z = self._read(seen)
        return {"doubt": doubt[:, None] + self._detail(seen.logits), "causes": z}

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        doubt = measured["doubt"] - self._detail(logits)
        prior = self.sites.prior
        label = likelihood.label(logits)
        if self.slopes is not None and self.offsets is not None:
            logits = self.slopes * logits + self.temperature * self.offsets
        probs = (likelihood.choices(logits) / self.temperature).softmax(1)
        wanted = self.level - self.gain * (doubt[:, :, None] if likelihood.independent else doubt)
        evidence = plain = _past_knee(wanted.clamp_max(self.sites.max_log_evidence), self.knee, self.tail)
        for _ in range(min(self.sites.steps, 8) * (self.discount is None)):
            factor = _ambiguity(evidence, probs, prior)
            evidence = plain * (factor.mean(2, keepdim=True) if likelihood.independent else factor)
        alpha = evidence * probs + prior / probs.shape[1]
        return {"label": label, **summarise(alpha, has_prior=True), "score": doubt[:, 0]}

    def coordinates(self, seen: Activations) -> Tensor:
        return self.sites.coordinates(seen)

    def explain(self, seen: Activations) -> Outputs:
        doubt, z = self._read(seen)
        if self.discount is None:
            return {"teacher": doubt}
        return self.discount.explain(z, seen.logits.argmax(1), self.cause_names, self.gain)

    def calibrated(self, held_out: Any, false_alarm_rate: float) -> "TaskHead":
        return self.replaced(temperature=held_out.temperature, slopes=None, offsets=None)
