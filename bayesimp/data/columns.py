"""Infer the type of one pandas column, and encode it as floats."""

import datetime
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Complex, Real
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.label_checks import check_text_labels, make_date_error
from bayesimp.data.read_ambiguities import check_ambiguous_markers
from bayesimp.data.table import Column, format_number_label
from bayesimp.errors import DataError

type RowFormatter = Callable[[np.ndarray], str]

MAX_LEVELS = 1_000

_BOOLEAN_TYPES = (bool, np.bool_)
_NUMBER_TYPES = (Real, Decimal)
_TEMPORAL_TYPES = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    np.datetime64,
    np.timedelta64,
    pd.Period,
)


def format_level(cell: Any) -> str:
    """Write a level as it appears in row names."""
    is_number = isinstance(cell, _NUMBER_TYPES) and not isinstance(cell, _BOOLEAN_TYPES)
    return format_number_label(cell) if is_number else str(cell)  # type: ignore[arg-type]


def normalize_storage(series: pd.Series) -> pd.Series:
    """Unpack sparse and Arrow dictionary storage, which lack much of the array interface."""
    if isinstance(series.dtype, pd.SparseDtype):
        return series.sparse.to_dense()
    if isinstance(series.dtype, pd.ArrowDtype) and series.dtype.type is pd.CategoricalDtype.type:
        return series.array.__arrow_array__().to_pandas()
    return series


def encode_column(
    name: str, series: pd.Series, format_rows: RowFormatter
) -> tuple[Column, np.ndarray]:
    """Type a column, and return it as `Table.values` holds it."""
    series = normalize_storage(series)
    is_observed = ~np.asarray(series.array.isna())
    if isinstance(series.dtype, pd.CategoricalDtype):
        return _encode_categorical(name, series.array, format_rows)
    if series.dtype.kind in "iuf" or not is_observed.any():
        return Column(name, "numeric"), _encode_numeric(name, series, is_observed, format_rows)

    types = _collect_cell_types(name, series, is_observed, format_rows)
    if all(issubclass(kind, _BOOLEAN_TYPES) for kind in types):
        return Column(name, "nominal", ("False", "True")), _to_floats(series, is_observed)
    if all(issubclass(kind, _NUMBER_TYPES) for kind in types):
        return Column(name, "numeric"), _encode_numeric(name, series, is_observed, format_rows)
    check_ambiguous_markers(name, series)
    return _encode_text(name, series, is_observed, types == {str}, format_rows)


def get_level_values(column: Column, series: pd.Series) -> list[Any]:
    """The cells that `column.levels` represent."""
    series = normalize_storage(series)
    if isinstance(series.dtype, pd.CategoricalDtype):
        return list(series.dtype.categories)
    if column.kind == "numeric" or isinstance(series.dtype, pd.StringDtype):
        return list(column.levels)
    # Booleans are the only levels that can go unobserved.
    cells = {"False": False, "True": True} | {
        format_level(cell): cell for cell in series.dropna().unique().tolist()
    }
    if not cells.keys() >= set(column.levels):  # unique() takes True and 1 for the same cell
        cells |= {format_level(cell): cell for cell in series.dropna()}
    return [cells.get(level, level) for level in column.levels]  # `otherwise` may be a new one


def _collect_cell_types(
    name: str, series: pd.Series, is_observed: np.ndarray, format_rows: RowFormatter
) -> set[type]:
    """The Python types in a column, all of which must be numbers or labels."""
    if isinstance(series.dtype, pd.StringDtype):
        return {str}
    # In a typed column, every cell has the type of the first.
    rows = np.flatnonzero(is_observed)[: None if series.dtype == object else 1]
    cells = np.asarray(series.array[rows].astype(object))
    types = set(map(type, cells))
    if unsupported_types := {kind for kind in types if not _is_supported_type(kind)}:
        is_unsupported = np.array([type(cell) in unsupported_types for cell in cells])
        cell = cells[is_unsupported.argmax()]
        location = format_rows(np.isin(np.arange(len(series)), rows[is_unsupported]))
        if isinstance(cell, _TEMPORAL_TYPES):
            raise make_date_error(name, cell, location)
        raise DataError(
            f"Column {name!r} holds a value of type {type(cell).__name__} in {location}. "
            "Put one real number or one label in each cell."
        )
    return types


def _is_supported_type(kind: type) -> bool:
    if issubclass(kind, _TEMPORAL_TYPES):
        return False
    if issubclass(kind, (str, bytes, Real)):
        return True
    return not issubclass(kind, Complex) and not hasattr(kind, "__len__")


def _to_floats(series: pd.Series, is_observed: np.ndarray) -> np.ndarray:
    values = np.full(len(series), np.nan)
    values[is_observed] = np.asarray(series.array[is_observed], dtype=float)
    return values


def _encode_numeric(
    name: str, series: pd.Series, is_observed: np.ndarray, format_rows: RowFormatter
) -> np.ndarray:
    values = _to_floats(series, is_observed)
    if (is_infinite := np.isinf(values)).any():
        raise DataError(
            f"Column {name!r} is infinite in {format_rows(is_infinite)}. "
            "Correct the value, or make it missing."
        )
    is_inexact = np.abs(values) >= 2.0**53
    if is_inexact.any() and series[is_inexact].nunique() > len(np.unique(values[is_inexact])):
        raise DataError(
            f"Column {name!r} has integers too large to tell apart as floats, in "
            f"{format_rows(is_inexact)}. Subtract a constant or, if it is an identifier, leave "
            "it out."
        )
    return values


def _encode_categorical(
    name: str, array: pd.Categorical, format_rows: RowFormatter
) -> tuple[Column, np.ndarray]:
    _check_level_count(name, len(array.categories))
    cells = list(array.categories)
    levels = tuple(map(format_level, cells))
    _check_distinct_labels(name, cells, levels, array.codes, format_rows)
    for index, level in enumerate(levels):
        if not level.strip():
            location = _format_row_suffix(array.codes == index, format_rows)
            raise DataError(
                f"Column {name!r} has the blank category {level!r}{location}, which probably means "
                "missing. Drop it with .cat.remove_categories, or give it a name."
            )
    column = Column(name, "ordinal" if array.ordered else "nominal", levels)
    return column, np.where(array.codes < 0, np.nan, array.codes.astype(float))


def _encode_text(
    name: str,
    series: pd.Series,
    is_observed: np.ndarray,
    is_string: bool,
    format_rows: RowFormatter,
) -> tuple[Column, np.ndarray]:
    if is_string:
        codes, distinct = series.array.factorize()
        distinct_labels = distinct.tolist()
    else:
        codes = np.full(len(series), -1)
        cells = series.array[is_observed].tolist()
        labels = [format_level(cell) for cell in cells]
        codes[is_observed], distinct = pd.factorize(np.array(labels, dtype=object))
        distinct_labels = distinct.tolist()
    check_text_labels(
        name, distinct_labels, lambda text: format_rows(codes == distinct_labels.index(text))
    )
    _check_level_count(name, len(distinct_labels))
    if not is_string:
        _check_distinct_labels(
            name, cells, labels, np.where(is_observed, is_observed.cumsum() - 1, -1), format_rows
        )
    levels = tuple(sorted(distinct_labels))
    level_indices = np.array([*map(levels.index, distinct_labels), np.nan])  # -1 is missing
    return Column(name, "nominal", levels), level_indices[codes]


def _check_level_count(name: str, count: int) -> None:
    if count > MAX_LEVELS:
        raise DataError(
            f"Column {name!r} has {count:,} levels, and at most {MAX_LEVELS:,} can be modelled. "
            "If it is an identifier, leave it out; otherwise merge levels."
        )


def _check_distinct_labels(
    name: str,
    cells: Sequence[Any],
    labels: Sequence[str],
    codes: np.ndarray,
    format_rows: RowFormatter,
) -> None:
    """`codes` gives each row's index in `cells`."""
    index_by_label: dict[str, int] = {}
    for index, text in enumerate(labels):
        first_index = index_by_label.setdefault(text, index)
        if cells[first_index] != cells[index]:
            raise DataError(
                f"Column {name!r} holds {cells[first_index]!r}, and {cells[index]!r}"
                f"{_format_row_suffix(codes == index, format_rows)}: both are written {text!r}. "
                "Merge them, or rename one."
            )


def _format_row_suffix(mask: np.ndarray, format_rows: RowFormatter) -> str:
    return f" in {format_rows(mask)}" if mask.any() else ""
