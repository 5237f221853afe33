"""Chained equations with the random indicator method (Jolani, 2012), for data that are MNAR."""

import numpy as np

from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, impute_by_column
from bayesimp.studies.regression_imputer import (
    draw_linear_model,
    draw_logistic_model,
    impute_column_by_regression,
)

# The default of mice's `ri.maxit`.
_INDICATOR_ITERATIONS = 10


def impute_with_random_indicators(
    analysis: BaselineAnalysis, rng: np.random.Generator, iterations: int
) -> ColumnValues:
    return impute_by_column(analysis, rng, iterations, _impute_column)


def _impute_column(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
    """Alternate between drawing a second response indicator and imputing given it.

    The indicator's coefficient among the observed rows estimates delta. Relative to the observed
    rows with an indicator of 1, the mean of a missing row is lower by delta if its indicator is 1,
    and by twice delta if it is 0. The method is undefined for a discrete column, which is imputed
    under MAR.
    """
    if step.is_discrete:
        return impute_column_by_regression(step, rng)
    observed_rows = step.observed_rows
    missing_rows = step.missing_rows
    y = step.y.copy()
    y[missing_rows] = rng.choice(y[observed_rows], len(missing_rows))
    for _ in range(_INDICATOR_ITERATIONS):
        response_design = np.column_stack([step.x, (y - y.mean()) / y.std()])
        response_model = draw_logistic_model(response_design, ~step.missing_mask, rng)
        indicator = rng.random(len(y)) < response_model.predict_proba(response_design)[:, 1]
        design = np.column_stack([step.x, indicator])
        model = draw_linear_model(design[observed_rows], y[observed_rows], rng)
        mean = step.x[missing_rows] @ model.coefficients[:-1]
        mean -= model.estimates[-1] * ~indicator[missing_rows]
        y[missing_rows] = rng.normal(mean, model.sigma)
    return y[missing_rows]
