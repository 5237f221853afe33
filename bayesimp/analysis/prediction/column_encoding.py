"""Encoding the cells of new rows with the numeric codes of the fitted table."""

import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.estimands.survival_curves import parse_covariate_rows
from bayesimp.analysis.prediction.marked_cells import prepare_marked_cells
from bayesimp.data.columns import format_level, normalize_storage
from bayesimp.data.frames import get_column_levels, get_column_names, get_frame_column
from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError, format_unknown_name_error

MISSING_CODE = -1


def parse_new_frame(
    rows: Any, fitted_table: Table, required: Sequence[str], optional: Collection[str]
) -> pd.DataFrame:
    """The rows as a frame, once it is clear that no absent column is merely renamed.

    Any unknown column may be an absent one renamed. For an `optional` column, which new rows
    often lack, only a similar name counts.
    """
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        rows = pd.DataFrame(rows)
    frame = prepare_marked_cells(parse_covariate_rows(rows), fitted_table)
    fitted_names = set(get_column_names(fitted_table.frame))
    fitted_names |= {
        column.indicates for column in fitted_table.columns.values() if column.indicates
    }
    for index, name in enumerate(frame.index.names):
        if name is not None and str(name) in fitted_names.difference(get_frame_names(frame)):
            frame = frame.copy(deep=False)
            frame[name] = frame.index.get_level_values(index)
    given_names = get_frame_names(frame)
    unknown_names = {
        _normalize_name(name): name for name in given_names if name not in fitted_names
    }
    absent = [name for name in required if name not in given_names]
    for name in absent:
        _refuse_rename(name, _find_similar_names(name, unknown_names))
    if unknown_names and not fitted_names.intersection(given_names):
        raise DataError(
            f"The rows have no fitted column, such as {', '.join(required[:6])}. Rename them."
        )
    for name in (name for name in absent if name not in optional):
        _refuse_rename(name, list(unknown_names.values()))
    return frame


def _refuse_rename(name: str, candidates: Sequence[str]) -> None:
    if candidates:
        raise DataError(
            f"The rows have {', '.join(map(repr, candidates[:6]))} and lack {name!r}. Rename the "
            f"column that holds {name!r} or, if none does, add {name!r} as a column of NaN."
        )


def _find_similar_names(name: str, by_normalized_name: Mapping[str, str]) -> list[str]:
    """The names that nearly match `name`, or that have it as a word, as `age_years` has `age`."""
    close_matches = get_close_matches(_normalize_name(name), by_normalized_name, cutoff=0.8)
    word = re.compile(rf"(?<![^\W\d_]){re.escape(name)}(?![^\W\d_])", re.IGNORECASE)
    return [
        original
        for normalized, original in by_normalized_name.items()
        if normalized in close_matches or word.search(original)
    ]


def get_frame_names(frame: pd.DataFrame) -> list[str]:
    return get_column_names(frame) if len(frame.columns) else []


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.\ufeff]", "", name.casefold())


def _parse_decimal(text: str) -> Decimal | None:
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text.lower(), text))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def match_levels(series: pd.Series, known: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """Each cell's position among the `known` and then the other cells, which are returned too.

    Dtypes change as files are read and values go missing, so 1, 1.0, "1" and True are one level.
    """
    try:
        codes, cells = pd.factorize(normalize_storage(series))
    except TypeError:
        raise DataError(f"Put one number or one label in each cell of {series.name!r}.") from None
    texts = [format_level(cell) for cell in known]
    exact = {text.strip(): index for index, text in enumerate(texts)}
    exact |= {text: index for index, text in enumerate(texts)}
    numbers = {_parse_decimal(text): index for index, text in enumerate(texts)}
    others: dict[str, int] = {}

    def find_level_index(cell: Any) -> int:
        text = format_level(cell)
        if (index := exact.get(text, exact.get(text.strip()))) is not None:
            return index
        index = None if _parse_decimal(text) is None else numbers.get(_parse_decimal(text))
        if index is not None and not (isinstance(cell, str) and isinstance(known[index], str)):
            return index
        return (
            others.setdefault(text.strip(), len(known) + len(others))
            if text.strip()
            else MISSING_CODE
        )

    return np.array([*map(find_level_index, cells.tolist()), MISSING_CODE])[codes], list(others)


def encode_new_column(
    fitted_table: Table, name: str, new_table: Table, is_categorical: bool = False
) -> np.ndarray:
    """A column of the new frame. If `is_categorical`, a number too must be a fitted level."""
    if name not in get_frame_names(new_table.frame):
        return np.full(len(new_table), np.nan)
    column = fitted_table.columns[name]
    series = get_frame_column(new_table.frame, name)
    if not column.levels:
        values = _parse_numeric_column(name, normalize_storage(series), new_table)
        if not is_categorical:
            return values
        texts = {
            code: format_number_label(code)
            for code in np.unique(fitted_table.get_observed_values(name)).tolist()
        }
    else:
        codes, others = match_levels(series, get_column_levels(fitted_table, name))
        values = np.where(codes == MISSING_CODE, np.nan, codes)
        labels = [*column.levels, *others]
        is_scored = column.kind == "ordinal" and not is_categorical
        valid_codes = (
            range(len(column.levels)) if is_scored else fitted_table.get_observed_values(name)
        )
        texts = {code: labels[int(code)] for code in np.unique(valid_codes).tolist()}
    if (unseen_mask := ~np.isin(values, list(texts)) & ~np.isnan(values)).any():
        code = values[unseen_mask][0]
        text = labels[int(code)] if column.levels else format_number_label(code)
        raise DataError(
            f"{name!r} has an unseen level in {new_table.format_rows(unseen_mask)}. "
            f"{format_unknown_name_error('fitted level', text, texts.values())} Correct it, "
            "or make it missing."
        )
    return values


def _parse_numeric_column(name: str, series: pd.Series, new_table: Table) -> np.ndarray:
    present_mask = series.notna().to_numpy()
    values = np.full(len(series), np.nan)
    if series.dtype.kind in "iufb":
        values = series.to_numpy(float, na_value=np.nan)
    elif series.dtype.kind not in "mMc":
        codes, texts = match_levels(series, [])
        numbers = [
            np.nan if (number := _parse_decimal(text)) is None else float(number) for text in texts
        ]
        present_mask = codes != MISSING_CODE
        values = np.array([*numbers, np.nan])[codes]
    if (invalid_mask := present_mask & ~np.isfinite(values)).any():
        raise DataError(
            f"{name!r} holds finite numbers in the fit, and is "
            f"{series[invalid_mask].tolist()[0]!r} in {new_table.format_rows(invalid_mask)}. "
            "Correct it, or make it missing."
        )
    return values
