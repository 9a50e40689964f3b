"""What the estimators return."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .runtime.arrays import row_means
from .runtime.imports import require


@dataclass(frozen=True, eq=False, repr=False)
class Uncertainty:
    """Predictions and their uncertainty, one row per input. A field that a method does not define is None.

    Attributes
    ----------
    label : ndarray of shape (rows,)
        The predicted class, a value of ``classes_``. It is the model's own, unless ``calibration="vector"`` or
        ``update(prior=)`` makes it the likeliest by ``probs``, or ``costs=`` the cheapest.
    probs : ndarray of shape (rows, classes)
        Predictive probabilities. A class that the model masks out has none.
    risk : ndarray of shape (rows,)
        The chance that ``label`` is wrong, calibrated on labelled validation rows. Without those, or with too few
        errors among them, it is one minus the label's probability.
    alpha : ndarray of shape (rows, classes) or None
        The Dirichlet's concentrations.
    total : ndarray of shape (rows,)
        Entropy of ``probs``, in nats.
    aleatoric : ndarray of shape (rows,) or None
        The part of ``total`` that more data would not remove.
    epistemic : ndarray of shape (rows,) or None
        The rest: mutual information between the label and the model.
    score : ndarray of shape (rows,)
        The method's own measure of unfamiliarity. Higher is more likely out-of-distribution.
    is_ood : ndarray of shape (rows,)
        Whether ``score`` is over the fitted threshold.
    abstains : ndarray of shape (rows,) or None
        Whether no answer should be given. None until `calibrate_abstention` has been called.
    in_set : ndarray of shape (rows, classes) or None
        Whether each class is in the row's conformal set. None until `conformalize` has been called.
    position_score, position_is_ood : ndarray of shape (rows, *positions) or None
        For pixels and tokens: each position's unfamiliarity, and whether it is over a threshold of its own.
    mask : ndarray of shape (rows, *positions) or None
        For pixels and tokens: true at the real positions. Batches of different sizes are padded to the largest.

    Notes
    -----
    With ``task="pixels"`` or ``"tokens"``, the positions' shape follows the rows in every field but ``score`` and
    ``is_ood``. With ``task="multilabel"`` the labels do: ``label`` is boolean, ``probs`` and ``in_set`` are shaped
    (rows, labels), and ``alpha`` (rows, labels, 2), for absent and present. Overlapping regions have both: the
    positions' shape, and then the regions.
    """

    label: np.ndarray
    probs: np.ndarray
    alpha: np.ndarray | None
    total: np.ndarray
    aleatoric: np.ndarray | None
    epistemic: np.ndarray | None
    score: np.ndarray
    is_ood: np.ndarray
    abstains: np.ndarray | None = None
    in_set: np.ndarray | None = None
    position_score: np.ndarray | None = None
    position_is_ood: np.ndarray | None = None
    mask: np.ndarray | None = None
    risk: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.label)

    def to_frame(self) -> Any:
        """A table with a row per input. Needs pandas.

        Returns
        -------
        DataFrame
            ``label``, ``confidence`` (its probability), each other field that has one value a row, and for conformal
            sets ``set_size`` and ``set``, a tuple of classes with the likeliest first. With a ``task``: ``score``,
            ``is_ood``, and each row's means of ``risk``, the uncertainties, ``position_is_ood`` and ``abstains``.
        """
        if self.label.ndim > 1:
            parts = ("risk", "total", "aleatoric", "epistemic", "position_is_ood", "abstains")
            means = {name: row_means(x, self.mask) for name in parts if (x := getattr(self, name)) is not None}
            return require("pandas", "report").DataFrame({**means, "score": self.score, "is_ood": self.is_ood})
        names = origin.classes if (origin := origin_of(self)) else np.arange(self.probs.shape[1])
        chosen = self.label[:, None] == names if origin else True  # with costs it need not be the likeliest
        columns = {"label": self.label, "confidence": np.where(chosen, self.probs, 0).max(1)}
        columns |= {f.name: value for f in fields(self) if getattr(value := getattr(self, f.name), "ndim", 0) == 1}
        if self.in_set is not None:
            members = ((np.flatnonzero(row), probs) for row, probs in zip(self.in_set, self.probs, strict=True))
            sets = [tuple(names[kept[np.argsort(-probs[kept], kind="stable")]].tolist()) for kept, probs in members]
            columns |= {"set_size": self.in_set.sum(1), "set": sets}
        return require("pandas", "report").DataFrame(columns)

    def __repr__(self) -> str:
        parts = {name: getattr(self, name) for name in ("total", "aleatoric", "epistemic")}
        real = ... if self.mask is None else self.mask
        means = ", ".join(f"{name}={values[real].mean():.3g}" for name, values in parts.items() if values is not None)
        flagged = f"{self.is_ood.mean():.1%} flagged"
        flagged += "" if self.abstains is None else f", {self.abstains[real].mean():.1%} declined"
        kind = "labels" if self.label.ndim == self.probs.ndim else "classes"
        size = "" if self.mask is None else f" of {' × '.join(map(str, self.mask.shape[1:]))} positions"
        return f"Uncertainty({len(self)} rows{size}, {self.probs.shape[-1]} {kind}, mean {means}, {flagged})"


@dataclass(frozen=True, eq=False)
class _Origin:
    """What else the pass behind an `Uncertainty` showed. It rides along outside the fields, for frames and monitors."""

    classes: np.ndarray
    mark: str | None  # the same for estimators whose answers, before any update's term, are the same
    own_score: np.ndarray  # before any update's term
    causes: np.ndarray | None  # (rows, causes)
    own_probs: np.ndarray | None = None  # before the prior of an update, if there is one


def with_origin(result: Uncertainty, *origin: Any) -> Uncertainty:
    vars(result)["_origin"] = _Origin(*origin)
    return result


def origin_of(result: Uncertainty) -> _Origin | None:
    """None for a result that was built, or rebuilt, by hand."""
    return vars(result).get("_origin")


@dataclass(frozen=True, repr=False)
class OODScore:
    """How well a measure separates out-of-distribution rows, the positive class, from the others.

    Attributes
    ----------
    auroc, aupr : float
        Area under the ROC curve, and average precision, as fractions.
    fpr95 : float
        The share of in-distribution rows flagged when 95% of the others are caught.
    """

    auroc: float
    aupr: float
    fpr95: float

    def __repr__(self) -> str:
        return f"OODScore(auroc={self.auroc:.4f}, aupr={self.aupr:.4f}, fpr95={self.fpr95:.4f})"


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why rows scored as they did.

    Attributes
    ----------
    parts : dict of str to ndarray of shape (rows,)
        What each cause adds to each row's uncertainty, in nats. Higher is more to blame. With a ``task``, a
        position counts as much as it does in its row's ``score``.
    score, is_ood : ndarray of shape (rows,)
        As in `Uncertainty`.
    """

    parts: dict[str, np.ndarray]
    score: np.ndarray
    is_ood: np.ndarray

    @property
    def main_cause(self) -> np.ndarray:
        """The name of each row's largest part."""
        return np.array(list(self.parts))[np.stack(list(self.parts.values())).argmax(0)]

    def __repr__(self) -> str:
        means = ", ".join(f"{name}={values.mean():+.2f}" for name, values in self.parts.items())
        return f"Explanation({len(self.score)} rows, {self.is_ood.mean():.1%} flagged, mean {means})"


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The rows of some data that are nearest to each input, nearest first.

    Attributes
    ----------
    indices : ndarray of shape (rows, k)
        Into the data or, for a loader, into its data set.
    distances : ndarray of shape (rows, k)
        Euclidean, in the space that the score uses.
    labels : ndarray of shape (rows, k) or None
        Values of ``classes_``. None with a ``task``, or if the data has no labels. A row without one has None.
    """

    indices: np.ndarray
    distances: np.ndarray
    labels: np.ndarray | None


@dataclass(frozen=True, repr=False)
class MonitorStatus:
    """What a `Monitor` knows so far.

    Attributes
    ----------
    rows : int
        How many it has seen. Late labels add none.
    drifted : bool
        Whether it has raised its alarm. That stays raised.
    since, detected_at : int or None
        The likeliest first row of the change, counting from 0, and how many rows had been seen at the alarm.
    causes : list of str
        The signals and predicted classes that moved, in the order that they were found.
    moves : dict of str to tuple
        For each of those, "up" or "down", and the likeliest first row of its move.
    flagged : float or None
        The share of the recent window that has ``is_ood`` set. This and the next two are None before the first row.
    accuracy : float or None
        An estimate for that window. With a ``task`` it is the mean over rows of each one's share that is right. Rows
        of padding alone are left out, and if the window has no others, this and the next are None.
    accuracy_interval : tuple of float or None
        A 95% confidence interval, if a random sample of the window's rows has labels. With none of them labelled it is
        a rule of thumb with no stated level, and blind to a change in the labels alone.
    labelled : int
        How many rows of the window have a label.
    prior : tuple of float or None
        The estimated shares of the true classes in the window, in the order of ``classes_``. It needs no label from
        the stream, and assumes that only the shares have changed. None with a ``task``, past 1,024 classes, or unless
        the reference has labelled rows of every class that the model was not trained on.
    """

    rows: int
    drifted: bool
    since: int | None
    detected_at: int | None
    causes: list[str]
    moves: dict[str, tuple[str, int]]
    flagged: float | None
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None
    labelled: int
    prior: tuple[float, ...] | None = None

    def __repr__(self) -> str:
        moves = ", ".join(f"{name} {self.moves[name][0]}" for name in self.causes[:5]) + ", …" * (len(self.causes) > 5)
        parts = [f"{self.rows:,} rows", f"drifted since row {self.since:,} ({moves})" if self.drifted else "no drift"]
        parts += [] if self.flagged is None else [f"{self.flagged:.1%} flagged"]
        if self.accuracy_interval is not None:
            (low, high), rough = self.accuracy_interval, "" if self.labelled else "roughly "
            parts += [f"accuracy {self.accuracy:.1%} ({rough}{low:.1%} to {high:.1%})"]
        return f"MonitorStatus({', '.join(parts)})"


@dataclass(frozen=True)
class Gap:
    """One uncertainty, in student and teacher.

    Attributes
    ----------
    mean_error : float
        Mean absolute difference, in nats.
    rank_correlation : float or None
        Spearman's coefficient. None when either side is constant.
    bound : float or None
        Wang and Ji's Eq. 14, averaged over the rows where it applies. None when it applies to none.
    bounded_error : float or None
        The mean absolute difference on those same rows.
    """

    mean_error: float
    rank_correlation: float | None
    bound: float | None
    bounded_error: float | None


@dataclass(frozen=True, repr=False)
class Fidelity:
    """How closely a student follows its teacher.

    Attributes
    ----------
    total, aleatoric, epistemic : Gap
    agreement : float
        The share of rows with the same label.
    bounded_rows : float
        The share of rows where the bounds' condition (Eq. 55) holds.
    note : str
        Why there are no bounds, if there are none.
    """

    total: Gap
    aleatoric: Gap
    epistemic: Gap
    agreement: float
    bounded_rows: float
    note: str

    def __repr__(self) -> str:
        lines = [f"Fidelity: same label on {self.agreement:.1%} of rows, bounds apply to {self.bounded_rows:.1%}"]
        for name in [field.name for field in fields(self)][:3]:
            gap = getattr(self, name)
            rank = "undefined" if gap.rank_correlation is None else f"{gap.rank_correlation:.3f}"
            bound = "" if gap.bound is None else f"; where bounded, {gap.bounded_error:.4f} against {gap.bound:.4f}"
            lines.append(f"  {name}: mean error {gap.mean_error:.4f} nats, rank correlation {rank}{bound}")
        return "\n".join([*lines, f"  {self.note}"] if self.note else lines)


@dataclass(frozen=True)
class ModelInfo:
    """What a forward pass showed about the model.

    Attributes
    ----------
    output : str
        ``"logits"``, ``"log_probs"`` or ``"probs"``.
    n_classes, n_features : int
        The number of classes, and the width of the last features.
    head : str or None
        The module that gives the last features. None when the logits stand in for them.
    linear_head : bool
        Whether that module's weights reproduce the model's output.
    support_layers : tuple of str
        The inner modules whose activations are watched. ``"<input>"`` is the first input, or all inputs of a table.
    mask : str or None
        The input that masks padding: a keyword, or a position.
    """

    output: str
    n_classes: int
    n_features: int
    head: str | None
    linear_head: bool
    support_layers: tuple[str, ...]
    mask: str | None
