"""Any batch, as a model's inputs and their labels."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ..runtime.arrays import as_array
from ..runtime.fitted import FittedModule
from ..tasks.labels import are_class_indices, looks_like_labels
from .values import Collated, as_input, is_array, is_opaque, is_sequence, is_text, row_count, rows_first

LABEL_KEYS = ("label", "labels", "y", "target", "targets")
MASK_KEYS = ("mask", "masks")  # labels too, for a segmenter that does not take them
UNEVALUATED: dict[str, Any] = {}  # annotations may name what was imported for type checkers only
if sys.version_info >= (3, 14):
    from annotationlib import Format

    UNEVALUATED = {"annotation_format": Format.FORWARDREF}

UNPACK_HINT = "Pass unpack=, a function from a batch to (inputs, labels)."
Unpack = Callable[[Any], tuple[Any, Any]]


class Signature(FittedModule):
    """How a model takes its inputs, which decides how a batch splits into inputs and labels."""

    names: list[str]  # the parameters of forward
    required: int
    any_keyword: bool
    positions: int | None  # how many items of a tuple are inputs, once a tuple has been seen
    unpacked: bool  # whether the user's own function split the batches
    spread: bool = True  # whether a list at the front of a batch holds several inputs, and is not itself one
    order: Sequence[str] = ()  # the keys of a dict batch, as the model and then the first such batch list them
    task: str | None = None  # whose labels, as masks or tags, may be shaped like inputs
    stored: bool = False  # whether the batches hold a model's saved outputs, in place of its inputs
    preprocessed: bool = False  # whether the user's own function made the inputs, from raw items
    apart: Sequence[str] = ()  # the columns of a DataFrame that named its groups, and are no inputs
    label_names: Sequence[str] = ()  # of the model's outputs, by its configuration or by its training folder

    @classmethod
    def of(cls, model: nn.Module, **fields: Any) -> "Signature":
        if isinstance(model, torch.jit.ScriptModule):
            arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
            names = [a.name for a in arguments]
            required = sum(not a.has_default_value() for a in arguments)
            any_keyword = False
        else:
            parameters = inspect.signature(model.forward, **UNEVALUATED).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            names, required = [p.name for p in named], sum(p.default is p.empty for p in named)
            any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        fields |= {"names": names, "required": max(required, 1), "any_keyword": any_keyword}
        return cls(**fields, positions=None, spread=True, order=names)

    def learn(self, batch: Any, unpack: Unpack | None) -> None:
        """Settle, from the first batch, what the model's parameters leave open."""
        if is_sequence(batch) and not self.unpacked:
            self.spread = not isinstance(batch[0], list) or self._could_spread(batch[0])
            self.positions = self.count_inputs(batch)
        keys = [key.strip("[]") for key in self.split(batch, unpack)[0] if not key.isdigit()]
        self.order = list(dict.fromkeys([*self.names, *keys]))

    def ends_in_labels(self, parts: list) -> bool:
        """Whether a list of arrays is one batch whose labels are shaped as an input could be, as a task's are."""
        if self.task is None or not parts[0].shape[:1] or not parts[0].shape[0]:
            return False
        first, last = as_array(parts[0]), as_array(parts[-1])
        if last.dtype.kind not in "biuf" or not _whole(last):
            return False
        tags = last.shape == first.shape and (last.min() < 0 <= first.min() or 2 * int(last.max()) < first.max())
        return bool(tags or last.ndim != first.ndim or not _whole(first))

    def _could_spread(self, parts: list) -> bool:
        vectors = all(np.ndim(part) == 1 for part in parts if is_array(part))
        return len(parts) <= (self.required if vectors else len(self.names) or len(parts))

    def split(self, batch: Any, unpack: Unpack | None) -> tuple[dict[str, Any], Any]:
        """The model's inputs, and the raw labels or None. Labels inside an input object are taken out of it."""
        parts, labels = self._parts(batch, unpack)
        rows = len(labels) if is_array(labels) and len(labels.shape) else None
        inputs = self.inputs(parts, rows)
        for key, value in inputs.items():
            if is_opaque(value):
                inputs[key], inside = _without_labels(value)
                labels = inside if labels is None else labels
        return inputs, rows_first(labels, "The label", row_count(inputs))

    def _parts(self, batch: Any, unpack: Unpack | None) -> tuple[Any, Any]:
        if self.unpacked:
            if unpack is None:
                raise ValueError("This estimator was fitted with unpack=, which is not saved. Set it with set_params.")
            if not is_array(batch):
                return unpack(batch)
        if isinstance(batch, Mapping):
            return batch, self._keyed_labels(batch)
        if not is_sequence(batch):
            return batch, None
        if isinstance(batch[0], Mapping) or (self.spread and is_sequence(batch[0]) and any(map(_is_part, batch[0]))):
            return batch[0], batch[1] if len(batch) > 1 else None
        count = self.positions or self.count_inputs(batch)
        return batch[:count], batch[count] if len(batch) > count else None

    def _label_keys(self, batch: Mapping) -> list[str]:
        """The keys that hold labels, the likeliest first."""
        masks = [key for key in MASK_KEYS if self.task == "pixels" and key not in self.names]
        return [key for key in (*LABEL_KEYS, *masks) if key in batch and key not in self._needed]

    def _keyed_labels(self, batch: Mapping) -> Any:
        return next((batch[key] for key in self._label_keys(batch)), None)

    def other_labels(self, batch: Any, inputs: Mapping[str, Any], labels: Any) -> dict[str, Any]:
        """The items of a batch that the model does not get, and that have the labels' form, by their key or place."""
        items = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if is_sequence(batch) else ()
        return {
            repr(key): item
            for key, item in items
            if item is not labels and not {str(key), f"[{key}]"} & inputs.keys()
            if is_array(item) and is_array(labels) and item.shape == labels.shape and _whole(as_array(item))
        }

    def main_input(self, item: Any) -> Any:
        """The part of a batch or an example that holds its first input, as far as can be told without splitting it."""
        if isinstance(item, Mapping):
            rest = {key: value for key, value in item.items() if key not in (*LABEL_KEYS, *self._label_keys(item))}
            return next((rest[key] for key in self.order if key in rest), rest)
        return self.main_input(item[0]) if is_sequence(item) and any(map(_is_part, item)) else item

    def labels_at_a_glance(self, item: Any) -> Any:
        """The same for its labels, or None."""
        if isinstance(item, Mapping):
            return self._keyed_labels(item)
        if not is_sequence(item) or not any(map(_is_part, item)):
            return None
        count = 1 if isinstance(item[0], Mapping) or is_sequence(item[0]) else self.required
        # An example may have optional inputs before its label, and they can look like a batch's labels
        slots = [part for part in item[count : max(count + 1, len(self.names) + 1)] if not isinstance(part, Mapping)]
        slots = [part for part in slots if part is not None and looks_like_labels(part)]
        return min(slots, key=np.ndim, default=None)

    @property
    def _needed(self) -> list[str]:
        return self.names[: self.required]

    def count_inputs(self, batch: tuple | list) -> int:
        count = self.required
        while count < min(len(batch), len(self.names) or len(batch)) and self._is_input(batch, count):
            count += 1
        if len(batch) - count > 1 and count < len(self.names) and not (self.task and self.names[count] in LABEL_KEYS):
            raise ValueError(
                f"Item {count} of each batch could be the labels or the model's argument {self.names[count]!r}. "
                + UNPACK_HINT
            )
        return count

    def _is_input(self, batch: tuple | list, position: int) -> bool:
        """For an item that the model could take and does not need. A task's last is the labels, unless plainly not."""
        if self.task is None:
            return not looks_like_labels(batch[position])
        if (self.names and self.names[position] in LABEL_KEYS) or not is_array(batch[position]):
            return False
        values = as_array(batch[position])
        if values.dtype.kind == "f" and not _whole(values):
            return True
        if position < len(batch) - 1:
            return is_array(batch[position + 1]) and np.ndim(batch[position + 1]) >= min(values.ndim, 2)
        return values.shape == np.shape(batch[0])[:2] and is_padding_mask(values)

    def inputs(self, inputs: Any, rows: int | None = None) -> dict[str, Any]:
        """Values keyed for `call`, in one order however a dict lists them, since the first is the main input."""
        if not isinstance(inputs, Mapping):
            several = is_sequence(inputs) and (not isinstance(inputs, Collated) or self._could_spread(inputs))
            parts = inputs if several and not isinstance(inputs[0], str) else [inputs]
            return {str(position): as_input(part, "An input", rows) for position, part in enumerate(parts)}
        inputs, label_keys = _saved_outputs(inputs) if self.stored else inputs, self._label_keys(inputs)
        given = {key: inputs[key] for key in (*self.order, *inputs) if key in inputs}
        given = {key: value for key, value in given.items() if value is not None and key not in label_keys}
        keys = [
            key
            for key, value in given.items()
            if key in self.names or (_is_part(value) and not isinstance(value, Mapping) and not is_text(value))
        ]
        keys = keys or [key for key, value in given.items() if isinstance(value, list) and not is_text(value)]
        rows = next((given[key].shape[0] for key in keys if is_array(given[key]) and len(given[key].shape)), rows)
        if any(key in self.names for key in keys) or (self.any_keyword and not self.names):
            named = {key: key for key in keys if self.any_keyword or key in self.names}
        elif keys and self.required == 1:
            named = {f"[{key}]": key for key in keys}
        else:
            raise ValueError(f"The batch has the keys {list(inputs)}, but the model takes {self.names}. {UNPACK_HINT}")
        return {name: as_input(given[key], f"The input {key!r}", rows) for name, key in named.items()}

    def name_of(self, key: str) -> str:
        """The parameter that an input goes to, where that is known."""
        return self.names[int(key)] if key.isdigit() and int(key) < len(self.names) else key.strip("[]")


def _whole(values: np.ndarray) -> bool:
    known = values[values == values] if values.dtype.kind == "f" else values
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((known == known.round()).all()))


def is_padding_mask(values: Any) -> bool:
    """Whether each row is a run of ones and a run of zeros, in the same order as the others."""
    values = as_array(values)
    if values.ndim != 2 or not np.isin(values, (0, 1)).all():
        return False
    steps = np.diff(values.astype(np.int8))
    return bool((steps <= 0).all() or (steps >= 0).all())


def _saved_outputs(batch: Mapping) -> dict[str, Any]:
    """The arrays of ``fit("precomputed", ...)``, with a key for each of the layers."""
    if "logits" not in batch:
        raise ValueError(
            f"The precomputed arrays have the keys {list(batch)}. Pass 'logits' and, where you have them, 'features', "
            "'layers' and 'labels'."
        )
    layers = batch.get("layers")
    layers = [] if layers is None else layers if is_sequence(layers) else [layers]
    named = {key: batch[key] for key in ("logits", "features", "attention_mask") if key in batch}
    return named | {f"layer{i}": layer for i, layer in enumerate(layers)}


def _is_part(value: Any) -> bool:
    """Whether `value` can be an input in itself, as a number or a word in a list cannot."""
    return is_array(value) or is_opaque(value) or isinstance(value, Mapping)


def _without_labels(value: Any) -> tuple[Any, Any]:
    """An input object with its labels left out, and those labels."""
    key = next((key for key in LABEL_KEYS if are_class_indices(getattr(value, key, None))), None)
    if key is None:
        return value, None
    bare = copy.copy(value)
    (object.__setattr__ if is_dataclass(value) else setattr)(bare, key, None)  # a dataclass may be frozen
    return bare, getattr(value, key)
