"""What a pickle carries: the same versioned document as a file, with the user's own objects attached."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from torch import nn

from ..models.copies import private_copy
from ..models.taps import remove_taps
from .migrations import migrated
from .reader import Reader
from .schema import FORMAT_VERSION, NAMES
from .writer import Writer

VERSION_KEY = "posthocdir_format"
SCALARS = (type(None), bool, int, float, str)


class PickleWriter(Writer):
    """Whatever would not come back exactly from JSON is attached as it is."""

    version = FORMAT_VERSION

    def __init__(self) -> None:
        super().__init__()
        self.objects: list[Any] = []
        self.attached: set[int] = set()

    def pack(self, root: Any) -> dict[str, Any]:
        document = self.document(root)
        return {VERSION_KEY: self.version, "document": document, "tensors": self.tensors, "objects": self.objects}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            exact = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biufU"
        elif isinstance(value, Mapping):
            exact = type(value) is dict and all(type(key) is str for key in value)
        elif isinstance(value, (np.generic, list, tuple, *SCALARS)):
            exact = type(value) in (list, tuple, *SCALARS)
        else:
            exact = id(value) not in self.attached
        return super().encode(value) if exact else self.foreign(value)

    def foreign(self, value: Any) -> dict:
        if isinstance(value, FrozenEstimator):  # it pickles its estimator, which `teacher_` must not repeat
            self.attached.add(id(value.estimator))
        self.objects.append(value)
        return {"object": len(self.objects) - 1}

    def estimator(self, estimator: BaseEstimator, attributes: dict[str, Any] | None = None) -> dict:
        """A subclass of the user's goes under the name of the class that it extends."""
        self.attached.add(id(estimator))  # a reference back to it is left to pickle, which handles cycles
        attributes = vars(estimator) if attributes is None else attributes
        names = estimator._get_param_names()
        settings = {name: self.setting(value) for name, value in attributes.items() if name in names}
        state = {name: value for name, value in attributes.items() if name not in (*names, "_memory")}
        name = next((NAMES[cls] for cls in type(estimator).__mro__ if cls in NAMES), None)
        return {"estimator": name, "settings": settings, "state": self.entries(state)}

    def setting(self, value: Any) -> Any:
        items = value if type(value) in (list, tuple) else [value]
        plain = all(type(item) in SCALARS for item in items)
        ours = isinstance(value, BaseEstimator) and type(value) in NAMES
        return self.encode(value) if plain or ours else self.foreign(value)

    def add_model(self, entry: dict, network: Any) -> None:
        model = private_copy(network.model, share_weights=True)
        remove_taps(model)
        entry["fields"]["model"] = self.foreign(model)


def pack(value: BaseEstimator | nn.Module) -> dict[str, Any]:
    writer = PickleWriter()
    return writer.pack(writer.estimator(value) if isinstance(value, BaseEstimator) else writer.encode(value))


def reader_of(packed: dict[str, Any]) -> tuple[Reader, Any]:
    """A reader of the document, brought up to date, and its root."""
    document = migrated(packed["document"], packed[VERSION_KEY])
    return Reader(document["parts"], packed["tensors"], packed["objects"]), document["root"]


def attributes_of(reader: Reader, root: dict) -> dict[str, Any]:
    return {**reader.entries(root["settings"]), **reader.state(root["state"])}
