"""An estimator, alone or at the end of a pipeline, as a report queries it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn.pipeline

from ..data.batch import Batch
from ..dirichlet.measures import summarise_samples
from ..inference.reading import predictor_of
from ..inference.sampling import query
from ..models.feeding import feed
from ..models.headed import NetworkWithHead
from ..runtime.arrays import joined
from .outcomes import Outcomes, Record, estimator_outcomes, softmax_outcomes


class Subject:
    """A fitted estimator, and the transformers in front of it."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.transformers = name, []
        while isinstance(given, sklearn.pipeline.Pipeline):
            self.transformers += [step for _, step in given.steps[:-1] if hasattr(step, "transform")]
            given = given.steps[-1][1]
        if not hasattr(given, "predict_uncertainty"):
            raise TypeError(
                f"{name!r} is a {type(given).__name__}. Pass a fitted posthocdir estimator, or a pipeline that ends "
                "in one."
            )
        self.estimator, self.predictor = given, predictor_of(given)
        self.teacher = getattr(given, "teacher_", None)

    def record(self, measure: str, error_measure: str) -> Record:
        """An empty record."""
        rules = {"conformal": self.predictor.conformal, "abstention": self.predictor.abstention}
        targets = {name: {k: v for k, v in rule.items() if k != "thresholds"} for name, rule in rules.items() if rule}
        return Record(
            self.name, measure, error_measure, self.predictor.threshold if measure == "score" else None, targets
        )

    def transformed(self, rows: Any) -> Any:
        """Raw rows, or the first of a pair, after the transformers."""
        rows = (
            rows[0]
            if self.transformers and isinstance(rows, tuple) and len(rows) == 2 and not isinstance(rows[0], str)
            else rows
        )
        for transformer in self.transformers:
            rows = transformer.transform(rows)
        return rows

    def batches(self, rows: Any) -> Iterator[Batch]:
        """A `Batch` as it is, or raw rows after the transformers."""
        if isinstance(rows, Batch):
            return iter([rows])
        return feed(self.predictor.network, self.estimator, self.transformed(rows))

    def predict(self, rows: Any, y: np.ndarray | None, with_softmax: bool) -> list[Outcomes]:
        """The estimator's outcomes, then those of its unwrapped model if they are asked for."""
        predictor, parts, logits = self.predictor, [], []
        shared = isinstance(predictor.method, NetworkWithHead) and predictor.method.network is predictor.network
        for batch in self.batches(rows):
            parts.append(predictor.outputs(batch))
            if with_softmax:
                logits.append(parts[-1]["logits"] if shared else predictor.network.observe([batch]).logits.numpy())
        outputs = joined(parts)
        result = predictor.uncertainty(outputs)
        outcomes = estimator_outcomes(result, outputs["label"], y)
        if result.in_set is not None:
            outcomes["set_size"] = result.in_set.sum(1)
            outcomes |= {} if y is None else {"covered": result.in_set[np.arange(len(y)), y]}
        if result.abstains is not None:
            outcomes["answered"] = ~result.abstains
        return [outcomes, softmax_outcomes(np.concatenate(logits), y)] if with_softmax else [outcomes]

    def ask_teacher(self, rows: Any) -> Outcomes:
        samples = (part for batch in self.batches(rows) for part in query(self.teacher, self.predictor.network, batch))
        outputs = joined([{k: v.numpy() for k, v in summarise_samples(logits).items()} for logits in samples])
        return {"predicted": outputs["probs"].argmax(1), "total": outputs["total"], "epistemic": outputs["epistemic"]}
