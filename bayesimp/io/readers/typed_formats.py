"""Read formats that store their columns' types: Stata, SPSS, SAS and Parquet."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.frames import get_column_names
from bayesimp.data.missing_codes import (
    MissingCode,
    is_missing_code,
    mask_missing_codes,
    resolve_missing_codes,
)
from bayesimp.data.not_applicable import ROW_INDEX_NAME, dump_marked_rows, is_not_applicable_label
from bayesimp.errors import DataError, format_unknown_name_error
from bayesimp.io.readers.options import ReadOptions
from bayesimp.io.readers.value_labels import LABEL_NOTICES, apply_value_labels
from bayesimp.io.temporal_encoding import Software, decode_times, get_format_name, get_time_encoding
from bayesimp.io.variable_metadata import (
    VariableMetadata,
    compute_fingerprint,
    dump_metadata,
)

_PYREADSTAT_READERS: dict[str, tuple[str, Software]] = {
    ".dta": ("read_dta", "Stata"),
    ".sav": ("read_sav", "SPSS"),
    ".zsav": ("read_sav", "SPSS"),
    ".sas7bdat": ("read_sas7bdat", "SAS"),
    ".xpt": ("read_xport", "SAS"),
}
_VARIABLE_NOTICES = LABEL_NOTICES | {
    "time": "is a date or time format, but some values are no valid dates or times, so the column "
    "holds the file's numbers. If those values mean missing, list them under its name in na_values."
}


def read_parquet(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, list[str]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path, use_pandas_metadata=True)
        frame = _convert_arrow_table(table)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"This cannot be read as Parquet ({error}). Save it again.") from None
    frame.columns = names = get_column_names(frame)
    attrs = frame.attrs
    frame.attrs = {}
    for name, codes in resolve_missing_codes(options.na_values, names, options.levels).items():
        series = frame[name]
        masked = mask_missing_codes(series, codes)
        if series.dtype.kind in "iu" and masked.dtype.kind == "f":  # floats would drop digits
            masked = series.convert_dtypes().mask(masked.isna())
        frame[name] = masked
    frame.attrs = attrs
    return _set_row_number_index(frame), []


def _convert_arrow_table(table: Any) -> pd.DataFrame:
    """With a named index as columns, and integers that have nulls in a nullable dtype."""
    import pyarrow

    frame = table.to_pandas()
    if index_names := [
        name for name in frame.index.names if name is not None and name not in frame
    ]:
        frame = frame.reset_index(index_names)
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_integer = pyarrow.types.is_integer(column.type)
        if is_integer and name in frame and frame[name].dtype.kind == "f":
            values = column.fill_null(0).to_numpy().copy()
            frame[name] = pd.arrays.IntegerArray(values, column.is_null().to_numpy().copy())
    frame.attrs = json.loads((table.schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    return frame


def read_labelled_file(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, list[str]]:
    """Value labels become categories, and codes that the file declares missing become NaN."""
    frame, file_metadata = _read_with_pyreadstat(path, options)
    names = get_column_names(frame)
    remarks = defaultdict(list)
    for name in set(options.numeric) - set(names):
        raise DataError(f"In numeric: {format_unknown_name_error('column', name, names)}")
    software = _PYREADSTAT_READERS[path.suffix.lower()][1]
    columns = {}
    variables = {}
    marks = {}
    for name, codes in resolve_missing_codes(options.na_values, names, options.levels).items():
        series, variable = _read_variable(frame[name], file_metadata, software)
        columns[name], variables[name], column_remarks = _decode_variable(
            series, variable, file_metadata, codes, options
        )
        if mark := _find_not_applicable_codes(frame[name], columns[name], variable, codes):
            marks[name] = mark
        for kind, value in column_remarks.items():
            remarks[kind].append((name, value))
    frame = pd.DataFrame(columns)
    frame.attrs["labels"] = {
        name: text for name, text in file_metadata.column_names_to_labels.items() if text
    }
    frame.attrs |= dump_metadata(variables) | dump_marked_rows(marks, frame)
    notices = [_format_label_notice(kind, examples) for kind, examples in remarks.items()]
    if path.suffix.lower() == ".sas7bdat" and options.catalog is None:
        notices += [
            f"SAS keeps value labels in a catalog, such as {catalog.name}. Set catalog to use one."
            for catalog in sorted(path.parent.glob("*.sas7bcat"))[:1]
        ]
    return _set_row_number_index(frame), notices


def _read_variable(
    series: pd.Series, file_metadata: Any, software: Software
) -> tuple[pd.Series, VariableMetadata]:
    """The stored numbers or text, with NaN for lettered missing values, and their metadata."""
    name = series.name
    storage_type = file_metadata.readstat_variable_types[name]
    missing_tags = {}
    if storage_type != "string":
        for tag in file_metadata.missing_user_values.get(name, []):
            has_tag = (series == tag).to_numpy()
            missing_tags[tag] = (np.flatnonzero(has_tag) + 1).tolist()
            series = series.mask(has_tag)
        series = series if series.dtype.kind in "iuf" else series.astype(float)
    # ReadStat counts a terminating NUL in the width of Stata's strings.
    width = max(file_metadata.variable_storage_width[name] - (software == "Stata"), 0)
    labels = file_metadata.variable_value_labels.get(name, {})
    return series, VariableMetadata(
        software,
        storage_type,
        display_format=file_metadata.original_variable_types[name] or "",
        string_width=width if storage_type == "string" else 0,
        value_labels=[[code, text] for code, text in labels.items() if code == code],
        missing_tags=missing_tags,
    )


def _decode_variable(
    series: pd.Series,
    variable: VariableMetadata,
    file_metadata: Any,
    codes: list[MissingCode],
    options: ReadOptions,
) -> tuple[pd.Series, VariableMetadata, dict[str, str]]:
    """Apply the missing codes, then the date format or the value labels. Also returns remarks."""
    name = str(series.name)
    is_time = variable.storage_type != "string" and bool(
        get_time_encoding(variable.software, variable.display_format)
    )
    if is_time:  # a code for all columns, such as -99, is also a valid date
        by_column = options.na_values if isinstance(options.na_values, Mapping) else {}
        codes = resolve_missing_codes(by_column.get(name), [name], options.levels)[name]
    ranges = file_metadata.missing_ranges.get(name, [])
    labels = _filter_value_labels(dict(variable.value_labels), series)
    labelled_codes = list(labels)
    is_declared = is_missing_code(labelled_codes, codes) | _is_in_missing_ranges(
        np.array(labelled_codes), ranges
    )
    missing_codes = [
        code
        for code, is_missing in zip(labels, is_declared, strict=True)
        if is_missing or labels[code] in codes
    ]
    series = mask_missing_codes(
        series.mask(_is_in_missing_ranges(series.to_numpy(), ranges)), [*codes, *missing_codes]
    )
    labels = {code: text for code, text in labels.items() if code not in missing_codes}
    remarks: dict[str, str] = {}
    if is_time and name not in options.numeric:
        times = decode_times(series, variable.software, variable.display_format)
        if times is not None:
            return times, variable, remarks
        remarks["time"] = variable.display_format
    elif labels and name not in options.numeric:
        is_ordinal = file_metadata.variable_measure[name] == "ordinal"
        stored = series.to_numpy()
        series, category_codes, remarks = apply_value_labels(series, labels, is_ordinal)
        masked_codes = [
            [code, (np.flatnonzero(stored == code) + 1).tolist()]
            for code in np.unique(stored[pd.notna(stored) & series.isna().to_numpy()]).tolist()
        ]
        is_text = bool(category_codes) and not isinstance(series.dtype, pd.CategoricalDtype)
        variable = replace(
            variable,
            category_codes=category_codes,
            has_number_text=is_text,
            masked_codes=masked_codes,
        )
    is_stata_time = variable.display_format.startswith(("%t", "%-t"))
    if series.dtype.kind in "iuf" and (labelled_codes or is_time or is_stata_time):
        variable = replace(variable, fingerprint=compute_fingerprint(series, labelled_codes))
    return series, variable, remarks


def _find_not_applicable_codes(
    stored: pd.Series, decoded: pd.Series, variable: VariableMetadata, codes: list[MissingCode]
) -> tuple[str, np.ndarray] | None:
    """The label and the mask of the cells that became NaN, although they mean not applicable.

    A label that `na_values` lists as text is an ordinary missing value.
    """
    labels = {
        code: text
        for code, text in variable.value_labels
        if is_not_applicable_label(text) and text not in codes
    }
    if not labels:
        return None
    mask = (stored.isin(list(labels)) & decoded.isna()).to_numpy()
    return (labels[stored[mask].iloc[0]].strip(), mask) if mask.any() else None


def _read_with_pyreadstat(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, Any]:
    import pyreadstat

    reader, _ = _PYREADSTAT_READERS[path.suffix.lower()]
    subject = "This"
    # With user_missing, the labels of missing codes can be told from the others.
    read_options = {} if reader == "read_xport" else {"user_missing": True}
    # pyreadstat knows few date formats, and wraps durations at 24 hours.
    read_options["disable_datetime_conversion"] = True
    try:
        frame, file_metadata = getattr(pyreadstat, reader)(
            path, encoding=options.encoding, **read_options
        )
        types = file_metadata.readstat_variable_types
        if tagged := [
            name for name in file_metadata.missing_user_values if types[name].startswith("int")
        ]:
            # After a lettered missing value, pyreadstat leaves missing integers uninitialised.
            untagged_frame, _ = pyreadstat.read_dta(
                path, encoding=options.encoding, usecols=tagged, disable_datetime_conversion=True
            )
            for name in tagged:
                has_tag = frame[name].isin(file_metadata.missing_user_values[name])
                frame[name] = frame[name].where(has_tag, untagged_frame[name])
        if options.catalog is not None:
            subject = f"The catalog {options.catalog}"
            formats = pyreadstat.read_sas7bcat(options.catalog, encoding=options.encoding)[1]
            labels = {
                get_format_name(format_name): texts
                for format_name, texts in formats.value_labels.items()
            }
            file_metadata.variable_value_labels = {
                name: labels.get(get_format_name(format_name), {})
                for name, format_name in file_metadata.variable_to_label.items()
            }
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise DataError(
            f"{subject} cannot be read ({error}). Check its name and that it is complete or, if "
            "its text is at fault, set encoding."
        ) from None
    return frame, file_metadata


def _filter_value_labels(labels: dict[Any, str], series: pd.Series) -> dict[Any, str]:
    """Without those of Stata's and SAS's lettered missing values."""
    if series.dtype.kind in "iuf":
        return {
            code: text
            for code, text in labels.items()
            if not isinstance(code, str) and code == code
        }
    is_text = pd.api.types.infer_dtype(series) == "string"
    return {
        code: text
        for code, text in labels.items()
        if is_text and isinstance(code, str) and code.strip()
    }


def _is_in_missing_ranges(cells: np.ndarray, ranges: list[dict[str, Any]]) -> np.ndarray:
    is_observed = pd.notna(cells)
    is_in_range = np.zeros(len(cells), bool)
    for bounds in ranges if is_observed.any() else []:
        is_in_range[is_observed] |= (cells[is_observed] >= bounds["lo"]) & (
            cells[is_observed] <= bounds["hi"]
        )
    return is_in_range


def _format_label_notice(kind: str, examples: list[tuple[str, str]]) -> str:
    (name, value), *others = examples
    names = ", ".join(repr(name) for name, _ in others[:8])
    overflow = f" and {len(others) - 8:,} more" if len(others) > 8 else ""
    suffix = f" Likewise in {names}{overflow}." if others else ""
    return f"In column {name!r}, {value} {_VARIABLE_NOTICES[kind]}{suffix}"


def _set_row_number_index(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name=ROW_INDEX_NAME))
