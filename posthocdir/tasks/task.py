"""A task: where in a row the predictions lie, and what the model's outputs stand for.

Inside the library, values by class are shaped (rows, classes, *predictions), and all others (rows, *predictions). A
row's predictions are its labels, if each has a sigmoid, and then its positions. One class per row has neither.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .labels import encode_labels
from .layouts import Grid, Row, Sequence
from .likelihoods import Bernoulli, Categorical

OFFERED = (
    "With task= there are DirichletDistiller with its head student; the teachers Laplace, Ensemble and MCDropout; and "
    "the methods Softmax, Mahalanobis and KNN. They have every call but flows, samples and fidelity."
)


@dataclass(frozen=True)
class Task:
    name: str | None  # the value of ``task=``
    layout: Row
    likelihood: Categorical

    @property
    def single(self) -> bool:
        """Whether a row has one prediction."""
        return not (self.layout.has_positions or self.likelihood.independent)

    @property
    def unit(self) -> str:
        """What one prediction is called."""
        return "label" if self.likelihood.independent else self.layout.unit

    def encode(self, labels: Any, classes: np.ndarray, ignore_index: Any = None) -> Tensor:
        """A batch's labels as class indices, with rows on the first axis."""
        ignored, void = [] if ignore_index is None else [ignore_index], self.layout.void
        if self.single:
            return encode_labels(labels, classes, ignored)
        if void is not None and void >= len(classes) and void not in classes.tolist():
            ignored += [] if self.likelihood.independent else [void]  # in a region's mask it more likely means "on"
        return self.likelihood.encode(self.layout.stacked(labels), classes, ignored)

    def aligned(self, y: Tensor, logits: Tensor) -> Tensor:
        """Encoded labels, on the positions of `logits`."""
        return self.layout.picked(y, logits) if self.likelihood.independent else self.layout.aligned(y, logits)

    def arranged(self, x: Tensor, by_class: bool = False) -> Tensor:
        """In the order of `Uncertainty`: rows, positions, labels and then, for values `by_class`, classes."""
        if self.likelihood.independent and self.layout.has_positions:
            x = x.movedim(1 + by_class, -1)
        return x.movedim(1, -1) if by_class and x.ndim > 2 else x


ONE_CLASS = Task(None, Row(), Categorical())
TASKS = {  # by their names in files
    None: ONE_CLASS,
    "pixels": Task("pixels", Grid(), Categorical()),
    "regions": Task("pixels", Grid(), Bernoulli()),
    "tokens": Task("tokens", Sequence(), Categorical()),
    "multilabel": Task("multilabel", Row(), Bernoulli()),
}
TASK_NAMES = tuple(dict.fromkeys(task.name for task in TASKS.values()))


def refuse_for(task: str | None, what: str) -> None:
    """Refuse `what`, by name, unless there is one class per row."""
    if task is not None:
        raise ValueError(f"{what} needs one class per row, and is not offered for task={task!r}. {OFFERED}")
