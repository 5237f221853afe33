"""The formats of data files, and the options that each takes. Imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path

from bayesimp.errors import DataError
from bayesimp.spec.read_options import LevelOptions, ParsingOptions

TEXT, EXCEL, PARQUET, STATA, SPSS, SAS = "text", "Excel", "Parquet", "Stata", "SPSS", "SAS"
FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat"], TEXT),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls"], EXCEL),
    **dict.fromkeys([".parquet", ".pq"], PARQUET),
    ".dta": STATA,
    **dict.fromkeys([".sav", ".zsav"], SPSS),
    **dict.fromkeys([".sas7bdat", ".xpt"], SAS),
}
_FORMATS_BY_OPTION = {
    "sep": {TEXT},
    "decimal": {TEXT, EXCEL},
    "thousands": {TEXT, EXCEL},
    "encoding": {TEXT, STATA, SPSS, SAS},
    "skiprows": {TEXT, EXCEL},
    "header_rows": {TEXT, EXCEL},
    "skipfooter": {TEXT, EXCEL},
    "sheet": {EXCEL},
    "numeric": {TEXT, EXCEL, STATA, SPSS, SAS},
    "text": {TEXT, EXCEL},
    "catalog": {SAS},
}


def get_file_format(path: Path) -> str:
    """Return the format for the suffix, ignoring case. An unknown suffix means text."""
    return FORMATS_BY_SUFFIX.get(path.suffix.lower(), TEXT)


def is_option_applicable(option: str, path: Path) -> bool:
    return option not in _FORMATS_BY_OPTION or get_file_format(path) in _FORMATS_BY_OPTION[option]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReadOptions(ParsingOptions, LevelOptions):
    """The arguments of `read`."""

    error_class = DataError

    def validate_for_file(self, path: Path) -> None:
        """Check the options against the file's format, and against each other."""
        for name in _FORMATS_BY_OPTION:
            if getattr(self, name) and not is_option_applicable(name, path):
                raise DataError(
                    f"{name} does not apply to {get_file_format(path)} files. Remove it."
                )
        for name in set(self.numeric) & set(self.text):
            raise DataError(f"Column {name!r} is in both numeric and text. Remove it from one.")
        if self.thousands == (self.decimal or "."):
            raise DataError("thousands and decimal are the same mark. Set decimal to another.")
