from functools import partial

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from examples import fit_quickly
from hypothesis import given
from hypothesis import strategies as st
from monte_carlo import Estimate, assert_agree, assert_follows, assert_recovers, get_parameter_draws
from scipy import integrate, special, stats

import bayesimp as bi
from bayesimp.families.parameters import SplineLayout
from bayesimp.families.transformation import Transformation
from bayesimp.numerics.design_products import DesignBlock, DesignProducts
from bayesimp.numerics.namespace import NUMPY

KNOTS = (1.0, 2.0, 4.0, 7.0)
LAYOUTS = {
    "continuous": SplineLayout(KNOTS),
    "point_mass": SplineLayout(KNOTS, (0.0, 8.0)),
    "discrete": SplineLayout(KNOTS, (0.0, 8.0), is_discrete=True),
}
ETA = np.c_[[0.3]]
SLOPES = np.c_[[0.5, 0.9, 0.2, 0.4]]
POINTS = np.arange(9.0)

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def compute_log_density(y, eta, slopes, layout):
    """The family's definition, with h as the integral of its interpolated derivative."""
    knots = np.array(layout.knots)

    def transform(values):
        centre = np.median(knots)
        low, high = np.minimum(values, centre), np.maximum(values, centre)
        nodes = np.clip(np.r_[-np.inf, knots, np.inf], low[:, None], high[:, None])
        return np.sign(values - centre) * np.trapezoid(np.interp(nodes, knots, slopes), nodes)

    half_width = 0.5 * layout.is_discrete
    is_lowest, is_highest = (np.isclose(y, end) for end in layout.ends)
    lower = np.where(is_lowest, -np.inf, transform(y - half_width) - eta)
    upper = np.where(is_highest, np.inf, transform(y + half_width) - eta)
    mass = np.where(
        lower > 0,
        special.ndtr(-lower) - special.ndtr(-upper),
        special.ndtr(upper) - special.ndtr(lower),
    )
    is_tied = is_lowest | is_highest | layout.is_discrete
    log_density = stats.norm.logpdf(upper) + np.log(np.interp(y, knots, slopes))
    return np.where(is_tied, np.log(np.where(is_tied, mass, 1)), log_density)


@each_layout
def test_equal_slopes_give_the_normal_the_tobit_and_the_rounded_normal(layout):
    normal = stats.norm(np.median(KNOTS) + 0.3 / 0.4, 1 / 0.4)
    expected = {
        "continuous": normal.pdf(POINTS),
        "point_mass": np.r_[normal.cdf(0), normal.pdf(POINTS[1:-1]), normal.sf(8)],
        "discrete": np.diff(np.r_[0, normal.cdf(POINTS[:-1] + 0.5), 1]),
    }
    actual = Transformation(LAYOUTS[layout]).logp(NUMPY, POINTS, ETA, np.full((4, 1), 0.4))
    np.testing.assert_allclose(np.exp(actual), expected[layout])


@each_layout
def test_the_density_sums_to_the_cdf_and_to_one(layout):
    family = Transformation(LAYOUTS[layout])

    def compute_density(y):
        return np.exp(family.logp(NUMPY, np.atleast_1d(y), ETA, SLOPES))

    def integrate_density(lower, upper):
        return integrate.quad(lambda y: compute_density(y)[0], lower, upper)[0]

    masses = compute_density(POINTS)
    if not family.is_discrete:
        first, last = masses[[0, -1]]
        masses = np.r_[first, [integrate_density(y - 1, y) for y in POINTS[1:]]]
        if family.has_point_mass:
            masses[-1] += last
        else:
            masses = np.r_[integrate_density(-np.inf, 0), masses[1:], integrate_density(8, np.inf)]
    assert masses.sum() == pytest.approx(1)
    cdf = family.cdf(POINTS, ETA, SLOPES)
    np.testing.assert_allclose(cdf, masses.cumsum()[: len(POINTS)])
    upper_tail = family.tail_probability(NUMPY, POINTS, ETA, SLOPES, True)
    np.testing.assert_allclose(upper_tail, 1 - cdf, atol=1e-12)


@each_layout
@given(probability=st.floats(1e-6, 1 - 1e-6), eta=st.floats(-2, 2))
def test_the_quantile_inverts_the_cdf(layout, probability, eta):
    family = Transformation(LAYOUTS[layout])
    arguments = np.c_[[eta]], SLOPES
    y = family.quantile(np.array([probability]), *arguments)
    previous = y - (1 if family.is_discrete else 1e-6)
    assert family.is_in_support(y)
    assert family.cdf(previous, *arguments) - 1e-12 <= probability
    assert probability <= family.cdf(y, *arguments) + 1e-12
    from_above = family.quantile(np.array([1 - probability]), *arguments, upper=True)
    assert from_above == pytest.approx(y, abs=1e-6)


@each_layout
def test_draws_follow_the_distribution(layout, rng):
    family = Transformation(LAYOUTS[layout])
    sample = family.draw_response(rng, np.tile(ETA, 20_000), SLOPES)
    assert_follows(sample, lambda y: family.cdf(y, ETA, SLOPES), np.arange(-1.0, 10))
    assert family.residual_sd(ETA, SLOPES) == pytest.approx(sample.std(), rel=0.05)


@each_layout
def test_one_set_of_slopes_gives_the_same_as_a_batch(layout):
    family = Transformation(LAYOUTS[layout])
    y = np.r_[POINTS, family._knots]
    for method in (partial(family.logp, NUMPY), family.cdf):
        expected = method(y, ETA[None], SLOPES[None])[0]
        np.testing.assert_allclose(method(y, ETA, SLOPES), expected, rtol=1e-9)


@each_layout
def test_a_regression_sums_the_derivatives_of_its_rows(layout, rng):
    family = Transformation(LAYOUTS[layout])
    design = rng.normal(size=(2, len(POINTS)))
    counts = np.arange(len(POINTS)) % 3.0
    parameters = np.r_[0.3, -0.2, SLOPES[:, 0]]
    blocks = [DesignBlock(design, np.arange(2))]
    blocks += [DesignBlock(np.ones((1, len(POINTS))), np.array([index])) for index in range(2, 6)]
    products = DesignProducts(blocks, counts, len(parameters))
    gradients, hessians = family.compute_derivatives(POINTS, parameters[None, :2] @ design, SLOPES)
    gradient, hessian = family.bind_regression(design, POINTS, counts)(parameters)
    np.testing.assert_allclose(gradient, products.assemble_gradient(gradients), atol=1e-9)
    np.testing.assert_allclose(hessian, products.assemble_matrix(hessians), atol=1e-9)


@each_layout
def test_the_derivatives_equal_finite_differences(layout):
    family = Transformation(LAYOUTS[layout])
    point = np.r_[ETA, SLOPES]
    steps = 1e-6 * np.eye(len(point))[..., None]

    def differentiate(function):
        return np.array([function(point + step) - function(point - step) for step in steps]) / 2e-6

    def compute_derivatives(at):
        return family.compute_derivatives(POINTS, at[:1], at[1:])

    gradient, hessian = compute_derivatives(point)
    expected_gradient = differentiate(lambda at: family.logp(NUMPY, POINTS, at[:1], at[1:]))
    expected_hessian = differentiate(lambda at: np.array(compute_derivatives(at)[0]))
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)
    for i, j in zip(*np.triu_indices(len(point)), strict=True):
        np.testing.assert_allclose(hessian[i, j], expected_hessian[i, j], atol=1e-6)


def transform_scores(scores, layout):
    """A skewed column of this layout, as a monotone function of normal `scores`."""
    values = 3 * np.exp(0.35 * scores) - 2
    if layout == "continuous":
        return values - 1
    return np.clip(values, 0, 3) if layout == "point_mass" else np.clip(2 * values, 0, 8).round()


@each_layout
def test_the_compiled_density(layout, rng):
    z = rng.normal(size=80)
    x = transform_scores(rng.normal(z), layout)
    data = pd.DataFrame({"y": rng.normal(x), "z": z, "x": x})
    model = bi.Model("y ~ x", data, conditionals=["x ~ z"], family={"x": "transformation"})
    spline = model.plan.responses["x"].spline
    assert spline.is_discrete == (layout == "discrete")
    assert np.isfinite(spline.ends[0]) == (layout != "continuous")

    def compute_factors(p, d):
        slopes = [p[f"x~slope[{index + 1}]"] for index in range(len(spline.knots))]
        differences = np.diff(np.log(slopes), 2)
        smoothing_prior = stats.multivariate_t(shape=0.4**2 * np.eye(len(differences)), df=3)
        logp = compute_log_density(d.x, p["x~Intercept"] + p["x~z"] * d.z, slopes, spline)
        return {
            "x": logp + smoothing_prior.logpdf(differences) / len(data),
            "y": stats.norm.logpdf(d.y, p["Intercept"] + p["x"] * d.x, p["sigma"]),
        }

    assert_compiled_density(rng, model, data, compute_factors)


def simulate_data(rng, layout, cluster_sd=0.0, row_count=300):
    """`x` is missing at random given `y`. Returns the data and the complete `x`."""
    site = np.arange(row_count) % 30
    z = rng.normal(size=row_count)
    x = transform_scores(rng.normal(0.8 * z + cluster_sd * rng.normal(size=30)[site]), layout)
    y = rng.normal(0.5 * x + z)
    missing_mask = rng.random(row_count) < special.expit(0.5 * (y - y.mean()) - 1.2)
    return pd.DataFrame({"y": y, "z": z, "x": np.where(missing_mask, np.nan, x), "site": site}), x


def fit_named_family(data, conditional="x ~ z", **options):
    options = {"conditionals": [conditional], "family": {"x": "transformation"}, **options}
    return fit_quickly("y ~ x + z", data, ess=100, auxiliary=[], **options)


def assert_recovers_truth(fit, x):
    assert_recovers(fit, {"x": 0.5, "z": 1.0, "sigma": 1.0, "x~z": 0.8}, max_sd=0.15)
    marginal = fit.marginal("x").iloc[0]
    assert_agree(Estimate(marginal["mean"], marginal["sd"]), x.mean())


@each_layout
def test_a_named_family_recovers_the_truth(layout, rng):
    data, x = simulate_data(rng, layout)
    assert_recovers_truth(fit_named_family(data), x)


@each_layout
def test_imputations_respect_bounds(layout, rng):
    data, x = simulate_data(rng, layout)
    bounds = (-3.0, float(np.ceil(x.max()) + 1))
    fit = fit_named_family(data, bounds={"x": bounds})
    assert_recovers_truth(fit, x)
    assert pd.concat(fit.imputations(50)).x.between(*bounds).all()


@each_layout
@pytest.mark.slow
def test_censored_values_are_imputed_beyond_their_limit(layout, rng):
    data, x = simulate_data(rng, layout)
    limit = 5.5 if layout == "discrete" else 2.2
    data["x"] = np.where(x > limit, np.nan, x)
    fit = fit_named_family(data, censored={"x": bi.Censored(above=limit)})
    assert_recovers(fit, {"x": 0.5, "z": 1.0, "sigma": 1.0, "x~z": 0.8}, max_sd=0.15)
    assert all((frame.x[x > limit] > limit).all() for frame in fit.imputations(50))


@each_layout
@pytest.mark.slow
def test_group_effects_are_on_the_scale_of_the_scores(layout, rng):
    data, x = simulate_data(rng, layout, cluster_sd=0.7)
    fit = fit_named_family(data, "x ~ z + (1 | site)")
    assert_recovers_truth(fit, x)
    (name,) = (name for name in get_parameter_draws(fit) if "site" in name and "sd" in name)
    assert_recovers(fit, {name: 0.7}, max_sd=0.2)


def test_bounds_end_a_lattice_that_has_no_tied_end(rng):
    x = rng.normal(40, 6, 200).round()
    data = pd.DataFrame({"y": rng.normal(x), "x": np.r_[np.nan, x[1:]]})
    bounds = {"x": (x.min() - 1.5, x.max() + 2.5)}
    model = bi.Model("y ~ x", data, family={"x": "transformation"}, bounds=bounds)
    response = model.plan.responses["x"]
    ends = response.inverse_transform(np.array(response.limits))
    assert ends.tolist() == [x.min() - 1, x.max() + 2]


def test_it_is_refused_for_an_outcome(rng):
    with pytest.raises(bi.ModelError, match="for covariates"):
        bi.Model("x ~ z", simulate_data(rng, "continuous")[0], family="transformation")
