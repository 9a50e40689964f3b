"""Saving and loading without pickle: the user's objects stay out, and their model is given back at `load`."""

import math
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor, nn

from ..models.calling import first_weight
from ..models.fingerprint import weights_of
from ..models.network import Network
from ..runtime.generators import isolated
from .archive import read_archive, write_archive
from .checks import Allowance, DocumentCheck, blaming_the_file, damaged
from .given_models import GivenModels
from .migrations import migrated
from .model_check import check_witness, witness
from .reader import Reader
from .schema import NAMES, class_named
from .transformers import dump_transformer, load_transformer, rows_kept
from .writer import Writer, fitted_state

SPARE_VALUES, SPARE_TENSORS = 2**16, 64  # that a part may build besides its saved weights
SPARE_FACTORY_VALUES = 2**24  # and the user's factory, besides four times its saved weights
MOST_COPIES = 16  # of each given model that have no weights in the file
LARGE_INPUT = 2**18  # values in a row, past which the model must show that it takes them


class _FileWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[str] = []  # what the file holds of single training rows

    def foreign(self, value: Any) -> Any:
        raise TypeError(
            f"A {type(value).__name__} is not a number, a string or a class of posthocdir, so it cannot be saved "
            "without pickle. Use pickle or joblib for this estimator."
        )

    def estimator(self, estimator: Any, fitted: bool = True) -> dict:
        if isinstance(estimator, Pipeline):
            return self.pipeline(estimator)
        settings, state = estimator.get_params(deep=False), fitted_state(estimator) if fitted else {}
        if "predictor_" in state:  # the file states the rate that it applies
            settings["false_alarm_rate"] = state["predictor_"].false_alarm_rate
        state.pop("preprocess_", None)  # `load` takes it from the model again
        if "teacher_" in state and type(state["teacher_"]) not in NAMES:
            state["teacher_"] = None
        settings = {name: self.setting(name, value) for name, value in settings.items()}
        return {"estimator": NAMES[type(estimator)], "settings": settings, "state": self.entries(state)}

    def setting(self, name: str, value: Any) -> Any:
        """Users' networks, callables, data and devices are left out."""
        value = value.estimator if isinstance(value, FrozenEstimator) else value
        if isinstance(value, BaseEstimator) and type(value) in NAMES:
            return self.estimator(value, fitted=False)
        if name == "classes" and value is not None:
            return self.encode(np.asarray(value).tolist())
        if isinstance(value, Path):
            return str(value)
        items = value if isinstance(value, list | tuple) else [value]
        plain = all(isinstance(item, bool | int | float | str | np.generic) for item in items)
        return self.encode(value) if plain and name != "device" else None

    def pipeline(self, pipeline: Any) -> dict:
        *front, (last_name, last) = pipeline.steps
        steps = [[name, {"skops": self.encode(dump_transformer(name, step))}] for name, step in front]
        steps.append([last_name, self.encode(last)])
        self.rows += [kept for _, step in front for kept in rows_kept(step)]
        settings = {"verbose": pipeline.verbose, "transform_input": pipeline.transform_input}
        settings |= {"apart_": pipeline.apart_} if getattr(pipeline, "apart_", None) else {}
        return {"pipeline": steps, "settings": self.entries(settings)}

    def entry(self, part: Any) -> dict:
        if kept := part.rows_kept():
            self.rows.append(kept)
        return super().entry(part)

    def add_model(self, entry: dict, network: Network) -> None:
        if network.origin != "given":
            entry["weights"] = self.entries(weights_of(network.model))
        if network.origin != "trained":
            entry["witness"] = self.encode(witness(network))


class _FileReader(Reader):
    def __init__(self, parts: list[dict], tensors: dict[str, Tensor], given: GivenModels, version: int) -> None:
        super().__init__(parts, tensors)
        self.given, self.has_model = given, given.given is not None
        self.version, self.copies_left = version, MOST_COPIES * max(len(given.models), 1)

    def decode(self, node: Any) -> Any:
        match node:
            case {"pipeline": steps, "settings": settings}:
                pipeline = class_named("pipeline")([*map(tuple, self.decode(steps))])
                vars(pipeline).update(self.entries(settings))
                return pipeline
            case {"skops": data}:
                return load_transformer(self.decode(data), may_name_cache=self.version < 3)
            case {"estimator": _, "state": {"predictor_": _}}:
                estimator = super().decode(node)
                if estimator.predictor_.network.signature.preprocessed and self.given.preprocess is not None:
                    estimator.preprocess_ = self.given.preprocess
                return estimator
        return super().decode(node)

    def part(self, cls: type, fields: dict[str, Any], weights: dict[str, Tensor]) -> nn.Module:
        values = sum(weight.numel() for weight in weights.values())
        if not issubclass(cls, Network) or "model" in fields:
            with Allowance(f"a {NAMES[cls]!r}", values + SPARE_VALUES, len(weights) + SPARE_TENSORS):
                return super().part(cls, fields, weights)
        allowance = Allowance("its network (unless this is the wrong model)", 4 * values + SPARE_FACTORY_VALUES)
        with allowance if fields["origin"] == "factory" and not self.given.models else nullcontext():
            fields = {**fields, **self.given.fields_for(fields, weights)}
        self.copies_left -= not weights
        if self.copies_left < 0:
            raise damaged(f"it asks for over {MOST_COPIES} copies of the model")
        try:
            return super().part(cls, fields, {})
        except AttributeError as error:  # a layer to watch is missing
            raise ValueError(f"This is the wrong model: {error}. Pass the architecture that was fitted.") from error


def save_estimator(estimator: BaseEstimator, path: str | Path) -> None:
    writer = _FileWriter()
    with isolated(0):
        document = writer.document(writer.encode(estimator))
    if writer.rows:
        warnings.warn(
            f"This file holds {'; and '.join(dict.fromkeys(writer.rows))}. Training rows may be recovered from it, so "
            "share it only as you would the data.",
            stacklevel=3,
        )
    write_archive(path, document, writer.tensors)


def load_estimator(path: str | Path, model: Any, device: Any = None) -> Any:
    (document, tensors, version), given = read_archive(path), GivenModels(model)
    with blaming_the_file():
        DocumentCheck(document := migrated(document, version), tensors)
        reader = _FileReader(document["parts"], tensors, given, version)
        estimator = reader.decode(document["root"])
    if device is None:
        device = first_weight(given.models[0]).device if given.models else "cpu"
    for part in reader.built.values():
        part.to(device)
        for parameter in part.parameters():
            parameter.requires_grad_(False)
    with blaming_the_file():
        _try_out(reader)
    return estimator


@torch.no_grad()
def _try_out(reader: Reader) -> None:
    """Check each model by its witness. Then answer a made-up row, which fails if a head's tensors do not fit."""
    witnessed, built = [], dict[int, Any](reader.built)
    for position, part in built.items():
        entry = reader.parts[position]
        if isinstance(part, Network) and (expected := reader.decode(entry.get("witness"))) is not None:
            if math.prod(part.input_shape) > LARGE_INPUT:  # NumPy's zeros take no memory until they are written to
                part({"0": torch.from_numpy(np.zeros((1, *part.input_shape), "f4" if part.float_inputs[0] else "i8"))})
            check_witness(part, expected)
            witnessed.append(part)
        elif entry["class"] == "predictor" and part.one_pass and part.network in witnessed:
            network = part.network
            values = torch.arange(math.prod(network.input_shape), device="cpu").view(1, *network.input_shape) ** 2 % 101
            probs = part({"0": values / 101 if network.float_inputs[0] else values % 2})["probs"]  # the witness's first
            if probs.shape[-1] != len(part.classes):
                raise damaged(f"it names {len(part.classes)} classes, and predicts {probs.shape[-1]}")
