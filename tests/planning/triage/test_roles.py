import json

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi
from bayesimp.cli import main

ROW_COUNT = 60
NUMBERS = np.arange(ROW_COUNT)
DATES = pd.date_range("2020-01-01", periods=ROW_COUNT)
EXCLUDED_COLUMNS = {
    "country": ("constant", "NL"),
    "version": ("constant", 3),
    "visit_date": ("date", DATES),
    "seen": ("date", DATES.strftime("%d/%m/%Y")[NUMBERS % 4]),
    "duration": ("date", pd.to_timedelta(NUMBERS, "min")),
    "label": ("identifier", [f"P{number}" for number in NUMBERS]),
    "species": ("identifier", pd.Categorical([f"animal {number}" for number in NUMBERS])),
    "padded": ("identifier", [f"{number:04}" for number in NUMBERS]),
    "counter": ("identifier", NUMBERS),
    "PatientID": ("identifier", 7919 * NUMBERS**2),
    "record_no": ("identifier, repeated in 1 row", np.maximum(NUMBERS, 1)),
    "answer": ("free text", [f"it took me {number} tries" for number in NUMBERS]),
}


@pytest.fixture
def data(rng):
    z = rng.normal(size=ROW_COUNT)
    x = np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(z))
    return pd.DataFrame({"z": z, "x": x})


@pytest.fixture
def long_data(rng):
    score = np.repeat(rng.normal(50, 10, 40), 5) + rng.normal(0, 2, 200)
    return pd.DataFrame(
        {
            "subject_id": np.repeat(np.arange(40), 5),
            "week": np.tile(np.arange(5), 40),
            "score": np.where(rng.random(200) < 0.2, np.nan, score),
        }
    )


def build_plan(formula, data, **options):
    return bi.Model(formula, data, conditionals="linear", **options).plan


def get_reasons(plan):
    return {each.column: each.reason for each in plan.pass_through}


@pytest.mark.parametrize("formula", [None, "x ~ ."])
def test_columns_that_are_no_variables_pass_through(data, formula):
    table = data.assign(**{name: values for name, (_, values) in EXCLUDED_COLUMNS.items()})
    with pytest.warns(bi.Notice, match="counter seems to be an identifier"):
        model = bi.Model(formula, table, conditionals="linear")
    assert get_reasons(model.plan) == {name: kind for name, (kind, _) in EXCLUDED_COLUMNS.items()}
    assert model.plan.names == build_plan(formula, data).parameter_names
    for name in EXCLUDED_COLUMNS:
        assert name in str(model)
        assert name in model._repr_html_()


def test_completed_and_saved_data_keep_pass_through_columns(data, tmp_path):
    table = data.assign(consent=np.where(NUMBERS < 50, "yes", None), blank=np.nan, seen=DATES)
    with pytest.warns(bi.Notice, match=r"consent \(constant; 10 stay missing\), blank \(empty"):
        fit = fit_quickly(None, table, ess=100)
    (completed,) = fit.imputations(1)
    assert completed["x"].notna().all()
    pd.testing.assert_frame_equal(completed.drop(columns="x"), table.drop(columns="x"))
    fit.save(tmp_path / "fit.nc", keep_columns=["seen"])
    assert "consent" in str(fit)
    assert "not modelled: seen (date)." in str(bi.load(tmp_path / "fit.nc"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", 1950 + NUMBERS),
        ("income", 100_003 + 173 * NUMBERS**2),
        ("subject", np.array(["art", "maths", "music"])[NUMBERS % 3]),
        ("visit_id", NUMBERS % 6),
        ("site", [f"site {number % 12}" for number in NUMBERS]),
        ("age", 20 + NUMBERS // 4),
    ],
)
def test_variables_that_resemble_ids_are_modelled(data, name, values):
    plan = build_plan(None, data.assign(**{name: values}))
    assert name in plan.conditionals[0].parents
    assert not plan.groups


def test_roles_override_each_judgement(data, long_data):
    table = data.assign(counter=NUMBERS, noise=np.sin(NUMBERS))
    plan = build_plan(None, table, roles={"counter": "variable", "noise": "pass_through"})
    assert plan.conditionals[0].parents == {"z", "counter"}
    assert not build_plan(None, long_data, roles={"subject_id": "pass_through"}).groups
    assert build_plan(None, long_data, roles={"week": "cluster"}).groups == (("week", 5),)


def test_a_pass_through_column_is_not_auxiliary(data, rng):
    data["proxy"] = data["x"].fillna(0) + rng.normal(0, 0.3, ROW_COUNT)
    assert bi.Model("x ~ z", data).plan.automatic_auxiliaries == ("proxy",)
    assert not bi.Model("x ~ z", data, roles={"proxy": "pass_through"}).plan.automatic_auxiliaries


@pytest.mark.parametrize(
    ("formula", "roles", "message"),
    [
        (None, {"zz": "cluster"}, "In roles: There is no column 'zz'"),
        (None, {"z": "id"}, "pass_through"),
        ("x ~ z", {"z": "pass_through"}, "names it"),
        ("x ~ 1", {"z": "cluster"}, r"Add \(1 \| z\) to the formula"),
        (None, dict.fromkeys("xz", "pass_through"), "No column can be modelled"),
    ],
)
def test_invalid_roles_are_refused(data, formula, roles, message):
    with pytest.raises(bi.Error, match=message):
        build_plan(formula, data, roles=roles)


def test_a_text_id_in_a_formula_is_refused(data):
    data["id"] = [f"P{number}" for number in NUMBERS]
    with pytest.raises(bi.DataError, match="'id' is an identifier or free text"):
        build_plan("x ~ z + id", data)
    assert build_plan("x ~ . - id", data).outcomes[0].parents == {"z"}


@pytest.mark.parametrize("name", ["subject_id", "nr"])
@pytest.mark.parametrize("formula", [None, "score ~ ."])
def test_a_repeated_id_defines_clusters(long_data, formula, name):
    plan = build_plan(formula, long_data.rename(columns={"subject_id": name}))
    assert plan.groups == ((name, 40),)
    (conditional,) = plan.conditionals
    assert conditional.parents == {"week"}
    assert [effects.group for effects in conditional.effects] == [name]


def test_a_text_code_with_a_cluster_level_column_defines_clusters(long_data, rng):
    long_data["code"] = "S" + long_data.pop("subject_id").astype(str)
    long_data["height"] = np.repeat(rng.normal(size=40), 5)
    assert build_plan(None, long_data).groups == (("code", 40),)


def test_a_second_id_of_the_same_clusters_passes_through(long_data):
    long_data["patient"] = "P" + long_data["subject_id"].astype(str)
    plan = build_plan(None, long_data)
    assert plan.groups == (("subject_id", 40),)
    assert list(get_reasons(plan)) == ["patient"]


def test_an_incomplete_repeated_id_is_refused_with_the_remedy(long_data):
    long_data["subject_id"] = long_data["subject_id"].mask(long_data.index == 7)
    with pytest.raises(bi.DataError, match=r"row 7.*roles=\{'subject_id': 'pass_through'\}"):
        build_plan(None, long_data)


def test_detected_clusters_inform_the_imputations(long_data):
    fit = fit_quickly(None, long_data, ess=100)
    imputed = np.mean([frame["score"] for frame in fit.imputations(40)], axis=0)
    subject_means = long_data.groupby("subject_id")["score"].transform("mean")
    errors = (imputed - subject_means)[long_data["score"].isna()]
    assert np.sqrt(np.mean(errors**2)) < 2  # the SD between subjects is 10


def test_an_error_names_the_detected_clusters_that_cause_it(long_data, rng):
    long_data["height"] = np.repeat(rng.normal(size=40), 5)
    with pytest.raises(bi.ModelError, match="takes rows as independent"):
        build_plan("height ~ .", long_data)


def test_roles_come_from_flags_and_model_files(long_data, tmp_path, capsys):
    long_data.assign(study="pilot").to_csv(tmp_path / "long.csv", index=False)
    (tmp_path / "model.toml").write_text('data = "long.csv"\nroles.subject_id = "pass_through"\n')
    flags = ["--conditionals", "linear", "--roles", "week=cluster", "--json"]
    assert main(["fit", "--dry-run", str(tmp_path / "model.toml"), *flags]) == 0
    result = json.loads(capsys.readouterr().out)["model"]
    assert result["groups"] == {"week": 5}
    assert [each["column"] for each in result["pass_through"]] == ["subject_id", "study"]


def test_a_number_that_is_taken_for_an_id_by_its_layout_gets_a_notice(rng):
    years = np.repeat(np.arange(20), 6)
    data = pd.DataFrame({"education": years, "y": rng.normal(5 * rng.normal(size=20)[years])})
    data["x"] = rng.normal(size=120)
    with pytest.warns(bi.Notice, match=r"roles=\{'education': 'variable'\}"):
        bi.Model("y ~ .", data, conditionals="linear")


def test_a_grid_that_is_taken_for_an_identifier_gets_a_notice(rng):
    data = pd.DataFrame({"pressure": np.arange(30), "z": rng.normal(size=30)})
    with pytest.warns(bi.Notice, match=r"roles=\{'pressure': 'variable'\}"):
        bi.Model("y ~ .", data.assign(y=rng.normal(data.pressure)), conditionals="linear")


def test_a_mostly_missing_cluster_level_column_is_imputed_from_observed_means(rng):
    subject = np.repeat(np.arange(120), 4)
    trait = rng.normal(size=120)
    score = trait[subject] + 0.3 * rng.normal(size=480)
    is_recorded = np.arange(120) % 3 == 0
    table = pd.DataFrame(
        {
            "id": subject,
            "trait": np.where(is_recorded, trait, np.nan)[subject],
            "score": np.where(rng.random(480) < 0.1, np.nan, score),
        }
    )
    model = bi.Model(None, table, family={"trait": "gaussian", "score": "gaussian"})
    assert [each.column for each in model.plan.conditionals] == ["score", "trait"]
    fit = model.fit(seed=1, ess=100, progress=False)
    for frames in (fit.imputations(10), fit.impute(table.assign(id=subject + 1000), m=10)):
        imputed = np.mean([frame["trait"][::4] for frame in frames], axis=0)
        # Given its scores, the trait has an SD of about 0.16.
        assert np.std((imputed - trait)[~is_recorded]) < 0.25
