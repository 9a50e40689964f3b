"""A fitted estimator's predictor, and new data as batches for it."""

from collections.abc import Iterator
from typing import Any

from sklearn.exceptions import NotFittedError
from torch import Tensor

from ..data.batch import Batch
from ..models.feeding import feed
from ..runtime.progress import progress
from ..tasks.task import refuse_for
from .predictor import Predictor


def predictor_of(estimator: Any) -> Predictor:
    if "predictor_" not in vars(estimator):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted yet. Call fit(model, data) first.")
    return estimator.predictor_


def one_class_predictor(estimator: Any, call: str) -> Predictor:
    """For a `call` that no task offers."""
    refuse_for(predictor_of(estimator).network.task.name, call)
    return estimator.predictor_


def read_batches(estimator: Any, data: Any, labels: bool = False) -> Iterator[Batch]:
    """The user's data as batches, with labels if they are asked for and present."""
    predictor = predictor_of(estimator)
    if isinstance(data, Tensor) and predictor.network.takes_whole(data):
        yield Batch({"0": data.detach() if data.requires_grad else data})
        return
    classes = predictor.classes if labels else None
    batches = feed(predictor.network, estimator, data, classes)
    yield from progress(batches, "Predicting", estimator.verbose)
