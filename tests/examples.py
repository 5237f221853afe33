"""Small tables, quick fits and closed-form answers for tests of the public interface."""

import warnings

import numpy as np
import pandas as pd
from monte_carlo import Estimate, assert_agree, estimate_mean, estimate_sd

import bayesimp as bi

DOSES = ["low", "middle", "high"]


def make_clinic_data(rows=200, missing=0.2):
    """One column of each kind. Those up to `score` have values missing completely at random."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "weight": rng.normal(size=rows),
            "creat": rng.lognormal(0, 0.5, rows),
            "smoker": rng.integers(0, 2, rows).astype(float),
            "site": rng.choice(["east", "north", "west"], rows),
            "dose": pd.Categorical(rng.choice(DOSES, rows), DOSES, ordered=True),
            "score": rng.normal(1, 1, rows),
            "age": rng.normal(size=rows),
            "visits": rng.poisson(2, rows),
            "share": rng.beta(2, 3, rows),
        }
    )
    frame["score"] += frame.weight + 0.5 * frame.age + frame.smoker + (frame.site == "north")
    frame["proxy"] = frame.score + rng.normal(size=rows)
    for name in frame.columns[:6]:
        frame[name] = frame[name].mask(rng.random(rows) < missing)
    return frame


def add_blank_rows(frame, count=3):
    return pd.concat([frame.iloc[:0].reindex(range(count)), frame], ignore_index=True)


def fit_quickly(formula, data, ess=400, sampler="auto", **options):
    """A fit that must converge, and must not warn of anything in arithmetic."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("error", bi.ConvergenceWarning)
        return bi.Model(formula, data, **options).fit(
            seed=1, ess=ess, progress=False, sampler=sampler
        )


def get_summary_draws(fit, names=None):
    """The summary's rows, shaped (rows, chains, draws)."""
    rows = fit.summary().index
    draws = np.array([values.to_numpy() for values in fit.idata.posterior.data_vars.values()])
    return draws if names is None else draws[[rows.get_loc(name) for name in names]]


def get_table_means(table):
    """The means in a table of results, with their Monte Carlo errors."""
    return Estimate(table["mean"].to_numpy(), (table.sd / np.sqrt(table.ess_bulk)).to_numpy())


def solve_least_squares(y, *terms):
    """Posterior means and SDs of an intercept and slopes, with flat priors on them and on sigma."""
    design = np.column_stack([np.ones(len(y)), *terms]).astype(float)
    inverse = np.linalg.pinv(design)
    means = inverse @ np.asarray(y, float)
    variance = np.sum((y - design @ means) ** 2) / (len(y) - design.shape[1] - 3)
    return means, np.sqrt(variance * np.sum(inverse**2, axis=1))


def assert_moments(draws, means, sds):
    assert_agree(estimate_mean(draws), np.asarray(means))
    assert_agree(estimate_sd(draws), np.asarray(sds))


def assert_same_draws(first, second):
    """Two sets of draws have the same means and SDs."""
    assert_agree(estimate_mean(first), estimate_mean(second))
    assert_agree(estimate_sd(first), estimate_sd(second))
