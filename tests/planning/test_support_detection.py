"""Columns whose values stop sharply, and the bounded normal that follows them."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from known_families import midpoints
from monte_carlo import assert_follows, assert_recovers, get_parameter_draws
from scipy import stats
from scipy.special import expit

import bayesimp as bi
from bayesimp.data.frames import build_table
from bayesimp.families import FAMILIES
from bayesimp.families.truncated import TruncatedFamily
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.support_detection import detect_support

ROWS = 1000


def detect_limits(data):
    return detect_support(build_table(data, list(data), []), "x", True).empirical_limits


def detect_masked_limits(x, rng, noise=1.0, missing=None):
    y = (x - x.mean()) / x.std() + noise * rng.normal(size=len(x))
    missing_mask = rng.random(len(x)) < expit(y - 1) if missing is None else missing(y)
    return detect_limits(pd.DataFrame({"y": y, "x": np.where(missing_mask, np.nan, x)}))


@pytest.mark.parametrize(
    ("make", "limits"),
    [
        (lambda r: r.uniform(-3, 5, ROWS), (-3, 5)),
        (lambda r: r.integers(18, 66, ROWS), (18, 65)),
        (lambda r: stats.truncnorm.rvs(0, np.inf, 300, 5, ROWS, random_state=r), (300, np.inf)),
    ],
    ids=["uniform", "ages", "entry criterion"],
)
def test_boundaries_are_detected(make, limits, rng):
    """Each end is missed in a few tables out of a hundred."""
    actual = np.array([detect_masked_limits(make(rng), rng) for _ in range(20)])
    width = min(np.ptp(limits), 20)
    assert np.isclose(actual, limits, rtol=0, atol=0.03 * width).all(axis=1).sum() >= 14


@pytest.mark.parametrize("rows", [100, 1000])
def test_tails_are_not_taken_for_boundaries(rows, rng):
    makers = [lambda: rng.normal(size=rows), lambda: rng.normal(0, 3, rows).round()]
    actual = [detect_masked_limits(make(), rng) for make in makers for _ in range(30)]
    assert np.isfinite(actual).any(axis=1).sum() <= 2


@pytest.mark.parametrize("noise", [0.3, 0.03, 0.001])
def test_selection_on_a_proxy_is_no_boundary(noise, rng):
    for _ in range(5):
        actual = detect_masked_limits(rng.normal(size=ROWS), rng, noise, lambda y: y > 0.3)
        assert actual[1] == np.inf


def simulate_bounded(rng):
    x = rng.uniform(10, 12, 600)
    z = rng.normal(x, 0.5)
    data = pd.DataFrame({"y": rng.normal(x + z), "x": x, "z": z})
    data["x"] = data.x.mask(rng.random(600) < expit(0.5 * (data.y - 22) - 0.5))
    return data.assign(z=data.z.mask(rng.random(600) < 0.1))


def test_a_bounded_column_comes_first_unless_an_order_is_given(rng):
    data = simulate_bounded(rng)
    for options, first in (
        ({}, "x"),
        ({"order": ["z", "x"]}, "z"),
        ({"conditionals": "linear"}, "z"),
    ):
        assert bi.Model("y ~ x + z", data, **options).plan.conditionals[0].column == first


def test_imputations_stay_within_the_boundaries_and_a_delta_passes_them(rng):
    data = simulate_bounded(rng)
    fit = bi.Model("y ~ x + z", data).fit(seed=1, ess=200, progress=False)
    assert_recovers(fit, {"Intercept": 0, "x": 1, "z": 1}, max_sd=[1.3, 0.22, 0.16])
    missing_mask = data.x.isna()
    before = fit.imputations(4)[0].x[missing_mask]
    assert before.between(9.95, 12.05).all()
    after = fit.sensitivity({"x": bi.Delta(1.5)}).imputations(4)[0].x[missing_mask]
    np.testing.assert_allclose(after, before + 1.5)
    after = fit.sensitivity({"x": bi.Delta(1, scale="sd")}).imputations(4)[0].x[missing_mask]
    # The SD of the values, and not the far larger scale of the normal that was cut off.
    np.testing.assert_allclose(after - before, 2 / np.sqrt(12), rtol=0.15)


@pytest.mark.parametrize("limits", [(0, 1), (0.2, np.inf), (-np.inf, 0.4), (-8, 9)])
def test_the_sd_of_a_truncated_normal(limits):
    actual = TruncatedFamily(FAMILIES["gaussian"], *limits).residual_sd(np.c_[[0.3]], np.c_[[0.8]])
    ends = (np.array(limits) - 0.3) / 0.8
    assert actual == pytest.approx(stats.truncnorm.std(*ends, 0.3, 0.8), rel=0.005)


def bounded(eta, sigma, lower=1.0, upper=4.0):
    middle = (lower + upper) / 2
    centre = middle + (eta - middle) * np.hypot(1, 12 * sigma**2 / (upper - lower) ** 2)
    return stats.truncnorm((lower - centre) / sigma, (upper - centre) / sigma, centre, sigma)


@pytest.mark.parametrize("sigma", [0.2, 1.0, 12.0])
def test_the_bounded_family(sigma, rng):
    family = TruncatedFamily(FAMILIES["bounded"], 1.0, 4.0)
    distribution = bounded(2.8, sigma)
    y = np.linspace(1.9, 3.7, 10)
    eta = np.c_[[2.8]]
    extra = np.c_[[sigma]]
    np.testing.assert_allclose(family.logp(NUMPY, y, eta, extra), distribution.logpdf(y))
    np.testing.assert_allclose(family.cdf(y, eta, extra), distribution.cdf(y))
    np.testing.assert_allclose(family.quantile(distribution.cdf(y), eta, extra), y)
    assert_follows(
        family.draw_response(rng, np.broadcast_to(eta, (100, 1, 100)), extra).ravel(),
        distribution.cdf,
        y,
    )
    assert distribution.mean() == pytest.approx(2.8, abs=0.1)


@pytest.mark.parametrize("sigma", [0.02, 12.0])
def test_an_outlying_predictor_leaves_the_bounded_family_a_density(sigma):
    y = np.array([1.001, 3.999])
    eta = np.array([[-50.0, 50.0]])
    actual = TruncatedFamily(FAMILIES["bounded"], 1.0, 4.0).logp(NUMPY, y, eta, np.c_[[sigma]])
    distribution = stats.truncnorm(25, 25 + 3 / sigma, 1 - 25 * sigma, sigma)
    np.testing.assert_allclose(actual, distribution.logpdf(1.001))


def test_the_compiled_bounded_density(rng):
    z = rng.normal(size=40)
    x = bounded(2.5 + 0.3 * z, 1.0).rvs(random_state=rng)
    data = pd.DataFrame({"y": rng.normal(x), "z": z, "x": np.r_[[np.nan] * 4, x[4:]]})
    model = bi.Model("y ~ x", data, {"x": "bounded"}, ["x ~ z"], bounds={"x": (1, 4)})

    def factors(p, d):
        return {
            "x": bounded(p["x~Intercept"] + p["x~z"] * d.z, p["x~sigma"]).logpdf(d.x),
            "y": stats.norm.logpdf(d.y, p["Intercept"] + p["x"] * d.x, p["sigma"]),
        }

    assert_compiled_density(rng, model, data, factors)


def test_the_bounded_family_needs_two_limits_and_a_covariate(rng):
    with pytest.raises(bi.ModelError, match="Give 'x' bounds"):
        bi.Model("y ~ x", simulate_bounded(rng), family={"x": "bounded"}, bounds={"x": (0, np.inf)})
    with pytest.raises(bi.ModelError, match="for covariates"):
        bi.Model("x ~ y", simulate_bounded(rng), family="bounded", bounds={"x": (10, 12)})


def test_a_uniform_column_is_fitted_with_a_flat_top():
    """A ceiling of one width on the scale would leave the ends 12% lower than the middle."""
    x = np.r_[midpoints(0, 2, 4000), np.full(200, np.nan)]
    fit = bi.Model(None, pd.DataFrame({"x": x})).fit(seed=1, ess=100, progress=False)
    assert np.exp(-0.5 / get_parameter_draws(fit)["x~sigma"] ** 2).mean() > 0.93


def test_selection_on_a_nonlinear_proxy_is_no_boundary(rng):
    for _ in range(5):
        x = rng.normal(size=ROWS)
        w = np.tanh(2 * x + 0.02 * rng.normal(size=ROWS))
        data = pd.DataFrame({"w": w, "x": np.where(w > 0.7, np.nan, x)})
        assert detect_limits(data)[1] == np.inf


@pytest.mark.parametrize("link", [np.square, lambda x: x * np.resize([1, -1], ROWS)])
def test_selection_on_a_non_monotone_proxy_is_no_boundary(link, rng):
    for _ in range(5):
        x = rng.normal(size=ROWS)
        w = rng.normal(link(x), 0.03)
        data = pd.DataFrame({"w": w, "x": np.where(abs(w) > 1.1, np.nan, x)})
        assert not np.isfinite(detect_limits(data)).any()


def test_a_selection_model_disables_boundary_detection(rng):
    x = rng.normal(size=ROWS)
    data = pd.DataFrame({"y": rng.normal(x), "x": np.where(x > 0.5, np.nan, x)})
    model = bi.Model("y ~ x", data, selection="missing(x) ~ x", priors={"missing(x)~x": 10})
    assert model.plan.responses["x"].possible_values.upper == np.inf


@pytest.mark.slow
def test_a_new_value_past_a_boundary_still_informs_its_row(rng):
    fit = bi.Model(
        "y ~ x + z", simulate_bounded(rng), order=["z", "x"], family={"z": "gaussian"}
    ).fit(seed=1, ess=100, progress=False)
    actual = fit.predict(pd.DataFrame({"x": [11.95, 12.1], "z": np.nan}), "expected", outcome="z")
    assert actual["mean"].diff().iloc[1] > 0


def test_boundaries_are_detected_without_other_columns(rng):
    data = pd.DataFrame({"x": np.r_[rng.uniform(-1, 1, ROWS), np.full(50, np.nan)]})
    assert np.isfinite(detect_limits(data)).any()


def simulate_thinned(x, rng):
    """Few of the largest values are observed."""
    y = rng.normal(2 * (x - x.mean()) / x.std())
    missing_mask = rng.random(len(x)) < expit(2 * y / y.std() - 0.7)
    return pd.DataFrame({"y": y, "x": np.where(missing_mask, np.nan, x)}), np.polyfit(x, y, 1)[0]


@pytest.mark.slow
def test_a_thinned_exponential_keeps_its_slope(rng):
    """As a half normal, the slope would be 0.3 above that of the full data, or about 7 SDs."""
    data, slope = simulate_thinned(rng.exponential(size=2000), rng)
    row = bi.Model("y ~ x", data).fit(seed=1, ess=100, progress=False).summary().loc["x"]
    assert abs(row["mean"] - slope) < 3 * row["sd"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_a_flat_column_thinned_at_one_end_is_not_normal(sign, rng):
    tables = [sign * simulate_thinned(rng.uniform(18, 65, 500), rng)[0] for _ in range(10)]
    families = [bi.Model("y ~ x", data).plan.responses["x"].family for data in tables]
    assert sum(family != "gaussian" for family in families) >= 8


@pytest.mark.parametrize("eta", [-3.0, 1.2, 3.8, 8.0])
def test_the_bounded_cdf_where_the_centre_is_far_outside(eta):
    family = TruncatedFamily(FAMILIES["bounded"], 1.0, 4.0)
    y = np.linspace(0.5, 4.5, 17)
    actual = family.cdf(y, np.c_[[eta]], np.c_[[3.0]])
    np.testing.assert_allclose(actual, bounded(eta, 3.0).cdf(y), atol=1e-9)


def detect_possible_values(values):
    frame = pd.DataFrame({"x": np.r_[values, np.nan], "z": np.arange(len(values) + 1) % 7})
    return detect_support(build_table(frame, ["x", "z"], []), "x", True).possible_values


@pytest.mark.parametrize("largest", [0.08, 0.95, 9.5, 97.0, 950.0])
def test_a_long_tail_has_no_maximum_in_any_units(largest, rng):
    values = rng.lognormal(0, 0.8, 300)
    assert detect_possible_values(largest * values / values.max()).upper == np.inf


def test_a_skewed_proportion_stops_at_one(rng):
    assert detect_possible_values(rng.beta(0.8, 4, 300)).upper == 1


def test_one_exact_zero_confirms_a_floor_that_a_proxy_would_pass(rng):
    z = rng.normal(size=200)
    x = np.where(z > -0.8, np.maximum(z + 1 + 0.1 * rng.normal(size=200), 0.01), np.nan)
    x[np.nanargmin(x)] = 0
    table = build_table(pd.DataFrame({"x": x, "z": z}), ["x", "z"], [])
    assert detect_support(table, "x", True).possible_values.lower == 0


def test_a_score_with_a_floor_stops_at_its_largest_value(rng):
    scores = np.clip(rng.normal(9, 6, 500), 0, None).round()
    assert detect_possible_values(scores).upper == scores.max()
