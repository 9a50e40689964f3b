"""Single-pass Dirichlet uncertainty for a trained PyTorch classifier."""

from .distiller import DirichletDistiller
from .evaluation.report import Report
from .loading import load
from .pipeline import Pipeline, make_pipeline
from .reporting import compare
from .results import Explanation, Fidelity, ModelInfo, OODScore, Uncertainty
from .students import HeadStudent, NetworkStudent
from .teachers import SGHMC, SGLD, SWAG, Ensemble, Laplace, MCDropout

__all__ = [
    "DirichletDistiller",
    "HeadStudent",
    "NetworkStudent",
    "Ensemble",
    "Explanation",
    "Fidelity",
    "Laplace",
    "MCDropout",
    "ModelInfo",
    "OODScore",
    "Pipeline",
    "Report",
    "SGHMC",
    "SGLD",
    "SWAG",
    "Uncertainty",
    "compare",
    "load",
    "make_pipeline",
]
