"""The columns whose repeated values identify subjects, schools or other clusters of rows."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayesimp.data.clusters import has_systematic_ties
from bayesimp.data.column_kinds import (
    CLUSTER_NOUNS,
    MIN_IDENTIFIER_LABELS,
    get_observed_cells,
    has_id_name,
    has_ordered_name,
    to_snake_case,
)
from bayesimp.data.table import Column
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.auxiliary.eligibility import is_cluster_id

# An id defines clusters if this fraction of the rows, and this many, repeat an earlier row's.
MIN_REPEAT_FRACTION = 0.05
MIN_REPEAT_COUNT = 5
# The number of other columns that are searched for evidence of clusters.
MAX_EVIDENCE_COLUMNS = 30

_CLUSTER_NAME_PATTERN = re.compile(rf"{CLUSTER_NOUNS}(_?(code|name))?")
_ROW_NUMBER_PATTERN = re.compile(r"unnamed_\d+|index|row|obs|case|no|nr|seq_?no|zip_?(code)?")


def count_repeats(series: pd.Series) -> int:
    """The number of rows that repeat the value of an earlier row."""
    observed = get_observed_cells(series)
    return len(observed) - observed.nunique()


def may_be_quantity(name: str, series: pd.Series) -> bool:
    """Whether numbers have no name that marks them as labels. `child_num` may be a count."""
    words = to_snake_case(name)
    patterns = _CLUSTER_NAME_PATTERN, _ROW_NUMBER_PATTERN
    is_named = has_id_name(name) or any(each.fullmatch(words) for each in patterns)
    return series.dtype.kind in "iuf" and (not is_named or words.endswith(("num", "number")))


def find_repeated_ids(
    columns: Mapping[str, pd.Series], kinds: Mapping[str, str | None]
) -> list[str]:
    """The ids among the columns in `kinds`, with the most clusters first.

    A name such as subject_id is evidence enough. Any other column must have the name of a cluster
    or the layout of an id, and the other columns must show its clusters. Beside a named id the
    layout is no evidence, since every cluster-level column has it.
    """
    codes = {}
    for name, kind in kinds.items():
        if kind in (None, "identifier", "text") and not has_ordered_name(name):
            column_codes = _encode_cells(columns[name])
            if column_codes is not None and _has_enough_repeats(column_codes):
                codes[name] = column_codes
    ranked = sorted(codes, key=lambda name: -codes[name].max())
    ids = [name for name in ranked if kinds[name] == "identifier" and has_id_name(name)]
    for name in ranked:
        if name in ids or codes[name].min() < 0 or codes[name].max() + 1 < MIN_IDENTIFIER_LABELS:
            continue
        has_name = _CLUSTER_NAME_PATTERN.fullmatch(to_snake_case(name))
        if not has_name and (ids or not _has_id_layout(codes[name])):
            continue
        others = [
            series
            for other, series in columns.items()
            if other not in (name, *ids) and kinds.get(other) is None
        ]
        if _shows_clusters(columns[name], codes[name], others[:MAX_EVIDENCE_COLUMNS]):
            ids.append(name)
    return [name for name in ranked if name in ids]


def _encode_cells(series: pd.Series) -> np.ndarray | None:
    """Codes in sorted order with -1 for missing, or None for cells that cannot be compared."""
    try:
        return pd.factorize(series, sort=True)[0]
    except TypeError, NotImplementedError:
        return None


def _has_enough_repeats(codes: np.ndarray) -> bool:
    repeat_count = (codes >= 0).sum() - (codes.max() + 1)
    return bool(repeat_count >= max(MIN_REPEAT_COUNT, MIN_REPEAT_FRACTION * len(codes)))


def _has_id_layout(codes: np.ndarray) -> bool:
    """Whether each value's rows are adjacent, or every value has the same number of rows."""
    return bool(np.count_nonzero(np.diff(codes)) == codes.max() or np.ptp(np.bincount(codes)) == 0)


def _shows_clusters(series: pd.Series, codes: np.ndarray, others: list[pd.Series]) -> bool:
    """Numbers must act as labels. Text can be a factor, unless it has cluster-level columns."""
    is_numeric = series.dtype.kind in "iuf"
    if isinstance(series.dtype, pd.CategoricalDtype) and series.dtype.ordered:
        return False
    if is_numeric and (series.to_numpy(float) % 1).any():
        return False
    candidate = SampledColumn(Column("", "numeric"), codes.astype(float))
    for other in others:
        other_codes = _encode_cells(other)
        if other_codes is None or other_codes.max() < 1:
            continue
        is_observed = other_codes >= 0
        pairs = np.unique(np.c_[codes, other_codes][is_observed], axis=0)
        is_constant_within = len(pairs) == len(np.unique(pairs[:, 0]))
        steps = np.diff(pairs[:, 1])
        if (
            is_numeric
            and is_constant_within
            and np.count_nonzero(np.diff(steps[steps != 0] > 0)) < 3
        ):
            continue  # a transformation of a quantity, or its classes
        if is_constant_within and has_systematic_ties(codes[is_observed], other_codes[is_observed]):
            return True
        target = SampledColumn(Column("", "numeric"), np.where(is_observed, other_codes, np.nan))
        if is_numeric and is_cluster_id(candidate, target):
            return True
    return False
