import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bayesimp as bi
from bayesimp.data.frames import build_table
from bayesimp.errors import DataError, Notice

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = "x,town\n1.5,Köln\n,None\n3,\n"
EXPECTED = pd.DataFrame({"x": [1.5, np.nan, 3], "town": ["Köln", "None", np.nan]})


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return bi.read(path, **options)

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace(",", "\t"), {"name": "data.TSV"}),
        (CLEAN.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ('A 5" title\n\n' + CLEAN, {"skiprows": 2}),
        ("x,town\n1.5,Köln,\nNA,None,\n3,#N/A,\n", {}),
        ("x,town\n1.5,Köln\n-99.0,None\n3,?\n", {"na_values": [-99, "?"]}),
    ],
)
def test_equivalent_files_give_the_same_table(read, content, options):
    assert_frame_equal(read(content, **options).reset_index(drop=True), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1,5;2\n", "set sep=';'"),
        ("x\ty\n1\t2\n", r"set sep='\\t'"),
        ('"x";"y"\n1;2\n', "set sep"),
        ("sep=;\nx;y\n1;2\n", "skiprows=1"),
        ("Results\n" + CLEAN, "row 2 has 2.*skiprows"),
        ("Results,\n" + CLEAN, "Column 2 has no name.*skiprows"),
        ("x,y\n1,2,3\n4,5,6\n", "row 1 has 2 cells but row 2 has 3"),
        (CLEAN + "Source: registry\n", "row 5 has 1"),
        (CLEAN + CLEAN, "Row 5 repeats the header"),
        ('x,y\n1,"a\n2,b\n', "Row 2.*quotes"),
        ("x,y,x\n1,2,3\n", "2 columns named 'x'"),
        ("1,2\n3,4\n", "Add a header"),
        (CLEAN.encode("cp1252"), "Set encoding"),
        ("x,y\n1,2\n".encode("utf-16-le"), "Set encoding"),
        ("x,y\n", "no rows"),
        ("", "no header"),
    ],
)
def test_ambiguous_file_error_names_the_cause(read, content, message):
    with pytest.raises(DataError, match=rf"data\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sep": "tab"}, "one character"),
        ({"encoding": "ansi-ish"}, "no encoding"),
        ({"levels": {"town": ["Koln", "None"]}}, "row 2.*'Köln'. Did you mean 'Koln'"),
        ({"levels": {"Town": ["a"]}}, "Did you mean 'town'"),
        ({"levels": {"x": [1.5, 3, 3.0]}}, "repeat"),
        ({"ordered": ["town"]}, "list its levels"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(DataError, match=message):
        read(CLEAN, **options)


def test_a_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: No such file"):
        bi.read(tmp_path / "absent.csv")


def test_blank_rows_are_padding_and_errors_still_name_the_line(read):
    with pytest.warns(Notice, match="Skipped 3 blank rows"):
        frame = read("\nx,y\n1,2\n,\n  \nNA,NA\n3,oops\n4,5\n")
    assert list(frame.index) == [3, 6, 7, 8]
    with pytest.raises(DataError, match="'oops' in row 7"):
        build_table(frame, ["y"])


def test_blank_rows_of_a_single_column_are_missing(read):
    np.testing.assert_array_equal(read("x\n\n1\n\n2\n")["x"], [np.nan, 1, np.nan, 2])


def test_row_labels_written_by_r_are_no_variable(read):
    with pytest.warns(Notice, match="first column"):
        assert list(read('"","x","y"\n"1",5,6\n')) == ["x", "y"]


def test_na_among_codes_is_not_missing_silently(read):
    content = "region,x\nEU,1\nNA,NA\nAS,3\n"
    with pytest.warns(Notice, match="'NA' in column 'region'"):
        read(content)
    assert read(content, na_values=["NA"])["region"].isna().sum() == 1
    frame = read(content, levels={"region": ["NA", "EU", "AS"]})
    assert list(frame["region"]) == ["EU", "NA", "AS"]
    assert frame["x"].isna().sum() == 1


def test_levels_match_text_as_written_and_numbers_by_value(read):
    frame = read(
        "code,dose,stage\n01,2.0,10\n1,,9\n",
        levels={"code": ["1", "01"], "dose": [2, 1]},
        ordered=["stage"],
    )
    assert [list(frame[name].cat.codes) for name in frame] == [[1, 0], [0, -1], [1, 0]]
    assert [frame[name].cat.ordered for name in frame] == [False, False, True]


def test_decimal_commas_are_not_taken_for_text_beside_misread_thousands(read):
    content = "dose;income;seen\n0,5;12.500;31.01.2020\n1;1.250;01.02.2020\n"
    with pytest.raises(DataError, match=r"'0,5', in row 2. Set decimal=','"):
        read(content, sep=";")
    with pytest.raises(DataError, match=r"'12.500' in row 2.*thousands"):
        build_table(read(content, sep=";", decimal=","), ["income"])
    frame = read(content, sep=";", decimal=",", thousands=".")
    assert frame.iloc[0].tolist() == [0.5, 12500, "31.01.2020"]


def test_quoted_commas_in_numbers_are_ambiguous(read):
    content = 'x,y\n"1,500",1\n"2,250",2\n'
    with pytest.warns(Notice, match="decimal=','.*thousands=','"):
        read(content)
    assert read(content, thousands=",")["x"].tolist() == [1500, 2250]
    assert read(content, decimal=",")["x"].tolist() == [1.5, 2.25]


BODY = "arm,age,dose\n" + "a,30,1\nb,40,2\n" * 3


@pytest.mark.parametrize(
    ("footer", "count"),
    [
        ("Total,210,9\n", 1),
        (",210,9\n", 1),
        ("Mean:,35,1.5\nSD,5.5,0.5\n", 2),
        ("Source: the registry,,\n,ask Ann,\n", 2),
    ],
)
def test_totals_and_notes_are_no_observations(read, footer, count):
    with pytest.raises(DataError, match=f"Set skipfooter={count}"):
        read(BODY + footer)
    assert_frame_equal(read(BODY + ",,\n" + footer + "\n", skipfooter=count), read(BODY))
    assert len(read(BODY + footer, skipfooter=0)) == 6 + count


@pytest.mark.parametrize("last", ["c,,", "b,,", ",35,", "c,NA,NA"])
def test_incomplete_last_row_is_an_observation(read, last):
    assert len(read(BODY + last)) == 7


def test_a_row_of_units_is_no_observation(read):
    content = BODY.replace("dose\n", "dose\n,years,mg\n")
    with pytest.raises(DataError, match=r"Row 2 has text.*header_rows"):
        read(content)
    np.testing.assert_array_equal(read(content, header_rows=2), read(BODY))


def test_missing_codes_by_column(read):
    frame = read("age,weight\n99,99\n-1,-1.0\n40,70\n", na_values={"age": "99", "*": [-1]})
    assert frame.isna().to_numpy().tolist() == [[True, False], [True, True], [False, False]]
    with pytest.raises(DataError, match="Did you mean 'age'"):
        read("age\n1\n", na_values={"Age": [99]})


@pytest.mark.parametrize(
    ("values", "codes", "expected_description"),
    [
        (range(120, 1800, 20), [-99, -99], "-99"),
        (range(18, 100), [998, 999], "998 or 999"),
        (range(18, 96), [99, 99], None),
        (range(-120, 120), [-99, -9], None),
        (range(1000), [999], None),
    ],
)
def test_undeclared_codes_give_a_notice(tmp_path, recwarn, values, codes, expected_description):
    pd.DataFrame({"x": [*values, *codes, *values]}).to_csv(path := tmp_path / "a.csv", index=False)
    note = bi.explore(data := bi.read(path)).columns["note"].item()
    assert data["x"].notna().all()
    assert [str(warning.message) for warning in recwarn] == [f"{path}: {note}"] * bool(
        expected_description
    )
    assert (
        f"'x' is {expected_description} in 2 rows" in str(bi.explore(data))
        if expected_description
        else not note
    )
