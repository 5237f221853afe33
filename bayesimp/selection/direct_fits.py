"""Posterior modes of the common candidates, from an orthonormal basis and with no plan.

On enough uncensored rows the default priors of the coefficients hardly move a mode, so a ridge
replaces them. That spares planning a conditional, which costs more than fitting it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bayesimp.families.location_scale import SCALE_SLOPE_PRIOR_SD, LocationScaleFamily
from bayesimp.families.parameters import AuxiliaryParameter
from bayesimp.families.priors import compute_smoothing_precision, smoothness_logp
from bayesimp.families.slope_priors import SLOPE_PRIOR_SCALE
from bayesimp.families.transformation import EFFECT_SCALE, SplineFamily
from bayesimp.numerics.design_products import DesignBlock, DesignProducts
from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.namespace import NUMPY
from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum

# In posterior SDs. The step that remains is taken, and leaves an error of about 0.01 in the score.
STEP_TOLERANCE = 0.4


class RegressionFit(NamedTuple):
    """A family's arguments at the mode. `smoothed_count` of the parameters have a penalty."""

    eta: np.ndarray
    extra: np.ndarray
    parameter_count: int
    smoothed_count: int = 0


def fit_normal(basis: np.ndarray, y: np.ndarray) -> RegressionFit:
    mean = basis @ (y @ basis)
    return RegressionFit(mean[None], np.array([[(y - mean).std()]]), basis.shape[1] + 1)


def fit_location_scale(
    family: LocationScaleFamily, basis: np.ndarray, scale_terms: np.ndarray, y: np.ndarray
) -> RegressionFit:
    """`basis` spans a constant. `scale_terms` has a column for each term of the log scale."""
    design = basis.T
    scale_design = ((scale_terms - scale_terms.mean(axis=0)) / scale_terms.std(axis=0)).T
    location, auxiliaries = family.estimate_residual_shape(y - basis @ (design @ y))
    count = len(design)
    linear_count = count + len(scale_design)
    indices = np.arange(linear_count + len(auxiliaries))
    blocks = [
        DesignBlock(design, indices[:count]),
        DesignBlock(scale_design, indices[count:linear_count]),
        *(DesignBlock(np.ones((1, len(y))), index) for index in indices[linear_count:, None]),
    ]
    products = DesignProducts(blocks, np.ones(len(y)), len(indices))

    def build_arguments(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta = [parameters[:count] @ design, parameters[count:linear_count] @ scale_design]
        return np.array(eta), parameters[linear_count:, None]

    def differentiate_likelihood(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradients, hessians = family.compute_derivatives(y, *build_arguments(parameters))
        return products.assemble_gradient(gradients), products.assemble_matrix(hessians)

    mode = _find_mode(
        lambda parameters: family.logp(NUMPY, y, *build_arguments(parameters)).sum(),
        differentiate_likelihood,
        np.r_[design @ (y + location), np.zeros(len(scale_design))],
        np.repeat([0.0, SCALE_SLOPE_PRIOR_SD**-2], [count, len(scale_design)]),
        auxiliaries,
    )
    return RegressionFit(*build_arguments(mode), len(mode))


def fit_transformation(family: SplineFamily, basis: np.ndarray, y: np.ndarray) -> RegressionFit:
    """`basis` spans a constant."""
    count = basis.shape[1]

    def regress_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        coefficients = scores @ basis
        return coefficients, scores - basis @ coefficients, max(len(y) - count, 1)

    coefficients, slopes = family.estimate_initial_values(y, regress_scores)

    def build_arguments(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (basis @ parameters[:count])[None], parameters[count:, None]

    smoothed_count = max(len(slopes) - 2, 0)
    mode = _find_mode(
        lambda parameters: family.logp(NUMPY, y, *build_arguments(parameters)).sum(),
        family.bind_regression(basis.T, y, np.ones(len(y))),
        coefficients,
        np.full(count, (SLOPE_PRIOR_SCALE * EFFECT_SCALE) ** -2 / len(y)),
        slopes,
        smoothed_count,
    )
    return RegressionFit(*build_arguments(mode), len(mode), smoothed_count)


def _find_mode(
    compute_likelihood: Callable[[np.ndarray], np.ndarray],
    differentiate_likelihood: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    coefficients: np.ndarray,
    ridge: np.ndarray,
    auxiliaries: Sequence[AuxiliaryParameter],
    smoothed_count: int = 0,
) -> np.ndarray:
    """Of coefficients with the prior precisions `ridge`, then `auxiliaries` with lognormal priors.

    The search starts at `coefficients`, and is over the logs of the `auxiliaries`. The last
    `smoothed_count` second differences of those logs have the smoothness prior.
    """
    count = len(coefficients)
    arguments = [dict(each.prior.arguments) for each in auxiliaries]
    centres = np.array([*np.zeros(count), *(each["mu"] for each in arguments)])
    precisions = np.array([*ridge, *(each["sigma"] ** -2 for each in arguments)])
    is_log = np.arange(len(centres)) >= count
    differences = np.diff(np.eye(len(centres)), 2, axis=0)[len(centres) - 2 - smoothed_count :]
    roughness = differences.T @ differences
    prior_precision = np.diag(precisions)

    def constrain_point(point: np.ndarray) -> np.ndarray:
        return np.exp(point, out=point.copy(), where=is_log)

    def compute_objective(point: np.ndarray) -> np.ndarray:
        logp = compute_likelihood(constrain_point(point)) - precisions @ (point - centres) ** 2 / 2
        logp += smoothness_logp(NUMPY, point @ roughness @ point, smoothed_count)
        return np.fmax(logp, -np.inf)

    def compute_step(point: np.ndarray) -> NewtonStep[None]:
        parameters = constrain_point(point)
        gradient, hessian = differentiate_likelihood(parameters)
        jacobian = np.where(is_log, parameters, 1.0)
        gradient = gradient * jacobian
        penalty = roughness * compute_smoothing_precision(point @ roughness @ point, smoothed_count)
        hessian = hessian * jacobian * jacobian[:, None] + np.diag(gradient * is_log)
        root = compute_matrix_root(prior_precision + penalty - hessian, inverse=True)
        whitened = (gradient - precisions * (point - centres) - penalty @ point) @ root
        increment = np.nan_to_num(root @ whitened)
        increment *= compute_step_fraction(increment[count:])
        return NewtonStep(increment, np.sqrt(whitened @ whitened), None)

    start = np.array([*coefficients, *(np.log(each.initial_value) for each in auxiliaries)])
    result = find_maximum(
        compute_step, start, tolerance=STEP_TOLERANCE, objective=compute_objective
    )
    return constrain_point(result.point + result.final_increment)
