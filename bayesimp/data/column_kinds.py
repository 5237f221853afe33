"""Recognition of the columns that are no variables, such as identifiers, dates and free text."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from bayesimp.data.columns import normalize_storage
from bayesimp.data.label_checks import find_date_labels

type ExcludedKind = Literal["empty", "constant", "date", "identifier", "text"]

# With fewer distinct values, repeated labels are the levels of a factor, whatever the name.
MIN_IDENTIFIER_LABELS = 10
MIN_IDENTIFIER_NUMBERS = 5
# In fewer rows, a measurement can look like an identifier by chance.
MIN_IDENTIFIER_ROWS = 20
# Distinct whole numbers are identifiers if measurements would have had this many ties.
MIN_EXPECTED_TIES = 6
# Text is free text if this fraction of its cells, and this many, occur once.
MIN_UNIQUE_FRACTION = 0.25
MIN_UNIQUE_COUNT = 20
MIN_SENTENCE_WORDS = 3

# The patterns match names in snake case.
CLUSTER_NOUNS = (
    r"(subj(ect)?|person|child|pupil|student|teacher|doctor|interviewer|school|class(room)?|site"
    r"|cent(er|re)|clinic|hospital|practice|ward|inst(itution)?|household|family|litter|cluster|psu"
    r"|strat(um|a)|village|district|county|state|region|country|firm|batch|group|animal|mouse|rat)"
)
_ID_NAME_PATTERN = re.compile(
    r"(^|_)(id|uuid|guid|mrn|ssn|seqn)\d?$|^id_|^(subj(ect)?|patient|participant|respondent)$"
    rf"|^({CLUSTER_NOUNS}|usubj|pat(ient)?|pt|participant|respondent|case|record|row|study|user|hh"
    r"|serial|account)_?(id|no|nr|num|number|key)$"
    r"|^(subj(ect)?|patient|participant|respondent)_?code$|^(pid|idno|idnum|idcode|rownames?)$"
)
_CONTACT_NAME_PATTERN = re.compile(r"(^|_)(zip|zipcode|postcode|postal_code|phone|telephone)$")
_TEXT_NAME_PATTERN = re.compile(r"(^|_)(comments?|notes?|remarks?|free_?text)\d*$")
_ORDERED_NAME_PATTERN = re.compile(
    r"(^|_)(year|yr|quarter|month|week|day|hour|minute|second|time|t|age|dose|rank|visit|wave"
    r"|period|occasion|session|trial)s?\d*(_|$)"
)
_NUMBER_TEXT_PATTERN = re.compile(r"\s*[-+<>]?[\d.,]+\s*")


def to_snake_case(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME_PATTERN.search(to_snake_case(name)))


def has_ordered_name(name: str) -> bool:
    """Whether `name` is that of a time or a dose, whose consecutive numbers are quantities."""
    return bool(_ORDERED_NAME_PATTERN.search(to_snake_case(name)))


def get_observed_cells(series: pd.Series) -> pd.Series:
    """The non-missing cells, with an unordered categorical as its labels."""
    observed = normalize_storage(series).dropna()
    if isinstance(observed.dtype, pd.CategoricalDtype) and not observed.dtype.ordered:
        return observed.astype(observed.cat.categories.dtype)
    return observed


def infer_excluded_kind(name: str, series: pd.Series) -> ExcludedKind | None:
    """Why a column is no variable, or None if it is one. An identifier may repeat."""
    observed = get_observed_cells(series)
    if observed.empty:
        return "empty"
    inferred_type = pd.api.types.infer_dtype(observed)
    if inferred_type.startswith(("date", "time", "period")):
        return "date"
    try:
        codes, distinct = observed.factorize()
    except TypeError, NotImplementedError:  # cells such as lists, for which encoding has an error
        return None
    counts = pd.Series(np.bincount(codes), distinct)
    if len(counts) == 1:
        return "constant"
    if observed.dtype.kind in "iuf":
        return "identifier" if _is_numeric_identifier(name, counts, len(series)) else None
    if inferred_type == "string" and find_date_labels(counts.index[:100].tolist()):
        return "date"
    is_unique = len(counts) == len(observed)
    if has_id_name(name) and (is_unique or len(counts) >= MIN_IDENTIFIER_LABELS):
        return "identifier"
    return _infer_text_kind(name, counts, len(series)) if inferred_type == "string" else None


def _is_numeric_identifier(name: str, counts: pd.Series, row_count: int) -> bool:
    is_unique = len(counts) == row_count
    if has_id_name(name):
        return is_unique or (len(counts) >= MIN_IDENTIFIER_NUMBERS and not has_ordered_name(name))
    values = counts.index.to_numpy(float)
    if not np.isfinite(values).all() or (values % 1).any():
        return False
    if _CONTACT_NAME_PATTERN.search(to_snake_case(name)) and values.min() >= 100:
        return True
    return (
        is_unique
        and row_count >= MIN_IDENTIFIER_ROWS
        and not has_ordered_name(name)
        and is_tie_free_by_design(values)
    )


def is_tie_free_by_design(values: np.ndarray) -> bool:
    """Whether distinct whole numbers lie too close together to be distinct by chance."""
    steps = np.diff(np.sort(values))
    return bool(len(steps) >= MIN_EXPECTED_TIES * 2 * np.median(steps) or (steps == 1).all())


def _infer_text_kind(name: str, counts: pd.Series, row_count: int) -> ExcludedKind | None:
    labels = counts.index[:100].tolist()
    is_unique = len(counts) == row_count
    # Numbers written as text are worth the error that says how to convert them.
    if 2 * sum(bool(_NUMBER_TEXT_PATTERN.fullmatch(label)) for label in labels) > len(labels):
        is_padded = len(set(map(len, labels))) == 1
        is_padded &= any(re.fullmatch(r"0\d+", label) for label in labels)
        is_contact = _CONTACT_NAME_PATTERN.search(to_snake_case(name))
        return "identifier" if (is_unique and is_padded) or is_contact else None
    is_prose = sum(len(label.split()) for label in labels) >= MIN_SENTENCE_WORDS * len(labels)
    if len(counts) >= MIN_IDENTIFIER_LABELS and 2 * len(counts) > counts.sum():
        return "identifier" if is_unique and not is_prose else "text"
    unique_count = np.count_nonzero(counts.to_numpy() == 1)
    is_text = (
        unique_count >= max(MIN_UNIQUE_COUNT, MIN_UNIQUE_FRACTION * counts.sum())
        or (is_prose and unique_count == len(counts))
        or _TEXT_NAME_PATTERN.search(to_snake_case(name))
    )
    return "text" if is_text else None


def is_row_label(series: pd.Series) -> bool:
    """Whether `series` is unordered text with more distinct values than half of its rows."""
    if series.dtype.kind in "iufb":
        return False
    observed = get_observed_cells(series)
    return (
        observed.dtype.kind not in "iuf"
        and infer_excluded_kind("", series) in ("identifier", "text")
        and 2 * observed.nunique() > len(series)
    )
