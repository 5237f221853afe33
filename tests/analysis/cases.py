"""Small fits that the tests of prediction share, and mixtures over their draws."""

from functools import cache

import numpy as np
import pandas as pd
from examples import fit_quickly, make_clinic_data
from monte_carlo import Estimate, assert_agree, get_parameter_draws
from scipy.special import expit

# A prediction for a handful of rows rests on at least this many independent draws.
DRAWS = 4000
MIXED = "score ~ weight + log(creat) + smoker + site + dose + age"


def simulate_chain(rows=1000):
    """z -> x -> y -> a, each with unit noise. `w` follows z and `sick` follows x, unseen by y."""
    rng = np.random.default_rng(1)
    z = rng.normal(size=rows)
    x = z + rng.normal(size=rows)
    y = 1 + 2 * x + rng.normal(size=rows)
    data = pd.DataFrame({"z": z, "x": x, "y": y, "a": y + rng.normal(size=rows)})
    data["w"] = 0.8 * z + 0.6 * rng.normal(size=rows)
    data["g"] = rng.choice(["u", "v"], rows)
    data["sick"] = (rng.random(rows) < expit(x - 0.5 + (data.g == "v"))).astype(int)
    return data.assign(x=data.x.mask(rng.random(rows) < expit(z - 1)))


@cache
def fit_chain(formula="y ~ x + z", auxiliary=None, rows=1000):
    return fit_quickly(formula, simulate_chain(rows), conditionals="linear", auxiliary=auxiliary)


@cache
def fit_clinic(formula=MIXED):
    return fit_quickly(formula, make_clinic_data(300), conditionals="linear")


def get_flat_draws(fit):
    """Every parameter's draws, with the chains joined."""
    return {name: draws.ravel() for name, draws in get_parameter_draws(fit).items()}


def compute_mixture_moments(means, variances=0.0):
    """The mean and SD of distributions, one for each draw."""
    return means.mean(), np.sqrt(means.var() + np.mean(variances))


def update_normal(mean, variance, residual, slope, noise):
    """A normal unknown, after seeing `slope` times it plus noise, `residual` above its forecast."""
    gain = slope * variance / (slope**2 * variance + noise)
    return mean + gain * residual, variance * (1 - gain * slope)


def assert_row(row, mean, sd, draws=DRAWS, kurtosis=3):
    assert_agree(Estimate(row["mean"], sd / np.sqrt(draws)), mean)
    assert_agree(Estimate(row["sd"], sd * np.sqrt((kurtosis - 1) / (4 * draws))), sd)


def assert_sample(sample, mean, sd):
    assert_row({"mean": np.mean(sample), "sd": np.std(sample)}, mean, sd, len(sample))
