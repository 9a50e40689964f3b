"""A user's model behind one interface: inputs in, logits and features out."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import BATCH_ROWS, BATCH_VALUES, Batch, Whole, check_logits
from ..data.batches import MisreadError
from ..data.signature import Signature
from ..results import ModelInfo
from ..runtime.arrays import on_cpu
from ..runtime.fitted import FittedModule
from ..tasks.labels import UNLABELLED
from ..tasks.layouts import at_centres
from ..tasks.masks import FILL, MASKED, centred, with_masks
from ..tasks.task import TASKS, Task
from .activations import Activations
from .calling import Inputs, call, first_weight, is_dispatched, prepared, private_inputs
from .copies import private_copy
from .linear import linear_weights
from .outputs import SIGMOID_KINDS, as_logits, check_prediction_count, output_tensor, own_activations, raw_output
from .padding import Padding
from .taps import INPUT, RUNNING, Capture, Reading, Tap, as_map, by_row, pick, remove_taps, single
from .windows import placements, stitched

BATCH_PIXELS = 2**17  # in a batch that is cut here


class Network(FittedModule):
    """A private model in eval mode, with hooks in place. `discovery.inspect_model` makes one."""

    model: nn.Module
    origin: str  # "given": the user's weights; "trained": their architecture, trained here; "factory"; "built-in"
    fingerprint: str  # of the user's model
    signature: Signature
    task_key: str | None  # of `TASKS`
    takes_dict: bool
    batching: str  # "rows": independent; "whole": batches run as given; "opaque": so too, and not tensors by row
    float_inputs: list[bool]  # which inputs are cast to the model's type, in order
    input_shape: list[int]  # of a row of the first input
    output: str
    output_place: list  # the keys that lead to the class scores among several outputs; if empty, the first
    logit_style: str | None  # how those hold their positions, if they have any, as one of `MAP_STYLES`
    n_classes: int
    n_features: int
    # Whether one scorer serves every class, as for a question's options. The features are then the likeliest's, and the
    # layers the mean of the likeliest two, so that neither depends on how many there are
    options: bool
    head_scale: float | None  # logits = head_scale · the head's output, where a linear head reproduces them
    head_columns: list[int] | None  # the head's outputs that the model returns, if not all
    taps: dict[str, list]  # a `Reading` for each slot: "layer0" and on, "features" and on, and perhaps "logits"
    pooled_width: int  # the most values kept from the input or an inner layer
    stride: list[int]  # for pixels, how many of the input's lie between two positions at which features are read
    mask: list | None  # the input that marks padding: its key, its place among the parameters, and `Padding`'s fields
    pad_value: float | None  # what fills the first input's padding, where no mask says so

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.layer_slots = [slot for slot in self.taps if slot.startswith("layer")]
        self.feature_slots = [slot for slot in self.taps if slot.startswith("features")]
        self.readers = {
            slot: Tap(slot, Reading(*tap), self.pooled_width if slot in self.layer_slots else None, self.head_columns)
            for slot, tap in self.taps.items()
        }
        self.unhooked = [tap for tap in self.readers.values() if tap.reading.name.startswith("<")]
        for tap in self.readers.values():
            if tap not in self.unhooked:
                self.model.get_submodule(tap.reading.name).register_forward_hook(tap, with_kwargs=True)
        self.has_windows = any(tap.reading.slots == "windows" for tap in self.readers.values())
        self.padding = Padding(fill=self.pad_value)
        if self.mask is not None:  # it may come by position or by keyword
            key, position, *meaning = self.mask
            self.padding = Padding((key, str(position), *self.signature.names[position : position + 1]), *meaning)
        weight = first_weight(self.model)
        # follows `to`, so that no call walks the model for its device and type
        self.register_buffer("anchor", torch.empty(0, dtype=weight.dtype, device=weight.device), persistent=False)
        self.anchor: Tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Network":
        """A model that ``device_map=`` has spread over devices and disk stays as it is."""
        return self if is_dispatched(self.model) else super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def most_rows(self) -> int | None:
        """In a batch that is cut from arrays, beyond the usual limits."""
        return max(BATCH_PIXELS // math.prod(self.input_shape[1:]), 1) if self.stride else None

    @property
    def task(self) -> Task:
        return TASKS[self.task_key]

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            output={kind: name for name, kind in SIGMOID_KINDS.items()}.get(self.output, self.output),
            n_classes=self.n_classes,
            n_features=self.n_features,
            head=self.taps["features"][0] if "features" in self.taps else None,
            linear_head=self.head_scale is not None,
            support_layers=tuple(self.taps[slot][0] for slot in self.layer_slots),
            mask=self.mask[0] if self.mask else None,
        )

    @property
    def head(self) -> nn.Module | None:
        """The last layer, if it is linear."""
        return None if self.head_scale is None else self.model.get_submodule(self.taps["features"][0])

    def head_weights(self) -> tuple[Tensor, Tensor | None] | None:
        """W and b of ``logits = features Wᵀ + b``, if the head is linear."""
        if self.head is None or self.head_scale is None or self.logit_style == "list":
            return None
        weight, bias = linear_weights(self.head, self.anchor, self.n_features, self.head_columns)
        weight = as_logits(self.head_scale * weight.T, "logits").T
        return weight, None if bias is None else as_logits(self.head_scale * bias[None], "logits")[0]

    def bare_model(self) -> nn.Module:
        """A copy of the model without the hooks."""
        model = private_copy(self.model)
        remove_taps(model)
        return model

    def around(self, model: nn.Module, **changes: Any) -> "Network":
        """The same interface on another model of this architecture, which is not copied."""
        return type(self)(**{**self.fields(), "model": model.eval(), **changes})

    def trainable_copy(self) -> "Network":
        """A copy to train, in at least float32, whose weights are saved with the estimator."""
        if isinstance(self.model, torch.jit.ScriptModule):
            raise ValueError("This method trains a copy of the model, which TorchScript prevents. Pass an nn.Module.")
        if is_dispatched(self.model) and any(weight.is_meta for weight in self.model.parameters()):
            raise ValueError("This method trains a copy of the model, whose weights are offloaded. Load it whole.")
        model = self.bare_model().requires_grad_(True)
        origin = "trained" if self.origin == "given" else self.origin
        return self.around(model if self.anchor.dtype == torch.float64 else model.float(), origin=origin)

    def takes_whole(self, x: Tensor) -> bool:
        """Whether `x` is one batch as it stands."""
        fits = self.batching == "rows" and x.ndim == len(self.input_shape) + 1 and x.layout is torch.strided
        return fits and not self.stride and 0 < x.shape[0] <= BATCH_ROWS and x.numel() <= BATCH_VALUES

    def blame_shape(self, batch: Batch, error: Exception) -> None:
        """Explain a failure on rows of a new shape. Those are not refused beforehand, since many models take them."""
        shape = [] if self.batching == "opaque" else list(next(iter(batch.inputs.values())).shape[1:])
        if shape != self.input_shape and not isinstance(error, torch.OutOfMemoryError | MisreadError):
            raise ValueError(
                f"The model was fitted on rows shaped {tuple(self.input_shape)}, and failed on rows shaped "
                f"{tuple(shape)}: {error}. Prepare new inputs as the training data was prepared."
            ) from error

    def require_model(self, who: str) -> None:
        """Refuse saved outputs, in the name of `who`."""
        if self.signature.stored:
            raise ValueError(
                f"{who} needs the network itself, and 'precomputed' arrays hold only its outputs. Pass the model, or "
                "use DirichletDistiller's defaults, Laplace() or a frozen method such as Mahalanobis()."
            )

    def require_separable(self, who: str) -> None:
        """Refuse, in the name of `who`, a model whose batches cannot be taken apart."""
        if self.batching != "rows":
            why = (
                "are not tensors by row"
                if self.batching == "opaque"
                else "have rows that depend on their order or on one another"
            )
            raise ValueError(
                f"{who} must slice and reorder the rows of a batch, and this model's batches {why}, so they can only "
                "run whole. Use DirichletDistiller's defaults, Laplace(), an Ensemble with members= or train=, or a "
                "frozen method such as Mahalanobis(), which need only the activations."
            )

    def graph_of(self, inputs: Inputs) -> Tensor | None:
        """Which graph each node is in, where a batch has several and the nodes are its positions."""
        if self.batching != "opaque" or self.logit_style != "list":
            return None
        found = (
            x if self.signature.name_of(key) == "batch" else getattr(x, "batch", None) for key, x in inputs.items()
        )
        return next((x for x in found if isinstance(x, Tensor)), None)

    @torch.no_grad()
    def count_rows(self, inputs: Inputs) -> int:
        """In a batch that is not tensors by row."""
        if self.logit_style is None:
            return len(self(inputs).logits)
        return 1 if (graph := self.graph_of(inputs)) is None else int(graph.max()) + 1

    def encode(self, labels: Any, classes: np.ndarray, inputs: Inputs, ignore_index: Any = None) -> Tensor:
        """The labels of `inputs` as class indices, with rows on the first axis."""
        y = self.task.encode(labels, classes, ignore_index)
        if self.batching == "opaque" and self.logit_style == "list" and y.numel() == len(y):
            graph = self.graph_of(inputs)
            if graph is not None and len(graph) != len(y):
                raise ValueError(f"A batch has {len(graph)} nodes but {len(y)} labels. Pass one label per node.")
            y = _by_graph(y.view(1, 1, -1) - UNLABELLED, None if graph is None else graph.cpu())[:, 0] + UNLABELLED
        return y

    def prepare(self, inputs: Inputs) -> Inputs:
        """Inputs on the model's device, in its floating-point type."""
        return prepared(inputs, self.anchor, all(self.float_inputs))

    def user_inputs(self, inputs: dict[str, Tensor]) -> Any:
        """Inputs as a user's own callable expects them: a tensor, a tuple or a dict."""
        inputs = private_inputs(self.prepare(inputs), self.device)
        if not next(iter(inputs)).isdigit() and (len(inputs) > 1 or self.takes_dict):
            return {key.strip("[]"): value for key, value in inputs.items()}
        return tuple(inputs.values()) if len(inputs) > 1 else next(iter(inputs.values()))

    def real(self, inputs: Inputs, logits: Tensor) -> Tensor | None:
        """True where a position of `logits` is no padding, shaped (rows, positions). None if all are."""
        if (graph := self.graph_of(inputs)) is not None:
            real = torch.arange(logits.shape[2], device=graph.device) < graph.bincount()[:, None]
        elif self.logit_style is None or (found := self.padding.real(inputs)) is None:
            return None
        else:
            real = found
        real = real[:, : logits.shape[2]].to(logits.device)
        return real[inputs.picked] if isinstance(inputs, Whole) and inputs.picked is not None else real

    def labels_on(self, batch: Batch, logits: Tensor) -> Tensor:
        """The label of each prediction in `logits`. Padding has none."""
        if batch.y is None:
            shape = self.task.likelihood.choices(logits.to("meta"))[:, 0].shape
            return torch.full(shape, UNLABELLED, device="cpu")
        y, real = self.task.aligned(batch.y.long(), logits), self.real(batch.inputs, logits)
        return y if real is None else y.masked_fill(~real.to(y.device), UNLABELLED)

    def forward(self, given: Inputs) -> Activations:
        """Run the model once. Gradients flow if they are enabled."""
        inputs = self.prepare(given)
        seen = self._by_row(inputs) if self.logit_style is None else self._by_position(inputs)
        if not isinstance(given, Whole):
            return seen
        if self.logit_style is None:
            given.count = len(seen.logits) if callable(given.count) else given.count
            check_prediction_count(len(seen.logits), given.count)
        return seen if given.picked is None else seen.take(given.picked)

    def _run(self, inputs: Inputs, capture: Capture) -> Any:
        """What the model returns. What the taps read is left in `capture`."""
        RUNNING.capture = capture
        try:
            output = call(self.model, private_inputs(inputs, self.device), self.takes_dict)
        finally:
            RUNNING.capture = None
        for tap in self.unhooked:
            if tap.reading.name == INPUT:  # the model may fill in NaN
                x, *others = inputs.values()
                x = torch.cat([single(part) for part in (x, *others)], 1) if tap.reading.style == "columns" else x
                capture.values[tap.slot] = [tap.read(None, x, capture).nan_to_num(0.0, math.inf, -math.inf)]
            elif (x := own_activations(output).get(tap.reading.name)) is not None:
                capture.values[tap.slot] = [tap.read(x, x, capture)]
            else:
                raise MisreadError(
                    f"The fit had {tap.reading.name[1:-1]} beside the logits, and these rows do not. Pass the same "
                    "'features' and 'layers' as in the fit."
                )
        return output

    def _by_row(self, inputs: Inputs) -> Activations:
        capture = Capture(self.padding.real(inputs))
        scores = single(output_tensor(self._run(inputs, capture), self.output_place))

        def captured(slot: str) -> Tensor:
            calls, slots = capture.values[slot], self.readers[slot].reading.slots
            if slots == "last":
                return calls[0]
            each = by_row(calls, slots, scores.shape[0])
            if not self.options or each.shape[1] != scores.shape[1]:
                return each.mean(1)
            likeliest = scores.topk(min(1 + (slot in self.layer_slots), scores.shape[1])).indices
            return each.gather(1, likeliest[:, :, None].expand(-1, -1, each.shape[2])).mean(1)

        if "logits" in self.taps and self.head_scale is not None:  # a softmax has rounded the small classes away
            raw = captured("logits") if self.head_columns is None else captured("logits")[:, self.head_columns]
            logits = _masked_as(as_logits(self.head_scale * raw, "logits"), scores, self.output)
        else:
            logits = with_masks(as_logits(scores, self.output))
        if self.options:
            logits = self._with_every_option(logits)
        parts = [captured(slot) for slot in self.feature_slots] or [centred(logits)]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if features.ndim == 3:
            features = pick(features, scores, self.output, self.head_scale or 1)
        return Activations(
            logits, features, tuple(map(captured, self.layer_slots)), self._length(inputs, capture, logits)
        )

    def _with_every_option(self, logits: Tensor) -> Tensor:
        if logits.shape[1] > self.n_classes:
            raise MisreadError(
                f"These rows have {logits.shape[1]} options, and the fit had {self.n_classes}. Fit on rows with as "
                "many as any will have, and mask the absent ones with a logit of -inf."
            )
        return F.pad(logits, (0, self.n_classes - logits.shape[1]), value=MASKED)

    def _length(self, inputs: Inputs, capture: Capture, logits: Tensor) -> Tensor:
        """The Euclidean length of each row's floating-point inputs, without their padding."""
        if self.batching == "opaque" or self.signature.stored:
            return torch.ones_like(logits[:, 0])
        main, *others = inputs.values()
        if capture.mask is not None and main.is_floating_point():
            main = main.where(self.padding.spread(capture.mask, main), 0)
        if not (floats := [x for x in (main, *others) if x.is_floating_point()]):
            return torch.ones_like(logits[:, 0])
        x = floats[0]
        if len(floats) > 1 or x.ndim == 1:
            x = torch.cat([part.reshape(part.shape[0], -1) for part in floats], 1)
        return torch.linalg.vector_norm(single(x), dim=tuple(range(1, x.ndim))).nan_to_num(0.0, math.inf)

    def _by_position(self, inputs: Inputs) -> Activations:
        """The logits on the model's own positions, and the rest on those at which features are read."""
        assert self.logit_style is not None
        main = next(iter(inputs.values()))
        capture = Capture(
            rows=1 if self.batching == "opaque" else main.shape[0], step=max(min(self.stride or [1]) // 2, 1)
        )
        if self.stride:
            capture.grid = [(size + step - 1) // step for size, step in zip(main.shape[2:], self.stride, strict=True)]
        if self.has_windows:
            scores, maps = self._in_windows(inputs, capture)
        else:
            scores = self._scores(inputs, capture)
            maps = {slot: calls[0] for slot, calls in capture.values.items()}
        logits = with_masks(as_logits(scores, self.output))
        parts = [maps[slot] for slot in self.feature_slots] or [
            centred(at_centres(logits, capture.grid) if self.stride else logits)
        ]
        features, graph = parts[0] if len(parts) == 1 else torch.cat(parts, 1), self.graph_of(inputs)
        logits, features, *layers = (_by_graph(x, graph) for x in (logits, features, *map(maps.get, self.layer_slots)))
        if (real := self.real(inputs, logits)) is not None:
            logits = torch.where(real[:, None], logits, 0)  # attention over nothing may give NaN
        return Activations(logits, features, tuple(layers), self._lengths(main, features))

    def _scores(self, inputs: Inputs, capture: Capture) -> Tensor:
        return as_map(
            single(raw_output(self._run(inputs, capture), self.output_place)), str(self.logit_style), capture.rows
        )

    def _in_windows(self, inputs: Inputs, capture: Capture) -> tuple[Tensor, dict[str, Tensor]]:
        learns, style = torch.is_grad_enabled(), self.readers["features"].reading.style
        with torch.inference_mode(False), torch.enable_grad():
            scores = self._scores(inputs, capture)
            grid = capture.grid or scores.shape[2:]
            places = placements(scores, capture.values.pop("windows"), style, grid, capture.step)
        maps = {slot: stitched(calls, places, capture.rows, grid) for slot, calls in capture.values.items()}
        return scores if learns else scores.detach(), maps

    def _lengths(self, main: Any, features: Tensor) -> Tensor:
        """For each position, the root mean square of its image, or the length of its own input vector."""
        ones = torch.ones_like(features[:, 0])
        if self.batching == "opaque" or self.signature.stored or not main.is_floating_point():
            return ones
        if self.stride:
            size = torch.linalg.vector_norm(single(main), dim=tuple(range(1, main.ndim)), keepdim=True)[:, 0]
            return ones * size.nan_to_num(0.0, math.inf) / torch.ones_like(size).mul(main[0].numel()).sqrt()
        if main.ndim != 3 or (self.mask is None and self.pad_value is None):
            return ones
        return torch.linalg.vector_norm(single(main), dim=2)[:, : ones.shape[1]].nan_to_num(0.0, math.inf)

    @torch.no_grad()
    def observe(self, batches: Iterable[Batch]) -> Activations:
        """Checked activations of many batches, on the CPU, with any huge rows shrunk."""
        parts = []
        for batch in batches:
            parts.append(Activations.from_columns(on_cpu(self(batch.inputs).columns())))
            check_logits(parts[-1].logits, batch)
        return Activations.join(parts).within_range()


def _masked_as(logits: Tensor, scores: Tensor, kind: str) -> Tensor:
    """A head's own `logits`, without the classes that would have had some probability and that the model gave none."""
    if scores.shape[1] == 1 or kind.endswith("sigmoid"):
        return logits
    absent = scores == 0 if kind == "probs" else scores < FILL
    return logits.masked_fill(absent & (logits > logits.masked_fill(absent, MASKED).amax(1, keepdim=True) - 15), MASKED)


def _by_graph(x: Any, graph: Tensor | None) -> Tensor:
    """From nodes shaped (1, channels, nodes) to (graphs, channels, the most nodes), with zeros for padding."""
    if graph is None:
        return x
    parts = x[0].T[graph.argsort(stable=True)].split(graph.bincount().tolist())
    return torch.stack([F.pad(part.T, (0, max(map(len, parts)) - len(part))) for part in parts])
