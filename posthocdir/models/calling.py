"""Running a user's model on a dict of inputs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..data.signature import UNPACK_HINT
from ..runtime.precision import CALLER, default_dtype

Inputs = dict[str, Any]


def private_inputs(inputs: Inputs, device: torch.device) -> Inputs:
    """Copies for the model to have, since it may write to them. Objects that can move go to its device."""

    def private(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        value = copy.deepcopy(value)
        return value.to(device) if device.type != "cpu" and hasattr(value, "to") else value

    return {key: private(value) for key, value in inputs.items()}


@contextmanager
def without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _cudnn_would_refuse(model: nn.Module) -> bool:
    """It cannot differentiate a recurrent layer that is in eval mode."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not torch.backends.cudnn.enabled:
        return False
    return not first_weight(model).is_cpu and any(
        isinstance(module, nn.RNNBase) and not module.training for module in model.modules()
    )


def call(model: nn.Module, inputs: Inputs, takes_dict: bool) -> Any:
    """Run the model. Keys in brackets name no parameter: they go in one dict, or else stand for its sole input."""
    if CALLER.dtype is not None and CALLER.dtype is not torch.get_default_dtype():
        with default_dtype(CALLER.dtype):
            return call(model, inputs, takes_dict)
    if _cudnn_would_refuse(model):
        with without_cudnn():
            return call(model, inputs, takes_dict)
    first = next(iter(inputs))
    if first.startswith("[") and takes_dict:
        return model({key[1:-1]: value for key, value in inputs.items()})
    if first.startswith("[") and len(inputs) > 1:
        raise ValueError(f"Any of the keys {', '.join(inputs)} could be the model's input. {UNPACK_HINT}")
    positional = [value for key, value in inputs.items() if not key.isidentifier()]
    return model(*positional, **{key: value for key, value in inputs.items() if key.isidentifier()})


def first_weight(model: nn.Module) -> Tensor:
    """A tensor with the model's device and floating-point type."""
    tensors = chain(model.parameters(), model.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    if not weight.is_meta:
        return weight
    devices = (getattr(hook, "execution_device", None) for part in model.modules() for hook in dispatch_hooks(part))
    return torch.empty(0, dtype=weight.dtype, device=next((device for device in devices if device is not None), "cpu"))


def dispatch_hooks(module: nn.Module) -> list[Any]:
    """Those by which accelerate's ``device_map=`` moves a module's inputs, and loads its offloaded weights."""
    hook = getattr(module, "_hf_hook", None)
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_dispatched(model: nn.Module) -> bool:
    return any(map(dispatch_hooks, model.modules()))


def prepared(inputs: Inputs, like: Tensor, all_floats: bool) -> Inputs:
    """Tensors on the device of `like` and, if they are or must become floating-point, in its type."""
    dtype, device = like.dtype, like.device

    def one(x: Any) -> Any:
        if not isinstance(x, Tensor) or (x.dtype is dtype and x.device == device):
            return x
        return x.to(device, dtype if all_floats or x.is_floating_point() else None)

    return {key: one(x) for key, x in inputs.items()}
