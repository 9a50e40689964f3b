"""One way to fit and query any teacher: this library's, a frozen one, or a user's own."""

from collections.abc import Iterator
from typing import Any

import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from torch import Tensor

from ..adapters.network import Network, Observation, check_logits
from ..adapters.rows import Batch
from ..job import Job
from ..runtime import draw_seed, isolated, resolve_seed
from ..teachers import Laplace
from ..teachers.base import Teacher

QUERY_VALUES = 2**14  # rows × classes per query, since every sample multiplies it


def check_teacher(teacher: Any, data: Any) -> None:
    if isinstance(teacher, Teacher):
        teacher._check(data)
    elif teacher is not None and (isinstance(teacher, type) or not hasattr(teacher, "sample_logits")):
        raise TypeError(f"teacher={teacher!r} is not a teacher. Pass Laplace(), or an object with sample_logits(x).")


def is_ready(teacher: Any) -> bool:
    """Whether the teacher can be queried as it is."""
    return not isinstance(teacher, Teacher) or teacher.__sklearn_is_fitted__()


def teacher_keeps(teacher: Any) -> str:
    """What `fit` must keep of the data for this teacher."""
    teacher = Laplace() if teacher is None else teacher
    return teacher._keeps() if isinstance(teacher, Teacher) else "sample"


def fit_teacher(teacher: Any, job: Job, owner: Any) -> Any:
    """A clone of `teacher` fitted on the job. A `FrozenEstimator` or a user's own teacher is used as it is."""
    if isinstance(teacher, FrozenEstimator):
        return teacher.estimator
    if teacher is not None and not isinstance(teacher, Teacher):
        return teacher
    fitted = clone(Laplace() if teacher is None else teacher)
    fitted.set_params(unpack=owner.unpack, copy_model=owner.copy_model)
    seed = draw_seed()
    if fitted.random_state is None and owner.random_state is not None:
        fitted.random_state = seed  # checkpoints record it
    fitted._check_network(job)
    with isolated(seed if fitted.random_state is None else resolve_seed(fitted.random_state)):
        fitted._fit_job(job)
    vars(fitted).update({k: v for k, v in vars(owner).items() if k in ("n_features_in_", "feature_names_in_")})
    return fitted


def query(teacher: Any, network: Network, batch: Batch, seen: Observation | None = None) -> Iterator[Tensor]:
    """The teacher's logits, shaped (rows, samples, classes), a few rows at a time. `seen` is `network`'s view."""
    step = max(QUERY_VALUES // network.n_classes, 8)
    for start in range(0, len(batch), step):
        rows = slice(start, start + step)
        part = batch.take(rows)
        if isinstance(teacher, Teacher):
            reusable = seen is not None and teacher.network_ is network
            logits = teacher._samples(part, seen.take(rows) if seen is not None and reusable else None)
        else:
            with torch.no_grad():
                logits = torch.as_tensor(teacher.sample_logits(network.user_inputs(part.inputs))).float().cpu()
        if logits.ndim != 3 or (len(logits), logits.shape[2]) != (len(part), network.n_classes) or logits.shape[1] < 2:
            raise ValueError(
                f"The teacher's sample_logits gave the shape {tuple(logits.shape)}. Expected (rows, samples, classes) "
                f"= ({len(part)}, 2 or more, {network.n_classes})."
            )
        check_logits(logits)
        yield logits
