"""Checks that a text column holds labels, and not dates, numbers or missing values."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from bayesimp.errors import DataError

type LabelRowFormatter = Callable[[str], str]

DECLARE_CATEGORICAL_HINT = "make the column a pandas Categorical (in a model file, list its levels)"

_MISSING_LABELS = {"", "?", ".", "nan", "NaN", "<NA>"}
NUMBER_PATTERN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"[-+\u2212$€£\s]*[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?\s?[%$€£]?"
    r"|\([$€£]?\d[\d.,]*\)|\d[\d.,]*-",  # negative amounts, as accounts write them
    re.IGNORECASE,
)
_MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[-/]\d\d?[-/]\d\d"
    rf"|\d\d?[-. ]*{_MONTH_PATTERN}[-, ]*\d\d(\d\d)?"
    rf"|{_MONTH_PATTERN} \d\d?,? \d{{4}})"
    r"([T ,].*)?",
    re.IGNORECASE,
)


def check_text_labels(name: str, labels: Sequence[str], format_rows: LabelRowFormatter) -> None:
    """Reject distinct `labels` that look like dates, numbers, missing values or typos."""
    _check_dates(name, labels, format_rows)
    _check_numbers(name, labels, format_rows)
    _check_missing_labels(name, labels, format_rows)
    _check_spelling(name, labels, format_rows)


def make_date_error(name: str, cell: object, rows: str) -> DataError:
    """The one message for dates, whether they are typed as such or written as text."""
    return DataError(
        f"Column {name!r} holds dates or times, such as {str(cell)!r} in {rows}. "
        "Turn them into numbers, such as days since the start of the study."
    )


def find_date_labels(labels: Sequence[str]) -> list[str]:
    """The dates among distinct `labels`, if most are dates."""
    dates = [label for label in labels if _DATE_PATTERN.fullmatch(label.strip())]
    return dates if 2 * len(dates) > len(labels) else []


def _check_dates(name: str, labels: Sequence[str], format_rows: LabelRowFormatter) -> None:
    if dates := find_date_labels(labels):
        raise make_date_error(name, dates[0], format_rows(dates[0]))


def _check_numbers(name: str, labels: Sequence[str], format_rows: LabelRowFormatter) -> None:
    """Distinct labels are counted, not rows: most rows may lie below a detection limit."""
    unparsed = [label for label in labels if not NUMBER_PATTERN.fullmatch(label.strip())]
    formatted = [label for label in unparsed if _FORMATTED_NUMBER_PATTERN.fullmatch(label.strip())]
    words = [label for label in unparsed if not _FORMATTED_NUMBER_PATTERN.fullmatch(label.strip())]
    number_count = len(labels) - len(words)
    if words and number_count < max(2, len(words)):
        return
    if formatted:
        token = formatted[0]
        remedy = (
            "Write them as plain numbers (in reading a file, set decimal=',' or thousands)."
            if re.search(r"\d[.,'\s]\d", token)
            else "Write them as plain numbers."
        )
    elif words:
        token = words[0]
        remedy = (
            "Make it missing, and give its limit of detection with censored=."
            if token.lstrip().startswith(("<", ">", "≤", "≥"))
            else "Correct it, or make it missing (na_values does that when reading a file)."
        )
    else:
        token = labels[0]
        remedy = "Convert the column with pd.to_numeric."
        remedy += " In reading a file, set numeric to include it: 07 or 1.10 may be an identifier."
        if any("." in label for label in labels):
            remedy += (
                " If it was read with decimal=',', and points mark thousands, set thousands='.'."
            )
    raise DataError(
        f"Column {name!r} looks numeric but holds text: {token!r} in {format_rows(token)}. "
        f"{remedy} If these are labels, {DECLARE_CATEGORICAL_HINT}."
    )


def _check_missing_labels(name: str, labels: Sequence[str], format_rows: LabelRowFormatter) -> None:
    for label in labels:
        if label.strip() in _MISSING_LABELS:
            raise DataError(
                f"Column {name!r} has the label {label!r} in {format_rows(label)}, which probably "
                "means missing. Replace it with NaN (na_values does that when reading a file), "
                "or give the level a name."
            )


def _check_spelling(name: str, labels: Sequence[str], format_rows: LabelRowFormatter) -> None:
    label_by_key: dict[str, str] = {}
    for label in labels:
        folded = "".join(unicodedata.normalize("NFKC", label).casefold().split())
        first_label = label_by_key.setdefault(folded.removesuffix("."), label)
        if first_label != label:
            is_equal_ignoring_case = "".join(first_label.casefold().split()) == "".join(
                label.casefold().split()
            )
            difference = (
                "case or spaces"
                if is_equal_ignoring_case
                else "a final dot or how their letters are encoded"
            )
            raise DataError(
                f"Column {name!r} has labels that differ only by {difference}: {first_label!r} in "
                f"{format_rows(first_label)}, and {label!r} in {format_rows(label)}. Spell them "
                f"alike or, if they do differ, {DECLARE_CATEGORICAL_HINT}."
            )
