"""Checks, leave-one-out scores and missing information, against known answers."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import bayesimp as bi


def fit_model(formula, data, **options):
    return bi.Model(formula, data, **options).fit(seed=1, progress=False)


def table(rng, make, rows=600):
    z = rng.normal(size=rows)
    x = make(rng, z)
    y = x + z + rng.normal(size=rows)
    x[rng.random(rows) < expit(-0.7 + (y - y.mean()) / y.std())] = np.nan
    return pd.DataFrame({"y": y, "z": z, "x": x})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda r, z: r.normal(z**2), "a curve in z"),
        (lambda r, z: r.normal(z, np.exp(0.6 * z)), "a spread that changes with z"),
        (lambda r, z: z + r.exponential(2, len(z)), "skewed residuals"),
        (lambda r, z: r.lognormal(0.3 * z), "where none is observed"),
    ],
)
def test_a_linear_conditional_is_faulted_for_the_right_reason(rng, make, words):
    fit = fit_model("y ~ x + z", table(rng, make), conditionals="linear")
    assert words in fit.check().loc["x", "verdict"]


def test_a_right_conditional_passes_though_missing_values_depend_on_the_outcome(rng):
    tables = [table(rng, lambda r, z: r.normal(z), 300) for _ in range(12)]
    verdicts = [fit_model("y ~ x + z", t, conditionals="linear").check()["verdict"] for t in tables]
    # At a rate of 5%, more than 5 false alarms in 24 come once in a thousand.
    assert (pd.concat(verdicts) != "ok").sum() <= 5


def test_the_plot_has_two_panels_for_each_column():
    data = bi.datasets.airquality()[["Ozone", "Solar.R", "Wind"]]
    fit = fit_model("log(Ozone) ~ Solar.R + Wind", data)
    assert [len(fit.plot_check(names).axes) for names in (None, "Ozone")] == [4, 2]
    with pytest.raises(bi.ModelError, match="Ozone"):
        fit.plot_check("ozone")


def test_the_missing_information_of_a_mean_is_the_proportion_missing(rng):
    y = np.r_[rng.normal(size=600), np.full(400, np.nan)]
    actual = fit_model("y ~ 1", pd.DataFrame({"y": y})).missing_information()
    # A variance from 1,000 draws is off by 4.5%, and its proportion of the total by 0.011.
    assert actual["Intercept"] == pytest.approx(0.4, abs=4 * 0.011)


def test_complete_data_miss_no_information(rng):
    data = pd.DataFrame(rng.normal(size=(50, 2)), columns=["y", "x"])
    assert fit_model("y ~ x", data).missing_information().max() < 1e-9


def test_loo_integrates_a_missing_covariate_out(rng):
    data = table(rng, lambda r, z: r.normal(z), 200)
    fit = fit_model("y ~ x + z", data, conditionals="linear")
    groups = fit.idata["posterior"], fit.idata["conditionals"]
    p = {name: v.to_numpy().reshape(-1, 1) for g in groups for name, v in g.data_vars.items()}
    y, z, x = data.to_numpy().T
    mean = np.where(np.isnan(x), p["x~Intercept"] + p["x~z"] * z, x)
    sd = np.hypot(p["sigma"], np.isnan(x) * p["x"] * p["x~sigma"])
    density = stats.norm.logpdf(y, p["Intercept"] + p["x"] * mean + p["z"] * z, sd)
    expected = np.log(len(density)) - logsumexp(-density, axis=0)
    actual = fit.loo().elpd_i.to_numpy()
    assert np.abs(actual - expected).mean() < 0.02
    assert actual.sum() == pytest.approx(expected.sum(), abs=1)


def test_compare_puts_outcomes_on_one_scale_and_refuses_other_rows(rng):
    x = rng.normal(size=200)
    data = pd.DataFrame({"x": x, "y": rng.lognormal(x + 5, 0.5)})
    fits = {"raw": fit_model("y ~ x", data), "log": fit_model("log(y) ~ x", data)}
    fits["family"] = fit_model("y ~ x", data, family="lognormal")
    with warnings.catch_warnings(action="ignore"):  # of the raw model's outliers
        scores = bi.compare(fits)["elpd"]
    assert scores.index[-1] == "raw"
    exact = stats.lognorm.logpdf(data.y, 0.5, scale=np.exp(x + 5)).sum()
    assert scores["log"] == pytest.approx(scores["family"], abs=1)
    assert scores["log"] == pytest.approx(exact, abs=10)
    with pytest.raises(bi.ModelError, match="cannot be compared"):
        bi.compare({"all": fits["log"], "fewer": fit_model("log(y) ~ x", data[1:])})


@pytest.mark.slow
@pytest.mark.parametrize(("logged", "noise"), [(True, 0.5), (False, 0.05)])
def test_loo_integrates_missing_values_in_a_tail_or_a_narrow_region(logged, noise, rng):
    z = rng.normal(size=300)
    back = np.exp if logged else np.positive
    x = back(rng.normal(1 + 0.3 * z))
    y = rng.normal(x + z, noise)
    missing_mask = (rng.random(300) < 0.4) | (x == x.max())
    data = pd.DataFrame({"y": y, "z": z, "x": np.where(missing_mask, np.nan, x)})
    family = {"x": "lognormal" if logged else "gaussian"}
    fit = fit_model("y ~ x + z", data, conditionals="linear", family=family)
    groups = fit.idata["posterior"], fit.idata["conditionals"]
    p = {name: v.to_numpy().reshape(-1, 1)[::2] for g in groups for name, v in g.data_vars.items()}
    expected = []
    for row in np.flatnonzero(missing_mask):
        # The outcome's density is a narrow normal curve in x, so the grid is laid around that.
        centre = (y[row] - p["Intercept"] - p["z"] * z[row]) / p["x"]
        grid = centre + np.linspace(-6, 6, 121) * p["sigma"] / p["x"]
        mean = p["x~Intercept"] + p["x~z"] * z[row]
        law = (
            stats.lognorm(p["x~sigma"], 0, np.exp(mean))
            if logged
            else stats.norm(mean, p["x~sigma"])
        )
        density = law.pdf(grid) @ stats.norm.pdf(np.linspace(-6, 6, 121)) * 0.1 / p["x"][:, 0]
        expected.append(-np.log((1 / density).mean()))
    actual = fit.loo().elpd_i.to_numpy()[missing_mask]
    assert np.abs(actual - expected).max() < 0.3
    assert actual.sum() == pytest.approx(sum(expected), abs=1)


def test_loo_scores_a_censored_outcome_by_the_probability_of_its_interval(rng):
    y = rng.normal(size=300)
    data = pd.DataFrame({"y": np.where(y < -0.5, np.nan, y)})
    fit = fit_model("y ~ 1", data, censored={"y": bi.Censored(below=-0.5)})
    mean, sd = fit.summary()["mean"]
    probability = np.exp(fit.loo().elpd_i.to_numpy()[y < -0.5]).mean()
    assert probability == pytest.approx(stats.norm.cdf(-0.5, mean, sd), abs=0.01)
    with pytest.raises(bi.ModelError, match="censoring"):
        bi.compare({"censored": fit, "ignored": fit_model("y ~ 1", data)})


@pytest.mark.parametrize(("left", "least"), [("sqrt(y)", 0), ("abs(y)", -np.inf)])
def test_a_scale_with_no_density_for_the_column_is_not_compared(left, least, rng):
    data = pd.DataFrame({"y": np.maximum(rng.normal(2, 1, 300), least)})
    with pytest.raises(bi.ModelError, match="cannot be compared"):
        bi.compare({name: fit_model(f"{name} ~ 1", data) for name in ("y", left)})


def test_an_overdispersed_count_is_faulted(rng):
    z = rng.normal(size=300)
    data = pd.DataFrame(
        {"z": z, "y": rng.poisson(np.exp(4 + 0.1 * z) * rng.gamma(18, 1 / 18, 300))}
    )
    assert "more spread" in fit_model("y ~ z", data, family="poisson").check().loc["y", "verdict"]


def test_a_fixed_parameter_misses_no_information(rng):
    data = table(rng, lambda r, z: r.normal(z), 200)
    fit = fit_model("y ~ x + z", data, conditionals="linear", priors={"z": 0.3})
    assert fit.missing_information()["z"] == 0
