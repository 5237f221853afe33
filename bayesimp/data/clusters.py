"""Clusters of rows, and the columns that are constant within them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from bayesimp.data.frames import get_frame_column
from bayesimp.data.read_ambiguities import check_ambiguous_markers, check_merged_cells
from bayesimp.data.table import Clusters, Table
from bayesimp.errors import DataError, ModelError, format_unknown_name_error

ROW_LEVEL = "row"
# A column is cluster-level if its ties would have less than this probability by chance.
MAX_TIE_PROBABILITY = 1e-3
# What a missing value becomes when a column is converted to text.
_MISSING_ID_STRINGS = ("", "nan", "NaN", "None", "<NA>", "NaT")


def build_clusters(table: Table, ids: Sequence[str], allows_one: bool = False) -> Clusters:
    """Number the combinations of the id columns, in sorted order."""
    codes = np.zeros(len(table), int)
    labels = []
    for name in ids:
        series = get_frame_column(table.frame, name)
        check_ambiguous_markers(name, series)
        check_merged_cells(name, series)
        try:
            id_codes, values = pd.factorize(series)
        except TypeError:
            raise DataError(f"The ids in {name!r} must be text or numbers. Convert them.") from None
        texts = np.array([str(value).strip() for value in values] + [""])
        if (is_missing := np.isin(texts, _MISSING_ID_STRINGS)[id_codes]).any():
            raise DataError(
                f"The id {name!r} is missing in {table.format_rows(is_missing)}, so its cluster is "
                "not known. Fill it in, or drop the row."
            )
        _reject_ambiguous_ids(name, values)
        _check_float_ids(name, series)
        rank = np.argsort(np.argsort(texts[:-1], kind="stable"))
        codes = np.unique(codes * len(values) + rank[id_codes], return_inverse=True)[1]
        labels.append(texts[id_codes])
    first_rows = np.unique(codes, return_index=True)[1]
    if len(first_rows) < 2 and not allows_one:
        raise DataError(
            f"{':'.join(ids)!r} has one cluster only. Remove the group from the formula."
        )
    return Clusters(
        codes,
        first_rows,
        tuple(map(":".join, zip(*(id_labels[first_rows] for id_labels in labels), strict=True))),
    )


def _check_float_ids(name: str, series: pd.Series) -> None:
    """Reject floats beyond the range in which every integer is exact: ids may have merged."""
    if series.dtype.kind != "f":
        return
    values = series.to_numpy()
    if values.dtype.kind == "f" and np.abs(values).max() > 2 ** (np.finfo(values.dtype).nmant + 1):
        raise DataError(
            f"The ids in {name!r} are too large to be exact as {series.dtype}, so distinct ids may "
            "have become equal. Read them from their source as text or as integers."
        )


def _reject_ambiguous_ids(name: str, values: Sequence[object]) -> None:
    value_by_text: dict[str, object] = {}
    for value in values:
        if (first_value := value_by_text.setdefault(str(value).strip(), value)) is not value:
            raise DataError(
                f"The ids {first_value!r} and {value!r} in {name!r} look alike. Write them one way."
            )


def add_clusters(table: Table, groups: Mapping[str, Sequence[str]]) -> Table:
    """Add the groups, coarsest first."""
    clusters = {name: build_clusters(table, ids) for name, ids in groups.items()}
    table = replace(table, groups=dict(sorted(clusters.items(), key=lambda item: len(item[1]))))
    for first, second in combinations(clusters, 2):
        if table.is_nested_in(first, second) and table.is_nested_in(second, first):
            raise DataError(
                f"The groups {first!r} and {second!r} have the same clusters. Keep one of them."
            )
    return table


def compute_cluster_ranges(clusters: Clusters, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's least and greatest observed value, NaN if it has none.

    Values that differ only by rounding count as equal.
    """
    minimum, maximum = np.full((2, len(clusters)), np.nan)
    np.fmin.at(minimum, clusters.codes, values)
    np.fmax.at(maximum, clusters.codes, values)
    rounding = 1e-9 * np.nanstd(values)
    return minimum, np.where(maximum - minimum <= rounding, minimum, maximum)


def compute_cluster_means(clusters: Clusters, values: np.ndarray) -> np.ndarray:
    """For each row, the mean of its cluster's observed values, or of all if it has none."""
    is_observed = ~np.isnan(values)
    counts = np.bincount(clusters.codes, is_observed)
    totals = np.bincount(clusters.codes, np.where(is_observed, values, 0))
    return np.where(counts, totals / np.maximum(counts, 1), values[is_observed].mean())[
        clusters.codes
    ]


def add_measurement_levels(
    table: Table, names: Sequence[str], declared: Mapping[str, str]
) -> Table:
    """Find the group within which each column is constant, and fill it in from its other rows."""
    values = dict(table.values)
    levels = {}
    missing_masks = dict(table.frame_missing_masks)
    for name in names:
        level = (
            _resolve_declared_level(table, name, declared[name])
            if name in declared
            else _detect_measurement_level(table, name)
        )
        if level is not None:
            if name in table.censoring_limits:
                raise ModelError(
                    f"{name!r} is measured once for each {level}, and so cannot be censored yet."
                )
            clusters = table.groups[level]
            levels[name] = level
            missing_masks[name] = table.get_frame_missing_mask(name)
            values[name] = compute_cluster_ranges(clusters, values[name])[0][clusters.codes]
    return replace(
        table, values=values, measurement_levels=levels, frame_missing_masks=missing_masks
    )


def _resolve_declared_level(table: Table, name: str, level: str) -> str | None:
    if level == ROW_LEVEL:
        return None
    level = next(
        (group for group in table.groups if level in (group, group.rpartition(":")[2])), level
    )
    if level not in table.groups:
        raise ModelError(
            f"In measured_at[{name!r}]: "
            f"{format_unknown_name_error('group', level, [ROW_LEVEL, *table.groups])}"
        )
    clusters = table.groups[level]
    minimum, maximum = compute_cluster_ranges(clusters, table.values[name])
    if (conflicts := np.flatnonzero(minimum < maximum)).size:
        texts = table.columns[name].levels
        first, second = (
            texts[int(value)] if texts else f"{value:g}"
            for value in (minimum[conflicts[0]], maximum[conflicts[0]])
        )
        raise DataError(
            f"{name!r} is declared as measured once for each {level}, but {level} "
            f"{clusters.labels[conflicts[0]]} has both {first} and {second}. Correct it, or "
            f"declare {ROW_LEVEL!r}."
        )
    return level


def has_systematic_ties(codes: np.ndarray, values: np.ndarray) -> bool:
    """Whether chance cannot explain that `values` are constant in each cluster of `codes`.

    By chance, a cluster's later rows repeat its first value with that value's relative frequency.
    The least probable tie is not counted, so that one duplicated row is no evidence.
    """
    _, value_indices, value_counts = np.unique(values, return_inverse=True, return_counts=True)
    log_frequencies = np.log(value_counts / len(values))[value_indices]
    tie_logps = np.delete(log_frequencies, np.unique(codes, return_index=True)[1])
    return bool(np.sort(tie_logps)[1:].sum() < np.log(MAX_TIE_PROBABILITY))


def _detect_measurement_level(table: Table, name: str) -> str | None:
    """Where the evidence is weak, a complete column takes the finer level, which assumes less."""
    values = table.values[name]
    is_observed = ~np.isnan(values)
    for index, (level, clusters) in enumerate(table.groups.items()):
        minimum, maximum = compute_cluster_ranges(clusters, values)
        if (minimum < maximum).any() or len(clusters) == len(table):
            continue
        # Ties within a finer cluster are no evidence for this level.
        finer_groups = list(table.groups)[index + 1 :]
        finer = next((each for each in finer_groups if table.is_nested_in(each, level)), None)
        rows = np.flatnonzero(is_observed)
        if finer is not None:
            rows = rows[np.unique(table.groups[finer].codes[rows], return_index=True)[1]]
        codes = clusters.codes[rows]
        if has_systematic_ties(codes, minimum[codes]):
            return level
        if is_observed.all():
            continue
        cause = (
            f"is the same within each {level}, but has too few repeats to rule out chance"
            if np.bincount(clusters.codes, is_observed).max() > 1
            else f"is never recorded twice for one {level}"
        )
        raise ModelError(
            f"{name!r} {cause}, so it may be measured once for each {level}, like a baseline "
            f"value, or vary within one. Say which with measured_at={{{name!r}: {level!r}}} "
            f"or measured_at={{{name!r}: {finer or ROW_LEVEL!r}}}."
        )
    return None
