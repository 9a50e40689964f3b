"""The main estimator."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .fitting.context import FitContext, Need
from .flow.estimator import DirichletEstimator
from .inference.reading import one_class_predictor, predictor_of, read_batches
from .inference.sampling import query
from .models.headed import NetworkWithHead
from .models.network import Network
from .ood.scores import LAYER
from .results import Explanation, Fidelity
from .runtime.arguments import check_choice
from .runtime.arrays import joined
from .runtime.generators import borrowed
from .students import HeadStudent, NetworkStudent
from .students.dirichlet_head import dirichlet_head
from .students.fidelity import measure_fidelity
from .students.network import ExponentialHead
from .students.protocol import Lessons, Student, check_distilled
from .tasks.task import refuse_for
from .teachers import Laplace
from .teachers.fitting import check_teacher, check_teacher_network, fit_teacher, teacher_needs
from .teachers.laplace.estimator import for_a_student

STUDENTS: dict[str, Callable[[], Student]] = {"head": HeadStudent, "network": NetworkStudent}


class _Parts(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        """``parts["layers"]`` is the inner layers' parts together. Scores that earlier releases summed are 0."""
        if "prototypes" not in self or name not in ("layers", "features", "rival_class", "faintness"):
            raise KeyError(name)
        layers = [part for key, part in self.items() if name == "layers" and key.startswith(LAYER)]
        return sum(layers, np.zeros_like(self["prototypes"]))


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletDistiller(DirichletEstimator):
    """Distils a Bayesian teacher into a Dirichlet model that answers in one forward pass.

    The distillation is that of Wang and Ji, "Beyond Dirichlet-based Models", Section 4.1. It also takes every argument
    of `UncertaintyEstimator`.

    Parameters
    ----------
    teacher : Teacher or None
        None means ``Laplace()``. One of this library's is cloned and fitted; wrap it in scikit-learn's
        ``FrozenEstimator`` to reuse a fitted one. Any other object needs only ``sample_logits(x)``.
    student : {"head", "network"} or Student
        Whether to leave the network frozen, as `HeadStudent` does, or to train a copy of it, as `NetworkStudent` does.
    support : bool
        Whether to add out-of-distribution scores to the teacher's. False gives pure distillation.
    flow : bool
        Whether `fit` ends with `refine_with_flow`.

    Attributes
    ----------
    teacher_
        The fitted teacher. Predictions do not use it.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> uq = DirichletDistiller(random_state=0).fit(X, y)
    >>> uq.predict_uncertainty(np.stack([X[0], 10 * X[0]])).is_ood.tolist()
    [False, True]
    """

    teacher: Any = field(default=None, kw_only=False)
    student: Any = "head"
    support: bool = True
    flow: bool = False

    _takes_tasks = True

    @property
    def _student(self) -> Student:
        if isinstance(self.student, Student) and not isinstance(self.student, type):
            return self.student
        check_choice(self.student, "student", STUDENTS)
        return STUDENTS[self.student]()

    def set_params(self, **params: Any) -> "DirichletDistiller":
        """As in scikit-learn. ``teacher__…`` and ``student__…`` also reach the defaults.

        Returns
        -------
        self
        """
        if any(key.startswith("teacher__") for key in params) and params.get("teacher", self.teacher) is None:
            params["teacher"] = Laplace()
        if any(key.startswith("student__") for key in params) and params.get("student", self.student) in STUDENTS:
            params["student"] = STUDENTS[params.get("student", self.student)]()
        return super().set_params(**params)

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_teacher(self.teacher, data, self.task)
        if type(self._student) is not HeadStudent:
            refuse_for(self.task, type(self._student).__name__)
        elif self.flow or self._student.loss != "mutual_information":
            refuse_for(self.task, "flow=True" if self.flow else f"HeadStudent(loss={self._student.loss!r})")
        getattr(self._student, "check_settings", lambda: None)()
        if self.support and (link := getattr(self._student, "link", None)) in ("exp", "plain_exp"):
            raise ValueError(f"link={link!r} has no evidence to discount. Pass support=False.")

    def _data_needed(self) -> Need:
        if isinstance(self._student, NetworkStudent):
            return max(teacher_needs(self.teacher), Need.PASSES)
        return max(teacher_needs(self.teacher), Need.SUMMARY if self.support else Need.SAMPLE)

    def _reads_layers(self) -> bool:
        return self.support

    def _runs_network(self) -> bool:
        return False  # the part that does is refused by its own name

    def _check_network(self, network: Network) -> None:
        check_teacher_network(self.teacher, network)
        if isinstance(self._student, NetworkStudent):
            network.require_model("NetworkStudent")
            network.require_separable("A network student trains on the inputs, so it")
        if self.flow:
            network.require_model("A flow")
            network.require_separable("A flow learns from perturbed rows, so it")

    def _solve(self, context: FitContext) -> nn.Module:
        self.teacher_ = fit_teacher(for_a_student(self.teacher), context, self)
        with nullcontext() if isinstance(self._student, HeadStudent | NetworkStudent) else borrowed():
            head, network = self._student.distil(Lessons(context, self.teacher_)), context.network
        if isinstance(head, NetworkWithHead):
            network, head = head.network, head.head
        else:
            check_distilled(head, self._student, context)
        if not isinstance(head, ExponentialHead):
            head = dirichlet_head(head, context.seen_by(network), self.support)
        return NetworkWithHead(network=network, head=head)

    def _finish(self, context: FitContext) -> None:
        super()._finish(context)
        if self.flow:
            self._refine(context, self.teacher_)

    def explain(self, x: Any) -> Explanation:
        """Break each row's score into the log evidence that the teacher and each other score took.

        With a `task`, a row's positions count for as much as they do in its score.

        Returns
        -------
        Explanation
            The parts by cause, and each row's main one. An inner layer's is named "layers:" and then its module.
        """
        parts, rows = [], []
        for found, outputs in map(predictor_of(self).explain, read_batches(self, x)):
            if not found.keys() - {"update"}:
                raise ValueError("With link='exp' the score has one part, the teacher's. Use predict_uncertainty.")
            parts.append(found)
            rows.append({name: outputs[name] for name in ("score", "is_ood")})
        return Explanation(_Parts(joined(parts)), **joined(rows))

    def fidelity(self, x: Any) -> Fidelity:
        """How far the Dirichlet's three uncertainties are from the teacher's on `x`, beside their bounds.

        The bounds are Wang and Ji's Eq. 14. The other scores and the temperature depart from the teacher on purpose.

        Returns
        -------
        Fidelity
            The error, rank correlation and bound of each uncertainty.
        """
        one_class_predictor(self, "fidelity")
        plain = self._plain
        if self.teacher_ is None:
            raise ValueError("The file held no teacher. Load it with a list of the model and the ensemble's members.")

        def answers() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in read_batches(self, x):
                alpha, done = torch.tensor(plain.outputs(batch)["alpha"]), 0
                for logits in query(self.teacher_, plain.network, batch):
                    yield alpha[done : done + len(logits)], logits
                    done += len(logits)

        return measure_fidelity(answers())
