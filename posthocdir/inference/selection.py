"""Rows worth labelling: a few that stand for many of the most doubtful.

Near-copies are thinned out, and the 10 n most doubtful rows are candidates. The picks S then greedily maximise
Σ doubt(x) · max over S of exp(−‖x − s‖² / r²). The scale r is the radius
within which n rows can cover the pool, which no number of copies changes.
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batch import Batch
from ..runtime.arguments import check_count
from ..runtime.arrays import Arrays, spread_over
from .predictor import Predictor

MAX_PICKS, MAX_CANDIDATES = 4096, 8192
CANDIDATES_PER_PICK = 10
HELD_VALUES = 2**25  # coordinates in memory; past that the rows so far are cut down to their candidates
NEAR_COPY = 0.25  # of r
UNFAMILIAR = 0.25  # the least doubt of a row that is flagged
DOUBTFUL_SHARE = 0.1  # of a row's predictions, since most pixels and tokens are plain background
BLOCK = 512


class Pool(NamedTuple):
    points: Tensor
    doubt: Tensor
    indices: Tensor

    def take(self, rows: Tensor) -> "Pool":
        return Pool(*(column[rows] for column in self))


def _radius(pool: Pool, n: int) -> float:
    """How far the rest lie from n rows chosen farthest first, among an even sample."""
    points = pool.points[:: len(pool.points) // MAX_CANDIDATES + 1]
    points = (points - points.median(0).values).double()
    squares = points.square().sum(1)
    gaps, far = torch.full_like(squares, torch.inf), 0
    for _ in range(min(max(n, 20), len(points) // 2 + 1, 512)):
        gaps = gaps.minimum(squares + squares[far] - 2 * points @ points[far])
        far = int(gaps.argmax())
    return max(float(gaps[far].clamp_min(0).sqrt()), 1e-3 * float(squares.median().sqrt()), 1e-12)


def _candidates(pool: Pool, n: int) -> tuple[Pool, float]:
    """The most doubtful rows that are no near-copy of a more doubtful one, with copies added only to reach n."""
    radius, order = _radius(pool, n), pool.doubt.argsort(descending=True, stable=True)
    wanted, kept = min(CANDIDATES_PER_PICK * n, MAX_CANDIDATES), order[:0]
    for block in order.split(BLOCK):
        points = pool.points[block].double()
        fresh = ~(torch.cdist(points, pool.points[kept].double()) < NEAR_COPY * radius).any(1).numpy()
        close = (torch.cdist(points, points) < NEAR_COPY * radius).numpy()
        for row in range(len(block)):
            if fresh[row]:
                fresh[row + 1 :] &= ~close[row, row + 1 :]
        if len(kept := torch.cat([kept, block[fresh]])[:wanted]) == wanted:
            break
    spare = order[~torch.isin(order, kept)][: max(n - len(kept), 0)]
    return pool.take(torch.cat([kept, spare])), radius


def _herd(pool: Pool, radius: float, n: int) -> list[int]:
    """A row's gain can only fall, so it is worked out again only when it leads."""
    points = (pool.points - pool.points.median(0).values) / radius
    kernel = torch.cdist(points, points).square_().neg_().exp_().fill_diagonal_(1).numpy()
    doubt = pool.doubt.numpy()
    queue, covered = sorted(zip((-kernel @ doubt).tolist(), range(len(doubt)), strict=True)), 0 * doubt
    picks: list[int] = []
    while len(picks) < n:
        row = heapq.heappop(queue)[1]
        gain = float((kernel[row] - covered).clip(0) @ doubt)
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            covered = covered.clip(kernel[row])
            picks.append(row)
    return picks


def _joined(parts: list[Pool]) -> Pool:
    return Pool(*map(torch.cat, zip(*parts, strict=True)))


def _doubt(predictor: Predictor, outputs: Arrays) -> Tensor:
    """One less the gap between the two likeliest classes. A row has the mean of its most doubtful predictions."""
    top = torch.tensor(predictor.network.task.likelihood.by_class(outputs["probs"])).topk(2).values
    doubts = (1 - top[..., 0] + top[..., 1]).float()
    real = torch.tensor(outputs["mask"]) if "mask" in outputs else torch.ones(len(top), dtype=torch.bool)
    real = spread_over(real, doubts).expand_as(doubts).reshape(len(top), -1)
    ordered = (doubts.reshape(len(top), -1) * real).sort(descending=True).values
    counts = (DOUBTFUL_SHARE * real.sum(1, keepdim=True)).ceil().clamp_min(1)
    return (ordered.cumsum(1).gather(1, counts.long() - 1) / counts)[:, 0]


def select_rows(predictor: Predictor, batches: Iterable[Batch], n: int) -> Tensor:
    check_count(n, "n")
    if n > MAX_PICKS:
        raise ValueError(f"n={n} is over the limit. Pick at most {MAX_PICKS:,} rows, label them, and pick again.")
    parts, count, held = [], 0, 0
    for batch in batches:
        outputs, points = predictor.located(batch)
        doubt = _doubt(predictor, outputs).clamp_min(UNFAMILIAR * torch.tensor(outputs["is_ood"]) + 1e-6)
        parts.append(Pool(points, doubt, torch.arange(count, count := count + len(batch))))
        if (held := held + points.numel()) > HELD_VALUES:
            parts, held = [_candidates(_joined(parts), n)[0]], 0
    if count < n:
        raise ValueError(f"n={n} is more than the {count} rows in the pool. Pass a smaller n.")
    pool, radius = _candidates(_joined(parts), n)
    return pool.indices[_herd(pool, radius, n)]
