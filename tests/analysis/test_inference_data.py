"""`fit.idata` against closed forms, and ArviZ's functions on it."""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from examples import make_clinic_data
from imputation_models import build_model
from monte_carlo import Estimate, assert_agree, estimate_mean, estimate_sd, get_parameter_draws
from scipy import stats

import bayesimp as bi
from bayesimp.analysis import inference_data
from bayesimp.analysis.checks import loo
from bayesimp.analysis.checks.likelihood_draws import transport_sample
from bayesimp.inference import chain_trace

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesimp.ConvergenceWarning", "ignore:Estimated shape parameter"
)


def sample_model(formula, data, draws=100, **options):
    model = bi.Model(formula, data, conditionals="linear", **options)
    return model.fit(seed=1, draws=draws, progress=False)


def simulate_regression(row_count=80):
    rng = np.random.default_rng(3)
    z, x, noise = rng.normal(size=(3, row_count))
    index = [f"id{number}" for number in range(row_count)]
    data = pd.DataFrame({"y": 2 * x + z + noise, "x": x + 0.5 * z, "z": z}, index)
    return data.mask(rng.random(data.shape) < [0.15, 0.3, 0])


DATA = simulate_regression()
OBSERVED = DATA.dropna(subset="y")


@pytest.fixture(scope="module")
def fit():
    return sample_model("y ~ x + z", DATA, priors={"z": pm.Normal.dist(3, 0.2)})


def compute_predictive(fit):
    """The normal distribution of each observed y given the row's observed covariates."""
    p = {name: values[..., None] for name, values in get_parameter_draws(fit).items()}
    x, z = OBSERVED[["x", "z"]].to_numpy().T
    x_mean = np.where(np.isnan(x), p["x~Intercept"] + p["x~z"] * z, x)
    sd = np.hypot(p["sigma"], np.isnan(x) * p["x"] * p["x~sigma"])
    return stats.norm(p["Intercept"] + p["x"] * x_mean + p["z"] * z, sd)


def test_the_log_likelihood_integrates_over_missing_covariates(fit):
    actual = fit.idata["log_likelihood"]["y"]
    assert list(actual["row"]) == list(OBSERVED.index)
    errors = actual.to_numpy() - compute_predictive(fit).logpdf(OBSERVED.y)
    np.testing.assert_allclose(errors[..., OBSERVED.x.notna()], 0, atol=1e-6)
    assert np.sqrt(np.mean(errors[..., OBSERVED.x.isna()] ** 2)) < 0.05


def test_coarse_integrals_keep_the_level_and_the_variation_of_the_likelihood(fit, monkeypatch):
    monkeypatch.setattr(loo, "MIN_PRECISE_DRAWS", 20)
    monkeypatch.setattr(loo, "MAX_PRECISE_DRAWS", 20)
    coarse = bi.Fit(fit._draws, ()).idata["log_likelihood"]["y"].to_numpy()
    assert not np.array_equal(coarse, fit.idata["log_likelihood"]["y"])
    errors = (coarse - compute_predictive(fit).logpdf(OBSERVED.y))[..., OBSERVED.x.isna()]
    assert np.sqrt(np.mean(errors**2)) < 0.05


def test_replicates_follow_the_likelihood_and_ignore_the_rows_own_outcome(fit):
    xr.testing.assert_equal(
        fit.idata["observed_data"]["y"], xr.DataArray(OBSERVED.y.rename_axis("row"))
    )
    predictive = compute_predictive(fit)
    scores = (fit.idata["posterior_predictive"]["y"].values - predictive.mean()) / predictive.std()
    scores = np.moveaxis(scores, -1, 0)
    assert_agree(estimate_mean(scores), 0)
    assert_agree(estimate_sd(scores), 1)


def test_the_log_prior_is_the_density_of_each_parameter(fit):
    log_prior = fit.idata["log_prior"]
    draws = get_parameter_draws(fit)
    assert set(log_prior) == set(draws)
    np.testing.assert_allclose(log_prior["z"], stats.norm(3, 0.2).logpdf(draws["z"]))
    (sigma,) = (p for p in fit._draws.joint.plan.outcomes[0].parameters if p.name == "sigma")
    arguments = dict(sigma.prior.arguments)
    expected = stats.t(arguments["nu"], scale=arguments["sigma"]).logpdf(draws["sigma"])
    np.testing.assert_allclose(log_prior["sigma"], expected + np.log(2))


def test_arviz_gives_the_fits_loo_and_finds_a_conflicting_prior(fit):
    actual = az.loo(fit.idata)
    expected = fit.loo()
    assert (actual.elpd, actual.se, actual.p) == (expected.elpd, expected.se, expected.p)
    assert az.psense_summary(fit.idata).loc["z", "diagnosis"] == "potential prior-data conflict"
    vague = sample_model("y ~ x + z", DATA)
    assert (az.psense_summary(vague.idata)["diagnosis"] == "✓").all()
    pd.testing.assert_frame_equal(
        az.compare({"strong": fit.idata, "vague": vague.idata}, round_to="none"),
        bi.compare({"strong": fit, "vague": vague}),
    )


def test_arviz_diagnoses_divergences_tree_depth_and_energy(fit):
    _, results = az.diagnose(fit.idata, show_diagnostics=False, return_diagnostics=True)
    assert results["divergent"]["n_divergent"] == results["treedepth"]["n_max"] == 0
    assert results["bfmi"]["failed_chains"] == []


def test_large_groups_are_computed_once_and_on_first_use(fit, monkeypatch):
    calls = []

    def record_call(draws):
        calls.append(draws)
        return loo.compute_pointwise_likelihood(draws)

    monkeypatch.setattr(inference_data, "compute_pointwise_likelihood", record_call)
    fresh = bi.Fit(fit._draws, ())
    az.summary(fresh.idata)
    assert "log_likelihood" in repr(fresh.idata) + fresh.idata._repr_html_()
    assert not calls
    az.compare({"first": fresh.idata, "second": fresh.idata})
    expected = fresh.loo().elpd
    assert len(calls) == 1
    fresh.idata["log_likelihood"]["y"][...] = 0
    assert fresh.loo().elpd == expected


@pytest.mark.slow
def test_a_saved_or_pickled_fit_has_the_same_groups(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", keep_columns="all")
    xr.testing.assert_identical(bi.load(tmp_path / "fit.nc").idata, fit.idata)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(fit)).idata, fit.idata)
    fit.idata.to_netcdf(tmp_path / "tree.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "tree.nc"), fit.idata)


def test_a_sensitivity_result_has_shifted_cells_and_no_likelihood(fit):
    shifted = fit.sensitivity({"y": bi.Delta(5)})
    assert {"log_likelihood", "log_prior", "posterior_predictive"}.isdisjoint(shifted.idata)
    change = shifted.idata["imputed_cells"]["y"] - fit.idata["imputed_cells"]["y"]
    np.testing.assert_allclose(change, 5)


@pytest.mark.slow
def test_predictors_may_have_the_names_of_arviz_dimensions():
    data = DATA.set_axis(["row", "model", "column"], axis=1)
    idata = sample_model("row ~ model + column", data, draws=30).idata
    expected = ["Intercept", "`model`", "`column`", "sigma"]
    assert list(az.summary(idata).index) == list(az.psense_summary(idata).index) == expected
    assert az.loo(idata).n_data_points == len(OBSERVED)
    az.plot_forest(idata)
    az.plot_dist(idata)
    az.plot_ppc_dist(idata, num_samples=5)


def test_a_transported_sample_has_the_target_distribution_and_keeps_its_order(rng):
    source = rng.standard_t(5, (4000, 3)) @ [[1, 0.4, 0], [0, 1, 0], [0, 0, 9]]
    target = 3 + rng.normal(size=(3000, 3)) @ [[1, 0, 0], [0, 0.2, 0], [0.5, 0, 1]]
    transported = transport_sample(source, target)
    np.testing.assert_allclose(np.cov(transported.T), np.cov(target.T), atol=0.03)
    assert stats.ks_2samp(transported, target).pvalue.min() > 1e-3
    assert (np.diag(stats.spearmanr(source, transported).statistic, 3) > 0.9).all()


@pytest.mark.slow
def test_an_imputation_model_leaves_the_analysis_models_loo_and_sensitivity():
    """The sandwich variance of sigma is several times its posterior variance here."""
    rng = np.random.default_rng(4)
    x = rng.normal(size=300)
    data = pd.DataFrame({"x": x, "y": x + rng.exponential(size=300)})
    data.loc[::10, "y"] = np.nan
    priors = {"x": pm.Normal.dist(0.7, 0.08)}
    model = build_model("y ~ x", data, imputation_family="student", priors=priors)
    sandwich = model.fit(seed=1, draws=300, progress=False)
    exact = sample_model("y ~ x", data, draws=300, priors=priors)
    assert sandwich.summary().loc["sigma", "sd"] > 1.4 * exact.summary().loc["sigma", "sd"]
    assert az.loo(sandwich.idata).elpd == sandwich.loo().elpd
    # The effective number of parameters is a sum of variances, each from about 500 effective draws.
    actual, expected = (
        Estimate(f.loo().p, f.loo().p * np.sqrt(2 / 500)) for f in (sandwich, exact)
    )
    assert_agree(actual, expected)
    actual, expected = (az.psense_summary(each.idata) for each in (sandwich, exact))
    assert actual.loc["x", "diagnosis"] == "potential prior-data conflict"
    assert actual.loc["x", "prior"] == pytest.approx(expected.loc["x", "prior"], rel=0.25)


def test_thinned_cells_and_effects_leave_a_likelihood_for_every_draw(monkeypatch):
    data = DATA.assign(g=np.arange(len(DATA)) % 8)
    data["y"] += data.g
    full = sample_model("y ~ x + (1 | g)", data, draws=400)
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 0)
    thinned = sample_model("y ~ x + (1 | g)", data, draws=400)
    stride = thinned._draws.stride
    assert stride > 1
    expected = full.idata["group_effects"]["Intercept|g"].isel(draw=slice(None, None, stride))
    xr.testing.assert_allclose(thinned.idata["group_effects"]["Intercept|g"], expected)
    xr.testing.assert_equal(thinned.idata["imputed_cells"]["draw"], expected["draw"])
    actual, expected = (each.idata["log_likelihood"]["y"].sum("row") for each in (thinned, full))
    assert actual.sizes == thinned.idata["posterior"]["x"].sizes
    # Only the stored draws have independent effects.
    error = expected.std().item() / np.sqrt(np.prod(thinned._draws.shape))
    assert_agree(Estimate(actual.mean().item(), error), estimate_mean(expected.to_numpy()))
    assert_agree(Estimate(actual.std().item(), error), estimate_sd(expected.to_numpy()))
    assert az.loo(thinned.idata).elpd == thinned.loo().elpd
    assert np.isfinite(az.psense_summary(thinned.idata)["likelihood"]).all()


def test_censored_replicates_are_clipped_like_the_data():
    data = DATA.dropna().assign(y=lambda frame: frame.y.mask(frame.y < -1))
    idata = sample_model("y ~ x + z", data, censored={"y": bi.Censored(below=-1)}).idata
    np.testing.assert_array_equal(idata["observed_data"]["y"], data.y.fillna(-1))
    assert idata["posterior_predictive"]["y"].min() == -1
    limits = bi.Censored(below=-1.0 * (data.z < 0))
    varying = sample_model("y ~ x + z", data, draws=10, censored={"y": limits}).idata
    assert "posterior_predictive" not in varying


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_censored_formula_has_replicates_when_an_uncensored_value_equals_the_limit(family):
    counts = np.random.default_rng(1).poisson(3, 80)
    status = np.select([counts < 1, counts > 4], ["left", "right"], "none")
    data = pd.DataFrame({"y": counts.clip(0, 4), "status": status, "x": np.arange(80) % 2})
    idata = sample_model("censored(y, status) ~ x", data, draws=10, family=family).idata
    np.testing.assert_array_equal(idata["observed_data"]["y"], data.y)
    replicates = idata["posterior_predictive"]["y"]
    assert (replicates.min(), replicates.max()) == (0, 4)
    assert replicates.dtype.kind == ("i" if family == "poisson" else "f")


def test_a_point_mass_has_no_jacobian_and_is_not_comparable_to_a_density():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"y": rng.gamma(2, size=60) * (rng.random(60) < 0.7)})
    data["x"] = rng.normal(size=60)
    hurdle = sample_model("I(y / 100) ~ x", data, draws=10, family="hurdle_gamma")
    (likelihood,) = hurdle.idata["log_likelihood"].values()
    expected = np.log1p(-hurdle.idata["posterior"]["psi"].to_numpy())
    np.testing.assert_allclose(likelihood[..., np.argmin(data.y)], expected)
    gaussian = sample_model("y ~ x", data, draws=10)
    with pytest.raises(bi.ModelError, match="point mass"):
        bi.compare({"hurdle": hurdle, "gaussian": gaussian})


@pytest.mark.parametrize("has_entry", [False, True])
def test_replicated_follow_up_has_the_weibull_distribution(has_entry):
    rng = np.random.default_rng(2)
    x = rng.normal(size=150)
    entry = has_entry * rng.uniform(0, 0.5, 150)
    event_time = np.sqrt(entry**2 + rng.exponential(size=150) * np.exp(x))
    data = pd.DataFrame({"x": x, "s": entry, "t": np.minimum(event_time, 1.2)})
    data["d"] = event_time < 1.2
    fit = sample_model("Surv(s, t, d) ~ x", data, family="weibull")
    p = {name: values[..., None] for name, values in get_parameter_draws(fit).items()}
    law = stats.weibull_min(p["shape"], scale=np.exp(p["Intercept"] + p["x"] * x))
    times, events = (values.to_numpy() for values in fit.idata["posterior_predictive"].values())
    assert (times > entry).all() and times.max() == 1.2
    for indicator, time in [(times > 0.7, 0.7), (events == 0, 1.2)]:
        errors = indicator - law.sf(time) / law.sf(entry)
        assert_agree(estimate_mean(errors.mean(axis=-1)), 0)


def test_replicated_follow_up_keeps_heavy_censoring_at_tied_times():
    rng = np.random.default_rng(2)
    event_time, censoring_time = np.ceil(rng.exponential(2, (2, 400)))
    data = pd.DataFrame({"x": rng.normal(size=400), "t": np.minimum(event_time, censoring_time)})
    data["d"] = event_time <= censoring_time
    idata = sample_model("Surv(t, d) ~ x", data, draws=40).idata
    for name, replicates in idata["posterior_predictive"].items():
        means = replicates.mean("row")
        assert abs(means.mean() - idata["observed_data"][name].mean()) < 0.5 * means.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options", "outcomes"),
    [
        ("site ~ weight + (1 | g)", {}, ["site"]),
        ("dose ~ weight + site", {"auxiliary": ["creat"]}, ["dose"]),
        (["score ~ weight", "smoker ~ weight + score"], {}, ["score", "smoker"]),
        ("I(proxy - age) ~ weight + (1 | g)", {"shrinkage": "ridge"}, ["I(proxy - age)"]),
        ("log(creat) ~ weight", {}, ["creat"]),
        ("visits ~ weight", {"family": "poisson", "priors": {"weight": 0}}, ["visits"]),
        ("proxy ~ C(time) + weight + us(time | g)", {}, ["proxy"]),
    ],
)
def test_replicates_of_each_structure_resemble_the_data(formula, options, outcomes):
    data = make_clinic_data(120).assign(g=np.arange(120) // 3, time=np.arange(120) % 3)
    idata = sample_model(formula, data, draws=40, **options).idata
    assert list(idata["observed_data"]) == list(idata["posterior_predictive"]) == outcomes
    for name in outcomes:
        replicates = idata["posterior_predictive"][name]
        means = replicates.mean(replicates.dims[-1])
        assert abs(means.mean() - idata["observed_data"][name].mean()) < means.std()
    assert np.isfinite(az.loo(idata).elpd)
    assert np.isfinite(idata["log_prior"].to_dataset().to_dataarray()).all()
