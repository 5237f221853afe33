"""censored(y, status) on a formula's left side."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from families.glm.glm_data import simulate_complete_data
from monte_carlo import assert_recovers, assert_same_posterior, get_parameter_draws
from scipy import stats

import bayesimp as bi

FORMULA = "censored(reading, upper, status) ~ x + z"


def make_data():
    data = simulate_complete_data().head(200)[["reading", "upper", "status", "x", "z"]]
    data.loc[:19, "x"] = np.nan
    data.loc[20:29, "reading"] = np.nan
    return data


@cache
def get_fit():
    return fit_quickly(FORMULA, make_data(), ess=200)


def assert_within_limits(data, frames):
    for frame in frames:
        change = (frame.reading - data.reading).dropna().groupby(data.status)
        assert (change.get_group("none") == 0).all()
        assert (change.get_group("left") < 0).all()
        assert (change.get_group("right") > 0).all()
        assert change.get_group("interval").between(0, 1, inclusive="neither").all()
        assert frame.reading.notna().all()


def test_completed_data_and_new_rows_have_draws_within_the_limits(tmp_path):
    data = make_data()
    get_fit().save(tmp_path / "fit.nc")
    fit = bi.load(tmp_path / "fit.nc")
    assert_within_limits(data, fit.imputations(5))
    assert_within_limits(data, fit.impute(data, m=5))


def test_the_likelihood_is_the_named_one_and_the_limits_are_not_auxiliary():
    plan = bi.Model("censored(reading, upper, status) ~ .", make_data()).plan
    assert [feature.name for feature in plan.outcomes[0].features] == ["x", "z"]
    assert [column.name for column in plan.columns] == ["reading", "x", "z"]
    assert not plan.imputation_models


def test_prediction_is_of_the_uncensored_value_and_needs_no_status():
    summary = get_fit().summary()["mean"]
    predicted = get_fit().predict(pd.DataFrame({"x": [1.0], "z": [0]}), kind="expected")
    assert predicted["mean"][0] == pytest.approx(summary["Intercept"] + summary["x"], abs=0.01)


def test_complete_cases_keep_the_censored_rows():
    direct = fit_quickly(FORMULA, make_data().dropna(subset=["x", "reading"]), ess=200)
    complete = get_fit().complete_cases()
    assert "170 of its 200 rows" in repr(complete)
    assert_same_posterior(get_parameter_draws(direct), get_parameter_draws(complete))


def test_a_delta_shifts_the_missing_values_alone():
    data = make_data()
    (before,) = get_fit().imputations(1)
    (after,) = get_fit().sensitivity({"reading": 2.0}).imputations(1)
    np.testing.assert_allclose(after.reading - before.reading, 2 * data.reading.isna(), atol=1e-9)


def test_loo_scores_a_censored_row_by_the_probability_of_its_interval():
    data = simulate_complete_data().head(100)
    fit = fit_quickly(FORMULA, data, ess=200)
    draws = {name: values.reshape(-1, 1) for name, values in get_parameter_draws(fit).items()}
    mean = draws["Intercept"] + draws["x"] * data.x.to_numpy() + draws["z"] * data.z.to_numpy()
    normal = stats.norm(mean, draws["sigma"])
    y = data.reading.to_numpy()
    likelihood = np.select(
        [data.status == status for status in ("left", "right", "interval")],
        [normal.cdf(y), normal.sf(y), normal.cdf(data.upper.to_numpy()) - normal.cdf(y)],
        normal.pdf(y),
    )
    assert fit.loo().elpd == pytest.approx(-np.log((1 / likelihood).mean(axis=0)).sum(), abs=1)


def test_a_secondary_model_takes_the_completed_values():
    with pytest.raises(bi.ModelError, match="by reading"):
        get_fit().analyse(FORMULA)


def test_the_limit_of_a_count_is_a_possible_value(rng):
    x = rng.normal(size=400)
    counts = rng.poisson(np.exp(1 + 0.4 * x))
    status = np.select([counts >= 4, counts <= 1], ["right", "left"], "none")
    data = pd.DataFrame({"y": counts.clip(1, 4), "status": status, "x": x})
    fit = fit_quickly("censored(y, status) ~ x", data, ess=100, family="poisson")
    assert_recovers(fit, {"Intercept": 1, "x": 0.4}, max_sd=0.07)
    completed = pd.concat(fit.imputations(5)).groupby("status").y
    assert completed.min()["right"] == 4
    assert (completed.min()["left"], completed.max()["left"]) == (0, 1)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("censored(reading, z) ~ x", {}, "Numbers are not accepted"),
        ("censored(reading, status) ~ x", {}, r"Write censored\(reading, upper, status\)"),
        ("censored(reading, z, status) ~ x", {}, "missing, or not above 'reading'"),
        ("censored(status, z) ~ x", {}, "must hold numbers"),
        ("censored(reading) ~ x", {}, "two or three different columns"),
        ("censored(log(reading), status) ~ x", {}, 'family="lognormal"'),
        ("censored(reading, status) ~ status", {}, "on both sides"),
        (FORMULA, {"auxiliary": ["status"]}, "cannot be modelled or predict"),
        (FORMULA, {"censored": {"reading": bi.Censored(below=0)}}, "Keep one"),
        (FORMULA, {"family": "weibull"}, r"Surv\(\)"),
    ],
)
def test_invalid_input(formula, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, make_data(), **options)


def test_a_tobit_model_at_zero_has_negative_latent_values(rng):
    data = pd.DataFrame({"x": rng.normal(size=200)})
    data["y"] = (data.x + rng.normal(size=200)).clip(lower=0)
    data["status"] = np.where(data.y > 0, "none", "left")
    data.loc[:9, "x"] = np.nan
    fit = bi.Model("censored(y, status) ~ x", data).fit(seed=1, ess=100)
    assert (fit.imputations(1)[0].y[data.y == 0] < 0).all()


def make_banded_data(rng):
    x = rng.normal(size=200)
    latent = 20 * x + rng.normal(0, 10, 200)
    lower = 5 * np.floor(latent / 5)
    return pd.DataFrame({"x": x, "y": lower, "upper": lower + 5, "status": "interval"}), latent


def test_default_priors_are_scaled_by_censored_values_too(rng):
    data, latent = make_banded_data(rng)
    is_exact = np.abs(latent) < 2
    data.loc[is_exact, "y"] = latent[is_exact]
    data.loc[is_exact, "status"] = "none"
    intercept, *_ = bi.Model("censored(y, upper, status) ~ x", data).plan.outcomes[0].parameters
    assert intercept.prior.kernel.scale == pytest.approx(5 * latent.std(), rel=0.02)


def test_a_column_with_no_uncensored_value_is_refused_with_a_remedy(rng):
    data, _ = make_banded_data(rng)
    with pytest.raises(bi.DataError, match=r"uncensored values.*ordinal"):
        bi.Model("censored(y, upper, status) ~ x", data)
