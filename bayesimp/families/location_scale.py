"""Families for skewed, multimodal or heteroscedastic residuals. Each contains the normal.

The predictor `scale` multiplies the residual. Its log is 0 where the variance is constant.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesimp.families.base import (
    Derivatives,
    MeanIntegrator,
    NumericFamily,
    declare_parameters,
    get_first,
)
from bayesimp.families.links import (
    IDENTITY,
    LOG,
)
from bayesimp.families.parameters import (
    AuxiliaryParameter,
    Constraint,
    Parameter,
    ParameterLayout,
    Predictor,
    RegressionData,
    ResponseSummary,
)
from bayesimp.families.priors import Prior
from bayesimp.formula.expression import apply_operation, make_constant
from bayesimp.numerics.binned_sample import BinnedSample
from bayesimp.numerics.collinearity import select_complete_or_filled
from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace
from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum
from bayesimp.numerics.normal import LOG_ROOT_TWO_PI

# For each start of EM, the proportion of the residuals at which each later component begins.
MIXTURE_STARTS = np.array(
    [(0.5, np.inf), (0.15, np.inf), (0.85, np.inf), (0.33, 0.67), (0.5, 0.85), (0.15, 0.5)]
)
MIXTURE_EM_ITERATIONS = 60
# The limits of the location in SDs, and of the logs of `sigma` in SDs, `skew` and `tails`.
SINH_ARCSINH_LIMITS = (-3, -8, -2.5, -1.2), (3, 2, 2.5, 1.5)
SHAPE_PRIOR_SD = 0.5  # of the logs of `skew` and `tails`
SCALE_SLOPE_PRIOR_SD = 0.75  # of the change in the log scale, for each SD of a term


class ResidualFit(NamedTuple):
    """A fit to residuals: the location of the predictor among them, and the other parameters."""

    log_likelihood: float
    location: float
    auxiliary_parameters: tuple[AuxiliaryParameter, ...]


def _make_positive_parameter(name: str, initial_value: float, sigma: float) -> AuxiliaryParameter:
    return AuxiliaryParameter(
        name,
        initial_value,
        Prior.from_arguments("LogNormal", mu=np.log(initial_value), sigma=sigma),
    )


def _to_normal_score(probability: np.ndarray) -> np.ndarray:
    return special.ndtri(np.clip(probability, 1e-300, 1 - 1e-16))


class LocationScaleFamily(NumericFamily):
    support_description = "real numbers"
    predictors = declare_parameters(mu=Predictor(IDENTITY), scale=Predictor(LOG))
    auxiliaries = declare_parameters(sigma=Constraint.POSITIVE)
    has_composite_mean = True
    min_step_limit = 0.0

    @abstractmethod
    def fit_residuals(self, residuals: np.ndarray) -> ResidualFit:
        """A fast fit, for initial values and to compare families."""

    def estimate_residual_shape(
        self, residuals: np.ndarray
    ) -> tuple[float, tuple[AuxiliaryParameter, ...]]:
        """A location and parameters as in `fit_residuals`, from which Newton's method converges."""
        return self.fit_residuals(residuals)[1:]

    @abstractmethod
    def standard_logp(self, xp: ArrayNamespace, r: Array, extra: Array) -> Array:
        """The log density of a residual `r` where `scale` is 1."""

    @abstractmethod
    def differentiate_standard_logp(self, r: np.ndarray, extra: np.ndarray) -> Derivatives:
        """With respect to `r`, and then the log of each entry of `extra`. No pair is absent."""

    @abstractmethod
    def standard_tail_probability(
        self, xp: ArrayNamespace, r: Array, extra: Array, upper: bool
    ) -> Array: ...

    @abstractmethod
    def standard_quantile(self, score: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """The residual at the same quantile as a standard normal `score`."""

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        log_scale = eta[..., 1, :]
        return self.standard_logp(xp, (y - get_first(eta)) * xp.exp(-log_scale), extra) - log_scale

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        return self.standard_tail_probability(
            xp, (y - get_first(eta)) * xp.exp(-eta[..., 1, :]), extra, upper
        )

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        score = _to_normal_score(probability) * (-1 if upper else 1)
        return get_first(eta) + np.exp(eta[..., 1, :]) * self.standard_quantile(score, extra)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return self.transform_uniform(rng.random(get_first(eta).shape), eta, extra)

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        scores = special.ndtri((np.arange(200) + 0.5) / 200)
        row_extra = np.moveaxis(extra, -1, -2)[..., None]
        ratio = self.standard_quantile(scores, row_extra).std(axis=-1) / scores.std()
        return np.exp(eta[..., 1, :]) * ratio

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        mean_residual = integrate_mean(np.zeros((*extra.shape[:-2], eta.shape[-2], 1)), extra)
        return get_first(eta) + np.exp(eta[..., 1, :]) * mean_residual

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        """Initial values and the auxiliary parameters' priors come from least squares."""
        y = data.y - data.offset
        sample = select_complete_or_filled(np.c_[y, data.observed], np.c_[y, data.filled])
        estimates, residuals, _ = data.fit_initial_coefficients(sample[:, 1:], sample[:, 0])
        fit = self.fit_residuals(residuals)
        estimates[: data.has_intercept] += fit.location
        pairs = zip(layout.parameters, estimates.tolist(), strict=True)
        parameters = [replace(parameter, initial_value=estimate) for parameter, estimate in pairs]
        parameters += [each.to_parameter(data.prefix) for each in fit.auxiliary_parameters]
        scale_terms = []
        for feature, values in data.scale_features.items():
            centred = apply_operation("add", feature.expr, make_constant(-values.mean()))
            scale_terms.append((centred, len(parameters)))
            prior = Prior.from_arguments("Normal", mu=0, sigma=SCALE_SLOPE_PRIOR_SD / values.std())
            parameters.append(Parameter(f"{data.prefix}spread[{feature.name}]", prior, True, 0.0))
        auxiliary_count = len(fit.auxiliary_parameters)
        return ParameterLayout(tuple(parameters), auxiliary_count, (tuple(scale_terms),))

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        return ResponseSummary((float(y.mean()),), float(y.std()))

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return get_first(extra)

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        return [1e-4 * get_first(extra), 1e-4, *(1e-4 * np.moveaxis(extra, -2, 0))]

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        """By the chain rule from `differentiate_standard_logp`."""
        inverse_scale = np.exp(-eta[..., 1, :])
        r = (y - get_first(eta)) * inverse_scale
        first, second = self.differentiate_standard_logp(r, extra)
        cross = second[0, 0] * r + first[0]
        gradient = [-first[0] * inverse_scale, -first[0] * r - 1]
        hessian = {
            (0, 0): np.broadcast_to(second[0, 0] * inverse_scale**2, cross.shape),
            (0, 1): cross * inverse_scale,
            (1, 1): cross * r,
        }
        for j in range(1, len(first)):
            value = extra[..., j - 1, :]
            gradient.append(first[j] / value)
            mixed = second[0, j] / -value
            hessian[0, j + 1] = mixed * inverse_scale
            hessian[1, j + 1] = mixed * r
            for i in range(1, j):
                hessian[i + 1, j + 1] = second[i, j] / (extra[..., i - 1, :] * value)
            hessian[j + 1, j + 1] = (second[j, j] - first[j]) / value**2
        return gradient, hessian


def _differentiate_normal_logp(r: np.ndarray, sigma: np.ndarray) -> Derivatives:
    """With respect to `r` and the log of `sigma`."""
    z = r / sigma
    slope = -z / sigma
    return [slope, z * z - 1], {(0, 0): -1 / sigma**2, (0, 1): -2 * slope, (1, 1): -2 * z * z}


def _normal_tail_probability(xp: ArrayNamespace, score: Array, upper: bool) -> Array:
    return xp.erfc((score if upper else -score) / np.sqrt(2)) / 2


class HeteroscedasticNormal(LocationScaleFamily):
    """The normal distribution, with a scale that depends on covariates."""

    name = "varying"
    description = "linear regression with a changing spread"

    def standard_logp(self, xp: ArrayNamespace, r: Array, extra: Array) -> Array:
        return -0.5 * (r / get_first(extra)) ** 2 - xp.log(get_first(extra)) - LOG_ROOT_TWO_PI

    def differentiate_standard_logp(self, r: np.ndarray, extra: np.ndarray) -> Derivatives:
        return _differentiate_normal_logp(r, get_first(extra))

    def standard_tail_probability(
        self, xp: ArrayNamespace, r: Array, extra: Array, upper: bool
    ) -> Array:
        return _normal_tail_probability(xp, r / get_first(extra), upper)

    def standard_quantile(self, score: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return score * get_first(extra)

    def fit_residuals(self, residuals: np.ndarray) -> ResidualFit:
        sd = float(residuals.std())
        log_likelihood = -len(residuals) * (np.log(sd) + 0.5 + LOG_ROOT_TWO_PI)
        return ResidualFit(
            log_likelihood, float(residuals.mean()), (_make_positive_parameter("sigma", sd, 1.5),)
        )


class SinhArcsinh(LocationScaleFamily):
    """The sinh-arcsinh distribution, by its median and the scale `sigma` of its density there.

    A `skew` above 1 leans to the right, and a `tails` above 1 is heavier than the normal.
    """

    name = "skewed"
    description = "linear regression with skewed errors"
    auxiliaries = declare_parameters(
        sigma=Constraint.POSITIVE, skew=Constraint.POSITIVE, tails=Constraint.POSITIVE
    )
    is_multimodal = True

    def _transform_residual(
        self, xp: ArrayNamespace, r: Array, extra: Array
    ) -> tuple[Array, Array, Array]:
        """The arcsinh of the normal score, the value before the arcsinh, and its slope at 0."""
        sigma, skew, tails = (extra[..., k, :] for k in range(3))
        slope = (skew + 1 / skew) / (2 * sigma)
        z = (skew - 1 / skew) / 2 + r * slope * tails
        return (xp.arcsinh(z) - xp.log(skew)) / tails, z, slope

    def standard_logp(self, xp: ArrayNamespace, r: Array, extra: Array) -> Array:
        angle, z, slope = self._transform_residual(xp, r, extra)
        square = xp.sinh(angle) ** 2
        return 0.5 * (xp.log((1 + square) / (1 + z * z)) - square) + xp.log(slope) - LOG_ROOT_TWO_PI

    def differentiate_standard_logp(self, r: np.ndarray, extra: np.ndarray) -> Derivatives:
        """Every argument acts through `z`. `skew` and `tails` also act directly on `angle`."""
        angle, z, slope = self._transform_residual(NUMPY, r, extra)
        skew = extra[..., 1, :]
        tails = extra[..., 2, :]
        cosh = (skew + 1 / skew) / 2
        tanh = (skew - 1 / skew) / (2 * cosh)
        rate = slope * tails
        shift = r * rate
        z_gradient = [rate, -shift, cosh + shift * tanh, shift]
        z_hessian = {
            (0, 0): 0.0,
            (0, 1): -rate,
            (0, 2): rate * tanh,
            (0, 3): rate,
            (1, 1): shift,
            (1, 2): -shift * tanh,
            (1, 3): -shift,
            (2, 2): z,
            (2, 3): shift * tanh,
            (3, 3): shift,
        }
        square = np.sinh(angle) ** 2
        by_angle = -np.tanh(angle) * square
        angle_curvature = 1 / (1 + square) - 1 - 2 * square
        product_slope = angle_curvature * angle + by_angle  # of `angle * by_angle`
        inverse = 1 / (1 + z * z)
        angle_slope = np.sqrt(inverse) / tails
        by_z = by_angle * angle_slope - z * inverse
        z_curvature = angle_curvature * angle_slope**2 - inverse * (z * by_z + inverse)
        direct = [0.0, -1.0, tanh - by_angle / tails, -by_angle * angle]
        direct_by_z = {2: -angle_curvature * angle_slope / tails, 3: -angle_slope * product_slope}
        hessian = {
            (i, j): z_curvature * z_gradient[i] * z_gradient[j] + by_z * entry
            for (i, j), entry in z_hessian.items()
        }
        for j, cross in direct_by_z.items():
            for i, entry in enumerate(z_gradient):
                hessian[min(i, j), max(i, j)] += cross * entry * (1 + (i == j))
        hessian[2, 2] += angle_curvature / tails**2 + 1 / cosh**2
        hessian[2, 3] += product_slope / tails
        hessian[3, 3] += product_slope * angle
        return [by_z * a + b for a, b in zip(z_gradient, direct, strict=True)], hessian

    def standard_tail_probability(
        self, xp: ArrayNamespace, r: Array, extra: Array, upper: bool
    ) -> Array:
        return _normal_tail_probability(
            xp, xp.sinh(self._transform_residual(xp, r, extra)[0]), upper
        )

    def standard_quantile(self, score: np.ndarray, extra: np.ndarray) -> np.ndarray:
        sigma, skew, tails = np.moveaxis(extra, -2, 0)
        z = np.sinh(np.arcsinh(score) * tails + np.log(skew))
        return (z - (skew - 1 / skew) / 2) * 2 * sigma / ((skew + 1 / skew) * tails)

    def draw_candidate(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """A normal variate costs a fifth of a normal quantile."""
        residual = self.standard_quantile(rng.standard_normal(get_first(eta).shape), extra)
        return get_first(eta) + np.exp(eta[..., 1, :]) * residual

    def estimate_residual_shape(
        self, residuals: np.ndarray
    ) -> tuple[float, tuple[AuxiliaryParameter, ...]]:
        """A symmetric distribution, with about their SD and their median absolute deviation."""
        median = float(np.median(residuals))
        sd = float(residuals.std())
        ratio = float(np.clip(1.48 * np.median(np.abs(residuals - median)) / sd, 0.1, 1))
        return median, _make_sinh_arcsinh_parameters(ratio * sd, 1.0, 1 / ratio)

    def fit_residuals(self, residuals: np.ndarray) -> ResidualFit:
        """By projected Newton steps, with the priors of `skew` and `tails` as a penalty."""
        sample = BinnedSample.from_values(residuals)
        penalties = np.array([0, 0, 1, 1]) / SHAPE_PRIOR_SD**2

        def compute_log_likelihood(point: np.ndarray) -> np.ndarray:
            extra = np.exp(point[1:, None])
            return self.standard_logp(NUMPY, sample.means + point[0], extra) @ sample.counts

        def compute_objective(point: np.ndarray) -> np.ndarray:
            return np.fmax(compute_log_likelihood(point) - penalties @ point**2 / 2, -np.inf)

        def compute_step(point: np.ndarray) -> NewtonStep[None]:
            extra = np.exp(point[1:, None])
            first, second = self.differentiate_standard_logp(sample.means + point[0], extra)
            gradient = np.array(first) @ sample.counts - penalties * point
            precision = np.diag(penalties)
            for (i, j), entry in second.items():
                precision[i, j] = precision[j, i] = precision[i, j] - entry @ sample.counts
            root = compute_matrix_root(precision, inverse=True)
            increment = np.nan_to_num(root @ (gradient @ root))
            increment *= compute_step_fraction(increment)
            increment = np.clip(point + increment, *SINH_ARCSINH_LIMITS) - point
            return NewtonStep(increment, np.sqrt(np.abs(gradient @ increment)), None)

        with np.errstate(all="ignore"):
            _, (sigma, _, tails) = self.estimate_residual_shape(residuals)
            start = np.log([1, sigma.initial_value / sample.sd, 1, tails.initial_value])
            start = np.clip(start, *SINH_ARCSINH_LIMITS)
            optimum = find_maximum(
                compute_step, start, tolerance=0.05, objective=compute_objective
            ).point
        return ResidualFit(
            float(compute_log_likelihood(optimum) - len(residuals) * np.log(sample.sd)),
            sample.median - optimum[0] * sample.sd,
            _make_sinh_arcsinh_parameters(*(np.exp(optimum[1:]) * [sample.sd, 1, 1]).tolist()),
        )


def _make_sinh_arcsinh_parameters(
    sigma: float, skew: float, tails: float
) -> tuple[AuxiliaryParameter, ...]:
    shape_prior = Prior.from_arguments("LogNormal", mu=0, sigma=SHAPE_PRIOR_SD)
    return (
        _make_positive_parameter("sigma", sigma, 1.5),
        AuxiliaryParameter("skew", skew, shape_prior),
        AuxiliaryParameter("tails", tails, shape_prior),
    )


class NormalMixture(LocationScaleFamily):
    """Normal components that share their slopes. The predictor is the mean of the lowest.

    Each later component has a `gap` above it, its own `sigma`, and the `odds` against it beside the
    lowest.
    """

    name = "mixture"
    description = "linear regression with errors from a mixture of normals"
    indexed_auxiliaries = declare_parameters(
        gap=Constraint.POSITIVE, sigma=Constraint.POSITIVE, odds=Constraint.POSITIVE
    )
    is_multimodal = True

    def _get_upper_components(self, extra: Array) -> tuple[Array, Array, Array]:
        return extra[..., 1::3, :], extra[..., 2::3, :], 1 / extra[..., 3::3, :]

    def standard_logp(self, xp: ArrayNamespace, r: Array, extra: Array) -> Array:
        offsets, sigmas, weights = self._get_upper_components(extra)
        lowest = -0.5 * (r / get_first(extra)) ** 2 - xp.log(get_first(extra))
        later = -0.5 * ((r[..., None, :] - offsets) / sigmas) ** 2 + xp.log(weights / sigmas)
        maximum = xp.stop_gradient(xp.maximum(lowest, later.max(axis=-2)))
        total = xp.exp(lowest - maximum) + xp.exp(later - maximum[..., None, :]).sum(axis=-2)
        return maximum + xp.log(total) - xp.log(1 + weights.sum(axis=-2)) - LOG_ROOT_TWO_PI

    def differentiate_standard_logp(self, r: np.ndarray, extra: np.ndarray) -> Derivatives:
        """From the components' derivatives and responsibilities, by Louis's identity."""
        sigma, *others = np.moveaxis(extra, -2, 0)
        components = [(sigma, 0.0, 1.0), *zip(others[1::3], others[::3], others[2::3], strict=True)]
        logps = [-0.5 * ((r - gap) / sd) ** 2 - np.log(sd * odds) for sd, gap, odds in components]
        responsibilities = special.softmax(logps, axis=0)
        size = len(others) + 2
        gradient = np.zeros((size, *responsibilities.shape[1:]))
        hessian = np.zeros((size, *gradient.shape))
        for k, (sd, gap, _) in enumerate(components):
            (by_r, by_sd), normal = _differentiate_normal_logp(r - gap, sd)
            # The indices of this component's gap and odds are on either side of that of its sigma.
            s = 3 * k or 1
            first = {0: by_r, s: by_sd}
            second = {(0, 0): normal[0, 0], (0, s): normal[0, 1], (s, s): normal[1, 1]}
            if k:
                first |= {s - 1: -gap * by_r, s + 1: np.array(-1.0)}
                second[0, s - 1] = -gap * normal[0, 0]
                second[s - 1, s - 1] = gap * (gap * normal[0, 0] - by_r)
                second[s - 1, s] = -gap * normal[0, 1]
            for i, entry in first.items():
                gradient[i] += responsibilities[k] * entry
            for i, j in combinations_with_replacement(sorted(first), 2):
                hessian[i, j] += responsibilities[k] * (first[i] * first[j] + second.get((i, j), 0))
        hessian -= gradient[:, None] * gradient
        total_weight = sum(1 / odds for _, _, odds in components)
        proportions = {i: 1 / (extra[..., i - 1, :] * total_weight) for i in range(4, size, 3)}
        for i, proportion in proportions.items():
            gradient[i] += proportion
            for j, other in proportions.items():
                hessian[i, j] += proportion * (other - (i == j))
        pairs = combinations_with_replacement(range(size), 2)
        return list(gradient), {pair: hessian[pair] for pair in pairs}

    def standard_tail_probability(
        self, xp: ArrayNamespace, r: Array, extra: Array, upper: bool
    ) -> Array:
        offsets, sigmas, weights = self._get_upper_components(extra)
        later = (
            weights * _normal_tail_probability(xp, (r[..., None, :] - offsets) / sigmas, upper)
        ).sum(axis=-2)
        return (_normal_tail_probability(xp, r / get_first(extra), upper) + later) / (
            1 + weights.sum(axis=-2)
        )

    def standard_quantile(self, score: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """By bisection, between the lowest and the highest of the components' quantiles."""
        offsets, sigmas, _ = self._get_upper_components(extra)
        lowest = score * get_first(extra)
        later = offsets + score[..., None, :] * sigmas
        low = np.minimum(lowest, later.min(axis=-2))
        high = np.maximum(lowest, later.max(axis=-2))
        probability = special.ndtr(score)
        for _ in range(24):
            midpoint = (low + high) / 2
            is_below = self.standard_tail_probability(NUMPY, midpoint, extra, False) < probability
            low = np.where(is_below, midpoint, low)
            high = np.where(is_below, high, midpoint)
        return (low + high) / 2

    def transform_uniform(
        self, uniform: np.ndarray, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """Each component takes a subinterval of the unit interval."""
        offsets, sigmas, weights = (
            np.moveaxis(part, -2, 0) for part in self._get_upper_components(extra)
        )
        component_uniform = uniform * (1 + weights.sum(axis=0))
        remainder = component_uniform - 1
        mean = np.zeros(1)
        sd = get_first(extra)
        for offset, sigma, weight in zip(offsets, sigmas, weights, strict=True):
            is_later = remainder >= 0
            component_uniform = np.where(is_later, remainder / weight, component_uniform)
            remainder = remainder - weight
            mean = np.where(is_later, offset, mean)
            sd = np.where(is_later, sigma, sd)
        return get_first(eta) + np.exp(eta[..., 1, :]) * (
            mean + sd * _to_normal_score(component_uniform)
        )

    def fit_residuals(self, residuals: np.ndarray) -> ResidualFit:
        """The number of components is chosen by BIC, from several starts of EM."""
        sample = BinnedSample.from_values(residuals)
        log_likelihoods, *estimates = _fit_mixtures_by_em(sample)
        sizes = 1 + np.isfinite(MIXTURE_STARTS).sum(axis=1)
        best = np.argmax(log_likelihoods - 1.5 * sizes * np.log(len(residuals)))
        means, sds, counts = (each[best, : sizes[best]] for each in estimates)
        means, sds, counts = np.array([means * sample.sd, sds * sample.sd, counts + 1])[
            :, means.argsort()
        ].tolist()
        parameters = [_make_positive_parameter("sigma", sds[0], 0.75)]
        for k in range(1, len(means)):
            offset = max(means[k] - means[0], 0.1 * sds[0])
            parameters += [
                _make_positive_parameter(f"gap[{k + 1}]", offset, 0.5),
                _make_positive_parameter(f"sigma[{k + 1}]", sds[k], 0.75),
                _make_positive_parameter(f"odds[{k + 1}]", counts[0] / counts[k], 1.0),
            ]
        return ResidualFit(
            float(log_likelihoods[best] - len(residuals) * np.log(sample.sd)),
            sample.median + means[0],
            tuple(parameters),
        )


def _fit_mixtures_by_em(sample: BinnedSample) -> tuple[np.ndarray, ...]:
    """For each of `MIXTURE_STARTS`, the log likelihood, and each component's mean, SD and count."""
    row_count = sample.counts.sum()
    powers = np.array([np.ones(len(sample.counts)), sample.means, sample.mean_squares])
    moments = (powers * sample.counts).T
    proportions = (sample.counts.cumsum() - sample.counts / 2) / row_count
    labels = (proportions > MIXTURE_STARTS[..., None]).sum(axis=1, keepdims=True)
    cuts = np.c_[np.zeros(len(MIXTURE_STARTS)), MIXTURE_STARTS]
    log_masks = np.where(np.isfinite(cuts), -LOG_ROOT_TWO_PI, -np.inf)
    responsibilities = (labels == np.c_[: cuts.shape[1]]) + 1e-6
    coefficients = np.empty((*cuts.shape, 3))
    for _ in range(MIXTURE_EM_ITERATIONS):
        counts, sums, squares = (responsibilities @ moments).transpose(2, 0, 1)
        counts = counts + 1e-9
        means = sums / counts
        # A prior on each variance, with the weight of 2 rows, prevents a degenerate component.
        precisions = (counts + 2) / (squares - sums * means + 2 * 0.2**2)
        coefficients[..., 0] = np.log(counts * np.sqrt(precisions)) - precisions * means**2 / 2
        coefficients[..., 1] = precisions * means
        coefficients[..., 2] = precisions / -2
        component_logp = coefficients @ powers + log_masks[..., None]
        maximum = component_logp.max(axis=1, keepdims=True)
        responsibilities = np.exp(component_logp - maximum)
        totals = responsibilities.sum(axis=1, keepdims=True)
        responsibilities /= totals
    bin_logp = maximum + np.log(totals / row_count)
    return bin_logp[:, 0] @ sample.counts, means, precisions**-0.5, counts
