"""Metrics, shifts, conformal sets, plots and the report. Everything here takes arrays, not estimators."""
