"""The tables that a model file names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bayesimp.data.declared_levels import declare_levels
from bayesimp.datasets import DATASET_LOADERS
from bayesimp.errors import DataError, format_unknown_name_error
from bayesimp.io.readers.dispatch import read
from bayesimp.io.readers.options import is_option_applicable
from bayesimp.spec.model_file import ModelFileOptions
from bayesimp.spec.read_options import ParsingOptions

# The options of [read] that also apply to the events file, unless there is a [read_events].
_INHERITED_READ_OPTIONS = ("sep", "decimal", "thousands", "encoding", "skiprows")


def get_input_paths(options: ModelFileOptions, base_directory: Path) -> list[Path]:
    names = [options.data, options.events]
    names += [parsing.catalog for parsing in (options.read, options.read_events) if parsing]
    return [_resolve_path(base_directory, name) for name in names if name is not None]


def read_data(options: ModelFileOptions, base_directory: Path) -> pd.DataFrame:
    if options.data is not None:
        arguments = (options.read or ParsingOptions()).to_dict()
        arguments |= {"levels": options.levels, "ordered": options.ordered}
        frame = _read_data_file(base_directory, options.data, arguments, "read")
    elif options.dataset in DATASET_LOADERS:
        frame = declare_levels(DATASET_LOADERS[options.dataset](), options.levels, options.ordered)
    else:
        raise DataError(format_unknown_name_error("dataset", options.dataset, DATASET_LOADERS))
    if options.columns is None:
        return frame
    for name in options.columns:
        if name not in frame:
            raise DataError(format_unknown_name_error("column", name, frame))
    return frame[options.columns]


def read_events(options: ModelFileOptions, base_directory: Path) -> pd.DataFrame:
    if options.read_events is not None:
        arguments = options.read_events.to_dict()
    else:
        arguments = {
            name: getattr(options.read or ParsingOptions(), name)
            for name in _INHERITED_READ_OPTIONS
            if is_option_applicable(name, Path(options.events))
        }
    return _read_data_file(base_directory, options.events, arguments, "read_events")


def _resolve_path(base_directory: Path, name: str) -> Path:
    return base_directory / Path(name).expanduser()


def _read_data_file(
    base_directory: Path, name: str, arguments: Mapping[str, Any], heading: str
) -> pd.DataFrame:
    if arguments.get("catalog") is not None:
        arguments = {**arguments, "catalog": _resolve_path(base_directory, arguments["catalog"])}
    try:
        return read(_resolve_path(base_directory, name), **arguments)
    except DataError as error:
        match = re.search(rf"[Ss]et ({'|'.join(ParsingOptions.get_keys())})\b", str(error))
        if not match:
            raise
        flag = f"the flag --{match[1].replace('_', '-')}, or " if heading == "read" else ""
        raise DataError(f"{error} Set it with {flag}a key under [{heading}].") from None
