"""The imputation models that "auto" gives outcomes, on data whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_recovers
from scipy.special import expit

import bayesimp as bi


def mask_by_driver(rng, values, driver):
    is_missing = rng.random(len(values)) < expit(1.5 * (driver - np.median(driver)) / driver.std())
    return np.where(is_missing, np.nan, values)


def simulate_skewed(rng, row_count):
    x = rng.normal(size=row_count)
    y = x + 1.5 * (rng.gamma(2, 1, row_count) - 2) / np.sqrt(2)
    return pd.DataFrame({"y": y, "x": mask_by_driver(rng, x, y)})


def test_skewed_residuals_do_not_bias_the_slope_of_an_incomplete_covariate(rng):
    """Under a normal likelihood, the slope is about 1.2."""
    fit = bi.Model("y ~ x", simulate_skewed(rng, 2000)).fit(seed=1, ess=100, progress=False)
    assert_recovers(fit, {"Intercept": 0, "x": 1, "sigma": 1.5}, max_sd=[0.06, 0.06, 0.05])


@pytest.mark.parametrize(
    "options",
    [
        {"family": "gaussian"},
        {"conditionals": "linear"},
        {"shrinkage": "ridge"},
        {"priors": {"x": 1}},
    ],
)
def test_a_given_likelihood_is_kept(options, rng):
    assert not bi.Model("y ~ x", simulate_skewed(rng, 500), **options).plan.imputation_models


def test_complete_data_need_no_imputation_model(rng):
    assert not bi.Model("y ~ x", simulate_skewed(rng, 500).dropna()).plan.imputation_models


def test_a_complete_outcome_informs_an_incomplete_one(rng):
    x = rng.normal(size=2000)
    noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 2000)
    second = x + noise[:, 1]
    first = mask_by_driver(rng, 1 + x + noise[:, 0], second)
    data = pd.DataFrame({"y1": first, "y2": second, "x": x})
    fit = bi.Model(["y1 ~ x", "y2 ~ x"], data).fit(seed=1, ess=200, progress=False)
    assert_recovers(fit, {"y1~Intercept": 1, "y1~x": 1}, max_sd=[0.045, 0.045])
    assert list(fit.summary().index[:2]) == ["y1~Intercept", "y1~x"]


def test_the_summary_is_the_formula_on_the_complete_data_where_the_mean_is_curved(rng):
    """The complete cases have a slope of about 0.6."""
    x = rng.normal(size=3000)
    y = x + 0.5 * x**2 + rng.normal(size=3000)
    data = pd.DataFrame({"y": mask_by_driver(rng, y, x), "x": x})
    fit = bi.Model("y ~ x", data).fit(seed=1, ess=200, progress=False)
    assert_recovers(fit, {"Intercept": 0.5, "x": 1}, max_sd=[0.08, 0.12])


OUTCOMES = {
    "cost": (lambda r, x: (r.random(400) < 0.5) * r.lognormal(6 + 0.5 * x, 1), 0, np.inf, 0),
    "positive": (lambda r, x: r.lognormal(0.4 * x, 1), 1e-300, np.inf, 0),
    "rating": (lambda r, x: np.clip(r.normal(3.5 + x).round(), 1, 5), 1, 5, 1),
    "percentage": (lambda r, x: np.minimum(r.normal(85 + 10 * x, 10).round(), 100), 0, 100, 1),
    "rounded": (lambda r, x: r.normal(120 + 10 * x, 15).round(), 0, np.inf, 1),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_an_outcome_is_imputed_with_possible_values(name, rng):
    simulate_outcome, lower, upper, step = OUTCOMES[name]
    x = rng.normal(size=400)
    y = np.where(rng.random(400) < 0.3, np.nan, simulate_outcome(rng, x))
    fit = bi.Model("y ~ x", pd.DataFrame({"y": y, "x": x})).fit(seed=1, ess=100, progress=False)
    imputed = np.concatenate([frame.y[np.isnan(y)] for frame in fit.imputations(20)])
    assert lower <= imputed.min() <= imputed.max() <= upper
    assert (imputed % 1 == 0).all() == bool(step)
    assert list(fit.summary().index) == ["Intercept", "x", "sigma"]


def test_a_count_is_not_capped_at_its_observed_maximum(rng):
    """Few rows with a high mean are observed, so the largest counts are missing."""
    z = rng.normal(size=200)
    y = rng.poisson(np.exp(1.1 + 0.5 * z)).astype(float)
    y[(z > 0.6) | (y > 9)] = np.nan
    fit = bi.Model("y ~ z", pd.DataFrame({"y": y, "z": z})).fit(seed=1, ess=100, progress=False)
    assert max(frame.y.max() for frame in fit.imputations(20)) > 10


def test_a_maximum_of_100_is_no_limit_where_missing_values_lie_beyond_it(rng):
    z = rng.normal(size=600)
    y = np.round(12 * (z + 0.3 * rng.normal(size=600)))
    y[z > 0.5] = np.nan
    data = pd.DataFrame({"y": y + 100 - np.nanmax(y), "z": z})
    assert bi.Model("y ~ z", data).plan.responses["y"].possible_values.upper == np.inf


def test_a_decreasing_transformation_keeps_the_floor_of_its_column(rng):
    x = rng.normal(size=600)
    y = np.maximum(3 + 1.2 * x + rng.normal(size=600), 3)
    data = pd.DataFrame({"y": mask_by_driver(rng, y, -x), "x": x})
    (model,) = bi.Model("I(10 - y) ~ x", data).plan.imputation_models
    assert model.response.inverse_transform(np.array(model.family.point_masses)) == [3]


def test_a_signed_outcome_censored_at_a_positive_limit_stays_normal(rng):
    z = rng.normal(size=600)
    y = 0.5 * z + 0.8 * rng.normal(size=600)
    data = pd.DataFrame({"y": np.where(y < 0.2, np.nan, y), "z": z})
    model = bi.Model("y ~ z", data, censored={"y": bi.Censored(below=0.2)})
    fit = model.fit(seed=1, ess=200, progress=False)
    assert_recovers(fit, {"Intercept": 0, "z": 0.5}, max_sd=[0.07, 0.06])


@pytest.mark.parametrize(
    ("formula", "offset", "sign"),
    [
        ("log(count) ~ z", 0, 1),
        ("log(count - 20) ~ z", 20, 1),
        ("log(50 - count) ~ z", 50, -1),
        ("z ~ log(count - 20)", 20, 1),
    ],
)
def test_whole_numbers_are_imputed_where_the_formula_is_defined(formula, offset, sign, rng):
    z = rng.normal(size=200)
    counts = 1 + rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.5 * z)))
    data = pd.DataFrame({"count": mask_by_driver(rng, offset + sign * counts, -z), "z": z})
    fit = bi.Model(formula, data).fit(seed=1, ess=100, progress=False)
    imputed = np.concatenate([frame["count"] for frame in fit.imputations(50)])
    assert (sign * (imputed - offset)).min() == 1
