"""Least squares on blocks of standardized columns: forward selection, and ridge scales."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesimp.data.table import Table
from bayesimp.numerics.normal import compute_normal_scores
from bayesimp.planning.specification_tests import compute_orthonormal_basis

MAX_SAMPLE_ROWS = 20_000
MAX_REGRESSION_ROWS = 3_000
# A number with a value beyond this many SDs is replaced by its normal scores.
MAX_STANDARD_SCORE = 4.5
# The variances that a ridge's predictors may explain together, relative to the residual variance.
SIGNAL_RATIOS = np.geomspace(0.005, 20, 37)
# A ridge scale is estimated on at most this many rows or this many columns.
MAX_RIDGE_RANK = 400
# The fraction of a variance below which it counts as explained.
VARIANCE_TOLERANCE = 1e-6


class RidgeEstimate(NamedTuple):
    """The posterior mean of the standardized slopes' variance, relative to the residual variance.

    `log_bayes_factor` compares the model with one in which the slopes explain next to nothing.
    """

    variance: float
    log_bayes_factor: float


class BlockMatrix:
    """A block of standardized columns for each name, with 0 for a missing value.

    A number has one column and a factor one for each level, so no reference level matters. `rows`
    is a random sample of the table's rows, in an order that depends only on their values.
    """

    def __init__(self, table: Table, names: Collection[str], categorical: Collection[str]) -> None:
        self.table = table
        self.names = sorted(names)
        values = {name: _relabel_levels(table, name) for name in self.names}
        order = np.lexsort(list(values.values()))
        self.rows = np.random.default_rng(0).permutation(order)[:MAX_SAMPLE_ROWS]
        self.factors = {name for name in names if table.columns[name].levels or name in categorical}
        self.blocks = {
            name: _standardize_column(values[name][self.rows], name in self.factors)
            for name in self.names
        }

    def count_slopes(self, name: str) -> int:
        return max(self.blocks[name].shape[1] - (name in self.factors), 1)

    def select_rows(self, mask: np.ndarray) -> np.ndarray:
        """Indices into `rows` of some of the table rows in `mask`."""
        return np.flatnonzero(mask[self.rows])[:MAX_REGRESSION_ROWS]


def _relabel_levels(table: Table, name: str) -> np.ndarray:
    """The column's values, with unordered levels numbered by their sorted labels."""
    column = table.columns[name]
    if column.kind != "nominal":
        return table.values[name]
    ranks = np.append(np.argsort(np.argsort(column.levels)), np.nan)
    return ranks[np.nan_to_num(table.values[name], nan=-1).astype(int)]


def _standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _standardize_column(values: np.ndarray, is_factor: bool) -> np.ndarray:
    is_observed = ~np.isnan(values)
    observed = values[is_observed]
    levels, counts = np.unique(observed, return_counts=True)
    if len(levels) < 2:
        return np.zeros((len(values), 1), np.float32)
    if is_factor:
        proportions = counts / len(observed)
        scores = ((observed[:, None] == levels) - proportions) / np.sqrt(proportions)
    else:
        scores = _standardize_values(observed)[:, None]
        if np.abs(scores).max() > MAX_STANDARD_SCORE:
            scores = _standardize_values(compute_normal_scores(observed))[:, None]
    block = np.zeros((len(values), scores.shape[1]), np.float32, order="F")
    block[is_observed] = scores
    return block


class StepwiseRegression:
    """Of the columns of `response` on the blocks of some `candidates`, in the sample's `rows`."""

    def __init__(
        self, matrix: BlockMatrix, candidates: Sequence[str], rows: np.ndarray, response: np.ndarray
    ) -> None:
        self.candidates = sorted(candidates)
        self.selected: list[str] = []
        self.slope_counts = np.array([matrix.count_slopes(name) for name in self.candidates])
        blocks = [matrix.blocks[name].T for name in self.candidates]
        self._block_indices = np.repeat(range(len(blocks)), list(map(len, blocks)))
        # A row for each column of the blocks, so that selecting and summing are contiguous.
        self._design = np.concatenate([each.take(rows, axis=1) for each in blocks], dtype=float)
        self._design -= self._design.mean(axis=1, keepdims=True)
        self._residuals = response - response.mean(axis=0, dtype=float)
        # The design's products with the residuals and with the basis.
        self._products = self._design @ self._residuals
        self._projections = np.zeros((len(self._design), 0))
        self._response_df = max(response.shape[1] - 1, 1)
        self._total_squares = max(np.sum(self._residuals**2), 1e-300)
        self._basis = np.zeros((len(rows), 0))
        self._initial_squares = self._sum_by_block(np.vecdot(self._design, self._design))
        self._remaining_squares = self._initial_squares.copy()
        self.marginal_ratios = self.compute_variance_ratios()

    @property
    def residual_df(self) -> int:
        return max(len(self._basis) - 1 - self._basis.shape[1], 1)

    @property
    def residual_fraction(self) -> float:
        """The residual variance over that of the response."""
        return float(self._residual_squares / self._total_squares * len(self._basis)) / (
            self.residual_df + 1
        )

    @property
    def _residual_squares(self) -> float:
        return max(float(np.sum(self._residuals**2)), VARIANCE_TOLERANCE * self._total_squares)

    def _sum_by_block(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._block_indices, values)

    def compute_variance_ratios(self) -> np.ndarray:
        """Each candidate's F statistic given the selected ones, which is 0 if they span it."""
        products = self._sum_by_block((self._products**2).sum(axis=1))
        is_spanned = self._remaining_squares <= VARIANCE_TOLERANCE * self._initial_squares
        explained = products * self.slope_counts
        explained /= np.where(is_spanned, np.inf, self._remaining_squares)
        return self._convert_to_ratios(explained, self.slope_counts)

    def _convert_to_ratios(self, explained: np.ndarray, df: np.ndarray | int) -> np.ndarray:
        squares = self._residual_squares
        unexplained = np.maximum(squares - explained, VARIANCE_TOLERANCE * squares)
        return explained / df / (unexplained / np.maximum(self.residual_df - df, 1))

    def _compute_p_values(self, ratios: np.ndarray, df: np.ndarray | int) -> np.ndarray:
        residual_df = np.maximum(self.residual_df - df, 1)
        return special.fdtrc(df * self._response_df, residual_df * self._response_df, ratios)

    def test_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's F statistic and p-value given the selected ones."""
        ratios = self.compute_variance_ratios()
        return ratios, self._compute_p_values(ratios, self.slope_counts)

    def test_curvatures(self) -> np.ndarray:
        """The p-value of each number's square, less its regression on the number.

        It finds relations that have no linear part.
        """
        is_number = np.bincount(self._block_indices) == 1
        numbers = self._design[is_number[self._block_indices]]
        squares = numbers * numbers
        squares -= squares.mean(axis=1, keepdims=True)
        slopes = np.vecdot(squares, numbers) / (self._initial_squares[is_number] + 1e-300)
        squares -= numbers * slopes[:, None]
        lengths = np.vecdot(squares, squares)
        explained = np.zeros(len(self.candidates))
        explained[is_number] = ((squares @ self._residuals) ** 2).sum(axis=1)
        explained[is_number] /= np.where(lengths > 1e-6, lengths, np.inf)
        ratios = self._convert_to_ratios(explained, 1)
        return self._compute_p_values(ratios, 1)

    def add_predictor(self, name: str) -> None:
        in_block = self._block_indices == self.candidates.index(name)
        block = self._design[in_block].T
        remainder = block - self._basis @ self._projections[in_block].T
        basis = compute_orthonormal_basis(remainder, 1e3 * np.linalg.norm(block, axis=0))
        projections = self._design @ basis
        effects = basis.T @ self._residuals
        self._basis = np.vstack([self._basis.T, basis.T]).T
        self._projections = np.hstack([self._projections, projections])
        self._residuals = self._residuals - basis @ effects
        self._products = self._products - projections @ effects
        self._remaining_squares -= self._sum_by_block((projections**2).sum(axis=1))
        self.selected.append(name)

    def find_best_candidate(self, level: float, max_slopes: float = np.inf) -> str | None:
        """The most significant one below the p-value `level` that has at most `max_slopes`."""
        ratios, p_values = self.test_candidates()
        is_eligible = (p_values < level) & (self.slope_counts <= max_slopes)
        is_eligible[[self.candidates.index(name) for name in self.selected]] = False
        if not is_eligible.any():
            return None
        # Among p-values that underflow to 0, the explained variance decides.
        order = np.lexsort([-ratios * self.slope_counts, p_values])
        return self.candidates[order[is_eligible[order]][0]]

    def estimate_ridge(self, names: Collection[str]) -> RidgeEstimate:
        """For the slopes of `names` in a normal hierarchical model, given the selected ones."""
        is_shrunk = np.isin(self.candidates, list(names))[self._block_indices]
        total_row_count = len(self._basis)
        row_count = total_row_count if is_shrunk.sum() <= MAX_RIDGE_RANK else MAX_RIDGE_RANK
        transposed = self._design[is_shrunk, :row_count]
        transposed -= self._projections[is_shrunk] @ self._basis[:row_count].T
        design = transposed.T
        residuals = self._residuals[:row_count]
        if design.shape[1] <= len(design):
            eigenvalues, vectors = np.linalg.eigh(design.T @ design)
            products = ((vectors.T @ (design.T @ residuals)) ** 2).sum(axis=1)
        else:
            eigenvalues, vectors = np.linalg.eigh(design @ design.T)
            products = eigenvalues * ((vectors.T @ residuals) ** 2).sum(axis=1)
        column_count = max(eigenvalues.sum() / len(design), 1.0)
        variances = SIGNAL_RATIOS[:, None] / column_count
        inflations = 1 + variances * np.maximum(eigenvalues, 0)
        squares = np.sum(residuals**2) - (variances * products / inflations).sum(axis=1)
        df = self.residual_df * len(design) / total_row_count
        deviances = np.log(inflations).sum(axis=1) + df * np.log(np.maximum(squares, 1e-300))
        log_likelihoods = -self._response_df * deviances / 2
        return RidgeEstimate(
            float(special.softmax(log_likelihoods) @ variances[:, 0]),
            float(special.logsumexp(log_likelihoods - log_likelihoods[0], b=1 / len(variances))),
        )
