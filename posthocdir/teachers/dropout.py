"""Monte Carlo dropout, with masks that are a function of the sample and not of the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..fitting.context import FitContext, Need
from ..inference.sampling import SampledNetwork
from ..models.network import Network
from ..runtime.arguments import check_count, check_fraction
from ..runtime.generators import draw_seed
from .base import PosteriorEstimator

PRIME = 2**31 - 1
OFFSETS = (1_013_904_223, 1_664_525_011)
CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d)
Change = Callable[[int, Tensor, float, bool], Tensor]  # (site, activations, rate, whether by channel)


class _Sites(TorchFunctionMode):
    """Passes the activations at each dropout site through `change`.

    A mode sees layers and functional calls alike, holds for one thread only, and leaves the model in eval mode. The
    sites are the model's own dropouts or, if `inserted`, the inputs of its dense layers.
    """

    def __init__(self, change: Change, inserted: bool) -> None:
        super().__init__()
        self.change, self.inserted, self.count = change, inserted, 0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        own = (func is F.dropout or func in CHANNEL_DROPOUTS) and kwargs["p"] > 0
        if args and (func is F.linear if self.inserted else own):
            self.count += 1
            args = (self.change(self.count - 1, args[0], kwargs.get("p", 0.0), func in CHANNEL_DROPOUTS), *args[1:])
        return func(*args, **kwargs)


def uniform_field(
    x: Tensor, axes: list[int], key: int, modulus: int = PRIME, offsets: Sequence[int] = OFFSETS
) -> Tensor:
    """Uniform values that broadcast against `x`. Each is a hash of `key` and of its position along `axes`."""

    def scramble(state: Tensor) -> Tensor:
        for offset in offsets:
            state = (state + offset) % modulus
            state = (state * state % modulus) * state % modulus
        return state

    state = scramble(torch.full([1] * x.ndim, key % modulus, device=x.device))
    for axis in axes:
        position = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
        state = scramble(state + position)
    return state.float() / modulus


class Thinned(SampledNetwork):
    """Each sample is one thinned network: every row meets the same masks."""

    network: Network
    n_samples: int
    seed: int
    rate: float | None  # None is each site's own
    inserted: bool
    shared_axes: list[list[int]]  # at each site, the axes along which a mask repeats
    hash_modulus: int = PRIME
    hash_offsets: Sequence[int] = OFFSETS

    def sample_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        return torch.stack([self._logits(inputs, sample) for sample in range(self.n_samples)], 1)

    def _logits(self, inputs: dict[str, Tensor], sample: int) -> Tensor:
        def drop(site: int, x: Tensor, rate: float, by_channel: bool) -> Tensor:
            if self.inserted and site == 0 and len(self.shared_axes) > 1:
                return x
            shared = self.shared_axes[site] if site < len(self.shared_axes) else [0]
            axes = [axis for axis in range(2 if by_channel else x.ndim) if axis not in shared]
            rate = self.rate or rate
            key = self.seed + site * self.n_samples + sample
            keep = uniform_field(x, axes, key, self.hash_modulus, self.hash_offsets) >= rate
            return x * keep.to(x.dtype) / (1 - rate if rate < 1 else 1)

        with _Sites(drop, self.inserted):
            return self.network(inputs).logits


@torch.no_grad()
def _site_shapes(network: Network, inputs: dict[str, Tensor], inserted: bool) -> list[torch.Size]:
    shapes = []

    def record(site: int, x: Tensor, rate: float, by_channel: bool) -> Tensor:
        shapes.append(x.shape)
        return x

    with _Sites(record, inserted):
        network(inputs)
    return shapes


@dataclass(kw_only=True, eq=False, repr=False)
class MCDropout(PosteriorEstimator):
    """The trained model with its dropout left on (Gal and Ghahramani, 2016).

    A unit is zeroed with probability p, or else scaled by 1 / (1 − p). Nothing is trained, no labels are needed, and
    BatchNorm keeps its statistics. `nn.Dropout`, its channel-wise versions and their functional forms count. Dropout
    inside PyTorch's attention and recurrent layers stays off.

    Parameters
    ----------
    n_samples : int
        Each costs a forward pass.
    rate : float or None
        p. None is the model's own. A model without dropout needs it, and then gets dropout before every dense
        layer but the first. That measures sensitivity, and is no approximation of a posterior.
    """

    n_samples: int = 20
    rate: float | None = None

    _takes_tasks = True

    def _data_needed(self) -> Need:
        return Need.SAMPLE

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_count(self.n_samples, "n_samples", 2)
        if self.rate is not None:
            check_fraction(self.rate, "rate")

    def _runs_network(self) -> bool:
        return True

    def _check_network(self, network: Network) -> None:
        network.require_separable("MCDropout finds the axis of the rows by varying their number, so it")
        if isinstance(network.model, torch.jit.ScriptModule):
            raise ValueError("Dropout cannot be switched on inside TorchScript. Pass an nn.Module, or use Laplace().")

    def _solve(self, context: FitContext) -> nn.Module:
        network, rows = context.network, context.rows.groups[0]
        most = rows.size_within(3)
        fewer, more = (rows.take(torch.arange(count) % len(rows)).inputs for count in (max(most - 1, 1), most))
        inserted = self.rate is not None and not _site_shapes(network, fewer, inserted=False)
        shapes = _site_shapes(network, fewer, inserted)
        if not shapes:
            raise ValueError(
                "The model runs no dropout and has no dense layer to add it to. Use another teacher, such as Laplace()."
                if inserted
                else "The model runs no dropout, so its samples would all be equal. Pass rate=0.1 to add dropout "
                "before its dense layers, or use another teacher, such as Laplace()."
            )
        # The axes that grow with the batch hold rows, wherever the model has put them
        grown = zip(shapes, _site_shapes(network, more, inserted), strict=False)
        shared = [[axis for axis in range(len(a)) if a[axis] != b[axis] or a[axis] == most == 1] for a, b in grown]
        return Thinned(
            network=network,
            n_samples=int(self.n_samples),
            seed=draw_seed(),
            rate=None if self.rate is None else float(self.rate),
            inserted=inserted,
            shared_axes=shared,
        )
