"""The cells that a label or a file's code marks as not applicable: neither answers nor missing."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesimp.data.label_checks import NUMBER_PATTERN

# The key of `attrs` for the cells that `read` made NaN although their code means not applicable.
NOT_APPLICABLE_KEY = "not_applicable"
ROW_INDEX_NAME = "row"

_PHRASE = (
    r"(item )?(not[ _]|non-?|in)applicable|n/a|n\.a\.?|inap|iap|niu|not in universe"
    r"|(do|does|did) ?n[o'\u2019]?t apply|(legitimate|valid|logical|appropriate)(ly)? skip(ped)?"
)
_LABEL_PATTERN = re.compile(
    rf"[-\d.:=()\[\] ]*(({_PHRASE})(\s*[-\u2013\u2014,:;(.\[].*)?"
    rf"|(skip(ped)?|na)\W+({_PHRASE}|skip(ped)?)\W*)",
    re.IGNORECASE,
)
# A label that also covers nonresponse does not say which of the two a cell is.
_NONRESPONSE_PATTERN = re.compile(r"refus|know|missing|no answer|not (answered|available)", re.I)


@dataclass(frozen=True, eq=False)
class MarkedCells:
    """`mask` is None if the frame no longer shows which of its NaNs the file marked."""

    label: str
    mask: np.ndarray | None
    is_level: bool = False  # the cells hold `label`, among other labels


def format_applies_column(name: str) -> str:
    """The column that a model adds where no filter explains the marked cells of `name`."""
    return f"{name}_applies"


def is_not_applicable_label(label: object) -> bool:
    return (
        isinstance(label, str)
        and bool(_LABEL_PATTERN.fullmatch(label.strip()))
        and not _NONRESPONSE_PATTERN.search(label)
    )


def dump_marked_rows(
    marks: Mapping[str, tuple[str, np.ndarray]], frame: pd.DataFrame
) -> dict[str, str]:
    """The entry for `attrs`, from each column's label and mask. Text is cheap to copy."""
    entries = {
        name: {
            "label": label,
            "rows": (np.flatnonzero(mask) + 1).tolist(),
            "row_count": len(frame),
            "missing_count": int(frame[name].isna().sum()),
        }
        for name, (label, mask) in marks.items()
    }
    return {NOT_APPLICABLE_KEY: json.dumps(entries)} if entries else {}


def find_marked_cells(
    columns: Mapping[str, pd.Series], frame: pd.DataFrame
) -> dict[str, MarkedCells]:
    """For those of `columns`, which are columns of `frame`, that have such cells."""
    entries = _load_entries(frame)
    renamed = [entry for name, entry in entries.items() if name not in frame]
    marks = {}
    for name, series in columns.items():
        marked = _find_labelled_cells(series)
        if marked is None and name in entries:
            marked = _locate_file_rows(entries[name], series)
        for entry in renamed if marked is None else ():
            if series.isna().sum() == entry["missing_count"]:
                located = _locate_file_rows(entry, series, is_exact=True)
                marked = located if located and located.mask is not None else marked
        if marked is not None:
            marks[name] = marked
    return marks


def mask_marked_cells(series: pd.Series, marked: MarkedCells) -> pd.Series:
    """The column with NaN in its marked cells, and as numbers if all the others are numbers."""
    masked = series.mask(marked.mask)
    if isinstance(masked.dtype, pd.CategoricalDtype):
        labels = [label for label in masked.cat.categories if is_not_applicable_label(label)]
        return masked.cat.remove_categories(labels)
    is_text = masked.dtype.kind not in "iufb"
    return masked.astype(object).astype(float) if is_text and _holds_numbers(masked) else masked


def _holds_numbers(series: pd.Series) -> bool:
    cells = series.dropna().unique()
    return len(cells) > 0 and all(NUMBER_PATTERN.fullmatch(str(cell).strip()) for cell in cells)


def _find_labelled_cells(series: pd.Series) -> MarkedCells | None:
    if series.dtype.kind in "iufbmM":
        return None
    try:
        labels = list(filter(is_not_applicable_label, series.dropna().unique()))
    except TypeError, NotImplementedError:  # cells such as lists
        return None
    if not labels:
        return None
    mask = series.isin(labels).to_numpy(bool)
    is_level = isinstance(series.dtype, pd.CategoricalDtype) or not _holds_numbers(series[~mask])
    # Among numbers, a bare "n/a" as often means not available, and encoding asks which.
    is_ambiguous = not is_level and any(len(label.strip()) <= len("n.a.") for label in labels)
    return None if is_ambiguous else MarkedCells(labels[0], mask, is_level)


def _load_entries(frame: pd.DataFrame) -> dict[str, dict]:
    """Empty if `attrs` has no entry, or another program's value under the same key."""
    try:
        entries = json.loads(frame.attrs[NOT_APPLICABLE_KEY])
        keys = {"label", "rows", "row_count", "missing_count"}
        return {name: entry for name, entry in entries.items() if entry.keys() == keys}
    except AttributeError, KeyError, TypeError, ValueError:
        return {}


def _locate_file_rows(entry: dict, series: pd.Series, is_exact: bool = False) -> MarkedCells | None:
    """By the index of `read` or, in a frame that still has every row in order, by position.

    Marked cells that were filled in since are answers, unless `is_exact`.
    """
    is_missing = series.isna().to_numpy()
    if not is_missing.any():
        return None
    index = series.index
    has_row_numbers = index.name == ROW_INDEX_NAME and index.dtype.kind in "iu"
    mask = np.isin(index if has_row_numbers else np.arange(len(series)) + 1, entry["rows"])
    is_consistent = is_missing[mask].all()
    if not has_row_numbers and len(series) == entry["row_count"] and not is_missing[mask].any():
        is_filled = is_missing.sum() == entry["missing_count"] - len(entry["rows"])
        return None if is_filled else MarkedCells(entry["label"], None)
    is_located = has_row_numbers or (len(series) == entry["row_count"] and is_consistent)
    if not is_located or (is_exact and not is_consistent):
        return MarkedCells(entry["label"], None)
    return MarkedCells(entry["label"], mask & is_missing) if (mask & is_missing).any() else None
