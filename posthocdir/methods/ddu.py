"""Deep Deterministic Uncertainty: a Gaussian mixture over the last features."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..adapters.network import Network, Observation
from ..adapters.summary import Summary
from ..job import Job
from ..parts import Part
from ..readout import Outputs, Readout
from ..runtime import check_positive
from .checks import check_size
from .fine_tuning import FineTuned, Objective
from .heads import categorical
from .mahalanobis import variance_floor, whitening
from .softmax import softmax_temperature


class MixtureHead(Part):
    means: Tensor  # (classes present, features)
    whiteners: Tensor  # (classes present, features, features)
    log_weights: Tensor  # ln q(c), plus the log of the Gaussian's normalising constant
    temperature: float

    def forward(self, seen: Observation) -> Outputs:
        distances = ((seen.features - self.means[:, None]) @ self.whiteners).square().sum(2).T
        outputs = categorical(seen.logits / self.temperature, -(self.log_weights - distances / 2).logsumexp(1))
        return {**outputs, "aleatoric": outputs["total"]}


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

    def _keeps(self) -> str:
        return "rows" if self._trains else "summary"

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_positive(self.ridge, "ridge")

    def _check_network(self, job: Job) -> None:
        shape = (job.network.n_classes, job.network.n_features, job.network.n_features)
        check_size("DDU's covariances", shape, "Use Mahalanobis, which shares one covariance, or KNN.")

    def _objective(self, job: Job, network: Network, seen: Observation, labels: Tensor) -> Objective:
        return Objective(nn.Identity(), lambda seen, batch: F.cross_entropy(seen.logits, batch.labels))

    def _fit(self, job: Job) -> nn.Module:
        if self._trains:
            job = replace(job, network=self._fine_tune(job).network)
        labels = job.calibration_labels
        self.temperature_ = 1.0 if labels is None else softmax_temperature(job.held_seen.logits, labels)
        return Readout(network=job.network, head=self._mixture(job.summary))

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
            temperature=self.temperature_,
        )
