"""Estimators that predict a Dirichlet, which a flow can refine."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator

from ..adapters.rows import Rows
from ..base import Arrays, UncertaintyEstimator
from ..dirichlet.simplex import dirichlet_noise, sample_log_probs
from ..job import SAMPLE_BYTES, SAMPLE_ROWS, Job, Reader
from ..readout import Readout
from ..results import Uncertainty
from ..runtime import check_count, isolated, resolve_seed
from .flow import FlowHead, fit_flow
from .teaching import check_teacher, fit_teacher, is_ready, teacher_keeps

LEARNING_RATE = 2e-4
D = TypeVar("D", bound="DirichletEstimator")


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletEstimator(UncertaintyEstimator):
    """An estimator whose `_fit` returns a `Readout` that gives "alpha".

    Attributes
    ----------
    flow_gain_ : float
        After `refine_with_flow`: the held-out log-likelihood gained per teacher sample. 0 means no flow is in use.
    """

    def _fit_job(self, job: Job) -> Arrays:
        held = super()._fit_job(job)
        self.plain_threshold_ = self.threshold_
        row_bytes = sum(group.nbytes for group in job.rows.groups) / len(job.rows)
        self._memory = job.rows.sample(min(SAMPLE_ROWS, max(256, int(SAMPLE_BYTES / row_bytes)))), job.held
        return held

    @property
    def _flow_head(self) -> FlowHead | None:
        self._require_fit()
        return self.module_.head if isinstance(self.module_.head, FlowHead) else None

    @property
    def _plain(self) -> Any:
        refined = self._flow_head
        return self.module_ if refined is None else Readout(network=self.module_.network, head=refined.base)

    def predict_uncertainty(self, x: Any, refined: bool = True) -> Uncertainty:
        """Labels, probabilities and uncertainties for `x`. ``refined=False`` leaves out the flow, if there is one."""
        if refined:
            return super().predict_uncertainty(x)
        plain = self._plain
        return self._uncertainty([self._run(batch, plain) for batch in self._batches(x)], self.plain_threshold_)

    def refine_with_flow(
        self: D,
        data: Any = None,
        validation: Any = None,
        *,
        teacher: Any = None,
        n_couplings: int = 10,
        steps: int = 400,
        learning_rate: float = LEARNING_RATE,
    ) -> D:
        """Bend the Dirichlet toward the teacher's samples with a normalising flow (Wang and Ji, Section 4.3).

        The ``is_ood`` threshold is set again, and conformal and abstention state is cleared. If the held-out
        likelihood does not improve, the Dirichlet is kept, with a warning.

        Parameters
        ----------
        data, validation
            As in `fit`. By default, the sample of rows that `fit` kept, which `save` and pickle drop.
        teacher
            By default ``teacher_``. One that is not fitted yet is fitted on `data`.
        n_couplings, steps, learning_rate
            The flow's depth, and Adam's longest run and rate.
        """
        self._require_fit()
        check_count(n_couplings, "n_couplings")
        check_count(steps, "steps")
        teacher = getattr(self, "teacher_", None) if teacher is None else teacher
        if teacher is None:
            raise ValueError("This estimator has no teacher to learn from. Pass teacher=, such as Laplace().")
        check_teacher(teacher, data)
        if data is None and not (is_ready(teacher) and hasattr(self, "_memory")):
            why = "A saved or pickled estimator keeps no rows" if is_ready(teacher) else "The teacher is not fitted"
            raise ValueError(f"{why}. Pass refine_with_flow(data, validation).")
        draft = copy.copy(self)  # so that a failure changes nothing
        with isolated(resolve_seed(self.random_state)):
            job = self._flow_job(data, validation, "sample" if is_ready(teacher) else teacher_keeps(teacher))
            if isinstance(teacher, FrozenEstimator) or not is_ready(teacher):
                teacher = fit_teacher(teacher, job, self)
            draft._refine(job, teacher, n_couplings, steps, learning_rate)
        self.__dict__.update(vars(draft))
        for name in ("conformal_", "abstention_"):
            self.__dict__.pop(name, None)
        return self

    def _flow_job(self, data: Any, validation: Any, keeps: str) -> Job:
        reader, job = Reader(self), Job(self.network_, self.classes_, self.verbose, data)
        job.rows, held = getattr(self, "_memory", (Rows(), Rows()))
        if data is not None:
            reader.read(job, self._batches(data, labels=True), self._table_checked(validation), None, keeps)
        elif validation is not None:
            job.held = reader.sample(job, self._table_checked(validation))
        if validation is None and len(held):
            job.held = held
        elif validation is None:
            warnings.warn(
                "The is_ood threshold is being set again on a share of data. If the model was trained on those rows, "
                "false alarms may run high: pass validation= as well.",
                stacklevel=3,
            )
        return job

    def _refine(
        self, job: Job, teacher: Any, n_couplings: int = 10, steps: int = 400, rate: float = LEARNING_RATE
    ) -> None:
        plain = self._plain
        head, self.flow_gain_ = fit_flow(plain, teacher, job, n_couplings, steps, rate)
        if self.flow_gain_ <= 0:
            warnings.warn(
                "The flow did not improve the held-out likelihood without harming the predictions, so it stays the "
                "identity and predictions are the Dirichlet's.",
                stacklevel=3,
            )
        self._install(Readout(network=plain.network, head=head) if self.flow_gain_ > 0 else plain, job)
        self._set_threshold(job)

    def sample_probs(self, x: Any, n_samples: int = 100) -> np.ndarray:
        """Class probabilities drawn from each row's distribution, flow included: (rows, samples, classes)."""
        check_count(n_samples, "n_samples")
        refined, plain, parts = self._flow_head, self._plain, []
        with isolated(0), torch.no_grad():
            noise = dirichlet_noise(n_samples, len(self.classes_)).to(self.network_.device)
            for batch in self._batches(x):
                alpha = torch.tensor(self._run(batch, plain)["alpha"]).to(noise)
                draws = sample_log_probs(alpha, noise) if refined is None else refined.draw(alpha, noise)[1]
                parts.append(draws.exp().cpu().numpy())
        return np.concatenate(parts)

    def export_onnx(self, path: str | Path, example: Any) -> None:
        if self._flow_head is not None:
            raise ValueError("ONNX cannot express the flow. Export before refine_with_flow, or use to_module().")
        super().export_onnx(path, example)
