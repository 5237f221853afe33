"""Read one sheet of an Excel workbook, as if it had been saved as delimited text."""

import datetime
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from bayesimp.data.missing_codes import resolve_missing_codes
from bayesimp.errors import DataError, format_unknown_name_error
from bayesimp.io.readers.frame_builder import build_frame
from bayesimp.io.readers.options import ReadOptions
from bayesimp.io.readers.tabular_layout import TextTable, build_text_table
from bayesimp.io.readers.workbook_formulas import Coordinate, find_uncalculated_cells
from bayesimp.io.temporal_encoding import format_duration

_MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="(\w+:\w+)"')
# The first section of a format for codes, such as 00000 or 000\-00\-0000.
_ZERO_PADDED_FORMAT = re.compile(r"00+(?:(?:\\?[- ]|\"[- ]\")0+)*(?=;|$)")
# What a valid formula returns for a missing input. Other error values mean a broken formula.
_MISSING_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#NUM!")
_ERROR_PLACEHOLDER = "#N/A"


@dataclass
class _Sheet:
    """A merged range is its first row, the row after its last and its first column, from 0."""

    rows: list[list[Any]]
    merged_ranges: list[tuple[int, int, int]]
    errors: dict[Coordinate, str] = field(default_factory=dict)
    uncalculated: list[Coordinate] = field(default_factory=list)


def read_workbook(path: Path, options: ReadOptions) -> tuple[pd.DataFrame, list[str]]:
    try:
        sheet = _load_sheet(path, options.sheet)
    except DataError:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in the zip or XML parsers
        raise DataError(
            f"This cannot be read as a workbook ({error}). Save it as .xlsx, with no password."
        ) from None
    rows = [[_format_cell(cell, options.decimal) for cell in row] for row in sheet.rows]
    for row, column in [*sheet.errors, *sheet.uncalculated]:
        rows[row - 1][column - 1] = _ERROR_PLACEHOLDER
    for top, bottom, left in sheet.merged_ranges:
        # Only down a column, and not from a title or the header.
        if top > options.skiprows and any(map(any, rows[options.skiprows : top])):
            for cells in rows[top + 1 : bottom]:
                cells[left : left + 1] = rows[top][left : left + 1]
    _check_formulas(sheet, rows, options)
    records = enumerate(rows[options.skiprows :], options.skiprows + 1)
    layout = build_text_table(records, None, options.header_rows or 1, options.skipfooter or 0)
    for name in set(options.text) & set(layout.names):  # these columns have no default markers
        column_cells = layout.columns[name]
        layout.columns[name] = pc.if_else(
            pc.equal(column_cells, _ERROR_PLACEHOLDER), "", column_cells
        )
    error_notices = _check_error_values(sheet, layout, options)
    frame, notices = build_frame(
        layout, options, None, None, _find_text_columns(sheet, layout, options)
    )
    return frame, notices + error_notices


def _check_formulas(sheet: _Sheet, rows: list[list[str]], options: ReadOptions) -> None:
    """Reject an uncalculated formula, unless `skiprows` or `skipfooter` leaves its row out."""
    filled_rows = [row for row, cells in enumerate(rows, 1) if any(cells)]
    footer_rows = set(filled_rows[::-1][: options.skipfooter or 0])
    for row, column in sheet.uncalculated:
        if row > options.skiprows and row not in footer_rows:
            raise DataError(
                f"The formula in cell {_format_reference(row, column)} has never been calculated. "
                "Open the workbook in a spreadsheet program, recalculate all formulas (Ctrl+Alt+F9 "
                "in Excel, Ctrl+Shift+F9 in LibreOffice) and save it, or write values in place of "
                "the formulas."
            )


def _check_error_values(sheet: _Sheet, layout: TextTable, options: ReadOptions) -> list[str]:
    """Reject the result of a broken formula, and return a notice of the other error values."""
    codes = resolve_missing_codes(options.na_values, layout.names, options.levels)
    names = {index + 1: name for name, index in layout.column_indices.items()}
    data_rows = set(layout.row_numbers)
    missing_cells = []
    for (row, column), error in sheet.errors.items():
        if row not in data_rows or column not in names or error in codes[names[column]]:
            continue
        if error not in _MISSING_ERRORS:
            raise DataError(
                f"Cell {_format_reference(row, column)} holds the error value {error}. Correct "
                f"its formula or, if it is a missing value, list {error!r} in na_values."
            )
        missing_cells.append((row, column))
    if not missing_cells:
        return []
    row, column = missing_cells[0]
    return [
        f"Error values such as #N/A and #DIV/0! were read as missing: {len(missing_cells):,} in "
        f"all, the first in row {row} (cell {_format_reference(row, column)})."
    ]


def _find_text_columns(sheet: _Sheet, layout: TextTable, options: ReadOptions) -> set[str]:
    """Return the columns with no numeric cell, unless the options say that text holds numbers."""
    if options.decimal or options.thousands:
        return set()
    return {
        name
        for name, index in layout.column_indices.items()
        if all(isinstance(sheet.rows[row - 1][index], str) for row in layout.row_numbers)
    }


def _load_sheet(path: Path, sheet: str | int | None) -> _Sheet:
    is_xls = path.suffix.lower() == ".xls"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it does not keep
        warnings.filterwarnings("ignore", "The default load_merged_cells")  # in pandas' own call
        with pd.ExcelFile(path, "calamine" if is_xls else "openpyxl") as file:
            name = _select_sheet(file, sheet, is_xls)
            return _load_xls_sheet(file, name) if is_xls else _load_xlsx_sheet(file.book, name)


def _select_sheet(file: pd.ExcelFile, sheet: str | int | None, is_xls: bool) -> str:
    names = [str(name) for name in file.sheet_names]
    if sheet is not None:
        if str(sheet) not in names:
            raise DataError(format_unknown_name_error("sheet named", str(sheet), names))
        return str(sheet)
    if is_xls:
        from python_calamine import SheetVisibleEnum

        visible_names = [
            metadata.name
            for metadata in file.book.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
    else:
        visible_names = [name for name in names if file.book[name].sheet_state == "visible"]
    nonempty_names = [
        name
        for name in visible_names
        if not pd.read_excel(file, name, header=None, nrows=1000).empty
    ]
    if len(nonempty_names) > 1:
        raise DataError(
            f"This workbook has several sheets: {', '.join(map(repr, nonempty_names))}. "
            "Set sheet to one."
        )
    return (nonempty_names or names)[0]


def _load_xls_sheet(file: pd.ExcelFile, name: str) -> _Sheet:
    cells = pd.read_excel(file, name, header=None, dtype=object, na_filter=False)
    ranges = file.book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges
    merged_ranges = [(top, bottom + 1, left) for (top, left), (bottom, _) in ranges]
    return _Sheet(cells.to_numpy(object).tolist(), merged_ranges)


def _load_xlsx_sheet(book: Any, name: str) -> _Sheet:
    """Use openpyxl's cells, because pandas discards error values and number formats."""
    from openpyxl.utils import range_boundaries

    worksheet = book[name]
    with worksheet._get_source() as source:
        xml = source.read()
    workbook_parts = [part for part in book._archive.namelist() if part.endswith("workbook.xml")]
    ranges = [range_boundaries(text.decode()) for text in _MERGED_RANGE_PATTERN.findall(xml)]
    sheet = _Sheet(
        [],
        [(top - 1, bottom, left - 1) for left, top, _, bottom in ranges],
        uncalculated=find_uncalculated_cells(
            xml, b"".join(map(book._archive.read, workbook_parts))
        ),
    )
    worksheet.reset_dimensions()  # some programs declare them incorrectly
    for cells in worksheet.rows:
        values = [_get_cell_value(cell) for cell in cells]
        while values and values[-1] == "":
            values.pop()
        sheet.rows.append(values)
        for cell in cells:
            if cell.data_type == "e" and cell.value:
                sheet.errors[cell.row, cell.column] = cell.value
    last_formula_row = max((row for row, _ in sheet.uncalculated), default=0)
    while len(sheet.rows) > last_formula_row and not sheet.rows[-1]:
        sheet.rows.pop()
    width = max([0, *map(len, sheet.rows), *(column for _, column in sheet.uncalculated)])
    for values in sheet.rows:
        values += [""] * (width - len(values))
    return sheet


def _get_cell_value(cell: Any) -> Any:
    """Return the value, padded as displayed if the format is one such as 00000 for postcodes."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    may_be_code = type(value) is int and value >= 0 and cell.has_style
    if may_be_code and (match := _ZERO_PADDED_FORMAT.match(cell.number_format)):
        template = re.sub(r'[\\"]', "", match[0]).replace("0", "{}")
        digit_count = template.count("{}")
        digits = str(value).zfill(digit_count)
        return digits[:-digit_count] + template.format(*digits[-digit_count:])
    return value


def _format_reference(row: int, column: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(column)}{row}"


def _format_cell(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, int) and abs(cell) >= 2**63 and float(cell) == cell:
        cell = float(cell)
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal or ".")
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, datetime.timedelta):
        return format_duration(pd.Timedelta(cell))
    return str(cell).strip()
