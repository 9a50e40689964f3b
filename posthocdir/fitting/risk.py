"""The chance that a prediction is wrong."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime.arrays import Arrays
from ..runtime.fitted import FittedModule
from .statistics import minimise

FEWEST_ERRORS = 10  # and as many right answers
TINY = 1e-30
PRIOR_WIDTHS = (1.0, 1.0, 3.0)  # of the two slopes and the offset, around those that leave the probability as it is


def doubted(probs: Tensor, label: Tensor) -> Tensor:
    """One minus the probability of `label`, summed over the other classes so that confident rows keep their order."""
    return probs.scatter(1, label[:, None], 0.0).sum(1)


class RiskModel(FittedModule):
    """A logistic regression on the log-odds of `doubted` and, if the head gives it, on "rival"."""

    slope: float
    rival_slope: float
    offset: float

    def forward(self, risk: Tensor, rival: Tensor | None) -> Tensor:
        logit = torch.rsub(_log_odds(risk), self.offset, alpha=-self.slope)
        return (logit if rival is None else logit.add(rival, alpha=self.rival_slope)).sigmoid()


def _log_odds(risk: Tensor) -> Tensor:
    return risk.clamp(TINY, 1 - 1e-7).logit()


def fit_risk(predictions: Arrays) -> RiskModel | None:
    """From the "risk", "right" and any "rival" of labelled validation rows. None if they hold too few errors."""
    wrong = torch.tensor(~predictions["right"]).float()
    if min(wrong.sum(), (1 - wrong).sum()) < FEWEST_ERRORS:
        return None
    odds, widths = _log_odds(torch.tensor(predictions["risk"]).float()), torch.tensor(PRIOR_WIDTHS)
    rival = torch.tensor(predictions.get("rival", np.zeros(len(odds)))).float()
    x = torch.stack([odds, rival, torch.ones_like(odds)], 1)

    def loss(change: Tensor) -> Tensor:
        return (
            F.binary_cross_entropy_with_logits(odds + x @ change, wrong, reduction="sum")
            + (change / widths).square().sum() / 2
        )

    slope, rival_slope, offset = minimise(loss, [(-0.95, 20), (0, 20), (-50, 50)], steps=100).tolist()
    return RiskModel(slope=1 + slope, rival_slope=rival_slope, offset=offset)
