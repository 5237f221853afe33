"""Read delimited text with a header."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from bayesimp.errors import DataError
from bayesimp.io.readers.frame_builder import build_frame
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX, ReadOptions
from bayesimp.io.readers.tabular_layout import build_text_table, split_rows


def read_delimited(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, list[str]]:
    sep = options.sep or ("\t" if path.suffix.lower() in (".tsv", ".tab") else ",")
    text = _read_text(path, options.encoding or "utf-8")
    records = split_rows(text, sep, options.skiprows)
    layout = build_text_table(records, sep, options.header_rows or 1, options.skipfooter or 0)

    @cache
    def has_quoted_cell(cell: str) -> bool:
        return f'"{cell}"' in text

    @cache
    def find_quoted_cells(marker: str) -> set[tuple[int, int]]:
        # The csv module discards quotes, so NUL, which the text cannot contain, marks the cells.
        marked_text = text.replace(f'"{marker}"', '"\0"')
        return {
            (row, column_index)
            for row, cells in split_rows(marked_text, sep, options.skiprows)
            for column_index, cell in enumerate(cells)
            if cell == "\0"
        }

    def find_quoted(name: str, marker: str, other_label: str) -> np.ndarray | None:
        """R quotes the label "NA" and never the missing value NA."""
        quoted_cells = find_quoted_cells(marker) if has_quoted_cell(marker) else set()
        column_index = layout.column_indices[name]
        is_quoted = np.array([(row, column_index) in quoted_cells for row in layout.row_numbers])
        if not is_quoted.any():
            return is_quoted if has_quoted_cell(other_label) else None
        # If every cell is quoted, so are the missing values.
        has_unquoted_cell = re.sub('"[^"]*"', "", text).strip(f"{sep}\r\n")
        return is_quoted if has_unquoted_cell else None

    return build_frame(layout, options, sep, find_quoted)


def _read_text(path: Path, encoding: str) -> str:
    message = (
        f"This is not {encoding} text. Set encoding (Excel writes 'cp1252' or 'utf-16'), "
        "or save the table as CSV in UTF-8."
    )
    if path.suffix.lower() not in FORMATS_BY_SUFFIX:
        message += f" The formats that can be read end in {', '.join(FORMATS_BY_SUFFIX)}."
    try:
        text = path.read_text(encoding, newline="")
    except LookupError:
        raise DataError(f"There is no encoding {encoding!r}. Try 'utf-8' or 'cp1252'.") from None
    except UnicodeError:
        raise DataError(message) from None
    if "\0" in text:
        raise DataError(message)
    return text.removeprefix("\ufeff")
