"""Give every feature a unique name, with backticks only where they are needed for that."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bayesimp.errors import FormulaError
from bayesimp.formula.syntax_tree import quote_if_needed, quote_name


class NamePart(NamedTuple):
    """One factor's part of a name: a column, which may need backticks, and then fixed text."""

    column: str | None
    text: str


def build_feature_names(
    features: Sequence[Sequence[NamePart]], reserved_names: Collection[str]
) -> list[str]:
    """A column that needs its backticks in one name has them in all."""
    reserved = {"Intercept", *reserved_names}
    name_counts = Counter(_join_name_parts(parts, ()) for parts in features)
    quoted = set()
    for parts in features:
        name = _join_name_parts(parts, ())
        columns = [part.column for part in parts if part.column is not None]
        if name in reserved:
            quoted.update(columns)
        elif name_counts[name] > 1:
            quoted.update(column for column in columns if quote_if_needed(column) != column)
    names = [_join_name_parts(parts, quoted) for parts in features]
    for name, count in Counter(names).items():
        if count > 1:
            raise FormulaError(f"Two terms would be named {name!r}. Rename a column or a level.")
    return names


def _join_name_parts(parts: Sequence[NamePart], quoted: Collection[str]) -> str:
    return ":".join(
        (quote_name(column) if column in quoted else column) + text if column is not None else text
        for column, text in parts
    )
