"""Ratios and average marginal effects, against the same sums written out over the fit's draws."""

import numpy as np
import pytest
from analysis.cases import fit_chain, fit_clinic, simulate_chain
from examples import DOSES, fit_quickly, get_summary_draws, get_table_means, make_clinic_data
from monte_carlo import Estimate, assert_agree, estimate_mean, estimate_sd, get_parameter_draws
from scipy.special import expit

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error")


def get_broadcast_draws(fit):
    return {name: draws[..., None] for name, draws in get_parameter_draws(fit).items()}


def assert_averages(table, *rows, join=lambda mean: mean):
    """Each of `rows` has a value for every draw and row, and all share a Bayesian bootstrap."""
    weights = np.random.default_rng(1).dirichlet(np.ones(rows[0].shape[-1]), rows[0].shape[:-1])
    draws = join(*((weights * values).sum(axis=-1) for values in rows))[None]
    assert_agree(get_table_means(table), estimate_mean(draws))
    error = table.sd.to_numpy() / np.sqrt(2 * table.ess_tail.to_numpy())
    assert_agree(Estimate(table.sd.to_numpy(), error), estimate_sd(draws))


def test_odds_ratios_are_the_exponentiated_draws():
    fit = fit_chain("sick ~ z + g")
    table = fit.ratios(per={"z": 2})
    draws = get_summary_draws(fit, ["z", "g[v]"]).reshape(2, -1)
    assert table.measure.to_dict() == {"z": "odds ratio, per 2", "g[v]": "odds ratio"}
    ratios = np.exp(draws * [[2], [1]])
    np.testing.assert_allclose(table["mean"], ratios.mean(axis=1))
    quantiles = np.quantile(ratios, [0.5, 0.025, 0.975], axis=1).T
    np.testing.assert_allclose(table[["median", "lower", "upper"]], quantiles)


@pytest.mark.parametrize(
    ("formula", "measure"),
    [
        ("dose ~ age", "odds ratio of a higher level"),
        ("site ~ age", "odds ratio against east"),
        ("log(creat) ~ age", "ratio of geometric means"),
        ("smoker ~ age * visits", "odds ratio, one of several terms in age"),
        ("smoker ~ 0 + age", "exponential of a coefficient, with no intercept"),
    ],
)
def test_ratios_say_what_they_are(formula, measure):
    assert fit_clinic(formula).ratios().measure.iloc[0] == measure


def test_a_log_to_another_base_gives_the_same_ratio():
    fit = fit_clinic("log2(creat) ~ age")
    np.testing.assert_allclose(fit.ratios()["mean"], np.mean(2 ** get_summary_draws(fit, ["age"])))


def test_risk_differences_and_ratios_by_standardisation():
    fit = fit_chain("sick ~ z + g")
    data = simulate_chain()
    parameters = get_broadcast_draws(fit)
    low, high = (
        expit(
            parameters["Intercept"] + parameters["z"] * data.z.to_numpy() + k * parameters["g[v]"]
        )
        for k in (0, 1)
    )
    risk = np.where(data.g == "v", high, low)
    table = fit.effects()
    assert table.index.tolist() == ["z", "g[v]"]
    assert_averages(table.loc[["z"]], parameters["z"] * risk * (1 - risk))
    assert_averages(table.loc[["g[v]"]], high - low)
    assert_averages(fit.effects("g", "mean").loc[["g[u]"]], low)
    ratios = fit.ratios("risk")
    assert ratios.measure.to_dict() == dict.fromkeys(["z[+1]", "g[v]"], "marginal risk ratio")
    assert_averages(ratios.loc[["g[v]"]], high, low, join=np.divide)
    assert_averages(fit.effects("g", where=data.z > 1), (high - low)[..., data.z > 1])


def test_effects_pass_through_transforms_and_interactions():
    fit = fit_chain("y ~ z * g + I(z**2) + I(w > 0)")
    data = simulate_chain()
    parameters = get_broadcast_draws(fit)
    z = data.z.to_numpy()
    v = (data.g == "v").to_numpy()
    table = fit.effects()
    assert table.index.tolist() == ["z", "g[v]", "w[+1]"]
    assert_averages(
        table.loc[["z"]], parameters["z"] + parameters["z:g[v]"] * v + 2 * parameters["I(z**2)"] * z
    )
    assert_averages(table.loc[["g[v]"]], parameters["g[v]"] + parameters["z:g[v]"] * z)
    assert_averages(table.loc[["w[+1]"]], parameters["I(w > 0)"] * data.w.between(-1, 0).to_numpy())
    table = fit.effects({"z": [1, 3], "g": ["v", "u"]})
    assert table.index.tolist() == ["z[3 vs 1]", "g[u vs v]"]
    assert_averages(
        table.iloc[:1], 2 * (parameters["z"] + parameters["z:g[v]"] * v) + 8 * parameters["I(z**2)"]
    )


def test_in_an_incomplete_linear_model_effects_are_the_coefficients():
    fit = fit_clinic()
    table = fit.effects(["weight", "smoker", "site", "dose"], where={"site": "north"})
    np.testing.assert_allclose(table.iloc[:, :4], fit.summary().loc[table.index].iloc[:, :4], 1e-6)


@pytest.mark.parametrize("left", ["log(creat)", "log1p(creat)"])
def test_effects_are_on_the_outcomes_own_scale(left):
    fit = fit_clinic(f"{left} ~ age")
    age = make_clinic_data(300).age.to_numpy()
    parameters = get_broadcast_draws(fit)
    slopes = parameters["age"] * np.exp(
        parameters["Intercept"] + parameters["age"] * age + parameters["sigma"] ** 2 / 2
    )
    assert_averages(fit.effects(), slopes)


def test_effects_on_levels_sum_to_zero():
    table = fit_clinic("dose ~ age").effects()
    assert table.index.tolist() == [("age", level) for level in DOSES]
    assert abs(table["mean"].sum()) < 1e-9


def test_random_effects_are_integrated_out(rng):
    g = np.repeat(np.arange(40), 8)
    x = rng.integers(2, size=320)
    y = rng.random(320) < expit(x + 2 * rng.normal(size=40)[g])
    fit = fit_quickly("y ~ x + (1 | g)", simulate_chain(320).assign(g=g, x=x, y=y), ess=200)
    parameters = get_broadcast_draws(fit)
    (scores, weights) = np.polynomial.hermite_e.hermegauss(40)
    eta = parameters["Intercept"] + parameters["sd(Intercept|g)"] * scores
    differences = (expit(eta + parameters["x"]) - expit(eta)) @ weights / weights.sum()
    assert_averages(fit.effects(), differences[..., None])
    assert fit.ratios().measure["x"] == "odds ratio, within g"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.ratios(), "No coefficient"),
        (lambda fit: fit.ratios("odd"), "kind is one of"),
        (lambda fit: fit.ratios("risk"), "outcome with levels"),
        (lambda fit: fit.effects("wieght"), "Did you mean 'weight'"),
        (lambda fit: fit.effects({"site": 1}), "List the values"),
        (lambda fit: fit.effects({"site": ["east", "south"]}), "no observed level"),
        (lambda fit: fit.effects({"creat": [1, -1]}), "undefined"),
        (lambda fit: fit.effects({"age": [-50, 0]}, "ratio"), "above 0"),
        (lambda fit: fit.effects(times=[1]), "Surv"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(bi.Error, match=message):
        call(fit_clinic())
