"""Chained equations with response offsets (Beesley et al., 2021): Fischer's MI-NORM-OFFSET.

They allow each column's missingness to depend on the other incomplete columns. As in the authors'
code, the residual variance in an offset is that of the complete rows. Unlike there, every row's
offset is updated at each step, and the regression is fitted to the observed rows only.
"""

import numpy as np

from bayesimp.errors import DataError
from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, impute_by_column
from bayesimp.studies.regression_imputer import (
    draw_linear_model,
    fit_logistic_model,
    impute_column_by_regression,
)


def impute_with_offsets(
    analysis: BaselineAnalysis, rng: np.random.Generator, iterations: int
) -> ColumnValues:
    return impute_by_column(analysis, rng, iterations, _impute_column)


def _impute_column(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
    """A discrete column has no offset, and takes the other response indicators as predictors."""
    if step.is_discrete or not step.other_missing_masks:
        return impute_column_by_regression(step.add_response_indicators(), rng)
    offset = _compute_offset(step, rng)
    rows = step.observed_rows
    model = draw_linear_model(step.x[rows], (step.y - offset)[rows], rng)
    return rng.normal((step.x @ model.coefficients + offset)[step.missing_mask], model.sigma)


def _compute_offset(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
    """The residual variance times the other indicators' log-likelihood gradient in `y`."""
    rows = np.flatnonzero(~np.any([step.missing_mask, *step.other_missing_masks], axis=0))
    if len(rows) <= step.x.shape[1]:
        raise DataError(
            f"response_offsets needs more than {step.x.shape[1]} complete rows to estimate the "
            f"residual variance, and there are {len(rows)}. Use more rows or fewer columns."
        )
    scale = step.y.std()
    response_design = np.column_stack([step.x, (step.y - step.y.mean()) / scale])
    gradient = np.zeros(len(step.y))
    for mask in step.other_missing_masks:
        response_model = fit_logistic_model(response_design, mask)
        residuals = mask - response_model.predict_proba(response_design)[:, 1]
        gradient += response_model.coef_[0, -1] / scale * residuals
    return draw_linear_model(step.x[rows], step.y[rows], rng).sigma ** 2 * gradient
