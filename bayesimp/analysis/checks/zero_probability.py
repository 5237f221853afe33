"""A test of whether a zero-inflated or hurdle model's probability of a zero misses a column.

Tests of the quantile residuals have little power for this, since the mean has the same columns.
"""

from collections import defaultdict

import numpy as np

from bayesimp.analysis.checks.added_terms import run_clustered_terms_test
from bayesimp.analysis.checks.departures import (
    Departure,
    ResidualTestResult,
    TestStatistic,
    find_cluster_codes,
    select_most_significant,
)
from bayesimp.analysis.checks.residuals import (
    MIN_ROWS,
    evaluate_design,
    iter_completed_rows,
)
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import Columns, RowView
from bayesimp.families.alternatives import DepartureKind
from bayesimp.planning.specification_tests import CandidateTerms, compute_orthonormal_basis

# A Pearson residual is far from normal where the variance of its indicator is below this.
MIN_VARIANCE = 0.02


def run_zero_probability_test(
    factor: Factor,
    candidate_terms: CandidateTerms,
    rows: np.ndarray,
    state: np.ndarray,
    columns: Columns,
) -> dict[str, ResidualTestResult]:
    """For "zeros", if the factor is an outcome with the parameter psi."""
    conditional = factor.conditional
    has_psi = "psi" in factor.response.base_family.auxiliaries
    if not (has_psi and conditional.role == "outcome" and factor.parents) or len(rows) < MIN_ROWS:
        return {}
    view = RowView(columns, rows)
    with np.errstate(all="ignore"):
        expected = factor.distribution.cdf(np.zeros(1), *factor.compute_predictors(state, view))
    is_zero = view.evaluate_term(factor.response.expr) == 0
    residuals = (is_zero - expected) / np.sqrt(np.maximum(expected * (1 - expected), MIN_VARIANCE))
    residuals = np.broadcast_to(residuals, (len(state), len(rows)))
    psi_exprs = [expr for expr, _ in conditional.further_predictors.get("psi", ())]
    psi_exprs = [expr for expr in psi_exprs if expr.columns]
    cluster_codes = find_cluster_codes(candidate_terms.table, rows)
    tests: defaultdict[Departure, list[TestStatistic]] = defaultdict(list)
    for draw, row_view in enumerate(iter_completed_rows(columns, rows, len(state))):
        terms = evaluate_design(row_view, psi_exprs)
        basis = compute_orthonormal_basis(np.c_[np.ones(len(rows)), terms - terms.mean(axis=0)])
        projected = residuals[draw] - basis @ (basis.T @ residuals[draw])
        for name in sorted(factor.parents):
            added = evaluate_design(row_view, candidate_terms.get_main_effect(name).exprs)
            tests[Departure(DepartureKind.ZERO_PROBABILITY, name)].append(
                run_clustered_terms_test(basis, projected, added, cluster_codes)
            )
    return {"zeros": select_most_significant(tests, len(tests))}
