"""The branch-and-bound search among candidate terms, against a test of every candidate."""

import numpy as np
import pytest

from bayesimp.analysis.checks.added_terms import AddedTermsTester, run_clustered_terms_test
from bayesimp.analysis.checks.departures import Departure, select_most_significant
from bayesimp.formula.expression import make_column
from bayesimp.planning.specification_tests import CandidateTerm, compute_orthonormal_basis


@pytest.mark.parametrize(("effect", "offset"), [(0, 0), (0.3, 0), (30, 0), (0.3, 1e6)])
@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_search_selects_as_an_exhaustive_one(rng, effect, offset, is_clustered):
    draw_count, row_count = 5, 200
    columns = {f"x{index}": rng.normal(size=(draw_count, row_count)) for index in range(24)}
    names = list(columns)
    terms = [
        CandidateTerm(f"{name}, {size}", (name,), tuple(map(make_column, names[i : i + size])))
        for i, name in enumerate(names[:20])
        for size in (1, 2, 4)
    ]
    bases = [
        compute_orthonormal_basis(np.c_[np.ones(row_count), rng.normal(size=(row_count, 2))])
        for _ in range(draw_count)
    ]
    scores = effect * (columns["x3"] + 0.3 * columns["x4"]) + rng.standard_t(4, row_count)
    residuals = [z - basis @ (basis.T @ z) for z, basis in zip(scores, bases, strict=True)]
    columns["x3"] += offset
    codes = [np.arange(row_count) // 5] * is_clustered
    candidates = {Departure.from_term(term): term.exprs for term in terms}
    expected = {
        departure: [
            run_clustered_terms_test(
                bases[draw],
                residuals[draw],
                np.transpose([columns[expr.state[0]][draw] for expr in exprs]),
                codes,
            )
            for draw in range(draw_count)
        ]
        for departure, exprs in candidates.items()
    }
    tester = AddedTermsTester(columns, np.arange(row_count), codes)
    actual = tester.run_tests(candidates, bases, residuals)
    p_value, departure = select_most_significant(expected, 1)
    assert select_most_significant(actual, 1) == (pytest.approx(p_value), departure)
    assert len(actual) < len(expected)
