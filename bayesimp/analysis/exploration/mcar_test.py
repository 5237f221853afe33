"""Little's (1988) test that values are missing completely at random."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from bayesimp.analysis.exploration.missing_patterns import (
    build_missing_matrix,
    find_unique_patterns,
)
from bayesimp.analysis.exploration.variables import Variables, standardize_columns, subsample_rows

MAX_ENCODED_COLUMNS = 300
MAX_INDICATORS = 10
# Multiplications in one step of EM, beyond which rows are sampled, and in all of its steps.
MAX_STEP_MULTIPLICATIONS = 3e8
MAX_TOTAL_MULTIPLICATIONS = 3e10
MAX_EM_ITERATIONS = 5_000
MIN_PATTERN_ROWS = 10
EM_TOLERANCE = 1e-7  # the gain in log likelihood at which EM stops
COLLINEARITY_TOLERANCE = 1e-7  # the least unexplained proportion of a score's variance


@dataclass(frozen=True)
class McarTestResult:
    """Little's test. Its statistics are NaN if it cannot be computed, and `notes` then say why."""

    statistic: float = np.nan
    df: float = np.nan
    p_value: float = np.nan
    patterns: int = 0
    rows: int = 0
    notes: tuple[str, ...] = ()


def run_little_test(variables: Variables) -> McarTestResult:
    """Compare each pattern's observed means with those that EM estimates from all rows."""
    if len(variables) < 2 or not (missing_mask := build_missing_matrix(variables)).any():
        return McarTestResult(
            notes=("It needs two or more usable columns, one of them incomplete.",)
        )
    names = list[str]()
    scores = list[np.ndarray]()
    for name in sorted(variables, key=lambda name: variables[name].missing_mask.sum()):
        column_scores = variables[name].encode_numeric(MAX_INDICATORS)
        # A full set of indicators sums to 1.
        column_scores = (
            column_scores[:-1]
            if len(column_scores) > 1 and np.nanmin(sum(column_scores)) == 1
            else column_scores
        )
        names += [name] * len(column_scores)
        scores += column_scores
        if len(scores) > (max_score_count := min(MAX_ENCODED_COLUMNS, len(missing_mask) // 2)):
            return McarTestResult(
                notes=(
                    f"These rows allow at most {max_score_count} columns and levels. Choose some.",
                )
            )
    squared_missing_counts = (missing_mask.sum(axis=1) * len(scores) / len(variables)) ** 2
    row_cost = len(scores) ** 2 + 50 * squared_missing_counts.mean() + 100
    rows = subsample_rows(len(missing_mask), MAX_STEP_MULTIPLICATIONS / row_cost)
    x = standardize_columns(scores, rows)
    estimate = _fit_normal_by_em(
        x, min(MAX_EM_ITERATIONS, int(MAX_TOTAL_MULTIPLICATIONS / (row_cost * len(rows))))
    )
    if estimate is None:
        return McarTestResult(
            notes=("EM did not converge: the columns overlap too little. Choose fewer.",)
        )
    kept_indices, mean, precision = estimate
    notes = (
        [f"It reads a random {len(rows):,} of the rows."] if len(rows) < len(missing_mask) else []
    )
    if dropped_names := [
        name
        for name in dict.fromkeys(names)
        if name not in {names[index] for index in kept_indices}
    ]:
        notes.append(
            f"Left out, as other columns fit their values exactly: {', '.join(dropped_names)}."
        )
    return _compute_little_statistic(x[:, kept_indices] - mean, precision, notes)


def _compute_little_statistic(
    x: np.ndarray, precision: np.ndarray, notes: list[str]
) -> McarTestResult:
    x = x[~np.isnan(x).all(axis=1)]
    patterns, pattern_indices = find_unique_patterns(np.isnan(x)) if x.size else (x, x)
    df = int((patterns == 0).sum()) - x.shape[1]
    if df <= 0:
        return McarTestResult(
            notes=(*notes, "No column is observed in two patterns, so none is compared.")
        )
    counts = np.bincount(pattern_indices)
    means = np.array([np.bincount(pattern_indices, column) for column in x.T]).T / counts[:, None]
    deviations = _PatternBatches(means).run_e_step(np.zeros(len(precision)), precision)[0]
    statistic = float(counts @ np.vecdot(deviations @ precision, deviations))
    if 2 * np.count_nonzero(counts == 1) > len(x):
        notes.append("Most rows have a pattern of their own, so the test can detect very little.")
    elif counts.min() < MIN_PATTERN_ROWS:
        notes.append("Some patterns have few rows, so p can be too small if columns are skewed.")
    return McarTestResult(
        statistic, df, float(chdtrc(df, statistic)), len(counts), len(x), tuple(notes)
    )


class _PatternBatches:
    """A matrix's rows grouped by missing-value count, with one batched solve for each count."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = np.nan_to_num(x)
        self.missing_mask = np.isnan(x)
        self.batches = list(self._iterate_batches())

    def _iterate_batches(self) -> Iterator[tuple[np.ndarray, ...]]:
        counts = self.missing_mask.sum(axis=1)
        for count in np.unique(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)
            patterns, pattern_indices = find_unique_patterns(self.missing_mask[rows])
            yield rows[:, None], np.nonzero(patterns)[1].reshape(-1, count), pattern_indices

    def run_e_step(
        self, mean: np.ndarray, precision: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The expected deviations from `mean`, their summed covariances, and the log likelihood.

        The log likelihood is that of the observed cells, up to a constant.
        """
        deviations = np.where(self.missing_mask, 0.0, self.x - mean)
        size = len(mean)
        scores = deviations @ precision
        covariance_sum = np.zeros(size * size)
        log_likelihood = len(deviations) * np.linalg.slogdet(precision)[1] - np.vdot(
            deviations, scores
        )
        for rows, columns, pattern_indices in self.batches:
            cells = columns[:, :, None] * size + columns[:, None, :]
            counts = np.bincount(pattern_indices)
            block = precision.take(cells)
            covariance = np.linalg.inv(block)
            missing_scores = scores[rows, columns[pattern_indices]]
            conditional_means = -np.matvec(covariance[pattern_indices], missing_scores)
            deviations[rows, columns[pattern_indices]] = conditional_means
            covariance_sum += np.bincount(
                cells.ravel(), (covariance.T * counts).T.ravel(), size * size
            )
            log_likelihood -= counts @ np.linalg.slogdet(block)[1] + np.vdot(
                conditional_means, missing_scores
            )
        return deviations, covariance_sum.reshape(size, size), float(log_likelihood) / 2


def _fit_normal_by_em(
    x: np.ndarray, max_iterations: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The columns kept, and their mean and precision by maximum likelihood under a normal model.

    A column that earlier ones determine wherever it is observed has no such estimate.
    """
    observed_counts = (~np.isnan(x)).sum(axis=0)
    kept_indices = np.zeros(0, int)
    for index in np.flatnonzero(np.nan_to_num(x).any(axis=0)):
        kept_indices = (
            np.append(kept_indices, index)
            if observed_counts[index] > len(kept_indices) + 1
            else kept_indices
        )
    mean = np.zeros(len(kept_indices))
    covariance = np.eye(len(kept_indices))
    previous_log_likelihood = -np.inf
    batches = None
    for _ in range(max_iterations):
        residual_variances = (
            np.diag(np.linalg.cholesky(covariance + 1e-11 * np.eye(len(kept_indices)))) ** 2
        )
        if batches is None or (residual_variances < COLLINEARITY_TOLERANCE).any():
            is_independent = residual_variances >= COLLINEARITY_TOLERANCE
            kept_indices = kept_indices[is_independent]
            mean = mean[is_independent]
            covariance = covariance[np.ix_(is_independent, is_independent)]
            batches = _PatternBatches(x[:, kept_indices][~np.isnan(x[:, kept_indices]).all(axis=1)])
            previous_log_likelihood = -np.inf
        precision = np.linalg.inv(covariance)
        deviations, covariance_sum, log_likelihood = batches.run_e_step(mean, precision)
        if abs(log_likelihood - previous_log_likelihood) < EM_TOLERANCE or not len(kept_indices):
            return kept_indices, mean, precision
        step = deviations.mean(axis=0)
        previous_log_likelihood = log_likelihood
        mean = mean + step
        covariance = (deviations.T @ deviations + covariance_sum) / len(deviations) - np.outer(
            step, step
        )
    return None
