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
from ..evaluation.metrics import ood_score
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
AUROC_SLACK = 0.002  # the most that refinement may take from telling perturbed rows from held-out ones
CAUGHT = 0.9  # a perturbed row counts as caught if the Dirichlet scores it over this share of the held-out rows
RETREATS = 3
NLL_SLACK = 0.01  # the most that refinement may add to the held-out NLL


def _top_first(alpha: Tensor) -> Tensor:
    """Each row's classes, rotated to start at its top one, so that the flow treats all predicted classes alike."""
    classes = alpha.shape[1]
    return (torch.arange(classes, device=alpha.device) + alpha.argmax(1, keepdim=True)) % classes


class FlowHead(Head):
    """A Dirichlet head, refined.

    Means and mutual information come from fixed draws, with the Dirichlet's exact values as a control variate: each
    is the exact value times the ratio of the estimates with and without the flow. "alpha" stays the Dirichlet's.
    """

    base: Head
    flow: SimplexFlow
    noise: Tensor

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

    def refine(self, plain: Outputs) -> Outputs:
        before, after = map(summarise_samples, self.draw(plain["alpha"], self.noise))
        probs, epistemic = (plain[k] * (after[k] + 1e-20) / (before[k] + 1e-20) for k in ("probs", "epistemic"))
        # The flow knows nothing of the input, so it has no grounds to change a label
        same = probs.argmax(1, keepdim=True) == plain["probs"].argmax(1, keepdim=True)
        probs = torch.where(same, probs / probs.sum(1, keepdim=True), plain["probs"])
        return {**plain, **decomposition(probs, epistemic.minimum(entropy(probs)))}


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


def _column(answers: list[Outputs], name: str) -> Tensor:
    return torch.cat([answer[name].cpu() for answer in answers])


class _Veto:
    """Refuses a flow that spoils the held-out NLL, as the paper does, or the detection of perturbed rows.

    Many perturbed rows are as good as familiar, and they hide a loss on the rest. So those that the Dirichlet catches
    are also judged apart.
    """

    @torch.no_grad()
    def __init__(self, plain: NetworkWithHead, context: FitContext, held: Rows) -> None:
        self.familiar = [plain(batch.inputs) for batch in held]
        self.strange = [plain(batch.inputs) for batch in perturbed_rows(held, context.network, HELD_ROWS)]
        self.labels = held.labels if held.labelled else _column(self.familiar, "probs").argmax(1)
        self.caught = _column(self.strange, "epistemic") > _column(self.familiar, "epistemic").quantile(CAUGHT)
        self.nll, self.aurocs = self._quality(self.familiar, self.strange)

    def _quality(self, familiar: list[Outputs], strange: list[Outputs]) -> tuple[float, Tensor]:
        nll = nn.functional.nll_loss(_column(familiar, "probs").clamp_min(1e-12).log(), self.labels)
        inside, outside = _column(familiar, "epistemic"), _column(strange, "epistemic")
        aurocs = [ood_score(inside, rows).auroc for rows in (outside, outside[self.caught]) if len(rows)]
        return float(nll), torch.tensor(aurocs)

    def __call__(self, head: FlowHead) -> bool:
        nll, aurocs = self._quality([*map(head.refine, self.familiar)], [*map(head.refine, self.strange)])
        return nll > self.nll + NLL_SLACK or bool((aurocs < self.aurocs - AUROC_SLACK).any())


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
    vetoes = _Veto(plain, context, held_rows) if veto else lambda _: False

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
