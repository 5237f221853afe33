"""Sensitivity analyses whose answers are known, to within three Monte Carlo standard errors."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import (
    assert_moments,
    fit_quickly,
    get_summary_draws,
    get_table_means,
    make_clinic_data,
)
from monte_carlo import (
    Estimate,
    estimate_mean,
    estimate_sd,
    get_imputed_draws,
    get_parameter_draws,
    to_numeric_codes,
)
from scipy import stats
from scipy.special import expit
from sensitivity.cases import (
    ACTIVE,
    EFFECT,
    assert_within_three_errors,
    compute_moments,
    count_stored_draws,
    get_completed_column,
    make_crossed_scores,
    make_missing_values,
    two_arms_fit,
)

import bayesimp as bi

CLINIC = ["weight", "smoker", "site", "dose", "score"]


@cache
def get_clinic_fit():
    return fit_quickly("score ~ weight + smoker + site + dose", make_clinic_data(missing=0.1))


def make_deltas(delta):
    return {name: bi.Delta({"north": delta} if name == "site" else delta) for name in CLINIC}


def test_delta_zero_gives_the_posterior_of_the_fit():
    fit = get_clinic_fit()
    shifted = fit.sensitivity(make_deltas(0)).summary()
    pd.testing.assert_frame_equal(shifted.loc[fit.summary().index], fit.summary())


def test_a_tiny_delta_is_next_to_delta_zero():
    fit = get_clinic_fit()
    shifted = get_summary_draws(fit.sensitivity(make_deltas(1e-6)), fit.summary().index)
    assert_within_three_errors(estimate_mean(shifted), get_summary_draws(fit).mean(axis=(1, 2)))
    assert_within_three_errors(estimate_sd(shifted), get_summary_draws(fit).std(axis=(1, 2)))


def test_observed_cells_never_move():
    data = make_clinic_data(missing=0.1)
    for frame in get_clinic_fit().sensitivity(make_deltas(3)).imputations(8):
        assert frame[CLINIC].notna().all(axis=None)
        pd.testing.assert_frame_equal(frame.mask(data.isna()), data)


@pytest.mark.parametrize("column", ["score", "weight", "smoker"])
def test_the_draws_of_delta_follow_its_prior(column):
    shifted = get_clinic_fit().sensitivity({column: bi.Delta(pm.Normal.dist(-1, 0.5))})
    (delta,) = get_summary_draws(shifted, [f"delta[{column}]"])
    assert_within_three_errors(estimate_mean(delta), -1)
    assert_within_three_errors(estimate_sd(delta), 0.5)
    assert stats.kstest(delta.ravel(), stats.norm(-1, 0.5).cdf).pvalue > 0.003


def test_minus_two_for_three_tenths_of_an_arm_moves_the_effect_by_minus_six_tenths():
    fit = two_arms_fit()
    shifted = fit.sensitivity({"y": bi.Delta(-2, where=ACTIVE)})
    assert_within_three_errors(
        estimate_mean(get_summary_draws(shifted, [EFFECT])),
        get_summary_draws(fit, [EFFECT]).mean() - 0.6,
    )


def test_a_prior_on_delta_adds_its_variance_times_the_squared_missing_proportion():
    fixed, uncertain = (
        get_summary_draws(
            two_arms_fit().sensitivity({"y": bi.Delta(delta, where=ACTIVE)}), [EFFECT]
        )
        for delta in (-2, pm.Normal.dist(-2, 1))
    )
    assert_within_three_errors(estimate_mean(uncertain), fixed.mean())
    assert_within_three_errors(
        estimate_mean((uncertain - uncertain.mean()) ** 2), fixed.var() + 0.09
    )


def test_doubled_odds_for_a_binary_outcome():
    data = pd.DataFrame({"y": np.r_[np.ones(180), np.zeros(420), make_missing_values(200)]})
    shifted = fit_quickly("y ~ 1", data, ess=1000).sensitivity({"y": bi.Delta(np.log(2))})
    among_missing = 0.6 / 1.3
    overall = (180 + 200 * among_missing) / 800
    assert (round(among_missing, 2), round(overall, 2)) == (0.46, 0.34)
    assert_within_three_errors(
        estimate_mean(get_imputed_draws(shifted, "y")[600:].mean(axis=0)), among_missing
    )
    assert_within_three_errors(get_table_means(shifted.marginal("y")), overall)
    assert_within_three_errors(
        estimate_mean(expit(get_summary_draws(shifted, ["Intercept"]))), overall
    )


def test_the_true_deltas_recover_a_smoking_survey():
    """The counts are from Torres (2014), before and after 15% were deleted not at random."""
    levels = ["current", "former", "never"]
    truth = np.array([3180, 3722, 9347]) / 16249
    assert truth.round(3).tolist() == [0.196, 0.229, 0.575]
    data = pd.DataFrame({"smoke": np.repeat([*levels, None], [1461, 3201, 9150, 2437])})
    fit = fit_quickly(None, data, ess=200)
    shifted = fit.sensitivity({"smoke": bi.Delta({"current": 4.00, "former": 2.02})})
    assert_within_three_errors(get_table_means(shifted.marginal("smoke").loc[levels]), truth)


def test_a_delta_on_x_propagates_to_y_and_preserves_the_slope():
    x, noise = make_crossed_scores(20, 15)
    data = pd.DataFrame(
        {
            "x": np.r_[x, make_missing_values(100)],
            "y": np.r_[2 * x + noise, make_missing_values(100)],
        }
    )
    fit = fit_quickly("y ~ x", data)
    shifted = fit.sensitivity({"x": bi.Delta(1.5)})
    before = fit.summary()["mean"]
    assert_within_three_errors(get_table_means(shifted.summary().loc[["x"]]), before["x"])
    differences = get_completed_column(shifted, "y", 400) - get_completed_column(
        fit.sensitivity({"x": bi.Delta(0)}), "y", 400
    )
    error = get_table_means(shifted.marginal("y")).error
    assert_within_three_errors(Estimate(differences.mean(), error), 2 * 1.5 / 4)


def test_a_delta_on_an_auxiliary_variable_moves_the_outcomes_missing_beside_it():
    """Half of the variance of `a` is that of y, so y moves by half of delta."""
    y, noise = make_crossed_scores(20, 15)
    data = pd.DataFrame(
        {
            "y": np.r_[y, make_missing_values(100)],
            "a": np.r_[y + noise, make_missing_values(80), np.linspace(-2, 2, 20)],
        }
    )
    fit = fit_quickly("y ~ 1", data, auxiliary=["a"], conditionals="linear")
    shifted, unshifted = (fit.sensitivity({"a": bi.Delta(delta)}) for delta in (2, 0))
    p = get_parameter_draws(fit)
    slope = p["a~y"] * p["sigma"] ** 2 / ((p["a~y"] * p["sigma"]) ** 2 + p["a~sigma"] ** 2)
    assert slope.mean() == pytest.approx(0.5, abs=0.02)
    expected = p["Intercept"].mean() + 2 * slope.mean() * 80 / 400
    assert_within_three_errors(estimate_mean(get_summary_draws(shifted, ["Intercept"])), expected)
    np.testing.assert_array_equal(
        get_completed_column(shifted, "y")[:, 380:], get_completed_column(unshifted, "y")[:, 380:]
    )


def _compute_bernoulli_logp(y, x, intercept, slope):
    eta = intercept + slope * x
    return y * eta - np.log1p(np.exp(eta))


def _compute_poisson_logp(y, x, intercept, slope):
    eta = intercept + slope * x
    return y * eta - np.exp(eta)


def _compute_ordinal_logp(y, x, slope, first, second):
    low, high = (1 / (1 + np.exp(slope * x - cut)) for cut in (first, second))
    return np.log(np.where(y == 0, low, np.where(y == 1, high - low, 1 - high)))


LIKELIHOODS = {
    "bernoulli": _compute_bernoulli_logp,
    "poisson": _compute_poisson_logp,
    "ordinal": _compute_ordinal_logp,
}
# Two SDs of the latent logistic variable; for a count, 2 on the scale of its link.
TWO_SDS = {"bernoulli": 2 * np.pi / 3**0.5, "poisson": 2.0, "ordinal": 2 * np.pi / 3**0.5}


def make_regression_data(family):
    rng = np.random.default_rng(1)
    x = rng.normal(size=200)
    latent = 0.6 * x + rng.logistic(size=200)
    y = {
        "bernoulli": latent > 0,
        "poisson": rng.poisson(np.exp(0.5 + 0.4 * x)),
        "ordinal": np.digitize(latent, [-1, 1]),
    }
    return pd.DataFrame({"x": x, "y": y[family]}, dtype=float)


def refit_frames(family, frames, initial_draws):
    """The posterior means and SDs given each completed data set, with flat priors."""
    x, y = (np.array([to_numeric_codes(frame[name]) for frame in frames])[:, None] for name in "xy")

    def log_density(*parameters):
        return LIKELIHOODS[family](y, x, *(p[..., None] for p in parameters)).sum(axis=-1)

    return compute_moments(log_density, initial_draws)


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_the_refits_of_the_next_test_are_those_of_the_sampler(family):
    data = make_regression_data(family)
    draws = get_summary_draws(fit_quickly("y ~ x", data, family=family))
    (means,), (sds,) = refit_frames(family, [data], draws)
    assert_moments(draws, means, sds)


@pytest.mark.parametrize("column", ["y", "x"])
@pytest.mark.parametrize("family", LIKELIHOODS)
@pytest.mark.slow
def test_the_fast_update_is_within_a_tenth_of_an_sd_of_full_refits(family, column):
    """Both are measured from their value at delta 0, where they differ by sampling noise alone."""
    data = make_regression_data(family)
    data.loc[:59, column] = np.nan
    fit = fit_quickly("y ~ x", data, family=family, ess=100)
    rows = fit.summary().index
    errors = []
    for sds in (0, -1, 1):
        delta = bi.Delta(2 * sds, scale="sd") if column == "x" else bi.Delta(sds * TWO_SDS[family])
        shifted = fit.sensitivity({column: delta})
        fast = get_summary_draws(shifted, rows)
        means, _ = refit_frames(family, shifted.imputations(count_stored_draws(shifted)), fast)
        errors.append((fast.mean(axis=(1, 2)) - means.mean(axis=0)) / fast.std(axis=(1, 2)))
    assert np.abs(np.array(errors[1:]) - errors[0]).max() < 0.1


def test_a_half_censored_lognormal_covariate_gives_an_unbiased_slope():
    log_x, noise = make_crossed_scores(30, 10)
    data = pd.DataFrame({"x": np.where(log_x < 0, np.nan, np.exp(log_x)), "y": 1 + log_x + noise})
    assert data.x.isna().mean() == 0.5
    fit = fit_quickly("y ~ log(x)", data, censored={"x": bi.Censored(below=1)})
    assert_within_three_errors(get_table_means(fit.summary().loc[["log(x)"]]), 1)
