"""Completed-data likelihoods with random effects, against direct integration."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special, stats

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.families.base import Family
from bayesimp.inference.complete_data.posterior import CompleteDataAnalysis, CompleteDataPosterior
from bayesimp.inference.initialization import initialize_sampler


def simulate_clusters(rng, cluster_count=12, size=6, sds=(1.0, 0.5)):
    cluster = np.repeat(np.arange(cluster_count), rng.integers(2, 2 * size - 1, cluster_count))
    x, z = rng.normal(size=(2, len(cluster)))
    intercept, slope = rng.normal(size=(2, cluster_count))[:, cluster] * np.c_[list(sds)]
    data = pd.DataFrame({"id": cluster, "x": x, "z": z, "arm": cluster % 2})
    data["eta"] = intercept + (1 + slope) * x
    data["y"] = data.eta + rng.normal(size=len(data))
    return data


def build_analysis(formula, data, **options):
    """The analysis of complete data, its columns and initial parameters."""
    model = bi.Model(formula, data, **options)
    joint = JointModel(model.plan, model._table)
    (factor,) = joint.factors
    (mode,) = initialize_sampler(joint).modes
    return CompleteDataAnalysis(factor, joint.table), dict(joint.table.values), mode.unconstrained


def build_effect_prior(factor, columns, parameters):
    """The design of all random effects in the state's order, and their covariance."""
    rows = RowView(columns, np.arange(len(columns["y"])))
    designs = []
    covariance = np.zeros((factor.effects[-1].span.stop,) * 2)
    for effect in factor.effects:
        identity = np.eye(len(effect.clusters))
        for term in effect.terms:
            designs.append(identity[:, effect.clusters.codes] * rows.evaluate_term(term))
        cholesky = effect.compute_cholesky_matrix(parameters)
        covariance[effect.span, effect.span] = np.kron(cholesky @ cholesky.T, identity)
    start = factor.effects[0].span.start
    return np.vstack(designs).T, covariance[start:, start:]


def compute_gaussian_moments(factor, columns, unconstrained):
    """The residuals, their covariance, and their covariance with the effects."""
    parameters = factor.constrain_parameters(unconstrained)
    design, prior = build_effect_prior(factor, columns, parameters)
    rows = RowView(columns, np.arange(len(design)))
    residuals = columns["y"] - factor.compute_fixed_eta(parameters, rows)[0]
    noise = parameters[factor.auxiliary_span] ** 2 * np.eye(len(design))
    return residuals, design @ prior @ design.T + noise, prior @ design.T, prior


def differentiate(function, point, step=1e-4):
    steps = step * np.eye(len(point))
    return np.array([function(point + h) - function(point - h) for h in steps]) / (2 * step)


@pytest.mark.parametrize("terms", ["1", "x", "x + z", "0 + x"])
def test_the_gaussian_likelihood_and_its_derivatives_are_exact(rng, terms):
    analysis, columns, start = build_analysis(
        f"y ~ x + arm + ({terms} | id)", simulate_clusters(rng)
    )
    factor = analysis.factor
    likelihood = CompleteDataPosterior(factor, RowView(columns, analysis.rows)).likelihood
    unconstrained = start + 0.3 * rng.normal(size=factor.size)
    centred = factor.transform.constrain_values(unconstrained)
    residuals, covariance, *_ = compute_gaussian_moments(factor, columns, unconstrained)
    expected = stats.multivariate_normal.logpdf(residuals, cov=covariance)
    assert likelihood.logp(centred) == pytest.approx(expected)
    gradient, information, _ = likelihood.compute_derivatives(centred)
    np.testing.assert_allclose(gradient, differentiate(likelihood.logp, centred), atol=1e-3)
    hessian = differentiate(likelihood.compute_gradient, centred, 1e-6)
    np.testing.assert_allclose(information, -hessian, atol=1e-3)


@pytest.mark.parametrize("effects", ["(x | id)", "(x | id) + (1 | site)"])
def test_gaussian_effects_are_drawn_from_their_conditional(rng, effects):
    data = simulate_clusters(rng).assign(site=lambda d: d.id // 3)
    analysis, columns, start = build_analysis(f"y ~ x + {effects}", data)
    residuals, covariance, cross, prior = compute_gaussian_moments(analysis.factor, columns, start)
    gain = cross @ np.linalg.inv(covariance)
    draws = analysis.draw_random_effects(rng, columns, np.tile(start, (2000, 1)))
    root = np.linalg.cholesky(prior - gain @ cross.T)
    scores = np.linalg.solve(root, (draws - gain @ residuals).T)
    np.testing.assert_allclose(scores.mean(axis=1), 0, atol=5 / 2000**0.5)
    np.testing.assert_allclose(np.cov(scores), np.eye(len(root)), atol=7 / 2000**0.5)


@pytest.mark.parametrize("cluster_count", [10, 20])
@pytest.mark.parametrize("slope_sd", [0.0, 1.0], ids=["zero variance", "correlation of 1"])
def test_the_gaussian_sandwich_covers_with_few_clusters(rng, cluster_count, slope_sd):
    data = simulate_clusters(rng, cluster_count)
    analysis, columns, start = build_analysis("y ~ x + arm + (x | id)", data)
    count = 600
    effects = (rng.exponential(size=(count, cluster_count)) - 1)[:, data.id]
    noise = (rng.exponential(size=(count, len(data))) - 1) * (1 + columns["arm"])
    columns["y"] = effects * (1 + slope_sd * columns["x"]) + noise
    mode = analysis.find_mode(columns, np.tile(start, (count, 1)))
    errors = np.linalg.norm(mode.sandwich_factor, axis=-1)
    assert errors[:, 3:].max() < 2
    is_covered = np.abs(mode.unconstrained / errors) < stats.t.ppf(0.975, cluster_count - 2)
    # The slope of x has skewed effects, under which a t interval covers 0.90 with 10 clusters.
    assert is_covered[:, 2].mean() == pytest.approx(0.95, abs=0.035)
    assert is_covered[:, 1].mean() > 0.87


@pytest.mark.parametrize("outer", ["id // 2", "index % 5"], ids=["nested", "crossed"])
def test_the_gaussian_gradient_is_exact_with_two_groups(rng, outer):
    data = simulate_clusters(rng).reset_index().eval(f"site = {outer}")
    analysis, columns, start = build_analysis("y ~ x + (x | id) + (1 | site)", data)
    factor = analysis.factor

    def compute_logp(centred):
        unconstrained = factor.transform.unconstrain_values(centred)
        residuals, covariance, *_ = compute_gaussian_moments(factor, columns, unconstrained)
        return stats.multivariate_normal.logpdf(residuals, cov=covariance)

    centred = factor.transform.constrain_values(start + 0.2 * rng.normal(size=factor.size))
    likelihood = CompleteDataPosterior(factor, RowView(columns, analysis.rows)).likelihood
    np.testing.assert_allclose(
        likelihood.compute_gradient(centred), differentiate(compute_logp, centred), atol=1e-3
    )


def simulate_response(rng, family, eta):
    latent = eta + rng.logistic(size=eta.shape)
    match family:
        case "bernoulli":
            return 1.0 * (latent > 1)
        case "ordinal" | "categorical":
            return 1.0 * np.digitize(latent, [-1, 1.5])
        case "student":
            return eta + rng.standard_t(3, eta.shape)
        case "gamma":
            return rng.gamma(2, np.exp(eta / 2))
    return 1.0 * rng.poisson(np.exp(eta / 2))


def integrate_on_grid(factor, columns, centred):
    """The log likelihood by the trapezoid rule over each cluster's standardized effects."""
    size = sum(effect.size for effect in factor.effects)
    axis = np.linspace(-6, 6, 121 if size == 1 else 49)
    scores = np.stack(np.meshgrid(*[axis] * size), axis=-1).reshape(-1, size)
    parameters = factor.to_parameters @ np.linalg.solve(factor.to_centred, centred)
    clusters = factor.effects[0].clusters
    cholesky = linalg.block_diag(*(e.compute_cholesky_matrix(parameters) for e in factor.effects))
    effects = np.repeat(scores @ cholesky.T, len(clusters), axis=1)
    state = np.hstack([np.tile(parameters, (len(scores), 1)), effects])
    row_logp = factor.logp(state, RowView(columns, np.arange(len(clusters.codes))))
    joint = row_logp @ np.eye(len(clusters))[clusters.codes] - (scores**2).sum(axis=1)[:, None] / 2
    log_cell_weight = size * np.log((axis[1] - axis[0]) / np.sqrt(2 * np.pi))
    return (special.logsumexp(joint, axis=0) + log_cell_weight).sum()


@pytest.mark.parametrize(
    ("family", "terms", "sd"),
    [
        ("bernoulli", "1", 4),
        ("bernoulli", "x", 2),
        ("ordinal", "1", 3),
        ("categorical", "1", 1),
        ("poisson", "x", 1),
        ("negativebinomial", "1", 2),
        ("gamma", "1", 1),
        ("student", "1", 2),
    ],
)
def test_quadrature_gives_the_gradient_and_the_information(rng, family, terms, sd):
    data = simulate_clusters(rng, 30, sds=(sd, 0.5))
    data["y"] = simulate_response(rng, family, data.eta.to_numpy())
    analysis, columns, start = build_analysis(f"y ~ x + ({terms} | id)", data, family=family)
    factor = analysis.factor
    mode = analysis.find_mode(columns, start)
    centred, *points = (
        factor.transform.constrain_values(point) @ factor.to_centred.T
        for point in mode.unconstrained + np.insert(0.01 * mode.covariance_factor.T, 0, 0, axis=0)
    )
    steps = np.array(points) - centred
    up, down = (
        np.array([integrate_on_grid(factor, columns, centred + sign * step) for step in steps])
        for sign in (1, -1)
    )
    curvature = 2 * integrate_on_grid(factor, columns, centred) - up - down
    posterior = CompleteDataPosterior(factor, RowView(columns, analysis.rows), quadrature=True)
    gradient, information, _ = posterior.likelihood.compute_derivatives(centred)
    expected_logp = integrate_on_grid(factor, columns, centred)
    assert posterior.likelihood.logp(centred) == pytest.approx(expected_logp, abs=0.1)
    # In units of the posterior SDs.
    np.testing.assert_allclose(steps @ gradient / 0.01, (up - down) / 0.02, atol=0.03)
    np.testing.assert_allclose(
        np.diag(steps @ information @ steps.T) / 0.01**2, curvature / 0.01**2, atol=0.05
    )


@pytest.mark.parametrize("effects", ["(1 | id)", "(x | id)", "(1 | id) + (1 | site)"])
def test_data_sets_that_share_expansions_get_their_own_modes(rng, effects):
    data = simulate_clusters(rng, 60, sds=(2, 0.5)).assign(site=lambda d: d.id // 10)
    data["y"] = simulate_response(rng, "bernoulli", data.eta.to_numpy())
    analysis, columns, start = build_analysis(f"y ~ x + arm + {effects}", data)
    shifted_eta = data.eta.to_numpy() + np.linspace(0, 4, 24)[:, None] * columns["arm"]
    is_missing = rng.random(len(data)) < 0.25
    imputed = np.where(is_missing, simulate_response(rng, "bernoulli", shifted_eta), columns["y"])
    batch = analysis.find_mode({**columns, "y": imputed}, np.tile(start, (24, 1)))
    errors = []
    for index in range(0, 24, 3):
        own = analysis.find_mode({**columns, "y": imputed[index]}, batch.unconstrained[index])
        sds = np.linalg.norm(own.sandwich_factor, axis=-1)
        errors.append((batch.unconstrained[index] - own.unconstrained) / sds)
    assert np.abs(np.mean(errors, axis=0)).max() < 0.1
    assert np.abs(errors).max() < 0.3


def test_a_density_with_a_sharp_edge_reaches_its_mode_with_random_slopes(rng, monkeypatch):
    monkeypatch.setattr(Family, "check_role", lambda self, column, is_outcome: None)
    data = simulate_clusters(rng, 60)
    data["y"] = data.eta + rng.exponential(size=len(data))
    analysis, columns, start = build_analysis("y ~ x + (x | id)", data, family="skewed")
    factor = analysis.factor
    names = [parameter.name for parameter in factor.conditional.parameters]
    estimates = dict(zip(names, factor.constrain_parameters(start), strict=True))
    assert estimates["x"] == pytest.approx(1, abs=0.3)
    assert estimates["sd(x|id)"] == pytest.approx(0.5, abs=0.25)
    assert estimates["sigma"] == pytest.approx(0.75, abs=0.3)
    assert np.isfinite(analysis.find_mode(columns, start).unconstrained).all()
