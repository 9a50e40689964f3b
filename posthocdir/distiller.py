"""The main estimator."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .base import Arrays
from .job import Job
from .readout import Outputs
from .results import Explanation, Fidelity
from .runtime import check_choice
from .students import HeadStudent, NetworkStudent
from .students.fidelity import measure_fidelity
from .students.refinable import DirichletEstimator
from .students.teaching import check_teacher, fit_teacher, query, teacher_keeps
from .teachers import Laplace

STUDENTS = {"head": HeadStudent, "network": NetworkStudent}


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletDistiller(DirichletEstimator):
    """Distils a Bayesian teacher into a Dirichlet model that answers in one forward pass.

    It also takes every argument of `UncertaintyEstimator`.

    Parameters
    ----------
    teacher : teacher or None
        None means ``Laplace()``. One of this library's is cloned and fitted; wrap it in scikit-learn's
        ``FrozenEstimator`` to reuse a fitted one. Any other object needs only ``sample_logits(x)``.
    student : {"head", "network"}, HeadStudent or NetworkStudent
        Whether to leave the network frozen, or to train a copy of it.
    support : bool
        Whether to discount the evidence of rows unlike the training data. False gives pure distillation.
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

    @property
    def _student(self) -> HeadStudent | NetworkStudent:
        if isinstance(self.student, HeadStudent | NetworkStudent):
            return self.student
        check_choice(self.student, "student", STUDENTS)
        return STUDENTS[self.student]()

    def set_params(self, **params: Any) -> "DirichletDistiller":
        """As in scikit-learn. ``teacher__…`` and ``student__…`` also reach the defaults."""
        if any(key.startswith("teacher__") for key in params) and params.get("teacher", self.teacher) is None:
            params["teacher"] = Laplace()
        if any(key.startswith("student__") for key in params) and params.get("student", self.student) in STUDENTS:
            params["student"] = STUDENTS[params.get("student", self.student)]()
        return super().set_params(**params)

    def _check(self, data: Any) -> None:
        super()._check(data)
        check_teacher(self.teacher, data)
        self._student._check()
        if self.support and getattr(self._student, "link", None) == "exp":
            raise ValueError("link='exp' has no evidence to discount. Pass support=False.")

    def _keeps(self) -> str:
        needs = teacher_keeps(self.teacher), self._student._keeps(self.support)
        return max(needs, key=("sample", "summary", "rows").index)

    def _check_network(self, job: Job) -> None:
        if hasattr(self.teacher, "_keeps"):
            self.teacher._check_network(job)

    def _fit(self, job: Job) -> nn.Module:
        self.teacher_ = fit_teacher(self.teacher, job, self)
        return self._student._fit(job, self.teacher_, self.support, self.false_alarm_rate)

    def _fit_job(self, job: Job) -> Arrays:
        held = super()._fit_job(job)
        if self.flow:
            self._refine(job, self.teacher_)
        return held

    def explain(self, x: Any) -> Explanation:
        """Break each row's score into the log evidence lost to the teacher and to each support distance."""
        plain = self._plain
        module: Any = self.module_
        if not hasattr(plain.head, "explain"):
            raise ValueError("With link='exp' the score has one part, the teacher's. Use predict_uncertainty.")

        def run(inputs: dict[str, Tensor]) -> Outputs:
            seen = plain.network(inputs)
            return {**plain.head.explain(seen), "score": module.read(seen)["score"]}

        batches = [self._run(batch, run) for batch in self._batches(x)]
        parts = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        score = parts.pop("score")
        return Explanation(parts, score, score > np.float64(self.threshold_))

    def fidelity(self, x: Any) -> Fidelity:
        """How far the Dirichlet's three uncertainties are from the teacher's on `x`, beside Eq. 14's bounds.

        The discount, the floor on evidence and the temperature all depart from the teacher on purpose.
        """
        plain = self._plain
        if self.teacher_ is None:
            raise ValueError("The file held no teacher. Load it with a list of the model and the ensemble's members.")

        def answers() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in self._batches(x):
                alpha, done = torch.tensor(self._run(batch, plain)["alpha"]), 0
                for logits in query(self.teacher_, self.network_, batch):
                    yield alpha[done : done + len(logits)], logits
                    done += len(logits)

        return measure_fidelity(answers())
