"""The model's own softmax."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..base import UncertaintyEstimator
from ..fitting.context import FitContext, HeldOut, Need
from ..fitting.temperature import softmax_temperature
from ..inference.reading import predictor_of
from ..models.headed import NetworkWithHead, Outputs, PositionHead
from ..runtime.arguments import check_positive
from ..tasks.likelihoods import Categorical
from .shared.heads import categorical


class SoftmaxHead(PositionHead):
    temperature: float
    fits_temperature: bool = False

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        outputs = categorical(likelihood.choices(logits) / self.temperature)
        return outputs | {"score": likelihood.per_position(outputs["total"])}

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "SoftmaxHead":
        if not self.fits_temperature:
            return self
        if held_out.calibration_labels is None:
            raise ValueError(
                "temperature='fit' needs labelled rows that the model was not trained on. Pass validation=."
            )
        choices = held_out.network.task.likelihood.choices(held_out.activations.logits, -1).flatten(0, -2)
        return self.replaced(temperature=softmax_temperature(choices, held_out.calibration_labels.flatten()))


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

    _takes_tasks = True

    @property
    def temperature_(self) -> float:
        """The temperature of the probabilities."""
        head: Any = predictor_of(self).head
        return head.temperature

    def _data_needed(self) -> Need:
        return Need.SAMPLE

    def _check(self, data: Any) -> None:
        super()._check(data)
        if isinstance(self.temperature, str) and self.temperature != "fit":
            raise ValueError(f"temperature={self.temperature!r} is not known. Pass a number above 0, or 'fit'.")
        if self.temperature != "fit":
            check_positive(self.temperature, "temperature")

    def _solve(self, context: FitContext) -> nn.Module:
        fits = self.temperature == "fit"
        head = SoftmaxHead(temperature=1.0 if fits else float(self.temperature), fits_temperature=fits)
        return NetworkWithHead(network=context.network, head=head)
