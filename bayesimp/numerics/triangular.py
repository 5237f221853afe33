"""Small matrices as nested lists of arrays, one entry for all clusters at once.

Written out entry by entry, the algebra compiles much faster than a batched factorization.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bayesimp.numerics.namespace import Array

type Vector = Sequence[Array]
type LowerTriangle = Sequence[Sequence[Array]]  # row j has the entries 0 to j


def build_cholesky(sds: Vector, partial: Mapping[tuple[int, int], Array]) -> LowerTriangle:
    """The Cholesky factor of a covariance, from SDs and partial correlations (i, j), i < j."""
    rows = []
    for j, remaining_sd in enumerate(sds):
        row = []
        for i in range(j):
            correlation = partial.get((i, j), 0.0)
            row.append(remaining_sd * correlation)
            remaining_sd = remaining_sd * (1 - correlation**2) ** 0.5
        rows.append([*row, remaining_sd])
    return rows


def compute_cholesky(matrix: LowerTriangle) -> LowerTriangle:
    """Of a symmetric matrix, given by its lower triangle."""
    rows: list[list[Array]] = []
    for j, matrix_row in enumerate(matrix):
        row = solve_lower(rows, matrix_row[:j])
        rows.append([*row, (matrix_row[j] - sum(entry**2 for entry in row)) ** 0.5])
    return rows


def multiply_vector(lower: LowerTriangle, x: Vector) -> list[Array]:
    return [sum(entry * x[i] for i, entry in enumerate(row)) for row in lower]


def multiply_transposed(lower: LowerTriangle, x: Vector) -> list[Array]:
    return [sum(lower[j][i] * x[j] for j in range(i, len(x))) for i in range(len(x))]


def solve_lower(lower: LowerTriangle, x: Vector) -> list[Array]:
    solution: list[Array] = []
    for row, value in zip(lower, x, strict=True):
        solution.append((value - sum(row[i] * entry for i, entry in enumerate(solution))) / row[-1])
    return solution


def solve_transposed(lower: LowerTriangle, x: Vector) -> list[Array]:
    solution = list(x)
    for i in reversed(range(len(x))):
        later_sum = sum(lower[j][i] * solution[j] for j in range(i + 1, len(x)))
        solution[i] = (x[i] - later_sum) / lower[i][i]
    return solution


def to_dense(lower: LowerTriangle) -> np.ndarray:
    """As a NumPy array with the matrix on the last two axes."""
    matrix = np.zeros((*np.shape(lower[-1][-1]), len(lower), len(lower)))
    for j, row in enumerate(lower):
        for i, entry in enumerate(row):
            matrix[..., j, i] = entry
    return matrix


def get_sds_and_correlations(factor: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """For the covariance `factor @ factor.mT`, the SDs and then the correlations of `pairs`."""
    covariance = factor @ factor.mT
    sds = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    i, j = np.array(pairs, int).reshape(-1, 2).T
    return np.concatenate([sds, covariance[..., i, j] / (sds[..., i] * sds[..., j])], axis=-1)
