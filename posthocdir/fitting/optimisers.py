"""The optimisers that torch lacks, or is slow to import."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
MOMENTUM = 0.9  # this and the rest are Muon's
RELATIVE_STEP = 10  # times the learning rate: the length of a step, as a share of its matrix's starting norm
MAX_SIDE = 2048  # a step costs the cube of a matrix's shorter side
POLYNOMIAL = (3.4445, -4.775, 2.0315)  # Jordan et al.'s, which in five rounds takes singular values to about 1


class AdamW:
    """torch's AdamW without its `Optimizer` class, which imports the compiler and takes longer than a small fit.

    `parameters` may be groups, each with its own "lr".
    """

    def __init__(self, parameters: Iterable, rate: float, weight_decay: float) -> None:
        given = list(parameters)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self.param_groups = [{"lr": rate, **group} for group in groups]
        self.weight_decay = weight_decay
        self.state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in (weight for weight in weights if weight not in self.state):
                count = torch.zeros((), dtype=torch.float32, device=weight.device)
                self.state[weight] = torch.zeros_like(weight), torch.zeros_like(weight), count
            means, squares, counts = map(list, zip(*map(self.state.__getitem__, weights), strict=True))
            tensors = weights, [weight.grad for weight in weights], means, squares, list[Tensor](), counts
            adamw(*tensors, fused=True, lr=group["lr"], weight_decay=self.weight_decay, **SETTINGS)


def orthogonalised(matrix: Tensor) -> Tensor:
    """About U Vᵀ, where `matrix` is U S Vᵀ, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x, (a, b, c) = matrix / matrix.norm().clamp_min(1e-20), POLYNOMIAL
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def inner_matrices(module: nn.Module) -> list[nn.Parameter]:
    """The weights of the dense and convolutional layers but the last, whose rows are classes."""
    layers = [m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    tables = {m.weight for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    weights = dict.fromkeys(layer._parameters.get("weight") for layer in layers[:-1])
    return [
        weight
        for weight in weights
        if weight is not None and weight.requires_grad and weight not in tables and weight.any()
        if min(len(weight), weight[0].numel()) <= MAX_SIDE
    ]


class Muon(torch.optim.Optimizer):
    """Nesterov's momentum with its singular values all set to one (Jordan et al., 2024), and decoupled weight decay.

    Gradients favour a few directions of each weight matrix, so a short run leaves the rest as they were. Steps follow
    each matrix's size, so any scale will do. torch's own Muon takes no convolutions, and works in bfloat16, which most
    CPUs only emulate.
    """

    def __init__(self, weights: Iterable[nn.Parameter], rate: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": rate, "weight_decay": weight_decay})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"momentum": torch.zeros_like(weight), "norm": weight.detach().norm()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            momentum = state["momentum"].mul_(MOMENTUM).add_(weight.grad)
            direction = orthogonalised(weight.grad.add(momentum, alpha=MOMENTUM).flatten(1))
            direction *= RELATIVE_STEP * group["lr"] * state["norm"] / direction.norm().clamp_min(1e-20)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.reshape(weight.shape))
