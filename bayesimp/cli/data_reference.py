"""The file beside a saved fit that says where its data are, and how they were read.

It is separate from the fit because paths and read options can name unmodelled columns, and so that
a fit from someone else names no file for a command to read.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bayesimp.errors import DataError, ModelError
from bayesimp.io.model_file import ModelFile
from bayesimp.spec.model_file import validate_settings

# The keys of a model file that decide how its data file is read.
READ_KEYS = ("read", "levels", "ordered", "columns")
_FORMAT = "bayesimp data reference 1"


@dataclass(frozen=True)
class DataReference:
    """`settings` are keys of a model file, with absolute paths. An example data set has no hash."""

    settings: Mapping[str, Any]
    data_hash: str | None

    @classmethod
    def from_model_file(cls, file: ModelFile) -> Self:
        keys = ("data", "dataset", *READ_KEYS)
        settings = _map_paths(
            {key: file.settings[key] for key in keys if key in file.settings},
            lambda name: os.path.realpath(file.base_directory / os.path.expanduser(name)),
        )
        return cls(settings, hash_file(Path(settings["data"])) if "data" in settings else None)

    @property
    def data_path(self) -> Path | None:
        return Path(self.settings["data"]) if "data" in self.settings else None


def get_reference_path(fit_path: Path) -> Path:
    return fit_path.with_name(f"{fit_path.name}.source.json")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_reference(reference: DataReference, fit_path: Path, overwrite: bool) -> Path:
    """Paths are written relative to the file, so that a project's directory can be moved."""
    from bayesimp.io.atomic_write import open_atomic

    path = get_reference_path(fit_path)

    def make_relative(name: str) -> str:
        with suppress(ValueError):  # on another drive
            name = os.path.relpath(name, path.parent.resolve())
        return Path(name).as_posix()

    entries = {
        "format": _FORMAT,
        "fit_sha256": hash_file(fit_path),
        "data_sha256": reference.data_hash,
        "settings": _map_paths(reference.settings, make_relative),
    }
    with open_atomic(path, overwrite, _find_conflict) as file:
        file.write(f"{json.dumps(entries, indent=2)}\n".encode())
    return path


def read_reference(fit_path: Path) -> DataReference | None:
    """None if there is no such file, or if it was written for an earlier fit of that name."""
    path = get_reference_path(fit_path)
    if not (path.is_file() and fit_path.is_file()):
        return None
    try:
        entries = _read_entries(path)
        if entries["fit_sha256"] != hash_file(fit_path):
            return None
        validate_settings(settings := entries["settings"])
        if ("data" in settings) == ("dataset" in settings):
            raise ValueError("it needs one of data and dataset")
        settings = _map_paths(settings, lambda name: os.path.realpath(path.parent / name))
        return DataReference(settings, entries["data_sha256"])
    except (AttributeError, KeyError, ModelError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is damaged ({error}). Delete it, and name the data file with --data."
        ) from None


def _read_entries(path: Path) -> dict[str, Any]:
    entries = json.loads(path.read_bytes())
    if not isinstance(entries, dict) or entries.get("format") != _FORMAT:
        raise ValueError(f"its format is not {_FORMAT!r}")
    return entries


def _find_conflict(path: Path) -> str | None:
    try:
        _read_entries(path)
    except ValueError:
        return "was not written by --save"
    return None


def _map_paths(settings: Mapping[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    converted = dict(settings)
    if "data" in settings:
        converted["data"] = convert(settings["data"])
    if "catalog" in settings.get("read", {}):
        converted["read"] = {**settings["read"], "catalog": convert(settings["read"]["catalog"])}
    return converted
