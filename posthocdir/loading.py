"""Opening saved estimators."""

from pathlib import Path
from typing import Any

from . import methods, monitoring, students, teachers
from .data.signature import Signature
from .distiller import DirichletDistiller
from .fitting.reference import Reference
from .fitting.reweighting import VectorScaling
from .fitting.risk import RiskModel
from .fitting.row_score import RowScore
from .fitting.sketch import Sketch
from .flow.head import FlowHead
from .flow.simplex_flow import SimplexFlow
from .inference.correction import Cloud, Correction, Kernel, Scale, Source, Taught
from .inference.export import UncertaintyModule
from .inference.predictor import Predictor
from .models.built_in import Precomputed, TableNetwork
from .models.headed import NetworkWithHead
from .models.network import Network
from .pipeline import Pipeline
from .runtime.generators import isolated
from .storage import legacy
from .storage.files import load_estimator
from .storage.legacy.pickles import restore_old_paths
from .storage.schema import register

SAVED: dict[str, type] = {  # by their names in files, which never change
    "dirichlet-distiller": DirichletDistiller,
    "flow-head": FlowHead,
    "network": Network,
    "network-with-head": NetworkWithHead,
    "pipeline": Pipeline,
    "precomputed": Precomputed,
    "predictor": Predictor,
    "reference": Reference,
    "risk-model": RiskModel,
    "signature": Signature,
    "simplex-flow": SimplexFlow,
    "sketch": Sketch,
    "table-network": TableNetwork,
    "task/row-score": RowScore,
    "uncertainty-module": UncertaintyModule,
    "update/cloud": Cloud,
    "update/correction": Correction,
    "update/kernel": Kernel,
    "update/scale": Scale,
    "update/source": Source,
    "update/taught": Taught,
    "vector-scaling": VectorScaling,
}
register(SAVED, students.SAVED, teachers.SAVED, methods.SAVED, monitoring.SAVED, legacy.SAVED)
restore_old_paths()


def load(path: str | Path, model: Any = None, *, device: Any = None) -> Any:
    """Return the estimator, `Pipeline` or `Monitor` in a file written by `save`. No code from the file runs.

    Parameters
    ----------
    model : Module, factory, list or None
        The model that was fitted. The built-in MLP needs none. For
        ``Ensemble(members=...)`` pass a list of the model and the members; a distiller predicts without them. A
        monitor loaded without its model takes an `Uncertainty` only.
    device : str, torch.device or None
        Where to run. None is the model's device. The model itself stays where it is.

    Returns
    -------
    estimator
        Fitted, and of the class that was saved.

    Raises
    ------
    ValueError
        If the file is truncated, altered or of a newer format, or if `model` is the wrong one.
    """
    with isolated(0):
        return load_estimator(path, model, device)
