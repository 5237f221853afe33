"""Ambiguities that `read` records in `frame.attrs`, and that are errors once a model uses them."""

import pandas as pd

from bayesimp.errors import DataError

# By column: the markers, such as NA, that may be labels or missing values.
AMBIGUOUS_MARKERS = "ambiguous_markers"
# By column: two distinct cells, such as 1.1 and 1.10, that are equal as numbers.
MERGED_CELLS = "merged_cells"


def check_ambiguous_markers(name: str, series: pd.Series) -> None:
    """Reject a column that still holds an ambiguous marker. A categorical declares its labels."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return
    for marker in series.attrs.get(AMBIGUOUS_MARKERS, {}).get(name, ()):
        if (is_marker := series.isin([marker])).any():
            raise DataError(
                f"{marker!r} in column {name!r}, row {is_marker.idxmax()}, may be a label or a "
                "missing value. When reading the file, list the column in text or the label in "
                "levels to keep it, or list it in na_values."
            )


def check_merged_cells(name: str, series: pd.Series) -> None:
    """Reject a cluster id or a factor in which distinct cells of the file became one number."""
    if series.dtype.kind == "f" and (cells := series.attrs.get(MERGED_CELLS, {}).get(name)):
        raise DataError(
            f"The labels {cells[0]!r} and {cells[1]!r} in {name!r} were read as the same number. "
            "When reading the file, list the column in text to keep them apart, or in numeric to "
            "merge them."
        )
