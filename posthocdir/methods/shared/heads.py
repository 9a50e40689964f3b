"""Pieces that several methods' heads share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...dirichlet.measures import differential_entropy, entropy, summarise
from ...models.activations import Activations
from ...models.headed import Head, Outputs, PositionHead
from ...runtime.fitted import FittedModule
from ...tasks.likelihoods import Categorical
from ...tasks.masks import mean_logit

LOG_ALPHA_RANGE = (-20.0, 30.0)
LOGIT_PRIOR_SCALE = 5.0  # of a Gaussian process, wide enough for probabilities near 0 and 1


def categorical(logits: Tensor, score: Tensor | None = None) -> Outputs:
    """The fields of a method that predicts one distribution over the classes. The default score is its entropy."""
    probs = logits.softmax(1)
    total = entropy(probs, 1)
    return {"probs": probs, "total": total, "score": total if score is None else score}


class DistanceHead(PositionHead):
    """Keeps the model's probabilities, and scores each position by a distance that its features give."""

    def distance(self, seen: Activations) -> Tensor:
        raise NotImplementedError

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        return {"score": self.distance(seen)}

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        return categorical(likelihood.choices(logits), measured["score"])


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Between every row of `a` and every row of `b`, without the (rows, rows, width) differences."""
    return (a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)).clamp_min(0)


def input_spread(x: Tensor) -> Tensor:
    """The standard deviation of a batch of inputs: by column for a table, whose units differ, or else overall."""
    return x.detach().std(0 if x.ndim == 2 else None, correction=0)


def bounded_exp(log_values: Tensor, log_range: Sequence[float] = LOG_ALPHA_RANGE) -> Tensor:
    """exp, with rows that would overflow scaled down as a whole, so that their ratios are kept."""
    low, high = log_range
    return (log_values - (log_values.amax(1, keepdim=True) - high).clamp_min(0)).clamp_min(low).exp()


class CentredHead(Head):
    """A head that keeps centres of classes or clusters. The centre of a single row is that row."""

    single_rows: int = 0

    def rows_kept(self) -> str | None:
        what = "the last features of training rows that were alone in their class or cluster"
        return f"{what} ({self.single_rows} in all)" if self.single_rows else None


def count_single(labels: Tensor) -> int:
    """How many classes or clusters have one row."""
    return int((labels.bincount() == 1).sum())


class FeatureScale(FittedModule):
    """Centres features and gives them a mean squared norm of 1. Distances keep their ratios."""

    mean: Tensor
    radius: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "FeatureScale":
        radius = features.var(0, correction=0).sum().sqrt()
        return cls(mean=features.mean(0), radius=radius if radius > 0 else torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.radius


class ConcentrationHead(Head):
    """A Dirichlet from a classifier: α = prior + exp(s · centred logits + A φ + b).

    A softmax fixes logits only up to a shift per row, and a one-logit model has no shift at all, so the level of
    ln α is learnt from the features φ. Where the last layer is linear this is the papers' exp(linear layer).
    """

    scale: FeatureScale
    log_gain: nn.Parameter  # ln s
    weight: nn.Parameter
    bias: nn.Parameter
    prior: float
    measure: str  # the score: "epistemic", "differential_entropy" or "vacuity"
    log_alpha_range: Sequence[float] = LOG_ALPHA_RANGE

    @classmethod
    def around(cls, seen: Activations, measure: str, prior: float = 0.0) -> "ConcentrationHead":
        """A head with the model's labels, whose ln α starts with at most unit variance."""
        spread = seen.logits.var(1, correction=0).mean().sqrt()
        return cls(
            scale=FeatureScale.of(seen.features),
            log_gain=nn.Parameter(-spread.clamp_min(1).log()),
            weight=nn.Parameter(torch.zeros(seen.logits.shape[1], seen.features.shape[1])),
            bias=nn.Parameter(torch.zeros(seen.logits.shape[1])),
            prior=prior,
            measure=measure,
        )

    def alpha(self, seen: Activations) -> Tensor:
        centred = seen.logits - mean_logit(seen.logits)
        correction = F.linear(self.scale(seen.features), self.weight, self.bias)
        return self.prior + bounded_exp(self.log_gain.exp() * centred + correction, self.log_alpha_range)

    def forward(self, seen: Activations) -> Outputs:
        alpha = self.alpha(seen)
        if self.measure == "vacuity":
            return {**summarise(alpha), "score": alpha.shape[1] / alpha.sum(1)}
        if self.measure == "differential_entropy":
            return {**summarise(alpha), "score": differential_entropy(alpha)}
        return summarise(alpha)
