"""The cells of a response with an unstructured covariance between a subject's visits."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.factors.factor import Factor
from bayesimp.factors.terms.base import FactorState
from bayesimp.inference.backends.pymc_model.distributions import (
    CellDistribution,
    get_variable_expr,
    to_variable_values,
)
from bayesimp.inference.backends.pymc_model.tensors import TensorRows
from bayesimp.numerics.namespace import Array


def add_repeated_measures(
    name: str,
    factor: Factor,
    parameters: Array,
    mean: Array,
    column: Array,
    rows: np.ndarray,
    initial_values: np.ndarray,
    **options: Any,
) -> Array:
    """Add a variable for the cells in `rows`. `mean` and the other cells in `column` are by row.

    A cell's log density is conditional on the subject's earlier visits, so that the observed and
    the missing cells add up to the multivariate normal. A draw is conditional on no other cell.
    """
    lags = factor.lags
    assert lags is not None
    response = factor.response
    order = lags.visits.rows.ravel()
    positions = np.argsort(order)[rows]

    def compute_logp(value: Array, parameters: Array, mean: Array, column: Array) -> Array:
        parameters, mean, column = parameters[0], mean[0], column[0]
        completed = column[rows].set(value)[order]
        sorted_rows = TensorRows({}, order, {get_variable_expr(response): completed})
        sorted_mean = mean[order][None]
        lagged = lags.compute_contribution(FactorState(parameters), sorted_rows, sorted_mean)
        eta = (sorted_mean + lagged)[:, positions]
        extra = parameters[lags.get_sigma_indices(rows)][None]
        return CellDistribution(response, factor.distribution, eta, extra).logp(value, eta, extra)

    def draw_cells(parameters: Array, mean: Array, *_: Any, rng: Any, size: Any) -> np.ndarray:
        sds, matrices = lags.build_lag_matrices(parameters[0])
        roots = np.linalg.inv(matrices) * sds[:, None, :]
        scores = rng.standard_normal(lags.visits.rows.shape)
        residuals = np.matvec(roots[lags.arm_index[lags.visits.rows[:, 0]]], scores)
        return to_variable_values(response, mean[0, rows] + residuals.ravel()[positions])

    return pm.CustomDist(
        name,
        parameters,
        mean,
        column,
        logp=compute_logp,
        random=draw_cells,
        support_point=lambda *_: pt.constant(initial_values),
        signature="(k),(n),(n)->()",
        class_name="RepeatedMeasures",
        shape=rows.shape,
        **options,
    )
