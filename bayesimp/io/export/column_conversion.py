"""Conversion of columns to the types that the export formats have in common."""

from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import format_level
from bayesimp.data.table import Table


@dataclass(frozen=True)
class ExportContext:
    table: Table
    escape: bool


def to_text_series(series: pd.Series, is_modelled: bool = False) -> pd.Series:
    """Each cell's text, as the model labels it if `is_modelled`, or None if missing."""
    is_missing = series.isna().to_numpy()
    format_cell = format_level if is_modelled else str
    texts = np.full(len(series), None)
    texts[~is_missing] = [
        _sanitize_text(format_cell(cell)) for cell in series[~is_missing].tolist()
    ]
    return pd.Series(texts, dtype=object)


def get_named_columns(frame: pd.DataFrame) -> list[tuple[str, pd.Series]]:
    """Without attrs, which pandas would copy at every step and write into a Parquet file."""
    return [
        (_sanitize_text(str(name)), pd.Series(series.array, dtype=series.dtype))
        for name, series in frame.items()
    ]


def _sanitize_text(text: str) -> str:
    """A lone surrogate has no UTF-8 encoding, and other programs end a text at NUL."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\0", r"\x00")


def infer_native_dtype(series: pd.Series) -> pd.Series:
    """Numbers or booleans in an object column, converted to a native dtype."""
    if series.dtype != object:
        return series
    kind = pd.api.types.infer_dtype(series)
    cells = series.where(series.notna(), None)
    if kind in ("floating", "mixed-integer-float", "decimal"):
        return cells.astype(float) if all(map(_fits_float, cells.dropna())) else series
    if kind == "integer" and all(abs(cell) < 2**63 for cell in cells.dropna()):
        return cells.astype("Int64")
    return cells.astype("boolean") if kind == "boolean" else series


def _fits_float(number: Any) -> bool:
    """Whether a float keeps all the digits of `number`."""
    if isinstance(number, Decimal):
        return Decimal(repr(float(number))) == number
    return not isinstance(number, Integral) or abs(int(number)) <= 2**53


def format_name_list(names: list[str], max_count: int = 8) -> str:
    overflow = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + overflow
