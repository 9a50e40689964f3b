"""The protocol of a head, and the usual shape of a fitted method: one run of a network, then a small head."""

from typing import Any

from torch import Tensor

from ..runtime.fitted import FittedModule
from ..runtime.pieces import in_tiles
from ..runtime.precision import head_precision
from ..tasks.likelihoods import Categorical
from ..tasks.task import ONE_CLASS, Task
from .activations import Activations
from .network import Network

Outputs = dict[str, Tensor]


class Head(FittedModule):
    """From a network's activations to an answer. Every caller of a head keeps to these members.

    The answer has "probs", "total" and "score", and may have the other fields of `Uncertainty`, with class indices as
    "label". It may add "causes", with a column for each of `cause_names`; "rival", which helps to tell the risk; and
    "points", its `coordinates` of a row with one position.
    """

    def forward(self, seen: Activations) -> Outputs:
        """The answer for one class per row."""
        raise NotImplementedError

    def answer(self, maps: Activations, task: Task) -> Outputs:
        """The answer for `task`. Only a `PositionHead` serves more than one class per row."""
        return self(maps)

    def calibrated(self, held_out: Any, false_alarm_rate: float) -> "Head":
        """A head with whatever it sets on a `HeldOut`. It needs no training row, so `update` calls it too."""
        return self

    def cross_fitted(self, fold: Any, held_out: Any, false_alarm_rate: float) -> "Head":
        """This calibrated head, had it been fitted without some of the held-out rows, as `fold` was."""
        return fold.calibrated(held_out, false_alarm_rate)

    @property
    def frozen(self) -> bool:
        """Whether it comes from an older file, so that `calibrated` cannot change it."""
        return False

    def coordinates(self, seen: Activations) -> Tensor:
        """Each position in the space where the score measures distances."""
        return seen.features

    @property
    def cause_names(self) -> list[str]:
        return []

    def explain(self, seen: Activations) -> Outputs:
        """The named parts of each position's score. Empty for a score that has none."""
        return {}


class PositionHead(Head):
    """A head for every task. It measures flat positions, and predicts from those measures and the logits.

    The two are apart because the features of an image lie on a coarser grid than its logits do.
    """

    def measure(self, seen: Activations, likelihood: Categorical) -> Outputs:
        """All that needs more than the logits. Each value has the positions on its first axis."""
        return {}

    def predict(self, logits: Tensor, measured: Outputs, likelihood: Categorical) -> Outputs:
        """The answer, with the classes on the second axis and one "score" for each position.

        The logits are shaped (rows, outputs, *positions), and each measure but "causes" (rows, ..., *positions).
        """
        raise NotImplementedError

    def positions_at_once(self, outputs: int) -> int:
        """How many `measure` takes at a time, for a model with that many outputs."""
        return 512

    def forward(self, seen: Activations) -> Outputs:
        return self.answer(seen, ONE_CLASS)

    def answer(self, maps: Activations, task: Task) -> Outputs:
        layout, likelihood, seen = task.layout, task.likelihood, maps.flattened(task.layout)

        def predict(logits: Tensor, *values: Tensor) -> Outputs:
            return self.predict(logits, dict(zip(measured, values, strict=True)), likelihood)

        flat = seen.in_slices(lambda some: self.measure(some, likelihood), self.positions_at_once(seen.logits.shape[1]))
        measured = {name: layout.unflatten(values, maps.features) for name, values in flat.items()}
        passed_on = {name: measured.pop(name) for name in ("causes", "points") if name in measured}
        resized = (layout.resized(values, maps.logits) for values in measured.values())
        return in_tiles(predict, maps.logits, *resized) | passed_on


class NetworkWithHead(FittedModule):
    """Maps a dict of inputs to the head's answer, and to the network's own "logits"."""

    network: Network
    head: Head

    def forward(self, inputs: dict[str, Tensor]) -> Outputs:
        seen = self.network(inputs)
        with head_precision():
            return {**self.head.answer(seen, self.network.task), "logits": seen.logits}
