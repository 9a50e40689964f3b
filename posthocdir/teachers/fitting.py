"""One way to check and fit any teacher: this library's, a frozen one, or a user's own."""

import copy
import warnings
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from ..base import Nested, UncertaintyEstimator
from ..fitting.context import FitContext, Need
from ..models.copies import is_model
from ..models.network import Network
from ..runtime.generators import borrowed, draw_seed, isolated, resolve_seed
from ..tasks.task import refuse_for
from .base import PosteriorEstimator, Teacher
from .laplace.estimator import Laplace

# The owner reads the model and the data once, for itself and its teacher
OWNER_SETTINGS = (
    "model",
    "task",
    "validation_fraction",
    "classes",
    "output",
    "head",
    "support_layers",
    "unpack",
    "preprocess",
    "ignore_index",
    "copy_model",
    "device",
)


def check_teacher(teacher: Any, data: Any, task: str | None = None) -> None:
    if isinstance(teacher, PosteriorEstimator):
        Nested(teacher if task is None else clone(teacher).set_params(task=task)).check(data)
    elif teacher is not None and task is not None:
        refuse_for(task, f"A {type(teacher).__name__} as the teacher")
    elif teacher is not None and (isinstance(teacher, type) or not isinstance(_unfrozen(teacher), Teacher)):
        raise TypeError(f"teacher={teacher!r} is not a teacher. Pass Laplace(), or an object with sample_logits(x).")


def check_teacher_network(teacher: Any, network: Network) -> None:
    if isinstance(teacher, PosteriorEstimator):
        Nested(teacher).check_network(network)


def _unfrozen(teacher: Any) -> Any:
    return teacher.estimator if isinstance(teacher, FrozenEstimator) else teacher


def _learns(teacher: Any) -> bool:
    return hasattr(teacher, "fit_teacher") and not isinstance(teacher, FrozenEstimator)


def is_ready(teacher: Any) -> bool:
    """Whether a teacher that is given after `fit` can be queried as it is."""
    return teacher.__sklearn_is_fitted__() if isinstance(teacher, PosteriorEstimator) else not _learns(teacher)


def teacher_needs(teacher: Any) -> Need:
    teacher = Laplace() if teacher is None else teacher
    if isinstance(teacher, PosteriorEstimator):
        return Nested(teacher).data_needed()
    return Need.ALL_ROWS if _learns(teacher) else Need.SAMPLE


def _warn_of_ignored_settings(teacher: PosteriorEstimator, owner: Any) -> None:
    def same(a: Any, b: Any) -> bool:
        return a is b or (not is_model(a) and not is_model(b) and np.array_equal(a, b))

    ignored = [
        name
        for name in OWNER_SETTINGS
        if not any(same(getattr(teacher, name), getattr(other, name)) for other in (owner, UncertaintyEstimator))
        if not (name == "output" and getattr(teacher, "members", None))  # that describes the members
    ]
    if ignored:
        warnings.warn(
            f"The teacher's {', '.join(f'{name}=' for name in ignored)} is ignored, since {type(owner).__name__} reads "
            f"the model and the data for both. Pass it to {type(owner).__name__} instead.",
            stacklevel=2,
        )


def fit_teacher(teacher: Any, context: FitContext, owner: Any) -> Any:
    """A copy of `teacher` fitted on the context, or the teacher itself if it is frozen or has nothing to learn."""
    if _learns(teacher):
        batches = [(context.network.user_inputs(batch.inputs), batch.y) for batch in context.rows]
        with borrowed():
            fitted = copy.deepcopy(teacher).fit_teacher(context.network.bare_model().requires_grad_(True), batches)
        if not isinstance(fitted, Teacher):
            raise TypeError(f"fit_teacher returned {fitted!r}. Return self, or another object with sample_logits(x).")
        return fitted
    if teacher is not None and not isinstance(teacher, PosteriorEstimator):
        return _unfrozen(teacher)
    fitted = clone(Laplace() if teacher is None else teacher)
    _warn_of_ignored_settings(fitted, owner)
    fitted.set_params(task=owner.task, unpack=owner.unpack, copy_model=owner.copy_model)
    fitted.set_params(preprocess=owner.preprocess, ignore_index=owner.ignore_index)
    seed = draw_seed()
    if fitted.random_state is None and owner.random_state is not None:
        fitted.random_state = seed  # checkpoints record it
    Nested(fitted).check_network(context.network)
    with isolated(seed if fitted.random_state is None else resolve_seed(fitted.random_state)):
        Nested(fitted).fit(context)
    vars(fitted).update(
        {k: v for k, v in vars(owner).items() if k in ("n_features_in_", "feature_names_in_", "preprocess_")}
    )
    return fitted
