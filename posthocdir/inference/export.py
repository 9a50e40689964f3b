"""A fitted estimator as a plain module, and as ONNX."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..models.network import Network
from ..runtime.generators import borrowed, isolated, resolve_seed
from ..runtime.imports import require
from ..storage.pickling import VersionedModule
from .predictor import Predictor


class UncertaintyModule(VersionedModule):
    """Takes the model's inputs, and gives a dict of tensors keyed as `Uncertainty` is.

    ``label`` holds indices into ``classes_`` when the classes are not numbers.
    A row with a NaN is flagged and declined.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, classes = predictor, predictor.classes
        values = torch.tensor(classes) if classes.dtype.kind in "iuf" else torch.arange(len(classes))
        self.register_buffer("classes", values.to(predictor.network.device))
        self.classes: Tensor

    def forward(self, *args: Any, **kwargs: Tensor) -> dict[str, Tensor]:
        signature = self.predictor.network.signature
        if args and isinstance(args[0], Mapping):
            return self.answer(signature.inputs({**args[0], **kwargs}))
        inputs = {str(position): value for position, value in enumerate(args)}
        return self.answer({**inputs, **signature.inputs(kwargs)} if kwargs else inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "UncertaintyModule":
        """`half` and `double` cast the networks alone, since the heads read their activations in float32."""
        if fn(torch.empty(0, dtype=torch.float32)).element_size() < 4 and any(
            getattr(part, "needs_float32", False) for part in self.modules()
        ):
            raise ValueError(
                "This posterior takes differences of logits, which half precision rounds away. Keep float32."
            )
        networks = [part for part in self.modules() if isinstance(part, Network)]
        for network in networks:
            network._apply(fn)
        return super()._apply(
            lambda tensor: moved if (moved := fn(tensor)).dtype is tensor.dtype else tensor.to(moved.device)
        )

    def answer(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.predictor(inputs)
        return {**outputs, "label": self.predictor.network.task.likelihood.named(outputs["label"], self.classes)}


class _Ordered(nn.Module):
    """Positional inputs and outputs, which ONNX needs."""

    def __init__(self, module: UncertaintyModule, keys: list[str]) -> None:
        super().__init__()
        self.module, self.keys = module, keys

    def named(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return self.module.answer(dict(zip(self.keys, inputs, strict=True)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(inputs).values())


def write_onnx(module: UncertaintyModule, inputs: dict[str, Tensor], path: str | Path, sequences: bool) -> None:
    """Export with a free batch size and, if the model allows, free lengths of `sequences`, token ids and images."""
    require("onnxscript", "onnx")
    if (module.predictor.abstention or {}).get("measure") == "differential_entropy":
        warnings.warn(
            "ONNX cannot express the differential entropy, so the file has no 'abstains'. Calibrate abstention with "
            "another measure.",
            stacklevel=3,
        )
        module = UncertaintyModule(module.predictor.replaced(abstention=None))
    ordered = _Ordered(module, list(inputs)).eval()
    example = tuple(x[torch.arange(2) % len(x)] for x in inputs.values())  # a size of 1 would be taken as fixed
    length = {1: torch.export.Dim.AUTO} if sequences or not example[0].is_floating_point() else {}
    if module.predictor.network.task.name == "pixels":
        length = dict.fromkeys(range(2, example[0].ndim), torch.export.Dim.AUTO)
    shapes = tuple({0: torch.export.Dim.DYNAMIC} | {k: v for k, v in length.items() if k < x.ndim} for x in example)
    names = [f"input_{key}" if key.isdigit() else key.strip("[]") for key in inputs]
    with isolated(resolve_seed(None)), borrowed(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        outputs = list(ordered.named(example))
        names = [f"input_{name}" if name in outputs else name for name in names]
        program = torch.onnx.export(
            ordered,
            example,
            input_names=["input"] if names == ["input_0"] else names,
            output_names=outputs,
            dynamic_shapes=(shapes,),
            dynamo=True,
            optimize=False,  # its rewriting drops additions and clamps of small constants
            verbose=False,
        )
    assert program is not None
    optimizer = require("onnxscript.optimizer", "onnx")
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props["classes"] = json.dumps(module.predictor.classes.tolist(), default=str)
    program.save(path)
