"""Single-pass Dirichlet uncertainty for a trained PyTorch classifier."""

from .loading import load
from .pipeline import Pipeline, make_pipeline
from .results import Explanation, Fidelity, ModelInfo, OODScore, Uncertainty
from .teachers import Ensemble, Laplace

__all__ = [
    "Ensemble",
    "Explanation",
    "Fidelity",
    "Laplace",
    "ModelInfo",
    "OODScore",
    "Pipeline",
    "Uncertainty",
    "load",
    "make_pipeline",
]
