import warnings

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from examples import fit_quickly

import bayesimp as bi
from bayesimp.data.not_applicable import is_not_applicable_label

ROW_COUNT = 200
LABEL = "Not applicable"


@pytest.fixture
def survey(rng):
    """`hours` is empty for the unemployed, and missing in a fifth of the other rows."""
    age = rng.normal(40, 10, ROW_COUNT)
    is_employed = rng.random(ROW_COUNT) < 0.6
    is_answered = is_employed & (rng.random(ROW_COUNT) < 0.8)
    return pd.DataFrame(
        {
            "y": rng.normal(age / 10 + is_employed),
            "age": age,
            "employed": np.where(is_employed, "yes", "no"),
            "hours": np.where(is_answered, rng.normal(35, 5, ROW_COUNT), np.nan),
        }
    )


@pytest.fixture
def labelled(survey, rng):
    job = pd.Series(rng.choice(["manual", "office", "sales"], ROW_COUNT)).where(survey.hours > 0)
    return survey.drop(columns="hours").assign(job=job.mask(survey.employed == "no", LABEL))


def build_model(formula, data, **options):
    """The model, and the text of its notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = bi.Model(formula, data, **{"conditionals": "linear"} | options)
    return model, " ".join(str(each.message) for each in caught if each.category is bi.Notice)


def get_rules(model):
    return {name: rule.description for name, rule in model._table.rules.items()}


def impute_quickly(model):
    return model.fit(seed=1, draws=20, tune=20, chains=1, progress=False).imputations(5)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("not applicable", True),
        ("N/A - skipped", True),
        ("Legitimate skip", True),
        ("-1. Inapplicable", True),
        ("Item not applicable", True),
        ("Not applicable (no job)", True),
        ("NIU (not in universe)", True),
        ("NA", False),
        ("skipped", False),
        ("not asked", False),
        ("Don't know", False),
        ("Not applicable, or refused", False),
        ("inappropriate", False),
        ("applicable", False),
    ],
)
def test_not_applicable_labels_are_recognised(label, expected):
    assert is_not_applicable_label(label) == expected


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_an_evident_skip_is_applied_and_reported(survey):
    model, notices = build_model(None, survey)
    assert "applicable={'hours': bi.Applicable(when={'employed': 'yes'})}" in notices
    assert "hours applies" in str(model)
    for frame in impute_quickly(model):
        assert (frame.hours.isna() == (frame.employed == "no")).all()


def test_a_skipped_predictor_is_refused_with_a_remedy_that_works(survey):
    with pytest.raises(bi.DataError, match="invent answers") as raised:
        build_model("y ~ age + hours", survey)
    assert "bi.Applicable(when={'employed': 'yes'}, otherwise=0)" in str(raised.value)
    applicable = {"hours": bi.Applicable(when={"employed": "yes"}, otherwise=0)}
    assert not build_model("y ~ age + hours", survey, applicable=applicable)[1]


def test_the_role_variable_declares_planned_missingness(survey):
    model, notices = build_model("y ~ age + hours", survey, roles={"hours": "variable"})
    assert not notices
    assert model.plan.conditionals[0].missing_count == survey.hours.isna().sum()


@pytest.mark.parametrize(
    ("name", "labels", "has_notice"),
    [
        ("site", ("north", "south"), False),
        ("in_subsample", ("no", "yes"), False),
        ("completed", (False, True), False),
        ("g", (0, 1), True),
        ("colour", ("red", "blue"), True),
        ("lab_done", ("no", "yes"), True),
        ("treated", ("no", "yes"), True),
        ("ever_attended", ("no", "yes"), True),
    ],
)
def test_other_filters_are_imputed_across_but_not_in_silence(survey, name, labels, has_notice):
    survey[name] = survey.pop("employed").map(dict(zip(("no", "yes"), labels, strict=True)))
    model, notices = build_model("y ~ age + hours", survey)
    assert not get_rules(model)
    assert any(f"where {name} is {labels[0]}" in note for note in model.plan.notes)
    assert bool(notices) == has_notice


@pytest.mark.parametrize("name", ["worked_last_week", "employed_wave1", "job_full_time"])
def test_a_time_in_the_name_of_a_question_is_no_design(survey, name):
    assert list(get_rules(build_model(None, survey.rename(columns={"employed": name}))[0])) == [
        "hours"
    ]


def test_the_outcome_of_dropouts_is_imputed_whatever_their_flag_is_called(survey):
    assert list(get_rules(build_model("hours ~ age", survey)[0])) == ["hours"]
    model, notices = build_model("hours ~ age", survey.rename(columns={"employed": "adherent"}))
    assert model.plan.outcomes[0].missing_count == survey.hours.isna().sum()
    assert "where adherent is no" in notices


def test_an_indicator_of_missingness_is_no_filter(survey):
    data = survey.drop(columns="employed").assign(has_hours=survey.hours.notna())
    model, notices = build_model("y ~ age + hours", data)
    assert model.plan.conditionals[0].missing_count == survey.hours.isna().sum()
    assert "where has_hours is False" in notices


def test_a_skip_with_a_few_answers_is_not_imputed_in_silence(survey):
    is_skipped = survey.employed == "no"
    survey.loc[survey.index[is_skipped][:2], "hours"] = 10
    model, notices = build_model(None, survey)
    assert not get_rules(model)
    assert f"in all but 2 of the {is_skipped.sum()} rows where employed is no" in notices


def test_an_empty_cell_of_two_indicators_is_no_skip(rng):
    data = pd.DataFrame({"sedan": rng.integers(0, 2, ROW_COUNT), "y": rng.normal(size=ROW_COUNT)})
    data["buick"] = (data.sedan * rng.integers(0, 2, ROW_COUNT)).mask(data.index % 10 == 0)
    model, notices = build_model("y ~ sedan + buick", data)
    assert not get_rules(model)
    assert not notices


def test_the_rows_of_one_subject_are_no_pattern(rng):
    subjects = pd.DataFrame({"id": range(30), "age": np.arange(30.0), "x": rng.normal(size=30)})
    subjects.loc[[0, 17, 25], "x"] = np.nan
    data = subjects.loc[subjects.index.repeat(12)].assign(y=rng.normal(size=360))
    assert "where age is 0" in build_model("y ~ age + x", data)[1]
    assert not build_model("y ~ age + x + (1 | id)", data)[1]


def test_collinear_follow_ups_are_refused_with_a_remedy_that_works(labelled, rng):
    shift = pd.Series(rng.choice(["day", "night"], ROW_COUNT)).mask(labelled.index % 7 == 0)
    data = labelled.assign(shift=shift.mask(labelled.employed == "no", LABEL))
    with pytest.raises(bi.DataError, match="repeats its filter"):
        build_model("y ~ employed + job + shift", data)
    assert set(get_rules(build_model("y ~ job + I(shift == 'night')", data)[0])) == {"job", "shift"}


def test_a_constant_follow_up_keeps_its_value(survey):
    survey.loc[(survey.employed == "no") & (survey.index % 5 > 0), "hours"] = 0
    model, notices = build_model("y ~ age + hours", survey)
    assert "otherwise=0" in notices
    assert "otherwise 0" in get_rules(model)["hours"]
    model, notices = build_model("hours ~ age", survey)
    assert not get_rules(model)
    assert "Imputed values may differ" in notices


def test_an_inferred_rule_does_not_change_the_effect_of_its_filter(survey, tmp_path):
    survey.loc[survey.employed == "no", "hours"] = 0
    survey["y"] += 0.1 * survey.hours.fillna(35)
    with pytest.warns(bi.Notice, match="otherwise=0"):
        fit_quickly("y ~ employed + hours", survey, ess=100).save(tmp_path / "fit.nc")
    fit = bi.load(tmp_path / "fit.nc")
    expected = fit.summary()["mean"][["employed[yes]", "hours"]]
    np.testing.assert_allclose(fit.effects()["mean"], expected, atol=0.05)
    np.testing.assert_allclose(np.diff(fit.means("employed")["mean"][:2]), expected[:1], atol=0.05)
    with pytest.raises(bi.DataError, match="inferred from the fitted rows"):
        fit.predict(pd.DataFrame({"employed": ["no"], "hours": [5.0]}))


def test_chained_filters_are_found(survey, rng):
    survey["union"] = pd.Series(rng.choice(["no", "yes"], ROW_COUNT)).where(survey.hours > 0)
    survey["dues"] = np.where(survey.union == "yes", rng.normal(size=ROW_COUNT), np.nan)
    assert set(get_rules(build_model(None, survey)[0])) == {"hours", "union", "dues"}


def test_random_missingness_raises_no_alarm(rng):
    for _ in range(10):
        data = pd.DataFrame(rng.integers(0, 2, (150, 6))).add_prefix("has_")
        data = data.assign(z=rng.normal(size=150), x=rng.poisson(1, 150))
        for name in ("has_0", "has_1", "x"):
            odds = np.exp(2 * data.z + data.has_5 - 1)
            data[name] = data[name].mask(rng.random(150) < odds / (1 + odds))
        assert bi.explore(data).skip_patterns.empty


@pytest.mark.parametrize("name", ["airquality", "pbc", "beat_the_blues", "beat_the_blues_long"])
def test_dropout_and_unrandomised_patients_raise_no_alarm(name):
    assert bi.explore(getattr(bi.datasets, name)()).skip_patterns.empty


def test_explore_suggests_text_that_declares_the_pattern(survey, rng):
    survey["pension"] = np.where(survey.age.round() >= 35, rng.normal(size=ROW_COUNT), np.nan)
    survey["age"] = survey.age.round()
    exploration = bi.explore(survey)
    assert exploration.skip_patterns.verdict.to_dict() == {"hours": "skip", "pension": "unclear"}
    text = "applicable={'pension': bi.Applicable(when='age >= 35')}"
    assert exploration.skip_patterns.loc["pension", "applicable"] == text
    assert text in str(exploration)


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
@pytest.mark.parametrize("has_filter", [True, False])
@pytest.mark.parametrize("formula", [None, "y ~ age + job"])
def test_a_label_is_neither_replaced_nor_imputed(labelled, formula, has_filter):
    data = labelled if has_filter else labelled.drop(columns="employed")
    model, notices = build_model(formula, data)
    assert f"marked {LABEL!r}" in notices
    for frame in impute_quickly(model):
        assert frame.job.notna().all()
        assert ((frame.job == LABEL) == (labelled.employed == "no")).all()


def test_a_label_among_numbers_is_not_imputed(survey, tmp_path):
    survey["hours"] = (
        survey.hours.round(1).astype(object).mask(survey.pop("employed") == "no", LABEL)
    )
    survey.to_csv(tmp_path / "survey.csv", index=False)
    data = bi.read(tmp_path / "survey.csv")
    with pytest.warns(bi.Notice, match="marked"):
        fit = fit_quickly(None, data, ess=100)
    fit.save(tmp_path / "fit.nc")
    for (frame,) in (bi.load(tmp_path / "fit.nc").imputations(1), fit.impute(data, m=1)):
        assert (frame.hours.isna().to_numpy() == (survey.hours == LABEL)).all()


def test_a_skipped_column_is_no_automatic_auxiliary(survey):
    survey["y"] = (survey.y + survey.hours.fillna(35)).mask(survey.index % 3 == 0)
    plan = build_model("y ~ age", survey, conditionals="auto")[0].plan
    assert "hours" not in plan.automatic_auxiliaries
    assert any("hours (it does not apply" in note for note in plan.notes)


@pytest.fixture(params=["dta", "sav"])
def coded_file(request, survey, tmp_path):
    """One code of `hours` means not applicable, and another a refusal."""
    skipped, refused = ("a", "b") if request.param == "dta" else (-1.0, -9.0)
    hours = survey.hours.astype(object).fillna(refused).mask(survey.employed == "no", skipped)
    frame = survey[["y", "age"]].assign(hours=hours.infer_objects())
    path = tmp_path / f"survey.{request.param}"
    labels = {"hours": {skipped: "legitimate skip", refused: "refused"}}
    option = "missing_user_values" if request.param == "dta" else "missing_ranges"
    write_file = getattr(pyreadstat, f"write_{request.param}")
    write_file(frame, path, variable_value_labels=labels, **{option: {"hours": [skipped, refused]}})
    return path


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame,
        lambda frame: frame.sort_values("y")[20:],
        lambda frame: frame.reset_index(drop=True),
        lambda frame: frame.rename(columns={"hours": "time_at_work"}),
    ],
)
def test_a_file_keeps_skips_apart_from_refusals(coded_file, survey, transform):
    data = bi.read(coded_file)
    assert data.hours.dtype == float
    is_refused = (survey.hours.isna() & (survey.employed == "yes")).to_numpy()
    data = transform(data.assign(is_refused=is_refused))
    model, notices = build_model(None, data, roles={"is_refused": "pass_through"})
    assert "marked 'legitimate skip'" in notices
    assert model.plan.conditionals[0].missing_count == data.is_refused.sum()


def test_marks_that_cannot_be_located_are_refused(coded_file):
    data = bi.read(coded_file).sort_values("y").reset_index(drop=True)
    with pytest.raises(bi.DataError, match="lost the index"):
        build_model(None, data)


def test_an_unused_label_is_no_possible_value(labelled):
    data = labelled[labelled.employed == "yes"].drop(columns="employed")
    data["job"] = pd.Categorical(data.job, ["manual", "office", "sales", LABEL], ordered=True)
    assert LABEL not in build_model(None, data)[0].plan.responses["job"].labels


def test_a_column_with_one_answer_beside_its_marks_passes_through(labelled):
    data = labelled.assign(job=labelled.job.replace(["office", "sales"], "manual"))
    assert [each.column for each in build_model(None, data)[0].plan.pass_through] == ["job"]
