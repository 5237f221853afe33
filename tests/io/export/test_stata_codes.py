"""An exported Stata file has the codes, labels, types and formats of the file that was read."""

import warnings
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pandas.io.stata import StataWriterUTF8

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesimp.Notice", "ignore::bayesimp.ConvergenceWarning"
)

ROW_COUNT = 60
VALUE_LABELS = {
    "female": {0: "male", 1: "female"},
    "smoke": {-1: "other", 1: "never", 10: "current", 20: "other", 99: "Refused"},
    "rating": {1: "never", 5: "always"},
    "age": {98: "verweigert", 99: "verweigert"},
}


def build_data():
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "y": rng.normal(size=ROW_COUNT),
            "female": np.resize([0, 1, 1, 0, 1, np.nan], ROW_COUNT),
            "smoke": np.resize([10, 1, -1, 20, 7], ROW_COUNT).astype(float),
            "rating": np.resize([1.0, 2, 3, 4, 5], ROW_COUNT),
            "age": np.resize([34.0, 51, 99, 98, 40, 41], ROW_COUNT),
        }
    )


@pytest.fixture
def data(tmp_path):
    pyreadstat.write_dta(build_data(), tmp_path / "in.dta", variable_value_labels=VALUE_LABELS)
    return bi.read(tmp_path / "in.dta")


def fit_model(data, formula="y ~ 1"):
    model = bi.Model(formula, data, conditionals="linear")
    return model.fit(seed=1, chains=1, draws=10, progress=False)


def read_raw(path):
    return pyreadstat.read_dta(path, user_missing=True, disable_datetime_conversion=True)


@pytest.fixture
def export_stata(tmp_path):
    def export_and_read(fit):
        fit = fit_model(fit) if isinstance(fit, pd.DataFrame) else fit
        fit.export(tmp_path / "out.dta", 1, overwrite=True)
        frame, metadata = read_raw(tmp_path / "out.dta")
        copies = [copy.reset_index(drop=True) for _, copy in frame.groupby("_imp")]
        return *copies, metadata

    return export_and_read


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("numeric", [[], list(VALUE_LABELS)])
def test_codes_and_labels_are_kept(tmp_path, export_stata, suffix, numeric):
    expected = build_data()
    path = tmp_path / f"in.{suffix}"
    write = getattr(pyreadstat, f"write_{suffix}")
    write(expected, path, variable_value_labels=VALUE_LABELS, column_labels={"female": "Sex"})
    fit = fit_model(bi.read(path, numeric=numeric), "y ~ female")
    original, completed, metadata = export_stata(fit)
    pd.testing.assert_frame_equal(original[expected.columns].astype(float), expected)
    assert set(completed["female"]) == {0, 1}
    assert metadata.variable_value_labels == VALUE_LABELS
    assert metadata.column_names_to_labels["female"] == "Sex"


def test_types_and_formats_are_kept(tmp_path, export_stata):
    columns = {
        "y": (np.array([0.5, 0.1, 2]), "%12.4f"),
        "case": (pd.array([0, 1, None], "Int8"), "%3.0f"),
        "count": (pd.array([0, 1, None], "Int16"), "%8.0gc"),
        "zip": (pd.array([2100, 1, None], "Int32"), "%05.0f"),
        "dose": (np.array([0.1, np.nan, 3], np.float32), "%-9.2f"),
        "visit": (pd.array([22000, None, -1], "Int16"), "%tdnn/dd/CCYY"),
        "stamp": (np.array([1.9e12 + 1, np.nan, -5]), "%tC"),
        "clock": (np.array([30 * 3600e3, np.nan, -5]), "%tcHH:MM"),
        "week": (np.array([3171, np.nan, -5], np.float32), "%tw"),
        "year": (pd.array([2020, None, 1999], "Int16"), "%ty"),
        "never": (np.full(3, np.nan), "%tm"),
        "name": (["größe", "NA", ""], "%-20s"),
        "note": (["a", "é" * 1500, ""], "%9s"),
    }
    frame = pd.DataFrame({f"v{index}": pair[0] for index, pair in enumerate(columns.values())})
    writer = StataWriterUTF8(tmp_path / "in.dta", frame, write_index=False, convert_strl=["v12"])
    writer.varlist = list(columns)
    writer.fmtlist = [pair[1] for pair in columns.values()]
    writer.typlist[-2] = 20
    writer.write_file()
    expected, expected_metadata = read_raw(tmp_path / "in.dta")
    fit = fit_model(bi.read(tmp_path / "in.dta"))
    with warnings.catch_warnings(action="error"):
        _, completed, metadata = export_stata(fit)
    pd.testing.assert_frame_equal(completed[list(columns)], expected, check_exact=True)
    for key in ("readstat_variable_types", "original_variable_types", "variable_storage_width"):
        assert getattr(metadata, key).items() >= getattr(expected_metadata, key).items()


def test_a_storage_type_is_widened_for_imputed_values(tmp_path, export_stata):
    x = pd.array([*range(-20, 20), None], "Int8")
    frame = pd.DataFrame({"y": np.sin(np.arange(len(x))), "x": x})
    frame.to_stata(tmp_path / "in.dta", write_index=False)
    fit = fit_model(bi.read(tmp_path / "in.dta"), "y ~ x")
    assert export_stata(fit)[1]["x"].tolist() == fit.imputations(1)[0]["x"].tolist()


def test_spss_formats_are_translated(tmp_path, export_stata):
    day = (date(2020, 3, 26) - date(1582, 10, 14)).total_seconds()
    frame = pd.DataFrame(
        {"y": [1.0, 2], "zip": 2100.0, "visit": day, "stay": 108000.0, "dose": 0.5, "sex": "m"}
    ).assign(arm=["0", "1"])
    pyreadstat.write_sav(
        frame,
        tmp_path / "in.sav",
        variable_format={"y": "F6.3", "zip": "N5", "visit": "ADATE10", "stay": "TIME8"},
        variable_value_labels={
            "dose": {0.5: "half", 1: "full"},
            "sex": {"m": "Man"},
            "arm": {"0": "placebo", "1": "drug"},
        },
    )
    with pytest.warns(bi.Notice, match="'stay' are in seconds|labels of 'dose', 'sex' are left"):
        original, _, metadata = export_stata(bi.read(tmp_path / "in.sav"))
    assert original.iloc[0, 2:].tolist() == [1, 2100, 22000, 108000, 0.5, "m", 0]
    formats = [metadata.original_variable_types[name] for name in ("y", "zip", "visit")]
    assert formats == ["%6.3f", "%05.0f", "%tdNN/DD/CCYY"]
    assert metadata.variable_value_labels["arm"] == {0: "placebo", 1: "drug"}


def test_lettered_missing_values_are_kept_unless_imputed(tmp_path, export_stata):
    frame = pd.DataFrame(
        {
            "y": [0.5, "a", 2.5, 1.0, 7.0],
            "answer": [1, "a", 0, "z", None],
            "weight": [0.5, "b", None, 1.5, "a"],
        }
    )
    labels = {"answer": {0: "no", 1: "yes", "a": "skipped"}}
    tags = {"y": ["a"], "answer": ["a", "z"], "weight": ["a", "b"]}
    pyreadstat.write_dta(
        frame, tmp_path / "in.dta", variable_value_labels=labels, missing_user_values=tags
    )
    data = bi.read(tmp_path / "in.dta")[:0:-1]
    original, completed, metadata = export_stata(data)
    for copy in (original, completed):
        assert copy["answer"].fillna(".").tolist() == [".", "z", 0, "a"]
        assert copy["weight"].fillna(".").tolist() == ["a", 1.5, ".", "b"]
    assert original["y"].isna().sum() == 1
    assert metadata.variable_value_labels == labels
    with pytest.warns(bi.Notice, match="missing values in 'answer', 'weight'"):
        assert export_stata(data.reset_index(drop=True))[0]["answer"].count() == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame[frame["y"] > 0],
        lambda frame: frame.sort_values("y").reset_index(drop=True)[5:],
        lambda frame: frame.dropna().assign(extra=1),
        lambda frame: pd.concat([frame, frame[:30]]),
    ],
)
def test_codes_survive_row_operations(data, export_stata, transform):
    expected = transform(build_data()).reset_index(drop=True)
    original, _, metadata = export_stata(transform(data))
    pd.testing.assert_frame_equal(original[expected.columns], expected, check_dtype=False)
    assert metadata.variable_value_labels == VALUE_LABELS


@pytest.mark.parametrize(
    "transform",
    [
        lambda column: column.cat.reorder_categories(["female", "male"]),
        lambda column: column.astype(object),
    ],
)
def test_codes_follow_labels(data, export_stata, transform):
    data = data.assign(sex=data["female"], female=transform(data["female"]))
    original, _, metadata = export_stata(data)
    for name in ("female", "sex"):
        np.testing.assert_array_equal(original[name].astype(float), build_data()["female"])
        assert metadata.variable_value_labels[name] == VALUE_LABELS["female"]


def test_a_new_level_takes_an_unused_code(data, export_stata):
    data["smoke"] = data["smoke"].cat.rename_categories({"current": "daily"})
    with pytest.warns(bi.Notice, match="levels of 'smoke' have no numeric code"):
        original, _, metadata = export_stata(data)
    assert original["smoke"][:5].tolist() == [100, 1, -1, 20, 7]
    assert metadata.variable_value_labels["smoke"][100] == "daily"


@pytest.mark.parametrize(
    ("name", "recode"),
    [
        ("female", lambda column: (column == "male").astype(int)),
        ("rating", lambda column: 6 - column),
        ("rating", lambda column: column - 1),
        ("rating", lambda column: column.clip(upper=2).replace(2, 5)),
    ],
)
@pytest.mark.parametrize("rows", [slice(None), slice(20)])
def test_recoded_numbers_lose_their_labels(data, export_stata, name, recode, rows):
    data = data.assign(**{name: recode(data[name])})[rows]
    with pytest.warns(bi.Notice, match=f"values of '{name}' have changed"):
        original, _, metadata = export_stata(data)
    assert original[name].tolist() == data[name].tolist()
    assert name not in metadata.variable_value_labels


def test_a_date_format_is_not_applied_to_derived_values(tmp_path, export_stata):
    frame = pd.DataFrame({"y": [1.0, 2], "month": [720.0, 721], "days": [0.0, 3]})
    formats = {"month": "%tm", "days": "%td"}
    pyreadstat.write_dta(frame, tmp_path / "in.dta", variable_format=formats)
    data = bi.read(tmp_path / "in.dta").assign(month=date(2020, 3, 26), days=[5, 6])
    original, _, metadata = export_stata(data)
    assert original.loc[0, ["month", "days"]].tolist() == [22000, 5]
    assert [metadata.original_variable_types[name] for name in formats] == ["%td", "%10.0g"]


def test_imputed_names_have_at_most_29_characters(export_stata):
    imputed = "x" * 30
    complete = "c" * 32
    frame = build_data().rename(columns={"female": imputed, "rating": complete, "age": "x" * 29})
    original, *_ = export_stata(fit_model(frame, f"y ~ {imputed} + {complete}"))
    assert list(original)[2:] == ["y", "x" * 27 + "_2", "smoke", complete, "x" * 29]


@pytest.mark.parametrize(
    "build_column",
    [
        lambda ids: pd.array(ids, "Int64"),
        lambda ids: pd.array(ids, "uint64[pyarrow]"),
        lambda ids: pd.Categorical(pd.array(ids, "Int64")),
        lambda ids: [number and Decimal(number) for number in ids],
        lambda ids: np.array([*ids[:2], np.nan], object),
    ],
)
def test_long_integers_keep_their_digits(export_stata, build_column):
    ids = [2**53 + 1, 2**63 - 1, None]
    original, *_ = export_stata(pd.DataFrame({"y": [1.0, 2, 4], "id": build_column(ids)}))
    assert original["id"].tolist() == [str(ids[0]), str(ids[1]), ""]


def test_codes_survive_saving(tmp_path, data, export_stata):
    fit_model(data[5:], "y ~ female + rating").save(tmp_path / "fit.nc")
    original, _, metadata = export_stata(bi.load(tmp_path / "fit.nc"))
    np.testing.assert_array_equal(original["female"].astype(float), build_data()["female"][5:])
    expected_labels = {name: VALUE_LABELS[name] for name in ("female", "rating")}
    assert metadata.variable_value_labels == expected_labels
    assert b"verweigert" not in (tmp_path / "fit.nc").read_bytes()


def test_a_merge_that_drops_the_codes_gives_a_notice(data, export_stata):
    merged = data.merge(pd.DataFrame({"rating": [1, 2, 3, 4, 5], "score": 0}), how="left")
    with pytest.warns(bi.Notice, match="'female', 'smoke' are coded 1, 2"):
        export_stata(merged)
    merged.attrs = data.attrs
    assert set(export_stata(merged)[0]["female"].dropna()) == {0, 1}


def test_metadata_survives_parquet(tmp_path, data, export_stata):
    data.reset_index(drop=True).to_parquet(tmp_path / "data.parquet")
    metadata = export_stata(bi.read(tmp_path / "data.parquet"))[-1]
    assert metadata.variable_value_labels == VALUE_LABELS


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_a_refusal_keeps_its_code_unless_imputed(tmp_path, export_stata, suffix):
    frame = pd.DataFrame(
        {"y": [34, 999, 51, 40, 45], "age": [34, 51, 999, np.nan, 20]}, dtype=float
    )
    write = getattr(pyreadstat, f"write_{suffix}")
    path = tmp_path / f"in.{suffix}"
    write(frame, path, variable_value_labels={name: {999: "Refused"} for name in frame})
    data = bi.read(path)
    original, completed, _ = export_stata(data)
    np.testing.assert_array_equal(completed["age"], frame["age"])
    np.testing.assert_array_equal(original["y"], [34, np.nan, 51, 40, 45])
    assert export_stata(data.assign(age=12 * data["age"]))[0]["age"].count() == 3
