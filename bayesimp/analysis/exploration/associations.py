"""Associations of the observed values with missingness."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesimp.analysis.exploration.variables import Variables, standardize_columns, subsample_rows

# Correlations read a sample of rows where all of them would take more multiplications than this.
MAX_MULTIPLICATIONS = 5e9
MAX_INDICATORS = 10
MAX_ENCODED_COLUMNS = 2_000
_COMPARISON_COLUMNS = ["complete", "incomplete", "difference", "n_complete", "n_incomplete"]


def build_comparison_table(variables: Variables, is_complete: np.ndarray) -> pd.DataFrame:
    """Means and proportions in complete and incomplete rows, and their difference in pooled SDs."""
    names = []
    parts = [np.zeros((2, 3, 0))]
    for name, variable in variables.items():
        assert variable.values is not None
        names += [f"{name}[{level}]" for level in variable.levels] or [name]
        samples = [
            variable.values[row_mask & ~variable.missing_mask]
            for row_mask in (is_complete, ~is_complete)
        ]
        parts.append(
            np.array([_compute_moments(values, len(variable.levels)) for values in samples])
        )
    means, variances, counts = np.concatenate(parts, axis=-1).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        difference = (means[1] - means[0]) / np.sqrt(variances.mean(axis=0))
    columns = [*means, difference, *counts.astype(int)]
    return pd.DataFrame(
        dict(zip(_COMPARISON_COLUMNS, columns, strict=True)), pd.Index(names, name="column")
    )


def _compute_moments(values: np.ndarray, level_count: int) -> np.ndarray:
    """The mean, variance and count of numbers, or of each level's indicator."""
    count = len(values)
    if level_count:
        proportions = np.bincount(values.astype(int), minlength=level_count) / (count or np.nan)
        return np.array([proportions, proportions * (1 - proportions), [count] * level_count])
    mean = values.mean() if count else np.nan
    return np.c_[[mean, values.var(ddof=1) if count > 1 else np.nan, count]]


def build_predictor_table(
    variables: Variables, targets: Sequence[str], candidates: Sequence[str]
) -> pd.DataFrame:
    """For each target and other candidate, the three statistics that mice's quickpred reads.

    `attrs["rows"]` is the number of rows behind the correlations.
    """
    index = pd.MultiIndex.from_product([targets, candidates], names=["column", "candidate"])
    names = ["with_values", "with_missingness", "usable"]
    if not len(index):
        return pd.DataFrame(np.zeros((0, 3)), index, names)
    max_indicator_count = min(MAX_INDICATORS, max(MAX_ENCODED_COLUMNS // len(variables), 1))
    scores = [
        [variables[name].encode_numeric(max_indicator_count) for name in side]
        for side in (targets, candidates)
    ]
    starts = [np.cumsum([0, *map(len, side)]) for side in scores]
    widths = int(starts[0][-1]), int(starts[1][-1])
    rows = subsample_rows(
        len(variables[targets[0]].missing_mask), MAX_MULTIPLICATIONS / (widths[0] * widths[1])
    )
    x, y = (
        standardize_columns([score for column_scores in side for score in column_scores], rows)
        for side in scores
    )
    values, missingness = (
        np.maximum.reduceat(np.maximum.reduceat(part, starts[0][:-1]), starts[1][:-1], axis=1)
        for part in _compute_correlations(x, y)
    )
    is_observed = np.array([~variables[name].missing_mask for name in candidates]).T.copy()
    usable_proportions = [
        is_observed[variables[name].missing_mask].mean(axis=0) for name in targets
    ]
    table = pd.DataFrame(
        np.reshape([values, missingness, usable_proportions], (3, -1)).T, index, names
    )
    table = table[index.get_level_values(0) != index.get_level_values(1)]
    table.attrs["rows"] = len(rows)
    return table


def _compute_correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The absolute correlations of `y` with `x` and with its missingness, 0 where there is none.

    Both are standardized, and are overwritten.
    """
    x_observed = (~np.isnan(x)).astype(float)
    y_observed = (~np.isnan(y)).astype(float)
    x[x_observed == 0] = 0
    y[y_observed == 0] = 0
    pair_counts = x_observed.T @ y_observed
    sum_x = x.T @ y_observed
    sum_y = x_observed.T @ y
    y_counts = y_observed.sum(axis=0)
    with np.errstate(all="ignore"):
        squares_x = (x * x).T @ y_observed - sum_x**2 / pair_counts
        squares_y = x_observed.T @ (y * y) - sum_y**2 / pair_counts
        values = (x.T @ y - sum_x * sum_y / pair_counts) / np.sqrt(squares_x * squares_y)
        values[np.minimum(squares_x, squares_y) < 1e-10 * pair_counts] = 0
        missingness = sum_y / np.sqrt(pair_counts * (y_counts - pair_counts))
    return np.minimum(np.nan_to_num(np.abs([values, missingness]), posinf=0), 1)
