"""Quick estimates of random effects from residuals, for a search that fits no mixed model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import special

EM_ITERATIONS = 8
# Slopes differ between clusters if their variance is this multiple of what noise gives.
MIN_SLOPE_VARIANCE_RATIO = 1.3
MAX_RANDOM_SLOPES = 2


@dataclass(frozen=True, eq=False)
class ClusterEffects:
    """An intercept for each of the clusters in `codes`, and a slope on each column of `slopes`."""

    codes: np.ndarray
    slopes: Mapping[str, np.ndarray] = field(default_factory=dict)

    def predict_leave_one_out(self, rows: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The best linear prediction of each of the `residuals` from the others in its cluster."""
        labels, codes = np.unique(self.codes[rows], return_inverse=True)
        columns = [_standardize(values[rows]) for values in self.slopes.values()]
        design = np.column_stack([np.ones(len(rows)), *columns])
        residuals = _standardize(residuals)
        size = design.shape[1]
        grams = np.zeros((len(labels), size, size))
        np.add.at(grams, codes, design[:, :, None] * design[:, None, :])
        totals = np.zeros((len(labels), size))
        np.add.at(totals, codes, design * residuals[:, None])
        covariance = np.eye(size) / (2 * size)
        variance = 0.5
        for _ in range(EM_ITERATIONS):
            inverses = np.linalg.inv(grams + variance * np.linalg.inv(covariance))
            effects = np.matvec(inverses, totals)
            fitted = np.vecdot(design, effects[codes])
            leverages = np.vecdot(design, np.matvec(inverses[codes], design))
            covariance = effects.T @ effects / len(labels) + variance * inverses.mean(axis=0)
            variance = max(((residuals - fitted) ** 2 + variance * leverages).mean(), 1e-6)
        predictions = (fitted - leverages * residuals) / (1 - leverages)
        return np.where(np.bincount(codes)[codes] > 1, predictions, 0.0)


def _standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def select_random_slopes(
    codes: np.ndarray,
    residuals: np.ndarray,
    columns: Mapping[str, np.ndarray],
    significance_level: float,
) -> list[str]:
    """The `columns` whose slopes differ between clusters, by F tests of a slope for each."""
    _, codes, sizes = np.unique(codes, return_inverse=True, return_counts=True)

    def centre_within(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(codes, values) / sizes)[codes]

    residuals = centre_within(residuals)
    residual_df = len(codes) - len(sizes)
    within = {name: centre_within(_standardize(values)) for name, values in columns.items()}
    selected: list[str] = []
    while within and len(selected) < MAX_RANDOM_SLOPES:
        tests = []
        for name, values in within.items():
            squares = np.bincount(codes, values**2)
            slope_df = int((squares > 1e-9).sum())
            if slope_df < 3 or residual_df - slope_df < 10:
                continue
            slopes = np.bincount(codes, values * residuals) / np.where(
                squares > 1e-9, squares, np.inf
            )
            remainder = residuals - slopes[codes] * values
            between = squares @ (slopes - np.average(slopes, weights=squares)) ** 2 / (slope_df - 1)
            ratio = between / max(remainder @ remainder / (residual_df - slope_df), 1e-300)
            p_value = special.fdtrc(slope_df - 1, residual_df - slope_df, ratio)
            if p_value < significance_level / len(columns) and ratio > MIN_SLOPE_VARIANCE_RATIO:
                tests.append((ratio, name, slope_df, remainder))
        if not tests:
            break
        _, name, slope_df, residuals = max(tests, key=lambda test: test[:2])
        residual_df -= slope_df
        selected.append(name)
        del within[name]
    return selected
