"""What the methods that train share: their settings, and one way to fine-tune a copy of the network under a head."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...base import UncertaintyEstimator
from ...data.batch import Batch
from ...data.rows import Rows
from ...fitting.context import FitContext, Need
from ...fitting.training import Loss, Schedule, mean_loss, train
from ...models.activations import Activations
from ...models.copies import reinitialise
from ...models.headed import NetworkWithHead
from ...models.network import Network
from ...runtime.arguments import check_count, check_positive
from ...runtime.generators import borrowed
from ...tasks.labels import UNLABELLED
from .settings import schedule_of
from .spectral import SpectralBound

HEAD_ROWS = 8192  # whose features are cached to start a head
HEAD_RATE = 3e-2
HEAD_BATCH = 128
PROBE_ROWS = 16
NOTABLE_LOSS = 0.05  # of accuracy


@dataclass
class Objective:
    """A head to train, and what to minimise."""

    head: nn.Module
    loss: Callable[[Activations, Batch], Tensor]  # fits the head to cached features, and picks the best epoch
    training_loss: Loss | None = None  # where a training step is more than `loss` on one run of the network
    validation_loss: Loss | None = None  # likewise, for picking the epoch
    finish: Callable[[], nn.Module] | None = None  # the head to keep, where it is not the one that was trained


class _Trainee(nn.Module):
    """A network and its head. When `steady`, the network trains with dropout off and BatchNorm's statistics fixed."""

    def __init__(self, network: Network, head: nn.Module, steady: bool) -> None:
        super().__init__()
        self.network, self.head, self.steady = network, head, steady

    def train(self, mode: bool = True) -> "_Trainee":
        super().train(mode)
        if self.steady:
            for module in self.network.modules():
                module.training = mode and isinstance(module, nn.RNNBase)  # cuDNN has no backward pass in eval mode
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class FineTuned(UncertaintyEstimator):
    """An estimator that trains a copy of the network. It holds the rows in memory, up to 4 GiB.

    The method's head is first fitted to cached features. Then head and network train together from the model's
    weights, and the epoch with the least loss on the validation rows is kept.

    Parameters
    ----------
    epochs : int or None
        None is 2, or as many as make 600 steps on small data, up to 100.
    learning_rate, batch_size, weight_decay
    optimizer : {"adam", "sgd"}
        AdamW with warm-up, cosine decay and clipping, or SGD with momentum 0.9 at a constant rate.
    head_steps : int
        The steps that fit the head alone.
    from_scratch : bool
        Draw new weights and skip those steps, as the papers do. Dropout and BatchNorm then train as usual.
    spectral_norm : float or None
        A bound on the operator norm of every Linear and convolutional layer under the head.
    """

    epochs: int | None = None
    learning_rate: float = 3e-4
    batch_size: int = 64
    weight_decay: float = 1e-4
    optimizer: str = "adam"
    head_steps: int = 300
    from_scratch: bool = False
    spectral_norm: float | None = None

    def _data_needed(self) -> Need:
        return Need.ALL_ROWS

    def _keeps_weights(self) -> bool:
        return not self.from_scratch

    def _check(self, data: Any) -> None:
        super()._check(data)
        schedule_of(self)
        check_count(self.head_steps, "head_steps", least=0)
        if self.spectral_norm is not None:
            check_positive(self.spectral_norm, "spectral_norm")

    def _objective(self, context: FitContext, network: Network, seen: Activations, labels: Tensor) -> Objective:
        """A new head and its loss, given the network that will train and what it sees in a sample of the rows."""
        raise NotImplementedError

    def _solve(self, context: FitContext) -> nn.Module:
        return self._fine_tune(context)

    @borrowed()  # the user's layers initialise from the global generators
    def _fine_tune(self, context: FitContext) -> NetworkWithHead:
        context = context.only_labelled(type(self).__name__)
        network, bound = context.network.trainable_copy(), None
        if self.from_scratch:
            reinitialise(network.model)
        if self.spectral_norm is not None:
            longest = max(context.rows.groups, key=lambda group: group.nbytes / len(group))
            bound = SpectralBound(
                network,
                self.spectral_norm,
                longest.take(torch.randperm(len(longest))[: longest.size_within(PROBE_ROWS)]),
            )
        sample = list(context.rows.sample(HEAD_ROWS).shuffled(self.batch_size))
        seen = network.train(self.from_scratch).observe(sample)._replace(layers=())
        labels = torch.cat([batch.labels for batch in sample])
        objective = self._objective(context, network, seen, labels)
        objective.head.to(network.device)
        if self.head_steps and not self.from_scratch and list(objective.head.parameters()):
            self._train_head(objective, Rows([Batch(seen.columns(), labels)]))
        self._train_together(context, network, objective, bound)
        return NetworkWithHead(network=network, head=objective.head if objective.finish is None else objective.finish())

    def _train_head(self, objective: Objective, cached: Rows) -> None:
        steps = self.head_steps
        train(
            objective.head,
            lambda batch: objective.loss(Activations.from_columns(batch.inputs), batch),
            cached,
            Schedule(learning_rate=HEAD_RATE, batch_size=HEAD_BATCH, min_epochs=1, min_steps=steps, max_epochs=steps),
            description="Fitting the head",
            verbose=self.verbose,
        )

    def _train_together(
        self, context: FitContext, network: Network, objective: Objective, bound: SpectralBound | None
    ) -> None:
        def loss(batch: Batch) -> Tensor:
            return objective.loss(network(batch.inputs), batch)

        trainee = _Trainee(network, objective.head, steady=not self.from_scratch)
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in trainee.parameters():  # a rescaled weight keeps its relative step
            factor = bound.factors.get(parameter, 1.0) if bound else 1.0
            groups.setdefault(factor**2 if self.optimizer == "sgd" else factor, []).append(parameter)
        train(
            trainee,
            objective.training_loss or loss,
            context.rows,
            schedule_of(self),
            validate=mean_loss(objective.validation_loss or loss, context.held, network.device)
            if context.held.labelled
            else None,
            parameters=[{"params": group, "lr": self.learning_rate * factor} for factor, group in groups.items()],
            after_step=None if bound is None else lambda _: bound.project(),
            description=f"Training {type(self).__name__}",
            verbose=self.verbose,
        )
        if bound is not None:
            bound.project(exact=True)

    def _finish(self, context: FitContext) -> None:
        super()._finish(context)
        if context.held.labelled:
            known = (labels := context.held.labels.numpy()) != UNLABELLED
            before = (context.held_out.activations.logits.argmax(1).numpy() == labels)[known]
            after = (self.predictor_.collected(context.held, ["label"])["label"] == labels)[known]
            noise = math.sqrt((before != after).sum()) / known.sum()
            if before.mean() - after.mean() > NOTABLE_LOSS + 2 * noise:
                warnings.warn(
                    f"{type(self).__name__} is right on {after.mean():.0%} of the held-out rows, and the model on "
                    f"{before.mean():.0%}. Pass more epochs or another learning_rate"
                    f"{'' if self.spectral_norm is None else ', or a larger spectral_norm'}.",
                    stacklevel=3,
                )
