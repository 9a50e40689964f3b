"""Each depth of a network, as a few coordinates of one joint space, and the distances that are measured there.

A classifier's last features keep only what tells its own classes apart, so an unseen class can land among a known
one. Its input and inner layers keep more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..fitting.statistics import class_means, clusters, leading_axes, mean_square, offsets_from, whitening
from ..runtime import draws
from ..runtime.fitted import FittedModule
from . import constants

EMPTY = 1e30  # the squared length of a place that no prototype fills
QUERIES, NEIGHBOURS = 1000, 5000  # the rows that measure a depth's skill
MOST_REGRESSED = 2048  # classes whose means are regressed on their weights


class Depth(FittedModule):
    """The input, an inner layer or the last features."""

    matrix: Tensor  # (values, coordinates): its joint coordinates, and then any whitened channels
    joint: int  # how many are joint
    unit: bool  # whether each row is first scaled to unit length. A dense table's columns have units of their own


class Distances(NamedTuple):
    """Squared, and shaped (rows, 1) but for `channels` and `points`."""

    own: Tensor  # to the predicted class's nearest prototype
    rival: Tensor  # to the nearest of all other classes
    channels: Tensor  # Mahalanobis, from the predicted class's mean, with a column for each depth that has channels
    length: Tensor  # of the last features, not squared
    points: Tensor  # the joint coordinates themselves


class JointSpace(FittedModule):
    depths: list[Depth]
    centre: Tensor  # of all depths' values, side by side
    means: Tensor  # (classes, coordinates): those of the whitened channels, and 0 at the joint coordinates
    prototypes: Tensor  # (places × classes, joint coordinates), times −2
    squared_lengths: Tensor  # of the prototypes, as a column
    nearest: float = constants.NEAREST

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.widths, sizes = ([depth.matrix.shape[axis] for depth in self.depths] for axis in (0, 1))
        unit = self.centre.new_tensor([depth.unit for depth in self.depths])
        joint = torch.cat([torch.arange(depth.matrix.shape[1]) < depth.joint for depth in self.depths]).to(unit)
        starts = [sum(sizes[:i]) + j for i, depth in enumerate(self.depths) for j in range(depth.joint)]
        # Sums over each depth are taken as products with these, so that all depths take one operation
        owners = torch.block_diag(*(unit.new_ones(1, width) for width in self.widths))
        channels = torch.block_diag(*(unit.new_ones(1, size) for size in sizes)) * (1 - joint)
        whitened = [i for i, depth in enumerate(self.depths) if sizes[i] > depth.joint]
        derived = {
            "owners": owners,
            "squared": owners * unit[:, None],
            "least": 1 - unit + 1e-24,
            "joint": torch.tensor(starts, device=unit.device),
            "segments": torch.cat([joint[None], channels[whitened]]),
        }
        for name, value in derived.items():
            self.register_buffer(name, value, persistent=False)

    def _mapped(self, activations: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Every coordinate, and each depth's length. Centring first keeps the products from rounding badly."""
        buffers: Any = self._buffers  # which is quicker than a module's attributes
        x = torch.cat(list(activations), 1)
        lengths = F.linear(x * x, buffers["squared"], buffers["least"]).sqrt()
        centred = torch.addcdiv(buffers["centre"], x, lengths.mm(buffers["owners"]), value=-1)
        parts = zip(centred.split_with_sizes(self.widths, 1), self.depths, strict=True)
        return torch.cat([part.mm(depth.matrix) for part, depth in parts], 1), lengths

    def coordinates(self, activations: Sequence[Tensor]) -> Tensor:
        return self._mapped(activations)[0].index_select(1, self.get_buffer("joint"))

    def forward(self, activations: Sequence[Tensor], label: Tensor) -> Distances:
        """`label` is each row's predicted class, as a column."""
        buffers: Any = self._buffers
        (mapped, lengths), classes = self._mapped(activations), buffers["means"].shape[0]
        squares = F.linear((mapped - buffers["means"].index_select(0, label.view(-1))).square(), buffers["segments"])
        points = mapped.index_select(1, buffers["joint"])
        apart = torch.addmm(buffers["squared_lengths"], buffers["prototypes"], points.t())  # rows last, for speed
        apart = (apart.view(-1, classes, apart.shape[1]).amin(0) if apart.shape[0] > classes else apart).t()
        nearest = torch.cat([apart.gather(1, label), apart.scatter(1, label, EMPTY).amin(1, keepdim=True)], 1)
        squared_length, channels = squares.split_with_sizes([1, squares.shape[1] - 1], 1)
        own, rival = (nearest + squared_length).clamp_min(self.nearest).split_with_sizes([1, 1], 1)
        return Distances(own, rival, channels, lengths[:, -1:], points)


class Layer(NamedTuple):
    """The training rows at one depth."""

    values: Tensor
    cells: int = 0  # how many values, side by side, make one channel. With 0 it gets no Mahalanobis distance
    is_input: bool = False
    is_table: bool = False


def fit_space(layers: Sequence[Layer], y: Tensor, class_weights: Tensor, prototypes: int) -> JointSpace:
    """`y` holds the rows' classes, in random order, and `class_weights` the last layer's weights for each class."""
    estimate_means, fitted = _mean_estimator(class_weights, y), []
    for values, cells, is_input, is_table in layers:
        x = values if is_table else F.normalize(values)
        centre = x.mean(0)
        x = centre - x
        scale = torch.where((variance := x.square().mean(0)) > 0, variance.rsqrt(), 0) if is_table else None
        x = x if scale is None else x.mul_(scale)
        means, axes = estimate_means(x, is_input), leading_axes(x, constants.AXES)
        length = (points := x @ axes).norm(dim=1).mean()
        # A depth counts for as much as it tells of the class: the pixels of a digit tell much, and a photo's little
        factor = _skill(points, y) / length if length > 1e-2 else 0.0
        whitener = _whitener(x, means, y, cells) if cells else axes[:, :0]
        matrix = torch.cat([factor * axes, F.pad(whitener, (0, 0, 0, len(axes) - len(whitener)))], 1)
        depth = Depth(
            matrix=matrix if scale is None else scale[:, None] * matrix, joint=axes.shape[1], unit=not is_table
        )
        fitted.append((depth, centre, means @ matrix, factor * points))
    size = max(sum(float(points.square().sum()) for *_, points in fitted) / len(y), 1e-12) ** 0.5
    for depth, _, means, points in fitted:  # to a mean square length of 1, so that fits on like rows agree
        for joint in (depth.matrix[:, : depth.joint], means[:, : depth.joint], points):
            joint.div_(size)
    depths, centres, means, points = zip(*fitted, strict=True)
    middles = [own[:, : depth.joint] for depth, own in zip(depths, means, strict=True)]
    places = pad_sequence(
        _prototypes(torch.cat(points, 1), y, torch.cat(middles, 1), prototypes), padding_value=torch.nan
    ).flatten(0, 1)
    return JointSpace(
        depths=list(depths),
        centre=torch.cat(centres),
        means=torch.cat(
            [F.pad(own[:, depth.joint :], (depth.joint, 0)) for depth, own in zip(depths, means, strict=True)], 1
        ),
        prototypes=-2 * places.nan_to_num(0),
        squared_lengths=places.square().sum(1, keepdim=True).nan_to_num(EMPTY),
    )


def _mean_estimator(class_weights: Tensor, y: Tensor) -> Callable[[Tensor, bool], Tensor]:
    """From centred rows to each class's posterior mean, under a prior that classes with like weights have like means.

    A class with many rows gets their plain mean. One with few or none leans on its neighbours in the last layer.
    """
    counts, share = y.bincount(minlength=len(class_weights)).float(), constants.WEIGHTS_SHARE
    known = counts.topk(min(int(counts.count_nonzero()), MOST_REGRESSED)).indices
    unit = F.normalize(class_weights - class_weights.mean(0))
    likeness = share * unit @ unit[known].T

    def estimate(x: Tensor, is_input: bool) -> Tensor:
        plain, spare = class_means(x, y, len(counts)), len(x) - int(counts.count_nonzero())
        total = max(mean_square(x), 1e-20)
        within = mean_square(offsets_from(plain, y, x)) * len(x) / spare if spare > 5 else total / 2
        noise = (
            within / max(total - within, 1e-3 * total) / counts
        )  # of a plain mean, over the variance between classes
        noise = noise.where(counts > is_input, 1e9)  # the mean of one row's input would be that row
        covariance = likeness[known] + torch.diag(1 - share + noise[known])
        expected = likeness @ torch.linalg.solve(covariance, plain[known])
        return torch.lerp(expected, plain, ((1 - share) / (1 - share + noise))[:, None])

    return estimate


def _whitener(x: Tensor, means: Tensor, y: Tensor, cells: int) -> Tensor:
    """From a depth's values to its channels' sums, whitened by their covariance within classes (Lee et al., 2018).

    Random directions keep a whitened length nearly as it is (Johnson and Lindenstrauss, 1984), for far less work.
    """
    width = x.shape[1] // cells
    x, means = (values[:, : width * cells].unflatten(1, (width, cells)).sum(2) for values in (x, means))
    offsets = offsets_from(means, y, x)
    floor = constants.RIDGE * (1 + 10 * width / len(x)) * mean_square(offsets)
    matrix = whitening((offsets.T @ offsets).double() / len(x), max(floor, 1e-10))[0].float()
    if width > constants.DIRECTIONS:
        directions = torch.linalg.qr(draws.randn(width, constants.DIRECTIONS)).Q
        matrix = matrix @ directions * (width / constants.DIRECTIONS) ** 0.5
    return matrix.repeat_interleave(cells, 0)


def _skill(points: Tensor, y: Tensor) -> float:
    """How much more often than by chance a row's nearest neighbour shares its class."""
    others, y = points[:NEIGHBOURS], y[:NEIGHBOURS]
    apart = torch.addmm(others.square().sum(1), others[:QUERIES], others.T, alpha=-2).fill_diagonal_(torch.inf)
    chance = (y.bincount() / len(y)).square().sum()
    return max(float((y[apart.numpy().argmin(1)] == y[:QUERIES]).float().mean() - chance), 0.01)


def _prototypes(points: Tensor, y: Tensor, means: Tensor, budget: int) -> list[Tensor]:
    """Each class's k-means centres or, with too few rows, its mean. No centre is one row, so no file holds one."""
    found = list(means[:, None])
    for label in range(len(means) if budget >= 2 * len(means) else 0):
        rows = points[y == label]
        if (count := min(budget // len(means), len(rows) // constants.ROWS_PER_PROTOTYPE)) > 1:
            cluster = clusters(rows, count, init="random", max_iter=5)
            found[label] = class_means(rows, cluster, count)[cluster.bincount(minlength=count) > 1]
    return found
