"""The batched screen of added terms, against least squares and the full test."""

import numpy as np
import pytest
from scipy import stats

from bayesimp.planning.specification_tests import (
    compute_orthonormal_basis,
    run_added_terms_test,
    screen_added_terms,
)


@pytest.mark.parametrize(("distance", "rank"), [(1, 4), (1e-2, 4), (1e-5, 4), (0, 3)])
def test_the_basis_is_orthonormal_and_spans_the_columns(distance, rank, rng):
    matrix = rng.normal(size=(200, 4))
    matrix[:, 3] = matrix[:, 0] + distance * matrix[:, 3]
    basis = compute_orthonormal_basis(matrix)
    np.testing.assert_allclose(basis.T @ basis, np.eye(rank), atol=1e-10)
    np.testing.assert_allclose(basis @ (basis.T @ matrix), matrix, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3])
def test_the_screen_is_the_f_test_and_bounds_the_robust_p_value(size, rng):
    design = np.c_[np.ones(80), rng.normal(size=(80, 2))]
    terms = rng.normal(50, 1, size=(6, size, 80))
    terms[0, 0] = design[:, 1]
    terms[1] = 0
    y = rng.normal(terms[2, 0], np.exp(design[:, 2] / 2))
    basis = compute_orthonormal_basis(design)
    residuals = y - basis @ (basis.T @ y)
    p_values, gains = screen_added_terms(basis, residuals, terms - terms.mean(-1, keepdims=True))
    for candidate, p_value, gain in zip(terms, p_values, gains, strict=True):
        extended = np.c_[design, candidate.T]
        coefficients, _, rank, _ = np.linalg.lstsq(extended, y, rcond=1e-10)
        ratio = residuals @ residuals / ((y - extended @ coefficients) ** 2).sum()
        assert gain == pytest.approx(np.log(ratio) / 2, abs=1e-9)
        if rank > 3:
            statistic = (ratio - 1) * (80 - rank) / (rank - 3)
            assert p_value == pytest.approx(stats.f.sf(statistic, rank - 3, 80 - rank))
        assert np.log(p_value) <= run_added_terms_test(basis, residuals, candidate.T)[0] + 1e-9
