"""The Laplace approximation."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from sklearn.base import clone
from torch import nn

from ...data.batch import Batch
from ...data.rows import Rows
from ...fitting.context import FitContext, Need
from ...fitting.summary import check_width
from ...models.headed import NetworkWithHead
from ...models.network import Network
from ...runtime.arguments import check_choice, check_count, check_positive
from ...tasks.task import refuse_for
from ..base import PosteriorEstimator
from ..last_layer import LastLayer, check_draws, last_layer_size
from ..weights import Logits, check_copies, working_copy
from .curvature import Gaussian, check_dense
from .kronecker import fit_kronecker
from .linearised import factored_weights, linearised, named_weights, weights_that_run

SAMPLE_VALUES = 4096  # samples × classes that a last-layer posterior can afford for a row
SAMPLE_COUNTS = (512, 256, 128)  # powers of two, which balance Sobol points


@dataclass(kw_only=True, eq=False, repr=False)
class Laplace(PosteriorEstimator):
    """A Gaussian posterior around the trained weights θ, with precision H + δ I. It needs no labels.

    H is the Gauss-Newton matrix of the cross-entropy, summed over the training rows, at temperature 1. Samples are
    those of the network linearised at θ (Immer et al., 2021), and come in opposite pairs.

    Parameters
    ----------
    weights : {"last_layer", "all", "subnetwork"}
        Which weights are uncertain.
    curvature : {"auto", "kron", "full", "diag"}
        The structure of H. "auto" is "kron", or "full" for a subnetwork given by its size. The last layer's
        Kronecker factors are streamed in closed form, and laplace-torch (Daxberger et al., 2021) supplies the rest.
        Past 1,024 features or classes "auto" approximates that factor, and "kron" keeps it whole, up to 8,192.
    subnetwork : int or sequence of str
        For ``weights="subnetwork"``: that many of the largest weights, or the named modules and parameters.
    prior_precision : float, {"marginal", "validation"} or None
        δ. "marginal" maximises the marginal likelihood. "validation", for the last layer's Kronecker factors, then
        raises it until the posterior's spread costs at most 0.01 of held-out NLL. None is "marginal", but in a
        `DirichletDistiller` it is "validation" where that applies.
    n_samples : int or None
        Rounded up to an even number. None is 64 to 512 for the last layer, fewer with more classes, and 16 past 256
        classes under the prior "validation". Otherwise it is 32, since each pair then costs a forward pass.
    max_rows : int
        laplace-torch measures H on a random sample of at most this many rows, and it is scaled up to all of them.

    Attributes
    ----------
    prior_precision_ : float
    """

    weights: str = "last_layer"
    curvature: str = "auto"
    subnetwork: int | Sequence[str] = 1000
    prior_precision: float | str | None = None
    n_samples: int | None = None
    max_rows: int = 2048

    _takes_tasks = True

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_choice(self.weights, "weights", ("last_layer", "all", "subnetwork"))
        check_choice(self.curvature, "curvature", ("auto", "kron", "full", "diag"))
        if not closed_form(self):
            refuse_for(self.task, f"Laplace(weights={self.weights!r}, curvature={self.curvature!r})")
        if isinstance(self.prior_precision, str):
            check_choice(self.prior_precision, "prior_precision", ("marginal", "validation")[: 1 + closed_form(self)])
        else:
            check_positive(self.prior_precision, "prior_precision", optional=True)
        check_count(2 if self.n_samples is None else self.n_samples, "n_samples", 2)
        check_count(self.max_rows, "max_rows")
        if not isinstance(self.subnetwork, Sequence):
            check_count(self.subnetwork, "subnetwork")
        elif not self.subnetwork or not all(isinstance(name, str) for name in self.subnetwork):
            raise ValueError(f"subnetwork={self.subnetwork!r} is not valid. Pass a number of weights, or layer names.")
        elif self.weights != "subnetwork":
            raise ValueError(f"weights={self.weights!r} would ignore subnetwork=. Pass weights='subnetwork'.")
        if self._largest() and self.curvature == "kron":
            raise ValueError("Kronecker factors cover whole layers. Name layers in subnetwork=, or use 'full'.")

    def _largest(self) -> int | None:
        """The size of a subnetwork that is chosen by magnitude."""
        return int(self.subnetwork) if self.weights == "subnetwork" and isinstance(self.subnetwork, Integral) else None

    def _structure(self) -> str:
        return self.curvature if self.curvature != "auto" else "full" if self._largest() else "kron"

    def _pairs(self, network: Network) -> int:
        affordable = [count for count in SAMPLE_COUNTS if count * network.n_classes <= SAMPLE_VALUES]
        least = 16 if self.prior_precision == "validation" and network.n_classes > 256 else 64
        default = max(affordable, default=least) if self.weights == "last_layer" else 32
        return -(-(self.n_samples or default) // 2)

    def _names(self, model: nn.Module) -> list[str]:
        """The parameters to differentiate."""
        given = [self.subnetwork] if isinstance(self.subnetwork, str) else self.subnetwork
        names = named_weights(model, given if isinstance(given, Sequence) else None)
        return factored_weights(model, names) if self._structure() == "kron" else names

    def _data_needed(self) -> Need:
        return Need.SQUARES if closed_form(self) and self.curvature == "kron" else Need.SUMMARY

    def _runs_network(self) -> bool:
        return self.weights != "last_layer"

    def _check_network(self, network: Network) -> None:
        structure = self._structure()
        if self.weights == "last_layer":
            if self.curvature == "kron":
                check_width(network)
            if structure != "kron":
                check_dense(structure, last_layer_size(network), last_layer_size(network), network.n_classes)
                check_draws(network, 2 * self._pairs(network))
            return
        network.require_separable("Laplace below the last layer")
        check_copies(network, self._pairs(network), "Pass a smaller n_samples, or weights='last_layer'.")
        size = sum(network.model.get_parameter(name).numel() for name in self._names(network.model))
        if structure != "kron":
            check_dense(structure, min(self._largest() or size, size), size, network.n_classes)

    def _solve(self, context: FitContext) -> nn.Module:
        network, structure, pairs = context.network, self._structure(), self._pairs(context.network)
        given = None if isinstance(self.prior_precision, str) else self.prior_precision
        if closed_form(self):
            judge = context.held_out if self.prior_precision == "validation" else None
            head, self.prior_precision_ = fit_kronecker(network, context.summary, given, 2 * pairs, judge)
            return NetworkWithHead(network=network, head=head)
        gaussian = Gaussian(
            structure, network.n_classes, context.summary.count, given, context.verbose, self._largest()
        )
        if self.weights == "last_layer":
            layer = LastLayer(context).double()
            features = Rows([Batch({"features": context.summary.sample.features})]).sample(self.max_rows)
            shifts, self.prior_precision_ = gaussian.draw(layer, features, pairs)
            return layer.readout(network, [*shifts, *-shifts])
        copy, rows = working_copy(network), context.rows.sample(self.max_rows)
        names = self._names(copy.model)
        if structure == "kron":
            names = weights_that_run(copy, names, next(iter(rows)).take(slice(2)).inputs)
        for name, parameter in copy.model.named_parameters():
            parameter.requires_grad_(name in names)
        shifts, self.prior_precision_ = gaussian.draw(Logits(copy), rows, pairs)
        return linearised(network, names, shifts)


def closed_form(laplace: Laplace) -> bool:
    return laplace.weights == "last_layer" and laplace.curvature in ("auto", "kron")


def for_a_student(teacher: Any) -> Any:
    """The teacher that a distiller fits. A student takes on its spread, so an open choice of prior is validated."""
    teacher = Laplace() if teacher is None else teacher
    if isinstance(teacher, Laplace) and teacher.prior_precision is None and closed_form(teacher):
        return clone(teacher).set_params(prior_precision="validation")
    return teacher
