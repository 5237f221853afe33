"""Fits with measurement error, against exact posteriors and the values that made the data."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import (
    Estimate,
    assert_agree,
    assert_recovers,
    estimate_mean,
    estimate_sd,
    get_parameter_draws,
)
from scipy import special, stats

import bayesimp as bi
from bayesimp.analysis.checks.loo import IMPORTANCE_DRAW_MULTIPLIER
from bayesimp.inference.marginal_likelihood import TARGET_ESS

Error = bi.MeasurementError
STANDARD_NORMAL = {"distribution": "Normal", "mu": 0, "sigma": 1}


def mask_values(rng, values, kept_proportion):
    return pd.Series(values).where(rng.random(len(values)) < kept_proportion)


def assert_matches_grid(fit, grids, logp):
    weights = special.softmax(logp)
    draws = get_parameter_draws(fit)
    for name, grid in grids.items():
        mean = (weights * grid).sum()
        assert_agree(estimate_mean(draws[name]), mean)
        assert_agree(estimate_sd(draws[name]), np.sqrt((weights * (grid - mean) ** 2).sum()))


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    true = rng.normal(size=80)
    return pd.DataFrame(
        {
            "y": mask_values(rng, rng.normal(true), 0.9),
            "x": mask_values(rng, rng.normal(true, 0.7), 0.85),
            "x_2": mask_values(rng, rng.normal(true, 0.7), 0.4),
        }
    )


@pytest.fixture(scope="module")
def model(data):
    """Only the slope and the error's SD are free."""
    priors = {"Intercept": 0, "sigma": 1, "x~Intercept": 0, "x~sigma": 1, "x": STANDARD_NORMAL}
    priors["recorded(x)~sigma"] = {"distribution": "HalfNormal", "sigma": 1}
    errors = {"x": Error(replicates=["x_2"])}
    return bi.Model("y ~ x", data, conditionals="linear", priors=priors, measurement_error=errors)


@pytest.fixture(scope="module")
def fit(model):
    return model.fit(seed=1, ess=600)


def compute_marginal_logp(data, slope, sigma):
    """Each row is normal with a covariance of rank 1 plus a diagonal. Rows are the last axis."""
    values = data[["y", "x", "x_2"]].to_numpy()
    ones = np.ones_like(slope)
    loadings = np.stack([slope, ones, ones], -1)[..., None, :]
    variances = np.stack([ones, sigma**2, sigma**2], -1)[..., None, :]
    precisions = np.isfinite(values) / variances
    values = np.nan_to_num(values)
    total_precision = 1 + (loadings**2 * precisions).sum(-1)
    quadratic = (values**2 * precisions).sum(-1)
    quadratic -= (values * loadings * precisions).sum(-1) ** 2 / total_precision
    log_determinant = ((precisions > 0) * np.log(2 * np.pi * variances)).sum(-1)
    return -(quadratic + log_determinant + np.log(total_precision)) / 2


def test_replicates_give_the_exact_posterior(data, fit):
    slope, sigma = np.meshgrid(np.linspace(-0.5, 2.5, 80), np.linspace(0.3, 1.4, 80))
    logp = compute_marginal_logp(data, slope, sigma).sum(-1) - (slope**2 + sigma**2) / 2
    assert_matches_grid(fit, {"x": slope, "recorded(x)~sigma": sigma}, logp)


def test_misclassification_gives_the_exact_posterior(rng):
    true = 1.0 * (rng.random(150) < 0.5)
    data = pd.DataFrame(
        {
            "y": rng.normal(true),
            "x": mask_values(rng, np.where(rng.random(150) < 0.15, 1 - true, true), 0.9),
            "gold": mask_values(rng, true, 0.3),
        }
    )
    priors = {"Intercept": 0, "sigma": 1, "x~Intercept": 0, "recorded(x)~Intercept": -1.7}
    priors |= {"x": STANDARD_NORMAL, "recorded(x)~x": {**STANDARD_NORMAL, "mu": 3}}
    errors = {"x": Error(validation="gold")}
    model = bi.Model("y ~ x", data, conditionals="linear", priors=priors, measurement_error=errors)
    slope, log_odds = np.meshgrid(np.linspace(-0.5, 2.5, 60), np.linspace(0, 8, 60))
    y, recorded, gold = data.to_numpy().T
    likelihood = 0
    for level in (0, 1):
        probability = special.expit(-1.7 + log_odds[..., None] * level)
        likelihood += (
            (gold != 1 - level)
            * stats.norm.pdf(y, slope[..., None] * level)
            * np.where(np.isnan(recorded), 1, np.where(recorded, probability, 1 - probability))
        )
    logp = np.log(likelihood).sum(-1) - (slope**2 + (log_odds - 3) ** 2) / 2
    grids = {"x": slope, model.plan.reported_names[-1]: log_odds}
    assert_matches_grid(model.fit(seed=1, ess=600), grids, logp)


def test_completed_data_hold_true_values_and_keep_the_recordings(data, fit):
    first, second = fit.imputations(2)
    assert first[["x", "y"]].notna().all(axis=None)
    assert (first["x"] != second["x"]).all()
    pd.testing.assert_series_equal(first["x_recorded"], data["x"], check_names=False)
    pd.testing.assert_series_equal(first["x_2"], data["x_2"])


def test_new_rows_hold_recordings_unless_they_have_the_recorded_column(fit):
    draws = get_parameter_draws(fit)
    variance = draws["recorded(x)~sigma"] ** 2
    recorded = fit.predict(pd.DataFrame({"x": [2.0, 1.0], "x_2": [np.nan, 3.0]}), "expected")
    for row, count in enumerate([1, 2]):
        expected = estimate_mean(draws["x"] * 2 * count / (count + variance))
        assert_agree(Estimate(recorded["mean"][row], recorded["sd"][row] / 512**0.5), expected)
    exact = fit.predict(pd.DataFrame({"x": [2.0], "x_recorded": [np.nan]}), "expected")
    assert_agree(exact["mean"][0], estimate_mean(2 * draws["x"]))


def test_complete_cases_ignore_the_error(data, fit):
    naive = fit.complete_cases(ess=300)
    y, x = data[["y", "x"]].dropna().to_numpy().T
    assert_agree(estimate_mean(get_parameter_draws(naive)["x"]), x @ y / (x @ x + 1))
    assert "ignore the measurement error of x" in " ".join(repr(naive).split())


def test_the_forest_plot_has_the_uncorrected_fit_if_every_row_is_recorded(data):
    complete = data[["y", "x"]].dropna()
    errors = {"x": Error(sd=0.3)}
    model = bi.Model("y ~ x", complete, conditionals="linear", measurement_error=errors)
    (legend,) = model.fit(seed=1, ess=100).plot_coefficients().legends
    assert [text.get_text() for text in legend.get_texts()] == [
        f"all {len(complete)} rows",
        f"{len(complete)} complete rows, uncorrected",
    ]


def test_a_delta_moves_only_the_rows_with_no_recording(data, fit):
    change = fit.sensitivity({"x": 1}).imputations(1)[0] - fit.imputations(1)[0]
    np.testing.assert_allclose(change["x"], data[["x", "x_2"]].isna().all(axis=1), atol=1e-9)


def test_a_saved_fit_keeps_the_recordings(data, fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.imputations(1)[0], fit.imputations(1)[0])
    pd.testing.assert_frame_equal(loaded.predict(data.head(2)), fit.predict(data.head(2)))


@pytest.mark.slow
def test_the_pointwise_likelihood_is_given_the_recordings(data, fit):
    draws = get_parameter_draws(fit)
    parameters = draws["x"], draws["recorded(x)~sigma"]
    scored = data.dropna(subset="y")
    expected = compute_marginal_logp(scored, *parameters)
    expected -= compute_marginal_logp(scored.assign(y=np.nan), *parameters)
    errors = (fit.idata["log_likelihood"]["y"].to_numpy() - expected).mean(axis=(0, 1))
    assert_agree(Estimate(errors.mean(), stats.sem(errors)), 0)
    # Quasi-random points must beat the standard error of random ones at the integral's ESS.
    assert np.abs(errors).max() < (IMPORTANCE_DRAW_MULTIPLIER * TARGET_ESS) ** -0.5


@pytest.mark.slow
def test_the_pymc_model_has_the_density_of_the_recordings(data, model):
    point = model.pymc.initial_point(1)
    logp = model.pymc.compile_logp(
        model.pymc["recorded(x)_observed"], sum=False, mode="FAST_COMPILE"
    )
    is_recorded = data[["x", "x_2"]].notna().any(axis=1)
    differences = []
    for true, sigma in [(0.0, 1.0), (0.4, 0.6)]:
        point["x_unobserved"] = np.full(len(data), true)
        point["recorded(x)~sigma_log__"] = np.log(sigma)
        expected = np.nansum(stats.norm.logpdf(data[["x", "x_2"]], true, sigma), axis=1)
        differences.append(logp(point)[0] - expected[is_recorded])
    np.testing.assert_allclose(*differences, atol=1e-8)


@pytest.mark.slow
def test_checks_and_the_report_cover_the_recordings(fit, tmp_path):
    assert list(fit.check().index) == ["x", "y", "recorded(x)"]
    fit.report(tmp_path / "report.html")
    assert "replicate" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd", "row sd", "replicates", "validation", "log"])
def test_defaults_recover_the_coefficients(kind, rng):
    """Ignoring the error would give slopes near 0.67 and 0.5."""
    size = 600
    z = rng.normal(size=size)
    true = rng.normal(0.6 * z)
    sds = rng.uniform(0.4, 0.9, size) if kind == "row sd" else 0.7
    recorded = rng.normal(true, sds)
    error, columns = {
        "sd": (Error(sd=0.7), {}),
        "row sd": (Error(sd="sds"), {"sds": sds}),
        "replicates": (
            Error(replicates=["x_2"]),
            {"x_2": mask_values(rng, rng.normal(true, 0.7), 0.5)},
        ),
        "validation": (
            Error(validation="gold"),
            {"x": 3 + 2 * recorded, "gold": mask_values(rng, true, 0.2)},
        ),
        "log": (Error(sd=0.7, scale="log"), {"x": np.exp(recorded)}),
    }[kind]
    data = pd.DataFrame({"y": rng.normal(true + 0.3 * z), "x": recorded, "z": z} | columns)
    for name in ("x", "y", "z"):
        data[name] = mask_values(rng, data[name], 0.95)
    term = "log(x)" if kind == "log" else "x"
    fit = bi.Model(f"y ~ {term} + z", data, measurement_error={"x": error}).fit(seed=1, ess=100)
    truth = {term: 1, "z": 0.3, "sigma": 1}
    truth |= {"recorded(x)~sigma": 0.7} if kind == "replicates" else {}
    truth |= {"recorded(x)~x": 2, "recorded(x)~sigma": 1.4} if kind == "validation" else {}
    assert_recovers(fit, truth, max_sd=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["logistic", "poisson", "cox", "cluster"])
def test_other_outcomes_recover_the_slope(kind, rng):
    size = 600
    cluster = np.arange(size) // (4 if kind == "cluster" else 1)
    true = rng.normal(size=size)[cluster]
    time = rng.exponential(np.exp(-0.8 * true))
    formula, y = {
        "logistic": ("y ~ x", rng.random(size) < special.expit(0.8 * true)),
        "poisson": ("y ~ x", rng.poisson(np.exp(0.8 * true))),
        "cox": ("Surv(y, event) ~ x", np.minimum(time, 2)),
        "cluster": ("y ~ x + (1 | id)", rng.normal(0.8 * true + rng.normal(size=size)[cluster])),
    }[kind]
    recorded = true + rng.normal(0, 0.7, size)[cluster]
    data = pd.DataFrame({"y": y, "x": recorded, "event": time < 2, "id": cluster})
    family = "poisson" if kind == "poisson" else None
    errors = {"x": Error(sd=0.7)}
    model = bi.Model(formula, data, family, "linear", measurement_error=errors)
    assert_recovers(model.fit(seed=1, ess=100), {"x": 0.8}, max_sd=0.2)


@pytest.mark.slow
def test_a_survey_design_gives_the_population_slope_of_the_true_value(rng):
    """The strata have slopes of 0.5 and 1.5, and the second has three times the weight."""
    stratum = np.arange(400) % 2
    true = rng.normal(size=400)
    data = pd.DataFrame({"y": rng.normal((0.5 + stratum) * true, 0.7), "x": rng.normal(true, 0.5)})
    data = data.assign(stratum=stratum, w=1 + 2 * stratum, psu=np.arange(400) % 80)
    survey = bi.SurveyDesign(weights="w", strata="stratum", clusters="psu")
    errors = {"x": Error(sd=0.5)}
    priors = {"recorded(x)~sigma": 0.5}  # makes it a summary row
    model = bi.Model(
        "y ~ x", data, conditionals="linear", priors=priors, survey=survey, measurement_error=errors
    )
    assert model.plan.imputation_plan.outcomes[0].effects
    fit = model.fit(seed=1, ess=100)
    assert_recovers(fit, {"x": 1.25}, max_sd=0.13)
    assert list(fit.design_effects().index) == ["Intercept", "x", "sigma"]


def test_an_outcome_and_a_covariate_can_both_have_error(rng):
    true = rng.normal(size=400)
    data = pd.DataFrame({"y": rng.normal(rng.normal(true), 0.8), "x": rng.normal(true, 0.5)})
    errors = {"y": Error(sd=0.8), "x": Error(sd=0.5)}
    model = bi.Model("y ~ x", data, conditionals="linear", measurement_error=errors)
    fit = model.fit(seed=1, ess=150)
    assert_recovers(fit, {"x": 1, "sigma": 1}, max_sd=0.13)
    with pytest.raises(bi.ModelError, match="no measurement_error"):
        fit.loo()
    with pytest.raises(bi.ModelError, match="only in rows with no recording"):
        fit.sensitivity({"x": 1})
    predicted = fit.predict(pd.DataFrame({"x": [0.0, 0.0], "y": [-3.0, 3.0]}), "expected")
    assert abs(np.diff(predicted["mean"])[0]) < 0.1
