"""The errors and warnings that bayesimp raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base class of every error that bad input causes."""


class DataError(Error):
    """A table or a file cannot be used as it is."""


class FormulaError(Error):
    """A formula cannot be read, or does not suit the table."""


class ModelError(Error):
    """An argument does not describe a model or a result that exists."""


class SamplingError(Error):
    """The sampler could not run."""


class Notice(UserWarning):
    """Something was done to the input, or holds of a result, that the analyst should know."""


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


def format_name_list(names: Iterable[str], max_count: int = 6) -> str:
    names = list(names)
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return "Did you mean ...?" with the valid name nearest to `name`, or "" if none is near."""
    names_by_folded = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), names_by_folded, n=1)
    return f"Did you mean {names_by_folded[matches[0]]!r}?" if matches else ""


def format_unknown_name_error(kind: str, name: object, valid_names: Iterable[object]) -> str:
    """Say that there is no `kind` called `name`, with the nearest name or else the valid ones."""
    names = [str(valid_name) for valid_name in valid_names]
    message = f"There is no {kind} {name!r}."
    if suggestion := format_suggestion(name, names):
        return f"{message} {suggestion}"
    if not names:
        return message
    remainder = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return f"{message} Choose from {', '.join(map(repr, names[:12]))}{remainder}."
