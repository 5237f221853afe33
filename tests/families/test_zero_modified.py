"""The densities of zero-inflated and hurdle families, against SciPy and sums over their support."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from monte_carlo import assert_follows
from scipy import stats
from scipy.special import expit
from zero_modified_reference import (
    NAMES,
    compute_density,
    compute_moment,
    get_base,
    simulate_response,
)

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.families import FAMILIES
from bayesimp.families.truncated import TruncatedFamily
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.strategies import assign_gibbs_strategies
from bayesimp.numerics.namespace import NUMPY

COUNTS = np.arange(150.0)
SCALE = 0.8  # the shape or sigma, in a family that has one
every_family = pytest.mark.parametrize("name", NAMES)
predictor_cases = pytest.mark.parametrize(
    ("log_mean", "psi"), [(0.5, 0.4), (-6.0, 0.9), (3.0, 0.5)]
)


def build_arguments(name, log_mean, psi):
    return np.c_[[log_mean]], np.c_[[SCALE, psi][-len(FAMILIES[name].auxiliaries) :]]


def compute_cdf(name, y, log_mean, psi):
    base = get_base(name, log_mean, SCALE)
    return 1 - psi * base.sf(y) / (base.sf(0) if name.startswith("hurdle") else 1)


@every_family
@predictor_cases
def test_density_tails_and_moments(name, log_mean, psi):
    family = FAMILIES[name]
    eta, extra = build_arguments(name, log_mean, psi)
    y = COUNTS[:20] * (1 if family.is_discrete else np.exp(log_mean) / 3)
    density = compute_density(name, y, log_mean, psi, SCALE)
    np.testing.assert_allclose(np.exp(family.logp(NUMPY, y, eta, extra)), density)
    np.testing.assert_allclose(family.cdf(y, eta, extra), compute_cdf(name, y, log_mean, psi))
    assert family.cdf(np.array([-1.0]), eta, extra) == 0
    mean, square = (compute_moment(name, order, log_mean, psi, SCALE) for order in (1, 2))
    assert family.compute_mean(eta, extra, integrate_mean=None) == pytest.approx(mean)
    assert family.residual_sd(eta, extra) ** 2 == pytest.approx(square - mean**2)


@every_family
@predictor_cases
def test_quantiles_and_draws(name, log_mean, psi, rng):
    family = FAMILIES[name]
    eta, extra = build_arguments(name, log_mean, psi)
    probabilities = rng.random(300)
    quantiles = family.quantile(probabilities, eta, extra)
    np.testing.assert_allclose(family.quantile(1 - probabilities, eta, extra, True), quantiles)
    assert (compute_cdf(name, quantiles, log_mean, psi) > probabilities - 1e-9).all()
    below = quantiles - 1 if family.is_discrete else quantiles * (1 - 1e-6)
    assert (compute_cdf(name, below, log_mean, psi) < probabilities)[quantiles > 0].all()
    sample = family.draw_response(rng, np.tile(eta, 10_000), extra)
    assert_follows(sample, lambda y: compute_cdf(name, y, log_mean, psi), np.unique(quantiles[:20]))


@pytest.mark.parametrize("name", ["hurdle_poisson", "zero_inflated_negativebinomial"])
@pytest.mark.parametrize("interval", [(-np.inf, 3), (1, np.inf), (2, 5)])
def test_truncation_renormalises_the_density(name, interval, rng):
    family = TruncatedFamily.from_interval(FAMILIES[name], interval)
    eta, extra = build_arguments(name, 1.0, 0.6)
    y = COUNTS[np.clip(COUNTS, *interval) == COUNTS]
    pmf = compute_density(name, y, 1.0, 0.6, SCALE)
    pmf /= pmf.sum()
    np.testing.assert_allclose(np.exp(family.logp(NUMPY, y, eta, extra)), pmf)
    sample = family.draw_response(rng, np.tile(eta, 5000), extra)
    assert_follows(sample, lambda points: (y <= points[:, None]) @ pmf, y[:4])


@pytest.mark.parametrize("name", ["hurdle_gamma", "hurdle_lognormal"])
def test_the_mean_below_an_upper_bound(name):
    family = TruncatedFamily.from_interval(FAMILIES[name], (-np.inf, 4.0))
    partial_mean = 0.6 * get_base(name, 1.0, SCALE).expect(ub=4.0)
    mean = family.compute_exact_mean(*build_arguments(name, 1.0, 0.6))
    assert mean == pytest.approx(partial_mean / compute_cdf(name, 4.0, 1.0, 0.6))


@pytest.mark.parametrize("name", ["hurdle_poisson", "hurdle_negativebinomial"])
def test_extreme_predictors_give_valid_densities_and_draws(name, rng):
    family = FAMILIES[name]
    eta = np.array([[-800.0, -30, 800]])
    _, extra = build_arguments(name, 0.0, 0.5)
    logp = family.logp(NUMPY, np.array([1.0, 1, 0]), eta, extra)
    np.testing.assert_allclose(logp, np.log(0.5))
    assert family.is_in_support(family.draw_response(rng, np.tile(eta, 50), extra)).all()


def simulate_data(rng, name, row_count):
    z = rng.normal(3, 1, row_count)
    k = simulate_response(rng, name, 0.4 * z - 0.2, expit(0.8 * z - 2), 2.0)
    return pd.DataFrame({"k": k, "z": z})


@every_family
@pytest.mark.parametrize("has_formula", [False, True])
def test_compiled_density(name, has_formula, rng):
    data = simulate_data(rng, name, 60)

    def compute_factors(p, columns):
        psi = expit(p["psi[Intercept]"] + p["psi[z]"] * columns.z) if has_formula else p["psi"]
        scale = p.get("shape", p.get("sigma"))
        log_mean = p["Intercept"] + p["z"] * columns.z
        return {"k": compute_density(name, columns.k, log_mean, psi, scale, is_log=True)}

    model = bi.Model("k ~ z", data, name, parameter_formulas={"psi": "z"} if has_formula else None)
    assert_compiled_density(rng, model, data, compute_factors)


@pytest.mark.parametrize("name", ["hurdle_poisson", "zero_inflated_poisson"])
def test_gibbs_sweeps_cross_between_zero_and_large_counts(name, rng):
    data = simulate_data(rng, name, 40).rename(columns={"z": "y"})[["y", "k"]]
    data.loc[0] = [1.0, np.nan]
    model = bi.Model("y ~ k", data, family={"k": name}, conditionals="linear")
    joint = JointModel(model.plan, model._table)
    sampler = ImputationSampler(joint, assign_gibbs_strategies(joint))
    parameters = np.tile([4.0, 0.3, 0.0, 0.04, 1.0], (3000, 1))
    columns = {column: np.tile(data[column].fillna(0.0), (3000, 1)) for column in data}
    for _ in range(8):
        sampler.run_gibbs_sweep(rng, parameters, columns)
    weights = compute_density(name, COUNTS, 4.0, expit(0.3)) * stats.norm.pdf(1.0, 0.04 * COUNTS)
    cdf = weights.cumsum() / weights.sum()
    assert_follows(columns["k"][:, 0], lambda y: cdf[y], np.array([0, 45, 50, 55, 60]))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(k + 1) ~ z", {}, "never 0, .* Choose poisson"),
        ("binary ~ z", {}, "never above 1"),
        ("binary ~ z", {"family": "hurdle_gamma"}, "one value above 0"),
        ("I(k / 2) ~ z", {}, "whole numbers"),
        ("I(k - 1) ~ z", {"family": "hurdle_lognormal"}, "numbers from 0 up"),
        ("k ~ z + is_abstainer", {}, "is_abstainer is constant or collinear where k is above 0"),
        ("k ~ z", {"priors": {"psi": 1.5}}, "between 0 and 1"),
    ],
)
def test_unidentified_outcomes_are_rejected(formula, options, message, rng):
    data = simulate_data(rng, "hurdle_poisson", 80)
    data["binary"] = np.minimum(data.k, 1)
    data["is_abstainer"] = (data.k == 0) * (data.index % 2)
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, data, **{"family": "hurdle_poisson", **options})


def test_a_column_named_psi_is_quoted_only_beside_the_parameter(rng):
    data = simulate_data(rng, "hurdle_poisson", 80).rename(columns={"z": "psi"})
    assert bi.Model("k ~ psi", data, "poisson").plan.reported_names == ("Intercept", "psi")
    names = bi.Model("k ~ psi", data, "hurdle_poisson").plan.reported_names
    assert names == ("Intercept", "`psi`", "psi")
