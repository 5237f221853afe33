"""Families under another link than their default one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesimp.errors import DataError
from bayesimp.families.base import (
    Derivatives,
    Family,
    MeanIntegrator,
    NumericFamily,
    declare_parameters,
    get_first,
)
from bayesimp.families.binomial import Binomial
from bayesimp.families.categorical import Bernoulli, Ordinal
from bayesimp.families.continuous import Beta, Gaussian, StudentT
from bayesimp.families.links import LOG
from bayesimp.families.parameters import Predictor, Ratio, ResponseSummary
from bayesimp.families.probability_links import PROBABILITY_LINKS
from bayesimp.families.zero_modified import ZeroInflated
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace

# The square of a mean overflows at twice this.
MAX_LOG_MEAN = 170.0


class LinkedBernoulli(Bernoulli):
    def __init__(self, link_name: str) -> None:
        self._link = PROBABILITY_LINKS[link_name]
        self.description = self._link.regression_name
        self.coefficient_scale = self._link.scale_name
        self.predictors = declare_parameters(mu=Predictor(self._link.link, self._link.ratio))

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        return xp.where(y > 0, *self._link.compute_log_tails(xp, get_first(eta)))

    def cumulative_probabilities(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return np.exp(self._link.compute_log_tails(NUMPY, eta)[1])

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        probability = np.asarray((y.sum() + 0.5) / (len(y) + 1))
        return ResponseSummary((float(self.link.apply(probability)),), self._link.effect_scale)

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> float:
        return 2 * self._link.effect_scale

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        return self._link.compute_binomial_derivatives(y, 1 - y, get_first(eta))


class LinkedOrdinal(Ordinal):
    """link P(y <= k) = cut_k - eta."""

    def __init__(self, link_name: str) -> None:
        self._link = PROBABILITY_LINKS[link_name]
        self.description = f"ordinal {self._link.regression_name}"
        self.coefficient_scale = f"latent {link_name} score"
        link = replace(self._link.link, name=f"cumulative {link_name}")
        self.predictors = declare_parameters(mu=Predictor(link))

    def _compute_log_mass(self, xp: ArrayNamespace, lower: Array, upper: Array) -> Array:
        """log(F(upper) - F(lower)), from the smaller tail."""
        lower_cdf, lower_sf = self._link.compute_log_tails(xp, lower)
        upper_cdf, upper_sf = self._link.compute_log_tails(xp, upper)
        larger = xp.where(lower > 0, lower_sf, upper_cdf)
        difference = larger - xp.where(lower > 0, upper_sf, lower_cdf)
        return larger + xp.log(-xp.expm1(-xp.maximum(difference, 1e-300)))

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        below, above = self._get_adjacent_cutpoints(xp, y, extra)
        return self._compute_log_mass(xp, below - get_first(eta), above - get_first(eta))

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        return replace(super().summarize_response(y, labels), effect_scale=self._link.effect_scale)

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> float:
        return 2 * self._link.effect_scale

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        lower, upper = (
            cut - get_first(eta) for cut in self._get_adjacent_cutpoints(NUMPY, y, extra)
        )
        log_mass = self._compute_log_mass(NUMPY, lower, upper)
        lower_density, lower_score = self._link.compute_log_density(lower)
        upper_density, upper_score = self._link.compute_log_density(upper)
        lower_gradient = -np.exp(lower_density - log_mass) * (y > 0)
        upper_gradient = np.exp(upper_density - log_mass) * (y < extra.shape[-2])
        lower_curvature = lower_gradient * (lower_score - lower_gradient)
        upper_curvature = upper_gradient * (upper_score - upper_gradient)
        mixed = -lower_gradient * upper_gradient
        gradient = [-lower_gradient - upper_gradient]
        hessian = {(0, 0): np.minimum(lower_curvature + 2 * mixed + upper_curvature, 0)}
        for k in range(1, extra.shape[-2] + 1):
            is_upper = y == k - 1
            is_lower = y == k
            gradient.append(is_upper * upper_gradient + is_lower * lower_gradient)
            hessian[k, k] = is_upper * upper_curvature + is_lower * lower_curvature
            hessian[0, k] = -hessian[k, k] - (is_upper | is_lower) * mixed
            if k > 1:
                hessian[k - 1, k] = is_upper * mixed
        return gradient, hessian


class LinkedBeta(Beta):
    def __init__(self, link_name: str) -> None:
        self._link = PROBABILITY_LINKS[link_name]
        self.description = f"{Beta.description} with a {link_name} link"
        self.predictors = declare_parameters(mu=Predictor(self._link.link))

    def _compute_shape_parameters(
        self, xp: ArrayNamespace, eta: Array, extra: Array
    ) -> tuple[Array, Array]:
        a, b = (
            get_first(extra) * xp.exp(xp.maximum(log_tail, -300.0))
            for log_tail in self._link.compute_log_tails(xp, get_first(eta))
        )
        return a, b

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self._link.effect_scale * super().compute_noise_scale(eta, extra)


def _exponentiate_eta(xp: ArrayNamespace, eta: Array) -> Array:
    return xp.exp(xp.where(eta < MAX_LOG_MEAN, eta, MAX_LOG_MEAN))


class LogMeanFamily(NumericFamily):
    """The symmetric family `base`, with a mean that is the exponential of the predictor."""

    predictors = declare_parameters(mu=Predictor(LOG, Ratio("mean", "ratio of means")))

    def __init__(self, base: NumericFamily) -> None:
        self.base = base
        self.name = base.name
        self.description = f"regression with a log link and {base.name} errors"
        self.support_description = base.support_description
        self.auxiliaries = base.auxiliaries

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        return self.base.logp(xp, y, _exponentiate_eta(xp, eta), extra)

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        return self.base.tail_probability(xp, y, _exponentiate_eta(xp, eta), extra, upper)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return self.base.draw_response(rng, _exponentiate_eta(NUMPY, eta), extra)

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        return self.base.quantile(probability, _exponentiate_eta(NUMPY, eta), extra, upper)

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        return np.exp(get_first(eta))

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.base.residual_sd(_exponentiate_eta(NUMPY, eta), extra)

    def check_sample(self, label: str, y: np.ndarray) -> None:
        if y.mean() <= 0:
            raise DataError(
                f"link='log' needs a positive mean, and that of {label!r} is {y.mean():.3g}. "
                "Remove link."
            )

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        auxiliary = self.base.summarize_response(y, labels).auxiliary_parameters
        return ResponseSummary((float(np.log(y.mean())),), 1.0, auxiliary)

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return 1 / np.hypot(0.5, _exponentiate_eta(NUMPY, get_first(eta)) / get_first(extra))


def _build_variants(family_class: Any, *link_names: str) -> dict[str, Family]:
    return {name: family_class(name) for name in link_names}


# By the family's name, and then by the name of each link other than its default.
LINKED_FAMILIES: Mapping[str, Mapping[str, Family]] = {
    Bernoulli.name: _build_variants(LinkedBernoulli, "probit", "cloglog", "log"),
    Binomial.name: _build_variants(Binomial, "probit", "cloglog", "log"),
    "zero_inflated_binomial": _build_variants(
        lambda name: ZeroInflated(Binomial(name)), "probit", "cloglog", "log"
    ),
    Ordinal.name: _build_variants(LinkedOrdinal, "probit", "cloglog"),
    Beta.name: _build_variants(LinkedBeta, "probit", "cloglog"),
    Gaussian.name: {"log": LogMeanFamily(Gaussian())},
    StudentT.name: {"log": LogMeanFamily(StudentT())},
}


def get_link_variants(family: Family) -> dict[str, Family]:
    """`family` under each link that it takes, by the link's name. The default is first."""
    return {family.link.name.removeprefix("cumulative "): family} | dict(
        LINKED_FAMILIES.get(family.name, {})
    )
