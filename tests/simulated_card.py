"""A stand-in for an accelerator, whose tensors keep their values on the CPU.

It fails where a real one would: on mixed devices, on `.numpy()`, on float64, which Apple's MPS lacks, and on a
recurrent layer that cuDNN could not differentiate. It counts each wait for a value. It changes torch for good, so it
needs a process of its own.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from posthocdir.models import fingerprint

_setup_privateuseone_for_python_backend("card")
DEVICE, aten = torch.device("card", 0), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # these take indices from the CPU
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten.masked_select, aten._unique2)
FACTORIES = ("_to_copy", "empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "arange", "eye")
FACTORIES += ("linspace", "logspace", "rand", "randn", "randint", "randperm", "tril_indices", "triu_indices")
waits = []


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The card has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"OnCard({self.values_})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return memo.setdefault(id(self), torch.nn.Parameter(twin, self.requires_grad) if self._is_param else twin)

    _is_param = False

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on the card cannot become an array.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def mapped(function, x):
    """`function` of each tensor in nested lists and tuples. torch's own `tree_map` would be half of the tests' time."""
    if isinstance(x, torch.Tensor):
        return function(x)
    return type(x)([mapped(function, item) for item in x]) if isinstance(x, (list, tuple)) else x


def run(func, args, kwargs):
    """An operation that takes a tensor on the card, or makes one."""
    operation, tensors = func.overloadpacket, []
    if operation is aten.to:  # inference mode passes it on whole
        return func.decompose(*args, **kwargs)

    def unwrapped(x):
        tensors.append(x)
        return x.values_ if isinstance(x, OnCard) else x

    plain_args, plain_kwargs = mapped(unwrapped, args), {key: mapped(unwrapped, x) for key, x in kwargs.items()}
    held = {id(x.values_): x for x in tensors if isinstance(x, OnCard)}
    checked = [args[0], *args[2:3]] if operation in INDEXING else [] if operation is aten.copy_ else tensors
    if held and any(isinstance(x, torch.Tensor) and not isinstance(x, OnCard) and x.ndim for x in checked):
        raise RuntimeError(f"{func} got tensors on two devices.")
    onto = operation is not aten.copy_ or isinstance(args[0], OnCard)
    if kwargs.get("device") is not None:
        onto, plain_kwargs["device"] = torch.device(kwargs["device"]).type == "card", "cpu"
    if operation in WAITING or not onto:
        waits.append(func)
    result = func(*plain_args, **plain_kwargs)
    if not onto:
        return result

    def wrapped(x):
        return held[id(x)] if id(x) in held and func._schema.is_mutable else OnCard(x)

    inference = tensors[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with nullcontext() if inference == torch.is_inference_mode_enabled() else torch.inference_mode(inference):
        return mapped(wrapped, result)


def register_factories(library):
    """Kernels for the operations that make a tensor on the card from none, so that those on the CPU cost nothing."""
    for name in FACTORIES:
        for overload in getattr(aten, name).overloads():
            func = getattr(getattr(aten, name), overload)
            if any(argument.name == "device" for argument in func._schema.arguments):
                library.impl(func, lambda *args, func=func, **kwargs: run(func, args, kwargs), "PrivateUse1")


register_factories(KERNELS := torch.library.Library("aten", "IMPL"))


class Calls(TorchFunctionMode):
    """Catches the calls that torch takes apart before any operation can be seen."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, held = kwargs or {}, bool(args) and isinstance(args[0], OnCard)
        if func in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or "cpu").type == "card":
            return (args[0] if held else func(*args, **{**kwargs, "device": "cpu"})).to(DEVICE, kwargs.get("dtype"))
        if held and func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], **{"dtype": args[0].dtype, **kwargs}).to(DEVICE)
        if held and func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(part) if isinstance(part, list) else part for part in parts)
            value = [
                x if isinstance(x, torch.Tensor) else torch.full((), x, dtype=args[0].dtype, device=DEVICE)
                for x in args[2:]
            ]
            return func(args[0], index, *value)
        if held and func is torch.gru:
            training, learns = args[6], torch.is_grad_enabled() and any(x.requires_grad for x in args[2])
            if learns and not training and torch.backends.cudnn.enabled:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
            outputs = func(*mapped(torch.Tensor.cpu, args))
            return tuple(x.to(DEVICE) for x in outputs)
        return func(*args, **kwargs)


@contextmanager
def plugged_in():
    inner = fingerprint._inner  # a real card's tensors are plain ones
    plain = mock.patch.object(fingerprint, "_inner", lambda x: None if isinstance(x, OnCard) else inner(x))
    with plain, Calls():
        yield DEVICE
