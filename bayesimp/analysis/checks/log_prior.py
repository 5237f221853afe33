"""The log prior density of each draw, by parameter."""

import numpy as np

from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.penalties import compute_penalties
from bayesimp.families.priors import Prior, prior_logp
from bayesimp.numerics.namespace import NUMPY
from bayesimp.posterior import PosteriorDraws

# Where a prior's density is normalized. Unlike the median, it is not a Laplace density's cusp.
REFERENCE_PROBABILITY = 0.7
QUANTILE_STEP = 1e-5


def list_prior_terms(joint: JointModel) -> list[str]:
    """The keys of `compute_log_prior`: each free parameter, and each factor's joint priors."""
    return [
        name
        for factor in joint.factors
        for name in [*_get_free_parameters(factor), *filter(None, [_get_penalty_name(factor)])]
    ]


def compute_log_prior(draws: PosteriorDraws) -> dict[str, np.ndarray]:
    """Terms shaped (chains, draws), whose sum is the log prior of the parameters.

    A penalty is not normalized. The distribution of random effects is not among the terms, so
    power-scaling leaves it unchanged.
    """
    terms = {}
    for factor in draws.joint.factors:
        unconstrained = draws.unconstrained_parameters[..., factor.span]
        values = factor.transform.constrain_values(unconstrained) @ factor.to_prior.T
        density = prior_logp(NUMPY, values, factor.prior)
        for name, index in _get_free_parameters(factor).items():
            # Correlated priors are those of a triangular map, whose diagonal is the Jacobian.
            log_jacobian = np.log(factor.to_prior[index, index])
            constant = _compute_log_constant(factor.conditional.parameters[index].prior)
            terms[name] = density[..., index] + constant + log_jacobian
        if penalty_name := _get_penalty_name(factor):
            penalties = list(compute_penalties(NUMPY, factor, unconstrained))
            terms[penalty_name] = np.sum(penalties, axis=0)[..., 0]
    return terms


def _compute_log_constant(prior: Prior) -> float:
    """What `prior_logp` omits. A density is the reciprocal of the quantile function's slope."""
    if prior.density:  # normalized already
        return 0.0
    lower, value, upper = prior.quantile(REFERENCE_PROBABILITY + QUANTILE_STEP * np.arange(-1, 2))
    log_density = np.log(2 * QUANTILE_STEP / (upper - lower))
    return float(log_density - prior_logp(NUMPY, np.array(value), prior.kernel))


def _get_free_parameters(factor: Factor) -> dict[str, int]:
    return {
        parameter.name: index
        for index, parameter in enumerate(factor.conditional.parameters)
        if factor.lower[index] < factor.upper[index]
    }


def _get_penalty_name(factor: Factor) -> str | None:
    conditional = factor.conditional
    has_penalty = conditional.smooth_runs or conditional.shrinkage
    return f"penalty({conditional.response.label})" if has_penalty else None
