"""What this library assumes of a model, each checked on a few rows."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..data.batch import Batch, Whole, check_logits, has_gaps
from ..data.batches import MisreadError
from ..data.signature import LABEL_KEYS, Signature
from ..data.values import node_counts, row_count, tensors_in
from ..tasks.labels import are_class_indices
from .calling import prepared
from .linear import weight_rank
from .outputs import check_prediction_count, node_classification_error
from .probe import Probe, SharedModelError

REPEATS = 8  # for a model that draws random numbers, since they may seldom matter
LABEL_NAMES = (*LABEL_KEYS, "gt", "y_true", "label_ids", "ground_truth")
SHARED = (
    "The copy of the model still calls the original, through a function or an object that was attached to it. Fitting "
    "would change your model, and later training would change the answers. Remove that wrapper for the fit."
)


class _Untouched(TorchFunctionMode):
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.ids = set(map(id, tensors))

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(id(tensor) in self.ids for tensor in tensors_in([args, kwargs], depth=3)):
            raise SharedModelError(SHARED)
        return func(*args, **(kwargs or {}))


def privacy_guard(original: nn.Module | None, private: nn.Module) -> AbstractContextManager:
    """Inside it, any use of the `original` by this thread is refused before it can change anything."""
    if original is None:
        return nullcontext()
    own = set(map(id, chain(private.parameters(), private.buffers())))
    theirs = [tensor for tensor in chain(original.parameters(), original.buffers()) if id(tensor) not in own]
    if theirs:
        return _Untouched(theirs)
    modules, thread = set(original.modules()), threading.get_ident()  # the weights are shared, so watch the modules

    def refuse(module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == thread and module in modules:
            raise SharedModelError(SHARED)

    return register_module_forward_pre_hook(refuse)  # type: ignore[return-value]


def check_eval_mode(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats:
            raise ValueError(
                f"The BatchNorm layer {name!r} stays in train mode after eval(), so every call would change its "
                "statistics. Remove the override of train() or eval() that keeps it there."
            )


@contextmanager
def naming_label_words(model: nn.Module, task: str | None) -> Iterator[None]:
    """Where a language model is refused as it stands, the cure is `LabelWords`."""
    try:
        yield
    except ValueError as error:
        if task is not None or not getattr(model, "can_generate", bool)():
            raise
        causal = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        tagger = " To judge each next token instead, pass task='tokens'." * causal
        raise ValueError(
            f"A {type(model).__name__} predicts words, and has no classes yet. Wrap it as LabelWords(model, tokenizer, "
            f"template, labels), and pass strings.{tagger}"
        ) from error


def check_values(probe: Probe) -> None:
    """Where the probe's logits are not finite, or other rows' may not be, find the rows to blame."""
    scores, real, start = probe.scores, probe.padding.real(probe.inputs), 0
    scores = scores if real is None or probe.style is None else scores.mT[real[:, : scores.shape[2]]]
    gaps = [probe.by_row and has_gaps(Batch(sample.inputs)) for sample in probe.samples]
    if scores.isfinite().all() and not any(gaps):
        return
    for sample in probe.samples:
        rows = row_count(sample.inputs)
        found = probe.scores_in(probe.run(prepared(sample.inputs, probe.weight, probe.all_floats)), rows)
        check_logits(found, Batch(sample.inputs if rows else Whole(sample.inputs, len(found)), start=start))
        start += len(found)
    check_logits(scores)


def check_repeats(probe: Probe, drew: bool) -> None:
    """`drew` says whether the first run took numbers from a global generator."""
    for _ in range(REPEATS if drew else 1):
        if not probe.close(probe.scores_in(probe.run(probe.inputs)).nan_to_num(), probe.scores.nan_to_num(), slack=0.1):
            training = [name for name, module in probe.model.named_modules() if module.training]
            cause = f"{training[-1]!r} stays in train mode" if training else "it is random, or keeps a state"
            raise ValueError(
                f"The model gives different answers to the same rows in eval mode: {cause}. Switch off its dropout or "
                "other sampling, as with F.dropout(x, training=self.training). For Monte Carlo dropout, do that and "
                "pass teacher=MCDropout()."
            )


def check_one_class_per_row(probe: Probe) -> None:
    predictions, rows, labels = probe.rows, row_count(probe.inputs), probe.samples[0].labels
    if predictions in node_counts(probe.inputs):
        raise node_classification_error(predictions)
    # Rows may lie along the second axis, as a recurrent layer takes them, if the labels say so
    if rows is not None and (labels is None or not len(labels) == predictions == probe.main.shape[1:2].numel()):
        try:
            check_prediction_count(predictions, rows)
        except ValueError as error:
            raise MisreadError(*error.args) from None


def check_no_label(probe: Probe, signature: Signature) -> None:
    """Refuse an input that acts as the label does in a margin loss, or is named like one and changes the output."""
    scores, labelled = probe.scores, probe.samples[0].labels is not None
    classes = max(scores.shape[1], 2)
    for key, x in list(probe.inputs.items())[1:]:
        if not (are_class_indices(x) and x.ndim and len(x) == probe.rows and x.min() >= 0 and x.max() < classes):
            continue
        one_hot = x.ndim == 2 and x.shape[1] == classes
        before = x.argmax(1) if one_hot else x.flatten().long()
        seen = probe.attempt({**probe.inputs, key: x.roll(1, 1) if one_hot else ((x + 1) % classes).to(x.dtype)})
        if seen is None or probe.close(altered := probe.scores_in(seen), scores, slack=0.1):
            continue
        name = signature.name_of(key)
        if (name in LABEL_NAMES and not labelled) or _follows(scores, altered, before, (before + 1) % classes):
            raise ValueError(
                f"The model's argument {name!r} takes the label, and its output depends on it. New rows have none, so "
                "every figure would be false. Wrap the model in a module whose forward predicts without it: for "
                "ArcFace, one that returns the scaled cosines with no margin."
            )


def _follows(scores: Tensor, altered: Tensor, before: Tensor, after: Tensor) -> bool:
    """Whether changing an input from one class to another moved those two classes' scores and no others."""
    if scores.shape[1] < 3:
        return False
    moved = (altered - scores).abs() > 1e-4 * scores.abs().max()
    return torch.equal(moved, (F.one_hot(before, scores.shape[1]) + F.one_hot(after, scores.shape[1])).bool())


def warn_if_it_writes(probe: Probe) -> None:
    if probe.trace.wrote:
        warnings.warn(
            "The model writes to its input in place. It gets a copy here, so no row is changed, but your own calls of "
            "it alter your data. Replace the in-place step, such as x /= 255 or a leading ReLU(inplace=True).",
            stacklevel=2,
        )


def warn_if_it_decodes(probe: Probe, emissions: bool) -> None:
    """Warn of a tagger whose own tags need not be the likeliest by its scores, which are `emissions` if a layer's own.

    Either it returns other tags beside them, or it holds a square of transitions that no layer uses.
    """
    scores, real = probe.scores, probe.padding.real(probe.inputs)
    best, returned = scores.argmax(1).cpu(), (probe.trace.pieces or [probe.trace])[0].returned
    differ = False
    for part in returned.values() if isinstance(returned, Mapping) else returned if isinstance(returned, tuple) else ():
        rows = part.tolist() if isinstance(part, Tensor) and not part.is_floating_point() else part
        if isinstance(rows, list) and all(isinstance(row, list) and len(row) <= best.shape[1] for row in rows):
            tags = [
                (tag, int(best[i, j]))
                for i, row in enumerate(rows[: len(best)])
                for j, tag in enumerate(row)
                if real is None or real[i, j]
            ]
            same = [tag == own for tag, own in tags]
            differ |= len(same) / 2 < sum(same) < len(same) and len({tag for tag, _ in tags}) > 1
    layers = {call.module for call in probe.trace.calls.values() if call.level and weight_rank(call.module)}
    loose = (x for part in probe.model.modules() if part not in layers for x in part.parameters(recurse=False))
    if differ or (
        emissions and any(x.ndim == 2 and 0 <= len(x) - scores.shape[1] <= 2 and len(x) == x.shape[1] for x in loose)
    ):
        warnings.warn(
            "The model looks to decode its tags with a CRF, and the scores that it returns are only the emissions. So "
            "the tags here will differ from its own, and their probabilities ignore the neighbours. Have it return the "
            "logarithms of its marginals.",
            stacklevel=2,
        )


def find_batching(probe: Probe) -> str:
    """Either "rows" if they are independent, "whole" if the user's batches must stay as they are, or "opaque"."""
    if not probe.by_row:
        return "opaque"
    if probe.whole or probe.trace.needs_order:
        return "whole"
    order = torch.arange(probe.rows, device=probe.scores.device)
    for rows in (order.flip(0), order[-1:], order[: (probe.rows + 1) // 2]):
        seen = probe.attempt({key: x[rows] for key, x in probe.inputs.items()})
        if seen is None and len(rows) == 1:  # a stray squeeze() fails only there, and the next rows will tell
            continue
        if seen is None:
            return "whole"
        scores = probe.scores_in(seen, len(rows))
        if scores.shape[1:] != probe.scores.shape[1:]:  # it pads to the longest row that it gets
            continue
        if (scores - probe.scores[rows]).abs().max() > probe.tolerance * probe.scores.abs().max() + 1e-7:
            warnings.warn(
                "The model's answer for a row depends on the other rows of its batch, as with a normalisation over "
                "the batch. So your batches are run as they come, and the stated rates hold only for batches drawn "
                "like these. For answers by row, use fixed statistics, as BatchNorm's track_running_stats=True does.",
                stacklevel=2,
            )
            return "whole"
    return "rows"
