"""Model files: the data, the model and the fit's settings as TOML, which never runs code."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from bayesimp.errors import ModelError
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.model_file import ModelFileOptions, validate_settings
from bayesimp.spec.value_types import to_dict_by_column, to_unordered_list


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The keyword arguments of `Model`, including the data, and of `Model.fit`.

    `settings` are the keys as written, and `options` their validated form. Their paths are relative
    to `base_directory`. `input_paths` are the data files that were read.
    """

    model_arguments: Mapping[str, Any]
    fit_arguments: Mapping[str, Any]
    input_paths: list[Path]
    settings: Mapping[str, Any]
    options: ModelFileOptions
    base_directory: Path


def read_model_file(
    path: str | PathLike[str], overrides: Mapping[str, Any] | None = None
) -> ModelFile:
    """Validate a model file, and read the data that it names. `overrides` have its keys."""
    path = Path(path)
    try:
        settings = _parse_toml(path)
        validate_settings(settings)
        settings = merge_settings(settings, overrides or {})
        _check_data_source(validate_settings(settings))
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    return build_model_file(settings, path.parent)


def build_model_file(settings: Mapping[str, Any], base_directory: Path) -> ModelFile:
    """Validate the settings, and read the data that they name."""
    options = validate_settings(settings)

    # Imported late, so that an invalid file is reported without waiting for pandas.
    from bayesimp.io.model_file.data_sources import get_input_paths, read_data, read_events

    model_arguments = {"formula": None} | ModelOptions.select_values(settings)
    model_arguments["data"] = read_data(options, base_directory)
    if options.events is not None:
        model_arguments["events"] = read_events(options, base_directory)
    fit_arguments = dict(settings.get("fit", {}))
    if "checkpoint" in fit_arguments:
        fit_arguments["checkpoint"] = base_directory / os.path.expanduser(
            fit_arguments["checkpoint"]
        )
    return ModelFile(
        model_arguments=model_arguments,
        fit_arguments=fit_arguments,
        input_paths=get_input_paths(options, base_directory),
        settings=settings,
        options=options,
        base_directory=base_directory,
    )


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables and replace other values, but concatenate na_values and valid_values."""
    merged = dict(settings)
    for key, new in overrides.items():
        old = merged.get(key)
        if key in ("na_values", "valid_values") and old is not None:
            merged[key] = _concatenate_codes(to_dict_by_column(old), to_dict_by_column(new))
        elif isinstance(old, dict) and isinstance(new, dict) and "distribution" not in new:
            merged[key] = merge_settings(old, new)
        else:
            merged[key] = new
    return merged


def _concatenate_codes(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        column: to_unordered_list(first.get(column)) + to_unordered_list(second.get(column))
        for column in first | second
    }


def _parse_toml(path: Path) -> dict[str, Any]:
    suffix_hint = ""
    if path.suffix.lower() != ".toml":
        suffix_hint = f" If it holds data, end its name in one of {', '.join(FORMATS_BY_SUFFIX)}."
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ModelError(f"{error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ModelError(
            f"This is not UTF-8 text. Save the model file as UTF-8.{suffix_hint}"
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise ModelError(
            f'{error}. A model file is TOML, with lines such as formula = "y ~ x".{suffix_hint}'
        ) from None


def _check_data_source(options: ModelFileOptions) -> None:
    if (options.data is None) == (options.dataset is None):
        raise ModelError(
            'Give exactly one of data = "file.csv" and dataset = "pbc", above the first [heading].'
        )
    if options.dataset is not None and options.read is not None:
        raise ModelError("[read] applies to a file, not to a dataset. Remove it.")
    if options.read_events is not None and options.events is None:
        raise ModelError('[read_events] applies to events = "file.csv". Add that, or remove it.')
