"""Estimators that predict a Dirichlet, which a flow can refine."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator

from ..base import UncertaintyEstimator
from ..data.rows import Rows
from ..dirichlet.simplex import dirichlet_noise, sample_log_probs
from ..fitting.context import FitContext, Need
from ..fitting.read import SAMPLE_BYTES, SAMPLE_ROWS, Reader
from ..inference.calibration import thresholded
from ..inference.predictor import Predictor
from ..inference.reading import one_class_predictor, predictor_of, read_batches
from ..inference.update import News, taught
from ..results import Uncertainty
from ..runtime.arguments import check_count
from ..runtime.generators import isolated, resolve_seed
from ..runtime.precision import full_precision
from ..teachers.fitting import check_teacher, fit_teacher, is_ready, teacher_needs
from .head import FlowHead, fit_flow

LEARNING_RATE = 2e-4
D = TypeVar("D", bound="DirichletEstimator")


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletEstimator(UncertaintyEstimator):
    """An estimator whose `_solve` returns a `NetworkWithHead` that gives "alpha".

    Attributes
    ----------
    flow_gain_ : float
        After `refine_with_flow`: the held-out log-likelihood gained per teacher sample. 0 means no flow is in use.
    """

    def _finish(self, context: FitContext) -> None:
        if context.network.task.single:  # keep rows for a later flow
            row_bytes = sum(group.nbytes for group in context.rows.groups) / len(context.rows)
            count = min(SAMPLE_ROWS, max(256, int(SAMPLE_BYTES / row_bytes)))
            self._memory = context.rows.sample(count), context.held

    @property
    def _flow_head(self) -> FlowHead | None:
        head = predictor_of(self).head
        return head if isinstance(head, FlowHead) else None

    @property
    def _plain(self) -> Predictor:
        return vars(self).get("plain_predictor_") or predictor_of(self)

    @property
    def plain_threshold_(self) -> float:
        """The threshold of ``refined=False``."""
        return self._plain.threshold

    def predict_uncertainty(self, x: Any, refined: bool = True) -> Uncertainty:
        """Predictions and uncertainties for `x`. ``refined=False`` leaves out the flow, if there is one.

        Returns
        -------
        Uncertainty
            One row per input.
        """
        return (predictor_of(self) if refined else self._plain).answer(read_batches(self, x))

    def refine_with_flow(
        self: D,
        data: Any = None,
        validation: Any = None,
        *,
        teacher: Any = None,
        n_couplings: int = 10,
        steps: int = 400,
        learning_rate: float = LEARNING_RATE,
        veto: bool = True,
    ) -> D:
        """Bend the Dirichlet toward the teacher's samples with a normalising flow (Wang and Ji, Section 4.3).

        The flow shapes ``probs``, the three uncertainties and `sample_probs`. ``score`` and ``is_ood`` stay the
        Dirichlet's, and the flow's own score is the measure "epistemic". Prediction sets and abstention are cleared.
        If the held-out likelihood does not improve, the Dirichlet is kept, with a warning.

        Parameters
        ----------
        data, validation
            As in `fit`. By default, the sample of rows that `fit` kept, which `save` and pickle drop.
        teacher
            By default ``teacher_``. One that is not fitted yet is fitted on `data`.
        n_couplings, steps, learning_rate
            The flow's depth, and Adam's longest run and rate.
        veto : bool
            Whether to pass over flows that cost held-out NLL. False suits a flow that is wanted for `sample_probs`.

        Returns
        -------
        self
            With the gain in ``flow_gain_``.
        """
        one_class_predictor(self, "refine_with_flow").network.require_separable(
            "A flow learns from perturbed rows, so it"
        )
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
            context = self._flow_context(data, validation, Need.SAMPLE if is_ready(teacher) else teacher_needs(teacher))
            if isinstance(teacher, FrozenEstimator) or not is_ready(teacher):
                teacher = fit_teacher(teacher, context, self)
            draft._refine(context, teacher, n_couplings, steps, learning_rate, veto)
            draft.predictor_ = taught(
                draft.predictor_, self._plain.correction, News(validation=context.held_out), rescale=True
            )
        self.__dict__.update(vars(draft))
        return self

    def _flow_context(self, data: Any, validation: Any, need: Need) -> FitContext:
        reader = Reader(self)
        context = FitContext(self.predictor_.network, self.classes_, self.verbose, data)
        context.rows, held = getattr(self, "_memory", (Rows(), Rows()))
        context.limit = context.rows.limit
        if data is not None:
            reader.read(context, read_batches(self, data, labels=True), validation, None, need)
        elif validation is not None:
            context.held = reader.sample(context, validation)
        if validation is None and len(held):
            context.held = held
        elif validation is None:
            warnings.warn(
                "The is_ood threshold is being set again on a share of data. If the model was trained on those rows, "
                "false alarms may run high: pass validation= as well.",
                stacklevel=3,
            )
        return context

    def _refine(
        self,
        context: FitContext,
        teacher: Any,
        n_couplings: int = 10,
        steps: int = 400,
        rate: float = LEARNING_RATE,
        veto: bool = True,
    ) -> None:
        plain = self.plain_predictor_ = self._plain.replaced(conformal=None, abstention=None)
        method: Any = plain.method
        head, self.flow_gain_ = fit_flow(method, teacher, context, n_couplings, steps, rate, veto)
        if self.flow_gain_ <= 0:
            warnings.warn(
                "The flow did not improve the held-out likelihood without harming the predictions, so it stays the "
                "identity and predictions are the Dirichlet's.",
                stacklevel=3,
            )
        refined = plain.replaced(method=method.replaced(head=head.requires_grad_(False).eval()))
        refined = refined if self.flow_gain_ > 0 else plain
        self.predictor_ = thresholded(refined, context.held_out, plain.false_alarm_rate)

    def sample_probs(self, x: Any, n_samples: int = 100) -> np.ndarray:
        """Class probabilities drawn from each row's distribution, flow included.

        Returns
        -------
        ndarray of shape (rows, n_samples, classes)
            The same on every call.
        """
        one_class_predictor(self, "sample_probs")
        check_count(n_samples, "n_samples")
        refined, plain, parts = self._flow_head, self._plain, []
        with isolated(0):
            noise = dirichlet_noise(n_samples, len(self.classes_)).to(plain.network.device)
        for batch in read_batches(self, x):
            alpha = torch.tensor(plain.outputs(batch)["alpha"]).to(noise)
            with torch.no_grad(), full_precision():
                log_probs = sample_log_probs(alpha, noise) if refined is None else refined.draw(alpha, noise)[1]
            parts.append(log_probs.exp().cpu().numpy())
        return np.concatenate(parts)

    def export_onnx(self, path: str | Path, example: Any) -> None:
        if self._flow_head is not None:
            raise ValueError("ONNX cannot express the flow. Export before refine_with_flow, or use to_module().")
        super().export_onnx(path, example)
