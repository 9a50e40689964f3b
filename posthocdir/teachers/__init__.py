"""Posteriors over networks."""

from .base import Members
from .ensemble import Ensemble
from .kronecker import KroneckerHead
from .laplace import Laplace
from .last_layer import LinearDraws
from .linearised import Linearised

__all__ = ["Ensemble", "Laplace"]

SAVED: tuple[type, ...] = (Ensemble, KroneckerHead, Laplace, LinearDraws, Linearised, Members)
