"""Why a column that matters for the missing values cannot be an auxiliary variable."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from bayesimp.data.missing_code_detection import find_sentinels
from bayesimp.data.missing_codes import format_sentinel_error
from bayesimp.data.table import Column
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.auxiliary.dependence import is_function_of
from bayesimp.planning.model_spec import ModelSpec

MAX_LEVELS = 12
MIN_ROWS_PER_LEVEL = 10
# In a cluster id, at least this fraction of the values differ significantly from their neighbors.
MIN_OUTLYING_FRACTION = 0.2
CLUSTER_ID_LEVEL = 1e-3


def find_exclusion_reason(
    candidate: SampledColumn,
    values: np.ndarray,
    modelled: Sequence[SampledColumn],
    spec: ModelSpec,
) -> str | None:
    """`values` are the candidate's in every cell of the table, sampled or not."""
    name = candidate.column.name
    if candidate.column.levels:
        max_levels = min(MAX_LEVELS, max(np.isfinite(values).sum() // MIN_ROWS_PER_LEVEL, 2))
        if candidate.distinct_count > max_levels:
            return "too many levels"
    elif spec.valid_values is not None and format_sentinel_error(
        name, values, find_sentinels(values), spec.valid_values[name]
    ):
        return "it seems to hold a code for missing"
    incomplete = [each for each in modelled if not each.is_observed.all()]
    indicators = [
        SampledColumn(Column("", "nominal"), each.is_observed.astype(float)) for each in incomplete
    ]
    if is_function_of(candidate, modelled) or is_function_of(candidate, indicators):
        return "a function of modelled columns"
    for target in incomplete:
        others = [each for each in modelled if each is not target]
        if is_function_of(target, [candidate, *others]) and not is_function_of(target, others):
            return f"{target.column.name} is a function of it"
        if _has_unobserved_level(candidate, target):
            return f"{target.column.name} is never observed at one of its levels"
    return None


def _has_unobserved_level(candidate: SampledColumn, target: SampledColumn) -> bool:
    """Such a level, like a reason for dropout, has no identified relation to `target`."""
    if candidate.is_quantitative:
        return False
    levels, counts = np.unique(candidate.values[candidate.is_observed], return_counts=True)
    is_unobserved = ~np.isin(levels, candidate.values[target.is_observed])
    return bool(counts[is_unobserved].sum() >= MIN_ROWS_PER_LEVEL)


def is_cluster_id(candidate: SampledColumn, target: SampledColumn) -> bool:
    """Whether whole numbers act as labels: the mean of `target` jumps from each to the next."""
    rows = candidate.is_observed & target.is_observed
    values, codes, counts = np.unique(
        candidate.values[rows], return_inverse=True, return_counts=True
    )
    if (values % 1).any() or not MAX_LEVELS < len(values) <= rows.sum() / 2:
        return False
    for scores in target.linear_terms[rows].T:
        means = np.bincount(codes, scores) / counts
        variance = ((scores - means[codes]) ** 2).sum() / (len(scores) - len(values))
        contrast_variances = variance * np.convolve(1 / counts, [1, 4, 1], "valid")
        is_outlying = np.diff(means, 2) ** 2 > 4 * contrast_variances
        # Overlapping contrasts are correlated, so each counts as half a trial.
        p_value = bdtrc(is_outlying.sum() // 2 - 1, len(is_outlying) // 2, 0.05)
        if is_outlying.mean() >= MIN_OUTLYING_FRACTION and p_value < CLUSTER_ID_LEVEL:
            return True
    return False
