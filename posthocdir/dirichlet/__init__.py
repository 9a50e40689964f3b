"""The Dirichlet distribution, as plain functions on tensors whose last axis is the classes."""

from .losses import kl_divergence, negative_log_likelihood
from .measures import aleatoric_uncertainty, differential_entropy, epistemic_uncertainty, total_uncertainty

__all__ = [
    "aleatoric_uncertainty",
    "differential_entropy",
    "epistemic_uncertainty",
    "kl_divergence",
    "negative_log_likelihood",
    "total_uncertainty",
]
