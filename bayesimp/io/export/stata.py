"""Stata's format, laid out for `mi import flong, m(_imp) id(_id)`."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import BinaryIO

import pandas as pd
from pandas.io.stata import StataWriterUTF8

from bayesimp.errors import DataError
from bayesimp.io.export.column_conversion import ExportContext, format_name_list, get_named_columns
from bayesimp.io.export.long_format import make_unique_name
from bayesimp.io.export.stata_variables import (
    CHANGE_MESSAGES,
    MAX_STRING_BYTES,
    StataVariable,
    convert_column,
    restore_missing_codes,
)
from bayesimp.io.variable_metadata import drop_appended_rows, get_row_numbers, match_metadata

MAX_NAME_LENGTH = 32
MAX_IMPUTED_NAME_LENGTH = 29  # mi prefixes the name, as in _1_age
MAX_LABEL_LENGTH = 80
_RESERVED_NAME_PATTERN = re.compile(
    r"_all|_b|_coef|_cons|_n|_N|_pi|_pred|_rc|_se|_skip|_mi_\w*|_r_(b|ci|cri|crlb|crub|df|lb|p|se"
    r"|ub|z|z_abs)|str\d+|strL|byte|double|float|if|in|int|long|using|with"
)


class _StataWriter(StataWriterUTF8):
    def _check_column_names(self, data: pd.DataFrame) -> pd.DataFrame:
        """pandas would also rename Mata's keywords, such as `case`, which are valid variables."""
        return data


def write_stata(frame: pd.DataFrame, file: BinaryIO, context: ExportContext) -> list[str]:
    columns = dict(get_named_columns(frame))
    table = (context.table.source or [context.table])[0]
    source_frame = drop_appended_rows(table.frame, context.table)
    metadata = match_metadata(source_frame)
    row_numbers = get_row_numbers(source_frame)
    imputed_names = {
        name for name in context.table.columns if name in columns and columns[name].hasnans
    }
    old_names = list(columns)
    names = ["_imp", "_id", *_build_names(old_names[2:], imputed_names)]
    variables = {}
    changed_columns = defaultdict(list)
    for name, (old_name, series) in zip(names, columns.items(), strict=True):
        modelled = context.table.columns.get(old_name)
        source = metadata.get(old_name)
        variables[name] = variable = convert_column(series, modelled, source)
        if source and not modelled:  # mi imputes only plain missing values
            restore_missing_codes(variable, source, row_numbers, len(table))
        # `read` always sets attrs["labels"], and `merge` drops attrs.
        is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
        if is_categorical and variable.value_labels and not source and "labels" not in frame.attrs:
            variable.changes.append("no_source")
        for change in variable.changes:
            changed_columns[change].append(repr(old_name))
    renamed = {new: old for new, old in list(zip(names, old_names, strict=True))[2:] if new != old}
    file_labels = frame.attrs.get("labels")
    file_labels = file_labels if isinstance(file_labels, dict) else {}
    variable_labels = {
        new: str(file_labels.get(old, old))[:MAX_LABEL_LENGTH]
        for new, old in zip(names, old_names, strict=True)
        if new in renamed or old in file_labels
    }
    try:
        _write_variables(file, variables, variable_labels)
    except ValueError as error:
        raise DataError(f"Stata cannot hold these data: {error} Write .parquet or .csv.") from error
    changes = [
        CHANGE_MESSAGES[key].format(format_name_list(changed_names))
        for key, changed_names in changed_columns.items()
    ]
    if renamed:
        pairs = format_name_list([f"{old!r} is {new}" for new, old in renamed.items()])
        changes.insert(0, f"In Stata, {pairs}.")
    return changes


def _write_variables(
    file: BinaryIO, variables: Mapping[str, StataVariable], variable_labels: Mapping[str, str]
) -> None:
    with warnings.catch_warnings(action="ignore", category=pd.errors.PerformanceWarning):
        writer = _StataWriter(
            file,
            pd.DataFrame({name: variable.values for name, variable in variables.items()}),
            write_index=False,
            variable_labels=dict(variable_labels),
            value_labels={
                name: variable.value_labels
                for name, variable in variables.items()
                if variable.value_labels
            },
            convert_strl=[
                name
                for name, variable in variables.items()
                if variable.string_width > MAX_STRING_BYTES
            ],
        )
        # pandas has no parameters for display formats, string widths or lettered missing values.
        for index, (name, variable) in enumerate(variables.items()):
            if variable.display_format:
                writer.fmtlist[index] = variable.display_format
            if 0 < variable.string_width <= MAX_STRING_BYTES:
                writer.typlist[index] = variable.string_width
            if variable.missing_offsets is not None:
                stored = writer.data[name].to_numpy()
                step = {"float32": 2.0**115, "float64": 2.0**1011}.get(stored.dtype.name, 1)
                writer.data[name] = stored + step * variable.missing_offsets.astype(stored.dtype)
        writer.write_file()


def _build_names(old_names: Sequence[str], imputed_names: Collection[str]) -> list[str]:
    """Valid names stay as they are, and the others are made distinct from them."""
    valid_names = [
        "".join(
            character if character.isalpha() or character in "0123456789" else "_"
            for character in name
        )
        for name in old_names
    ]
    valid_names = [re.sub("[\x80-\xbf]", "_", name) for name in valid_names]
    valid_names = [
        "_" * (not name or name[0].isdigit() or bool(_RESERVED_NAME_PATTERN.fullmatch(name))) + name
        for name in valid_names
    ]
    max_lengths = [
        MAX_IMPUTED_NAME_LENGTH if old in imputed_names else MAX_NAME_LENGTH for old in old_names
    ]
    candidates = list(zip(old_names, valid_names, max_lengths, strict=True))
    unchanged_names = {old for old, new, length in candidates if old == new and len(old) <= length}
    unchanged_names -= {"_imp", "_id"}
    used_names = {"_imp", "_id", *unchanged_names}
    names = []
    for old, new, length in candidates:
        names.append(old if old in unchanged_names else make_unique_name(new, used_names, length))
        used_names.add(names[-1])
    return names
