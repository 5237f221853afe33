"""Models for missingness indicators, and indicators as predictors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import assert_moments, fit_quickly, get_summary_draws
from monte_carlo import (
    assert_agree,
    assert_recovers,
    estimate_mean,
    get_imputed_draws,
    get_parameter_draws,
)
from scipy import stats
from scipy.special import expit, log_expit, logit
from sensitivity.cases import compute_moments, make_missing_values, make_normal_scores

import bayesimp as bi

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "prior"])
def test_an_outcome_whose_high_values_are_missing(rng, fixed):
    y = rng.normal(size=300)
    data = pd.DataFrame({"y": np.where(rng.random(300) < expit(-1 + 1.5 * y), np.nan, y)})
    observed = data.y.dropna().to_numpy()[:, None]
    missing = data.y.isna().sum()
    priors = {"missing(y)~y": 1.5 if fixed else pm.Normal.dist(1.5, 0.2)}
    fit = fit_quickly("y ~ 1", data, selection=["missing(y) ~ y"], priors=priors)

    def log_density(mean, sd, intercept, slope=1.5):
        rows = stats.norm.logpdf(observed, mean, sd) + log_expit(-intercept - slope * observed)
        missing_probability = WEIGHTS @ expit(intercept + slope * (mean + sd * NODES[:, None]))
        return (
            rows.sum(axis=0)
            + missing * np.log(missing_probability)
            + stats.norm.logpdf(slope, 1.5, 0.2)
        )

    names = ["Intercept", "sigma", "missing(y)~Intercept", "missing(y)~y"][: 4 - fixed]
    draws = get_summary_draws(fit, names)
    assert_moments(draws, *compute_moments(log_density, draws, points=5))
    assert_recovers(fit, {"Intercept": 0, "sigma": 1, "missing(y)~Intercept": -1})
    assert observed.mean() < fit.summary().loc["Intercept", "lower"] - 0.1


def test_a_binary_outcome_agrees_with_the_delta_of_the_same_log_odds_ratio():
    data = pd.DataFrame({"y": np.r_[np.ones(180), np.zeros(420), make_missing_values(200)]})
    fit = fit_quickly("y ~ 1", data, selection="missing(y) ~ y", priors={"missing(y)~y": np.log(2)})
    assert_agree(estimate_mean(get_imputed_draws(fit, "y")[600:].mean(axis=0)), 0.6 / 1.3)
    assert_agree(
        estimate_mean(get_summary_draws(fit, ["Intercept"])), logit((180 + 200 * 0.6 / 1.3) / 800)
    )


def make_incomplete_data(rng, rows=300):
    """x is missing more often where z is high, and y where x is missing or high."""
    z, noise, error, first, second = *rng.normal(size=(3, rows)), *rng.random((2, rows))
    x = 0.5 * z + noise
    x_missing = first < expit(-1 + z)
    y_missing = second < expit(-1.5 + 0.8 * x + x_missing)
    data = pd.DataFrame({"x": x, "y": x + error, "z": z, "g": rng.choice(["a", "b"], rows)})
    return data.assign(x=data.x.mask(x_missing), y=data.y.mask(y_missing))


def test_indicators_depend_on_incomplete_columns_and_on_each_other(rng):
    data = make_incomplete_data(rng)
    selection = ["missing(y) ~ x + missing(x)", "missing(x) ~ z"]
    fit = fit_quickly("y ~ x + z", data, selection=selection)
    truth = {"x": 1, "missing(x)~z": 1, "missing(y)~x": 0.8, "missing(y)~missing(x)": 1}
    assert set(truth) <= set(fit.summary().index)
    assert_recovers(fit, truth, max_sd=[0.13, 0.25, 0.3, 0.5])
    assert list(fit.imputations(1)[0]) == list(data)


def test_an_indicator_as_a_predictor_gives_each_pattern_its_own_mean(rng):
    first = np.r_[make_normal_scores(200), make_missing_values(100)]
    second = np.r_[
        rng.permutation(make_normal_scores(150)),
        make_missing_values(50),
        3 + make_normal_scores(60),
        make_missing_values(40),
    ]
    data = pd.DataFrame({"x1": first, "x2": second})
    fit = fit_quickly(None, data, conditionals=["x2 ~ missing(x1)", "x1 ~ 1"])
    p = get_parameter_draws(fit)
    actual = get_imputed_draws(fit, "x2")
    assert_agree(
        estimate_mean(np.array([p["x2~Intercept"], p["x2~missing(x1)"]])), np.array([0, 3])
    )
    by_pattern = np.array([actual[150:200].mean(axis=0), actual[260:].mean(axis=0)])
    assert_agree(estimate_mean(by_pattern), np.array([0, 3]))


def test_the_printed_model_lists_the_selection_models(rng):
    model = bi.Model("y ~ x", make_incomplete_data(rng), selection="missing(y) ~ x + g")
    assert "Selection models\n  missing(y) ~ x + g" in str(model)


@pytest.mark.parametrize("term", ["y", "y:z", "I(y**2)"])
def test_an_effect_on_a_columns_own_missingness_needs_a_prior(rng, term):
    with pytest.raises(bi.ModelError, match=r"shape of its distribution.*prior or a fixed value"):
        bi.Model("y ~ x + z", make_incomplete_data(rng), selection=f"missing(y) ~ z + {term}")


def test_a_term_that_is_always_missing_with_the_column_needs_a_prior(rng):
    data = make_incomplete_data(rng)
    data["x"] = data.x.mask(data.y.isna())
    with pytest.raises(bi.ModelError, match=r"missing\(y\)~x: the term is never seen"):
        bi.Model("y ~ x", data, selection="missing(y) ~ x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection": ["missing(y) ~ missing(x)", "missing(x) ~ missing(y)"]}, "cycle"),
        ({"selection": "missing(y) ~ x", "conditionals": ["x ~ missing(y)"]}, "cycle"),
        ({"selection": "missing(y) ~ missing(y)"}, "both sides"),
        ({"selection": "missing(z) ~ x"}, "'z' is never missing"),
        ({"selection": "missing(Y) ~ x"}, "Did you mean 'y'"),
        ({"selection": "missing(log(y)) ~ x"}, "takes a column's name"),
        ({"selection": "g ~ x"}, "on its left"),
        ({"selection": ["missing(y) ~ x", "missing(y) ~ z"]}, "two formulas"),
        ({"conditionals": ["missing(x) ~ z"]}, "Pass it in selection"),
        ({"conditionals": ["x ~ z + missing(x)"]}, "cannot tell how missing values of 'x'"),
        ({"conditionals": ["x ~ z:missing(x)"]}, "cannot tell how missing values of 'x'"),
        ({"formula": "y ~ z + missing(y)"}, "cannot tell how missing values of 'y'"),
        ({"formula": "y ~ x * missing(x)"}, r"x:missing\(x\)"),
    ],
)
def test_cycles_and_unidentified_terms_are_refused(rng, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.Model(**{"formula": "y ~ x + z", "data": make_incomplete_data(rng), **options})


def test_two_columns_missing_together_cannot_explain_each_other(rng):
    data = make_incomplete_data(rng).assign(twin=lambda d: d.y + rng.normal(size=len(d)))
    with pytest.raises(bi.Error, match="predicts the left side exactly"):
        bi.Model("y ~ z", data, selection="missing(y) ~ missing(twin)")
    with pytest.raises(bi.Error, match=r"missing\(y\)"):
        bi.Model("z ~ twin", data, conditionals=["twin ~ missing(y)"])
