"""Draws given completed data, where the posterior is far from its normal approximation."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, estimate_mean, estimate_sd
from scipy.special import softmax

import bayesimp as bi
from bayesimp.factors.rows import RowView
from bayesimp.families.priors import prior_logp
from bayesimp.inference import complete_data_sampler
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior
from bayesimp.inference.complete_data_sampler import CHAIN_COUNT, CompleteDataSampler
from bayesimp.inference.initialization import initialize_sampler
from bayesimp.numerics.namespace import NUMPY

pytestmark = pytest.mark.filterwarnings("error")


def simulate_regression(rng, row_count, coefficient_count):
    data = pd.DataFrame(rng.normal(size=(row_count, coefficient_count - 1))).add_prefix("x")
    return f"y ~ {' + '.join(data)}", data.assign(y=data.x0 + rng.normal(size=row_count))


def build_factor(formula, data, **options):
    """The model's only factor, its rows and its posterior mode."""
    joint = bi.Model(formula, data, **options)._layout.uncentered_joint
    rows = RowView(joint.table.values, np.arange(len(data)))
    return joint.factors[0], rows, initialize_sampler(joint).modes[0].unconstrained


def integrate_sigma(factor, data):
    """The exact posterior mean and SD. The coefficients' normal priors integrate analytically."""
    *coefficient_priors, sigma_prior = (p.prior.kernel for p in factor.conditional.parameters)
    means = np.array([prior.location for prior in coefficient_priors])
    variances = np.array([prior.scale**2 / (2 * prior.square) for prior in coefficient_priors])
    design = np.c_[np.ones(len(data)), data.drop(columns="y") - factor.centres]
    eigenvalues, eigenvectors = np.linalg.eigh(design * variances @ design.T)
    residuals = (data.y - design @ means) @ eigenvectors
    sigma = np.linspace(0.005, 25, 5000)
    total_variances = eigenvalues + sigma[:, None] ** 2
    log_likelihood = -(np.log(total_variances) + residuals**2 / total_variances).sum(axis=1) / 2
    weights = softmax(log_likelihood + prior_logp(NUMPY, sigma, sigma_prior))
    mean = weights @ sigma
    return mean, np.sqrt(weights @ (sigma - mean) ** 2)


@pytest.mark.parametrize(("row_count", "coefficient_count"), [(60, 3), (60, 45), (14, 9)])
def test_sigma_has_its_exact_posterior(rng, row_count, coefficient_count):
    formula, data = simulate_regression(rng, row_count, coefficient_count)
    factor, rows, mode = build_factor(formula, data)
    draws = CompleteDataSampler(mode, rng).draw_parameters(factor, rows, rounds=60)
    sigma = draws[:, -1].reshape(-1, CHAIN_COUNT).T
    expected_mean, expected_sd = integrate_sigma(factor, data)
    assert_agree(estimate_mean(sigma), expected_mean)
    assert_agree(estimate_sd(sigma), expected_sd)


def test_many_binary_clusters_start_at_the_mode_of_the_sampled_density(rng, monkeypatch):
    subject = np.repeat(np.arange(300), 4)
    y = rng.logistic(size=1200) < 2.5 * rng.normal(size=300)[subject]
    data = pd.DataFrame({"id": subject, "y": y.astype(float)})
    factor, rows, mode = build_factor("y ~ 1 + (1 | id)", data)
    targets = []
    monkeypatch.setattr(CompleteDataSampler, "_warm_up", lambda _, t, __: targets.append(t))
    CompleteDataSampler(mode, rng).draw_parameters(factor, rows)
    (target,) = targets
    positions = np.r_[np.zeros((1, 2)), np.eye(2) / 2, -np.eye(2) / 2]
    assert target.logp(positions).argmax() == 0


def test_chains_that_do_not_converge_are_refused(rng, monkeypatch):
    monkeypatch.setattr(complete_data_sampler, "HMC_WINDOW_LENGTHS", (10, 10, 10))
    factor, rows, mode = build_factor(*simulate_regression(rng, 30, 26))
    with pytest.raises(bi.SamplingError, match=r"do not converge.*Remove terms"):
        CompleteDataSampler(mode, rng).draw_parameters(factor, rows)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x0", "gaussian"),
        ("rank ~ x0", "ordinal"),
        ("y ~ x0 + (1 | id)", "gaussian"),
        ("y ~ x0 + us(visit | id)", "gaussian"),
    ],
)
def test_the_gradient_matches_finite_differences(rng, formula, family):
    _, data = simulate_regression(rng, 60, 2)
    data = data.assign(
        id=np.arange(60) // 3, visit=np.arange(60) % 3, rank=rng.integers(4, size=60)
    )
    factor, rows, mode = build_factor(formula, data, family=family)
    posterior = CompleteDataPosterior(factor, rows)
    positions = mode + 0.2 * rng.normal(size=(3, len(mode)))
    expected = [
        (posterior.logp(positions + step) - posterior.logp(positions - step)) / 2e-4
        for step in 1e-4 * np.eye(len(mode))
    ]
    np.testing.assert_allclose(posterior.compute_gradient(positions).T, expected, atol=0.01)


def test_draws_do_not_depend_on_the_previous_data_set(rng):
    """Nearly separated logistic posteriors change shape when a few outcomes change."""
    formula, data = simulate_regression(rng, 40, 24)
    factor, rows, mode = build_factor(formula, data.assign(y=1.0 * (data.y > 0)))
    other_y = np.where(np.arange(40) < 6, 1 - rows.columns["y"], rows.columns["y"])
    other_rows = RowView({**rows.columns, "y": other_y}, rows.indices)
    sampler = CompleteDataSampler(mode, rng)
    stationary_draws = sampler.draw_parameters(factor, rows, rounds=30)
    alternating_draws = []
    for _ in range(15):
        sampler.draw_parameters(factor, other_rows)
        alternating_draws.append(sampler.draw_parameters(factor, rows))
    first, second = (
        np.linalg.norm(draws, axis=-1).reshape(-1, CHAIN_COUNT).T
        for draws in (stationary_draws, np.array(alternating_draws))
    )
    assert_agree(estimate_mean(first), estimate_mean(second))
