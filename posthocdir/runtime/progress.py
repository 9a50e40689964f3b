"""Progress bars."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
Verbose = bool | str
QUIET_SECONDS = 2.0  # that a call runs before it shows anything


class _Call(threading.local):
    verbose: Verbose = False
    start: float | None = None


_CALL = _Call()


@contextmanager
def reporting(verbose: Verbose) -> Iterator[None]:
    """For a call of many steps: each of them follows `verbose`, and their time counts together."""
    before = _CALL.verbose, _CALL.start
    _CALL.verbose, _CALL.start = verbose, _CALL.start or time.monotonic()
    try:
        yield
    finally:
        _CALL.verbose, _CALL.start = before


def progress(
    steps: Iterable[T], description: str, verbose: Verbose | None = None, total: int | None = None
) -> Iterable[T]:
    """A progress bar. With ``"auto"`` it shows only in a terminal or notebook, once the call has taken a while."""
    verbose = _CALL.verbose if verbose is None else verbose
    auto = verbose == "auto"
    if not verbose or (auto and not sys.stderr.isatty() and "ipykernel" not in sys.modules):
        return steps
    elapsed = 0.0 if _CALL.start is None else time.monotonic() - _CALL.start
    return tqdm(steps, desc=description, total=total, delay=max(QUIET_SECONDS - elapsed, 0) if auto else 0, leave=False)
