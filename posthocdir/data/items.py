"""Raw items, such as strings, paths and images, in batches for the user's ``preprocess``."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from ..runtime.arrays import as_array
from ..runtime.generators import borrowed, borrowed_iteration
from ..tasks.labels import UNLABELLED
from .signature import LABEL_KEYS
from .values import is_array

ITEMS_PER_BATCH = 32
ITEM_KEYS = ("text", "sentence", "tokens", "image", "img", "audio", "path")  # which name the item among other columns
TAG_KEYS = ("ner_tags", "tags")

Preprocess = Callable[[list[Any]], Any]


class Example(NamedTuple):
    item: Any
    label: Any = None
    record: Any = None  # the row of a table that it came from, which may hold its group


class Prepared(NamedTuple):
    """What `Preprocess` made of some examples."""

    inputs: Any
    labels: Any
    examples: list[Example]
    extra: dict[str, Tensor]  # for text: each token's "offsets" in it, and the number of its word, "words"


def is_raw(value: Any) -> bool:
    """Whether it can only be a raw item: text, a path or a PIL image."""
    return isinstance(value, str | bytes | os.PathLike) or hasattr(value, "getbands")


def _is_prepared(value: Any, parameters: Sequence[str]) -> bool:
    """Whether a batch, or an example, already holds the model's inputs."""
    if isinstance(value, Mapping):
        return any(key in parameters and key not in LABEL_KEYS and not is_raw(value[key]) for key in value)
    if isinstance(value, tuple | list) and len(value):
        return isinstance(value[0], Tensor) or (isinstance(value[0], Mapping) and _is_prepared(value[0], parameters))
    return False


def examples_in(data: Any, parameters: Sequence[str], classes: Any, apart: Sequence[str] = ()) -> tuple[Any, bool]:
    """The examples in `data` and True or, if it holds tensors that the model takes as they are, `data` and False.

    `parameters` are the model's, `classes` its names if it has any, and `apart` the columns that are no part of an
    item.
    """
    if is_raw(data):
        return iter([Example(data)]), True
    if isinstance(data, Tensor) or (isinstance(data, tuple | Mapping) and _is_prepared(data, parameters)):
        return data, False
    if isinstance(data, tuple) and len(data) == 2 and not is_raw(data[0]):
        items, labels = (_rows_of(part) for part in data)
        if len(items) != len(labels):
            raise ValueError(f"The data has {len(items)} items but {len(labels)} labels. Pass one label per item.")
        return (
            _example(item, (), apart, pair=False)._replace(label=y) for item, y in zip(items, labels, strict=True)
        ), True
    rows = iter(_rows_of(data))
    head = list(islice(rows, 1))
    if head and (_is_prepared(head[0], parameters) or (isinstance(data, DataLoader) and isinstance(head[0], Tensor))):
        return chain(head, rows) if isinstance(data, Iterator) else data, False
    rows, names = chain(head, rows), () if classes is None else set(as_array(classes).tolist())
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        return chain.from_iterable(examples_in(_uncollated(batch), (), classes, apart)[0] for batch in rows), True
    return (_example(row, names, apart) for row in rows), True


def _uncollated(batch: Any) -> Any:
    """torch's collation gives the items and their labels as a list of two, where a pair is meant."""
    collated = isinstance(batch, list) and len(batch) > 1 and isinstance(batch[0], tuple) and is_array(batch[1])
    return (batch[0], batch[1]) if collated else batch


def _rows_of(data: Any) -> Any:
    if hasattr(data, "columns"):
        return data.to_dict("records")
    if isinstance(data, Mapping):
        if any(hasattr(part, "column_names") for part in data.values()):
            raise TypeError(f"The data holds the splits {list(data)}. Pass one of them.")
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return borrowed_iteration(data[i] for i in range(len(data)))  # type: ignore[arg-type]
    return borrowed_iteration(data) if isinstance(data, DataLoader | IterableDataset) else data


def _example(row: Any, names: Any, apart: Sequence[str], pair: bool = True) -> Example:
    if isinstance(row, Mapping):
        key = next((key for key in (*LABEL_KEYS, *TAG_KEYS) if key in row), None)
        rest = {name: value for name, value in row.items() if name != key and name not in apart}
        named = (
            list(rest) if len(rest) == 1 else [name for name in ITEM_KEYS if name in rest and "text_pair" not in rest]
        )
        return Example(rest[named[0]] if named else rest, row.get(key), row)
    if pair and isinstance(row, tuple) and len(row) == 2:  # an item with its label, or one item of two texts
        second = row[1]
        if second in names if isinstance(second, str) else isinstance(second, Integral | list) or is_array(second):
            return Example(*row)
    return Example(row)


def prepared_batches(
    examples: Iterable[Example], preprocess: Preprocess, most: int | None, tags: bool
) -> Iterator[Prepared]:
    """With `tags`, a label for each word becomes one for each token."""
    examples, size = iter(examples), min(most or ITEMS_PER_BATCH, ITEMS_PER_BATCH)
    while some := list(islice(examples, size)):
        with borrowed():
            inputs = preprocess([example.item for example in some])
        for rows, part in _unpadded(inputs) if isinstance(inputs, Unpadded) else [(slice(None), inputs)]:
            yield _prepared(part, some[rows], tags)


class Unpadded(list):
    """Each item's inputs, with a first axis of one, where padding them to one length could change the answer."""


def _unpadded(rows: Unpadded) -> Iterator[tuple[slice, dict[str, Tensor]]]:
    """Each run of items that have one shape, as a batch."""
    start = 0
    for _, run in groupby(rows, lambda row: [x.shape for x in row.values()]):
        alike = list(run)
        yield (
            slice(start, start := start + len(alike)),
            {key: torch.cat([row[key] for row in alike]) for key in alike[0]},
        )


def _prepared(inputs: Any, examples: list[Example], tags: bool) -> Prepared:
    extra = token_places(inputs) if tags else {}
    if isinstance(inputs, Mapping):
        inputs = {key: x for key, x in inputs.items() if key not in ("offset_mapping", "special_tokens_mask")}
    if all(example.label is None for example in examples):
        return Prepared(inputs, None, examples, extra)
    labels: list[Any] = [UNLABELLED if example.label is None else example.label for example in examples]
    labels = [label.tolist() if is_array(label) and np.ndim(label) < 2 else label for label in labels]
    if "words" in extra:
        labels = [*map(_on_first_pieces, examples, labels, extra["words"].tolist(), extra["offsets"][..., 0].tolist())]
    return Prepared(inputs, np.stack(labels) if is_array(labels[0]) else labels, examples, extra)


def token_places(inputs: Any) -> dict[str, Tensor]:
    """From a fast tokenizer's output. A special token belongs to word −1."""
    if encodings := getattr(inputs, "encodings", None):
        words = [[-1 if word is None else word for word in encoding.word_ids] for encoding in encodings]
        return {"offsets": torch.tensor([encoding.offsets for encoding in encodings]), "words": torch.tensor(words)}
    return (
        {"offsets": torch.as_tensor(inputs["offset_mapping"])}
        if isinstance(inputs, Mapping) and "offset_mapping" in inputs
        else {}
    )


def _on_first_pieces(example: Example, labels: list, words: list[int], starts: list[int]) -> list:
    """One label for each token, from one for each word: of a list of words, or between a string's spaces."""
    if isinstance(example.item, str):
        begins = [match.start() for match in re.finditer(r"\S+", example.item)]
        spaced = (
            np.searchsorted(
                begins, np.array(starts) + np.array([example.item[i : i + 1].isspace() for i in starts]), "right"
            )
            - 1
        ).tolist()
        count = len(begins)
        words = [-1 if word < 0 else own for word, own in zip(words, spaced, strict=True)]
    else:
        count = len(example.item)
    if len(labels) != count:
        if len(labels) > len(words) or any(word >= 0 for word in words[len(labels) :]):
            raise ValueError(
                f"The text {example.item!r:.60} has {count} words and {len(labels)} labels. Pass a label for each "
                "word, or one for each token."
            )
        return labels + [UNLABELLED] * (len(words) - len(labels))
    return [
        labels[word] if 0 <= word != before else UNLABELLED for before, word in zip([-1, *words], words, strict=False)
    ]


def label_names(data: Any) -> dict[int, str]:
    """What a data set calls each of its labels, as an ``ImageFolder`` and a Hugging Face ``ClassLabel`` do."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if isinstance(data, ConcatDataset):
        names = [label_names(part) for part in data.datasets]
        return names[0] if all(other == names[0] for other in names) else {}
    if hasattr(data, "class_to_idx") and getattr(data, "target_transform", None) is None:
        return {number: str(name) for name, number in data.class_to_idx.items()}
    features = (getattr(data, "features", None) or {}) if hasattr(data, "column_names") else {}
    feature = next((features[key] for key in (*LABEL_KEYS, *TAG_KEYS) if key in features), None)
    return dict(enumerate(getattr(getattr(feature, "feature", feature), "names", ())))
