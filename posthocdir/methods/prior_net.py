"""Prior networks: a sharp Dirichlet on the data, and a flat one on outliers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..adapters.network import Network, Observation
from ..adapters.rows import Batch, Rows, concatenate
from ..dirichlet.losses import kl_divergence
from ..job import Job, Reader
from ..runtime import check_choice
from ..students.refinable import DirichletEstimator
from .checks import check_positive
from .fine_tuning import FineTuned, Objective
from .heads import ConcentrationHead, input_spread


def noisy(network: Network, batch: Batch) -> Batch:
    """Outliers made from a batch: noise as wide as the data on numbers, and tokens swapped between the rows."""
    inputs = network.prepare(batch.inputs)
    for key, x in inputs.items():
        if network.mask is not None and key == network.mask[0]:
            continue
        if x.is_floating_point():
            inputs[key] = x + input_spread(x) * torch.randn_like(x)
        else:
            inputs[key] = x.gather(0, torch.randint(len(x), x.shape, device=x.device))
    return Batch(inputs)


def _endless(rows: Rows, size: int) -> Iterator[Batch]:
    while True:
        yield from rows.shuffled(size)


@dataclass(kw_only=True, eq=False, repr=False)
class PriorNet(FineTuned, DirichletEstimator):
    """Malinin and Gales (2018, 2019): α = exp(logits), scored by mutual information.

    It minimises a KL divergence to Dir(1 + concentration · onehot(y)) on the data, plus `outlier_weight` times the
    same to Dir(1) on outliers. Both directions use these targets, which are the second paper's. The network is
    fine-tuned, and the level of ln α is a learnt function of the last features.

    Parameters
    ----------
    divergence : {"reverse", "forward"}
        KL(model ‖ target), of 2019, or KL(target ‖ model), of 2018. Where classes overlap, the second lowers the
        precision, and so takes noisy labels for unfamiliar inputs.
    outliers : data or None
        Inputs in any form that `fit` takes, of which at most 8,192 are used. None makes them from each batch, by
        adding Gaussian noise as wide as the data, and by swapping integer inputs between rows.
    concentration : float
    outlier_weight : float
    """

    divergence: str = "reverse"
    outliers: Any = None
    concentration: float = 100.0
    outlier_weight: float = 1.0

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_choice(self.divergence, "divergence", ("reverse", "forward"))
        check_positive(self.concentration, "concentration")
        check_positive(self.outlier_weight, "outlier_weight", zero=True)

    def _divergence(self, alpha: Tensor, labels: Tensor | None) -> Tensor:
        """The mean loss of rows with these labels, or of outliers."""
        target = torch.ones_like(alpha)
        if labels is not None:
            target += self.concentration * F.one_hot(labels, alpha.shape[1])
        return (kl_divergence(alpha, target) if self.divergence == "reverse" else kl_divergence(target, alpha)).mean()

    def _objective(self, job: Job, network: Network, seen: Observation, labels: Tensor) -> Objective:
        head, given = ConcentrationHead.around(seen, "epistemic"), None
        if self.outliers is not None:
            rows = Reader(self).sample(job, self._table_checked(self.outliers), labels=False)
            given = _endless(rows, self.batch_size)

        def training_loss(batch: Batch) -> Tensor:
            outside = noisy(network, batch) if given is None else next(given)
            parts = [Batch(network.prepare(part.inputs)) for part in (batch, outside)]
            if parts[0].shape == parts[1].shape:  # in one run, or BatchNorm would tell them apart by their batch
                parts = [concatenate(parts)]
            alpha = torch.cat([head.alpha(network(part.inputs)) for part in parts])
            inside = self._divergence(alpha[: len(batch)], batch.labels)
            return inside + self.outlier_weight * self._divergence(alpha[len(batch) :], None)

        return Objective(head, lambda seen, batch: self._divergence(head.alpha(seen), batch.labels), training_loss)
