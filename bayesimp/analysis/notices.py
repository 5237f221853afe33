"""Warnings that point at the analyst's own line."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from bayesimp.errors import Notice

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def warn_user(message: str, category: type[Warning] = Notice) -> None:
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def warn_of_changes(subject: object, changes: Iterable[str]) -> None:
    """Give one `Notice` for each change that was made to `subject`, such as a file."""
    for change in changes:
        warn_user(f"{subject}: {change}")
