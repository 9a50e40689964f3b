"""A user's data as checked batches for a network."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Batch, Whole, check_inputs
from ..data.batches import NO_ROWS, raw_batches
from ..data.groups import Grouped, RowValues
from ..data.items import Prepared, examples_in, is_raw, label_names, prepared_batches, token_places
from ..data.signature import Signature
from ..data.tables import checked_columns, with_checked_names
from ..data.values import is_sequence, is_text, not_a_tensor, row_count
from ..runtime.arrays import as_array
from ..tasks.labels import UNLABELLED, renumbered, renumbering
from .calling import Inputs
from .network import Network
from .probe import Sample

OTHER = "other labels: "  # starts the name of each column of a batch that might have been meant as its labels
NO_PREPROCESS = (
    "This estimator was fitted with preprocess=, which a file cannot hold. Pass the pipeline to load(path, model), or "
    "call set_params(preprocess=...)."
)


class Samples(NamedTuple):
    """Some data, split into inputs and labels a batch at a time."""

    stream: Iterator[Sample]
    as_given: bool  # whether the user made these batches, so that their size is a limit
    label_names: dict[int, str]  # the data set's own
    values: dict[str, RowValues]  # of ``groups=`` and ``by=``, which fill as the stream is read


def preprocess_of(estimator: Any) -> Any:
    """The user's function, or else the one that the model brought."""
    return estimator.preprocess or vars(estimator).get("preprocess_")


def read_samples(
    estimator: Any,
    signature: Signature,
    data: Any,
    network: Network | None = None,
    most: int | None = None,
    batched: bool | None = None,
) -> Samples:
    """Arrays are cut to at most `most` rows. Without a `network`, this is the data that the signature learns from.

    `estimator` gives ``preprocess``, ``unpack`` and the columns that it was fitted on.
    """
    source = data if isinstance(data, Grouped) else Grouped(data, {})
    data, names, preprocess = source.data, label_names(source.data), preprocess_of(estimator)
    keyed = [values for values in source.values.values() if values.keys]
    if preprocess is not None:
        classes = estimator.classes_ if "predictor_" in vars(estimator) else estimator.classes
        data, raw = examples_in(data, signature.names, classes, source.keys)
        if raw:
            batches = prepared_batches(data, preprocess, most, signature.task == "tokens")
            return Samples(
                (_of_items(batch, signature, keyed, network is None) for batch in batches), True, names, source.values
            )
    elif signature.preprocessed and _starts_raw(data):
        raise ValueError(NO_PREPROCESS)
    if hasattr(table := data[0] if isinstance(data, tuple) and data else data, "columns"):
        for values in keyed:
            values.read(table)
        keyed = []
        signature.apart = [*signature.apart, *source.keys] if network is None else signature.apart
        apart = [
            key for key in (*source.keys, *signature.apart) if key not in getattr(estimator, "feature_names_in_", ())
        ]
        table = table.drop(columns=apart, errors="ignore") if apart else table
        data = (table, *data[1:]) if isinstance(data, tuple) else table
    count, ndim = signature.required, None
    if network is not None:
        count = len(network.float_inputs)
        ndim = None if network.batching == "opaque" else len(network.input_shape) + 1
        batched = True if network.batching == "opaque" else None
    found = raw_batches(checked_columns(estimator, data, reset=network is None), signature, count, ndim, most, batched)

    def samples() -> Iterator[Sample]:
        for position, batch in enumerate(with_checked_names(estimator, found.batches, reset=network is None)):
            for values in keyed:
                values.read(batch)
            if keyed and isinstance(batch, Mapping):
                batch = {key: x for key, x in batch.items() if key not in source.keys or key in signature.names}
            if network is None and not position:
                signature.learn(batch, estimator.unpack)
            inputs, labels = signature.split(batch, estimator.unpack)
            others = signature.other_labels(batch, inputs, labels)
            places = token_places(batch) if signature.task == "tokens" and hasattr(batch, "encodings") else {}
            yield Sample(inputs, labels, {OTHER + key: x for key, x in others.items()} | places)

    return Samples(samples(), found.as_given, names, source.values)


def _starts_raw(data: Any) -> bool:
    while (is_sequence(data) or getattr(data, "dtype", None) == np.dtype(object)) and len(data):
        data = next(iter(data))
    return is_raw(data) or is_text(data)


def _of_items(batch: Prepared, signature: Signature, keyed: list[RowValues], learn: bool) -> Sample:
    for values in keyed:
        records = [example.record or {} for example in batch.examples]
        values.read({key: [record[key] for record in records] for key in records[0]})
    inputs = signature.inputs(batch.inputs, len(batch.examples))
    if learn:
        signature.order = list(
            dict.fromkeys([*signature.order, *(key.strip("[]") for key in inputs if not key.isdigit())])
        )
    if (rows := row_count(inputs)) not in (None, len(batch.examples)):
        raise ValueError(f"preprocess got {len(batch.examples)} items and gave {rows} rows. Return one row for each.")
    return Sample(inputs, batch.labels, batch.extra, [example.item for example in batch.examples])


def feed(
    network: Network, estimator: Any, data: Any, classes: np.ndarray | None = None, most: int | None = None
) -> Iterator[Batch]:
    """Labels are read only if `classes` is given. Arrays are cut to at most `most` rows, where the model allows."""
    cut = min(filter(None, (most, network.most_rows)), default=None) if network.batching == "rows" else sys.maxsize
    samples = read_samples(estimator, network.signature, data, network, cut)
    return as_batches(network, samples, classes, estimator.ignore_index, most)


def as_batches(
    network: Network, samples: Samples, classes: np.ndarray | None, ignore_index: Any, most: int | None = None
) -> Iterator[Batch]:
    start = 0
    numbers = {} if classes is None else _numbering(samples.label_names, classes, network.signature, ignore_index)
    for inputs, labels, extra, items in samples.stream:
        rows = None if network.batching == "opaque" else _checked_rows(network, inputs)
        if rows == 0:
            continue
        y = None
        if labels is not None and classes is not None:
            y = network.encode(renumbered(labels, numbers), classes, inputs, None if numbers else ignore_index)
        if y is not None and rows is not None and len(y) != rows:
            raise ValueError(f"A batch has {rows} rows but {len(y)} labels. Pass one label per row.")
        columns = {
            key: _column(key, x) for key, x in extra.items() if not key.startswith(OTHER) or (y is not None and rows)
        }
        raw = None if items is None else np.fromiter(items, object, len(items))
        if network.batching == "rows":
            batch = Batch(inputs, y, columns, rows if samples.as_given else most, start, raw)
        else:
            count = rows or (partial(network.count_rows, inputs) if y is None else len(y))
            batch = Batch(Whole(inputs, count), y, columns, start=start, items=raw)
            check_inputs(batch)  # nothing later looks inside
        yield (
            batch.with_extra(**{name: values.take(len(batch)) for name, values in samples.values.items()})
            if samples.values
            else batch
        )
        start += len(batch)
    if not start:
        raise ValueError(NO_ROWS)
    for values in samples.values.values():
        values.check_used()


def _column(key: str, values: Any) -> Tensor:
    return (
        torch.tensor(as_array(values)).float().nan_to_num(-1).clamp(-1, 2**15 - 1).short()
        if key.startswith(OTHER)
        else values
    )


def _numbering(theirs: dict[int, str], classes: np.ndarray, signature: Signature, ignore_index: Any) -> dict[int, int]:
    """From a data set's own label numbers to the model's. Hugging Face marks a row without a label by −1."""
    stated = isinstance(classes[0], str)
    if not theirs or not (stated or (signature.label_names and (classes == np.arange(len(classes))).all())):
        return {}
    named = {number: name for number, name in theirs.items() if number != ignore_index}
    numbers = renumbering(named, classes.tolist() if stated else list(signature.label_names), stated)
    return numbers and numbers | dict.fromkeys((-1, ignore_index), UNLABELLED)


def _checked_rows(network: Network, inputs: Inputs) -> int:
    for key, x in inputs.items():
        if not isinstance(x, Tensor):
            raise ValueError(not_a_tensor(x, f"The input {key!r}"))
    first = next(iter(inputs.values()))
    if first.ndim != len(network.input_shape) + 1 and first.numel():
        raise ValueError(
            f"The input is shaped {tuple(first.shape)}, but the model was fitted on batches shaped "
            f"{('rows', *network.input_shape)}. Pass a single row as x[None]."
        )
    if (rows := row_count(inputs)) is None:
        shapes = [tuple(x.shape) for x in inputs.values()]
        raise ValueError(f"The inputs of a batch have different numbers of rows: {shapes}. Pass one of each per row.")
    return rows
