"""Fits of zero-inflated and hurdle families to incomplete data, and the calls that follow them."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, assert_recovers, estimate_mean, get_parameter_draws
from scipy.special import expit, logit
from zero_modified_reference import NAMES, compute_density, compute_moment, simulate_response

import bayesimp as bi
from bayesimp.families import FAMILIES

ROW_COUNT = 400
TRUTH = {"Intercept": 1.3, "x": 0.4, "psi[Intercept]": 0.2, "psi[x]": 0.7, "psi[w]": 1.0}
MAX_SDS = [0.15, 0.12, 0.4, 0.35, 0.6]
FIT_OPTIONS = {"seed": 1, "chains": 2, "ess": 100, "progress": False}
DEFAULT_NAMES = ("zero_inflated_poisson", "hurdle_gamma")
every_family = pytest.mark.parametrize(
    "name", [n if n in DEFAULT_NAMES else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
default_families = pytest.mark.parametrize("name", DEFAULT_NAMES)


def compute_arguments(p, x, w, prefix=""):
    """The log mean, psi and the shape or sigma."""
    log_odds = p[f"{prefix}psi[Intercept]"] + p[f"{prefix}psi[x]"] * x + p[f"{prefix}psi[w]"] * w
    log_mean = p[f"{prefix}Intercept"] + p[f"{prefix}x"] * x
    return log_mean, expit(log_odds), p.get("shape", p.get("sigma"))


def simulate_data(rng, name):
    w = rng.integers(2, size=ROW_COUNT) * 1.0
    x = rng.normal(w - 0.5)
    # With a small shape, a negative binomial's own zeros leave psi with no upper bound.
    scale = 0.6 if name.endswith("lognormal") else 8.0
    k = simulate_response(rng, name, *compute_arguments(TRUTH, x, w)[:2], scale)
    return pd.DataFrame({"k": k, "x": x, "w": w})


@cache
def fit_outcome(name):
    """`x` is missing more often where the outcome is large, which biases the complete cases."""
    rng = np.random.default_rng(2)
    data = simulate_data(rng, name)
    is_outcome_missing = rng.random(ROW_COUNT) < 0.15
    is_covariate_missing = rng.random(ROW_COUNT) < np.where(data.k > 2, 0.5, 0.1)
    data["x"] = data.x.mask(is_covariate_missing & ~is_outcome_missing)
    data["k"] = data.k.mask(is_outcome_missing)
    model = bi.Model("k ~ x", data, name, "linear", parameter_formulas={"psi": "x + w"})
    return model.fit(**FIT_OPTIONS)


@cache
def fit_covariate(name):
    rng = np.random.default_rng(1)
    data = simulate_data(rng, name)
    data["y"] = rng.normal(0.5 * data.k + data.x)
    data["k"] = data.k.mask(rng.random(ROW_COUNT) < expit(data.y / 2 - 2.5))
    return bi.Model("y ~ k + x + w", data, {"k": name}, "linear").fit(**FIT_OPTIONS)


@every_family
def test_an_outcome_recovers_its_parameters(name):
    fit = fit_outcome(name)
    assert_recovers(fit, TRUTH, MAX_SDS)
    assert fit.check().loc["k", ["terms", "spread", "shape", "zeros"]].min() > 0.001
    assert f"k ~ x; psi ~ x + w  ({name})" in str(fit)
    assert "The psi[...] rows are for the log odds of psi" in str(fit)
    assert all(FAMILIES[name].is_in_support(frame.k).all() for frame in fit.imputations(4))


@every_family
def test_a_covariate_recovers_its_parameters(name):
    fit = fit_covariate(name)
    truth = {f"k~{row}": value for row, value in TRUTH.items()} | {"k": 0.5, "x": 1.0}
    assert_recovers(fit, truth, [0.2, *MAX_SDS[1:], 0.06, 0.11])
    assert all(FAMILIES[name].is_in_support(frame.k).all() for frame in fit.imputations(4))


def compute_mean_draws(name, x, w):
    """E[k | x, w], shaped (rows, chains, draws)."""
    x, w = (np.reshape(values, (-1, 1, 1)) for values in (x, w))
    arguments = compute_arguments(get_parameter_draws(fit_outcome(name)), x, w)
    return compute_moment(name, 1, *arguments)


@every_family
def test_predictions_and_effects_include_the_zeros(name):
    fit = fit_outcome(name)
    expected = compute_mean_draws(name, [-1.0, 1.0], 1.0)
    predicted = fit.predict(pd.DataFrame({"x": [-1.0, 1.0], "w": 1.0}), "expected")
    assert_agree(predicted["mean"].to_numpy(), estimate_mean(expected))
    effect = fit.effects({"x": (-1.0, 1.0)}, where={"w": 1})["mean"].to_numpy()
    assert_agree(effect, estimate_mean(expected[1] - expected[0]))
    assert list(fit.effects().index) == ["x", "w"]
    assert fit.effects().loc["w", "lower"] > 0


@default_families
def test_the_effect_plot_shows_the_mean_by_a_predictor_of_psi(name):
    from bayesimp.analysis.estimands.effect_curves import compute_effect_curves

    curves = compute_effect_curves(fit_outcome(name)._draws, "w", None, {"x": 0.5}, None, 0.95)
    expected = compute_mean_draws(name, 0.5, [0.0, 1.0]).mean(axis=(1, 2))
    np.testing.assert_allclose(curves.curves[""]["mean"], expected)


@pytest.mark.parametrize(
    ("name", "measures"),
    [
        (DEFAULT_NAMES[0], ("rate ratio of the count part", "not being a structural zero")),
        (DEFAULT_NAMES[1], ("ratio of means of the positive amounts", "a non-zero")),
    ],
)
def test_ratios_name_the_part_that_they_describe(name, measures):
    fit = fit_outcome(name)
    ratios = fit.ratios()
    assert ratios["measure"].tolist() == [measures[0], *[f"odds ratio of {measures[1]}"] * 2]
    draws = get_parameter_draws(fit)
    np.testing.assert_allclose(
        ratios["median"], [np.median(np.exp(draws[row])) for row in ratios.index]
    )
    assert list(fit.ratios("odds").index) == ["psi[x]", "psi[w]"]
    with pytest.raises(bi.ModelError, match="no single mean"):
        fit.means({"x": [3]})


@default_families
def test_loo_uses_the_density_with_its_zeros(name):
    fit = fit_outcome(name)
    complete = fit._draws.table.frame.dropna()
    pointwise = fit.idata["log_likelihood"]["k"]
    for row, (k, x, w) in complete.groupby(complete.k > 0).head(3).iterrows():
        arguments = compute_arguments(get_parameter_draws(fit), x, w)
        logp = compute_density(name, k, *arguments, is_log=True)
        assert_agree(pointwise.sel(row=row).mean().item(), estimate_mean(logp))


@default_families
@pytest.mark.parametrize("build_fit", [fit_outcome, fit_covariate])
@pytest.mark.parametrize("ratio", [0.5, 2.0])
def test_a_delta_multiplies_the_mean_of_the_imputations(name, build_fit, ratio):
    fit = build_fit(name)
    is_missing = fit._draws.table.frame.k.isna()
    scale = "units" if FAMILIES[name].is_discrete else "log"
    shifted = fit.sensitivity({"k": bi.Delta(np.log(ratio), scale=scale)})
    before, after = (
        np.array([frame.k[is_missing] for frame in each.imputations(40)]) for each in (fit, shifted)
    )
    # Given `before`, each unit of a count is thinned or replicated with a variance of at most 1.
    assert abs(after.sum() - ratio * before.sum()) < 4 * np.sqrt(before.sum())
    if build_fit is fit_outcome:
        change = shifted.summary().loc["Intercept", "mean"] - fit.summary().loc["Intercept", "mean"]
        assert 0 < change / np.log(ratio) < 0.5


@default_families
@pytest.mark.parametrize("build_fit", [fit_outcome, fit_covariate])
def test_a_saved_fit_gives_the_same_results(name, build_fit, tmp_path):
    fit = build_fit(name)
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    assert str(loaded) == str(fit)
    pd.testing.assert_frame_equal(loaded.marginal("k"), fit.marginal("k"))
    pd.testing.assert_frame_equal(loaded.effects(), fit.effects())


def test_a_fit_is_pickled():
    fit = fit_outcome("hurdle_gamma")
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).effects(), fit.effects())


def test_a_secondary_model_keeps_or_replaces_the_formula_of_psi():
    fit = fit_outcome("hurdle_gamma")
    assert list(fit.analyse("k ~ x", m=10).index) == list(fit.summary().index)
    constant = fit.analyse("k ~ x", parameter_formulas={}, m=10)
    assert list(constant.index) == ["Intercept", "x", "shape", "psi"]


def test_a_constant_psi_has_its_conjugate_posterior_and_the_check_names_its_predictor(rng):
    data = simulate_data(rng, "hurdle_lognormal")
    priors = {"psi": {"distribution": "Beta", "alpha": 20, "beta": 60}}
    fit = bi.Model("k ~ x", data, "hurdle_lognormal", "linear", priors=priors).fit(**FIT_OPTIONS)
    expected = (20 + (data.k > 0).sum()) / (80 + ROW_COUNT)
    assert_agree(estimate_mean(get_parameter_draws(fit)["psi"][None]), expected)
    assert 'set parameter_formulas={"psi": "x"}' in fit.check().loc["k", "verdict"]


@pytest.mark.slow
def test_a_zero_inflated_binomial_outcome(rng):
    data = simulate_data(rng, "hurdle_poisson").assign(n=rng.integers(3, 12, ROW_COUNT))
    log_odds, psi, _ = compute_arguments(TRUTH, data.x, data.w)
    data["k"] = rng.binomial(data.n, expit(log_odds)) * (rng.random(ROW_COUNT) < psi)
    is_missing = rng.random(ROW_COUNT) < 0.2
    data["x"] = data.x.mask(~is_missing & (rng.random(ROW_COUNT) < np.where(data.k > 3, 0.4, 0.1)))
    data["k"] = data.k.mask(is_missing)
    formulas = {"psi": "x + w"}
    model = bi.Model(
        "p(k, n) ~ x", data, "zero_inflated_binomial", "linear", parameter_formulas=formulas
    )
    fit = model.fit(**FIT_OPTIONS)
    assert_recovers(fit, TRUTH, MAX_SDS)

    def compute_probabilities(x, w):
        x, w = (np.reshape(values, (-1, 1, 1)) for values in (x, w))
        log_odds, psi, _ = compute_arguments(get_parameter_draws(fit), x, w)
        return psi * expit(log_odds)

    low, high = compute_probabilities([-1.0, 1.0], 1.0)
    effect = fit.effects({"x": (-1.0, 1.0)}, where={"w": 1})["mean"].to_numpy()
    assert_agree(effect, estimate_mean(high - low))
    # A delta multiplies the odds of a success, with the structural zeros among the failures.
    rows = data[is_missing]
    probabilities = compute_probabilities(rows.x, rows.w)
    expected = rows.n @ expit(logit(probabilities) + 1).mean(axis=(1, 2))
    frames = fit.sensitivity({"k": bi.Delta(1.0)}).imputations(100)
    totals = np.array([frame.k[is_missing].sum() for frame in frames])
    assert_agree(estimate_mean(totals.reshape(1, 2, -1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero_inflated_poisson", "hurdle_lognormal"])
def test_a_grouped_outcome_recovers_its_parameters_and_takes_a_delta(name, rng):
    data = simulate_data(rng, name).assign(g=np.arange(ROW_COUNT) // 10)
    log_mean, psi, _ = compute_arguments(TRUTH, data.x, data.w)
    log_mean += rng.normal(0, 0.5, 40)[data.g]
    data["k"] = simulate_response(rng, name, log_mean, psi, 0.6)
    data["x"] = data.x.mask(rng.random(ROW_COUNT) < np.where(data.k > 2, 0.3, 0.1))
    model = bi.Model("k ~ x + (1 | g)", data, name, "linear", parameter_formulas={"psi": "x + w"})
    fit = model.fit(**FIT_OPTIONS)
    assert_recovers(fit, TRUTH | {"sd(Intercept|g)": 0.5}, [0.2, *MAX_SDS[1:], 0.15])
    shifted = fit.sensitivity({"x": bi.Delta(-1.5)}).summary()
    assert shifted.loc["x", "mean"] < fit.summary().loc["x", "mean"]
