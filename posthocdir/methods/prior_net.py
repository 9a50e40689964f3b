"""Prior networks: a sharp Dirichlet on the data, and a flat one on outliers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch, concatenate
from ..data.rows import Rows
from ..dirichlet.losses import kl_divergence
from ..fitting.context import FitContext
from ..fitting.perturbations import swap_tokens
from ..fitting.read import Reader
from ..flow.estimator import DirichletEstimator
from ..models.activations import Activations
from ..models.network import Network
from ..runtime.arguments import check_choice, check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import ConcentrationHead, input_spread

CACHED_OUTLIERS = 2048  # whose features help to start the head


def noisy(network: Network, batch: Batch) -> Batch:
    """Outliers made from a batch: noise as wide as the data on numbers, and tokens swapped between the rows."""
    inputs = {key: x.cpu() for key, x in network.prepare(batch.inputs).items()}
    mask, real = network.padding.key(inputs), network.padding.real(inputs)
    for key, x in inputs.items():
        if key != mask:
            inputs[key] = x + input_spread(x) * torch.randn_like(x) if x.is_floating_point() else swap_tokens(x, real)
    return Batch(inputs, limit=batch.limit)


def _endless(rows: Rows, size: int) -> Iterator[Batch]:
    while True:
        yield from rows.shuffled(size)


@dataclass(kw_only=True, eq=False, repr=False)
class PriorNet(FineTuned, DirichletEstimator):
    """Malinin and Gales (2018, 2019): α = exp(logits), scored by mutual information.

    It minimises a KL divergence to Dir(1 + concentration · onehot(y)) on the data, plus `outlier_weight` times the
    same to Dir(1) on outliers. Both directions use these targets, which are the second paper's. The network is
    fine-tuned, and the level of ln α is a learnt function of the last features.

    Wang and Ji cite the code of Kopetzki et al. (2021), whose network has these targets, defaults to the forward
    divergence, and takes α = exp(logits) with no learnt level. Their outliers are "images with random noise".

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

    def _loss(self, alpha: Tensor, labels: Tensor) -> Tensor:
        """The first rows of `alpha` have these labels, and the rest are outliers."""
        target, inside = torch.ones_like(alpha), len(labels)
        target[:inside] += self.concentration * F.one_hot(labels, alpha.shape[1])
        pair = (alpha, target) if self.divergence == "reverse" else (target, alpha)
        losses = kl_divergence(*pair) / self.concentration  # at the scale of a cross-entropy, for SGD
        return losses[:inside].mean() + self.outlier_weight * losses[inside:].mean()

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        head = ConcentrationHead.around(seen, "epistemic")
        if self.outliers is None:
            outliers = Rows(noisy(network, batch) for batch in context.rows.sample(CACHED_OUTLIERS))
        else:
            outliers = Reader(self).sample(context, self.outliers, labels=False)
        stream = _endless(outliers, self.batch_size)
        cached = Batch(network.eval().observe(outliers.sample(CACHED_OUTLIERS))._replace(layers=()).columns())

        def head_loss(seen: Activations, batch: Batch) -> Tensor:
            picked = cached.take(torch.randint(len(cached), (len(batch),))).to(network.device)
            outside = Activations.from_columns(picked.inputs)
            return self._loss(torch.cat([head.alpha(seen), head.alpha(outside)]), batch.labels)

        def loss(batch: Batch) -> Tensor:
            outside = noisy(network, batch) if self.outliers is None else next(stream)
            parts = [Batch(network.prepare(part.inputs)) for part in (batch, outside)]
            order = torch.arange(len(batch) + len(outside))
            if parts[0].shape == parts[1].shape:  # mixed, or BatchNorm would tell them apart by their batch
                runs = -(-len(order) // (batch.limit or len(order)))
                parts = [concatenate(parts).take(order[run::runs]) for run in range(runs)]
                order = torch.cat([order[run::runs] for run in range(runs)]).argsort()
            return self._loss(torch.cat([head.alpha(network(part.inputs)) for part in parts])[order], batch.labels)

        return Objective(head, head_loss, training_loss=loss, validation_loss=loss)
