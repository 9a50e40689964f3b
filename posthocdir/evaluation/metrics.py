"""Metrics on arrays."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from ..results import OODScore


def ood_score(inside: np.ndarray, outside: np.ndarray) -> OODScore:
    """AUROC, AUPR and FPR95 of scores that should be higher on `outside`, the positive class."""
    truth, scores = np.repeat([0, 1], [len(inside), len(outside)]), np.concatenate([inside, outside])
    false_rate, true_rate, _ = roc_curve(truth, scores, drop_intermediate=False)
    fpr95 = false_rate[np.searchsorted(true_rate, 0.95)]
    return OODScore(float(roc_auc_score(truth, scores)), float(average_precision_score(truth, scores)), float(fpr95))
