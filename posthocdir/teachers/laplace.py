"""The Laplace approximation."""

from dataclasses import dataclass

from torch import nn

from ..job import Job
from ..readout import Readout
from .base import Teacher
from .kronecker import fit_kronecker


@dataclass(kw_only=True, eq=False, repr=False)
class Laplace(Teacher):
    """A Gaussian posterior around the trained weights of the last layer."""

    prior_precision: float | None = None
    n_samples: int = 64

    def _fit(self, job: Job) -> nn.Module:
        head, self.prior_precision_ = fit_kronecker(job.network, job.summary, self.prior_precision, self.n_samples)
        return Readout(network=job.network, head=head)
