"""A model and a few rows that it accepts, to try things on."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.batch import Batch
from ..data.batches import MisreadError
from ..data.rows import Rows
from ..data.signature import LABEL_KEYS, UNPACK_HINT
from ..data.values import is_opaque, is_sequence, not_a_tensor, row_count
from ..tasks.layouts import covers
from ..tasks.masks import on_offer, with_masks
from .calling import Inputs, call, first_weight, prepared, private_inputs
from .linear import is_quantised, weight_rank
from .outputs import JOINED, NOT_SCORES, Place, raw_output, scores_by_row, side_by_side
from .padding import Padding
from .taps import MAP_STYLES, POOLED_WIDTH, Capture, Reading, Tap, as_map, by_row
from .trace import Call, Trace, last_layers, trace

PROBE_ROWS = 7
PROBE_TOKENS = 2**11  # long sequences get fewer rows, since a trace keeps every activation
FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
MARGINS = (2, 4, 8, 16)  # positions to leave out at the end of a row, where a strided layer's reach into the padding


class Sample(NamedTuple):
    """One of the user's batches, split."""

    inputs: Inputs
    labels: Any
    extra: dict[str, Any] = {}  # columns that its `Batch` will carry
    items: list[Any] | None = None  # the raw ones


class Probe:
    """Runs the model on a few rows of `samples`, or on the first of them as it is if fewer will not do.

    No run has more than `limit` rows, and the first is made inside `guard`. What has been found so far is kept here.
    """

    def __init__(
        self, model: nn.Module, samples: list[Sample], limit: int | None, guard: Callable[[], Any], has_positions: bool
    ) -> None:
        self.model, self.samples, self.limit, self.tolerance = model, samples, limit, 1e-3
        self.weight = first_weight(model)
        self.place: Place = ()  # of the class scores among the outputs
        self.style: str | None = None  # how those hold their positions, if they have any
        self.padding = Padding()
        first, errors = samples[0].inputs, []
        few = [] if row_count(first) is None else [_few_rows(samples)]
        for inputs in [*few, first]:
            self.whole: bool = inputs is first
            try:
                with guard():
                    self._start(inputs)
            except SharedModelError:
                raise
            except FAILURES as error:
                errors.append(error)
                continue
            if self.whole or has_positions or any(len(x) == row_count(inputs) for x in self.trace.outputs.values()):
                break
        else:
            raise _failure(first, errors[0]) from errors[0]
        if not self.trace.outputs:
            raise ValueError(NOT_SCORES)
        self.tolerance = _tolerance(self.trace, self.weight)

    def _start(self, inputs: Inputs) -> None:
        """Find a form in which the model takes `inputs`: with integers or without, by keyword or in one dict."""
        attempts = [(False, False), (True, False)]
        if next(iter(inputs)).startswith("["):
            attempts = [*attempts, (False, True)] if len(inputs) == 1 else [(False, True)]
        errors = []
        for self.all_floats, self.takes_dict in attempts:  # noqa: B020
            try:
                self.inputs = prepared(inputs, self.weight, self.all_floats)
                self.trace = self.run(self.inputs)
                return
            except SharedModelError:
                raise
            except FAILURES as error:
                errors.append(error)
        raise errors[0]

    def _pieces(self, inputs: Inputs) -> list[Inputs]:
        rows = row_count(inputs)
        if self.whole or not self.limit or not rows or rows <= self.limit:
            return [inputs]
        return [{k: x[i : i + self.limit] for k, x in inputs.items()} for i in range(0, rows, self.limit)]

    def run(self, inputs: Inputs, results: bool = False) -> Trace:
        device = self.weight.device
        return Trace.join([trace(self.model, part, self.takes_dict, device, results) for part in self._pieces(inputs)])

    def attempt(self, inputs: Inputs) -> Trace | None:
        """A trace of altered inputs, or None if the model refuses them."""
        try:
            return self.run(inputs)
        except FAILURES:
            return None

    def output_of(self, inputs: Inputs) -> Any:
        """What the model returns, with no trace."""
        inputs = prepared(inputs, self.weight, self.all_floats)
        return call(self.model, private_inputs(inputs, self.weight.device), self.takes_dict)

    def output_in(self, seen: Trace) -> Tensor:
        """The class scores, in the model's own shape."""
        found = side_by_side(seen.outputs) if self.place == (JOINED,) else seen.outputs[self.place]
        assert found is not None
        return found.float()

    def scores_in(self, seen: Trace, rows: int | None = None) -> Tensor:
        """Shaped (rows, outputs, *positions), with 0 for a class that is not on offer."""
        x = self.output_in(seen)
        if self.style is None:
            scores = with_masks(scores_by_row(x) if rows is None else x.reshape(rows, -1))
        else:
            scores = with_masks(as_map(x, self.style, rows or row_count(self.inputs) or 1))
        return scores if (offered := on_offer(scores)) is None else scores.where(offered, 0)

    @property
    def scores(self) -> Tensor:
        return self.scores_in(self.trace)

    @property
    def rows(self) -> int:
        return len(self.scores)

    @property
    def main(self) -> Any:
        return next(iter(self.inputs.values()))

    @property
    def by_row(self) -> bool:
        """Whether the inputs are tensors with one row for each prediction."""
        return row_count(self.inputs) == self.rows

    def close(self, a: Tensor, b: Tensor, slack: float = 1) -> bool:
        return a.shape == b.shape and bool((a - b).abs().max() <= slack * self.tolerance * b.abs().max() + 1e-7)

    @cached_property
    def shorter(self) -> Trace | None:
        """A run on shorter rows, which tells their length from a width that equals it."""
        if row_count(self.inputs) is None or self.main.ndim < 2 or (length := self.main.shape[1]) < 2:
            return None
        return self.attempt(
            {k: x[:, : length * 3 // 4] if x.shape[1:2] == (length,) else x for k, x in self.inputs.items()}
        )

    @cached_property
    def last_layers(self) -> list[Call]:
        """The layers with weights whose values flow straight into the class scores."""
        layers = [x for x in self.trace.calls.values() if x.level and not x.internal and weight_rank(x.module)]
        return self.reaching(layers)

    def reaching(self, layers: list[Call]) -> list[Call]:
        """Those whose values reach the class scores without passing through another of them."""
        try:
            return last_layers(layers, lambda: raw_output(self.output_of(self._pieces(self.inputs)[0]), self.place))
        except FAILURES:
            return []

    def readings(self, call: Call, side: str, grid: bool = False) -> list[Reading]:
        """The ways in which one side of a call might be read, the plainest first. `steady` tells which are right."""
        x = call.input if side == "input" else call.output
        if x is None or not x.is_floating_point() or x.ndim < 2:
            return []
        if self.style is not None:
            return [Reading(call.name, side, style)] if (style := self.map_style(call, x)) else []
        style = "last" if call.channels_last else "first"
        plain = ["last"] if len(x) == self.rows else []
        folded = ["blocks", "cycle", "serial"] if self.by_row else []
        ways = [(style, slots) for slots in (folded + plain if call.earlier else plain or folded)]
        ways += [("time", "last")] if self.by_row and x.ndim == 3 and x.shape[1] in (self.rows, self.limit) else []
        found = []
        for style, slots in ways:
            if grid and style == "first" and x.ndim == 4 and min(x.shape[2:]) >= 4 and 4 * x.shape[1] <= POOLED_WIDTH:
                found.append(Reading(call.name, side, "grid2", False, slots))
            found += [Reading(call.name, side, style, masked, slots) for masked in self._maskings(x, style)]
        return found

    def _maskings(self, x: Tensor, style: str) -> list[Any]:
        """The ways in which the padding might lie on the positions of `x`."""
        if x.ndim == 2 or (mask := self.padding.real(self.inputs)) is None:
            return [False]
        length, own = mask.shape[-1], x.shape[{"first": -1, "last": -2, "time": 0}[style]]
        strided = [((own - 1) / length, -margin) for margin in MARGINS if own < length]
        shifted = [(1.0, own - length)] if 4 * own > 3 * length else []  # by a prefix, or by an unpadded convolution
        return [True] if own == length else [False, *shifted, *strided]

    def map_style(self, call: Call, x: Tensor) -> str | None:
        """How `x` holds a vector for each position of the class scores, if it does."""
        logits = self.scores
        if self.style in ("grid", "plane"):
            shaped = x.ndim == logits.ndim and len(x) == len(logits) and math.prod(x.shape[2:]) > 1
            return "grid" if shaped and covers(x.shape[2:], self.main.shape[2:]) else None
        if x.ndim == 2:
            return "list" if len(x) == logits[:, 0].numel() else None
        last, first = (x.ndim == 3 and len(x) == len(logits) and x.shape[axis] == logits.shape[2] for axis in (1, 2))
        if self.shorter is not None and (twin := self.shorter.calls.get(call.name)) is not None:
            other = twin.input if x is call.input else twin.output
            shrank = [other is not None and other.shape[axis : axis + 1] != x.shape[axis : axis + 1] for axis in (1, 2)]
            last, first = last and shrank == [True, False], first and shrank == [False, True]
        return "sequence" if last and (call.channels_last or not first) else "channels" if first else None

    def slots(self, reading: Reading, seen: Trace | None = None, inputs: Inputs | None = None) -> Tensor:
        """A pooled reading, shaped (rows, slots, values)."""
        seen, inputs, parts = seen or self.trace, inputs or self.inputs, []
        for piece, given in zip(seen.pieces or [seen], self._pieces(inputs), strict=True):
            call, capture = piece.calls[reading.name], Capture(self.padding.real(given))
            sides = [*(() if reading.slots == "last" else call.earlier), (call.input, call.output)]
            pooled = [Tap("", reading).read(*pair, capture) for pair in sides]
            parts.append(
                pooled[0][:, None] if reading.slots == "last" else by_row(pooled, reading.slots, row_count(given) or 1)
            )
        return torch.cat(parts)

    def read(self, reading: Reading, seen: Trace | None = None, inputs: Inputs | None = None) -> Tensor:
        """A vector for each row, or a map. Of windows it gives the last."""
        if reading.style not in MAP_STYLES:
            return self.slots(reading, seen, inputs).mean(1)
        call = (seen or self.trace).calls[reading.name]
        return Tap("", reading._replace(slots="last")).read(call.input, call.output, Capture(rows=self.rows))

    def steady(self, readings: list[Reading]) -> list[Reading]:
        """For each side of a module, the first reading that is left alone by whatever leaves the logits alone.

        That is the other rows of the batch, and padding. So this is also what tells which activations are whose.
        """

        def reads(seen: Trace, inputs: Inputs) -> dict[Reading, Tensor]:
            found = {}
            for reading in readings:
                try:
                    found[reading] = self.read(reading, seen, inputs)
                except FAILURES:  # the layer did not run, or has another shape than this reading takes
                    continue
            return found

        tested = False
        for base, changes in self._harmless_changes() if self.style is None and self.by_row else ():
            if (before := self.trace if base is self.inputs else self.attempt(base)) is None:
                continue
            expected = reads(before, base)
            for inputs in changes:
                seen, rows = self.attempt(inputs), row_count(inputs)
                if seen is not None and self.close(self.scores_in(seen, rows), self.scores_in(before)[:rows]):
                    found, tested = reads(seen, inputs), tested or rows != self.rows
                    readings = [r for r in found if r in expected and self.close(found[r], expected[r][:rows])]
        first: dict[tuple[str, str], Reading] = {}
        for reading in readings:
            if tested or (reading.slots == "last" and reading.style != "time"):
                first.setdefault(reading[:2], reading)
        return list(first.values())

    def _harmless_changes(self) -> Iterator[tuple[Inputs, list[Inputs]]]:
        """Some inputs, and versions of them that a model may answer alike."""
        rows = (
            1 if self.attempt({key: x[:1] for key, x in self.inputs.items()}) else 2
        )  # a stray squeeze() fails on one
        for base in filter(None, (self.inputs, self.padding.shortened(self.inputs))):
            refilled = () if base is self.inputs else self.padding.refilled(base)
            yield base, [{key: x[:rows] for key, x in base.items()}, *refilled, *self.padding.longer(base)]

    def call_named(self, name: str, argument: str) -> Call:
        name = ".".join(part for part in name.split(".") if part != "_orig_mod")  # the copy is not compiled
        if name not in self.trace.calls:
            known = ", ".join(repr(other) for other in list(self.trace.calls)[-12:])
            raise ValueError(
                f"{argument} names {name!r}, which is not a module that ran. The last to run were {known}."
            )
        return self.trace.calls[name]


class SharedModelError(ValueError):
    """The copy of the model has reached the user's own."""


def _few_rows(samples: list[Sample]) -> Inputs:
    """Rows from the first to the last of the first batch, in order, and from the next ones if it is small."""
    batches = [Batch(sample.inputs) for sample in samples if row_count(sample.inputs)]
    main = next(iter(batches[0].inputs.values()))
    count = PROBE_ROWS if main.is_floating_point() else min(PROBE_ROWS, max(3, PROBE_TOKENS // max(main[0].numel(), 1)))
    rows = batches[0] if len(batches[0]) >= count else Rows(batches).groups[0]
    return rows.take(torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()).inputs


def _tolerance(seen: Trace, weight: Tensor) -> float:
    """The relative error to expect of the arithmetic that ran, which autocast hides from the weights' type."""
    if any(is_quantised(call.module) for call in seen.calls.values()):
        return 1e-1
    values = [weight, *seen.outputs.values(), *(call.output for call in seen.calls.values())]
    if any(x is not None and x.is_floating_point() and x.element_size() < 4 for x in values):
        return 5e-2
    return 1e-2 if weight.is_cuda else 1e-3  # convolutions there may round to TF32


def _failure(inputs: Inputs, error: Exception) -> ValueError:
    shapes = {key: tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for key, x in inputs.items()}
    lists = [not_a_tensor(x, f"The input {key!r}") for key, x in inputs.items() if is_sequence(x)]
    cure = lists[0] if lists else f"If those are not its inputs, the batch was split wrongly. {UNPACK_HINT}"
    withheld = " Labels are never passed to it, so wrap it in a module that predicts without them."
    needs_label = any(map(is_opaque, inputs.values())) or any(f"'{key}'" in str(error) for key in LABEL_KEYS)
    return MisreadError(f"The model failed on inputs shaped {shapes}: {error}. {cure}{withheld * needs_label}")
