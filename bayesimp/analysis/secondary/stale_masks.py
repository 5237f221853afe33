"""Detection of stale masks and columns: those computed from the data before imputation.

A stale value depends on an incomplete column in the rows where that is observed, and cannot where
it is missing. So it is associated with both the column and its missingness. A value computed from
complete columns may be associated with the column too, which alone is therefore no evidence.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr
from scipy.stats import hypergeom, rankdata

from bayesimp.analysis.estimands.population_weights import get_outermost_groups
from bayesimp.analysis.secondary.decision_tree import Feature, encode_feature, find_rule
from bayesimp.data.frames import get_column_names
from bayesimp.data.table import Table
from bayesimp.errors import ModelError
from bayesimp.formula.syntax_tree import quote_if_needed

# For a run of equal values in the order of an incomplete column.
RUN_SIGNIFICANCE_LEVEL = 0.01
# For the associations of a mask with an incomplete column and with its missingness.
ASSOCIATION_SIGNIFICANCE_LEVEL = 0.001
MAX_DESIGN_WIDTH = 200
MIN_ROWS_PER_DESIGN_COLUMN = 10


def check_not_stale(
    subject: str,
    fixed_values: Any,
    table: Table,
    frame: pd.DataFrame,
    recomputed_from: Collection[str] = (),
) -> None:
    """Reject `fixed_values` if they depend on an incomplete column and ignore its imputations.

    `subject` starts the error message, `frame` is a completed copy of `table`, and
    `recomputed_from` names the columns that `fixed_values` do follow.
    """
    codes = pd.factorize(pd.Series(fixed_values), use_na_sentinel=False)[0]
    modelled = [name for name, column in table.columns.items() if not column.derived]
    incomplete = [
        name
        for name in modelled
        if name not in recomputed_from and np.isnan(table.values[name]).any()
    ]
    if not incomplete or not codes.any():
        return
    source = _find_column_with_constant_missing_rows(codes, table, modelled, incomplete)
    if source is None and codes.max() == 1:
        source = _find_mask_source(codes == 1, table, frame, incomplete)
    if source is not None:
        raise ModelError(
            f"{subject} seems to be computed from {source!r} before imputation, or from a related "
            "incomplete column: it follows the observed values and not the imputed ones, which "
            "biases the result. Compute it from the completed frame alone, as in "
            f'"{quote_if_needed(source)} > 0" or lambda d: d[{source!r}] > 0.'
        )


def _find_mask_source(
    mask: np.ndarray, table: Table, frame: pd.DataFrame, incomplete: Sequence[str]
) -> str | None:
    """The one of `incomplete` that `mask` is computed from, unless complete columns explain it."""
    missing_masks = [np.isnan(table.values[name]) for name in incomplete]
    features = {}
    for name, (_, series) in zip(get_column_names(frame), frame.items(), strict=True):
        # An unmodelled column with the missing rows of an incomplete one may be computed from it.
        is_missing = series.isna().to_numpy()
        if name not in incomplete and not any(is_missing[rows].all() for rows in missing_masks):
            features[name] = encode_feature(series)
    positions = Feature(np.arange(len(mask), dtype=float), is_nominal=False)
    indicators = [Feature(rows.astype(float), is_nominal=False) for rows in missing_masks]
    complete = [*features.values(), positions, *indicators]
    complete_length = find_rule(complete, mask).description_length
    # A comparison is False for a missing value, which so acts as the least or the greatest one.
    candidates = [
        encode_feature(pd.Series(sign * table.values[name]))
        for name in incomplete
        for sign in (1, -1)
    ]
    rule = find_rule([*candidates, *complete], mask)
    if rule.description_length < complete_length:
        for index in rule.feature_indices:
            if index < len(candidates):
                return incomplete[index // 2]
    if min(rule.description_length, complete_length) < np.inf:
        return None
    predictors = [feature for name, feature in features.items() if name in table.columns]
    return _find_associated_column(mask, table, incomplete, _build_design(predictors, len(mask)))


def _find_associated_column(
    mask: np.ndarray, table: Table, names: Sequence[str], design: np.ndarray
) -> str | None:
    """The one of `names` whose values and missingness both predict `mask`, given `design`."""
    groups = get_outermost_groups(table)
    clusters = next((table.groups[group].codes for group in groups), np.arange(len(mask)))
    p_values = {}
    for name in names:
        values = table.values[name]
        rows = np.flatnonzero(table.get_representative_mask(name))
        is_missing = np.isnan(values[rows])
        observed_rows = rows[~is_missing]
        scores = _compute_scores(values[observed_rows], table.columns[name].kind == "nominal")
        p_values[name] = max(
            _test_association(mask[subset], targets, design[subset], clusters[subset])
            for subset, targets in ((observed_rows, scores), (rows, is_missing))
        )
    name = min(p_values, key=p_values.__getitem__)
    return name if p_values[name] * len(names) < ASSOCIATION_SIGNIFICANCE_LEVEL else None


def _compute_scores(values: np.ndarray, is_nominal: bool) -> np.ndarray:
    """Indicators of all levels but the first, or a quadratic in the ranks."""
    if is_nominal:
        return values[:, None] == np.unique(values)[1:]
    ranks = rankdata(values) / len(values) - 0.5
    return np.column_stack([ranks, ranks**2])


def _build_design(features: Sequence[Feature], row_count: int) -> np.ndarray:
    """An intercept and the scores of as many `features` as `row_count` supports."""
    max_width = int(np.clip(row_count // MIN_ROWS_PER_DESIGN_COLUMN, 1, MAX_DESIGN_WIDTH))
    design = np.ones((row_count, 1))
    for values, is_nominal in features:
        if design.shape[1] < max_width:
            design = np.column_stack([design, _compute_scores(values, is_nominal)])
    return design[:, :max_width]


def _test_association(
    mask: np.ndarray, scores: np.ndarray, design: np.ndarray, clusters: np.ndarray
) -> float:
    """The p-value for no association of `mask` with any column of `scores`, given `design`.

    This is the generalized covariance measure of Shah and Peters, with a cluster-robust variance.
    """
    if mask.all() or not mask.any() or not scores.size:
        return 1.0
    targets = np.column_stack([mask, scores]).astype(float)
    residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
    products = residuals[:, :1] * residuals[:, 1:]
    sums = np.column_stack([np.bincount(clusters, column) for column in products.T])
    z = np.abs(sums.sum(axis=0)) / np.sqrt((sums**2).sum(axis=0) + 1e-12)
    return float(2 * ndtr(-z.max()) * len(z))


def _find_column_with_constant_missing_rows(
    codes: np.ndarray, table: Table, modelled: Sequence[str], incomplete: Sequence[str]
) -> str | None:
    """A column that `codes` follow where it is observed, and are constant where it is missing.

    `d.x > 0` is such a mask: it is False wherever x is missing, whatever is imputed there.
    """
    complete = [table.values[name] for name in modelled if not np.isnan(table.values[name]).any()]
    for name in incomplete:
        values = table.values[name]
        is_missing = np.isnan(values)
        if np.ptp(codes[is_missing]):
            continue
        mask = codes == codes[is_missing][0]
        is_representative = table.get_representative_mask(name)
        is_observed = is_representative & ~is_missing
        missing_count = int((is_missing & is_representative).sum())
        if not _is_mask_source(values[is_observed], mask[is_observed], missing_count):
            continue
        if not any(_determines_mask(column, mask) for column in complete):
            return name
    return None


def _tabulate_mask(values: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct value in order, its row count and the proportion of those in `mask`."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts, np.bincount(indices, mask) / counts


def _determines_mask(values: np.ndarray, mask: np.ndarray) -> bool:
    """Whether `mask` is some of a few levels, or one or two ranges, of `values`."""
    proportions = _tabulate_mask(values, mask)[1]
    change_count = np.count_nonzero(np.diff(proportions))
    max_change_count = max(4, len(values) / len(proportions))
    return bool(np.isin(proportions, (0, 1)).all() and change_count <= max_change_count)


def _is_mask_source(values: np.ndarray, mask: np.ndarray, missing_count: int) -> bool:
    """Whether a range of `values` lies in `mask`, as all missing rows do, and neither by chance."""
    counts, proportions = _tabulate_mask(values, mask)
    longest_run = np.bincount(np.cumsum(proportions < 1), counts * (proportions == 1)).max()
    outside_count = len(mask) - mask.sum()
    # The rows outside the mask must all miss the run, which has this many possible positions.
    position_count = min(len(counts), outside_count + 1)
    log_probability = hypergeom.logpmf(0, len(mask), longest_run, outside_count)
    if position_count * np.exp(log_probability) > RUN_SIGNIFICANCE_LEVEL:
        return False
    return (
        _determines_mask(values, mask) or mask.mean() ** missing_count < 5 * RUN_SIGNIFICANCE_LEVEL
    )
