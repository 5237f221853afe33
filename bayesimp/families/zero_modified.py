"""Zero-inflated and hurdle families: a base family with its own probability of a zero.

`psi` is PyMC's: the probability that a value comes from the base family, which a hurdle truncates
at zero. It is the last auxiliary parameter, so those of the base family keep their indices.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesimp.errors import DataError
from bayesimp.families.base import (
    MeanIntegrator,
    NumericFamily,
    declare_parameters,
    flatten_parameters,
    get_first,
)
from bayesimp.families.counts import Poisson
from bayesimp.families.parameters import (
    AuxiliaryParameter,
    Constraint,
    ParameterLayout,
    Predictor,
    Ratio,
    RegressionData,
    ResponseSummary,
)
from bayesimp.families.priors import Prior
from bayesimp.families.slope_priors import replace_slope_priors
from bayesimp.formula.expression_analysis import Interval
from bayesimp.numerics.collinearity import find_collinear_sets
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace

# Below this log mean, a positive count is 1 to machine precision.
MIN_LOG_MEAN = -40.0
# The range of psi's initial value, which is also the centre of a prior on its log odds.
INITIAL_PSI_RANGE = 0.02, 0.98


class ZeroModifiedFamily(NumericFamily):
    """Above zero, the density is that of `base` times a weight."""

    is_multimodal = True
    has_composite_mean = True
    conditional_predictors = ("psi",)

    _name_prefix: str
    _psi_event: str  # whose probability is psi

    def __init__(self, base: NumericFamily, part: str) -> None:
        """`part` names the values that `base` describes, for the label of its ratios."""
        self.base = base
        self.name = self._name_prefix + base.name
        self.description = f"{self._name_prefix.strip('_').replace('_', '-')} {base.description}"
        self.support = (0, base.support[1])
        self.is_discrete = base.is_discrete
        self.has_trials = base.has_trials
        self.has_residual_variance = base.has_residual_variance
        self.auxiliaries = declare_parameters(**base.auxiliaries, psi=Constraint.PROBABILITY)
        mu = base.predictors["mu"]
        ratio = mu.ratio and Ratio(mu.ratio.kind, f"{mu.ratio.measure} of the {part}")
        self.predictors = declare_parameters(**{**base.predictors, "mu": replace(mu, ratio=ratio)})
        if base.is_discrete:
            self.support_description = base.support_description
            self.delta_description = (
                base.delta_description if base.has_trials else "log ratio of means"
            )
        else:
            self.support_description = "numbers from 0 up"
            self.point_masses = (0.0,)

    def _get_psi(self, extra: Array) -> Array:
        return extra[..., len(self.base.auxiliaries), :]

    def _compute_weight(self, xp: ArrayNamespace, eta: Array, extra: Array) -> Array:
        """The ratio of this density to the base family's, above zero."""
        return self._get_psi(extra)

    def _draw_component(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """A draw from the component that has the probability psi."""
        return self.base.draw_response(rng, eta, extra)

    def _bound_eta(self, xp: ArrayNamespace, eta: Array) -> Array:
        """The predictors at which tails and moments are computed."""
        return eta

    def _compute_base_sf(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        """The base family's P(Y > y), for y from 0 up."""
        if self.is_discrete:
            return self.base.tail_probability(xp, xp.maximum(y, 0.0), eta, extra, True)
        positive = xp.where(y > 0, y, 1.0)
        return xp.where(y > 0, self.base.tail_probability(xp, positive, eta, extra, True), 1.0)

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        eta = self._bound_eta(xp, eta)
        sf = self._compute_weight(xp, eta, extra) * self._compute_base_sf(xp, y, eta, extra)
        sf = xp.where(y < 0, 1.0, sf)
        return sf if upper else 1 - sf

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        eta = self._bound_eta(NUMPY, eta)
        sf = probability if upper else 1 - probability
        base_sf = sf / np.maximum(self._compute_weight(NUMPY, eta, extra), 1e-300)
        is_positive = base_sf < self._compute_base_sf(NUMPY, np.zeros(1), eta, extra)
        y = self.base.quantile(np.clip(base_sf, 1e-250, 1 - 1e-16), eta, extra, upper=True)
        return np.where(is_positive, np.maximum(y, 1) if self.is_discrete else y, 0.0)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        y = self._draw_component(rng, eta, extra)
        return np.where(rng.random(y.shape) < self._get_psi(extra), y, 0.0)

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        eta = self._bound_eta(NUMPY, eta)
        base_mean = self.base.compute_mean(eta, extra, integrate_mean)
        return self._compute_weight(NUMPY, eta, extra) * base_mean

    def compute_partial_mean(
        self, upper: float, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray | None:
        base_mean = self.base.compute_partial_mean(upper, eta, extra)
        return None if base_mean is None else self._compute_weight(NUMPY, eta, extra) * base_mean

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        eta = self._bound_eta(NUMPY, eta)
        weight = self._compute_weight(NUMPY, eta, extra)
        base_mean = self.base.compute_mean(eta, extra, _reject_integration)
        base_variance = self.base.residual_sd(eta, extra) ** 2
        return np.sqrt(np.maximum(weight * (base_variance + (1 - weight) * base_mean**2), 0))

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        return (y == 0) | self.base.is_in_support(y)

    def check_truncation(self, column: str, truncation: Interval) -> None:
        self.base.check_truncation(column, truncation)

    def check_sample(self, label: str, y: np.ndarray) -> None:
        if y.min() > 0:
            raise DataError(
                f"{label!r} is never 0, so {self.name} cannot estimate psi. "
                f"Choose {self.base.name}."
            )
        if self.is_discrete and y.max() < 2:
            raise DataError(
                f"{label!r} is never above 1, so {self.name} cannot tell psi from the mean count. "
                "Choose bernoulli."
            )
        if not self.is_discrete and len(np.unique(y)) < 3:
            raise DataError(
                f"{label!r} has one value above 0, so {self.name} cannot estimate the scale of "
                "the amounts. Choose bernoulli."
            )

    def _summarize_component(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        """A zero-truncated Poisson variable with the mean m has a rate near m - 1 / m."""
        positive = y[y > 0]
        if self.is_discrete and not self.has_trials:
            positive = positive * (1 - positive.mean() ** -2)
        return self.base.summarize_response(positive, labels)

    def _estimate_psi(self, y: np.ndarray) -> float:
        return float((y > 0).mean())

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        summary = self._summarize_component(y, labels)
        initial_value = float(np.clip(self._estimate_psi(y), *INITIAL_PSI_RANGE))
        prior = Prior.from_arguments("Beta", alpha=1, beta=1)
        psi = AuxiliaryParameter("psi", initial_value, prior)
        return replace(summary, auxiliary_parameters=(*summary.auxiliary_parameters, psi))

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        return self.base.plan_parameters(layout, data)

    def describe_parameter(self, name: str) -> str:
        return f"the probability of {self._psi_event}" if name == "psi" else ""

    def declare_predictor(self, name: str) -> Predictor:
        predictor = super().declare_predictor(name)
        if name != "psi":
            return predictor
        return replace(predictor, ratio=Ratio("odds", f"odds ratio of {self._psi_event}"))

    def has_single_linear_mean(self, predictor_count: int) -> bool:
        return False

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | float:
        return self.base.compute_noise_scale(eta, extra)

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        steps = [1e-3 * self.compute_noise_scale(eta, extra)]
        return [*steps, *self.get_auxiliary_steps(extra, 1e-3)]


def _reject_integration(eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
    raise TypeError("The base family of a ZeroModifiedFamily needs a mean in closed form.")


class ZeroInflated(ZeroModifiedFamily):
    """A count from `base` with the probability psi, and otherwise a structural zero."""

    _name_prefix = "zero_inflated_"
    _psi_event = "not being a structural zero"

    def __init__(self, base: NumericFamily) -> None:
        super().__init__(base, "count part")

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        psi = self._get_psi(extra)
        base_logp = self.base.logp(xp, y, eta, extra)
        weight = xp.where(y > 0, psi, (1 - psi) + psi * xp.exp(base_logp))
        return xp.log(weight) + xp.where(y > 0, base_logp, 0.0)

    def _estimate_psi(self, y: np.ndarray) -> float:
        """By the method of moments. A value near 1 would centre a prior on a boundary."""
        positive_mean = y[y > 0].mean()
        base_mean = positive_mean if self.has_trials else positive_mean - 1 / positive_mean
        return min(float(y.mean() / base_mean), 0.9)


class Hurdle(ZeroModifiedFamily):
    """A positive amount from the continuous family `base` with the probability psi, or else 0."""

    _name_prefix = "hurdle_"
    _psi_event = "a non-zero"

    def __init__(self, base: NumericFamily, part: str = "positive amounts") -> None:
        super().__init__(base, part)

    def _compute_positive_logp(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array
    ) -> Array:
        """The log density given that `y` is above 0."""
        return self.base.logp(xp, y, eta, extra)

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        psi = self._get_psi(extra)
        # At a zero, a mean that overflows must not reach the gradient.
        eta = xp.where(y > 0, get_first(eta), 0.0)[..., None, :]
        positive_logp = self._compute_positive_logp(xp, xp.where(y > 0, y, 1.0), eta, extra)
        return xp.log(xp.where(y > 0, psi, 1 - psi)) + xp.where(y > 0, positive_logp, 0.0)

    def mask_informative_rows(self, name: str, y: np.ndarray) -> np.ndarray:
        return (y > 0) | (name == "psi")

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        is_positive = self.mask_informative_rows("mu", data.y)
        collinear_sets = find_collinear_sets(
            data.observed[is_positive], data.filled[is_positive], data.has_intercept
        )
        is_checked = data.is_outcome and not data.has_shrinkage
        if is_checked and (members := next(collinear_sets, None)):
            raise DataError(
                f"In {data.formula!r}, the term {data.features[members[-1]].name} is constant "
                f"or collinear where {data.label} is above 0, so its effect on those values cannot "
                "be estimated. Remove the term or merge levels."
            )
        parameters = replace_slope_priors(layout.parameters, data, is_positive)
        return replace(layout, parameters=tuple(parameters))


class CountHurdle(Hurdle):
    """A hurdle whose positive part is the count family `base`, truncated at zero."""

    base: Poisson

    def __init__(self, base: Poisson) -> None:
        super().__init__(base, "count part")

    def _bound_eta(self, xp: ArrayNamespace, eta: Array) -> Array:
        return xp.maximum(get_first(eta), MIN_LOG_MEAN)[..., None, :]

    def _compute_positive_mass(self, xp: ArrayNamespace, eta: Array, extra: Array) -> Array:
        return -xp.expm1(self.base.compute_zero_logp(xp, eta, extra))

    def _compute_positive_logp(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array
    ) -> Array:
        log_mass = xp.log(self._compute_positive_mass(xp, self._bound_eta(xp, eta), extra))
        log_mass = xp.where(get_first(eta) < MIN_LOG_MEAN, get_first(eta), log_mass)
        return self.base.logp(xp, y, eta, extra) - log_mass

    def _compute_weight(self, xp: ArrayNamespace, eta: Array, extra: Array) -> Array:
        return self._get_psi(extra) / self._compute_positive_mass(xp, eta, extra)

    def _draw_component(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        """Each zero is replaced by inversion, which is slower than a draw."""
        y = self.base.draw_response(rng, eta, extra)
        zeros = np.flatnonzero(y == 0)
        eta, extra = (part[:, zeros] for part in flatten_parameters(y.shape, eta, extra))
        eta = self._bound_eta(NUMPY, eta)
        sf = (1 - rng.random(len(zeros))) * self._compute_positive_mass(NUMPY, eta, extra)
        y.flat[zeros] = np.maximum(self.base.quantile(sf, eta, extra, upper=True), 1)
        return y
