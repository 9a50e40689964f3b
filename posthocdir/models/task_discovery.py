"""Working out the conventions of a model that classifies pixels, tokens or several labels."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from ..data.batch import check_logits
from ..data.batches import MisreadError
from ..data.signature import Signature
from ..data.values import node_counts, row_count
from ..runtime.arguments import check_choice
from ..tasks.layouts import in_proportion, to_grid
from .contract import check_eval_mode, check_repeats, find_batching, privacy_guard, warn_if_it_writes
from .discovery import inspect_model, mask_field
from .layers import SUPPORT_LAYERS
from .linear import weight_rank
from .maps import as_map
from .outputs import OUTPUT_KINDS, as_logits, recognise
from .position_mask import find_pad_value, find_position_mask
from .probe import Probe, Sample
from .taps import INPUT, POOLED_WIDTH, remove_taps
from .task_network import TaskNetwork
from .trace import Call, Trace

PROBE_SIDES = {1: 4096, 2: 128, 3: 32}  # of the crop that is traced, since a trace keeps every activation
PROBE_PIXELS = 2**16
SITE_PIXELS = 36  # that one site of the default stands for, where the features are finer
FEWEST_SITES = 256  # in an image, under which coarser sites would blur it


class MapProbe(Probe):
    """Its scores are each row's whole map."""

    style = "grid"

    def map_in(self, seen: Trace) -> Tensor:
        return self.as_map(seen.outputs[self.place], self.style)

    def as_map(self, x: Tensor, style: str) -> Tensor:
        return as_map(x.float(), style, row_count(self.inputs) or 1)

    def scores_in(self, seen: Trace) -> Tensor:
        return seen.outputs[self.place].float().reshape(row_count(self.inputs) or 1, -1)

    def takes_rows(self, inputs: dict[str, Any]) -> bool:
        return True

    @property
    def main(self) -> Any:
        return next(iter(self.inputs.values()))

    def style_of(self, call: Call, x: Tensor | None) -> str | None:
        """How `x` holds a vector for each position, if it does."""
        logits = self.map_in(self.trace)
        if x is None or not x.is_floating_point():
            return None
        if self.style == "grid":
            shaped = x.ndim == logits.ndim and len(x) == len(logits) and math.prod(x.shape[2:]) > 1
            return "grid" if shaped and _covers(x.shape[2:], self.main.shape[2:]) else None
        if x.ndim == 2:
            return "list" if len(x) == logits[:, 0].numel() else None
        last, first = (x.ndim == 3 and len(x) == len(logits) and x.shape[axis] == logits.shape[2] for axis in (1, 2))
        if self.shorter is not None and (twin := self.shorter.calls.get(call.name)) is not None:
            other = twin.input if x is call.input else twin.output
            shrank = [other is not None and other.shape[axis : axis + 1] != x.shape[axis : axis + 1] for axis in (1, 2)]
            last, first = last and shrank == [True, False], first and shrank == [False, True]
        return "sequence" if last and (call.channels_last or not first) else "channels" if first else None

    @cached_property
    def shorter(self) -> Trace | None:
        """A run on shorter rows, which tells their length from a width that equals it."""
        if row_count(self.inputs) is None or self.main.ndim < 2 or (length := self.main.shape[1]) < 2:
            return None
        return self.attempt(
            {k: x[:, : length * 3 // 4] if x.shape[1:2] == (length,) else x for k, x in self.inputs.items()}
        )


def _covers(grid: torch.Size, image: torch.Size) -> bool:
    """Whether `grid` could lie over the `image`: at some scale, or with a border cut off."""
    cropped = len(grid) == len(image) and len({a - b for a, b in zip(image, grid, strict=True)}) == 1
    return (cropped or in_proportion(grid, image)) and all(a <= 4 * b for a, b in zip(grid, image, strict=True))


def inspect_task(
    task: str,
    model: nn.Module,
    samples: list[Sample],
    signature: Signature,
    *,
    coarse: bool = False,
    original: nn.Module | None = None,
    limit: int | None = None,
    classes: Any = None,
    output: str | None = None,
    head: str | None = None,
    support_layers: Sequence[str] | None = None,
    **fields: Any,
) -> TaskNetwork:
    """As `inspect_model`. With `coarse`, an image's sites may be fewer than its features."""
    fields |= {"task_key": task, "logit_style": None, "stride": [], "pad_value": None}
    if task == "multilabel":
        settings = {"classes": classes, "output": output, "head": head, "support_layers": support_layers}
        network = inspect_model(
            model, samples, signature, original=original, limit=limit, sigmoid=True, **settings, **fields
        )
        remove_taps(model)
        return TaskNetwork(**network.fields())
    check_choice(output, "output", (None, *OUTPUT_KINDS))
    check_eval_mode(model)
    state = torch.get_rng_state()
    probe = _probe(task, model, samples, limit, original)
    _choose_output(task, probe)
    check_repeats(probe, not torch.equal(state, torch.get_rng_state()))
    warn_if_it_writes(probe)
    batching = find_batching(probe)
    if task == "tokens" and probe.by_row and probe.main.shape[1] >= probe.map_in(probe.trace).shape[2]:
        probe.mask = find_position_mask(probe, signature)
        fields["pad_value"] = None if probe.mask else find_pad_value(probe)
    output = output or _output_kind(probe)
    logits = as_logits(probe.map_in(probe.trace), output)
    last, exact = _find_head(probe, logits, head)
    taps = {f"layer{i}": tap for i, tap in enumerate(_find_layers(probe, last, support_layers))}
    features = logits
    if last is not None:
        taps["features"] = [last.name, "input", style := probe.style_of(last, last.input), False]
        features = probe.as_map(last.input, style)  # type: ignore[arg-type]
    main = next(iter(samples[0].inputs.values()))
    if task == "pixels":
        fields["stride"] = _stride(probe.main.shape[2:], features.shape[2:], main.shape[2:] if coarse else None)
    return TaskNetwork(
        model=model,
        signature=signature,
        takes_dict=probe.takes_dict,
        batching=batching,
        float_inputs=[isinstance(x, Tensor) and x.is_floating_point() for x in probe.inputs.values()],
        input_shape=list(main.shape[1:]) if probe.by_row else [],
        output=output,
        output_place=list(probe.place),
        n_classes=logits.shape[1],
        n_features=features.shape[1],
        head_scale=1.0 if exact else None,
        head_columns=None,
        taps=taps,
        pooled_width=POOLED_WIDTH,
        mask=mask_field(probe, signature),
        **fields | {"logit_style": probe.style},
    )


def _probe(task: str, model: nn.Module, samples: list[Sample], limit: int | None, original: Any) -> MapProbe:
    def probe(tried: list[Sample]) -> MapProbe:
        return MapProbe(model, tried, limit, lambda: privacy_guard(original, model))

    inputs = samples[0].inputs
    if task != "pixels" or row_count(inputs) is None or (main := next(iter(inputs.values()))).ndim not in (3, 4, 5):
        return probe(samples)
    crop = (..., *[slice(PROBE_SIDES[main.ndim - 2])] * (main.ndim - 2))

    def few(cropped: bool) -> list[Sample]:
        cut = {k: x[crop] if cropped and x.shape[2:] == main.shape[2:] else x for k, x in inputs.items()}
        rows = max(PROBE_PIXELS // next(iter(cut.values()))[0, 0].numel(), 2)
        return [Sample({key: x[:rows] for key, x in cut.items()}, None)]

    if main[crop].shape != main.shape:
        try:
            return probe(few(cropped=True))
        except MisreadError:  # a model for one size
            pass
    return probe(few(cropped=False))


def _choose_output(task: str, probe: MapProbe) -> None:
    """The first output that has a score for each class at each position."""
    rows, main = row_count(probe.inputs), probe.main
    for call in probe.trace.calls.values():
        if isinstance(call.module, _ConvNd) and call.input is not None and call.input.ndim < weight_rank(call.module):
            raise MisreadError(f"The input is shaped {tuple(main.shape)}, which is one row. Pass it as x[None].")
    for probe.place, x in probe.trace.outputs.items():  # noqa: B020
        if rows is None:
            style = "list" if task == "tokens" and x.ndim == 2 and len(x) in node_counts(probe.inputs) else None
        elif task == "pixels":
            style = (
                "grid" if x.ndim == main.ndim > 2 and len(x) == rows and _covers(x.shape[2:], main.shape[2:]) else None
            )
            style = style if math.prod(x.shape[2:]) > 1 else None
        elif x.ndim == 3 and len(x) == rows and main.ndim > 1:
            other = x if probe.shorter is None else probe.shorter.outputs[probe.place]
            by_shape = main.ndim == 2 and x.shape[1] != main.shape[1] == x.shape[2]
            style = "channels" if by_shape or other.shape[2] != x.shape[2] else "sequence"
        else:
            style = "list" if x.ndim == 2 and main.ndim > 1 and len(x) == rows * main.shape[1] else None
        if style is not None:
            probe.style = style
            return
    found = ", ".join(str(tuple(x.shape)) for x in probe.trace.outputs.values())
    wanted = "(rows, classes, *grid), on the grid of the input" if task == "pixels" else "(rows, positions, classes)"
    given = f" for an input shaped {tuple(main.shape)}" if isinstance(main, Tensor) else ""
    raise MisreadError(
        f"task={task!r} needs logits shaped {wanted}, and the model gave {found}{given}. For one class per row, leave "
        "task= out. The others are 'pixels', 'tokens' and 'multilabel'."
    )


def _output_kind(probe: MapProbe) -> str:
    scores = probe.map_in(probe.trace).movedim(1, -1)
    scores = (
        scores if probe.mask is None else scores[(probe.inputs[probe.mask[0]] == probe.mask[1])[:, : scores.shape[1]]]
    )
    scores = scores.flatten(0, -2)
    check_logits(scores)
    scores = scores[scores.any(1)] if scores.any() else scores  # a model may blank its padding
    kind = recognise(scores, probe.tolerance)
    if kind == "logits" and scores.shape[1] > 1 and scores.min() >= 0 and scores.max() <= 1:
        raise ValueError(
            "The model's outputs lie between 0 and 1 and do not sum to one, as after a sigmoid. Several labels for one "
            "position are not offered. If there is one class at each, remove the sigmoid or pass output='logits'."
        )
    return kind


def _find_head(probe: MapProbe, logits: Tensor, name: str | None) -> tuple[Call | None, bool]:
    """The layer whose output is most like the model's, and whether it reads its own site alone and gives just that."""

    def likeness(call: Call) -> float:
        style = probe.style_of(call, call.output)
        if style is None or call.output is None or probe.style_of(call, call.input) is None:
            return -1
        own = as_logits(probe.as_map(call.output, style), "logits")
        if own.shape[1] != logits.shape[1]:
            return -1
        own, theirs = (own, to_grid(logits, own.shape[2:])) if style == "grid" else (own, logits)
        own, theirs = ((x - x.mean(1, keepdim=True)).nan_to_num().flatten() for x in (own, theirs))
        return round(float(F.cosine_similarity(own, theirs, 0)), 4)

    def width(call: Call) -> int:
        return probe.as_map(call.input, style).shape[1] if (style := probe.style_of(call, call.input)) else 0  # type: ignore[arg-type]

    calls = [call for call in reversed(probe.trace.calls.values()) if not call.internal]
    if name is not None:
        if not width(last := probe.call_named(name, "head=")):
            raise ValueError(f"head={last.name!r} does not take a vector for each position. Name the last layer.")
    else:
        layers = [call for call in calls if weight_rank(call.module) and likeness(call) > 0.5]
        # a layer from classes to classes only upsamples or smooths them
        layers = [call for call in layers if width(call) > logits.shape[1]] or layers
        if not layers:
            return _stand_in([call for call in calls if call.level and width(call) > logits.shape[1]]), False
        last = max(layers, key=likeness)
    pointwise = math.prod(getattr(last.module, "kernel_size", ())) == 1
    return last, pointwise and weight_rank(last.module) > 0 and likeness(last) > 0.98


def _stand_in(calls: list[Call]) -> Call | None:
    used = f"the input of {calls[0].name!r} stands in for the last features" if calls else "only its logits are used"
    warnings.warn(
        f"No layer of the model is seen to give its logits, so {used}, and unfamiliar inputs may be caught less often. "
        "Pass an nn.Module, with head= naming its last layer.",
        stacklevel=2,
    )
    return calls[0] if calls else None


def _find_layers(probe: MapProbe, last: Call | None, names: Sequence[str] | None) -> list[list]:
    """The outputs of blocks that are spread from the first to the last."""
    if names is not None:
        named = [
            probe.call_named(n, "support_layers=") for n in ([names] if isinstance(names, str) else names) if n != INPUT
        ]
        if flat := [call.name for call in named if probe.style_of(call, call.output) is None]:
            raise ValueError(f"support_layers= names {flat[0]!r}, which has no vector for each position. Omit it.")
        return [[call.name, "output", probe.style_of(call, call.output), False] for call in named]
    if last is None:
        return []
    calls = list(probe.trace.calls.values())
    inner = [
        call for call in calls[: [call.name for call in calls].index(last.name)] if call.depth > 0 and not call.internal
    ]
    inner = [call for call in inner if call.depth < last.start and probe.style_of(call, call.output)]
    blocks: dict[int, Call] = {}
    for level in sorted({call.level for call in inner}):
        blocks = {call.depth: call for call in inner if call.level <= level}  # the last word before the next weights
        if len(blocks) >= SUPPORT_LAYERS:
            break
    found = list(blocks.values())
    if len(found) > SUPPORT_LAYERS:
        found = [found[math.ceil(len(found) * (i + 1) / SUPPORT_LAYERS) - 1] for i in range(SUPPORT_LAYERS)]
    return [[call.name, "output", probe.style_of(call, call.output), False] for call in found]


def _stride(traced: torch.Size, features: torch.Size, image: torch.Size | None) -> list[int]:
    """That of the features, or for a large enough `image` a longer one."""
    step = 1
    while image and step ** len(image) < SITE_PIXELS and math.prod(image) >= FEWEST_SITES * (step + 1) ** len(image):
        step += 1
    return [max(round(a / b), step) for a, b in zip(traced, features, strict=True)]
