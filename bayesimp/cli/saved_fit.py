"""A saved fit as a command's input, with the unmodelled columns from its data file."""

from __future__ import annotations

import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from bayesimp.cli.data_reference import READ_KEYS, DataReference, hash_file, read_reference
from bayesimp.cli.input_files import load_model_input, reject_model_flags
from bayesimp.errors import DataError, Notice
from bayesimp.io.model_file import ModelFile, build_model_file, merge_settings
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX

if TYPE_CHECKING:
    from bayesimp.fit import Fit, ShiftedFit


class SavedFit:
    """Finds the data of the fit in `arguments.file`: from --data, or else from its reference."""

    def __init__(self, arguments: Namespace) -> None:
        self._path = arguments.file
        self._data_path = arguments.data_file
        reject_model_flags(arguments, READ_KEYS if self._data_path else ())
        self.reference = read_reference(self._path)
        self._data_file: ModelFile | None = None
        if self._data_path:
            settings = {
                key: arguments.settings[key] for key in READ_KEYS & arguments.settings.keys()
            }
            if self.reference and self._data_path.suffix.lower() in FORMATS_BY_SUFFIX:
                recorded = self.reference.settings
                settings = merge_settings(
                    {key: recorded[key] for key in READ_KEYS & recorded.keys()}, settings
                )
            self._data_file = load_model_input(
                Namespace(command="--data", file=self._data_path, settings=settings)
            )
            self.reference = DataReference.from_model_file(self._data_file)

    @property
    def input_paths(self) -> list[Path]:
        """The files that may be read besides the fit, none of which an output may replace."""
        if self._data_file:
            return [self._data_path, *self._data_file.input_paths]
        return [path] if self.reference and (path := self.reference.data_path) else []

    def load_fit(self, needs_columns: bool, may_use_columns: bool) -> Fit | ShiftedFit:
        """Load the fit, and join its omitted columns if they are needed or may be used.

        If they are only possibly used, unavailable data are no error here: an analysis that reads
        an omitted column raises its own.
        """
        from bayesimp.fit import load
        from bayesimp.io.fit_file.redaction import OMITTED_KEY

        fit = load(self._path)
        if self._data_file:
            return self._join_data(fit, self._data_file)
        if not (
            fit._draws.table.frame.attrs.get(OMITTED_KEY) and (needs_columns or may_use_columns)
        ):
            return fit
        data_path = self.reference and self.reference.data_path
        if self.reference is None or (data_path and not data_path.is_file()):
            if needs_columns:
                cause = f", and {data_path} no longer exists" if data_path else ""
                warnings.warn(
                    f"{self._path} was saved without its unmodelled columns{cause}, so the output "
                    "lacks them. To include them, name the data file with --data.",
                    Notice,
                    stacklevel=1,
                )
            return fit
        if data_path and hash_file(data_path) != self.reference.data_hash:
            if not needs_columns:
                return fit
            raise DataError(
                f"{data_path} has changed since {self._path} was fitted to it, and its unmodelled "
                "columns may no longer belong to the fitted rows. Name the original file with "
                "--data, or this one if its modelled columns and row order are unchanged."
            )
        return self._join_data(fit, build_model_file(self.reference.settings, Path()))

    def _join_data(self, fit: Fit | ShiftedFit, file: ModelFile) -> Fit | ShiftedFit:
        from bayesimp.io.fit_file.omitted_columns import join_columns

        try:
            return type(fit)(join_columns(fit._draws, file.model_arguments["data"]), fit.problems)
        except DataError as error:
            name = file.settings.get("data") or file.settings["dataset"]
            raise DataError(
                f"{name} is not the data of {self._path}. {error} Give --data the file that was "
                "fitted, with the same flags for reading it."
            ) from None
