"""A new predictor from an old one and some rows. The old one is never changed."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Rows
from ..fitting.context import HeldOut
from ..fitting.diagnostics import audit_labels, error_count, usual_error, warn_if_too_easy
from ..fitting.positions import small_batches
from ..fitting.reference import Reference
from ..fitting.threshold import alarm_threshold, tie_margin
from ..runtime.arrays import joined
from .calibration import calibrated, thresholded
from .correction import Correction, Scale, Taught
from .predictor import Predictor
from .teaching import Located, distinct, fit_lift, fit_source, with_cut

MOST_KEPT = 1000  # of the outliers, and of the approved rows: the latest
MOST_SOURCES = 16


class News(NamedTuple):
    """What `update` was given."""

    familiar: Rows | None = None
    outliers: Rows | None = None
    validation: HeldOut | None = None
    prior: Tensor | None = None


def check_teachable(predictor: Predictor, with_validation: bool, with_familiar: bool) -> None:
    """Refuse `familiar` and `outliers` before any row is read."""
    if predictor.reference is None and not with_validation:
        raise ValueError(
            "This estimator kept nothing of its held-out rows, as one from an older file or a distiller's teacher does "
            "not, and an update needs them to hold its false alarm rate. Pass validation= as well, or fit again."
        )
    if with_familiar and predictor.correction is not None and len(predictor.correction.sources) >= MOST_SOURCES:
        raise ValueError(f"{MOST_SOURCES} sources are approved already, which is the limit. Fit again, on all of them.")


def _scale(scores: Tensor, pooled: bool = False) -> Scale:
    """Robust, since a log-score can have a long lower tail. Scores `pooled` over positions are logarithms already."""
    plain = Scale(logarithmic=bool(scores.min() >= 0) and not pooled, centre=0.0, spread=1.0)
    low, centre, high = np.quantile(plain.level(scores).numpy(), [0.1, 0.5, 0.9]).tolist()
    return plain.replaced(centre=centre, spread=max((high - low) / 2.56, 1e-3 * abs(centre), 1e-6))


def _blank(reference: Reference, pooled: bool) -> Correction:
    if reference.sketch is None:
        raise ValueError(
            f"The {len(reference.signals)} held-out rows are too few or too alike to learn from. Pass validation= too."
        )
    none = torch.empty(0, reference.sketch.axes.shape[1], dtype=torch.int8)
    taught = Taught(outliers=none, outlier_levels=torch.empty(0), approved=none, floor=None, held_beyond=None)
    return Correction(
        scale=_scale(reference.signals[:, 0].cpu(), pooled),
        sketch=reference.sketch,
        anchor=0.0,
        sources=[],
        lift=None,
        taught=taught,
    )


def _locate(plain: Predictor, scale: Scale, rows: Rows) -> Located:
    parts, points = zip(*map(plain.located, small_batches(plain.network, rows)), strict=True)
    kept = joined([{name: part[name] for name in ("score", "causes") if name in part} for part in parts])
    outputs = {name: torch.tensor(values) for name, values in kept.items()}
    return Located(torch.cat(points), scale.level(outputs["score"]), outputs.get("causes"))


def _latest(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old.cpu(), new])[-MOST_KEPT:]


def _with_outliers(taught: Taught, sketches: Tensor, levels: Tensor) -> Taught:
    """Each row once, since a copy would vouch for it in cross-validation."""
    sketches = torch.cat([taught.outliers.cpu(), sketches])
    levels = torch.cat([taught.outlier_levels.cpu(), levels])
    first = torch.tensor(np.sort(np.unique(np.c_[sketches, levels.round(decimals=1)], axis=0, return_index=True)[1]))
    return taught.replaced(outliers=sketches[first][-MOST_KEPT:], outlier_levels=levels[first][-MOST_KEPT:])


def taught(predictor: Predictor, earlier: Correction | None, news: News, rescale: bool = False) -> Predictor:
    """With what `earlier` knew and `news` adds. `rescale` says that the method's own score has changed."""
    if earlier is None and news.familiar is None and news.outliers is None:
        return predictor
    plain = predictor.replaced(correction=None)
    reference = predictor.reference
    pooled = predictor.row_score is not None
    assert reference is not None
    correction = _blank(reference, pooled) if earlier is None else earlier
    scale = _scale(reference.signals[:, 0].cpu(), pooled) if rescale else correction.scale
    sketch, sources, known = correction.sketch, [*correction.sources], correction.taught
    assert known is not None and reference.sketches is not None
    if predictor.correction is None:  # its threshold is that of the held-out rows alone
        known = known.replaced(floor=predictor.threshold, held_beyond=None)
    if news.validation is not None and sources:  # those rows may come from the approved sources too
        rows, device = _locate(plain, scale, news.validation.rows), predictor.network.device
        points, levels = rows.points.to(device), rows.levels.to(device)
        causes = None if rows.causes is None else rows.causes.to(device)
        beyond = torch.stack([source.beyond(points, sketch(points), levels, causes) for source in sources], 1)
        known = known.replaced(held_beyond=beyond.cpu()[rows.levels.argsort(stable=True)])
    if news.familiar is not None:
        rows = distinct(_locate(plain, scale, news.familiar))
        sources.append(fit_source(rows, sketches := sketch.rounded(rows.points), reference.sketches.cpu()))
        known = known.replaced(approved=_latest(known.approved, sketches))
    if news.outliers is not None:
        rows = _locate(plain, scale, news.outliers)
        known = _with_outliers(known, sketch.rounded(rows.points), rows.levels)
    return _with_thresholds(plain, correction.replaced(scale=scale, sources=sources, taught=known))


def _with_thresholds(plain: Predictor, correction: Correction) -> Predictor:
    """Every threshold, from all that has been taught so far, whatever its order.

    The anchor is the level that the held-out rows pass at the false alarm rate, counting only those that no source
    excuses. Each source's cut lets its own rows pass at that rate too. The outliers' lift comes last, and raises the
    threshold by as much as it raises the held-out rows.
    """
    reference = plain.reference
    known = correction.taught
    scale = correction.scale
    rate = plain.false_alarm_rate
    assert reference is not None and reference.sketches is not None and known is not None
    scores, tie = reference.signals[:, 0].cpu(), tie_margin(plain.observed)
    floor = alarm_threshold(scores.numpy(), rate, tie=tie) if known.floor is None else known.floor
    threshold, levels, excess = floor, scale.level(scores), torch.full_like(scores, torch.inf)
    for _ in range(2):  # the anchor and the cuts depend a little on one another
        anchor = float(scale.level(torch.tensor(threshold)))
        sources = [with_cut(source, anchor, rate) for source in correction.sources]
        if known.held_beyond is not None:
            cuts = torch.tensor([source.cut for source in sources[: known.held_beyond.shape[1]]])
            excess = (known.held_beyond.cpu() - cuts).amin(1)
            unexcused = scores.where(excess > 0, scores.min()).numpy()
            threshold = max(alarm_threshold(unexcused, rate, tie=tie), float(scores.quantile(rate)))
    anchor, lift = float(scale.level(torch.tensor(threshold))), None
    if len(known.outliers):
        lowered, outliers = levels.minimum(anchor + excess), known.outlier_levels.cpu()
        lift, lifts = fit_lift(
            reference.sketches.cpu(), known.approved.cpu(), known.outliers.cpu(), (lowered, outliers)
        )
        if lift is not None:
            threshold = max(
                threshold, alarm_threshold(scale.moved(scores, lowered - levels + lifts).numpy(), rate, tie=tie)
            )
    correction = correction.replaced(anchor=anchor, sources=sources, lift=lift)
    return plain.replaced(correction=correction.to(plain.network.device).eval(), threshold=threshold)


def updated(predictor: Predictor, news: News, rate: float) -> Predictor:
    """Rules whose guarantee no longer holds are cleared."""
    new = predictor
    if (held_out := news.validation) is not None:  # without labels the temperature is better left as it is
        held_out = replace(held_out, keeps_scores=predictor.correction is not None)  # what was taught is in their units
        new = (calibrated if held_out.rows.labelled else thresholded)(predictor, held_out, rate)
    if news.familiar is not None or news.outliers is not None or held_out is not None:
        new = taught(new, predictor.correction, news)
    if news.prior is not None:
        if new.implied_prior is None:
            raise ValueError(
                "This estimator comes from an older file, which does not hold the classes' shares. Pass validation= "
                "too."
            )
        new = new.replaced(prior=news.prior.to(new.network.device))
    if news.familiar is not None or news.prior is not None:  # the traffic now has rows that no rule has seen
        return new.replaced(conformal=None, abstention=None)
    rule = new.abstention or {}
    moved = any(p.correction is not None and p.correction.lift is not None for p in (predictor, new))
    return (
        new.replaced(abstention=None)
        if moved and ("score_threshold" in rule or rule.get("measure") == "score")
        else new
    )


def warn_of_losses(old: Predictor, new: Predictor, news: News) -> None:
    cures = {"conformal": ("the prediction sets", "conformalize"), "abstention": ("abstention", "calibrate_abstention")}
    if lost := [cure for name, cure in cures.items() if getattr(old, name) and not getattr(new, name)]:
        rules, calls = (" and ".join(part) for part in zip(*lost, strict=True))
        message = f"After this update the guarantee of {rules} would not hold, so that is cleared. Call {calls} again."
        warnings.warn(message, stacklevel=3)
    if news.validation is not None:
        audit_labels(news.validation, new.classes, "the validation rows")
    if news.validation is not None and new.reference is not None and (old.held_out_errors or [0])[0]:
        usual = usual_error(old.reference)
        errors = error_count(new.reference.outcomes.numpy(force=True), usual)
        warn_if_too_easy(errors, old.held_out_errors, "The false alarm rate", usual)
    if news.validation is not None and new.head.frozen:
        warnings.warn(
            "This distiller comes from an older file, whose temperature cannot be set again. Only its threshold was. "
            "Fit again to get the current head.",
            stacklevel=3,
        )
    if news.outliers is not None and new.correction is not None and new.correction.lift is None:
        missed = int((~new.collected(small_batches(new.network, news.outliers), ["is_ood"])["is_ood"]).sum())
        if 2 * missed > len(news.outliers):
            warnings.warn(
                f"These outliers did not help in cross-validation, so no score has changed, and {missed} of them are "
                "not flagged. They are kept, and count with those of a later update. Pass more of their kind.",
                stacklevel=3,
            )
