"""Decide whether a missing-value marker in a text column is a label, such as the country NA."""

import re
from collections.abc import Collection
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc

MISSING_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL")

_WORD_MARKERS = ("nan", "NAN", "NULL")
_GEOGRAPHIC_NAME = re.compile(
    r"countr|cntry|nation|citizen|continent|region|(^|[\W_])(iso|land|pays|pais)([\W_\d]|$)",
    re.IGNORECASE,
)


class MarkerRole(Enum):
    """How a marker is read. The user is notified of all roles but `LABEL`."""

    LABEL = auto()
    PROBABLY_LABEL = auto()
    AMBIGUOUS = auto()
    PROBABLY_MISSING = auto()


def resembles_codes(name: str, marker: str, labels: pa.Array) -> bool:
    """Whether the marker has the same form as the column's other labels: NA among DE and FR."""
    if not re.fullmatch("[A-Z]+", marker):
        return False
    is_geographic = marker == "NA" and _GEOGRAPHIC_NAME.search(name)
    length = "2,5" if is_geographic else len(marker)
    return bool(pc.all(pc.match_substring_regex(labels, f"^[A-Z]{{{length}}}$")).as_py())


def classify_marker(
    name: str,
    marker: str,
    labels: pa.Array,
    column_markers: Collection[str],
    numeric_markers: Collection[str],
) -> MarkerRole | None:
    """Return the role of an unquoted marker, or None if nothing suggests that it is a label.

    `column_markers` occur in this column. `numeric_markers` occur in the file's numeric columns,
    and so show how the file writes a missing value.
    """
    is_file_convention = marker in numeric_markers and "" not in column_markers
    has_empty_cells = "" in column_markers or "" in numeric_markers
    if not resembles_codes(name, marker, labels):
        is_word = marker in _WORD_MARKERS and marker not in numeric_markers and has_empty_cells
        return MarkerRole.AMBIGUOUS if is_word else None
    if marker != "NA" or not _GEOGRAPHIC_NAME.search(name):
        return MarkerRole.PROBABLY_MISSING if is_file_convention else MarkerRole.AMBIGUOUS
    if is_file_convention:
        return MarkerRole.AMBIGUOUS
    return MarkerRole.LABEL if has_empty_cells else MarkerRole.PROBABLY_LABEL


def format_marker_notice(name: str, marker: str, role: MarkerRole) -> str:
    outcome = {
        MarkerRole.PROBABLY_LABEL: "was read as a label, like the other codes",
        MarkerRole.AMBIGUOUS: "may be a label or a missing value, and was left as text",
        MarkerRole.PROBABLY_MISSING: "was read as missing, but resembles the other codes",
    }[role]
    return (
        f"{marker!r} in column {name!r} {outcome}. If it is a label, list the column in text or "
        "the label in levels; if it means missing, list it in na_values."
    )
