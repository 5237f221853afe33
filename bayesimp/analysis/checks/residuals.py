"""Tests of a conditional's residuals in completed data.

At a draw of the parameters and missing values, a correct conditional's normal scores are
independent and standard normal under any missingness mechanism. So ordinary tests hold there, as
they do not on the observed rows alone.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtr, ndtri

from bayesimp.analysis.checks.added_terms import AddedTermsTester
from bayesimp.analysis.checks.departures import (
    Departure,
    ResidualTestResult,
    TestStatistic,
    find_cluster_codes,
    select_most_significant,
)
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import Columns, RowView
from bayesimp.families.alternatives import DepartureKind
from bayesimp.formula.expression import Expr
from bayesimp.inference.update_blocks import sort_rows_by_block
from bayesimp.planning.specification_tests import (
    CandidateTerm,
    CandidateTerms,
    compute_orthonormal_basis,
    run_normality_test,
)
from bayesimp.posterior import PosteriorDraws

MIN_ROWS = 20
MAX_ROWS = 3_000


def compute_quantile_residuals(
    draws: PosteriorDraws, factor: Factor, state: np.ndarray, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that inform the conditional, and each one's score at each draw."""
    table = draws.table
    row_order = sort_rows_by_block(table, np.arange(len(table)), np.zeros(len(table)))
    rows = RowView(columns, row_order)
    y = rows.evaluate_term(factor.response.expr)
    eta, extra = factor.compute_predictors(state, rows)
    uniforms = draws.create_rng("scores").random((len(state), len(row_order)))
    with np.errstate(all="ignore"):
        lower_cdf = _compute_cdf_left(factor, y, eta, extra)
        cdf = lower_cdf + uniforms * (factor.distribution.cdf(y, eta, extra) - lower_cdf)
    selected = np.flatnonzero(draws.strategies.get_likelihood_mask(factor.name)[row_order])
    selected = selected[:: len(selected) // MAX_ROWS + 1]
    return row_order[selected], ndtri(np.clip(cdf[:, selected], 1e-12, 1 - 1e-12))


def _compute_cdf_left(
    factor: Factor, y: np.ndarray, eta: np.ndarray, extra: np.ndarray
) -> np.ndarray:
    """P(Y < y)."""
    family = factor.distribution
    if family.is_discrete:
        return family.cdf(y - 1, eta, extra)
    is_point_mass = factor.conditional.family.mask_point_masses(y)
    return family.cdf(y - 1e-6 * factor.response.scale * is_point_mass, eta, extra)


def iter_completed_rows(columns: Columns, rows: np.ndarray, draw_count: int) -> Iterator[RowView]:
    for draw in range(draw_count):
        yield RowView({name: v[draw] if v.ndim > 1 else v for name, v in columns.items()}, rows)


def evaluate_design(rows: RowView, exprs: Sequence[Expr]) -> np.ndarray:
    """A matrix with a column for each of `exprs`."""
    return np.array([rows.evaluate_term(expr) for expr in exprs]).reshape(-1, len(rows.indices)).T


def find_candidate_terms(
    candidate_terms: CandidateTerms, names: Sequence[str], rows: RowView, residuals: np.ndarray
) -> tuple[list[CandidateTerm], float]:
    """The curves and interactions of `names` to test, and their Bonferroni factor."""
    curves = [
        curve
        for name in names
        for curve in candidate_terms.get_nonlinear_terms(name, positive=False)
    ]
    main_effects = {
        name: evaluate_design(rows, candidate_terms.get_main_effect(name).exprs) for name in names
    }
    interactions = candidate_terms.screen_interactions(names, main_effects, residuals)
    return [*curves, *interactions], len(curves) / 2 + len(names) * (len(names) - 1) / 2


def run_residual_tests(
    factor: Factor,
    candidate_terms: CandidateTerms,
    rows: np.ndarray,
    scores: np.ndarray,
    columns: Columns,
) -> dict[str, ResidualTestResult]:
    """For "terms" and, unless the response has only levels, "spread" and "shape"."""
    if len(rows) < MIN_ROWS:
        return {}
    names = sorted(factor.parents)
    cluster_codes = find_cluster_codes(candidate_terms.table, rows)
    bases = []
    for row_view in iter_completed_rows(columns, rows, len(scores)):
        terms = evaluate_design(row_view, [feature.expr for feature in factor.conditional.features])
        bases.append(
            compute_orthonormal_basis(np.c_[np.ones(len(rows)), terms - terms.mean(axis=0)])
        )
    residuals = [z - basis @ (basis.T @ z) for z, basis in zip(scores, bases, strict=True)]
    first_rows = next(iter_completed_rows(columns, rows, 1))
    candidates, term_count = find_candidate_terms(candidate_terms, names, first_rows, residuals[0])
    added_terms = {Departure.from_term(candidate): candidate.exprs for candidate in candidates}
    tester = AddedTermsTester(columns, rows, cluster_codes)
    tests = {"terms": tester.run_tests(added_terms, bases, residuals)}
    if not factor.response.levels:
        dispersion = Departure(
            DepartureKind.OVERDISPERSION if scores.var() > 1 else DepartureKind.UNDERDISPERSION
        )
        main_effects = {
            Departure(DepartureKind.HETEROSCEDASTICITY, name): (
                candidate_terms.get_main_effect(name).exprs
            )
            for name in names
        }
        constants = [np.full((len(rows), 1), len(rows) ** -0.5)] * len(scores)
        sizes = [np.abs(z) - np.abs(z).mean() for z in scores]  # Glejser's test
        tests["spread"] = {dispersion: list(map(_test_unit_variance, scores))}
        tests["spread"] |= tester.run_tests(main_effects, constants, sizes)
        shape = Departure(_classify_shape(scores))
        tests["shape"] = {shape: [(run_normality_test(z), np.inf) for z in scores]}
    test_counts = {"terms": term_count, "spread": len(names) + 1, "shape": 1}
    return {
        kind: select_most_significant(results, test_counts[kind])
        for kind, results in tests.items()
        if results
    }


def _test_unit_variance(z: np.ndarray) -> TestStatistic:
    """A family with no scale parameter can leave scores of another variance."""
    cdf = chdtr(len(z), z @ z)
    ratio = z @ z / len(z)
    return np.log(max(2 * min(cdf, 1 - cdf), 1e-300)), (ratio - 1 - np.log(ratio)) / 2


def _classify_shape(scores: np.ndarray) -> DepartureKind:
    z = (scores - scores.mean()) / scores.std()
    skew = (z**3).mean()
    excess = (z**4).mean() - 3
    if max(abs(skew) * 2, skew**2 * 4) > abs(excess):
        return DepartureKind.SKEW
    return DepartureKind.HEAVY_TAILS if excess > 0 else DepartureKind.LIGHT_TAILS
