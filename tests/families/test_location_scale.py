"""The families with a shape, against SciPy and numerical integration."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from hypothesis import given
from hypothesis import strategies as st
from monte_carlo import assert_follows
from scipy import integrate, stats

import bayesimp as bi
from bayesimp.families import FAMILIES, Family
from bayesimp.numerics.namespace import NUMPY

EXTRAS = {
    "varying": [0.7],
    "skewed": [0.7, 2.0, 1.3],
    "mixture": [0.7, 2.0, 0.4, 3.0, 4.5, 1.0, 6.0],
}
ETA = np.array([[0.5], [0.3]])
every_family = pytest.mark.parametrize("name", EXTRAS)


def mixture_density(r, sigma, *later):
    means, sds, odds = np.c_[[0, sigma, 1], np.reshape(later, (-1, 3)).T]
    return stats.norm.pdf(np.c_[r], means, sds) @ (1 / odds) / (1 / odds).sum()


def skewed_density(r, sigma, skew, tails):
    """Jones and Pewsey's density, moved to a median of 0 and scaled to the density there."""
    epsilon = np.log(skew)
    scale = sigma / (tails * np.cosh(epsilon))
    z = r / scale + np.sinh(epsilon)
    angle = (np.arcsinh(z) - epsilon) / tails
    return stats.norm.pdf(np.sinh(angle)) * np.cosh(angle) / (tails * np.hypot(1, z) * scale)


DENSITIES = {
    "varying": lambda r, sigma: stats.norm.pdf(r, 0, sigma),
    "skewed": skewed_density,
    "mixture": mixture_density,
}


@every_family
def test_the_density_and_its_integral(name):
    family = FAMILIES[name]
    extra = np.c_[EXTRAS[name]]
    y = np.linspace(-15, 150, 40_001)
    density = np.exp(family.logp(NUMPY, y, ETA, extra))
    factor = np.exp(0.3)
    expected = DENSITIES[name]((y - 0.5) / factor, *EXTRAS[name]) / factor
    np.testing.assert_allclose(density, expected, atol=1e-12)
    below = integrate.cumulative_simpson(density, x=y, initial=0)
    np.testing.assert_allclose(
        family.tail_probability(NUMPY, y, ETA, extra, False), below, atol=1e-6
    )
    np.testing.assert_allclose(
        family.tail_probability(NUMPY, y, ETA, extra, True), 1 - below, atol=1e-6
    )


@every_family
@given(probability=st.floats(1e-6, 1 - 1e-6), upper=st.booleans())
def test_the_quantile_inverts_the_tail(name, probability, upper):
    family = FAMILIES[name]
    extra = np.c_[EXTRAS[name]]
    y = family.quantile(np.array([probability]), ETA, extra, upper)
    assert family.tail_probability(NUMPY, y, ETA, extra, upper) == pytest.approx(
        probability, rel=1e-4
    )


@every_family
@pytest.mark.parametrize("method", ["draw_response", "draw_candidate"])
def test_draws_follow_the_distribution(name, method, rng):
    family = FAMILIES[name]
    extra = np.c_[EXTRAS[name]]
    sample = getattr(family, method)(rng, np.tile(ETA, 20_000), extra)
    assert_follows(
        sample, lambda y: family.tail_probability(NUMPY, y, ETA, extra, False), np.arange(-2, 8.0)
    )


@pytest.mark.parametrize(
    ("name", "extra"), [*EXTRAS.items(), ("mixture", EXTRAS["mixture"][:4])], ids=str
)
def test_the_derivatives_equal_finite_differences(name, extra, rng):
    family = FAMILIES[name]
    y = np.linspace(-3, 9, 25)
    eta = rng.normal(ETA, 0.2, (3, 2, len(y)))
    extra = np.c_[extra] * rng.uniform(0.8, 1.2, (3, len(extra), 1))
    gradient, hessian = family.compute_derivatives(y, eta, extra)
    expected_gradient, expected_hessian = Family.compute_derivatives(family, y, eta, extra)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-5, atol=1e-5)
    assert hessian.keys() == expected_hessian.keys()
    for pair, expected in expected_hessian.items():
        np.testing.assert_allclose(hessian[pair], expected, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("skewed", [0.7, 2.0, 1.3]),
        ("skewed", [0.1, 0.5, 2.5]),
        ("mixture", [0.7, 3.0, 0.4, 2.0]),
        ("mixture", [1.0, 30.0, 4.0, 3.0]),
    ],
    ids=str,
)
def test_a_binned_fit_reaches_the_likelihood_of_the_true_parameters(name, extra, rng):
    family = FAMILIES[name]
    residuals = family.draw_response(rng, np.zeros((2, 3000)), np.c_[extra])
    fit = family.fit_residuals(residuals)
    estimates = np.c_[[each.initial_value for each in fit.auxiliary_parameters]]
    fitted = family.standard_logp(NUMPY, residuals - fit.location, estimates).sum()
    assert fitted > family.standard_logp(NUMPY, residuals, np.c_[extra]).sum() - 1
    assert fit.log_likelihood == pytest.approx(fitted, abs=1)
    rescaled = family.fit_residuals(1e6 + 1e3 * rng.permutation(residuals))
    assert rescaled.location == pytest.approx(1e6 + 1e3 * fit.location, abs=1e-3)


def test_skewed_contains_the_normal():
    y = np.linspace(-4, 4, 9)
    actual = FAMILIES["skewed"].logp(NUMPY, y, 0 * ETA, np.c_[[0.7, 1, 1]])
    np.testing.assert_allclose(actual, stats.norm.logpdf(y, 0, 0.7))


@every_family
def test_the_compiled_density(name, rng):
    x = rng.normal(size=80)
    data = pd.DataFrame({"x": x, "y": x + 6 * (np.arange(80) % 2) + rng.normal(size=80)})

    def compute_factors(p, columns):
        extras = [value for key, value in p.items() if key not in ("Intercept", "x")]
        return {
            "y": np.log(DENSITIES[name](columns.y - p["Intercept"] - p["x"] * columns.x, *extras))
        }

    assert_compiled_density(rng, bi.Model("y ~ x", data, family=name), data, compute_factors)
