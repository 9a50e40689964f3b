"""An estimator, alone or at the end of a pipeline, as a report queries it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn.pipeline
import torch
from torch import Tensor

from ..data.batch import Batch
from ..dirichlet.measures import summarise_samples
from ..inference.reading import predictor_of
from ..inference.sampling import query
from ..models.feeding import feed, preprocess_of
from ..runtime.arrays import Arrays, joined, row_means
from ..tasks.layouts import Grid, at_centres


class Subject:
    """A fitted estimator, and the transformers in front of it."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.transformers, self.apart = name, [], list[str]()  # the last: columns that only name groups
        while isinstance(given, sklearn.pipeline.Pipeline):
            self.transformers += [step for _, step in given.steps[:-1] if hasattr(step, "transform")]
            self.apart += getattr(given, "apart_", ())
            given = given.steps[-1][1]
        if not hasattr(given, "predict_uncertainty"):
            raise TypeError(
                f"{name!r} is a {type(given).__name__}. Pass a fitted posthocdir estimator, or a pipeline that ends "
                "in one."
            )
        self.estimator, self.predictor = given, predictor_of(given)
        self.teacher = getattr(given, "teacher_", None)
        self.prepares_items = False  # whether it needs the raw items of batches that another estimator has prepared

    def without(self, data: Any, keys: Sequence[str]) -> Any:
        """A table, or the first of a pair, without those of the columns `keys` that were no inputs to the fit."""
        if isinstance(data, tuple) and data:
            return self.without(data[0], keys), *data[1:]
        inputs = getattr([*self.transformers, self.estimator][0], "feature_names_in_", ())
        dropped = [key for key in keys if key in getattr(data, "columns", ()) and key not in inputs]
        return data.drop(columns=dropped) if dropped else data

    def transformed(self, rows: Any) -> Any:
        """Raw rows, or the first of a pair, after the transformers."""
        rows = (
            rows[0]
            if self.transformers and isinstance(rows, tuple) and len(rows) == 2 and not isinstance(rows[0], str)
            else rows
        )
        rows = self.without(rows, self.apart)
        for transformer in self.transformers:
            rows = transformer.transform(rows)
        return rows

    def batches(self, rows: Any, y: Tensor | None = None) -> Iterator[Batch]:
        """A `Batch` as it is, or raw rows as this estimator prepares them, with the encoded labels `y`."""
        if not isinstance(rows, Batch):
            raw = self.transformed(rows)
        elif self.prepares_items and rows.items is not None:
            raw = list(rows.items)
        else:
            yield replace(rows, y=y)
            return
        for batch in feed(self.predictor.network, self.estimator, raw):
            yield replace(batch, y=None if y is None else y[batch.start : batch.start + len(batch)])

    def prepares_alike(self, batch: Batch, names: Sequence[str] | None = None) -> bool:
        """Whether it gets the inputs of `batch` from its raw items, or else the `names` among its ``extra``."""
        if not self.prepares_items or batch.items is None:
            return True
        for own in self.batches(batch):
            theirs = batch.take(slice(own.start, own.start + len(own)))
            ours, given = (
                b.inputs if names is None else {k: b.extra[k] for k in names if k in b.extra} for b in (own, theirs)
            )
            if ours.keys() != given.keys() or not all(_same_but_for_padding(ours[key], given[key]) for key in ours):
                return False
        return True

    @torch.no_grad()
    def unwrapped(self, batch: Batch, outputs: Arrays) -> Arrays:
        """What the user's model alone says of a batch for which this estimator gave `outputs`, on the same grid."""
        network, task = self.predictor.network, self.predictor.network.task
        logits = torch.tensor(outputs["logits"])
        if not (self.predictor.one_pass and self.predictor.observed is network):
            own = network.observe([batch]).logits
            logits = at_centres(own, logits.shape[2:]) if isinstance(task.layout, Grid) else own
        probs = task.likelihood.choices(logits if task.layout.has_positions else logits.double()).softmax(1)
        label = probs.max(1).indices
        # the other classes' sum keeps its order where one minus the top probability would round to zero
        answers = {
            "label": label,
            "risk": probs.scatter(1, label[:, None], 0).sum(1),
            "total": probs.xlogy(probs).sum(1).neg(),
        }
        found = {name: task.arranged(values).numpy() for name, values in answers.items()}
        found |= {"probs": task.likelihood.public(task.arranged(probs, True)).numpy(), "logits": logits.numpy()}
        found |= {name: outputs[name] for name in ("y", "mask") if name in outputs}
        return found | {"score": row_means(found["total"], found.get("mask"))}

    def ask_teacher(self, rows: Any) -> Arrays:
        samples = (part for batch in self.batches(rows) for part in query(self.teacher, self.predictor.network, batch))
        outputs = joined([{k: v.numpy() for k, v in summarise_samples(logits).items()} for logits in samples])
        return {"predicted": outputs["probs"].argmax(1), "total": outputs["total"], "epistemic": outputs["epistemic"]}


def _same_but_for_padding(ours: Tensor, theirs: Tensor) -> bool:
    """Fewer rows of text are padded to a shorter length."""
    if ours.ndim != theirs.ndim or ours.ndim < 2:
        return torch.equal(ours, theirs)
    return torch.equal(ours, theirs if ours.is_floating_point() else theirs[:, : ours.shape[1]])


def subjects_of(estimators: dict[str, Any]) -> list[Subject]:
    """Estimators that can share a report."""
    subjects = [Subject(name, estimator) for name, estimator in estimators.items()]
    if not subjects:
        raise ValueError("There is no estimator to compare. Pass {'name': estimator, ...}.")
    first = subjects[0]
    for subject in subjects[1:]:
        if subject.predictor.network.task != first.predictor.network.task:
            raise ValueError("The estimators were fitted with different values of task=. Make a report for each.")
        if not np.array_equal(subject.estimator.classes_, first.estimator.classes_):
            raise ValueError(
                f"{subject.name!r} and {first.name!r} have different classes_. Fit them with the same classes=."
            )
        subject.prepares_items = preprocess_of(subject.estimator) not in (None, preprocess_of(first.estimator))
    return subjects
