"""An exposure makes a whole-number outcome a count, and a baseline does not."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from monte_carlo import assert_recovers

import bayesimp as bi


@pytest.fixture
def data(rng):
    frame = pd.DataFrame({"x": rng.normal(size=300), "t": rng.uniform(50, 500, 300)})
    frame["log_t"] = np.log(frame.t)
    frame["events"] = rng.poisson(frame.t * np.exp(-4 + 0.5 * frame.x) * rng.gamma(4, 1 / 4, 300))
    frame["baseline"] = rng.poisson(8, 300)
    frame["mean_baseline"] = frame.baseline + rng.choice([0, 0.5], 300)
    frame["score"] = frame.baseline + rng.integers(0, 5, 300)
    frame.loc[:29, ["events", "score"]] = np.nan
    return frame.assign(cost=frame.events + 0.5, has_event=np.sign(frame.events))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("events ~ x + offset(log(t))", "negativebinomial"),
        ("events ~ x + offset(log(t / 365))", "negativebinomial"),
        ("events ~ x + offset(log_t)", "negativebinomial"),
        ("score ~ x + offset(baseline)", "gaussian"),
        ("score ~ x + offset(mean_baseline)", "gaussian"),
        ("cost ~ x + offset(log(t))", "gaussian"),
        ("log(events + 1) ~ x + offset(log(t))", "gaussian"),
        ("has_event ~ x + offset(log(t))", "bernoulli"),
    ],
)
def test_the_default_family(formula, expected, data):
    (outcome,) = bi.Model(formula, data).plan.outcomes
    assert outcome.response.family == expected


def test_the_default_recovers_a_log_rate_ratio(data):
    fit = fit_quickly("events ~ x + offset(log(t))", data, ess=200)
    assert_recovers(fit, {"Intercept": -4, "x": 0.5}, max_sd=[0.07, 0.07])
