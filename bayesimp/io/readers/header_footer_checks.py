"""Detection of rows of units, totals or notes, which would be read as observations."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bayesimp.errors import DataError
from bayesimp.io.readers.missing_markers import MISSING_MARKERS
from bayesimp.io.readers.tabular_layout import TextTable

MAX_FOOTER_ROWS = 20
_SUMMARY_PATTERN = re.compile(
    r"(grand )?totals?|sum|summe|gesamt|totaal|mean|average|median|sd|std\.? ?dev\.?", re.IGNORECASE
)
_DASH_PATTERN = re.compile(r"[-_=\u2010-\u2015\u2212]+|:?-{2,}:?")
_UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|[%$€£]|°\s?[CF]?|[^\W\d]+ ?/ ?[^\W\d]+[\d²³]?|.*10\^?\d+/.+"
    r"|[kcdmnu\u00b5\u03bc]?(g|m|l|s|mol)[23²³]?|lbs?|oz|in|ft|mm ?hg|k?pa|bpm|kcal|kj|hz|iu"
    r"|usd|eur|gbp|y|h|d|score|count"
    r"|(year|yr|month|week|day|hour|hr|minute|min|second|sec|point|unit)s?",
    re.IGNORECASE,
)
_SAMPLE_ROW_COUNT = 100
_HEADER_ROWS_REMEDY = (
    "Set header_rows to the number of rows that the header takes, or to 1 if this is an "
    "observation."
)


def check_units_row(layout: TextTable, codes: Mapping[str, Sequence[object]]) -> None:
    """Reject a first row of dashes or of units. It is read before `codes` become missing."""
    first_row = {name: cells[0].as_py() for name, cells in layout.columns.items()}
    first_row = {name: cell for name, cell in first_row.items() if cell not in MISSING_MARKERS}
    has_number = any(map(_is_number, first_row.values()))
    is_all_dashes = len(first_row) > 1 and all(map(_DASH_PATTERN.fullmatch, first_row.values()))
    suspects = []
    for name, cell in first_row.items():
        is_dash = bool(_DASH_PATTERN.fullmatch(cell))
        if not (is_dash or _UNIT_PATTERN.fullmatch(cell)) or (is_dash and has_number):
            continue
        below = layout.columns[name][1:_SAMPLE_ROW_COUNT].to_pylist()
        is_repeated = cell in below
        values = [other for other in below if other not in (*MISSING_MARKERS, *codes[name], cell)]
        is_numeric = bool(values) and all(map(_is_number, values))
        if not is_dash:
            is_suspect = is_numeric and not is_repeated and cell not in codes[name]
        elif is_all_dashes:
            is_suspect = not is_repeated or (is_numeric and cell not in codes[name])
        else:
            is_suspect = is_numeric and not is_repeated and len(first_row) == 1
        if is_suspect:
            suspects.append(cell)
    # One unit beside a number may be a typing error. Two are a row of units that includes "1".
    if len(suspects) > has_number:
        raise DataError(
            f"Row {layout.row_numbers[0]} has text such as {suspects[0]!r}, like a row of units. "
            f"{_HEADER_ROWS_REMEDY}"
        )


def check_second_header(frame: pd.DataFrame) -> None:
    """Reject a first row with no number in it, and with various texts above columns of numbers."""
    first = frame.iloc[0].dropna()
    if len(frame) < 4 or not all(isinstance(cell, str) and not _is_number(cell) for cell in first):
        return
    below = {name: frame[name].iloc[2:_SAMPLE_ROW_COUNT].dropna() for name in first.index}
    texts = {
        first[name] for name, cells in below.items() if len(cells) and all(map(_is_number, cells))
    }
    if len(texts) > 1:
        raise DataError(
            f"Row {frame.index[0]} has text such as {min(texts)!r} above numbers, like a second "
            f"header. {_HEADER_ROWS_REMEDY}"
        )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", text, re.IGNORECASE))


def check_footer(frame: pd.DataFrame) -> None:
    if frame.shape[1] < 2:
        return
    count = 0
    while count < min(MAX_FOOTER_ROWS, len(frame) - 2) and _is_footer_candidate(
        frame, len(frame) - count - 1
    ):
        count += 1
    for index in range(len(frame) - count, len(frame)):
        preceding_rows = frame.iloc[:index]
        row = frame.iloc[index]
        if description := _describe_summary_row(row, preceding_rows) or _describe_note_row(
            row, preceding_rows
        ):
            raise DataError(
                f"Row {frame.index[index]} looks like {description}, not an observation. Set "
                f"skipfooter={len(frame) - index} to leave it out, or skipfooter=0 to keep it."
            )


def _is_footer_candidate(frame: pd.DataFrame, index: int) -> bool:
    row = frame.iloc[index]
    return 2 * row.count() <= len(row) or bool(_describe_summary_row(row, frame.iloc[:index]))


def _describe_summary_row(row: pd.Series, preceding_rows: pd.DataFrame) -> str:
    observed_cells = row.dropna()
    first = observed_cells.iloc[0] if len(observed_cells) else None
    if isinstance(first, str) and _SUMMARY_PATTERN.fullmatch(first.rstrip(": ")):
        return (
            ""
            if (preceding_rows[observed_cells.index[0]] == first).any()
            else f"a summary ({first!r})"
        )
    numbers = preceding_rows[observed_cells.index].select_dtypes("number")
    if len(preceding_rows) < 5 or numbers.empty or numbers.shape[1] < len(observed_cells):
        return ""
    sums = numbers.sum().to_numpy(float)
    is_total = (
        np.allclose(sums, observed_cells.to_numpy(float)) and (sums > 2 * numbers.max()).all()
    )
    return "the columns' totals" if is_total else ""


def _describe_note_row(row: pd.Series, preceding_rows: pd.DataFrame) -> str:
    """Several words in a mostly empty row, below single words, numbers or shorter text."""
    observed_cells = row.dropna()
    if (
        observed_cells.empty
        or not isinstance(text := observed_cells.iloc[0], str)
        or " " not in text
    ):
        return ""
    others = preceding_rows[observed_cells.index[0]].dropna().astype(str)
    is_longest = len(observed_cells) == 1 and len(text) > others.str.len().max()
    is_atypical = is_longest or not others.str.contains(" ").any()
    is_note = is_atypical and all(isinstance(cell, str) for cell in observed_cells)
    return f"a note ({text[:40]!r})" if is_note else ""
