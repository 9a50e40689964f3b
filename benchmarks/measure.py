"""The figures of one fitted method on one task."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.stats import entropy, spearmanr

from posthocdir import evaluation as ev

from .data import Task
from .features import count_rows, labels_of


def _if_defined(metric: Callable[..., float], *arrays: Any, **settings: Any) -> float | None:
    try:
        return metric(*arrays, **settings)
    except ev.UndefinedMetricError:
        return None


def _auroc(familiar: np.ndarray, other: np.ndarray) -> float:
    """Without the curves of `ood_score`, which are most of a bootstrap's time."""
    familiar, other = np.sort(familiar), np.sort(other)
    under = familiar.searchsorted(other, "left") + familiar.searchsorted(other, "right")
    return float(under.mean()) / (2 * len(familiar))


def _calibration(answer: Any, data: Any) -> dict[str, float | None]:
    y = labels_of(data).numpy()
    correct, doubt = answer.label == y, np.sort(answer.probs, 1)[:, :-1].sum(1)  # one minus the top probability
    return {
        "accuracy": float(correct.mean()),
        "nll": ev.nll(answer.probs, y),
        "ece": ev.expected_calibration_error(answer.probs, y),
        "entropy": ev.mean_entropy(answer.probs),
        "error_auroc": _auroc(answer.risk[correct], answer.risk[~correct]) if 0 < correct.mean() < 1 else None,
        "top_error_auroc": _auroc(doubt[correct], doubt[~correct]) if 0 < correct.mean() < 1 else None,
        "alc": _if_defined(ev.alc, answer.total, correct),
        "auprc_correct": _if_defined(ev.error_auprc, answer.total, correct, positive="correct"),
        "auprc_wrong": _if_defined(ev.error_auprc, answer.total, correct),
    }


def measure(method: Any, task: Task) -> dict[str, Any]:
    """Calibration on the test rows and under each shift, and how well `score` tells other rows from the test rows."""
    start = time.process_time()
    test = method.predict_uncertainty(task.test)
    figures: dict[str, Any] = {"predict_seconds": time.process_time() - start, "test": _calibration(test, task.test)}
    ranking = "epistemic" if hasattr(method, "flow_gain_") else "score"  # the paper ranks by the flow's own score
    for name, data in task.ood.items():
        scores = getattr(test, ranking), getattr(method.predict_uncertainty(data), ranking)
        low, high = ev.bootstrap_interval(_auroc, *scores, paired=False)
        figures.setdefault("ood", {})[name] = {**asdict(ev.ood_score(*scores)), "auroc_margin": float(high - low) / 2}
    for name, data in task.shifted.items():
        answer = method.predict_uncertainty(data)
        auroc = ev.ood_score(getattr(test, ranking), getattr(answer, ranking)).auroc
        figures.setdefault("shifted", {})[name] = {**_calibration(answer, data), "auroc": auroc}
    if task.votes is not None:
        parts = {name: getattr(test, name, None) for name in ("total", "aleatoric", "epistemic")}
        doubt = entropy(task.votes, axis=1)
        figures["votes"] = {name: spearmanr(part, doubt).statistic for name, part in parts.items() if part is not None}
    return figures | {key: getattr(method, f"{key}_") for key in ("flow_gain", "r_hat") if hasattr(method, f"{key}_")}


def describe(task: Task) -> dict[str, Any]:
    """The sizes of the network and of each set."""
    sets = {"train": task.train, "validation": task.validation, "test": task.test, **task.ood, **task.shifted}
    return {
        **task.about,
        "weights": sum(weights.numel() for weights in task.model.parameters()),
        "rows": {name: count_rows(data) for name, data in sets.items()},
    }
