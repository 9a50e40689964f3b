"""Seeds, progress bars and optional imports, none of which leaves a trace on global state."""

import importlib
import random
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.utils import check_scalar
from tqdm import tqdm

T = TypeVar("T")
Verbose = bool | str


def draw_seed() -> int:
    """A seed for a subtask, from torch's generator."""
    return int(torch.randint(2**31 - 1, ()))


def resolve_seed(random_state: Any) -> int:
    """An integer from a `random_state` argument. None draws on the system's entropy, not on a global generator."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if isinstance(random_state, Integral):
        return int(random_state) % 2**32
    return int(np.random.default_rng(random_state).integers(2**31 - 1))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the random generators of Python, NumPy and torch back on leaving."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seeded generators, gradients on, autocast off and float32, whatever the caller had; all put back on leaving."""
    with generators_kept(), torch.inference_mode(False), torch.enable_grad(), full_precision(), _float32_default():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield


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
def _float32_default() -> Iterator[None]:
    if torch.get_default_dtype() is torch.float32:
        yield
        return
    before, CALLER.dtype = CALLER.dtype, torch.get_default_dtype()
    try:
        with default_dtype(torch.float32):
            yield
    finally:
        CALLER.dtype = before


@contextmanager
def full_precision() -> Iterator[None]:
    """Autocast off."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def torch_flags_kept() -> Iterator[None]:
    """Undo pyro's switching of torch's distribution validation, which it does on import and in MCMC."""
    validating = torch.distributions.Distribution._validate_args
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validating)


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import a heavy or optional dependency, or say how to get it."""
    if module in sys.modules and sys.modules[module] is not None:
        return importlib.import_module(module)
    try:
        with torch_flags_kept(), warnings.catch_warnings(), generators_kept():
            return importlib.import_module(module)
    except ImportError as error:
        cure = f"Install posthocdir with the extra '{extra}' (or 'all')" if extra else "Reinstall posthocdir"
        raise ImportError(f"This needs {module}, which could not be imported ({error}). {cure}.") from error
    except RuntimeError as error:
        raise ImportError(
            f"{module} failed to load ({error}). The usual cause is a torchvision built for another torch: "
            "reinstall the two together, from the same index."
        ) from error


def progress(steps: Iterable[T], description: str, verbose: Verbose, total: int | None = None) -> Iterable[T]:
    """A progress bar. With ``"auto"`` it shows only in a terminal or notebook, once the work has taken two seconds."""
    auto = verbose == "auto"
    if not verbose or (auto and not sys.stderr.isatty() and "ipykernel" not in sys.modules):
        return steps
    return tqdm(steps, desc=description, total=total, delay=2 if auto else 0, leave=False)


def check_choice(value: Any, name: str, choices: Iterable[Any]) -> None:
    if value not in (choices := tuple(choices)):
        raise ValueError(f"{name}={value!r} is not known. Pass one of {', '.join(map(repr, choices))}.")


def check_fraction(value: Any, name: str) -> None:
    check_scalar(value, name, Real, min_val=0, max_val=1, include_boundaries="neither")


def check_count(value: Any, name: str, least: int = 1) -> None:
    check_scalar(value, name, Integral, min_val=least)


def check_positive(value: Any, name: str, zero: bool = False, optional: bool = False) -> None:
    """Refuse all but a finite number above zero, or zero itself if `zero`, or None if `optional`."""
    number = isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < np.inf
    if not (number and (value or zero)) and not (optional and value is None):
        wanted = "a number of 0 or more" if zero else "a positive number"
        raise ValueError(f"{name}={value!r} is not valid. Pass {wanted}{', or None' if optional else ''}.")
