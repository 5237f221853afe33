"""Predictions and imputations for new rows, against closed forms and grids over the fit's draws."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from analysis.cases import (
    DRAWS,
    assert_row,
    assert_sample,
    compute_mixture_moments,
    fit_chain,
    fit_clinic,
    get_flat_draws,
    simulate_chain,
    update_normal,
)
from examples import DOSES, fit_quickly, make_clinic_data, solve_least_squares
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import LIMIT, Estimate, assert_agree, assert_follows, expect_proportion
from scipy import stats
from scipy.special import expit

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error")
PATIENT = {"weight": 0.5, "creat": 1.2, "smoker": 1, "site": "north", "dose": "low", "age": 0.0}


def x_given_z(p, z):
    return p["x~Intercept"] + p["x~z"] * z, p["x~sigma"] ** 2


def compute_mean(p, x, z):
    return p["Intercept"] + p["x"] * x + p["z"] * z


def draw_imputations(fit, row, column, m=10, rows=300, **options):
    """Independent imputations of one cell."""
    frames = fit.impute(pd.DataFrame(row, range(rows)), m, **options)
    return np.concatenate([frame[column].to_numpy() for frame in frames])


def test_a_missing_covariate_is_integrated_out():
    fit = fit_chain()
    p = get_flat_draws(fit)
    table = fit.predict(pd.DataFrame({"z": 1, "x": [np.nan, 0.5]}, ["a", "b"]))
    assert table.columns.tolist() == ["mean", "sd", "lower", "upper"]
    assert table.index.tolist() == ["a", "b"]
    x, variance = x_given_z(p, 1)
    means = compute_mean(p, x, 1)
    variances = p["x"] ** 2 * variance + p["sigma"] ** 2
    assert_row(table.loc["a"], *compute_mixture_moments(means, variances))
    assert_row(table.loc["b"], *compute_mixture_moments(compute_mean(p, 0.5, 1), p["sigma"] ** 2))
    below = [stats.norm.cdf(end, means, variances**0.5).mean() for end in table.iloc[0, 2:]]
    assert_agree(np.array(below), expect_proportion(np.array([0.025, 0.975]), DRAWS))
    assert_agree(Estimate(table.loc["a", "mean"], means.std()), 3)
    assert_agree(Estimate(table.loc["a", "sd"], np.sqrt(variances).std()), np.sqrt(5))
    expected = fit.predict({"z": 1, "x": [np.nan, 0.5]}, "expected")
    assert_row(expected.loc[0], *compute_mixture_moments(means, p["x"] ** 2 * variance))
    assert_row(expected.loc[1], *compute_mixture_moments(compute_mean(p, 0.5, 1)))


def test_the_outcome_informs_imputations_and_not_predictions():
    fit = fit_chain()
    row = {"z": 1.0, "x": np.nan}
    for other in ({"z": 1.0}, row | {"y": 9.0}, row | {"y": "unknown"}):
        pd.testing.assert_frame_equal(fit.predict(other), fit.predict(row))
    p = {name: draws[::10] for name, draws in get_flat_draws(fit).items()}
    x, variance = x_given_z(p, 1)
    posterior = update_normal(x, variance, 9 - compute_mean(p, x, 1), p["x"], p["sigma"] ** 2)
    frames = fit.impute(row | {"y": 9.0}, 400)
    assert_sample([frame.x[0] for frame in frames], *compute_mixture_moments(*posterior))
    assert_row(
        fit.predict(row | {"y": 9.0}, outcome="x").loc[0],
        *compute_mixture_moments(*posterior),
        len(x),
    )


def test_an_auxiliary_variable_informs_the_missing_value_and_the_residual():
    fit = fit_chain("y ~ x", "a")
    p = get_flat_draws(fit)
    rows = pd.DataFrame({"x": [0.5, np.nan], "a": 6.0})
    y = p["Intercept"] + p["x"] * 0.5
    miss = 6 - p["a~Intercept"] - p["a~x"] * 0.5 - p["a~y"] * y
    mean, variance = update_normal(y, p["sigma"] ** 2, miss, p["a~y"], p["a~sigma"] ** 2)
    table = fit.predict(rows)
    expected = fit.predict(rows, "expected")
    assert_row(table.loc[0], *compute_mixture_moments(mean, variance))
    assert_row(expected.loc[0], *compute_mixture_moments(mean))
    x = p["x~Intercept"]
    of_x = p["x~sigma"] ** 2
    slope = p["a~x"] + p["a~y"] * p["x"]
    y = p["Intercept"] + p["x"] * x
    of_y = p["x"] ** 2 * of_x + p["sigma"] ** 2
    both = p["x"] * slope * of_x + p["a~y"] * p["sigma"] ** 2
    of_a = slope**2 * of_x + (p["a~y"] * p["sigma"]) ** 2 + p["a~sigma"] ** 2
    mean = y + both / of_a * (6 - p["a~Intercept"] - p["a~x"] * x - p["a~y"] * y)
    assert_row(table.loc[1], *compute_mixture_moments(mean, of_y - both**2 / of_a))
    assert_agree(Estimate(expected.loc[1, "mean"], table.loc[1, "sd"] / DRAWS**0.5), mean.mean())


def test_a_column_that_was_complete_follows_its_regression_on_the_others():
    fit = fit_chain("y ~ z + w")
    data = simulate_chain()
    p = get_flat_draws(fit)
    slopes, _ = solve_least_squares(data.z, data.w)
    z = slopes @ [1, 2]
    variance = np.var(data.z - slopes[0] - slopes[1] * data.w)
    means = p["Intercept"] + p["z"] * z + p["w"] * 2
    expected = compute_mixture_moments(means, p["z"] ** 2 * variance + p["sigma"] ** 2)
    assert_row(fit.predict({"w": 2}).loc[0], *expected)
    assert_row(fit.predict(pd.DataFrame(index=[0])).loc[0], data.y.mean(), data.y.std())
    levels = draw_imputations(fit_chain("sick ~ g"), {"sick": 1}, "g", m=400, rows=1)
    assert_agree(
        (levels == "v").mean(), expect_proportion((data.g[data.sick == 1] == "v").mean(), 400)
    )


@pytest.mark.parametrize("noise", [0.5, 0.05])
def test_both_modes_of_a_missing_value_get_their_weight(noise, rng):
    x = rng.normal(0.5, 1, 200)
    data = pd.DataFrame({"x": x, "y": x**2 + noise * rng.normal(size=200)})
    priors = {"Intercept": 0, "I(x**2)": 1, "sigma": noise}
    fit = fit_quickly("y ~ I(x**2)", data, conditionals=["x ~ 1"], priors=priors)
    p = get_flat_draws(fit)
    grid = np.linspace(-4, 4, 1601)
    density = stats.norm.pdf(grid[:, None], p["x~Intercept"][::20], p["x~sigma"][::20])
    density *= stats.norm.pdf(3, grid[:, None] ** 2, noise)
    below = ((density.cumsum(axis=0) - density / 2) / density.sum(axis=0)).mean(axis=1)
    sample = draw_imputations(fit, {"y": 3.0}, "x", m=100, rows=10)
    assert_follows(
        sample, lambda points: np.interp(points, grid, below), np.array([-1.73, 0, 1.7, 1.76])
    )


def test_two_missing_values_whose_sum_is_nearly_known():
    data = simulate_chain(300).assign(y=lambda d: d.z + d.w + 0.1 * (d.a - d.y))
    fit = fit_quickly("y ~ z + w", data, conditionals=["z ~ 1", "w ~ 1"])
    p = get_flat_draws(fit)
    miss = 4 - p["Intercept"] - p["z"] * p["z~Intercept"] - p["w"] * p["w~Intercept"]
    noise = (p["w"] * p["w~sigma"]) ** 2 + p["sigma"] ** 2
    z = update_normal(p["z~Intercept"], p["z~sigma"] ** 2, miss, p["z"], noise)
    assert_sample([frame.z[0] for frame in fit.impute({"y": 4}, 400)], *compute_mixture_moments(*z))


def test_a_binary_outcome_gets_its_probability():
    fit = fit_chain("sick ~ x + z", "a", 400)
    p = get_flat_draws(fit)
    scores = np.linspace(-5, 5, 101)[:, None]
    x = x_given_z(p, 1)[0] + p["x~sigma"] * scores
    risk = expit(compute_mean(p, x, 1))
    weights = stats.norm.pdf(scores)
    a = p["a~Intercept"] + p["a~x"] * x + p["a~z"]
    well, ill = (stats.norm.pdf(-1, a + k * p["a~sick"], p["a~sigma"]) * weights for k in (0, 1))
    informed = (risk * ill).sum(axis=0) / (risk * ill + (1 - risk) * well).sum(axis=0)
    table = fit.predict({"z": 1, "x": [0.5, np.nan, np.nan], "a": [np.nan, np.nan, -1]})
    assert_row(table.loc[0], *compute_mixture_moments(expit(compute_mean(p, 0.5, 1))))
    means = [(risk * weights).sum(axis=0).mean() / weights.sum(), informed.mean()]
    assert_agree(Estimate(table["mean"][1:].to_numpy(), table.sd[1:] / DRAWS**0.5), np.array(means))


def test_levels_get_a_row_each():
    fit = fit_clinic("dose ~ age")
    p = get_flat_draws(fit)
    table = fit.predict(pd.DataFrame({"age": [1.0, 2.0]}, ["a", "b"]))
    assert table.index.tolist() == [(row, level) for row in "ab" for level in DOSES]
    assert_row(
        table.loc["b", "low"], *compute_mixture_moments(expit(p["cut[low|middle]"] - 2 * p["age"]))
    )
    np.testing.assert_allclose(table["mean"].unstack().sum(axis=1), 1)


def test_a_transformed_outcome_is_predicted_on_its_own_scale():
    fit = fit_clinic("log(creat) ~ age")
    p = get_flat_draws(fit)
    means = np.exp(p["Intercept"] + p["age"] + p["sigma"] ** 2 / 2)
    assert_row(fit.predict({"age": 1}, "expected").loc[0], *compute_mixture_moments(means))
    moments = compute_mixture_moments(means, means**2 * np.expm1(p["sigma"] ** 2))
    assert_row(fit.predict({"age": 1}).loc[0], *moments, kurtosis=9)
    fit = fit_clinic("log1p(creat) ~ age")
    p = get_flat_draws(fit)
    ages = np.linspace(-3, 3, 50)
    means = np.expm1(p["Intercept"] + p["age"] * ages[20] + p["sigma"] ** 2 / 2)
    assert_row(fit.predict({"age": ages}, "expected").loc[20], *compute_mixture_moments(means))


def test_a_left_side_with_no_way_back_is_predicted_as_written():
    fit = fit_chain("I(y - z) ~ w")
    p = get_flat_draws(fit)
    expected = compute_mixture_moments(p["Intercept"] + p["w"], p["sigma"] ** 2)
    assert_row(fit.predict({"w": 1, "z": 5, "y": 0}).loc[0], *expected)
    with pytest.warns(bi.Notice, match="'y' stays missing"):
        assert fit.impute({"w": 1, "z": 5}, 1)[0].y.isna().all()


def test_an_outcome_is_read_only_where_it_predicts_another():
    fit = fit_chain(("y ~ z", "a ~ y"))
    p = get_flat_draws(fit)
    row = {"z": 0, "y": 4, "a": 9}
    first = compute_mixture_moments(p["y~Intercept"], p["y~sigma"] ** 2)
    assert_row(fit.predict(row, outcome="y").loc[0], *first)
    second = compute_mixture_moments(p["a~Intercept"] + 4 * p["a~y"], p["a~sigma"] ** 2)
    assert_row(fit.predict(row, outcome="a").loc[0], *second)
    with pytest.raises(bi.ModelError, match="outcome=: y, a"):
        fit.predict(row)


def test_with_no_formula_any_column_is_predicted_from_the_others():
    data = simulate_chain(300)[["z", "w"]].assign(w=lambda d: d.w.mask(d.index < 5))
    fit = fit_quickly(None, data, conditionals="linear")
    p = get_flat_draws(fit)
    expected = compute_mixture_moments(p["w~Intercept"] + p["w~z"], p["w~sigma"] ** 2)
    assert_row(fit.predict({"z": 1}, outcome="w").loc[0], *expected)
    with pytest.raises(bi.ModelError, match="name the column"):
        fit.predict({"z": 1})


def test_censored_values_stay_within_their_limits():
    data = simulate_chain(300).assign(w=lambda d: d.w.mask(d.w < -1))
    below = {"w": bi.Censored(below=-1)}
    fit = fit_quickly("w ~ z", data, censored=below)
    p = get_flat_draws(fit)
    row = {"z": 0.0, "w": np.nan}
    points = np.array([-1.6, -1.3, -1.1, -1])
    cdf = stats.norm.cdf(points[:, None], p["Intercept"], p["sigma"])
    sample = draw_imputations(fit, row, "w", m=200, rows=5, censored=below)
    assert_follows(sample, lambda _: (cdf / cdf[-1]).mean(axis=1), points)
    with pytest.warns(bi.Notice, match="censored="):
        fit.impute(row)


def test_a_selection_model_counts_a_missing_value_and_not_an_absent_column():
    fit = fit_quickly(
        "y ~ x",
        simulate_chain(300),
        conditionals="linear",
        selection="missing(x) ~ x",
        priors={"missing(x)~x": 1},
    )
    p = get_flat_draws(fit)
    scores = np.linspace(-6, 6, 121)[:, None]
    x = p["x~Intercept"] + p["x~sigma"] * scores
    weights = stats.norm.pdf(scores) * expit(p["missing(x)~Intercept"] + x)
    means = (x * weights).sum(axis=0) / weights.sum(axis=0), p["x~Intercept"]
    for rows, mean in zip(({"x": np.nan}, pd.DataFrame(index=[0])), means, strict=True):
        actual = fit.predict(rows).loc[0]
        expected = (p["Intercept"] + p["x"] * mean).mean()
        assert_agree(Estimate(actual["mean"], actual["sd"] / DRAWS**0.5), expected)


def test_intervals_cover_rows_that_were_held_out():
    """With missing values in columns of every kind, some of which inform earlier ones."""
    new = make_clinic_data(900).dropna(subset="score")
    table = fit_clinic().predict(new, level=0.8)
    assert_agree(new.score.between(table.lower, table.upper).mean(), expect_proportion(0.8, 300))
    assert abs(((new.score - table["mean"]) / table.sd).std() - 1) < LIMIT / np.sqrt(2 * 300)


@pytest.mark.parametrize(
    "changed",
    [
        {"smoker": True},
        {"smoker": "1.0", "age": "0"},
        {"site": pd.Categorical(["north"], ["west", "north", "south"])},
        {"dose": pd.array(["low"], "string"), "smoker": pd.array([1], "Int8")},
        {"site": " north ", "note": "carried along"},
    ],
)
def test_dtypes_may_differ_from_the_fitted_ones(changed):
    fit = fit_clinic()
    pd.testing.assert_frame_equal(fit.predict(PATIENT | changed), fit.predict(PATIENT))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"site": "nort"}, "'site' has an unseen level in row 0.*Did you mean 'north'"),
        ({"dose": 2}, "unseen level"),
        ({"smoker": 2}, "unseen level"),
        ({"creat": -1.0}, "'creat' is -1 in row 0, outside its bounds"),
        ({"creat": 0.0}, r"log\(creat\) is undefined in row 0"),
        ({"age": "old"}, "'age' holds finite numbers.*'old'"),
        ({"age": np.inf}, "finite numbers"),
        ({"age": pd.Timestamp("2020")}, "finite numbers"),
        ({"site": [["a"]]}, "one label in each cell"),
    ],
)
def test_bad_cells_are_refused(changed, message):
    for method in (fit_clinic().predict, fit_clinic().impute):
        with pytest.raises(bi.DataError, match=message):
            method(PATIENT | changed)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"Z": 1}, {}, "have 'Z' and lack 'z'"),
        ({"height": 1}, {}, "no fitted column"),
        (np.ones((2, 2)), {}, "DataFrame"),
        ({"z": 1}, {"kind": "mean"}, "'expected'"),
        ({"z": 1}, {"times": 1}, "Surv"),
        ({"z": 1}, {"outcome": "q"}, "no modelled column"),
        ({"z": 1}, {"level": 95}, "probability"),
    ],
)
def test_bad_arguments_are_refused(rows, options, message):
    with pytest.raises(bi.Error, match=message):
        fit_chain().predict(rows, **options)


def test_a_missing_offset_is_never_guessed():
    with pytest.raises(bi.DataError, match="'w' is missing in row 0, and an offset"):
        fit_chain("y ~ z + offset(w)").predict({"z": 1})


def test_rows_imputed_one_at_a_time_are_independent():
    first, second = ([f.x.iloc[0] for f in fit_chain().impute({"z": z}, 200)] for z in (0, 1))
    assert abs(np.corrcoef(first, second)[0, 1]) < LIMIT / np.sqrt(200)


@pytest.mark.slow
def test_a_value_that_a_chosen_family_rules_out_is_still_a_predictor():
    fit = fit_quickly("Temp ~ Ozone + Wind", bi.datasets.airquality())
    p = get_flat_draws(fit)
    rows = {"Ozone": -1, "Wind": [10, np.nan]}
    assert fit.imputations(1)[0].Ozone.min() > 0
    means = p["Intercept"] - p["Ozone"] + 10 * p["Wind"]
    assert_row(fit.predict(rows).loc[0], *compute_mixture_moments(means, p["sigma"] ** 2))


def test_missing_values_that_do_not_converge_are_reported(monkeypatch):
    monkeypatch.setattr("bayesimp.inference.coupled_burn_in.MAX_PASSES", 20)
    data = simulate_chain(100).assign(y=lambda d: d.z + d.w + 1e-5 * d.a)
    with pytest.warns(bi.ConvergenceWarning, match="row 0 had not converged"):
        fit_quickly("y ~ z + w", data).impute({"y": 1.0}, 2)


def test_a_loaded_fit_gives_the_same_results(tmp_path):
    fit_clinic().save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    rows = pl.DataFrame({"site": ["east", None]})
    pd.testing.assert_frame_equal(loaded.predict(rows), fit_clinic().predict(rows))
    pd.testing.assert_frame_equal(loaded.impute(rows, 1)[0], fit_clinic().impute(rows, 1)[0])


def test_shifted_fits_predict_complete_rows_only():
    shifted = fit_chain().sensitivity({"x": 1})
    expected = compute_mixture_moments(compute_mean(get_flat_draws(shifted), 2, 1))
    assert_row(shifted.predict({"z": 1, "x": 2}, "expected").loc[0], *expected)
    with pytest.raises(bi.DataError, match="deltas describe"):
        shifted.predict({"z": 1})
    with pytest.raises(bi.ModelError, match="from the fit itself"):
        shifted.impute({"z": 1})


@settings(max_examples=8)
@given(st.integers(0, 290), st.sets(st.sampled_from(["weight", "site", "dose", "score", "age"])))
def test_imputation_fills_every_missing_value_and_changes_nothing_else(start, dropped):
    whole = make_clinic_data(300).iloc[start : start + 10].set_axis(list("aabcdefghi"))
    rows = whole.drop(columns=list(dropped))
    before = rows.copy()
    first, second = fit_clinic().impute(rows, 2)
    pd.testing.assert_frame_equal(rows, before)
    pd.testing.assert_frame_equal(first[rows.columns].mask(rows.isna()), rows)
    pd.testing.assert_series_equal(first.dtypes[whole.columns], whole.dtypes)
    assert first.notna().all(axis=None) and (first.creat > 0).all()
    assert first.equals(second) == (not dropped and rows.notna().all(axis=None))


def test_a_declared_level_that_was_never_observed_is_unseen():
    data = simulate_chain(200)
    data["stage"] = pd.Categorical(np.where(data.z > 0, "II", "I"), ["I", "II", "III"], True)
    fit = fit_quickly("y ~ x + stage", data, ess=50, conditionals="linear")
    with pytest.raises(bi.DataError, match="unseen level"):
        fit.predict({"stage": "III"})


def test_a_column_may_be_held_in_the_index():
    rows = simulate_chain()[["x", "z"]].dropna()[:3]
    actual = fit_chain().predict(rows.set_index("x"))
    np.testing.assert_array_equal(actual, fit_chain().predict(rows))
