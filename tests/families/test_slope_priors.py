"""Default priors bound the effect of a cell of few rows, however its terms are coded."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import assert_moments, fit_quickly, get_summary_draws
from scipy import special

import bayesimp as bi
from bayesimp.families.slope_priors import build_decorrelation_matrix

ROW_COUNT = 600


@pytest.fixture
def data(rng):
    """The first three rows are a rare cell of each kind."""
    is_rare = np.arange(ROW_COUNT) < 3
    frame = pd.DataFrame({"age": rng.normal(50, 10, ROW_COUNT), "exposed": is_rare * 1})
    frame["dose"] = is_rare * rng.uniform(900, 1100, ROW_COUNT)
    frame["level"] = np.where(is_rare, "a", rng.choice(list("bcdef"), ROW_COUNT))
    frame["first"], frame["second"] = (rng.choice([1, 2, 3], ROW_COUNT) * ~is_rare) & [[1], [2]]
    frame["event"] = (rng.random(ROW_COUNT) < 0.1) * ~is_rare * 1
    frame["count"] = rng.poisson(1, ROW_COUNT) * ~is_rare
    frame["time"] = rng.exponential(size=ROW_COUNT)
    return frame


def compute_prior_sd(conditional, weights, prefix=""):
    """The prior SD of a contrast of the slopes."""
    parameters = conditional.parameters
    vector = np.array([weights.get(each.name.removeprefix(prefix), 0.0) for each in parameters])
    scales = np.array([each.prior.kernel.scale for each in parameters])
    return np.linalg.norm(vector @ np.linalg.inv(build_decorrelation_matrix(parameters)) * scales)


def test_three_event_free_rows_give_the_posterior_of_a_balanced_indicators_prior(data):
    fit = fit_quickly("event ~ exposed", data, priors={"Intercept": -2.2})
    slope = np.linspace(-40, 20, 2000)
    weights = special.softmax(-((slope / 5) ** 2) / 2 + 3 * special.log_expit(2.2 - slope))
    mean = weights @ slope
    sd = np.sqrt(weights @ (slope - mean) ** 2)
    assert_moments(get_summary_draws(fit, ["exposed"]), [mean], [sd])


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("event", "bernoulli"),
        ("count", "negativebinomial"),
        ("count", "ordinal"),
        ("Surv(time, event)", "cox"),
        ("Surv(time, event)", "weibull"),
    ],
)
@pytest.mark.parametrize(
    ("terms", "contrast"),
    [
        ("exposed", {"exposed": 1}),
        ("dose", {"dose": 1000}),
        ("level", {f"level[{level}]": 0.2 for level in "bcdef"}),
        ("first * second", {"first": 2 / 3, "second": 4 / 3, "first:second": 2 / 3}),
    ],
)
def test_a_rare_cell_has_a_prior_sd_near_5(response, family, terms, contrast, data):
    (outcome,) = bi.Model(f"{response} ~ age + {terms}", data, family=family).plan.conditionals
    assert 4.5 < compute_prior_sd(outcome, contrast) < 9


def test_a_conditional_bounds_a_rare_level(data):
    data.loc[100:150, "event"] = np.nan
    data.loc[[0, 1, 2, 200], "age"] = np.nan
    plan = bi.Model("time ~ event + age + exposed", data, conditionals="linear").plan
    sd = compute_prior_sd(plan.conditionals[1], {"exposed": 1}, "event~")
    assert sd == pytest.approx(5, rel=0.05)


def test_the_reference_level_does_not_change_a_rare_levels_posterior(data):
    first = fit_quickly("event ~ level", data)
    second = fit_quickly("event ~ C(level, ref='b')", data)
    rows = first.summary().loc["level[b]"], second.summary().loc["level[a]"]
    error = np.hypot(*(row.sd / np.sqrt(row.ess_bulk) for row in rows))
    assert abs(rows[0]["mean"] + rows[1]["mean"]) < 4 * error
    assert rows[0].sd == pytest.approx(rows[1].sd, rel=0.25)


def test_a_given_prior_is_independent_of_correlated_defaults(data):
    priors = {"level[c]": pm.Normal.dist(0, 0.3)}
    (default,) = bi.Model("event ~ level", data).plan.conditionals
    (given,) = bi.Model("event ~ level", data, priors=priors).plan.conditionals
    others = {"level[b]": 1, "level[d]": 1}
    expected = np.hypot(0.3, compute_prior_sd(default, others))
    assert compute_prior_sd(given, others | {"level[c]": 1}) == pytest.approx(expected)


@pytest.mark.parametrize("transform", [lambda z: z, np.exp, lambda z: np.exp(2 * z)])
def test_long_tails_do_not_narrow_a_prior(transform, data, rng):
    data["x"] = transform(rng.normal(size=ROW_COUNT))
    (outcome,) = bi.Model("event ~ x + age", data).plan.conditionals
    assert compute_prior_sd(outcome, {"x": data.x.std()}) > 2.2
