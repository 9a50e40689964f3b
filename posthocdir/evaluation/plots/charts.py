"""Plots of arrays. Each draws on `ax` and returns it, so that several calls can share one.

Without `ax` the plot gets a new figure, ``ax.figure``, of which pyplot knows nothing.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from ...runtime.arguments import check_count
from ...runtime.imports import require
from ..checks import check_indices, check_judged, check_scores
from ..images import ValueRange, infer_range, thumbnails
from ..metrics import confidence_bins, pooled, risk_coverage_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVE_POINTS = 120
MAX_THUMBNAILS = 64
GUIDE: dict[str, Any] = {"color": "0.7", "linewidth": 0.8, "linestyle": ":", "zorder": 1}


def new_axes(ax: "Axes | None", size: tuple[float, float] = (4.8, 3.6)) -> "Axes":
    if ax is not None:
        return ax
    return require("matplotlib.figure", "report").Figure(size, layout="constrained").add_subplot()


def plain(text: Any) -> str:
    """A user's text, which matplotlib neither reads as mathematics nor hides from a legend."""
    text = str(text)
    if require("matplotlib", "report").rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _line(ax: "Axes", x: np.ndarray, y: np.ndarray, label: Any, style: dict[str, Any]) -> None:
    """Draw a curve with at most `CURVE_POINTS` points, spaced evenly along its length."""
    if len(x) > CURVE_POINTS:
        travelled = np.r_[0, (abs(np.diff(x)) / (np.ptp(x) or 1) + abs(np.diff(y)) / (np.ptp(y) or 1)).cumsum()]
        keep = np.unique(np.searchsorted(travelled, np.linspace(0, travelled[-1], CURVE_POINTS)))
        x, y = x[keep], y[keep]
    ax.plot(x, y, label=None if label is None else plain(label), **style)
    if label is not None:
        ax.legend(frameon=False)


def plot_reliability(
    confidence: Any,
    correct: Any,
    *,
    bins: int = 10,
    binning: str = "mass",
    label: Any = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Accuracy against `confidence`, the top probability, in bins of equal "mass" or "width".

    Here and below, `label` goes in the legend and `style` goes to matplotlib's ``plot``.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    confidence, correct = check_judged(confidence, correct, "confidence")
    if confidence.min() < 0 or confidence.max() > 1 + 1e-3:
        raise ValueError("confidence has values outside 0 to 1. Pass probs.max(1).")
    found, ax = confidence_bins(confidence, correct, bins, binning), new_axes(ax)
    _line(ax, found.confidence, found.accuracy, label, {"marker": "o", "markersize": 4, **style})
    low = max(0, min(ax.dataLim.xmin, ax.dataLim.ymin, 0.9) - 0.05)
    ax.add_artist(require("matplotlib.lines", "report").Line2D([0, 1], [0, 1], **GUIDE))
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(low, 1.01), ylim=(low, 1.01))
    return ax


def plot_histograms(
    scores: Mapping[Any, Any],
    *,
    threshold: float | None = None,
    bins: int = 36,
    colors: Sequence[Any] | None = None,
    legend: bool = True,
    ax: "Axes | None" = None,
) -> "Axes":
    """One histogram for each named set of scores, the in-distribution set first.

    Scores that span decades get a logarithmic axis. The outer bins also hold the outliers beyond them.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    check_count(bins, "bins")
    if not isinstance(scores, Mapping) or not scores:
        raise ValueError("scores is not a dict of score arrays. Pass {'test': inside, 'name': outside}.")
    sets = {name: check_scores(values, f"scores[{name!r}]") for name, values in scores.items()}
    ends = np.array([np.quantile(values, [0.002, 0.25, 0.998]) for values in sets.values()])
    low, quartile, high = ends[:, 0].min(), ends[:, 1].min(), ends[:, 2].max()
    ax = new_axes(ax)
    if low >= 0 and high > 30 * quartile:
        edges = np.geomspace(max(low, high * 1e-8), high, bins + 1)
        ax.set_xscale("log")
        ax.minorticks_off()
    else:
        edges = np.linspace(low, high, bins + 1) if high > low else low + np.linspace(-1, 1, bins + 1) * (1 + abs(low))
    for i, (name, values) in enumerate(sets.items()):
        shares = np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values)
        look: dict[str, Any] = {"fill": True, "alpha": 0.45} if i == 0 else {"linewidth": 1.5}
        ax.stairs(shares, edges, label=plain(name), color=colors[i] if colors else f"C{i}", **look)
    if threshold is not None and edges[0] <= threshold <= edges[-1]:
        ax.axvline(threshold, color="0.2", linewidth=1, linestyle="--", label="threshold")
    ax.set(xlabel="score", ylabel="share of rows")
    if legend:
        ax.set_ylim(0, (1.15 + 0.1 * len(sets)) * ax.dataLim.ymax)
        ax.legend(frameon=False, loc="upper left")
    return ax


def plot_roc(inside: Any, outside: Any, *, label: Any = None, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The ROC curve of scores that should be higher on `outside`.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    false_rate, true_rate, _ = roc_curve(*pooled(inside, outside), drop_intermediate=False)
    ax = new_axes(ax)
    ax.plot([0, 1], [0, 1], **GUIDE)
    _line(ax, false_rate, true_rate, label, style)
    ax.set(xlabel="false alarms", ylabel="unfamiliar rows caught", xlim=(-0.01, 1), ylim=(0, 1.01))
    return ax


def plot_precision_recall(
    inside: Any, outside: Any, *, label: Any = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Precision against recall, with `outside` as the positive class.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    truth, scores = pooled(inside, outside)
    (precision, recall, _), ax = precision_recall_curve(truth, scores), new_axes(ax)
    ax.axhline(truth.mean(), **GUIDE)
    _line(ax, recall, precision, label, {"drawstyle": "steps-post" if len(recall) <= CURVE_POINTS else None, **style})
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.01))
    return ax


def plot_risk_coverage(
    uncertainty: Any, correct: Any, *, label: Any = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """The error rate of the answers, as more and more uncertain rows are answered. It starts at 2% of the rows.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    (coverage, risk), ax = risk_coverage_curve(uncertainty, correct), new_axes(ax)
    _line(ax, coverage[coverage >= 0.02], risk[coverage >= 0.02], label, style)
    ax.set(xlabel="share of rows answered", ylabel="error rate of the answers", xlim=(0, 1))
    ax.set_ylim(0, max(1.05 * ax.dataLim.ymax, 0.01))
    return ax


def plot_shift(
    severities: Any,
    values: Any,
    *,
    metric: str = "accuracy",
    unit: str = "severity",
    label: Any = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """A metric against the severity of a shift. A value of None leaves a gap.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    severities, values = check_scores(severities, "severities"), np.array(values, dtype=np.float64)
    if values.shape != severities.shape:
        raise ValueError(f"There are {len(severities)} severities, but values is shaped {values.shape}. Pass one each.")
    ax = new_axes(ax)
    _line(ax, severities, values, label, {"marker": "o", "markersize": 3, **style})
    ax.set(xlabel=plain(unit), ylabel=plain(metric))
    return ax


def plot_student_teacher(
    student: Any, teacher: Any, *, measure: str = "uncertainty", ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """A student's uncertainty against its teacher's, row by row, on logarithmic axes that stop at 1e-8.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    student = check_scores(student, "student").clip(1e-8)
    teacher = check_scores(teacher, "teacher").clip(1e-8)
    if len(student) != len(teacher):
        raise ValueError(f"student has {len(student)} rows and teacher has {len(teacher)}. Pass the same rows.")
    ax = new_axes(ax)
    ends = [min(student.min(), teacher.min()) / 2, 2 * max(student.max(), teacher.max())]
    ax.loglog(ends, ends, **GUIDE)
    dots = {"linestyle": "", "marker": "o", "markersize": 3, "markeredgewidth": 0, "alpha": 0.45, "rasterized": True}
    ax.plot(teacher, student, **{**dots, **style})
    ax.minorticks_off()
    ax.set(xlabel=f"teacher's {plain(measure)}", ylabel=f"student's {plain(measure)}")
    return ax


def plot_per_class(
    y: Any, confidence: Any, correct: Any, class_names: Sequence[Any], *, worst: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """A table of the `worst` classes by accuracy, with their rows and mean confidence. `y` holds class indices.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    check_count(worst, "worst")
    confidence, correct = check_judged(confidence, correct, "confidence")
    y = check_indices(y, len(correct), len(class_names))
    present, group, rows = np.unique(y, return_inverse=True, return_counts=True)
    right, sure = np.bincount(group, correct) / rows, np.bincount(group, confidence) / rows
    cells = [
        [plain(class_names[present[i]]), f"{rows[i]:,}", f"{right[i]:.1%}", f"{sure[i]:.1%}"]
        for i in np.argsort(right, kind="stable")[:worst]
    ]
    ax = new_axes(ax, (4.8, 0.25 * len(cells) + 0.4))
    box = require("matplotlib.transforms", "report").Bbox.unit()
    titles, widths = ["class", "rows", "accuracy", "confidence"], [0.37, 0.17, 0.21, 0.25]
    table = ax.table(cells, colLabels=titles, colWidths=widths, colLoc="right", edges="horizontal", bbox=box)
    table.auto_set_font_size(False)  # or one long name shrinks every cell
    table.set_fontsize(9)
    ax.set_axis_off()
    return ax


def plot_thumbnails(
    images: Any,
    captions: Sequence[Any] | None = None,
    *,
    columns: int = 8,
    value_range: ValueRange | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A grid of at most 64 images, such as ``x[u.total.argsort()[-8:]]``. `value_range` is as in `make_shift`.

    Returns
    -------
    Axes
        `ax`, or new axes if it is None.
    """
    check_count(columns, "columns")
    if len(images) > MAX_THUMBNAILS or (captions is not None and len(captions) != len(images)):
        raise ValueError(
            f"There are {len(images)} images. Pass at most {MAX_THUMBNAILS}, and one caption each or none."
        )
    pictures = thumbnails(images, infer_range(images) if value_range is None else value_range)
    columns, lines = min(columns, len(pictures)), -(-len(pictures) // columns)
    height = pictures.shape[1] / pictures.shape[2]
    ax = new_axes(ax, (columns, (height + 0.35) * lines))
    for i, picture in enumerate(pictures):
        left, top = 1.1 * (i % columns), (height + 0.4) * (i // columns)
        ax.imshow(picture, extent=(left, left + 1, top + height, top))
        if captions is not None:
            ax.text(left + 0.5, top + height + 0.05, plain(captions[i]), ha="center", va="top", fontsize="small")
    ax.set(xlim=(0, 1.1 * columns - 0.1), ylim=((height + 0.4) * lines, 0))
    ax.set_axis_off()
    return ax
