"""Each family under each link against SciPy, in NumPy and compiled."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from monte_carlo import assert_follows
from scipy import special, stats

import bayesimp as bi
from bayesimp.families import FAMILIES
from bayesimp.families.linked import LINKED_FAMILIES, get_link_variants
from bayesimp.families.probability_links import MAX_LOG_LINK_PROBABILITY, PROBABILITY_LINKS
from bayesimp.numerics.namespace import NUMPY

LATENT_ERRORS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
TRIALS = 7.0
# By family: the auxiliary parameters, and some values of the response.
CASES = {
    "bernoulli": ([], [0, 1]),
    "binomial": ([], [0, 3, 7]),
    "zero_inflated_binomial": ([0.7], [0, 3, 7]),
    "ordinal": ([-1.0, 0.0, 0.8], [0, 1, 2, 3]),
    "beta": ([6.0], [0.1, 0.4, 0.7]),
    "gaussian": ([0.7], [-0.5, 0.4, 1.5]),
    "student": ([0.7, 5.0], [-0.5, 0.4, 1.5]),
}
VARIANTS = [(name, link) for name, links in LINKED_FAMILIES.items() for link in links]
every_variant = pytest.mark.parametrize(("name", "link"), [*VARIANTS, ("binomial", "logit")])


def invert_link(link, eta):
    return np.exp(eta) if link == "log" else LATENT_ERRORS[link].cdf(eta)


def build_distribution(name, link, eta, extra):
    """The SciPy distribution for one value of `eta`, with `logp` for its density or mass."""
    mean = invert_link(link, eta)
    match name:
        case "bernoulli" | "binomial":
            distribution = stats.binom(TRIALS if name == "binomial" else 1, mean)
        case "zero_inflated_binomial":
            counts = np.arange(TRIALS + 1)
            masses = extra[0] * stats.binom.pmf(counts, TRIALS, mean) + (1 - extra[0]) * (
                counts == 0
            )
            distribution = stats.rv_discrete(values=(counts, masses))
        case "ordinal":
            masses = np.diff(invert_link(link, np.array(extra) - eta), prepend=0, append=1)
            distribution = stats.rv_discrete(values=(range(len(masses)), masses))
        case "beta":
            distribution = stats.beta(extra[0] * mean, extra[0] * (1 - mean))
        case "gaussian":
            distribution = stats.norm(mean, extra[0])
        case "student":
            distribution = stats.t(extra[1], mean, extra[0])
    logp = distribution.logpmf if FAMILIES[name].is_discrete else distribution.logpdf
    return SimpleNamespace(logp=logp, cdf=distribution.cdf)


def build_arguments(name, eta, extra, size):
    predictors = [eta, TRIALS] if FAMILIES[name].has_trials else [eta]
    return np.outer(predictors, np.ones(size)), np.reshape(extra, (-1, 1))


@every_variant
@pytest.mark.parametrize("eta", [-2.5, -0.3])
def test_density_distribution_and_draws(name, link, eta, rng):
    family = get_link_variants(FAMILIES[name])[link]
    extra, values = CASES[name]
    y = np.array(values, float)
    expected = build_distribution(name, link, eta, extra)
    arguments = build_arguments(name, eta, extra, len(y))
    np.testing.assert_allclose(family.logp(NUMPY, y, *arguments), expected.logp(y), rtol=1e-6)
    np.testing.assert_allclose(family.cdf(y, *arguments), expected.cdf(y))
    arguments = build_arguments(name, eta, extra, 2000)
    assert_follows(family.draw_response(rng, *arguments), expected.cdf, y)
    assert_follows(family.quantile(rng.random(2000), *arguments), expected.cdf, y)


@every_variant
@pytest.mark.parametrize("eta", [-1.5, 0.4])
def test_derivatives_match_finite_differences(name, link, eta):
    family = get_link_variants(FAMILIES[name])[link]
    extra, values = CASES[name]
    y = np.array(values, float)
    point = np.array([eta, *extra])

    def evaluate_logp(step):
        first, *auxiliary = point + step
        return family.logp(NUMPY, y, *build_arguments(name, first, auxiliary, len(y)))

    gradient, hessian = family.compute_derivatives(y, *build_arguments(name, eta, extra, len(y)))
    steps = 1e-4 * np.eye(len(point))
    assert len(gradient) == len(point)
    for j, b in enumerate(steps):
        slope = (evaluate_logp(b) - evaluate_logp(-b)) / 2e-4
        np.testing.assert_allclose(gradient[j], slope, rtol=1e-5, atol=1e-6)
        for i, a in enumerate(steps[: j + 1]):
            difference = evaluate_logp(a + b) + evaluate_logp(-a - b)
            difference -= evaluate_logp(a - b) + evaluate_logp(b - a)
            actual = hessian.get((i, j), 0) + 0 * y
            np.testing.assert_allclose(actual, difference / 4e-8, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("link", LATENT_ERRORS)
def test_log_probabilities_are_accurate_in_the_far_tails(link):
    eta = np.array([-150, -41, -39, -31, -29, -5, 0, 5, 29, 31, 39, 150])
    log_cdf, log_sf = PROBABILITY_LINKS[link].compute_log_tails(NUMPY, eta)
    np.testing.assert_allclose(log_cdf, LATENT_ERRORS[link].logcdf(eta), rtol=1e-11, atol=1e-13)
    np.testing.assert_allclose(log_sf, LATENT_ERRORS[link].logsf(eta), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", PROBABILITY_LINKS)
def test_each_link_maps_the_real_line_onto_probabilities(name):
    link = PROBABILITY_LINKS[name]
    eta = np.linspace(-3, 0.5, 200)
    probabilities = link.link.invert(eta)
    np.testing.assert_allclose(link.link.apply(probabilities), eta, atol=1e-9)
    np.testing.assert_allclose(np.exp(link.compute_log_tails(NUMPY, eta)).sum(axis=0), 1)
    is_exact = probabilities < MAX_LOG_LINK_PROBABILITY
    np.testing.assert_allclose(probabilities[is_exact], invert_link(name, eta[is_exact]))


def test_more_successes_than_trials_have_no_mass():
    eta, extra = build_arguments("binomial", 0.0, [], 2)
    assert not np.exp(FAMILIES["binomial"].logp(NUMPY, TRIALS + np.r_[1, 50], eta, extra)).any()


def test_the_compiled_density_with_latent_covariates(rng):
    data = pd.DataFrame({"x": rng.normal(size=30), "n": rng.integers(0, 9, 30)})
    data["k"] = rng.binomial(data.n, 0.4)
    data["event"] = rng.binomial(1, 0.4, 30)
    data["grade"] = np.arange(30) % 3
    data["amount"] = rng.normal(3, 1, 30)
    data.loc[:4, "x"] = np.nan
    model = bi.Model(
        ["p(k, n) ~ x", "event ~ x", "grade ~ x", "amount ~ x"],
        data,
        family={"grade": "ordinal"},
        link={"k": "probit", "event": "cloglog", "grade": "probit", "amount": "log"},
        conditionals=["x ~ 1"],
        auxiliary=[],
    )

    def compute_factors(p, columns):
        def compute_eta(name):
            return p.get(f"{name}~Intercept", 0) + p[f"{name}~x"] * columns.x

        cuts = np.r_[-np.inf, p["grade~cut[0|1]"], p["grade~cut[1|2]"], np.inf]
        lower, upper = (cuts[columns.grade.astype(int) + k] - compute_eta("grade") for k in (0, 1))
        hazard = np.exp(compute_eta("event"))
        return {
            "x": stats.norm(p["x~Intercept"], p["x~sigma"]).logpdf(columns.x),
            "k": columns.k * special.log_ndtr(compute_eta("k"))
            + (columns.n - columns.k) * special.log_ndtr(-compute_eta("k")),
            "event": np.where(columns.event, np.log(-np.expm1(-hazard)), -hazard),
            "grade": np.log(special.ndtr(upper) - special.ndtr(lower)),
            "amount": stats.norm(np.exp(compute_eta("amount")), p["amount~sigma"]).logpdf(
                columns.amount
            ),
        }

    assert_compiled_density(rng, model, data, compute_factors)
