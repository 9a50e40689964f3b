"""Any container of data, as a stream of batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler, TensorDataset, default_collate

from ..runtime.arrays import as_array
from ..runtime.generators import borrowed_iteration
from ..tasks.labels import are_class_indices, is_one_hot, looks_like_labels
from .batch import rows_per_batch
from .signature import Signature
from .values import Collated, as_input, is_array, is_edge_list, is_opaque, is_sequence

NO_ROWS = "The data has no rows. Pass at least one; a generator that has been read before is empty."
EXAMPLES_PER_BATCH = 64


class MisreadError(ValueError):
    """What was read as a batch does not make one for the model."""


class RawBatches(NamedTuple):
    batches: Iterator[Any]
    as_given: bool  # whether the user made these batches, so that their size is a limit


def is_one_shot(data: Any) -> bool:
    return isinstance(data, Iterator)


def _nests(item: Any) -> bool:
    return isinstance(item, Mapping) or (isinstance(item, tuple) and is_sequence(item))


def _leaves(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return [leaf for value in item.values() for leaf in _leaves(value)]
    nested = _nests(item) or (isinstance(item, list) and any(is_array(v) or _nests(v) for v in item))
    return [leaf for value in item for leaf in _leaves(value)] if nested else [item]


def _length(leaf: Any) -> int | None:
    if is_array(leaf):
        return leaf.shape[0] if len(leaf.shape) else None
    return len(leaf) if isinstance(leaf, list) else None


def _slice(item: Any, rows: slice) -> Any:
    if isinstance(item, Mapping):
        parts = {key: tuple(part) if key == "layers" and is_sequence(part) else part for key, part in item.items()}
        return {key: _slice(part, rows) for key, part in parts.items()}
    if isinstance(item, tuple):
        return tuple(_slice(value, rows) for value in item)
    return item if _length(item) is None else getattr(item, "iloc", item)[rows]


def _chunks(data: Any, most: int | None) -> Iterator[Any]:
    """Slices of an array, or of a tuple or dict of arrays."""
    parts = [leaf for leaf in _leaves(data) if _length(leaf) is not None]
    lengths = [_length(leaf) or 0 for leaf in parts]
    if len(set(lengths)) > 1:
        raise ValueError(f"The parts of the data have different numbers of rows: {lengths}. Pass one label per row.")
    size = most or rows_per_batch(sum(int(np.prod(leaf.shape[1:])) for leaf in parts if is_array(leaf)))
    if lengths and lengths[0] <= size:
        yield data
    elif lengths:
        yield from (_slice(data, slice(start, start + size)) for start in range(0, lengths[0], size))


def _marked(batch: Any) -> Any:
    """A batch from torch's default collation, with its lists known for what they are."""
    if isinstance(batch, dict):
        batch.update({key: Collated(part) if type(part) is list else _marked(part) for key, part in batch.items()})
    elif type(batch) is list:
        batch[:] = [Collated(part) if type(part) is list else _marked(part) for part in batch]
    return batch


def _collated(batches: Iterable[Any]) -> Iterator[Any]:
    """`batches`, which torch's default collation makes as they are read."""
    try:
        yield from map(_marked, batches)
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise MisreadError(
            f"The rows have different lengths ({error}). Pad them to one length, or pass a DataLoader whose "
            "collate_fn pads each batch."
        ) from error


def _examples(examples: Iterable[Any], most: int | None) -> RawBatches:
    examples, size = iter(examples), min(most or EXAMPLES_PER_BATCH, EXAMPLES_PER_BATCH)
    return RawBatches(_collated(map(default_collate, iter(lambda: list(islice(examples, size)), []))), False)


def _loader_batches(loader: DataLoader) -> Iterator[Any]:
    plain = type(loader) is DataLoader and not loader.num_workers
    if plain and loader.generator is None:  # it would draw a seed for workers that it does not have
        loader = copy.copy(loader)
        loader.generator = torch.Generator()
    fixed = plain and type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate
    in_order = type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler
    batches = iter(loader) if fixed and in_order else borrowed_iteration(loader)
    return _collated(batches) if loader.collate_fn is default_collate else batches


def holds_rows(item: Any, signature: Signature, input_ndim: int | None = None) -> bool:
    """Whether an item of a list or a stream is a batch, and not one example.

    An example's label is a scalar or a one-hot vector. Without a label the input's number of axes tells.
    """
    arrays = [leaf for leaf in _leaves(signature.main_input(item)) if is_array(leaf)]
    columns = isinstance(item, Mapping) and any(isinstance(v, list) and is_array(_leaves(v)[0]) for v in item.values())
    if not arrays or columns or any(map(is_opaque, _leaves(item))):
        return True
    main = max(arrays, key=lambda array: len(array.shape)) if signature.unpacked else arrays[0]  # labels may come first
    shape, labels = main.shape, signature.labels_at_a_glance(item)
    if labels is not None and np.ndim(labels) == 0:
        return False
    if input_ndim is not None and len(shape) in (input_ndim, input_ndim - 1):
        return len(shape) == input_ndim
    if labels is None or np.ndim(labels) > 1:
        return any(len(array.shape) > 1 for array in arrays)
    vector = as_array(labels)
    if len(shape) > 1 and len(vector) == shape[0]:
        return True
    return len(vector) > 1 and not is_one_hot(vector[None]) and (len(shape) > 1 or are_class_indices(vector))


def _is_one_batch(data: list, signature: Signature, input_count: int) -> bool:
    """Whether a list is one batch from a loader, such as [x, y], and not a list of batches."""
    if len(data) < 2 or not all(is_array(part) or is_opaque(part) for part in data):
        return False
    if is_opaque(data[0]):
        return is_array(data[1])
    if len(set(map(_length, data))) > 1:
        return False
    if len(data) <= len(signature.names) + 1 and is_array(data[-1]) and signature.ends_in_labels(data):
        return True
    alike = all(part.shape[1:] == data[0].shape[1:] for part in data)
    labelled = any(map(looks_like_labels, data[1:]))
    return len(data) == input_count or (not alike and (labelled or len(data) <= len(signature.names)))


def raw_batches(
    data: Any,
    signature: Signature,
    input_count: int,
    input_ndim: int | None = None,
    most: int | None = None,
    batched: bool | None = None,
) -> RawBatches:
    """The user's batches, or batches of at most `most` rows cut from their arrays or examples.

    What is known of the model's inputs tells a list of examples from a list of batches, unless `batched` says it.
    """
    if hasattr(data, "column_names"):  # from Hugging Face
        if isinstance(data, Mapping):
            raise TypeError(f"The data holds the splits {list(data)}. Pass one of them.")
        return RawBatches(borrowed_iteration(data.iter(min(most or EXAMPLES_PER_BATCH, EXAMPLES_PER_BATCH))), False)
    if isinstance(data, list) and data and _leaves(data)[0] is data and not any(map(is_opaque, _leaves(data[0]))):
        data = (as_input(data, "The input"),)  # rows of plain Python values
    elif isinstance(data, list) and _is_one_batch(data, signature, input_count):
        data = tuple(data)
    if sparse.issparse(data):
        data = data.tocsr()
    if isinstance(data, np.lib.npyio.NpzFile):  # which would read an array anew for each batch
        data = dict(data)
    if is_opaque(data) or (_nests(data) and any(is_opaque(leaf) for leaf in _leaves(data))) or _holds_edges(data):
        return RawBatches(iter([data]), True)
    if isinstance(data, tuple):
        data = tuple(part.tocsr() if sparse.issparse(part) else part for part in data)
    if is_array(data) or _nests(data):
        return RawBatches(_chunks(data, most), False)
    if isinstance(data, DataLoader):
        return RawBatches(_loader_batches(data), True)
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        if len(data) and any(map(is_opaque, _leaves(next(borrowed_iteration(data[i] for i in [0]))))):  # type: ignore[arg-type]
            raise TypeError("This data set's examples cannot be collated here. Pass the DataLoader that batches them.")
        return _examples(borrowed_iteration(data[i] for i in range(len(data))), most)  # type: ignore[arg-type]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"Data of type {type(data).__name__} cannot be read. Pass a DataLoader, a Dataset, an iterable of "
            "batches, a tensor, an array, a DataFrame or an (X, y) pair."
        )
    items = iter(data) if isinstance(data, list) else borrowed_iteration(data)
    head = list(islice(items, 1))
    if batched is None and head:
        # a data set yields examples unless its labels show otherwise
        bare = isinstance(data, IterableDataset) and input_ndim is None and is_array(_leaves(head[0])[-1])
        batched = not (bare and len(_leaves(head[0])) == 1) and holds_rows(head[0], signature, input_ndim)
    return RawBatches(chain(head, items), True) if batched else _examples(chain(head, items), most)


def _holds_edges(data: Any) -> bool:
    """Whether a tuple or a dict is the parts of a graph."""
    parts = _leaves(data) if _nests(data) else []
    return len(set(map(_length, parts))) > 1 and any(map(is_edge_list, parts))
