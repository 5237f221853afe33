"""Counts of missing values by column, by pattern and between columns."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from bayesimp.analysis.exploration.variables import Variables


def build_missing_matrix(variables: Variables) -> np.ndarray:
    return np.array([variable.missing_mask for variable in variables.values()]).T


def find_unique_patterns(missing_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of a mask, and each row's index among them."""
    packed = np.ascontiguousarray(np.packbits(missing_mask, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first_rows, pattern_indices = np.unique(keys, return_index=True, return_inverse=True)
    return missing_mask[first_rows], pattern_indices


def build_column_table(variables: Variables) -> pd.DataFrame:
    rows = [
        (
            variable.kind,
            int(variable.missing_mask.sum()),
            variable.missing_mask.mean(),
            variable.note,
        )
        for variable in variables.values()
    ]
    index = pd.Index(list(variables), name="column")
    return pd.DataFrame(rows, index, ["kind", "missing", "share", "note"])


def build_pattern_table(variables: Variables) -> pd.DataFrame:
    """The counts "rows" and "gaps", then 1 for an observed column and 0 for a missing one."""
    missing_mask = build_missing_matrix(variables)
    order = np.argsort(missing_mask.sum(axis=0), kind="stable")
    patterns, pattern_indices = find_unique_patterns(missing_mask[:, order])
    counts = np.bincount(pattern_indices)
    missing_counts = patterns.sum(axis=1)
    ranked = np.lexsort((missing_counts, -counts))
    table = pd.DataFrame(
        (~patterns[ranked]).astype(np.int8), columns=list(map([*variables].__getitem__, order))
    )
    table.insert(0, _make_unique_name("gaps", variables), missing_counts[ranked])
    table.insert(0, _make_unique_name("rows", variables), counts[ranked])
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="pattern"))


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    return _make_unique_name(f"{name}_", used_names) if name in used_names else name


def build_flux_table(variables: Variables) -> pd.DataFrame:
    """Each column's influx and outflux, and the proportion of its values in incomplete rows."""
    missing_mask = build_missing_matrix(variables)
    missing_counts = missing_mask.sum(axis=1)
    observed_counts = missing_mask.shape[1] - missing_counts
    sums = np.array(
        [
            [
                observed_counts[is_missing].sum(),
                missing_counts[~is_missing].sum(),
                np.count_nonzero(missing_counts[~is_missing]),
                (~is_missing).sum(),
            ]
            for is_missing in missing_mask.T
        ],
        float,
    ).T
    with np.errstate(invalid="ignore"):
        columns = {
            "observed": sums[3] / len(missing_mask),
            "influx": sums[0] / observed_counts.sum(),
            "outflux": sums[1] / missing_counts.sum(),
            "in_incomplete_rows": sums[2] / sums[3],
        }
    return pd.DataFrame(columns, pd.Index(list(variables), name="column"))
