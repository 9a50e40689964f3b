"""A user's model behind one interface: inputs in, logits and features out."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import BATCH_ROWS, BATCH_VALUES, Batch, Whole, check_logits
from ..data.signature import Signature
from ..results import ModelInfo
from ..runtime.arrays import on_cpu
from ..runtime.fitted import FittedModule
from ..tasks.one_class import UNLABELLED, check_prediction_count, encode_labels
from ..tasks.task import TASKS, Task
from .activations import Activations
from .calling import Inputs, call, first_weight, prepared, private_inputs
from .copies import private_copy
from .linear import linear_weights
from .outputs import as_logits, output_tensor
from .taps import CAPTURE, INPUT, Tap, pick, remove_taps, single


class Network(FittedModule):
    """A private model in eval mode, with hooks in place. `discovery.inspect_model` makes one."""

    model: nn.Module
    origin: str  # "given": the user's weights; "trained": their architecture, trained here; "factory"; "built-in"
    fingerprint: str  # of the user's model
    signature: Signature
    takes_dict: bool
    batching: str  # "rows": independent; "whole": batches run as given; "opaque": so too, and not tensors by row
    float_inputs: list[bool]  # which inputs are cast to the model's type, in order
    input_shape: list[int]  # of a row of the first input
    output: str
    output_place: list  # the keys that lead to the class scores among several outputs; if empty, the first
    n_classes: int
    n_features: int
    head_scale: float | None  # logits = head_scale · the head's output, where a linear head reproduces them
    head_columns: list[int] | None  # the head's outputs that the model returns, if not all
    taps: dict[str, list]  # slot: [module name, side, style, masked]
    pooled_width: int  # the most values kept from the input or an inner layer
    mask: list | None  # [the input's key, its position among the parameters, the value that marks real positions]

    task_key = cast(str | None, None)  # these two are no fields here: see `TaskNetwork`
    tap_type = Tap

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.layer_slots = [slot for slot in self.taps if slot.startswith("layer")]
        self.input_tap: Tap | None = None
        for slot, (name, *reading) in self.taps.items():
            tap = self.tap_type(
                slot, *reading, self.pooled_width if slot in self.layer_slots else None, self.head_columns
            )  # type: ignore[call-arg]
            if name == INPUT:
                self.input_tap = tap
            else:
                self.model.get_submodule(name).register_forward_hook(tap)
        weight = first_weight(self.model)
        # follows `to`, so that no call walks the model for its device and type
        self.register_buffer("anchor", torch.empty(0, dtype=weight.dtype, device=weight.device), persistent=False)
        self.anchor: Tensor

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def most_rows(self) -> int | None:
        """In a batch that is cut from arrays, beyond the usual limits."""
        return None

    @property
    def task(self) -> Task:
        return TASKS[self.task_key]

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            output=self.output,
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
        if self.head is None or self.head_scale is None:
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
        model = self.bare_model().requires_grad_(True)
        origin = "trained" if self.origin == "given" else self.origin
        return self.around(model if self.anchor.dtype == torch.float64 else model.float(), origin=origin)

    def takes_whole(self, x: Tensor) -> bool:
        """Whether `x` is one batch as it stands."""
        fits = self.batching == "rows" and x.ndim == len(self.input_shape) + 1 and x.layout is torch.strided
        return fits and 0 < x.shape[0] <= BATCH_ROWS and x.numel() <= BATCH_VALUES

    def blame_shape(self, batch: Batch, error: Exception) -> None:
        """Explain a failure on rows of a new shape. Those are not refused beforehand, since many models take them."""
        shape = [] if self.batching == "opaque" else list(next(iter(batch.inputs.values())).shape[1:])
        if shape != self.input_shape and not isinstance(error, torch.OutOfMemoryError):
            raise ValueError(
                f"The model was fitted on rows shaped {tuple(self.input_shape)}, and failed on rows shaped "
                f"{tuple(shape)}: {error}. Prepare new inputs as the training data was prepared."
            ) from error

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

    @torch.no_grad()
    def count_rows(self, inputs: Inputs) -> int:
        """In a batch that is not tensors by row."""
        return len(self(inputs).logits)

    def encode(self, labels: Any, classes: np.ndarray, inputs: Inputs) -> Tensor:
        """The labels of `inputs` as class indices, with rows on the first axis."""
        return encode_labels(labels, classes)

    def prepare(self, inputs: Inputs) -> Inputs:
        """Inputs on the model's device, in its floating-point type."""
        return prepared(inputs, self.anchor, all(self.float_inputs))

    def user_inputs(self, inputs: dict[str, Tensor]) -> Any:
        """Inputs as a user's own callable expects them: a tensor, a tuple or a dict."""
        inputs = private_inputs(self.prepare(inputs), self.device)
        if not next(iter(inputs)).isdigit() and (len(inputs) > 1 or self.takes_dict):
            return {key.strip("[]"): value for key, value in inputs.items()}
        return tuple(inputs.values()) if len(inputs) > 1 else next(iter(inputs.values()))

    def mask_key(self, inputs: dict[str, Tensor]) -> str | None:
        """Which of `inputs` is the padding mask, whether it came by position or by keyword."""
        if self.mask is None:
            return None
        key, position, _ = self.mask
        names = (key, str(position), *self.signature.names[position : position + 1])
        found = [name for name in names if name in inputs]
        return found[0] if found else None

    def real_positions(self, inputs: dict[str, Tensor]) -> Tensor | None:
        """The padding mask, true where a position is real."""
        key = self.mask_key(inputs)
        return None if key is None or self.mask is None else inputs[key] == self.mask[2]

    def real(self, inputs: Inputs, logits: Tensor) -> Tensor | None:
        """True where a position of `logits` is no padding, shaped (rows, positions). None if all are."""
        return None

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
        floats = [] if self.batching == "opaque" else [x for x in inputs.values() if x.is_floating_point()]
        values: dict[str, Tensor] = {}
        if floats:
            x = floats[0]
            if len(floats) > 1 or x.ndim == 1:
                x = torch.cat([part.reshape(part.shape[0], -1) for part in floats], 1)
            values["scale"] = torch.linalg.vector_norm(single(x), dim=tuple(range(1, x.ndim)))
            if self.input_tap is not None:
                values[self.input_tap.slot] = self.input_tap.read(None, floats[0], None)
        CAPTURE.values, CAPTURE.mask = values, self.real_positions(inputs)
        try:
            output = call(self.model, private_inputs(inputs, self.device), self.takes_dict)
        finally:
            CAPTURE.values = CAPTURE.mask = None
        scores = single(output_tensor(output, self.output_place))
        if "logits" in values and self.head_scale is not None:  # a softmax has rounded the small classes away
            raw = values["logits"] if self.head_columns is None else values["logits"][:, self.head_columns]
            logits = as_logits(self.head_scale * raw, "logits")
        else:
            logits = as_logits(scores, self.output)
        features = values["features"] if "features" in values else logits - logits.mean(1, keepdim=True)
        if features.ndim == 3:
            features = pick(features, scores, self.output, self.head_scale or 1)
        scale = values["scale"] if floats else torch.ones_like(logits[:, 0])
        seen = Activations(logits, features, tuple(values[slot] for slot in self.layer_slots), scale)
        if isinstance(given, Whole):
            given.count = len(logits) if callable(given.count) else given.count
            check_prediction_count(len(logits), given.count)
            return seen if given.picked is None else seen.take(given.picked)
        return seen

    @torch.no_grad()
    def observe(self, batches: Iterable[Batch]) -> Activations:
        """Checked activations of many batches, on the CPU, with any huge rows shrunk."""
        parts = []
        for batch in batches:
            parts.append(Activations.from_columns(on_cpu(self(batch.inputs).columns())))
            check_logits(parts[-1].logits, batch)
        return Activations.join(parts).within_range()
