"""The `is_ood` threshold, and the warning for rows that cannot set it well."""

import math
import warnings

import numpy as np

from .job import Job

TIE = 1e-4  # copies of the row that sets the threshold must not flip with rounding
MEMORISED_ERROR = 0.005
TELLING_ROWS = 100  # this many validation rows without one error are suspect


def alarm_threshold(scores: np.ndarray, rate: float) -> float:
    """The score that a new row from the same source exceeds with probability at most `rate`.

    This is the ⌈(n + 1)(1 − rate)⌉-th smallest score. Where n is too small to have one, an exponential tail fitted
    to the upper half extends the largest.
    """
    scores = np.sort(scores.astype(np.float64))
    rank = math.ceil((len(scores) + 1) * (1 - rate) - 1e-9)
    if rank <= len(scores):
        return float(scores[rank - 1] + TIE * abs(scores[rank - 1]))
    excess = (scores[len(scores) // 2 :] - np.median(scores)).mean()
    return float(scores[-1] - excess * math.log((len(scores) + 1) * rate))


def warn_if_memorised(job: Job, probs: np.ndarray) -> None:
    """Warn if the rows that set the threshold, predicted as `probs`, look easier than new rows will be."""
    wrong = probs.argmax(1) != job.held.labels.numpy() if job.held.labelled else 1 - probs.max(1)
    if job.validated:
        suspect = job.network.origin == "given" and len(wrong) >= TELLING_ROWS and wrong.mean() < MEMORISED_ERROR / 5
        rows = "validation rows, as if it had been trained on them"
    else:
        suspect = wrong.mean() <= MEMORISED_ERROR * (1 if job.held.labelled else 4)
        rows = "training rows that set the is_ood threshold"
    if suspect:
        warnings.warn(
            f"The model looks to have memorised the {rows}: it makes next to no errors on them. False alarms on new "
            "data will then run high. Pass validation= rows that the model was not trained on; a hundred are enough, "
            "with or without labels." + " If yours are such rows, the task is just easy." * job.validated,
            stacklevel=3,
        )
