import numpy as np
import pytest
from scipy.linalg import block_diag

from bayesimp.numerics.linear_algebra import (
    build_block_diagonal,
    compute_cholesky_or_nan,
    compute_matrix_root,
    kron_with_identity,
)


@pytest.mark.parametrize("batch_size", [1, 200])
def test_roots_of_a_badly_scaled_matrix_and_of_its_inverse(rng, batch_size):
    design = rng.normal(size=(batch_size, 20, 3)) * [1e-6, 1, 1e6]
    matrix = design.mT @ design
    root = compute_matrix_root(matrix)
    inverse_root = compute_matrix_root(matrix, inverse=True)
    np.testing.assert_allclose(root @ root.mT, matrix)
    np.testing.assert_allclose(inverse_root.mT @ matrix @ inverse_root - np.eye(3), 0, atol=1e-12)


def test_the_root_of_an_indefinite_matrix_uses_absolute_eigenvalues():
    root = compute_matrix_root(np.array([[1.0, 2.0], [2.0, 1.0]]))
    np.testing.assert_allclose(root @ root.T, [[2, 1], [1, 2]])


def test_only_the_indefinite_matrix_of_a_batch_gets_nan():
    matrices = np.array([[[4.0, 2.0], [2.0, 5.0]], [[1.0, 2.0], [2.0, 1.0]]])
    with np.errstate(invalid="ignore"):
        factors = compute_cholesky_or_nan(matrices)
    np.testing.assert_allclose(factors[0], [[2, 0], [1, 2]])
    assert np.isnan(factors[1]).any()


def test_batched_block_matrices(rng):
    first = rng.normal(size=(2, 3, 3))
    second = rng.normal(size=(2, 1, 1))
    np.testing.assert_array_equal(kron_with_identity(first, 4)[1], np.kron(first[1], np.eye(4)))
    np.testing.assert_array_equal(
        build_block_diagonal([first, second], (2,))[1], block_diag(first[1], second[1])
    )
