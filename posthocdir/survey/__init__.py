"""Runs fitted estimators over data sets, to give `evaluation` the arrays of a report."""
