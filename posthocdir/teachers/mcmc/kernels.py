"""SGLD and SGHMC as kernels for `pyro.infer.MCMC`. Importing this imports pyro, so use `runtime.require`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from pyro.infer import MCMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor


class LangevinKernel(MCMCKernel):
    """SGLD (Welling and Teh, 2011): θ ← θ − h S² ∇U + √(2 h T) S ξ, whose target is exp(−U / T).

    Parameters
    ----------
    gradient
        An unbiased estimate of ∇U at θ.
    scale
        S, a constant diagonal preconditioner.
    intervals
        For each draw, the step sizes h that lead to it. The driver stores every draw, so thinning happens here.
    """

    transforms: dict = {}

    def __init__(
        self,
        gradient: Callable[[Tensor], Tensor],
        start: Tensor,
        scale: Tensor,
        intervals: Iterator[Sequence[float]],
        temperature: float = 1.0,
    ) -> None:
        self.gradient = gradient
        self.scale = scale
        self.intervals = intervals
        self.temperature = temperature
        self._initial = {"weights": start}

    @property
    def initial_params(self) -> dict[str, Tensor]:
        return self._initial

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._initial = params

    def move(self, force: Tensor, step: float) -> Tensor:
        """The change in θ / S, given S ∇U."""
        return torch.randn_like(force).mul_(math.sqrt(2 * step * self.temperature)).sub_(force, alpha=step)

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = params["weights"].clone()
        for step in next(self.intervals):
            weights.addcmul_(self.scale, self.move(self.scale * self.gradient(weights), step))
        return {"weights": weights}

    def run(self, count: int) -> Tensor:
        """`count` draws, shaped (count, weights). Burn-in is part of the first interval."""
        # disable_validation=None leaves pyro's and torch's validation flags alone
        driver = MCMC(self, count, warmup_steps=0, disable_progbar=True, disable_validation=None)
        driver.run()
        return driver.get_samples()["weights"]


class HamiltonianKernel(LangevinKernel):
    """SGHMC (Chen et al., 2014): m ← (1 − α) m − √h S ∇U + √(2 α T) ξ, then θ ← θ + √h S m. α = 1 is SGLD."""

    def __init__(self, *args: Any, friction: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.friction, self.momentum = friction, torch.zeros_like(self._initial["weights"])

    def move(self, force: Tensor, step: float) -> Tensor:
        self.momentum.mul_(1 - self.friction).sub_(force, alpha=math.sqrt(step))
        self.momentum.add_(torch.randn_like(force), alpha=math.sqrt(2 * self.friction * self.temperature))
        return math.sqrt(step) * self.momentum
