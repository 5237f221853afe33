"""Whole analyses through `Model`, against answers known by other means."""

import numpy as np
import pandas as pd
import pytest
from examples import (
    DOSES,
    add_blank_rows,
    assert_moments,
    assert_same_draws,
    fit_quickly,
    get_summary_draws,
    get_table_means,
    make_clinic_data,
    solve_least_squares,
)
from monte_carlo import Estimate, assert_agree, assert_recovers, estimate_mean
from scipy.special import expit

import bayesimp as bi

DATA = make_clinic_data()
FULL = make_clinic_data(missing=0)
# Each right side, with its terms computed by hand. All their coefficients are 1.
TERMS = {
    "x * z": lambda d: [d.x, d.z, d.x * d.z],
    "x * w": lambda d: [d.x, d.w, d.x * d.w],
    "x * g": lambda d: [d.x, d.g == "b", d.x * (d.g == "b")],
    "x + I(x**2)": lambda d: [d.x, d.x**2],
    "x + x^2": lambda d: [d.x, d.x**2],
    "log(p) + z": lambda d: [np.log(d.p), d.z],
    "sqrt(p)": lambda d: [np.sqrt(d.p)],
    "exp(x)": lambda d: [np.exp(d.x)],
    "I(x/w)": lambda d: [d.x / d.w],
    "C(g, ref='b')": lambda d: [d.g == "a"],
}


def simulate_covariates(rng, rows=300):
    return pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "w": rng.normal(3, 0.5, rows),
            "p": rng.lognormal(0, 0.7, rows),
            "g": rng.choice(["a", "b"], rows),
            "z": rng.normal(size=rows),
        }
    )


def ampute_where_y_is_high(data, rng):
    """Missing at random, in a way that biases an analysis of the complete rows."""
    probability = 0.5 * expit(3 * (data.y - data.y.median()) / data.y.std())
    return data.assign(
        **{name: data[name].mask(rng.random(len(data)) < probability) for name in "xwpg"}
    )


@pytest.mark.parametrize("right_side", TERMS)
@pytest.mark.slow
def test_terms_of_incomplete_variables(right_side, rng):
    data = simulate_covariates(rng)
    data["y"] = 1 + sum(TERMS[right_side](data)) + rng.normal(0, 0.7, len(data))
    fit = fit_quickly(f"y ~ {right_side}", ampute_where_y_is_high(data, rng), conditionals="linear")
    summary = fit.summary()
    truth = np.where(summary.index == "sigma", 0.7, 1)
    assert_agree(Estimate(summary["mean"].to_numpy(), summary.sd.to_numpy()), truth)

    # The posterior mean is the mean, over completed data, of least squares.
    estimates = [solve_least_squares(d.y, *TERMS[right_side](d))[0] for d in fit.imputations(m=100)]
    by_chain = np.reshape(estimates, (25, 4, -1)).T
    assert_agree(estimate_mean(get_summary_draws(fit)[:-1]), estimate_mean(by_chain))


@pytest.mark.parametrize("basis", ["poly(x, 2)", "bs(x, df=4)", "ns(x, df=4)"])
@pytest.mark.slow
def test_a_basis_of_an_incomplete_variable_follows_a_curve(basis, rng):
    data = simulate_covariates(rng)
    data["y"] = data.x + 0.5 * data.x**2 + rng.normal(0, 0.5, len(data))
    fit = fit_quickly(f"y ~ {basis}", ampute_where_y_is_high(data, rng), conditionals="linear")
    assert_recovers(fit, {"sigma": 0.5, "x~Intercept": 0, "x~sigma": 1}, max_sd=[0.04, 0.1, 0.075])


def test_an_incomplete_exposure_as_an_offset(rng):
    data = simulate_covariates(rng)
    data["y"] = rng.poisson(data.p * np.exp(1 + 0.5 * data.z))
    fit = fit_quickly("y ~ z + offset(log(p))", ampute_where_y_is_high(data, rng), family="poisson")
    assert_recovers(
        fit,
        {"Intercept": 1, "z": 0.5, "p~Intercept": 0, "p~sigma": 0.7},
        max_sd=[0.06, 0.05, 0.07, 0.05],
    )


def test_nothing_missing_is_least_squares():
    fit = fit_quickly("score ~ weight + age * smoker", FULL)
    terms = FULL.weight, FULL.age, FULL.smoker, FULL.age * FULL.smoker
    assert_moments(get_summary_draws(fit)[:-1], *solve_least_squares(FULL.score, *terms))
    pd.testing.assert_frame_equal(fit.imputations(m=1)[0], FULL)


@pytest.mark.parametrize(
    ("formula", "options", "y"),
    [
        ("score ~ age", {}, DATA.score),
        ("log(creat) ~ age", {}, np.log(DATA.creat)),
        ("creat ~ age", {"family": "lognormal"}, np.log(DATA.creat)),
        ("sqrt(creat) ~ age", {}, np.sqrt(DATA.creat)),
        ("score ~ age + offset(share)", {}, DATA.score - DATA.share),
    ],
)
def test_missing_outcomes_leave_least_squares_on_the_rest(formula, options, y):
    fit = fit_quickly(formula, DATA, auxiliary=[], **options)
    assert_moments(
        get_summary_draws(fit)[:-1], *solve_least_squares(y.dropna(), DATA.age[y.notna()])
    )


@pytest.mark.parametrize("column", ["score", "weight", "site"])
def test_one_missing_cell(column):
    data = FULL.assign(**{column: FULL[column].mask(FULL.index == 4)})
    fit = fit_quickly("score ~ weight + site", data)
    assert_recovers(
        fit, {"weight": 1, "site[north]": 1, "site[west]": 0}, max_sd=[0.16, 0.35, 0.35]
    )
    frames = fit.imputations(m=40)
    assert len({frame.loc[4, column] for frame in frames}) > 1
    pd.testing.assert_frame_equal(frames[0].drop(4), FULL.drop(4))


@pytest.mark.slow
def test_every_missing_value_marker_gives_the_same_fit():
    formula = "score ~ weight + smoker + site"
    expected = None
    for data in [
        DATA,
        DATA.convert_dtypes(),
        DATA.astype(object).where(DATA.notna(), None),
        DATA.astype(object).where(DATA.notna(), pd.NA),
    ]:
        summary = fit_quickly(formula, data).summary()
        expected = summary if expected is None else expected
        pd.testing.assert_frame_equal(summary, expected)


def test_blank_rows_are_imputed_and_leave_the_fit_unchanged():
    formula = "score ~ weight + age + site"
    modelled = ["score", "weight", "age", "site"]
    fit = fit_quickly(formula, add_blank_rows(DATA, 100))
    assert_same_draws(get_summary_draws(fit), get_summary_draws(fit_quickly(formula, DATA)))
    assert_agree(get_table_means(fit.marginal("age")), np.array([DATA.age.mean()]))
    (frame,) = fit.imputations(m=1)
    assert frame[modelled].notna().sum().tolist() == [300] * 4


def test_blank_rows_beside_a_column_that_no_family_could_model():
    """The mean of the blank rows varies with the population's mean and about it, equally."""
    data = FULL.assign(ward=[f"w{row % 60}" for row in range(200)])
    fit = fit_quickly("score ~ age + ward", add_blank_rows(data, 200))
    assert "200 blank rows" in str(fit)
    frames = fit.imputations(m=200)
    assert frames[0][["score", "age", "ward"]].notna().sum().tolist() == [400] * 3
    means = np.reshape([frame.age[:200].mean() for frame in frames], (1, 1, -1))
    assert_moments(means, [data.age.mean()], [data.age.std() * np.sqrt(2 / 200)])


def test_an_unobserved_middle_level_of_an_outcome():
    data = DATA.assign(dose=DATA.dose.mask(DATA.dose == "middle"))
    fit = fit_quickly("dose ~ age", data)
    lower, upper = get_summary_draws(fit, ["cut[low|middle]", "cut[middle|high]"])
    assert (lower < upper).all()
    assert list(fit.marginal("dose").index) == DOSES
    assert fit.marginal("dose").loc["middle", "mean"] < 3 / data.dose.count()


def test_an_unobserved_middle_level_of_a_covariate():
    data = DATA.assign(dose=DATA.dose.mask(DATA.dose == "middle"))
    fit = fit_quickly("score ~ weight + dose", data)
    assert_recovers(fit, {"weight": 1, "dose[high]": 0}, max_sd=[0.22, 0.5])
    assert fit.imputations(m=1)[0].dose.dtype == data.dose.dtype


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("sigma", "`sigma`"),
        ("Intercept", "`Intercept`"),
        ("blood pressure", "blood pressure"),
        ("chain", "chain"),
        ("mg/dl", "mg/dl"),
        ("größe", "größe"),
    ],
)
def test_a_columns_name_changes_only_its_row(name, row):
    fit = fit_quickly(f"score ~ `{name}`", DATA.rename(columns={"weight": name}))
    assert list(fit.summary().index) == ["Intercept", row, "sigma"]
    np.testing.assert_allclose(
        get_summary_draws(fit), get_summary_draws(fit_quickly("score ~ weight", DATA))
    )
    assert fit.imputations(m=1)[0][name].notna().all()


def test_values_scaled_by_a_million():
    fit = fit_quickly("score ~ weight + age", FULL[["score", "weight", "age"]] * 1e6)
    means, sds = solve_least_squares(FULL.score * 1e6, FULL.weight * 1e6, FULL.age * 1e6)
    assert_moments(get_summary_draws(fit)[:-1], means, sds)


def test_years_and_their_squares_are_fitted_as_if_centred(rng):
    t = rng.normal(0, 5, 200)
    data = pd.DataFrame({"y": 0.3 * t + 0.03 * t**2 + rng.normal(size=200), "year": t})
    data.loc[:29, "year"] = np.nan
    formula = "y ~ year + I(year**2)"
    years = get_summary_draws(fit_quickly(formula, data.assign(year=data.year + 2000)))
    recentre = [[1, 2000, 2000**2, 0], [0, 1, 4000, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert_same_draws(
        np.tensordot(recentre, years, 1), get_summary_draws(fit_quickly(formula, data))
    )


@pytest.fixture
def wide_data(rng):
    data = pd.DataFrame(rng.normal(size=(400, 120))).add_prefix("v")
    return data.assign(y=data.v0 - data.v1 + rng.normal(size=400))


@pytest.mark.slow
def test_120_covariates(wide_data):
    wide_data.loc[:39, "v0"] = np.nan
    truth = dict.fromkeys(wide_data.columns[:-1], 0) | {"v0": 1, "v1": -1, "sigma": 1}
    assert_recovers(fit_quickly("y ~ .", wide_data), truth, max_sd=0.1)


def test_a_blank_row_adds_no_regression_among_120_covariates(wide_data):
    padded = add_blank_rows(wide_data, 1)
    assert len(bi.Model("y ~ .", padded).plan.parameter_names) < 1000
    means, _ = solve_least_squares(wide_data.y, wide_data.drop(columns="y"))
    assert_agree(estimate_mean(get_summary_draws(fit_quickly("y ~ .", padded))[:-1]), means)


def test_a_tiny_sample_converges_to_wide_intervals():
    data = pd.DataFrame({"y": [1, 2, 3.5, 4, None, 3, 0], "x": [1, None, 3, 5, 4, 2, 2]})
    complete = data.dropna()
    slope = np.polyfit(complete.x, complete.y, 1)[0]
    row = fit_quickly("y ~ x", data).summary().loc["x"]
    assert row.lower < min(0, slope) < max(0, slope) < row.upper
    assert row.upper - row.lower < 10 * complete.y.std() / complete.x.std()


def test_a_covariate_that_is_mostly_missing():
    data = FULL.assign(weight=FULL.weight.where(FULL.index < 50))
    assert_recovers(
        fit_quickly("score ~ weight + age", data), {"weight": 1, "age": 0.5}, max_sd=[0.27, 0.2]
    )


def test_several_outcomes_share_an_incomplete_covariate(rng):
    data = simulate_covariates(rng)
    data["y"] = 1 + data.x + rng.normal(size=300)
    data["sick"] = rng.random(300) < expit(-data.x)
    fit = fit_quickly(["y ~ x", "sick ~ x"], ampute_where_y_is_high(data, rng))
    truth = {"y~Intercept": 1, "y~x": 1, "y~sigma": 1, "sick~Intercept": 0, "sick~x": -1}
    assert list(fit.summary().index) == list(truth)
    assert_recovers(fit, truth, max_sd=[0.1, 0.09, 0.07, 0.21, 0.29])


def test_an_auxiliary_removes_bias_and_the_slope_stays_marginal(rng):
    """Adjusted for `a`, the slope of `x` would be 0. In the complete rows it is too small."""
    x = rng.normal(size=1000)
    a = x + rng.normal(size=1000)
    y = a + rng.normal(0, 0.7, 1000)
    data = pd.DataFrame({"y": np.where(rng.random(1000) < expit(2 * a - 1), np.nan, y), "x": x})
    fit = fit_quickly("y ~ x", data.assign(a=a), auxiliary=["a"])
    assert list(fit.summary().index) == ["Intercept", "x", "sigma"]
    assert_recovers(
        fit, {"Intercept": 0, "x": 1, "sigma": np.hypot(1, 0.7)}, max_sd=[0.08, 0.075, 0.06]
    )
    complete_case = fit_quickly("y ~ x", data).summary().loc["Intercept"]
    assert complete_case["mean"] < -4.5 * complete_case.sd


def test_an_auxiliary_changes_nothing_when_nothing_is_missing():
    fit = fit_quickly("score ~ age", FULL, auxiliary=["proxy"])
    assert_moments(get_summary_draws(fit)[:-1], *solve_least_squares(FULL.score, FULL.age))


def test_a_written_conditional_imputes_along_its_curve(rng):
    z = rng.normal(size=300)
    x = z**2 + rng.normal(0, 0.5, 300)
    data = pd.DataFrame({"y": x + z + rng.normal(size=300), "x": x, "z": z})
    data.loc[:119, "x"] = np.nan
    fit = fit_quickly("y ~ x + z", data, conditionals=["x ~ z + I(z**2)"])
    assert_recovers(
        fit,
        {"x": 1, "z": 1, "sigma": 1, "x~I(z**2)": 1, "x~sigma": 0.5},
        max_sd=[0.07, 0.1, 0.07, 0.04, 0.04],
    )


def test_the_order_of_gaussian_covariates_hardly_matters():
    first, second = (
        get_summary_draws(
            fit_quickly("score ~ weight + creat", DATA, conditionals="linear", order=order)
        )
        for order in (["weight", "creat"], ["creat", "weight"])
    )
    assert_same_draws(first, second)


def test_the_data_are_neither_modified_nor_read_again():
    data = DATA.copy()
    model = bi.Model("score ~ weight + site", data)
    first = model.fit(seed=1, ess=400, progress=False)
    (expected,) = first.imputations(m=1)
    pd.testing.assert_frame_equal(data, DATA)
    data.loc[:, ["score", "age"]] = 0.0
    second = model.fit(seed=1, ess=400, progress=False)
    pd.testing.assert_frame_equal(second.summary(), first.summary())
    pd.testing.assert_frame_equal(second.imputations(m=1)[0], expected)


@pytest.mark.parametrize(
    ("option", "value"),
    [("seed", -1), ("ess", 0), ("chains", 1.5), ("draws", "many"), ("tune", 0), ("device", "tpu")],
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(bi.Error, match=f"{option}.*{value}"):
        bi.Model("score ~ age", DATA).fit(**{option: value})
