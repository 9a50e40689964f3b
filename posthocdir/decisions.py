"""Prediction sets and abstention, as calls on an estimator."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError

from .adapters.rows import Batch
from .evaluation.abstention import abstention_threshold, check_target
from .evaluation.conformal import SCORES, class_thresholds, label_scores, nonconformity
from .evaluation.measures import MEASURES, measure_of
from .results import Uncertainty
from .runtime import check_choice, check_fraction

D = TypeVar("D", bound="DecisionMixin")


def labels_of(batch: Batch, who: str) -> np.ndarray:
    if batch.y is None:
        raise ValueError(f"{who} needs labels, and the data has none. Pass (X, y), or batches of (inputs, labels).")
    return batch.y.numpy(force=True)


class DecisionMixin:
    """Rules that are set on held-out rows after `fit`. They are saved with the estimator, and a new fit clears them."""

    # from `UncertaintyEstimator`
    classes_: np.ndarray
    _batches: Callable[..., Iterator[Batch]]
    _run: Callable[..., dict[str, np.ndarray]]
    _uncertainty: Callable[..., Uncertainty]
    _require_fit: Callable[..., None]

    def _rule(self, name: str, cure: str) -> dict[str, Any]:
        self._require_fit()
        if name not in vars(self):
            raise NotFittedError(f"{cure} first, on held-out rows, and again after each fit or flow refinement.")
        return vars(self)[name]

    def conformalize(
        self: D, data: Any, coverage: float = 0.9, *, score: str = "plain", class_conditional: bool = False
    ) -> D:
        """Calibrate `predict_set` by split conformal prediction.

        Parameters
        ----------
        data
            Labelled rows that neither the model nor `fit` has seen: at least coverage / (1 − coverage) of them.
        coverage : float
            The least probability that the set of a new row from the same source holds its label.
        score : {"plain", "adaptive"}
            "plain" gives the smallest sets on average, some of them empty. "adaptive" gives larger sets to harder
            rows, and none is empty.
        class_conditional : bool
            Whether the coverage must hold within every class. Each then needs that many rows.
        """
        check_fraction(coverage, "coverage")
        check_choice(score, "score", SCORES)
        labels, scores = [], []
        for batch in self._batches(data, labels=True):
            labels.append(labels_of(batch, "conformalize"))
            scores.append(label_scores(self._run(batch)["probs"], labels[-1], score))
        y, names = np.concatenate(labels), self.classes_.tolist()
        self.conformal_: dict[str, Any] = {
            "coverage": float(coverage),
            "score": score,
            "class_conditional": bool(class_conditional),
            "rows": len(y),
            "thresholds": class_thresholds(np.concatenate(scores), y, names, coverage, class_conditional),
        }
        return self

    def _sets(self, probs: np.ndarray) -> np.ndarray:
        return nonconformity(probs, self.conformal_["score"]) <= self.conformal_["thresholds"]

    def predict_set(self, x: Any) -> np.ndarray:
        """A boolean array, rows by classes, that is true for the classes in each row's set."""
        self._rule("conformal_", "predict_set has no thresholds. Call conformalize(data)")
        return np.concatenate([self._sets(self._run(batch)["probs"]) for batch in self._batches(x)])

    def calibrate_abstention(
        self: D,
        data: Any,
        *,
        error_rate: float | None = None,
        coverage: float | None = None,
        confidence: float | None = None,
        measure: str = "total",
    ) -> D:
        """Set the threshold of `abstains` on held-out rows, for one of two targets.

        Parameters
        ----------
        error_rate : float or None
            Answer as many rows as possible, with at most this share of the answers wrong. It needs labels.
        coverage : float or None
            Answer at least this share of new rows, on average.
        confidence : float or None
            The probability that `error_rate` holds on new rows. With None it holds on `data`, and new rows may
            fall on either side of it.
        measure : str
            What ranks the rows, named as in `score_ood`.
        """
        check_target(error_rate, coverage, confidence)
        check_choice(measure, "measure", MEASURES)
        values, correct = [], []
        for batch in self._batches(data, labels=error_rate is not None):
            result = self._uncertainty([self._run(batch)])
            values.append(measure_of(result, measure))
            if error_rate is not None:
                correct.append(result.label == self.classes_[labels_of(batch, "error_rate=")])
        uncertainty, targets = np.concatenate(values), {"error_rate": error_rate, "coverage": coverage}
        targets["confidence"] = confidence
        self.abstention_: dict[str, Any] = {
            **{name: float(value) for name, value in targets.items() if value is not None},
            "measure": measure,
            "rows": len(uncertainty),
            "threshold": abstention_threshold(uncertainty, np.concatenate(correct) if correct else None, **targets),
        }
        return self

    def _abstains(self, result: Uncertainty) -> np.ndarray:
        return ~(measure_of(result, self.abstention_["measure"]) <= np.float64(self.abstention_["threshold"]))

    def abstains(self, x: Any) -> np.ndarray:
        """A boolean per row: true where the prediction is too uncertain to use."""
        self._rule("abstention_", "abstains has no threshold. Call calibrate_abstention(data, ...)")
        return np.concatenate([self._abstains(self._uncertainty([self._run(batch)])) for batch in self._batches(x)])
