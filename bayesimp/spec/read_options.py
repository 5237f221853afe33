"""The options of `read`."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Any

from bayesimp.spec.flags import Flag
from bayesimp.spec.validation import Expects, Options
from bayesimp.spec.value_types import (
    ColumnSet,
    FilePath,
    Text,
    expect_by_column,
    expect_dict,
    expect_integer,
    to_list,
    to_scalar,
    to_unordered_list,
)

_Character = Annotated[
    str,
    Expects(
        'one character, such as "," or "\\t" for a tab',
        check=lambda text: len(text) == 1 and text not in '"\r\n',
    ),
]
# A number is a name too, as of a sheet for each year.
_SheetName = Annotated[str | int, Expects("a sheet's name", convert=to_scalar)]
_MISSING_CODES = Expects(
    'a list such as ["?", -99], or a dict of them by column',
    toml='a list such as ["?", -99], or a table of them by column',
    convert=to_unordered_list,
)
_Levels = Annotated[
    list[Any],
    Expects(
        'a list of labels, such as ["no", "yes"]',
        convert=to_list,
        check=lambda labels: all(isinstance(label, Hashable) for label in labels),
    ),
]


@dataclass(frozen=True, kw_only=True, eq=False)
class ParsingOptions(Options):
    """How a data file is parsed: the tables `[read]` and `[read_events]` of a model file."""

    na_values: Annotated[
        dict[str, Annotated[list[str | int | float], _MISSING_CODES]],
        expect_by_column(_MISSING_CODES),
        Flag("[COLUMN=]CODE", "more codes for missing, such as -99 or age=998,999"),
    ] = field(default_factory=dict)
    sep: Annotated[_Character | None, Flag("MARK", 'the separator, such as ";" or tab')] = None
    decimal: Annotated[_Character | None, Flag("MARK", "the decimal mark")] = None
    thousands: Annotated[_Character | None, Flag("MARK", "the mark between thousands")] = None
    encoding: Annotated[Text | None, Flag("NAME", "such as cp1252 or utf-16")] = None
    skiprows: Annotated[int, expect_integer(0), Flag("N", "rows above the header")] = 0
    header_rows: Annotated[
        Annotated[int, expect_integer(1)] | None, Flag("N", "rows that the header takes")
    ] = None
    skipfooter: Annotated[
        Annotated[int, expect_integer(0)] | None, Flag("N", "rows of totals or notes at the end")
    ] = None
    sheet: Annotated[_SheetName | None, Flag("NAME", "the sheet of a workbook")] = None
    numeric: Annotated[
        ColumnSet,
        Flag("COLUMN", "columns to read as numbers, despite value labels or leading zeros"),
    ] = field(default_factory=list)
    text: Annotated[ColumnSet, Flag("COLUMN", "columns to keep as written")] = field(
        default_factory=list
    )
    catalog: Annotated[
        FilePath | None, Flag("FILE", "the .sas7bcat file with SAS value labels")
    ] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class LevelOptions(Options):
    """Which columns are categorical. In a model file, these also apply to an example data set."""

    levels: Annotated[
        dict[str, _Levels],
        expect_dict("column"),
        Flag("COLUMN=A,B", "a column's levels, with the reference first"),
    ] = field(default_factory=dict)
    ordered: Annotated[ColumnSet, Flag("COLUMN", "columns whose levels are ordered")] = field(
        default_factory=list
    )
