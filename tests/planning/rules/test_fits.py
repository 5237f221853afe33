"""Fits under rules: their completed data, their estimates and their other results."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import Estimate, assert_agree, assert_recovers
from scipy import special

import bayesimp as bi
from bayesimp.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")

HOURS = {"hours": bi.Applicable({"employed": "yes"}, otherwise=0)}
APPLICABLE = HOURS | {
    "employed": bi.Applicable("age > 17", otherwise="child"),
    "overtime": bi.Applicable("hours >= 35 and age < 60"),
}
DERIVED = {
    "bmi": "weight / (height / 100)**2",
    "obese": "bmi >= 27",
    "band": "cut(total, [4, 8], labels=['low', 'mid', 'high'])",
    "total": "a + b + c",
}


def simulate_survey(rng, row_count, missing_rate, marks_skips):
    age = rng.integers(8, 70, row_count)
    employed = np.where(age > 17, rng.choice(["yes", "no"], row_count, p=[0.7, 0.3]), "child")
    hours = np.where(employed == "yes", rng.normal(38, 7, row_count).round(), 0)
    frame = pd.DataFrame({"age": age * 1.0, "employed": employed, "hours": hours})
    frame["overtime"] = pd.Series(rng.choice(["no", "yes"], row_count)).where(
        (hours >= 35) & (age < 60)
    )
    frame["height"] = rng.normal(170, 9, row_count).round()
    frame["weight"] = rng.normal(75, 10, row_count).round(1)
    frame[["a", "b", "c"]] = rng.integers(5, size=(row_count, 3))
    frame["bmi"] = frame.weight / (frame.height / 100) ** 2
    frame["obese"] = (frame.bmi >= 27) * 1.0
    frame["total"] = frame.a + frame.b + frame.c
    y = rng.normal(0.03 * hours + 0.1 * frame.bmi + 0.1 * frame.total)
    if not marks_skips:
        frame = frame.replace({"hours": {0: np.nan}, "employed": {"child": np.nan}})
    return frame.mask(rng.random(frame.shape) < missing_rate).assign(y=y)


def assert_obeys_rules(frame, data):
    assert frame.drop(columns="overtime").notna().all(axis=None)
    for name in data:
        observed = data[name].dropna()
        assert frame.loc[observed.index, name].tolist() == observed.tolist()
    assert ((frame.employed == "child") == (frame.age <= 17)).all()
    assert (frame.hours[frame.employed != "yes"] == 0).all()
    assert (frame.overtime.notna() == ((frame.hours >= 35) & (frame.age < 60))).all()
    np.testing.assert_allclose(frame.bmi, frame.weight / (frame.height / 100) ** 2, rtol=1e-5)
    np.testing.assert_allclose(frame.total, frame.a + frame.b + frame.c, atol=1e-9)
    assert (frame.obese == (frame.bmi >= 27)).all()
    bands = pd.cut(frame.total, [-99, 4, 8, 99], right=False, labels=["low", "mid", "high"])
    assert frame.band.tolist() == bands.tolist()


def fit_survey(formula, data, **options):
    model = bi.Model(formula, data, applicable=APPLICABLE, derived=DERIVED, **options)
    return model.fit(seed=1, chains=1, draws=10, tune=10, progress=False)


@settings(max_examples=3)
@given(
    seed=st.integers(0, 2**16),
    missing_rate=st.floats(0.1, 0.4),
    marks_skips=st.booleans(),
    formula=st.sampled_from(["y ~ hours + bmi + band", "total ~ y + obese", None]),
)
@pytest.mark.slow
def test_no_completed_data_set_breaks_a_rule(seed, missing_rate, marks_skips, formula):
    data = simulate_survey(np.random.default_rng(seed), 90, missing_rate, marks_skips)
    for frame in fit_survey(formula, data, conditionals="linear").imputations(10):
        assert_obeys_rules(frame, data)


@pytest.mark.slow
def test_rounded_imputations_obey_the_rules_with_default_settings(rng):
    data = simulate_survey(rng, 80, 0.25, marks_skips=False)
    for frame in fit_survey("y ~ hours + bmi + total", data).imputations(10):
        assert_obeys_rules(frame, data)
        assert frame[["a", "b", "c"]].isin(range(5)).all(axis=None)


@pytest.fixture(scope="module")
def survey():
    data = simulate_survey(np.random.default_rng(1), 90, 0.25, marks_skips=False)
    return data, fit_survey("y ~ hours + bmi + total", data, conditionals="linear")


def test_a_saved_fit_obeys_the_rules(survey, tmp_path):
    data, fit = survey
    fit.save(tmp_path / "fit.nc")
    frames = bi.load(tmp_path / "fit.nc").imputations(3)
    for actual, expected in zip(frames, fit.imputations(3), strict=True):
        assert_obeys_rules(actual, data)
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
def test_new_rows_obey_the_rules(survey, rng):
    rows = simulate_survey(rng, 12, 0.3, marks_skips=False)
    for frame in survey[1].impute(rows, 3):
        assert_obeys_rules(frame, rows)


def test_effects_follow_the_rules(survey):
    fit = survey[1]
    slopes = fit.summary()["mean"]
    effects = fit.effects(["hours", "bmi", "a"])["mean"]
    np.testing.assert_allclose(effects, slopes[["hours", "bmi", "total"]], rtol=1e-5)


def test_a_derived_column_takes_no_delta(survey):
    with pytest.raises(bi.ModelError, match="'bmi' is derived"):
        survey[1].sensitivity({"bmi": 1})


def simulate_hours(rng, row_count):
    """The filter and the follow-up are missing independently, the latter depending on y."""
    z = rng.normal(size=row_count)
    is_employed = rng.random(row_count) < special.expit(0.4 + z)
    hours = rng.normal(30 + 5 * z, 8) * is_employed
    y = rng.normal(1 + 0.5 * z - is_employed + 0.08 * hours)
    frame = pd.DataFrame({"y": y, "z": z, "employed": np.where(is_employed, "yes", "no")})
    frame["hours"] = np.where(is_employed, hours, np.nan)
    is_missing = rng.random(row_count) < special.expit(y - 3)
    frame["hours"] = frame.hours.mask(is_missing)
    frame["employed"] = frame.employed.mask(rng.random(row_count) < 0.35)
    return frame, is_employed


@pytest.fixture(scope="module")
def hours_fit():
    data, is_employed = simulate_hours(np.random.default_rng(2), 600)
    formula = "y ~ z + employed + hours"
    fit = fit_quickly(formula, data, 100, applicable=HOURS, conditionals="linear")
    return data, is_employed, fit


def test_coefficients_and_the_filter_are_recovered(hours_fit):
    _, is_employed, fit = hours_fit
    truth = {"z": 0.5, "employed[yes]": -1, "hours": 0.08}
    assert_recovers(fit, truth, [0.09, 0.45, 0.014])
    shares = [(frame.employed == "yes").mean() for frame in fit.imputations(100)]
    assert_agree(Estimate(np.mean(shares), np.std(shares)), is_employed.mean())


def test_a_shifted_filter_switches_its_follow_up(hours_fit):
    data, _, fit = hours_fit
    is_open = data.employed.isna() & data.hours.isna()
    for delta, expected in ((-40, "no"), (40, "yes")):
        frame = fit.sensitivity({"employed": delta}).imputations(1)[0]
        assert ((frame.hours == 0) == (frame.employed == "no")).all()
        assert (frame.employed[is_open] == expected).all()
        assert (frame.employed[data.hours.notna()] == "yes").all()


def test_complete_cases_include_the_skipped_rows(hours_fit):
    data, _, fit = hours_fit
    expected = (data.hours.notna() | (data.employed == "no")).sum()
    assert f"{expected} of its 600 rows" in str(fit.complete_cases(ess=50))


def test_a_follow_up_outcome_is_analysed_where_it_applies(rng):
    data = simulate_hours(rng, 300)[0].drop(columns="y")
    applicable = {"hours": bi.Applicable({"employed": "yes"})}
    fit = fit_quickly("hours ~ 1", data, 100, applicable=applicable, conditionals="linear")
    shifted = fit.sensitivity({"hours": 100})
    means = np.array([frame.hours.mean() for frame in shifted.imputations(200)])
    for row in (shifted.summary().loc["Intercept"], shifted.marginal("hours").loc["mean"]):
        error = row["sd"] / np.sqrt(row["ess_bulk"])
        assert_agree(Estimate(row["mean"], error), Estimate(means.mean(), means.std() / 10))
    predicted = fit.predict(pd.DataFrame({"employed": ["yes", "no", None]}))["mean"]
    assert predicted.isna().tolist() == [False, True, False]


@pytest.mark.slow
def test_coefficients_are_recovered_with_default_settings(rng):
    data, _ = simulate_hours(rng, 800)
    fit = fit_quickly("y ~ z + employed + hours", data, 150, applicable=HOURS)
    assert_recovers(fit, {"z": 0.5, "employed[yes]": -1, "hours": 0.08}, [0.08, 0.4, 0.012])


@pytest.mark.slow
def test_a_derived_outcome_is_recovered_from_its_parts(rng):
    data = pd.DataFrame({"x": rng.normal(size=400), "g": rng.integers(2, size=400)})
    data["a"] = rng.normal(data.x * data.g)
    data["b"] = rng.normal(data.a + data.x)
    data["b"] = data.b.mask(rng.random(400) < special.expit(data.a))
    data["a"] = data.a.mask(data.b.notna() & (rng.random(400) < 0.3))
    fit = fit_quickly("total ~ x * g", data, 150, derived={"total": "a + b"}, conditionals="linear")
    assert_recovers(fit, {"x": 1, "x:g": 2}, [0.3, 0.45])


@pytest.mark.slow
def test_pymc_has_the_completed_columns_and_the_constraints(rng):
    data = pd.DataFrame({"status": np.resize(["a", "b", "c"], 30), "y": rng.normal(size=30)})
    data["hours"] = (data.y + rng.normal(size=30)).where(data.status != "c")
    data.loc[0, "status"] = None
    options = {
        "applicable": {"hours": bi.Applicable({"status": ["a", "b"]}, otherwise=0)},
        "derived": {"days": "hours / 8"},
    }
    model = bi.Model("y ~ days", data, conditionals="linear", **options).pymc
    assert {"hours_completed", "days_completed"} <= set(model.named_vars)
    logp = model.compile_logp([model["hours_rule"]], mode="FAST_COMPILE")
    points = [model.initial_point() | {"status_unobserved": np.array([k])} for k in range(3)]
    assert [logp(point) == 0 for point in points] == [True, True, False]


@pytest.mark.slow
def test_pymc_is_refused_where_a_total_ties_missing_parts(survey):
    model = bi.Model("y ~ total", survey[0], derived={"total": "a + b + c"}, conditionals="linear")
    with pytest.raises(bi.ModelError, match="the observed 'total' restricts"):
        model.build_pymc()


def test_a_model_file_declares_rules(survey, tmp_path, capsys):
    survey[0][["y", "employed", "hours", "a", "b"]].to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "model.toml").write_text(
        'data = "data.csv"\nformula = "y ~ hours + total"\nconditionals = "linear"\n'
        '[applicable.hours]\nwhen = {employed = "yes"}\notherwise = 0\n'
        '[derived]\ntotal = "a + b"\n'
    )
    flags = [
        "--applicable",
        "hours.when=employed != 'no'",
        "hours.otherwise=0",
        "--derived",
        "total=a - b",
    ]
    assert main(["fit", str(tmp_path / "model.toml"), "--dry-run"]) == 0
    assert "hours applies where employed is yes, and is otherwise 0" in capsys.readouterr().out
    assert main(["fit", str(tmp_path / "model.toml"), "--dry-run", *flags]) == 0
    printed = capsys.readouterr().out
    assert "employed != 'no', and is otherwise 0" in printed
    assert "total is computed as a - b" in printed
