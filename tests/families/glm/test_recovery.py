"""With covariates missing at random given the outcome, the posterior covers the truth."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from monte_carlo import Estimate, assert_agree, assert_recovers
from scipy import stats
from scipy.special import expit, logit, ndtr

import bayesimp as bi

pytestmark = pytest.mark.slow

SIZE = 1500
TRUTH = {"Intercept": -0.5, "x": 0.6, "z": -0.4}


def simulate_covariates(rng):
    data = pd.DataFrame({"z": rng.binomial(1, 0.5, SIZE), "n": rng.integers(1, 12, SIZE)})
    data["x"] = 0.5 * data.z + rng.normal(size=SIZE)
    return data, -0.5 + 0.6 * data.x - 0.4 * data.z


def remove_values(rng, data, name, cause):
    """About 40% go missing, mostly where `cause` is large, which biases complete cases."""
    score = (cause - cause.mean()) / cause.std()
    return data.assign(**{name: data[name].mask(rng.random(SIZE) < expit(1.5 * score - 0.5))})


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_a_binary_outcome(link, rng):
    data, eta = simulate_covariates(rng)
    data["y"] = rng.binomial(1, ndtr(eta) if link == "probit" else -np.expm1(-np.exp(eta)))
    fit = fit_quickly("y ~ x + z", remove_values(rng, data, "x", data.y), ess=100, link=link)
    assert_recovers(fit, TRUTH, max_sd=0.14)


def test_a_risk_ratio(rng):
    data, eta = simulate_covariates(rng)
    data["y"] = rng.binomial(1, np.exp(eta / 2 - 1.25))
    fit = fit_quickly("y ~ x + z", remove_values(rng, data, "x", data.y), ess=100, link="log")
    assert_recovers(fit, {"Intercept": -1.5, "x": 0.3, "z": -0.2}, max_sd=0.16)


def test_a_gaussian_outcome_with_a_log_link(rng):
    data, eta = simulate_covariates(rng)
    data["y"] = np.exp(eta) + rng.normal(0, np.exp(-0.7 + 0.3 * data.z))
    data = remove_values(rng, data, "x", data.y)
    fit = fit_quickly("y ~ x + z", data, ess=100, link="log", parameter_formulas={"sigma": "z"})
    assert_recovers(fit, TRUTH | {"sigma[z]": 0.3}, max_sd=0.08)


def test_an_ordinal_outcome_with_groups(rng):
    data, eta = simulate_covariates(rng)
    data["site"] = np.arange(SIZE) % 50
    latent = eta + rng.normal(0, 0.5, 50)[data.site] + rng.normal(size=SIZE)
    data["y"] = np.digitize(latent, [-1.5, -0.5, 0.5])
    data = remove_values(rng, data, "x", data.y)
    fit = fit_quickly("y ~ x + z + (1 | site)", data, ess=100, family="ordinal", link="probit")
    truth = {"x": 0.6, "z": -0.4, "cut[1|2]": 0, "sd(Intercept|site)": 0.5}
    assert_recovers(fit, truth, max_sd=0.13)


def test_a_binomial_outcome_with_groups(rng):
    data, eta = simulate_covariates(rng)
    data["site"] = np.arange(SIZE) % 50
    data["y"] = rng.binomial(data.n, expit(eta + rng.normal(0, 0.5, 50)[data.site]))
    data = remove_values(rng, data, "x", data.y / data.n)
    fit = fit_quickly("p(y, n) ~ x + z + (1 | site)", data, ess=100)
    assert_recovers(fit, TRUTH | {"sd(Intercept|site)": 0.5}, max_sd=0.12)


def test_missing_successes_with_an_auxiliary_variable(rng):
    data, eta = simulate_covariates(rng)
    data["y"] = rng.binomial(data.n, expit(eta))
    data["proxy"] = data.y + rng.normal(size=SIZE)
    data = remove_values(rng, data, "y", data.proxy)
    fit = fit_quickly("p(y, n) ~ x + z", data, ess=100)
    assert_recovers(fit, TRUTH, max_sd=0.08)
    shifted = fit.sensitivity({"y": 1.0})
    before, after = (
        np.mean([frame.y[data.y.isna()] for frame in each.imputations(100)], axis=0)
        for each in (fit, shifted)
    )
    trials = data.n[data.y.isna()].to_numpy()
    expected = trials * expit(logit(before / trials) + 1)
    assert_agree(Estimate((after - expected).mean(), stats.sem(after - expected)), 0)
    frames = pd.concat([*fit.imputations(5), *shifted.imputations(5)])
    assert frames.y.between(0, frames.n).all()


def test_columns_computed_from_the_successes_are_not_auxiliary(rng):
    data, eta = simulate_covariates(rng)
    data["y"] = rng.binomial(data.n, expit(eta))
    data = data.assign(failures=data.n - data.y, percent=(100 * data.y / data.n).round(1))
    model = bi.Model("p(y, n) ~ x + z", remove_values(rng, data, "x", data.percent))
    assert model.plan.automatic_auxiliaries == ()


def test_binomial_and_probit_conditionals(rng):
    data, eta = simulate_covariates(rng)
    data["k"] = rng.binomial(data.n, expit(eta))
    data["b"] = rng.binomial(1, ndtr(eta))
    data["y"] = 0.5 * data.k + data.b + data.x + rng.normal(size=SIZE)
    data = remove_values(rng, remove_values(rng, data, "k", data.y), "b", data.y)
    conditionals = ["p(k, n) ~ x + z"]
    fit = fit_quickly("y ~ k + b + x", data, 100, conditionals=conditionals, link={"b": "probit"})
    truth = {"k": 0.5, "b": 1, "x": 1, "k~x": 0.6, "k~z": -0.4, "b~x": 0.6}
    assert_recovers(fit, truth, max_sd=0.12)


def test_a_censored_outcome_with_groups(rng):
    data, eta = simulate_covariates(rng)
    data["site"] = np.arange(SIZE) % 50
    latent = eta + rng.normal(0, 0.5, 50)[data.site] + rng.normal(size=SIZE)
    data["y"] = latent.clip(-1, 1)
    data["status"] = np.select([latent < -1, latent > 1], ["left", "right"], "none")
    data = remove_values(rng, data, "x", data.y)
    fit = fit_quickly("censored(y, status) ~ x + z + (1 | site)", data, ess=100)
    assert_recovers(fit, TRUTH | {"sigma": 1, "sd(Intercept|site)": 0.5}, max_sd=0.13)
