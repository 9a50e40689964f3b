"""Training a flow on a teacher's samples, and predicting through it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.network import Observation
from ..adapters.rows import Batch, Rows
from ..dirichlet.flow import SimplexFlow
from ..dirichlet.measures import decomposition, summarise_samples
from ..dirichlet.simplex import dirichlet_noise, sample_log_probs
from ..job import Job
from ..parts import Part
from ..readout import Outputs, Readout
from ..runtime import progress
from ..training import Schedule, train
from .teaching import query
from .transfer import perturbed_rows

PREDICTION_SAMPLES = 32
TEACHER_SAMPLES = 8  # kept per row
TRAINING_ROWS = 2048
HELD_ROWS = 512
NLL_SLACK = 0.01  # the most that refinement may add to the held-out NLL


def _top_first(alpha: Tensor) -> Tensor:
    """Each row's classes, rotated to start at its top one, so that the flow treats all predicted classes alike."""
    classes = alpha.shape[1]
    return (torch.arange(classes, device=alpha.device) + alpha.argmax(1, keepdim=True)) % classes


class FlowHead(Part):
    """A Dirichlet head, refined.

    Means and mutual information come from fixed draws, with the Dirichlet's exact values as a control variate: each
    is the exact value times the ratio of the estimates with and without the flow. "alpha" stays the Dirichlet's.
    """

    base: nn.Module
    flow: SimplexFlow
    noise: Tensor

    def forward(self, seen: Observation) -> Outputs:
        return self.refine(self.base(seen))

    def draw(self, alpha: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities drawn from the Dirichlet, and the same carried through the flow."""
        order = _top_first(alpha)
        draws = sample_log_probs(alpha.gather(1, order), noise)
        back = order.argsort(1)[:, None].expand_as(draws)
        return draws.gather(2, back), self.flow(draws).gather(2, back)

    def refine(self, plain: Outputs) -> Outputs:
        before, after = map(summarise_samples, self.draw(plain["alpha"], self.noise))
        probs, epistemic = (plain[k] * (after[k] + 1e-20) / (before[k] + 1e-20) for k in ("probs", "epistemic"))
        probs = probs / probs.sum(1, keepdim=True)
        ceiling = -torch.xlogy(probs, probs).sum(1)
        return {"alpha": plain["alpha"], **decomposition(probs, epistemic.minimum(ceiling))}


@torch.no_grad()
def _examples(plain: Readout, teacher: Any, job: Job, rows: Rows) -> Rows:
    """For each row, the α to refine and a few of the teacher's samples."""
    head: Any = plain.head
    batches = []
    for batch in progress(rows, "Querying the teacher", job.verbose):
        seen = plain.network(batch.inputs)
        # The flow learns what the distilled Dirichlet misses. It never sees the discount, so it cannot undo it.
        alpha = head.imitation(seen) if hasattr(head, "imitation") else head(seen)["alpha"]
        logits = torch.cat([_few(part) for part in query(teacher, job.network, batch)])
        order = _top_first(alpha.cpu())
        log_probs = logits.gather(2, order[:, None].expand_as(logits)).log_softmax(2)
        batches.append(Batch({"alpha": alpha.cpu().gather(1, order), "log_probs": log_probs}))
    return Rows(batches)


def _few(logits: Tensor) -> Tensor:
    rows, samples, _ = logits.shape
    return logits[torch.arange(rows)[:, None], torch.rand(rows, samples).argsort(1)[:, :TEACHER_SAMPLES]]


def fit_flow(
    plain: Readout, teacher: Any, job: Job, n_couplings: int, steps: int, learning_rate: float
) -> tuple[FlowHead, float]:
    """The refined head, and the held-out log-likelihood that it gains per sample. No gain means the identity.

    Like the paper, training also watches the held-out NLL, and passes over weights that spoil it.
    """
    network, device = plain.network, plain.network.device
    rows = job.rows.sample(TRAINING_ROWS // 2)
    training = _examples(plain, teacher, job, rows + perturbed_rows(rows, job.network, len(rows)))
    held_rows = job.held.sample(HELD_ROWS)
    held = _examples(plain, teacher, job, held_rows)
    flow = SimplexFlow(network.n_classes, n_couplings)
    head = FlowHead(base=plain.head, flow=flow, noise=dirichlet_noise(PREDICTION_SAMPLES, network.n_classes)).to(device)
    with torch.no_grad():
        answers = [plain(batch.inputs) for batch in held_rows]
    probs = torch.cat([answer["probs"] for answer in answers])
    labels = held_rows.labels.to(device) if held_rows.labelled else probs.argmax(1)

    def nll(probs: Tensor) -> float:
        return float(nn.functional.nll_loss(probs.clamp_min(1e-12).log(), labels))

    def loss(batch: Batch) -> Tensor:
        return -flow.log_density(batch.inputs["log_probs"], batch.inputs["alpha"]).mean()

    def validate() -> float:
        if nll(torch.cat([head.refine(answer)["probs"] for answer in answers])) > nll(probs) + NLL_SLACK:
            return math.inf
        return sum(float(loss(batch.map(lambda t: t.to(device)))) * len(batch) for batch in held) / len(held)

    schedule = Schedule(None, learning_rate, 128, 0.0, patience=5, min_epochs=1, min_steps=steps, max_epochs=steps)
    losses = train(
        flow, loss, training, schedule, validate=validate, start_counts=True, description="Flow", verbose=job.verbose
    )
    return head, losses[0] - min(losses)
