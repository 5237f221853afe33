import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal

from bayesimp.data.frames import (
    build_completed_frame,
    build_table,
    get_column_levels,
    get_column_names,
)
from bayesimp.data.table import Column
from bayesimp.errors import DataError

NAN = np.nan


def build_column_table(cells, dtype=None, **options):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=dtype)})
    frame.index += 10
    return build_table(frame, ["x"], **options)


def complete_column(cells, dtype, draws, continuous=()):
    return build_completed_frame(
        build_column_table(cells, dtype), {"x": np.array(draws, float)}, continuous
    )["x"]


@pytest.mark.parametrize("missing_value", [None, NAN, pd.NA, pd.NaT])
@pytest.mark.parametrize(
    ("cells", "kind", "levels", "values"),
    [
        ([2, 0.5], "numeric", (), [2, 0.5]),
        ([Decimal("1.5"), np.int8(3)], "numeric", (), [1.5, 3]),
        (["b", "a"], "nominal", ("a", "b"), [1, 0]),
        ([True, False], "nominal", ("False", "True"), [1, 0]),
        (["none", 2.0], "nominal", ("2", "none"), [1, 0]),
    ],
)
def test_object_columns_are_typed_by_their_cells(cells, kind, levels, values, missing_value):
    table = build_column_table([*cells, missing_value], object)
    assert table.columns["x"] == Column("x", kind, levels)
    np.testing.assert_array_equal(table.values["x"], [*values, NAN])


def test_a_categorical_keeps_its_order_and_unused_levels():
    table = build_column_table(pd.Categorical([1.0, None, 3.0], [3.0, 2.5, 1.0], ordered=True))
    assert table.columns["x"] == Column("x", "ordinal", ("3", "2.5", "1"))
    assert get_column_levels(table, "x") == [3.0, 2.5, 1.0]
    np.testing.assert_array_equal(table.values["x"], [2, NAN, 0])


@pytest.mark.parametrize("cells", [["1", "2", "3+"], ["AA", "Aa"], ["2020-01-01", "2021-01-01"]])
def test_categorical_skips_the_label_checks(cells):
    assert build_column_table(cells, "category").columns["x"].levels == tuple(cells)


@pytest.mark.parametrize(
    "cells", [["<1", ">=1"], ["0", "1-5", "6+"], ["+", "-"], ["10 mg", "20 mg"], ["May", "June"]]
)
def test_labels_with_digits_or_signs_are_labels(cells):
    assert build_column_table(cells).columns["x"].levels == tuple(sorted(cells))


def test_labels_are_the_original_objects():
    assert get_column_levels(build_column_table(["b", 7, "a"], object), "x") == [7, "a", "b"]
    assert get_column_levels(
        build_column_table([True, None], "boolean", constant_ok=["x"]), "x"
    ) == [
        False,
        True,
    ]
    assert get_column_levels(build_column_table([1, 2]), "x") == []


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1, np.inf, -np.inf], "infinite in row 11 and 1 more"),
        ([NAN, NAN], "missing in every row"),
        ([None, None], "missing in every row"),
        (pd.Categorical([None, None], ["a", "b"]), "missing in every row"),
        ([3, 3, None], "constant: every observed value is 3"),
        (pd.Categorical(["a", "a"], ["a", "b"]), "constant: every observed value is 'a'"),
        (pd.to_datetime([None, "2020-01-02"]), "dates.*row 11"),
        (pd.period_range("2020", periods=2), "dates"),
        (pd.to_timedelta([1, 2], "D"), "dates"),
        ([1, datetime.date(2020, 1, 1)], "dates.*row 11"),
        (["2020-01-31T10:00", "2020-02-01T11:00"], "dates"),
        (["31.01.2020", "1.2.2020"], "dates"),
        (["1/31/20", "2/1/20"], "dates"),
        (["31JAN2020", "Feb 1, 2020"], "dates"),
        ([1j, 2], "complex"),
        (["a", [1, 2]], "list in row 11"),
        ([1, {"a": 1}], "dict in row 11"),
        (["<0.1"] * 5 + ["0.3", "0.4"], "'<0.1' in row 10 and 4 more.*detection"),
        ([1.5, 2, "n/a"], "'n/a' in row 12.*na_values"),
        (["0", "1", "?"], r"'\?' in row 12"),
        (["1", "2,5", "3,25"], "'2,5' in row 11.*decimal=','"),
        (["(0.5)", "(1.5)", "2"], r"'\(0.5\)' in row 10"),
        (["0.5-", "1.5-", "2"], "'0.5-' in row 10"),
        (["12%", "15%"], "'12%' in row 10"),
        (["1", "2.5"], "to_numeric"),
        (["male", "female", "Male"], "'male' in row 10, and 'Male' in row 12"),
        (["a", "b", "a "], "case or spaces"),
        (["never", "never."], "a final dot"),
        (["caf\u00e9", "cafe\u0301"], "encoded"),
        (["a", "b", " "], "row 12, which probably means missing"),
        (pd.Categorical(["a", "b", ""]), "row 12, which probably means missing"),
        ([None, "a", "b", 1, "1"], "row 14: both are written '1'"),
        (pd.Categorical([1, "1"]), "both are written '1'"),
        ([2**60, 2**60 + 1, 0], "too large.*row 10"),
        ([f"id{i}" for i in range(1001)], "1,001 levels.*identifier"),
    ],
)
def test_unusable_columns_are_named(cells, message):
    with pytest.raises(DataError, match=f"Column 'x'.*{message}"):
        build_column_table(cells)


def test_large_integers_that_stay_distinct_are_numbers():
    assert build_column_table([2**60, 2**61]).values["x"].tolist() == [2.0**60, 2.0**61]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"x": [1, 2]}, "DataFrame, not dict"),
        (pd.DataFrame({"x": []}), "no rows"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "2 columns named '1'"),
        (pd.DataFrame({("a", "b"): [1]}), "header levels"),
    ],
)
def test_unusable_frames(frame, message):
    with pytest.raises(DataError, match=message):
        get_column_names(frame)


def test_an_unknown_column_gets_the_nearest_name():
    with pytest.raises(DataError, match="Did you mean 'age'"):
        build_table(pd.DataFrame({"age": [1, 2]}), ["Age"])


NUMBERS = ["float64", "float32", "Float32", "Int8", "UInt16", "Int64", "object", "Sparse[float]"]
CASES = [
    *[(dtype, [0, 1, 7]) for dtype in [*NUMBERS, "int16[pyarrow]", "float32[pyarrow]"]],
    *[(dtype, ["b", "a", "c"]) for dtype in ["object", "str", "string", "large_string[pyarrow]"]],
    *[(dtype, [False, True]) for dtype in ["object", "boolean", "bool[pyarrow]"]],
    ("object", ["b", 7, "a"]),
    (pd.CategoricalDtype(["z", "unused", "a"], ordered=True), ["a", "z"]),
    (pd.CategoricalDtype([3, 1]), [1, 3]),
]


@pytest.mark.parametrize(("dtype", "pool"), CASES, ids=str)
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_masking_and_completing_restores_the_frame(dtype, pool, data):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    extra = data.draw(st.lists(st.sampled_from(pool), max_size=6))
    rows = [(cell, False) for cell in pool] + [(cell, True) for cell in extra]
    rows = data.draw(st.permutations(rows))
    missing_mask = np.array([is_missing for _, is_missing in rows])

    def build_frame(cells):
        result_frame = pd.DataFrame(
            {"when": pd.Timestamp("2020"), 5: pd.Series(cells, dtype=dtype)}
        )
        result_frame["lists"] = [[row] for row in range(len(cells))]
        return result_frame.set_axis(
            pd.MultiIndex.from_arrays([missing_mask, ["same"] * len(cells)])
        )

    complete_frame = build_frame([cell for cell, _ in rows])
    table = build_table(
        build_frame([None if is_missing else cell for cell, is_missing in rows]), ["5"]
    )
    result = build_completed_frame(
        table, {"5": build_table(complete_frame, ["5"]).values["5"][missing_mask]}, ()
    )
    assert_frame_equal(result, complete_frame, check_exact=True)
    assert list(map(type, result[5])) == list(map(type, complete_frame[5]))


@pytest.mark.parametrize(
    ("dtype", "draw", "continuous", "expected"),
    [
        ("Int64", 2.25, ["x"], "Float64"),
        ("Int64", 2, ["x"], "Float64"),
        ("int8[pyarrow]", 2.25, ["x"], "double[pyarrow]"),
        ("object", 2.25, ["x"], "object"),
        ("Int8", 300, [], "Int64"),
        ("UInt8", 256, [], "Int64"),
        ("int8[pyarrow]", 300, [], "int64[pyarrow]"),
        ("Int64", 1e30, [], "Float64"),
        ("float16", 1e6, ["x"], "float64"),
    ],
)
def test_draws_are_never_rounded_or_wrapped(dtype, draw, continuous, expected):
    result = complete_column([1, None, 3], dtype, [draw], continuous)
    assert_series_equal(result, pd.Series([1, draw, 3], [10, 11, 12], expected, "x"))


def test_a_complete_integer_column_stays_integer():
    assert complete_column([1, 2], "Int8", [], ["x"]).dtype == "Int8"


def test_arrow_dictionaries_are_categoricals():
    pa = pytest.importorskip("pyarrow")
    source = pa.array(pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True))
    table = build_column_table(pd.arrays.ArrowExtensionArray(source))
    assert table.columns["x"] == Column("x", "ordinal", ("low", "mid", "high"))
    result = build_completed_frame(table, {"x": np.array([1.0])}, ())
    assert result["x"].tolist() == ["low", "mid", "high"]
    assert result["x"].dtype == table.frame["x"].dtype
    assert build_table(result, ["x"]).columns == table.columns


def test_arrow_decimals_come_back_as_floats():
    pa = pytest.importorskip("pyarrow")
    dtype = pd.ArrowDtype(pa.decimal128(4, 1))
    assert complete_column([Decimal("1.5"), None, Decimal(2)], dtype, [0.125], ["x"]).tolist() == [
        1.5,
        0.125,
        2,
    ]


def test_frames_share_no_memory():
    frame = pd.DataFrame({"x": [1, NAN, 3], "other": pd.array([4, 5, 6])})
    original = frame.copy()
    table = build_table(frame, ["x"])
    first, second = (build_completed_frame(table, {"x": np.array([2.0])}, ["x"]) for _ in range(2))
    assert_frame_equal(frame, original)
    for changed in (frame, first):
        changed["other"].array[0] = 0
        changed.iloc[0, 0] = 0
        changed.index.name = "changed"
    assert_frame_equal(table.frame, original)
    assert_frame_equal(second, original.fillna(2))
    assert table.values["x"][0] == 1
