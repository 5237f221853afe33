"""Check the files that a command is to write, before it does any work."""

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from bayesimp.errors import DataError

IMAGE_SUFFIXES = (".png", ".pdf", ".svg")


@dataclass(frozen=True)
class OutputTarget:
    option: str
    path: Path | None
    suffixes: Collection[str]
    may_exist: bool = False


def check_output_targets(
    targets: Sequence[OutputTarget], inputs: Sequence[Path], force: bool
) -> None:
    paths_by_option: dict[str, Path] = {}
    for target in targets:
        if (path := target.path) is None:
            continue
        if path.suffix.lower() not in target.suffixes:
            *others, last = target.suffixes
            suffixes = f"{', '.join(others)} or {last}" if others else last
            raise DataError(f"{target.option} must name a {suffixes} file, not {path}.")
        for source in (source for source in inputs if _is_same_file(path, source)):
            raise DataError(
                f"{target.option} would overwrite the input {source}. Choose another name."
            )
        for option in (
            option for option, other in paths_by_option.items() if _is_same_file(path, other)
        ):
            raise DataError(f"{option} and {target.option} both name {path}. Change one.")
        _check_writable(path)
        if path.exists() and not (force or target.may_exist):
            raise DataError(f"{path} exists. Choose another name, or add --force to replace it.")
        paths_by_option[target.option] = path


def _is_same_file(first: Path, second: Path) -> bool:
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    return first.exists() and second.exists() and first.samefile(second)


def _check_writable(path: Path) -> None:
    real_path = Path(os.path.realpath(path))
    try:
        if real_path.exists() and not (real_path.is_file() and os.access(real_path, os.W_OK)):
            raise DataError(f"Cannot write {path}: it is a directory or read-only. Choose another.")
        tempfile.TemporaryFile(dir=real_path.parent).close()
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror}. Choose a writable directory that exists."
        ) from None
