"""The two-part family, against SciPy's generalised gamma and against sums over a grid."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from hypothesis import given
from hypothesis import strategies as st
from known_families import midpoints
from monte_carlo import Estimate, assert_agree, assert_follows, estimate_mean, expect_proportion
from scipy import stats
from scipy.special import expit

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.families import FAMILIES
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.strategies import assign_gibbs_strategies
from bayesimp.numerics.namespace import NUMPY

FAMILY = FAMILIES["twopart"]
ETA = np.c_[[0.5, -0.3]]
EXTRA = np.c_[[0.7, 3.0]]


def build_amount_distribution(eta, sigma, shape):
    power = np.sqrt(shape + 1) / (sigma * shape)
    return stats.gengamma(shape, power, scale=np.exp(eta) / stats.gengamma.mean(shape, power))


def log_density(y, eta, odds, sigma, shape):
    positive = np.log(expit(-odds)) + build_amount_distribution(eta, sigma, shape).logpdf(
        np.where(y > 0, y, 1)
    )
    return np.where(y > 0, positive, np.log(expit(odds)))


def test_the_density_the_tails_and_the_moments():
    y = np.linspace(0, 12, 25)
    distribution = build_amount_distribution(0.5, 0.7, 3.0)
    positive_probability = expit(0.3)
    np.testing.assert_allclose(FAMILY.logp(NUMPY, y, ETA, EXTRA), log_density(y, 0.5, -0.3, 0.7, 3))
    np.testing.assert_allclose(
        FAMILY.tail_probability(NUMPY, y, ETA, EXTRA, True),
        positive_probability * distribution.sf(y),
    )
    np.testing.assert_allclose(
        FAMILY.cdf(y, ETA, EXTRA), 1 - positive_probability * distribution.sf(y)
    )
    variance = (
        positive_probability * distribution.moment(2)
        - (positive_probability * distribution.mean()) ** 2
    )
    assert FAMILY.compute_mean(ETA, EXTRA, integrate_mean=None) == pytest.approx(
        positive_probability * distribution.mean()
    )
    assert FAMILY.residual_sd(ETA, EXTRA) == pytest.approx(np.sqrt(variance))


def test_it_contains_the_gamma_and_tends_to_the_lognormal():
    y = np.linspace(0.3, 4, 9)
    eta_without_zeros = np.c_[[0.0, -50]]
    actual = FAMILY.logp(NUMPY, y, eta_without_zeros, np.c_[[np.sqrt(5) / 4, 4]])
    np.testing.assert_allclose(actual, stats.gamma.logpdf(y, 4, scale=0.25))
    actual = FAMILY.logp(NUMPY, y, eta_without_zeros, np.c_[[0.5, 1e7]])
    np.testing.assert_allclose(actual, stats.lognorm.logpdf(y, 0.5, 0, np.exp(-0.125)), atol=0.005)


@given(probability=st.floats(1e-6, 1 - 1e-6))
def test_the_quantile_inverts_the_tail(probability):
    y = FAMILY.quantile(np.array([probability]), ETA, EXTRA)
    assert FAMILY.cdf(y, ETA, EXTRA) == pytest.approx(max(probability, expit(-0.3)))
    assert FAMILY.quantile(np.array([1 - probability]), ETA, EXTRA, upper=True) == pytest.approx(y)


def test_draws_follow_the_distribution(rng):
    sample = FAMILY.draw_response(rng, np.tile(ETA, 20_000), EXTRA)
    assert_follows(sample, lambda y: FAMILY.cdf(y, ETA, EXTRA), np.arange(0, 6, 0.5))


def simulate_data(rng, rows):
    z = rng.normal(size=rows)
    x = rng.gamma(3, np.exp(0.3 * z) / 2) * (rng.logistic(z) > 0)
    return pd.DataFrame({"y": rng.normal(x + z), "z": z, "x": x})


def test_the_compiled_density(rng):
    data = simulate_data(rng, 60)
    model = bi.Model("y ~ x", data, conditionals=["x ~ z"], family={"x": "twopart"})

    def compute_factors(p, d):
        odds = p["x~zero[Intercept]"] + p["x~zero[z]"] * (d.z - data.z.mean())
        eta = p["x~Intercept"] + p["x~z"] * d.z
        return {
            "x": log_density(d.x, eta, odds, p["x~sigma"], p["x~shape"]),
            "y": stats.norm.logpdf(d.y, p["Intercept"] + p["x"] * d.x, p["sigma"]),
        }

    assert_compiled_density(rng, model, data, compute_factors)


GRID = midpoints(0, 25, 5000)


def condition_on_outcome(y, eta, odds, sigma, shape, mean, sd):
    """The probabilities of zero and of each point of the grid, and their sum before scaling."""
    x = np.r_[0, GRID]
    weights = np.exp(log_density(x, eta, odds, sigma, shape)) * stats.norm.pdf(y, mean(x), sd)
    weights[..., 1:] *= GRID[1] - GRID[0]
    return weights / weights.sum(axis=-1, keepdims=True), weights.sum(axis=-1)


def test_gibbs_imputations_follow_their_exact_distribution(rng):
    data = simulate_data(rng, 40)[["y", "x"]]
    data.loc[:1, "x"] = np.nan
    data.loc[:1, "y"] = [0.6, 1.5]
    model = bi.Model("y ~ x", data, family={"x": "twopart"})
    joint = JointModel(model.plan, model._table)
    values = [0.5, 0.7, 3.0, -0.3, 0.0, 1.0, 0.5]
    columns = {name: np.tile(data[name].fillna(0.0), (4000, 1)) for name in data}
    sampler = ImputationSampler(joint, assign_gibbs_strategies(joint))
    with np.errstate(all="ignore"):
        for sweep in [sampler.gibbs_sweep, *[sampler.overrelaxed_sweep] * 3] * 5:
            sweep.step(rng, ImputationState(np.tile(values, (4000, 1)), columns))
    for row in range(2):
        probabilities = condition_on_outcome(data.y[row], 0.5, -0.3, 0.7, 3.0, lambda x: x, 0.5)[0]
        points = np.arange(0, 3, 0.25)
        expected = (np.r_[0, GRID] <= points[:, None]) @ probabilities
        assert_follows(columns["x"][:, row], lambda _, expected=expected: expected, points)


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(3)
    data = simulate_data(rng, 500)
    data["x"] = data.x.mask(rng.random(500) < expit(data.y - 1.5))
    return bi.Model("y ~ x + z", data).fit(seed=1, ess=200, progress=False)


def condition_at_draws(fit, y, z):
    """`condition_on_outcome` at a hundred draws."""
    draws = fit._draws
    values = draws.parameters.reshape(-1, draws.joint.size)
    values = values[np.linspace(0, len(values) - 1, 100).astype(int)]
    p = dict(zip(draws.joint.plan.parameter_names, values.T[..., None], strict=True))
    odds = p["x~zero[Intercept]"] + p["x~zero[z]"] * (z - draws.joint.by_name["x"].centres[0])
    arguments = p["x~Intercept"] + p["x~z"] * z, odds, p["x~sigma"], p["x~shape"]
    return condition_on_outcome(
        y, *arguments, lambda x: p["Intercept"] + p["x"] * x + p["z"] * z, p["sigma"]
    )


def test_a_new_row_is_zero_as_often_as_its_outcome_implies(fit):
    rows = pd.DataFrame({"y": [1.0], "z": [0.2], "x": [np.nan]})
    zero = np.mean([frame.x[0] == 0 for frame in fit.impute(rows, m=400)])
    assert_agree(zero, expect_proportion(condition_at_draws(fit, 1.0, 0.2)[0][:, 0].mean(), 400))


@pytest.mark.slow
def test_loo_integrates_over_zero_and_the_amounts():
    data = simulate_data(np.random.default_rng(3), 200)
    data.loc[[0, 1, data.y.idxmin(), data.y.idxmax()], "x"] = np.nan
    model = bi.Model("y ~ x + z", data, family={"x": "twopart"}, conditionals="linear")
    fit = model.fit(seed=1, ess=200, progress=False)
    actual = fit.idata["log_likelihood"]["y"]
    for row in np.flatnonzero(data.x.isna()):
        exact = np.log(condition_at_draws(fit, data.y[row], data.z[row])[1]).reshape(4, -1)
        assert_agree(estimate_mean(actual.sel(row=row).to_numpy()), estimate_mean(exact))


def test_the_check_passes_and_a_ratio_leaves_zeros_alone(fit):
    assert fit.check().loc["x", "verdict"] == "ok"
    doubled = fit.sensitivity({"x": bi.Delta(np.log(2), scale="log")})
    missing_mask = fit._draws.table.frame.x.isna()
    before, after = (arguments.imputations(4)[0].x[missing_mask] for arguments in (fit, doubled))
    assert 0 < (before == 0).mean() < 1
    np.testing.assert_allclose(after, 2 * before)


def test_it_is_refused_for_an_outcome(rng):
    with pytest.raises(bi.ModelError, match="for covariates"):
        bi.Model("x ~ z", simulate_data(rng, 40), family="twopart")


def test_the_expected_value_counts_the_zeros(fit):
    actual = fit.predict(pd.DataFrame({"y": [0.0], "z": [0.2]}), "expected", outcome="x").iloc[0]
    exact = estimate_mean((condition_at_draws(fit, 0.0, 0.2)[0] @ np.r_[0, GRID]).reshape(4, -1))
    assert_agree(Estimate(actual["mean"], actual["sd"] / 10), exact)


def test_values_stopped_at_zero_are_counted_on_each_scale(fit):
    for scale in ("units", "sd"):
        assert fit.sensitivity({"x": bi.Delta(-0.5, scale=scale)}).stopped["x"] > 0.2


def simulate_smokers(rng, first):
    """One level never smokes. It is the reference level if it comes `first`."""
    z = rng.normal(size=400)
    group = rng.choice(["a" if first else "d", "b", "c"], 400)
    x = np.isin(group, ["b", "c"]) * rng.gamma(3, 5 * np.exp(0.2 * z + (group == "c")))
    return pd.DataFrame(
        {"z": z, "group": group, "x": np.where(rng.random(400) < 0.3, np.nan, x)}
    ), x


@pytest.mark.parametrize("first", [True, False])
def test_a_level_that_is_always_zero_gets_no_extreme_amounts(first, rng):
    data, x = simulate_smokers(rng, first)
    actual = bi.Model(None, data).fit(seed=1, ess=100, progress=False)
    assert actual._draws.joint.plan.responses["x"].untruncated_family.point_masses == (0,)
    row = actual.summary().loc["x"]
    assert row["sd"] < 2 * x.std() / np.sqrt(len(x))
    assert abs(row["mean"] - x.mean()) < 3 * row["sd"]


def simulate_long_tails(rng, shape):
    """x is missing more often where a signed, long-tailed z is large."""
    score = rng.normal(size=500)
    x = rng.lognormal(0.4 * score, 0.8) * (rng.logistic(score) > 0)
    missing = rng.random(500) < expit(-0.7 + 1.2 * score)
    return pd.DataFrame({"z": shape(score), "x": np.where(missing, np.nan, x)}), x


@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
@pytest.mark.parametrize("shape", [lambda u: np.exp(u) - 2, lambda u: np.sinh(1.3 * u)])
def test_a_signed_long_tailed_predictor_leaves_amounts_their_point_mass(shape, unit, rng):
    for _ in range(4):
        data = unit * simulate_long_tails(rng, shape)[0]
        assert bi.Model(None, data).plan.responses["x"].untruncated_family.point_masses == (0,)


def test_amounts_keep_their_mean_beside_a_signed_long_tailed_predictor_with_missing_values(rng):
    data, x = simulate_long_tails(rng, lambda u: np.sinh(2 * u))
    data.loc[:20, "z"] = np.nan
    model = bi.Model(None, data, order=["z", "x"])
    assert "the arcsinh of z" in str(model)
    actual = model.fit(seed=1, ess=100, progress=False)
    assert min(frame.x.min() for frame in actual.imputations(20)) == 0
    row = actual.summary().loc["x"]
    assert abs(row["mean"] - x.mean()) < 3 * row["sd"] < x.mean()


def test_zeros_that_are_perfectly_predicted_add_no_terms(rng):
    samples = (simulate_smokers(rng, True)[0] for _ in range(20))
    models = (bi.Model(None, data, family={"x": "twopart"}) for data in samples)
    formulas = [model.plan.conditionals[0].formula for model in models]
    assert sum(formula != "x ~ z + group" for formula in formulas) <= 5


@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_the_choice_does_not_depend_on_units(unit, rng):
    data = simulate_data(rng, 300)
    data["x"] = data.x.mask(rng.random(300) < 0.3)
    expected, actual = (
        bi.Model("y ~ x + z", frame).plan.responses["x"]
        for frame in (data, data.assign(x=unit * data.x))
    )
    assert actual.family == expected.family
    assert actual.untruncated_family.point_masses == (0,)


def test_a_score_with_a_floor_and_a_ceiling_stays_between_them(rng):
    x = np.clip(rng.normal(20, 17, 500), 0, 40).round()
    data = pd.DataFrame({"y": rng.normal(x / 10), "x": np.where(rng.random(500) < 0.3, np.nan, x)})
    actual = bi.Model("y ~ x", data).fit(seed=1, ess=100, progress=False)
    assert pd.concat(actual.imputations(8)).x.between(0, 41).all()
    row = actual.marginal("x").iloc[0]
    assert abs(row["mean"] - x.mean()) < 2 * row["sd"]


def test_a_named_two_part_family_gains_terms_from_its_positive_values(rng):
    z = rng.uniform(-2, 2, 600)
    x = rng.lognormal(-0.5 * z**2, 0.4) * (rng.random(600) < 0.6)
    data = pd.DataFrame({"y": rng.normal(x), "z": z, "x": np.r_[[np.nan] * 50, x[50:]]})
    model = bi.Model("y ~ x + z", data, family={"x": "twopart"})
    assert "a curve in z" in " ".join(model.plan.conditionals[0].notes)


@pytest.mark.parametrize("family", ["twopart", "hurdle_gamma", "transformation"])
def test_an_amount_censored_above_zero_is_never_imputed_as_zero(family, rng):
    x = rng.lognormal(size=120) * (rng.random(120) < 0.5)
    is_censored = (x > 0) & (rng.random(120) < 0.3)
    data = pd.DataFrame({"y": rng.normal(0.2 * x), "x": np.where(is_censored, np.nan, x)})
    model = bi.Model("y ~ x", data, censored={"x": bi.Censored(above=0)}, family={"x": family})
    fit = model.fit(seed=1, ess=50, chains=2, progress=False)
    assert all((frame["x"][is_censored] > 0).all() for frame in fit.imputations(20))
