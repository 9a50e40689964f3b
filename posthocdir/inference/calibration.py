"""The last step of `fit`: the head's scales, the risk and the thresholds, set on held-out rows.

It needs no training row, so `update` runs it on a loaded estimator too.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.stats import betabinom
from torch import Tensor

from ..data.batch import Batch
from ..data.rows import Rows
from ..fitting.context import HeldOut, folds_of
from ..fitting.diagnostics import error_count, usual_error
from ..fitting.positions import all_are_familiar, no_positions_error, small_batches
from ..fitting.reference import held_columns, reference_of
from ..fitting.reweighting import MOST_VALUES, fit_vector_scaling, implied_prior
from ..fitting.risk import fit_risk
from ..fitting.row_score import fit_row_score
from ..fitting.sketch import fit_sketch
from ..fitting.threshold import alarm_threshold, tie_margin
from ..runtime import draws
from ..runtime.arrays import Arrays, float32_floor, joined
from ..tasks.answers import sampled_predictions
from ..tasks.labels import UNLABELLED
from .predictor import CALIBRATED, Predictor
from .spans import finds_spans, spans

JUDGED_POSITIONS = 2**19  # that set the positions' threshold
JUDGED_PREDICTIONS = 2**16  # that fit the risk
FROM_LABELS = ("risk_model", "span_risk_model", "vector_scaling", "implied_prior")  # which rows without labels leave
CHECKED_ROWS, BY_CHANCE = 100, 0.01  # the training rows that test the rows' threshold, and the test's level


def calibrated(predictor: Predictor, held_out: HeldOut, false_alarm_rate: float) -> Predictor:
    """A predictor whose head and thresholds suit `held_out`."""
    if predictor.one_pass:
        held_out, method = held_out.seen_by(predictor.observed), predictor.method
        with torch.no_grad():
            head = predictor.head.calibrated(held_out, false_alarm_rate)
        predictor = predictor.replaced(method=method.replaced(head=head.to(held_out.network.device).eval()))  # type: ignore[operator]
    return thresholded(predictor, held_out, false_alarm_rate)


def thresholded(predictor: Predictor, held_out: HeldOut, false_alarm_rate: float) -> Predictor:
    """`calibrated`, with the head left as it is. Decisions and updates are cleared: they held for other scores."""
    rate, judged = float(false_alarm_rate), held_out.validated and held_out.rows.labelled
    kept = {} if judged else {name: getattr(predictor, name) for name in FROM_LABELS}
    cleared = dict.fromkeys((*CALIBRATED, "prior", "conformal", "abstention", "correction")) | kept
    blank = predictor.replaced(**cleared, false_alarm_rate=rate, threshold=0.0)
    if judged and blank.calibration == "vector":
        blank = _with_vector_scaling(blank, held_out)
    columns, choices, predictions = [], [], []
    position_scores = _PositionScores(len(held_out.rows), all_are_familiar(predictor.network))
    for outputs, batch in _answers(blank, held_out):
        columns.append(
            held_columns(outputs) | ({"groups": batch.extra["groups"].numpy()} if "groups" in batch.extra else {})
        )
        choices.append(_flat_choices(blank, outputs, held_out))
        position_scores.add(outputs)
        if judged and "y" in outputs:
            values: Arrays = {name: outputs[name] for name in ("risk", "rival") if name in outputs}
            predictions.append(sampled_predictions(outputs, values, JUDGED_PREDICTIONS // len(held_out.rows), True))
    held, fitted, tie = joined(columns), dict[str, Any](), tie_margin(predictor.observed)
    if predictor.network.task.layout.has_positions:
        fitted, held["signals"][:, 0] = position_scores.pooled(rate, tie, len(predictor.classes))
    units, earlier, located = held.pop("groups", None), predictor.correction, _located(blank, held_out)
    sketch = earlier.sketch if earlier else fit_sketch(located, predictor.network)
    held |= {} if sketch is None else {"sketches": sketch.rounded(located, earlier is None).numpy()}
    reference = reference_of(held, predictor.head.cause_names, held_out.validated, sketch)
    probs, _, y = map(torch.cat, zip(*choices, strict=True))
    if judged or blank.implied_prior is None:
        fitted["implied_prior"] = implied_prior(probs, y if judged else torch.full_like(y, UNLABELLED))
    new = blank.replaced(
        **fitted | ({"risk_model": fit_risk(joined(predictions))} if judged else {}),
        threshold=alarm_threshold(held["signals"][:, 0], rate, not held_out.validated, tie, units),
        held_out_errors=error_count(held["outcomes"], usual_error(reference)) if held_out.validated else None,
        reference=reference,
    )
    new = _on_device(new)
    if judged and finds_spans(new):
        found = joined([spans(new, outputs, batch) for outputs, batch in _answers(new, held_out) if "y" in outputs])
        new = new.replaced(span_risk_model=fit_risk({name: found[name][found["judged"]] for name in ("risk", "right")}))
    if new.row_score is not None and held_out.validated and len(held_out.training):
        new = _covering(new, held_out.training, len(held_out.rows))
    return new.replaced(prior=predictor.prior)


def _on_device(predictor: Predictor) -> Predictor:
    names, device = (*CALIBRATED, "reference"), predictor.network.device
    return predictor.replaced(**{name: x.to(device) for name in names if (x := getattr(predictor, name)) is not None})


def _flat_choices(predictor: Predictor, outputs: Arrays, held_out: HeldOut) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, logits and labels of a few real positions of each row, with the classes second."""
    task, logits = predictor.network.task, torch.tensor(outputs["logits"])
    probs = torch.tensor(task.likelihood.by_class(outputs["probs"]))
    y = torch.tensor(outputs["y"]) if "y" in outputs else torch.full(probs.shape[:-1], UNLABELLED)
    if task.layout.has_positions:
        real = torch.tensor(outputs["mask"])
        labelled = (y != UNLABELLED).reshape(*real.shape, -1).any(-1)
        real = labelled if labelled.any() else real
        share = MOST_VALUES / logits.shape[1] / len(held_out.rows) / real[0].numel()
        chosen = real if share >= 1 else real & (draws.rand(real.shape) < share)
        probs, logits, y = probs[chosen], logits.movedim(1, -1)[chosen], y[chosen]
    return probs.movedim(-1, 1), logits, y


def _with_vector_scaling(predictor: Predictor, held_out: HeldOut) -> Predictor:
    parts = [_flat_choices(predictor, outputs, held_out) for outputs, _ in _answers(predictor, held_out)]
    probs, logits, y = map(torch.cat, zip(*parts, strict=True))
    known = (y != UNLABELLED).reshape(len(y), -1).any(1).nonzero()[:, 0]
    if not predictor.network.task.layout.has_positions:  # the rows may be sorted by class
        known = known[draws.randperm(len(known))[: max(MOST_VALUES // logits.shape[1], 1024)]]
    scaling = fit_vector_scaling(probs[known], logits[known], y[known], predictor.network.task.likelihood)
    return _on_device(predictor.replaced(vector_scaling=scaling))


def _judges(predictor: Predictor, held_out: HeldOut) -> list[Predictor]:
    """For each fold of a pool, the predictor as it would be without those rows. Other held-out rows need none."""
    method: Any = predictor.method
    heads = (predictor.head.cross_fitted(fold, held_out, predictor.false_alarm_rate) for fold in held_out.fold_heads)
    return [predictor.replaced(method=method.replaced(head=head.eval())) for head in heads]


def _answers(predictor: Predictor, held_out: HeldOut) -> Iterator[tuple[Arrays, Batch]]:
    """The held-out rows' outputs, each from a predictor that was not fitted on it."""
    judges = _judges(predictor, held_out)
    for batch, maps in held_out.seen_by(predictor.observed).maps():
        if not judges:
            yield predictor.outputs(batch, maps), batch
        for fold, judge in enumerate(judges):
            if (own := folds_of(batch) == fold).any():
                yield judge.outputs(batch.take(own), maps.take(own)), batch.take(own)


def _located(predictor: Predictor, held_out: HeldOut) -> Tensor:
    """The coordinates of the rows of `_answers`, in that order.

    Axes lean toward the rows that they were fitted on. So in a pool each row takes the coordinates that its own judge
    gives it, turned into the predictor's frame by the rotation that best matches the other rows (Schönemann, 1966).
    """
    judges, parts, folds = [predictor, *_judges(predictor, held_out)], [], []
    for number, (batch, maps) in enumerate(held_out.seen_by(predictor.observed).maps()):
        parts.append([judge.place(batch, maps) for judge in judges])
        folds.append(number * len(judges) + folds_of(batch) * (len(judges) > 1))
    (points, *others), order = map(torch.cat, zip(*parts, strict=True)), torch.cat(folds)
    located = points.clone()
    for fold, theirs in enumerate(others):
        if theirs.shape != points.shape or not torch.equal(theirs, points):
            own = order % len(judges) == fold
            left, _, right = torch.linalg.svd(theirs[~own].T @ points[~own], full_matrices=False)
            located[own] = theirs[own] @ left @ right
    return located[order.argsort(stable=True)]


class _PositionScores:
    """Those of the held-out rows. A row is judged on all its real positions, and a position only if it is familiar."""

    def __init__(self, rows: int, all_familiar: bool) -> None:
        self.rows, self.all_familiar, self.count = rows, all_familiar, 0
        self.maps: list[tuple[Tensor, Tensor]] = []
        self.familiar: list[Arrays] = []

    def add(self, outputs: Arrays) -> None:
        if "mask" not in outputs:
            return
        scores, mask, label = outputs["position_score"], outputs["mask"], outputs["label"]
        self.maps.append((torch.tensor(scores), torch.tensor(mask)))
        labelled = (outputs["y"] != UNLABELLED).reshape(*mask.shape, -1).any(-1) if "y" in outputs else mask
        used = mask if self.all_familiar else labelled
        share = JUDGED_POSITIONS / self.rows / mask[0].size
        used = used if share >= 1 else used & (draws.rand(used.shape).numpy() < share)
        found = {"score": scores[used], "labelled": labelled[used], "row": self.count + used.nonzero()[0]}
        self.familiar.append(found | {"label": label[used] if label.shape == mask.shape else 0 * found["row"]})
        self.count += len(mask)

    def pooled(self, rate: float, tie: float, classes: int) -> tuple[dict[str, Any], np.ndarray]:
        """The predictor's fields for positions, and the score of each row."""
        if not len(values := torch.tensor(np.concatenate([part["score"] for part in self.familiar]))):
            raise no_positions_error("held-out")
        common, limits = self.thresholds(rate, tie, classes)
        row_score = fit_row_score(self.maps, values, logarithm=bool(values.min() >= 0))
        fields = {"row_score": row_score, "position_threshold": common, "position_thresholds": limits}
        return fields, torch.cat([row_score(*pair) for pair in self.maps]).numpy()

    def thresholds(self, rate: float, tie: float, classes: int) -> tuple[float, Tensor | None]:
        """One for all positions, and one for each predicted class. Classes that too few rows have share theirs."""
        found = joined(self.familiar)

        def threshold(chosen: np.ndarray, fewest: float = 1 / rate) -> float | None:
            """For the labelled positions and for the others, such as later pieces of words, whichever is higher."""
            levels = []
            for part in (chosen & found["labelled"], chosen & ~found["labelled"]):
                if (rows := len(np.unique(found["row"][part]))) >= fewest:  # the rows drawn are what is uncertain
                    levels.append(
                        float(np.quantile(found["score"][part], 1 - rate * max(1 - 1 / rows, 0.9), method="higher"))
                    )
            return max(levels) + tie * abs(max(levels)) if levels else None

        everything = np.ones(len(found["score"]), bool)
        common = threshold(everything) or threshold(everything, 1) or 0.0
        own = {
            label: level
            for label in np.unique(found["label"])
            if (level := threshold(found["label"] == label)) is not None
        }
        rest = threshold(~np.isin(found["label"], list(own))) or max([common, *own.values()])
        limits = torch.tensor(float32_floor([own.get(label, rest) for label in range(classes)]))
        return common, limits if found["label"].any() else None


def _covering(predictor: Predictor, training: Rows, held: int) -> Predictor:
    """With the thresholds raised to those of these training rows, and a warning if the rows' was clearly too low.

    Validation rows from one video or one document are nearly one row, and their scores hardly vary.
    """
    rate, rows, found = predictor.false_alarm_rate, training.sample(CHECKED_ROWS), []
    positions = _PositionScores(len(rows), all_are_familiar(predictor.network))
    for outputs in map(predictor.outputs, small_batches(predictor.network, rows)):
        found.append(outputs["score"])
        positions.add(outputs)
    scores = np.concatenate(found)
    flagged = int((scores > predictor.threshold).sum())
    if flagged <= rate * len(scores) + 1:
        return predictor
    over = min(2 * rate * (held + 1), held)  # so many of the `held` rows over the threshold would give twice the rate
    if betabinom.sf(flagged - 1, len(scores), over, held + 1 - over) <= BY_CHANCE:
        warnings.warn(
            f"The threshold from the validation rows flagged {flagged} of {len(scores)} training rows, so they are "
            "less varied than those, as the frames of one video are. The training rows set the threshold of is_ood "
            "instead, and false alarms may still run high. Pass validation rows from many sources.",
            stacklevel=3,
        )
    common, limits = positions.thresholds(rate, tie_margin(predictor.observed), len(predictor.classes))
    own = predictor.position_thresholds
    return predictor.replaced(
        threshold=max(predictor.threshold, alarm_threshold(scores, rate)),
        position_threshold=max(predictor.position_threshold, common),
        position_thresholds=own if own is None or limits is None else own.maximum(limits.to(own.device)),
    )
