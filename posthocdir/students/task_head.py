"""From the maps of a task to a Dirichlet at each place.

The causes are those of one class per row, measured on sites. Their total is interpolated to the positions, and takes
evidence there. The mean is the model's own softmax, calibrated.
"""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..dirichlet.maps import entropy_map, first_zero, summarise_map
from ..fitting.context import HeldOut
from ..fitting.extremes import extreme_rows
from ..fitting.label_scaling import label_scaling
from ..fitting.temperature import softmax_temperature
from ..models.activations import Activations
from ..models.headed import Outputs, PositionHead
from ..support.discount import Discount, Support
from ..support.task_weights import task_discount
from ..tasks.likelihoods import Categorical
from .dirichlet_head import GAINS, MAX_LEVEL, DirichletHead
from .evidence import ambiguity, plain_doubt

SITE_VALUES = 2**19  # sites × prototypes at a time
KNEES = tuple(step / 2 for step in range(6, 29))
FLATTENED = 0.002  # the prior's share of the held-out mean, at most, for each nat of its entropy: its cost in NLL
SHARPER = 0.95  # of the NLL, which a temperature under 1 must reach to be taken in full
DETAIL = 0.5  # the share of an image's logit size that is read at each pixel, and not at its site


class TaskHead(PositionHead):
    sites: DirichletHead  # the student and the support, uncalibrated
    discount: Discount | None
    slopes: Tensor | None  # of each label's logit, after the temperature
    offsets: Tensor | None
    temperature: float = 1.0
    gain: float = 1.0
    level: float = 0.0  # the ln e of a place whose doubt is 0
    knee: float = KNEES[0]  # x nats under it, e is divided by 1 + tail · x
    tail: float = 0.25
    detail: float = 0.0  # the doubt that one unit of a pixel's own margin takes away
    widest_margin: float = 0.0  # that counts
    most_doubt: float = 1e4  # which a site gets whose distances overflow

    @property
    def cause_names(self) -> list[str]:
        return self.sites.cause_names

    def _read(self, seen: Activations) -> Outputs:
        z = self.sites.measures(seen)
        if (discount := self.discount) is not None:
            z = discount.deviations(z)
        doubt = z[:, 0] if discount is None else discount.parts(z.clamp_min(discount.lowest)).sum(1)
        most = self.most_doubt
        return {"doubt": doubt.nan_to_num(most).clamp(-most, most), "z": z.nan_to_num(most).clamp(-most, most)}

    def _margin(self, logits: Tensor, top: Tensor) -> Tensor:
        return (top - logits.mean(1, keepdim=True)).clamp_max(self.widest_margin)

    def _scaled(self, logits: Tensor) -> Tensor:
        if self.slopes is None or self.offsets is None:
            return logits
        return (self.slopes * logits.movedim(1, -1) + self.temperature * self.offsets).movedim(-1, 1)

    def _evidence(self, doubt: Tensor) -> Tensor:
        wanted = (self.level - self.gain * doubt).clamp_max(self.sites.max_log_evidence)
        kept = wanted.clamp_min(self.knee)
        return kept.exp() / (self.tail * (kept - wanted) + 1)

    def _places(self, choices: Tensor, doubt: Tensor) -> Outputs:
        top = choices.amax(1, keepdim=True)
        if self.detail:
            doubt = doubt - self.detail * self._margin(choices, top)
        label = first_zero(gaps := choices - top)
        weights = gaps.div_(self.temperature).clamp_min_(-60).exp_()
        evidence = plain = self._evidence(doubt)
        mass, prior = weights.sum(1, keepdim=True), self.sites.prior
        for _ in range(self.sites.steps * (self.discount is None)):  # toward the teacher's mutual information
            factor = ambiguity(evidence, weights / mass, prior)
            evidence = plain * (factor if doubt.shape[2:] == factor.shape[2:] else factor.mean(2, keepdim=True))
        alpha = weights.mul_(evidence / mass).add_(prior / choices.shape[1])
        return {"label": label, **summarise_map(alpha), "score": doubt[:, 0]}

    def positions_at_once(self, outputs: int) -> int:
        support = self.sites.support
        return SITE_VALUES // max(len(support.prototypes.points) if support else 0, 128)

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        found = self._read(seen)
        doubt = found["doubt"][:, None]
        if self.detail:
            doubt = doubt + self.detail * self._margin(seen.logits, seen.logits.amax(1, keepdim=True))
        return {"doubt": doubt, "causes": found["z"]}

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        doubt = measured["doubt"]
        if not likelihood.independent:
            return self._places(logits, doubt)
        outputs = self._places(likelihood.choices(self._scaled(logits)), doubt[:, :, None])
        return outputs | {"label": (logits > 0).long(), "score": doubt[:, 0]}

    def coordinates(self, seen: Activations) -> Tensor:
        return self.sites.coordinates(seen)

    def explain(self, seen: Activations) -> Outputs:
        found, discount = self._read(seen), self.discount
        if discount is None:
            return {"teacher": found["doubt"]}
        parts = discount.explain(found["z"].clamp_min(discount.lowest), seen.logits.argmax(1), self.cause_names)
        return {name: self.gain * part for name, part in parts.items()}

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "TaskHead":
        """With its discount, its level of evidence and its temperatures set on a sample of these rows' sites."""
        network, likelihood = held_out.network, held_out.network.task.likelihood
        ordinary, labels = ~extreme_rows(held_out.activations), held_out.calibration_labels
        seen, head = held_out.activations.take(ordinary), task_head(self.sites.cpu())
        measures = seen.in_slices(lambda part: {"z": head.sites.measures(part)}, 2048)["z"]
        choices, prior = likelihood.choices(seen.logits, -1).flatten(0, -2), head.sites.prior
        # The student's measure is the teacher's mutual information over that of a plain choice among all outputs
        level = math.log(plain_doubt(choices.shape[1], prior) / plain_doubt(network.n_classes, prior))
        head = head.replaced(level=level, knee=0.0, tail=1.0)
        if (support := head.sites.support) is not None:
            discount = task_discount(str(network.task.name), support, measures)
            gain = float(measures[:, 0].std(correction=0).clamp(*GAINS))
            middle = float(discount.parts(discount.standardised(measures)).sum(1).median())
            level += min(-float(measures[:, 0].median()), MAX_LEVEL) + gain * middle
            head = head.replaced(discount=discount, gain=gain, level=level, tail=TaskHead.tail)
            head = (
                head.replaced(**_detail(discount, support))
                if network.task.name == "pixels" and not likelihood.independent
                else head
            )
        doubt = seen.in_slices(head._read, 2048)["doubt"]
        if labels is not None:
            head = head.replaced(temperature=_temperature(choices, labels[ordinary].flatten(), likelihood.independent))
            if likelihood.independent:
                slopes, offsets = label_scaling(seen.logits / head.temperature, labels[ordinary])
                head = head.replaced(slopes=slopes, offsets=offsets)
        allowed = FLATTENED * float(entropy_map((choices / head.temperature).softmax(1)).mean())
        for knee in KNEES if support is not None else KNEES[:1]:
            head = head.replaced(knee=knee, level=max(level, knee + 1) if support is not None else level)
            if (prior / (head._evidence(doubt) + prior)).mean() <= allowed:
                break
        return head


def _temperature(choices: Tensor, y: Tensor, independent: bool) -> float:
    """Positions come from few scenes or texts, and new ones are seldom as easy. So a small gain sharpens less."""
    temperature = softmax_temperature(choices, y)
    if independent or temperature >= 1:
        return temperature
    large = F.cross_entropy(choices / temperature, y) < SHARPER * F.cross_entropy(choices, y)
    return temperature if large else temperature ** (1 / 3)


def _detail(discount: Discount, support: Support) -> dict[str, Any]:
    """The cause "logit_size" is linear in the usual margins, so part of it can be taken from each pixel's own."""
    column = support.names.index("logit_size")
    slope = float(discount.slopes[discount.names.index("logit_size")] / discount.spreads[column])
    return {"detail": DETAIL * slope, "widest_margin": support.causes[column].largest}


def task_head(sites: DirichletHead) -> TaskHead:
    """It answers once it has been calibrated."""
    return TaskHead(sites=sites, discount=None, slopes=None, offsets=None)
