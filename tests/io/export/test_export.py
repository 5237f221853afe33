"""The long form, and the files that hold it."""

import csv
import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from csv_escaping import unescape_text
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_fits import archive
from saved_fits.kinds import plain_data
from saved_fits.test_columns import ARRAYS, CELLS, COLUMNS_ONLY, objects

import bayesimp as bi
from bayesimp.io.export.delimited import escape_formulas

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesimp.Notice", "ignore::bayesimp.ConvergenceWarning"
)


@cache
def load_saved_fit(kind="plain"):
    return bi.load(archive.get_directory(1) / f"{kind}.nc")


def fit_with_columns(frame):
    """A fit whose data have these columns beside a modelled one."""
    frame = frame.copy()
    frame.insert(0, "z", np.arange(len(frame)) ** 2.0)
    return bi.Model("z ~ 1", frame).fit(seed=1, chains=1, draws=10, progress=False)


@pytest.mark.parametrize("kind", ["plain", "blank", "trial", "shifted", "survival"])
def test_the_long_form_stacks_the_imputations_under_the_data(kind):
    fit = load_saved_fit(kind)
    long = fit.to_long(3)
    frames = fit.imputations(3)
    if kind == "trial":  # the long form imputes what was withheld after an event
        withheld = np.isfinite(fit._draws.table.visits.withheld)
        draws = long.y.to_numpy().reshape(4, -1)
        assert np.isnan(draws[0, withheld]).all()
        frames = [f.assign(y=f.y.mask(withheld, y)) for f, y in zip(frames, draws[1:], strict=True)]
    parts = [part for _, part in long.groupby(".imp")]
    assert list(long.columns[:2]) == [".imp", ".id"] and long[".imp"].is_monotonic_increasing
    assert parts[0][".id"].is_unique
    for part, frame in zip(parts[1:], frames, strict=True):
        assert part[".id"].tolist() == parts[0][".id"].tolist()
        frame = frame.astype({"rare": bool}) if kind == "plain" else frame
        pd.testing.assert_frame_equal(part[frame.columns].set_axis(frame.index), frame)
    original = parts[0][frames[0].columns].set_axis(frames[0].index)
    assert original.isna().any(axis=None)
    assert ((original == frames[0]) | original.isna()).all(axis=None)
    if kind == "plain":
        assert (original.isna() == plain_data().isna()).all(axis=None)


@pytest.mark.parametrize(
    ("index", "ids", "more"),
    [
        (pd.Index([9, 4, 7], name="who"), [9, 4, 7], {}),
        (pd.Index([9, 9, 7]), [1, 2, 3], {"index": [9, 9, 7]}),
        (pd.Index(["a", "b", "c"], name="z"), [1, 2, 3], {"z_2": ["a", "b", "c"]}),
        (
            pd.MultiIndex.from_arrays([[1, 1, 2], [1, 2, 1]], names=["who", None]),
            [1, 2, 3],
            {"who": [1, 1, 2], "level_1": [1, 2, 1]},
        ),
    ],
)
def test_the_index_is_never_lost(index, ids, more):
    fit = fit_with_columns(pd.DataFrame({".id": [5, 5, 6]}, index))
    with pytest.warns(bi.Notice, match="'.id' is renamed '.id_2'"):
        long = fit.to_long(1)
    expected = {".imp": [1] * 3, ".id": ids, **more, "z": [0, 1, 4], ".id_2": [5, 5, 6]}
    assert list(long[3:].to_dict("list").items()) == list(expected.items())


@pytest.mark.parametrize(("suffix", "sep"), [("csv", ","), ("TSV", "\t")])
def test_text_files_keep_every_digit_and_write_na(tmp_path, suffix, sep):
    load_saved_fit().export(tmp_path / f"long.{suffix}", 2)
    actual = pd.read_csv(
        tmp_path / f"long.{suffix}",
        sep=sep,
        na_values="NA",
        keep_default_na=False,
    )
    long = load_saved_fit().to_long(2)
    assert list(actual.columns) == list(long.columns)
    names = [".imp", ".id", "patient", "y", "x", "smoker", "site", "dose", "count"]
    pd.testing.assert_frame_equal(
        actual[names].astype(long.dtypes[names]), long[names], rtol=1e-14, atol=0
    )


def test_formulas_are_escaped(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1", "'=1", "NA"]
    harmless = ["-", "++", "-5", "+1.5e3", "'s", "a=b", 'a,"b"\nc', "a, -5", "", "NAN"]
    texts = risky + harmless
    fit = fit_with_columns(
        pd.DataFrame({"=name": texts, "level": pd.Categorical(texts), "n": -1.5})
    )

    def write_and_read(**options):
        fit.export(tmp_path / "long.csv", 1, **options, overwrite=True)
        with (tmp_path / "long.csv").open(newline="", encoding="utf-8") as file:
            return list(zip(*csv.reader(file), strict=True))[3:]

    with pytest.warns(bi.Notice, match="In '=name', 'level', an apostrophe"):
        name, level, number = write_and_read()
    assert list(name) == ["'=name", *[*(f"'{text}" for text in risky), *harmless] * 2]
    assert level[1:] == name[1:] and set(number[1:]) == {"-1.5"}
    with warnings.catch_warnings(action="error", category=bi.Notice):
        assert list(write_and_read(escape=False)[0]) == ["=name", *texts * 2]


@settings(max_examples=200)
@given(st.text("'\"=+-@ \t\r\n;,NA1.", max_size=7), st.sampled_from(",\t"))
def test_escaping_can_be_undone(text, sep):
    assert unescape_text(escape_formulas(text, sep), sep) == text


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_no_separator_exposes_a_formula(tmp_path, suffix):
    separators = [",", ";", "\t", "\n", "\r", "\r\n"]
    formulas = ["=1+1", '"=1+1"', " @SUM(A1)", "-1", "+A1", "\t=1"]
    texts = [f"fine{sep}{formula}{sep}x" for sep in separators for formula in formulas]
    data = pd.DataFrame({"a;=1": texts, "b,=1\n@x": pd.Categorical(texts)})
    fit_with_columns(data).export(tmp_path / f"long.{suffix}", 1)
    for delimiter in ",;\t":
        with (tmp_path / f"long.{suffix}").open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if re.match(r'[\s"]*[-+=@]', cell)] == []


def test_csv_has_whole_numbers_and_durations_as_a_statistics_package_shows_them(tmp_path):
    durations = pd.to_timedelta([30 * 3600 + 0.25, None, -90], unit="s")
    fit_with_columns(pd.DataFrame({"id": [1e15 + 1, np.nan, 7], "stay": durations})).export(
        tmp_path / "a.csv", 1
    )
    exported = pd.read_csv(tmp_path / "a.csv", dtype=str, keep_default_na=False)[:3]
    assert exported["id"].tolist() == ["1000000000000001", "NA", "7"]
    assert exported["stay"].tolist() == ["30:00:00.25", "NA", "-00:01:30"]


def test_parquet_keeps_dtypes(tmp_path):
    with pytest.warns(bi.Notice, match="'band', 'notes', so they are text"):
        load_saved_fit().export(tmp_path / "long.parquet", 2)
    actual = pd.read_parquet(tmp_path / "long.parquet")
    long = load_saved_fit().to_long(2)
    names = long.columns.drop(["band", "notes", "patient", "seen"])
    pd.testing.assert_frame_equal(actual[names], long[names], check_exact=True)
    assert actual.band.cat.ordered and list(actual.band.cat.categories) == ["(-9, 0]", "(0, 9]"]
    assert (actual.seen == long.seen).all() and actual.notes[0] == "1.50"


def test_stata_has_numbers_with_labels(tmp_path):
    load_saved_fit().export(tmp_path / "long.dta", 2)
    (actual, metadata) = pyreadstat.read_dta(tmp_path / "long.dta")
    long = load_saved_fit().to_long(2)
    assert metadata.variable_value_labels["dose"] == {1: "lo", 2: "mid", 3: "hi"}
    for name, series in long.rename(columns={".imp": "_imp", ".id": "_id"}).items():
        if name in ("site", "dose"):
            labels = actual[name].map(metadata.variable_value_labels[name])
            assert labels.fillna("").tolist() == series.astype(object).fillna("").tolist()
        elif series.dtype.kind in "biuf":
            np.testing.assert_array_equal(
                actual[name].astype(float), series.to_numpy(float, na_value=np.nan)
            )


def test_stata_names_and_values_that_do_not_fit(tmp_path):
    data = pd.DataFrame(
        {
            "a b": [1, 2, 3],
            "a_b": pd.Categorical([10, 20, 10]),
            "if": [2**60, 2**60 + 1, 0],
            "_id": [np.inf, 1, 2],
            "größe": pd.to_datetime(["2020-01-02 03:04", None, "1950-01-01 00:00"]),
            2: ["x" * 3000, None, "é"],
            "n" * 40: True,
            "n" * 41: [1.5, -127, 2**31],
        }
    )
    data.attrs["labels"] = {"a_b": "Dose in mg"}
    with pytest.warns(bi.Notice, match="'a b' is a_b_2|'if', '_id': they are text"):
        fit_with_columns(data).export(tmp_path / "long.dta", 1)
    with pd.read_stata(tmp_path / "long.dta", iterator=True) as reader:
        actual = reader.read()[:3]
        labels = reader.variable_labels()
    names = ["a_b_2", "a_b", "_if", "_id_2", "größe", "_2", "n" * 32, "n" * 30 + "_2"]
    assert list(actual.columns) == ["_imp", "_id", "z", *names]
    assert (labels["a_b_2"], labels["a_b"]) == ("a b", "Dose in mg")
    assert actual.a_b.tolist() == [10, 20, 10] and actual["_if"][1] == str(2**60 + 1)
    assert actual["_2"].tolist() == ["x" * 3000, "", "é"]
    assert actual[names[-1]].tolist() == [1.5, -127, 2**31]
    assert actual["größe"].tolist() == data["größe"].tolist()


def test_stata_reports_truncated_times(tmp_path):
    times = pd.to_datetime(["2020-01-01 10:00:00.123456", None, "2020-01-01 10:00:00.5"])
    with pytest.warns(bi.Notice, match="millisecond, so those of 'fine' are cut"):
        fit = fit_with_columns(pd.DataFrame({"fine": times, "coarse": times.floor("ms")}))
        fit.export(tmp_path / "long.dta", 1)


def test_every_column_type_can_be_exported(tmp_path):
    columns = {**ARRAYS, **COLUMNS_ONLY}
    columns |= {
        f"cell{position}": objects([cell, None, cell]) for position, cell in enumerate(CELLS)
    }
    fit = fit_with_columns(pd.DataFrame(columns))
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet, "dta": pd.read_stata}
    for suffix, read in readers.items():
        fit.export(tmp_path / f"long.{suffix}", 1)
        actual = read(tmp_path / f"long.{suffix}")
        assert actual.shape == (6, len(columns) + 3) and actual.z.tolist() == [0, 1, 4] * 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("long.xlsx", {}, r"Use one of \.csv"),
        ("long.csv", {"m": 0}, "whole number"),
        ("long.csv", {"m": 10_000}, "at most"),
        ("long.csv", {"escape": "no"}, "True or False"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, name, options, message):
    with pytest.raises(bi.Error, match=message):
        load_saved_fit().export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
