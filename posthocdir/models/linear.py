"""The weights of a layer, however it holds them: plain, quantised, or with adapters beside them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PLAIN_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
BASIS_ROWS = 256


def is_quantised(module: nn.Module) -> bool:
    packed = hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")
    weight = module._parameters.get("weight", module._buffers.get("weight"))
    return packed or (weight is not None and (weight.element_size() == 1 or _is_subclass(weight)))


def _is_subclass(weight: Tensor) -> bool:
    return type(weight) not in (Tensor, nn.Parameter)


def weight_rank(module: nn.Module) -> int:
    """The number of axes of the layer's weight matrix, or 0 if it has none."""
    if hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values"):
        return 2 + len(getattr(module, "kernel_size", ()))
    weights = [getattr(module, "weight", None), *module.parameters(recurse=False)]
    return next((weight.ndim for weight in weights if isinstance(weight, Tensor) and weight.ndim > 1), 0)


def is_one_layer(module: nn.Module) -> bool:
    """Whether its children are only how it holds one weight matrix, as those of an adapted or quantised layer are."""
    return weight_rank(module) > 0 and not any(p.ndim > 1 for p in module.parameters(recurse=False))


@torch.no_grad()
def linear_weights(
    module: Any, like: Tensor, n_features: int, columns: list[int] | None
) -> tuple[Tensor, Tensor | None]:
    """W and b of the map that `module` applies if it is affine, for the outputs `columns`, in float32 on the CPU.

    A layer that is not plain is asked: its answers to the unit vectors are the columns of W. `like` has its type.
    """
    chosen = slice(None) if columns is None else columns
    if callable(getattr(module, "weight", None)) and not isinstance(module.weight, nn.Module):
        weight, bias = module.weight().dequantize(), module.bias()
    elif type(module).forward in PLAIN_FORWARDS and not is_quantised(module) and not module.weight.is_meta:
        weight, bias = module.weight, module.bias
    else:
        grid = [1] * (max(map(weight_rank, module.modules())) - 2)

        def answer(x: Tensor) -> Tensor:
            return module(x.to(like).view(*x.shape, *grid)).flatten(1)[:, chosen].float().cpu()

        origin, units = answer(torch.zeros(1, n_features)), torch.arange(n_features).split(BASIS_ROWS)
        responses = torch.cat([answer(F.one_hot(some, n_features)) for some in units])
        return (responses - origin).T, origin[0] if origin.any() or isinstance(
            getattr(module, "bias", None), Tensor
        ) else None
    weight = weight[chosen].detach().flatten(1).float().cpu()
    return weight, None if bias is None else bias[chosen].detach().float().cpu()
