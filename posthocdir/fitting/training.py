"""The one training loop."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..data.rows import Rows
from ..models.network import Network
from ..runtime.arguments import check_choice, check_count
from ..runtime.generators import borrowed
from ..runtime.progress import Verbose, progress
from ..tasks.labels import UNLABELLED
from .optimisers import AdamW, Muon, inner_matrices

AVERAGED_SHARE = 0.05
Loss = Callable[[Batch], Tensor]


class Shuffleable(Protocol):
    def batches_per_epoch(self, size: int) -> int: ...

    def shuffled(self, size: int) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Schedule:
    """How to train.

    "adam" is AdamW with a short warm-up, cosine decay and clipped gradients. "sgd" has momentum 0.9 and a constant
    rate. With `epochs` None, small data gets more than `min_epochs`, up to `min_steps` steps.
    """

    epochs: int | None = None
    learning_rate: float = 1e-3
    batch_size: int = 64
    weight_decay: float = 1e-4
    optimizer: str = "adam"
    patience: int | None = None  # epochs without a better validation loss; None is a third of them, at least 3
    min_epochs: int = 3
    min_steps: int = 600
    max_epochs: int = 100
    muon: bool = False  # whether Adam leaves the inner layers' matrices to Muon
    averaged: bool = False  # whether what is validated and kept is a moving average of the weights

    def epoch_count(self, steps_per_epoch: int) -> int:
        check_choice(self.optimizer, "optimizer", ("adam", "sgd"))
        if self.epochs is not None:
            check_count(self.epochs, "epochs")
            return self.epochs
        return min(self.max_epochs, max(self.min_epochs, -(-self.min_steps // steps_per_epoch)))

    def factor(self, steps: int, step: int) -> float:
        """The share of the learning rate at `step` of `steps`."""
        if self.optimizer == "sgd":
            return 1.0
        return min((step + 1) / max(steps // 20, 1), (1 + math.cos(math.pi * min(step / steps, 1))) / 2)


def train(
    module: nn.Module,
    loss: Loss,
    rows: Shuffleable,
    schedule: Schedule,
    *,
    validate: Callable[[], float] | None = None,
    start_counts: bool = False,
    train_mode: bool = True,
    parameters: Iterable | None = None,
    after_step: Callable[[Batch], None] | None = None,
    description: str = "Training",
    verbose: Verbose = False,
) -> list[float]:
    """Minimise `loss` in place, and leave `module` in eval mode. Returns the validation losses.

    With `validate`, the best epoch's weights are kept, and the starting weights compete too if `start_counts`.
    `train_mode=False` keeps dropout off and BatchNorm's statistics fixed. `parameters` may be optimiser groups.
    """
    check_count(schedule.batch_size, "batch_size")
    steps = rows.batches_per_epoch(schedule.batch_size)
    epochs = schedule.epoch_count(steps)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimisers = _optimisers(module, trainable if parameters is None else parameters, schedule)
    rates = [(group, group["lr"]) for optimiser in optimisers for group in optimiser.param_groups]
    factors = (schedule.factor(epochs * steps, step) for step in itertools.count())
    device, best = trainable[0].device, _Best(module, validate)
    if start_counts:
        best.consider()
    average = _Average(trainable if schedule.averaged else [], epochs * steps)
    foreign = any(isinstance(part, Network) and part.origin != "built-in" for part in module.modules())
    for _ in progress(range(epochs), description, verbose):
        module.train(train_mode)
        total = torch.zeros((), device=device)
        for batch in rows.shuffled(schedule.batch_size):
            batch = batch.to(device)
            for parameter in trainable:
                parameter.grad = None
            torch.clear_autocast_cache()  # a model's own autocast would go on using its first casts of the weights
            with borrowed() if foreign else nullcontext():  # for its dropout
                value = loss(batch)
            value.backward()
            if schedule.optimizer == "adam":
                nn.utils.clip_grad_norm_(trainable, 1.0, foreach=device.type == "cpu" or None)
            factor = next(factors)
            for group, rate in rates:
                group["lr"] = factor * rate
            for optimiser in optimisers:
                optimiser.step()
            average.update()
            total += value.detach()
            if after_step is not None:
                after_step(batch)
        if not total.isfinite():
            raise ValueError(
                f"{description} diverged with learning_rate={schedule.learning_rate:g} and "
                f"optimizer={schedule.optimizer!r}. Pass a smaller learning_rate."
            )
        average.swap()
        age = best.consider()
        average.swap()
        if age >= (schedule.patience or max(3, epochs // 3)):
            break
    average.swap()
    module.eval().zero_grad()
    if best.weights:
        module.load_state_dict(best.weights)
    torch.clear_autocast_cache()
    return best.losses


def _optimisers(module: nn.Module, parameters: Iterable, schedule: Schedule) -> list[Any]:
    rate, decay = schedule.learning_rate, schedule.weight_decay
    if schedule.optimizer == "sgd":
        return [torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay)]
    if not (matrices := dict.fromkeys(inner_matrices(module) if schedule.muon else ())):
        return [AdamW(parameters, rate, decay)]
    rest = [parameter for parameter in parameters if parameter not in matrices]
    return [AdamW(rest, rate, decay), Muon(list(matrices), rate, decay)]


class _Average:
    """A moving average of weights, which looks back over `AVERAGED_SHARE` of the steps."""

    def __init__(self, weights: list[nn.Parameter], steps: int) -> None:
        self.weights, self.means = weights, [weight.detach().clone() for weight in weights]
        self.rate = 1 / max(AVERAGED_SHARE * steps, 1)

    @torch.no_grad()
    def update(self) -> None:
        for mean, weight in zip(self.means, self.weights, strict=True):
            mean.lerp_(weight, self.rate)

    @torch.no_grad()
    def swap(self) -> None:
        for mean, weight in zip(self.means, self.weights, strict=True):
            latest = weight.clone()
            weight.copy_(mean)
            mean.copy_(latest)


class _Best:
    """The weights with the lowest validation loss so far."""

    def __init__(self, module: nn.Module, validate: Callable[[], float] | None) -> None:
        self.module, self.validate = module, validate
        self.losses: list[float] = []
        self.weights: dict[str, Tensor] = {}

    def consider(self) -> int:
        """Validate now, and return how many validations ago the best was."""
        if self.validate is None:
            return 0
        self.module.eval()
        torch.clear_autocast_cache()
        with torch.no_grad():
            loss = self.validate()
        self.losses.append(loss if math.isfinite(loss) else math.inf)
        age = self.losses[::-1].index(min(self.losses))
        if age == 0:
            self.weights = {name: value.clone() for name, value in self.module.state_dict().items()}
        return age


def mean_loss(loss: Loss, rows: Rows, device: torch.device) -> Callable[[], float] | None:
    """A `validate` function for `train`, or None if there are no rows."""

    def validate() -> float:
        return sum(float(loss(batch.to(device))) * len(batch) for batch in rows) / len(rows)

    return validate if len(rows) else None


def train_classifier(
    network: Network, rows: Shuffleable, held: Rows, schedule: Schedule, verbose: Verbose = False
) -> None:
    """With the mean cross-entropy of the labelled predictions, stopping early on `held` if it has labels."""

    def loss(batch: Batch) -> Tensor:
        logits = network(batch.inputs).logits
        y = network.labels_on(batch, logits)
        total = F.cross_entropy(network.task.likelihood.choices(logits), y, reduction="sum")
        return total / (y != UNLABELLED).sum().clamp_min(1)

    validate = mean_loss(loss, held.only_labelled(), network.device)
    train(network, loss, rows, schedule, validate=validate, verbose=verbose)
