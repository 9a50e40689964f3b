"""Finding the last features: as the model returns them, by the weights that reproduce its output, or by their flow."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .built_in import Precomputed
from .choosing_output import map_likeness
from .linear import linear_weights, weight_rank
from .outputs import OWN_FEATURES, OWN_WORD, as_logits, from_logits, multi_label_error, recognise
from .probe import FAILURES, Probe
from .taps import Capture, Reading, Tap, pick
from .trace import Call

WIDEST_FEATURES = 8192  # wider activations after the last features are a vocabulary's scores


class LastLayer(NamedTuple):
    readings: list[Reading]  # of the last features, side by side. With none the logits stand in
    output: str  # the kind of the model's output
    scale: float | None = None  # logits = scale · the layer's output, if it is linear
    columns: list[int] | None = None  # the layer's outputs that the model returns, if not all
    options: bool = False  # whether it scores each class alone, as for the options of a question


def find_last_layer(probe: Probe, name: str | None, output: str | None) -> LastLayer:
    """`name` and `output` are the user's, or None."""
    calls = [call for call in reversed(probe.trace.calls.values()) if not call.internal]
    named = None if name is None else probe.call_named(name, "head=")
    own = probe.trace.calls.get(OWN_FEATURES) if named is None else None
    if probe.style is None:
        exact = _reproducing_layer(probe, calls if named is None else [named], output)
        output = exact.output if exact else output or _output_kind(probe, calls)
    else:
        assert output is not None
        exact = _map_layer(probe, calls, named, output)
    if own is not None and (readings := as_given(probe, own, "input")):
        same = exact is not None and probe.close(last_features(probe, exact), probe.read(readings[0]))
        return exact if same and exact else LastLayer(readings, output)
    if exact is not None:
        return exact
    if named is not None:
        if not (readings := as_given(probe, named, "input")):
            raise ValueError(
                f"head={named.name!r} does not take a vector for each row or position. Name the last layer."
            )
        return LastLayer(readings, output)
    return _by_flow(probe, output) or LastLayer(_stand_in(probe, calls), output)


def as_given(probe: Probe, call: Call, side: str) -> list[Reading]:
    """The best reading of activations that the user has pointed to, whether or not it is steady."""
    readings = probe.readings(call, side, grid=side == "output")
    return probe.steady(readings) or [r for r in readings if r.slots == "last" and r.style != "time"][:1]


def _output_kind(probe: Probe, calls: list[Call]) -> str:
    """Where no linear layer has told it."""
    scores, kind = probe.scores, recognise(probe.scores, probe.tolerance)
    if kind == "logits" and scores.shape[1] > 1:
        for call in calls:
            if (
                call.level
                and weight_rank(call.module)
                and call.output is not None
                and probe.close(call.output.float().sigmoid(), scores)
            ):
                raise multi_label_error(scores.shape[1])
    if kind == "probs" and scores.shape[1] == 1:
        warnings.warn(
            "The model's one output lies between 0 and 1, so it is read as a probability. "
            "Pass output='probs' to confirm that, or output='logits'.",
            stacklevel=2,
        )
    return kind


def _reproducing_layer(probe: Probe, calls: list[Call], output: str | None) -> LastLayer | None:
    """The latest layer whose weights, applied to its input, give the model's output."""
    seen = recognise(probe.scores, probe.tolerance)
    kinds = [output] if output else [seen, "logits"] if probe.scores.shape[1] > 1 else ["logits", "probs"]
    layers = [call for call in calls if weight_rank(call.module)]
    # Adapters that were written by hand show only as a block whose answers are affine
    blocks = [call for call in calls if not weight_rank(call.module) and call.depth > call.start]
    whole = ((call, None) for call in [*layers, *sorted(blocks, key=lambda call: -call.level)])
    tries = (
        _linear_head(probe, call, kinds, columns) for call, columns in chain(whole, _chosen_columns(probe, layers))
    )
    return next(filter(None, tries), None)


def _linear_head(probe: Probe, call: Call, kinds: Sequence[str], columns: list[int] | None) -> LastLayer | None:
    """The pooling, output kind and scale with which this layer reproduces the model's output."""
    scores, pooled, each = probe.scores, probe.readings(call, "input"), call.output
    if not pooled or each is None or each.ndim < 2:
        return None
    each = (each if columns is None else each[..., columns]).float()
    if scores.shape[1] not in (each.shape[1], each.shape[-1]):
        return None
    if each.shape[::2] == scores.shape and each.ndim == 3 and each.shape[1] > 1 and call.channels_last:
        for kind, scale in _readouts(each[:, -1], scores, kinds):  # a decoder scores every position, and returns one
            gaps = (from_logits(scale * each, kind) - scores[:, None]).abs().amax(2).amin(1)
            if gaps.max() <= (0 if (kind, scale) == ("logits", 1) else probe.tolerance * scores.abs().max()):
                return LastLayer([Reading(call.name, "input", "picked")], kind, scale, columns)
    if not weight_rank(call.module) and not _is_affine(probe, call):
        return None
    for reading in [*pooled, *[Reading(call.name, "input", "flat")] * bool(weight_rank(call.module))]:
        try:
            features = probe.read(reading)
            weight, bias = linear_weights(call.module, probe.weight, features.shape[1], columns)
            raw = F.linear(features.cpu(), weight, bias).to(scores)
        except FAILURES:
            continue
        for kind, scale in _readouts(raw, scores, kinds) if raw.shape == scores.shape else ():
            if probe.close(from_logits(scale * raw, kind), scores):
                return LastLayer([reading], kind, scale, columns)
    return None


def _readouts(raw: Tensor, scores: Tensor, kinds: Sequence[str]) -> list[tuple[str, float]]:
    """The kinds and scales that might lead from `raw` to `scores`, the simplest first."""
    scaled = [(kind, _best_scale(raw, scores, kind)) for kind in kinds]
    return [*((kind, 1.0) for kind in kinds), *((kind, scale) for kind, scale in scaled if scale > 0)]


def _best_scale(raw: Tensor, scores: Tensor, kind: str) -> float:
    if kind.endswith("sigmoid"):
        target = as_logits(scores, kind)
    elif scores.shape[1] == 1:
        target = scores.logit(1e-7) if kind == "probs" else scores
    else:  # the two largest classes are the last to underflow
        top = raw.topk(2).indices
        raw, target = (v.gather(1, top).diff() for v in (raw, scores.log() if kind == "probs" else scores))
    return float((target / raw).nanmedian())


@torch.no_grad()
def _is_affine(probe: Probe, call: Call) -> bool:
    assert call.input is not None
    x = call.input[:1].to(probe.weight)
    try:
        below, origin, above = (call.module(factor * x).float() for factor in (-1, 0, 1))
    except FAILURES:
        return False
    return probe.close(above - origin, origin - below)


def _chosen_columns(probe: Probe, layers: list[Call]) -> Iterator[tuple[Call, list[int]]]:
    """The last wide layer, and the columns that the model may have read, such as a language model's label tokens."""
    scores = probe.scores
    call = next((call for call in layers if call.output is not None and call.output.shape[-1] > scores.shape[1]), None)
    if call is None or call.output is None or call.output.ndim not in (2, 3) or len(call.output) != len(scores):
        return
    each = call.output.reshape(len(scores), -1, call.output.shape[-1])
    for narrow in [scores, *reversed(probe.run(probe.inputs, results=True).results)]:
        for positions in (each[:, -1:], each) if narrow.shape == scores.shape else ():
            matches = ((positions == column[:, None, None]).any(1).all(0).nonzero() for column in narrow.T)
            columns = [int(found[0]) for found in takewhile(len, matches)]
            if len(columns) == scores.shape[1]:
                yield call, columns


def _by_flow(probe: Probe, output: str) -> LastLayer | None:
    """The inputs of the layers that feed the class scores, whatever arithmetic follows them."""
    layers = probe.last_layers
    found = probe.steady([reading for layer in layers for reading in probe.readings(layer, "input")])
    if not layers or len(found) < len(layers) or any(_feeds_other_weights(probe, layer) for layer in layers):
        return None
    distinct: dict[Reading, Tensor] = {}
    for reading in found:
        if not any(torch.equal(probe.read(reading), other) for other in distinct.values()):
            distinct[reading] = probe.read(reading)
    if (
        sum(x.shape[1] for x in distinct.values()) > WIDEST_FEATURES
        or len({x.shape[2:] for x in distinct.values()}) > 1
    ):
        return None
    one_score = probe.style is None and len(layers) == 1 and _width(layers[0]) == 1
    return LastLayer(
        [*distinct], output, options=one_score and 1 < probe.slots(found[0]).shape[1] == probe.scores.shape[1]
    )


def _width(layer: Call) -> int:
    return 0 if layer.output is None else layer.output.shape[-1 if layer.channels_last else 1]


def _feeds_other_weights(probe: Probe, layer: Call) -> bool:
    """Whether its output may be an embedding, which the model compares with a matrix that no layer holds."""
    if (width := _width(layer)) <= probe.scores.shape[1]:
        return False
    owned = {
        call.module
        for call in probe.trace.calls.values()
        if call.level and weight_rank(call.module) and isinstance(call.output, Tensor)
    }
    loose = (
        x
        for part in probe.model.modules()
        if part not in owned
        for x in chain(part.parameters(False), part.buffers(False), vars(part).values())
    )
    return width > WIDEST_FEATURES or any(isinstance(x, Tensor) and x.ndim > 1 and width in x.shape for x in loose)


def _map_layer(probe: Probe, calls: list[Call], named: Call | None, output: str) -> LastLayer | None:
    """The layer that scores the model's windows, or else the one whose map is most like the model's."""
    logits = as_logits(probe.scores, output)

    def likeness(call: Call) -> float:
        inputs, outputs = probe.readings(call, "input"), probe.readings(call, "output")
        own = probe.read(outputs[0]) if inputs and outputs else None
        return -1 if own is None or own.shape[1] != probe.scores.shape[1] else map_likeness(own, logits)

    def last_layer(call: Call, reading: Reading, matches: bool) -> LastLayer:
        linear = matches and weight_rank(call.module) and math.prod(getattr(call.module, "kernel_size", ())) == 1
        return LastLayer([reading], output, 1.0 if linear else None)

    layers = [named] if named else [call for call in calls if weight_rank(call.module)]
    window = None if any(likeness(call) > 0.9999 and not call.earlier for call in layers) else _window_layer(probe)
    if window is not None and (named is None or named.name == window.name):
        style = "sequence" if window.channels_last else "grid"
        return last_layer(window, Reading(window.name, "input", style, slots="windows"), True)
    layers = [call for call in layers if likeness(call) > 0.5]
    # a layer from classes to classes only upsamples or smooths them
    layers = [
        call for call in layers if probe.read(probe.readings(call, "input")[0]).shape[1] > logits.shape[1]
    ] or layers
    if not layers:
        return None
    best = max(layers, key=likeness)
    return last_layer(best, probe.readings(best, "input")[0], likeness(best) > 0.98)


def _window_layer(probe: Probe) -> Call | None:
    """The one last layer, if it scores each row in several pieces."""
    if len(probe.last_layers) != 1 or not probe.by_row:
        return None
    (layer,), scores = probe.last_layers, probe.scores
    if layer.input is None or layer.output is None or not layer.input.ndim == layer.output.ndim == scores.ndim:
        return None
    return layer if _width(layer) == scores.shape[1] and (layer.earlier or len(layer.output) != len(scores)) else None


def _stand_in(probe: Probe, calls: list[Call]) -> list[Reading]:
    """The latest activations that are not yet class scores. This loses something, so it warns."""
    sides = [(call, side) for call in calls if call.level for side in ("output", "input")]
    readings = probe.steady([reading for call, side in sides for reading in probe.readings(call, side)])
    widths = {reading: probe.read(reading).shape[1] for reading in readings}
    usable = [reading for reading, width in widths.items() if width != probe.scores.shape[1]]
    if usable := [reading for reading in usable if widths[reading] <= WIDEST_FEATURES] or usable:
        warnings.warn(
            f"No linear head reproduces the model's output, so the {usable[0].side} of {usable[0].name!r}, with "
            f"{widths[usable[0]]} values, stands in for the last features. That suits a cosine head. If they are not "
            f"the last features, unfamiliar inputs will be caught less often. To confirm or correct it, {OWN_WORD}, or "
            "pass head= with the last layer's name.",
            stacklevel=2,
        )
    elif not isinstance(probe.model, Precomputed):
        scripted = isinstance(probe.model, torch.jit.ScriptModule)
        why = "is TorchScript, which takes no hooks" if scripted else "has no layer that gives features by row"
        warnings.warn(
            f"The model {why}, so only its inputs and logits are used. Distances between features are lost, and "
            f"unfamiliar inputs will be caught less often. To keep them, {OWN_WORD}.",
            stacklevel=2,
        )
    return usable[:1]


def last_features(probe: Probe, last: LastLayer) -> Tensor:
    """What `last` reads on the probe's rows."""
    if not last.readings:
        return as_logits(probe.scores, last.output)
    if (reading := last.readings[0]).style != "picked":
        return torch.cat([probe.read(reading) for reading in last.readings], 1)
    call = probe.trace.calls[reading.name]
    positions = Tap("", reading, columns=last.columns).read(call.input, call.output, Capture())
    return pick(positions, probe.scores, last.output, last.scale or 1)
