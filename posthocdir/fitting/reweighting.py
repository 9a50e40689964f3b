"""Factors on each class's probability: vector scaling (Guo et al., 2017), and the correction for another prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime.arrays import as_array
from ..runtime.fitted import FittedModule
from ..tasks.labels import UNLABELLED
from ..tasks.likelihoods import Categorical
from ..tasks.masks import centred
from .statistics import minimise

WIDTHS = (0.1, 0.3, 1.0, 3.0, 10.0)  # of the prior on each class's slope and offset, in nats
FOLDS = 5
MOST_VALUES = 2**18  # positions × outputs that are fitted on


class VectorScaling(FittedModule):
    """The logarithm of each output's factor is its slope times its logit, plus its offset."""

    slopes: Tensor
    offsets: Tensor

    def forward(self, logits: Tensor, likelihood: Categorical) -> Tensor:
        """Shaped as the probabilities are, with the classes second."""
        x = logits.clamp(-100, 100) if likelihood.independent else centred(logits)
        return likelihood.choices(torch.addcmul(self.offsets, self.slopes, x.movedim(1, -1)).movedim(-1, 1))


def fit_vector_scaling(probs: Tensor, logits: Tensor, y: Tensor, likelihood: Categorical) -> VectorScaling | None:
    """On flat positions, over and above the temperature in `probs`. None where that is as good.

    A Gaussian prior holds every slope and offset to 0. Its width is the narrowest whose cross-validated loss is within
    a standard error of the best, so with few rows or many classes nothing changes.
    """
    x = logits.clamp(-100, 100) if likelihood.independent else centred(logits)
    middle = x.mean(0)
    spread = (x - x.mean(0)).square().mean().sqrt().clamp_min(1e-6)
    base = probs.clamp_min(1e-30).log()

    def scaling(values: Tensor) -> VectorScaling:
        slopes, offsets = values[1:].view(2, -1)
        slopes = (slopes + values[0]) / spread  # the first is common to all: a bias hides the right temperature
        return VectorScaling(slopes=slopes, offsets=offsets - slopes * middle)

    def losses(values: Tensor, rows: Tensor) -> Tensor:
        found = F.cross_entropy(base[rows] + scaling(values)(logits[rows], likelihood), y[rows], reduction="none")
        return found.reshape(len(found), -1).sum(1)

    def fitted(width: float, rows: Tensor) -> Tensor:
        def loss(values: Tensor) -> Tensor:
            return losses(width * values, rows).sum() + values.square().sum() / 2

        return width * minimise(loss, [(-1e3, 1e3)] * (1 + 2 * x.shape[1]))

    folds, everything = (
        torch.arange(len(y)) * FOLDS // len(y),
        torch.ones(len(y), dtype=torch.bool),
    )  # rows stay together
    tried = [losses(torch.zeros(1 + 2 * x.shape[1]), everything)]
    for width in WIDTHS if len(y) >= 2 * FOLDS else ():
        tried.append(torch.cat([losses(fitted(width, folds != fold), folds == fold) for fold in range(FOLDS)]))
        if tried[-1].sum() > tried[-2].sum() and len(tried) > 2:
            break
    gaps = torch.stack(tried) - min(tried, key=torch.sum)
    choice = int((gaps.mean(1) <= gaps.std(1).nan_to_num() / len(y) ** 0.5).int().argmax())
    return scaling(fitted(WIDTHS[choice - 1], everything)) if choice else None


def implied_prior(probs: Tensor, y: Tensor) -> Tensor:
    """The classes' shares under which these probabilities are calibrated, shaped as a row of them.

    Without labels that is their mean. Labels show by what factors they would have to be reweighted for these rows,
    whose own shares may be any, and those factors are divided out.
    """
    probs, labelled = probs.double(), (y != UNLABELLED).reshape(len(y), -1).any(1)
    judged, y = probs[labelled], y[labelled]
    known, factors = (y != UNLABELLED).double(), torch.ones_like(probs[0])
    counts = torch.zeros_like(factors).scatter_add_(0, y.clamp_min(0), known)
    for _ in range(50):
        totals = torch.einsum("rk...,k...->r...", judged, factors).clamp_min(1e-12)
        factors = factors * (counts + 1) / (factors * torch.einsum("rk...,r...->k...", judged, known / totals) + 1)
    return F.normalize((F.normalize(probs * factors, 1, 1).sum(0) + 0.5) / factors, 1, 0).float()


def checked_prior(prior: Any, classes: np.ndarray, likelihood: Categorical) -> Tensor:
    """The user's shares, shaped as `implied_prior` is."""
    prior = prior.to_dict() if hasattr(prior, "to_dict") and set(prior.index) <= set(classes.tolist()) else prior
    if isinstance(prior, Mapping):
        if set(prior) != set(classes.tolist()):
            raise ValueError(
                f"prior= names {list(prior)[:10]}. Give a share for each of the classes {classes[:10].tolist()}."
            )
        prior = [prior[name] for name in classes.tolist()]
    shares = as_array(prior)
    valid = shares.shape == classes.shape and shares.dtype.kind in "iuf" and bool(((shares >= 0) & (shares <= 1)).all())
    if not valid or not (likelihood.independent or abs(shares.sum() - 1) < 0.02):
        total = "" if likelihood.independent else ", which sum to 1"
        raise ValueError(f"prior= must hold a share between 0 and 1 for each of the {len(classes)} classes{total}.")
    present = torch.tensor(shares, dtype=torch.float32)
    return (torch.stack([1 - present, present]) if likelihood.independent else present).clamp_min(1e-9)
