"""Pickles of the first release, which name classes by their old paths and hold attributes as they were then.

Pickle rebuilds each old part as a mere bag of attributes. The estimator that holds them writes the format 1 document
that `save` would have written, which then takes the same migrations as a file.
"""

import importlib
import math
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from sklearn.base import BaseEstimator
from torch import nn

from ...models.copies import private_copy
from ..packing import PickleWriter, attributes_of, reader_of
from ..writer import own_weights
from .format_1 import ESTIMATORS
from .reports import REPORT_PARTS, ReportPart

# An old module, and either the module that now has its classes and functions, or the parts that it had
MOVED: dict[str, str | tuple[str, ...]] = {
    "adapters": (),
    "adapters.batches": ("Signature",),
    "adapters.models": ("TableNetwork",),
    "adapters.network": ("Network",),
    "adapters.taps": ("Tap",),
    "dirichlet.flow": ("SimplexFlow", "_Conditioner"),
    "evaluation.columns": "evaluation.shifts.columns",
    "evaluation.corruptions": "evaluation.shifts.corruptions",
    "evaluation.report": "reports.report",
    "evaluation.shifts": "evaluation.shifts.catalogue",
    "export": "inference.export",
    "methods.ddu": ("MixtureHead",),
    "methods.due": ("InducingHead",),
    "methods.duq": ("KernelHead",),
    "methods.heads": ("ConcentrationHead", "FeatureScale"),
    "methods.knn": ("NeighbourHead",),
    "methods.mahalanobis": ("MahalanobisHead",),
    "methods.post_net": ("DensityHead",),
    "methods.radial": ("RadialFlow",),
    "methods.refined_laplace": ("WeightSamples",),
    "methods.sngp": ("FourierHead",),
    "methods.softmax": ("SoftmaxHead",),
    "readout": ("Readout",),
    "reports.places": (),
    "students.dirichlet_head": ("DirichletHead",),
    "students.discount": ("Discount",),
    "students.flow": ("FlowHead",),
    "students.head": ("EvidenceNetwork",),
    "students.network": ("ExponentialHead",),
    "students.support": ("Support",),
    "teachers.base": ("Members",),
    "teachers.dropout": ("Thinned",),
    "teachers.kronecker": ("KroneckerHead",),
    "teachers.laplace": "teachers.laplace.estimator",
    "teachers.last_layer": ("LinearDraws",),
    "teachers.linearised": ("Linearised",),
    "teachers.mcmc": "teachers.mcmc.samplers",
}
BAGS: dict[type, str] = {}  # what pickle finds under each old part's path, and that part's name
RELEASED_NAMES = {new: old for old, new in ESTIMATORS.items()}


def _module(name: str) -> ModuleType:
    name = f"posthocdir.{name}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))


def restore_old_paths() -> None:
    """Let plain `pickle.load` find every old name. A path that is still in use keeps what it has."""
    for old, new in MOVED.items():
        names = vars(_module(old))
        if isinstance(new, str):
            home = importlib.import_module(f"posthocdir.{new}")
            for name, value in vars(home).items():
                if getattr(value, "__module__", None) == home.__name__:
                    names.setdefault(name, value)
        else:
            for name in new:
                BAGS[names.setdefault(name, type(name, (nn.Module,), {"__module__": f"posthocdir.{old}"}))] = name
    for old, parts in REPORT_PARTS.items():
        vars(_module(old)).update(dict.fromkeys(parts, ReportPart))
    vars(_module("reports.places.report"))["TaskReport"] = _module("reports.report").Report


class _ReleasedWriter(PickleWriter):
    version = 1

    def encode(self, value: Any) -> Any:
        if isinstance(value, BaseEstimator):  # an inner one, which pickle has already brought up to date
            return self.foreign(value)
        if type(value) not in BAGS:
            return super().encode(value)
        return self.foreign(vars(value)["built"]) if "built" in vars(value) else self.part(value)

    def entry(self, part: Any) -> dict:
        held = {**vars(part), **part._buffers, **part._parameters, **part._modules}
        fields = {name: held[name] for name in held["field_names"]}
        fields = {name: list(value) if isinstance(value, nn.ModuleList) else value for name, value in fields.items()}
        weights = self.entries(own_weights(part, fields))
        if BAGS[type(part)] == "Network" and type(fields["model"]) not in BAGS:
            for module in fields["model"].modules():
                for key in [key for key, hook in module._forward_hooks.items() if type(hook) in BAGS]:
                    del module._forward_hooks[key]
            fields["model"] = private_copy(fields["model"], share_weights=True)
        return {"class": BAGS[type(part)], "fields": self.entries(fields), "weights": weights}

    def read(self, root: dict) -> dict[str, Any]:
        reader, root = reader_of(self.pack(root))
        attributes = attributes_of(reader, root)
        for part, position in self.positions.items():
            if BAGS[type(part)] == "Network":  # a teacher is unpickled first, and its distiller shares its network
                vars(part)["built"] = reader.built[position]
        return attributes


def released_attributes(estimator: BaseEstimator, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that `estimator` takes, from those in its old pickle."""
    writer = _ReleasedWriter()
    root = writer.estimator(estimator, {name: value for name, value in state.items() if name != "_sklearn_version"})
    return writer.read({**root, "estimator": RELEASED_NAMES.get(root["estimator"])})


def released_predictor(state: dict[str, Any]) -> Any:
    """The predictor behind an old pickle of `to_module()`, which did not record its false alarm rate."""
    method, writer = state["_modules"]["module"], _ReleasedWriter()
    fitted = {
        "network_": next(part for part in method.modules() if BAGS.get(type(part)) == "Network"),
        "module_": method,
        "classes_": state["_buffers"]["classes"].numpy(force=True),
        "threshold_": state["threshold"],
    }
    root = {"estimator": None, "settings": {"false_alarm_rate": math.nan}, "state": writer.entries(fitted)}
    return writer.read(root)["predictor_"]
