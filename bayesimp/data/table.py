"""The modelled columns of a frame, as arrays of floats."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from bayesimp.data.recordings import Recording
from bayesimp.data.rules import Rule, RuleStatus
from bayesimp.data.survey_sample import SurveySample


@dataclass(frozen=True)
class Column:
    """What a column holds. `levels` is empty for numbers, and lists unused categories too."""

    name: str
    kind: Literal["numeric", "nominal", "ordinal"]
    levels: tuple[str, ...] = ()
    derived: bool = False  # computed for the model, and no column of the frame
    indicates: str | None = None  # for missing(x): x
    recording: Recording | None = None  # if the column is a true value that is measured with error


@dataclass(frozen=True, eq=False)
class Clusters:
    """`codes` gives each row's cluster, and `first` each cluster's first row.

    `labels` is empty for the clusters of new rows.
    """

    codes: np.ndarray
    first: np.ndarray
    labels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.first)

    def select_rows(self, indices: np.ndarray) -> Clusters:
        kept, first, codes = np.unique(self.codes[indices], return_index=True, return_inverse=True)
        labels = tuple(self.labels[code] for code in kept.tolist()) if self.labels else ()
        return Clusters(codes, first, labels)


@dataclass(frozen=True, eq=False)
class Visits:
    """`position` gives each row's visit, and `rows` the row of each subject at each visit, or -1.

    The last `added` rows stand for visits that the analyst's frame lacks.

    With an events table, `event` and `strategy` give each subject's first affected visit and
    strategy, or -1, and `withheld` holds the outcomes that were observed from then on.
    """

    subject: str
    visit: str
    labels: tuple[str, ...]
    position: np.ndarray
    rows: np.ndarray
    added: int = 0
    event: np.ndarray | None = None
    strategy: np.ndarray | None = None
    withheld: np.ndarray | None = None

    def select_rows(self, indices: np.ndarray, subject_codes: np.ndarray) -> Visits:
        """`subject_codes` gives the subject of every row, selected or not."""
        is_added = indices >= len(self.position) - self.added
        if (is_added[:-1] & ~is_added[1:]).any():
            raise ValueError("indices must list the added visit rows after all other rows.")
        subjects, codes = np.unique(subject_codes[indices], return_inverse=True)
        position = self.position[indices]
        rows = np.full((len(subjects), len(self.labels)), -1)
        rows[codes, position] = np.arange(len(indices))
        return replace(
            self,
            position=position,
            rows=rows,
            added=int(is_added.sum()),
            event=None if self.event is None else self.event[subjects],
            strategy=None if self.strategy is None else self.strategy[subjects],
            withheld=None if self.withheld is None else self.withheld[indices],
        )


@dataclass(frozen=True, eq=False)
class Episodes:
    """The rows of each cluster of the group `subject` cover disjoint times (start, stop]."""

    subject: str
    starts: np.ndarray
    stops: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Episodes:
        return Episodes(self.subject, self.starts[indices], self.stops[indices])


@dataclass(frozen=True, eq=False)
class Table:
    """Typed columns beside a private copy of the frame they came from.

    `values` holds numbers as they are, a level as its index in `Column.levels`, and a missing value
    as NaN. `censoring_limits` gives every row's lower and upper limit, for columns with censored
    cells. `groups` run from coarse to fine, and `measurement_levels` names the group of each
    cluster-level column. `frame_missing_masks` marks the frame's missing values, for the columns
    where those differ from the NaNs in `values`. If blank rows were left out of the fit, `source`
    holds the full table and the mask of the fitted rows.
    """

    frame: pd.DataFrame
    columns: Mapping[str, Column]
    values: Mapping[str, np.ndarray]
    censoring_limits: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    source: tuple[Table, np.ndarray] | None = None
    groups: Mapping[str, Clusters] = field(default_factory=dict)
    measurement_levels: Mapping[str, str] = field(default_factory=dict)
    frame_missing_masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    visits: Visits | None = None  # of us(), whose rows are dependent within a subject
    schedule: Visits | None = None  # the visits of a model with group effects
    rules: Mapping[str, Rule] = field(default_factory=dict)  # each after those that it reads
    survey: SurveySample | None = None
    episodes: Episodes | None = None  # if a subject of a Surv() outcome has several rows

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def visit_layout(self) -> Visits | None:
        """The visits of `us()` or of a model with group effects."""
        return self.visits or self.schedule

    @property
    def recordings(self) -> list[Recording]:
        return [column.recording for column in self.columns.values() if column.recording]

    @property
    def proxy_table(self) -> Table:
        """This table with proxies for the true values that are recorded with error.

        It stands for the observed data wherever their location, spread or levels are needed.
        """
        return self._table_with_proxies or self

    @cached_property
    def _table_with_proxies(self) -> Table | None:
        proxies = {each.column: each.compute_proxies(self.values) for each in self.recordings}
        if not proxies:
            return None
        columns = {name: replace(self.columns[name], recording=None) for name in proxies}
        return replace(self, columns={**self.columns, **columns}, values={**self.values, **proxies})

    def select_rows(self, rows: np.ndarray) -> Table:
        """The table of `rows`: a boolean mask, or distinct indices in the required order.

        Clusters and subjects that lose every row are dropped, and the others are renumbered in
        their order. The result has no `source`.
        """
        indices = np.arange(len(self))[rows]
        groups = {name: clusters.select_rows(indices) for name, clusters in self.groups.items()}
        visits = self.visits
        if visits is not None:
            visits = visits.select_rows(indices, self.subject_codes)
        return replace(
            self,
            frame=self.frame.take(indices),
            values={name: values[indices] for name, values in self.values.items()},
            censoring_limits={
                name: (lower[indices], upper[indices])
                for name, (lower, upper) in self.censoring_limits.items()
            },
            source=None,
            groups=groups,
            frame_missing_masks={
                name: mask[indices] for name, mask in self.frame_missing_masks.items()
            },
            visits=visits,
            schedule=self.schedule and self.schedule.select_rows(indices, self.subject_codes),
            survey=self.survey and self.survey.select_rows(indices),
            episodes=self.episodes and self.episodes.select_rows(indices),
        )

    @property
    def has_missing_values(self) -> bool:
        return any(np.isnan(values).any() for values in self.values.values())

    def add_derived_columns(self, values: Mapping[str, np.ndarray]) -> Table:
        columns = {name: Column(name, "numeric", derived=True) for name in values}
        return replace(self, columns={**self.columns, **columns}, values={**self.values, **values})

    def drop_columns(self, names: Collection[str]) -> Table:
        def drop_entries[T](by_column: Mapping[str, T]) -> dict[str, T]:
            return {name: entry for name, entry in by_column.items() if name not in names}

        columns = drop_entries(self.columns)
        return replace(
            self,
            columns=columns,
            values={name: self.values[name] for name in columns},
            censoring_limits=drop_entries(self.censoring_limits),
            measurement_levels=drop_entries(self.measurement_levels),
            frame_missing_masks=drop_entries(self.frame_missing_masks),
            rules={
                name: rule
                for name, rule in drop_entries(self.rules).items()
                if rule.value.columns <= columns.keys()
            },
        )

    def is_nested_in(self, inner: str | None, outer: str | None) -> bool:
        """Whether each cluster of one group lies in one of the other. None is single rows."""
        if inner is None or outer is None:
            return inner is None
        fine = self.groups[inner]
        coarse = self.groups[outer].codes
        return bool((coarse[fine.first][fine.codes] == coarse).all())

    @property
    def subject_codes(self) -> np.ndarray:
        """Each row's subject, where there are visits."""
        assert self.visit_layout is not None
        return self.groups[self.visit_layout.subject].codes

    def get_representative_rows(self, name: str) -> np.ndarray:
        """For each row, the row that stands for its cell: itself, or the first of its cluster."""
        if name not in self.measurement_levels:
            return np.arange(len(self))
        clusters = self.groups[self.measurement_levels[name]]
        return clusters.first[clusters.codes]

    def get_representative_mask(self, name: str) -> np.ndarray:
        """A mask of one row for each cell of the column."""
        if name not in self.measurement_levels:
            return np.ones(len(self), bool)
        return self.get_representative_rows(name) == np.arange(len(self))

    def get_frame_missing_mask(self, name: str) -> np.ndarray:
        """Where the column is missing in the frame."""
        return (
            self.frame_missing_masks[name]
            if name in self.frame_missing_masks
            else np.isnan(self.values[name])
        )

    def get_observed_values(self, name: str) -> np.ndarray:
        """The non-missing values of a column, with proxies for those recorded with error."""
        values = self.proxy_table.values[name]
        if self.episodes is not None:  # the number of episodes is no weight
            values = values[self.get_representative_mask(name)]
        return values[~np.isnan(values)]

    def get_censored_mask(self, name: str) -> np.ndarray:
        """The missing values that are known to lie within limits."""
        if name not in self.censoring_limits:
            return np.zeros(len(self), bool)
        return np.isfinite(self.censoring_limits[name]).any(axis=0)

    def get_rule_inputs(self, name: str) -> frozenset[str]:
        """The columns from which any rule of the column computes its value."""
        return self.rules[name].value.columns if name in self.rules else frozenset()

    def get_skipped_mask(self, name: str) -> np.ndarray:
        """The cells of a follow-up that are known not to apply."""
        if name not in self.rules:
            return np.zeros(len(self), bool)
        statuses = self.values[self.rules[name].status_column]
        return (statuses == RuleStatus.SKIPPED) | (statuses == RuleStatus.MUST_SKIP)

    def get_missing_mask(self, name: str) -> np.ndarray:
        """Missing values that are not censored, skipped, withheld, recorded or known otherwise."""
        return (
            np.isnan(self.proxy_table.values[name])
            & self.get_frame_missing_mask(name)
            & ~self.get_censored_mask(name)
            & ~self.get_skipped_mask(name)
        )

    def format_rows(self, mask: np.ndarray) -> str:
        """Name the first row of a boolean mask by its index label, and count the others."""
        first, *others = np.flatnonzero(mask)
        return f"row {self.frame.index[first]}" + (f" and {len(others)} more" if others else "")


def deduplicate_rows(
    columns: Iterable[np.ndarray], rows: np.ndarray, is_distinct: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal `rows`, and its size. Rows in `is_distinct` never merge."""
    key = np.where(is_distinct[rows], rows + 1, 0)
    for values in columns:
        codes, levels = pd.factorize(values[rows], use_na_sentinel=False)
        key, distinct_keys = pd.factorize(key * len(levels) + codes)
        if len(distinct_keys) == len(rows):
            break
    _, first, counts = np.unique(key, return_index=True, return_counts=True)
    return rows[first], counts.astype(float)


def format_number_label(value: float) -> str:
    """Write a number that stands for a level: 2 and not 2.0."""
    return str(int(value)) if float(value).is_integer() else repr(float(value))
