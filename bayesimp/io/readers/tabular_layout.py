"""Check that delimited text or a sheet is one header above rows of the same width.

pandas pads short rows with NaN, takes the start of long rows for an index and renames duplicate
headers, all silently. So the rows are checked here, and collected as columns of text.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from bayesimp.errors import DataError

# A row's number, counting from 1 as a spreadsheet does, and its cells.
type NumberedRow = tuple[int, list[str]]

# Cells move to Arrow in batches, because a Python string takes several times the memory.
_BATCH_CELL_COUNT = 2**14
_SEPARATORS = "\t;|,"
_SKIPROWS_HINT = "If there is a title above the header, set skiprows to the number of rows to skip."


@dataclass(frozen=True)
class TextTable:
    """The named columns of a file, as text without spaces around cells."""

    columns: dict[str, pa.Array]
    column_indices: dict[str, int]
    row_numbers: list[int]
    blank_row_count: int
    has_row_labels: bool

    @property
    def names(self) -> list[str]:
        return list(self.columns)


def build_text_table(
    records: Iterable[NumberedRow], sep: str | None, header_rows: int, skipfooter: int
) -> TextTable:
    """Leave out blank rows, and the unnamed first column that R and pandas write."""
    records = _drop_footer(records, skipfooter) if skipfooter else iter(records)
    blank_row_count = 0
    header_row = 0
    header = list[str]()
    for header_row, header in records:  # noqa: B007
        if any(header):
            break
        blank_row_count += 1
    _check_header(header, header_row, sep)
    named_indices = [index for index, name in enumerate(header) if name]
    unnamed_indices = [index for index, name in enumerate(header) if index and not name]
    width = named_indices[-1] + 1
    batches: list[pa.Array] = []
    batch: list[str] = []
    rows: list[int] = []
    has_row_labels = False
    for row, cells in islice(records, header_rows - 1, None):
        if not any(cells):
            if len(named_indices) > 1:
                blank_row_count += 1
                continue
            cells = [""] * width
        if len(cells) != width and (len(cells) < width or any(cells[len(header) :])):
            raise _make_ragged_row_error(
                row, len(cells), header_row, len(header), sep, is_first=not rows
            )
        for index in unnamed_indices:
            if index < len(cells) and cells[index]:
                raise DataError(
                    f"Column {index + 1} has no name in row {header_row}, but holds "
                    f"{cells[index]!r} in row {row}. Name it. {_SKIPROWS_HINT}"
                )
        if cells == header and len(named_indices) > 1:
            raise DataError(f"Row {row} repeats the header. Delete it.")
        if not header[0] and cells[0]:
            has_row_labels = True
        batch += cells if len(cells) == width else cells[:width]
        if len(batch) >= _BATCH_CELL_COUNT:
            batches.append(pa.array(batch, pa.large_string()))
            batch.clear()
        rows.append(row)
    if not rows:
        raise DataError(f"There are no rows below the header in row {header_row}.")
    all_cells = pa.concat_arrays([*batches, pa.array(batch, pa.large_string())])
    batches.clear()
    column_indices = {header[index]: index for index in named_indices}
    columns = {
        name: all_cells.take(np.arange(index, len(all_cells), width))
        for name, index in column_indices.items()
    }
    return TextTable(columns, column_indices, rows, blank_row_count, has_row_labels)


def _drop_footer(records: Iterable[NumberedRow], count: int) -> Iterator[NumberedRow]:
    """All but the last `count` rows that are not blank, and the blank rows among those."""
    buffer: deque[NumberedRow] = deque()
    nonblank_count = 0
    for record in records:
        buffer.append(record)
        nonblank_count += any(record[1])
        while buffer and nonblank_count > count:
            nonblank_count -= any(buffer[0][1])
            yield buffer.popleft()


def split_rows(text: str, sep: str, skiprows: int) -> Iterator[NumberedRow]:
    lines = io.StringIO(text, newline="")
    for _ in zip(range(skiprows), lines, strict=False):
        pass
    row = skiprows
    try:
        for cells in csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True):
            row += 1
            yield row, list(map(str.strip, cells))
    except csv.Error as error:
        raise DataError(
            f"Row {row + 1} cannot be split at {sep!r} ({error}). Close its quotes or, if the file "
            "has another separator, set sep."
        ) from None


def _check_header(header: list[str], row: int, sep: str | None) -> None:
    names = [name for name in header if name]
    if not names:
        raise DataError("There is no header and no data.")
    if re.fullmatch("sep=.?", names[0]):
        raise DataError(f"Row {row} only names the separator. Set skiprows={row}, and sep to it.")
    other_separators = [
        separator for separator in _SEPARATORS if separator != sep and separator in names[0]
    ]
    if len(header) == 1 and other_separators and sep is None:
        raise DataError(
            f"Row {row} is a single cell that holds {other_separators[0]!r}. If that separates the "
            f"columns, read the text file that this sheet was made from. {_SKIPROWS_HINT}"
        )
    if len(header) == 1 and other_separators:
        raise DataError(
            f"Row {row} is a single column when split at {sep!r}. "
            f"If {other_separators[0]!r} separates the columns, set sep={other_separators[0]!r}. "
            f"{_SKIPROWS_HINT}"
        )
    if all(re.fullmatch(r"[-+]?[\d.,]+|NA", name) for name in names):
        raise DataError(
            f"Row {row} holds numbers, not column names. Add a header, or check skiprows."
        )
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(
            f"Row {row} has {count} columns named {name!r}. Rename or delete the duplicates."
        )


def _make_ragged_row_error(
    row: int, cell_count: int, header_row: int, header_width: int, sep: str | None, is_first: bool
) -> DataError:
    if cell_count < header_width:
        remedy = "Write missing values as empty cells or, if it is a footnote, set skipfooter."
    else:
        remedy = f"Name every column, and quote cells that contain {sep!r}."
    if is_first or header_width == 1:
        remedy += f" If the file has another separator, set sep. {_SKIPROWS_HINT}"
    return DataError(
        f"Split at {sep!r}, the header in row {header_row} has {header_width} "
        f"cell{'s' * (header_width > 1)} but row {row} has {cell_count}. {remedy}"
    )
