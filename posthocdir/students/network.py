"""A student that trains a copy of the whole network: on the teacher's mean, or as Wang and Ji do."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch
from ..dirichlet.measures import summarise
from ..fitting.context import FitContext
from ..fitting.temperature import softmax_temperature
from ..fitting.training import Loss, Schedule, mean_loss, train
from ..inference.sampling import Members, query
from ..models.activations import Activations
from ..models.copies import reinitialise
from ..models.headed import Head, NetworkWithHead, Outputs
from ..models.network import Network
from ..models.probe import FAILURES
from ..runtime.arguments import check_choice, check_count, check_positive
from ..runtime.generators import borrowed
from ..tasks.masks import mean_logit
from ..teachers.weights import working_copy
from .evidence import matching_log_evidence
from .head import HeadStudent, fit_evidence
from .loader import Augmentation, DistillationLoader, harmless_augmentation
from .protocol import Lessons
from .targets import EXPECTATIONS, LOSSES, lesson, regulariser

MANY_CLASSES = 20  # past this, the likelihood spends most of its gradient on the least likely ones
WARM_ROWS, HELD_ROWS = 4096, 1024  # each with as many views
SOFTNESS = 2.0  # the temperature at which the teacher's mean is taught
MEAN_SAMPLES = 32  # about as many of the teacher's samples make that mean
EVEN_RHO = 25.0  # at which the teacher's mean counts as much as a row's label
EPOCHS, JOINT_EPOCHS, RANDOM_START_EPOCHS = 4, 2, 10  # the fewest, unless `epochs` is given
MAX_COPIED_BYTES = 2**30  # of a teacher's networks, for `quick_teacher`
LINKS = ("evidence", "exp", "plain_exp")


class ExponentialHead(Head):
    """α = exp(logits)."""

    log_evidence_range: Sequence[float] = (-10.0, 27.0)
    least_alpha: float = 1e-8

    def split(self, seen: Activations) -> tuple[Tensor, Tensor]:
        """The logits of the Dirichlet's mean, and ln α₀."""
        return seen.logits, seen.logits.logsumexp(1, keepdim=True)

    def forward(self, seen: Activations) -> Outputs:
        logits, log_evidence = self.split(seen)
        alpha = (log_evidence.clamp(*self.log_evidence_range) + logits.log_softmax(1)).exp()
        return {"label": logits.argmax(1), **summarise(alpha + self.least_alpha)}


class CentredExponentialHead(ExponentialHead):
    """α = exp(scale · (logits − their mean) + level), since training with a softmax never set the logits' mean.

    The α_k of every row then have the same product, so α₀ follows from the probabilities alone.
    """

    scale: Tensor
    level: Tensor

    def split(self, seen: Activations) -> tuple[Tensor, Tensor]:
        logits = self.scale * (seen.logits - mean_logit(seen.logits))
        return logits, logits.logsumexp(1, keepdim=True) + self.level


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkStudent(BaseEstimator):
    """Trains a copy of the model, which can take on an ensemble's accuracy. It costs a training run.

    By default the copy learns from the labels, and from the teacher's mean on fresh mixes of two rows, which both
    see alike (Beyer et al., 2022). Images are also shifted and flipped, as far as the model itself ignores that. The
    weights are averaged over the last steps, and a `HeadStudent` then learns the evidence.

    The epoch that does best on the held-out rows is kept, and the starting weights compete too. Rows past 1 GiB are
    streamed, and a data set that may augment its rows is read again in every epoch.

    Parameters
    ----------
    rho : float
        The weight of the teacher beside the labels. By default the loss is NLL + ρ / 25 · T² KL, at T = 2.
    loss : {"auto", "mutual_information", "likelihood", "reverse_kl"}
        The last three train network and evidence together on NLL + ρ · regulariser (Wang and Ji, Eq. 8), with no
        shifts, flips or averaging. The regulariser is the distance to the teacher's mean and mutual information; the
        Dirichlet likelihood of its samples (Eq. 9); or the reverse KL to a proxy Dirichlet, which suits many classes.
    link : {"evidence", "exp", "plain_exp"}
        "evidence" is the Dirichlet of `HeadStudent`. "plain_exp" is α = exp(logits). "exp" first centres each row's
        logits, and gives them a learnt scale and level. Those two have no temperature, and need ``support=False``.
        With them "auto" is the likelihood up to 20 classes, and the reverse KL beyond.
    start : {"model", "random"}
        Whether the copy begins with the model's weights or with new ones. From a random start it trains in train mode,
        so BatchNorm learns new statistics and dropout is on.
    perturb : bool
        Whether to train on changed rows too: in each epoch, half as many as the training rows.
    epochs : int or None
        None is four by default, two for the other losses and ten from a random start, or more on small data.
    learning_rate, batch_size, weight_decay
    optimizer : {"adam", "sgd"}
        Adam has warm-up, decay and clipping, and with the default loss leaves the inner layers' matrices to Muon.
        SGD has momentum 0.9 and nothing else, so ρ multiplies its step.
    expectation : {"auto", "closed_form", "sampled"}
        How the likelihood takes the teacher's E[ln λ]: by Wang and Ji's second-order Eq. 19, or as the mean of its
        samples (Eq. 16). "auto" takes the first only for a Kronecker `Laplace`, on rows where no logit's variance
        passes 1/4. On a typical trained network next to no row is so narrow.
    """

    rho: float = 50.0
    loss: str = "auto"
    link: str = "evidence"
    perturb: bool = True
    epochs: int | None = None
    learning_rate: float = 5e-4
    batch_size: int = 128
    weight_decay: float = 5e-4
    optimizer: str = "adam"
    expectation: str = "auto"
    start: str = "model"

    def check_settings(self) -> None:
        """Raise a ``ValueError`` for a bad setting."""
        check_choice(self.loss, "loss", ("auto", *LOSSES))
        check_choice(self.link, "link", LINKS)
        check_choice(self.start, "start", ("model", "random"))
        check_choice(self.optimizer, "optimizer", ("adam", "sgd"))
        check_choice(self.expectation, "expectation", EXPECTATIONS)
        check_positive(self.rho, "rho", zero=True)
        check_positive(self.learning_rate, "learning_rate")
        check_positive(self.weight_decay, "weight_decay", zero=True)
        check_count(self.batch_size, "batch_size")
        check_count(1 if self.epochs is None else self.epochs, "epochs")
        if self.link != "evidence" and self.loss == "mutual_information":
            raise ValueError(
                f"link={self.link!r} has no separate evidence to match. Pass loss='likelihood' or 'reverse_kl'."
            )
        if self.expectation != "auto" and self.loss != "likelihood":
            raise ValueError(f"loss={self.loss!r} would ignore expectation=. Pass loss='likelihood'.")

    def distil(self, lessons: Lessons) -> nn.Module:
        """Train a copy of the network on the teacher's answers.

        Returns
        -------
        Module
            The trained copy, with its head.
        """
        context = lessons.context
        if self.loss == "auto" and self.link != "evidence":
            settled = replace(self, loss="reverse_kl" if context.network.n_classes > MANY_CLASSES else "likelihood")
            return settled.distil(lessons)
        probe = next(iter(context.rows)).take(slice(4))
        working = channels_last(context.network, probe) or working_copy(context.network)
        teacher, network = quick_teacher(lessons.teacher, probe), context.network.trainable_copy()
        if self.start == "random":
            with borrowed():  # the user's layers initialise from the global generators
                reinitialise(working.model)
        learn = self._learn_mean if self.loss == "auto" else self._learn_dirichlet
        head = learn(working, teacher, context)
        network.model.load_state_dict(working.model.state_dict())
        if head is None:
            head = HeadStudent(perturb=self.perturb).distil(Lessons(context.seen_by(network), teacher))
        return NetworkWithHead(network=network, head=head)

    def _train(
        self, module: nn.Module, loss: Loss, loader: DistillationLoader, validate: Any, min_epochs: int, **schedule: Any
    ) -> None:
        settings = self.epochs, self.learning_rate, self.batch_size, self.weight_decay, self.optimizer
        train(
            module,
            loss,
            loader,
            Schedule(*settings, min_epochs=RANDOM_START_EPOCHS if self.start == "random" else min_epochs, **schedule),
            validate=validate,
            start_counts=True,
            train_mode=self.start == "random",  # otherwise changed rows would corrupt BatchNorm's trained statistics
            description="Training the student",
            verbose=loader.context.verbose,
        )

    def _learn_mean(self, network: Network, teacher: Any, context: FitContext) -> None:
        @torch.no_grad()
        def teach(batch: Batch) -> dict[str, Tensor]:
            answers = query(teacher, context.network, batch)
            few = (logits[:, :: max(logits.shape[1] // MEAN_SAMPLES, 1)] for logits in answers)
            return {"mean": torch.cat([(logits / SOFTNESS).softmax(2).mean(1) for logits in few])}

        def divergence(logits: Tensor, batch: Batch) -> Tensor:
            terms = F.kl_div((logits / SOFTNESS).log_softmax(1), batch.extra["mean"], reduction="none")
            return SOFTNESS**2 * terms.sum(1)  # a row that was not taught has a mean of zeros

        def loss(batch: Batch) -> Tensor:
            logits = network(batch.inputs).logits
            nll = F.cross_entropy(logits, batch.labels, reduction="none")
            return (nll + self.rho / EVEN_RHO * divergence(logits, batch)).mean()

        augmentation = harmless_augmentation(context.network, context.rows) if self.perturb else Augmentation()
        loader = DistillationLoader(context, teach, self.perturb, augmentation, labels_suffice=True)
        validate: Any
        if context.held_out.calibration_labels is None:  # the model may have been trained on these rows
            held = loader.with_views(context.held.sample(HELD_ROWS))
            validate = mean_loss(lambda b: divergence(network(b.inputs).logits, b).mean(), held, network.device)
        else:
            held = context.held.only_labelled()

            def validate() -> float:
                logits = torch.cat([network(batch.inputs).logits.cpu() for batch in held])
                if not logits.isfinite().all():
                    return torch.inf
                return float(F.cross_entropy(logits / softmax_temperature(logits, held.labels), held.labels))

        self._train(network, loss, loader, validate, min_epochs=EPOCHS, muon=True, averaged=True)

    def _learn_dirichlet(self, network: Network, teacher: Any, context: FitContext) -> nn.Module:
        def teach(batch: Batch) -> dict[str, Tensor]:
            answer = lesson(teacher, context.network, batch, None, self.loss, self.expectation)
            if self.loss == "mutual_information":
                answer["log_evidence"] = matching_log_evidence(answer["mean"], answer["target"])
            return answer

        loader = DistillationLoader(context, teach, self.perturb, Augmentation(), labels_suffice=False)
        head: Any = self._first_head(context, loader).to(network.device)

        def loss(batch: Batch) -> Tensor:
            seen, target = network(batch.inputs), batch.extra.get("log_evidence", batch.extra["target"])
            logits, log_evidence = head.split(seen) if self.link != "evidence" else (seen.logits, head(seen))
            fit = regulariser(self.loss, logits, log_evidence, target, self.link == "evidence")
            if self.loss == "mutual_information":  # that term leaves the mean free
                fit = fit / 10 + F.kl_div(logits.log_softmax(1), batch.extra["mean"], reduction="none").sum(1)
            return (F.cross_entropy(logits, batch.labels, reduction="none") + self.rho * fit).mean()

        validate = mean_loss(loss, loader.with_views(context.held.sample(HELD_ROWS)), network.device)
        self._train(nn.ModuleList([network, head]), loss, loader, validate, min_epochs=JOINT_EPOCHS)
        return head

    def _first_head(self, context: FitContext, loader: DistillationLoader) -> nn.Module:
        """A head that already suits the teacher, so that training starts with small gradients."""
        if self.link == "plain_exp":
            return ExponentialHead()
        rows = loader.with_views(context.rows.sample(WARM_ROWS))
        seen, target = context.network.observe(rows), rows.column("target")
        if self.link == "evidence":
            head = fit_evidence(seen, target, self.loss, Schedule(learning_rate=1e-2, batch_size=256, max_epochs=30))
            return type(head)(**{name: nn.Parameter(value) for name, value in head.fields().items()})
        seen, target = seen.take(slice(None, None, 8)), target[::8]
        starts = torch.cartesian_prod(torch.logspace(-1.5, 0, 7), torch.linspace(-6, 6, 7))
        heads = [
            CentredExponentialHead(scale=nn.Parameter(a.clone()), level=nn.Parameter(b.clone())) for a, b in starts
        ]

        @torch.no_grad()
        def cost(head: ExponentialHead) -> float:
            logits, log_evidence = head.split(seen)
            return float(regulariser(self.loss, logits, log_evidence, target, prior=False).mean())

        return min(heads, key=cost)


def channels_last(network: Network, probe: Batch) -> Network | None:
    """A copy that trains faster, with channels last. None if it has no convolutions, or its code forbids that."""
    if not any(isinstance(module, nn.Conv2d) for module in network.modules()):
        return None
    try:
        changed: Any = working_copy(network)
        logits = changed.to(memory_format=torch.channels_last)(probe.inputs).logits
        logits.sum().backward()
        changed.zero_grad()
        with torch.no_grad():
            return changed if torch.allclose(logits, network(probe.inputs).logits, rtol=1e-3, atol=1e-3) else None
    except FAILURES:
        return None


def quick_teacher(teacher: Any, probe: Batch) -> Any:
    """A teacher that is a list of networks, with their channels last. Any other is returned as it is."""
    method = getattr(getattr(teacher, "predictor_", None), "method", None)
    if type(method) is not Members or sum(weight.nbytes for weight in method.parameters()) > MAX_COPIED_BYTES:
        return teacher
    networks = [channels_last(network, probe) or network for network in method.networks]
    stand_in = copy.copy(teacher)
    stand_in.predictor_ = teacher.predictor_.replaced(method=method.replaced(networks=networks))
    return stand_in
