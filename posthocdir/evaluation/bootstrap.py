"""Bootstrap intervals whose cost does not grow with the number of rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..runtime.arguments import check_count, check_fraction
from ..runtime.arrays import as_array
from ..runtime.generators import resolve_seed
from .metrics import UndefinedMetricError

RESAMPLE_ROWS = 10_000
FEWEST_RESAMPLES = 20


def bootstrap_interval(
    metric: Callable[..., Any],
    *arrays: Any,
    paired: bool = True,
    level: float = 0.95,
    n_resamples: int = 200,
    random_state: Any = 0,
) -> np.ndarray:
    """A percentile interval for ``metric(*arrays)``, moved so that the resamples' median lies on the estimate.

    The move removes the upward bias that resampling gives to ECE. Past 10,000 rows each resample is that small,
    and its spread is scaled by the square root of the ratio.

    Parameters
    ----------
    metric : callable
        Returns a number, or several. One that is NaN on the rows, or on over half of the resamples, has NaN ends.
    paired : bool
        Whether the arrays share their rows. If not, each is resampled alone, as two sets of scores should be.

    Returns
    -------
    ndarray of shape (2,) or (2, metrics)
        The lower and upper ends, which never leave the range of the resamples and the estimate.

    Raises
    ------
    UndefinedMetricError
        If the metric is undefined on the rows, or on over half of the resamples.
    """
    check_fraction(level, "level")
    check_count(n_resamples, "n_resamples", FEWEST_RESAMPLES)
    parts = [as_array(array) for array in arrays]
    sizes = [len(part) for part in parts]
    if not sizes or not min(sizes) or (paired and len(set(sizes)) > 1):
        raise ValueError(f"The arrays have {sizes} rows. Pass equal numbers, at least one, or pass paired=False.")
    estimate = np.asarray(metric(*parts), dtype=np.float64)
    rng, draws = np.random.default_rng(resolve_seed(random_state)), []
    share = min(1, RESAMPLE_ROWS / min(sizes))
    for _ in range(n_resamples):
        # a set ten times the other's size adds little of the variance, so it too is bounded
        picks = [
            rng.integers(n, size=min(round(share * n), 10 * RESAMPLE_ROWS)) for n in sizes[: 1 if paired else None]
        ]
        with suppress(UndefinedMetricError):
            draws.append(metric(*(part[picks[0 if paired else i]] for i, part in enumerate(parts))))
    if 2 * len(draws) < n_resamples:
        raise UndefinedMetricError("The metric is undefined on most resamples, so it has no interval.")
    values = np.asarray(draws, np.float64)
    undefined = 2 * np.isfinite(values).sum(0) < n_resamples
    values = np.where(undefined, 0, values)
    low, middle, high = np.nanquantile(values, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
    ends = estimate + np.sqrt(share) * np.array([low - middle, high - middle])
    ends = ends.clip(np.minimum(np.nanmin(values, 0), estimate), np.maximum(np.nanmax(values, 0), estimate))
    return np.where(undefined, np.nan, ends)
