"""Distance to the nearest class mean, under one shared covariance."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..base import UncertaintyEstimator
from ..fitting.context import FitContext, Need
from ..fitting.statistics import variance_floor, whitening
from ..fitting.summary import Summary, check_width
from ..models.activations import Activations
from ..models.headed import NetworkWithHead
from ..models.network import Network
from ..runtime.arguments import check_positive
from .shared.heads import CentredHead, DistanceHead, squared_distances


class MahalanobisHead(DistanceHead, CentredHead):
    normalize: bool
    origin: Tensor
    whitener: Tensor  # (features, features)
    centres: Tensor  # (classes present, features), whitened

    def coordinates(self, seen: Activations) -> Tensor:
        features = F.normalize(seen.features, dim=1) if self.normalize else seen.features
        return (features - self.origin) @ self.whitener

    def distance(self, seen: Activations) -> Tensor:
        white = self.coordinates(seen)
        nearest = self.centres[squared_distances(white, self.centres).argmin(1)]
        return (white - nearest).square().sum(1)


def _normalised(context: FitContext) -> Summary:
    """The statistics of the sampled rows' features at unit length."""
    summary, seen = Summary(context.network), context.summary.sample
    summary.add(seen._replace(features=F.normalize(seen.features, dim=1), layers=()), context.summary.sample_classes)
    return summary


@dataclass(kw_only=True, eq=False, repr=False)
class Mahalanobis(UncertaintyEstimator):
    """The score of Lee et al. (2018): min over classes of (φ − μ_c)ᵀ Σ⁻¹ (φ − μ_c), on the last features φ.

    The means and the shared covariance are maximum-likelihood estimates. Rows without labels count for their
    predicted class. Probabilities are the model's own. The paper's input perturbation and its
    regression over several layers are left out, as both are tuned on outliers.

    Parameters
    ----------
    normalize : bool
        Scale φ to unit length first, as `KNN` does, so that long features do not pass for unfamiliar ones. The
        estimates then use at most 20,000 rows. False is the paper's score, from all rows.
    ridge : float
        Added to the diagonal of Σ, as a share of its mean, so that dead features give finite scores. Below 0.1 it
        barely changes the ranking. Where classes differ in shape the shared Σ is the limit, and `DDU` does better.
    """

    normalize: bool = True
    ridge: float = 1e-6

    _takes_tasks = True

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_positive(self.ridge, "ridge")

    def _data_needed(self) -> Need:
        return Need.SQUARES

    def _check_network(self, network: Network) -> None:
        check_width(network)

    def _solve(self, context: FitContext) -> nn.Module:
        summary = _normalised(context) if self.normalize else context.summary
        covariance, means = summary.within_covariance, summary.class_means[summary.class_counts > 0]
        whitener, _ = whitening(covariance, variance_floor(covariance, self.ridge))
        origin = means.mean(0).float()
        head = MahalanobisHead(
            normalize=bool(self.normalize),
            origin=origin,
            whitener=whitener.float(),
            centres=((means - origin) @ whitener).float(),
            single_rows=int((summary.class_counts == 1).sum()),
        )
        return NetworkWithHead(network=context.network, head=head)
