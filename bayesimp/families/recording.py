"""The distribution of a row's recordings around its true value."""

from typing import Any

import numpy as np
from scipy import stats

from bayesimp.families.base import Derivatives, Family, declare_parameters, get_first
from bayesimp.families.continuous import Gaussian
from bayesimp.families.links import IDENTITY
from bayesimp.families.parameters import Predictor
from bayesimp.numerics.namespace import Array, ArrayNamespace

_DATA = Predictor(IDENTITY, constraint=None)


def _compute_mean_sd(eta: Array, extra: Array) -> Array:
    """The SD of each row's mean recording, shaped like `extra`."""
    return extra * eta[..., 1:2, :]


class NormalRecordings(Gaussian):
    """Independent normal recordings of one value, through their sufficient statistics.

    `y` is their mean, with the SD `scale * sigma`. Their sum of `squares` about it, which has `df`
    degrees of freedom, informs sigma alone. So replicates share one factor and one sigma.
    """

    name = "recording"
    description = "normal measurement error"
    predictors = declare_parameters(mu=Predictor(IDENTITY), scale=_DATA, df=_DATA, squares=_DATA)

    @property
    def regressable_parameters(self) -> tuple[str, ...]:
        return ()

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        precision = 1 / get_first(extra)
        scale, df, squares = (xp.stop_gradient(eta[..., index, :]) for index in (1, 2, 3))
        z = (y - get_first(eta)) / scale
        constant = xp.log(scale * np.sqrt(2 * np.pi))
        return (1 + df) * xp.log(precision) - 0.5 * (z * z + squares) * precision**2 - constant

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        return super().tail_probability(xp, y, eta, _compute_mean_sd(eta, extra), upper)

    def get_scipy_distribution(
        self, eta: np.ndarray, extra: np.ndarray
    ) -> tuple[Any, dict[str, np.ndarray]]:
        return stats.norm, {"loc": get_first(eta), "scale": self.residual_sd(eta, extra)}

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return super().draw_response(rng, eta, _compute_mean_sd(eta, extra))

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        return super().quantile(probability, eta, _compute_mean_sd(eta, extra), upper)

    def compute_mean_of_exp(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return super().compute_mean_of_exp(eta, _compute_mean_sd(eta, extra))

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return get_first(_compute_mean_sd(eta, extra))

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.residual_sd(eta, extra)

    def count_refit_rounds(self, is_truncated: bool) -> int:
        """Every row starts at a proxy, under which the slopes are attenuated."""
        return 8

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        return Family.compute_derivatives(self, y, eta, extra)

    def compute_scoring_derivatives(
        self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray, counts: np.ndarray
    ) -> Derivatives:
        return self.compute_derivatives(y, eta, extra)
