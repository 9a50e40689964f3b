"""Posteriors over networks."""

from .base import Members
from .ensemble import Ensemble
from .kronecker import KroneckerHead
from .laplace import Laplace

__all__ = ["Ensemble", "Laplace"]

SAVED: tuple[type, ...] = (Ensemble, KroneckerHead, Laplace, Members)
