"""Ways to move rows away from the data, for images, tables and tokens alike."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..data.rows import Rows
from ..evaluation.images import has_channels_last
from ..models.network import Network
from ..runtime import draws

ROWS_PER_KIND = 32
Kind = Callable[[Tensor, Tensor], Tensor]  # from rows in random order, and a strength for each between 0 and 1


def _spread(x: Tensor) -> Tensor:
    return x.std((0, 2, 3) if x.ndim == 4 else 0, correction=0, keepdim=True)


def _some(x: Tensor, share: Tensor) -> Tensor:
    if x.ndim != 4:
        return draws.rand(x.shape) < share
    return F.interpolate((draws.rand(len(x), 1, 4, 4) < share).float(), size=x.shape[2:]) > 0


def noise(x: Tensor, strength: Tensor) -> Tensor:
    return x + strength * _spread(x) * draws.randn(x.shape)


def offset(x: Tensor, strength: Tensor) -> Tensor:
    """Each channel of an image, or each column of anything else, moved by a constant."""
    return x + strength * _spread(x) * draws.randn((*x.shape[:2], 1, 1) if x.ndim == 4 else x.shape[1:])


def mix(x: Tensor, strength: Tensor) -> Tensor:
    return torch.lerp(x, x.roll(1, 0), strength / 2)


def swap(x: Tensor, strength: Tensor) -> Tensor:
    return torch.where(_some(x, strength / 2), x.roll(1, 0), x)


def blank(x: Tensor, strength: Tensor) -> Tensor:
    return torch.where(_some(x, strength / 2), x.median(0).values, x)


def fade(x: Tensor, strength: Tensor) -> Tensor:
    return torch.lerp(x, x.mean((2, 3), keepdim=True), 0.85 * strength)


def blur(x: Tensor, strength: Tensor) -> Tensor:
    """A Gaussian blur, up to 6% of the shorter side wide."""
    widths = 0.06 * min(x.shape[2:]) * strength.flatten()
    reach = int(2.5 * widths.max()) + 1
    kernels = (-((torch.arange(-reach, reach + 1) / widths[:, None]).square()) / 2).softmax(1)
    planes = F.pad(x.transpose(0, 1), [reach] * 4, mode="replicate")
    for shaped in (kernels[:, None, :, None], kernels[:, None, None, :]):
        planes = F.conv2d(planes, shaped, groups=len(x))
    return planes.transpose(0, 1).contiguous()


def warp(x: Tensor, strength: Tensor) -> Tensor:
    """A random affine map, which turns, shears, stretches and moves the image a little."""
    maps = torch.eye(2, 3) + strength[:, 0] * torch.tensor([0.25, 0.25, 0.175]) * draws.randn(len(x), 2, 3)
    grid = F.affine_grid(maps, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def rotate(x: Tensor, _: Tensor) -> Tensor:
    return x.rot90(int(draws.randint(1, 4, ())) if x.shape[2] == x.shape[3] else 2, (2, 3))


def shift(x: Tensor, _: Tensor) -> Tensor:
    return x.roll([int(draws.randint(size, ())) for size in x.shape[2:]], (2, 3))


def swap_tokens(ids: Tensor, real: Tensor | None, share: Tensor | None = None) -> Tensor:
    """Take some values from the same position of other rows, so that every id stays valid and padding stays put."""
    share = 0.2 + 0.8 * draws.rand(len(ids), *[1] * (ids.ndim - 1)) if share is None else share
    chosen = draws.rand(ids.shape) < share
    if real is not None and real.shape == ids.shape:
        inner = real & real.roll(1, -1) & real.roll(-1, -1)  # special tokens sit at the two ends
        inner[..., 0] = inner[..., -1] = False
        chosen &= inner & inner.roll(1, 0)
    return torch.where(chosen, ids.roll(1, 0), ids)


# Each kind, and whether it keeps the label
VECTORS: list[tuple[Kind, bool]] = [(noise, True), (swap, True), (offset, True), (mix, True), (blank, True)]
IMAGES: list[tuple[Kind, bool]] = [
    *[(kind, True) for kind in (noise, offset, fade, blur, warp)],
    *[(kind, False) for kind in (mix, swap, blank, rotate, shift)],
]


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2) if has_channels_last(x) else x


def _perturbed(batch: Batch, network: Network, turn: int, ranges: dict[str, tuple[Tensor, Tensor]]) -> Batch:
    """One kind of perturbation, on each floating-point input and on the first input if it holds ids."""
    inputs, keeps_label, strengths = dict(batch.inputs), True, 0.1 + 0.9 * draws.rand(len(batch))
    for position, (key, x) in enumerate(batch.inputs.items()):
        strength = strengths.view(-1, *[1] * (x.ndim - 1))
        if key in ranges:
            kinds = IMAGES if x.ndim == 4 else VECTORS
            kind, keeps = kinds[turn % len(kinds)]
            x, (low, high) = _channels_first(x), ranges[key]
            changed = (
                kind(x.float().where(x == x, (low + high) / 2), strength).clamp(low, high).to(x.dtype).where(x == x, x)
            )
            inputs[key] = changed.permute(0, 2, 3, 1).contiguous() if has_channels_last(batch.inputs[key]) else changed
            keeps_label = keeps_label and keeps
        elif position == 0 and key != network.padding.key(batch.inputs):
            inputs[key] = swap_tokens(x, network.padding.real(batch.inputs), strength / 2)
    return replace(batch, inputs=inputs, y=None, extra={"keeps_label": torch.full((len(batch),), keeps_label)})


def _ranges(group: Batch, network: Network) -> dict[str, tuple[Tensor, Tensor]]:
    """The bounds of each floating-point input. A model may rely on them, as a logarithm or a cast to an index does."""
    ranges = {}
    for key, x in group.inputs.items():
        if key != network.padding.key(group.inputs) and (x.is_floating_point() or all(network.float_inputs)):
            x, over = _channels_first(x), (0, 2, 3) if x.ndim == 4 else 0
            low, high = (x.float().where(x == x, end) for end in (torch.inf, -torch.inf))  # the model may fill in NaN
            ranges[key] = (
                low.amin(over, keepdim=True).nan_to_num(0, 0),
                high.amax(over, keepdim=True).nan_to_num(0, 0, 0),
            )
    return ranges


def perturb(batch: Batch, network: Network) -> Batch:
    """One random kind of perturbation."""
    return replace(_perturbed(batch, network, int(draws.randint(len(IMAGES), ())), _ranges(batch, network)), extra={})


def traced_copies(rows: Rows, network: Network, count: int) -> Rows:
    """`perturbed_rows`, with the columns "source", the row that each was made from, and "keeps_label"."""
    if not rows.separable or not len(rows) or network.signature.stored:
        return Rows()
    share, start = count / len(rows), 0
    batches: list[Batch] = []
    for group in rows.groups:
        wanted, ranges = round(share * len(group)), _ranges(group, network)
        order = torch.cat([draws.randperm(len(group)) for _ in range(int(share) + 1)])[:wanted]
        for chosen in order.split(ROWS_PER_KIND) if wanted else ():
            copies = _perturbed(group.take(chosen), network, len(batches), ranges)
            batches.append(copies.with_extra(source=start + chosen))
        start += len(group)
    return Rows(batches)


def perturbed_rows(rows: Rows, network: Network, count: int) -> Rows:
    """About `count` unlabelled rows, each a perturbed copy of one in `rows`. None if those cannot be taken apart."""
    return Rows(replace(group, extra={}) for group in traced_copies(rows, network, count).groups)
