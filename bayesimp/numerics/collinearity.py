"""Linear dependencies between the columns of a design matrix that has missing values."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from bayesimp.numerics.linear_algebra import decompose_columns, select_matrix_rows

# A column counts as a linear function of others when this fraction of its SD is left, as in R's lm.
COLLINEARITY_TOLERANCE = 1e-7
# Columns are nearly collinear where a combination of them has less than this variance, in units of
# theirs. For two columns it is a correlation over 0.995.
NEAR_COLLINEARITY_VARIANCE = 0.005
# A longer matrix has full rank if a sample of about this many rows has singular values over this.
RANK_SAMPLE_ROWS = 2_000
MIN_SAMPLE_SINGULAR_VALUE = 0.01


def _standardize_columns(matrix: np.ndarray, is_centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Columns of length 1 (or 0, if constant) and their root mean squares."""
    means = matrix.mean(axis=0) * is_centred
    deviations = matrix - means
    scale = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / len(matrix))
    scale[scale <= 1e-13 * np.abs(means)] = np.inf
    deviations /= scale * np.sqrt(len(matrix))
    return deviations, scale


def _find_linear_dependencies(matrix: np.ndarray, is_centred: bool) -> Iterator[list[int]]:
    """Sets of columns in which the last is a linear function of the rest."""
    singular, right_vectors = decompose_columns(_standardize_columns(matrix, is_centred)[0])
    if len(singular) == matrix.shape[1] and singular[-1] > COLLINEARITY_TOLERANCE:
        return
    factor = singular[:, None] * right_vectors[: len(singular)]  # with the same Gram matrix
    basis = factor[:, :0]
    kept = []
    for j, target in enumerate(factor.T):
        residual = target - basis @ (basis.T @ target)
        residual -= basis @ (basis.T @ residual)
        if (length := np.linalg.norm(residual)) > COLLINEARITY_TOLERANCE:
            basis = np.column_stack([basis, residual / length])
            kept.append(j)
        else:
            weights = np.linalg.lstsq(factor[:, kept], target)[0]
            yield [*(k for k, w in zip(kept, weights, strict=True) if abs(w) > 1e-6), j]


def has_full_rank_sample(observed: np.ndarray, is_centred: bool) -> bool:
    """Whether a few complete rows of a long matrix show that its columns are independent."""
    stride = len(observed) // RANK_SAMPLE_ROWS
    if stride < 2 or not observed.shape[1]:
        return False
    sample = observed[::stride]
    sample = sample[~np.isnan(sample).any(axis=1)]
    if len(sample) <= sample.shape[1] + 2:
        return False
    singular, _ = decompose_columns(_standardize_columns(sample, is_centred)[0])
    return bool(singular[-1] > MIN_SAMPLE_SINGULAR_VALUE)


def compute_null_space(matrix: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the null space, for columns whose lengths are at most about 1."""
    singular, right_vectors = decompose_columns(matrix)
    return right_vectors[(singular > COLLINEARITY_TOLERANCE).sum() :].T


def select_complete_or_filled(observed: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """The complete rows where there are enough, since filled ones hide relations between terms."""
    is_complete = ~np.isnan(observed).any(axis=1)
    if is_complete.all() or is_complete.sum() <= observed.shape[1] + 2:
        return filled
    return select_matrix_rows(observed, is_complete)


def find_collinear_sets(
    observed: np.ndarray, filled: np.ndarray, is_centred: bool
) -> Iterator[list[int]]:
    """Linear dependencies that hold in every row where their columns are observed.

    `observed` has NaN for missing values, and `filled` has initial imputations.
    """
    if not observed.shape[1] or has_full_rank_sample(observed, is_centred):
        return
    for members in _find_linear_dependencies(
        select_complete_or_filled(observed, filled), is_centred
    ):
        submatrix = observed[:, members]
        submatrix = submatrix[~np.isnan(submatrix).any(axis=1)]
        has_enough_rows = len(submatrix) > len(members) or len(submatrix) == len(members) == 1
        if has_enough_rows and next(_find_linear_dependencies(submatrix, is_centred), None):
            yield members


def _find_least_variable_combinations(
    blocks: Sequence[np.ndarray],
) -> Iterator[tuple[list[int], float]]:
    """The main blocks and the variance of each combination that hardly varies in complete rows."""
    is_complete = ~np.any([np.isnan(block).any(axis=1) for block in blocks], axis=0)
    if len(blocks) < 2 or is_complete.sum() < 2 * sum(block.shape[1] for block in blocks) + 2:
        return
    bases = []
    for block in blocks:
        standardized, _ = _standardize_columns(block[is_complete], True)
        basis, singular, _ = np.linalg.svd(standardized, full_matrices=False)
        bases.append(basis[:, singular > COLLINEARITY_TOLERANCE])
    block_indices = np.repeat(range(len(bases)), [basis.shape[1] for basis in bases])
    matrix = np.hstack(bases)
    variances, vectors = np.linalg.eigh(matrix.T @ matrix)
    for index in np.flatnonzero(variances < NEAR_COLLINEARITY_VARIANCE):
        weights = np.bincount(block_indices, vectors[:, index] ** 2)
        members = np.flatnonzero(weights > 2 * max(variances[index], 1e-4)).tolist()
        yield members, float(variances[index])


def find_nearly_collinear_blocks(blocks: Sequence[np.ndarray]) -> list[tuple[list[int], float]]:
    """Sets of blocks of columns that nearly determine each other, with the variance inflation.

    A set counts only if it is nearly collinear in all the rows where its own blocks are observed.
    """
    inflations = {}
    for members, _ in _find_least_variable_combinations(blocks):
        confirmed = _find_least_variable_combinations([blocks[index] for index in members])
        for _, variance in islice(confirmed, 1):
            inflations[tuple(members)] = 1 / max(len(members) * variance, 1e-15)
    return [(list(members), inflation) for members, inflation in inflations.items()]


def compute_partial_sds(observed: np.ndarray, filled: np.ndarray, is_centred: bool) -> np.ndarray:
    """The SD of each term given all the others, by least squares."""

    def compute_sds(matrix: np.ndarray) -> np.ndarray:
        standardized, scale = _standardize_columns(matrix, is_centred)
        singular, right_vectors = decompose_columns(standardized)
        if singular[-1] < COLLINEARITY_TOLERANCE**2:
            return np.full(len(scale), np.inf)
        inflation = ((right_vectors / singular[:, None]) ** 2).sum(axis=0)
        return scale / np.sqrt(inflation * (1 - len(scale) / len(matrix)))

    if not observed.shape[1]:
        return np.zeros(0)
    complete = select_complete_or_filled(observed, filled)
    sds = compute_sds(filled)
    return sds if complete is filled else np.minimum(compute_sds(complete), sds)
