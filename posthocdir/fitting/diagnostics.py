"""Warnings about rows, or a model's answers on them, that are too good or too odd to be trusted."""

import warnings

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

from ..data.duplicates import share_copied
from ..models.activations import Activations
from ..tasks.labels import NO_REGRESSION
from .context import FitContext, HeldOut
from .label_audit import LabelAudit
from .reference import UNKNOWN, Reference

EXTREME = 50  # times the distance from the median row within which nine rows in ten lie
ORDINARY_ERROR, POOL_ROWS = 0.03, 5000
MEMORISED_ERROR = 0.005
TELLING_ROWS = 100  # this many validation rows without one error are suspect
COPIED_SHARE = 0.1
SIGNIFICANT = 1e-3
AUDITED_ROWS = 256  # of the training rows
CURE = "Pass validation= rows that the model was not trained on; a hundred are enough, with or without labels."
FEWEST_ROWS = 20  # that can show outputs to be no softmax's
FEW_OUTPUTS = 16  # with more, Adam moves all of a softmax's logits together too
SILENCE = "If they are the logits of one class per row, pass output='logits' or labelled rows."


def usual_error(reference: Reference | None) -> float:
    """The share of its predictions that the median held-out row gets wrong. With one prediction a row it is 0."""
    shares = np.empty(0) if reference is None else reference.outcomes.numpy(force=True)
    shares = shares[shares != UNKNOWN]
    return float(1 - np.median(shares)) if ((shares > 0) & (shares < 1)).any() else 0.0


def error_count(outcomes: np.ndarray, usual: float = 0.0) -> list[int]:
    """How many of the labelled rows have more than the `usual` share of errors, and how many there are."""
    shares = outcomes[outcomes != UNKNOWN]
    return [int((1 - shares > usual + 1e-6).sum()), len(shares)]


def warn_if_memorised(context: FitContext, reference: Reference | None, mislabelled: bool) -> None:
    """Warn if the rows that set the threshold look easier than new rows will be, or as hard though trained on."""
    assert reference is not None
    shares, single = reference.outcomes.numpy(force=True), context.network.task.single
    labelled = (shares != UNKNOWN).any()
    shares = shares[shares != UNKNOWN] if labelled else reference.confidence.numpy(force=True)
    error = 1 - shares.mean()
    if not (context.validated or mislabelled) and _could_be_a_pool(context, shares, labelled):
        warnings.warn(
            f"The model gets {error:.0%} of the held-back rows wrong, as it would of new rows. If it was not trained "
            "on this data, call fit(model, validation=data): every row then serves every step, and the probabilities "
            "are calibrated. If it was, pass other rows as validation= too.",
            stacklevel=3,
        )
    if not context.validated:
        # Most of a row's many predictions are plain background, which any model gets right
        limit = MEMORISED_ERROR * (1 if labelled else 4) / (1 if single else 5)
        suspect = error <= limit and context.held is not context.rows
        rows = "training rows that set the is_ood threshold: it makes next to no errors on them"
        cure = CURE
    elif (
        not context.pooled
        and (share := share_copied(context.held, context.rows)) > COPIED_SHARE
        and len(context.rows) > 1
    ):
        suspect = True
        rows = f"validation rows: {share:.0%} or more of them are copies of training rows"
        cure = f"{CURE} If you oversample, do it after the split."
    else:
        suspect = (context.network.origin == "given" or context.network.signature.stored) and len(
            shares
        ) >= TELLING_ROWS
        suspect = suspect and error < MEMORISED_ERROR / (5 if single else 25)
        rows = "validation rows, as if it had been trained on them: it makes next to no errors on them"
        cure = f"{CURE} If yours are such rows, the task is just easy."
    if suspect:
        message = f"The model looks to have memorised the {rows}. False alarms on new data will then run high. {cure}"
        warnings.warn(message, stacklevel=3)


def _could_be_a_pool(context: FitContext, right: np.ndarray, labelled: bool) -> bool:
    """Whether the data is few enough rows, with enough errors, to be ones that the model was not trained on."""
    wrapped = context.network.origin == "given" or context.network.signature.stored
    few = len(context.rows) + len(context.held) < POOL_ROWS and context.held is not context.rows
    return bool(wrapped and few and labelled and (1 - right).sum() >= max(3, ORDINARY_ERROR * len(right)))


def warn_if_too_easy(errors: list[int], held_out_errors: list[int] | None, promise: str, usual: float = 0.0) -> None:
    """Warn if calibration rows have far fewer errors than the validation rows had, or else next to none.

    Both are counted by `error_count`. For rows with several predictions that makes this Mood's median test.
    """
    wrong, count = errors
    if held_out_errors and held_out_errors[0]:
        theirs, total = held_out_errors
        suspect = hypergeom.cdf(wrong, count + total, wrong + theirs, count) < SIGNIFICANT
        beside = f", against {theirs} of the {total} validation rows"
    else:
        suspect, beside = count >= TELLING_ROWS / 2 and wrong <= MEMORISED_ERROR * count, ""
    if suspect:
        found = f"{wrong} of {count} have over {usual:.1%} errors" if usual else f"it gets {wrong} of {count} wrong"
        warnings.warn(
            f"The model looks to have memorised the calibration rows: {found}{beside}. "
            f"{promise} will then not hold on new data. Pass held-out rows that the model was not trained on. If yours "
            "are such rows, they are just easy.",
            stacklevel=4,
        )


def warn_of_labels(context: FitContext) -> bool:
    """Compare the predictions with the labels of the held-out rows, and then with those of some training rows.

    Returns whether it warned.
    """
    network, classes = context.network, context.classes
    if audit_labels(context.held_out, classes, "the validation rows" if context.validated else "the data"):
        return True
    apart = context.validated and not context.pooled and network.origin == "given"
    if not (context.rows.labelled and (apart or not context.held.labelled)):
        return False
    if network.task.single and "summary" in vars(context):  # which saves running them again
        audit, summary = LabelAudit(network.task, classes, "the training rows"), context.summary
        audit.add({"y": summary.sample_classes.numpy(), "label": summary.sample.logits.argmax(1).numpy()})
        return audit.warn()
    rows = context.rows.only_labelled()
    step = -(-len(rows) // (AUDITED_ROWS // 16 if network.task.layout.has_positions else AUDITED_ROWS))
    some = HeldOut(network, rows.where(torch.arange(len(rows)) % step == 0), validated=False)
    return audit_labels(some, classes, "the training rows")


def audit_labels(held_out: HeldOut, classes: np.ndarray, what: str) -> bool:
    """Returns whether it warned."""
    network = held_out.network
    audit = LabelAudit(network.task, classes, what)
    for batch, maps in held_out.maps() if held_out.rows.labelled else ():
        found = {"y": network.labels_on(batch, maps.logits), "label": network.task.likelihood.label(maps.logits)}
        audit.add({name: network.task.arranged(x).numpy() for name, x in found.items()}, batch)
    return audit.warn()


def warn_if_no_softmax(context: FitContext, declared: bool) -> None:
    """Warn of outputs like a multi-label model's or a regressor's, where no label can tell and none was `declared`."""
    network = context.network
    labelled = context.held.labelled or context.rows.labelled
    if declared or labelled or network.output != "logits" or not network.task.single:
        return
    logits = context.held_out.activations.logits.clamp_min(-1e4)
    stated = getattr(getattr(network.model, "config", 0), "problem_type", 0)
    if stated in ("regression", "multi_label_classification"):
        why = "its configuration says so"
    elif len(logits) < FEWEST_ROWS or stated == "single_label_classification":
        return
    elif logits.shape[1] == 2 and not logits.sum(1).any():
        why, stated = _unlike_one_logit(2 * logits[:, 1]), "regression"
    else:
        why = _unlike_a_softmax(logits)
    if why:
        kind = "a regressor" if stated == "regression" else "a multi-label model or a regressor"
        cure = "For several labels, pass task='multilabel'. " * (stated != "regression")
        warnings.warn(
            f"The model looks like {kind}: {why}. Its outputs are read as one choice among classes. {cure}"
            f"{NO_REGRESSION} {SILENCE}",
            stacklevel=3,
        )


def _unlike_one_logit(values: Tensor) -> str:
    if values.std() < 0.3:  # as an untrained model's
        return ""
    if (values > 0).all() or (values < 0).all():
        return "its one output never changes sign"
    return "its one output crowds around 0" if values.abs().sigmoid().mean() < 0.8 else ""


def _unlike_a_softmax(logits: Tensor) -> str:
    """A softmax ignores what all of a row's logits share, so its training leaves that part nearly constant."""
    if logits.min() >= 0 and logits.max() <= 1 and logits.std(0).mean() > 0.2:
        return "its outputs lie between 0 and 1 and do not sum to one"
    changes, outputs = logits - logits.mean(0), logits.shape[1]
    shared = changes.mean(1, keepdim=True)
    if changes.std() < 0.5 or outputs * shared.var() < 0.4 * (changes - shared).var(0).sum() / (outputs - 1):
        return ""
    top = logits.topk(2).values
    none, several, every = (float(rows.float().mean()) for rows in (top[:, 0] < 0, top[:, 1] > 0, logits.amin(1) > 0))
    unsure = logits.softmax(1).amax(1).mean() < 0.6
    if none + every >= 0.05 if outputs <= FEW_OUTPUTS else none >= 0.1 and (several >= 0.2 or unsure):
        return f"its outputs move independently, with none over 0 in {none:.0%} of rows and several in {several:.0%}"
    return ""


def extreme_rows(seen: Activations, which: str | None = None) -> Tensor:
    """True for each row that is extreme at some depth. With `which`, such as "validation", any are warned of."""
    ratios = torch.stack([_remoteness(x) for x in (*seen.layers, seen.features)]).amax(0)
    extreme = ratios > EXTREME
    if which and extreme.any():
        warnings.warn(
            f"{int(extreme.sum())} of {len(extreme):,} {which} rows looked extreme: up to {float(ratios.max()):,.0f} "
            "times as far from the middle as the rest. No scale was set from them. Look for outliers, such as a code "
            "for a missing value.",
            stacklevel=2,
        )
    return extreme


def _remoteness(x: Tensor) -> Tensor:
    middle = x[:: max(len(x) // 1024, 1)].median(0).values
    distances = torch.cat([torch.linalg.vector_norm(part - middle, dim=1) for part in x.split(1024)])
    apart = distances[distances > 0]  # copies of the middle row say nothing of the scale
    return distances / apart.quantile(0.9, interpolation="lower") if len(apart) > 2 else torch.zeros_like(distances)
