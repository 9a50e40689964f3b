"""What a stochastic-gradient chain samples: a Gaussian prior, and the scale of each weight under the posterior."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ..objective import Objective

CHANGED_LABELS = 0.1  # the share of predictions that a starting draw changes, which sets the default prior's width
SEARCH_ROWS = 1024
SEARCH_STEPS = 7
LOG2_WIDTHS = (-9.0, 2.0)


@dataclass(frozen=True)
class Posterior:
    """exp(−U / T), with U(θ) = Σ cross-entropy + ½ Σ_i precision_i (θ_i − mean_i)²."""

    mean: Tensor
    precision: Tensor
    scale: Tensor  # (precision + the Fisher's diagonal)^−½, a rough standard deviation of each weight
    width: float | None  # of a prior around the trained weights, relative to their size

    @classmethod
    def around_zero(cls, objective: Objective, precision: float) -> "Posterior":
        """The prior N(0, I / precision), which is weight decay."""
        precisions = torch.full_like(objective.trained, precision)
        return cls(torch.zeros_like(precisions), precisions, (precisions + objective.fisher_diagonal()).rsqrt(), None)

    @classmethod
    def around_trained(cls, objective: Objective, width: float | None) -> "Posterior":
        """A prior centred on the trained weights, with a standard deviation of `width` times each tensor's size.

        None finds, by bisection, the width at which a draw at `scale` changes `CHANGED_LABELS` of the model's
        predictions, which needs no tuning for the depth or for the scale of weights or inputs. The idea comes from the
        magnitude-aware flatness of Jiang et al. (2020), but the number is not theirs: they perturb each weight by its
        own size and bound the rise in training error, with no Fisher term.
        """
        sizes, fisher = objective.tensor_scales(), objective.fisher_diagonal()

        def at(width: float) -> "Posterior":
            precision = (width * sizes) ** -2
            return cls(objective.trained, precision, (precision + fisher).rsqrt(), width)

        if width is not None:
            return at(width)
        batches = list(islice(objective.batches, min(-(-SEARCH_ROWS // objective.batch_size), 32)))
        low, high = LOG2_WIDTHS
        with torch.no_grad():
            labels = [objective.logits(objective.trained, batch).argmax(1) for batch in batches]
            for _ in range(SEARCH_STEPS):
                middle = (low + high) / 2
                trial = at(2**middle)
                drawn = [objective.logits(trial.start(objective.trained, 1.0), batch).argmax(1) for batch in batches]
                changed = (torch.cat(drawn) != torch.cat(labels)).float().mean()
                low, high = (low, middle) if changed > CHANGED_LABELS else (middle, high)
        return at(2 ** ((low + high) / 2))

    def start(self, trained: Tensor, temperature: float) -> Tensor:
        """Where a chain begins: spread around the trained weights if the prior is, and otherwise at them.

        A chain is quick to settle along the directions that the data pins down, and far too slow to cross the
        prior along the rest. A draw starts it at equilibrium in those.
        """
        if self.width is None:
            return trained.clone()
        return trained + temperature**0.5 * self.scale * torch.randn_like(trained)
