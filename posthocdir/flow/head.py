"""Training a flow on a teacher's samples, and predicting through it."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batch import Batch
from ..data.rows import Rows
from ..dirichlet.measures import decomposition, entropy, summarise_samples
from ..dirichlet.simplex import dirichlet_noise, sample_log_probs
from ..fitting.context import FitContext, HeldOut
from ..fitting.perturbations import perturbed_rows
from ..fitting.training import Schedule, mean_loss, train
from ..inference.sampling import query
from ..models.activations import Activations
from ..models.headed import Head, NetworkWithHead, Outputs
from ..runtime import draws
from ..runtime.progress import progress
from .simplex_flow import SimplexFlow

PREDICTION_SAMPLES = 32
TEACHER_SAMPLES = 8  # kept per row
TRAINING_ROWS = 2048
HELD_ROWS = 512
RETREATS = 3
NLL_SLACK = 0.01  # the most that refinement may add to the held-out NLL


def _top_first(alpha: Tensor) -> Tensor:
    """Each row's classes, rotated to start at its top one, so that the flow treats all predicted classes alike."""
    classes = alpha.shape[1]
    return (torch.arange(classes, device=alpha.device) + alpha.argmax(1, keepdim=True)) % classes


class FlowHead(Head):
    """A Dirichlet head, refined.

    Means and mutual information come from fixed draws, with the Dirichlet's exact values as a control variate: each
    is the exact value times the ratio of the estimates with and without the flow. "alpha" stays the Dirichlet's,
    and so does "score": the flow never sees an unfamiliar class, and ranks such rows worse.
    """

    base: Head
    flow: SimplexFlow
    noise: Tensor
    ranks: bool = False  # whether "score" is the flow's mutual information too, as in files of formats 1 and 2

    def forward(self, seen: Activations) -> Outputs:
        return self.refine(self.base(seen))

    def calibrated(self, held_out: HeldOut, false_alarm_rate: float) -> "FlowHead":
        return self.replaced(base=self.base.calibrated(held_out, false_alarm_rate))

    def coordinates(self, seen: Activations) -> Tensor:
        return self.base.coordinates(seen)

    @property
    def frozen(self) -> bool:
        return self.base.frozen

    @property
    def cause_names(self) -> list[str]:
        return self.base.cause_names

    def explain(self, seen: Activations) -> Outputs:
        return self.base.explain(seen)

    def draw(self, alpha: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities drawn from the Dirichlet, and the same carried through the flow."""
        order = _top_first(alpha)
        drawn = sample_log_probs(alpha.gather(1, order), noise)
        back = order.argsort(1)[:, None].expand_as(drawn)
        return drawn.gather(2, back), self.flow(drawn).gather(2, back)

    def moved(self, plain: Outputs) -> tuple[Tensor, Tensor]:
        """The mean and the mutual information of the Dirichlet, carried through the flow."""
        before, after = map(summarise_samples, self.draw(plain["alpha"], self.noise))
        probs, epistemic = (plain[k] * (after[k] + 1e-20) / (before[k] + 1e-20) for k in ("probs", "epistemic"))
        return probs / probs.sum(1, keepdim=True), epistemic

    def refine(self, plain: Outputs) -> Outputs:
        probs, epistemic = self.moved(plain)
        # The flow knows nothing of the input, so it has no grounds to change a label
        same = probs.argmax(1, keepdim=True) == plain["probs"].argmax(1, keepdim=True)
        probs = torch.where(same, probs, plain["probs"])
        refined = plain | decomposition(probs, epistemic.minimum(entropy(probs)))
        return refined if self.ranks else refined | {"score": plain["score"]}


@torch.no_grad()
def _examples(plain: NetworkWithHead, teacher: Any, context: FitContext, rows: Rows) -> Rows:
    """For each row, the α that predictions use, and a few of the teacher's samples."""
    batches = []
    for batch in progress(rows, "Querying the teacher", context.verbose):
        alpha = plain(batch.inputs)["alpha"]
        logits = torch.cat([_few(part) for part in query(teacher, context.network, batch)])
        order = _top_first(alpha.cpu())
        log_probs = logits.gather(2, order[:, None].expand_as(logits)).log_softmax(2)
        batches.append(Batch({"alpha": alpha.cpu().gather(1, order), "log_probs": log_probs}))
    return Rows(batches)


def _few(logits: Tensor) -> Tensor:
    rows, samples, _ = logits.shape
    return logits[torch.arange(rows)[:, None], draws.rand(rows, samples).argsort(1)[:, :TEACHER_SAMPLES]]


class _Veto:
    """Refuses a flow whose own mean spoils the held-out NLL, as the paper does."""

    @torch.no_grad()
    def __init__(self, plain: NetworkWithHead, held: Rows) -> None:
        self.answers = [plain(batch.inputs) for batch in held]
        probs = torch.cat([answer["probs"].cpu() for answer in self.answers])
        self.labels = held.labels if held.labelled else probs.argmax(1)
        self.allowed = self._nll(probs) + NLL_SLACK

    def _nll(self, probs: Tensor) -> float:
        return float(nn.functional.nll_loss(probs.clamp_min(1e-12).log(), self.labels))

    def __call__(self, head: FlowHead) -> bool:
        return self._nll(torch.cat([head.moved(answer)[0].cpu() for answer in self.answers])) > self.allowed


def fit_flow(
    plain: NetworkWithHead, teacher: Any, context: FitContext, n_couplings: int, steps: int, rate: float, veto: bool
) -> tuple[FlowHead, float]:
    """The refined head, and the held-out log-likelihood that it gains per sample. No gain means the identity."""
    network, device = plain.network, plain.network.device
    rows = context.rows.sample(TRAINING_ROWS // 2)
    training = _examples(plain, teacher, context, rows + perturbed_rows(rows, context.network, len(rows)))
    held_rows = context.held.sample(HELD_ROWS)
    held = _examples(plain, teacher, context, held_rows)
    flow = SimplexFlow(network.n_classes, n_couplings)
    head = FlowHead(base=plain.head, flow=flow, noise=dirichlet_noise(PREDICTION_SAMPLES, network.n_classes)).to(device)
    vetoes = _Veto(plain, held_rows) if veto else lambda _: False

    def loss(batch: Batch) -> Tensor:
        return -flow.log_density(batch.inputs["log_probs"], batch.inputs["alpha"]).mean()

    held_loss = mean_loss(loss, held, device)

    refused: list[SimplexFlow] = []

    def validate() -> float:
        if not vetoes(head):
            return held_loss() if held_loss else math.inf
        if not refused:
            refused.append(copy.deepcopy(flow))
        return math.inf

    schedule = Schedule(None, rate, 128, 0.0, patience=5, min_epochs=1, min_steps=steps, max_epochs=steps)
    losses = train(
        flow,
        loss,
        training,
        schedule,
        validate=validate,
        start_counts=True,
        description="Flow",
        verbose=context.verbose,
    )
    if min(losses) < losses[0] or not refused:
        return head, losses[0] - min(losses)
    flow.load_state_dict(refused[0].state_dict())  # the first epoch went too far, so part of the way may do
    with torch.no_grad():
        for _ in range(RETREATS):
            flow.halve()
            if (gain := losses[0] - validate()) > 0:
                return head, gain
    return head, 0.0
