"""What a student is given, and what it must offer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..dirichlet.measures import summarise_samples
from ..fitting.context import FitContext
from ..fitting.read import SAMPLE_ROWS
from ..inference.sampling import query
from .evidence import matching_log_evidence


class Lesson(NamedTuple):
    """A few rows, as the model and the teacher see them."""

    features: Tensor  # (rows, features), the input of the model's last layer
    logits: Tensor  # (rows, classes), the model's own
    teacher_logits: Tensor  # (rows, samples, classes)
    log_evidence: Tensor  # (rows, 1), the ln e at which the Dirichlet has the teacher's mutual information


@dataclass(frozen=True)
class Lessons:
    """What a student learns from. Iterating gives a `Lesson` at a time, over at most 8,192 training rows."""

    context: FitContext
    teacher: Any

    def __iter__(self) -> Iterator[Lesson]:
        network = self.context.network
        for batch in self.context.rows.sample(SAMPLE_ROWS):
            seen = network.observe([batch])
            samples = torch.cat(list(query(self.teacher, network, batch, seen)))
            information = summarise_samples(samples)["epistemic"][:, None]
            yield Lesson(
                seen.features, seen.logits, samples, matching_log_evidence(seen.logits.softmax(1), information)
            )


@runtime_checkable
class Student(Protocol):
    """Anything that learns how much evidence each row has. It needs no base class.

    The distiller adds the other scores, the temperature and the threshold. One that has ``check_settings()`` gets that
    call before any work is done.
    """

    def distil(self, lessons: Lessons) -> nn.Module:
        """Learn each row's evidence e from `lessons`.

        Returns
        -------
        Module
            From an object with ``features`` and ``logits``, as a `Lesson` has, to ln e shaped (rows, 1).
        """


def check_distilled(module: Any, student: Student, context: FitContext) -> None:
    """Refuse what `distil` returned unless it gives a finite ln e per row. Other shapes could broadcast unnoticed."""
    who = f"{type(student).__name__}.distil"
    if not isinstance(module, nn.Module):
        raise TypeError(f"{who} returned a {type(module).__name__}. Return a torch.nn.Module that gives ln e.")
    seen = context.held_out.activations
    with torch.no_grad():
        values = module.cpu().eval()(seen)
    expected = (torch.float32, (len(seen.logits), 1))
    found = (values.dtype, tuple(values.shape)) if isinstance(values, Tensor) else type(values).__name__
    if found != expected:
        raise ValueError(f"The module from {who} gave {found}. Expected ln e as a tensor shaped (rows, 1): {expected}.")
    if not values.isfinite().all():
        raise ValueError(f"The module from {who} gave NaN or infinity on held-out rows. Check that its fit converged.")
