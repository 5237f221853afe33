"""Results hold constrained parameters and uncentered random effects, and derive the rest."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import fit_quickly
from monte_carlo import assert_agree, estimate_mean
from saved_fits.kinds import get_fit
from scipy import stats
from scipy.special import expit

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.inference.initialization import initialize_sampler
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.posterior import PosteriorDraws

CLUSTER_COUNT = 40
CLUSTER_SIZE = 6


@pytest.fixture(scope="module")
def data():
    """`b` is a binary cluster-level covariate, which is missing in every fifth cluster."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(CLUSTER_COUNT), CLUSTER_SIZE)
    b = 1.0 * (rng.random(CLUSTER_COUNT) < 0.5)
    y = (3 * b + 1.5 * rng.normal(size=CLUSTER_COUNT))[g] + 0.5 * rng.normal(size=len(g))
    x = 1e6 + rng.normal(size=len(g))
    rank = pd.Categorical(rng.choice(list("abc"), len(g)), ordered=True)
    frame = pd.DataFrame({"g": g, "b": b[g], "y": y, "x": x, "rank": rank})
    frame.loc[g % 5 == 0, "b"] = np.nan
    frame.loc[::7, "rank"] = np.nan
    return frame


@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        ("rank ~ x + y", {}),
        ("y ~ x + (x | g)", {"sigma": pm.Uniform.dist(0.1, 5)}),
        ("y ~ x + b", {"b": pm.HalfNormal.dist(1)}),
    ],
)
def test_unconstrained_parameters_invert_the_transform(data, rng, formula, priors):
    model = bi.Model(formula, data, conditionals="linear", priors=priors)
    joint = JointModel(model.plan, model._table)
    expected = rng.normal(size=(2, 5, joint.size))
    parameters = joint.constrain_parameters(expected)
    draws = PosteriorDraws(joint=joint, parameters=parameters, random_effects=expected, seed=0)
    np.testing.assert_allclose(draws.unconstrained_parameters, expected, atol=1e-7)


def test_initialization_does_not_change_the_model(data):
    model = bi.Model("y ~ b + (1 | g)", data)
    joint = JointModel(model.plan, model._table)
    assert initialize_sampler(joint).centering_weights.min() > 0.9
    (term,) = joint.by_name["y"].effects
    assert not term.centering_weight.any()


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_derived_strategies_are_those_of_the_sampler(data):
    model = bi.Model("y ~ b + rank + (1 | g)", data, conditionals="linear")
    draws = model.fit(seed=1, chains=1, draws=10, tune=10, progress=False)._draws
    expected = model._layout.strategies
    assert expected.get_masks(ImputationStrategy.MARGINALIZED).keys() == {"b", "rank"}
    np.testing.assert_equal(draws.strategies.codes, expected.codes)
    np.testing.assert_array_equal(draws.strategies.blocks, expected.blocks)


def test_effects_and_enumerated_cluster_values_have_their_joint_posterior(data):
    """Given the parameters, a cluster's mean of y decides both in closed form."""
    draws = fit_quickly("y ~ b + (1 | g)", data)._draws
    names = draws.joint.plan.parameter_names
    p = {name: draws.parameters[..., [index]] for index, name in enumerate(names)}
    residuals = data.groupby("g")["y"].mean().to_numpy()[::5] - p["Intercept"]
    variance = p["sd(Intercept|g)"] ** 2 + p["sigma"] ** 2 / CLUSTER_SIZE
    logp = stats.norm(0, variance**0.5).logpdf
    probability = expit(p["b~Intercept"] + logp(residuals - p["b"]) - logp(residuals))
    reliability = p["sd(Intercept|g)"] ** 2 / variance

    b = draws.complete_columns(np.arange(np.prod(draws.shape)))["b"][:, :: 5 * CLUSTER_SIZE]
    b = b.reshape(*draws.shape, -1)
    effects = draws.random_effects[..., draws.table.groups["g"].codes[:: 5 * CLUSTER_SIZE]]
    errors = [
        b - probability,
        effects - reliability * (residuals - p["b"] * probability),
        b * effects - probability * reliability * (residuals - p["b"]),
    ]
    for error in errors:
        assert_agree(estimate_mean(np.moveaxis(error, -1, 0)), 0)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_accepts_a_fixed_parameter():
    score = get_fit("limited").loo()
    assert np.isfinite(score.elpd) and np.isfinite(score.pareto_k).all()
