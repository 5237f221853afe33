"""Find the formulas of an .xlsx sheet whose results were never calculated."""

import io
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, iterparse

# A cell's row and column, counting from 1.
type Coordinate = tuple[int, int]

_FORMULA_TAG = re.compile(rb"[<:]f[\s>/]")
# Libraries that write formulas ask for a calculation on loading. Spreadsheets clear the request.
_CALCULATION_PENDING = re.compile(
    rb"""fullCalcOnLoad=["'](1|true)|calc(Completed|OnSave)=["'](0|false)"""
)


def find_uncalculated_cells(sheet_xml: bytes, workbook_xml: bytes) -> list[Coordinate]:
    """Return the formulas that have no stored result, or only a placeholder.

    XlsxWriter stores 0 unless it is given the result. So while a calculation is pending, 0 or
    empty text counts as a result only if another formula in the column has a different one.
    """
    if not _FORMULA_TAG.search(sheet_xml):
        return []
    is_pending = bool(_CALCULATION_PENDING.search(workbook_xml))
    uncalculated = []
    placeholders = []
    calculated_columns = set()
    for (row, column), cell in _iterate_formula_cells(sheet_xml):
        result = cell.findtext("{*}v", cell.findtext("{*}is/{*}t"))
        if result is None or (not result and cell.get("t") != "str"):
            uncalculated.append((row, column))
        elif is_pending and result in ("", "0", "0.0"):
            placeholders.append((row, column))
        else:
            calculated_columns.add(column)
    uncalculated += [cell for cell in placeholders if cell[1] not in calculated_columns]
    return sorted(uncalculated)


def _iterate_formula_cells(sheet_xml: bytes) -> Iterator[tuple[Coordinate, Element]]:
    from openpyxl.utils import coordinate_to_tuple

    row = 0
    for _, element in iterparse(io.BytesIO(sheet_xml)):
        if not element.tag.endswith("}row"):
            continue
        row = int(element.get("r", row + 1))
        for column, cell in enumerate(element, 1):
            if len(cell) and cell[0].tag.endswith("}f"):
                reference = cell.get("r")
                yield coordinate_to_tuple(reference) if reference else (row, column), cell
        element.clear()
