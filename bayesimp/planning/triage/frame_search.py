"""The skip patterns of a frame, and the `Applicable` that states each."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from bayesimp.data.column_kinds import infer_excluded_kind
from bayesimp.data.columns import encode_column
from bayesimp.data.not_applicable import MarkedCells, mask_marked_cells
from bayesimp.data.table import format_number_label
from bayesimp.errors import DataError
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.planning.triage.skip_patterns import EncodedColumn, SkipPattern, find_skip_patterns
from bayesimp.spec.rules import Applicable

MAX_SCREENED_ROWS = 3_000


def search_skip_patterns(
    columns: Mapping[str, pd.Series], marks: Mapping[str, MarkedCells], follow_ups: Collection[str]
) -> dict[str, list[SkipPattern]]:
    """By follow-up. A long table is screened in a sample, and the finds are tested in all rows."""
    row_count = len(next(iter(columns.values())))
    patterns: list[SkipPattern] = []
    selections: list[np.ndarray | slice] = [slice(None)]
    if row_count > MAX_SCREENED_ROWS:
        selections.insert(0, np.random.default_rng(0).choice(row_count, MAX_SCREENED_ROWS, False))
    for rows in selections:
        encoded = _encode_variables(columns, marks, rows)
        patterns = find_skip_patterns(encoded, [name for name in encoded if name in follow_ups])
        follow_ups = {pattern.column for pattern in patterns}
        kept_names = follow_ups | {pattern.filter_column for pattern in patterns}
        columns = {name: series for name, series in columns.items() if name in kept_names}
    by_follow_up: dict[str, list[SkipPattern]] = {}
    for pattern in patterns:
        by_follow_up.setdefault(pattern.column, []).append(pattern)
    return by_follow_up


def _encode_variables(
    columns: Mapping[str, pd.Series], marks: Mapping[str, MarkedCells], rows: np.ndarray | slice
) -> dict[str, EncodedColumn]:
    encoded = {}
    for name, series in columns.items():
        mask = marks[name].mask if name in marks else None
        answers = series if mask is None else mask_marked_cells(series, marks[name])
        answers = answers.iloc[rows]
        if infer_excluded_kind(name, answers) is None:
            with suppress(DataError):
                column, values = encode_column(name, answers, lambda _: "")
                marked_mask = None if mask is None else mask[rows]
                encoded[name] = EncodedColumn(values, column.levels, marked_mask)
    return encoded


def build_applicable(patterns: Sequence[SkipPattern], label: str | None = None) -> Applicable:
    """The rule of one follow-up's patterns. `label` is what its skipped cells hold, if any."""
    constant = patterns[0].constant
    otherwise = label if constant is None else constant
    if any(map(_format_comparison, patterns)):
        return Applicable(" and ".join(map(_format_condition, patterns)), otherwise)
    when = {
        each.filter_column: each.applicable[0] if len(each.applicable) == 1 else [*each.applicable]
        for each in patterns
    }
    return Applicable(when, otherwise)


def format_applicable(name: str, applicable: Applicable) -> str:
    """The argument of `Model`, as Python text."""
    otherwise = "" if applicable.otherwise is None else f", otherwise={applicable.otherwise!r}"
    return f"applicable={{{name!r}: bi.Applicable(when={applicable.when!r}{otherwise})}}"


def _format_comparison(pattern: SkipPattern) -> str:
    """A range of a quantity, which also covers values that were never observed, or else ""."""
    name = quote_if_needed(pattern.filter_column)
    is_count = len(pattern.applicable) != 1 and pattern.skipped == (0,)
    is_count &= pattern.threshold is None or pattern.threshold[0] == ">="
    if is_count and all(not isinstance(cell, str) and cell > 0 for cell in pattern.applicable):
        return f"{name} > 0"
    if pattern.threshold:
        comparison, limit = pattern.threshold
        return f"{name} {comparison} {format_number_label(limit)}"
    return ""


def _format_condition(pattern: SkipPattern) -> str:
    return _format_comparison(pattern) or (
        f"{quote_if_needed(pattern.filter_column)} in {[*pattern.applicable]!r}"
    )
