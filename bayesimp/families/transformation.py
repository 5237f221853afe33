"""The normal linear model for an estimated monotone transformation of the response."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import special

from bayesimp.families.base import (
    Derivatives,
    MeanIntegrator,
    NumericFamily,
    declare_parameters,
    get_first,
)
from bayesimp.families.links import MONOTONE_SPLINE
from bayesimp.families.parameters import (
    AuxiliaryParameter,
    Constraint,
    ParameterLayout,
    Predictor,
    RegressionData,
    ResponseSummary,
    SplineLayout,
)
from bayesimp.families.priors import make_vague_lognormal_prior
from bayesimp.numerics.collinearity import select_complete_or_filled
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace
from bayesimp.numerics.normal import LOG_ROOT_TWO_PI, compute_normal_scores

# Represents an infinite normal score.
MAX_SCORE = 40.0
# A value this close to an end, relative to the range of the knots, is that end after rounding.
END_TOLERANCE = 1e-9
# A large effect, in residual SDs.
EFFECT_SCALE = 2.0

# From the coefficients and then the slopes, to the gradient and Hessian of the log likelihood.
type RegressionDerivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _compute_normal_mass(xp: ArrayNamespace, lower: Array, upper: Array) -> Array:
    """The standard normal probability of an interval, from the tail with the higher precision."""
    is_right = lower + upper > 0
    near = xp.where(is_right, lower, -upper) / np.sqrt(2)
    far = xp.where(is_right, upper, -lower) / np.sqrt(2)
    return xp.maximum((xp.erfc(near) - xp.erfc(far)) / 2, 1e-300)


class SplineFamily(NumericFamily):
    """What a fit needs of a family that `has_spline`, if it works on the spline's basis."""

    has_spline = True

    @abstractmethod
    def estimate_initial_values(
        self, y: np.ndarray, regress: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, int]]
    ) -> tuple[np.ndarray, list[AuxiliaryParameter]]:
        """The coefficients and the slopes.

        `regress` returns least-squares coefficients, residuals and their degrees of freedom.
        """

    @abstractmethod
    def bind_regression(
        self, design: np.ndarray, y: np.ndarray, counts: np.ndarray
    ) -> RegressionDerivatives:
        """For one data set. `design` is shaped (terms, rows), and `counts` weights the rows."""


class Transformation(SplineFamily):
    """h(y) = eta + e, with e standard normal and h increasing (Hothorn, Möst and Bühlmann, 2018).

    The derivative of h is linear between the knots, where it equals the `slope` parameters, and is
    constant beyond them. Equal slopes give the normal linear model. A tied value is an interval of
    h, so one family covers skew, floors, ceilings, counts and scores.
    """

    name = "transformation"
    description = "linear regression on a monotone spline scale"
    support_description = "numbers within the column's range"
    predictors = declare_parameters(mu=Predictor(MONOTONE_SPLINE))
    indexed_auxiliaries = declare_parameters(slope=Constraint.POSITIVE)
    has_composite_mean = True
    _is_covariate_only = True

    def __init__(self, layout: SplineLayout | None = None) -> None:
        layout = layout or SplineLayout()
        self._knots = layout.knots
        self.support = layout.ends
        self.is_discrete = layout.is_discrete
        if not layout.is_discrete:
            self.point_masses = tuple(end for end in layout.ends if np.isfinite(end))
        self.is_multimodal = self.has_point_mass
        self._half_width = 0.5 * layout.is_discrete
        self._tolerance = self._half_width or END_TOLERANCE * (np.ptp(layout.knots) or 1)
        self._ramp_offsets = [0.0] * len(layout.knots)
        self._ramp_offsets = self._compute_ramps(NUMPY, np.median(layout.knots))[0]

    def bind_spline(self, layout: SplineLayout | None) -> Transformation:
        return Transformation(layout)

    @property
    def has_unit_deltas(self) -> bool:
        return True

    # The transformation

    def _compute_ramps(self, xp: ArrayNamespace, y: Array) -> tuple[list[Array], list[Array]]:
        """A basis for h, whose coefficients are the increments of the slopes, and its derivative.

        Every basis function is 0 at the middle knot.
        """
        values = [y - self._ramp_offsets[0]]
        derivatives = [1.0]
        for (start, end), offset in zip(pairwise(self._knots), self._ramp_offsets[1:], strict=True):
            beyond = xp.maximum(y - end, 0.0)
            within = xp.maximum(y - start, 0.0) - beyond
            derivatives.append(within / (end - start))
            values.append(within * derivatives[-1] / 2 + (beyond - offset))
        return values, derivatives

    def _combine_ramps(self, ramps: Sequence[Array], extra: Array) -> Array:
        total = get_first(extra) * ramps[0]
        for index, ramp in enumerate(ramps[1:], start=1):
            total = total + (extra[..., index, :] - extra[..., index - 1, :]) * ramp
        return total

    def _can_interpolate(self, y: Array, extra: Array) -> bool:
        """Whether both are NumPy arrays, with one set of slopes for all rows."""
        is_numpy = isinstance(y, np.ndarray) and isinstance(extra, np.ndarray)
        return is_numpy and extra.shape == (len(self._knots), 1)

    def _interpolate_spline(
        self, y: np.ndarray, extra: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """h and its derivative, by a lookup whose cost does not grow with the knots."""
        slopes = extra[:, 0]
        knots, knot_basis = self._knot_table
        derivative = np.interp(y, knots, slopes)
        index = knots[1:].searchsorted(y)
        rise = (y - knots[index]) * (slopes[index] + derivative) / 2
        return (slopes @ knot_basis)[index] + rise, derivative

    @cached_property
    def _knot_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The knots, and the matrix that maps the slopes to h at the knots."""
        knots = np.array(self._knots)
        return knots, -np.diff(self._compute_ramps(NUMPY, knots)[0], axis=0, append=0)

    def _compute_score(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        if self._can_interpolate(y, extra):
            return self._interpolate_spline(y, extra)[0] - get_first(eta)
        return self._combine_ramps(self._compute_ramps(xp, y)[0], extra) - get_first(eta)

    def _invert_score(self, score: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        slopes = np.moveaxis(extra, -2, 0)
        excess = score - self._compute_score(NUMPY, np.array(self._knots[0]), eta, extra)
        y = self._knots[0] + np.minimum(excess, 0) / slopes[0]
        for width, (left, right) in zip(np.diff(self._knots), pairwise(slopes), strict=True):
            rise = width * (left + right) / 2
            part = np.minimum(np.maximum(excess, 0), rise)
            final_slope = np.sqrt(np.abs(left**2 + part * (2 * (right - left) / width)))
            y = y + 2 * part / (left + final_slope)
            excess = excess - rise
        y = y + np.maximum(excess, 0) / slopes[-1]
        return np.clip(np.round(y) if self.is_discrete else y, *self.support)

    # The distribution

    def _mask_ends(self, xp: ArrayNamespace, y: Array) -> tuple[Array, Array]:
        """Whether each value is at or beyond the lower end, and the upper end."""
        lower, upper = self.support
        return (
            y <= lower + self._tolerance if np.isfinite(lower) else False,
            y >= upper - self._tolerance if np.isfinite(upper) else False,
        )

    def mask_point_masses(self, y: np.ndarray) -> np.ndarray:
        return np.logical_or(*self._mask_ends(NUMPY, y)) & np.full(np.shape(y), self.has_point_mass)

    def _compute_interval_scores(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, score: Array
    ) -> tuple[Array, Array]:
        """The scores between which a tied value lies. `score` is that of a continuous `y`."""
        lower = upper = score
        if self.is_discrete:
            lower = self._compute_score(xp, y - 0.5, eta, extra)
            upper = self._compute_score(xp, y + 0.5, eta, extra)
        is_lowest, is_highest = self._mask_ends(xp, y)
        return xp.where(is_lowest, -MAX_SCORE, lower), xp.where(is_highest, MAX_SCORE, upper)

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        score = log_density = None
        if not self.is_discrete:
            if self._can_interpolate(y, extra):
                value, slope = self._interpolate_spline(y, extra)
            else:
                value, slope = (self._combine_ramps(r, extra) for r in self._compute_ramps(xp, y))
            score = value - get_first(eta)
            log_density = xp.log(slope) - 0.5 * score * score - LOG_ROOT_TWO_PI
            if not self.has_point_mass:
                return log_density
        scores = self._compute_interval_scores(xp, y, eta, extra, score)
        log_mass = xp.log(_compute_normal_mass(xp, *scores))
        if self.is_discrete:
            return log_mass
        is_lowest, is_highest = self._mask_ends(xp, y)
        return xp.where(is_lowest, log_mass, xp.where(is_highest, log_mass, log_density))

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        score = self._compute_score(xp, y + self._half_width, eta, extra)
        score = xp.where(self._mask_ends(xp, y)[1], MAX_SCORE, score)
        return xp.erfc((score if upper else -score) / np.sqrt(2)) / 2

    def cdf(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        is_below = y < self.support[0] - self._tolerance
        return np.where(is_below, 0.0, self.tail_probability(NUMPY, y, eta, extra, False))

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        score = special.ndtri(np.clip(probability, 1e-300, 1 - 1e-16))
        return self._invert_score(-score if upper else score, eta, extra)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return self._invert_score(rng.standard_normal(get_first(eta).shape), eta, extra)

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        return integrate_mean(eta, extra)

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        scores = special.ndtri((np.arange(40) + 0.5) / 40)
        mean = mean_square = np.zeros(1)
        centre = self._invert_score(np.zeros(1), eta, extra)
        for score in scores / scores.std():
            deviation = self._invert_score(score, eta, extra) - centre
            mean = mean + deviation / len(scores)
            mean_square = mean_square + deviation**2 / len(scores)
        return np.sqrt(np.maximum(mean_square - mean**2, 0))

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        lower, upper = self.support
        return (y >= lower - self._tolerance) & (y <= upper + self._tolerance) & np.isfinite(y)

    # Planning

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        return ResponseSummary((0.0,), EFFECT_SCALE)

    def estimate_initial_values(
        self, y: np.ndarray, regress: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, int]]
    ) -> tuple[np.ndarray, list[AuxiliaryParameter]]:
        """By least squares on normal scores, at which the knots are even."""
        slopes = 1 / np.gradient(self._knots) if len(self._knots) > 1 else np.ones(1)
        transformed = self._compute_score(NUMPY, y, np.zeros((1, 1)), slopes[:, None])
        ratio = compute_normal_scores(y).std() / max(transformed.std(), 1e-3)
        estimates, residuals, residual_df = regress(ratio * transformed)
        residual_sd = np.clip(np.linalg.norm(residuals) / residual_df**0.5, 0.05, 1)
        return estimates / residual_sd, [
            AuxiliaryParameter(f"slope[{index}]", slope, make_vague_lognormal_prior(slope))
            for index, slope in enumerate((slopes * ratio / residual_sd).tolist(), start=1)
        ]

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        sample = select_complete_or_filled(np.c_[data.y, data.observed], np.c_[data.y, data.filled])
        estimates, slopes = self.estimate_initial_values(
            sample[:, 0], partial(data.fit_initial_coefficients, sample[:, 1:])
        )
        pairs = zip(layout.parameters, estimates.tolist(), strict=True)
        parameters = [replace(parameter, initial_value=estimate) for parameter, estimate in pairs]
        start = len(parameters)
        parameters += [slope.to_parameter(data.prefix) for slope in slopes]
        smooth_runs = (tuple(range(start, len(parameters))),) if len(slopes) > 2 else ()
        return ParameterLayout(tuple(parameters), len(slopes), smooth_runs=smooth_runs)

    def count_refit_rounds(self, is_truncated: bool) -> int:
        return 5

    def has_single_linear_mean(self, predictor_count: int) -> bool:
        return False

    # Derivatives for Newton's method

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> float:
        return 1.0

    def _list_form_coefficients(self, y: np.ndarray) -> tuple[list[Array], list[Array]]:
        """Each row's log density is a function of two linear forms of `eta` and the slopes.

        They are the score and the derivative of h, or for a tied value its upper and lower score.
        """

        def list_coefficients(ramps: Sequence[Array], of_eta: float) -> list[Array]:
            return [of_eta, *(left - right for left, right in pairwise([*ramps, 0.0]))]

        values, derivatives = self._compute_ramps(NUMPY, y + self._half_width)
        first = list_coefficients(values, -1.0)
        if self.is_discrete:
            return first, list_coefficients(self._compute_ramps(NUMPY, y - 0.5)[0], -1.0)
        second = list_coefficients(derivatives, 0.0)
        if self.has_point_mass:
            is_tied = self.mask_point_masses(y)
            second = [np.where(is_tied, *pair) for pair in zip(first, second, strict=True)]
        return first, second

    def _differentiate_forms(
        self, y: np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> list[Array]:
        """By the `first` form, the `second`, the first twice, both, and the second twice."""
        is_tied = self.mask_point_masses(y) | self.is_discrete
        inverse_slope = 1 / np.where(is_tied, 1.0, second)
        parts: list[Array] = [-first, inverse_slope, -np.ones_like(first), 0.0, -(inverse_slope**2)]
        if not (self.is_discrete or self.has_point_mass):
            return parts
        is_lowest, is_highest = self._mask_ends(NUMPY, y)
        lower = np.where(is_lowest, -MAX_SCORE, second)
        upper = np.where(is_highest, MAX_SCORE, first)
        mass = np.where(is_tied, _compute_normal_mass(NUMPY, lower, upper), 1.0)
        scaled_mass = mass * np.sqrt(2 * np.pi)
        by_upper = np.exp(-0.5 * upper**2) / scaled_mass
        by_lower = -np.exp(-0.5 * lower**2) / scaled_mass
        tied_parts = [
            by_upper,
            by_lower,
            -by_upper * (upper + by_upper),
            -by_upper * by_lower,
            -by_lower * (lower + by_lower),
        ]
        return [np.where(is_tied, *pair) for pair in zip(tied_parts, parts, strict=True)]

    def bind_regression(
        self, design: np.ndarray, y: np.ndarray, counts: np.ndarray
    ) -> RegressionDerivatives:
        forms = np.empty((2, len(design) + len(self._knots), len(y)))
        for form, (by_eta, *by_slopes) in zip(forms, self._list_form_coefficients(y), strict=True):
            np.multiply(design, by_eta, out=form[: len(design)])
            for index, entry in enumerate(by_slopes, start=len(design)):
                form[index] = entry
        first, second = forms
        # Unless values are tied, the second form is a function of the slopes alone.
        start = 0 if self.is_discrete or self.has_point_mass else len(design)

        def differentiate_likelihood(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parts = (counts * part for part in self._differentiate_forms(y, *(parameters @ forms)))
            by_first, by_second, first_curvature, cross_curvature, second_curvature = parts
            if start:
                hessian = (first * first_curvature) @ first.T
                hessian[start:, start:] += (second[start:] * second_curvature) @ second[start:].T
            else:
                hessian = (first * first_curvature + second * cross_curvature) @ first.T
                hessian += (first * cross_curvature + second * second_curvature) @ second.T
            return first @ by_first + second @ by_second, hessian

        return differentiate_likelihood

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        first, second = self._list_form_coefficients(y)
        arguments = [get_first(eta), *np.moveaxis(extra, -2, 0)]
        forms: list[Array] = [
            sum(map(np.multiply, each, arguments, strict=True)) for each in (first, second)
        ]
        parts = self._differentiate_forms(y, *forms)
        by_first, by_second, first_curvature, cross_curvature, second_curvature = parts
        gradient = []
        hessian: dict[tuple[int, int], np.ndarray] = {}
        for j, (u, v) in enumerate(zip(first, second, strict=True)):
            gradient.append(by_first * u + by_second * v)
            left = first_curvature * u + cross_curvature * v
            right = cross_curvature * u + second_curvature * v
            hessian |= {(i, j): first[i] * left + second[i] * right for i in range(j + 1)}
        return gradient, hessian
