"""Every family through the same tests, on the NumPy backend."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_families import BOUNDED, KNOWN, log_density
from monte_carlo import assert_follows
from scipy import stats

from bayesimp.families import FAMILIES
from bayesimp.families.truncated import TruncatedFamily
from bayesimp.numerics.namespace import NUMPY

every_family = pytest.mark.parametrize("known", KNOWN.values(), ids=str)
numeric_families = pytest.mark.parametrize("known", BOUNDED, ids=str)
sides = pytest.mark.parametrize("side", ["lower", "upper", "both"])
# Bounds that leave less than 1e-16 of the mass, which a difference from 1 would lose.
FAR_TAILS = [
    ("gaussian", 12, np.inf),
    ("gaussian", -np.inf, -20),
    ("gaussian", 12, 12.1),
    ("gaussian", -12.1, -12),
    ("student", 1e4, np.inf),
    ("student", -2e4, -1e4),
    ("lognormal", 100, np.inf),
    ("gamma", 20, np.inf),
    ("gamma", -np.inf, 1e-4),
    ("beta", 0.9999, np.inf),
    ("beta", -np.inf, 1e-3),
    ("poisson", 30, np.inf),
    ("poisson", 30, 32),
    ("negativebinomial", 70, np.inf),
]


def transform_response(known, y):
    """The lognormal family is the Gaussian density of log(y)."""
    with np.errstate(all="ignore"):
        return np.where(np.isinf(y), y, np.log(y)) if known.name == "lognormal" else np.float64(y)


def build_arguments(known, shift):
    """`eta` and `extra`, with a row for each shift of the predictors."""
    return np.add.outer(known.intercepts, shift), np.reshape([*known.extras.values()], (-1, 1))


def build_distribution(known, eta, extra):
    return known.law(*eta, *extra)


def compute_expected_logp(known, y, eta, extra, *bounds):
    jacobian = np.log(y) if known.name == "lognormal" else 0
    return log_density(build_distribution(known, eta, extra), y, *bounds) + jacobian


def get_interval(known, side):
    lower, upper = known.bounds
    return -np.inf if side == "upper" else lower, np.inf if side == "lower" else upper


def build_truncated(known, bounds):
    return TruncatedFamily.from_interval(
        FAMILIES[known.name], tuple(transform_response(known, np.array(bounds)))
    )


def assert_derivatives(family, known, y, eta, extra, *bounds):
    def evaluate_perturbed(step):
        down = step[:, None]
        return compute_expected_logp(
            known, y, eta + down[: len(eta)], extra + down[len(eta) :], *bounds
        )

    gradient, hessian = family.compute_derivatives(transform_response(known, y), eta, extra)
    steps = 2e-4 * np.eye(len(eta) + len(extra))
    expected = [(evaluate_perturbed(a) - evaluate_perturbed(-a)) / 4e-4 for a in steps]
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)
    assert all(i <= j for i, j in hessian)
    for j, b in enumerate(steps):
        for i, a in enumerate(steps[: j + 1]):
            curvature = (
                evaluate_perturbed(a + b)
                - evaluate_perturbed(a - b)
                - evaluate_perturbed(b - a)
                + evaluate_perturbed(-a - b)
            ) / 4e-4**2
            actual = np.broadcast_to(hessian.get((i, j), 0), curvature.shape)
            np.testing.assert_allclose(actual, curvature, rtol=1e-4, atol=1e-4)


def test_the_reference_table_holds_every_family():
    tested_elsewhere = {name for name, family in FAMILIES.items() if family.is_time_to_event}
    tested_elsewhere |= {"twopart", "bounded", "varying", "skewed", "mixture"}
    tested_elsewhere |= {"transformation"}
    tested_elsewhere |= {name for name, family in FAMILIES.items() if family.has_trials}
    tested_elsewhere |= {name for name, family in FAMILIES.items() if "psi" in family.auxiliaries}
    assert KNOWN.keys() == FAMILIES.keys() - tested_elsewhere


@every_family
def test_density(known, rng):
    eta, extra = build_arguments(known, rng.normal(size=200))
    eta += rng.normal(size=eta.shape)
    y = rng.choice(known.grid, 200)
    actual = FAMILIES[known.name].logp(NUMPY, transform_response(known, y), eta, extra)
    np.testing.assert_allclose(
        actual, compute_expected_logp(known, y, eta, extra), rtol=1e-10, atol=1e-10
    )


@every_family
def test_density_of_several_draws_at_once(known, rng):
    draws = [build_arguments(known, rng.normal(size=7)) for _ in range(3)]
    draws = [(eta, extra * (1 + index)) for index, (eta, extra) in enumerate(draws)]
    y = rng.choice(known.grid, 7)
    etas, extras = map(np.stack, zip(*draws, strict=True))
    actual = FAMILIES[known.name].logp(NUMPY, transform_response(known, y), etas, extras)
    np.testing.assert_allclose(actual, [compute_expected_logp(known, y, *draw) for draw in draws])


@every_family
def test_derivatives(known, rng):
    eta, extra = build_arguments(known, rng.normal(0, 0.5, 50))
    y = build_distribution(known, eta, extra).rvs(random_state=rng)
    assert_derivatives(FAMILIES[known.name], known, y, eta, extra)


@every_family
def test_draws(known, rng):
    shifts = np.array([-0.5, 0.8])
    eta, extra = build_arguments(known, np.tile(shifts, 10_000))
    draws = FAMILIES[known.name].draw_response(rng, eta, extra).reshape(-1, 2).T
    draws = np.exp(draws) if known.name == "lognormal" else draws
    for sample, shift in zip(draws, shifts, strict=True):
        assert_follows(
            sample, build_distribution(known, *build_arguments(known, [shift])).cdf, known.grid
        )


@every_family
def test_quantiles(known, rng):
    probabilities = rng.random(300)
    (eta, extra) = build_arguments(known, rng.normal(size=300))
    family = FAMILIES[known.name]
    cdf = build_distribution(known, eta, extra).cdf
    y = family.quantile(probabilities, eta, extra)
    if family.is_discrete:
        assert ((cdf(y - 1) < probabilities) & (probabilities <= cdf(y))).all()
    else:
        np.testing.assert_allclose(
            cdf(np.exp(y) if known.name == "lognormal" else y), probabilities, atol=1e-8
        )


@every_family
def test_draws_at_extreme_predictors_stay_in_the_support(known, rng):
    family = FAMILIES[known.name]
    y = family.draw_response(rng, *build_arguments(known, np.repeat([-800.0, -40, 40, 800], 50)))
    assert (np.isin(y, known.grid) if family.has_finite_support else family.is_in_support(y)).all()


@numeric_families
def test_tails(known, rng):
    eta, extra = build_arguments(known, rng.normal(size=len(known.grid)))
    family = FAMILIES[known.name]
    y = known.grid
    expected = build_distribution(known, eta, extra)
    for upper, tail in [(True, expected.sf), (False, expected.cdf)]:
        actual = family.tail_probability(NUMPY, transform_response(known, y), eta, extra, upper)
        np.testing.assert_allclose(actual, tail(y), rtol=1e-9)


@numeric_families
@sides
def test_truncated_density_and_derivatives(known, side, rng):
    lower, upper = bounds = get_interval(known, side)
    y = rng.choice(known.grid[(known.grid >= lower) & (known.grid <= upper)][:30], 50)
    family = build_truncated(known, bounds)
    (eta, extra) = build_arguments(known, rng.normal(0, 0.7, 50))
    actual = family.logp(NUMPY, transform_response(known, y), eta, extra)
    np.testing.assert_allclose(
        actual, compute_expected_logp(known, y, eta, extra, *bounds), atol=1e-10
    )
    assert_derivatives(family, known, y, eta, extra, *bounds)


def assert_truncated_draws(rng, known, lower, upper):
    family = build_truncated(known, (lower, upper))
    untruncated = build_distribution(known, *build_arguments(known, [0.0]))
    draws = family.draw_response(rng, *build_arguments(known, np.zeros(4000)))
    draws = np.exp(draws) if known.name == "lognormal" else draws
    assert ((draws >= lower) & (draws <= upper)).all()
    start = lower - family.is_discrete
    tail = untruncated.sf if untruncated.sf(start) < 0.5 else untruncated.cdf
    points = np.quantile(draws, np.linspace(0.05, 0.95, 10))
    assert_follows(draws, lambda y: (tail(y) - tail(start)) / (tail(upper) - tail(start)), points)


@numeric_families
@sides
def test_truncated_draws(known, side, rng):
    assert_truncated_draws(rng, known, *get_interval(known, side))


@pytest.mark.parametrize(("name", "lower", "upper"), FAR_TAILS)
def test_density_truncated_to_a_far_tail(name, lower, upper):
    known = KNOWN[name]
    y = np.array([end for end in (lower, upper) if np.isfinite(end)], float)
    eta, extra = build_arguments(known, np.zeros(len(y)))
    actual = build_truncated(known, (lower, upper)).logp(
        NUMPY, transform_response(known, y), eta, extra
    )
    np.testing.assert_allclose(
        actual, compute_expected_logp(known, y, eta, extra, lower, upper), atol=1e-8
    )


@pytest.mark.parametrize(("name", "lower", "upper"), FAR_TAILS)
def test_draws_truncated_to_a_far_tail(name, lower, upper, rng):
    assert_truncated_draws(rng, KNOWN[name], lower, upper)


@given(st.floats(-30, 30), st.floats(1e-2, 20))
def test_truncated_gaussian_is_truncnorm(lower, width):
    family = TruncatedFamily(FAMILIES["gaussian"], lower, lower + width)
    y = lower + width * np.array([0.1, 0.9])
    actual = family.logp(NUMPY, y, np.zeros((1, 2)), np.ones((1, 1)))
    np.testing.assert_allclose(actual, stats.truncnorm(lower, lower + width).logpdf(y), atol=1e-8)


def test_where_the_mass_underflows_draws_lie_at_the_nearer_bound(rng):
    family = TruncatedFamily(FAMILIES["gaussian"], 0.0, 1.0)
    eta = np.array([[-100.0, 100.0]])
    extra = np.ones((1, 1))
    y = family.draw_response(rng, eta, extra)
    assert 0 < y[0] < 0.1
    assert 0.9 < y[1] < 1
    assert np.isfinite(family.logp(NUMPY, y, eta, extra)).all()


@pytest.mark.parametrize("name", ["bernoulli", "ordinal", "categorical"])
@given(st.lists(st.floats(-1e4, 1e4), min_size=2, max_size=2))
def test_levels_have_finite_densities_that_sum_to_one(name, predictors):
    known = KNOWN[name]
    eta, extra = build_arguments(known, np.zeros(len(known.grid)))
    logp = FAMILIES[name].logp(NUMPY, known.grid, eta + np.c_[predictors[: len(eta)]], extra)
    assert np.isfinite(logp).all()
    assert np.exp(logp).sum() == pytest.approx(1)
