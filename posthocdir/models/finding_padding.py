"""Finding a batch's padding by what it does to the model's output."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..data.signature import Signature, is_padding_mask
from ..data.values import is_array, to_tensor
from ..tasks.labels import UNLABELLED
from .calling import Inputs
from .padding import Padding
from .probe import Probe


def find_padding(probe: Probe, signature: Signature) -> Padding:
    """A tagger need not heed its padding, since each position has its own answer. So there, other signs count too."""
    if not probe.by_row or probe.main.ndim < 2 or probe.style in ("grid", "plane"):
        return Padding()
    if probe.style is not None and probe.main.shape[1] < probe.scores.shape[2]:
        return Padding()
    for padding in _candidates(probe):
        if _is_heeded(probe, padding):
            return padding
    if probe.style is not None:
        return _named_mask(probe, signature) or Padding(fill=_tagger_fill(probe))
    for longer in Padding().longer(probe.inputs):
        if (seen := probe.attempt(longer)) is not None and probe.close(probe.scores_in(seen), probe.scores, slack=0.1):
            return Padding(fill=next(iter(longer.values()))[:, -1].flatten()[0].item())
    return Padding()


def _candidates(probe: Probe) -> Iterator[Padding]:
    """Each input that has the form of a mask, or of lengths, in each meaning that it could have."""
    (_, main), *others = probe.inputs.items()
    axes = [axis for axis in ((1, -1) if main.ndim > 2 else (1,)) if main.shape[axis] > 1]
    for key, x in others:
        if x.ndim > 1 and ((x == 0) | (x == 1)).all():
            shapes = {1: [main.shape[:2]], -1: [main.shape, (len(main), main.shape[-1])]}
            yield from (Padding([key], keep, axis) for axis in axes if x.shape in shapes[axis] for keep in (1, 0))
        if x.numel() == len(x) and x.min() > 0:
            kind = "shares" if x.is_floating_point() and x.max() <= 1 else "lengths"
            yield from (Padding([key], kind, axis) for axis in axes if x.max() <= main.shape[axis])


def _is_heeded(probe: Probe, padding: Padding) -> bool:
    """Whether what lies in a stretch of each row reaches the output only while that stretch is not hidden.

    The two effects are compared with one another, since one token in hundreds may barely move the logits.
    """
    real = padding.real(probe.inputs)
    assert real is not None
    size, everything = real.shape[-1], torch.ones_like(real)
    position = torch.arange(size, device=real.device)

    def effect(inputs: Inputs, kept: Tensor) -> float:
        runs = [probe.attempt(x) for x in (inputs, *padding.refilled(inputs, everything & kept))]
        if runs[0] is None or runs[1] is None:
            return torch.nan
        gaps = (probe.scores_in(runs[0]) - probe.scores_in(runs[1])).abs()
        return float((gaps if probe.style is None else gaps[:, :, kept[: gaps.shape[2]]]).max())

    # A causal model may read its answer at the last token whatever the mask says, so an inner stretch is tried too
    ends = [position < (size + 1) // 2, (position < max(size // 4, 1)) | (position > size // 2), position >= size // 2]
    for kept in ends[: 1 if isinstance(padding.kind, str) else 3]:
        hidden, shown = (effect(padding.showing(probe.inputs, mask), kept) for mask in (everything & kept, everything))
        if shown > 0 and hidden <= shown / 100:
            return True
    return False


def _named_mask(probe: Probe, signature: Signature) -> Padding | None:
    for key, x in list(probe.inputs.items())[1:]:
        name = signature.name_of(key).lower()
        if (
            x.shape == probe.main.shape[:2]
            and x.shape[1] > 1
            and is_padding_mask(x)
            and ("mask" in name or "pad" in name)
        ):
            whole = x[(x == x[:, :1]).all(1), 0]  # a row without padding tells which value is which
            return Padding([key], int(whole[0]) if len(whole) else int("pad" not in name))
        if x.shape == probe.main.shape[:1] and "len" in name and not x.is_floating_point():
            return Padding([key], "lengths")
    return None


def _tagger_fill(probe: Probe) -> float | None:
    """An embedding's own padding index, or the one value that ends the rows whose last labels are left out."""
    main = probe.main
    for call in probe.trace.calls.values():
        embeds = isinstance(call.module, nn.Embedding) and call.module.padding_idx is not None
        if embeds and call.input is not None and call.input.shape == main.shape and bool((call.input == main).all()):
            return call.module.padding_idx  # type: ignore[return-value]
    pairs = [(next(iter(sample.inputs.values())), _numbers(sample.labels)) for sample in probe.samples]
    tagged = [
        (x.reshape(*y.shape, -1), y) for x, y in pairs if y is not None and x.shape[:2] == y.shape and y.shape[1] > 1
    ]
    ends = [
        x[:, end][(y[:, end] == UNLABELLED) & (x[:, end] == x[:, inner]).all(1)].flatten()
        for x, y in tagged
        for end, inner in ((-1, -2), (0, 1))
    ]
    if not sum(map(len, ends)):
        return 0.0 if main.ndim == 3 and main.is_floating_point() else None
    value = torch.cat(ends).mode().values
    labelled = any(((x == value).all(2) & (y != UNLABELLED)).any() for x, y in tagged)
    return None if labelled else value.item()


def _numbers(labels: Any) -> Tensor | None:
    return to_tensor(labels) if is_array(labels) and getattr(labels.dtype, "kind", "i") in "iuf" else None
