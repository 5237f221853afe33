"""Infer the type of a column of text cells without changing its values.

Parsing is lossy for an identifier: 02100 loses a digit, and 1.1 and 1.10 become equal. Such a
column stays text, and `data.number_text` types it once a model uses it.
"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesimp.errors import DataError

# Numbers are arrays, because a Series for each column takes most of the time in a wide file.
type ColumnValues = pd.Series | np.ndarray

_NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# The common case, in which one pass over the column rules out the syntax of an identifier.
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d+)?$"
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|code|zip|zipcode|postcode|phone|icd[\W_]?\d*|dx|diagnosis|version)$"
    r"|^id[\W_]|^(patient|subject|participant|household|cluster|site)(id)?$)|[a-z](I[Dd]|Code)$"
)
_TRAILING_ZERO = r"\.\d*[1-9]0+$"
# Spellings that occur in measurements and not in identifiers. -99 may be a missing code in either.
_MEASUREMENT_PATTERN = r"^-(0|\d*\.\d*[1-9])|[eE][-+]"
# The parts of a dotted identifier count from 1, so none of them starts with a zero.
_DECIMAL_FRACTION = r"^0?\.\d*[1-9]|\.0+[1-9]"
# Months, hours and ages are padded to at most three digits, and postcodes to more.
_LONG_CODE_PATTERN = r"^0\d{3}|^\+\d{4}"
_MAX_EXACT_INTEGER = 2**53
# The first cells of a long column reject most patterns cheaply.
_PREFIX_LENGTH = 100


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark and the thousands separator of a file."""

    decimal: str = "."
    thousands: str | None = None

    def normalize_cells(self, cells: pa.Array) -> pa.Array:
        """Rewrite numbers with a decimal point and no thousands separator."""
        if self.thousands is not None:
            separator = (
                r"[\s\p{Z}]" if self.thousands.isspace() else _escape_character(self.thousands)
            )
            grouped = (
                rf"^[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+({_escape_character(self.decimal)}"
                r"\d*)?$"
            )
            ungrouped = pc.replace_substring_regex(cells, separator, "")
            cells = pc.if_else(pc.match_substring_regex(cells, grouped), ungrouped, cells)
        if self.decimal != ".":
            # With another decimal mark, a cell that contains a point is not a number.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), self.decimal, ".")
        return cells


@dataclass(frozen=True)
class InferredColumn:
    """`collision` is a pair of distinct cells that are equal as numbers, such as 1.1 and 1.10.

    `is_number_text` marks text that may equally be a measurement, such as the months 01 to 12.
    """

    values: ColumnValues
    collision: tuple[str, str] | None = None
    is_number_text: bool = False


def infer_column(
    name: str, cells: pa.Array, number_format: NumberFormat, is_stored_as_text: bool
) -> InferredColumn:
    """Return booleans, numbers or text. A null in `cells` is a missing value."""
    spellings = number_format.normalize_cells(cells)
    is_plain = _all_match(spellings, _PLAIN_NUMBER)
    if not is_plain and not _all_match(spellings, _NUMBER_PATTERN):
        return InferredColumn(_parse_booleans_or_text(cells))
    numbers = _parse_numbers(spellings)
    if numbers is None or _has_excess_digits(spellings, numbers):
        return InferredColumn(cells.to_pandas())
    has_identifier_name = bool(_IDENTIFIER_NAME.search(name))
    may_be_measurement = not has_identifier_name and spellings.equals(cells)
    if not is_plain and _has_identifier_syntax(spellings):
        is_number_text = may_be_measurement and not _has_match(spellings, _LONG_CODE_PATTERN)
        return InferredColumn(cells.to_pandas(), is_number_text=is_number_text)
    collision = _find_collision(cells, spellings, numbers)
    if has_identifier_name:
        is_lossy = _has_match(spellings, rf"{_TRAILING_ZERO}|^\+|^0\d|\d[eE]\d|\.\d{{16}}")
        if is_lossy or pc.count_distinct(spellings) != pc.count_distinct(numbers):
            return InferredColumn(cells.to_pandas())
    may_be_dotted = collision or (is_stored_as_text and _has_match(spellings, _TRAILING_ZERO))
    if may_be_dotted and not _has_match(spellings, f"{_MEASUREMENT_PATTERN}|{_DECIMAL_FRACTION}"):
        return InferredColumn(cells.to_pandas(), collision, may_be_measurement)
    return InferredColumn(_convert_numbers(numbers, has_identifier_name), collision)


def parse_numeric_column(
    name: str, cells: pa.Array, number_format: NumberFormat, row_numbers: list[int]
) -> ColumnValues:
    """Parse every cell as a number, whatever its spelling."""
    spellings = number_format.normalize_cells(cells)
    index = pc.index(pc.match_substring_regex(spellings, _NUMBER_PATTERN), False).as_py()
    if index >= 0:
        raise DataError(
            f"Column {name!r} is listed in numeric, but holds {cells[index].as_py()!r} in row "
            f"{row_numbers[index]}. Correct the cell, list it in na_values, or set decimal or "
            "thousands."
        )
    numbers = _parse_numbers(spellings)
    return _convert_numbers(spellings.cast(pa.float64()) if numbers is None else numbers, False)


def are_numbers(cells: pa.Array, number_format: NumberFormat) -> bool:
    """Whether every non-null cell is a number."""
    return _all_match(number_format.normalize_cells(cells), _NUMBER_PATTERN)


def _escape_character(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"


def _has_match(cells: pa.Array, pattern: str) -> bool:
    return pc.match_substring_regex(cells, pattern).true_count > 0


def _all_match(cells: pa.Array, pattern: str) -> bool:
    if len(cells) > 10 * _PREFIX_LENGTH and not _all_match(cells[:_PREFIX_LENGTH], pattern):
        return False
    return not pc.match_substring_regex(cells, pattern).false_count


def _parse_booleans_or_text(cells: pa.Array) -> pd.Series:
    if not _all_match(cells, "(?i)^(true|false)$"):
        return cells.to_pandas()
    booleans = pc.equal(pc.ascii_lower(cells), "true").to_pandas()
    return booleans.where(booleans.notna(), np.nan)


def _parse_numbers(spellings: pa.Array) -> pa.Array | None:
    """Return int64 or correctly rounded float64 values, or None if an integer exceeds int64."""
    digits = pc.ascii_ltrim(spellings, "+-")
    if spellings.null_count == len(spellings) or pc.ascii_is_decimal(digits).false_count:
        return spellings.cast(pa.float64())
    try:
        return pc.ascii_ltrim(spellings, "+").cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def _has_excess_digits(spellings: pa.Array, numbers: pa.Array) -> bool:
    """Whether a float would drop integer digits, in a column that is not in scientific notation."""
    if not pa.types.is_floating(numbers.type):
        return False
    is_large = np.abs(numbers.to_numpy(zero_copy_only=False)) >= _MAX_EXACT_INTEGER
    return (
        bool(is_large.any())
        and _has_match(spellings.filter(is_large), r"^[-+]?\d{16,}(\.\d*)?$")
        and not _has_match(spellings, r"\.\d+[eE][-+]|[eE]-")
    )


def _has_identifier_syntax(spellings: pa.Array) -> bool:
    if not _has_match(spellings, r"\d"):  # a label such as INF
        return True
    if _has_match(spellings, _MEASUREMENT_PATTERN):
        return False
    return (
        _has_match(spellings, r"^0\d|^\+\d{7,}$")
        or _all_match(spellings, r"^\+\d+$")
        or (_all_match(spellings, r"^\d+([eE]\d+)?$") and _has_match(spellings, "[eE]"))
    )


def _find_collision(
    cells: pa.Array, spellings: pa.Array, numbers: pa.Array
) -> tuple[str, str] | None:
    """Find two cells that differ only by zeros after a nonzero fraction."""
    if not pa.types.is_floating(numbers.type):
        return None
    candidates = spellings.filter(pc.ends_with(spellings, "0"))
    if not len(candidates):
        return None
    padded = candidates.filter(pc.match_substring_regex(candidates, _TRAILING_ZERO))
    if not len(padded):
        return None
    is_candidate = pc.is_in(numbers, padded.cast(pa.float64()))
    first_spellings: dict[float, str] = {}
    for spelling in spellings.filter(is_candidate).unique().to_pylist():
        if (first := first_spellings.setdefault(float(spelling), spelling)) != spelling:
            first_index, index = (pc.index(spellings, text).as_py() for text in (first, spelling))
            return cells[first_index].as_py(), cells[index].as_py()
    return None


def _convert_numbers(numbers: pa.Array, is_identifier: bool) -> ColumnValues:
    """Integers with missing values become float64, unless they need the nullable Int64."""
    if pa.types.is_integer(numbers.type) and numbers.null_count:
        magnitude = max(abs(extreme) for extreme in pc.min_max(numbers).as_py().values())
        if is_identifier or magnitude > _MAX_EXACT_INTEGER:
            return numbers.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return numbers.to_numpy(zero_copy_only=False, writable=True)
