"""Comparisons with a tolerance in Monte Carlo standard errors."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

# A right answer lies further out than this 7 times in a million.
LIMIT = 4.5


class Estimate(NamedTuple):
    value: np.ndarray
    error: np.ndarray = 0.0


def assert_agree(first, second, names=None):
    first, second = (e if isinstance(e, Estimate) else Estimate(e) for e in (first, second))
    errors = np.atleast_1d((first.value - second.value) / np.hypot(first.error, second.error))
    table = pd.DataFrame({"first": first.value, "second": second.value, "errors": errors}, names)
    assert (np.abs(errors) < LIMIT).all(), f"\n{table.to_string(max_rows=60)}"


def compute_ess(draws):
    return array_stats.ess(np.asarray(draws, float), method="mean")


def estimate_mean(draws):
    """From Markov chains shaped (..., chains, draws)."""
    error = draws.std(axis=(-2, -1)) / np.sqrt(compute_ess(draws))
    return Estimate(draws.mean(axis=(-2, -1)), error)


def estimate_sd(draws):
    variance, error = estimate_mean((draws - draws.mean(axis=(-2, -1), keepdims=True)) ** 2)
    return Estimate(np.sqrt(variance), error / (2 * np.sqrt(variance)))


def assert_same_posterior(first, second):
    """Both are draws by parameter name."""
    names = list(first)
    first, second = (np.array([draws[name] for name in names]) for draws in (first, second))
    assert_agree(estimate_mean(first), estimate_mean(second), names)
    assert_agree(estimate_sd(first), estimate_sd(second), names)


def assert_follows(sample, cdf, points):
    """Independent draws against a distribution function."""
    expected = np.clip(cdf(points), 0, 1)
    empirical = (sample[:, None] <= points).mean(axis=0)
    assert_agree(empirical, expect_proportion(expected, len(sample)), points)


def expect_proportion(probability, size):
    """The expected proportion of `size` draws. The last term allows for one rare event."""
    return Estimate(probability, np.sqrt((probability * (1 - probability) + 1 / size) / size))


def get_parameter_draws(fit):
    """The draws of every parameter, the conditionals' too, by name."""
    groups = [fit.idata[name] for name in ("posterior", "conditionals") if name in fit.idata]
    return {name: draws.to_numpy() for group in groups for name, draws in group.data_vars.items()}


def get_imputed_draws(fit, column, m=400):
    """A column of the completed data, with levels as positions, shaped (rows, chains, draws)."""
    values = np.array([to_numeric_codes(frame[column]) for frame in fit.imputations(m)])
    return values.reshape(-1, fit.idata.posterior.sizes["chain"], values.shape[-1]).T


def to_numeric_codes(column):
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.where(column.isna(), np.nan, column.cat.codes)
    return column.to_numpy(float)


def assert_recovers(fit, truth, max_sd=np.inf):
    """The values that made the data are plausible under the posterior, which is not too wide.

    A wider posterior makes any value more plausible, so give `max_sd` unless the test checks the
    SDs in another way. It is one bound, or a list with one for each entry of `truth`: about 1.5
    times the standard error that the design gives, which leaves room for other data and chains.
    """
    draws = get_parameter_draws(fit)
    means, sds = np.array([(draws[name].mean(), draws[name].std()) for name in truth]).T
    assert_agree(Estimate(means, sds), np.array(list(truth.values())), list(truth))
    table = pd.DataFrame({"sd": sds, "max_sd": max_sd}, list(truth))
    assert (table.sd < table.max_sd).all(), f"The posterior is too wide:\n{table}"
