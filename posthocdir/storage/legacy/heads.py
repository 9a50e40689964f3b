"""The distiller's head as format 1 has it, frozen with its constants. It answers and explains, and is never fitted."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...dirichlet.measures import summarise
from ...models.activations import Activations
from ...models.headed import Head
from ...runtime.fitted import FittedModule

PRIOR = 0.3
KNEE = 1.0
MAX_LOG_EVIDENCE = 27.0
TOP_CLASSES = 5
SQUARINGS = 4
FARTHEST = 0.01
TINY = 1e-33
CAUSES = ("teacher", "alignment", "prototypes", "rival_class", "features", "layers", "input_scale")


class EvidenceNetwork(FittedModule):
    """ln e from the last features and the top log-probabilities, by one hidden layer."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def forward(self, seen: Activations) -> Tensor:
        top = seen.logits.log_softmax(1).topk(min(TOP_CLASSES, seen.logits.shape[1])).values
        hidden = torch.addmm(self.hidden_bias, torch.cat([seen.features, top], 1), self.hidden_weight).relu()
        return torch.addmm(self.output_bias, hidden, self.output_weight)


class Support(FittedModule):
    """Squared distances from each row to the training data.

    The columns are: the distance to the nearest prototype; the weight of the predicted class's prototypes and that
    of the others', where the nearest weighs 1; the last features' length; then the Mahalanobis distances from the
    predicted class's mean, of each inner layer's channel means and finally of the last features.
    """

    matrix: Tensor  # every depth's linear map, flattened and joined
    shapes: list[list[int]]  # their shapes
    members: Tensor  # (values, depths + 1): 1 where a value belongs to a depth
    least_squares: Tensor  # added to each squared length: next to nothing, and 1 for the empty last depth
    order: Tensor  # puts the joint coordinates first
    divisors: Tensor  # for each coordinate, the depth whose length divides it
    centres: Tensor  # (classes, coordinates)
    segments: Tensor  # (coordinates, distances): 1 where a coordinate belongs; the first distance is the joint one
    prototypes: Tensor  # (joint coordinates, prototypes), times −2
    prototype_norms: Tensor
    prototype_classes: Tensor
    absent: Tensor  # (classes, 1): 1 for a class without prototypes, which borrows the others'

    def coordinates(self, seen: Activations) -> tuple[Tensor, Tensor]:
        """Every coordinate before centring, and the length of the last features."""
        depths, mapped, start = (*seen.layers, seen.features), [], 0
        for x, (rows, columns) in zip(depths, self.shapes, strict=True):
            mapped.append(x @ self.matrix[start : start + rows * columns].reshape(rows, columns))
            start += rows * columns
        values = torch.cat(depths, 1)
        lengths = ((values * values) @ self.members + self.least_squares).sqrt()
        return torch.cat(mapped, 1)[:, self.order] / lengths[:, self.divisors], lengths[:, -2:-1]

    def forward(self, seen: Activations, label: Tensor) -> Tensor:
        prototypes = self.prototypes
        coordinates, length = self.coordinates(seen)
        offsets = coordinates - self.centres[label]
        squares = (offsets * offsets) @ self.segments
        distances = offsets[:, : prototypes.shape[0]] @ prototypes + self.prototype_norms + squares[:, :1]
        distances = distances.clamp_min(1e-4)  # rounding decides below this
        nearest = distances.amin(1, keepdim=True)
        weights = (nearest / distances).clamp_min(FARTHEST)
        for _ in range(SQUARINGS):  # several times as fast as the power
            weights = weights * weights
        own = torch.where(self.prototype_classes == label[:, None], weights, 0)
        rival = (weights - own).sum(1, keepdim=True)
        own = own.sum(1, keepdim=True) + rival * self.absent[label]
        return torch.cat([nearest, own, rival, length, squares[:, 1:]], 1)


class Discount(FittedModule):
    """The log evidence that each cause takes from a row, shaped (rows, causes)."""

    support: Support
    weights: Tensor  # (signals, causes)
    offsets: Tensor
    slopes: Tensor
    hinges: Tensor
    knots: Tensor

    def signals(self, seen: Activations, label: Tensor, log_evidence: Tensor) -> Tensor:
        """Columns: the teacher's log evidence, alignment, log input scale, then the logs of `Support`'s."""
        distances = self.support(seen, label)
        logs = torch.cat([seen.scale[:, None], distances], 1).clamp_min(TINY).log()
        margin = seen.logits.amax(1, keepdim=True) - seen.logits.mean(1, keepdim=True)
        return torch.cat([log_evidence, margin / distances[:, 3:4], logs], 1)

    def weigh(self, signals: Tensor) -> Tensor:
        z = (signals @ self.weights + self.offsets).clamp_min(-4.0)  # no cause may outvote the rest
        return self.slopes * z + self.hinges * F.softplus(2 * (z - self.knots))


def _concentration(log_evidence: Tensor, probs: Tensor) -> Tensor:
    return log_evidence.exp() * probs + PRIOR / probs.shape[-1]


class DirichletHead(Head):
    """α = 0.3 / K + e · softmax(logits / T), with e the student's less the discount."""

    student: EvidenceNetwork
    discount: Discount | None
    levels: Tensor  # (classes, 1): added to ln e, by predicted class
    temperature: float

    @property
    def frozen(self) -> bool:
        return True

    def causes(self, seen: Activations) -> tuple[Tensor, Tensor]:
        """The predicted class, and the log evidence lost to each cause."""
        log_evidence, label, discount = self.student(seen), seen.logits.argmax(1), self.discount
        if discount is None:
            return label, -log_evidence
        return label, discount.weigh(discount.signals(seen, label, log_evidence))

    def forward(self, seen: Activations) -> dict[str, Tensor]:
        label, causes = self.causes(seen)
        raw = (self.levels[label] - causes.sum(1, keepdim=True)).clamp_max(MAX_LOG_EVIDENCE)
        kept = raw.clamp_min(KNEE)
        alpha = _concentration(kept - (kept - raw).log1p(), (seen.logits / self.temperature).softmax(1))
        return {"label": label, **summarise(alpha, has_prior=True)}

    def explain(self, seen: Activations) -> dict[str, Tensor]:
        return dict(zip(CAUSES, self.causes(seen)[1].unbind(1), strict=False))
