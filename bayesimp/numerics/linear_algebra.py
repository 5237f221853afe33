"""Dense linear algebra on batches of matrices, which lie on the last two axes."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

# Above this, what follows from a Gram matrix of unit columns is accurate to about 1e-11.
MIN_GRAM_EIGENVALUE = 1e-5


def select_matrix_rows(matrix: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`matrix[mask]` in column-major order, in which sums over rows are several times faster."""
    return matrix.T.compress(mask, axis=1).T


def decompose_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values, descending, and the right singular vectors as rows.

    The columns' lengths are at most about 1. Their Gram matrix is used where it is accurate enough.
    """
    if 0 < matrix.shape[1] < len(matrix):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
        if eigenvalues[0] > MIN_GRAM_EIGENVALUE:
            return np.sqrt(eigenvalues[::-1]), eigenvectors[:, ::-1].T
    return np.linalg.svd(np.linalg.qr(matrix, mode="r"))[1:]


def compute_matrix_root(matrix: np.ndarray, inverse: bool = False) -> np.ndarray:
    """R with R R' equal to `matrix` or its inverse. Negative eigenvalues are made positive."""
    matrix = np.where(np.isfinite(matrix), matrix, 0.0)
    scale = np.maximum(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)), 1e-200)[..., None] ** 0.5
    scaled = (matrix / scale / scale.mT).clip(-1e6, 1e6)
    try:
        root = np.linalg.cholesky(scaled)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(scaled)
        factor = eigenvectors * np.sqrt(np.maximum(np.abs(eigenvalues), 1e-14))[..., None, :]
        upper = np.linalg.qr(factor.mT, mode="r")
        root = upper.mT * np.sign(np.diagonal(upper, axis1=-2, axis2=-1))[..., None, :]
    return _invert_lower_triangular(root).mT / scale if inverse else root * scale


def _invert_lower_triangular(lower: np.ndarray) -> np.ndarray:
    """For a large batch of small matrices, forward substitution is faster than LAPACK calls."""
    if lower.ndim == 2 and lower.size:
        inverse, status = lapack.dtrtri(lower, lower=True)
        if not status:
            return inverse
    if lower.size < 10 * lower.shape[-1] ** 3:
        return np.tril(np.linalg.inv(lower))
    inverse = np.zeros_like(lower)
    for j in range(lower.shape[-1]):
        inverse[..., j, :j] = -np.einsum(
            "...k,...ki->...i", lower[..., j, :j], inverse[..., :j, :j]
        )
        inverse[..., j, j] = 1
        inverse[..., j, :] /= lower[..., j, j, None]
    return inverse


def compute_cholesky_or_nan(matrices: np.ndarray) -> np.ndarray:
    """Cholesky factors. That of a matrix that is not positive definite contains NaN."""
    factor = np.zeros_like(matrices)
    for j in range(matrices.shape[-1]):
        remainder = matrices[..., j:, j] - np.matvec(factor[..., j:, :j], factor[..., j, :j])
        factor[..., j:, j] = remainder / np.sqrt(remainder[..., :1])
    return factor


def invert_matrices(matrices: np.ndarray) -> np.ndarray:
    """`np.linalg.inv`, with a fast path for 1 x 1 matrices."""
    return 1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices)


def kron_with_identity(matrix: np.ndarray, size: int) -> np.ndarray:
    """The Kronecker product of `matrix` and the identity of order `size`."""
    product = matrix[..., :, None, :, None] * np.eye(size)[:, None, :]
    order = matrix.shape[-1] * size
    return product.reshape(*matrix.shape[:-2], order, order)


def build_block_diagonal(blocks: Sequence[np.ndarray], batch_shape: tuple[int, ...]) -> np.ndarray:
    """`blocks` may be empty, which gives matrices of order 0."""
    offsets = np.cumsum([0, *(block.shape[-1] for block in blocks)])
    matrix = np.zeros((*batch_shape, offsets[-1], offsets[-1]))
    for block, start, stop in zip(blocks, offsets, offsets[1:], strict=False):
        matrix[..., start:stop, start:stop] = block
    return matrix
