"""Parquet, which keeps dtypes and the order of levels."""

import io
from typing import BinaryIO

import pandas as pd

from bayesimp.io.export.column_conversion import (
    ExportContext,
    format_name_list,
    get_named_columns,
    infer_native_dtype,
    to_text_series,
)


def write_parquet(frame: pd.DataFrame, file: BinaryIO, context: ExportContext) -> list[str]:
    columns = {}
    converted_names = []
    for name, series in get_named_columns(frame):
        if is_modelled := name in context.table.columns:
            series = infer_native_dtype(series)
        if isinstance(series.dtype, pd.ArrowDtype) and not _is_parquet_compatible(series[:1]):
            series = series.astype(object)  # pandas reads back no nested Arrow dtype
        if not _is_parquet_compatible(series):
            converted_names.append(repr(name))
            series = _convert_to_text(series, is_modelled)
        columns[name] = series
    pd.DataFrame(columns).to_parquet(file, index=False)
    name_list = format_name_list(converted_names)
    notice = f"Parquet has no type for the values of {name_list}, so they are text."
    return [notice] if converted_names else []


def _is_parquet_compatible(series: pd.Series) -> bool:
    if series.dtype.kind in "biu" or series.dtype == float:
        return True
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories
        if categories.dtype.kind == "O" and pd.api.types.infer_dtype(categories) != "string":
            return False
    try:
        content = series.to_frame("cells").to_parquet(index=False, compression=None)
        pd.read_parquet(io.BytesIO(content))
    except ValueError, TypeError, NotImplementedError, OverflowError:
        return False
    return True


def _convert_to_text(series: pd.Series, is_modelled: bool) -> pd.Series:
    if isinstance(series.dtype, pd.CategoricalDtype):
        texts = to_text_series(series.cat.categories.to_series())
        if texts.is_unique:
            return series.cat.rename_categories(list(texts))
    return to_text_series(series, is_modelled)
