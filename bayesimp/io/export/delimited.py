"""Delimited text that R reads with its defaults, and in which a spreadsheet runs nothing."""

import re
from typing import BinaryIO

import numpy as np
import pandas as pd

from bayesimp.io.export.column_conversion import (
    ExportContext,
    format_name_list,
    get_named_columns,
    to_text_series,
)
from bayesimp.io.temporal_encoding import format_duration

# Each pattern allows apostrophes before the risky character, so that escaping can be undone.
_RISKY_START = re.compile(r"'*(\s*[-+=@]|[\t\r]|NA\Z)")
# A signed number, or signs alone as in the grades -, + and ++, is no formula.
_SIGNED_LITERAL_PATTERN = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]+", re.ASCII)
# A spreadsheet that splits at another separator ignores the file's quotes, so a cell can start
# after that separator or after a line break. It runs on into the next fields, so no case is exempt.
_FORMULA_AHEAD = r"""(?=(?:['"]|[^\S\t\r\n])*[-+=@])"""
_RISKY_SPLIT = {
    ",": re.compile(r"(?<=[;\t\r\n])" + _FORMULA_AHEAD),
    "\t": re.compile(r"(?<=[,;\t\r\n])" + _FORMULA_AHEAD),
}


def escape_formulas(text: str, sep: str) -> str:
    """Insert an apostrophe wherever a formula could start in a field of a `sep`-separated file."""
    if _RISKY_START.match(text) and not _SIGNED_LITERAL_PATTERN.fullmatch(text):
        text = f"'{text}"
    return _RISKY_SPLIT[sep].sub("'", text)


def _convert_whole_floats(series: pd.Series) -> pd.Series:
    """An identifier or a code is a float in SPSS and SAS files, and is written without `.0`."""
    values = series.to_numpy(float, na_value=np.nan)
    is_missing = np.isnan(values)
    values = np.where(is_missing, 0, values)
    if not ((np.abs(values) <= 2**53) & (values == np.rint(values))).all():
        return series
    return pd.Series(pd.arrays.IntegerArray(values.astype(np.int64), is_missing))


def write_delimited(
    frame: pd.DataFrame, file: BinaryIO, context: ExportContext, sep: str
) -> list[str]:
    columns = {}
    escaped_names = []
    for name, series in get_named_columns(frame):
        texts = [name]
        if series.dtype.kind == "m":
            codes, durations = series.factorize()
            formatted = [format_duration(pd.Timedelta(duration)) for duration in durations]
            series = pd.Series(np.array([*formatted, None])[codes])
        elif series.dtype.kind == "f" and series.dtype != np.longdouble:
            series = _convert_whole_floats(series)
        elif series.dtype.kind not in "biufM":
            series = to_text_series(series, name in context.table.columns)
            texts += set(series.dropna())
        escaped = {text: escape_formulas(text, sep) if context.escape else text for text in texts}
        if any(text != escaped_text for text, escaped_text in escaped.items()):
            escaped_names.append(repr(name))
            series = series.map(escaped) if len(texts) > 1 else series
        columns[escaped[name]] = series
    # With CRLF as the line's end, a cell that holds either character is quoted.
    pd.DataFrame(columns).to_csv(file, sep=sep, na_rep="NA", index=False, lineterminator="\r\n")
    notice = (
        f"In {format_name_list(escaped_names)}, an apostrophe now stands before each text that a "
        "spreadsheet would run or R would read as missing. To keep them as they are, write "
        ".parquet or .dta, or pass escape=False."
    )
    return [notice] if escaped_names else []
