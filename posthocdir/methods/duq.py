"""Deterministic uncertainty quantification: one RBF kernel per class."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batch import Batch
from ..fitting.context import FitContext
from ..fitting.statistics import class_means
from ..models.activations import Activations
from ..models.calling import without_cudnn
from ..models.headed import Outputs
from ..models.network import Network
from ..runtime.arguments import check_count, check_fraction, check_positive
from .shared.fine_tuning import FineTuned, Objective
from .shared.heads import CentredHead, FeatureScale, categorical, count_single, input_spread
from .shared.settings import check_size


class KernelHead(CentredHead):
    scale: FeatureScale
    weight: nn.Parameter  # (classes, features, embedding)
    centroids: Tensor  # (classes, features)
    offsets: Tensor  # (classes,), 0, or infinity for a class with no rows

    def distances(self, seen: Activations) -> Tensor:
        """−ln K_c, shaped (rows, classes)."""
        embedded = self.scale(seen.features) @ self.weight - self.centroids[:, None] @ self.weight
        return embedded.square().mean(2).T / 2 + self.offsets

    @torch.no_grad()
    def follow(self, seen: Activations, labels: Tensor, momentum: float) -> None:
        """Move the centroids of the classes in a batch toward their rows."""
        moved = self.centroids.lerp(class_means(self.scale(seen.features), labels, len(self.weight)), 1 - momentum)
        self.centroids[labels] = moved[labels]

    def forward(self, seen: Activations) -> Outputs:
        distances = self.distances(seen)
        return categorical(-distances, distances.amin(1))


def kernel_loss(distances: Tensor, labels: Tensor) -> Tensor:
    """The binary cross-entropy of exp(−distances) against one-hot labels, averaged over classes and rows."""
    others = -(-(-distances.clamp_min(1e-12)).expm1()).log()
    return torch.where(F.one_hot(labels, distances.shape[1]).bool(), distances, others).mean()


def gradient_penalty(values: Tensor, sources: list[Tensor]) -> Tensor:
    """The mean of (‖∇ value‖ − 1)², with each source measured in its own standard deviations."""
    gradients = torch.autograd.grad(values.sum(), sources, create_graph=True, materialize_grads=True)
    scaled = [(g * input_spread(x)).reshape(len(values), -1) for g, x in zip(gradients, sources, strict=True)]
    return (torch.cat(scaled, 1).norm(dim=1) - 1).square().mean()


def _embeddings(network: Network) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


@contextmanager
def _twice_differentiable(network: Network, sources: list[Tensor]) -> Iterator[None]:
    """Avoid the fused kernels that have no second derivative, and add the outputs of embeddings to `sources`."""

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        sources.append(output)
        return output.clone()

    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            stack.enter_context(without_cudnn())
        for module in _embeddings(network):
            stack.enter_context(module.register_forward_hook(keep))
        yield


@dataclass(kw_only=True, eq=False, repr=False)
class DUQ(FineTuned):
    """van Amersfoort et al. (2020): K_c = exp(−‖W_c (φ − m_c)‖² / 2n) on the last features φ.

    It minimises the mean binary cross-entropy of the K_c, plus gradient_penalty · (‖∇ₓ Σ_c K_c‖ − 1)². The score is
    −ln max K_c, and the probabilities are the kernels divided by their sum.

    The centroids m_c are moving averages of the features, not of W_c φ, so they do not lag behind W_c. The paper's
    length scale is part of W_c. The gradient is taken in standard deviations of the input, as if it had been
    normalised, and at the embeddings of token inputs. classes × features × n may be at most 2²⁷.

    Parameters
    ----------
    gradient_penalty : float
        Wang and Ji's value. It makes a step two to three times as slow; 0 turns it off.
    embedding_dim : int
        n.
    momentum : float
        Of the centroids.
    """

    gradient_penalty: float = 0.5
    embedding_dim: int = 64
    momentum: float = 0.99

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_positive(self.gradient_penalty, "gradient_penalty", zero=True)
        check_count(self.embedding_dim, "embedding_dim")
        check_fraction(self.momentum, "momentum")

    def _check_network(self, network: Network) -> None:
        shape = (network.n_classes, network.n_features, self.embedding_dim)
        check_size("DUQ's class weights", shape, "Pass a smaller embedding_dim.")
        if self.gradient_penalty and not any(network.float_inputs) and not _embeddings(network):
            raise ValueError(
                "DUQ's gradient penalty needs floating-point inputs or an nn.Embedding, and the model has neither. "
                "Pass gradient_penalty=0."
            )

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        scale = FeatureScale.of(seen.features)
        absent = context.rows.labels.bincount(minlength=network.n_classes) == 0
        head = KernelHead(
            scale=scale,
            weight=nn.Parameter(torch.randn(network.n_classes, network.n_features, self.embedding_dim)),
            centroids=class_means(scale(seen.features), labels, network.n_classes),
            offsets=torch.where(absent, torch.inf, 0.0),
            single_rows=count_single(context.rows.labels),
        )

        def loss(seen: Activations, batch: Batch) -> Tensor:
            return kernel_loss(head.distances(seen).clamp_max(1e6), batch.labels)

        def training_loss(batch: Batch) -> Tensor:
            inputs = network.prepare(batch.inputs)
            sources = [x.requires_grad_() for x in inputs.values() if x.is_floating_point() and self.gradient_penalty]
            with _twice_differentiable(network, sources):
                seen = network(inputs)
            head.follow(seen, batch.labels, self.momentum)
            distances = head.distances(seen)
            value = kernel_loss(distances, batch.labels)
            if not self.gradient_penalty:
                return value
            sources = [x for x in sources if x.ndim and len(x) == len(batch)] or [seen.features]
            return value + self.gradient_penalty * gradient_penalty((-distances).exp().sum(1), sources)

        return Objective(head, loss, training_loss)
