"""The floating-point types that this library's maths runs in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


class _Caller(threading.local):
    dtype: torch.dtype | None = None  # the default type that `isolated` has set aside, which users' models still need


CALLER = _Caller()


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def float32_default() -> Iterator[None]:
    if torch.get_default_dtype() is torch.float32:
        yield
        return
    before, CALLER.dtype = CALLER.dtype, torch.get_default_dtype()
    try:
        with default_dtype(torch.float32):
            yield
    finally:
        CALLER.dtype = before


def _matmul_backends() -> tuple[Any, ...]:
    return torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def _lowered() -> bool:
    """Whether a backend may round float32 products to TF32 or bfloat16."""
    cuda, mkldnn = _matmul_backends()
    return not {cuda.fp32_precision, mkldnn.fp32_precision} <= {"none", "ieee"}


@contextmanager
def _exact_products() -> Iterator[None]:
    """torch has an old switch for all backends and a new one for each, and reading the old raises if they disagree.

    torch's compiler reads it, so both are set here, and both are put back.
    """
    before = [(backend, backend.fp32_precision) for backend in _matmul_backends()]
    for backend, _ in before:
        backend.fp32_precision = "ieee"  # with this, the old switch can be read whatever it holds
    old_switch = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        yield
    finally:
        torch.set_float32_matmul_precision(old_switch)
        for backend, value in before:
            backend.fp32_precision = "none"  # a value that was inherited from torch.backends stays inherited
            if backend.fp32_precision != value:
                backend.fp32_precision = value


@contextmanager
def full_precision() -> Iterator[None]:
    """Autocast off, and float32 matrix products in float32. Convolutions are the model's, and keep their setting."""
    with _exact_products() if _lowered() else nullcontext(), _no_autocast():
        yield


def head_precision() -> Any:
    """`full_precision`, at no cost where it holds already. A compiled graph cannot set the switches, only autocast."""
    if torch.compiler.is_compiling():
        return _no_autocast() if _autocast() else nullcontext()
    return full_precision() if _autocast() or _lowered() else nullcontext()


@contextmanager
def _no_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has none, and other accelerators may lack it."""
    return device.type in ("cpu", "cuda", "meta")


def wide(x: Tensor) -> Tensor:
    """In float64, and on the CPU if the device has none. Gradients flow."""
    return (x if has_float64(x.device) else x.cpu()).double()


def like(result: Tensor, x: Tensor) -> Tensor:
    """The way back from `wide`."""
    return result.to(x.dtype).to(x.device)
