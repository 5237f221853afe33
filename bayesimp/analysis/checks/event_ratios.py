"""Observed and expected events by a covariate and by time, for the plot of a hazard's check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesimp.analysis.checks.martingale_residuals import EventCounts
from bayesimp.data.table import Table
from bayesimp.factors.rows import Columns

COVARIATE_BINS = 6
SERIES_COUNT = 2


@dataclass(frozen=True, eq=False)
class EventRatioPanel:
    """`counts` has, for each series, its observed and expected events at each of `labels`."""

    axis_label: str
    labels: list[str]
    counts: Mapping[str, np.ndarray]


def count_events_by_covariates(
    counts: EventCounts, names: Sequence[str], table: Table, columns: Columns
) -> EventRatioPanel:
    """By bins of one column. Of two `names`, the one with fewer values defines the series."""
    name, *others = sorted(names, key=lambda each: -len(np.unique(columns[each])))
    bins, labels = _assign_bins(counts, name, table, columns, COVARIATE_BINS)
    by_row = [each.sum(axis=-1) / len(each) for each in (counts.observed, counts.expected)]
    series = {
        label: np.array([np.bincount(bins[mask], each[mask], len(labels)) for each in by_row])
        for label, mask in _split_series(counts, next(iter(others), None), table, columns).items()
    }
    return EventRatioPanel(name, labels, series)


def count_events_by_period(
    counts: EventCounts, name: str | None, table: Table, columns: Columns
) -> EventRatioPanel:
    """By periods of follow-up. The column `name` defines the series."""
    series = {
        label: np.array([each[mask].sum(axis=0) for each in (counts.observed, counts.expected)])
        / len(mask)
        for label, mask in _split_series(counts, name, table, columns).items()
    }
    return EventRatioPanel("time", [_format_value(time) for time in counts.times], series)


def _split_series(
    counts: EventCounts, name: str | None, table: Table, columns: Columns
) -> dict[str, np.ndarray]:
    """A mask of draws by rows for each level of a column, or for its low and its high values."""
    if name is None:
        return {"": np.ones(counts.expected.shape[:2], bool)}
    bins, labels = _assign_bins(counts, name, table, columns, SERIES_COUNT)
    return {f"{name}: {label}": bins == index for index, label in enumerate(labels)}


def _assign_bins(
    counts: EventCounts, name: str, table: Table, columns: Columns, bin_count: int
) -> tuple[np.ndarray, list[str]]:
    """The bin of each row at each draw, and the bins' labels."""
    values = np.broadcast_to(columns[name][..., counts.rows], counts.expected.shape[:2])
    levels = table.columns[name].levels
    distinct = np.unique(values)
    if levels or len(distinct) <= bin_count:
        labels = [levels[int(value)] if levels else f"{value:g}" for value in distinct]
        return np.searchsorted(distinct, values), labels
    quantiles = np.quantile(values, np.arange(1, bin_count) / bin_count)
    edges = np.unique(np.minimum(quantiles, distinct[-2]))
    labels = [f"≤ {_format_value(edge)}" for edge in edges] + [f"> {_format_value(edges[-1])}"]
    return np.searchsorted(edges, values), labels


def _format_value(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
