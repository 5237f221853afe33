"""Any numeric family, restricted to an interval."""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr

from bayesimp.families.base import Family, NumericFamily, flatten_parameters, get_first
from bayesimp.families.parameters import ResponseSummary
from bayesimp.numerics.namespace import HUGE, NUMPY, Array, ArrayNamespace


class TruncatedFamily(Family):
    """`base` on [lower, upper]. One end is finite."""

    def __init__(self, base: Family, lower: Array, upper: Array) -> None:
        assert isinstance(base, NumericFamily)
        self.base = base
        self.predictors = base.predictors
        self.is_discrete = base.is_discrete
        self.min_step_limit = base.min_step_limit
        self.lower = lower
        self.upper = upper
        # P(Y >= lower) is the tail beyond this point.
        self.exclusive_lower = lower - 1 if base.is_discrete else lower

    @staticmethod
    def from_interval(base: Family, interval: tuple[float, float]) -> Family:
        """`base` itself, unless an end of the interval is finite."""
        return TruncatedFamily(base, *interval) if np.isfinite(interval).any() else base

    def _compute_base_eta(self, xp: ArrayNamespace, eta: Array, extra: Array) -> Array:
        return self.base.compute_untruncated_eta(xp, eta, extra, self.lower, self.upper)

    def _compute_interval_masses(
        self, xp: ArrayNamespace, eta: Array, extra: Array
    ) -> tuple[Array, Array, Array]:
        """P(below the interval), P(from its start on), and P(inside), 0 if lost in rounding."""

        def compute_tails(end: Array, other: Array, infinite_cdf: float) -> list[Array]:
            is_finite = abs(end) < np.inf
            point = xp.where(is_finite, end, other)
            lower_tail, upper_tail = (
                self.base.tail_probability(xp, point, eta, extra, upper) for upper in (False, True)
            )
            return [
                xp.where(is_finite, lower_tail, infinite_cdf),
                xp.where(is_finite, upper_tail, 1 - infinite_cdf),
            ]

        start_cdf, start_sf = compute_tails(self.exclusive_lower, self.upper, 0.0)
        end_cdf, end_sf = compute_tails(self.upper, self.exclusive_lower, 1.0)
        # The smaller tail has the higher relative precision.
        uses_upper_tail = start_sf < 0.5
        mass = xp.where(uses_upper_tail, start_sf - end_sf, end_cdf - start_cdf)
        smaller_tail = xp.where(uses_upper_tail, start_sf, end_cdf)
        return start_cdf, start_sf, xp.where(mass > 1e-11 * smaller_tail + 1e-300, mass, 0.0)

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        eta = self._compute_base_eta(xp, eta, extra)
        mass = self._compute_interval_masses(xp, eta, extra)[2]
        logp = self.base.logp(xp, y, eta, extra) - xp.log(xp.where(mass > 0, mass, 1.0))
        return xp.where(mass > 0, logp, -HUGE)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        is_traced = not isinstance(eta, np.ndarray)
        if self.base.is_always_truncated or self.base.is_quadratic or is_traced:
            # The normal quantile is cheap, and rejection cannot be traced.
            probability = rng.random(get_first(eta).shape)
            if not is_traced:
                # Candidates that share a predictor share its tail probabilities.
                eta = eta[tuple(slice(None if stride else 1) for stride in eta.strides)]
            return self.quantile(probability, eta, extra)
        y = self.base.draw_response(rng, eta, extra)
        outside = np.flatnonzero((y < self.lower) | (y > self.upper))
        eta, extra = (part[:, outside] for part in flatten_parameters(y.shape, eta, extra))
        y.flat[outside] = self.quantile(rng.random(len(outside)), eta, extra)
        return y

    def quantile(self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        eta = self._compute_base_eta(NUMPY, eta, extra)
        start_cdf, start_sf, mass = self._compute_interval_masses(NUMPY, eta, extra)
        y = self.base.quantile(start_cdf + probability * mass, eta, extra)
        # A discrete quantile is a search, and so is worth skipping.
        if not self.is_discrete or np.any(start_sf < 0.5):
            from_above = self.base.quantile(start_sf - probability * mass, eta, extra, upper=True)
            y = np.where(start_sf < 0.5, from_above, y)
        # If the mass underflows, the value lies at the nearer end.
        y = np.where(
            np.isfinite(y) & (mass > 0), y, np.where(start_sf < 0.5, self.lower, self.upper)
        )
        if self.is_discrete:
            return np.clip(y, self.lower, self.upper)
        return np.clip(y, np.nextafter(self.lower, np.inf), np.nextafter(self.upper, -np.inf))

    def compute_exact_mean(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | None:
        """The mean in closed form, if `base` has one and only the upper end is finite."""
        if np.isfinite(self.lower):
            return None
        partial_mean = self.base.compute_partial_mean(self.upper, eta, extra)
        if partial_mean is None:
            return None
        mass = self.base.cdf(np.asarray(self.upper), eta, extra)
        return partial_mean / mass if (mass > 1e-9).all() else None

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """By Gaussian quadrature over the quantiles."""
        scores, weights = hermegauss(12)
        values = np.array([self.quantile(ndtr(score), eta, extra) for score in scores])
        deviations = values - np.average(values, 0, weights)
        return np.sqrt(np.average(deviations**2, 0, weights))

    def cdf(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        eta = self._compute_base_eta(NUMPY, eta, extra)
        start_cdf, start_sf, mass = self._compute_interval_masses(NUMPY, eta, extra)
        point = np.maximum(y, self.lower)
        lower_tail, upper_tail = (
            self.base.tail_probability(NUMPY, point, eta, extra, upper) for upper in (False, True)
        )
        inside = np.where(start_sf < 0.5, start_sf - upper_tail, lower_tail - start_cdf) * (
            y >= self.lower
        )
        return np.clip(inside / np.maximum(mass, 1e-300), 0, 1)

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        """The support before truncation."""
        return self.base.is_in_support(y)

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        return self.base.get_difference_steps(eta, extra)

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        return self.base.summarize_response(y, labels)

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | float:
        return self.base.compute_noise_scale(eta, extra)
