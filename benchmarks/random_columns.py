"""Random covariates of the shapes that `random_problems.py` draws from, with their supports.

Each `draw_*` function takes a linear predictor `eta`, in units of about one residual SD, and draws
its own shape parameters and units.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, softmax


@dataclass(frozen=True)
class Support:
    """A column's possible values: `levels`, or the multiples of `step` within closed limits."""

    lower: float = -np.inf
    upper: float = np.inf
    step: float | None = None
    levels: tuple[str, ...] = ()

    def contains(self, values) -> np.ndarray:
        if self.levels:
            return pd.Series(values).isin(self.levels).to_numpy()
        values = np.asarray(values, dtype=float)
        is_possible = np.isfinite(values) & (values >= self.lower) & (values <= self.upper)
        if self.step is not None:
            is_possible &= np.abs(values - self.step * np.round(values / self.step)) < 1e-8
        return is_possible


POSITIVE = Support(lower=np.finfo(float).tiny)
NON_NEGATIVE = Support(lower=0)
COUNTS = Support(lower=0, step=1)


@dataclass(frozen=True)
class Column:
    """Where `support` has levels, `values` are their indices."""

    values: np.ndarray
    support: Support = Support()


def standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def round_to_precision(values: np.ndarray) -> np.ndarray:
    """Round to the largest power of ten that is at most a fiftieth of the SD."""
    return values.round(int(np.ceil(-np.log10(values.std() / 50))))


def round_to_three_digits(positive_values: np.ndarray) -> np.ndarray:
    factor = 10 ** (2 - np.floor(np.log10(positive_values)))
    return np.round(positive_values * factor) / factor


def draw_units(rng: np.random.Generator) -> tuple[float, float]:
    """The location and scale of a measurement, such as a z-score, a BMI or a blood pressure."""
    scale = 10 ** rng.uniform(-0.5, 1.5)
    return scale * rng.choice([0, rng.uniform(4, 8)], p=[0.35, 0.65]), scale


def draw_measurement(rng: np.random.Generator, values: np.ndarray) -> Column:
    location, scale = draw_units(rng)
    return Column(round_to_precision(location + scale * standardize(values)))


def draw_amount(rng: np.random.Generator, values: np.ndarray) -> Column:
    return Column(round_to_three_digits(10 ** rng.uniform(-0.5, 2) * values), POSITIVE)


def draw_standard_gamma(rng: np.random.Generator, shape: float, size: int) -> np.ndarray:
    return (rng.gamma(shape, size=size) - shape) / np.sqrt(shape)


def draw_standard_t(rng: np.random.Generator, size: int) -> np.ndarray:
    df = rng.uniform(3.5, 6)
    return rng.standard_t(df, size) * np.sqrt((df - 2) / df)


def draw_indicator(rng: np.random.Generator, eta: np.ndarray, probability: float) -> np.ndarray:
    return rng.random(len(eta)) < expit(logit(probability) + eta)


def draw_normal(rng: np.random.Generator, eta: np.ndarray) -> Column:
    return draw_measurement(rng, rng.normal(eta))


def draw_mildly_skewed(rng: np.random.Generator, eta: np.ndarray) -> Column:
    sign = rng.choice([1, -1], p=[0.75, 0.25])
    return draw_measurement(
        rng, eta + sign * draw_standard_gamma(rng, rng.uniform(5, 20), len(eta))
    )


def draw_strongly_skewed(rng: np.random.Generator, eta: np.ndarray) -> Column:
    shape = rng.uniform(1, 2.5)
    if rng.random() < 0.4:
        return draw_measurement(rng, eta + draw_standard_gamma(rng, shape, len(eta)))
    return draw_amount(rng, rng.gamma(shape, np.exp(0.5 * eta) / shape))


def draw_lognormal(rng: np.random.Generator, eta: np.ndarray) -> Column:
    return draw_amount(rng, np.exp(rng.uniform(0.5, 1) * standardize(rng.normal(eta))))


def draw_heavy_tailed(rng: np.random.Generator, eta: np.ndarray) -> Column:
    return draw_measurement(rng, eta + draw_standard_t(rng, len(eta)))


def draw_bimodal(rng: np.random.Generator, eta: np.ndarray) -> Column:
    """`eta` shifts either both modes or the log odds of the upper one."""
    is_additive = rng.random() < 0.5
    is_upper = draw_indicator(rng, 0 * eta if is_additive else 1.7 * eta, rng.uniform(0.25, 0.6))
    component_sd = np.where(is_upper, rng.uniform(0.8, 1.4), 1)
    values = standardize(rng.normal(rng.uniform(3.5, 5.5) * is_upper, component_sd))
    return draw_measurement(rng, values + eta if is_additive else values)


def draw_bounded(rng: np.random.Generator, eta: np.ndarray) -> Column:
    """Nearly uniform, as an age between two criteria of eligibility is."""
    lower, upper = rng.choice([(0, 10), (18, 65), (40, 80), (-1, 1), (0, 24)])
    values = lower + (upper - lower) * ndtr(standardize(rng.normal(eta)))
    return Column(round_to_precision(values), Support(lower, upper))


def draw_proportion(rng: np.random.Generator, eta: np.ndarray) -> Column:
    mean = expit(rng.uniform(-1.5, 1.5) + 0.7 * eta)
    precision = rng.uniform(4, 15)
    return Column(rng.beta(mean * precision, (1 - mean) * precision).round(3), Support(0, 1))


def draw_percentage(rng: np.random.Generator, eta: np.ndarray) -> Column:
    """Whole numbers, of which about 10% to 35% are at the ceiling of 100."""
    latent = 100 + rng.uniform(8, 22) * (standardize(rng.normal(eta)) - rng.uniform(0.4, 1.3))
    return Column(np.clip(latent.round(), 0, 100), Support(0, 100, step=1))


def draw_zero_heavy(rng: np.random.Generator, eta: np.ndarray) -> Column:
    if rng.random() < 0.5:
        amounts = rng.lognormal(0.4 * eta, rng.uniform(0.5, 0.9))
    else:
        amounts = rng.gamma(rng.uniform(1, 3), np.exp(0.4 * eta))
    is_positive = draw_indicator(rng, 1.3 * eta, rng.uniform(0.35, 0.75))
    return Column(is_positive * draw_amount(rng, amounts).values, NON_NEGATIVE)


def draw_heaped(rng: np.random.Generator, eta: np.ndarray) -> Column:
    """Cigarettes a day: zero or a multiple of 5, with a preference for multiples of 10."""
    amounts = rng.gamma(3, rng.uniform(4, 7) * np.exp(0.3 * eta))
    step = np.where(rng.random(len(eta)) < rng.uniform(0, 0.5), 10, 5)
    is_positive = draw_indicator(rng, 1.3 * eta, rng.uniform(0.3, 0.65))
    return Column(is_positive * np.maximum(5, step * np.round(amounts / step)), Support(0, step=5))


def draw_count(rng: np.random.Generator, eta: np.ndarray) -> Column:
    shape = rng.choice([1.5, 4, 1000])
    mean = np.exp(rng.uniform(-0.3, 1.8) + 0.5 * eta)
    return Column(rng.poisson(rng.gamma(shape, mean / shape)).astype(float), COUNTS)


def draw_score(rng: np.random.Generator, eta: np.ndarray) -> Column:
    lower, upper = rng.choice([(0, 3), (1, 5), (1, 7), (0, 10)])
    level_count = upper - lower + 1
    probabilities = 0.3 / level_count + 0.7 * rng.dirichlet(np.full(level_count, 2))
    latent = rng.logistic(1.7 * eta)
    cuts = np.quantile(latent, np.cumsum(probabilities)[:-1])
    return Column(lower + np.searchsorted(cuts, latent).astype(float), Support(lower, upper, 1))


def draw_binary(rng: np.random.Generator, eta: np.ndarray) -> Column:
    support = Support(levels=("no", "yes")) if rng.random() < 0.5 else Support(0, 1, step=1)
    return Column(draw_indicator(rng, 1.5 * eta, rng.uniform(0.2, 0.6)).astype(float), support)


def draw_nominal(rng: np.random.Generator, eta: np.ndarray) -> Column:
    level_count = rng.integers(3, 5)
    slopes = rng.permutation(np.linspace(-1, 1, level_count))
    probabilities = softmax(rng.uniform(-0.4, 0.4, level_count) + np.outer(eta, slopes), axis=1)
    indices = (rng.random((len(eta), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return Column(indices.astype(float), Support(levels=tuple("abcd"[:level_count])))


SHAPES = {
    "normal": draw_normal,
    "mildly_skewed": draw_mildly_skewed,
    "strongly_skewed": draw_strongly_skewed,
    "lognormal": draw_lognormal,
    "heavy_tailed": draw_heavy_tailed,
    "bimodal": draw_bimodal,
    "bounded": draw_bounded,
    "proportion": draw_proportion,
    "percentage": draw_percentage,
    "zero_heavy": draw_zero_heavy,
    "heaped": draw_heaped,
    "count": draw_count,
    "score": draw_score,
    "binary": draw_binary,
    "nominal": draw_nominal,
}


def draw_by_copula(rng: np.random.Generator, shape: str, eta: np.ndarray) -> Column:
    """A column with the marginal distribution of `shape`, and the ranks of a normal about `eta`."""
    marginal = SHAPES[shape](rng, np.zeros(len(eta)))
    values = np.empty(len(eta))
    values[np.argsort(rng.normal(eta))] = np.sort(marginal.values)
    return Column(values, marginal.support)
