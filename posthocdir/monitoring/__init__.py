"""Watching a stream of predictions for drift, and estimating its accuracy."""

from .monitor import Monitor

SAVED: dict[str, type] = {"monitor": Monitor}  # by their names in files, which never change
