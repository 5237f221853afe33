"""The value types that several options share, and the conversions that lose no information."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Annotated, Any

from bayesimp.errors import ModelError
from bayesimp.spec.validation import Expects, InToml

MAX_COUNT = 1_000_000


def to_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, or any other real number, to the built-in type."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, Real | Decimal) and not isinstance(value, Integral):
        return float(value)
    return value


def to_integer(value: Any) -> Any:
    """Convert a whole number such as 1e4 to an `int`."""
    value = to_scalar(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def to_list(value: Any) -> Any:
    """Convert an ordered collection to a list. A set has no reproducible order, and stays."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set):
        with suppress(TypeError):  # a zero-dimensional array
            return list(value)
    return value


def to_name_list(value: Any) -> Any:
    """As `to_list`, with a single string as a list of one."""
    return [value] if isinstance(value, str) else to_list(value)


def to_unordered_list(value: Any) -> Any:
    """Convert any collection or a single value to a list of scalars. None is the empty list."""
    if value is None:
        return []
    items = list(value) if isinstance(value, set) else to_list(value)
    return [to_scalar(item) for item in (items if isinstance(items, list) else [items])]


def to_dict(value: Any) -> Any:
    """Convert a mapping to a dict by name. Columns are identified by their labels as text."""
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else value


def to_dict_by_column(value: Any) -> dict[str, Any]:
    """As `to_dict`, with any other value under "*", which stands for every column."""
    return to_dict(value) if isinstance(value, Mapping) else {"*": value}


def to_table_list(value: Any) -> Any:
    """As `to_list`, with a single table as a list of one."""
    return [value] if isinstance(value, dict) else to_list(value)


def to_path_string(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def expect_integer(minimum: int, maximum: float | None = None) -> Expects:
    limits = f", {minimum} or more" if maximum is None else f" from {minimum} to {maximum:,}"
    return Expects(
        f"a whole number{limits}",
        convert=to_integer,
        check=lambda value: minimum <= value and (maximum is None or value <= maximum),
    )


def expect_dict(key_name: str) -> Expects:
    return Expects(f"a dict by {key_name}", toml=f"a table by {key_name}", convert=to_dict)


def expect_by_column(entry: Expects) -> Expects:
    """Accept a dict of entries by column, or one entry for every column."""
    return Expects(entry.description, entry.toml, to_dict_by_column, error_class=entry.error_class)


def validate_integer(name: str, value: Any, minimum: int, maximum: float = MAX_COUNT) -> int:
    """Return an argument that belongs to no options class as an `int` in a range."""
    expected = expect_integer(minimum, maximum)
    integer = expected.convert(value)
    if isinstance(integer, bool) or not isinstance(integer, int) or not expected.check(integer):
        raise ModelError(f"{name} must be {expected.description}, not {value!r}.")
    return integer


def to_string_list(name: str, value: Any) -> list[str]:
    """Return an argument that belongs to no options class as a list of strings. None is empty."""
    items = [] if value is None else to_name_list(value)
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        return items
    raise ModelError(f"{name} must be a string or a list of strings, not {type(value).__name__}.")


def _is_distribution_table(table: Mapping[str, Any]) -> bool:
    return isinstance(table.get("distribution"), str)


Boolean = Annotated[bool, Expects("True or False", toml="true or false", convert=to_scalar)]
Text = Annotated[str, Expects("a string", toml="text in quotes")]
Number = Annotated[int | float, Expects("a number", convert=to_scalar)]
Numbers = Annotated[list[int | float], Expects("a list of numbers")]
FilePath = Annotated[
    str, Expects("a file's path", toml="a file's path in quotes", convert=to_path_string)
]
ColumnList = Annotated[
    list[str], Expects('a list of column names, such as ["age"]', convert=to_name_list)
]
ColumnSet = Annotated[
    list[str], Expects('a list of column names, such as ["age"]', convert=to_unordered_list)
]
DistributionTable = Annotated[
    dict[str, Any], Expects("a table with a distribution", check=_is_distribution_table)
]
RowFilter = Annotated[
    Any,
    InToml(dict[str, Any] | str),
    Expects('a table such as {arm = "treated"}, or a condition such as "age > 50"'),
]
