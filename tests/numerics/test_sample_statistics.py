"""The fast statistics of planning, against SciPy and their definitions."""

import numpy as np
import pytest
from scipy import stats

from bayesimp.numerics.collinearity import find_collinear_sets, has_full_rank_sample
from bayesimp.numerics.design_precision import compute_typical_distances
from bayesimp.numerics.linear_algebra import decompose_columns
from bayesimp.numerics.moments import compute_kurtosis, compute_skewness
from bayesimp.numerics.normal import compute_normal_scores


def test_moments_and_normal_scores_match_scipy(rng):
    x = rng.lognormal(size=50).round(1)
    assert compute_skewness(x) == pytest.approx(stats.skew(x))
    assert compute_kurtosis(x) == pytest.approx(stats.kurtosis(x))
    np.testing.assert_allclose(compute_normal_scores(x), stats.norm.ppf(stats.rankdata(x) / 51))


@pytest.mark.parametrize("row_count", [1, 2, 7, 8])
def test_the_typical_distance_is_the_median_of_the_positive_ones(row_count, rng):
    matrix = rng.poisson(np.geomspace(0.01, 20, 30), (row_count, 30)).astype(float)
    distances = np.abs(matrix - np.median(matrix, axis=0)).T
    expected = [np.median(each[each > 0]) if each.any() else 0 for each in distances]
    np.testing.assert_array_equal(compute_typical_distances(matrix), expected)


def test_a_sample_of_rows_confirms_full_rank_and_never_refutes_it(rng):
    matrix = rng.normal(size=(9000, 4))
    assert has_full_rank_sample(matrix, True)
    matrix[:, 3] = 1 + matrix[:, 0] - matrix[:, 2]
    assert not has_full_rank_sample(matrix, True)
    assert list(find_collinear_sets(matrix, matrix, True)) == [[0, 2, 3]]
    matrix[1, 3] += 1  # in a row that the sample lacks
    assert not has_full_rank_sample(matrix, True)
    assert not list(find_collinear_sets(matrix, matrix, True))


@pytest.mark.parametrize("distance", [1, 1e-2, 1e-8])
def test_small_singular_values_are_accurate(distance, rng):
    matrix = rng.normal(size=(100, 4)) / 10
    matrix[:, 3] = matrix[:, 0] + distance * matrix[:, 3]
    singular, right_vectors = decompose_columns(matrix)
    np.testing.assert_allclose(singular, np.linalg.svdvals(matrix), rtol=1e-6)
    gram = (right_vectors.T * singular**2) @ right_vectors
    np.testing.assert_allclose(gram, matrix.T @ matrix, atol=1e-12)
