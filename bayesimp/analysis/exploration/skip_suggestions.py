"""The likely skip patterns of a table, each with the argument that declares it."""

from collections.abc import Collection

import pandas as pd

from bayesimp.data.frames import get_columns_by_name
from bayesimp.data.not_applicable import find_marked_cells
from bayesimp.planning.triage.frame_search import (
    build_applicable,
    format_applicable,
    search_skip_patterns,
)

SKIP_TABLE_COLUMNS = ["verdict", "evidence", "applicable"]


def build_skip_table(frame: pd.DataFrame, follow_ups: Collection[str]) -> pd.DataFrame:
    """A row for each of `follow_ups` that has a pattern, or cells marked as not applicable."""
    columns = get_columns_by_name(frame)
    marks = find_marked_cells({name: columns[name] for name in follow_ups}, frame)
    patterns = search_skip_patterns(columns, marks, follow_ups)
    rows = {}
    for name in follow_ups:
        marked = marks.get(name)
        if found := patterns.get(name):
            rule = build_applicable(found, marked.label if marked and marked.is_level else None)
            evidence = ", and ".join(each.describe_rows() for each in found)
            rows[name] = (found[0].verdict, f"{evidence}.", format_applicable(name, rule))
        elif marked:
            rows[name] = ("skip", f"{name!r} has cells marked {marked.label!r}, and no filter.", "")
    return pd.DataFrame(
        list(rows.values()), pd.Index(list(rows), name="column"), SKIP_TABLE_COLUMNS
    )
