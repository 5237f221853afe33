"""Amounts that are often exactly zero, such as costs, doses and drinks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from bayesimp.families.base import (
    MeanIntegrator,
    NumericFamily,
    declare_parameters,
    get_first,
)
from bayesimp.families.links import (
    LOG,
    LOGIT,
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
from bayesimp.families.slope_priors import replace_slope_priors
from bayesimp.formula.expression import ONE, apply_operation, make_constant
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace, log_sigmoid


class TwoPart(NumericFamily):
    """Zero, with the probability `zero`, or else a generalised gamma amount.

    An amount has the mean `mu`, and is a power of a gamma variable of this `shape`. `sigma` is
    about the SD of its log. It is gamma where the power is 1, and lognormal as the shape grows.
    """

    name = "twopart"
    description = "two-part regression, logistic for zeros and generalised gamma for amounts"
    support_description = "numbers from 0 up"
    predictors = declare_parameters(mu=Predictor(LOG), zero=Predictor(LOGIT))
    auxiliaries = declare_parameters(sigma=Constraint.POSITIVE, shape=Constraint.POSITIVE)
    support = (0, np.inf)
    is_multimodal = True
    point_masses = (0.0,)
    has_composite_mean = True
    _is_covariate_only = True

    def _compute_gamma_parameters(
        self, xp: ArrayNamespace, eta: Array, extra: Array
    ) -> tuple[Array, Array, Array]:
        """The shape, the power, and the log of the factor on the gamma variable's power."""
        shape = extra[..., 1, :]
        power = get_first(extra) * shape / (shape + 1) ** 0.5
        return shape, power, get_first(eta) + (xp.gammaln(shape) - xp.gammaln(shape + power))

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        shape, power, log_factor = self._compute_gamma_parameters(xp, eta, extra)
        log_odds = eta[..., 1, :]
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        log_gamma = xp.where(y > 0, (log_y - log_factor) / power, 0.0)
        amount_logp = (
            shape * log_gamma - xp.exp(log_gamma) - log_y - (xp.gammaln(shape) + xp.log(power))
        )
        return log_sigmoid(xp, -log_odds) + xp.where(y > 0, amount_logp, log_odds)

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        shape, power, log_factor = self._compute_gamma_parameters(xp, eta, extra)
        gamma = xp.exp((xp.log(xp.where(y > 0, y, 1.0)) - log_factor) / power)
        upper_tail = xp.where(y > 0, xp.gammaincc(shape, gamma), 1.0)
        upper_tail = upper_tail * xp.exp(log_sigmoid(xp, -eta[..., 1, :]))
        return upper_tail if upper else 1 - upper_tail

    def _transform_gamma_variate(
        self, gamma: np.ndarray, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        _, power, log_factor = self._compute_gamma_parameters(NUMPY, eta, extra)
        return np.exp(np.clip(log_factor + power * np.log(np.maximum(gamma, 1e-300)), -300, 300))

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        is_zero = rng.logistic(size=get_first(eta).shape) < eta[..., 1, :]
        gamma = rng.standard_gamma(extra[..., 1, :], is_zero.shape)
        return np.where(is_zero, 0.0, self._transform_gamma_variate(gamma, eta, extra))

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        upper_tail = (probability if upper else 1 - probability) / LOGIT.invert(-eta[..., 1, :])
        gamma = special.gammainccinv(extra[..., 1, :], np.clip(upper_tail, 1e-300, 1))
        return np.where(upper_tail < 1, self._transform_gamma_variate(gamma, eta, extra), 0.0)

    def _compute_mean(self, eta: np.ndarray) -> np.ndarray:
        return LOGIT.invert(-eta[..., 1, :]) * LOG.invert(get_first(eta))

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        return self._compute_mean(eta)

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        shape, power, log_factor = self._compute_gamma_parameters(NUMPY, eta, extra)
        log_square = 2 * log_factor + special.gammaln(shape + 2 * power) - special.gammaln(shape)
        return np.sqrt(
            LOGIT.invert(-eta[..., 1, :]) * np.exp(log_square) - self._compute_mean(eta) ** 2
        )

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y < np.inf)

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        amounts = y[y > 0]
        sd = max(float(np.log(amounts).std()), 0.01)
        # Towards a shape of 0 the density has a sharp upper edge, which is slow to sample.
        parameters = (
            AuxiliaryParameter(
                "sigma", sd, Prior.from_arguments("LogNormal", mu=np.log(sd), sigma=1)
            ),
            AuxiliaryParameter(
                "shape", 5, Prior.from_arguments("InverseGamma", alpha=0.75, beta=1.5)
            ),
        )
        return ResponseSummary((float(np.log(amounts.mean())),), sd, parameters)

    def plan_parameters(self, layout: ParameterLayout, data: RegressionData) -> ParameterLayout:
        """The log odds of a zero have the same terms as the amount, centred."""
        log_odds = float(np.log(((data.y == 0).sum() + 0.5) / ((data.y > 0).sum() + 0.5)))
        parameters = replace_slope_priors(layout.parameters, data, data.y > 0)
        zero_terms = [(ONE, len(parameters))]
        prior = Prior.from_arguments("Normal", mu=log_odds, sigma=2.5)
        parameters.append(Parameter(f"{data.prefix}zero[Intercept]", prior, True, log_odds))
        slopes = layout.parameters[data.has_intercept : data.coefficient_count]
        for feature, centre, slope in zip(data.features, data.centres, slopes, strict=True):
            centred = apply_operation("add", feature.expr, make_constant(-centre))
            zero_terms.append((centred, len(parameters)))
            name = f"{data.prefix}zero[{feature.name}]"
            parameters.append(replace(slope.scale_prior(1 / data.effect_scale), name=name))
        return replace(
            layout, parameters=tuple(parameters), further_predictors=(tuple(zero_terms),)
        )

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return get_first(extra)

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        return [1e-3 * get_first(extra), 1e-3, *(1e-3 * np.moveaxis(extra, -2, 0))]
