"""The model's own softmax."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..adapters.network import Observation
from ..base import UncertaintyEstimator
from ..job import Job
from ..parts import Part
from ..readout import Outputs, Readout
from ..runtime import check_positive
from ..training import fit_temperature
from .heads import categorical


class SoftmaxHead(Part):
    temperature: float

    def forward(self, seen: Observation) -> Outputs:
        return categorical(seen.logits / self.temperature)


def softmax_temperature(logits: Tensor, labels: Tensor) -> float:
    """The T for which softmax(logits / T) best predicts `labels`."""
    return fit_temperature(lambda temperature: (logits / temperature).log_softmax(1), labels)


@dataclass(kw_only=True, eq=False, repr=False)
class Softmax(UncertaintyEstimator):
    """The baseline: probabilities softmax(logits / T), scored by their entropy. It needs no labels.

    Parameters
    ----------
    temperature : float or "fit"
        T. "fit" minimises the negative log-likelihood of labelled ``validation`` rows (Guo et al., 2017), and
        sharpens less than that when they hold few errors.

    Attributes
    ----------
    temperature_ : float
    """

    temperature: float | str = 1.0

    def _keeps(self) -> str:
        return "sample"

    def _check(self, data: Any) -> None:
        super()._check(data)
        if isinstance(self.temperature, str) and self.temperature != "fit":
            raise ValueError(f"temperature={self.temperature!r} is not known. Pass a number above 0, or 'fit'.")
        if self.temperature != "fit":
            check_positive(self.temperature, "temperature")

    def _fit(self, job: Job) -> nn.Module:
        if self.temperature != "fit":
            self.temperature_ = float(self.temperature)
        elif (labels := job.calibration_labels) is not None:
            self.temperature_ = softmax_temperature(job.held_seen.logits, labels)
        else:
            raise ValueError(
                "temperature='fit' needs labelled rows that the model was not trained on. Pass validation=."
            )
        return Readout(network=job.network, head=SoftmaxHead(temperature=self.temperature_))
