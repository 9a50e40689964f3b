"""The chance that a prediction is wrong."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ..runtime.arrays import Arrays
from ..runtime.fitted import FittedModule

FEWEST_ERRORS = 10  # and as many right answers
TINY = 1e-30


def doubted(probs: Tensor, label: Tensor) -> Tensor:
    """One minus the probability of `label`, summed over the other classes so that confident rows keep their order."""
    return probs.scatter(1, label[:, None], 0.0).sum(1)


def _log_odds(risk: Tensor) -> Tensor:
    return (risk.clamp_min(TINY) / (1 - risk).clamp_min(1e-7)).log()


class RiskModel(FittedModule):
    """A logistic regression on the log-odds of `doubted` and, if the head gives it, on "rival"."""

    slope: float
    rival_slope: float
    offset: float

    def forward(self, risk: Tensor, rival: Tensor | None) -> Tensor:
        logit = self.slope * _log_odds(risk) + self.offset
        return (logit if rival is None else logit + self.rival_slope * rival).sigmoid()


def fit_risk(predictions: Arrays) -> RiskModel | None:
    """From the "risk", "right" and any "rival" of labelled validation rows. None if they hold too few errors."""
    wrong = ~predictions["right"]
    if min(wrong.sum(), (~wrong).sum()) < FEWEST_ERRORS:
        return None
    columns = [_log_odds(torch.tensor(predictions["risk"])).numpy(), predictions.get("rival", 0.0 * wrong)]
    regression = LogisticRegression().fit(np.column_stack(columns).astype(np.float64), wrong)
    slope, rival_slope = regression.coef_[0].tolist()
    return (
        RiskModel(slope=slope, rival_slope=rival_slope, offset=float(regression.intercept_[0])) if slope > 0 else None
    )
