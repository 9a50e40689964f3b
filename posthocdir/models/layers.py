"""Choosing the inner layers to watch."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .built_in import Precomputed
from .last_layer import LastLayer, as_given, last_features
from .linear import weight_rank
from .outputs import OWN_FEATURES, OWN_LAYER, OWN_WORD
from .probe import Probe
from .taps import INPUT, POOLED_WIDTH, Reading
from .trace import Call

SUPPORT_LAYERS = 3


def find_layers(probe: Probe, last: LastLayer, names: Sequence[str] | None) -> list[Reading]:
    """Those that are named, or else those that the model returns, or else some that are found."""
    if names is None:
        own = [name for i in range(len(probe.trace.calls)) if (name := OWN_LAYER.format(i)) in probe.trace.calls]
        if not own:
            return [*_input_reading(probe), *_inner_layers(probe, last)]
        names = [INPUT, *own]
    readings = []
    for name in [name for name in ([names] if isinstance(names, str) else names) if name != INPUT]:
        call = probe.call_named(name, "support_layers=")
        if not (found := _windows(probe, last, call) if _has_windows(last) else as_given(probe, call, "output")):
            raise ValueError(
                f"The layer {name!r} has no vector for each row or position, so it cannot be watched. Omit it."
            )
        readings += found
    return [*(_input_reading(probe) if INPUT in names else []), *readings]


def _has_windows(last: LastLayer) -> bool:
    return any(reading.slots == "windows" for reading in last.readings)


def _windows(probe: Probe, last: LastLayer, call: Call) -> list[Reading]:
    """A reading of a layer that runs on the same windows as the last one."""
    head, x = probe.trace.calls[last.readings[0].name], call.output
    alike = x is not None and head.output is not None and (len(x), x.ndim) == (len(head.output), head.output.ndim)
    if not alike or len(call.earlier) != len(head.earlier) or call.channels_last != head.channels_last:
        return []
    return [last.readings[0]._replace(name=call.name, side="output")]


def _inner_layers(probe: Probe, last: LastLayer) -> list[Reading]:
    """Outputs of the outermost blocks that divide the depth finely enough, spread from the first to the last."""
    calls, declared = probe.trace.calls, OWN_FEATURES in probe.trace.calls
    if not last.readings:
        return []
    name, side = last.readings[0][:2]
    if name == OWN_FEATURES:
        name = next((call.name for call in reversed(calls.values()) if call.level and weight_rank(call.module)), name)
    end = calls[name].start if side == "input" else calls[name].depth
    order = list(calls)[: list(calls).index(name) + (side == "output")]
    inner = [calls[name] for name in order if 0 < calls[name].depth <= end and not calls[name].internal]
    inner = [call for call in inner if not _is_side_head(probe, call)]
    if _has_windows(last):
        readings = [reading for call in inner for reading in _windows(probe, last, call)]
    else:
        readings = probe.steady([reading for call in inner for reading in probe.readings(call, "output", grid=True)])
    found: list[Reading] = []
    for level in sorted({calls[reading.name].level for reading in readings}):
        blocks: dict[
            int, Reading
        ] = {}  # for each depth, the last output before more weights run, unless it is flattened
        for reading in [reading for reading in readings if calls[reading.name].level <= level]:
            depth = calls[reading.name].depth
            if depth not in blocks or _rank(calls[reading.name]) >= _rank(calls[blocks[depth].name]):
                blocks[depth] = reading
        found = _informative(probe, list(blocks.values()), last_features(probe, last))
        if len(found) >= SUPPORT_LAYERS:
            break
    weighted = sum(bool(weight_rank(call.module)) for call in inner)
    if not found and not declared and max(weighted, _unwatched_matrices(probe.model)) > 1:
        warnings.warn(
            "No inner layer of the model gives activations by row that can be watched, so only the last features are "
            "compared with the training data, and unfamiliar inputs will be caught less often. To mend that, "
            f"{OWN_WORD}, or name layers in support_layers=. Pass support_layers=[] to accept it.",
            stacklevel=2,
        )
    if len(found) <= SUPPORT_LAYERS:
        return found
    return [found[math.ceil(len(found) * (i + 1) / SUPPORT_LAYERS) - 1] for i in range(SUPPORT_LAYERS)]


def _is_side_head(probe: Probe, call: Call) -> bool:
    """Whether it scores the classes for another of the model's outputs, as in deep supervision."""
    if len(probe.trace.outputs) < 2 or (x := call.output) is None or x.ndim < 2:
        return False
    return x.shape[-1 if call.channels_last else 1] == probe.scores.shape[1] and not probe.reaching([call])


def _informative(probe: Probe, readings: list[Reading], features: Tensor) -> list[Reading]:
    """Without those that repeat the last features or one another, or that ignore the input."""

    def constant(x: Tensor) -> bool:
        return probe.close(x, x[:1].expand_as(x), slack=1e-3)

    kept: dict[Reading, Tensor] = {}
    for reading in readings:
        x = probe.read(reading)
        repeats = probe.close(x, features) or any(torch.equal(x, other) for other in kept.values())
        if not repeats and (constant(features) or not constant(x)):
            kept[reading] = x
    return list(kept)


def _input_reading(probe: Probe) -> list[Reading]:
    """How to watch the first input, if it is an image or a vector of fixed length, or a table in several inputs."""
    x = probe.main
    if not probe.by_row or probe.style or isinstance(probe.model, Precomputed):
        return []
    if probe.padding.real(probe.inputs) is not None:
        return []
    if _is_split_table(probe):
        return [Reading(INPUT, "output", "columns")]
    if not x.is_floating_point():
        return []
    if x.ndim == 4 and x.shape[1] <= 16:
        side = min(x.shape[2:]) // math.ceil(min(x.shape[2:]) * math.sqrt(x.shape[1] / POOLED_WIDTH))
        return [Reading(INPUT, "output", f"grid{side}")]
    if x.ndim == 2 and not probe.attempt(next(probe.padding.longer(probe.inputs))):
        return [Reading(INPUT, "output", "flat")]
    return []


def _is_split_table(probe: Probe) -> bool:
    """Whether there are several inputs, such as codes and numbers, each of which the model needs at a fixed width."""
    inputs = probe.inputs
    if len(inputs) < 2 or any(x.ndim != 2 for x in inputs.values()):
        return False

    def is_fixed(key: str) -> bool:
        wider = {k: x.repeat(1, 2) if x.shape == inputs[key].shape else x for k, x in inputs.items()}
        return not probe.attempt(wider) and not probe.attempt({k: x for k, x in inputs.items() if k != key})

    return any(x.is_floating_point() for x in inputs.values()) and all(map(is_fixed, inputs))


def _rank(call: Call) -> int:
    assert call.output is not None
    return sum(size > 1 for size in call.output.shape[1:])


def _unwatched_matrices(model: nn.Module) -> int:
    """The weight matrices that no hook can see run: the model's own, and those in TorchScript."""
    scripted = [part for part in model.modules() if isinstance(part, torch.jit.ScriptModule)]
    return len({p for part in (model, *scripted) for p in part.parameters(recurse=False) if p.ndim > 1})
