"""Tables built to have exact answers, and a slow reference, for the tests of this directory."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from examples import fit_quickly
from monte_carlo import to_numeric_codes
from scipy import stats

ACTIVE = {"arm": "active"}
CONTROL = {"arm": "control"}
EFFECT = "arm[active]"


def make_normal_scores(size):
    """Normal quantiles with a mean of exactly 0 and an SD of exactly 1."""
    return stats.zscore(stats.norm.ppf((np.arange(size) + 0.5) / size))


def make_crossed_scores(first, second):
    """Two columns of scores, exactly independent of each other."""
    return np.repeat(make_normal_scores(first), second), np.tile(make_normal_scores(second), first)


def make_missing_values(size):
    return np.full(size, np.nan)


def two_arms():
    """200 in each arm, with y missing for 20 control and 60 active rows. The effect is 1."""
    arm = pd.Categorical.from_codes(np.repeat([0, 1], 200), ["control", "active"])
    y = np.r_[
        make_normal_scores(180),
        make_missing_values(20),
        1 + make_normal_scores(140),
        make_missing_values(60),
    ]
    return pd.DataFrame({"y": y, "arm": arm, "site": np.tile(list("abcd"), 100)})


@cache
def two_arms_fit():
    return fit_quickly("y ~ arm", two_arms(), ess=2000)


def count_stored_draws(fit):
    return fit.idata.posterior.sizes["chain"] * fit.idata.posterior.sizes["draw"]


def get_completed_column(fit, column, m=40):
    """A column of the completed data, with levels as positions, shaped (data sets, rows)."""
    return np.array([to_numeric_codes(frame[column]) for frame in fit.imputations(m)])


def assert_within_three_errors(estimate, expected):
    """Within three Monte Carlo standard errors."""
    errors = (estimate.value - expected) / estimate.error
    assert (np.abs(errors) < 3).all(), f"{estimate.value} is {errors} errors from {expected}"


def compute_moments(log_density, initial_draws, points=3):
    """Means and SDs by Gauss-Hermite quadrature, for one density or a batch of them.

    `log_density` takes one array for each parameter, shaped (..., nodes). `initial_draws`, shaped
    (parameters, ...), only give the start: Newton steps then centre and scale the nodes.
    """
    initial_draws, size = initial_draws.reshape(len(initial_draws), -1), len(initial_draws)
    points_1d, weights_1d = np.polynomial.hermite_e.hermegauss(points)
    nodes = np.array(list(product(points_1d, repeat=size))).T
    weights = np.prod(list(product(weights_1d / weights_1d.sum(), repeat=size)), axis=1)
    centre = initial_draws.mean(axis=1)[:, None]
    root = np.linalg.cholesky(np.atleast_2d(np.cov(initial_draws)))
    for _ in range(4):
        values = centre + root @ nodes
        logp = log_density(*np.moveaxis(values, -2, 0))
        logp -= (logp @ weights)[..., None]
        weighted = nodes * (weights * logp)[..., None, :]
        variance = np.linalg.inv(-weighted @ nodes.T)
        centre = centre + root @ variance @ weighted.sum(axis=-1, keepdims=True)
        root = root @ np.linalg.cholesky(variance)
    masses = (weights * np.exp(logp + (nodes**2).sum(axis=0) / 2))[..., None, :]
    masses /= masses.sum(axis=-1, keepdims=True)
    means = (masses * values).sum(axis=-1)
    return means, np.sqrt((masses * (values - means[..., None]) ** 2).sum(axis=-1))
