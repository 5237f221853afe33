"""Other exits from follow-up inform the missing covariates of a survival model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi

SLOPE = 0.7
FORMULA = "Surv(time, cause == 1) ~ x + z"
COMPETING = "Surv(time, cause == 2)"


def simulate_exits(rows=400, competing_slope=1.5, dropout_slope=None, seed=1):
    """Cause 0 is censoring at time 8, or dropout. `x` is missing most often after cause 2."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rows)
    x = 0.7 * z + 0.7 * rng.normal(size=rows)
    dropout = (
        np.inf if dropout_slope is None else rng.exponential(8 / np.exp(dropout_slope * x + z))
    )
    times = [
        np.minimum(dropout, np.full(rows, 8.0)),
        rng.exponential(5 / np.exp(SLOPE * x)),
        rng.exponential(5 / np.exp(competing_slope * x)),
    ]
    cause = np.argmin(times, axis=0)
    data = pd.DataFrame({"time": np.min(times, axis=0), "cause": cause, "x": x, "z": z})
    data["x"] = data.x.mask(rng.random(rows) < np.where(cause == 2, 0.7, 0.2))
    data["g"] = rng.choice(["a", "b"], rows)
    data["site"] = rng.integers(15, size=rows)
    data["entry"] = data.time * rng.uniform(0, 0.3, rows)
    data["marker"] = rng.normal(3.0 * (cause == 2))
    return data


def get_competing_names(formula, data, **options):
    lines = str(bi.Model(formula, data, **{"auxiliary": [], **options})).split("\n\n")
    section = next((text for text in lines if text.startswith("Other exits")), "")
    return [line.split(" ~ ")[0].strip() for line in section.splitlines() if "  Surv(" in line[:9]]


@cache
def fit_with_marker():
    return fit_quickly(FORMULA, simulate_exits(), ess=200, auxiliary=["marker"])


def test_missingness_may_depend_on_the_competing_event():
    data = simulate_exits(3000)
    summary = fit_quickly(FORMULA, data[["time", "cause", "x", "z"]], ess=200).summary()
    assert summary.index.tolist() == ["x", "z"]
    assert (abs(summary["mean"] - [SLOPE, 0]) < 3 * summary.sd).all()


@pytest.mark.parametrize(
    ("status", "simulation", "expected"),
    [
        ("cause == 1", {}, [COMPETING]),
        ("cause == 1", {"competing_slope": 0}, [COMPETING]),
        ("cause == 1", {"dropout_slope": 0}, [COMPETING]),
        ("cause == 1", {"dropout_slope": -2}, ["Surv(time, cause == 0)", COMPETING]),
        ("cause != 0", {"dropout_slope": 0}, []),
        ("cause != 0", {"dropout_slope": -2}, ["Surv(time, cause == 0)"]),
        ("(cause == 1) + (cause == 2)", {}, []),
        ("(cause == 1) * (time < 9)", {}, ["Surv(time, (1 - ((cause == 1) * (time < 9))))"]),
    ],
)
def test_which_exits_get_a_hazard(status, simulation, expected):
    data = simulate_exits(1500, **simulation)
    assert get_competing_names(f"Surv(time, {status}) ~ x + z", data) == expected


def test_no_hazard_is_added_to_linear_conditionals_or_complete_covariates():
    assert get_competing_names(FORMULA, simulate_exits(), conditionals="linear") == []
    assert get_competing_names("Surv(time, cause == 1) ~ z", simulate_exits()) == []


@pytest.mark.slow
def test_independent_censoring_rarely_gets_a_hazard():
    samples = [simulate_exits(dropout_slope=0, seed=seed) for seed in range(20)]
    assert sum(len(get_competing_names("Surv(time, cause > 0) ~ x + z", d)) for d in samples) <= 2


@pytest.mark.parametrize(
    ("labels", "status", "expected"),
    [
        (["alive", "relapse", 'a "death"'], "cause == 'relapse'", "cause == 'a \"death\"'"),
        ([False, True, False], "cause", 'cause == "False"'),
        ([0, 1, 0], "cause", "cause == 0"),
        ([-1, 1, -2.5], "cause > 0", "cause == -2.5"),
    ],
)
def test_statuses_of_any_type(labels, status, expected):
    data = simulate_exits(1500)
    data["cause"] = np.array(labels)[data.cause]
    assert get_competing_names(f"Surv(time, {status}) ~ x + z", data) == [f"Surv(time, {expected})"]


def test_rare_causes_share_a_hazard():
    data = simulate_exits()
    data["cause"] = data.cause.mask(data.cause == 2, 2 + np.arange(len(data)) % 100)
    assert get_competing_names(FORMULA, data) == ["Surv(time, (1 - (cause == 1)) * (cause != 0))"]


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("Surv(entry, time, cause == 1) ~ x * z + strata(g) + (1 | site)", "cox"),
        ("Surv(time * 365, cause == 1) ~ 0 + g + x + offset(z) + strata(g)", "weibull"),
    ],
)
def test_other_structures(formula, family):
    data = simulate_exits(300)
    assert len(get_competing_names(formula, data, family=family)) == 1
    fit = fit_quickly(formula, data, ess=100, family=family, auxiliary=[])
    assert not fit.summary().index.str.contains("Surv").any()
    rows = {"x": [np.nan, 0], "z": 0, "g": "a", "site": 0}
    assert fit.predict(rows, times=1)["mean"].between(0, 1).all()


def test_curves_are_not_called_risks():
    fit = fit_with_marker()
    row = {"x": 0, "z": 0}
    assert fit.effects("x", times=2).index.names == ["term", "net probability by"]
    assert "risk" not in fit.effects("x", kind="ratio", times=2).to_string()
    assert "net survival" in fit.survival(row, 2).columns.name
    assert "net survival" in fit.predict(row, times=2).columns.name
    assert "net survival" in fit.plot_survival(row).get_ylabel()


@pytest.mark.slow
def test_missingness_may_depend_on_the_cause_of_a_composite_event(tmp_path):
    data = simulate_exits()
    fit = fit_quickly("Surv(time, cause != 0) ~ x + z", data, ess=100, auxiliary=["marker"])
    assert fit.summary().index.tolist() == ["x", "z"]
    completed = fit.imputations(20)
    assert list(completed[0].columns) == list(data.columns)
    imputed = pd.concat(completed)[np.tile(data.x.isna() & (data.cause > 0), 20)]
    contrasts = (imputed.x - 0.7 * imputed.z).groupby(imputed.cause).mean()
    assert contrasts[2] > contrasts[1] + 0.2
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    rows = {"x": [0, np.nan], "z": 0, "marker": [0, np.nan]}
    assert loaded.predict(rows, times=1)["mean"].between(0.5, 0.9).all()
    assert len(loaded.check()) == 4


def test_a_composite_event_has_a_risk():
    fit = fit_quickly("Surv(time, cause != 0) ~ z", simulate_exits(), ess=100, family="weibull")
    assert fit.effects("z", times=2).index.names == ["term", "risk by"]


def test_predictions_given_an_auxiliary_variable_average_to_the_curve():
    """The marker is high after cause 2, and its mean is the only thing that the cause changes."""
    fit = fit_with_marker()
    rng = np.random.default_rng(1)
    # At x = 0 both hazards are 0.2, so cause 2 comes first, and before time 8, in 48% of rows.
    marker = rng.normal(3.0 * (np.arange(60) < 29), 0.5)
    predicted = fit.predict({"x": 0, "z": 0, "marker": marker}, times=3)["mean"].to_numpy()
    assert predicted[:29].mean() > predicted[29:].mean() + 0.2
    assert predicted.mean() == pytest.approx(fit.survival({"x": 0, "z": 0}, 3)["mean"][0], abs=0.04)


@pytest.mark.slow
def test_the_cause_of_a_new_row_informs_its_covariate():
    rows = pd.DataFrame({"time": 0.5, "cause": [2, 0, np.nan], "z": 0.0, "marker": [3, 0, 3]})
    means = fit_with_marker().predict(rows, outcome="x")["mean"]
    assert means[0] > means[1] + 0.5
    assert means[1] < means[2] < means[0]


@pytest.mark.slow
def test_results_of_a_saved_fit(tmp_path):
    fit = fit_with_marker()
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    row = {"x": np.nan, "z": 0, "marker": 1}
    pd.testing.assert_frame_equal(loaded.impute(row, m=2)[1], fit.impute(row, m=2)[1])
    row["x"] = 1
    pd.testing.assert_frame_equal(loaded.predict(row, times=2), fit.predict(row, times=2))
    assert loaded.loo().elpd_i.size == 400
    shifted = loaded.sensitivity({"x": bi.Delta(1)}).summary()
    assert shifted.loc["x", "mean"] < fit.summary().loc["x", "mean"]
    loaded.report(tmp_path / "report.html")
    assert "Other exits from follow-up" in (tmp_path / "report.html").read_text("utf-8")
