"""What `measurement_error` plans and refuses. Nothing here samples."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesimp as bi
from bayesimp.cli.flag_settings import convert_flags_to_settings
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.inference import run
from bayesimp.io.model_file import read_model_file

Error = bi.MeasurementError


@pytest.fixture
def data(rng):
    true = rng.normal(130, 12, 200)
    is_smoker = rng.random(200) < 0.4
    is_validated = np.arange(200) % 4 == 0
    frame = pd.DataFrame({"y": rng.normal(0.1 * true), "sbp": rng.normal(true, 8).round()})
    return frame.assign(
        sbp_2=np.where(np.arange(200) % 2, rng.normal(true, 8), np.nan),
        sbp_3=np.where(np.arange(200) % 3, rng.normal(true, 8), np.nan),
        gold=np.where(is_validated, true, np.nan),
        spread=rng.uniform(6, 9, 200),
        smoker=np.where(is_smoker ^ (rng.random(200) < 0.1), "yes", "no"),
        cotinine=pd.Series(np.where(is_smoker, "yes", "no")).where(is_validated),
    )


@pytest.mark.parametrize("scale", ["units", "log"])
def test_the_factor_is_the_product_of_the_recordings_densities(data, rng, scale):
    data.loc[1, "sbp"] = np.nan
    transform = np.log if scale == "log" else np.asarray
    data["spread"] /= 130 if scale == "log" else 1
    error = Error(sd="spread", replicates=["sbp_2", "sbp_3"], validation="gold", scale=scale)
    model = bi.Model("y ~ sbp", data, conditionals="linear", measurement_error={"sbp": error})
    joint = JointModel(model.plan, model._table)
    factor = joint.by_name["recorded(sbp)"]
    true = rng.normal(130, 12, 200)
    rows = RowView({**model._table.values, "sbp": true}, np.arange(200))
    differences = []
    for intercept, slope, sigma in [(0, 1, 1), (0.3, 0.9, 1.4)]:
        state = np.zeros(joint.size)
        state[factor.span] = intercept, slope, sigma
        densities = stats.norm.logpdf(
            transform(data[["sbp", "sbp_2", "sbp_3"]].to_numpy().T),
            intercept + slope * transform(true),
            sigma * data["spread"].to_numpy(),
        )
        differences.append(factor.logp(state, rows) - np.nansum(densities, axis=0))
    np.testing.assert_allclose(*differences, atol=1e-8)


@pytest.mark.parametrize("formula", ["y ~ sbp", "y ~ .", None])
def test_defaults_take_no_measurement_as_a_variable(data, formula):
    data = data[["y", "sbp", "sbp_2", "gold"]].assign(sbp=data["sbp"].mask(data.index % 7 == 0))
    error = Error(replicates=["sbp_2"], validation="gold")
    plan = bi.Model(formula, data, measurement_error={"sbp": error}).plan
    assert {column.name for column in plan.columns if not column.derived} == {"y", "sbp"}
    assert plan.responses["sbp"].is_continuous


def test_a_class_of_the_recording_is_no_auxiliary_variable(data):
    data = data.assign(high=data["sbp"] > 135, y=data["y"].mask(data["sbp"] % 3 == 0))
    data["y"] = data["y"].mask(data["high"] & (data.index % 3 > 0))
    errors = {"sbp": Error(replicates=["sbp_2", "sbp_3"])}
    model = bi.Model("y ~ sbp", data.drop(columns="gold"), measurement_error=errors)
    assert "high" not in model.plan.automatic_auxiliaries


def test_the_printout_counts_only_rows_with_no_recording_as_missing(data):
    data.loc[:5, "sbp"] = np.nan
    errors = {"sbp": Error(replicates=["sbp_2"])}
    text = repr(bi.Model("y ~ sbp", data, conditionals="linear", measurement_error=errors))
    assert "with 3 missing cells" in text
    assert "sbp is measured with error (replicates in sbp_2)" in text


@pytest.mark.parametrize("sd", [0, -1, np.inf, np.nan, True, [8]])
def test_an_invalid_sd_is_refused(sd):
    with pytest.raises(bi.ModelError, match="sd must be a positive number"):
        Error(sd=sd)


@pytest.mark.parametrize(("scale", "is_named"), [("units", True), ("log", False)])
def test_an_error_that_grows_with_the_value_is_named(rng, scale, is_named):
    true = rng.normal(size=300)
    first, second = rng.lognormal(true, 0.2, (2, 300))
    data = pd.DataFrame({"y": rng.normal(true), "x": first, "x_2": second})
    errors = {"x": Error(replicates=["x_2"], scale=scale)}
    model = bi.Model("y ~ x", data, conditionals="linear", measurement_error=errors)
    assert any("Consider scale" in n for n in model.plan.measurement_models[0].notes) == is_named


def test_a_shifted_replicate_is_named(data):
    data["sbp_2"] -= 9
    errors = {"sbp": Error(replicates=["sbp_2"])}
    model = bi.Model("y ~ sbp", data, conditionals="linear", measurement_error=errors)
    assert "sbp_2 differs from sbp by -" in repr(model)


@pytest.mark.parametrize(
    ("formula", "errors", "options", "message"),
    [
        ("y ~ sbp", {"sbp": Error()}, {}, "needs sd, replicates or validation"),
        ("y ~ sbp", {"sbp": 8}, {}, "bi.MeasurementError"),
        ("y ~ sbp", {"sbp": Error(sd=64)}, {}, "'sbp', 64, is too large"),
        ("y ~ sbp", {"sbp": Error(sd=8, scale="log")}, {}, "too large.*on the log scale"),
        ("y ~ sbp", {"sbp": Error(sd="sbp_2")}, {}, "missing or not positive in row 0"),
        ("y ~ sbp", {"sbp": Error(replicates=["sbp2"])}, {}, "no column 'sbp2'"),
        ("y ~ sbp", {"sbp": Error(replicates=["sbp"])}, {}, "named twice"),
        ("y ~ sbp", {"sbp": Error(replicates=["spread"])}, {}, "replicates show.*too large"),
        ("y ~ sbp", {"sbp": Error(replicates=["smoker"])}, {}, "must hold numbers"),
        ("y ~ sbp + sbp_2", {"sbp": Error(replicates=["sbp_2"])}, {}, "already informs"),
        ("y ~ smoker", {"sbp": Error(sd=8)}, {}, "not in the model"),
        ("y ~ smoker", {"smoker": Error(sd=1)}, {}, "misclassification"),
        ("y ~ smoker", {"smoker": Error(validation="gold")}, {}, "no level of 'smoker'"),
        ("sbp ~ y", {"sbp": Error(sd=8)}, {"family": "poisson"}, "continuous true value"),
        ("sbp ~ 1", {"sbp": Error(sd=0.05, scale="log")}, {}, "must be positive"),
        ("Surv(sbp, smoker == 'yes') ~ y", {"sbp": Error(sd=8)}, {}, r"part of Surv\(\)"),
        ("I(sbp - y) ~ smoker", {"sbp": Error(sd=8)}, {}, "cannot be recovered"),
    ],
)
def test_refusals(data, formula, errors, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, data, conditionals="linear", measurement_error=errors, **options)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("sbp_2", lambda data: data["sbp"], "agree exactly"),
        ("sbp_2", lambda data: data["sbp_2"].where(data.index < 6), "Only 3 recorded values"),
        ("sbp_2", lambda data: data["sbp_2"].fillna(-99), "-99"),
        ("sbp", lambda data: data["sbp"].mask(data.index < 9, -99), "-99"),
        ("y", lambda data: data["sbp"] + data["sbp_2"].fillna(data["sbp"]), "Given the other"),
        ("cotinine", lambda data: data["cotinine"].replace("yes", np.nan), "never 'yes'"),
        ("sbp_recorded", lambda data: data["sbp"], "Rename it"),
    ],
)
def test_data_that_cannot_show_the_error_are_refused(data, column, change, message):
    data[column] = change(data)
    errors = {"sbp": Error(replicates=["sbp_2"]), "smoker": Error(validation="cotinine")}
    with pytest.raises(bi.Error, match=message):
        bi.Model("y ~ sbp + smoker", data, conditionals="linear", measurement_error=errors)


def test_a_model_file_and_flags_give_the_same_plan(data, tmp_path):
    data.to_csv(tmp_path / "data.csv", index=False)
    path = tmp_path / "model.toml"
    path.write_text(
        'data = "data.csv"\nformula = "y ~ sbp + smoker"\nconditionals = "linear"\n'
        '[measurement_error.smoker]\nvalidation = "cotinine"\n'
    )
    flags = {"measurement_error": ["sbp.sd=8", "sbp.replicates=sbp_2,sbp_3"]}
    arguments = read_model_file(path, convert_flags_to_settings(flags)).model_arguments
    errors = {
        "smoker": Error(validation="cotinine"),
        "sbp": Error(sd=8, replicates=["sbp_2", "sbp_3"]),
    }
    expected = bi.Model(**{**arguments, "measurement_error": errors})
    assert bi.Model(**arguments).plan == expected.plan
    assert len(expected.plan.measurement_models) == 2


def test_an_outcome_may_vary_less_than_its_error_by_chance(rng):
    noise = rng.normal(size=20)
    errors = {"y": bi.MeasurementError(sd=1)}
    data = pd.DataFrame({"y": 0.85 * noise / noise.std()})
    assert bi.Model("y ~ 1", data, conditionals="linear", measurement_error=errors).plan.outcomes
    with pytest.raises(bi.DataError, match="too large"):
        bi.Model("y ~ 1", data / 3, conditionals="linear", measurement_error=errors)


def test_the_memory_estimate_counts_true_values(rng, monkeypatch):
    cell_counts = []
    monkeypatch.setattr(run, "require_memory", lambda count, *_: cell_counts.append(count))
    data = pd.DataFrame(rng.normal(size=(50, 2)), columns=["y", "x"])
    errors = {"x": bi.MeasurementError(sd=0.3)}
    plan = bi.Model("y ~ x", data, conditionals="linear", measurement_error=errors).plan
    for count in (200, 201):
        settings = SimpleNamespace(device="cpu", chains=1, draws=300, min_stored_draws=count)
        run.check_resources(plan, settings)
    assert cell_counts[1] - cell_counts[0] == 3 * len(data)
