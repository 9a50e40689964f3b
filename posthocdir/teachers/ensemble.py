"""Deep ensembles."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..adapters.models import fingerprint, private_copy, unwrap
from ..job import Job
from .base import Members, Teacher


@dataclass(kw_only=True, eq=False, repr=False)
class Ensemble(Teacher):
    """Several networks trained from different starts."""

    members: Any = None

    def _keeps(self) -> str:
        return "sample"

    def _fit(self, job: Job) -> nn.Module:
        models = [private_copy(unwrap(member)) for member in self.members]
        return Members(networks=[job.network.around(model, fingerprint=fingerprint(model)) for model in models])
