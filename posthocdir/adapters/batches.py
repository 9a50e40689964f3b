"""Any container of data, as a stream of batches; any batch, as inputs and labels."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ..parts import Part
from ..runtime import CALLER, default_dtype
from .labels import looks_like_labels
from .rows import BATCH_ROWS, BATCH_VALUES

LABEL_KEYS = ("label", "labels", "y", "target", "targets")
UNPACK_HINT = "Pass unpack=, a function from a batch to (inputs, labels)."
NO_ROWS = "The data has no rows. Pass at least one; a generator that has been read before is empty."

Unpack = Callable[[Any], tuple[Any, Any]]


def is_array(data: Any) -> bool:
    """A tensor, an array, a DataFrame or a sparse matrix."""
    return hasattr(data, "shape") and not isinstance(data, Dataset | Mapping) and not hasattr(data, "column_names")


def is_one_shot(data: Any) -> bool:
    return isinstance(data, Iterator)


def to_tensor(values: Any, name: str = "An input") -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense()
    try:
        array = np.array(values.toarray() if sparse.issparse(values) else values)
        return torch.from_numpy(array.astype(np.float64) if array.dtype == object else array)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not numeric ({error}). Encode or tokenise it first, for example in a posthocdir.Pipeline."
        ) from error


def _leaves(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return [leaf for value in item.values() for leaf in _leaves(value)]
    nested = isinstance(item, tuple) or (isinstance(item, list) and any(is_array(v) or _nests(v) for v in item))
    return [leaf for value in item for leaf in _leaves(value)] if nested else [item]


def _nests(item: Any) -> bool:
    return isinstance(item, Mapping | tuple)


def _length(leaf: Any) -> int | None:
    if is_array(leaf):
        return leaf.shape[0] if len(leaf.shape) else None
    return len(leaf) if isinstance(leaf, list) else None


def _slice(item: Any, rows: slice) -> Any:
    if isinstance(item, Mapping):
        return {key: _slice(value, rows) for key, value in item.items()}
    if isinstance(item, tuple):
        return tuple(_slice(value, rows) for value in item)
    return item if _length(item) is None else getattr(item, "iloc", item)[rows]


def _chunks(data: Any) -> Iterator[Any]:
    """Slices of an array, or of a tuple or dict of arrays."""
    leaves = [leaf for leaf in _leaves(data) if _length(leaf) is not None]
    lengths = [_length(leaf) or 0 for leaf in leaves]
    if len(set(lengths)) > 1:
        raise ValueError(f"The parts of the data have different numbers of rows: {lengths}. Pass one label per row.")
    width = sum(int(np.prod(leaf.shape[1:])) for leaf in leaves if is_array(leaf))
    size = max(8, min(BATCH_ROWS, BATCH_VALUES // max(width, 1)))
    if lengths and lengths[0] <= size:
        yield data
    elif lengths:
        yield from (_slice(data, slice(start, start + size)) for start in range(0, lengths[0], size))


def _is_batch(item: Any) -> bool:
    """Whether an item holds several rows. A single example has a scalar label, or is one vector."""
    leaves = [leaf for leaf in _leaves(item) if leaf is not None]
    lengths = set(map(_length, leaves))
    return None not in lengths and len(lengths) == 1 and any(is_array(v) and len(v.shape) > 1 for v in leaves)


def _collated(examples: Iterable[Any], size: int = 64) -> Iterator[Any]:
    examples = iter(examples)
    while chunk := list(islice(examples, size)):
        yield default_collate(chunk)


def raw_batches(data: Any, input_count: int = 1, input_ndim: int | None = None) -> Iterator[Any]:
    """The user's batches. What is known of the model's inputs tells a list of rows from a list of batches."""
    if isinstance(data, list) and data and not is_array(data[0]) and len(_leaves(data[0])) == 1 == len(_leaves(data)):
        data = np.asarray(data)
    elif isinstance(data, list) and len(data) > 1 and is_array(data[0]) and len(set(map(_length, data))) == 1:
        alike = all(is_array(part) and part.shape[1:] == data[0].shape[1:] for part in data)
        if not alike or len(data) == input_count:  # one batch from a loader, such as [x, y]
            data = tuple(data)
    if sparse.issparse(data):
        data = data.tocsr()
    if isinstance(data, tuple):
        data = tuple(part.tocsr() if sparse.issparse(part) else part for part in data)
    if is_array(data) or _nests(data):
        return _chunks(data)
    if isinstance(data, DataLoader):
        return iter(data)
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return _collated(data[i] for i in range(len(data)))  # type: ignore[arg-type]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"Data of type {type(data).__name__} cannot be read. Pass a DataLoader, a Dataset, an iterable of "
            "batches, a tensor, an array, a DataFrame or an (X, y) pair."
        )
    items = iter(data)
    head = list(islice(items, 1))
    first: Any = _leaves(head[0])[0] if head else None
    if is_array(first) and input_ndim is not None and len(first.shape) in (input_ndim, input_ndim - 1):
        batched = len(first.shape) == input_ndim
    elif isinstance(data, IterableDataset) and head and len(_leaves(head[0])) == 1:
        batched = False  # a data set yields examples unless its labels show otherwise
    else:
        batched = not head or _is_batch(head[0]) or not is_array(first)
    return chain(head, items) if batched else _collated(chain(head, items))


class Signature(Part):
    """How a model takes its inputs, which decides how a batch splits into inputs and labels."""

    names: list[str]  # the parameters of forward
    required: int
    any_keyword: bool
    positions: int | None  # how many items of a tuple are inputs, once a tuple has been seen
    unpacked: bool  # whether the user's own function split the batches
    order: Sequence[str] = ()  # the keys of a dict batch, as the model and then the first such batch list them

    @classmethod
    def of(cls, model: nn.Module, unpacked: bool) -> "Signature":
        if isinstance(model, torch.jit.ScriptModule):
            arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
            names, required = [a.name for a in arguments], sum(not a.has_default_value() for a in arguments)
            any_keyword = False
        else:
            parameters = inspect.signature(model.forward).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            names, required = [p.name for p in named], sum(p.default is p.empty for p in named)
            any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        fields = {"names": names, "required": max(required, 1), "any_keyword": any_keyword, "unpacked": unpacked}
        return cls(**fields, positions=None, order=names)

    def learn(self, batch: Any, unpack: Unpack | None) -> None:
        """Settle, from the first batch, what the model's parameters leave open."""
        if isinstance(batch, tuple | list) and not self.unpacked:
            self.positions = self.count_inputs(batch)
        keys = [key.strip("[]") for key in self.split(batch, unpack)[0] if not key.isdigit()]
        self.order = list(dict.fromkeys([*self.names, *keys]))

    def split(self, batch: Any, unpack: Unpack | None) -> tuple[dict[str, Tensor], Any]:
        """The model's inputs, and the raw labels or None."""
        if self.unpacked:
            if unpack is None:
                raise ValueError("This estimator was fitted with unpack=, which is not saved. Set it with set_params.")
            if not is_array(batch):
                inputs, labels = unpack(batch)
                return self.inputs(inputs), labels
        if isinstance(batch, Mapping):
            labels = next((batch[key] for key in LABEL_KEYS if key in batch and key not in self._needed), None)
            return self.inputs(batch), labels
        if not isinstance(batch, tuple | list):
            return self.inputs(batch), None
        if isinstance(batch[0], Mapping | tuple) or len(_leaves(batch[0])) > 1:
            return self.inputs(batch[0]), batch[1] if len(batch) > 1 else None
        count = self.positions or self.count_inputs(batch)
        return self.inputs(batch[:count]), batch[count] if len(batch) > count else None

    @property
    def _needed(self) -> list[str]:
        return self.names[: self.required]

    def count_inputs(self, batch: tuple | list) -> int:
        count = self.required
        while count < min(len(batch), len(self.names)) and not looks_like_labels(batch[count]):
            count += 1
        if not self.names:  # forward(*inputs) says nothing, so go by the shapes
            count = next((i for i in range(1, len(batch)) if looks_like_labels(batch[i])), len(batch))
        if len(batch) - count > 1 and count < len(self.names):
            raise ValueError(
                f"Item {count} of each batch could be the labels or the model's argument {self.names[count]!r}. "
                + UNPACK_HINT
            )
        return count

    def inputs(self, inputs: Any) -> dict[str, Tensor]:
        """Tensors keyed for `call`, in one order however a dict lists them, since the first is the main input."""
        if not isinstance(inputs, Mapping):
            parts = inputs if isinstance(inputs, tuple | list) else [inputs]
            return {str(position): to_tensor(part) for position, part in enumerate(parts)}
        found = {
            key: to_tensor(value, f"The input {key!r}")
            for key, value in ({key: inputs[key] for key in self.order if key in inputs} | dict(inputs)).items()
            if (key not in LABEL_KEYS or key in self._needed) and (is_array(value) or key in self.names)
            if value is not None
        }
        if any(key in self.names for key in found) or (self.any_keyword and not self.names):
            return {key: value for key, value in found.items() if self.any_keyword or key in self.names}
        if not found or self.required > 1:
            raise ValueError(f"The batch has the keys {list(inputs)}, but the model takes {self.names}. {UNPACK_HINT}")
        return {f"[{key}]": value for key, value in found.items()}


def call(model: nn.Module, inputs: dict[str, Tensor], takes_dict: bool) -> Any:
    """Run the model. Keys in brackets name no parameter: they go in one dict, or else stand for its sole input."""
    if CALLER.dtype is not None and CALLER.dtype is not torch.get_default_dtype():
        with default_dtype(CALLER.dtype):
            return call(model, inputs, takes_dict)
    first = next(iter(inputs))
    if first.startswith("[") and takes_dict:
        return model({key[1:-1]: value for key, value in inputs.items()})
    if first.startswith("[") and len(inputs) > 1:
        raise ValueError(f"Any of the keys {', '.join(inputs)} could be the model's input. {UNPACK_HINT}")
    positional = [value for key, value in inputs.items() if not key.isidentifier()]
    return model(*positional, **{key: value for key, value in inputs.items() if key.isidentifier()})
