"""Cells of delimited text and workbooks keep their values."""

import re
import zipfile
from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesimp as bi
from bayesimp.data.clusters import build_clusters
from bayesimp.data.frames import build_table, to_pandas_frame

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def read_csv(tmp_path):
    def read_content(content, **options):
        (tmp_path / "data.csv").write_bytes(content.encode())
        return bi.read(tmp_path / "data.csv", **options)

    return read_content


@pytest.fixture
def write_workbook(tmp_path):
    def write_rows(rows, edit_sheet=None):
        with xlsxwriter.Workbook(tmp_path / "data.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            if edit_sheet:
                edit_sheet(workbook, sheet)
        return tmp_path / "data.xlsx"

    return write_rows


@pytest.fixture(params=["csv", "xlsx"])
def read_column(request, read_csv, write_workbook):
    def read_cells(cells, name="x", **options):
        rows = [[name, "y"], *([cell, index] for index, cell in enumerate(cells))]
        if request.param == "xlsx":
            return bi.read(write_workbook(rows), **options)
        return read_csv("".join(f"{cell},{y}\n" for cell, y in rows), **options)

    return read_cells


def format_cells(series):
    return ["" if pd.isna(cell) else str(cell) for cell in series]


def count_clusters(frame, name):
    return len(build_clusters(build_table(frame, []), [name]))


@pytest.mark.parametrize("name", ["x", "patient_id"])
@pytest.mark.parametrize(
    "cells",
    [
        ["900000000000000001", "900000000000000002", "", "-900000000000000003"],
        ["9007199254740993", "", "9007199254740992"],
        ["18446744073709551615", "18446744073709551614", "1"],
        ["123456789012345678901", "", "123456789012345678902"],
        ["900000000000000001.0", "900000000000000002.0"],
        ["02100", "2100", "", "-99"],
        ["008.45", "250.01"],
        ["1E5", "100000", "2e3", "1E999"],
        ["+447700900123", "447700900123"],
        ["+44", "+49"],
        ["0x1F", "31"],
        ["INF", "INF"],
        ["None", "null", "Nan"],
    ],
    ids=str,
)
def test_identifiers_are_unchanged(read_column, cells, name):
    assert format_cells(read_column(cells, name)[name]) == cells


@pytest.mark.parametrize("cells", [["101", "", "102"], ["1.10", "1.05"], ["1", "1.0"], ["+1", "2"]])
def test_an_identifier_name_preserves_every_spelling(read_column, cells):
    assert format_cells(read_column(cells, "id")["id"]) == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["5", "5.0", "5.5", ".5", "6."],
        ["1.50", "2.05", "3.00"],
        ["+1", "0", "-2"],
        ["1e+05", "20", "1.5E3"],
        ["07.5", "-01.5"],
        ["1", "-inf"],
        ["1.2345678901234567e+30", "10000000000000000"],
    ],
    ids=str,
)
def test_measurements_are_numbers(read_column, cells):
    assert read_column(cells)["x"].tolist() == list(map(float, cells))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20))
def test_floats_round_trip_exactly(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("floats") / "data.csv"
    path.write_text("x\n" + "".join(f"{value!r}\n" for value in values))
    assert bi.read(path)["x"].tolist() == values


@pytest.mark.parametrize("cells", [["1.1", "1.10", "1.2"], ["07", "12", "7"]])
def test_an_ambiguous_column_is_a_group_and_never_a_categorical_predictor(read_column, cells):
    with pytest.warns(bi.Notice, match="read as text") if "1.1" in cells else nullcontext():
        frame = read_column(cells)
    assert count_clusters(frame, "x") == 3
    with pytest.raises(bi.DataError, match="set numeric"):
        build_table(frame, ["x"])
    assert read_column(cells, numeric="x")["x"].tolist() == list(map(float, cells))


def test_trailing_zeros_in_a_measurement_merge_but_not_as_a_group(read_column):
    cells = ["1.1", "1.10", "1.05"]
    with pytest.warns(bi.Notice, match=r"'1\.1' and '1\.10', and was read as numbers"):
        frame = read_column(cells)
    assert build_table(frame, ["x"]).values["x"].tolist() == [1.1, 1.1, 1.05]
    with pytest.raises(bi.DataError, match=r"same number.*in text"):
        count_clusters(frame, "x")
    assert count_clusters(read_column(cells, text="x"), "x") == 3


def test_text_and_numeric_options(read_column):
    frame = read_column(["1.50", "NA", "", "-9", "-9.0"], text=["x"], na_values=[-9])
    assert format_cells(frame["x"]) == ["1.50", "NA", "", "", "-9.0"]
    with pytest.raises(bi.DataError, match="holds '<5' in row 3"):
        read_column(["1", "<5"], numeric=["x"])
    with pytest.raises(bi.DataError, match="In text: "):
        read_column(["1"], text=["z"])
    with pytest.raises(bi.DataError, match="both numeric and text"):
        read_column(["1"], text=["x"], numeric=["x"])


def test_declared_levels_and_missing_codes_apply_to_padded_numbers(read_column):
    assert read_column(["02", "01"], levels={"x": [1, 2]})["x"].tolist() == [2, 1]
    assert read_column(["10", "09"], ordered=["x"])["x"].cat.codes.tolist() == [1, 0]
    assert format_cells(read_column(["01", "-99.0", "NA"], na_values=[-99])["x"]) == ["01", "", ""]


def test_text_keeps_its_separators_and_line_breaks(read_csv):
    frame = read_csv('room;x\n1.234;1.234,5\n"B\r\n2";2\n', sep=";", decimal=",", thousands=".")
    assert frame.to_dict("list") == {"room": ["1.234", "B\r\n2"], "x": [1234.5, 2]}


def test_booleans(read_csv):
    frame = read_csv("a,b,c\nTRUE,true,T\nFALSE,,F\n")
    assert frame["a"].dtype == bool
    assert [format_cells(frame[name]) for name in "bc"] == [["True", ""], ["T", "F"]]


@pytest.mark.parametrize("dtype", ["int64", "Int64", "uint64", "str", "object", "polars"])
def test_large_ids_stay_distinct_in_a_model(dtype):
    rng = np.random.default_rng(0)
    ids = np.repeat(900000000000000001 + np.arange(12), 4)
    frame = pd.DataFrame({"id": ids, "x": rng.normal(size=48), "y": rng.normal(size=48)})
    frame = (
        to_pandas_frame(pl.from_pandas(frame)) if dtype == "polars" else frame.astype({"id": dtype})
    )
    assert build_clusters(build_table(frame, []), ["id"]).labels == tuple(map(str, np.unique(ids)))
    assert re.search(r"\b12\b", str(bi.Model("y ~ x + (1 | id)", frame).plan))


@pytest.mark.parametrize(("dtype", "start"), [("float64", 2**60), ("float32", 2**25)])
def test_ids_that_lost_digits_as_floats_are_no_group(dtype, start):
    frame = pd.DataFrame({"id": np.array([start, start + 1, 2 * start], dtype)})
    with pytest.raises(bi.DataError, match="too large to be exact"):
        count_clusters(frame, "id")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("country,y\nDE,1\nNA,\n,3\n", ["DE", "NA", ""]),
        ('"x","y"\n"DE",1\n"NA",NA\nNA,3\n', ["DE", "NA", ""]),
        ('x,y\nDE,1\n"NA",NA\nNA,3\n', ["DE", "NA", ""]),
        ('"country","y"\n"DE",1\nNA,2\n"FR",3\n', ["DE", "", "FR"]),
        ("sex,y\nmale,1\nNA,\nfemale,3\n", ["male", "", "female"]),
        ("sex,y\nmale,1\nNULL,NULL\nfemale,3\n", ["male", "", "female"]),
    ],
)
def test_the_file_shows_whether_a_marker_is_a_label(read_csv, content, expected):
    assert format_cells(read_csv(content).iloc[:, 0]) == expected


def test_probable_roles_of_na_give_a_notice(read_csv):
    with pytest.warns(bi.Notice, match="read as a label"):
        frame = read_csv("country,y\nDE,1\nNA,2\n")
    assert build_table(frame, ["country"]).columns["country"].levels == ("DE", "NA")
    with pytest.warns(bi.Notice, match="read as missing"):
        assert format_cells(read_csv("allele,y\nAG,NA\nNA,2\n")["allele"]) == ["AG", ""]


@pytest.mark.parametrize(
    ("content", "marker"),
    [
        ("x,y\nAG,1\nNA,2\n", "NA"),
        ('"x","y"\n"AG","1"\n"NA","2"\n', "NA"),
        ("country,y\nDE,NA\nNA,2\n", "NA"),
        ("x,y\nLHR,1\nNAN,2\n", "NAN"),
        ("x,y\nSmith,\nNULL,2\n", "NULL"),
    ],
)
def test_an_ambiguous_marker_is_kept_and_never_modelled(read_csv, content, marker):
    with pytest.warns(bi.Notice, match="left as text"):
        frame = read_csv(content)
    name = frame.columns[0]
    assert frame[name].iloc[1] == marker
    with pytest.raises(bi.DataError, match="row 3, may be a label or a missing value"):
        build_table(frame, [name])
    with pytest.raises(bi.DataError, match="may be a label"):
        count_clusters(frame, name)
    assert marker in build_table(read_csv(content, text=[name]), [name]).columns[name].levels
    assert read_csv(content, na_values=[marker])[name].count() == 1


BODY = "a,30,70\nb,40,80\n"


@pytest.mark.parametrize(
    "units",
    ["-,-,-", "---,---,---", "\u2013,\u2013,\u2013", ",-,", ",,kg", "-,-,kg", ",cm,cm", "1,y,[kg]"],
)
@pytest.mark.parametrize("repeat_count", [1, 4])
def test_a_row_of_units_or_dashes_is_no_observation(read_csv, units, repeat_count):
    content = f"arm,age,weight\n{units}\n{BODY * repeat_count}"
    for options in ({}, {"na_values": ["-"]}):
        with pytest.raises(bi.DataError, match=r"Row 2 has text.*header_rows"):
            read_csv(content, **options)
    assert read_csv(content, header_rows=2)["age"].tolist() == [30, 40] * repeat_count
    assert len(read_csv(content, header_rows=1)) == 2 * repeat_count + 1


@pytest.mark.parametrize("first_row", ["a,-,70", "a,-,-", "a,NA,NA", "m,30,70", "a,<5,"])
def test_an_incomplete_first_row_is_an_observation(read_csv, first_row):
    assert len(read_csv(f"arm,age,weight\n{first_row}\n{BODY * 3}")) == 7


def test_dashes_that_recur_as_labels_or_missing_codes_are_observations(read_csv):
    assert len(read_csv("a,b\n-,-\n+,-\n-,+\n")) == 3
    assert len(read_csv("a,b\n-,-\n1,-\n-,2\n3,4\n", na_values="-")) == 4


def test_a_zero_padded_number_format_is_read_as_displayed(write_workbook):
    def write_postcode(workbook, sheet):
        sheet.write(1, 0, 2100, workbook.add_format({"num_format": "00000"}))

    path = write_workbook([["x", "y"], [0, 1e20], [10115, 2.5]], write_postcode)
    assert bi.read(path).to_dict("list") == {"x": ["02100", "10115"], "y": [1e20, 2.5]}


@pytest.mark.parametrize(
    ("number_format", "value", "expected"),
    [
        ("00000;@", 2100, "02100"),
        (r"000\-00\-0000", 1234567, "001-23-4567"),
        ("00000-0000", 21001234, "02100-1234"),
        ("[h]:mm", 2.25, "54:00:00"),
        ("00.0", 7, 7),
    ],
)
def test_codes_and_durations_follow_their_format(write_workbook, number_format, value, expected):
    def write_cell(workbook, sheet):
        sheet.write(1, 0, value, workbook.add_format({"num_format": number_format}))

    assert bi.read(write_workbook([["x", "y"], [0, 1]], write_cell))["x"].tolist() == [expected]


def test_text_cells_keep_trailing_zeros(write_workbook):
    frame = bi.read(write_workbook([["x", "y"], ["1.10", "1.10"], ["1.2", 1.2]]))
    assert frame.to_dict("list") == {"x": ["1.10", "1.2"], "y": [1.1, 1.2]}


FORMULA_ROWS = [["x", "y"], [1, 5], [2, "=A3-2"]]


def replace_in_archive(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, re.sub(pattern, replacement, content))
    return path


@pytest.mark.parametrize("result", [b"<v>0</v>", b"<v></v>", b"<v/>", b""])
def test_an_uncalculated_formula_is_an_error(write_workbook, result):
    path = replace_in_archive(write_workbook(FORMULA_ROWS), b"</f><v>0</v>", b"</f>" + result)
    with pytest.raises(bi.DataError, match=r"cell B3 has never been calculated.*recalculate"):
        bi.read(path)
    assert bi.read(path, skipfooter=1)["y"].tolist() == [5]


def test_formulas_that_evaluate_to_zero_are_read(write_workbook):
    recalculated = replace_in_archive(write_workbook(FORMULA_ROWS), b' fullCalcOnLoad="1"', b"")
    assert bi.read(recalculated)["y"].tolist() == [5, 0]
    path = write_workbook(
        FORMULA_ROWS, lambda _, sheet: sheet.write_formula(1, 1, "=A2-2", None, -1)
    )
    assert bi.read(path)["y"].tolist() == [-1, 0]


@pytest.mark.parametrize("error", ["#REF!", "#NAME?"])
def test_a_broken_formula_is_an_error(write_workbook, error):
    path = write_workbook(
        FORMULA_ROWS, lambda _, sheet: sheet.write_formula(2, 1, "=z", None, error)
    )
    with pytest.raises(bi.DataError, match=f"Cell B3 holds the error value {re.escape(error)}"):
        bi.read(path)
    assert bi.read(path, na_values=[error])["y"].count() == 1
    assert bi.read(path, na_values=[error], text=["y"])["y"].count() == 1
