import numpy as np
import pandas as pd
import pymc as pm
import pytest
from brute_force import assert_compiled_density
from known_families import PRIORS
from scipy import stats

import bayesimp as bi
from bayesimp.families.priors import PRIOR_KERNELS, prior_logp
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.user_priors import parse_prior

CASES = [
    ("Normal", {"mu": -1, "sigma": 2.5}),
    ("HalfNormal", {"sigma": 2.5}),
    ("TruncatedNormal", {"mu": 1, "sigma": 2, "lower": -0.5, "upper": 3}),
    ("TruncatedNormal", {"mu": 1, "sigma": 2, "lower": -0.5}),
    ("TruncatedNormal", {"mu": 1, "sigma": 2, "upper": 3}),
    ("StudentT", {"nu": 4, "mu": 1, "sigma": 2.5}),
    ("HalfStudentT", {"nu": 4, "sigma": 2.5}),
    ("Cauchy", {"alpha": -1, "beta": 2.5}),
    ("HalfCauchy", {"beta": 2.5}),
    ("Laplace", {"mu": 0.3, "b": 2.5}),
    ("Uniform", {"lower": -1, "upper": 2.5}),
    ("Exponential", {"lam": 2.5}),
    ("Gamma", {"alpha": 3, "beta": 2.5}),
    ("Gamma", {"alpha": 0.5, "beta": 0.1}),
    ("InverseGamma", {"alpha": 3, "beta": 2.5}),
    ("LogNormal", {"mu": -1, "sigma": 0.7}),
    ("Beta", {"alpha": 3, "beta": 1.5}),
]
every_prior = pytest.mark.parametrize(("name", "arguments"), CASES)


def assert_same_prior(prior, expected):
    values = expected.ppf(np.linspace(0.001, 0.999, 25))
    difference = prior_logp(NUMPY, values, prior.kernel) - expected.logpdf(values)
    assert np.ptp(difference) < 1e-9
    np.testing.assert_allclose([prior.kernel.lower, prior.kernel.upper], expected.support())


def test_the_reference_table_holds_every_prior():
    assert {name for name, _ in CASES} == PRIOR_KERNELS.keys() - {"Correlation", "Fixed"}


@every_prior
def test_quantiles(name, arguments):
    probabilities = np.array([0.001, 0.2, 0.5, 0.9])
    actual = parse_prior("x", {"distribution": name, **arguments}).quantile(probabilities)
    np.testing.assert_allclose(actual, PRIORS[name](**arguments).ppf(probabilities), atol=1e-9)


def test_a_correlation_is_a_stretched_beta():
    prior = parse_prior("x", {"distribution": "Correlation", "alpha": 2.5})
    assert_same_prior(prior, stats.beta(2.5, 2.5, loc=-1, scale=2))


@every_prior
def test_density_and_support(name, arguments):
    expected = PRIORS[name](**arguments)
    assert_same_prior(parse_prior("x", getattr(pm, name).dist(**arguments)), expected)
    assert_same_prior(parse_prior("x", {"distribution": name, **arguments}), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Normal", {"tau": 4}, stats.norm(0, 0.5)),
        ("HalfNormal", {"tau": 4}, stats.halfnorm(0, 0.5)),
        ("StudentT", {"nu": 3, "lam": 4}, stats.t(3, 0, 0.5)),
        ("Exponential", {"scale": 4}, stats.expon(0, 4)),
        ("Gamma", {"mu": 6, "sigma": 3}, stats.gamma(4, 0, 1.5)),
        ("InverseGamma", {"mu": 2, "sigma": 1}, stats.invgamma(6, 0, 10)),
        ("Beta", {"mu": 0.25, "nu": 8}, stats.beta(2, 6)),
    ],
)
def test_pymcs_other_parameterisations(name, arguments, expected):
    assert_same_prior(parse_prior("x", getattr(pm, name).dist(**arguments)), expected)


@every_prior
@pytest.mark.parametrize("row", ["Intercept", "x", "sigma"])
def test_in_the_compiled_density_in_the_users_units(name, arguments, row, rng):
    x = rng.normal(3, 2, 20)
    data = pd.DataFrame({"y": rng.normal(0.5 + 0.4 * x, 0.6), "x": x})
    model = bi.Model("y ~ x", data, priors={row: {"distribution": name, **arguments}})

    def factors(p, columns):
        return {"y": stats.norm.logpdf(columns.y, p["Intercept"] + p["x"] * columns.x, p["sigma"])}

    assert_compiled_density(rng, model, data, factors)
