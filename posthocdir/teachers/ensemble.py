"""Deep ensembles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..data.batch import Batch
from ..data.batches import is_one_shot
from ..data.rows import Rows
from ..fitting.context import FitContext, Need
from ..fitting.training import Schedule, train_classifier
from ..inference.sampling import Members
from ..models.copies import is_model, private_copy, reinitialise, unwrap
from ..models.discovery import inspect_model
from ..models.feeding import feed
from ..models.fingerprint import fingerprint, weights_of
from ..models.network import Network
from ..models.probe import Sample
from ..runtime.arguments import check_count, check_positive
from ..runtime.progress import Verbose
from .parallel.checkpoints import Result
from .parallel.runner import ParallelTeacher, portable, reseeded
from .weights import check_copies, working_copy

Train = Callable[[nn.Module, Any], Any]


@dataclass(kw_only=True, eq=False, repr=False)
class Ensemble(ParallelTeacher):
    """Networks trained from different starts (Lakshminarayanan et al., 2017). Each gives one sample of the logits.

    Parameters
    ----------
    members : sequence of Module or None
        Exactly these trained networks, which may differ in architecture. They are copied, and `save` leaves them
        out. With None the model is one member, and the rest are re-initialised copies of it, trained here.
    n_members : int
        The size of an ensemble that is trained here, the model included.
    train : callable or None
        ``train(model, data)`` gets a re-initialised copy and the data given to `fit`, and returns the copy trained.
        None minimises cross-entropy with AdamW, and keeps the epoch with the lowest held-out loss.
    epochs : int or None
        The most epochs of the built-in training. None is 10, or up to 100 if that takes to reach 1,000 steps.
    learning_rate : float
    batch_size : int
    n_jobs : int or None
        How many members train at once, through joblib.
    checkpoint_dir : str, Path or None
        Where finished members are kept, so that a killed fit resumes.
    """

    members: Sequence[Any] | None = field(default=None, kw_only=False)
    n_members: int = 5
    train: Train | None = None
    epochs: int | None = None
    learning_rate: float = 2e-3
    batch_size: int = 64

    _takes_tasks = True

    def _data_needed(self) -> Need:
        return Need.ALL_ROWS if self.members is None and self.train is None else Need.SAMPLE

    def _check(self, data: Any) -> None:
        super()._check(data)
        if self.members is not None:
            if not isinstance(self.members, Sequence | nn.ModuleList) or not all(map(is_model, self.members)):
                raise TypeError("members must be a list of trained networks. To train some, pass n_members= instead.")
            if len(self.members) < 2:
                raise ValueError(f"members holds {len(self.members)} networks. Pass at least two, so they can differ.")
            if self.train is not None:
                raise ValueError("members are used as they are, so train would never be called. Pass one of the two.")
        if self.train is not None and not callable(self.train):
            raise TypeError(f"train={self.train!r} is not callable. Pass a function train(model, data), or None.")
        if self.train is not None and is_one_shot(data):
            raise ValueError("train reads the data once per member, which a generator forbids. Pass a DataLoader.")
        check_count(self.n_members, "n_members", 2)
        check_count(1 if self.epochs is None else self.epochs, "epochs")
        check_count(self.batch_size, "batch_size")
        check_positive(self.learning_rate, "learning_rate")

    def _runs_network(self) -> bool:
        return True

    def _check_network(self, network: Network) -> None:
        if self.members is None:
            check_copies(network, self.n_members - 1, "Pass a smaller n_members, or use Laplace().")

    def _recipe(self) -> dict[str, Any]:
        return {name: value for name, value in super()._recipe().items() if name != "n_members"}

    def _task_rows(self, context: FitContext) -> Iterable[Batch]:
        if self.train is None:
            return super()._task_rows(context)
        return feed(context.network, self, reseeded(context.data), context.classes)

    def _solve(self, context: FitContext) -> nn.Module:
        if self.members is not None:
            return Members(networks=[self._given(i, unwrap(member), context) for i, member in enumerate(self.members)])
        runner = self._runner(context)
        if self.train is None:
            context = context.only_labelled("Training an Ensemble")
            schedule = Schedule(self.epochs, self.learning_rate, self.batch_size, min_epochs=10, min_steps=1000)
            task = partial(_train_here, context.network, context.rows, context.held, schedule)
        else:
            task = partial(
                _train_by_user, context.network, self.train, portable(context.data, workers=runner.in_process)
            )
        networks = [context.network]
        for weights in runner.repeat(task, self.n_members - 1, "Members"):
            networks.append(working_copy(context.network))
            networks[-1].model.load_state_dict({**networks[-1].model.state_dict(), **weights})
        return Members(networks=networks)

    def _given(self, position: int, member: nn.Module, context: FitContext) -> Network:
        own, identity = context.network, fingerprint(member)
        alike = type(member) is type(own.model) and repr(member) == repr(own.model)
        if alike and identity == own.fingerprint:
            return own
        first = next(iter(context.rows))
        try:
            network = inspect_model(
                private_copy(member).to(own.device),
                [Sample(dict(first.inputs), first.y if first.separable else None)],
                own.signature,
                original=member,
                limit=first.limit,
                head=own.info.head if alike else None,
                output=own.info.output if alike else self.output,
                support_layers=(),
                task_key=own.task_key,
                origin="given",
                fingerprint=identity,
            )
        except ValueError as error:
            raise ValueError(f"members[{position}] cannot be used. {error}") from error
        if network.n_classes != own.n_classes:
            raise ValueError(
                f"members[{position}] has {network.n_classes} classes, and the model has {own.n_classes}. "
                "Pass members that were trained on the same classes, in the same order."
            )
        if own.task.layout.has_positions:
            with torch.no_grad():
                theirs, ours = (tuple(part(first.inputs).logits.shape[2:]) for part in (network, own))
            if theirs != ours:
                raise ValueError(
                    f"members[{position}] gives logits on {theirs} positions, and the model on {ours}. Wrap it in a "
                    "module that resizes them."
                )
        return network


def _train_here(network: Network, rows: Rows, held: Rows, schedule: Schedule, verbose: Verbose) -> Result:
    member = working_copy(network)
    reinitialise(member.model)
    train_classifier(member, rows, held, schedule, verbose)
    return weights_of(member.model)


def _train_by_user(network: Network, train: Train, data: Any, verbose: Verbose) -> Result:
    model = network.bare_model().requires_grad_(True)
    reinitialise(model)
    start, shapes = fingerprint(model), {name: value.shape for name, value in weights_of(model).items()}
    returned = train(model.train(), reseeded(data))
    trained = unwrap(returned) if is_model(returned) else model
    weights = weights_of(trained)
    if {name: value.shape for name, value in weights.items()} != shapes:
        raise ValueError("train returned another architecture. Return the copy that it was given, or pass members=.")
    if fingerprint(trained) == start:
        raise ValueError("train left the weights as they were. Train the copy that it is given, and return it.")
    if not all(value.isfinite().all() for value in trained.parameters()):
        raise ValueError("train gave weights that are NaN or infinite. Lower its learning rate.")
    return weights
