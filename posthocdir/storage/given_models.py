"""Which of the models passed to `load` a saved network wraps."""

from typing import Any

from torch import Tensor, nn

from ..models.copies import is_model, private_copy, unwrap
from ..models.fingerprint import fingerprint, weights_of
from ..models.pretrained import brought_by
from ..runtime.generators import borrowed
from .legacy.fingerprints import match_released
from .legacy.format_1 import RELEASED
from .reader import MissingModel


class GivenModels:
    """`given` is a model, a list of them, a factory or None."""

    def __init__(self, given: Any) -> None:
        given = None if isinstance(given, str) and given == "precomputed" else given
        items = list(given) if isinstance(given, list | tuple) else [given]
        self.given, self.models = given, [unwrap(item) for item in items if is_model(item)]
        if given is not None and not self.models and not callable(given):
            raise TypeError(f"model= is a {type(given).__name__}. Pass the network itself, with its weights loaded.")
        self.preprocess = brought_by(items[0]).get("preprocess") if items else None
        self.fingerprints = {model: fingerprint(model) for model in self.models}
        self.known = {mark: model for model, mark in self.fingerprints.items()}

    def fields_for(self, fields: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
        """The fields that complete a saved network: a private model with the saved `weights`, and its fingerprint."""
        if fields["origin"] != "factory":
            model = self._matching(fields["fingerprint"])
            return {"model": _with_weights(model, weights), "fingerprint": self.fingerprints[model]}
        if not (callable(self.given) or is_model(self.given)):
            raise MissingModel("This file needs its network's architecture. Pass load(path, model=factory).")
        with borrowed():
            made = self.given if is_model(self.given) else self.given(fields["input_shape"][0], fields["n_classes"])
        return {"model": _with_weights(unwrap(made), weights)}

    def _matching(self, saved: str) -> nn.Module:
        if not self.models:
            raise MissingModel("This file does not hold the network that was wrapped. Pass load(path, model=model).")
        released = saved.startswith(RELEASED)
        if released and saved not in self.known:
            taken = [model for mark, model in self.known.items() if mark.startswith(RELEASED)]
            if (found := match_released(saved, self.models, taken)) is not None:
                self.known[saved] = found
        if saved not in self.known:
            raise MissingModel(
                "This is the wrong model: its weights do not match the fingerprint in the file. Pass the checkpoint "
                "that was fitted or, for Ensemble(members=...), a list of the model and every member."
                + " If sub-modules were compiled when this version 1 file was saved, compile the same ones."
                * released
            )
        return self.known[saved]


def _with_weights(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    model = private_copy(model)
    if weights:
        model.to(next(weight.dtype for weight in weights.values() if weight.is_floating_point()))
        state = model.state_dict()  # packed weights and extra state are not trained, and stay the given model's
        for name in weights_of(model):
            del state[name]
        state.update(weights)
        try:
            model.load_state_dict(state)
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"This is the wrong model: the saved weights do not fit it. {error}") from error
    return model
