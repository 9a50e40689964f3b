"""Single-pass Dirichlet uncertainty for a trained PyTorch classifier."""

from .distiller import DirichletDistiller
from .loading import load
from .models.label_words import LabelWords
from .monitoring.monitor import Monitor
from .monitoring.page import MonitorReport
from .pipeline import Pipeline, make_pipeline
from .reports.compare import compare
from .reports.report import Report
from .results import Explanation, Fidelity, ModelInfo, MonitorStatus, Neighbours, OODScore, Uncertainty
from .students import HeadStudent, NetworkStudent
from .students.protocol import Student
from .teachers import SGHMC, SGLD, SWAG, Ensemble, Laplace, MCDropout
from .teachers.base import Teacher

__all__ = [
    "DirichletDistiller",
    "HeadStudent",
    "NetworkStudent",
    "Ensemble",
    "Explanation",
    "Fidelity",
    "LabelWords",
    "Laplace",
    "MCDropout",
    "ModelInfo",
    "Monitor",
    "MonitorReport",
    "MonitorStatus",
    "Neighbours",
    "OODScore",
    "Pipeline",
    "Report",
    "SGHMC",
    "SGLD",
    "SWAG",
    "Student",
    "Teacher",
    "Uncertainty",
    "compare",
    "load",
    "make_pipeline",
]
