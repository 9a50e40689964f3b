"""An estimator, alone or at the end of a pipeline, as a report queries it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn.pipeline
import torch

from ..adapters.network import check_logits
from ..adapters.rows import Batch
from ..decisions import DecisionMixin
from ..dirichlet.measures import summarise_samples
from ..evaluation.outcomes import Outcomes, Record, estimator_outcomes, joined, softmax_outcomes
from ..readout import Readout

TEACHER_VALUES = 2**14  # rows × classes per query, since every sample multiplies it


def _private(batch: Batch) -> Batch:
    """A copy, since a model may change its input in place, and the rows are used again."""
    return Batch({key: value.clone() for key, value in batch.inputs.items()})


def _predicted(outputs: dict[str, np.ndarray]) -> np.ndarray:
    return outputs["label"] if "label" in outputs else outputs["probs"].argmax(1)


class Subject:
    """A fitted estimator, and the transformers in front of it."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.transformers = name, []
        while isinstance(given, sklearn.pipeline.Pipeline):
            self.transformers += [step for _, step in given.steps[:-1] if hasattr(step, "transform")]
            given = given.steps[-1][1]
        if not isinstance(given, DecisionMixin):
            raise TypeError(
                f"{name!r} is a {type(given).__name__}. Pass a fitted posthocdir estimator, or a pipeline that ends "
                "in one."
            )
        given._require_fit()
        self.estimator: Any = given
        self.teacher = getattr(given, "teacher_", None)

    def record(self, measure: str, error_measure: str) -> Record:
        """An empty record."""
        state = vars(self.estimator)
        targets = {
            name: {key: value for key, value in state[f"{name}_"].items() if key != "thresholds"}
            for name in ("conformal", "abstention")
            if f"{name}_" in state
        }
        return Record(self.name, measure, error_measure, state["threshold_"] if measure == "score" else None, targets)

    def batches(self, rows: Any) -> Iterator[Batch]:
        """A `Batch` as it is, or raw rows after the transformers."""
        if isinstance(rows, Batch):
            return iter([rows])
        for transformer in self.transformers:
            rows = transformer.transform(rows)
        return self.estimator.network_.batches(self.estimator._table_checked(rows), self.estimator.unpack)

    def predict(self, rows: Any, y: np.ndarray | None, with_softmax: bool) -> list[Outcomes]:
        """The estimator's outcomes, then those of its unwrapped model if they are asked for."""
        estimator, parts, logits = self.estimator, [], []
        shared = isinstance(estimator.module_, Readout) and estimator.module_.network is estimator.network_
        for batch in self.batches(rows):
            parts.append(estimator._run(_private(batch)))
            if with_softmax:
                logits.append(parts[-1]["logits"] if shared else estimator.network_.observe([batch]).logits.numpy())
        result = estimator._uncertainty(parts)
        outcomes = estimator_outcomes(result, np.concatenate([_predicted(part) for part in parts]), y)
        if y is not None and hasattr(estimator, "conformal_"):
            sets = estimator._sets(result.probs)
            outcomes |= {"covered": sets[np.arange(len(y)), y], "set_size": sets.sum(1)}
        if hasattr(estimator, "abstention_"):
            outcomes["answered"] = ~estimator._abstains(result)
        return [outcomes, softmax_outcomes(np.concatenate(logits), y)] if with_softmax else [outcomes]

    def ask_teacher(self, rows: Any) -> Outcomes:
        step, parts = max(TEACHER_VALUES // len(self.estimator.classes_), 8), []
        for batch in self.batches(rows):
            for start in range(0, len(batch), step):
                outputs = self._teacher_outputs(_private(batch.take(slice(start, start + step))))
                parts.append({"predicted": _predicted(outputs), **{k: outputs[k] for k in ("total", "epistemic")}})
        return joined(parts)

    @torch.no_grad()
    def _teacher_outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        teacher: Any = self.teacher
        if isinstance(teacher, DecisionMixin):
            return teacher._run(batch)
        logits = torch.as_tensor(teacher.sample_logits(self.estimator.network_.user_inputs(batch.inputs))).float()
        check_logits(logits)
        return {name: value.numpy(force=True) for name, value in summarise_samples(logits).items()}
