"""Random draws from the priors that are restricted, or that tie several parameters together."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, special

from bayesimp.families.priors import (
    GLOBAL_LOG_WEIGHTS,
    GLOBAL_SCALES,
    SMOOTH_DF,
    SMOOTH_SCALE,
    Prior,
)

type PriorSampler = Callable[[np.random.Generator], np.ndarray]

_PROBABILITY_GRID = special.ndtr(np.linspace(-7, 7, 2001))
_PRECISION_GRID = np.exp(np.linspace(-25, 12, 2000))[:, None]


def build_truncated_sampler(prior: Prior, lower: float, upper: float) -> PriorSampler:
    """For `prior` restricted to the interval from `lower` to `upper`."""

    def compute_cdf(value: float) -> float:
        ends = _PROBABILITY_GRID[[0, -1]]
        lowest, highest = prior.quantile(ends)
        if not lowest < value < highest:
            return ends[int(value >= highest)]
        return optimize.brentq(lambda p: prior.quantile(np.asarray(p)) - value, *ends)

    probabilities = compute_cdf(lower), compute_cdf(upper)

    def draw_value(rng: np.random.Generator) -> np.ndarray:
        return np.clip(prior.quantile(np.asarray(rng.uniform(*probabilities))), lower, upper)

    return draw_value


def build_ordered_sampler(priors: Sequence[Prior]) -> PriorSampler:
    """For independent `priors` given that their values increase, by a backward pass on a grid."""
    quantiles = [prior.quantile(_PROBABILITY_GRID) for prior in priors]
    grid = np.unique(quantiles)
    # Each is the joint probability that one value exceeds a grid point and the later ones increase.
    tails = [np.ones(len(grid))]
    for values in reversed(quantiles):
        masses = np.diff(np.interp(grid, values, _PROBABILITY_GRID))
        masses *= (tails[0][:-1] + tails[0][1:]) / 2
        tails.insert(0, np.r_[masses[::-1].cumsum()[::-1], 0.0])

    def draw_values(rng: np.random.Generator) -> np.ndarray:
        values = [grid[0]]
        for tail in tails[:-1]:
            probability = rng.random() * np.interp(values[-1], grid, tail)
            values.append(np.interp(-probability, -tail, grid))
        return np.array(values[1:])

    return draw_values


def build_penalized_sampler(mean: np.ndarray, sd: np.ndarray, matrix: np.ndarray) -> PriorSampler:
    """For independent normals, times the density `smoothness_logp` of `matrix` times them.

    They are multivariate normal given the penalty's precision, which is drawn on a grid.
    """
    left, singular_values, right = np.linalg.svd(matrix * sd, full_matrices=False)
    offsets = left.T @ matrix @ mean
    variances = 1 / (1 + _PRECISION_GRID * singular_values**2)
    log_weights = 0.5 * (np.log(variances) - _PRECISION_GRID * offsets**2 * variances).sum(axis=1)
    log_weights += (SMOOTH_DF + len(matrix)) / 2 * np.log(_PRECISION_GRID[:, 0])
    log_weights -= SMOOTH_DF * SMOOTH_SCALE**2 / 2 * _PRECISION_GRID[:, 0]
    weights = special.softmax(log_weights)

    def draw_values(rng: np.random.Generator) -> np.ndarray:
        index = rng.choice(len(weights), p=weights)
        centres = -_PRECISION_GRID[index] * singular_values * offsets * variances[index]
        penalized = rng.normal(centres, np.sqrt(variances[index]))
        scores = rng.standard_normal(len(mean))
        return mean + sd * (scores + right.T @ (penalized - right @ scores))

    return draw_values


def build_horseshoe_sampler(sd: np.ndarray, units: np.ndarray) -> PriorSampler:
    """For centred normals, times the density `horseshoe_logp` of their values over `units`.

    Given the global scale, each value is a Cauchy draw that its normal density accepts or rejects.
    """
    local_scales = 1 + GLOBAL_SCALES * (np.arange(200) + 0.5) / 200
    log_weights = GLOBAL_LOG_WEIGHTS[:, 0].copy()
    for ratio in units / sd:
        log_weights += np.log(special.erfcx(local_scales * ratio / np.sqrt(2)).mean(axis=1))
    weights = special.softmax(log_weights)

    def draw_values(rng: np.random.Generator) -> np.ndarray:
        global_scale = rng.choice(GLOBAL_SCALES[:, 0], p=weights)
        values = np.empty(len(sd))
        pending = np.arange(len(sd))
        while count := len(pending):
            scales = units[pending] * rng.uniform(1, 1 + global_scale, count)
            values[pending] = scales * rng.standard_cauchy(count)
            pending = pending[rng.exponential(size=count) < (values / sd)[pending] ** 2 / 2]
        return values

    return draw_values
