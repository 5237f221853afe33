"""Estimates against R's survival package, and with missing values against the truth."""

import numpy as np
import pandas as pd
import pytest
from examples import assert_same_draws, fit_quickly, get_summary_draws, get_table_means
from factors.survival.cohorts import SHAPE, SLOPE, STEP, cohort, fitted
from monte_carlo import LIMIT, Estimate, assert_agree, assert_recovers
from scipy.special import expit

import bayesimp as bi

PLAIN = "Surv(time, event) ~ x + g"

# Each row's estimate and standard error. `d` is read from cohort().to_csv(), and `e` is
# subset(d, entry < time). A shape is 1 / scale, and its error is that of Log(scale) times itself.
SURVREG = {
    # survreg(Surv(time, event) ~ x + g, d)
    PLAIN: {
        "Intercept": (0.1087, 0.0492),
        "x": (-0.4900, 0.0387),
        "g[b]": (0.1233, 0.0705),
        "shape": (1.5269, 0.0664),
    },
    # survreg(Surv(floor, exact, type = "left") ~ x + g, d)
    "Surv(floor, exact, type='left') ~ x + g": {
        "Intercept": (0.0873, 0.0422),
        "x": (-0.4830, 0.0298),
        "g[b]": (0.1765, 0.0582),
        "shape": (1.5413, 0.0590),
    },
    # survreg(Surv(left, right, type = "interval2") ~ x + g, d)
    "Surv(left, right, type='interval') ~ x + g": {
        "Intercept": (0.1278, 0.0502),
        "x": (-0.4923, 0.0404),
        "g[b]": (0.0903, 0.0717),
        "shape": (1.5205, 0.0750),
    },
    # survreg(Surv(time, event) ~ x + g + strata(g), d)
    f"{PLAIN} + strata(g)": {
        "Intercept": (0.1079, 0.0508),
        "x": (-0.4882, 0.0386),
        "g[b]": (0.1234, 0.0704),
        "shape[a]": (1.4795, 0.0888),
        "shape[b]": (1.5814, 0.0974),
    },
}
COXPH = {
    # coxph(Surv(time, event) ~ x + g, d)
    PLAIN: {"x": (0.7530, 0.0620), "g[b]": (-0.1777, 0.1077)},
    # The same, since a partial likelihood depends only on the order of the times.
    "Surv(time**4, event) ~ x + g": {"x": (0.7530, 0.0620), "g[b]": (-0.1777, 0.1077)},
    # coxph(Surv(time, event) ~ x + strata(g), d)
    "Surv(time, event) ~ x + strata(g)": {"x": (0.7466, 0.0620)},
    # coxph(Surv(entry + 60, time + 60, event) ~ x + g, e)
    "Surv(entry + 60, time + 60, event) ~ x + g": {"x": (0.8192, 0.0779), "g[b]": (-0.069, 0.1306)},
    # coxph(Surv(entry, time, event) ~ x + strata(g), e)
    "Surv(entry, time, event) ~ x + strata(g)": {"x": (0.8136, 0.0780)},
}


def assert_matches(fit, results):
    """Means within 0.2 posterior SDs and SDs within 5%, each plus its Monte Carlo error."""
    table = fit.summary().loc[list(results)]
    estimates, errors = np.transpose(list(results.values()))
    distance = (table["mean"] - estimates) / table.sd
    ratio = table.sd / errors
    assert (distance.abs() < 0.2 + LIMIT / np.sqrt(table.ess_bulk)).all(), distance
    assert ((ratio - 1).abs() < 0.05 + LIMIT / np.sqrt(2 * table.ess_tail)).all(), ratio


@pytest.mark.parametrize("formula", SURVREG)
def test_weibull_matches_survreg(formula):
    fit = fitted(formula, "weibull")
    assert fit.summary().index.tolist() == list(SURVREG[formula])
    assert_matches(fit, SURVREG[formula])


@pytest.mark.parametrize("formula", COXPH)
def test_cox_matches_coxph(formula):
    fit = fitted(formula, "cox")
    assert fit.summary().index.tolist() == list(COXPH[formula])
    assert_matches(fit, COXPH[formula])


def test_tied_times_match_efrons_approximation():
    # coxph(Surv(ceiling(20 * time), event) ~ x + g, d)
    fit = fit_quickly(PLAIN, cohort().assign(time=lambda d: np.ceil(20 * d.time)))
    assert_matches(fit, {"x": (0.7612, 0.0624), "g[b]": (-0.1739, 0.1077)})


@pytest.mark.slow
def test_a_frailty_matches_coxph():
    # coxph(Surv(frail, failed) ~ x + g + frailty(centre, dist = "gaussian"), d)
    fit = fitted("Surv(frail, failed) ~ x + g + (1 | centre)", "cox")
    assert_matches(fit, {"x": (0.7936, 0.0655), "g[b]": (-0.2345, 0.1145)})
    # From 25 centres the posterior of an SD is skewed, so its mean lies above an estimate.
    mean, sd = fit.summary().loc["sd(Intercept|centre)", ["mean", "sd"]]
    assert abs(mean - np.sqrt(0.5386)) < 0.75 * sd


def truth(family):
    if family == "cox":
        return {"x": SLOPE, "g[b]": STEP}
    return {"Intercept": 0, "x": -SLOPE / SHAPE, "g[b]": -STEP / SHAPE, "shape": SHAPE}


@pytest.mark.slow
def test_a_weibull_frailty_is_on_the_scale_of_log_time():
    fit = fitted("Surv(frail, failed) ~ x + g + (1 | centre)", "weibull")
    assert_recovers(fit, truth("weibull") | {"sd(Intercept|centre)": 0.7 / SHAPE})


@pytest.mark.parametrize(
    "outcome", ["Surv(floor, exact, type='left')", "Surv(left, right, type='interval')"]
)
def test_cox_with_times_that_coxph_does_not_take(outcome):
    """The hazard is Weibull's, so a log hazard ratio is near survreg's slope times its shape."""
    formula = f"{outcome} ~ x + g"
    table = fitted(formula, "cox").summary()
    results = SURVREG[formula]
    expected = [-results[row][0] * results["shape"][0] for row in table.index]
    assert ((table["mean"] - expected).abs() < 0.75 * table.sd).all()


def simulate_incomplete_cohort(rows):
    """Covariates are mostly missing where the event came early, which biases complete cases."""
    rng = np.random.default_rng(1)
    data = cohort(rows)
    data["marker"] = data.x + data.event + rng.normal(0, 0.3, rows)
    for name in ("x", "g"):
        data[name] = data[name].mask(rng.random(rows) < 0.7 * expit(3 - 5 * data.time))
    return data


@pytest.mark.parametrize("family", ["weibull", "cox"])
def test_incomplete_covariates_recover_the_truth(family):
    fit = fit_quickly(PLAIN, simulate_incomplete_cohort(1000), ess=200, family=family)
    assert_recovers(
        fit, truth(family), max_sd=[0.08, 0.15] if family == "cox" else [0.065, 0.05, 0.1, 0.08]
    )
    table = fit.marginal("x")
    whole = cohort(1000).x.mean()
    assert_agree(Estimate(table["mean"].to_numpy(), table.sd.to_numpy()), whole)
    assert (
        abs(table["mean"].item() - whole)
        < abs(simulate_incomplete_cohort(1000).x.mean() - whole) / 2
    )


def test_an_auxiliary_variable_sharpens_the_imputations():
    data = simulate_incomplete_cohort(400)
    fit = fit_quickly(PLAIN, data, ess=100, auxiliary=["marker"])
    assert_recovers(fit, truth("cox"), max_sd=[0.12, 0.23])
    missing_mask = data.x.isna()
    imputed = np.mean([frame.x[missing_mask] for frame in fit.imputations(40)], axis=0)
    # Given the outcome alone x has an SD near 0.9, and given the marker too, under 0.3.
    assert np.std(imputed - cohort(400).x[missing_mask]) < 0.4


@pytest.mark.parametrize("family", ["weibull", "cox"])
@pytest.mark.slow
def test_a_delta_on_covariates_agrees_with_a_refit_of_its_imputations(family):
    fit = fit_quickly(PLAIN, simulate_incomplete_cohort(400), ess=200, family=family)
    np.testing.assert_allclose(
        get_summary_draws(fit.sensitivity({"x": 0}))[:-1], get_summary_draws(fit), atol=1e-8
    )
    shifted = fit.sensitivity({"g": bi.Delta(1), "x": bi.Delta(-1.5)})
    stacked = pd.concat(shifted.imputations(10), ignore_index=True)
    refit = fit_quickly(PLAIN, stacked, ess=50, family=family).summary()
    table = shifted.summary().loc[refit.index]
    # The spread between imputations is at most the whole posterior's.
    pooled = Estimate(refit["mean"].to_numpy(), table.sd.to_numpy() / np.sqrt(10))
    assert_agree(get_table_means(table), pooled, table.index)
    assert abs(table["mean"]["x"] - fit.summary()["mean"]["x"]) > 4 * table.sd["x"]


@pytest.mark.parametrize("family", ["weibull", "cox"])
def test_units_of_time_and_labels_of_status_change_nothing(family):
    data = cohort().assign(state=lambda d: d.event.map({0: "alive", 1: "dead"}))
    fit = fit_quickly('Surv(time * 86400, state == "dead") ~ x + g', data, family={"time": family})
    rows = ["x", "g[b]"]
    assert_same_draws(get_summary_draws(fit, rows), get_summary_draws(fitted(PLAIN, family), rows))
