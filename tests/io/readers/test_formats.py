"""Workbooks, Parquet, and the files of Stata, SPSS and SAS."""

import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import bayesimp as bi
from bayesimp.data.frames import build_table

pytestmark = pytest.mark.filterwarnings("error")

NAN = np.nan
FILES = Path(__file__).parent / "files"
CODED = pd.DataFrame(
    {"x": [0.1, -99, NAN, 3], "town": ["Koln", "?", "", "Bonn"], "n": [1.5, 2, 3, 4]}
)
CLEAN = CODED.assign(x=[0.1, NAN, NAN, 3], town=["Koln", NAN, NAN, "Bonn"])
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": pd.DataFrame.to_parquet,
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_table(suffix, tmp_path):
    WRITERS[suffix](CODED, tmp_path / f"data.{suffix}")
    path = (tmp_path / f"data.{suffix}").rename(tmp_path / f"DATA.{suffix.upper()}")
    for codes in ([-99, "?"], {"x": "-99", "town": ["?"]}):
        frame = bi.read(path, na_values=codes)
        assert_frame_equal(frame.reset_index(drop=True), CLEAN)
    assert frame.attrs["labels"] == {}


# CODED, from haven::write_sas(d, "coded.sas7bdat") in R, and from xlwt with a merged cell added.
@pytest.mark.parametrize(
    ("name", "options"), [("coded.sas7bdat", {}), ("coded.xls", {"sheet": "coded"})]
)
def test_formats_that_pandas_cannot_write(name, options):
    frame = bi.read(FILES / name, na_values=[-99, "?"], **options)
    assert_frame_equal(frame.reset_index(drop=True), CLEAN)


@pytest.mark.parametrize(
    "suffix", ["xlsx", "xls", "parquet", "dta", "sav", "xpt", "sas7bdat", "rds"]
)
def test_a_damaged_file_is_named(suffix, tmp_path):
    (tmp_path / f"data.{suffix}").write_bytes(bytes(range(256)))
    with pytest.raises(bi.DataError, match=rf"data\.{suffix}: .*be read"):
        bi.read(tmp_path / f"data.{suffix}")


def test_an_option_of_another_format_is_refused():
    with pytest.raises(bi.DataError, match="skiprows does not apply to SAS"):
        bi.read(FILES / "coded.sas7bdat", skiprows=1)


@pytest.fixture
def write_workbook(tmp_path):
    def write(change=None, **sheets):
        book = openpyxl.Workbook()  # its first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        if change:
            change(sheet)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


ROWS = [["site", "y"], ["a", 0.1 + 0.7], [None, None], [None, 2], ["b", 3]]
FILLED = [ROWS[0], ROWS[1], *ROWS[3:]]


def test_one_of_several_sheets_has_to_be_named(write_workbook):
    path = write_workbook(notes=[["Read me"]], trial=FILLED)
    with pytest.raises(bi.DataError, match=r"'notes', 'trial'\. Set sheet"):
        bi.read(path)
    with pytest.raises(bi.DataError, match="Did you mean 'trial'"):
        bi.read(path, sheet="Trial")
    assert bi.read(path, sheet="trial")["y"].tolist() == pytest.approx([0.8, 2, 3], rel=1e-14)


def test_hidden_and_empty_sheets_do_not_count(write_workbook):
    path = write_workbook(
        lambda s: setattr(s, "sheet_state", "hidden"), trial=FILLED, lists=[["a"], [1]]
    )
    assert list(bi.read(path)) == ["site", "y"]


def test_a_title_and_empty_rows_in_a_sheet(write_workbook):
    path = write_workbook(trial=[["Trial of 2020"], [], *ROWS])
    with pytest.raises(bi.DataError, match="set skiprows"):
        bi.read(path)
    with pytest.warns(bi.Notice, match="2 blank rows"):
        assert list(bi.read(path, skiprows=1).index) == [4, 6, 7]


def test_a_merged_cell_holds_for_each_of_its_rows(write_workbook):
    path = write_workbook(lambda sheet: sheet.merge_cells("A2:A3"), trial=FILLED)
    assert bi.read(path)["site"].tolist() == ["a", "a", "b"]
    assert bi.read(FILES / "coded.xls", sheet="merged")["site"].tolist() == ["a", "a", "b"]


def test_formulas_and_errors_are_not_missing_silently(write_workbook):
    with pytest.raises(bi.DataError, match="cell B5 has never been calculated"):
        bi.read(write_workbook(trial=[*FILLED, ["b", "=B2*2"]]))
    with pytest.warns(bi.Notice, match="1 in all, the first in row 5"):
        assert bi.read(write_workbook(trial=[*FILLED, ["b", "#DIV/0!"]]))["y"].count() == 3


def test_cells_of_every_type(write_workbook):
    rows = [["x", "ok", "seen"], [1.25, True, datetime.date(2020, 1, 31)], ["2,5", False, None]]
    frame = bi.read(write_workbook(trial=rows), decimal=",")
    assert frame.iloc[0].tolist() == [1.25, True, "2020-01-31"]
    assert frame["x"].tolist() == [1.25, 2.5]


def test_parquet_keeps_categories_labels_and_a_named_index(tmp_path):
    stage = pd.Categorical(["II", "I", "unknown"], ["II", "unknown", "I"], ordered=True)
    original = pd.DataFrame(
        {"stage": stage, "ok": [False, True, False]}, pd.Index([7, 8, 9], name="id")
    )
    original["dose"] = np.array([99.9, 1, 0], np.float32)
    original.attrs["labels"] = {"stage": "Tumour stage"}
    original.to_parquet(tmp_path / "data.parquet")
    frame = bi.read(tmp_path / "data.parquet", na_values=["unknown", 99.9, 0])
    assert frame["stage"].dtype == pd.CategoricalDtype(["II", "I"], ordered=True)
    assert frame.count().to_dict() == {"id": 3, "stage": 2, "ok": 3, "dose": 1}
    assert frame.attrs["labels"] == {"stage": "Tumour stage"}


@pytest.fixture(params=["dta", "sav"])
def read_labelled(request, tmp_path):
    def read(codes, labels, **options):
        path = tmp_path / f"data.{request.param}"
        frame = pd.DataFrame({"x": np.array(codes, float)})
        WRITERS[request.param](
            frame, path, column_labels=["A question"], variable_value_labels={"x": labels}
        )
        frame = bi.read(path, **options)
        assert frame.attrs["labels"] == {"x": "A question"}
        return frame

    return read


def list_cells(frame):
    return [None if pd.isna(cell) else cell for cell in frame["x"]]


SMOKE = {10: "current", 1: "never", 2: "former", 99: "Refused"}


def test_value_labels_are_categories_in_code_order(read_labelled):
    frame = read_labelled([10, NAN, 1], SMOKE)
    assert list_cells(frame) == ["current", None, "never"]
    assert list(frame["x"].cat.categories) == ["never", "former", "current"]
    assert list_cells(read_labelled([10, NAN, 1], SMOKE, numeric=["x"])) == [10, None, 1]
    frame = read_labelled([10, 1], SMOKE, levels={"x": ["current", "never"]}, ordered=["x"])
    assert frame["x"].cat.codes.tolist() == [0, 1]


@pytest.mark.parametrize("code", [99, "99", "Refused"])
def test_a_labelled_code_is_made_missing_by_code_or_label(read_labelled, code):
    frame = read_labelled([10, 99, 1], SMOKE, na_values=[code])
    assert list_cells(frame) == ["current", None, "never"]
    assert "Refused" not in frame["x"].cat.categories


@pytest.mark.parametrize(
    ("codes", "labels", "expected", "notice"),
    [
        ([34, 99, 51], {98: "Don't know", 99: "Refused"}, [34, None, 51], "read as missing"),
        ([0, 7, 8], {8: "8. DK/refused"}, [0, 7, None], "read as missing"),
        ([1, 2, 4, 5], {1: "not at all", 5: "very"}, [1, 2, 4, 5], "on a scale"),
        ([2, 3, 4, 5], {1: "no", 3: "neutral", 5: "yes"}, [2, 3, 4, 5], "on a scale"),
        ([0, 3, 20], {0: "none"}, [0, 3, 20], "on a scale"),
        ([1, 99, 2], SMOKE, ["never", "Refused", "former"], "kept as a level"),
        ([1, 9, 2], {1: "male", 2: "female"}, ["male", "9", "female"], "has no label"),
        ([1, 2, 3, 4], {1: "N", 2: "E", 4: "W"}, ["N", "E", "3", "W"], "has no label"),
    ],
)
def test_partly_labelled_columns(read_labelled, codes, labels, expected, notice):
    with pytest.warns(bi.Notice, match=notice):
        assert list_cells(read_labelled(codes, labels)) == expected


@pytest.mark.parametrize("text", ["verweigert", "not applicable", "99 or older"])
def test_an_unclear_code_among_numbers_never_enters_a_model(read_labelled, text):
    with pytest.warns(bi.Notice, match="na_values.*numeric"):
        frame = read_labelled([34, 99, 51, 98], {99: text})
    with pytest.raises(bi.DataError, match=f"{text!r} in row 2"):
        build_table(frame, ["x"])
    assert list_cells(read_labelled([34, 99, 51], {99: text}, na_values=[99])) == [34, None, 51]
    assert list_cells(read_labelled([34, 99, 51], {99: text}, numeric="x")) == [34, 99, 51]


@pytest.mark.parametrize(
    ("maximum", "labels", "code"),
    [
        (7, {1: "never", 7: "always", 9: "not applicable"}, 9),
        (5, {1: "disagree", 5: "agree", 8: "weiss nicht"}, 8),
        (6, {0: "none", 9: "entfällt"}, 9),
        (8, {0: "none", 9: "not applicable"}, 9),
        (5, {-1: "entfällt", 1: "disagree", 5: "agree"}, -1),
    ],
)
def test_outlying_code_is_not_part_of_a_scale(read_labelled, maximum, labels, code):
    points = list(range(int(0 not in labels), maximum + 1))
    with pytest.warns(bi.Notice, match=f"{labels[code]}.*left as text"):
        frame = read_labelled([*points, code], labels)
    with pytest.raises(bi.DataError, match=labels[code]):
        build_table(frame, ["x"])
    with pytest.warns(bi.Notice, match="on a scale"):
        assert list_cells(read_labelled([*points, code], labels, na_values=[code])) == [
            *points,
            None,
        ]


@pytest.mark.parametrize(("code", "text"), [(9, "entfällt"), (-1, "entfällt"), (4, "N/A")])
def test_outlying_code_leaves_levels_unordered(tmp_path, code, text):
    path = tmp_path / "data.sav"
    labels = {1: "low", 2: "mid", 3: "high", code: text}
    pyreadstat.write_sav(
        pd.DataFrame({"x": [1, 2, 3, code], "unused": [1, 2, 3, 3]}),
        path,
        variable_value_labels={"x": labels, "unused": labels},
        variable_measure={"x": "ordinal", "unused": "ordinal"},
    )
    with pytest.warns(bi.Notice, match=f"{text}.*left unordered"):
        assert not bi.read(path)["x"].cat.ordered
    ordered_dtype = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    assert bi.read(path, na_values={"x": [code]}).dtypes.tolist() == [ordered_dtype, ordered_dtype]


def test_unused_labels_are_ignored_and_duplicate_labels_stay_distinct(read_labelled):
    assert list_cells(read_labelled([34, 51], {99: "verweigert"})) == [34, 51]
    assert list_cells(read_labelled([1, 2], {1: "other", 2: "other"})) == ["other (1)", "other (2)"]


def test_spss_declares_missing_codes_and_order(tmp_path):
    original = pd.DataFrame({"age": [34, 997, 999], "pain": [2, 9, 1], "sex": ["m", "x", "f"]})
    pyreadstat.write_sav(
        original,
        tmp_path / "data.sav",
        variable_value_labels={
            "age": {999: "verweigert"},
            "pain": {1: "mild", 2: "bad", 9: "entfällt"},
            "sex": {"m": "Man", "f": "Woman", "x": "other"},
        },
        missing_ranges={"age": [{"lo": 990, "hi": 999}], "pain": [9], "sex": ["x"]},
        variable_measure={"pain": "ordinal"},
    )
    expected = {
        "age": [34, NAN, NAN],
        "pain": pd.Categorical(["bad", None, "mild"], ["mild", "bad"], ordered=True),
        "sex": pd.Categorical(["Man", None, "Woman"], ["Woman", "Man"]),
    }
    assert_frame_equal(
        bi.read(tmp_path / "data.sav").reset_index(drop=True), pd.DataFrame(expected)
    )


def test_stata_integers_with_lettered_and_system_missing_values(tmp_path):
    pyreadstat.write_dta(
        pd.DataFrame({"x": [1, "a", 2]}),
        tmp_path / "a.dta",
        variable_value_labels={"x": {1: "no", 2: "yes", "a": "skipped"}},
        missing_user_values={"x": ["a"]},
    )
    frame = bi.read(tmp_path / "a.dta")
    assert (list_cells(frame), len(frame["x"].cat.categories)) == (["no", None, "yes"], 2)
    original = pd.DataFrame({"x": pd.array([1, None, -99], "Int16")})
    original.to_stata(tmp_path / "b.dta", write_index=False)
    assert list_cells(bi.read(tmp_path / "b.dta", na_values=[-99])) == [1, None, None]


def test_a_sas_catalog_gives_the_value_labels(monkeypatch):
    """No free program writes catalogs, so this one is a stub."""
    formats = SimpleNamespace(value_labels={"DOSE": {1.5: "a", 2: "b", 3: "c", 4: "d"}})
    with pytest.raises(bi.DataError, match=r"The catalog absent\.sas7bcat cannot be read"):
        bi.read(FILES / "coded.sas7bdat", catalog="absent.sas7bcat")
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: (None, formats))
    assert bi.read(FILES / "coded.sas7bdat", catalog="formats.sas7bcat")["n"].tolist() == [*"abcd"]


def test_parquet_keeps_the_digits_of_integers_beside_missing_values(tmp_path):
    ids = [2**62 + 1, 2**62 + 2]
    columns = {
        "null": pyarrow.array([*ids, None]),
        "coded": pyarrow.array([*ids, -99]),
        "unsigned": pyarrow.array([2**64 - 1, 1, None], pyarrow.uint64()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "ids.parquet")
    frame = bi.read(tmp_path / "ids.parquet", na_values=[-99])
    expected = {"null": ids, "coded": ids, "unsigned": [2**64 - 1, 1]}
    assert frame.dropna().to_dict("list") == expected


def test_spss_missing_ranges_with_an_open_end(tmp_path):
    pyreadstat.write_sav(
        pd.DataFrame({"low": [-1e9, -1, 0, 7], "high": [5, 89, 90, 1e9]}),
        tmp_path / "data.sav",
        missing_ranges={"low": [{"lo": -np.inf, "hi": -1}, 7], "high": [{"lo": 90, "hi": np.inf}]},
        variable_value_labels={"low": {-1: "entfällt"}},
    )
    expected = pd.DataFrame({"low": [NAN, NAN, 0, NAN], "high": [5, 89, NAN, NAN]})
    assert_frame_equal(bi.read(tmp_path / "data.sav").reset_index(drop=True), expected)


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt", "parquet"])
def test_only_blank_text_is_missing_in_a_typed_file(tmp_path, suffix):
    texts = ["NA", "", "nan", "02100", "NULL"]
    WRITERS[suffix](pd.DataFrame({"x": texts, "y": 1.0}), tmp_path / f"data.{suffix}")
    assert list_cells(bi.read(tmp_path / f"data.{suffix}")) == [text or None for text in texts]
