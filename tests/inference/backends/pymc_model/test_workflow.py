"""What a PyMC user does with a model: read it, draw from it, extend it and replace its outcome."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from examples import add_blank_rows, make_clinic_data
from imputation_models import build_model as build_imputing_model
from matplotlib import pyplot
from monte_carlo import Estimate, assert_agree, assert_follows, expect_proportion
from pymc.model_graph import ModelGraph
from pytensor.compile import Mode
from pytensor.graph.traversal import explicit_graph_inputs
from scipy import stats

import bayesimp as bi

INTERPRETED = Mode("py", None)


def build_model(formula="score ~ weight + age", data=None, **options):
    data = make_clinic_data(60) if data is None else data
    return bi.Model(formula, data, conditionals="linear", **options)


def evaluate_logp(model, point):
    return model.compile_fn(model.logp(), mode=INTERPRETED)(point)


def draw_posterior_predictive(model, name, draw_count, **values):
    """Replicates of the observed variable `name`, with the free variables at `values`."""
    posterior = {
        key: (("chain", "draw", *model.named_vars_to_dims.get(key, ())), [[value] * draw_count])
        for key, value in values.items()
    }
    coords = {"chain": [0], "draw": np.arange(draw_count)}
    sample = pm.sample_posterior_predictive(
        xr.Dataset(posterior, coords),
        model,
        var_names=[name],
        random_seed=1,
        progressbar=False,
        compile_kwargs={"mode": INTERPRETED},
    )
    return sample.posterior_predictive[name].to_numpy()[0]


def test_variables_have_names_coords_and_only_their_own_parents():
    data = make_clinic_data(60).set_axis([f"p{index}" for index in range(60)])
    data["ward"] = np.repeat(list("abcdef"), 10)
    model = build_model("score ~ weight + (1 | ward)", data).pymc
    parents = ModelGraph(model).make_compute_graph()
    assert parents["Intercept"] == {"Intercept_centered", "weight"}
    assert parents["Intercept|ward"] == {"Intercept|ward_offset", "sd(Intercept|ward)"}
    assert parents["weight_completed"] == {"weight_unobserved"}
    assert parents["score"] == {
        "Intercept",
        "weight",
        "sigma",
        "Intercept|ward",
        "weight_completed",
    }
    assert model.coords["ward"] == tuple("abcdef")
    assert model.coords["weight_unobserved_row"] == tuple(data.index[data.weight.isna()])
    np.testing.assert_array_equal(model.rvs_to_values[model["score"]].data, data.score.dropna())
    assert not model.potentials


def test_names_that_collide_or_that_pymc_refuses():
    names = {"score": "sigma", "weight": "row", "age": "a/b", "visits": "row_completed"}
    data = make_clinic_data(60).rename(columns=names)
    model = build_model("sigma ~ row + `a/b` + row_completed", data)
    prior = model.prior_predictive(2, seed=1).prior
    assert {"sigma", "row", "row_completed", "row_completed_2"} <= set(prior.data_vars)
    assert prior["row_completed"].shape == (1, 2)


def test_model_is_built_outside_an_open_context():
    with pm.Model() as outer:
        assert "age" in build_model().pymc.named_vars
    assert not outer.named_vars


def add_potential(model):
    pm.Potential("constraint", -(model.pymc["age"] ** 2), model=model.pymc)


def change_initial_value(model):
    model.pymc.set_initval(model.pymc["age"], 0.5)


def replace_model(model):
    model.pymc = pm.do(model.pymc, {"age": 0.0})


@pytest.mark.parametrize("change_model", [add_potential, change_initial_value, replace_model])
def test_a_change_is_never_ignored(change_model):
    model = build_model()
    change_model(model)
    for method in (model.fit, model.prior_predictive):
        with pytest.raises(bi.ModelError, match=r"model\.pymc was changed"):
            method()
    del model.pymc
    assert "constraint" not in model.pymc.named_vars
    assert model.prior_predictive(2).prior.sizes["draw"] == 2


def test_a_copy_is_extended_without_affecting_the_model():
    model = build_model()
    with model.build_pymc() as extended:
        pm.Potential("constraint", -((extended["age"] - 2) ** 2))
    point = model.pymc.initial_point()
    assert evaluate_logp(extended, point) == pytest.approx(evaluate_logp(model.pymc, point) - 4)
    assert "age" in model.fit(seed=1, ess=50, progress=False).summary().index


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_own_likelihood_reproduces_the_model_with_an_auxiliary_variable(rng):
    priors = {
        name: pm.Normal.dist(0, 2) for name in ("Intercept", "weight", "site[north]", "site[west]")
    }
    model = build_model(
        "score ~ weight + site",
        auxiliary=["proxy"],
        priors=priors | {"sigma": pm.HalfNormal.dist()},
    )

    def add_likelihood(columns):
        intercept, slope, *sites = (pm.Normal(name, 0, 2) for name in priors)
        mu = intercept + slope * columns["weight"] + pm.math.stack([0, *sites])[columns["site"]]
        return pm.Normal("score", mu, pm.HalfNormal("sigma"), observed=columns["score"])

    custom = model.build_pymc(add_likelihood)
    point = {
        name: value + rng.normal(0, 0.1, value.shape) if value.dtype == float else value
        for name, value in model.pymc.initial_point().items()
    }
    assert evaluate_logp(custom, point) == pytest.approx(evaluate_logp(model.pymc, point))


def test_own_likelihood_gets_the_fitted_rows():
    data = add_blank_rows(make_clinic_data(60))

    def add_likelihood(columns):
        np.testing.assert_array_equal(columns["score"], data.score)
        pm.Potential("likelihood", -(columns["age"] ** 2).sum())

    assert "age_unobserved" in build_model(data=data).build_pymc(add_likelihood).named_vars


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        ("normal", "must be a function"),
        (lambda columns: None, "no observed variable"),
        (lambda columns: columns["wieght"], "Did you mean 'weight'"),
        (lambda columns: pm.Potential("p", columns["weight"].sum()), "must return it"),
    ],
)
def test_invalid_likelihood(likelihood, message):
    with pytest.raises(bi.ModelError, match=message):
        build_model(auxiliary=["proxy"]).build_pymc(likelihood)


def test_prior_predictive_has_the_closed_form():
    data = make_clinic_data(60).assign(age=lambda frame: frame.age + 5)
    model = build_model("proxy ~ age", data, priors={"age": pm.Normal.dist(1, 0.5), "sigma": 2})
    sample = model.prior_predictive(draws=1000, seed=1)
    intercept = model.plan.outcomes[0].parameters[0].prior.kernel
    distance = data.age[0] - data.age.mean()
    sd = np.linalg.norm([intercept.scale, 0.5 * distance, 2])
    expected = stats.norm(intercept.location + distance, sd)
    draws = sample.prior_predictive["proxy"].to_numpy()[0, :, 0]
    assert_follows(draws, expected.cdf, expected.ppf([0.05, 0.3, 0.7, 0.95]))
    centred = sample.prior["Intercept"] + data.age.mean() * sample.prior["age"]
    np.testing.assert_allclose(centred, sample.prior["Intercept_centered"])
    assert model.prior_predictive(5, seed=2).prior.equals(model.prior_predictive(5, seed=2).prior)


def test_prior_predictive_is_of_the_analysis_model_and_pymc_of_the_imputation_model():
    data = make_clinic_data(60)[["creat", "age"]]
    model = build_imputing_model("creat ~ age", data, imputation_family="lognormal")
    assert (model.prior_predictive(20, seed=1).prior_predictive["creat"] < 0).any()
    assert model.pymc["creat"].owner.op.name == "lognormal"
    assert "creat~age" in model.pymc.named_vars
    data = make_clinic_data(60)[["creat", "proxy", "age"]]
    model = build_imputing_model(["creat ~ age", "proxy ~ age"], data, "creat ~ age + proxy")
    assert {"creat~age (imputation)", "proxy~age"} <= set(model.pymc.named_vars)
    assert "creat~age" not in model.pymc.named_vars


@pytest.mark.parametrize("arguments", [{"draws": 0}, {"draws": 1.5}, {"seed": -1}])
def test_invalid_prior_predictive_arguments(arguments):
    with pytest.raises(bi.ModelError, match=next(iter(arguments))):
        build_model().prior_predictive(**arguments)


def test_event_times_follow_the_weibull_distribution_given_entry(rng):
    data = pd.DataFrame({"entry": np.tile([0.0, 1.5], 20), "dead": 1, "arm": np.repeat([0, 1], 20)})
    data["time"] = data.entry + rng.exponential(size=40)
    model = build_model("Surv(entry, time, dead) ~ strata(arm)", data, family="weibull").pymc
    values = {"Intercept": np.log(2), "shape[0]": 0.7, "shape[1]": 3.0}
    draws = draw_posterior_predictive(model, model.observed_RVs[0].name, 100, **values)
    weibull = stats.weibull_min(np.where(data.arm, 3.0, 0.7), scale=2)
    uniforms = weibull.sf(draws) / weibull.sf(data.entry)
    for columns in np.split(uniforms, 2, axis=1):
        assert_follows(columns.ravel(), stats.uniform.cdf, np.linspace(0.05, 0.95, 5))


def test_cox_event_times_stop_at_the_end_of_follow_up(rng):
    """Equal weights give a multiple of the baseline's time scale, 1.05 times Nelson-Aalen's."""
    data = pd.DataFrame({"time": rng.exponential(size=40), "dead": 1})
    model = build_model("Surv(time, dead) ~ 1", data, family="cox").pymc
    (weights,) = model.free_RVs
    values = {weights.name: np.full(weights.type.shape, 0.2)}
    draws = draw_posterior_predictive(model, model.observed_RVs[0].name, 50, **values)
    survival = np.exp(-0.2 * 1.05 * (1 / np.arange(1, 41)).sum())
    assert draws.max() == pytest.approx(data.time.max())
    assert_agree(np.isclose(draws, draws.max()).mean(), expect_proportion(survival, draws.size))


def test_model_with_custom_distributions_is_sent_to_worker_processes():
    model = build_model("dose ~ weight", family={"weight": "skewed"}).pymc
    point = model.initial_point()
    _, copied = cloudpickle.loads(cloudpickle.dumps((model, model.logp())))
    inputs = list(explicit_graph_inputs(copied))
    actual = pm.compile(inputs, copied, mode=INTERPRETED)(*(point[each.name] for each in inputs))
    assert actual == pytest.approx(evaluate_logp(model, point))


def test_repeated_measures_are_replicated_with_their_covariance(rng):
    data = pd.DataFrame({"id": np.tile(np.arange(30), 2), "visit": np.repeat([1, 2], 30)})
    model = build_model("y ~ 1 + us(visit | id)", data.assign(y=rng.normal(size=60))).pymc
    values = {"sigma[1]_conditional": 2.0, "sigma[2]_conditional": 1.0, "cor[1,2]_conditional": 0.5}
    draws = draw_posterior_predictive(model, "y", 100, Intercept=3.0, **values) - 3
    first, second = draws[:, :30].ravel(), draws[:, 30:].ravel()
    products = np.array([first**2, first * second, second**2])
    assert_agree(Estimate(products.mean(axis=1), stats.sem(products, axis=1)), np.array([4, 2, 2]))


def test_point_mass_cells_are_drawn_from_their_family(rng):
    cost = rng.gamma(2, 3, 200) * (rng.random(200) < 0.7)
    data = pd.DataFrame({"cost": np.where(np.arange(200) < 100, np.nan, cost)})
    data["x"] = rng.normal(size=200)
    priors = {"Intercept": np.log(6), "x": 0, "shape": 2, "psi": 0.7}
    model = build_model("cost ~ x", data, family="hurdle_gamma", priors=priors)
    cells = model.prior_predictive(10, seed=1).prior["cost_unobserved"].to_numpy().ravel()
    assert_follows(cells, lambda x: 0.3 + 0.7 * stats.gamma(2, scale=3).cdf(x), np.array([0, 2, 9]))


@pytest.mark.slow
def test_point_mass_variables_integrate_to_the_family(rng):
    """The cell is below 5. Its pseudo-prior must not change the odds of a zero."""
    data = pd.DataFrame({"cost": np.r_[np.nan, rng.gamma(2, 3, 20), [0] * 9]})
    priors = {"Intercept": np.log(6), "shape": 2, "psi": 0.7}
    censored = {"cost": bi.Censored(below=5)}
    model = build_model("cost ~ 1", data, family="hurdle_gamma", priors=priors, censored=censored)
    variables = model.pymc.free_RVs
    evaluate = model.pymc.compile_fn(model.pymc.logp(variables), mode=INTERPRETED)
    component, amount = (variable.name for variable in model.pymc.value_vars)
    grid = np.linspace(-15, 15, 76)
    logp = [[evaluate({component: [index], amount: [value]}) for value in grid] for index in (0, 1)]
    expected = [0.7 * stats.gamma(2, scale=3).cdf(5), 0.3]
    np.testing.assert_allclose(np.trapezoid(np.exp(logp), grid), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "ylabel"),
    [
        ("score ~ weight", "cumulative proportion"),
        ("site ~ age", "proportion"),
        ("Surv(share, visits > 0) ~ age", "survival probability"),
    ],
)
def test_plot_has_a_curve_for_each_draw_and_one_for_the_data(formula, ylabel):
    figure = build_model(formula).plot_prior_predictive(draws=4, seed=1)
    (ax,) = figure.axes
    assert (len(ax.lines), ax.get_ylabel()) == (5, ylabel)
    assert all(((line.get_ydata() >= 0) & (line.get_ydata() <= 1)).all() for line in ax.lines)
    pyplot.close(figure)
