"""From a document to an estimator. It builds only the classes of the schema."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..runtime.generators import isolated
from .schema import class_named
from .writer import own_weights

OPTIONAL = ("teacher_", "estimator_")  # attributes that do without their networks


class MissingModel(ValueError):
    """The file needs a network that was not given."""


class Reader:
    """`objects` are the user's own, which only a pickle carries."""

    has_model = True

    def __init__(self, parts: list[dict], tensors: dict[str, Tensor], objects: Sequence[Any] = ()) -> None:
        self.parts, self.tensors, self.objects = parts, tensors, objects
        self.built: dict[int, nn.Module] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"tensor": name}:
                return self.tensors[name]
            case {"parameter": name}:
                tensor = self.tensors[name]
                return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
            case {"array": items, "dtype": dtype}:
                return np.array(self.decode(items), dtype=dtype)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": entries}:
                return self.entries(entries)
            case {"object": position}:
                return self.objects[position]
            case {"part": position}:
                if position not in self.built:
                    entry = self.parts[position]
                    fields, weights = self.entries(entry["fields"]), self.entries(entry["weights"])
                    self.built[position] = self.part(class_named(entry["class"]), fields, weights)
                return self.built[position]
            case {"estimator": name, "settings": settings, "state": state}:
                estimator = class_named(name)(**self.entries(settings))
                vars(estimator).update(self.state(state))
                if hasattr(estimator, "_restore"):  # it works on something that it builds from its saved state
                    estimator._restore()
                return estimator
        return node

    def entries(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def state(self, nodes: dict[str, Any]) -> dict[str, Any]:
        state = self.entries({name: node for name, node in nodes.items() if name not in OPTIONAL})
        if "estimator_" in nodes:
            try:
                state["estimator_"] = self.decode(nodes["estimator_"])
            except MissingModel:  # a monitor can watch results that were computed elsewhere
                if self.has_model:
                    raise
                state["estimator_"] = None
        if "teacher_" in nodes:
            try:
                state["teacher_"] = self.decode(nodes["teacher_"])
            except MissingModel:  # predictions need no teacher, so its networks are optional
                state["teacher_"] = None
        return state

    def part(self, cls: type, fields: dict[str, Any], weights: dict[str, Tensor]) -> nn.Module:
        with isolated(0) if weights else nullcontext():  # new layers draw their first weights
            part = cls(**fields)
        if _shapes(own_weights(part, fields)) != _shapes(weights):
            raise ValueError(f"The saved weights do not fit the layers of a {cls.__name__}. The file is damaged.")
        if weights:
            part.load_state_dict(weights, strict=False, assign=True)
            part.requires_grad_(False)
        return part.eval()


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}
