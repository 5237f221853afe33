"""The interface of a family, with the behaviour that most families share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from bayesimp.errors import ModelError
from bayesimp.families.links import LOG, LOGIT, Link
from bayesimp.families.parameters import (
    Constraint,
    ParameterLayout,
    Predictor,
    Ratio,
    RegressionData,
    ResponseSummary,
    SplineLayout,
)
from bayesimp.families.scipy_draws import DRAW_FUNCTIONS
from bayesimp.formula.expression import Expr
from bayesimp.formula.expression_analysis import REAL_LINE, Interval
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace

# The gradient and Hessian of each row's log density, over `eta` and then `extra`.
# The Hessian's keys are (i, j) with i <= j, and an absent entry is zero.
type Derivatives = tuple[list[np.ndarray], dict[tuple[int, int], np.ndarray]]
# The mean of the response by quadrature, given `eta` and `extra`.
type MeanIntegrator = Callable[[np.ndarray, np.ndarray], np.ndarray]


def declare_parameters[T](**parameters: T) -> Mapping[str, T]:
    """A mapping by name, in the order of `eta` or `extra`. A proxy would not pickle."""
    return parameters


class Family(ABC):
    """A distribution for `y` given linear predictors `eta` and auxiliary parameters `extra`.

    Shapes are `y (..., rows)`, `eta (..., predictors, rows)` and `extra (..., auxiliaries, 1)`.
    `eta` stacks the `predictors` on their link scales. `extra` stacks the `auxiliaries`, and then
    any number of repetitions of the `indexed_auxiliaries`.
    """

    name: str
    description: str  # of the regression, for a methods paragraph
    support_description: str
    delta_description = "added"
    coefficient_scale = "log odds"  # of the event that `describe_levels` names

    predictors: Mapping[str, Predictor]
    auxiliaries: Mapping[str, Constraint] = declare_parameters()
    indexed_auxiliaries: Mapping[str, Constraint] = declare_parameters()
    # The auxiliaries that are regressed on the formula's terms, unless the column is an outcome.
    conditional_predictors: tuple[str, ...] = ()

    # Mathematical properties. Code outside this package branches on these alone.
    support: Interval = REAL_LINE
    is_discrete = False
    has_finite_support = False  # y is the index of a level
    is_ordinal = False  # the auxiliary parameters are cutpoints, which replace the intercept
    is_multinomial = False  # each level after the first has a linear predictor
    has_trials = False  # y counts successes, out of the second predictor
    is_mixed_poisson = False  # y counts the events of a Poisson process, given any gamma frailty
    is_time_to_event = False
    is_semiparametric = False  # the baseline is a spline over the sample's follow-up
    is_multimodal = False  # the density can have several modes or sharp edges
    point_masses: tuple[float, ...] = ()  # at ends of the support, beside a continuous density
    is_always_truncated = False  # it is defined only between two bounds
    has_spline = False  # its shape depends on a `SplineLayout`
    has_composite_mean = False  # the mean is not the inverse link of the first predictor
    has_residual_variance = False  # a parameter would absorb a random effect for each row
    is_quadratic = False  # the log density is quadratic in the predictor

    min_step_limit = 1.0  # a Newton step of this length in the predictor needs no damping
    _is_covariate_only = False

    @property
    def link(self) -> Link:
        """The link of the first predictor, which has the formula's terms."""
        return self.predictors["mu"].link

    @property
    def has_point_mass(self) -> bool:
        return bool(self.point_masses)

    @property
    def has_unit_deltas(self) -> bool:
        """Whether a delta shifts the values themselves, and not their odds or their rate."""
        return not self.is_discrete

    @property
    def regressable_parameters(self) -> tuple[str, ...]:
        """The auxiliary parameters that can have a linear predictor."""
        return ()

    def declare_predictor(self, name: str) -> Predictor:
        """The linear predictor of the auxiliary parameter `name`."""
        if self.auxiliaries[name] is Constraint.PROBABILITY:
            return Predictor(LOGIT, Ratio("odds", f"odds ratio of {name}"))
        return Predictor(LOG, Ratio("scale", f"ratio of {name}"))

    def bind_spline(self, layout: SplineLayout | None) -> Family:
        """The family for one column, if it `has_spline`."""
        return self

    def mask_point_masses(self, y: np.ndarray) -> np.ndarray:
        """Which values have a probability, where the others have a density."""
        mask = np.zeros(np.shape(y), bool)
        for point in self.point_masses:
            mask |= y <= point if point == self.support[0] else y >= point
        return mask

    # The distribution

    @abstractmethod
    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        """The log density of each row, in the operations of `xp` alone."""

    @abstractmethod
    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """One response for each row of `eta`."""

    def draw_candidate(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """As `draw_response`, which must keep its random stream to reproduce a saved fit's data."""
        return self.draw_response(rng, eta, extra)

    @abstractmethod
    def quantile(self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """The least y with P(Y <= y) >= `probability`."""

    @abstractmethod
    def cdf(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """P(Y <= y)."""

    def transform_uniform(
        self, uniform: np.ndarray, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """A draw for each `uniform` variate. Unlike `quantile`, it need not be monotone."""
        return self.quantile(uniform, eta, extra)

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        """E[Y]. A family with no closed form may call `integrate_mean`."""
        return self.link.invert(get_first(eta))

    def compute_mean_of_exp(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | None:
        """E[exp(Y)], or None if it has no closed form."""
        return None

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        """Which values lie in the support."""
        return (y > self.support[0]) & (y < self.support[1])

    # From a formula's left side to y

    def build_response_expr(self, left_side: Expr) -> Expr:
        """The transformed response whose density `logp` gives."""
        return left_side

    def get_left_side(self, response_expr: Expr) -> Expr:
        """The formula's left side, given the transformed response."""
        return response_expr

    def format_response_label(self, label: str) -> str:
        """The transformed response as text, given the left side's `label`."""
        return label

    def accepts_values(self, values: np.ndarray) -> np.ndarray:
        """Which `values` of the left side transform into the support."""
        return self.is_in_support(values)

    # Planning

    def check_role(self, column: str, is_outcome: bool) -> None:
        """Raise ModelError if the family cannot model `column` in this role."""
        if is_outcome and self._is_covariate_only:
            raise ModelError(
                f"The {self.name} family is for covariates, and {column!r} is an outcome. "
                "Choose another."
            )

    def check_truncation(self, column: str, truncation: Interval) -> None:  # noqa: B027
        """Raise ModelError if the family cannot be truncated to this interval."""

    def check_sample(self, label: str, y: np.ndarray) -> None:  # noqa: B027
        """Raise DataError if the observed `y` cannot identify the family's parameters."""

    def count_predictors(self, level_count: int) -> int:
        """How many linear predictors share the formula's terms and random effects."""
        return 1

    def build_predictor_prefixes(self, prefix: str, label: str, levels: Sequence[str]) -> list[str]:
        """The prefix of the coefficients' names in each of those predictors."""
        return [prefix]

    @abstractmethod
    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        """Summarise the observed responses, for default priors and initial values."""

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        """Add the further predictors to the default `layout`, and adjust its priors."""
        return layout

    def mask_informative_rows(self, name: str, y: np.ndarray) -> np.ndarray:
        """Which of the responses `y` have a density that depends on the parameter `name`."""
        return np.ones(len(y), bool)

    def get_auxiliary_constraints(self, count: int) -> list[Constraint]:
        """The constraint on each of the `count` entries of `extra`."""
        declared = chain(self.auxiliaries.values(), cycle(self.indexed_auxiliaries.values()))
        return list(islice(declared, count))

    def count_refit_rounds(self, is_truncated: bool) -> int:
        """How often initialisation alternates between imputing and finding the mode.

        A truncated density's curvature changes severalfold as imputations fill in its shape.
        """
        return 6 if is_truncated else 1

    # Reporting

    def describe_levels(self, label: str, levels: Sequence[str]) -> str:
        """The event that the linear predictor makes more likely. Empty if there are no levels."""
        return ""

    def describe_parameter(self, name: str) -> str:
        """What the auxiliary parameter `name` is. Empty where its name says so."""
        return ""

    def convert_ratio(
        self, kind: str | None, coefficients: Mapping[str, np.ndarray]
    ) -> tuple[Ratio, np.ndarray] | None:
        """A ratio of another `kind` than the declared one, and the factor from a slope to its log.

        `coefficients` has the draws of each further predictor's coefficients, on the last axis.
        """
        return None

    def has_single_linear_mean(self, predictor_count: int) -> bool:
        """Whether the first predictor alone locates the response, as least-squares means need."""
        return predictor_count == 1

    # Derivatives for Newton's method

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | float:
        """The scale of the noise, in units of the linear predictor."""
        return 2.0

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        """A finite-difference step for each predictor that is not data, and each auxiliary."""
        return [1e-4 * self.compute_noise_scale(eta, extra), *(1e-4 * np.moveaxis(extra, -2, 0))]

    def get_auxiliary_steps(self, extra: np.ndarray, fraction: float) -> list[np.ndarray]:
        """A `fraction` of each auxiliary parameter's distance from the ends of its range."""
        pairs = zip(np.moveaxis(extra, -2, 0), self.auxiliaries.values(), strict=True)
        return [
            fraction * (value * (1 - value) if constraint is Constraint.PROBABILITY else value)
            for value, constraint in pairs
        ]

    def compute_scoring_derivatives(
        self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray, counts: np.ndarray
    ) -> Derivatives:
        """As `compute_derivatives`. The Hessian need only have the right sum at the mode."""
        return self.compute_derivatives(y, eta, extra)

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        """Differentiate `logp` by central differences. An override is only a fast path."""
        predictor_count = eta.shape[-2]
        arguments = [*np.moveaxis(eta, -2, 0), *np.moveaxis(extra, -2, 0)]
        steps = self.get_difference_steps(eta, extra)
        data_indices = [i for i, each in enumerate(self.predictors.values()) if not each.constraint]
        argument_indices = [i for i in range(len(arguments)) if i not in data_indices]

        def evaluate_perturbed(sign: int, *indices: int) -> np.ndarray:
            values = list(arguments)
            for i in indices:
                values[argument_indices[i]] = arguments[argument_indices[i]] + sign * steps[i]
            auxiliary = values[predictor_count:]
            perturbed_extra = np.stack(auxiliary, -2) if auxiliary else extra
            return self.logp(NUMPY, y, np.stack(values[:predictor_count], -2), perturbed_extra)

        twice_logp = 2 * evaluate_perturbed(0)
        pairs = [(evaluate_perturbed(1, i), evaluate_perturbed(-1, i)) for i in range(len(steps))]
        gradient = [(up - down) / (2 * step) for (up, down), step in zip(pairs, steps, strict=True)]
        differences = [up + down - twice_logp for up, down in pairs]
        hessian = {(i, i): difference / steps[i] ** 2 for i, difference in enumerate(differences)}
        for j in range(len(steps)):
            for i in range(j):
                joint = evaluate_perturbed(1, i, j) + evaluate_perturbed(-1, i, j) - twice_logp
                mixed = joint - differences[i] - differences[j]
                hessian[i, j] = mixed / (2 * steps[i] * steps[j])
        return gradient, hessian


class NumericFamily(Family):
    """A family of numbers, which bounds can truncate."""

    has_residual_variance = True

    @property
    def regressable_parameters(self) -> tuple[str, ...]:
        return () if self.indexed_auxiliaries or self.has_spline else tuple(self.auxiliaries)

    @abstractmethod
    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        """P(Y > y) if `upper`, else P(Y <= y)."""

    @abstractmethod
    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        """With `upper`, `probability` is that of the upper tail, which is precise when tiny."""

    @abstractmethod
    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray: ...

    def cdf(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        minimum = self.support[0]
        lower_tail = self.tail_probability(NUMPY, np.maximum(y, minimum), eta, extra, False)
        return np.where(y < minimum, 0.0, lower_tail)

    def compute_partial_mean(
        self, upper: float, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray | None:
        """E[Y; Y <= `upper`], or None if it has no closed form."""
        return None

    def compute_untruncated_eta(
        self, xp: ArrayNamespace, eta: Array, extra: Array, lower: Array, upper: Array
    ) -> Array:
        """The predictors of the distribution that is then truncated to [lower, upper]."""
        return eta


class ScipyFamily(NumericFamily):
    """A numeric family that SciPy implements."""

    @abstractmethod
    def get_scipy_distribution(
        self, eta: np.ndarray, extra: np.ndarray
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """The matching SciPy distribution and its arguments, for draws and quantiles."""

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        distribution, arguments = self.get_scipy_distribution(eta, extra)
        y = DRAW_FUNCTIONS[distribution.name](rng, get_first(eta).shape, **arguments)
        return self._clip_to_support(y.astype(float))

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        distribution, arguments = self.get_scipy_distribution(eta, extra)
        invert_tail = distribution.isf if upper else distribution.ppf
        return self._clip_to_support(invert_tail(probability, **arguments))

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        distribution, arguments = self.get_scipy_distribution(eta, extra)
        return distribution.std(**arguments)

    def _clip_to_support(self, y: np.ndarray) -> np.ndarray:
        """A value can round to an end of the support, where its density is not finite."""
        if self.is_discrete:
            return y
        return np.clip(y, self.support[0] + 1e-300, self.support[1] - 1e-16)


def get_first(stacked: Array) -> Array:
    """The first entry of `eta` or `extra`."""
    return stacked[..., 0, :]


def flatten_parameters(shape: tuple[int, ...], *stacks: np.ndarray) -> list[np.ndarray]:
    """Broadcast `eta` or `extra` against responses of this `shape`, with one column for each."""
    broadcast = (np.broadcast_to(s, (*shape[:-1], s.shape[-2], shape[-1])) for s in stacks)
    return [np.moveaxis(s, -2, 0).reshape(s.shape[-2], math.prod(shape)) for s in broadcast]
