"""What one pass over the training data leaves behind: sums, and a bounded sample of observations."""

import copy
from collections.abc import Iterable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Batch
from ..data.rows import Reservoir
from ..models.activations import Activations
from ..models.network import Network
from .statistics import means_of_sums

MAX_WIDTH = 32_768  # features or classes
MAX_SQUARE = 8192  # the side of a float64 matrix, for a method that needs one
CHEAP_SQUARE = 1024  # and for one that can do without
SAMPLE_ROWS = 20_000
SAMPLE_BYTES = 2**28


class Summary:
    """Sufficient statistics of the last features φ and the probabilities p, in float64 on the CPU.

    Each position counts as a row. Its class is its label or, without one, its predicted class.
    """

    def __init__(self, network: Network, widest: int = MAX_SQUARE) -> None:
        """A square matrix whose side would pass `widest` is None."""
        features, classes = network.n_features, network.n_classes
        check_width(network, MAX_WIDTH)
        zeros = partial(torch.zeros, dtype=torch.float64)
        self.class_counts, self.class_sums = zeros(classes), zeros(classes, features)
        self.gram = zeros(features, features) if features <= widest else None  # Σ φ φᵀ
        self._likelihood = network.task.likelihood
        coupled = classes <= widest and not self._likelihood.independent  # a sigmoid's Fisher information is diagonal
        self._confusion = zeros(classes, classes) if coupled else None  # Σ p pᵀ
        self.fisher_diagonal = zeros(classes)  # Σ p (1 − p)
        self._reservoir = Reservoir(SAMPLE_ROWS // (1 if features + classes <= 2048 else 2), SAMPLE_BYTES)
        self._withdrawn = zeros(0)  # the keys of rows

    def _accumulate(self, seen: Activations, y: Tensor | None, sign: int) -> Tensor:
        features = seen.features.double()
        y = seen.logits.argmax(1) if y is None else self._likelihood.group(seen.logits, y.cpu())
        classes = len(self.class_counts)
        self.class_counts += sign * y.bincount(minlength=classes)
        self.class_sums.index_add_(0, y, features, alpha=sign)
        if self.gram is not None:
            self.gram.addmm_(features.T, features, alpha=sign)
        if self._confusion is not None:
            probs = F.threshold(seen.logits.softmax(1), 1e-15, 0)  # no slow denormals
            self._confusion.add_(probs.T @ probs, alpha=sign)
        self.fisher_diagonal.add_(self._likelihood.fisher_diagonal(seen.logits).sum(0), alpha=sign)
        return y

    def add(self, seen: Activations, y: Tensor | None) -> None:
        self._reservoir.add(Batch(seen.columns(), self._accumulate(seen, y, 1)))

    def add_positions(self, positions: Batch) -> None:
        """What `sampled_positions` gives, which `withdraw` can take back."""
        if len(positions):
            classes = self._accumulate(Activations.from_columns(positions.inputs), positions.y, 1)
            kept = Batch(positions.inputs, classes, {"row_key": positions.extra["row_key"]})
            self._reservoir.add(kept, positions.extra["key"])

    def withdraw(self, positions: Batch) -> None:
        """Take back the positions of some rows."""
        if len(positions):
            self._accumulate(Activations.from_columns(positions.inputs), positions.y, -1)
            self._withdrawn = torch.cat([self._withdrawn, positions.extra["row_key"].unique()])

    def without(self, positions: Iterable[Batch]) -> "Summary":
        """A copy, less the positions of some rows."""
        sample, other = self._sample, copy.copy(self)
        vars(other).update({name: x.clone() for name, x in vars(self).items() if isinstance(x, Tensor)})
        for some in positions:
            other.withdraw(some)
        vars(other)["_sample"] = other._kept(sample)
        return other

    @property
    def count(self) -> int:
        return int(self.class_counts.sum())

    @cached_property
    def _sample(self) -> Batch:
        (batch,) = self._reservoir.rows().groups
        return self._kept(batch)

    def _kept(self, batch: Batch) -> Batch:
        keep = ~torch.isin(batch.extra.get("row_key", batch.extra["key"]), self._withdrawn)
        return batch if keep.all() or not keep.any() else batch.take(keep)

    @property
    def sample(self) -> Activations:
        """A uniform sample of the rows."""
        return Activations.from_columns(self._sample.inputs)

    @property
    def sample_classes(self) -> Tensor:
        return self._sample.labels

    @property
    def class_means(self) -> Tensor:
        return means_of_sums(self.class_sums, self.class_counts)

    @property
    def fisher(self) -> Tensor | None:
        """Σ diag(p) − p pᵀ. Its rows sum to zero, which gives the diagonal without cancellation."""
        if self._confusion is None:
            return None
        between = self._confusion.clone().fill_diagonal_(0)
        return between.sum(1).diag() - between

    @property
    def within_covariance(self) -> Tensor:
        """The covariance of the features about their class means."""
        assert self.gram is not None
        means = self.class_means
        return (self.gram - means.T @ (self.class_counts[:, None] * means)) / self.count


def check_width(network: Network, limit: int = MAX_SQUARE) -> None:
    if max(network.n_features, network.n_classes) > limit:
        other = f" DirichletDistiller's defaults take {MAX_WIDTH:,}." * (limit < MAX_WIDTH)
        raise ValueError(
            f"The model has {network.n_features:,} last features and {network.n_classes:,} classes, and the limit for "
            f"each is {limit:,}. Narrow the last layer or its input, or name a narrower layer with head=.{other}"
        )
