"""Estimators on the same rows: which predictions one gets wrong that another gets right."""

from collections import defaultdict
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import betainc

from ..runtime.arrays import Arrays, joined
from .figures import class_counts
from .tally import NOTHING, Tally, taken

SIGNIFICANCE = 0.025  # of a one-sided test, as at either end of a 95% interval


class Disagreements:
    """For each pair of estimators, counts by unit and true class of the predictions that only one gets right."""

    def __init__(self, n_classes: int) -> None:
        self.size = n_classes + 1
        self.parts: dict[tuple[int, int], list[Arrays]] = defaultdict(list)

    def add(self, units: np.ndarray, truth: np.ndarray, right: list[np.ndarray]) -> None:
        """Arrays over the labelled predictions of some rows. `right` has one for each estimator."""
        for old, new in combinations(range(len(right)), 2):
            differ = right[old] != right[new]
            keys, cell = np.unique(units[differ] * self.size + truth[differ] + 1, return_inverse=True)
            lost, gained = (np.bincount(cell, right[i][differ], len(keys)) for i in (old, new))
            found = {"unit": keys // self.size, "truth": keys % self.size - 1, "lost": lost, "gained": gained}
            self.parts[old, new].append(found)

    def between(self, old: int, new: int) -> Arrays:
        found = joined(self.parts[min(old, new), max(old, new)])
        return found if old < new else found | {"lost": found["gained"], "gained": found["lost"]}


def chance_of_loss(net_losses: np.ndarray) -> float:
    """The chance of so large a loss between equally good estimators, from each unit's losses less its gains, d.

    It is a sign test on (Σ|d|)² / Σd² trials. With one prediction in a unit that is McNemar's exact test. With many,
    its normal limit Σd / √Σd² is the usual one for clustered pairs.
    """
    if not (losses := net_losses.clip(0).sum()):
        return 1.0
    scale = np.abs(net_losses).sum() / np.square(net_losses).sum()
    return float(betainc(scale * losses, scale * (losses - net_losses.sum()) + 1, 0.5))


def _changes(counts: Arrays) -> dict[str, Any]:
    net = np.bincount(np.unique(counts["unit"], return_inverse=True)[1], counts["lost"] - counts["gained"])
    newly = {"newly_wrong": int(counts["lost"].sum()), "newly_right": int(counts["gained"].sum())}
    return {**newly, "p_value": chance_of_loss(net)}


def paired_block(counts: Arrays, old: Tally, classes: list) -> dict[str, Any]:
    """A new estimator against an `old` one, overall and in each class where they differ, largest fall first."""
    (hits, true, _), per_class = class_counts(old), []
    changed = [k for k in np.unique(counts["truth"]) if k != NOTHING]
    for k in changed:
        entry = {"class": classes[k], "count": int(true[k]), **_changes(taken(counts, counts["truth"] == k))}
        drop = (entry["newly_wrong"] - entry["newly_right"]) / true[k]
        recalls = {"baseline_recall": hits[k] / true[k], "recall": hits[k] / true[k] - drop, "drop": drop}
        # Bonferroni's correction, so that many classes do not make one of them fall by chance
        entry["worse"] = entry["p_value"] < SIGNIFICANCE / len(changed)
        per_class.append(entry | {name: float(value) for name, value in recalls.items()})
    overall = _changes(counts)
    per_class.sort(key=lambda entry: -entry["drop"])
    return {**overall, "worse": overall["p_value"] < SIGNIFICANCE, "per_class": per_class}
