"""Which of a model's outputs holds the class scores, and what those stand for."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from ..data.batches import MisreadError
from ..data.values import is_array, node_counts, row_count
from ..runtime.arrays import as_array
from ..tasks.labels import UNLABELLED, encode_labels
from ..tasks.layouts import at_centres, covers, to_grid
from .linear import weight_rank
from .outputs import (
    JOINED,
    OUTPUT_KEYS,
    SIGMOID_KINDS,
    Place,
    as_logits,
    output_tensor,
    raw_output,
    recognise,
    scores_by_row,
    side_by_side,
)
from .probe import Probe
from .taps import as_map

CONTENDING = 0.15  # how far under the best accuracy an output may be, and still be the one


def choose_output(probe: Probe, task: str | None, head: str | None, classes: Any) -> tuple[Place, str | None]:
    """The place of the class scores among the outputs and, if they have positions, the style of their map."""
    if task in ("pixels", "tokens"):
        return _choose_map(probe, task, head)
    if task == "multilabel" and side_by_side(probe.trace.outputs) is not None:
        return (JOINED,), None
    return _choose_scores(probe, head, classes), None


def _choose_scores(probe: Probe, head: str | None, classes: Any) -> Place:
    """The one that `head` gives, or else the one named logits, or that predicts the labels, or that is no features."""
    outputs = probe.trace.outputs
    first = next(iter(outputs))
    shaped = {place: x for place, x in outputs.items() if sum(size > 1 for size in x.shape[1:]) < 2}
    rows = row_count(probe.inputs)
    found = {place: scores_by_row(x).float() for place, x in shaped.items()}
    found = {place: x for place, x in found.items() if len(x) == rows} or found
    if head is not None and len(found) > 1:
        given = probe.call_named(head, "head=").output
        for place, scores in found.items():
            if (
                given is not None
                and given.numel() == scores.numel()
                and _same_scores(probe, given.view_as(scores), scores)
            ):
                return place
    if not found or first[-1:] == ("logits",):
        return first
    places = list(found)
    places = [a for i, a in enumerate(places) if not any(_same_scores(probe, found[b], found[a]) for b in places[:i])]
    if classes is not None:
        places = [place for place in places if max(found[place].shape[1], 2) == len(classes)] or places
    accuracies = _accuracies(probe, places, classes) if len(places) > 1 else {}
    places = [place for place in places if accuracies.get(place, 0) >= max(accuracies.values(), default=0) - CONTENDING]
    places = [place for place in places if not _feeds_a_layer(probe, found[place])] or places
    auxiliary = bool(accuracies) and len({found[place].shape for place in places}) == 1
    if len(places) > 1 and not auxiliary and places[0][-1] not in OUTPUT_KEYS:
        shapes = ", ".join(f"{place[-1]!r} with {found[place].shape[1]} columns" for place in places)
        warnings.warn(
            f"The model has several outputs that could be its class scores: {shapes}. The first is used. Pass head= "
            "with the name of the layer that gives the right one, or pass labelled data.",
            stacklevel=2,
        )
    return places[0]


def _same_scores(probe: Probe, a: Tensor, b: Tensor) -> bool:
    """Whether two outputs are one, but for a softmax or a positive scale."""
    if a.shape != b.shape:
        return False
    a, b = (as_logits(x.float(), recognise(x.float(), probe.tolerance)).clamp_min(-1e4) for x in (a, b))
    a, b = (x - x.mean(1, keepdim=True) for x in (a, b))
    return bool(F.cosine_similarity(a.flatten(), b.flatten(), 0) > 0.9995)


def _accuracies(probe: Probe, places: list[Place], classes: Any) -> dict[Place, float]:
    """On the first batches. Empty if they have no labels."""
    right: dict[Place, list[Tensor]] = {place: [] for place in places}
    for inputs, labels, *_ in probe.samples:
        if labels is None:
            return {}
        with torch.no_grad():
            output = probe.output_of(inputs)
        for place in places:
            scores = output_tensor(output, place).float()
            logits = as_logits(scores, recognise(scores, probe.tolerance)).cpu()
            try:
                y = encode_labels(labels, np.arange(logits.shape[1]) if classes is None else as_array(classes))
                right[place].append((logits.argmax(1) == y)[y != UNLABELLED])
            except (ValueError, RuntimeError):  # labels that this output cannot have
                right[place].append(torch.zeros(len(labels), dtype=torch.bool))
    return {place: float(torch.cat(hits).float().mean().nan_to_num()) for place, hits in right.items()}


def _feeds_a_layer(probe: Probe, output: Tensor) -> bool:
    """Whether a layer with weights took `output`, as it is, rectified or normalised, so that it holds features."""
    for layer in probe.trace.calls.values():
        x = layer.input if layer.level and weight_rank(layer.module) else None
        if x is not None and x.numel() == output.numel() and x.is_floating_point():
            unit = F.normalize(x.float().reshape(output.shape))
            if any(probe.close(F.normalize(version), unit) for version in (output, output.relu())):
                return True
    return False


def _choose_map(probe: Probe, task: str, head: str | None) -> tuple[Place, str]:
    """Of the outputs with a score for each class at each position: the one that `head` gives, or else the finest."""
    main = probe.main
    for call in probe.trace.calls.values():
        if isinstance(call.module, _ConvNd) and call.input is not None and call.input.ndim < weight_rank(call.module):
            raise MisreadError(f"The input is shaped {tuple(main.shape)}, which is one row. Pass it as x[None].")
    styles = {place: style for place in probe.trace.outputs if (style := _output_style(probe, task, place))}
    if not styles:
        found = ", ".join(str(tuple(x.shape)) for x in probe.trace.outputs.values())
        wanted = (
            "(rows, classes, *grid), on the grid of the input" if task == "pixels" else "(rows, positions, classes)"
        )
        given = f" for an input shaped {tuple(main.shape)}" if isinstance(main, Tensor) else ""
        raise MisreadError(
            f"task={task!r} needs logits shaped {wanted}, and the model gave {found}{given}. For one class per row, "
            "leave task= out. The others are 'pixels', 'tokens' and 'multilabel'."
        )
    first = next(iter(styles))
    if first[-1:] and first[-1] in OUTPUT_KEYS and head is None:
        return first, styles[first]
    maps = {
        place: as_map(probe.trace.outputs[place].float(), style, row_count(probe.inputs) or 1)
        for place, style in styles.items()
    }
    maps = {place: x for place, x in maps.items() if x.shape[1] == maps[first].shape[1]}
    named = None if head is None else probe.call_named(head, "head=").output
    if named is not None and named.shape[:2] == maps[first].shape[:2] and named.ndim == maps[first].ndim:
        best = max(maps, key=lambda place: (map_likeness(named.float(), maps[place]), maps[place].numel()))
        return best, styles[best]
    finest = [place for place, x in maps.items() if x.numel() == max(map(Tensor.numel, maps.values()))]
    if any(map_likeness(maps[finest[0]], maps[other]) < 0.9 for other in finest):
        warnings.warn(
            f"The model has {len(finest)} outputs on its finest grid, and they disagree. The first is used. Pass head= "
            "with the name of the layer that gives the right one.",
            stacklevel=2,
        )
    return finest[0], styles[finest[0]]


def _output_style(probe: Probe, task: str, place: Place) -> str | None:
    x, rows, main = probe.trace.outputs[place], row_count(probe.inputs), probe.main
    if rows is None:
        return "list" if task == "tokens" and x.ndim == 2 and len(x) in node_counts(probe.inputs) else None
    if task == "pixels":
        grid, style = x.shape[x.ndim - main.ndim + 2 :], {0: "grid", 1: "plane"}.get(main.ndim - x.ndim)
        if style == "plane" and grid != main.shape[2:]:  # a row's class scores have one axis fewer, too
            return None
        return style if style and len(x) == rows and math.prod(grid) > 1 and covers(grid, main.shape[2:]) else None
    if x.ndim == 3 and len(x) == rows and main.ndim > 1:
        other = x if probe.shorter is None else probe.shorter.outputs[place]
        by_shape = main.ndim == 2 and x.shape[1] != main.shape[1] == x.shape[2]
        return "channels" if by_shape or other.shape[2] != x.shape[2] else "sequence"
    return "list" if x.ndim == 2 and main.ndim > 1 and len(x) == rows * main.shape[1] else None


def map_likeness(own: Tensor, theirs: Tensor) -> float:
    """The cosine between two maps of class scores, on the grid of the first."""
    pair = (as_logits(x, "logits") for x in (own, to_grid(theirs, own.shape[2:])))
    a, b = ((x - x.mean(1, keepdim=True)).nan_to_num().flatten() for x in pair)
    return round(float(F.cosine_similarity(a, b, 0)), 4)


def task_and_kind(probe: Probe, task: str | None, output: str | None) -> tuple[str | None, str | None]:
    """The key of `TASKS`, and the kind of output. For one class per row the head will tell that, if it is not given."""
    if task is None:
        return task, output
    scores, real = probe.scores.movedim(1, -1), probe.padding.real(probe.inputs)
    scores = (scores if real is None or probe.style is None else scores[real[:, : scores.shape[1]]]).flatten(0, -2)
    scores = scores[scores.any(1)] if scores.any() else scores  # a model may blank its padding
    kind, several = recognise(scores, probe.tolerance), scores.shape[1] > 1
    sigmoid = several and (output or kind) == "logits" and output is None and scores.min() >= 0 and scores.max() <= 1
    if task == "multilabel" and (not several or (output is None and kind != "logits")):
        why = "ends in a softmax" if several else "has one output"
        raise ValueError(f"The model {why}, so it gives one class per row, and not several labels. Leave task= out.")
    if task == "tokens" and sigmoid:
        raise ValueError(
            "The model's outputs lie between 0 and 1 and do not sum to one, as after a sigmoid. Several labels for one "
            "token are not offered. If there is one class at each, remove the sigmoid or pass output='logits'."
        )
    if task == "pixels" and several and kind == "logits" and (sigmoid or _has_regions(probe)):
        task = "regions"
    if task not in ("multilabel", "regions"):
        return task, output or kind
    output = output or ("probs" if sigmoid else "logits")
    return task, SIGMOID_KINDS.get(output, output)


@torch.no_grad()
def _has_regions(probe: Probe) -> bool:
    """Whether the masks have a channel for each output, and those overlap or are all off where every logit is too."""
    classes, blank, agreed = probe.scores.shape[1], 0, 0
    for inputs, labels, *_ in probe.samples:
        y = torch.tensor(as_array(labels)) if is_array(labels) else torch.empty(0)
        y = y.movedim(-1, 1) if y.ndim == probe.scores.ndim and y.shape[1] != classes else y
        if y.ndim != probe.scores.ndim or y.shape[1] != classes:
            return False
        if (count := (y == 1).sum(1, keepdim=True)).max() > 1:
            return True
        if (count[:1] == 0).any() and not blank:
            logits = raw_output(probe.output_of({key: x[:1] for key, x in inputs.items()}), probe.place).cpu()
            off = at_centres(count[:1], logits.shape[2:]) == 0
            blank, agreed = int(off.sum()), int((off & (logits.amax(1, keepdim=True) < 0)).sum())
    return agreed > blank / 2
