"""Deep Deterministic Uncertainty: a Gaussian mixture over the last features."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..fitting.context import FitContext, HeldOut, Need
from ..fitting.statistics import variance_floor, whitening
from ..fitting.summary import Summary
from ..fitting.temperature import softmax_temperature
from ..inference.reading import predictor_of
from ..models.activations import Activations
from ..models.headed import NetworkWithHead, Outputs
from ..models.network import Network
from ..runtime.arguments import check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import CentredHead, categorical
from .shared.settings import check_size


class MixtureHead(CentredHead):
    means: Tensor  # (classes present, features)
    whiteners: Tensor  # (classes present, features, features)
    log_weights: Tensor  # ln q(c), plus the log of the Gaussian's normalising constant
    temperature: float

    def forward(self, seen: Activations) -> Outputs:
        distances = ((seen.features - self.means[:, None]) @ self.whiteners).square().sum(2).T
        outputs = categorical(seen.logits / self.temperature, -(self.log_weights - distances / 2).logsumexp(1))
        return {**outputs, "aleatoric": outputs["total"]}

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "MixtureHead":
        return self.replaced(temperature=softmax_temperature(held_out.activations.logits, held_out.calibration_labels))


@dataclass(kw_only=True, eq=False, repr=False)
class DDU(FineTuned):
    """Mukhoti et al. (2023): the score is −ln Σ_c q(φ | c) q(c), with one full-covariance Gaussian per class.

    q(c) is the class's frequency. ``aleatoric`` is the entropy of the softmax, whose temperature is fitted on
    labelled validation rows. The density is not a share of that entropy, so ``epistemic`` is None.

    By default the network is left as it is and no labels are needed. With `spectral_norm` (the paper takes 3) a copy
    is first fine-tuned under that bound, by cross-entropy. The paper's changes of architecture are not made.

    The paper adds the least jitter that makes each covariance invertible. Here each class also counts one row's worth
    of the pooled covariance, so that a class of any size has a density. The Gaussians are fitted on at most 20,000
    rows, and classes × features² may be at most 2²⁷.

    Parameters
    ----------
    ridge : float
        Added to the diagonal of each covariance, as a share of the mean pooled variance.

    Attributes
    ----------
    temperature_ : float
    """

    ridge: float = 1e-3

    @property
    def _trains(self) -> bool:
        return self.spectral_norm is not None or self.from_scratch

    @property
    def temperature_(self) -> float:
        """The temperature of the probabilities."""
        head: Any = predictor_of(self).method.head
        return head.temperature

    def _data_needed(self) -> Need:
        return Need.ALL_ROWS if self._trains else Need.SQUARES

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_positive(self.ridge, "ridge")

    def _check_network(self, network: Network) -> None:
        shape = (network.n_classes, network.n_features, network.n_features)
        check_size("DDU's covariances", shape, "Use Mahalanobis, which shares one covariance, or KNN.")

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        return Objective(nn.Identity(), lambda seen, batch: F.cross_entropy(seen.logits, batch.labels))

    def _solve(self, context: FitContext) -> nn.Module:
        if self._trains:
            context = context.seen_by(self._fine_tune(context).network)
        return NetworkWithHead(network=context.network, head=self._mixture(context.summary))

    def _mixture(self, summary: Summary) -> MixtureHead:
        pooled, means = summary.within_covariance, summary.class_means
        floor, width = variance_floor(pooled, self.ridge), len(pooled)
        present = summary.class_counts.nonzero()[:, 0]
        log_weights = (summary.class_counts[present] / summary.count).log() - width * math.log(2 * math.pi) / 2
        whiteners = torch.empty(len(present), width, width)
        for position, label in enumerate(present):
            rows = summary.sample.features[summary.sample_classes == label] - means[label]
            whiteners[position], log_determinant = whitening((rows.T @ rows + pooled) / (len(rows) + 1), floor)
            log_weights[position] -= log_determinant / 2
        return MixtureHead(
            means=means[present].float(),
            whiteners=whiteners,
            log_weights=log_weights.float(),
            temperature=1.0,
            single_rows=int((summary.class_counts == 1).sum()),
        )
