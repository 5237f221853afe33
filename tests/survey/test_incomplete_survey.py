"""The results of a fit to incomplete survey data, against weighted analyses of its imputations."""

import json

import numpy as np
import pandas as pd
import pytest
from monte_carlo import Estimate, assert_agree
from survey.survey_samples import PAIRED, simulate_paired, simulate_stratified

import bayesimp as bi
from bayesimp.cli import main

DESIGN = bi.SurveyDesign(weights="w", strata="h", fpc="size")


def simulate_incomplete():
    data = simulate_stratified().drop(columns="event")
    is_missing = np.random.default_rng(5).random(len(data)) < 0.2 + 0.3 * (data["y"] > 0)
    return data.assign(x=data["x"].mask(is_missing))


@pytest.fixture(scope="module")
def fit():
    model = bi.Model("y ~ x + g", simulate_incomplete(), survey=DESIGN, conditionals="linear")
    return model.fit(seed=1, ess=400)


def fit_weighted(frame):
    design = np.column_stack(
        [np.ones(len(frame)), frame["x"], frame["g"] == "b", frame["g"] == "c"]
    )
    weighted = design.T * frame["w"].to_numpy()
    return np.linalg.solve(weighted @ design, weighted @ frame["y"])


def assert_mean_agrees(summary, estimates):
    """`estimates` has a row for each of some completed data sets."""
    error = summary["sd"] / np.sqrt(summary["ess_bulk"])
    pooled = Estimate(np.mean(estimates, axis=0), np.std(estimates, axis=0) / len(estimates) ** 0.5)
    assert_agree(Estimate(summary["mean"].to_numpy(), error.to_numpy()), pooled)


@pytest.mark.parametrize("delta", [None, 1.5])
def test_results_average_the_weighted_analyses_of_the_imputations(fit, delta):
    result = fit if delta is None else fit.sensitivity({"x": bi.Delta(delta)})
    frames = result.imputations(60)
    coefficients = np.array([fit_weighted(frame) for frame in frames])
    means = [np.average(frame["x"], weights=frame["w"]) for frame in frames]
    assert_mean_agrees(result.summary()[:4], coefficients)
    assert_mean_agrees(result.effects("x"), coefficients[:, 1])
    assert_mean_agrees(result.marginal("x"), means)
    pooled = result.design_effects()
    sds = result.summary()["sd"][pooled.index].to_numpy()
    assert_agree(Estimate(sds, sds / np.sqrt(2 * 400)), pooled["se"].to_numpy())
    described = result.describe(columns="x", m=60, formatted=False)
    assert described["mean"].item() == pytest.approx(np.mean(means))


@pytest.mark.slow
def test_a_tipping_point_agrees_with_a_delta(fit):
    shifted = fit.sensitivity({"x": bi.Delta(1)})
    for target, expected in {
        "x": shifted.summary().loc[["x"]],
        "marginal(x)": shifted.marginal("x"),
    }.items():
        row = fit.tipping_point(target, {"x": [0, 1]}).table.iloc[1]
        assert row["mean"] == pytest.approx(expected["mean"].item(), abs=1e-3)
        assert row["sd"] == pytest.approx(expected["sd"].item(), abs=1e-3)


def test_complete_cases_are_weighted(fit):
    table = fit.complete_cases(ess=100).design_effects()[:4]
    expected = fit_weighted(simulate_incomplete().dropna())
    np.testing.assert_allclose(table["estimate"], expected, atol=0.01)


def test_means_average_over_the_population(fit):
    frames = fit.imputations(60)
    expected = [fit_weighted(f) @ [1, np.average(f["x"], weights=f["w"]), 0, 0] for f in frames]
    assert_mean_agrees(fit.means({"g": "a"}), expected)


def test_predictions_are_those_of_the_weighted_model(fit):
    predicted = fit.predict({"x": [2.0], "g": ["a"]}, "expected")["mean"].item()
    assert predicted == pytest.approx(
        fit.contrast({"Intercept": 1, "x": 2})["mean"].item(), abs=0.01
    )
    with pytest.raises(bi.DataError, match="describe only its sampled rows"):
        fit.predict({"x": [None], "g": ["a"]})


def test_methods_without_a_design_based_answer_are_refused(fit):
    with pytest.raises(bi.ModelError, match="does not apply with a survey design"):
        fit.loo()
    with pytest.raises(bi.ModelError, match="describe only the fitted rows"):
        fit.impute({"x": [None], "g": ["a"]})
    with pytest.raises(bi.ModelError, match="cannot have group effects"):
        fit.analyse("y ~ x + (1 | h)", m=10)
    with pytest.raises(bi.ModelError, match="depends on the number or order of rows"):
        fit.statistic(lambda frame: frame["y"].abs().sum(), m=200)
    assert "log_likelihood" not in fit.idata


@pytest.mark.slow
def test_a_saved_fit_keeps_its_design(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.marginal("x", by="h"), fit.marginal("x", by="h"))
    pd.testing.assert_frame_equal(loaded.design_effects(), fit.design_effects())
    assert {"w", "h", "size"} <= set(loaded.to_long(1))
    extended = [each.extend(draws=400, progress=False).summary() for each in (loaded, fit)]
    pd.testing.assert_frame_equal(*extended)


@pytest.mark.slow
def test_the_report_describes_the_design(fit, tmp_path):
    fit.report(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "allowing for 3 strata and a finite-population correction" in text
    assert "design effect" in text
    assert "sandwich" not in text


def test_flags_and_model_files_give_the_design(tmp_path, capsys):
    simulate_paired().drop(columns=["g", "event"]).to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "model.toml").write_text(
        'data = "data.csv"\nformula = "y ~ x"\n[survey]\nweights = "w"\nstrata = "h"\n'
    )
    flags = ["--clusters", "psu", "--json", "--quiet", "--ess", "100", "--seed", "1"]
    assert main(["fit", str(tmp_path / "model.toml"), *flags]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (
        output["model"]["survey"] == bi.Model("y ~ x", simulate_paired(), survey=PAIRED).plan.survey
    )
    assert [row["degrees_of_freedom"] for row in output["design_effects"]] == [15] * 3


@pytest.mark.slow
def test_default_settings_recover_the_complete_data_where_missingness_follows_the_design():
    """The weight predicts both `x` and its missingness, and no other column shows that."""
    data = simulate_paired()[["y", "x", "w", "h", "psu"]]
    is_missing = np.random.default_rng(6).random(len(data)) < 0.7 * data["w"].rank(pct=True)
    incomplete = data.assign(x=data["x"].mask(is_missing))
    fit = bi.Model(None, incomplete, survey=PAIRED).fit(seed=1, ess=200)
    means = [np.average(frame["x"], weights=frame["w"]) for frame in fit.imputations(100)]
    assert fit.converged
    assert_agree(Estimate(np.mean(means), np.std(means)), np.average(data["x"], weights=data["w"]))
    assert_mean_agrees(fit.summary().loc[["x"]], means)
