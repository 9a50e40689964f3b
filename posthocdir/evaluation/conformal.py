"""Conformal prediction sets. Split conformal prediction is risk control with one prediction a row."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import logsumexp
from scipy.stats import binom
from torch import Tensor

from ..runtime.arguments import check_choice, check_fraction
from ..runtime.precision import has_float64
from .checks import check_labelled, check_probs

SCORES = ("plain", "adaptive")
STEPS = 1024  # that one row's scores are kept in
ALWAYS = 2.0  # a threshold that every score is within
STAKES = np.array([0.1, 0.25, 0.5, 0.75, 0.95])


def nonconformity(probs: Tensor, score: str, rescale: bool = False) -> Tensor:
    """How ill each class fits, along the last axis: 1 − p for "plain", and the likelier classes' mass for "adaptive".

    To `rescale` the probabilities to a sum of 1 keeps the top one's rounding from outweighing all the unlikely classes.
    ONNX has no stable sort, but its plain one keeps ties in order.
    """
    probs = probs.double() if has_float64(probs.device) else probs
    probs = probs / probs.sum(-1, keepdim=True) if rescale else probs
    if score == "plain":
        return 1 - probs
    ordered, order = (
        probs.sort(-1, True) if torch.onnx.is_in_onnx_export() else probs.sort(stable=True, descending=True)
    )
    before = torch.nn.functional.pad(ordered[..., :-1], (1, 0)).cumsum(-1)
    return before.scatter(-1, order, before)


def label_scores(probs: np.ndarray, y: np.ndarray, score: str, rescale: bool = False) -> np.ndarray:
    """The nonconformity of each true class."""
    check_choice(score, "score", SCORES)
    return nonconformity(torch.tensor(probs), score, rescale).numpy()[np.arange(len(y)), y]


def rows_needed(coverage: float, miss: float | None = None) -> int:
    """For a coverage that holds on average or, with a chance `miss` of failing, for the rows at hand."""
    needed = (coverage - 1e-9) / (1 - coverage) if miss is None else math.log(miss) / math.log(coverage)
    return max(1, math.ceil(needed))


def conformal_quantile(scores: np.ndarray, coverage: float, rows: np.ndarray | None = None) -> float:
    """The least λ that a new row's scores stay within, for at least the share `coverage` of them on average.

    `rows` says which row each score is from, and by default each is its own. With n rows, of which row i has the share
    L_i(λ) of its scores over λ, the condition is (Σ L_i(λ) + 1) / (n + 1) ≤ 1 − coverage: the conformal risk control of
    Angelopoulos et al. (2022). With one score a row, λ is the ⌈(n + 1) · coverage⌉-th smallest.
    """
    _, row, sizes = np.unique(np.arange(len(scores)) if rows is None else rows, return_inverse=True, return_counts=True)
    if (count := len(sizes)) < rows_needed(coverage):
        raise ValueError(
            f"coverage={coverage} needs at least {rows_needed(coverage)} held-out rows, and there are {count}. "
            f"Pass more rows, or a coverage of at most {math.floor(1000 * count / (count + 1)) / 1000}."
        )
    order = scores.argsort(kind="stable")
    reached = np.searchsorted((1 / sizes[row[order]]).cumsum(), (count + 1) * coverage - 1e-7)
    return float(scores[order[min(int(reached), len(order) - 1)]])


def ratio_bound(answered: np.ndarray, wrong: np.ndarray, miss: float) -> float:
    """An upper bound on E[wrong] / E[answered] that fails with probability at most `miss`, from independent rows.

    Each row gives shares with 0 ≤ wrong ≤ answered ≤ 1. If the ratio is r or more, then for any stake s in [0, 1) the
    product of 1 + s (r · answered − wrong) / (1 − r) has a mean of at most 1, and so has its average over stakes. By
    Markov's inequality, r is ruled out once that average reaches 1 / miss (Waudby-Smith and Ramdas, 2024).
    """

    def evidence(r: float) -> float:
        logs = np.log1p(STAKES[:, None] * (r * answered - wrong) / (1 - r)).sum(1)
        return float(logsumexp(logs) - np.log(len(STAKES)) + np.log(miss))

    return 1.0 if evidence(1 - 1e-9) <= 0 else brentq(evidence, 0, 1 - 1e-9, xtol=1e-6)


def certified_quantile(scores: np.ndarray, coverage: float, rows: np.ndarray, miss: float) -> float | None:
    """The least λ whose coverage is at least `coverage`, but for a chance `miss`. None if the rows are too few.

    With one score a row it is an order statistic (Vovk, 2012). Otherwise the rows' mean miss is bounded, as in Bates et
    al. (2021); the miss falls as λ grows, so trying many costs nothing.
    """
    _, row, sizes = np.unique(rows, return_inverse=True, return_counts=True)
    ordered, count = np.sort(scores), len(sizes)
    if sizes.max() == 1:
        rank = int(binom.ppf(1 - miss, count, coverage))
        return float(ordered[rank]) if rank < count else None

    def holds(index: int) -> bool:
        return ratio_bound(np.ones(count), np.bincount(row, scores > ordered[index]) / sizes, miss) <= 1 - coverage

    first = bisect_left(range(len(ordered)), True, key=holds)
    return float(ordered[first]) if first < len(ordered) else None


def thinned(scores: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """The indices of at most `STEPS` scores for each combination of `keys`, with no smaller a share over any λ."""
    order = np.lexsort((scores, *keys))
    changes = np.any([np.diff(key[order]) != 0 for key in keys], 0)
    parts = np.split(order, np.flatnonzero(changes) + 1) if len(order) > STEPS else [order]
    steps = np.arange(1, STEPS + 1)
    return np.concatenate([part if len(part) <= STEPS else part[-(-steps * len(part) // STEPS) - 1] for part in parts])


class Thresholds(NamedTuple):
    """One for each class, and how they came about. A class of None stands for all."""

    values: np.ndarray
    binding: dict[int | None, int]  # by class, the subgroup that needed the highest
    too_few: list[tuple[int | None, int, int]]  # the classes and subgroups that have no guarantee, with their rows


def class_thresholds(
    scores: np.ndarray,
    y: np.ndarray,
    names: Sequence[Any],
    coverage: float | Sequence[float],
    class_conditional: bool,
    rows: np.ndarray | None = None,
    subgroups: np.ndarray | None = None,
    confidence: float | None = None,
) -> Thresholds:
    """From the scores of the true classes `y`, with a level for all or for each. `rows` is as above.

    Each class takes the highest threshold that any of the `subgroups` needs. All share the chance 1 − `confidence`.
    """
    rows = np.arange(len(y)) if rows is None else rows
    subgroups = np.zeros(len(y), int) if subgroups is None else subgroups
    members: dict[int | None, np.ndarray] = {None: np.arange(len(y))}
    if class_conditional:
        members = dict(enumerate(np.split(y.argsort(), np.bincount(y, minlength=len(names)).cumsum()[:-1])))
    # A threshold fails only if it is under that of the hardest subgroup, so the subgroups need not share the chance
    miss = None if confidence is None else (1 - confidence) / max(sum(map(bool, map(len, members.values()))), 1)
    found = Thresholds(np.full(len(names), ALWAYS), {}, [])
    levels = np.broadcast_to(coverage, len(names))
    for label, own in members.items():
        level, needs = float(levels[label or 0]), {}
        for subgroup in np.unique(subgroups).tolist():
            cell = own[subgroups[own] == subgroup]
            if (count := len(np.unique(rows[cell]))) < rows_needed(level, miss):
                value = None
            else:
                value = (
                    conformal_quantile(scores[cell], level, rows[cell])
                    if miss is None
                    else certified_quantile(scores[cell], level, rows[cell], miss)
                )
            if value is None:
                found.too_few.append((label, subgroup, count))
            else:
                needs[subgroup] = value
        if needs:
            found.binding[label] = max(needs, key=needs.__getitem__)
            found.values[label] = max(needs.values())
    if not found.binding:
        raise _too_few_rows(found, names, float(levels.min()), miss, confidence)
    if always := [repr(names[label]) for label in members if label is not None and label not in found.binding]:
        warnings.warn(
            f"{listed(always)} {'has' if len(always) == 1 else 'have'} no held-out rows, or too few for the coverage, "
            "and will always be in the set. Pass more rows of that kind for smaller sets.",
            stacklevel=4,
        )
    return found


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f", and {len(names) - most} more" * (len(names) > most)


def _too_few_rows(
    found: Thresholds, names: Sequence[Any], coverage: float, miss: float | None, confidence: Any
) -> ValueError:
    needed, (label, _, most) = rows_needed(coverage, miss), max(found.too_few, key=lambda cell: cell[2])
    asked = f"coverage={coverage}" + f" with confidence={confidence}" * (miss is not None)
    within = " of a subgroup" * (len({subgroup for _, subgroup, _ in found.too_few}) > 1)
    if label is not None:
        return ValueError(
            f"{asked} in every class needs at least {needed} held-out rows of each{within}, but class {names[label]!r} "
            f"has {most}, and none has more. Pass more rows, a lower coverage, or class_conditional=False."
        )
    reach = (
        f"of at most {math.floor(1000 * most / (most + 1)) / 1000}" if miss is None else "or confidence that is lower"
    )
    return ValueError(
        f"{asked} needs at least {max(needed, most + 1)} held-out rows or groups{within}, and there are {most}. Pass "
        f"more rows, or a coverage {reach}."
    )


def conformal_thresholds(
    probs: Any, y: Any, coverage: float = 0.9, *, score: str = "plain", class_conditional: bool = False
) -> np.ndarray:
    """Thresholds for `prediction_sets`, one per class, from held-out probabilities and class indices.

    Parameters
    ----------
    coverage : float
        The least probability that a new row's set holds its label.
    score : {"plain", "adaptive"}
        "plain" keeps the classes over a probability, and can keep none. "adaptive" keeps the likeliest classes until
        their mass passes a level, and always keeps one, as in Romano et al. (2020) but with no randomisation.
    class_conditional : bool
        Whether the coverage must hold within every class.

    Returns
    -------
    ndarray of shape (classes,)
        All equal, unless `class_conditional`.
    """
    check_fraction(coverage, "coverage")
    probs, y = check_labelled(probs, y)
    return class_thresholds(label_scores(probs, y, score), y, range(probs.shape[1]), coverage, class_conditional).values


def prediction_sets(probs: Any, thresholds: Any, *, score: str = "plain") -> np.ndarray:
    """Each row's conformal set of classes. `score` must be the one that gave the `thresholds`.

    Returns
    -------
    ndarray of bool, of shape (rows, classes)
        True for the classes in the set.
    """
    probs, thresholds = check_probs(probs), np.asarray(thresholds)
    if thresholds.shape != probs.shape[1:]:
        raise ValueError(
            f"thresholds is shaped {thresholds.shape}, but there are {probs.shape[1]} classes. "
            "Pass what conformal_thresholds returned."
        )
    check_choice(score, "score", SCORES)
    return nonconformity(torch.tensor(probs), score).numpy() <= thresholds
