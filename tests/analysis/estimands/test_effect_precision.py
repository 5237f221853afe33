"""Estimands keep the fit's draws, and integrating random effects out adds no noise to them."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from monte_carlo import get_parameter_draws
from scipy.special import expit

import bayesimp as bi
from bayesimp.inference import chain_trace
from bayesimp.inference.diagnostics import ess_bulk


def simulate_trial(rng, cluster_count, size):
    cluster = np.repeat(np.arange(cluster_count), size)
    data = pd.DataFrame({"id": cluster, "arm": cluster % 2, "x": rng.normal(size=len(cluster))})
    return data, 1.5 * rng.normal(size=cluster_count)[cluster] - 0.5 * data.arm.to_numpy()


@pytest.mark.parametrize(("family", "invert_link"), [("bernoulli", expit), ("poisson", np.exp)])
def test_a_mixed_models_mean_is_integrated_for_every_draw(rng, family, invert_link):
    data, eta = simulate_trial(rng, 300, 7)
    mean = invert_link(eta)
    data["y"] = rng.poisson(mean) if family == "poisson" else rng.binomial(1, mean)
    fit = fit_quickly("y ~ arm + (1 | id)", data, family=family)
    draws = get_parameter_draws(fit)
    scores = np.linspace(-8, 12, 201)
    weights = np.exp(-(scores**2) / 2) / np.exp(-(scores**2) / 2).sum()
    effects = draws["sd(Intercept|id)"][..., None] * scores
    expected = invert_link(draws["Intercept"][..., None] + effects) @ weights
    row = fit.effects({"arm": [0]}, kind="mean").iloc[0]
    assert row["mean"] == pytest.approx(expected.mean(), rel=1e-6)
    assert row["sd"] == pytest.approx(expected.std(), rel=1e-3)
    assert row["ess_bulk"] == pytest.approx(ess_bulk(expected[None])[0], rel=1e-3)


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_complete_predictors_use_the_draws_that_store_no_imputations(rng, monkeypatch):
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 1_000)
    data, eta = simulate_trial(rng, 30, 4)
    data["y"] = np.where(rng.random(len(eta)) < 0.2, np.nan, eta + rng.normal(size=len(eta)))
    fit = bi.Model("y ~ arm + x + (1 | id)", data).fit(seed=1, draws=400)
    assert fit._draws.stride > 1
    summary = fit.summary()
    for column in ("mean", "ess_bulk"):
        expected = summary.loc["arm", column]
        assert fit.effects("arm")[column].item() == pytest.approx(expected, rel=1e-3)
    means = fit.means("arm")["mean"]
    assert means.diff().iloc[1] == pytest.approx(summary.loc["arm", "mean"])
