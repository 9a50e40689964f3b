"""Metrics, shifts, conformal sets and plots. Everything here takes arrays, not estimators."""

from .abstention import abstention_threshold
from .bootstrap import bootstrap_interval
from .conformal import conformal_thresholds, prediction_sets
from .images import normalised_range
from .measures import measure_of
from .metrics import (
    UndefinedMetricError,
    accuracy,
    alc,
    aurc,
    brier_score,
    error_auprc,
    error_auroc,
    expected_calibration_error,
    mean_entropy,
    nll,
    ood_score,
    risk_coverage_curve,
)
from .plots.charts import (
    plot_histograms,
    plot_per_class,
    plot_precision_recall,
    plot_reliability,
    plot_risk_coverage,
    plot_roc,
    plot_shift,
    plot_student_teacher,
    plot_thumbnails,
)
from .plots.simplex import plot_simplex
from .shifts.catalogue import Shift, make_shift
from .shifts.corruptions import CORRUPTIONS

__all__ = [
    "CORRUPTIONS",
    "Shift",
    "UndefinedMetricError",
    "abstention_threshold",
    "accuracy",
    "alc",
    "aurc",
    "bootstrap_interval",
    "brier_score",
    "conformal_thresholds",
    "error_auprc",
    "error_auroc",
    "expected_calibration_error",
    "make_shift",
    "mean_entropy",
    "measure_of",
    "nll",
    "normalised_range",
    "ood_score",
    "plot_histograms",
    "plot_per_class",
    "plot_precision_recall",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_roc",
    "plot_shift",
    "plot_simplex",
    "plot_student_teacher",
    "plot_thumbnails",
    "prediction_sets",
    "risk_coverage_curve",
]
