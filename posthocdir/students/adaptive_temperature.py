"""How far each score raises a row's temperature, learnt from labelled rows and perturbed copies of them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..fitting.statistics import minimise
from ..ood import constants
from ..ood.scores import LAYER
from ..runtime.fitted import FittedModule

# With each layer's distance. Other scores follow the confidence that is being corrected, or never vary on clean rows
HEATING = ("alignment", "prototypes", "rival_class", "features", LAYER)
MAX_VALUES = 2**20  # rows × classes, of the clean rows and of the copies
LOG_FACTORS = (-4.0, 1.2)  # of the logits, which must keep their order in float32


class AdaptiveTemperature(FittedModule):
    """The temperature is multiplied by Π max(z, 1)^power over the standardised scores, so clean rows keep theirs."""

    powers: Tensor  # (z, 1), negated

    def forward(self, z: Tensor, powers: Tensor | None = None) -> Tensor:
        """What the logits are multiplied by."""
        return (z.clamp_min(1).log() @ (self.powers if powers is None else powers)).clamp(*LOG_FACTORS).exp()


class Examples(NamedTuple):
    logits: Tensor  # already divided by the temperature
    z: Tensor
    labels: Tensor
    flattened: Tensor  # (rows,), the share of the mean that comes from the prior


def _fewer(rows: Examples) -> Examples:
    step = -(-len(rows.labels) // max(MAX_VALUES // rows.logits.shape[1], 256))
    return Examples(*(column[:: max(step, 1)] for column in rows))


def fit_adaptive_temperature(
    names: list[str], clean: Examples, copies: Examples, images: bool
) -> AdaptiveTemperature | None:
    """The powers with the lowest NLL. Only faintness may sharpen, and only `images`, which fade and stay as plain."""
    if not len(copies.labels):
        return None
    clean, copies = _fewer(clean), _fewer(copies)
    adaptive = AdaptiveTemperature(powers=torch.zeros(len(names), 1))
    before = clean.logits.log_softmax(1)

    def log_probs(rows: Examples, powers: Tensor) -> Tensor:
        return (rows.logits * adaptive(rows.z, powers[:, None])).log_softmax(1)

    def nll(rows: Examples, scores: Tensor) -> Tensor:
        right = scores.gather(1, rows.labels[:, None])[:, 0].exp()
        return -(right * (1 - rows.flattened) + rows.flattened / scores.shape[1] + 1e-9).log().mean()

    def change(scores: Tensor) -> Tensor:
        return F.kl_div(scores, before, reduction="batchmean", log_target=True)

    def loss(powers: Tensor) -> Tensor:
        scores = log_probs(clean, powers)
        fit = nll(copies, log_probs(copies, powers)) + constants.CLEAN_WEIGHT * (nll(clean, scores) + change(scores))
        return fit + (constants.POWER_RIDGE + 2 / len(clean.labels)) * powers.square().sum()

    powers = minimise(
        loss, [(-2.0 * name.startswith(HEATING), float(images and name == "faintness")) for name in names]
    )
    while change(log_probs(clean, powers)) > constants.CLEAN_CHANGE:
        powers = 0.9 * powers
    return adaptive.replaced(powers=powers[:, None])
