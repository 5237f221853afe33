"""Fits whose outcome is imputed by a richer model than the analysis model."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from examples import get_table_means
from imputation_models import REASON, build_model
from monte_carlo import Estimate, assert_agree, assert_recovers

import bayesimp as bi
from bayesimp.inference import chain_trace, draw_recorder
from bayesimp.inference.complete_data.analysis_sampler import AnalysisSampler


def simulate_skewed(row_count=400):
    """The complete data, and a copy in which y is mostly missing where x is high."""
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=(2, row_count))
    complete = pd.DataFrame({"y": np.exp(0.5 * x + 0.3 * rng.normal(size=row_count)), "x": x})
    complete["z"] = z
    data = complete.copy()
    data.loc[rng.random(row_count) < np.where(x > 0, 0.7, 0.1), "y"] = np.nan
    data.loc[rng.random(row_count) < 0.1, "z"] = np.nan
    return complete, data


def fit_slopes(frame):
    return np.linalg.lstsq(np.c_[np.ones(len(frame)), frame.x, frame.z], frame.y)[0]


def sample_model(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore" if "draws" in options else "error", bi.ConvergenceWarning)
        return model.fit(seed=1, ess=400, progress=False, **options)


@pytest.fixture(scope="module")
def model():
    return build_model("y ~ x + z", simulate_skewed()[1], imputation_family="lognormal")


@pytest.fixture(scope="module")
def fit(model):
    return sample_model(model)


def test_the_summary_is_the_analysis_of_the_completed_data(fit):
    summary = fit.summary()
    assert list(summary.index) == ["Intercept", "x", "z", "sigma"]
    assert (summary.ess_bulk >= 400).all()
    frames = fit.imputations(400)
    assert min(frame.y.min() for frame in frames) > 0
    slopes = np.array([fit_slopes(frame) for frame in frames])
    expected = Estimate(slopes.mean(axis=0), slopes.std(axis=0) / np.sqrt(100))
    assert_agree(get_table_means(summary.iloc[:3]), expected)
    # The population's least-squares slope is 0.5 times the mean of y.
    assert_recovers(fit, {"x": 0.5 * np.exp(0.17), "z": 0}, max_sd=0.08)
    assert fit.idata["conditionals"]["y~x"].mean() == pytest.approx(0.5, abs=0.1)


def test_each_draw_is_analysed_once_and_thinning_keeps_it_with_its_cells(model, monkeypatch):
    draw_counts = []
    draw_state = AnalysisSampler.draw_state

    def count_draws(self, rng, columns, draw_count):
        draw_counts.append(draw_count)
        return draw_state(self, rng, columns, draw_count)

    monkeypatch.setattr(AnalysisSampler, "draw_state", count_draws)
    monkeypatch.setattr(draw_recorder, "SEGMENT_LENGTH_RANGE", (23, 23))
    full = sample_model(model, draws=230)._draws
    assert sum(draw_counts) == 4 * 230
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 0)
    thinned = sample_model(model, draws=230)._draws
    assert (full.stride, thinned.stride) == (1, 4)
    np.testing.assert_array_equal(thinned.parameters, full.parameters)
    stored = thinned.complete_columns(np.arange(58))
    for name, values in full.complete_columns(np.arange(0, 230, 4)).items():
        np.testing.assert_array_equal(stored[name], values)


def test_a_zero_delta_gives_back_the_fit(fit):
    shifted = fit.sensitivity({"y": bi.Delta(0), "z": bi.Delta(0)})
    pd.testing.assert_frame_equal(shifted.summary().iloc[:4], fit.summary())


@pytest.mark.parametrize("scale", ["units", "sd"])
def test_a_delta_is_in_the_analysis_models_units_and_is_not_clipped(fit, scale):
    delta = -1 if scale == "units" else -2
    shifted = fit.sensitivity({"y": bi.Delta(delta, scale=scale), "z": bi.Delta(0)})
    assert shifted.stopped == {"y": 0, "z": 0}
    missing_mask = simulate_skewed()[1].y.isna()
    pairs = list(zip(fit.imputations(40), shifted.imputations(40), strict=True))
    changes = np.array([(new.y - old.y)[missing_mask] for old, new in pairs])
    unit = 1 if scale == "units" else fit.summary().loc["sigma", "mean"]
    assert changes.mean() == pytest.approx(delta * unit, rel=1e-9 if scale == "units" else 0.08)
    assert np.ptp(changes, axis=1).max() < 1e-9
    assert min(new.y.min() for _, new in pairs) < 0
    assert max(new.z.abs().max() for _, new in pairs) < 6
    expected = np.mean([fit_slopes(new) - fit_slopes(old) for old, new in pairs], axis=0)
    actual = (shifted.summary()["mean"] - fit.summary()["mean"])[["Intercept", "x", "z"]]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_a_tipping_point_agrees_with_the_fit_and_with_a_delta(fit):
    table = fit.tipping_point("x", {"y": [-1, 0]}).table
    shifted = fit.sensitivity({"y": bi.Delta(-1)})
    expected = [each.summary().loc["x", "mean"] for each in (shifted, fit)]
    np.testing.assert_allclose(table["mean"], expected, atol=1e-3)


def test_a_discrete_imputation_model_takes_a_fractional_delta(rng):
    x = rng.normal(size=150)
    data = pd.DataFrame({"y": rng.poisson(np.exp(0.5 * x)), "x": x})
    data = data.mask(rng.random(data.shape) < 0.2).astype({"y": "Int64"})
    fit = sample_model(build_model("y ~ x", data, imputation_family="poisson"), draws=100)
    (frame,) = fit.imputations(1)
    assert frame.y.dtype == "Int64"
    (shifted,) = fit.sensitivity({"y": bi.Delta(-0.5)}).imputations(1)
    np.testing.assert_allclose((shifted.y - frame.y).to_numpy(float), -0.5 * data.y.isna())


def test_new_rows_and_checks_use_the_imputation_model(fit):
    frames = fit.impute({"x": [-3.0] * 20, "z": 0.0}, m=10)
    assert min(frame.y.min() for frame in frames) > 0
    assert fit.check().loc["y", "family"] == "lognormal"
    assert fit.missing_information()["x"] > 0.1
    assert fit.predict({"y": 1.0, "x": 0.0}, outcome="z").shape == (1, 4)


def test_estimands_and_comparisons_use_the_analysis_model(fit):
    means = fit.summary()["mean"]
    prediction = fit.predict({"x": -3.0, "z": 0.0}, "expected")["mean"].item()
    assert prediction == pytest.approx(means["Intercept"] - 3 * means["x"], abs=0.01)
    assert fit.effects("x")["mean"].item() == pytest.approx(means["x"], abs=0.01)
    assert fit.analyse("y ~ x", m=10).attrs["family"] == "gaussian"
    assert "Imputed by" not in str(fit.complete_cases(ess=100))
    assert np.isfinite(fit.loo().elpd)


def test_a_shifted_fit_is_saved_and_pickled(fit, tmp_path):
    shifted = fit.sensitivity({"y": bi.Delta(-1)})
    shifted.save(tmp_path / "fit.nc")
    for copy in bi.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(shifted)):
        assert str(copy) == str(shifted)
        pd.testing.assert_frame_equal(copy.imputations(1)[0], shifted.imputations(1)[0])


def test_both_models_and_the_reason_are_shown(model, fit, tmp_path):
    fit.report(tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "richer model for y" in report
    for text in str(model), model._repr_html_(), str(fit), fit._repr_html_(), report:
        assert all(word in " ".join(text.split()) for word in ("gaussian", "lognormal", REASON))
    labels = " ".join(text.get_text() for text in model.plot().texts)
    assert "analysis (gaussian)" in labels
    assert "lognormal" in labels


def test_an_earlier_outcome_informs_a_later_one_and_keeps_its_sampled_draws(rng):
    x, shared = rng.normal(size=(2, 400))
    data = pd.DataFrame({"a": x + shared, "b": x + shared + 0.3 * rng.normal(size=400), "x": x})
    data.loc[(data.a > 0.5) & (rng.random(400) < 0.8), "b"] = np.nan
    fit = sample_model(build_model(["b ~ x", "a ~ x"], data, "b ~ x + a"))
    assert_recovers(fit, {"b~Intercept": 0, "b~x": 1, "b~sigma": np.hypot(1, 0.3)}, max_sd=0.09)
    assert fit.idata["conditionals"]["b~x (imputation)"].mean() == pytest.approx(0, abs=0.15)
    sampled = fit._draws.imputation_draws
    index = sampled.joint.plan.parameter_names.index("a~x")
    np.testing.assert_array_equal(fit.idata["posterior"]["a~x"], sampled.parameters[..., index])


def test_random_effects_are_those_of_the_analysis_model(rng):
    g = np.repeat(np.arange(20), 10)
    x = rng.normal(size=200)
    y = np.exp(2 + 0.4 * rng.normal(size=20)[g] + 0.1 * x + 0.1 * rng.normal(size=200))
    data = pd.DataFrame({"y": np.where(rng.random(200) < 0.2, np.nan, y), "x": x, "g": g})
    fit = sample_model(build_model("y ~ x + (1 | g)", data, imputation_family="lognormal"))
    predictions = fit.predict(data[["x", "g"]], "expected")["mean"].groupby(g).mean()
    np.testing.assert_allclose(predictions, y.reshape(20, 10).mean(axis=1), rtol=0.15)


@pytest.mark.parametrize("level_count", [2, 4])
def test_an_outcome_with_levels_is_imputed_along_a_curve(rng, level_count):
    x = rng.normal(size=300)
    y = pd.qcut(x + 0.5 * x**2 + rng.logistic(size=300), level_count, list("abcd")[:level_count])
    data = pd.DataFrame({"y": y, "x": x})
    expected = sample_model(bi.Model("y ~ x", data)).summary()
    data.loc[:4, "y"] = np.nan
    fit = sample_model(build_model("y ~ x", data, "y ~ x + I(x**2)"))
    assert ((fit.summary()["mean"] - expected["mean"]).abs() < 0.8 * expected.sd).all()
    np.testing.assert_allclose(fit.summary().sd, expected.sd, rtol=0.3)
    assert fit.sensitivity({"y": bi.Delta(1)}).stopped == {"y": 0}
