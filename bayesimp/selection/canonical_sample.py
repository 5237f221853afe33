"""The rows on which conditionals are chosen, in a form that no reordering of the data changes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesimp.data.table import Table

# The sample has this many rows, or up to `MAX_ROWS` if a column needs them for `OBSERVED_ROWS`.
MIN_ROWS = 8_000
MAX_ROWS = 50_000
OBSERVED_ROWS = 3_000
# Clusters up to this mean size are sampled whole.
MAX_WHOLE_CLUSTER_SIZE = 50
MIN_ROWS_PER_LEVEL = 10


def draw_canonical_sample(table: Table) -> Table:
    """Columns sorted by name, unordered levels by label, and rows by their values."""
    table = _sort_levels(replace(table, schedule=None))
    keys = [np.argsort(np.argsort(each.labels))[each.codes] for each in table.groups.values()]
    names = sorted(table.columns, key=lambda name: (table.columns[name].derived, name))
    keys += [table.values[name] for name in names]
    if table.visits is not None:
        keys.insert(0, np.arange(len(table)) >= len(table) - table.visits.added)
    order = _sort_lexicographically(keys)
    table = replace(
        table,
        columns={name: table.columns[name] for name in names},
        values={name: table.values[name] for name in names},
    )
    return table.select_rows(order[_select_sample(table, order)])


def _sort_lexicographically(keys: Sequence[np.ndarray]) -> np.ndarray:
    """`np.lexsort(keys[::-1])`. Each key sorts only the rows that the earlier keys leave tied."""
    order = np.arange(len(keys[0]))
    tied = order.copy()
    runs = np.zeros(len(order), np.uint8)
    # The row index as the last key makes up for a sort that is faster than a stable one.
    for key in (*keys, order.copy()):
        values = key[order[tied]]
        permutation = np.argsort(values)
        permutation = permutation[np.argsort(runs[permutation], kind="stable")]
        order[tied] = order[tied[permutation]]
        values = values[permutation]
        is_equal = (values[1:] == values[:-1]) | np.isnan(values[:-1])
        is_repeat = np.r_[False, is_equal & (runs[1:] == runs[:-1])]
        is_tied = is_repeat | np.r_[is_repeat[1:], False]
        if not is_tied.any():
            break
        tied = tied[is_tied]
        runs = np.cumsum(~is_repeat[is_tied])
    return order


def _sort_levels(table: Table) -> Table:
    columns = dict(table.columns)
    values = dict(table.values)
    # The expressions of rules hold the codes of their levels.
    coded_names = set(table.rules).union(*(rule.value.columns for rule in table.rules.values()))
    recorded = {recording.mean_column for recording in table.recordings}
    for name, column in table.columns.items():
        is_recodable = (not column.derived or name in recorded) and name not in coded_names
        if column.kind == "nominal" and is_recodable:
            ranks = np.append(np.argsort(np.argsort(column.levels)), np.nan)
            values[name] = ranks[np.nan_to_num(values[name], nan=-1).astype(int)]
            columns[name] = replace(column, levels=tuple(sorted(column.levels)))
    return replace(table, columns=columns, values=values)


def _select_sample(table: Table, order: np.ndarray) -> np.ndarray:
    """A mask over `order` of random units, which include some rows of every level."""
    observed = min(np.mean(~np.isnan(values)) for values in table.proxy_table.values.values())
    size = int(np.clip(OBSERVED_ROWS / observed, MIN_ROWS, MAX_ROWS))
    if len(table) <= size:
        return np.ones(len(table), bool)
    units = np.arange(len(table))
    for clusters in reversed(list(table.groups.values())):
        if len(table) <= MAX_WHOLE_CLUSTER_SIZE * len(clusters):
            _, first, codes = np.unique(
                clusters.codes[order], return_index=True, return_inverse=True
            )
            units = first[codes]
            break
    priorities = np.random.default_rng(0).random(len(table))[units]
    is_selected = priorities < size / len(table)
    for name, column in table.columns.items():
        values = table.values[name][order]
        if column.levels or len(np.unique(values[is_selected])) <= 3:
            for level in np.unique(values[~np.isnan(values)])[:200]:
                rows = np.flatnonzero(values == level)
                is_selected[rows[np.argsort(priorities[rows])[:MIN_ROWS_PER_LEVEL]]] = True
    return np.isin(units, units[is_selected])
