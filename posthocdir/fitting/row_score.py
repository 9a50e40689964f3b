"""One score for a row from those of its positions, with the same false alarms at every size.

The score is a soft maximum, τ ln Σ exp(z / τ), of the standardised position scores z. A small unfamiliar part sets it
as a maximum would, and a mild change everywhere moves it as a mean would. It grows with the number of positions n, so
a multiple of ln n is taken off.
"""

import math

import torch
from torch import Tensor

from ..runtime.fitted import FittedModule

PARTS = 4  # that each held-out row is cut into, to see how the score grows
TAIL = 0.25  # the share of rows whose mean stands for the high scores
LEVEL = 0.92  # the quantile that is levelled over sizes
SLOPE_WIDTH = 0.5  # of the prior that holds the slope between rows to the one within them


class RowScore(FittedModule):
    logarithm: bool  # whether the position scores are positive, and are standardised on a log scale
    centre: float
    spread: float
    sizes: list[float]  # the least and the most ln n of the held-out rows
    slopes: list[float]  # under, within and over that range
    softness: float = 0.5  # τ
    reach: float = 1e4  # of any z

    def _standardised(self, scores: Tensor, mask: Tensor) -> Tensor:
        values = scores.flatten(1).clamp_min(1e-30).log() if self.logarithm else scores.flatten(1)
        z = ((values - self.centre) / self.spread).clamp(-self.reach, self.reach)
        return torch.where(mask.flatten(1), z, -self.reach)

    def shares(self, scores: Tensor, mask: Tensor) -> Tensor:
        """How much each position counts in its row's score: the derivative of the soft maximum, which sums to 1."""
        return (self._standardised(scores, mask) / self.softness).softmax(1).view_as(scores)

    def pooled(self, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The soft maximum and ln n, for positions shaped (rows, *positions)."""
        z = self._standardised(scores, mask)
        top = z.amax(1)
        mass = ((z - top[:, None]) / self.softness).clamp_min(-60).exp().sum(1)
        return top + self.softness * mass.log(), mask.flatten(1).float().sum(1).clamp_min(1).log()

    def forward(self, scores: Tensor, mask: Tensor) -> Tensor:
        pooled, size = self.pooled(scores, mask)
        low, high = self.sizes
        under, within, over = self.slopes
        return pooled - under * (size - low).clamp_max(0) - within * size.clamp(low, high) - over * (size - high).relu()


def fit_row_score(maps: list[tuple[Tensor, Tensor]], familiar: Tensor, logarithm: bool) -> RowScore:
    """From the held-out rows' position scores and masks, and a sample of the scores of familiar positions."""
    values = familiar.clamp_min(1e-30).log() if logarithm else familiar
    middle, high = values.quantile(torch.tensor([0.5, 0.95])).tolist()
    spread = max((high - middle) / 1.645, 1e-3)
    score = RowScore(logarithm=logarithm, centre=middle, spread=spread, sizes=[0.0, 0.0], slopes=[0.0] * 3)
    pooled, size = map(torch.cat, zip(*(score.pooled(*pair) for pair in maps), strict=True))
    filled = pooled > -score.reach / 2
    inner = _slope_within(score, maps)
    within = _slope_between(pooled[filled], size[filled], inner)
    # Outside the sizes seen, err toward fewer alarms: Σ exp(z / τ) grows at least as n does
    slopes = [min(inner, within, score.softness), within, max(inner, within, score.softness)]
    return score.replaced(sizes=[float(size[filled].min()), float(size.max())], slopes=slopes)


def _slope_within(score: RowScore, maps: list[tuple[Tensor, Tensor]]) -> float:
    """How much higher the high scores of whole rows are than those of their parts, for each factor of e in size."""
    wholes, parts = [], []
    for scores, mask in ((scores.flatten(1), mask.flatten(1)) for scores, mask in maps):
        counts = mask.sum(1, keepdim=True)
        part, long = (mask.cumsum(1) - 1) * PARTS // counts.clamp_min(1), counts[:, 0] >= PARTS
        wholes.append(score.pooled(scores, mask)[0][long])
        parts += [score.pooled(scores, mask & (part == i))[0][long] for i in range(PARTS)]
    if not (count := round(TAIL * sum(map(len, wholes)))):
        return score.softness
    rise = torch.cat(wholes).topk(count).values.mean() - torch.cat(parts).topk(PARTS * count).values.mean()
    return max(float(rise) / math.log(PARTS), 0.0)


def _slope_between(pooled: Tensor, size: Tensor, usual: float) -> float:
    """A quantile regression on ln n, which stays at `usual` where the rows' sizes are alike."""
    slopes = usual + torch.linspace(-3, 3, 401)
    residuals = pooled - slopes[:, None] * size
    residuals = residuals - residuals.quantile(LEVEL, 1, keepdim=True)
    loss = torch.maximum(LEVEL * residuals, (LEVEL - 1) * residuals).sum(1)
    # With an exponential tail of scale s, the loss over s is about a negative log-likelihood
    scale = max(float(residuals[len(slopes) // 2].relu().mean()) / (1 - LEVEL), 0.1)
    return float(slopes[(loss / scale + ((slopes - usual) / SLOPE_WIDTH).square() / 2).argmin()])
