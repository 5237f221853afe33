"""What a command starts from: a model file, a data file or a saved fit."""

from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from bayesimp.errors import ModelError
from bayesimp.io.model_file import ModelFile, build_model_file, read_model_file
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX
from bayesimp.spec.analysis import AnalysisOptions

_HDF5_SIGNATURE = b"\x89HDF"


def is_saved_fit(path: Path) -> bool:
    if path.suffix.lower() in FORMATS_BY_SUFFIX or not path.is_file():
        return path.suffix.lower() == ".nc"
    with path.open("rb") as file:
        return path.suffix.lower() == ".nc" or file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def load_model_input(arguments: Namespace) -> ModelFile:
    """A data file stands for a model file that names it, and flags override either."""
    path = arguments.file
    settings = arguments.settings
    if is_saved_fit(path):
        raise ModelError(
            f"{arguments.command} takes a model file or a data file, and {path} names a saved fit. "
            "Give that to impute, sensitivity or report."
        )
    if path.suffix.lower() not in FORMATS_BY_SUFFIX:
        return read_model_file(path, settings)
    if settings.keys() & {"data", "dataset"}:
        raise ModelError(f"The data are {path}, so --set cannot name others. Remove it.")
    return build_model_file({**settings, "data": str(path)}, Path())


def reject_model_flags(arguments: Namespace, allowed_keys: Collection[str]) -> None:
    """Reject flags that cannot change a saved fit, so that they are not silently ignored."""
    allowed_keys = [*AnalysisOptions.get_keys(), *allowed_keys]
    for key in [key for key in arguments.settings if key not in allowed_keys]:
        name = next(iter(arguments.settings[key]), key) if key in ("read", "fit", "survey") else key
        raise ModelError(
            f"{arguments.file} is fitted already, so {name} cannot be set. Remove it, or start "
            "from the data."
        )
