"""Convert the text cells of a delimited file or a sheet to a typed DataFrame."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesimp.data.missing_codes import MissingCode, is_missing_code, resolve_missing_codes
from bayesimp.data.number_text import NUMBER_TEXT
from bayesimp.data.read_ambiguities import AMBIGUOUS_MARKERS, MERGED_CELLS
from bayesimp.errors import DataError, format_unknown_name_error
from bayesimp.io.readers.header_footer_checks import (
    check_footer,
    check_second_header,
    check_units_row,
)
from bayesimp.io.readers.missing_markers import (
    MISSING_MARKERS,
    MarkerRole,
    classify_marker,
    format_marker_notice,
    resembles_codes,
)
from bayesimp.io.readers.options import ReadOptions
from bayesimp.io.readers.tabular_layout import TextTable
from bayesimp.io.readers.type_inference import (
    ColumnValues,
    NumberFormat,
    are_numbers,
    infer_column,
    parse_numeric_column,
)

# (column name, marker, another label of the column) -> the mask of rows that quote the marker,
# or None if the file quotes neither.
type QuoteFinder = Callable[[str, str, str], np.ndarray | None]

_DECIMAL_COMMA_HINT = "Set decimal=',' if 1,500 is one and a half, or thousands=',' if it is 1500."


def build_frame(
    layout: TextTable,
    options: ReadOptions,
    sep: str | None = None,
    find_quoted: QuoteFinder | None = None,
    stored_as_text: Collection[str] = (),
) -> tuple[pd.DataFrame, list[str]]:
    """Return the table, and the notices about how it was read."""
    for option in ("numeric", "text"):
        for name in set(getattr(options, option)) - set(layout.names):
            raise DataError(
                f"In {option}: {format_unknown_name_error('column', name, layout.names)}"
            )
    builder = _FrameBuilder(layout, options, find_quoted, stored_as_text)
    if options.header_rows is None:
        check_units_row(layout, builder.codes)
    frame = builder.build_frame()
    if options.header_rows is None:
        check_second_header(frame)
    if options.skipfooter is None:
        check_footer(frame)
    notices = []
    if count := layout.blank_row_count:
        notices.append(f"Skipped {count} blank row{'s' * (count > 1)}.")
    if layout.has_row_labels:
        notices.append("Skipped the first column, which has no name. Name it to use it.")
    for name, dtype in zip(layout.names, frame.dtypes, strict=True):
        is_declared = name in options.levels or name in options.text
        if options.decimal is not None or is_declared or dtype.kind in "iuf":
            continue
        if description := _describe_decimal_comma(frame[name], builder.number_format):
            if sep != ",":  # a column of 1.234 and 12.345 would be a thousand times too small
                raise DataError(
                    f"{description} {_DECIMAL_COMMA_HINT} If it is text, set decimal='.'."
                )
            notices.append(f"{description} It was read as text. {_DECIMAL_COMMA_HINT}")
    frame.attrs = builder.attrs
    return frame, notices + builder.notices


class _FrameBuilder:
    """Masks each column's missing values, then infers its type."""

    def __init__(
        self,
        layout: TextTable,
        options: ReadOptions,
        find_quoted: QuoteFinder | None,
        stored_as_text: Collection[str],
    ) -> None:
        self.layout = layout
        self.options = options
        self.find_quoted = find_quoted
        self.stored_as_text = stored_as_text
        self.number_format = NumberFormat(options.decimal or ".", options.thousands)
        self.codes = resolve_missing_codes(options.na_values, layout.names, options.levels)
        self.notices: list[str] = []
        self.attrs: dict[str, Any] = {}

    def build_frame(self) -> pd.DataFrame:
        columns = {}
        markers = {}
        text_cells = {}
        numeric_markers: set[str] = set()
        for name, raw_cells in self.layout.columns.items():
            cells, markers[name] = self._mask_missing_values(name, raw_cells)
            columns[name] = self._convert_cells(name, cells)
            if columns[name].dtype.kind in "iuf":
                numeric_markers.update(markers[name])
            elif name not in self.options.levels and set(markers[name]) - {""}:
                text_cells[name] = cells
        for name, cells in text_cells.items():
            is_label = self._find_marker_labels(name, cells, markers[name], numeric_markers)
            if is_label.any():
                columns[name] = pc.if_else(is_label, self.layout.columns[name], cells).to_pandas()
        return pd.DataFrame(columns).set_axis(pd.Index(self.layout.row_numbers, name="row"))

    def _mask_missing_values(self, name: str, cells: pa.Array) -> tuple[pa.Array, list[str]]:
        """Return the cells with nulls, and the default markers that occurred."""
        levels = self.options.levels.get(name, ())
        markers = [""] if name in self.options.text else MISSING_MARKERS
        markers = [marker for marker in markers if marker not in levels]
        is_missing = pc.is_in(cells, options=_get_lookup_options(*markers))
        has_marker = is_missing.true_count > 0
        present_markers = cells.filter(is_missing).unique().to_pylist() if has_marker else []
        if codes := self.codes[name]:
            is_missing = pc.or_(is_missing, self._match_codes(name, cells, codes))
        if is_missing.true_count:
            cells = pc.if_else(is_missing, pa.scalar(None, cells.type), cells)
        return cells, present_markers

    def _match_codes(self, name: str, cells: pa.Array, codes: Sequence[MissingCode]) -> pa.Array:
        """Match codes as written and, unless the column is declared as text, by value."""
        spellings = [str(code) for code in codes]
        is_match = pc.is_in(cells, pa.array(spellings, cells.type))
        if name in self.options.text:
            return is_match
        normalized = self.number_format.normalize_cells(cells)
        # Longer integers are not exact as floats, so distinct ids would match the same code.
        is_number = pc.match_substring_regex(normalized, r"^[-+]?\d{0,15}(\d|\d\.\d*|\.\d+)$")
        is_scientific = pc.match_substring_regex(normalized, r"^[-+]?\d+\.?\d*[eE][-+]?\d+$")
        numbers = pc.if_else(pc.or_(is_number, is_scientific), normalized, None).cast(pa.float64())
        return pc.or_(is_match, is_missing_code(numbers.to_numpy(zero_copy_only=False), codes))

    def _convert_cells(self, name: str, cells: pa.Array) -> ColumnValues:
        options = self.options
        levels = options.levels.get(name, ())
        if name in options.text or any(isinstance(level, str) for level in levels):
            return cells.to_pandas()
        is_declared = name in options.levels or name in options.ordered
        if name in options.numeric or (is_declared and are_numbers(cells, self.number_format)):
            return parse_numeric_column(name, cells, self.number_format, self.layout.row_numbers)
        column = infer_column(name, cells, self.number_format, name in self.stored_as_text)
        if column.collision:
            is_numeric = column.values.dtype.kind == "f"
            self.notices.append(
                f"Column {name!r} holds both {column.collision[0]!r} and {column.collision[1]!r}, "
                f"and was read as {'numbers' if is_numeric else 'text'}. List it in numeric if it "
                "is a measurement, or in text if it is an identifier."
            )
            self.attrs.setdefault(MERGED_CELLS, {})[name] = list(column.collision)
        if column.is_number_text:
            self.attrs.setdefault(NUMBER_TEXT, []).append(name)
        return column.values

    def _find_marker_labels(
        self, name: str, cells: pa.Array, markers: list[str], numeric_markers: set[str]
    ) -> np.ndarray:
        """Return the mask of the cells that are spelled like a marker and are kept as text."""
        is_label = np.zeros(len(cells), bool)
        labels = cells.drop_null()
        if are_numbers(labels, self.number_format):
            return is_label
        for marker in markers:
            if marker in self.codes[name]:
                continue
            if self.find_quoted and resembles_codes(name, marker, labels):
                is_quoted = self.find_quoted(name, marker, labels[0].as_py())
                if is_quoted is not None:
                    is_label |= is_quoted
                    continue
            role = classify_marker(name, marker, labels, markers, numeric_markers)
            if role is None:
                continue
            if role is not MarkerRole.LABEL:
                self.notices.append(format_marker_notice(name, marker, role))
            if role is MarkerRole.AMBIGUOUS:
                self.attrs.setdefault(AMBIGUOUS_MARKERS, {}).setdefault(name, []).append(marker)
            if role is not MarkerRole.PROBABLY_MISSING:
                is_label |= np.asarray(pc.equal(self.layout.columns[name], marker))
        return is_label


@cache
def _get_lookup_options(*markers: str) -> pc.SetLookupOptions:
    return pc.SetLookupOptions(pa.array(markers, pa.large_string()))


def _describe_decimal_comma(series: pd.Series, number_format: NumberFormat) -> str:
    if pd.api.types.infer_dtype(series) != "string":
        return ""
    cells = series.dropna()
    has_comma = cells.str.fullmatch(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?")
    if not has_comma.any() or not (has_comma | cells.str.fullmatch(r"[-+]?[\d.]+")).all():
        return ""
    if are_numbers(pa.array(cells.tolist()), number_format):
        return ""
    row = has_comma.idxmax()
    return f"Column {series.name!r} has a comma in {cells[row]!r}, in row {row}."
