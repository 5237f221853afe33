"""Columns of numbers that are stored as text, such as "07", typed by their role in a model.

`read` keeps such a column as written, because parsing would damage an identifier. A formula that
uses the column shows whether it holds quantities or labels.
"""

from collections.abc import Collection

import pandas as pd

from bayesimp.data.label_checks import NUMBER_PATTERN

# The key of `attrs` for the text columns that `read` considers possible measurements.
NUMBER_TEXT = "number_text"


def parse_number_text(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """`frame` with numbers in those of `names` that `read` recorded as possible measurements."""
    recorded = set(frame.attrs.get(NUMBER_TEXT, ())).intersection(names)
    # `astype` rounds correctly, unlike `pd.to_numeric`.
    numbers = {
        name: series.astype(int if series.str.isdecimal().all() else float)
        for name, series in _select_number_text(frame, recorded).items()
    }
    return _replace_columns(frame, numbers)


def categorize_number_text(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """`frame` with a categorical in each of `names` that holds numbers as text."""
    categoricals = {}
    for name, series in _select_number_text(frame, names).items():
        levels = sorted(series.dropna().unique(), key=lambda text: (float(text), text))
        categoricals[name] = series.astype(pd.CategoricalDtype(levels))
    return _replace_columns(frame, categoricals)


def _select_number_text(frame: pd.DataFrame, names: Collection[str]) -> dict[str, pd.Series]:
    columns = {name: frame[name] for name in names if name in frame}
    return {
        name: series
        for name, series in columns.items()
        if isinstance(series.dtype, pd.StringDtype)
        and all(map(NUMBER_PATTERN.fullmatch, series.dropna().unique()))
    }


def _replace_columns(frame: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame:
    if columns:
        frame = frame.copy(deep=False)
    for name, series in columns.items():
        frame[name] = series.array
    return frame
