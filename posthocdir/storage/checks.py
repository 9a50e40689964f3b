"""What a file's document may declare. Whoever edits one can compute a new checksum, so none of it is taken on trust."""

import math
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime.fitted import FittedModule
from .schema import class_named

MOST_PARTS = 100_000  # with a shared part counted once for each owner, as torch walks them
MOST_ARRAY_BYTES = 2**27  # of all the arrays that the document spells out
MOST_INPUT_VALUES = 2**27  # in one row
MOST_EMPTY_WIDTH = 2**20
MOST_REPEATS = {"squarings": 64, "steps": 1000, "n_samples": 1_000_000}  # fields that set the length of a loop
PIPELINE_SETTINGS = {"verbose", "transform_input", "apart_"}  # and not "memory", a folder that is read with pickle
DTYPE = re.compile(r"[<>|=][biufUMmO]\d{0,9}(\[\w+\])?")
# The kinds of node that may stand for a field, by its annotation
KINDS: dict[Any, tuple[str, ...]] = {
    Tensor: ("tensor", "parameter"),
    nn.Module: ("part",),
    np.ndarray: ("array",),
    Mapping: ("dict",),
    str: ("str",),
    int: ("int", "bool"),
    float: ("float", "int"),
    Sequence: ("list", "tuple"),
}
FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def damaged(what: str) -> ValueError:
    return ValueError(f"The file is damaged or has been altered: {what}. Copy it again, or save the estimator again.")


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Whatever else a document that makes no sense may raise becomes a `ValueError`."""
    try:
        yield
    except (ValueError, ImportError, OSError, Warning):
        raise
    except Exception as error:
        raise ValueError(
            f"The file is damaged or has been altered, or this is the wrong model ({type(error).__name__}: "
            f"{error!s:.300}). Copy it again, and pass the model that was fitted."
        ) from error


class DocumentCheck:
    """Walks an up-to-date document, and builds nothing."""

    def __init__(self, document: dict, tensors: dict[str, Tensor]) -> None:
        self.parts, self.tensors = document["parts"], tensors
        self.sizes: dict[int, int] = {}  # how many parts each one holds, itself included
        self.array_bytes, self.archives = 0, set[str]()
        for tensor in tensors.values():  # an empty one takes no room in the file, however wide it is
            if not tensor.numel() and math.prod(filter(None, tensor.shape)) > MOST_EMPTY_WIDTH:
                raise damaged(f"an empty tensor is shaped {tuple(tensor.shape)}")
        self.walk(root := document["root"])
        if _kind(root) not in ("estimator", "pipeline") or not _is_fitted(root):
            raise damaged("it holds no fitted estimator")

    def walk(self, node: Any) -> int:
        """Check a node, and count the parts under it."""
        match node:
            case None | bool() | int() | float() | str():
                return 0
            case list():
                return sum(map(self.walk, node))
            case {"tuple": list(items)} if len(node) == 1:
                return self.walk(items)
            case {"dict": dict(entries)} if len(node) == 1:
                return self.walk([*entries.values()])
            case {"tensor": str(name)} | {"parameter": str(name)} if len(node) == 1 and name in self.tensors:
                return 0
            case {"skops": {"tensor": str(name)} as data} if len(node) == 1 and name not in self.archives:
                self.archives.add(name)
                return self.walk(data)
            case {"array": items, "dtype": str(dtype)} if len(node) == 2 and DTYPE.fullmatch(dtype):
                self.array_bytes += _leaves(items) * np.dtype(dtype).itemsize
                if self.array_bytes > MOST_ARRAY_BYTES:
                    raise damaged(f"its arrays declare over {MOST_ARRAY_BYTES >> 20} MiB")
                return self.walk(items)
            case {"part": int(position)} if len(node) == 1 and 0 <= position < len(self.parts):
                return self.part(position)
            case {"pipeline": [*steps], "settings": dict(settings)} if len(node) == 2:
                if stray := settings.keys() - PIPELINE_SETTINGS:
                    raise damaged(f"a pipeline has the setting {min(stray)}=, which save() never writes")
                return self.walk([steps, *settings.values()])
            case {"estimator": str(name), "settings": dict(settings), "state": dict(state)} if len(node) == 3:
                cls: Any = class_named(name)
                if not issubclass(cls, BaseEstimator) or issubclass(cls, Pipeline):
                    raise damaged(f"a {name!r} is no estimator")
                stray = {key for key in state if key.startswith("_") or not key.endswith("_")}
                if stray := stray | (settings.keys() - cls._get_param_names()):
                    raise damaged(f"a {name!r} has no {min(stray)!r}")
                if "predictor_" in state and not self.is_a(state["predictor_"], "predictor"):
                    raise damaged(f"a {name!r} has no predictor")
                return self.walk([*settings.values(), *state.values()])
        raise damaged(f"it holds the value {node!r:.80}, which has no meaning")

    def is_a(self, node: Any, name: str) -> bool:
        return _kind(node) == "part" and bool(self.walk(node)) and self.parts[node["part"]]["class"] == name

    def part(self, position: int) -> int:
        if position not in self.sizes:
            self.sizes[position] = MOST_PARTS + 1  # which a part that holds itself then meets
            entry = self.parts[position]
            _check_fields(entry["class"], entry["fields"])
            inner = [*entry["fields"].values(), *entry["weights"].values(), entry.get("witness")]
            self.sizes[position] = 1 + self.walk(inner)
        if self.sizes[position] > MOST_PARTS:
            raise damaged(f"a part holds itself, or over {MOST_PARTS:,} others")
        return self.sizes[position]


def _kind(node: Any) -> str:
    forms = ("tensor", "parameter", "part", "array", "dict", "tuple", "estimator", "pipeline")
    return next((form for form in forms if form in node), "") if isinstance(node, dict) else type(node).__name__


def _is_fitted(node: dict) -> bool:
    if "pipeline" in node:
        return _is_fitted(node["pipeline"][-1][1])
    return node["estimator"] == "monitor" or "predictor_" in node["state"]


def _leaves(node: Any) -> int:
    """How many values an array of these items would have, at most."""
    inner = [*node.values()] if isinstance(node, dict) else node
    return sum(map(_leaves, inner)) if isinstance(inner, list) else 1


def _kinds_for(hint: Any) -> set[str] | None:
    """None if any will do."""
    if (origin := typing.get_origin(hint) or hint) in (typing.Union, types.UnionType):
        options = [_kinds_for(option) for option in typing.get_args(hint) if option is not type(None)]
        return None if None in options else {kind for option in options for kind in option or ()}
    return next(
        ({*kinds} for cls, kinds in KINDS.items() if isinstance(origin, type) and issubclass(origin, cls)), None
    )


@cache
def _fields_of(name: str) -> dict[str, set[str] | None]:
    cls: Any = class_named(name)
    hints = typing.get_type_hints(cls)
    return {field: _kinds_for(hints[field]) for field in cls.declared}


def _check_fields(name: str, fields: dict[str, Any]) -> None:
    if not issubclass(class_named(name), FittedModule):
        raise damaged(f"a {name!r} is no part")
    wanted = _fields_of(name)
    if stray := (fields.keys() ^ wanted.keys()) - ({"model"} if name == "network" else set()):
        raise damaged(f"a {name!r} {'cannot have' if min(stray) in fields else 'lacks'} the field {min(stray)!r}")
    for field, node in fields.items():
        fits = node is None or _kind(node) in (wanted[field] or [_kind(node)])
        if not fits or (field in MOST_REPEATS and isinstance(node, int) and not 0 <= node <= MOST_REPEATS[field]):
            raise damaged(f"a {name!r} has {field}={node!r:.80}")
    if name == "network":
        sizes = [*fields["input_shape"], fields["n_classes"]]
        valid = all(type(size) is int and 0 <= size <= MOST_INPUT_VALUES for size in sizes)
        if not valid or (fields["batching"] != "opaque" and math.prod(sizes[:-1]) > MOST_INPUT_VALUES):
            raise damaged(f"a network has inputs shaped {sizes[:-1]!r:.80} and {sizes[-1]} classes")


class Allowance(TorchFunctionMode):
    """Refuses, before the memory is spent, to make more `values` or `tensors` than the file's weights account for.

    A width is only a number in the document, and layers are built from it before their weights are put in.
    """

    def __init__(self, what: str, values: float, tensors: float = math.inf) -> None:
        super().__init__()
        self.what, self.values, self.tensors = what, values, tensors

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and str(kwargs.get("device")) != "meta":
            size = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
            self.values, self.tensors = self.values - abs(math.prod(size)), self.tensors - 1
            if self.values < 0 or self.tensors < 0:
                raise damaged(f"{self.what} declares larger layers than it has weights for")
        return func(*args, **kwargs)
