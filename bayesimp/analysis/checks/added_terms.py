"""Tests of many candidate terms against the residuals of several completed data sets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from bayesimp.analysis.checks.departures import (
    Departure,
    TestStatistic,
    compute_sort_key,
    run_cluster_score_test,
)
from bayesimp.factors.rows import Columns, RowView
from bayesimp.formula.expression import Expr
from bayesimp.planning.specification_tests import (
    compute_orthonormal_basis,
    run_added_terms_test,
    screen_added_terms,
)

# The values of candidate terms, in all data sets, that are held at once.
MAX_CHUNK_VALUES = 1_000_000
# A bound on a log p-value is lowered by this, which exceeds its rounding error.
BOUND_MARGIN = 1e-6

type AddedTerms = Mapping[Departure, Sequence[Expr]]


def run_clustered_terms_test(
    basis: np.ndarray, residuals: np.ndarray, terms: np.ndarray, cluster_codes: list[np.ndarray]
) -> TestStatistic:
    """The most cautious of the tests for independent rows and for each group's clusters."""
    log_p_value, gain = run_added_terms_test(basis, residuals, terms)
    if cluster_codes:
        terms = terms - terms.mean(axis=0)
        added = compute_orthonormal_basis(
            terms - basis @ (basis.T @ terms), np.linalg.norm(terms, axis=0)
        )
        for codes in cluster_codes:
            log_p_value = max(
                log_p_value, run_cluster_score_test(added * residuals[:, None], codes)
            )
    return log_p_value, gain


@dataclass(frozen=True, eq=False)
class AddedTermsTester:
    """Tests terms in `rows` of the `columns`, which have an axis of data sets where incomplete."""

    columns: Columns
    rows: np.ndarray
    cluster_codes: list[np.ndarray]

    def run_tests(
        self, candidates: AddedTerms, bases: Sequence[np.ndarray], residuals: Sequence[np.ndarray]
    ) -> dict[Departure, list[TestStatistic]]:
        """Each data set's statistic, for the candidates that `select_most_significant` may select.

        By branch and bound: a candidate is skipped if even the bound on its p-value ranks lower.
        Each of `bases` must span the constant.
        """
        results: dict[Departure, list[TestStatistic]] = {}

        def run_candidate(departure: Departure) -> None:
            terms = self._evaluate_terms([candidates[departure]], len(bases))[:, 0]
            results[departure] = [
                run_clustered_terms_test(basis, values, added.T, self.cluster_codes)
                for basis, values, added in zip(bases, residuals, terms, strict=True)
            ]

        bounds = self._compute_key_bounds(candidates, bases, residuals)
        keys: dict[Departure, tuple[float, float]] = {}
        for departure in sorted(candidates, key=bounds.__getitem__):
            if keys and bounds[departure] > min(keys.values()):
                break
            run_candidate(departure)
            keys[departure] = compute_sort_key(*np.median(results[departure], axis=0))
        # A smaller term of the same columns may be reported in place of the most significant.
        best_key = min(keys.values(), default=None)
        best_columns = {d.term.columns for d, key in keys.items() if d.term and key == best_key}
        for departure in candidates.keys() - results.keys():
            if departure.term and departure.term.columns in best_columns:
                run_candidate(departure)
        return {departure: results[departure] for departure in candidates if departure in results}

    def _evaluate_terms(self, candidates: Sequence[Sequence[Expr]], count: int) -> np.ndarray:
        """For candidates of one size, shaped (`count` data sets, candidates, terms, rows)."""
        rows = RowView(self.columns, self.rows)
        terms = np.empty((count, len(candidates), len(candidates[0]), len(self.rows)))
        for candidate_index, exprs in enumerate(candidates):
            for term_index, expr in enumerate(exprs):
                terms[:, candidate_index, term_index] = rows.evaluate_term(expr)
        return terms

    def _compute_key_bounds(
        self, candidates: AddedTerms, bases: Sequence[np.ndarray], residuals: Sequence[np.ndarray]
    ) -> dict[Departure, tuple[float, float]]:
        """A lower bound on each candidate's `compute_sort_key`."""
        bounds = dict.fromkeys(candidates, (-np.inf, -np.inf))
        departures_by_size = defaultdict(list)
        for departure, exprs in candidates.items():
            if exprs:
                departures_by_size[len(exprs)].append(departure)
        for size, departures in departures_by_size.items():
            chunk_size = max(MAX_CHUNK_VALUES // (len(bases) * size * len(self.rows)), 1)
            for chunk in batched(departures, chunk_size, strict=False):
                terms = self._evaluate_terms([candidates[each] for each in chunk], len(bases))
                terms -= terms.mean(axis=-1, keepdims=True)
                statistics = np.array(
                    list(map(screen_added_terms, bases, residuals, terms, strict=True))
                )
                statistics[:, 0] = np.log(np.maximum(statistics[:, 0], 1e-300)) - BOUND_MARGIN
                medians = np.median(statistics, axis=0)
                bounds |= zip(chunk, map(compute_sort_key, *medians, strict=True), strict=True)
        return bounds
