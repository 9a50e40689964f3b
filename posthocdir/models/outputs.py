"""A model's output, as logits."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

OUTPUT_KINDS = ("logits", "log_probs", "probs")
SIGMOID_KINDS = {"probs": "sigmoid", "log_probs": "log_sigmoid"}  # what those two mean for several labels
OUTPUT_KEYS = ("logits", "logit", "log_probs", "probs", "probabilities", "out", "output", "pred", "scores")
NOT_SCORES = (
    "The model must return floating-point class scores: a tensor, or a tuple or dict with one. A tagger that decodes "
    "with a CRF should return the logarithms of its marginals."
)
JOINED = "<joined>"  # the key of several outputs of one column each, side by side
OWN_FEATURES, OWN_LAYER = "<features>", "<layer {}>"  # stand for what a model returns, among the names of modules
OWN_WORD = "have the model return a dict of its 'logits', 'features' and 'layers'"

Place = tuple[Any, ...]  # the keys that lead to one of several outputs


def output_tensor(output: Any, path: Sequence[Any] | None = None) -> Tensor:
    """The class scores in what a model returned, shaped (rows, columns). `path` leads to them through keys."""
    return scores_by_row(raw_output(output, path))


def raw_output(output: Any, path: Sequence[Any] | None = None) -> Tensor:
    """The same, in the model's own shape."""
    for key in path or ():
        if key == JOINED:
            output = side_by_side(float_outputs(output))
        else:
            output = output[key] if isinstance(output, Mapping) or isinstance(key, int) else getattr(output, key)
    if not isinstance(output, Tensor):
        found = float_outputs(output)
        if not found:
            raise ValueError(NOT_SCORES)
        output = next(iter(found.values()))
    if not output.is_floating_point():
        raise ValueError(NOT_SCORES)
    return output


def float_outputs(output: Any, path: Place = ()) -> dict[Place, Tensor]:
    """Every floating-point tensor that a model returned, but for a scalar loss. Those with telling names come first."""
    if isinstance(output, Tensor):
        return {path: output} if output.ndim and output.is_floating_point() else {}
    if isinstance(output, tuple | list) and not hasattr(output, "_fields"):
        parts: Mapping[Any, Any] = dict(enumerate(output))
    elif isinstance(output, tuple):
        parts = output._asdict()  # type: ignore[attr-defined]
    else:
        parts = output if isinstance(output, Mapping) else {"logits": getattr(output, "logits", None)}
        parts = {**parts, **vars(output)} if is_dataclass(output) and not isinstance(output, Mapping) else parts
    keys = dict.fromkeys([*(key for key in OUTPUT_KEYS if key in parts), *parts])
    found = (float_outputs(parts[key], (*path, key)) for key in keys if parts[key] is not None)
    return {place: tensor for some in found for place, tensor in some.items()}


def side_by_side(outputs: dict[Place, Tensor]) -> Tensor | None:
    """Outputs of one value a row each, as a layer for each label gives, as columns. None if they are not such."""
    parts = list(outputs.values())
    if len(parts) < 2 or any(x.shape[0] != parts[0].shape[0] or x.shape[1:] not in ((), (1,)) for x in parts):
        return None
    return torch.cat([x.reshape(-1, 1) for x in parts], 1)


def own_activations(output: Any) -> dict[str, Tensor]:
    """The "features" and "layers" that a model returns beside its "logits", by the names that stand for them."""
    parts = output._asdict() if hasattr(output, "_asdict") else vars(output) if is_dataclass(output) else output
    if not isinstance(parts, Mapping) or "logits" not in parts:
        return {}
    layers = parts.get("layers")
    layers = [] if layers is None else layers if isinstance(layers, list | tuple) else [layers]
    found = {OWN_LAYER.format(i): layer for i, layer in enumerate(layers)} | {OWN_FEATURES: parts.get("features")}
    return {name: x for name, x in found.items() if isinstance(x, Tensor)}


def recognise(scores: Tensor, tolerance: float) -> str:
    """The kind of output, judged by its values alone."""
    in_unit_range = bool(((scores >= 0) & (scores <= 1)).all())
    if scores.shape[1] == 1:
        return "probs" if in_unit_range else "logits"
    if in_unit_range and (scores.sum(1) - 1).abs().max() < tolerance:
        return "probs"
    return "log_probs" if scores.logsumexp(1).abs().max() < tolerance else "logits"


def as_logits(scores: Tensor, kind: str) -> Tensor:
    """Logits, up to a constant per row. One column stands for the second of two classes."""
    tiny = torch.finfo(torch.float32).tiny
    if scores.shape[1] > 1 and not kind.endswith("sigmoid"):
        return scores.clamp_min(tiny).log() if kind == "probs" else scores
    if kind != "logits":
        p = scores.exp() if kind.startswith("log") else scores
        scores = p.clamp_min(tiny).log() - (1 - p).clamp_min(2**-25).log()
    return scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1) / 2


def from_logits(logits: Tensor, kind: str) -> Tensor:
    """What a model with that kind of output would return for these raw logits."""
    if kind == "logits":
        return logits
    log_probs = F.logsigmoid(logits) if logits.shape[-1] == 1 or kind.endswith("sigmoid") else logits.log_softmax(-1)
    return log_probs if kind.startswith("log") else log_probs.exp()


def scores_by_row(scores: Tensor) -> Tensor:
    """A model's class scores, shaped (rows, columns)."""
    if scores.ndim == 2:
        return scores
    if sum(size > 1 for size in scores.shape[1:]) > 1:
        task = "tokens" if scores.ndim == 3 else "pixels"
        raise ValueError(
            f"The model's output is shaped {tuple(scores.shape)}, as per-{task[:-1]} logits are. Pass task={task!r}. "
            "For one prediction per row, shaped (rows, classes), pool the logits inside the model."
        )
    return scores.reshape(-1, scores.shape[1:].numel())


def check_prediction_count(predictions: int, rows: int) -> None:
    if predictions != rows:
        raise ValueError(
            f"The model gave {predictions} predictions for {rows} rows. Without task=, there must be one per row, "
            "with rows on the first axis. For per-token logits pass task='tokens', and for per-pixel ones "
            "task='pixels'."
        )


def multi_label_error(outputs: int) -> ValueError:
    return ValueError(
        f"The model ends in a sigmoid over {outputs} outputs, as multi-label models do. Pass task='multilabel'. If "
        "there is exactly one class per row, wrap the model without its sigmoid."
    )


def node_classification_error(nodes: int) -> ValueError:
    return ValueError(
        f"The model gave a prediction for each of a graph's {nodes} nodes. They are not independent rows. For node "
        "classification pass task='tokens', which takes a graph for a row and its nodes for positions."
    )
