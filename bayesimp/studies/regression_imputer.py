"""Chained equations with Bayesian linear and multinomial logistic regression."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, draw_classes, impute_by_column

# The normal prior of logistic coefficients, which keeps them finite under separation.
_LOGISTIC_PRIOR_SD = 5.0
_RELATIVE_RANK_TOLERANCE = 1e-8


class LinearDraw(NamedTuple):
    """The least-squares `estimates`, and a posterior draw of `coefficients` and `sigma`."""

    estimates: np.ndarray
    coefficients: np.ndarray
    sigma: float


def impute_with_regression(
    analysis: BaselineAnalysis, rng: np.random.Generator, iterations: int
) -> ColumnValues:
    return impute_by_column(analysis, rng, iterations, impute_column_by_regression)


def impute_column_by_regression(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
    return draw_from_regression(step, rng, step.missing_rows, 1)[0]


def draw_from_regression(
    step: ImputationStep, rng: np.random.Generator, rows: np.ndarray, draw_count: int
) -> np.ndarray:
    """Posterior predictive draws for `rows`, shaped (draw_count, len(rows))."""
    x = step.x[step.observed_rows]
    y = step.y[step.observed_rows]
    draws = np.empty((draw_count, len(rows)))
    for draw in draws:
        if step.is_discrete:
            classes, codes = np.unique(y, return_inverse=True)
            probabilities = draw_logistic_model(x, codes, rng).predict_proba(step.x[rows])
            draw[:] = classes[draw_classes(probabilities, rng)]
        else:
            model = draw_linear_model(x, y, rng)
            draw[:] = rng.normal(step.x[rows] @ model.coefficients, model.sigma)
    return draws


def draw_linear_model(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> LinearDraw:
    """Draw under a flat prior on the coefficients and log sigma (Rubin, 1987).

    The first column of `x` is the constant. The others enter by their principal components, which
    removes collinearity, and of which at most len(y) - 2 are kept so that sigma is identified.
    """
    row_count = len(y)
    means = x[:, 1:].mean(axis=0)
    scores, singular_values, axes = np.linalg.svd(x[:, 1:] - means, full_matrices=False)
    rank = min(
        int((singular_values > _RELATIVE_RANK_TOLERANCE * np.sqrt(row_count)).sum()), row_count - 2
    )
    basis = np.column_stack([np.full(row_count, row_count**-0.5), scores[:, :rank]])
    # Maps the coefficients of the orthonormal `basis` to those of `x`.
    transform = np.zeros((x.shape[1], rank + 1))
    transform[1:, 1:] = axes[:rank].T / singular_values[:rank]
    transform[0] = -means @ transform[1:]
    transform[0, 0] = row_count**-0.5
    estimates = basis.T @ (y - y.mean())
    residuals = y - y.mean() - basis @ estimates
    estimates[0] = y.mean() * np.sqrt(row_count)
    sigma = np.sqrt(residuals @ residuals / rng.chisquare(row_count - rank - 1))
    return LinearDraw(transform @ estimates, transform @ rng.normal(estimates, sigma), sigma)


def fit_logistic_model(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> LogisticRegression:
    """The posterior mode of a multinomial logistic regression of the classes `y` on `x`."""
    model = LogisticRegression(alpha=_LOGISTIC_PRIOR_SD**-2, solver="newton-cg", tol=1e-6)
    return model.fit(x, y, sample_weight=weights)


def draw_logistic_model(
    x: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> LogisticRegression:
    """An approximate posterior draw, by the weighted likelihood bootstrap."""
    return fit_logistic_model(x, y, rng.standard_exponential(len(y)))
