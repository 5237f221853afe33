"""The priors of a factor's parameters, as PyMC random variables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.errors import ModelError
from bayesimp.factors.factor import Factor
from bayesimp.families.prior_sampling import (
    PriorSampler,
    build_horseshoe_sampler,
    build_ordered_sampler,
    build_penalized_sampler,
    build_truncated_sampler,
)
from bayesimp.families.priors import (
    Prior,
    horseshoe_logp,
    prior_logp,
    smoothness_logp,
    stack_priors,
)
from bayesimp.families.slope_priors import build_decorrelation_matrix
from bayesimp.inference.backends.pymc_model.tensors import PYTENSOR, to_float_tensor
from bayesimp.inference.backends.pymc_model.transforms import (
    VectorInterval,
    create_transform,
    move_inside_bounds,
)
from bayesimp.numerics.namespace import Array


def _compute_marginal_logp(value: Array, priors: Sequence[Prior]) -> Array:
    """The sum of independent log `priors` over the last axis, up to a constant."""
    return prior_logp(PYTENSOR, value, stack_priors(priors)).sum(axis=-1)


def _add_custom_prior(
    name: str,
    class_name: str,
    compute_logp: Callable[..., Array],
    build_sampler: Callable[[], PriorSampler],
    initial_value: np.ndarray,
    *inputs: Array,
    **options: Any,
) -> Array:
    """`initial_value` has the variable's shape. The sampler is built for the first draw."""
    # A list can be pickled for PyMC's worker processes, unlike a local `functools.cache`.
    samplers: list[PriorSampler] = []

    def draw_values(*_: Any, rng: np.random.Generator, size: Any) -> np.ndarray:
        if not samplers:
            samplers.append(build_sampler())
        batch_shape = () if size is None else tuple(size)
        draws = [samplers[0](rng) for _ in np.ndindex(batch_shape)]
        return np.reshape(draws, (*batch_shape, *initial_value.shape))

    core = "(n)" if initial_value.ndim else "()"
    return pm.CustomDist(
        name,
        initial_value,
        *inputs,
        logp=lambda value, _, *others: compute_logp(value, *others),
        random=draw_values,
        support_point=lambda variable, size, initial, *_: initial,
        signature=f"{core}{',()' * len(inputs)}->{core}",
        class_name=class_name,
        **options,
    )


def _get_initial_values(factor: Factor, indices: Sequence[int]) -> np.ndarray:
    values = np.array([factor.conditional.parameters[index].initial_value for index in indices])
    scales = np.array([prior.kernel.scale for prior in _get_priors(factor, indices)])
    return move_inside_bounds(values, factor.lower[indices], factor.upper[indices], scales)


def _get_priors(factor: Factor, indices: Sequence[int]) -> list[Prior]:
    return [factor.conditional.parameters[index].prior for index in indices]


def _get_arguments(factor: Factor, indices: Sequence[int], argument: str) -> np.ndarray:
    return np.array([dict(prior.arguments)[argument] for prior in _get_priors(factor, indices)])


def _require_default_priors(factor: Factor, indices: Sequence[int], remedy: str) -> None:
    for index in indices:
        if not (parameter := factor.conditional.parameters[index]).has_default_prior:
            raise ModelError(
                f"{parameter.name!r} has a given prior and shares a joint prior with other "
                f"parameters, so that joint prior cannot be drawn from. {remedy}"
            )


def add_scalar_prior(name: str, factor: Factor, index: int) -> Array:
    """The parameter's prior, restricted to the values that the parameter may take."""
    prior = factor.conditional.parameters[index].prior
    arguments = {key: np.float64(value) for key, value in prior.arguments}
    lower = factor.lower[index]
    upper = factor.upper[index]
    is_restricted = (lower, upper) != (prior.kernel.lower, prior.kernel.upper)
    if prior.distribution in ("Normal", "TruncatedNormal") and np.isfinite([lower, upper]).any():
        return pm.TruncatedNormal(name, **arguments | {"lower": lower, "upper": upper})
    if prior.distribution == "Uniform" or prior == Prior.from_arguments("Correlation", alpha=1):
        return pm.Uniform(name, lower, upper)
    if not is_restricted and hasattr(pm, prior.distribution):
        return getattr(pm, prior.distribution)(name, **arguments)

    def compute_logp(value: Array) -> Array:
        logp = _compute_marginal_logp(value[..., None], [prior])
        return pt.where((value >= lower) & (value <= upper), logp, -np.inf)

    return _add_custom_prior(
        name,
        f"Truncated{prior.distribution}" if is_restricted else prior.distribution,
        compute_logp,
        lambda: build_truncated_sampler(prior, lower, upper),
        _get_initial_values(factor, [index]).reshape(()),
        default_transform=create_transform(lower, upper),
    )


def add_normal_prior(name: str, factor: Factor, indices: list[int], dims: str) -> Array:
    mu, sigma = (_get_arguments(factor, indices, argument) for argument in ("mu", "sigma"))
    return pm.Normal(name, mu, sigma, dims=dims)


def find_correlated_indices(factor: Factor) -> list[int]:
    is_off_diagonal = np.tril(build_decorrelation_matrix(factor.conditional.parameters), -1) != 0
    return np.flatnonzero(is_off_diagonal.any(axis=0) | is_off_diagonal.any(axis=1)).tolist()


def add_correlated_prior(name: str, factor: Factor, indices: list[int], dims: str) -> Array:
    matrix = build_decorrelation_matrix(factor.conditional.parameters)[np.ix_(indices, indices)]
    cholesky = np.tril(np.linalg.inv(matrix)) * _get_arguments(factor, indices, "sigma")
    return pm.MvNormal(name, np.zeros(len(indices)), chol=cholesky, dims=dims)


def add_shrinkage_prior(name: str, factor: Factor, indices: list[int], dims: str) -> Array:
    shrinkage = factor.conditional.shrinkage
    assert shrinkage is not None
    units = np.array(shrinkage.scales)
    sds = _get_arguments(factor, indices, "sigma")
    is_horseshoe = shrinkage.kind == "horseshoe"

    def compute_logp(value: Array) -> Array:
        logp = _compute_marginal_logp(value, _get_priors(factor, indices))
        if is_horseshoe:
            return logp + horseshoe_logp(PYTENSOR, value / units)[..., 0]
        return logp + smoothness_logp(PYTENSOR, ((value / units) ** 2).sum(axis=-1), len(units))

    def build_sampler() -> PriorSampler:
        if is_horseshoe:
            return build_horseshoe_sampler(sds, units)
        return build_penalized_sampler(np.zeros(len(units)), sds, np.diag(1 / units))

    class_name = shrinkage.kind.capitalize()
    initial_values = np.zeros(len(units))
    return _add_custom_prior(
        name, class_name, compute_logp, build_sampler, initial_values, dims=dims
    )


def add_smoothing_prior(name: str, factor: Factor, indices: list[int], dims: str) -> Array:
    """Positive parameters, with a penalty on the second differences of their logs."""
    remedy = "Remove it from priors."
    if (factor.lower[indices] == factor.upper[indices]).any():
        _require_default_priors(factor, indices, remedy)
    transform = VectorInterval(factor.lower[indices], factor.upper[indices])
    matrix = np.diff(np.eye(len(indices)), 2, axis=0)

    def compute_logp(value: Array) -> Array:
        squares = (pt.dot(transform.forward(value), matrix.T) ** 2).sum(axis=-1)
        logp = _compute_marginal_logp(value, _get_priors(factor, indices))
        return logp + smoothness_logp(PYTENSOR, squares, len(matrix))

    def build_sampler() -> PriorSampler:
        _require_default_priors(factor, indices, remedy)
        mu, sigma = (_get_arguments(factor, indices, argument) for argument in ("mu", "sigma"))
        draw_logs = build_penalized_sampler(mu, sigma, matrix)
        return lambda rng: np.exp(draw_logs(rng))

    return _add_custom_prior(
        name,
        "PenalizedLogNormal",
        compute_logp,
        build_sampler,
        _get_initial_values(factor, indices),
        dims=dims,
        default_transform=transform,
    )


def add_ordered_prior(
    name: str, factor: Factor, indices: list[int], dims: str, shift: Array | None
) -> Array:
    """Increasing cutpoints. With a `shift`, a given prior applies to its cutpoint plus that."""
    priors = _get_priors(factor, indices)
    parameters = [factor.conditional.parameters[index] for index in indices]
    is_shifted = np.array([not parameter.has_default_prior for parameter in parameters], float)

    def compute_logp(value: Array, *shifts: Array) -> Array:
        logp = _compute_marginal_logp(value + sum(is_shifted * each for each in shifts), priors)
        return pt.where((value[..., 1:] > value[..., :-1]).all(axis=-1), logp, -np.inf)

    def build_sampler() -> PriorSampler:
        if shift is not None:
            _require_default_priors(factor, indices, "Give a prior for every cut, or for none.")
        return build_ordered_sampler(priors)

    return _add_custom_prior(
        name,
        "Ordered",
        compute_logp,
        build_sampler,
        np.array([parameter.initial_value for parameter in parameters]),
        *([] if shift is None else [to_float_tensor(shift)]),
        dims=dims,
        default_transform=pm.distributions.transforms.ordered,
    )
