"""From what a user hands to a monitor, for any task, to a few numbers for each row."""

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import numpy as np
import torch

from ..fitting.reference import row_means_of, signals_of, unadjusted
from ..results import Uncertainty, origin_of
from ..runtime.arrays import Arrays, as_array, spread_over
from ..tasks.labels import UNLABELLED
from ..tasks.layouts import Grid, at_centres
from ..tasks.task import Task
from .matching import keys_of

NEEDED = ("label", "probs", "total", "score", "is_ood")
READ = (*NEEDED, "mask", "causes", "own_score", "own_probs")
TYPES = {"label": None, "is_ood": bool, "mask": bool}  # all others are float32
LAST_SECOND = 253_402_300_799  # of the year 9999


def is_answer(x: Any) -> bool:
    """Whether `x` is what an estimator gave, and not what it takes. Saved logits are an input, whatever comes along."""
    if isinstance(x, Mapping):
        return "logits" not in x and "score" in x and ("probs" in x or "is_ood" in x)
    return isinstance(x, Uncertainty)


def are_texts(x: Any) -> bool:
    """Whether `x` is a sequence of strings, or of lists of words."""
    first = next(iter(x), None) if isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1 else None
    return isinstance(first[0] if isinstance(first, list | tuple) and first else first, str)


def by_row(y: Any) -> Any:
    """Labels as an array or, where rows may differ in length, as a list."""
    if isinstance(y, list | tuple):
        return [row.tolist() if getattr(row, "ndim", 2) < 2 else row for row in y]
    values = np.atleast_1d(as_array(y.toarray() if hasattr(y, "toarray") else y))
    return by_row([*values]) if values.dtype == object and len(values) and np.ndim(values.flat[0]) else values


def as_outputs(x: Uncertainty | Mapping[str, Any], task: Task, classes: np.ndarray) -> Arrays:
    """An `Uncertainty`, or the dict of `to_module()` or ONNX, as a predictor's outputs."""
    given = {**vars(x), **vars(origin_of(x) or x)} if isinstance(x, Uncertainty) else x
    outputs = {name: as_array(given[name]) for name in READ if given.get(name) is not None}
    outputs = {name: values.astype(TYPES.get(name, np.float32) or values.dtype) for name, values in outputs.items()}
    if missing := [name for name in (*NEEDED, *["mask"] * task.layout.has_positions) if name not in outputs]:
        raise ValueError(f"These outputs lack {', '.join(map(repr, missing))}. Pass all that the estimator gives.")
    if not _fits(outputs, task, len(classes)):
        raise ValueError(
            f"These outputs have probabilities shaped {outputs['probs'].shape} and labels shaped "
            f"{outputs['label'].shape}, so they come from another estimator than the monitor's, which has "
            f"task={task.name!r} and {len(classes)} classes, or their rows were cut apart. Pass a whole batch."
        )
    if not all(np.isfinite(values).all() for name, values in outputs.items() if name not in TYPES):
        raise ValueError("These outputs contain NaN or infinity. Drop those rows first.")
    label = outputs["label"]
    if task.likelihood.independent:
        return outputs | {"label": label.astype(np.int64)}
    exported = label.dtype.kind in "iu" and classes.dtype.kind not in "iuf"  # an export then gives indices
    return outputs | {"label": task.encode(label, np.arange(len(classes)) if exported else classes).numpy()}


def _fits(outputs: Arrays, task: Task, classes: int) -> bool:
    probs, rows = outputs["probs"], outputs["probs"].shape[:1]
    each = probs.shape if task.likelihood.independent else probs.shape[:-1]
    shapes = {"label": each, "total": each, "mask": probs.shape[:-1], "probs": probs.shape, "own_probs": probs.shape}
    shapes["causes"] = (*rows, *outputs.get("causes", probs).shape[-1:])
    alike = all(values.shape == shapes.get(name, rows) for name, values in outputs.items())
    return alike and probs.shape[-1:] == (classes,) and min(probs.ndim, 3) == 2 + task.layout.has_positions


def summarise(outputs: Arrays, signals: int) -> Arrays:
    """The same "signals" as the reference has, and what else the monitor needs of each row."""
    own = unadjusted(outputs)
    means = row_means_of(own)
    served = means if own is outputs else row_means_of(outputs)
    adjusted = (served["label"] != means["label"]) | ("own_probs" in outputs)
    # An update moves the score, so a row is filed under its own. Answers that came without that have the second form
    own_score = outputs.get("own_score", outputs["score"])
    scores = np.where(np.isnan(own_score), outputs["score"], own_score), outputs["score"]
    forms = np.stack([keys_of(means["probs"], score) for score in scores], 1)
    return {
        "signals": signals_of(own, means)[:, :signals],  # an older reference has no probabilities
        "predicted": means["label"],
        "answered": served["label"],
        "confidence": means["confidence"],
        "served": np.where(adjusted, served["confidence"], np.nan),
        "flagged": outputs["is_ood"],
        "keys": forms[:, 0],
        "forms": forms,
    }


def real_predictions(outputs: Arrays) -> np.ndarray:
    """The "label", with `UNLABELLED` on padding."""
    label = outputs["label"]
    return np.where(spread_over(outputs["mask"], label), label, UNLABELLED) if "mask" in outputs else label


def paired(task: Task, predicted: np.ndarray, y: torch.Tensor, classes: int) -> Arrays:
    """`real_predictions` as "label" and encoded labels as "y", in one shape: for pixels, that of the user's masks."""
    if task.layout.has_positions:
        real = (predicted != UNLABELLED).any(-1) if task.likelihood.independent else predicted != UNLABELLED
        grid = real.shape[1:]
        # Labels may come with less padding than the answers had, or with none
        ends = [int(index.max(initial=0)) + 1 for index in real.any(0).nonzero()]
        if not isinstance(task.layout, Grid):
            grid = (int(np.clip(y.shape[-1], ends[0], grid[0])),)
        elif y.shape[-len(grid) :] != grid and real.any():
            grid = tuple(ends)
        predicted = predicted[(slice(None), *map(slice, grid))]
        logits = torch.empty(len(y), classes, *grid, device="meta")
        if not isinstance(task.layout, Grid):
            y = task.aligned(y, logits)
        else:
            y = y if task.likelihood.independent else task.layout.masks(y, logits)
            cells = at_centres(torch.arange(logits[0, 0].numel()).view(1, 1, *grid), y.shape[-len(grid) :])[0, 0]
            predicted = predicted.reshape(len(y), -1, *predicted.shape[1 + len(grid) :])[:, cells.numpy()]
    truth = task.arranged(y).numpy()
    if truth.shape != predicted.shape:
        raise ValueError(f"The labels are shaped {truth.shape}, the answers {predicted.shape}. Pass a label for each.")
    return {"label": predicted.clip(0), "y": np.where(predicted == UNLABELLED, UNLABELLED, truth)}


def seconds_of(times: Any, count: int) -> np.ndarray:
    """Since 1970, for each of `count` rows, from one time for each or one for all. One with no zone is taken as UTC."""
    values = as_array(times)
    if values.shape not in ((), (count,)):
        raise ValueError(f"x has {count} rows but times is shaped {values.shape}. Pass one per row, or one for all.")
    cure = "Pass datetimes, ISO strings, or seconds since 1970."
    try:
        if values.dtype.kind not in "iufM":
            values = np.array([*map(_without_zone, values.ravel().tolist())], "datetime64[us]").reshape(values.shape)
        if values.dtype.kind == "M":
            values = (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    except (TypeError, ValueError) as error:
        raise ValueError(f"times cannot be read ({error}). {cure}") from error
    if not (valid := (values >= 0) & (values <= LAST_SECOND)).all():
        raise ValueError(f"times holds {np.extract(~valid, values)[0]:g} seconds, which is no date since 1970. {cure}")
    return np.broadcast_to(values, count).astype(np.float64)


def _without_zone(time: Any) -> Any:
    if isinstance(time, int | float):
        time = datetime.fromtimestamp(time, timezone.utc)
    if isinstance(time, str):
        time = datetime.fromisoformat(time.replace("Z", "+00:00"))
    return time.astimezone(timezone.utc).replace(tzinfo=None) if getattr(time, "tzinfo", None) else time
