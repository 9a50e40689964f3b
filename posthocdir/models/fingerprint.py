"""What identifies a model's weights."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .calling import dispatch_hooks

COMPILED = "_orig_mod"  # the step that `torch.compile`'s wrapper adds to a name
PACKED = ("_packed_params", "_packed_weight_ih", "_packed_weight_hh", "param")  # in torch's quantised layers


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """SHA-256 of named tensors, the same on every device."""
    sha = hashlib.sha256()
    for name, tensor in tensors:
        sha.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def plain_name(name: str) -> str:
    """The name of a layer or weight, had no module been compiled."""
    return ".".join(step for step in name.split(".") if step != COMPILED)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The ordinary tensors of the `state_dict`, which are those that training can change."""
    state = model.state_dict().items()
    return {name: value for name, value in state if isinstance(value, Tensor) and _inner(value) is None}


def fingerprint(model: nn.Module) -> str:
    """A digest of the whole `state_dict`, packed weights and extra state included, whatever is compiled."""
    state: dict[str, Any] = {plain_name(name): value for name, value in model.state_dict().items()}
    for name, module in model.named_modules():
        for key, value in _unlisted(module).items():
            state.setdefault(plain_name(f"{name}.{key}").lstrip("."), value)
    return digest(leaf for name in sorted(state) for leaf in _leaves(name, _loaded(model, name, state[name])))


def _loaded(model: nn.Module, name: str, value: Any) -> Any:
    """An offloaded weight's values, from the nearest module above it that holds them. Anything else stays."""
    steps = name.split(".")
    for depth in reversed(range(len(steps))) if isinstance(value, Tensor) and value.is_meta else ():
        for hook in dispatch_hooks(model.get_submodule(".".join(steps[:depth]))):
            if getattr(hook, "offload", False):
                return hook.weights_map[".".join(steps[depth:])]
    return value


def _unlisted(module: Any) -> dict[str, Any]:
    """Weights that `state_dict` may leave out: packed ones, and the constants of a frozen graph."""
    held = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        held = {name: getattr(module, name, None) for name in PACKED}
        if hasattr(module, "forward") and not hasattr(module, "training"):  # freezing drops that attribute
            return {"constants": list(module.code_with_constants[1].const_mapping.values())}
    return {name: value for name, value in held.items() if isinstance(value, torch.ScriptObject)}


def _inner(tensor: Any) -> list[Any] | None:
    """What a tensor is made of, if that is more than an array of bytes."""
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps others
        return [tuple(tensor.shape), *(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])]
    if tensor.is_quantized:
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
        return [tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    if tensor.layout is not torch.strided:
        return [tensor.to_dense()]
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # an older wrapper, with no bytes of its own
        return [tuple(tensor.shape), {k: v for k, v in vars(tensor).items() if isinstance(v, Tensor)}]
    return None


def _leaves(name: str, value: Any, depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Any value as named ordinary tensors. A plain value goes into the name, and an address never does."""
    inner: Any
    if isinstance(value, Tensor):
        if (inner := _inner(value)) is None:
            yield name, value
    elif isinstance(value, np.ndarray | BytesIO):
        inner = value.getvalue() if isinstance(value, BytesIO) else value.tolist()
    elif isinstance(value, torch.ScriptObject):
        inner = value.__getstate__() if value._has_method("__getstate__") else None  # type: ignore[attr-defined]
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        inner = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    elif value is None or isinstance(value, Number | str | bytes | torch.dtype):
        inner = None
        yield f"{name}={value!s}", torch.empty(0, dtype=torch.uint8, device="cpu")
    else:
        inner = getattr(value, "__dict__", None)
    if inner is not None and depth:
        if isinstance(inner, Mapping):
            items = sorted(((str(key), item) for key, item in inner.items()), key=lambda pair: pair[0])
        else:
            items = [(str(i), item) for i, item in enumerate(inner if isinstance(inner, list | tuple) else [inner])]
        for key, item in items:
            yield from _leaves(f"{name}.{key}", item, depth - 1)
