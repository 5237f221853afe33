"""A column as a Stata variable, in the codes, type and format of the file that it came from."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import format_level
from bayesimp.data.table import Column
from bayesimp.io.export.column_conversion import infer_native_dtype, to_text_series
from bayesimp.io.temporal_encoding import (
    STATA_CLOCK_FORMAT,
    encode_times,
    get_format_name,
    get_time_encoding,
)
from bayesimp.io.variable_metadata import VariableMetadata

MAX_STRING_BYTES = 2045  # a longer string is a strL
CHANGE_MESSAGES = {
    "text": "Stata has no type for the values of {}: they are text.",
    "precision": "Stata keeps times to the millisecond, so those of {} are cut.",
    "duration": "Stata has no type for durations, so those of {} are in seconds.",
    "new_codes": "Some levels of {} have no numeric code in the source file, so they have new "
    "codes. Check the value labels.",
    "no_source": "The levels of {} are coded 1, 2, ... in their order. To keep the codes of a "
    "Stata, SPSS or SAS file, read it with bi.read, and copy its attrs to any merged frame.",
    "order": "The levels of {} keep the source file's codes, which are in another order.",
    "stale_labels": "The values of {} have changed since the file was read, so its value labels "
    "are left out.",
    "invalid_labels": "Stata labels only integers, so some value labels of {} are left out.",
    "missing_codes": "The file's codes for missing values in {} are plain missing values. To keep "
    "them, leave the index and the type of the column as bi.read gave them.",
}
# The values above each maximum stand for the missing values.
_INTEGER_LIMITS = {
    "int8": (-127, 100),
    "int16": (-32_767, 32_740),
    "int32": (-2_147_483_647, 2_147_483_620),
}
_DATE_FORMATS = {
    "ADATE": "%tdNN/DD/CCYY",
    "EDATE": "%tdDD.NN.CCYY",
    "SDATE": "%tdCCYY/NN/DD",
    "MMDDYY": "%tdNN/DD/CCYY",
    "DDMMYY": "%tdDD/NN/CCYY",
    "YYMMDD": "%tdCCYY-NN-DD",
    "E8601DA": "%tdCCYY-NN-DD",
}


@dataclass
class StataVariable:
    """`missing_offsets` is 1 to 26 for .a to .z, and `changes` holds keys of `CHANGE_MESSAGES`."""

    values: pd.Series
    display_format: str = ""
    value_labels: dict[int, str] = field(default_factory=dict)
    string_width: int = 0
    missing_offsets: np.ndarray | None = None
    changes: list[str] = field(default_factory=list)


def convert_column(
    series: pd.Series, modelled: Column | None, source: VariableMetadata | None
) -> StataVariable:
    """`source` is the column's entry from `match_metadata`, if it was read from a typed file."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories
        levels = to_text_series(categories.to_series())
        if categories.dtype.kind not in "biuf" and levels.is_unique:
            indices = series.cat.codes.to_numpy()
            return _convert_levels(indices, list(levels), modelled, source, series.cat.ordered)
        series = series.astype(object)
    series = infer_native_dtype(series)
    if variable := _convert_numbers(series, source) or _convert_times(series, source):
        return variable
    levels = to_text_series(pd.Series(modelled.levels if modelled else (), dtype=object))
    texts = to_text_series(series, bool(len(levels)))
    if len(levels):
        return _convert_levels(pd.Index(levels).get_indexer(texts), list(levels), modelled, source)
    if source and source.category_codes:
        indices, distinct = texts.factorize()
        if all(_find_code(text, source) is not None for text in distinct):
            return _convert_levels(indices, list(distinct), modelled, source)
    variable = _convert_text(texts, source)
    if pd.api.types.infer_dtype(series) != "string" and series.notna().any():
        variable.changes.append("text")
    return variable


def restore_missing_codes(
    variable: StataVariable,
    source: VariableMetadata,
    row_numbers: np.ndarray | None,
    rows_per_copy: int,
) -> None:
    """Put .a to .z, and codes such as 99 for "Refused", back in the cells that are still missing.

    `row_numbers` are those in the file of the first rows of each copy of the data.
    """
    if not source.missing_tags and not source.masked_codes:
        return
    if row_numbers is None or variable.values.dtype == object:
        variable.changes.append("missing_codes")
        return
    is_missing = variable.values.isna().to_numpy()

    def find_cells(rows: list[int]) -> np.ndarray:
        is_listed = np.pad(np.isin(row_numbers, rows), (0, rows_per_copy - len(row_numbers)))
        return np.resize(is_listed, len(is_missing)) & is_missing

    file_labels = dict(source.value_labels)
    for code, rows in source.masked_codes:
        if variable.value_labels.get(code) == file_labels[code]:  # not so in a recoded column
            values = variable.values.to_numpy(float, na_value=np.nan)
            variable.values = _cast_values(
                np.where(find_cells(rows), code, values), source, "double"
            )
    if source.missing_tags:
        variable.missing_offsets = np.zeros(len(is_missing), np.uint8)
        for tag, rows in source.missing_tags.items():
            if tag.isalpha():  # SAS also has ._
                variable.missing_offsets[find_cells(rows)] = _get_missing_offset(tag)


def _convert_text(texts: pd.Series, source: VariableMetadata | None) -> StataVariable:
    texts = texts.where(texts.notna(), "")
    width = max(1, *(len(text.encode()) for text in texts.unique()))
    if source is None or source.storage_type != "string":
        return StataVariable(texts, string_width=width)
    width = max(width, source.string_width or MAX_STRING_BYTES + 1)
    display_format = source.display_format if source.software == "Stata" else ""
    return StataVariable(texts, display_format, string_width=width)


def _convert_numbers(series: pd.Series, source: VariableMetadata | None) -> StataVariable | None:
    """None for anything but numbers that a double holds exactly."""
    kind = series.dtype.kind
    if kind not in "biuf":
        return None
    values = series.to_numpy(float, na_value=np.nan)
    if (np.abs(values) >= (2.0**1023 if kind == "f" else 2**53)).any():
        return None
    default_type = "double" if kind == "f" else "int8"
    variable = StataVariable(_cast_values(values, source, default_type))
    if source is None:
        return variable
    variable.display_format = _get_number_format(source)
    if source.fingerprint:
        # A code that no row had, such as 99 for "Refused", must not label an imputed value.
        unused = [code for code, count, _ in source.fingerprint["codes"] if not count]
        imputed = np.intersect1d(unused, values).tolist() if unused else []
        low, high = source.fingerprint["range"]
        _add_value_labels(variable, source, [code for code in imputed if not low <= code <= high])
    elif source.value_labels:
        variable.changes.append("stale_labels")
    return variable


def _convert_levels(
    indices: np.ndarray,
    levels: Sequence[str],
    modelled: Column | None,
    source: VariableMetadata | None,
    is_ordered: bool = False,
) -> StataVariable:
    """Levels take the file's codes. Without those they count from 1, as Stata imputes no text."""
    codes: list[Any] = [_find_code(level, source) if source else None for level in levels]
    if source and source.storage_type == "string":
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,8}", code or "") for code in codes):
            value_labels = {int(code): level for code, level in zip(codes, levels, strict=True)}
            values = np.array([*map(int, codes), np.nan])[indices]
            return StataVariable(_cast_values(values, None, "int8"), value_labels=value_labels)
        if not modelled and None not in codes:
            variable = _convert_text(
                pd.Series(np.array([*codes, None])[indices], dtype=object), source
            )
            variable.changes.append("invalid_labels")
            return variable
        codes = [None] * len(levels)
    known_codes = [code for code in codes if code is not None]
    next_code = 1
    if source and known_codes:  # a new level never takes a code that had another meaning
        file_codes = [code for code, _ in source.value_labels if not isinstance(code, str)]
        next_code = int(max([*file_codes, *source.category_codes.values(), *known_codes])) + 1
    new_labels = {}
    for index, level in enumerate(levels):
        if codes[index] is None:
            codes[index] = next_code
            new_labels[next_code] = level
            next_code += 1
    values = np.array([*codes, np.nan])[indices]
    if source and known_codes:
        variable = StataVariable(_cast_values(values, source, "int8"), _get_number_format(source))
        _add_value_labels(variable, source)
    else:
        variable = StataVariable(_cast_values(values, None, "int32"))
    variable.value_labels |= new_labels
    if new_labels and source and (source.value_labels or source.category_codes):
        variable.changes.append("new_codes")
    if is_ordered and codes != sorted(codes):
        variable.changes.append("order")
    return variable


def _find_code(text: str, source: VariableMetadata) -> Any:
    """The file's code for a label, or for an unlabelled number that was read as text."""
    if text in source.category_codes:
        return source.category_codes[text]
    if not source.has_number_text:
        return None
    try:
        number = float(text)
    except ValueError:
        return None
    is_unlabelled = number not in source.category_codes.values()
    return (
        number if is_unlabelled and abs(number) < 2**53 and format_level(number) == text else None
    )


def _add_value_labels(
    variable: StataVariable, source: VariableMetadata, excluded_codes: Sequence[float] = ()
) -> None:
    low, high = _INTEGER_LIMITS["int32"]
    for code, text in source.value_labels:
        if isinstance(code, str):
            if re.fullmatch("[a-zA-Z]", code):
                variable.value_labels[high + 1 + _get_missing_offset(code)] = text
        elif code % 1 or not low <= code <= high:
            variable.changes = list({*variable.changes, "invalid_labels"})
        elif code not in excluded_codes:
            variable.value_labels[int(code)] = text


def _get_missing_offset(tag: str) -> int:
    """1 for .a, to 26 for .z."""
    return ord(tag.lower()) - ord("a") + 1


def _convert_times(series: pd.Series, source: VariableMetadata | None) -> StataVariable | None:
    """None for anything but dates, durations and times without a time zone."""
    is_date = series.dtype == object and set(map(type, series.dropna())) == {datetime.date}
    file_encoding = source and get_time_encoding(source.software, source.display_format)
    if is_date or (file_encoding and series.dtype == object and series.isna().all()):
        times = np.array(series.where(series.notna(), None).tolist(), "M8[D]")
    elif isinstance(series.dtype, np.dtype) and series.dtype.kind in "Mm":
        times = series.to_numpy()
    else:
        return None
    is_duration = times.dtype.kind == "m"
    present = ~np.isnat(times)
    if source and file_encoding and source.software == "Stata":
        values = encode_times(times, file_encoding)
        # Any other format would show a duration as a date.
        is_valid = not is_duration or STATA_CLOCK_FORMAT.fullmatch(source.display_format)
        if is_valid and not np.isnan(values[present]).any():
            return StataVariable(_cast_values(values, source, "double"), source.display_format)
    if is_duration:
        return StataVariable(pd.Series(times / np.timedelta64(1, "s")), changes=["duration"])
    is_day = (times == times.astype("M8[D]"))[present].all()
    display_format = "%tc"
    changes = []
    if times.dtype == "M8[D]" or (is_day and file_encoding and file_encoding.kind == "date"):
        format_name = get_format_name(source.display_format) if source else ""
        display_format = _DATE_FORMATS.get(format_name, "%td")
    elif (times != times.astype("M8[ms]"))[present].any():
        times = times.astype("M8[ms]")
        changes = ["precision"]
    encoding = get_time_encoding("Stata", display_format)
    assert encoding is not None
    storage_type = "double" if display_format == "%tc" else "int32"
    values = encode_times(times, encoding)
    return StataVariable(_cast_values(values, None, storage_type), display_format, changes=changes)


def _cast_values(
    values: np.ndarray, source: VariableMetadata | None, default_type: str
) -> pd.Series:
    """In the file's storage type, or else the next wider one that changes no value."""
    storage_type = default_type
    if source and source.software == "Stata" and source.storage_type != "string":
        storage_type = source.storage_type
    observed = values[~np.isnan(values)]
    if storage_type == "float":
        is_in_range = (np.abs(observed) < 2.0**127).all()
        if is_in_range and (observed.astype(np.float32) == observed).all():
            return pd.Series(values.astype(np.float32))
    elif storage_type in _INTEGER_LIMITS and (observed == np.rint(observed)).all():
        integer_types = list(_INTEGER_LIMITS)
        for name in integer_types[integer_types.index(storage_type) :]:
            low, high = _INTEGER_LIMITS[name]
            if ((observed >= low) & (observed <= high)).all():
                return pd.Series(values).astype(name.capitalize())
    return pd.Series(values, dtype=float)


def _get_number_format(source: VariableMetadata) -> str:
    """The file's format in Stata's syntax, or empty if it has none that fits plain numbers."""
    if source.storage_type == "string":
        return ""
    if source.software == "Stata":
        is_time = re.match(r"%-?[td]", source.display_format)
        return "" if is_time and not source.fingerprint else source.display_format
    pattern = r"(F?|[NZ]|COMMA|DOLLAR)([1-9]\d*)\.?(\d*)"
    if not (match := re.fullmatch(pattern, source.display_format.upper())):
        return ""
    name, width, decimals = match.groups()
    padding = "0" if name in ("N", "Z") else ""
    grouping = "c" if name in ("COMMA", "DOLLAR") else ""
    return f"%{padding}{width}.{decimals or 0}f{grouping}"
