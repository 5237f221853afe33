"""`read`: a data file of any format as a DataFrame."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from bayesimp.data.declared_levels import declare_levels
from bayesimp.data.missing_codes import MissingCode, describe_undeclared_codes
from bayesimp.errors import DataError, Notice
from bayesimp.io.readers.delimited import read_delimited
from bayesimp.io.readers.options import EXCEL, PARQUET, TEXT, ReadOptions, get_file_format
from bayesimp.io.readers.typed_formats import read_labelled_file, read_parquet
from bayesimp.io.readers.workbooks import read_workbook
from bayesimp.progress.display import add_progress

_READERS = {TEXT: read_delimited, EXCEL: read_workbook, PARQUET: read_parquet}


@add_progress
def read(
    path: str | PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    skiprows: int = 0,
    header_rows: int | None = None,
    skipfooter: int | None = None,
    sheet: str | int | None = None,
    na_values: MissingCode
    | Sequence[MissingCode]
    | Mapping[str, MissingCode | Sequence[MissingCode]] = (),
    numeric: Collection[str] = (),
    text: Collection[str] = (),
    catalog: str | PathLike[str] | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    ordered: Collection[str] = (),
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, Parquet, Stata, SPSS or SAS file, by its suffix.

    Value labels become categories in the order of their codes, and `attrs["labels"]` holds the
    variable labels. The index is each row's number in the file, which messages refer to.

    Parameters
    ----------
    path : str or path-like
        The file.
    sep : str, optional
        The separator of a text file: by default a comma, or a tab for .tsv.
    decimal : str, optional
        The decimal mark of numbers written as text, by default a point.
    thousands : str, optional
        The separator between their thousands, if any.
    encoding : str, optional
        By default UTF-8, or what the file declares.
    skiprows : int, default 0
        The number of rows above the header.
    header_rows : int, optional
        The number of rows that the header takes. The first holds the names.
    skipfooter : int, optional
        The number of rows of totals or notes below the table, not counting blank ones.
    sheet : str, optional
        The name of a workbook's sheet, if it has several.
    na_values : list or dict, optional
        More codes or labels that mean missing: a list, or a dict by column, in which "*" stands
        for every column.
    numeric : list of str, optional
        The columns to read as numbers, even if they are spelled like identifiers (07) or have
        value labels.
    text : list of str, optional
        The columns of a text file or workbook to keep as written. Only their empty cells and
        `na_values` are missing.
    catalog : str or path-like, optional
        The .sas7bcat file that holds a SAS file's value labels.
    levels : dict, optional
        By column, its levels with the reference first. Any other label is an error.
    ordered : list of str, optional
        The columns whose levels are ordered.

    Returns
    -------
    pandas.DataFrame
        The table.

    Raises
    ------
    DataError
        If the file does not fit the options. The message names the option to set.

    Examples
    --------
    >>> import bayesimp as bi
    >>> from pathlib import Path
    >>> _ = Path("visits.csv").write_text("age;weight\\n34;70,5\\n51;-99\\n")
    >>> data = bi.read("visits.csv", sep=";", decimal=",", na_values=[-99])
    >>> data["weight"].tolist()
    [70.5, nan]
    """
    if not isinstance(path, str | PathLike):
        raise DataError(f"Give the path of a file, not a {type(path).__name__}.")
    path = Path(path).expanduser()
    levels = {} if levels is None else levels
    skiprows = 0 if skiprows is None else skiprows
    try:
        options = ReadOptions.from_locals(locals())
        options.validate_for_file(path)
        path.stat()
        frame, notices = _READERS.get(get_file_format(path), read_labelled_file)(path, options)
        frame = declare_levels(frame, options.levels, options.ordered)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Check the path.") from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    code_notices = [describe_undeclared_codes(str(name), series) for name, series in frame.items()]
    for notice in [*notices, *filter(None, code_notices)]:
        warnings.warn(f"{path}: {notice}", Notice, stacklevel=3)
    frame.attrs.setdefault("labels", {})
    return frame
