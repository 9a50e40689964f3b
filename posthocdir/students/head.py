"""The default student, which leaves the network frozen and learns only how much evidence each row has."""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from ..data.batch import Batch
from ..data.rows import Rows
from ..fitting.perturbations import perturbed_rows
from ..fitting.positions import sampled_positions, small_batches
from ..fitting.training import Schedule, train
from ..inference.sampling import SampledHead, flat_samples, own_predictor, query, summarise_draws
from ..models.activations import Activations
from ..models.network import Network
from ..runtime import draws
from ..runtime.arguments import check_choice, check_count
from ..runtime.fitted import FittedModule
from ..runtime.progress import progress
from ..tasks.masks import MASKED, on_offer
from .evidence import LEAST_LOG_INFORMATION, matching_log_evidence
from .protocol import Lessons
from .targets import LOSSES, lesson, regulariser

TOP_CLASSES = 5
ABSENT = -30.0  # the log-probability that stands for a class that is not on offer
WIDTH = 64
MAX_VALUES = 2**20  # rows × classes, or rows × features / 16
FEWEST_ROWS = 512
PAIRS = 32  # of a Gaussian teacher's draws, enough for a target that is averaged over many rows
STEPS = 200
QUERIED_POSITIONS = 64  # of each row, for a teacher that has to run the model


class EvidenceNetwork(FittedModule):
    """ln e from the last features and the top log-probabilities, by one hidden layer."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    @staticmethod
    def inputs(seen: Activations) -> Tensor:
        top = seen.logits.log_softmax(1).topk(min(TOP_CLASSES, seen.logits.shape[1])).values
        return torch.cat([seen.features, top if (offered := on_offer(top)) is None else top.where(offered, ABSENT)], 1)

    def output(self, seen: Activations) -> Tensor:
        hidden = torch.addmm(self.hidden_bias, self.inputs(seen), self.hidden_weight).relu()
        return torch.addmm(self.output_bias, hidden, self.output_weight)

    def forward(self, seen: Activations) -> Tensor:
        return self.output(seen)


class InformationNetwork(EvidenceNetwork):
    """The same network, whose `output` is the logarithm of the teacher's mutual information itself."""

    def forward(self, seen: Activations) -> Tensor:
        return matching_log_evidence(seen.logits.softmax(1), self.output(seen).exp())


def fit_evidence(
    seen: Activations, target: Tensor, loss: str, schedule: Schedule, direct: bool = False
) -> EvidenceNetwork:
    """Train on standardised inputs and outputs, then fold both scalings into the weights.

    With `direct`, a `target` of mutual information is learnt as it is, and not through the evidence that gives it.
    """
    x, logits = EvidenceNetwork.inputs(seen), seen.logits
    if loss == "mutual_information":
        target = (
            target.log().clamp_min(LEAST_LOG_INFORMATION)
            if direct
            else matching_log_evidence(logits.softmax(1), target)
        )
        centre, spread, logits = float(target.median()), float(target.std(correction=0)), logits[:, :0]
    else:
        few = logits[::8], target[::8]
        costs = [regulariser(loss, few[0], torch.tensor([[float(level)]]), few[1]).median() for level in range(16)]
        centre, spread = float(torch.stack(costs).argmin()), 1.0
    mean, variance = x.mean(0), x.var(0, correction=0)
    features = seen.features.shape[1]
    variance[:features] += variance[:features].mean()  # a nearly dead unit must not be amplified
    scale = variance.sqrt().clamp_min(1e-6)
    hidden, output = draws.linear(x.shape[1], WIDTH), draws.linear(WIDTH, 1)
    network = nn.Sequential(hidden, nn.ReLU(), output)

    def objective(batch: Batch) -> Tensor:
        log_evidence = centre + spread * network(batch.inputs["x"])
        return regulariser(loss, batch.extra["logits"], log_evidence, batch.extra["target"]).mean()

    rows = Rows([Batch({"x": (x - mean) / scale}, extra={"logits": logits, "target": target})])
    train(network, objective, rows, schedule, description="Distilling")
    weight = hidden.weight.detach() / scale
    return (InformationNetwork if direct and loss == "mutual_information" else EvidenceNetwork)(
        hidden_weight=weight.T.contiguous(),
        hidden_bias=hidden.bias.detach() - weight @ mean,
        output_weight=spread * output.weight.detach().T.contiguous(),
        output_bias=centre + spread * output.bias.detach(),
    )


def _last_layer_head(teacher: Any, network: Network) -> SampledHead | None:
    """The teacher's head, if it can be queried on `network`'s activations alone."""
    predictor = own_predictor(teacher)
    if predictor is None or predictor.observed is not network or not isinstance(predictor.head, SampledHead):
        return None
    return predictor.head


def kept_rows(sample: Activations, count: int, mixed: bool) -> Activations:
    """Rows that `fit` has already run and, if `mixed`, as many mixes of two, which are as doubtful as new rows are."""
    rows = sample._replace(layers=()).take(draws.randperm(len(sample.logits))[:count])
    if not mixed:
        return rows
    first, second = (rows.take(draws.randint(len(rows.logits), (count,))) for _ in range(2))
    share = 0.6 * draws.rand(count, 1)
    masked = torch.minimum(first.logits, second.logits) == MASKED
    logits = first.logits.lerp(second.logits, share).where(~masked, first.logits)
    features = first.features.lerp(second.features, share)
    return Activations.join([rows, first._replace(logits=logits, features=features)])


def _information(network: Network, samples: Tensor) -> Tensor:
    """The mutual information of logits shaped (positions, samples, outputs), as a column on the CPU."""
    likelihood = network.task.likelihood
    return likelihood.per_position(summarise_draws(samples, likelihood)["epistemic"]).cpu()[:, None]


@torch.no_grad()
def _kept_targets(teacher: Any, head: SampledHead, network: Network, seen: Activations, loss: str) -> Tensor:
    if loss != "mutual_information":
        return lesson(teacher, network, Batch(seen.columns()), seen, loss)["target"]
    head = head.thinned(PAIRS)
    return torch.cat([_information(network, head.sample_logits(part)) for part in seen.chunks(network.device)])


def _queried(teacher: Any, network: Network, batch: Batch, loss: str, most: int) -> tuple[Activations, Tensor]:
    """At most `most` positions of each row, and the teacher's targets there."""
    layout, maps = network.task.layout, network.observe([batch])
    positions = sampled_positions(network, batch, maps, draws.rand(len(batch), dtype=torch.float64), most)
    if loss != "mutual_information":
        targets = lesson(teacher, network, batch, maps, loss)["target"]
    else:
        answers = query(teacher, network, batch, maps)
        picked = (
            layout.picked(logits.flatten(1, 2), maps.features).unflatten(1, logits.shape[1:3]) for logits in answers
        )
        targets = torch.cat([_information(network, flat_samples(logits, layout)) for logits in picked])
    return Activations.from_columns(positions.inputs)._replace(layers=()), targets[positions.extra["index"]]


@dataclass(kw_only=True, eq=False, repr=False)
class HeadStudent(BaseEstimator):
    """Keeps the model's labels, and learns a small head that gives each row its evidence.

    Parameters
    ----------
    loss : {"mutual_information", "likelihood", "reverse_kl"}
        Match the teacher's mutual information; maximise the Dirichlet likelihood of its samples (Wang and Ji's
        Eq. 9); or minimise the reverse KL to a proxy Dirichlet (Ryabinin et al., 2021).
    perturb : bool
        Whether to query the teacher on perturbed rows too. For a posterior over the last layer they are mixes of two
        rows' last features, which cost no run of the model.
    max_rows : int
        The most training rows to query the teacher on. As many perturbed ones are added. Past 512, no more than half
        of the rows that `fit` keeps are used.
    epochs : int or None
        None trains for about 200 steps.
    learning_rate : float
    """

    loss: str = "mutual_information"
    perturb: bool = True
    max_rows: int = 4096
    epochs: int | None = None
    learning_rate: float = 1e-2

    def check_settings(self) -> None:
        """Raise a ``ValueError`` for a bad setting."""
        check_choice(self.loss, "loss", LOSSES)
        check_count(self.max_rows, "max_rows")

    def distil(self, lessons: Lessons) -> nn.Module:
        """Learn each row's evidence from the teacher's answers.

        Returns
        -------
        Module
            The trained head, as `Student` describes.
        """
        context, teacher, network = lessons.context, lessons.teacher, lessons.context.network
        # Each set is at most half a pass over the data, unless that is too few positions to learn from
        each = (
            min(max(len(context.held_out.positions) // len(context.held), 1), QUERIED_POSITIONS)
            if network.task.layout.has_positions
            else 1
        )
        affordable = MAX_VALUES // max(network.n_classes, network.n_features // 16)
        count = min(self.max_rows, max(min(each * len(context.rows) // 2, affordable), FEWEST_ROWS))
        rows = -(-count // each)
        sets, parts = [context.transfer.sample(self.max_rows // each)], []
        if (head := _last_layer_head(teacher, network)) is not None:
            seen = kept_rows(context.summary.sample, count, self.perturb)
            parts.append((seen, _kept_targets(teacher, head, network, seen, self.loss)))
        else:
            sets += [context.rows.sample(rows), perturbed_rows(context.rows, network, rows * self.perturb)]
        batches = [batch for some in sets for batch in small_batches(network, some)]
        most = max(each, count // min(rows, len(context.rows)))
        for batch in progress(batches, "Querying the teacher", context.verbose):
            parts.append(_queried(teacher, network, batch, self.loss, most))
        found, targets = zip(*parts, strict=True)
        return fit_evidence(Activations.join(found), torch.cat(targets), self.loss, self._schedule, direct=True)

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.epochs, self.learning_rate, 256, weight_decay=1e-2, min_steps=STEPS, max_epochs=60)
