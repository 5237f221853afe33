"""Prior precision matrices for the directions of a design that few rows or none inform.

Each is a sum over rows weighted by leverage, so it does not depend on how the terms are coded.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from bayesimp.numerics.collinearity import (
    COLLINEARITY_TOLERANCE,
    compute_null_space,
    has_full_rank_sample,
)
from bayesimp.numerics.linear_algebra import decompose_columns, select_matrix_rows

# A row is downweighted where a term lies more than this many typical distances from its median.
MAX_TYPICAL_DISTANCES = 4
# The weight of an interaction over that of the terms it contains, when unobserved cells are pooled.
INTERACTION_WEIGHT = 1e3


def compute_typical_distances(matrix: np.ndarray) -> np.ndarray:
    """Each column's median distance from its median, among the rows that differ from it.

    This is the range of an unbalanced indicator, and the median amount in a column of mostly zeros.
    """
    return _measure_distances(matrix)[1]


def _measure_distances(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's distance from its column's median, and `compute_typical_distances`."""
    row_count, column_count = matrix.shape
    ordered = np.sort(matrix.T)
    medians = (ordered[:, (row_count - 1) // 2] + ordered[:, row_count // 2]) / 2
    distances = np.abs(matrix - medians)
    ordered = np.sort(distances.T)
    index_sums = 2 * row_count - 1 - np.count_nonzero(ordered, axis=1)
    middles = np.minimum([index_sums // 2, (index_sums + 1) // 2], row_count - 1)
    return distances, ordered[np.arange(column_count), middles].mean(axis=0)


def _decompose_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis of columns whose lengths are at most about 1, and their coordinates."""
    singular, right_vectors = decompose_columns(matrix)
    singular = singular[singular > COLLINEARITY_TOLERANCE, None]
    right_vectors = right_vectors[: len(singular)]
    return matrix @ (right_vectors / singular).T, singular * right_vectors


def _compute_column_lengths(matrix: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    return np.where(lengths > 0, lengths, 1.0)


def _select_distinct_rows(observed: np.ndarray, filled: np.ndarray, is_centred: bool) -> np.ndarray:
    """The complete rows, and the filled ones outside their span, such as those of a rare level."""
    is_complete = ~np.isnan(observed).any(axis=1)
    if is_complete.all() or not is_complete.any():
        return filled
    if has_full_rank_sample(observed, is_centred):
        return select_matrix_rows(filled, is_complete)
    deviations = filled - filled[is_complete].mean(axis=0) * is_centred
    deviations /= _compute_column_lengths(deviations)
    outside = deviations @ compute_null_space(select_matrix_rows(deviations, is_complete))
    is_outside = (np.abs(outside) > COLLINEARITY_TOLERANCE).any(axis=1)
    return select_matrix_rows(filled, is_complete | is_outside)


def compute_sparse_precision(
    observed: np.ndarray, filled: np.ndarray, is_centred: bool, column_count: int
) -> np.ndarray:
    """The precision that gives variance 1 to the effect of any cell of few rows.

    The leverages of a level's or a cell's rows sum to 1, however few they are. What
    `column_count` normal covariates would contribute is subtracted, so that a direction which all
    rows inform has precision 0.
    """
    matrix = _select_distinct_rows(observed, filled, is_centred)
    row_count = len(matrix)
    deviations = matrix - matrix.mean(axis=0) * is_centred
    lengths = _compute_column_lengths(deviations)
    basis, coordinates = _decompose_matrix(deviations / lengths)
    distances, typical_distances = _measure_distances(matrix)
    limits = MAX_TYPICAL_DISTANCES * typical_distances
    outlyingness = (distances / np.where(limits > 0, limits, 1.0)).max(axis=1, initial=1.0)
    weights = (np.vecdot(basis, basis) + is_centred / row_count) / outlyingness**2
    values, vectors = np.linalg.eigh((basis.T * weights) @ basis)
    excess = np.maximum(values - (column_count + 3) / row_count, 0)
    factor = np.sqrt(excess)[:, None] * (vectors.T @ coordinates) * lengths
    return factor.T @ factor


def compute_pooling_precision(
    identifying: np.ndarray,
    filled: np.ndarray,
    target_mask: np.ndarray,
    feature_columns: Sequence[frozenset[str]],
    is_centred: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """A precision for the null space of `identifying`, and the mask of the features in that space.

    `identifying` has the features in the rows that inform the slopes, with NaN for missing values.
    `filled` has them in every row, and `target_mask` marks its rows that do not inform the slopes.
    Of the slopes that fit equally well, the pooled ones give their terms the least variance: an
    unobserved level has the mean effect of the others, and an unobserved cell has no interaction.
    Each such level or cell deviates from that with variance 1.
    """
    feature_count = filled.shape[1]
    no_pooling = np.zeros((feature_count, feature_count)), np.zeros(feature_count, bool)
    if has_full_rank_sample(identifying, is_centred):
        return no_pooling
    centres = np.nanmean(identifying, axis=0)
    deviations = filled - centres * is_centred
    lengths = _compute_column_lengths(deviations)
    # Mean imputation keeps the dependencies among one column's features, and hot-deck does not.
    known = np.where(np.isnan(identifying), centres, identifying) - centres * is_centred
    null_space = compute_null_space(known / lengths)
    basis, coordinates = _decompose_matrix(deviations[target_mask] @ (null_space.T / lengths).T)
    if not basis.size:
        return no_pooling
    is_pooled = np.abs(null_space @ np.linalg.pinv(coordinates)).max(axis=1) > 1e-5
    penalty = _compute_term_variances(
        (filled - filled.mean(axis=0)) / lengths, feature_columns, is_pooled
    )
    to_null_space = np.linalg.lstsq(penalty @ null_space, penalty)[0]
    leverages = (basis**2).sum(axis=1)
    factor = coordinates @ to_null_space * lengths
    return factor.T @ ((basis.T * leverages) @ basis) @ factor, is_pooled


def _compute_term_variances(
    deviations: np.ndarray, feature_columns: Sequence[frozenset[str]], is_pooled: np.ndarray
) -> np.ndarray:
    """The matrix that maps slopes to the pooled terms' weighted components of variance."""
    triangle = np.linalg.qr(deviations, mode="r")
    components = []
    for term in dict.fromkeys(compress(feature_columns, is_pooled)):
        lower, _ = _decompose_matrix(triangle[:, [each < term for each in feature_columns]])
        own = triangle[:, [each == term for each in feature_columns]]
        basis, _ = _decompose_matrix(own - lower @ (lower.T @ own))
        containing = triangle * [each >= term for each in feature_columns]
        components.append(INTERACTION_WEIGHT ** (len(term) / 2) * basis.T @ containing)
    return np.vstack(components)
