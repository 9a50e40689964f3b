"""Private copies of users' models."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .calling import dispatch_hooks
from .rebinding import rebound_within

M = TypeVar("M", bound=nn.Module)


def is_model(candidate: Any) -> bool:
    """A module, a skorch net or a transformers pipeline."""
    skorch = hasattr(candidate, "module") and hasattr(candidate, "initialize")
    return isinstance(candidate, nn.Module) or skorch or is_pipeline(candidate)


def is_pipeline(candidate: Any) -> bool:
    return any(cls.__module__ == "transformers.pipelines.base" for cls in type(candidate).__mro__)


def not_a_model(candidate: Any) -> TypeError:
    return TypeError(
        f"A {type(candidate).__name__} cannot be wrapped. Pass a trained torch.nn.Module, a fitted skorch net or a "
        "transformers pipeline; or its saved outputs, as fit('precomputed', arrays); or call fit(X, y) to train a "
        "network."
    )


def unwrap(model: Any) -> nn.Module:
    """The module inside skorch, a pipeline, `torch.compile` and data-parallel wrappers."""
    if is_pipeline(model):
        return unwrap(model.model)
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
    """A copy in eval mode, with its own hooks, and with nothing in it compiled."""
    shared = chain(model.parameters(), model.buffers()) if share_weights else ()
    copies: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    stores = (getattr(hook, "weights_map", None) for part in model.modules() for hook in dispatch_hooks(part))
    copies |= {id(store): store for store in stores if store is not None}  # offloaded weights are only ever read
    try:
        with torch.no_grad(), _DetachedCopies():  # with gradients on, TorchScript would record the copying
            private = copy.deepcopy(model, copies)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be copied ({error}), and posthocdir works on a copy. Remove that attribute for the "
            "fit, or pass the inner module that makes the predictions."
        ) from error
    private = rebound_within(private, copies)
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
