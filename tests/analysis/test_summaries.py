"""`summary`, `idata`, `contrast` and `marginal`."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import (
    DOSES,
    assert_moments,
    fit_quickly,
    get_summary_draws,
    get_table_means,
    make_clinic_data,
    solve_least_squares,
)
from monte_carlo import Estimate, assert_agree

import bayesimp as bi

COLUMNS = ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]
DATA = make_clinic_data()


@pytest.fixture(scope="module")
def fit():
    return fit_quickly("score ~ weight + age + dose", DATA, ess=1000, auxiliary=["site"])


def get_sd_estimate(table):
    """The SDs of bell-shaped quantities, with their Monte Carlo errors."""
    size = np.minimum(table.ess_bulk, table.ess_tail)
    return Estimate(table.sd.to_numpy(), (table.sd / np.sqrt(2 * size)).to_numpy())


def test_the_summary_holds_the_analysis_model_alone(fit):
    summary = fit.summary()
    rows = ["Intercept", "weight", "age", "dose[middle]", "dose[high]", "sigma"]
    assert (list(summary.index), list(summary.columns)) == (rows, COLUMNS)
    assert summary.r_hat.max() <= 1.01
    assert summary.ess_bulk.min() >= 1000


@pytest.mark.parametrize(("options", "tail"), [({}, 0.025), ({"level": 0.5}, 0.25)])
def test_intervals_are_central(fit, options, tail):
    expected = np.quantile(get_summary_draws(fit), [tail, 1 - tail], axis=(1, 2)).T
    np.testing.assert_allclose(fit.summary(**options)[["lower", "upper"]], expected)


def test_arviz_reads_idata_and_finds_the_same_numbers(fit):
    assert isinstance(fit.idata, xr.DataTree)
    common_columns = ["mean", "sd", "ess_bulk", "r_hat"]
    arviz_summary = az.summary(fit.idata, round_to="none")
    assert list(arviz_summary.index) == list(fit.summary().index)
    np.testing.assert_allclose(
        arviz_summary[common_columns], fit.summary()[common_columns], rtol=1e-6
    )
    assert az.bfmi(fit.idata)["energy"].min() > 0.3
    assert not fit.idata.sample_stats["diverging"].any()
    assert "weight~age" in fit.idata["conditionals"]


def test_a_contrast_is_the_weighted_sum_of_the_draws(fit):
    total = np.tensordot(
        [10, -1, 1], get_summary_draws(fit, ["age", "dose[middle]", "dose[high]"]), 1
    )
    table = fit.contrast({"age": 10, "dose[middle]": -1, "dose[high]": 1})
    assert list(table.columns) == COLUMNS
    assert list(table.index) == ["10*age - dose[middle] + dose[high]"]
    expected = [total.mean(), total.std(ddof=1), *np.quantile(total, [0.025, 0.975])]
    np.testing.assert_allclose(table.iloc[0, :4], expected)


def test_a_contrast_of_levels_is_least_squares_with_another_reference():
    data = make_clinic_data(missing=0)
    table = fit_quickly("score ~ site", data).contrast({"site[west]": 1, "site[north]": -1})
    means, sds = solve_least_squares(data.score, data.site == "east", data.site == "west")
    assert_agree(get_table_means(table), means[2:])
    assert_agree(get_sd_estimate(table), sds[2:])


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("contrast", {"wieght": 1}, "Did you mean 'weight'"),
        ("contrast", {}, "weights"),
        ("contrast", {"age": np.nan}, "weights"),
        ("contrast", "age", "dict"),
        ("marginal", "wieght", "Did you mean 'weight'"),
        ("marginal", "creat", "'creat'.*auxiliary"),
        ("summary", 95, "0.95"),
    ],
)
def test_a_result_that_does_not_exist(fit, method, argument, message):
    with pytest.raises(bi.Error, match=message):
        getattr(fit, method)(argument)


def test_a_marginal_counts_the_observed_rows_only():
    """The SD is sqrt(0.3 * 0.7 / 600). Averaging completed data would give half of it."""
    data = pd.DataFrame({"b": np.repeat([1, 0, np.nan], [180, 420, 200])})
    fit = fit_quickly(None, data, ess=8000)
    assert list(fit.marginal("b").index) == ["mean"]
    assert_agree(get_table_means(fit.marginal("b")), np.array([0.3]))
    assert_agree(get_sd_estimate(fit.marginal("b")), np.array([0.0187]))
    assert_moments(get_summary_draws(fit), [0.3], [0.0187])


def test_the_marginal_of_a_complete_column_is_its_bayesian_bootstrap(fit):
    assert_agree(get_table_means(fit.marginal("age")), np.array([DATA.age.mean()]))
    assert_agree(
        get_sd_estimate(fit.marginal("age")), np.array([DATA.age.std(ddof=0) / np.sqrt(201)])
    )


def test_proportions_are_in_level_order_and_add_to_one(fit):
    for column, levels in [("dose", DOSES), ("site", ["east", "north", "west"])]:
        table = fit.marginal(column)
        assert (list(table.index), list(table.columns)) == (levels, COLUMNS)
        assert table["mean"].sum() == pytest.approx(1)
        pd.testing.assert_frame_equal(fit.marginal(column), table)


def test_a_marginal_reweights_strata_that_respond_unequally():
    """Half of the population is in each stratum, but 80% of the respondents are in the first."""
    smoke = np.repeat(["no", "yes", "no", "yes", None], [320, 80, 40, 60, 300])
    data = pd.DataFrame({"young": np.repeat([0, 1], 400), "smoke": smoke})
    fit = fit_quickly(None, data)
    assert list(fit.summary().index) == ["young", "smoke[no]", "smoke[yes]"]
    assert_agree(get_table_means(fit.marginal("smoke")), np.array([0.6, 0.4]))


def test_the_marginal_of_a_logged_response_is_in_the_columns_units():
    fit = fit_quickly("log(creat) ~ 1", DATA)
    mu, sigma = get_summary_draws(fit)
    total = DATA.creat.sum() + DATA.creat.isna().sum() * np.exp(mu + sigma**2 / 2).mean()
    assert_agree(get_table_means(fit.marginal("creat")), np.array([total / len(DATA)]))


def test_no_formula_and_complete_data_give_the_means():
    data = DATA[["age", "share"]]
    fit = fit_quickly(None, data)
    assert_moments(get_summary_draws(fit), data.mean(), data.std(ddof=0) / np.sqrt(201))
    pd.testing.assert_frame_equal(fit.imputations(m=1)[0], data)
