"""Conversion of a DataFrame to a table, and back to a completed DataFrame."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import encode_column, get_level_values, normalize_storage
from bayesimp.data.table import Column, Table
from bayesimp.errors import DataError, format_unknown_name_error


def to_pandas_frame(data: Any) -> Any:
    """A Polars frame as a pandas one. Anything else is returned as it is.

    An Enum keeps its order, as an ordered categorical. A Categorical has none, and is sorted.
    """
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(data, polars.DataFrame | polars.LazyFrame):
        return data
    data = data.collect() if isinstance(data, polars.LazyFrame) else data
    frame = data.to_pandas()
    for column in data.iter_columns():
        if column.dtype == polars.Categorical:
            frame[column.name] = frame[column.name].astype(object).astype("category")
        elif column.has_nulls() and (column.dtype.is_integer() or column.dtype == polars.Boolean):
            frame[column.name] = pd.array(column.to_list())
    return frame


def get_column_names(frame: pd.DataFrame) -> list[str]:
    """The column labels as text, after checking that `frame` is valid and that they are unique."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"The data must be a pandas or Polars DataFrame, not {type(frame).__name__}. "
            "Build one with pd.DataFrame, or read a file with bi.read."
        )
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError("The columns have several header levels. Give each column one name.")
    if frame.empty:
        empty_axis = "columns" if len(frame) else "rows"
        raise DataError(f"The data have no {empty_axis}. Check how they were read or filtered.")
    names = [str(column) for column in frame.columns.tolist()]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"There are {count} columns named {name!r}. Rename or drop the duplicates.")
    return names


def get_frame_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """A column by its label as text."""
    names = get_column_names(frame)
    if name not in names:
        raise DataError(format_unknown_name_error("column", name, names))
    return _get_column_at(frame, names.index(name))


def get_columns_by_name(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """Every column by its label as text, without the `attrs` that pandas would copy for each."""
    names = get_column_names(frame)
    columns = (series for _, series in pd.DataFrame(frame, copy=False).items())
    return dict(zip(names, columns, strict=True))


def build_table(
    frame: pd.DataFrame, names: Sequence[str], constant_ok: Collection[str] = ()
) -> Table:
    """Type and check the named columns. The others are kept unchecked."""
    index_by_name = {name: index for index, name in enumerate(get_column_names(frame))}
    untyped = Table(_copy_frame(frame), {}, {})
    columns = {}
    values = {}
    for name in names:
        if name not in index_by_name:
            raise DataError(format_unknown_name_error("column", name, index_by_name))
        series = _get_column_at(untyped.frame, index_by_name[name])
        columns[name], values[name] = encode_column(name, series, untyped.format_rows)
        _check_variation(columns[name], values[name], name in constant_ok)
    return Table(untyped.frame, columns, values)


def get_column_levels(table: Table, name: str) -> list[Any]:
    """The objects that a column's levels stand for, in the same order."""
    return get_level_values(table.columns[name], get_frame_column(table.frame, name))


def build_completed_frame(
    table: Table, imputations: Mapping[str, np.ndarray], continuous: Collection[str]
) -> pd.DataFrame:
    """A new frame in which the missing values of each column are set from `imputations`, by row.

    Dtypes are kept, except that an integer column becomes float if it is named in `continuous`,
    and a numeric dtype is widened where it cannot hold a draw.
    """
    frame = _copy_frame(table.frame)
    names = get_column_names(frame)
    for name, draws in imputations.items():
        is_missing = table.get_frame_missing_mask(name)
        if not is_missing.any():
            continue
        index = names.index(name)
        column = table.columns[name]
        draws = np.asarray(draws, dtype=float)
        stored = _get_column_at(table.frame, index)
        series = normalize_storage(stored)
        if column.kind == "numeric":
            array = _fill_numbers(series, is_missing, draws, name in continuous)
        else:
            array = _fill_levels(
                series, is_missing, np.nan_to_num(draws, nan=-1).astype(np.intp), column
            )
        if isinstance(stored.dtype, pd.SparseDtype):
            array = pd.arrays.SparseArray(array, fill_value=stored.dtype.fill_value)
        elif series is not stored:
            array = pd.array(array, dtype=stored.dtype)
        # Without an explicit dtype, pandas would turn an object column of text into `str`.
        frame.isetitem(index, pd.Series(array, frame.index, dtype=array.dtype, copy=False))
    return frame


def _copy_frame(frame: pd.DataFrame) -> pd.DataFrame:
    copy = frame.copy()
    copy.index = frame.index.copy(deep=True)
    copy.columns = frame.columns.copy(deep=True)
    return copy


def _get_column_at(frame: pd.DataFrame, index: int) -> pd.Series:
    return frame.iloc[:, index]


def _check_variation(column: Column, values: np.ndarray, constant_ok: bool) -> None:
    observed = values[~np.isnan(values)]
    if not observed.size:
        raise DataError(
            f"Column {column.name!r} is missing in every row, so nothing can be learned about it. "
            "Check the column, or leave it out of the model."
        )
    if not constant_ok and observed.min() == observed.max():
        value = repr(column.levels[int(observed[0])]) if column.levels else f"{observed[0]:g}"
        raise DataError(
            f"Column {column.name!r} is constant: every observed value is {value}. "
            "Check the column, or leave it out of the model."
        )


def _fill_levels(
    series: pd.Series, is_missing: np.ndarray, level_indices: np.ndarray, column: Column
) -> Any:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.array.codes.copy()
        codes[is_missing] = level_indices
        return pd.Categorical.from_codes(codes, dtype=series.dtype)
    array = series.array.copy()
    array[is_missing] = pd.array(get_level_values(column, series), dtype=series.dtype).take(
        level_indices, allow_fill=True
    )
    return array


def _fill_numbers(
    series: pd.Series, is_missing: np.ndarray, draws: np.ndarray, is_continuous: bool
) -> Any:
    if (is_empty := np.isnan(draws)).any():  # where a follow-up does not apply
        if is_empty.all():
            return series.array.copy()
        is_missing = is_missing.copy()
        is_missing[is_missing] = ~is_empty
        draws = draws[~is_empty]
    is_integral = not is_continuous and bool(
        np.all((draws == np.rint(draws)) & (np.abs(draws) < 2.0**63))
    )
    if series.dtype == object:
        array = series.to_numpy(copy=True)
        has_integers = is_integral and pd.api.types.infer_dtype(array[~is_missing]) == "integer"
        array[is_missing] = (draws.astype(np.int64) if has_integers else draws).tolist()
        return array
    storage_dtype = np.dtype(getattr(series.dtype, "numpy_dtype", series.dtype))
    promoted_dtype = _promote_dtype(storage_dtype, draws, is_integral)
    if promoted_dtype == storage_dtype:
        array = series.array.copy()
    elif isinstance(series.dtype, pd.ArrowDtype):
        array = series.array.astype(f"{promoted_dtype}[pyarrow]")
    elif isinstance(series.dtype, np.dtype):
        array = series.array.astype(promoted_dtype)
    else:
        array = series.array.astype(promoted_dtype.name.capitalize())
    array[is_missing] = draws.astype(promoted_dtype)
    return array


def _promote_dtype(storage_dtype: np.dtype, draws: np.ndarray, is_integral: bool) -> np.dtype:
    """`storage_dtype` if it holds the draws without wrapping, overflowing or truncating."""
    if storage_dtype.kind in "iu" and is_integral:
        limits = np.iinfo(storage_dtype)
        is_in_range = limits.min <= draws.min() and draws.max() <= limits.max
        return storage_dtype if is_in_range else np.dtype(np.int64)
    if storage_dtype.kind == "f" and np.abs(draws).max() <= float(np.finfo(storage_dtype).max):
        return storage_dtype
    return np.dtype(np.float64)
