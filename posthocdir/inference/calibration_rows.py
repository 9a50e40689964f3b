"""The rows that a rule is set on: read once, and checked for whatever would void its guarantee."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from ..data.batch import Batch
from ..data.groups import grouped
from ..evaluation.conformal import listed
from ..fitting.diagnostics import error_count, usual_error, warn_if_too_easy
from ..fitting.label_audit import LabelAudit
from ..runtime.arrays import Arrays
from ..tasks.answers import share_right
from .predictor import Predictor
from .reading import read_batches

ROUNDING = 2e-7  # of a probability near 1 in float32
COMPARED_ROWS = 1000  # that are searched for near-copies
NEARER = 0.8  # a row's neighbour is suspect within this share of the distance to the nearest of as many other rows
BY_CHANCE = 0.45  # the share of independent rows that have such a neighbour, at most, which is on a line


class CalibrationRows:
    """Iterating gives each batch with its outputs, which have each row's independent "unit" and its "subgroup"."""

    def __init__(
        self,
        estimator: Any,
        predictor: Predictor,
        data: Any,
        needs_labels: str | None,
        outlying: bool = False,
        **given: Any,
    ) -> None:
        """`needs_labels` names the call, if it does. `given` is its ``groups`` and ``by``."""
        self.predictor, self.needs_labels, self.data = predictor, needs_labels, grouped(data, **given)
        has_positions = predictor.network.task.layout.has_positions  # their labels say which positions matter
        self.batches = read_batches(estimator, self.data, labels=bool(needs_labels) or (has_positions and not outlying))
        self.audit = LabelAudit(predictor.network.task, predictor.classes, "the calibration rows")
        self.count, self.units = 0, set[int]()
        self.outcomes: list[np.ndarray] = []
        self.sketches: list[Tensor] = []

    def __iter__(self) -> Iterator[tuple[Arrays, Batch]]:
        predictor, reference = self.predictor, self.predictor.reference
        sketch = None if reference is None or "groups" in self.data.values else reference.sketch
        for batch in self.batches:
            if self.needs_labels and not (known := batch.has_label).all():
                if not known.any():
                    continue
                batch = batch.take(known)
            seen = predictor.seen(batch) if sketch is not None and self.count < COMPARED_ROWS else None
            if sketch is not None and seen is not None:
                self.sketches.append(sketch.rounded(predictor.place(batch, seen)))
            outputs = predictor.judged(batch, seen)
            self.audit.add(outputs, batch)
            self.outcomes += [share_right(outputs["label"], outputs["y"])] if "y" in outputs else []
            units = batch.extra.get("groups", self.count + torch.arange(len(batch))).numpy()
            self.count += len(batch)
            self.units.update(units.tolist())
            yield (
                outputs
                | {"unit": units, "subgroup": batch.extra.get("by", torch.zeros(len(batch), dtype=torch.long)).numpy()},
                batch,
            )
        if not self.count:
            raise no_labels(str(self.needs_labels))

    @property
    def subgroups(self) -> list[str]:
        return self.data.values["by"].names if "by" in self.data.values else []

    def record(self) -> dict[str, Any]:
        """What a rule says of its rows."""
        found = {"groups": len(self.units)} if "groups" in self.data.values else {}
        return {"rows": self.count} | found | ({"subgroups": self.subgroups} if self.subgroups else {})

    def subgroup_notes(self, binding: dict[Any, int], too_few: list[tuple[Any, int, int]]) -> dict[str, Any]:
        """The subgroup that binds, overall or for each class, and those with too few rows, which are warned of."""
        if not (names := self.subgroups):
            return {}
        classes = self.predictor.classes.tolist()
        short = [
            f"{names[subgroup]!r}{'' if label is None else f' in class {classes[label]!r}'} has {count}"
            for label, subgroup, count in too_few
            if label in binding
        ]
        if short:
            warnings.warn(
                "Some subgroups have too few rows for the target, and it is not promised for them: "
                f"{listed(short, 8)}. Pass more of their rows, or join them to others.",
                stacklevel=4,
            )
        by_class = {str(classes[label]): names[subgroup] for label, subgroup in binding.items() if label is not None}
        return {"binding": by_class or names[binding[None]], "too_few": short}

    def warn(self, promise: str) -> None:
        """Of labels that do not fit, of rows that the model has memorised, and of rows that are not independent."""
        predictor = self.predictor
        if self.needs_labels and not self.audit.warn(4):
            usual = usual_error(predictor.reference) if predictor.held_out_errors else 0.0
            warn_if_too_easy(
                error_count(np.concatenate(self.outcomes), usual), predictor.held_out_errors, promise, usual
            )
        if self.sketches and (share := _share_with_near_copy(torch.cat(self.sketches), predictor.reference)):
            warnings.warn(
                f"{share:.0%} of the calibration rows have a near-copy among the others, as the rows of one patient or "
                f"one video do. {promise} needs independent rows, and may not hold. Pass groups= with each row's unit.",
                stacklevel=4,
            )


def _share_with_near_copy(own: Tensor, reference: Any) -> float:
    """The share that lie clearly nearer to one another than to as many of the fit's rows, or 0 if by chance."""
    if (count := min(len(own) - 1, len(reference.sketches), COMPARED_ROWS)) < 30:
        return 0.0
    others = reference.sketches.cpu()[torch.linspace(0, len(reference.sketches) - 1, count).long()].float()
    rows = own[: count + 1].float()
    nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
    share = float((nearest < NEARER * torch.cdist(rows, others).amin(1)).float().mean())
    return share if share > BY_CHANCE + 2 / math.sqrt(count) else 0.0


def no_labels(call: str) -> ValueError:
    return ValueError(f"{call} needs labels, and the data has none. Pass (X, y), or batches of (inputs, labels).")


def with_margin(values: Any, tie: float, of_probability: bool = False) -> Any:
    """Just over `values`. A probability's rounding shrinks toward both of its ends."""
    size = np.abs(values)
    if not of_probability:
        return values + tie * size
    return values + tie * np.minimum(size, 1 - size).clip(0) + ROUNDING * (np.abs(size - (values < 0)) < 0.5)


def require_rule(rule: dict[str, Any] | None, cure: str) -> None:
    if rule is None:
        raise NotFittedError(f"{cure} first, on held-out rows, and again after a fit, a flow or an update clears it.")
