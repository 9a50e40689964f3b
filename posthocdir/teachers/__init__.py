"""Posteriors over networks."""

from .base import Members
from .dropout import MCDropout, Thinned
from .ensemble import Ensemble
from .kronecker import KroneckerHead
from .laplace import Laplace
from .last_layer import LinearDraws
from .linearised import Linearised
from .mcmc import SGHMC, SGLD
from .swag import SWAG

__all__ = ["SGHMC", "SGLD", "SWAG", "Ensemble", "Laplace", "MCDropout"]

SAVED: tuple[type, ...] = (
    *(SGHMC, SGLD, SWAG, Ensemble, Laplace, MCDropout),
    *(KroneckerHead, LinearDraws, Linearised, Members, Thinned),
)
