"""A new monitor: its reference rows, and its own copy of the estimator."""

import copy
import warnings
from typing import Any

from ..fitting.label_audit import LabelAudit
from ..fitting.reference import Reference, held_columns, reference_of, unadjusted
from ..inference.reading import predictor_of, read_batches
from ..runtime.arrays import joined
from ..tasks.answers import share_right
from .answers import paired, real_predictions
from .monitor import Monitor, check_settings

CURE = "Pass monitor(reference=rows), with normal traffic that the model was not trained on"


def _measured(estimator: Any, data: Any) -> Reference:
    predictor, parts = predictor_of(estimator), []
    task, classes = predictor.network.task, predictor.classes
    audit = LabelAudit(task, classes, "the reference rows")
    for batch in read_batches(estimator, data, labels=True):
        parts.append(held_columns(outputs := predictor.outputs(batch)))
        audit.add(outputs, batch)
        if batch.y is not None and task.layout.has_positions:  # the stream is judged on its masks' own grid too
            pair = paired(task, real_predictions(unadjusted(outputs)), batch.y.cpu().long(), len(classes))
            parts[-1]["outcomes"] = share_right(pair["label"], pair["y"])
    audit.warn(stacklevel=4)
    return reference_of(joined(parts), predictor.head.cause_names, validated=True)


def _kept(estimator: Any) -> Reference:
    predictor = predictor_of(estimator)
    if predictor.reference is None:
        raise ValueError(
            "This estimator kept nothing of its held-out rows, as one from an older file or a distiller's teacher does "
            f"not. {CURE}, or call update(validation=rows) first."
        )
    if not predictor.reference.validated:
        warnings.warn(
            "The monitor's reference is a share of the data given to fit. If the model was trained on those rows, new "
            f"ones will differ from them and raise a false alarm. {CURE}.",
            stacklevel=4,
        )
    if predictor.correction is not None and predictor.correction.sources:
        warnings.warn(
            "The monitor's reference has no row of the source that update(familiar=...) approved, so that source "
            f"will count as drift. {CURE}.",
            stacklevel=4,
        )
    if predictor.prior is not None:
        warnings.warn(
            "The monitor's reference has the classes' shares from before update(prior=...), so traffic with the new "
            f"shares will count as drift. {CURE}.",
            stacklevel=4,
        )
    return predictor.reference


def start_monitor(estimator: Any, data: Any, monitor: Monitor) -> Monitor:
    check_settings(monitor)
    reference = _kept(estimator) if data is None else _measured(estimator, data)
    frozen = copy.copy(estimator)  # a later fit or update replaces its parts, and changes none
    vars(frozen).pop("_memory", None)
    if hasattr(frozen, "teacher_"):
        frozen.teacher_ = None
    return monitor._start(frozen, reference)
