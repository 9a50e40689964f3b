"""Private copies of users' models, their fingerprints, and the built-in network for tables."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..parts import Part

M = TypeVar("M", bound=nn.Module)


def is_model(candidate: Any) -> bool:
    """A module, or a skorch net."""
    return isinstance(candidate, nn.Module) or (hasattr(candidate, "module") and hasattr(candidate, "initialize"))


def not_a_model(candidate: Any) -> TypeError:
    return TypeError(
        f"A {type(candidate).__name__} cannot be wrapped. Pass a trained torch.nn.Module or a fitted skorch net, "
        "or call fit(X, y) to train a network."
    )


def unwrap(model: Any) -> nn.Module:
    """The module inside skorch, `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = getattr(model, "_orig_mod" if isinstance(model, nn.Module) else "module_", None)
    if isinstance(inner, nn.Module):
        return unwrap(inner)
    if not isinstance(model, nn.Module):
        raise not_a_model(model)
    return model


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` take tensors computed from parameters, such as legacy weight_norm's or a kept output."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def private_copy(model: M, share_weights: bool = False) -> M:
    """A copy in eval mode, with its own hooks."""
    shared = chain(model.parameters(), model.buffers()) if share_weights else ()
    try:
        with torch.no_grad(), _DetachedCopies():  # with gradients on, TorchScript would record the copying
            private = copy.deepcopy(model, {id(tensor): tensor for tensor in shared})
    except TypeError as error:
        raise TypeError(
            f"The model cannot be copied ({error}), and posthocdir works on a copy. Remove that attribute for the "
            "fit, or pass the inner module that makes the predictions."
        ) from error
    private.eval()  # a user's own `train` may return nothing
    return private


def reinitialise(model: nn.Module) -> None:
    """Draw new weights in place: by a layer's own `reset_parameters`, or else at the old tensor's scale."""
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for module in reversed(list(model.modules())):
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if callable(reset):
            reset()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.numel() > 1 and torch.equal(parameter, before[name]):
                parameter.normal_(0, float(before[name].float().square().mean().sqrt()))


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """SHA-256 of named tensors, the same on every device."""
    sha = hashlib.sha256()
    for name, tensor in tensors:
        sha.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def fingerprint(model: nn.Module) -> str:
    return digest(sorted(weights_of(model).items(), key=lambda item: item[0]))


class TableNetwork(Part):
    """The network of ``fit(X, y)`` when no model is given: standardised columns, then two hidden layers."""

    mean: Tensor
    scale: Tensor
    n_classes: int

    def __init__(self, mean: Tensor, scale: Tensor, n_classes: int) -> None:
        super().__init__(mean=mean, scale=scale, n_classes=n_classes)
        width = 128
        self.layers = nn.Sequential(
            nn.Linear(len(mean), width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, n_classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x.flatten(1) - self.mean) / self.scale)
