"""Unmodelled columns keep their values from every input format to every output format.

The files are written and read back by other libraries, and compared with the generated values.
"""

import csv
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pyreadstat
import pytest
from csv_escaping import unescape_text
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesimp.Notice",
    "ignore::bayesimp.ConvergenceWarning",
    "ignore:The recursion limit will not be reset",
)

MODELLED = {"y": [0.3, 1.9, 1.2, 3.4, 2.2, 5.1], "x": [0.1, None, 1.3, 2.9, 2.4, 4.7]}
ROW_COUNT = len(MODELLED["y"])
VALUE_LABELS = {-1: "=other", 0: "male", 1: "female;@home", 70_000: "größer"}
STATA_EPOCH = date(1960, 1, 1)
SPSS_EPOCH = date(1582, 10, 14)


def build_strategies(suffix):
    """For each column that the format can hold: a fixed first cell, and a strategy for the rest."""
    max_integer = 2**63 - 1 if suffix in ("csv", "tsv", "parquet") else 10**15 - 1
    numbers = st.floats(-1e300, 1e300)
    if suffix in ("xlsx", "xpt"):  # Excel keeps 15 digits, and IBM floats have a narrow range
        numbers = st.decimals(-(10**6), 10**6, places=8).map(float)
    texts = st.text("aZ09 .,;'\"=+-@\t\né中", min_size=1, max_size=8).map(str.strip).filter(bool)
    strategies = {
        "integer": (max_integer, st.integers(-max_integer, max_integer)),
        "number": (0.1, numbers),
        "zip": ("02100", st.from_regex(r"[0-9]{1,22}", fullmatch=True)),
        "site_id": ("1.10", st.sampled_from(["1.1", "1.10", "2.100"])),
        "country": ("DE", st.sampled_from(["NA", "FR"])),
        "note": ("fine;=1+1;x", texts),
        "visit": (date(2020, 3, 26), st.dates(date(1901, 1, 1), date(9999, 12, 31))),
    }
    if suffix in ("dta", "sav", "parquet"):
        strategies["sex"] = ("male", st.sampled_from(list(VALUE_LABELS.values())))
    if suffix in ("sav", "xpt", "parquet"):
        seconds = st.integers(-(10**7), 10**7).map(lambda count: timedelta(seconds=count / 4))
        strategies["stay"] = (timedelta(hours=30), seconds)
    return strategies


@st.composite
def generate_columns(draw, suffix):
    columns = {}
    for name, (first_cell, cells) in build_strategies(suffix).items():
        others = draw(st.lists(cells, min_size=ROW_COUNT - 1, max_size=ROW_COUNT - 1))
        for index in draw(st.sets(st.integers(0, ROW_COUNT - 2), max_size=2)):
            others[index] = None
        columns[name] = [first_cell, *others]
    return columns


def write_delimited(columns, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerows([columns, *zip(*columns.values(), strict=True)])


def write_workbook(columns, path):
    workbook = openpyxl.Workbook()
    for column_number, (name, values) in enumerate(columns.items(), start=1):
        for row_number, value in enumerate([name, *values], start=1):
            cell = workbook.active.cell(row_number, column_number, value)
            if isinstance(value, str):
                cell.data_type = "s"
    workbook.save(path)


def write_parquet(columns, path):
    arrays = {name: pyarrow.array(values) for name, values in columns.items()}
    arrays["sex"] = arrays["sex"].dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table(arrays), path)


def encode_cell(name, cell, suffix):
    """The number or text that a Stata, SPSS or SAS file stores."""
    if name == "visit":
        return (cell - SPSS_EPOCH).total_seconds() if suffix == "sav" else (cell - STATA_EPOCH).days
    if name == "sex":
        return next(code for code, text in VALUE_LABELS.items() if text == cell)
    return cell.total_seconds() if name == "stay" else cell


def write_readstat(columns, path):
    suffix = path.suffix[1:]
    frame = pd.DataFrame()
    for name, values in columns.items():
        cells = [None if cell is None else encode_cell(name, cell, suffix) for cell in values]
        is_text = isinstance(cells[0], str)
        frame[name] = [cell or "" for cell in cells] if is_text else np.array(cells, float)
    if suffix == "xpt":
        formats = {"visit": "WORDDATE18.", "stay": "TIME8."}
        pyreadstat.write_xport(frame, path, variable_format=formats)
        return
    write, formats = {
        "dta": (pyreadstat.write_dta, {"visit": "%tdnn/dd/CCYY"}),
        "sav": (pyreadstat.write_sav, {"visit": "EDATE10", "stay": "DTIME12"}),
    }[suffix]
    write(frame, path, variable_format=formats, variable_value_labels={"sex": VALUE_LABELS})


INPUT_WRITERS = {
    "csv": write_delimited,
    "tsv": write_delimited,
    "xlsx": write_workbook,
    "parquet": write_parquet,
    "dta": write_readstat,
    "sav": write_readstat,
    "xpt": write_readstat,
}


def read_delimited(path, sep):
    with path.open(newline="", encoding="utf-8") as file:
        columns = zip(*csv.reader(file, delimiter=sep), strict=True)
    return {
        name: [None if cell == "NA" else unescape_text(cell, sep) for cell in cells]
        for name, *cells in columns
    }


def read_stata(path):
    frame, metadata = pyreadstat.read_dta(path, disable_datetime_conversion=True)
    columns = {name: [None if c == "" else c for c in cells] for name, cells in frame.items()}
    for name, labels in metadata.variable_value_labels.items():
        columns[name] = [labels.get(cell, cell) for cell in columns[name]]
    if metadata.original_variable_types["visit"].startswith("%td"):
        days = columns["visit"]
        columns["visit"] = [None if pd.isna(n) else STATA_EPOCH + timedelta(n) for n in days]
    return columns, frame


def parse_cell(cell, expected_type):
    """A cell as `expected_type`, if it is text or a number that spells a value of that type."""
    if pd.isna(cell):
        return None
    if expected_type is timedelta and isinstance(cell, str):
        hours, minutes, seconds = map(float, cell.lstrip("-").split(":"))
        cell = (3600 * hours + 60 * minutes + seconds) * (-1 if cell.startswith("-") else 1)
    if expected_type is timedelta and isinstance(cell, float):
        return timedelta(seconds=cell)
    if not isinstance(cell, str) or expected_type is str:
        return cell
    return {int: Decimal, float: float, date: date.fromisoformat}[expected_type](cell)


def assert_columns_equal(actual, expected, copy_count, output_name):
    for name, values in expected.items():
        cells = [
            parse_cell(cell, type(values[0])) for cell in pd.Series(actual[name], dtype=object)
        ]
        assert cells == values * copy_count, f"{name} in {output_name}"


@pytest.mark.parametrize("suffix", INPUT_WRITERS)
@settings(max_examples=5)
@given(data=st.data())
def test_unmodelled_columns_round_trip(tmp_path_factory, suffix, data):
    expected = data.draw(generate_columns(suffix))
    directory = tmp_path_factory.mktemp("round_trip")
    INPUT_WRITERS[suffix](MODELLED | expected, directory / f"in.{suffix}")
    model = bi.Model("y ~ x", bi.read(directory / f"in.{suffix}"), conditionals="linear")
    fit = model.fit(seed=1, chains=1, draws=10, progress=False)
    assert_columns_equal(fit.imputations(1)[0], expected, 1, "imputations")
    assert_columns_equal(fit.to_long(1), expected, 2, "to_long")

    fit.save(directory / "fit.nc", keep_columns="all")
    loaded_fit = bi.load(directory / "fit.nc")
    pd.testing.assert_frame_equal(loaded_fit.to_long(1), fit.to_long(1), check_exact=True)

    for output_suffix in ("csv", "tsv", "parquet", "dta"):
        loaded_fit.export(directory / f"out.{output_suffix}", 1)
    stata_columns, stata_codes = read_stata(directory / "out.dta")
    outputs = {
        "csv": read_delimited(directory / "out.csv", ","),
        "tsv": read_delimited(directory / "out.tsv", "\t"),
        "parquet": pyarrow.parquet.read_table(directory / "out.parquet").to_pydict(),
        "dta": stata_columns,
    }
    for output_name, actual in outputs.items():
        assert_columns_equal(actual, expected, 2, output_name)
    if suffix in ("dta", "sav"):
        codes = [cell and encode_cell("sex", cell, suffix) for cell in expected["sex"]]
        assert [parse_cell(code, int) for code in stata_codes["sex"]] == codes * 2
