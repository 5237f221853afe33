"""The user's codes for missing values, such as -99."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.missing_code_detection import find_sentinels
from bayesimp.data.table import format_number_label
from bayesimp.errors import DataError, format_unknown_name_error

type MissingCode = str | float


def resolve_missing_codes(
    na_values: Any, names: Sequence[str], levels: Mapping[str, Sequence[Any]]
) -> dict[str, list[MissingCode]]:
    """A dict gives codes by column, and under "*" for all. Declared levels are never missing."""
    codes_by_column = na_values if isinstance(na_values, Mapping) else {"*": na_values}
    for name in codes_by_column.keys() - {"*", *names}:
        raise DataError(f"In na_values: {format_unknown_name_error('column', name, names)}")
    return {
        name: [
            code
            for code in _to_code_list(codes_by_column.get("*"))
            + _to_code_list(codes_by_column.get(name))
            if code not in levels.get(name, ()) and _to_float(code) not in levels.get(name, ())
        ]
        for name in names
    }


def _to_code_list(codes: Any) -> list[MissingCode]:
    is_iterable = isinstance(codes, Iterable) and not isinstance(codes, str)
    code_list = [] if codes is None else list(codes) if is_iterable else [codes]
    if not all(isinstance(code, str | Real) for code in code_list):
        raise DataError(
            f"na_values must be a list such as [-99, '?'], or a dict of them; got {codes!r}."
        )
    return code_list


def _to_float(cell: Any) -> float:
    try:
        return np.nan if isinstance(cell, bool | np.bool_) else float(cell)
    except TypeError, ValueError:
        return np.nan


def is_missing_code(cells: Sequence[Any] | np.ndarray, codes: Sequence[MissingCode]) -> np.ndarray:
    """Text matches as written, and numbers by value, in single precision too."""
    numbers = np.array([_to_float(code) for code in codes])
    with np.errstate(over="ignore"):
        numbers = np.r_[numbers, numbers[numbers % 1 > 0].astype(np.float32)]
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        return np.isin(cells, numbers)
    is_text_match = [isinstance(cell, str) and cell.strip() in codes for cell in cells]
    return np.array(is_text_match, bool) | np.isin([_to_float(cell) for cell in cells], numbers)


def mask_missing_codes(series: pd.Series, codes: Sequence[MissingCode]) -> pd.Series:
    """The column with its codes and its blank text missing."""
    codes = [*codes, ""]
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories
        return series.cat.remove_categories(categories[is_missing_code(list(categories), codes)])
    if series.dtype.kind in "iuf":
        return series.mask(is_missing_code(series.to_numpy(float, na_value=np.nan), codes))
    if pd.api.types.infer_dtype(series) not in ("string", "decimal"):
        return series
    cell_indices, cells = series.factorize()
    return series.mask(np.r_[is_missing_code(list(cells), codes), False][cell_indices])


def describe_undeclared_codes(name: str, series: pd.Series) -> str:
    """A notice if the column seems to hold sentinel values such as -99, or else ""."""
    if series.dtype.kind not in "iuf":
        return ""
    values = series.to_numpy(float, na_value=np.nan)
    if not (sentinels := find_sentinels(values)):
        return ""
    description = _describe_sentinels(name, values, sentinels)
    return f"{description} If that is a code for missing, give it in na_values."


def read_valid_values(valid_values: Any, names: Sequence[str]) -> dict[str, list[float]]:
    """For each of `names`, the numbers in `valid_values`, which takes the forms of `na_values`."""
    by_column = valid_values if isinstance(valid_values, Mapping) else {"*": valid_values}
    numbers = {}
    for name, entry in by_column.items():
        if str(name) not in ("*", *names):
            raise DataError(f"In valid_values: {format_unknown_name_error('column', name, names)}")
        values = list(entry) if pd.api.types.is_list_like(entry) else [entry]
        numbers[str(name)] = [] if entry is None else [_to_float(value) for value in values]
        if not np.isfinite(numbers[str(name)]).all():
            raise DataError(
                "valid_values must be a list of numbers such as [-99], or a dict of such lists by "
                f"column; got {entry!r}."
            )
    return {name: numbers.get("*", []) + numbers.get(name, []) for name in names}


@contextmanager
def refuse_sentinels(messages: Iterable[str]) -> Iterator[None]:
    """Raise the first of `messages` that is not empty, after the checks in the block.

    A code often fails one of those too, as -99 under a log does, and then both causes are given.
    """
    message = next(filter(None, messages), "")
    try:
        yield
    except DataError as error:
        if message:
            raise DataError(f"{error} {message}") from None
        raise
    if message:
        raise DataError(message)


def format_sentinel_error(
    name: str, values: np.ndarray, sentinels: Sequence[float], valid_values: Sequence[float]
) -> str:
    """The error for the `sentinels` of column `name` that are not in `valid_values`, or ""."""
    is_valid = is_missing_code(np.array(sentinels, float), valid_values)
    undeclared = [value for value, valid in zip(sentinels, is_valid, strict=True) if not valid]
    if not undeclared:
        return ""
    list_text = f"[{', '.join(map(_format_sentinel, undeclared))}]"
    return (
        f"{_describe_sentinels(name, values, undeclared)} If that is a code for missing, read the "
        f"file with na_values={{{name!r}: {list_text}}} or replace it with NaN. If it is a real "
        f"value, pass valid_values={{{name!r}: {list_text}}}. On the command line, these are "
        "--na-values and --valid-values."
    )


def _format_sentinel(value: float) -> str:
    return format_number_label(round(value, 2))


def _describe_sentinels(name: str, values: np.ndarray, sentinels: Sequence[float]) -> str:
    is_sentinel = np.isin(values, sentinels)
    others = values[~is_sentinel & np.isfinite(values)]
    row_count = int(is_sentinel.sum())
    other_range = (
        f", and otherwise from {others.min():g} to {others.max():g}" if len(others) else ""
    )
    return (
        f"{name!r} is {' or '.join(map(_format_sentinel, sentinels))} in {row_count:,} "
        f"row{'s' * (row_count > 1)}{other_range}."
    )
