"""Missing values that are known to lie below, above or between limits."""

import numpy as np
import pandas as pd
import pytest
from examples import assert_moments, fit_quickly, get_summary_draws
from monte_carlo import assert_agree, estimate_mean, get_imputed_draws, get_parameter_draws
from scipy import stats
from sensitivity.cases import (
    compute_moments,
    get_completed_column,
    make_missing_values,
    make_normal_scores,
)

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_assay_data(rng, rows=200):
    """y is missing below a limit that varies, above 2, between 0.5 and 1, and at random."""
    x = rng.normal(size=rows)
    limit = rng.choice([-1.0, -0.3], rows)
    y = 0.3 + x + rng.normal(size=rows)
    reasons = [rng.random(rows) < 0.1, y < limit, y > 2, (y > 0.5) & (y < 1)]
    reason = np.select(reasons, ["lost", "low", "high", "middle"], "seen")
    return pd.DataFrame(
        {"x": x, "y": np.where(reason == "seen", y, np.nan), "why": reason, "lod": limit}
    )


LIMITS = [
    bi.Censored(below="lod", where={"why": "low"}),
    bi.Censored(above=2, where={"why": "high"}),
    bi.Censored(above=0.5, below=1, where={"why": "middle"}),
]


def get_limits(data):
    lower = data.why.map({"high": 2, "middle": 0.5}).fillna(-np.inf)
    upper = data.lod.where(data.why == "low", np.where(data.why == "middle", 1, np.inf))
    return lower.to_numpy(), upper.to_numpy()


def test_a_censored_outcome_has_the_tobit_posterior_and_truncated_imputations(rng):
    data = make_assay_data(rng)
    fit = fit_quickly("y ~ x", data, censored={"y": LIMITS})
    lower, upper = get_limits(data)
    x = data.x.to_numpy()
    y = data.y.to_numpy()

    def log_density(intercept, slope, sd):
        normal = stats.norm(intercept[:, None] + slope[:, None] * x, sd[:, None])
        interval_probability = normal.cdf(upper) - normal.cdf(lower)
        return np.where(np.isnan(y), np.log(interval_probability), normal.logpdf(y)).sum(axis=1)

    draws = get_summary_draws(fit)
    assert_moments(draws, *compute_moments(log_density, draws, points=5))
    actual = get_imputed_draws(fit, "y")
    assert ((lower < actual.T) & (upper > actual.T)).all()
    intercept, slope, sd = draws[..., None]
    mean = intercept + slope * x
    a = (lower - mean) / sd
    b = (upper - mean) / sd
    normal = stats.norm
    expected = mean + sd * (normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a))
    for reason in ("lost", "low", "high", "middle"):
        rows = (data.why == reason).to_numpy()
        assert_agree(
            estimate_mean(actual[rows].mean(axis=0)),
            estimate_mean(expected[..., rows].mean(axis=-1)),
        )


def test_a_censored_covariate_has_the_posterior_of_its_closed_form(rng):
    log_x = rng.normal(size=200)
    y = log_x + rng.normal(size=200)
    low = log_x < 0
    data = pd.DataFrame({"x": np.where(low, np.nan, np.exp(log_x)), "y": y})
    fit = fit_quickly("y ~ log(x)", data, censored={"x": bi.Censored(below=1)})
    censored_y = y[low, None]
    observed_y = y[~low, None]
    observed_x = log_x[~low, None]

    def log_density(intercept, slope, sigma, mean, sd):
        observed = stats.norm.logpdf(observed_x, mean, sd)
        observed += stats.norm.logpdf(observed_y, intercept + slope * observed_x, sigma)
        marginal_sd = np.hypot(slope * sd, sigma)
        residual = censored_y - intercept - slope * mean
        given_y = stats.norm(
            mean + slope * (sd / marginal_sd) ** 2 * residual, sd * sigma / marginal_sd
        )
        censored = stats.norm.logpdf(residual, 0, marginal_sd) + given_y.logcdf(0)
        return observed.sum(axis=0) + censored.sum(axis=0)

    p = get_parameter_draws(fit)
    draws = np.array([p[n] for n in ("Intercept", "log(x)", "sigma", "x~Intercept", "x~sigma")])
    assert_moments(draws, *compute_moments(log_density, draws, points=4))


def test_the_limits_of_a_count_are_excluded(rng):
    counts = rng.poisson(3, 200)
    low = counts < 2
    high = counts > 4
    data = pd.DataFrame({"k": np.where(low | high, np.nan, counts)})
    limits = [bi.Censored(below=2, where=low), bi.Censored(above=4, where=high)]
    fit = fit_quickly("k ~ 1", data, family="poisson", censored={"k": limits})

    def log_density(intercept):
        poisson = stats.poisson(np.exp(intercept))
        observed = poisson.logpmf(data.k.dropna().to_numpy()[:, None]).sum(axis=0)
        return observed + low.sum() * poisson.logcdf(1) + high.sum() * poisson.logsf(4)

    assert_moments(
        get_summary_draws(fit), *compute_moments(log_density, get_summary_draws(fit), points=9)
    )
    actual = get_completed_column(fit, "k")
    assert set(actual[:, low].flat) == {0, 1}
    assert actual[:, high].min() == 5


@pytest.mark.parametrize("formula", ["log(y) ~ 1", "I(-log(y)) ~ 1"])
def test_limits_are_in_the_units_of_the_column_and_a_blank_one_means_missing(formula):
    y = np.r_[np.exp(make_normal_scores(100)), make_missing_values(20)]
    data = pd.DataFrame({"y": np.where(y < 0.5, np.nan, y), "lod": np.where(y < 0.5, 0.5, np.nan)})
    fit = fit_quickly(formula, data, 200, censored={"y": bi.Censored(below="lod")})
    actual = get_completed_column(fit, "y")
    assert actual[:, y < 0.5].max() < 0.5 < np.median(actual[:, 100:])
    assert_agree(estimate_mean(get_summary_draws(fit, ["Intercept"])), 0)


def test_a_delta_shifts_only_uncensored_missing_values(rng):
    data = make_assay_data(rng)
    fit = fit_quickly("y ~ x", data, 200, censored={"y": LIMITS})
    differences = get_completed_column(
        fit.sensitivity({"y": bi.Delta(5)}), "y"
    ) - get_completed_column(fit, "y")
    np.testing.assert_allclose(
        differences, np.broadcast_to(5 * (data.why == "lost"), differences.shape)
    )
    with pytest.raises(bi.DataError, match="no missing cell where why is low"):
        fit.sensitivity({"y": bi.Delta(5, where={"why": "low"})})


def test_censored_cells_stay_inside_when_a_neighbour_is_shifted(rng):
    data = make_assay_data(rng, 80).query("why != 'lost'")
    data["x"] = data.x.mask(rng.random(len(data)) < 0.3)
    fit = fit_quickly("y ~ x", data, 200, censored={"y": LIMITS})
    lower, upper = get_limits(data)
    actual = get_completed_column(fit.sensitivity({"x": bi.Delta(3)}), "y")
    assert ((lower <= actual) & (actual <= upper)).all()
    with pytest.raises(bi.ModelError, match="only censored values"):
        fit.sensitivity({"y": bi.Delta(1)})


def test_a_censored_cell_is_not_missing(rng):
    data = make_assay_data(rng)
    options = {"censored": {"y": LIMITS}, "selection": "missing(y) ~ 1"}
    lost_count = (data.why == "lost").sum()
    missing_count = data.y.isna().sum()
    printed = str(bi.Model("y ~ x", data, **options))
    assert f"{missing_count} of 200, of which {missing_count - lost_count} censored" in printed
    row = fit_quickly("y ~ x", data, 200, **options).summary().loc["missing(y)~Intercept"]
    assert row["lower"] < np.log(lost_count / (200 - lost_count)) < row["upper"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": bi.Censored(1)}, "dict"),
        ({"censored": {"y": (0, 1)}}, "must be a bi.Censored"),
        ({"censored": {"Y": bi.Censored(1)}}, "Did you mean 'y'"),
        ({"censored": {"lod": bi.Censored(1)}}, "not in the model"),
        ({"censored": {"x": bi.Censored(1)}}, "must be missing in the data"),
        ({"censored": {"y": bi.Censored()}}, "need a number"),
        ({"censored": {"y": bi.Censored("LOD")}}, "Did you mean 'lod'"),
        ({"censored": {"y": bi.Censored("why")}}, "must be numbers"),
        ({"censored": {"y": bi.Censored(below=0, above=1)}}, "above 1 and below 0"),
        ({"censored": {"y": bi.Censored(1, where={"why": "seen"})}}, "yet has a value"),
        ({"censored": {"y": bi.Censored(-9)}, "bounds": {"y": (-5, None)}}, "leave no value"),
    ],
)
def test_bad_limits_are_explained(rng, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.Model("y ~ x", make_assay_data(rng), **options)


def test_levels_cannot_be_censored():
    data = pd.DataFrame({"v": ["a", "b", "c", None] * 10, "y": make_normal_scores(40)})
    with pytest.raises(bi.ModelError, match="only numbers can be censored"):
        bi.Model("y ~ v", data, censored={"v": bi.Censored(1)})
