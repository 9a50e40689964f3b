"""The sum of the scores, with the scale and the weight that held-out rows give each."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..fitting.statistics import minimise, winsorised
from ..runtime import draws
from ..runtime.fitted import FittedModule
from . import constants
from .scores import NAMES, Scores

PAIRS = 8192  # of a misleading copy and a held-out row, that the weights are fitted on
LEAST_SPREAD = 0.05  # of a score, so that one that hardly varies is not magnified. Most are logarithms
NO_LOGARITHMS = ("alignment", "logit_size")


class WeightedSum(FittedModule):
    """Σ weight · max(z, floor), over the standardised scores z. On held-out rows it has mean 0 and variance 1."""

    names: list[str]  # of the z: the scores', then "layers" for the inner layers' mean, and "faintness" for −ln ‖φ‖
    scales: Tensor  # (scores, z)
    offsets: Tensor
    floors: Tensor
    weights: Tensor  # (z, 1)
    relief: Tensor | None  # (classes, 1), taken off the sum of a row whose predicted class is rare

    def standardised(self, scores: Tensor) -> Tensor:
        return torch.addmm(self.offsets, scores, self.scales)

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        """`label` is the predicted class, as a column."""
        total = z.maximum(self.floors).mm(self.weights)
        return total if self.relief is None else total - self.relief.gather(0, label)

    def parts(self, z: Tensor, label: Tensor) -> dict[str, Tensor]:
        """The terms of the sum, by name. The inner layers' goes to the one that is farthest out."""
        terms = dict(zip(self.names, (z.maximum(self.floors) * self.weights[:, 0]).unbind(1), strict=True))
        parts = {name: terms[name] for name in NAMES if name != "rival_class"}
        if self.relief is not None:
            parts["prototypes"] = parts["prototypes"] - self.relief.gather(0, label)[:, 0]
        inner = slice(len(NAMES), self.names.index("layers"))
        farthest = z[:, inner].argmax(1)
        return parts | {name: terms["layers"] * (farthest == i) for i, name in enumerate(self.names[inner])}


def fit_sum(
    scores: Scores, held: Tensor, misleading: Tensor | None, recipe: constants.Recipe, relieve: bool
) -> WeightedSum:
    """From the scores of held-out rows, and of those perturbed copies of them that changed the prediction."""
    names, held = [*scores.names, "layers", "faintness"], winsorised(held)
    scales, offsets = _standardisation(scores, held, recipe)
    summed = [names.index(name) for name in constants.SUMMED]
    guards = torch.tensor([name in scores.limits for name in names])
    floors = torch.where(guards, 0, constants.LOWEST)
    if recipe.hinge is not None:
        distances = [names.index("prototypes"), names.index("layers")]
        offsets[distances], floors[distances] = offsets[distances] - recipe.hinge, 0

    def terms(rows: Tensor) -> Tensor:
        return torch.addmm(offsets, rows, scales).maximum(floors)[:, summed]

    own, weights = torch.tensor(recipe.weights), guards.float()
    if misleading is not None and len(misleading):
        own = _fitted_weights(own, terms(held), terms(misleading))
    weights[summed] = own / (terms(held) @ own).std(correction=0).clamp_min(own.mean())
    return WeightedSum(
        names=names,
        scales=scales,
        offsets=offsets,
        floors=floors,
        weights=weights[:, None],
        relief=_relief(scores.class_counts) if relieve else None,
    )


def _standardisation(scores: Scores, held: Tensor, recipe: constants.Recipe) -> tuple[Tensor, Tensor]:
    """The affine map from the scores to their z, to that of the inner layers' mean, and to faintness."""
    centres, spreads = held.mean(0), held.std(0, correction=0)
    units = {"teacher": 10.0} | {name: abs(float(centres[NAMES.index(name)])) + 1e-9 for name in NO_LOGARITHMS}
    for column, name in enumerate(scores.names):
        if name in scores.limits:
            centres[column], spreads[column] = scores.limits[name], 1 / recipe.out_of_range
        else:
            spreads[column] = max(float(spreads[column]), LEAST_SPREAD * units.get(name, 1.0))
    shares = recipe.deeper ** torch.arange(1.0 - len(scores.layer_names), 1)
    layers = F.pad(shares, (len(NAMES), 0)) / spreads
    layers /= ((held - centres) @ layers).std(correction=0).clamp_min(1.0)
    length = F.one_hot(torch.tensor(NAMES.index("feature_scale")), len(centres)).float()
    faintness = -length / (held @ length).std(correction=0).clamp_min(LEAST_SPREAD)
    scales = torch.cat([spreads.reciprocal().diag(), layers[:, None]], 1)
    offsets = torch.cat([-centres @ scales, -(held @ faintness).mean()[None]])
    return torch.cat([scales, faintness[:, None]], 1), offsets


def _fitted_weights(usual: Tensor, held: Tensor, misleading: Tensor) -> Tensor:
    """Those that best rank `misleading` over `held`, under a log-normal prior around the `usual` ones.

    A copy that misleads the model is the nearest thing to an unfamiliar row that the data offers.
    """
    inside, outside = (z[draws.randint(len(z), (PAIRS,))] for z in (held, misleading))
    gaps = outside - inside
    stiffness = constants.STIFFNESS * (1 + 20 / len(misleading) + 200 / len(held))

    def weights(logs: Tensor) -> Tensor:
        return 3 * (usual.log() + logs).softmax(0)

    def loss(logs: Tensor) -> Tensor:
        return F.softplus(-gaps @ weights(logs)).mean() + stiffness * logs.square().sum()

    return weights(minimise(loss, [(-3, 3)] * len(usual)))


def _relief(counts: Tensor) -> Tensor | None:
    """A rare class's rows lie far from its few prototypes without being unfamiliar.

    Only its count sets this, with a standard error added, so that a few rows for every class make none of them rare.
    """
    rarity = constants.RARE_SHARE * counts.sum() / (counts > 0).sum() / (counts + counts.sqrt() + 1)
    relief = torch.where(counts > 0, constants.RELIEF * rarity.log().clamp(0, 4), 0)
    return relief[:, None] if relief.any() else None
