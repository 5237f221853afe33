"""Turn columns into categoricals from declared levels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import format_level
from bayesimp.data.table import Table
from bayesimp.errors import DataError, format_unknown_name_error


def declare_levels(
    frame: pd.DataFrame, levels: Mapping[str, Sequence[Any]], ordered: Collection[str] = ()
) -> pd.DataFrame:
    """A frame with these columns categorical. Unlike pandas, never makes a label missing."""
    declared = frame.copy()
    for name in dict.fromkeys([*levels, *ordered]):
        if name not in frame:
            raise DataError(format_unknown_name_error("column", name, frame))
        categories = levels[name] if name in levels else _infer_level_order(name, frame[name])
        codes = _encode_levels(frame, name, [format_level(level) for level in categories])
        declared[name] = pd.Categorical.from_codes(codes, categories, ordered=name in ordered)
    return declared


def _infer_level_order(name: str, series: pd.Series) -> list[Any]:
    if isinstance(series.dtype, pd.CategoricalDtype) or series.dtype.kind in "iufb":
        return list(series.astype("category").cat.categories)
    raise DataError(f"Column {name!r} is ordered, so list its levels, from lowest to highest.")


def _encode_levels(frame: pd.DataFrame, name: str, levels: list[str]) -> np.ndarray:
    if len(set(levels)) < len(levels):
        raise DataError(f"The levels of column {name!r} repeat: {levels}. List each one once.")
    codes, cells = frame[name].factorize()
    labels = [format_level(cell) for cell in cells]
    for code, text in enumerate(labels):
        if text not in levels:
            raise DataError(
                f"Column {name!r} has an undeclared label in "
                f"{Table(frame, {}, {}).format_rows(codes == code)}. "
                f"{format_unknown_name_error('level', text, levels)} Correct it, or add it to "
                "levels or na_values."
            )
    return np.array([*map(levels.index, labels), -1])[codes]
