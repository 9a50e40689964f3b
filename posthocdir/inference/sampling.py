"""Posteriors as fitted methods, and the one way to ask any teacher for its samples."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, Whole, check_logits
from ..dirichlet.measures import entropy, summarise_samples
from ..models.activations import Activations
from ..models.headed import Outputs, PositionHead
from ..models.network import Network
from ..runtime.fitted import FittedModule
from ..runtime.generators import borrowed
from ..runtime.pieces import in_slices
from ..runtime.precision import full_precision, head_precision
from ..tasks.layouts import Row
from ..tasks.likelihoods import Categorical
from ..tasks.task import ONE_CLASS, Task
from .predictor import Predictor

QUERY_VALUES = 2**14  # rows × classes per query, since every sample multiplies it
CACHED_VALUES = 2**17  # of the samples that are summarised at a time, which then stay in the processor's cache
LEAST = 1e-30  # of a probability whose logarithm is taken
Known = tuple[Network, Tensor]  # a network that has already run on the inputs, and its logits


def summarise_draws(samples: Tensor, likelihood: Categorical) -> Outputs:
    """The mean "probs", with the classes second, and "epistemic", of logits shaped (positions, samples, outputs)."""
    choices = likelihood.choices(samples, -1).movedim(1, -2)
    size = max(CACHED_VALUES // choices.shape[1:].numel(), 1) if samples.is_cpu else samples.shape[0]

    def summarised(some: slice | None) -> Outputs:
        found = summarise_samples(choices if some is None else choices[some])
        return {"probs": found["probs"].movedim(-1, 1), "epistemic": found["epistemic"]}

    return in_slices(summarised, samples.shape[0], size)


def _posterior(probs: Tensor, epistemic: Tensor, likelihood: Categorical) -> Outputs:
    total = entropy(probs, 1).maximum(epistemic)
    measures = {"total": total, "aleatoric": total - epistemic, "epistemic": epistemic}
    return {"probs": probs, **measures, "score": likelihood.per_position(epistemic)}


class SampledHead(PositionHead):
    """A posterior over the last layer only, so that one forward pass serves.

    What its spread does to the probabilities is interpolated, and not they themselves, so that edges stay sharp.
    """

    def sample_logits(self, seen: Activations) -> Tensor:
        raise NotImplementedError

    def thinned(self, pairs: int) -> "SampledHead":
        """With fewer draws, where those are cheap to drop."""
        return self

    def positions_at_once(self, outputs: int) -> int:
        return max(QUERY_VALUES // outputs, 8)

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        found = summarise_draws(self.sample_logits(seen), likelihood)
        change = found["probs"].clamp_min(LEAST).log() - _log_probs(seen.logits, likelihood)
        return {"change": change, "epistemic": found["epistemic"]}

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        probs = (_log_probs(logits, likelihood) + measured["change"]).softmax(1)
        return _posterior(probs, measured["epistemic"], likelihood)


def _log_probs(logits: Tensor, likelihood: Categorical) -> Tensor:
    return likelihood.choices(logits).log_softmax(1).clamp_min(math.log(LEAST))


class SampledNetwork(FittedModule):
    """A posterior that needs a forward pass per sample."""

    def sample_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """Shaped (rows, samples, outputs, *positions)."""
        raise NotImplementedError

    def forward(self, inputs: dict[str, Tensor], task: Task = ONE_CLASS) -> Outputs:
        """As a head answers, with the mean "logits", and a "scale" that is finite only if the inputs are."""
        with head_precision():  # rounding would pass for disagreement
            samples = self.sample_logits(inputs)
            logits, flat = samples.mean(1), flat_samples(samples, task.layout)
            found = {k: task.layout.unflatten(x, logits) for k, x in summarise_draws(flat, task.likelihood).items()}
            outputs = _posterior(found["probs"], found["epistemic"], task.likelihood)
        rows = [] if isinstance(inputs, Whole) else [x for x in inputs.values() if isinstance(x, Tensor)]
        sums = [x.reshape(x.shape[0], -1).to(logits).nan_to_num(0.0, math.inf, math.inf).sum(1) for x in rows]
        return {**outputs, "logits": logits, "scale": sum(sums, logits.new_zeros(logits.shape[0]))}


def flat_samples(samples: Tensor, layout: Row) -> Tensor:
    """From (rows, samples, outputs, *positions) to (all rows' positions, samples, outputs)."""
    return layout.flatten(samples.flatten(1, 2)).unflatten(1, samples.shape[1:3])


class Members(SampledNetwork):
    """One network per sample."""

    networks: list[Network]

    def sample_logits(self, inputs: dict[str, Tensor], known: Known | None = None) -> Tensor:
        logits = [
            known[1].to(network.device) if known and network is known[0] else network(inputs).logits
            for network in self.networks
        ]
        return self.combine(torch.stack(logits, 1))

    def combine(self, logits: Tensor) -> Tensor:
        """The samples, from each network's logits."""
        return logits


@torch.no_grad()
@full_precision()
def posterior_logits(predictor: Predictor, batch: Batch, seen: Activations | None = None) -> Tensor:
    """Logits on the CPU, shaped (rows, samples, classes). `seen`, from the predictor's network, may save a pass."""
    method: Any = predictor.method
    if isinstance(method, Members) and seen is not None:
        logits = method.sample_logits(batch.inputs, (predictor.network, seen.logits))
    elif not predictor.one_pass:
        logits = method.sample_logits(batch.inputs)
    else:
        head: Any = method.head
        if seen is None or method.network is not predictor.network:
            seen = method.network.observe([batch])
        layout, device = method.network.task.layout, method.network.device
        flat = torch.cat([head.sample_logits(part) for part in seen.flattened(layout).chunks(device)])
        logits = layout.unflatten(flat, seen.features)
    check_logits(logits, batch)
    return logits.cpu()


def own_predictor(teacher: Any) -> Predictor | None:
    """That of a teacher from this library. A user's has none."""
    return predictor if isinstance(predictor := getattr(teacher, "predictor_", None), Predictor) else None


def query(teacher: Any, network: Network, batch: Batch, seen: Activations | None = None) -> Iterator[Tensor]:
    """The teacher's logits, shaped (rows, samples, classes, *positions), a few rows at a time.

    `seen` is what `network` saw of the batch, and may save a pass.
    """
    step = max(QUERY_VALUES // network.n_classes, 8) if batch.separable or network.task.single else len(batch)
    for start in range(0, len(batch), step):
        rows = slice(start, start + step)
        part = batch.take(rows)
        if (predictor := own_predictor(teacher)) is not None:
            known = seen.take(rows) if seen is not None and predictor.network is network else None
            logits = posterior_logits(predictor, part, known)
        else:
            with torch.no_grad(), borrowed():
                logits = torch.as_tensor(teacher.sample_logits(network.user_inputs(part.inputs))).float().cpu()
            logits = logits[part.inputs.wanted] if isinstance(part.inputs, Whole) else logits
        shaped = logits.ndim == 3 or (logits.ndim > 3 and network.task.layout.has_positions)
        if not shaped or (len(logits), logits.shape[2]) != (len(part), network.n_classes) or logits.shape[1] < 2:
            raise ValueError(
                f"The teacher's sample_logits gave the shape {tuple(logits.shape)}. Expected (rows, samples, classes) "
                f"= ({len(part)}, 2 or more, {network.n_classes})."
            )
        check_logits(logits)
        yield logits
