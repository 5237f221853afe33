"""Survival curves against the Weibull closed form and R's survfit."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly, get_summary_draws
from factors.survival.cohorts import cohort, entered, fitted
from matplotlib.figure import Figure
from monte_carlo import LIMIT, estimate_mean, estimate_sd

import bayesimp as bi
from bayesimp.analysis.summaries import compute_estimates

PLAIN = "Surv(time, event) ~ x + g"
PATIENT = {"x": 1, "g": "b"}
TIMES = np.array([0.25, 0.5, 1, 1.5, 2])
PATIENTS = pd.DataFrame({"x": [-1, 1], "g": ["a", "b"]}, ["low", "high"])

# summary(survfit(coxph(FORMULA, d), data.frame(x = 1, g = "b")), times = TIMES): the survival and
# its standard error, with `d` from cohort().to_csv(), or entered() where there is an entry.
SURVFIT = {
    PLAIN: ([0.8079, 0.6125, 0.2161, 0.0589, 0.0245], [0.0234, 0.0313, 0.0310, 0.0172, 0.0106]),
    "Surv(time, event) ~ x + strata(g)": (
        [0.8462, 0.6248, 0.1955, 0.0575, 0.0307],
        [0.0284, 0.0380, 0.0324, 0.0186, 0.0139],
    ),
    # With times = TIMES + 60.
    "Surv(entry + 60, time + 60, event) ~ x + g": (
        [0.6896, 0.5170, 0.1662, 0.0378, 0.0137],
        [0.1025, 0.0844, 0.0393, 0.0151, 0.0078],
    ),
    # survfit(Surv(time, event) ~ 1, d), which is Kaplan and Meier's.
    "Surv(time, event) ~ 1": (
        [0.8660, 0.7300, 0.4343, 0.2568, 0.1907],
        [0.0152, 0.0199, 0.0234, 0.0227, 0.0231],
    ),
}


@pytest.mark.parametrize("formula", SURVFIT)
def test_cox_curves_match_survfit(formula):
    """A smooth curve is within one standard error of the steps, and its SD is near that error.

    Both limits are for the exact posterior, so the Monte Carlo error is added to them. In the tail
    of a curve that error is 6% of the SD at ess=400, which is why this fit is longer.
    """
    expected, errors = map(np.array, SURVFIT[formula])
    fit = fit_quickly(
        formula, entered() if "entry" in formula else cohort(), ess=4000, family="cox"
    )
    with patch(
        "bayesimp.analysis.estimands.survival_curves.compute_estimates", wraps=compute_estimates
    ) as summarize:
        curve = fit.survival(PATIENT, TIMES + 60 * ("60" in formula))
    draws = summarize.call_args.args[0].reshape(
        len(TIMES), fit.idata["sample_stats"].sizes["chain"], -1
    )
    distance = np.abs(curve["mean"] - expected)
    np.testing.assert_array_less(distance, errors + LIMIT * estimate_mean(draws).error)
    ratio = curve.sd / errors
    tolerance = LIMIT * estimate_sd(draws).error / errors
    # Before the first hundred events, smoothing narrows the band.
    assert ratio.between(np.where(TIMES < 1, 0.5, 0.8) - tolerance, 1.2 + tolerance).all(), ratio
    assert (tolerance < 0.15).all(), tolerance


@pytest.mark.parametrize(
    ("formula", "shapes", "start"),
    [
        (PLAIN, ["shape", "shape"], 0),
        (f"{PLAIN} + strata(g)", ["shape[a]", "shape[b]"], 0),
        ("Surv(entry, time, event) ~ x + g", ["shape", "shape"], entered().entry.min()),
        pytest.param(
            "Surv(frail, failed) ~ x + g + (1 | centre)",
            ["shape", "shape"],
            0,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "strata", "entry", "frailty"],
)
def test_weibull_curves_have_their_closed_form(formula, shapes, start):
    fit = fitted(formula, "weibull")
    times = np.array([start, 0.5, 2, 10])
    curves = fit.survival(PATIENTS, times, level=0.8)
    assert curves.columns.tolist() == ["row", "time", "mean", "sd", "lower", "upper"]
    for (label, (x, g)), name in zip(PATIENTS.iterrows(), shapes, strict=True):
        level, slope, step, shape = get_summary_draws(
            fit, ["Intercept", "x", "g[b]", name]
        ).reshape(4, -1)
        hazard = (times[:, None] / np.exp(level + slope * x + step * (g == "b"))) ** shape
        survival = np.exp(hazard[0] - hazard)
        expected = np.c_[times, survival.mean(axis=1), np.quantile(survival, [0.1, 0.9], axis=1).T]
        actual = curves.loc[curves.row == label, ["time", "mean", "lower", "upper"]]
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_the_plot_shows_each_curve_over_the_follow_up():
    fit = fitted(PLAIN, "cox")
    ax = fit.plot_survival(PATIENTS, ax=Figure().subplots())
    curves = fit.survival(PATIENTS)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["low", "high"]
    assert len(ax.collections) == 2
    for line, label in zip(ax.lines, PATIENTS.index, strict=True):
        points = line.get_xydata()
        np.testing.assert_array_equal(points, curves.loc[curves.row == label, ["time", "mean"]])
        assert (*points[0], points[-1, 0]) == (0, 1, cohort().time.max())
        assert (np.diff(points[:, 1]) < 0).all()


def test_the_plot_puts_its_times_in_order():
    ax = fitted(PLAIN, "cox").plot_survival(PATIENT, [1, 2, 0, 1], ax=Figure().subplots())
    assert [line.get_xdata().tolist() for line in ax.lines] == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("covariates", "times", "message"),
    [
        ({"x": 1}, 1, "no column 'g'"),
        ({"x": np.nan, "g": "a"}, 1, "Give a number"),
        ({"x": 1, "g": "c"}, 1, "no observed level 'c'"),
        ({"x": [1, 2], "g": ["a"] * 3}, 1, "do not form a table"),
        ([1, "a"], 1, "as a dict"),
        (PATIENT, -1, "none of them negative"),
        (PATIENT, [[1, 2], [3]], "list of numbers"),
        (PATIENT, 3, "Follow-up ends at"),
    ],
)
def test_a_bad_curve_is_explained(covariates, times, message):
    with pytest.raises(bi.Error, match=message):
        fitted(PLAIN, "cox").survival(covariates, times)


def test_curves_need_a_survival_outcome_and_means_no_cox_one():
    with pytest.raises(bi.ModelError, match="need a Surv"):
        fit_quickly("time ~ x", cohort(), ess=50).survival(PATIENT)
    with pytest.raises(bi.ModelError, match="no single mean"):
        fitted(PLAIN, "cox").means("g")
