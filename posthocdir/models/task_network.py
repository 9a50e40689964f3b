"""A model with several predictions in a row, behind the same interface as any other."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Whole
from ..results import ModelInfo
from ..tasks.layouts import at_centres
from ..tasks.one_class import UNLABELLED
from .activations import Activations
from .calling import Inputs, call, private_inputs
from .maps import MapTap, as_map, padded
from .network import Network
from .outputs import SIGMOID_KINDS, as_logits, raw_output
from .taps import CAPTURE, single

BATCH_PIXELS = 2**17  # in a batch that is cut here


class TaskNetwork(Network):
    """Gives maps, shaped (rows, channels, *positions): the logits on the model's own positions, the rest on sites."""

    task_key: str  # of `TASKS`
    logit_style: str | None  # how the model's output holds its positions, as one of `maps.STYLES`
    stride: list[int]  # for pixels, how many of the input's lie between two sites
    pad_value: float | None  # what fills the first input's padding, where no mask says so

    tap_type = MapTap

    @property
    def info(self) -> ModelInfo:
        return replace(super().info, output={v: k for k, v in SIGMOID_KINDS.items()}.get(self.output, self.output))

    @property
    def most_rows(self) -> int | None:
        return max(BATCH_PIXELS // math.prod(self.input_shape[1:]), 1) if self.stride else None

    def takes_whole(self, x: Tensor) -> bool:
        return not self.stride and super().takes_whole(x)

    def head_weights(self) -> tuple[Tensor, Tensor | None] | None:
        return super().head_weights() if self.logit_style != "list" else None

    def graph_of(self, inputs: Inputs) -> Tensor | None:
        """Which graph each node is in, where a batch has several."""
        if self.batching != "opaque" or self.logit_style != "list":
            return None
        found = (
            x if self.signature.name_of(key) == "batch" else getattr(x, "batch", None) for key, x in inputs.items()
        )
        return next((x for x in found if isinstance(x, Tensor)), None)

    def count_rows(self, inputs: Inputs) -> int:
        if self.logit_style is None:
            return super().count_rows(inputs)
        return 1 if (graph := self.graph_of(inputs)) is None else int(graph.max()) + 1

    def encode(self, labels: Any, classes: np.ndarray, inputs: Inputs) -> Tensor:
        y = self.task.likelihood.encode(labels, classes, self.task.layout.void)
        if self.batching == "opaque" and self.logit_style == "list" and y.numel() == len(y):
            graph = self.graph_of(inputs)
            if graph is not None and len(graph) != len(y):
                raise ValueError(f"A batch has {len(graph)} nodes but {len(y)} labels. Pass one label per node.")
            y = padded(y.view(1, 1, -1) - UNLABELLED, None if graph is None else graph.cpu())[:, 0] + UNLABELLED
        return y

    def real(self, inputs: Inputs, logits: Tensor) -> Tensor | None:
        if (graph := self.graph_of(inputs)) is not None:
            real = torch.arange(logits.shape[2], device=graph.device) < graph.bincount()[:, None]
        elif self.task.name != "tokens" or (self.mask is None and self.pad_value is None):
            return None
        elif (masked := self.real_positions(inputs)) is not None:
            real = masked
        elif self.pad_value is not None:
            real = unpadded(next(iter(inputs.values())), self.pad_value)
        else:
            return None
        real = real[:, : logits.shape[2]].to(logits.device)
        return real[inputs.picked] if isinstance(inputs, Whole) and inputs.picked is not None else real

    def forward(self, given: Inputs) -> Activations:
        if self.logit_style is None:
            return super().forward(given)
        inputs = self.prepare(given)
        main, values = next(iter(inputs.values())), {}
        CAPTURE.rows = 1 if self.batching == "opaque" else main.shape[0]
        if self.stride:
            CAPTURE.grid = [(size + step - 1) // step for size, step in zip(main.shape[2:], self.stride, strict=True)]
        if self.input_tap is not None:
            values[self.input_tap.slot] = self.input_tap.read(None, main, None)
        CAPTURE.values = values
        try:
            output = call(self.model, private_inputs(inputs, self.device), self.takes_dict)
        finally:
            CAPTURE.values = None
        scores = as_map(single(raw_output(output, self.output_place)), self.logit_style, CAPTURE.rows)
        logits = as_logits(scores, self.output)
        if "features" not in values:
            centred = logits - logits.mean(1, keepdim=True)
            values["features"] = at_centres(centred, CAPTURE.grid) if self.stride else centred
        graph, maps = self.graph_of(inputs), [values[slot] for slot in ("features", *self.layer_slots)]
        logits, features, *layers = (padded(x, graph) for x in (logits, *maps))
        if (real := self.real(inputs, logits)) is not None:
            logits = torch.where(real[:, None], logits, 0)  # attention over nothing may give NaN
        seen = Activations(logits, features, tuple(layers), self._scale(main, features))
        return seen.take(given.picked) if isinstance(given, Whole) and given.picked is not None else seen

    def _scale(self, main: Any, features: Tensor) -> Tensor:
        """For each site, the root mean square of its image, or the length of its own input vector."""
        ones = torch.ones_like(features[:, 0])
        if self.batching == "opaque" or not main.is_floating_point():
            return ones
        if self.stride:
            size = torch.linalg.vector_norm(single(main), dim=tuple(range(1, main.ndim)), keepdim=True)[:, 0]
            return ones * size / torch.ones_like(size).mul(main[0].numel()).sqrt()
        own = main.ndim == 3 and (self.mask is not None or self.pad_value is not None or self.input_tap is not None)
        return torch.linalg.vector_norm(single(main), dim=2)[:, : ones.shape[1]] if own else ones


def unpadded(main: Tensor, pad_value: float) -> Tensor:
    """True from each row's first value that is no `pad_value` to its last."""
    filled = (main != pad_value if main.ndim == 2 else (main != pad_value).any(2)).long()
    before = filled.cumsum(1)
    return (before > 0) & (before - filled < before[:, -1:])
