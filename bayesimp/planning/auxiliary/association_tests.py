"""Tests of whether a candidate predicts an incomplete column, and its missingness.

Both are regressions on the candidate given the modelled columns. If the candidate drives the
missingness, the regression of the column on it still holds in the observed rows, and the reverse
regression does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.special import fdtrc, ndtri

from bayesimp.data.table import Column, Table

MIN_ROWS_PER_TERM = 8
MIN_RESIDUAL_DF = 5
MAX_PRODUCT_COLUMNS = 6
# A group with fewer clusters is adjusted for by indicators, since a sandwich variance needs many.
MIN_CLUSTERS = 10
# The share of the significance level for the linear test. The other tests divide the rest.
LINEAR_TEST_WEIGHT = 0.7
# A relation is non-linear if the linear terms have less than this share of the R², and the other
# terms add a chi-squared statistic of this size.
MAX_LINEAR_SHARE = 0.6
MIN_NONLINEAR_STATISTIC = 15


@dataclass(frozen=True, eq=False)
class SampledColumn:
    """A column in the sampled rows. Its matrices are centred, and zero where it is missing.

    `cluster_codes` is given for a cluster-level column.
    """

    column: Column
    values: np.ndarray
    cluster_codes: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: Table, column: Column, rows: np.ndarray) -> SampledColumn:
        level = table.measurement_levels.get(column.name)
        codes = None if level is None else table.groups[level].codes[rows]
        return cls(column, table.values[column.name][rows], codes)

    def mask_repeated_cells(self) -> SampledColumn:
        """This column, missing in all but one row of each cluster."""
        if self.cluster_codes is None:
            return self
        first_rows = np.unique(self.cluster_codes, return_index=True)[1]
        values = np.full(len(self.values), np.nan)
        values[first_rows] = self.values[first_rows]
        return SampledColumn(self.column, values)

    @cached_property
    def is_observed(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def _value_counts(self) -> tuple[np.ndarray, np.ndarray]:
        _, codes, counts = np.unique(
            self.values[self.is_observed], return_inverse=True, return_counts=True
        )
        return codes, counts

    @property
    def distinct_count(self) -> int:
        return len(self._value_counts[1])

    @property
    def is_quantitative(self) -> bool:
        return self.column.kind != "nominal" and self.distinct_count > 2

    @cached_property
    def linear_terms(self) -> np.ndarray:
        """Normal scores, or an indicator of every level, so that none is the reference."""
        codes, counts = self._value_counts
        if self.is_quantitative or len(counts) <= 2:
            scores = ndtri((counts.cumsum() - counts / 2) / max(counts.sum(), 1))
            return self._standardize(scores[codes, None])
        return self._standardize(codes[:, None] == np.arange(len(counts)))

    @cached_property
    def curved_terms(self) -> np.ndarray:
        if not self.is_quantitative:
            return self.linear_terms[:, :0]
        return self._standardize(self.linear_terms[self.is_observed] ** [2, 3])

    @cached_property
    def raw_terms(self) -> np.ndarray:
        """The terms of a linear model in the column's units."""
        if not self.is_quantitative:
            return self.linear_terms
        return self._standardize(self.values[self.is_observed, None])

    def _standardize(self, observed: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(self.values), observed.shape[1]))
        if self.distinct_count > 1:
            sds = observed.std(axis=0)
            matrix[self.is_observed] = (observed - observed.mean(axis=0)) / np.where(sds, sds, 1)
        return matrix


@dataclass(frozen=True)
class Association:
    """`r_squared` is the partial R², adjusted for the degrees of freedom.

    `is_nonlinear` means that the response's mean depends mainly on curves or interactions.
    """

    p_value: float = 1.0
    r_squared: float = 0.0
    is_nonlinear: bool = False


def compute_orthonormal_basis(matrix: np.ndarray) -> np.ndarray:
    """A basis of the span of `matrix`, whose columns have mean squares of about 1 or less."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    is_kept = eigenvalues > 1e-9 * len(matrix)
    return matrix @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))


class PartialRegression:
    """The regression of `responses` on `covariates` in the rows of `mask`.

    `groups` holds the cluster codes of each group, in all sampled rows.
    """

    def __init__(
        self,
        responses: np.ndarray,
        covariates: Sequence[SampledColumn],
        mask: np.ndarray,
        groups: Sequence[np.ndarray],
    ) -> None:
        self.mask = mask
        groups = [np.unique(codes[mask], return_inverse=True)[1] for codes in groups]
        self._groups = [codes for codes in groups if codes.max() + 1 >= MIN_CLUSTERS]
        indicators = [np.eye(c.max() + 1)[c] for c in groups if c.max() + 1 < MIN_CLUSTERS]
        self._modifiers = [c.raw_terms[mask] for c in covariates]
        terms = [np.ones((mask.sum(), 1)), *indicators, *self._modifiers]
        terms += [~c.is_observed[mask, None] for c in covariates if not c.is_observed[mask].all()]
        if sum(each.shape[1] for each in self._modifiers) > MAX_PRODUCT_COLUMNS:
            self._modifiers = []
        quantitative = [c for c in covariates if c.is_quantitative]
        curves = [np.c_[c.linear_terms, c.curved_terms][mask] for c in quantitative]
        products = [_multiply_terms(*pair) for pair in combinations(self._modifiers, 2)]
        for optional_terms in (curves, products):
            term_count = sum(each.shape[1] for each in [*terms, *optional_terms])
            if MIN_ROWS_PER_TERM * term_count <= mask.sum():
                terms += optional_terms
        self._basis = compute_orthonormal_basis(np.hstack(terms))
        residuals = self._residualize(responses[mask])
        self.residuals = residuals[:, (residuals**2).mean(axis=0) > 1e-9]

    def test_candidate(self, candidate: SampledColumn, tests_variance: bool) -> Association:
        """Combine linear, curved and interaction tests by a weighted Bonferroni correction."""
        linear_terms = candidate.linear_terms[self.mask]
        blocks = [(self.residuals, np.c_[linear_terms, candidate.curved_terms[self.mask]])]
        if self._modifiers and linear_terms.shape[1] == 1:
            products = linear_terms * np.hstack(self._modifiers)
            blocks.append((self.residuals, np.c_[linear_terms, products]))
        mean_block_count = len(blocks)
        if tests_variance:
            blocks.append((self._residualize(self.residuals**2), linear_terms))
        linear = self._test_terms(self.residuals, linear_terms)
        results = [Association(linear.p_value / LINEAR_TEST_WEIGHT, linear.r_squared)]
        for responses, terms in blocks:
            result = self._test_terms(responses, terms)
            p_value = result.p_value * len(blocks) / (1 - LINEAR_TEST_WEIGHT)
            results.append(Association(p_value, result.r_squared))
        best = min(results, key=lambda result: (result.p_value, -result.r_squared))
        mean_r_squared = max(result.r_squared for result in results[: 1 + mean_block_count])
        is_nonlinear = (
            linear.r_squared < MAX_LINEAR_SHARE * mean_r_squared
            and len(linear_terms) * (mean_r_squared - linear.r_squared) > MIN_NONLINEAR_STATISTIC
        )
        return Association(min(best.p_value, 1), best.r_squared, is_nonlinear)

    def _residualize(self, matrix: np.ndarray) -> np.ndarray:
        return matrix - self._basis @ (self._basis.T @ matrix)

    def _test_terms(self, responses: np.ndarray, terms: np.ndarray) -> Association:
        """An F test for each response, divided by the design effect of each group (Rao-Scott)."""
        basis = compute_orthonormal_basis(self._residualize(terms))
        term_count = basis.shape[1]
        df = len(basis) - self._basis.shape[1] - term_count
        if not term_count or df < MIN_RESIDUAL_DF or not responses.size:
            return Association()
        coefficients = basis.T @ responses
        errors = responses - basis @ coefficients
        total = np.maximum((responses**2).sum(axis=0), 1e-12)
        variance = np.maximum((errors**2).sum(axis=0), 1e-12 * total) / df
        statistic = (coefficients**2).sum(axis=0) / (term_count * variance)
        effect = (basis**2).sum(axis=1) @ errors**2 / (term_count * variance)
        p_values = fdtrc(term_count, df, statistic / np.maximum(effect, 1))
        for codes in self._groups:
            cluster_count = codes.max() + 1
            squared_sums = [
                sum((np.bincount(codes, term * error) ** 2).sum() for term in basis.T)
                for error in errors.T
            ]
            effect = squared_sums / (term_count * variance) * cluster_count / (cluster_count - 2)
            cluster_df = min(df, cluster_count - 2)
            p_values = np.maximum(
                p_values, fdtrc(term_count, cluster_df, statistic / np.maximum(effect, 1))
            )
        r_squared = 1 - variance * (df + term_count) / total
        return Association(float(p_values.min()) * len(p_values), max(float(r_squared.max()), 0))


def _multiply_terms(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)
