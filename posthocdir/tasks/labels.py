"""Users' labels and class names, as indices of the model's outputs."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.arrays import as_array

UNLABELLED = -100  # as in torch's losses
NO_REGRESSION = "Regression is not offered: posthocdir needs a classifier, and class labels."


def is_one_hot(values: np.ndarray) -> bool:
    """True for soft labels too."""
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        return False
    return bool((values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-2))


def looks_like_labels(values: Any) -> bool:
    try:
        array = as_array(values)
    except (ValueError, TypeError):  # ragged
        return False
    return (array.ndim == 1 or array.shape[1:] == (1,) or is_one_hot(array)) or np.isscalar(array[()])


def are_class_indices(values: Any) -> bool:
    """Whether `values` can only be labels, if they are anything: whole numbers by row, or one-hot rows."""
    if not isinstance(values, Tensor | np.ndarray) or not looks_like_labels(values):
        return False
    array = as_array(values)
    return array.dtype.kind in "biuf" and bool((array == array.astype(float).round()).all())


def check_classes(classes: Any, count: int, may_repeat: bool = False) -> np.ndarray:
    """A checkpoint's own names `may_repeat`, as ImageNet's "crane" does."""
    if classes is None:
        return np.arange(count)
    names = np.array(as_array(classes))
    if names.shape != (count,) or (len(set(names.tolist())) != count and not may_repeat):
        raise ValueError(
            f"The model has {count} classes, but classes= has {names.size} names, {len(set(names.ravel().tolist()))} "
            "of them distinct. Pass one distinct name per output, in order."
        )
    return names


def encode_labels(labels: Any, classes: np.ndarray, ignored: Sequence[Any] = ()) -> Tensor:
    """Indices into `classes`, from its values, from one-hot rows or, when the names are strings, from indices.

    `UNLABELLED` stays as it is, unless it names a class, and the `ignored` labels become it.
    """
    values = as_array(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.dtype.kind == "f" and not is_one_hot(values):
        stray = values[np.isfinite(values) & (values != values.round())]
        if len(stray) and not np.isin(stray, classes).all():
            raise ValueError(f"The label {stray[0]:.4g} is out of range: it is no whole number. {NO_REGRESSION}")
    if values.ndim == 2 and values.shape[1] == len(classes):
        if not is_one_hot(values):
            raise ValueError(
                "The labels have rows that do not sum to one, as multi-label targets do. Without task=, there must "
                "be exactly one class per row. Pass task='multilabel'."
            )
        return torch.tensor(np.where(np.isin(values.argmax(1), ignored), UNLABELLED, values.argmax(1)))
    if values.ndim != 1:
        raise ValueError(
            f"The labels are shaped {values.shape}, but one class per row was expected: (rows,), or one-hot "
            f"(rows, {len(classes)}). For masks, tags or multi-label targets, pass task='pixels', task='tokens' or "
            "task='multilabel'."
        )
    names = classes.tolist()
    if values.dtype.kind in "biuf" and isinstance(names[0], str):
        names = list(range(len(names)))
    index = {UNLABELLED: UNLABELLED} | {name: position for position, name in enumerate(names)}
    if len(index) <= len(names):
        _refuse_shared_names(names, values)
    index |= dict.fromkeys(ignored, UNLABELLED)
    if values.dtype.kind in "UO" and isinstance(names[0], str):  # "positive" for a model's "POSITIVE"
        spelt = {value for value in values.tolist() if isinstance(value, str)} - index.keys()
        index |= renumbering({value: value for value in spelt}, names, stated=False) if spelt else {}
    try:
        return torch.tensor([index[value] for value in values.tolist()], dtype=torch.long)
    except KeyError as error:
        known = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        raise ValueError(
            f"The label {error.args[0]!r} is out of range: the model's {len(names)} classes are {known}. "
            "Correct the label, pass classes=[...] to name the model's outputs in order, or pass ignore_index= if it "
            "means that there is no label."
        ) from None


def _refuse_shared_names(names: list[Any], values: np.ndarray) -> None:
    if shared := {name for name, count in Counter(names).items() if count > 1}.intersection(values.tolist()):
        raise ValueError(
            f"The label {min(shared)!r} names several of the model's classes. Pass class indices as the labels, or "
            "distinct names in classes=."
        )


def renumbering(theirs: Mapping[Any, str], ours: Sequence[str], stated: bool) -> dict[Any, int]:
    """From a data set's own numbers for its classes to the model's outputs, by their names. Empty if they may stay.

    Names that the user has not `stated` in ``classes=`` are only a guess, so they are used only if all of them match.
    """
    outputs: dict[str, set[int]] = {}
    for output, name in enumerate(ours):
        for spelling in (name, _plain(name), *map(_plain, name.split(","))):  # "tench, Tinca tinca" is two names
            outputs.setdefault(spelling, set()).add(output)
    found = {
        k: {ours.index(name)} if ours.count(name) == 1 else outputs.get(_plain(name), set())
        for k, name in theirs.items()
    }
    matched = {number: min(candidates) for number, candidates in found.items() if len(candidates) == 1}
    if len(matched) == len(theirs):
        return matched
    in_place = all(number == output for number, output in matched.items())
    if not stated or (in_place and len(theirs) == len(ours)):
        return {}
    unknown = [name for number, name in theirs.items() if number not in matched]
    message = (
        f"The data set names {len(theirs)} classes, and {len(unknown)} of them, such as {unknown[0]!r}, match none or "
        f"several of the model's {len(ours)}, such as {ours[0]!r}. Rename its classes or folders, or pass classes= "
        "with the data set's spellings."
    )
    if not in_place:
        raise ValueError(message)
    warnings.warn(f"{message} Its numbers are taken for the model's own.", stacklevel=2)
    return {}


def _plain(name: str) -> str:
    return name.strip().casefold().replace("_", " ")


def renumbered(labels: Any, numbers: Mapping[int, int]) -> Any:
    """Whole-number `labels` after `renumbering`. Any others stay as they are."""
    if not numbers:
        return labels
    if isinstance(labels, list) and any(isinstance(row, list) for row in labels):
        return [renumbered(row, numbers) for row in labels]
    values = as_array(labels)
    if values.dtype.kind not in "iu":
        return labels
    distinct, index = np.unique(values, return_inverse=True)
    return np.array([numbers.get(value, value) for value in distinct.tolist()], int)[index.reshape(values.shape)]
