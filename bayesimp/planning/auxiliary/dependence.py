"""Deterministic relations between a candidate and the modelled columns.

With one, the candidate's conditional has no residual, and the joint density is singular.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from bayesimp.planning.auxiliary.association_tests import SampledColumn, compute_orthonormal_basis

# A column is a function of others if they leave this fraction of its SD. The sampler follows a
# linear relation down to the first. A conditional only approximates a non-linear one.
LINEAR_TOLERANCE = 0.002
NONLINEAR_TOLERANCE = 0.03
# A non-linear relation must leave at most this fraction of the linear one's residual SD.
MAX_NONLINEAR_RATIO = 0.5
MIN_RESIDUAL_DF = 8
MAX_PRODUCT_COLUMNS = 10
MAX_STEP_COUNT = 12
# A separation of two levels is not due to chance if this many rows could have contradicted it.
MIN_SEPARATED_ROWS = 12
SEPARATION_ITERATIONS = 25


def is_function_of(column: SampledColumn, arguments: Sequence[SampledColumn]) -> bool:
    """Whether `arguments` determine `column`, in the rows where they are observed."""
    column = column.mask_repeated_cells()
    if any(is_function_of_one(column, argument) for argument in arguments):
        return True
    # Where few rows are complete, the relation may still show among the more complete columns.
    for limit in sorted({int(each.is_observed.sum()) for each in arguments}):
        subset = [each for each in arguments if each.is_observed.sum() >= limit]
        rows = np.all([each.is_observed for each in (column, *subset)], axis=0)
        term_count = sum(each.raw_terms.shape[1] for each in subset)
        if rows.sum() > term_count + MIN_RESIDUAL_DF and np.ptp(column.values[rows]) > 0:
            if column.column.kind == "numeric" and _has_exact_fit(column, subset, rows):
                return True
            return column.distinct_count <= MAX_STEP_COUNT and _is_separated(column, subset, rows)
    return False


def is_function_of_one(column: SampledColumn, argument: SampledColumn) -> bool:
    """Copies, recodings, monotone transforms and categorised versions."""
    rows = column.is_observed & argument.is_observed
    order = np.lexsort((column.values[rows], argument.values[rows]))
    steps = np.diff(column.values[rows][order])
    is_tied = np.diff(argument.values[rows][order]) == 0
    if len(steps) < MIN_RESIDUAL_DF or not steps.any() or steps[is_tied].any():
        return False
    counts = np.unique(column.values[rows], return_counts=True)[1]
    if rows.sum() - counts.max() < 3:  # one or two rows can be extreme by chance
        return False
    # A measurement with many values may be constant within clusters that the model does not name.
    is_discrete = not argument.is_quantitative or argument.distinct_count <= MAX_STEP_COUNT
    if is_discrete and is_tied.sum() >= max(MIN_SEPARATED_ROWS, len(steps) / 2):
        return True
    is_monotone = (steps >= 0).all() or (steps <= 0).all()
    has_contiguous_levels = np.count_nonzero(steps) < len(counts) <= len(steps) / 2
    return bool(is_monotone or has_contiguous_levels)


def _has_exact_fit(
    column: SampledColumn, arguments: Sequence[SampledColumn], rows: np.ndarray
) -> bool:
    """Sums, and products, ratios and smooth transforms, up to rounding."""
    y = column.values[rows]
    linear_terms = np.hstack([each.raw_terms[rows] for each in arguments])
    linear_error = _compute_relative_error(y, linear_terms)
    rounding_error = compute_rounding_error(y)
    if linear_error < max(LINEAR_TOLERANCE, min(1.2 * rounding_error, NONLINEAR_TOLERANCE)):
        return True
    quantitative = [each for each in arguments if each.is_quantitative]
    positive = [each.values[rows] for each in quantitative if each.values[rows].min() > 0]
    logs = [np.log(values) - np.log(values).mean() for values in positive]
    designs = [np.column_stack([linear_terms, *logs])]
    if linear_terms.shape[1] <= MAX_PRODUCT_COLUMNS:
        products = [a * b for a, b in combinations_with_replacement(linear_terms.T, 2)]
        curves = [np.c_[each.linear_terms, each.curved_terms][rows] for each in quantitative]
        absolute_values = [
            np.abs(each.values[rows] / np.nanstd(each.values)) for each in quantitative
        ]
        designs.append(np.column_stack([designs[0], *products, *curves, *absolute_values]))
    responses = [y, np.log(y)] if y.min() > 0 else [y]
    error = min(_compute_relative_error(each, terms) for each in responses for terms in designs)
    return error < min(NONLINEAR_TOLERANCE, MAX_NONLINEAR_RATIO * linear_error)


def compute_rounding_error(values: np.ndarray) -> float:
    """The SD of rounding to the smallest step between `values`, as a fraction of their SD."""
    return float(np.diff(np.unique(values)).min() / np.sqrt(12) / values.std())


def _compute_relative_error(y: np.ndarray, terms: np.ndarray) -> float:
    """The residual SD of a least-squares fit, as a fraction of the SD of `y`."""
    basis = compute_orthonormal_basis(terms - terms.mean(axis=0))
    df = len(y) - basis.shape[1] - 1
    if df < MIN_RESIDUAL_DF:
        return np.inf
    centred = y - y.mean()
    return float(np.linalg.norm(centred - basis @ (basis.T @ centred)) / np.sqrt(df) / y.std())


def _is_separated(
    column: SampledColumn, arguments: Sequence[SampledColumn], rows: np.ndarray
) -> bool:
    """Whether one level is a box or a half-space in `arguments`, or in their logs."""
    terms = np.hstack([each.raw_terms[rows] for each in arguments])
    positive = [each.values[rows] for each in arguments if each.values[rows].min() > 0]
    design = np.column_stack([np.ones(len(terms)), terms, *map(np.log, positive)])
    basis = compute_orthonormal_basis(design)
    levels = np.unique(column.values[rows])
    for level in levels[: 1 if len(levels) == 2 else None]:
        is_level = column.values[rows] == level
        if min(is_level.sum(), (~is_level).sum()) < MIN_SEPARATED_ROWS + basis.shape[1]:
            continue
        if _is_box(terms, is_level) or _is_box(terms, ~is_level) or _is_half_space(basis, is_level):
            return True
    return False


def _is_box(terms: np.ndarray, is_level: np.ndarray) -> bool:
    inside = (terms >= terms[is_level].min(axis=0)) & (terms <= terms[is_level].max(axis=0))
    chance = (1 - 2 / (is_level.sum() + 1)) ** terms.shape[1]
    return bool(
        not inside[~is_level].all(axis=1).any() and chance * (~is_level).sum() >= MIN_SEPARATED_ROWS
    )


def _is_half_space(basis: np.ndarray, is_level: np.ndarray) -> bool:
    """Newton's method for logistic regression classifies every row if that is possible."""
    eta = np.zeros(len(basis))
    for _ in range(SEPARATION_ITERATIONS):
        probability = (1 + np.tanh(eta / 2)) / 2
        hessian = basis.T * (probability * (1 - probability) + 1e-12) @ basis
        step = basis @ np.linalg.lstsq(hessian, basis.T @ (is_level - probability))[0]
        eta += step
        if ((eta > 0) == is_level).all():
            return True
        if np.abs(step).max() < 0.01:
            break
    return False
