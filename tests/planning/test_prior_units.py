"""The analyst's priors are in the data's units, and the default ones depend on no units."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import (
    add_blank_rows,
    assert_moments,
    assert_same_draws,
    fit_quickly,
    get_summary_draws,
    make_clinic_data,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_agree, assert_recovers, estimate_mean
from scipy import special, stats

import bayesimp as bi

DATA = make_clinic_data()
PRIORS = {
    "Normal": (pm.Normal.dist(0.2, 0.1), stats.norm(0.2, 0.1)),
    "Normal by precision": (pm.Normal.dist(0.2, tau=100), stats.norm(0.2, 0.1)),
    "HalfNormal": (pm.HalfNormal.dist(0.2), stats.halfnorm(0, 0.2)),
    "TruncatedNormal": (
        pm.TruncatedNormal.dist(0, 0.5, upper=0.25),
        stats.truncnorm(-np.inf, 0.5, 0, 0.5),
    ),
    "StudentT": (pm.StudentT.dist(4, mu=0.2, sigma=0.1), stats.t(4, 0.2, 0.1)),
    "Cauchy": (pm.Cauchy.dist(0.3, 0.2), stats.cauchy(0.3, 0.2)),
    "HalfCauchy": (pm.HalfCauchy.dist(0.2), stats.halfcauchy(0, 0.2)),
    "Laplace": (pm.Laplace.dist(0.2, 0.15), stats.laplace(0.2, 0.15)),
    "Uniform": (pm.Uniform.dist(-1, 0.25), stats.uniform(-1, 1.25)),
    "Exponential": (pm.Exponential.dist(6), stats.expon(0, 1 / 6)),
    "Gamma": (pm.Gamma.dist(3, 12), stats.gamma(3, 0, 1 / 12)),
    "InverseGamma": (pm.InverseGamma.dist(5, 1.2), stats.invgamma(5, 0, 1.2)),
    "LogNormal": (pm.LogNormal.dist(-1.5, 0.4), stats.lognorm(0.4, 0, np.exp(-1.5))),
    "Beta": (pm.Beta.dist(3, 9), stats.beta(3, 9)),
}


def compute_grid_moments(logp, *grids):
    weights = special.softmax(logp)
    means = np.array([(weights * grid).sum() for grid in grids])
    return means, np.sqrt(np.array([(weights * grid**2).sum() for grid in grids]) - means**2)


def get_default_priors(formula, data):
    conditionals = bi.Model(formula, data).plan.conditionals
    return {p.name: p.prior.kernel for c in conditionals for p in c.parameters}


@pytest.mark.parametrize(("prior", "known"), PRIORS.values(), ids=PRIORS)
def test_a_given_prior_yields_the_posterior_computed_on_a_grid(prior, known, rng):
    x = rng.normal(0, 1000, 20)
    y = 0.5 * x + rng.normal(0, 800, 20)
    priors = {"x": prior, "sigma": pm.Gamma.dist(20, 20 / 1000)}
    fit = fit_quickly("y ~ 0 + x", pd.DataFrame({"y": y, "x": x}), priors=priors)

    slope, sigma = np.meshgrid(np.arange(-1.999, 3, 0.002), np.arange(200, 2500, 20))
    squares = y @ y - 2 * slope * (x @ y) + slope**2 * (x @ x)
    logp = known.logpdf(slope) + stats.gamma(20, 0, 50).logpdf(sigma)
    logp += -len(y) * np.log(sigma) - squares / (2 * sigma**2)
    assert_moments(get_summary_draws(fit), *compute_grid_moments(logp, slope, sigma))


@pytest.mark.parametrize(
    ("prior", "known"),
    [(pm.Normal.dist(5, 2), stats.norm(5, 2)), (pm.Uniform.dist(4, 9), stats.uniform(4, 5))],
    ids=["Normal", "Uniform"],
)
def test_a_prior_on_the_intercept_holds_where_the_terms_are_zero(prior, known, rng):
    x = rng.normal(50, 5, 30)
    y = 0.2 * x + rng.normal(size=30)
    priors = {"Intercept": prior, "x": pm.Normal.dist(0, 1), "sigma": pm.Normal.dist(1, 1e-4)}
    fit = fit_quickly("y ~ x", pd.DataFrame({"y": y, "x": x}), priors=priors)

    a, b = np.meshgrid(np.arange(-9.99, 15, 0.02), np.arange(-0.1, 0.4, 0.001))
    logp = known.logpdf(a) - b**2 / 2 - ((y - a[..., None] - b[..., None] * x) ** 2).sum(-1) / 2
    assert_moments(get_summary_draws(fit, ["Intercept", "x"]), *compute_grid_moments(logp, a, b))


@pytest.mark.parametrize(
    ("formula", "row"),
    [
        ("dose ~ visits", "cut[low|middle]"),
        ("site ~ visits", "site[west]~visits"),
        ("score ~ visits + weight", "weight~visits"),
        ("score ~ visits + I(weight**2)", "I(weight^2)"),
    ],
)
def test_a_sharp_prior_pins_the_row_that_it_names(formula, row):
    fit = fit_quickly(formula, DATA, priors={row: pm.Normal.dist(-1, 1e-5)})
    group = fit.idata["conditionals" if row == "weight~visits" else "posterior"]
    assert_moments(group[row.replace("^", "**")].to_numpy()[None], [-1], [1e-5])


@settings(max_examples=15)
@given(st.integers(-8, 8), st.integers(-8, 8), st.floats(-1000, 1000))
@pytest.mark.slow
def test_default_priors_follow_a_change_of_units(y_power, x_power, origin):
    y = 10.0**y_power
    x = 10.0**x_power
    data = DATA.assign(score=(DATA.score + origin) * y, weight=(DATA.weight - origin) * x)
    before, after = (get_default_priors("score ~ weight + age", frame) for frame in (DATA, data))
    units = {"Intercept": y, "weight": y / x, "age": y, "sigma": y}
    units |= {"weight~Intercept": x, "weight~age": x, "weight~sigma": x}
    for name, unit in units.items():
        assert after[name].scale == pytest.approx(before[name].scale * unit, rel=1e-6, abs=0)
    assert after["Intercept"].location / y == pytest.approx(before["Intercept"].location + origin)


def test_blank_rows_leave_default_priors_as_they_are():
    formula = "score ~ weight + age + site"
    padded = get_default_priors(formula, add_blank_rows(DATA))
    for name, shape in get_default_priors(formula, DATA).items():
        assert padded[name] == pytest.approx(shape)


@pytest.mark.parametrize("unit", [1e6, 1e-6])
def test_a_change_of_units_only_rescales_the_posterior(unit):
    """In 25 rows the priors matter, so any that ignored units would show."""
    formula = "score ~ weight + age"
    data = DATA.iloc[:25]
    scaled = fit_quickly(formula, data.assign(score=data.score * unit, weight=data.weight / unit))
    units = np.array([unit, unit**2, unit, unit])[:, None, None]
    assert_same_draws(
        get_summary_draws(scaled) / units, get_summary_draws(fit_quickly(formula, data))
    )


def test_separation_gives_a_large_finite_slope_in_any_units():
    data = DATA.assign(sick=DATA.age > 0)
    slopes = get_summary_draws(fit_quickly("sick ~ age", data), ["age"])
    scaled = get_summary_draws(fit_quickly("sick ~ age", data.assign(age=data.age * 1e6)), ["age"])
    assert 3 < slopes.min() < slopes.max() < 50
    assert_agree(estimate_mean(scaled * 1e6), estimate_mean(slopes))


def test_one_strong_predictor_among_many_is_not_shrunk_away(rng):
    data = pd.DataFrame(rng.normal(size=(300, 50))).add_prefix("v")
    data["b"] = (rng.random(300) < special.expit(3 * data.v0)).astype(float)
    data["y"] = data.v0 + 2 * data.b + rng.normal(size=300)
    data.loc[:119, "b"] = np.nan
    assert_recovers(
        fit_quickly("y ~ .", data, conditionals="linear"),
        {"b~v0": 3, "v0": 1, "b": 2},
        max_sd=[0.85, 0.15, 0.32],
    )
