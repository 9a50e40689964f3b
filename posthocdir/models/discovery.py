"""Working out a model's conventions from real forward passes on a few rows."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import MisreadError
from ..data.signature import Signature
from ..data.values import row_count
from ..runtime.arguments import check_choice
from ..runtime.generators import global_states, set_global_states
from . import contract
from .built_in import Precomputed
from .choosing_output import choose_output, task_and_kind
from .finding_padding import find_padding
from .last_layer import LastLayer, find_last_layer, last_features
from .layers import find_layers
from .network import Network
from .outputs import OUTPUT_KINDS
from .probe import Probe, Sample
from .taps import POOLED_WIDTH, Reading

PROBE_SIDES = {1: 4096, 2: 128, 3: 32}  # of the crop of an image that is traced, since a trace keeps every activation
PROBE_PIXELS = 2**16
CELL_PIXELS = 36  # that one position of a coarse grid stands for
FEWEST_CELLS = 256  # in an image, under which a coarser grid would blur it


def inspect_model(
    model: nn.Module,
    samples: list[Sample],
    signature: Signature,
    *,
    original: nn.Module | None = None,
    limit: int | None = None,
    classes: Any = None,
    output: str | None = None,
    head: str | None = None,
    support_layers: Sequence[str] | None = None,
    coarse: bool = False,
    task_key: str | None = None,
    **fields: Any,
) -> Network:
    """Check and hook `model`, a private copy of `original` in eval mode. An argument left None is detected.

    With `coarse`, an image's features may be read on a coarser grid than their own. `task_key` is one of `TASKS`.
    """
    task = signature.task
    check_choice(output, "output", (None, *OUTPUT_KINDS))
    contract.check_eval_mode(model)
    states = global_states()
    with contract.naming_label_words(model, task):
        probe = _start_probe(model, samples, limit, original, task)
        drew = not torch.equal(states["torch"], torch.get_rng_state())
        probe.place, probe.style = choose_output(probe, task, head, classes)
        if probe.style is None:
            contract.check_one_class_per_row(probe)
    try:
        contract.check_repeats(probe, drew)
    except ValueError:
        set_global_states(states)
        raise
    probe.padding = find_padding(probe, signature)
    contract.check_values(probe)
    if probe.style is None:
        contract.check_no_label(probe, signature)
    contract.warn_if_it_writes(probe)
    batching = contract.find_batching(probe)
    task_key, output = task_and_kind(probe, task_key or task, output)
    last = find_last_layer(probe, head, output)
    if task == "tokens" and probe.by_row:
        contract.warn_if_it_decodes(probe, emissions=last.scale is not None and last.output == "logits")
    features = last_features(probe, last)
    shape = next(iter(samples[0].inputs.values())).shape[1:] if probe.by_row else ()
    return Network(
        model=model,
        signature=signature,
        task_key=task_key,
        takes_dict=probe.takes_dict,
        batching=batching,
        float_inputs=[isinstance(x, Tensor) and x.is_floating_point() for x in probe.inputs.values()],
        input_shape=list(shape),
        output=last.output,
        output_place=list(probe.place),
        logit_style=probe.style,
        n_classes=max(probe.scores.shape[1], 2),
        n_features=features.shape[1],
        options=last.options,
        head_scale=last.scale,
        head_columns=last.columns,
        taps=_taps(probe, last, find_layers(probe, last, support_layers)),
        pooled_width=POOLED_WIDTH,
        stride=_stride(probe, last, features, shape[1:] if coarse else None) if task == "pixels" else [],
        mask=_mask_field(probe, signature),
        pad_value=probe.padding.fill,
        **fields,
    )


def _start_probe(model: nn.Module, samples: list[Sample], limit: int | None, original: Any, task: str | None) -> Probe:
    """On a crop of a few images, for a segmenter that takes one."""

    def probe(tried: list[Sample]) -> Probe:
        found = Probe(
            model, tried, limit, lambda: contract.privacy_guard(original, model), task in ("pixels", "tokens")
        )
        found.samples = samples
        return found

    inputs = samples[0].inputs
    if task != "pixels" or row_count(inputs) is None or (main := next(iter(inputs.values()))).ndim not in (3, 4, 5):
        return probe(samples)
    crop = (..., *[slice(PROBE_SIDES[main.ndim - 2])] * (main.ndim - 2))

    def few(cropped: bool) -> list[Sample]:
        cut = {k: x[crop] if cropped and x.shape[2:] == main.shape[2:] else x for k, x in inputs.items()}
        rows = max(PROBE_PIXELS // next(iter(cut.values()))[0, 0].numel(), 2)
        return [Sample({key: x[:rows] for key, x in cut.items()}, None)]

    if main[crop].shape != main.shape and not isinstance(model, Precomputed):
        with suppress(MisreadError):  # a model for one size
            return probe(few(cropped=True))
    return probe(few(cropped=False))


def _taps(probe: Probe, last: LastLayer, layers: list[Reading]) -> dict[str, list]:
    taps = {f"layer{i}": reading for i, reading in enumerate(layers)}
    taps |= {f"features{i or ''}": reading for i, reading in enumerate(last.readings)}
    if (
        probe.style is None
        and last.scale is not None
        and last.output != "logits"
        and last.readings[0].style != "picked"
    ):
        taps["logits"] = last.readings[0]._replace(side="output")
    return {slot: [*reading] for slot, reading in taps.items()}


def _stride(probe: Probe, last: LastLayer, features: Tensor, image: Sequence[int] | None) -> list[int]:
    """That of the features, or for a large enough `image` a longer one."""
    step = 1
    grid = (probe.scores if any(r.slots == "windows" for r in last.readings) else features).shape[2:]
    while image and step ** len(image) < CELL_PIXELS and math.prod(image) >= FEWEST_CELLS * (step + 1) ** len(image):
        step += 1
    return [max(round(a / b), step) for a, b in zip(probe.main.shape[2:], grid, strict=True)]


def _mask_field(probe: Probe, signature: Signature) -> list | None:
    if (key := probe.padding.key(probe.inputs)) is None:
        return None
    position = signature.names.index(key) if key in signature.names else list(probe.inputs).index(key)
    return [key, position, probe.padding.kind, probe.padding.axis]
