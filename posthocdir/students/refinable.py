"""Estimators that predict a Dirichlet."""

from dataclasses import dataclass

from ..base import UncertaintyEstimator


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletEstimator(UncertaintyEstimator):
    """An estimator whose `_fit` returns a `Readout` that gives "alpha"."""
