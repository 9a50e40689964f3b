"""Conformal prediction sets. Split conformal prediction is risk control with one prediction a row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.arguments import check_choice, check_fraction
from ..runtime.precision import has_float64
from .checks import check_labelled, check_probs

SCORES = ("plain", "adaptive")
STEPS = 1024  # that one row's scores are kept in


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


def rows_needed(coverage: float) -> int:
    return max(1, math.ceil((coverage - 1e-9) / (1 - coverage)))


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


def thinned(scores: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """The indices of at most `STEPS` scores for each combination of `keys`, with no smaller a share over any λ."""
    order = np.lexsort((scores, *keys))
    changes = np.any([np.diff(key[order]) != 0 for key in keys], 0)
    parts = np.split(order, np.flatnonzero(changes) + 1) if len(order) > STEPS else [order]
    steps = np.arange(1, STEPS + 1)
    return np.concatenate([part if len(part) <= STEPS else part[-(-steps * len(part) // STEPS) - 1] for part in parts])


def class_thresholds(
    scores: np.ndarray,
    y: np.ndarray,
    names: Sequence[Any],
    coverage: float,
    class_conditional: bool,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """One threshold per class, from the scores of the true classes `y`. `rows` is that of `conformal_quantile`."""
    rows = np.arange(len(y)) if rows is None else rows
    if not class_conditional:
        return np.full(len(names), conformal_quantile(scores, coverage, rows))
    groups, needed = np.split(y.argsort(), np.bincount(y, minlength=len(names)).cumsum()[:-1]), rows_needed(coverage)
    counts = [len(np.unique(rows[group])) for group in groups]
    if short := [f"{name!r} has {count}" for name, count in zip(names, counts, strict=True) if count < needed]:
        listed = ", ".join(short[:5]) + (f", and {len(short) - 5} more are short" if len(short) > 5 else "")
        raise ValueError(
            f"coverage={coverage} in every class needs at least {needed} held-out rows of each, but class {listed}. "
            "Pass more rows, a lower coverage, or class_conditional=False."
        )
    return np.array([conformal_quantile(scores[group], coverage, rows[group]) for group in groups])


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
    return class_thresholds(label_scores(probs, y, score), y, range(probs.shape[1]), coverage, class_conditional)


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
