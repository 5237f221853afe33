"""Whatever a frame holds comes back exactly, or as the nearest plain value with a notice."""

import datetime as dt
import enum
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesimp as bi
from bayesimp.io.fit_file.frame_codec import decode_frame, encode_frame
from bayesimp.io.fit_file.manifest import deserialize_tree, serialize_tree

PARIS = ZoneInfo("Europe/Paris")
DAYS = pd.date_range("2024-10-26 02:30", periods=3)
CELLS = [
    *(None, np.nan, pd.NA, pd.NaT, True, 1, 1.0, -0.0, "1", "", "a\0b", "\ud83d\ude00", b"\0\xff"),
    *(10**30, np.inf, 1j, Decimal("1.50"), Fraction(1, 3), UUID(int=5), Path("a/b")),
    *(np.float32(0.1), np.int8(3), np.bool_(True), np.str_("s"), np.longdouble(1) / 3),
    *(np.datetime64("2020-01-02"), np.arange(4).reshape(2, 2), np.array(["a", None])),
    *(dt.date(1, 2, 3), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3)),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-5), "EST")),
    *(pd.Timestamp("2020-01-01 00:00:00.000000001", tz=PARIS), pd.Timedelta(5, "ns")),
    *(pd.Period("2020Q1"), pd.Interval(0, 1, "both")),
    *([1, ("a", None)], {"array": "<f8", 1: {2}}, frozenset([1]), ["NA"], []),
]
ARRAYS = {
    **{
        name: pd.array([1, 0, 1], name)
        for name in ["int8", "uint64", "float32", "complex128", "bool", "Sparse[int]"]
    },
    **{
        name: pd.array([1, None, 0], name)
        for name in ["Int8", "UInt64", "Float32", "boolean", "Sparse[float]", "int16[pyarrow]"]
    },
    **{
        name: pd.array(["é", None, "a\0b"], name)
        for name in ["str", "string[python]", "string[pyarrow]", "large_string[pyarrow]", "object"]
    },
    "naive": DAYS.as_unit("s").insert(1, pd.NaT)[:3].array,
    "zoned": DAYS.tz_localize("UTC").tz_convert(PARIS).insert(1, pd.NaT)[:3].array,
    "offset": DAYS.tz_localize("+05:30").array,
    "durations": (DAYS - DAYS[1]).array,
    "periods": pd.array(["2020Q1", None, "1999Q4"], "period[Q-MAR]"),
    "intervals": pd.arrays.IntervalArray.from_breaks(
        DAYS.tz_localize("UTC").append(DAYS[-1:].shift(1).tz_localize("UTC"))
    ),
    "ordered": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "bands": pd.cut([1, 5, 99], [0, 2.5, 10]),
    "mixed levels": pd.Categorical([1, "1", (1, 2)]),
    "dictionary": pd.arrays.ArrowExtensionArray(pa.array(["a", None, "a"]).dictionary_encode()),
    "decimal": pd.arrays.ArrowExtensionArray(pa.array([Decimal("1.50"), None, Decimal(2)])),
}
COLUMNS_ONLY = {
    "half": np.array([0.1, np.nan, 3], np.float16),
    "long": np.array([1, 2, np.nan], np.longdouble) / 3,
    "lists": pd.arrays.ArrowExtensionArray(pa.array([[1], None, []])),
}


def round_trip(frame):
    tree, notices = encode_frame(frame)
    manifest, buffer, variables = serialize_tree(tree)
    arrays = {variable.path: variable.values for variable in variables}
    return decode_frame(deserialize_tree(manifest, buffer, arrays.__getitem__)), notices


def assert_round_trip(frame):
    restored, notices = round_trip(frame)
    assert not notices
    pd.testing.assert_frame_equal(
        restored, frame, check_exact=True, check_index_type=True, check_column_type=True
    )


def objects(cells):
    return pd.Series(np.fromiter(cells, object), dtype=object)


@pytest.mark.parametrize("name", [*ARRAYS, *COLUMNS_ONLY])
def test_dtypes_are_restored(name):
    array = (ARRAYS | COLUMNS_ONLY)[name]
    dtype = getattr(array.dtype, "numpy_dtype", None) if name == "object" else None
    frame = pd.DataFrame({"x": pd.Series(array, dtype=dtype)})
    assert_round_trip(frame)
    if name in ARRAYS:
        assert_round_trip(frame.set_axis(pd.Index(frame.x, frame.x.dtype)))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 4, -2, name=("a", 1)),
        pd.Index([(1, "a"), (2, "b"), (1, "a")], tupleize_cols=False),
        pd.MultiIndex.from_arrays([["a", None, "a"], DAYS], names=["who", None]),
        pd.date_range("2020-01-31", periods=3, freq="ME", tz=PARIS),
        pd.timedelta_range("1h", periods=3, freq="90min"),
    ],
)
def test_indexes_are_restored(index):
    assert_round_trip(pd.DataFrame([[1, 2.5]] * 3, index, pd.Index([7, "b"], name="items")))


@pytest.mark.parametrize(
    "array",
    [
        pd.array(["\ud800", None, "a"], "string[python]"),
        np.array(["a", np.nan, None], object),
        np.array([b"[1]", None, b"\xff"], object),
        pd.Categorical([None] * 3),
        pd.Categorical([0, None, 2], pd.RangeIndex(5)),
        pd.Categorical(ARRAYS["decimal"]),
        pd.arrays.FloatingArray(np.array([np.nan, 1, 2]), np.array([False, True, False])),
        pd.arrays.ArrowExtensionArray(pa.array([bytes(16), None, b"a" * 16], pa.uuid())),
        pd.arrays.ArrowExtensionArray(pa.array([b"[1]", None, b""], pa.large_binary())),
        pd.arrays.ArrowExtensionArray(
            pa.chunked_array([pa.array(part).dictionary_encode() for part in (["a"], ["b", "a"])])
        ),
        pd.cut([1, np.nan, 5], [0, 2.5, 10]).astype(pd.IntervalDtype("float64", "right")),
    ],
)
def test_values_that_arrow_would_convert_are_restored(array):
    series = pd.Series(array, dtype=array.dtype)
    assert_round_trip(pd.concat([series, series], axis=1, keys=["x", "x"]))


@pytest.mark.parametrize("name", [name for name in ARRAYS if name != "dictionary"])
def test_every_dtype_is_restored_as_a_level_of_a_multiindex(name):
    index = pd.MultiIndex.from_arrays([ARRAYS[name], [1, 1, 2]])
    assert_round_trip(pd.DataFrame({"x": [1, 2, 3]}, index))


def test_a_masked_value_is_not_stored():
    array = pd.arrays.IntegerArray(np.frombuffer(b"a secret", np.int64), np.array([True]))
    tree, _ = encode_frame(pd.DataFrame({"x": array}))
    assert b"secret" not in tree["data"].values.tobytes()


def make_frame_of_every_dtype(row_count):
    rows = np.arange(row_count) % 3
    arrays = (ARRAYS | COLUMNS_ONLY).items()
    frame = pd.DataFrame({name: pd.Series(array).array.take(rows) for name, array in arrays})
    frame["cells"] = objects((CELLS * row_count)[:row_count])
    frame.index = pd.MultiIndex.from_arrays([ARRAYS["ordered"].take(rows), range(row_count)])
    frame.attrs = {"nested": [np.arange(4).reshape(2, 2), "ndarray"]}
    return frame


def test_every_dtype_is_restored_from_format_1():
    """`columns.nc` is `trial.nc` with these columns added, saved by the same version."""
    frame = bi.load(Path(__file__).with_name("format-1") / "columns.nc")._draws.table.frame
    expected = make_frame_of_every_dtype(len(frame))
    assert list(map(repr, frame["cells"])) == list(map(repr, expected.pop("cells")))
    assert repr(frame.attrs) == repr(expected.attrs)
    frame.attrs = expected.attrs = {}
    pd.testing.assert_frame_equal(frame[expected.columns], expected, check_exact=True)


def test_objects_keep_their_types():
    frame = objects(CELLS).to_frame().set_flags(allows_duplicate_labels=False)
    frame.attrs = {"labels": {"x": "Age"}, 3: (dt.date(2020, 1, 1), np.nan)}
    restored, notices = round_trip(frame)
    assert not notices and not restored.flags.allows_duplicate_labels
    assert [(type(c), repr(c)) for c in restored[0]] == [(type(c), repr(c)) for c in CELLS]
    assert repr(restored.attrs) == repr(frame.attrs)


@settings(max_examples=60)
@given(
    st.recursive(
        st.one_of(
            *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
            *(st.decimals(), st.datetimes(timezones=st.none() | st.just(PARIS)), st.timedeltas()),
        ),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_nested_builtin_values_are_restored(cell):
    restored, notices = round_trip(objects([cell]).to_frame())
    assert (repr(restored.iat[0, 0]), notices) == (repr(cell), [])


@dataclass(frozen=True)
class Arm:
    name: str


class Grade(enum.IntEnum):
    LOW = 1
    MIDDLE = 2
    HIGH = 3


class Opaque:
    def __str__(self):
        return "opaque"


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_each_lossy_part_has_a_notice():
    cycle = []
    cycle.append(cycle)
    zoned = DAYS.tz_localize("UTC").tz_convert(tz.gettz("Europe/Paris"))
    frame = pd.DataFrame(
        {
            "fine": 1,
            "odd": objects([Opaque(), OrderedDict(a=1), cycle]),
            "unprintable": objects([Unprintable(), np.str_(""), zoned[1].to_pydatetime()]),
            "twins": pd.Categorical([Opaque(), None, Opaque()]),
            "zoned": zoned,
        }
    )
    frame.index = pd.bdate_range("2024-01-01", periods=3, freq="C", holidays=["2024-01-02"])
    frame.attrs["by"] = Opaque()
    restored, notices = round_trip(frame)
    parts = ["the index", *(f"column {name!r}" for name in frame.columns[1:]), "attrs"]
    assert [notice.split(",")[0] for notice in notices] == [f"In {part}" for part in parts]
    assert restored.odd.tolist() == ["opaque", {"a": 1}, ["[[...]]"]]
    assert restored.unprintable.iloc[2].timestamp() == zoned[1].timestamp()
    assert restored.twins.cat.codes.tolist() == [0, -1, 0]
    assert (restored.zoned.array == zoned).all() and restored.index.equals(frame.index)


def test_modelled_objects_are_imputed_as_their_labels(tmp_path, rng):
    data = pd.DataFrame(
        {
            "y": rng.normal(size=60),
            "arm": objects([*map(Arm, "caa"), None] * 15),
            "grade": objects([*Grade, None, Grade.LOW] * 12),
        }
    )
    fit = bi.Model("y ~ arm + grade", data, conditionals="linear").fit(1, 50, progress=False)
    with pytest.warns(bi.Notice, match="values of type (Arm are saved as str|Grade .* as int)"):
        fit.save(tmp_path / "fit.nc")
    with pytest.warns(bi.Notice, match="column '(arm|grade)'"):
        (restored,) = bi.load(tmp_path / "fit.nc").imputations(1)
    (expected,) = fit.imputations(1)
    assert restored.arm.tolist() == [str(cell) for cell in expected.arm]
    assert restored.grade.tolist() == expected.grade.tolist()
    with warnings.catch_warnings(), pytest.raises(bi.Notice):
        warnings.simplefilter("error")
        fit.save(tmp_path / "strict.nc")
    assert (tmp_path / "strict.nc").exists()
