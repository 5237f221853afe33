"""Export of completed data to the file formats of other programs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import pandas as pd

from bayesimp.errors import DataError, ModelError
from bayesimp.io.atomic_write import open_atomic, parse_path
from bayesimp.io.export.column_conversion import ExportContext
from bayesimp.io.export.delimited import write_delimited
from bayesimp.io.export.long_format import build_long_frame
from bayesimp.io.export.parquet import write_parquet
from bayesimp.io.export.stata import write_stata
from bayesimp.posterior import PosteriorDraws

# Each writer returns a notice for each change that its format required.
WRITERS: Mapping[str, Callable[[pd.DataFrame, BinaryIO, ExportContext], list[str]]] = {
    ".csv": partial(write_delimited, sep=","),
    ".tsv": partial(write_delimited, sep="\t"),
    ".parquet": write_parquet,
    ".dta": write_stata,
}


def export_imputations(
    draws: PosteriorDraws, path: Any, m: int, escape: bool, overwrite: bool
) -> list[str]:
    target = parse_path(path)
    if (write := WRITERS.get(target.suffix.lower())) is None:
        raise DataError(
            f"The suffix of {target} is not an export format. Use one of {', '.join(WRITERS)}."
        )
    if not isinstance(escape, bool):
        raise ModelError(f"escape is True or False, not {escape!r}.")
    with open_atomic(target, overwrite) as file:
        frame, changes = build_long_frame(draws, m)
        return changes + write(frame, file, ExportContext(draws.table, escape))
