"""Priors without a closed form in the engine: any continuous PyMC distribution."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from monte_carlo import assert_follows
from scipy import special, stats

import bayesimp as bi
from bayesimp.families.priors import prior_logp, stack_priors
from bayesimp.inference.backends import compile_density
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.user_priors import parse_prior

# By name: a function that creates the prior, and the same distribution in SciPy.
DISTRIBUTIONS = {
    "pole at a bound": (lambda: pm.Weibull.dist(0.3, 3), stats.weibull_min(0.3, scale=3)),
    "underflow": (lambda: pm.SkewNormal.dist(mu=1, sigma=2, alpha=4), stats.skewnorm(4, 1, 2)),
    "far from zero": (lambda: pm.Gumbel.dist(1e6, 3), stats.gumbel_r(1e6, 3)),
    "narrow": (lambda: pm.Logistic.dist(0, 1e-6), stats.logistic(0, 1e-6)),
    "heavy tail": (lambda: pm.Pareto.dist(1.5, 2), stats.pareto(1.5, scale=2)),
    "noisy tail": (lambda: pm.SkewStudentT.dist(a=2, b=5), stats.jf_skew_t(2, 5)),
    "expression": (lambda: -pm.Exponential.dist(1), stats.weibull_max(1)),
    "truncated": (
        lambda: pm.Truncated.dist(pm.Exponential.dist(1), upper=np.pi),
        stats.truncexpon(np.pi),
    ),
    "no sampler": (
        lambda: pm.CustomDist.dist(1.0, logp=lambda value, mu: -pt.abs(value - mu) - np.log(2)),
        stats.laplace(1),
    ),
    "table": (
        lambda: {"distribution": "Triangular", "lower": -1, "c": 0, "upper": 3},
        stats.triang(0.25, -1, 4),
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_density_support_and_quantiles_are_scipys(name):
    create_prior, expected = DISTRIBUTIONS[name]
    prior = parse_prior("x", create_prior())
    probabilities = special.ndtr(np.linspace(-5, 5, 201))
    values = expected.ppf(probabilities)
    np.testing.assert_allclose(
        prior_logp(NUMPY, values, prior.kernel), expected.logpdf(values), rtol=0, atol=1e-5
    )
    assert (prior.kernel.lower, prior.kernel.upper) == pytest.approx(expected.support(), rel=1e-12)
    np.testing.assert_allclose(
        expected.cdf(prior.quantile(probabilities)), probabilities, atol=1e-5
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("jax-cpu", marks=pytest.mark.slow)])
def test_the_compiled_density_and_gradient_hold_far_into_the_tails(device):
    specifications = [pm.Normal.dist(0, 1), pm.Logistic.dist(1, 2), pm.Weibull.dist(2, 3)]
    kernel = stack_priors([parse_prior("x", each) for each in specifications])

    def compute_logp(xp, position, _):
        terms = prior_logp(xp, position, kernel)
        return xp.scatter_add(1, [(0, terms)]), terms

    density = compile_density(compute_logp, 3, [], device).create_density()
    for a, b, c in [(0.3, 1.5, 2.0), (1.0, -500.0, 90.0), (-2.0, 1e7, 1e-120)]:
        evaluation = density.evaluate(np.array([a, b, c]))
        expected = [-(a**2) / 2, stats.logistic(1, 2).logpdf(b), np.log(2 * c / 9) - c**2 / 9]
        np.testing.assert_allclose(evaluation.components, expected, rtol=1e-6)
        expected = [-a, -np.tanh((b - 1) / 4) / 2, 1 / c - 2 * c / 9]
        np.testing.assert_allclose(evaluation.gradient, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("create_prior", "message"),
    [
        (lambda: pm.Poisson.dist(1), "is discrete"),
        (lambda: pm.Flat.dist(), "does not integrate to 1"),
        (lambda: pm.Censored.dist(pm.Normal.dist(), lower=0, upper=None), "point mass"),
        (lambda: pm.Weibull.dist([1, 2], 1), "not a scalar"),
        (lambda: pm.Weibull.dist(pm.HalfNormal.dist(), 1), "fixed numbers"),
        (lambda: pt.constant(1.0) + 1, "not random"),
        (
            lambda: pm.Mixture.dist([0.5, 0.5], [pm.Uniform.dist(0, 1), pm.Uniform.dist(2, 3)]),
            "not one interval",
        ),
        (lambda: {"distribution": "Weibull", "alpha": -2, "beta": 1}, "invalid parameters"),
        (lambda: {"distribution": "Weibull", "alpha": 2, "beta": "1"}, "alpha, beta"),
        (lambda: {"distribution": "Weibull", "alpha": 2, "beta": 1, "size": 3}, "alpha, beta"),
        (lambda: {"distribution": "sample"}, "Choose from Normal"),
    ],
)
def test_an_invalid_distribution_is_refused_with_its_cause(create_prior, message):
    with pytest.raises(bi.ModelError, match=message):
        parse_prior("x", create_prior())


def test_a_fit_matches_quadrature_and_saves_without_code(rng, tmp_path):
    """The slope's prior excludes the least-squares estimate."""
    x = rng.normal(size=25)
    data = pd.DataFrame({"x": x, "y": rng.normal(-0.3 * x)})
    priors = {"x": pm.Weibull.dist(2, 1), "sigma": pm.Pareto.dist(3, 1.1), "Intercept": 0}
    model = bi.Model("y ~ x", data, priors=priors)
    fit = model.fit(seed=1, ess=1000, progress=False)
    slope, sigma = np.meshgrid(np.linspace(1e-4, 3, 600), np.linspace(1.102, 4, 725))
    squares = data.y @ data.y - 2 * slope * (x @ data.y) + slope**2 * (x @ x)
    logp = stats.weibull_min(2).logpdf(slope) + stats.pareto(3, scale=1.1).logpdf(sigma)
    weights = special.softmax(logp - 25 * np.log(sigma) - squares / (2 * sigma**2))
    for name, values, bound in [("x", slope, 0), ("sigma", sigma, 1.1)]:
        row = fit.summary().loc[name]
        standard_error = row["sd"] / np.sqrt(row["ess_bulk"])
        assert row["mean"] == pytest.approx((weights * values).sum(), abs=4 * standard_error)
        assert fit._result.draws_by_row[name].min() > bound
    np.testing.assert_allclose(
        fit.idata["log_prior"]["x"],
        stats.weibull_min(2).logpdf(fit.idata["posterior"]["x"]),
        atol=1e-5,
    )
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    assert str(loaded._draws.joint.plan.outcomes[0].parameters[1].prior) == "Weibull(2, 1)"
    draw_count = fit._draws.shape[1] + 100
    longer = [each.extend(draws=draw_count, progress=False).summary() for each in (fit, loaded)]
    pd.testing.assert_frame_equal(*longer)


def test_a_delta_and_a_shifted_analysis_take_any_distribution(rng, tmp_path):
    data = pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(size=60)})
    data.loc[:19, "y"] = np.nan
    priors = {"x": pm.Triangular.dist(lower=0.5, c=0.6, upper=1)}
    model = bi.Model("y ~ x", data, priors=priors, conditionals="linear")
    fit = model.fit(seed=1, ess=400, progress=False)
    shifted = fit.sensitivity({"y": bi.Delta(pm.Gumbel.dist(1, 0.5))})
    shifted.save(tmp_path / "shifted.nc")
    draws = bi.load(tmp_path / "shifted.nc")._result.draws_by_row
    assert stats.kstest(draws["delta[y]"].ravel(), stats.gumbel_r(1, 0.5).cdf).statistic < 0.01
    assert ((draws["x"] >= 0.5) & (draws["x"] <= 1)).all()


def test_the_pymc_model_draws_from_the_prior(rng):
    data = pd.DataFrame(rng.normal(size=(20, 2)), columns=["x", "y"])
    model = bi.Model("y ~ x", data, priors={"x": pm.Weibull.dist(2, 3)})
    draws = model.prior_predictive(500, seed=1).prior["x"].to_numpy().ravel()
    expected = stats.weibull_min(2, scale=3)
    assert_follows(draws, expected.cdf, expected.ppf([0.05, 0.3, 0.7, 0.95]))
