"""Tests of the ways in which residuals depart from a regression: terms, scale and shape.

They choose a conditional before a fit, and check it afterwards.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
from scipy import special, stats

from bayesimp.data.table import Table
from bayesimp.errors import Error
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import Expr, apply_operation
from bayesimp.formula.parser import parse_formula
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.numerics.linear_algebra import MIN_GRAM_EIGENVALUE
from bayesimp.numerics.moments import compute_kurtosis, compute_skewness

# With fewer distinct values than this, a number has no curve beyond its square.
MIN_SPLINE_VALUES = 12
MAX_INTERACTIONS = 40
MAX_INTERACTION_COLUMNS = 12
# Tails on both sides are long if the excess kurtosis is over this, which is the Laplace's.
HEAVY_TAIL_KURTOSIS = 3.0
# A basis spans a candidate term if it leaves less than this fraction of its variance.
MIN_SCREENED_EIGENVALUE = 1e-10


@dataclass(frozen=True)
class CandidateTerm:
    """Terms that might be added. `columns` lists the columns that they read."""

    text: str
    columns: tuple[str, ...]
    exprs: tuple[Expr, ...]
    is_spline: bool = False  # it replaces the linear term

    def __str__(self) -> str:
        return (
            f"a curve in {self.columns[0]}"
            if len(self.columns) == 1
            else f"an interaction of {' and '.join(self.columns)}"
        )


class CandidateTerms:
    """The candidates of each column, built once for all conditionals."""

    def __init__(self, table: Table, categorical: set[str]) -> None:
        self.table = table
        self.categorical = categorical
        self._expr_cache: dict[str, tuple[Expr, ...]] = {}
        # Copies share these caches.
        self._log_term_cache: dict[tuple[str, bool], str] = {}
        self._distinct_counts: dict[str, int] = {}
        self._interaction_cache: dict[tuple[str, str], CandidateTerm] = {}
        self.log_terms: Mapping[str, str] = {}

    def with_log_transforms(
        self, names: Sequence[str], positive: Collection[str]
    ) -> CandidateTerms:
        """A copy with the log of each long-tailed column, or its arcsinh if it is signed."""
        other = copy(self)
        log_terms = {}
        for name in names:
            key = name, name in positive
            if key not in self._log_term_cache:
                self._log_term_cache[key] = self._format_log_term(*key)
            if text := self._log_term_cache[key]:
                log_terms[name] = text
        other.log_terms = log_terms
        return other

    def _format_log_term(self, name: str, is_positive: bool) -> str:
        """Empty unless the column has a long tail."""
        if self._count_distinct_numbers(name) <= 2:
            return ""
        x = self.table.get_observed_values(name)
        has_zero_minimum = len(x) == len(self.table) and x.min() == 0
        if (is_positive or has_zero_minimum) and is_right_skewed(x):
            return f"{'log1p' if has_zero_minimum else 'log'}({quote_if_needed(name)})"
        if x.min() < 0 and (is_right_skewed(x) or compute_kurtosis(x) > HEAVY_TAIL_KURTOSIS):
            centre = np.median(x)
            scale = np.median(np.abs(x - centre)[x != centre])
            return (
                f"arcsinh(({quote_if_needed(name)} {'+-'[int(centre > 0)]} "
                f"{abs(centre):.4g}) / {scale:.2g})"
            )
        return ""

    def _count_distinct_numbers(self, name: str) -> int:
        """Among the first 5,000 observed values. It is 0 for a categorical column."""
        if self.table.columns[name].levels or name in self.categorical:
            return 0
        if name not in self._distinct_counts:
            observed = self.table.get_observed_values(name)
            self._distinct_counts[name] = len(np.unique(observed[:5000]))
        return self._distinct_counts[name]

    def build_candidate(self, text: str, name: str, spline: bool = False) -> CandidateTerm:
        if text not in self._expr_cache:
            self._expr_cache[text] = ()
            other = next(n for n in self.table.columns if n != name)
            with suppress(Error):  # such as tied knots
                formula = parse_formula(f"{quote_if_needed(other)} ~ {text}", [other, name])
                self._expr_cache[text] = tuple(
                    f.expr for f in build_design(formula, self.table).features
                )
        return CandidateTerm(text, (name,), self._expr_cache[text], spline)

    def get_main_effect(self, name: str) -> CandidateTerm:
        text = f"C({quote_if_needed(name)})" if name in self.categorical else quote_if_needed(name)
        return self.build_candidate(self.log_terms.get(name, text), name)

    def get_nonlinear_terms(self, name: str, positive: bool) -> list[CandidateTerm]:
        distinct = self._count_distinct_numbers(name)
        if distinct <= 2:
            return []
        x = self.get_main_effect(name).text
        candidates = [self.build_candidate(f"I({x}**2)", name)]
        if distinct >= MIN_SPLINE_VALUES:
            candidates += (
                [self.build_candidate(f"log({x})", name)]
                if positive and name not in self.log_terms
                else []
            )
            candidates += [self.build_candidate(f"ns({x}, df={df})", name, True) for df in (4, 8)]
        return [candidate for candidate in candidates if candidate.exprs]

    def screen_interactions(
        self, names: Sequence[str], matrices: Mapping[str, np.ndarray], residuals: np.ndarray
    ) -> Iterator[CandidateTerm]:
        """Those of the pairs of `names` that correlate most with the residuals."""
        pairs = [
            (a, b)
            for a, b in combinations(names, 2)
            if matrices[a].shape[1] * matrices[b].shape[1] <= MAX_INTERACTION_COLUMNS
        ]
        if len(pairs) > MAX_INTERACTIONS:
            standardized = np.hstack([matrices[name] for name in names])
            standardized = (standardized - standardized.mean(axis=0)) / np.maximum(
                standardized.std(axis=0), 1e-300
            )
            starts = np.cumsum([0, *(matrices[name].shape[1] for name in names)])[:-1]
            strength = np.abs(standardized.T @ (standardized * residuals[:, None]))
            strength = np.maximum.reduceat(np.maximum.reduceat(strength, starts), starts, axis=1)
            indices = {name: k for k, name in enumerate(names)}
            pairs = sorted(pairs, key=lambda pair: -strength[indices[pair[0]], indices[pair[1]]])
        main_effects = {name: self.get_main_effect(name) for name in names}
        for a, b in pairs[:MAX_INTERACTIONS]:
            yield self._build_interaction(main_effects[a], main_effects[b])

    def _build_interaction(self, left: CandidateTerm, right: CandidateTerm) -> CandidateTerm:
        key = left.text, right.text
        if key not in self._interaction_cache:
            exprs = tuple(
                apply_operation("multiply", *operands)
                for operands in product(left.exprs, right.exprs)
            )
            columns = left.columns + right.columns
            self._interaction_cache[key] = CandidateTerm(":".join(key), columns, exprs)
        return self._interaction_cache[key]


def is_right_skewed(x: np.ndarray) -> bool:
    """Whether the skewness is over 1."""
    return compute_skewness(x) > 1


def compute_orthonormal_basis(matrix: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
    """A basis of the columns' span, less what is rounding beside the columns' `sizes`."""
    gram = matrix.T @ matrix
    sizes = np.maximum(np.sqrt(np.diag(gram)) if sizes is None else sizes, 1e-150)
    if 0 < matrix.shape[1] < len(matrix):
        eigenvalues, eigenvectors = np.linalg.eigh(gram / sizes / sizes[:, None])
        if eigenvalues[0] > MIN_GRAM_EIGENVALUE:
            weights = (eigenvectors / np.sqrt(eigenvalues))[:, ::-1] / sizes[:, None]
            return (weights.T @ matrix.T).T
    left, singular, _ = np.linalg.svd(matrix / sizes, full_matrices=False)
    return left[:, singular > 1e-7]


def run_added_terms_test(
    basis: np.ndarray, residuals: np.ndarray, terms: np.ndarray, min_variance: float = 0.0
) -> tuple[float, float]:
    """The log p-value for adding terms to least squares, and the gain in log likelihood a row.

    It is the more cautious of the usual test and one that is robust to heteroscedasticity. The
    usual one takes the variance to be at least `min_variance`.
    """
    terms = terms - terms.mean(axis=0) * _has_constant(basis)
    added_basis = compute_orthonormal_basis(
        terms - basis @ (basis.T @ terms), np.linalg.norm(terms, axis=0)
    )
    rank = added_basis.shape[1]
    residual_df = len(residuals) - basis.shape[1] - added_basis.shape[1]
    if not rank or residual_df < 10:
        return 0.0, 0.0
    effects = added_basis.T @ residuals
    new_residuals = residuals - added_basis @ effects
    leverage = np.minimum((basis**2).sum(axis=1) + (added_basis**2).sum(axis=1), 0.9)
    scores = added_basis * (new_residuals / np.sqrt(1 - leverage))[:, None]
    variance = max(new_residuals @ new_residuals / residual_df, 1e-300)
    robust = effects @ np.linalg.solve(scores.T @ scores + 1e-9 * variance * np.eye(rank), effects)
    p_value = special.fdtrc(
        rank, residual_df, min(effects @ effects / max(variance, min_variance), robust) / rank
    )
    gain = 0.5 * np.log(max(residuals @ residuals, 1e-300) / (variance * residual_df))
    return float(np.log(max(p_value, 1e-300))), float(gain)


def screen_added_terms(
    basis: np.ndarray, residuals: np.ndarray, terms: np.ndarray, min_variance: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The usual test of `run_added_terms_test`, for `terms` shaped (candidates, terms, rows).

    It returns a lower bound on each candidate's p-value, and its gain. `residuals` are orthogonal
    to `basis`. The terms should be centred, since their Gram matrices are updated by subtraction.
    """
    count, size, row_count = terms.shape
    flat = terms.reshape(-1, row_count)
    projections = (flat @ basis).reshape(count, size, -1)
    effects = (flat @ residuals).reshape(count, size)
    if size == 1:
        squares = np.maximum(np.vecdot(terms, terms), 1e-300)
        eigenvalues = 1 - np.vecdot(projections, projections) / squares
        effects = effects / np.sqrt(squares)
    else:
        grams = terms @ terms.mT
        norms = np.maximum(np.sqrt(np.diagonal(grams, axis1=1, axis2=2)), 1e-150)
        grams = (grams - projections @ projections.mT) / (norms[:, :, None] * norms[:, None, :])
        eigenvalues, eigenvectors = np.linalg.eigh(grams)
        effects = np.vecmat(effects / norms, eigenvectors)
    is_independent = eigenvalues > MIN_SCREENED_EIGENVALUE
    eigenvalues = np.maximum(eigenvalues, MIN_SCREENED_EIGENVALUE)
    explained = (is_independent * effects**2 / eigenvalues).sum(axis=1)
    ranks = np.maximum(is_independent.sum(axis=1), 1)
    residual_df = np.maximum(row_count - basis.shape[1] - ranks, 1)
    total = max(residuals @ residuals, 1e-280)
    remainder = np.maximum(total - explained, 1e-16 * total)
    variance = np.maximum(remainder / residual_df, min_variance)
    p_values = special.fdtrc(ranks, residual_df, explained / (variance * ranks))
    return p_values, 0.5 * np.log(total / remainder)


def _has_constant(basis: np.ndarray) -> bool:
    return bool(np.abs(basis @ basis.sum(axis=0) - 1).max() < 1e-5)


def run_glejser_test(residuals: np.ndarray, terms: np.ndarray) -> tuple[float, float]:
    """As `run_added_terms_test`, for the size of the residuals."""
    size = np.abs(residuals)
    return run_added_terms_test(
        np.full((len(size), 1), len(size) ** -0.5), size - size.mean(), terms
    )


def run_normality_test(residuals: np.ndarray) -> float:
    """The log p-value of skewness and kurtosis together (D'Agostino and Pearson)."""
    return float(np.log(max(stats.normaltest(residuals).pvalue, 1e-300)))
