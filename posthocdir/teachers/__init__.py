"""Posteriors over networks."""

from ..inference.sampling import Members
from .base import Teacher
from .dropout import MCDropout, Thinned
from .ensemble import Ensemble
from .laplace.estimator import Laplace
from .laplace.kronecker import KroneckerHead
from .laplace.linearised import Linearised
from .last_layer import LinearDraws
from .mcmc.samplers import SGHMC, SGLD
from .swag import SWAG

__all__ = ["SGHMC", "SGLD", "SWAG", "Ensemble", "Laplace", "MCDropout", "Teacher"]

SAVED: dict[str, type] = {  # by their names in files, which never change
    "ensemble": Ensemble,
    "kronecker-head": KroneckerHead,
    "laplace": Laplace,
    "linear-draws": LinearDraws,
    "linearised": Linearised,
    "mc-dropout": MCDropout,
    "members": Members,
    "sghmc": SGHMC,
    "sgld": SGLD,
    "swag": SWAG,
    "thinned": Thinned,
}
