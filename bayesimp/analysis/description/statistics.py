"""Descriptive statistics of one column in one completed data set, with optional weights."""

import numpy as np

NUMERIC_STATISTICS = ("mean", "variance", "q1", "median", "q3")
_QUARTILE_PROBABILITIES = np.array([0.25, 0.5, 0.75])


def compute_numeric_statistics(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The `NUMERIC_STATISTICS`, with NaN for those that too few `values` leave undefined.

    Unweighted quartiles interpolate between order statistics, as in pandas and R. Weighted ones
    invert the distribution function, and the weighted variance is that of R's `svyvar`.
    """
    count = len(values)
    if not count:
        return np.full(len(NUMERIC_STATISTICS), np.nan)
    if weights is None:
        mean = values.mean()
        mean_square = np.mean((values - mean) ** 2)
        quartiles = _interpolate_quartiles(np.sort(values))
    else:
        mean = np.average(values, weights=weights)
        mean_square = np.average((values - mean) ** 2, weights=weights)
        order = values.argsort()
        totals = weights[order].cumsum()
        # The margin keeps rounding error from passing over a value at which the total is exact.
        targets = _QUARTILE_PROBABILITIES * totals[-1] * (1 - 1e-12)
        quartiles = values[order[totals.searchsorted(targets)]]
    variance = mean_square * count / (count - 1) if count > 1 else np.nan
    return np.array([mean, variance, *quartiles])


def _interpolate_quartiles(sorted_values: np.ndarray) -> np.ndarray:
    positions = _QUARTILE_PROBABILITIES * (len(sorted_values) - 1)
    lower = sorted_values[np.floor(positions).astype(int)]
    upper = sorted_values[np.ceil(positions).astype(int)]
    return lower + (upper - lower) * (positions % 1)


def compute_level_statistics(
    level_indices: np.ndarray, level_count: int, weights: np.ndarray | None
) -> np.ndarray:
    """The unweighted count of each level, and then each level's percentage."""
    counts = np.bincount(level_indices, minlength=level_count)
    totals = counts if weights is None else np.bincount(level_indices, weights, level_count)
    percentages = 100 * totals / totals.sum() if totals.any() else np.full(level_count, np.nan)
    return np.concatenate([counts, percentages])
