"""Links for a probability. The inverse of each is the distribution function of a latent error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesimp.families.base import Derivatives
from bayesimp.families.links import LOGIT, Link
from bayesimp.families.parameters import Ratio
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace, log_sigmoid

# From here on, an asymptotic series replaces erfc, which underflows at a score of 38.
MAX_ERFC_SCORE = 30.0
# Outside this range of the log hazard, 1 - exp(-hazard) is the hazard, or 1.
MIN_LOG_HAZARD = -40.0
MAX_LOG_HAZARD = 200.0
# The log link holds up to this probability. Above it, the complement decays exponentially with a
# continuous derivative, so that every value of an imputed covariate gives a probability.
MAX_LOG_LINK_PROBABILITY = 0.95
_MAX_LOG_PROBABILITY = float(np.log(MAX_LOG_LINK_PROBABILITY))
_MIN_LOG_COMPLEMENT = float(np.log1p(-MAX_LOG_LINK_PROBABILITY))
_DECAY_RATE = MAX_LOG_LINK_PROBABILITY / (1 - MAX_LOG_LINK_PROBABILITY)
_LOG_SQRT_2PI = float(np.log(2 * np.pi) / 2)


@dataclass(frozen=True)
class ProbabilityLink:
    """A `link` with inverse F, and what a likelihood needs of F.

    Attributes
    ----------
    compute_log_tails
        log F and log(1 - F), in the operations of `xp`.
    compute_log_density
        log F' and its derivative, in NumPy.
    ratio
        What the exponential of a slope is, if anything.
    regression_name
        For a methods paragraph.
    scale_name
        What the linear predictor is of an event.
    effect_scale
        The coefficient that is comparable to a log odds ratio of 1.
    """

    link: Link
    compute_log_tails: Callable[[ArrayNamespace, Array], tuple[Array, Array]]
    compute_log_density: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    ratio: Ratio | None
    regression_name: str
    scale_name: str
    effect_scale: float = 1.0

    def compute_binomial_derivatives(
        self, successes: np.ndarray, failures: np.ndarray, eta: np.ndarray
    ) -> Derivatives:
        """The derivatives of `successes` log F + `failures` log(1 - F) in `eta`."""
        log_density, score = self.compute_log_density(eta)
        rise, fall = (np.exp(log_density - tail) for tail in self.compute_log_tails(NUMPY, eta))
        gradient = successes * rise - failures * fall
        hessian = successes * rise * (score - rise) - failures * fall * (score + fall)
        return [gradient], {(0, 0): np.minimum(hessian, 0)}


def _compute_logit_tails(xp: ArrayNamespace, eta: Array) -> tuple[Array, Array]:
    log_success = log_sigmoid(xp, eta)
    return log_success, log_success - eta


def _compute_logit_density(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return 2 * log_sigmoid(NUMPY, eta) - eta, -np.tanh(eta / 2)


def _compute_probit_tails(xp: ArrayNamespace, eta: Array) -> tuple[Array, Array]:
    is_negative = eta < 0
    score = xp.where(is_negative, -eta, eta)
    is_moderate = score < MAX_ERFC_SCORE
    moderate_tail = xp.erfc(xp.where(is_moderate, score, MAX_ERFC_SCORE) * 0.5**0.5) / 2
    extreme = xp.where(is_moderate, MAX_ERFC_SCORE, score)
    reciprocal = 1 / (extreme * extreme)
    series = 1 - reciprocal * (1 - reciprocal * (3 - 15 * reciprocal))
    log_smaller = xp.log(xp.where(is_moderate, moderate_tail, series / extreme)) - xp.where(
        is_moderate, 0.0, extreme * extreme / 2 + _LOG_SQRT_2PI
    )
    log_larger = xp.log1p(-moderate_tail)
    return (
        xp.where(is_negative, log_smaller, log_larger),
        xp.where(is_negative, log_larger, log_smaller),
    )


def _compute_probit_density(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -eta * eta / 2 - _LOG_SQRT_2PI, -eta


def _compute_cloglog_tails(xp: ArrayNamespace, eta: Array) -> tuple[Array, Array]:
    hazard = xp.exp(xp.where(eta < MAX_LOG_HAZARD, eta, MAX_LOG_HAZARD))
    is_tiny = eta < MIN_LOG_HAZARD
    return xp.where(is_tiny, eta, xp.log(-xp.expm1(-xp.where(is_tiny, 1.0, hazard)))), -hazard


def _compute_cloglog_density(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_hazard = np.minimum(eta, MAX_LOG_HAZARD)
    hazard = np.exp(log_hazard)
    return log_hazard - hazard, 1 - hazard


def _apply_cloglog(probability: np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-probability))


def _invert_cloglog(eta: np.ndarray) -> np.ndarray:
    return -np.expm1(-np.exp(np.minimum(eta, MAX_LOG_HAZARD)))


def _compute_log_link_tails(xp: ArrayNamespace, eta: Array) -> tuple[Array, Array]:
    is_exact = eta < _MAX_LOG_PROBABILITY
    log_complement = _MIN_LOG_COMPLEMENT - _DECAY_RATE * (eta - _MAX_LOG_PROBABILITY)
    direct = xp.where(is_exact, eta, log_complement)
    other = xp.log1p(-xp.exp(direct))
    return xp.where(is_exact, direct, other), xp.where(is_exact, other, direct)


def _compute_log_link_density(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    score = np.where(eta < _MAX_LOG_PROBABILITY, 1.0, -_DECAY_RATE)
    return _MAX_LOG_PROBABILITY + score * (eta - _MAX_LOG_PROBABILITY), score


def _apply_log_link(probability: np.ndarray) -> np.ndarray:
    excess = (_MIN_LOG_COMPLEMENT - np.log1p(-probability)) / _DECAY_RATE
    return np.where(excess < 0, np.log(probability), _MAX_LOG_PROBABILITY + excess)


def _invert_log_link(eta: np.ndarray) -> np.ndarray:
    return np.exp(_compute_log_link_tails(NUMPY, eta)[0])


PROBABILITY_LINKS = {
    each.link.name: each
    for each in (
        ProbabilityLink(
            LOGIT,
            _compute_logit_tails,
            _compute_logit_density,
            Ratio("odds", "odds ratio"),
            "logistic regression",
            "log odds",
        ),
        ProbabilityLink(
            Link("probit", special.ndtri, special.ndtr),
            _compute_probit_tails,
            _compute_probit_density,
            None,
            "probit regression",
            "probit",
            effect_scale=0.6,
        ),
        ProbabilityLink(
            Link("cloglog", _apply_cloglog, _invert_cloglog),
            _compute_cloglog_tails,
            _compute_cloglog_density,
            Ratio("hazard", "hazard ratio"),
            "complementary log-log regression",
            "complementary log-log",
        ),
        ProbabilityLink(
            Link("log", _apply_log_link, _invert_log_link),
            _compute_log_link_tails,
            _compute_log_link_density,
            Ratio("risk", "risk ratio"),
            "log-binomial regression",
            "log risk",
        ),
    )
}
