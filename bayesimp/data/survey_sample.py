"""The weights of a survey's rows, and the design-based variance of what they estimate.

An estimator of variance is a set of *deviations*, one for each sampling unit or replicate, whose
squares sum to the variance. A draw of the sampling error is their sum times standard normal
variates, scaled to Student's t. The same variates give joint draws of several estimates.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from bayesimp.errors import DataError

# With fewer degrees of freedom, the mean and SD of draws are unstable. A t distribution with this
# many is then stretched to have the same 95% interval.
MIN_DEGREES_OF_FREEDOM = 4
# The chi-square variate of a t draw is at least this quantile, which keeps exp(t) finite.
MIN_CHI_SQUARE_PROBABILITY = 2e-4
# The rank of replicate weights is computed from at most about this many rows.
MAX_RANK_ROWS = 4_000
RANK_TOLERANCE = 1e-5


class SamplingNoise(NamedTuple):
    """`normal` is shaped (draws, deviations), and `uniform` (draws, 1)."""

    normal: np.ndarray
    uniform: np.ndarray

    def compute_t_multiplier(self, degrees_of_freedom: float) -> np.ndarray:
        """The factor that turns each draw's normal variates into Student's t."""
        degrees = max(degrees_of_freedom, MIN_DEGREES_OF_FREEDOM)
        stretch = special.stdtrit(degrees_of_freedom, 0.975) / special.stdtrit(degrees, 0.975)
        upper_tail = np.minimum(self.uniform, 1 - MIN_CHI_SQUARE_PROBABILITY)
        return stretch * np.sqrt(degrees / special.chdtri(degrees, upper_tail))


def _sum_by_code(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Sum over the last axis of `values`, for each of `count` codes."""
    size = len(codes)
    indicators = sparse.csc_array((np.ones(size), codes, np.arange(size + 1)), (count, size))
    return (indicators @ values.reshape(-1, size).T).T.reshape(*values.shape[:-1], count)


@dataclass(frozen=True, eq=False)
class SamplingStage:
    """`codes` gives each row's unit. The other arrays have an entry for each unit.

    `parents` gives its stratum or, after the first stage, its unit of the preceding one. `scales`
    multiplies its deviation. A unit that `is_counted` contributes to the degrees of freedom.
    """

    codes: np.ndarray
    parents: np.ndarray
    scales: np.ndarray
    is_counted: np.ndarray

    @cached_property
    def parent_sizes(self) -> np.ndarray:
        return np.bincount(self.parents)

    def center_units(self, values: np.ndarray) -> np.ndarray:
        """Subtract each parent's mean, unless it has one unit, and scale. This is self-adjoint."""
        sizes = self.parent_sizes
        means = _sum_by_code(values, self.parents, len(sizes)) * (sizes > 1) / sizes
        return (values - means[..., self.parents]) * self.scales


@dataclass(frozen=True, eq=False)
class TaylorVariance:
    """Linearization for a stratified sample in one or more stages."""

    stages: tuple[SamplingStage, ...]

    @property
    def deviation_count(self) -> int:
        return sum(len(stage.parents) for stage in self.stages)

    def select_rows(self, indices: np.ndarray) -> TaylorVariance:
        return TaylorVariance(tuple(replace(s, codes=s.codes[indices]) for s in self.stages))

    def compute_deviations(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        weighted = values * weights
        parts = [
            stage.center_units(_sum_by_code(weighted, stage.codes, len(stage.parents)))
            for stage in self.stages
        ]
        return np.concatenate(parts, axis=-1)

    def compute_mean_deviations(
        self, weights: np.ndarray, residuals: np.ndarray, membership: np.ndarray
    ) -> np.ndarray:
        """Those of a domain's mean. `residuals` are from that mean, and 0 outside the domain."""
        return self.compute_deviations(weights, residuals) / (membership @ weights)[..., None]

    def perturb_weights(self, weights: np.ndarray, normal: np.ndarray) -> np.ndarray:
        ends = np.cumsum([len(stage.parents) for stage in self.stages])
        parts = zip(self.stages, np.split(normal, ends[:-1], axis=-1), strict=True)
        return weights * sum(stage.center_units(part)[:, stage.codes] for stage, part in parts)

    def perturb_mean_weights(
        self, weights: np.ndarray, normal: np.ndarray, membership: np.ndarray
    ) -> np.ndarray:
        totals = (membership @ weights)[:, None]
        changes = self.perturb_weights(weights, normal) * membership / totals
        return changes - weights * membership / totals * changes.sum(axis=-1, keepdims=True)

    def count_degrees_of_freedom(self, rows: np.ndarray) -> int | None:
        """The rank of the deviations of a mean over `rows`, or None if they form a census."""
        rank = 0
        unit_count = 0
        for stage in self.stages:
            is_occupied = np.bincount(stage.codes[rows], minlength=len(stage.parents)) > 0
            counts = np.bincount(stage.parents, is_occupied & stage.is_counted)
            rank += int(np.minimum(counts, stage.parent_sizes - 1).sum())
            unit_count += int(counts.sum())
        return min(rank, unit_count - 1) if unit_count else None


@dataclass(frozen=True, eq=False)
class ReplicateVariance:
    """`weights` is shaped (replicates, rows), and `scales` multiplies each one's deviation.

    With `is_mse` a deviation is from the full sample's estimate, and else from their mean.
    """

    weights: np.ndarray
    scales: np.ndarray
    is_mse: bool

    @property
    def deviation_count(self) -> int:
        return len(self.scales)

    def select_rows(self, indices: np.ndarray) -> ReplicateVariance:
        return replace(self, weights=self.weights[:, indices])

    def scale_differences(self, differences: np.ndarray) -> np.ndarray:
        """Deviations, from each replicate's estimate minus that of the full sample."""
        if not self.is_mse:
            differences = differences - differences.mean(axis=-1, keepdims=True)
        return differences * self.scales

    def _compute_coefficients(self, normal: np.ndarray) -> np.ndarray:
        """The adjoint of `scale_differences`."""
        scaled = normal * self.scales
        return scaled if self.is_mse else scaled - scaled.mean(axis=-1, keepdims=True)

    def compute_deviations(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals = values.reshape(-1, len(weights)) @ self.weights.T
        totals = totals.reshape(*values.shape[:-1], -1)
        return self.scale_differences(totals - (values @ weights)[..., None])

    def compute_mean_deviations(
        self, weights: np.ndarray, residuals: np.ndarray, membership: np.ndarray
    ) -> np.ndarray:
        inverse_totals = _invert_totals(membership @ self.weights.T)
        return self.scale_differences(residuals @ self.weights.T * inverse_totals)

    def perturb_weights(self, weights: np.ndarray, normal: np.ndarray) -> np.ndarray:
        coefficients = self._compute_coefficients(normal)
        return coefficients @ self.weights - coefficients.sum(axis=-1, keepdims=True) * weights

    def perturb_mean_weights(
        self, weights: np.ndarray, normal: np.ndarray, membership: np.ndarray
    ) -> np.ndarray:
        inverse_totals = _invert_totals(membership @ self.weights.T)
        changes = (self._compute_coefficients(normal) * inverse_totals) @ self.weights * membership
        proportions = weights * membership / (membership @ weights)[:, None]
        return changes - proportions * changes.sum(axis=-1, keepdims=True)

    def count_degrees_of_freedom(self, rows: np.ndarray) -> int | None:
        """The rank of the replicate weights in `rows`, minus 1."""
        sampled = self.weights[:, rows[:: -(-len(rows) // MAX_RANK_ROWS)]]
        eigenvalues = np.linalg.eigvalsh(sampled @ sampled.T)
        return int((eigenvalues > RANK_TOLERANCE**2 * eigenvalues[-1]).sum()) - 1


def _invert_totals(totals: np.ndarray) -> np.ndarray:
    """A replicate in which a domain is empty gets 0, and the others make up for its variance."""
    is_occupied = totals > 0
    inverses = is_occupied / np.where(is_occupied, totals, 1)
    return inverses / np.sqrt(is_occupied.mean(axis=-1, keepdims=True))


@dataclass(frozen=True, eq=False)
class SurveySample:
    """A survey design, applied to the rows of a table.

    `columns` lists every column that the design reads. `cluster_columns` identify a primary
    sampling unit, and are empty unless those typically have several rows. Selected rows are a
    domain: every sampling unit and replicate still counts in their variance.
    """

    weights: np.ndarray
    variance: TaylorVariance | ReplicateVariance
    degrees_of_freedom: int
    description: str
    columns: tuple[str, ...]
    weight_column: str | None = None
    stratum_columns: tuple[str, ...] = ()
    cluster_columns: tuple[str, ...] = ()
    replicate_columns: tuple[str, ...] = ()
    replicate_type: str = ""
    has_fpc: bool = False

    def select_rows(self, indices: np.ndarray) -> SurveySample:
        variance = self.variance.select_rows(indices)
        return replace(self, weights=self.weights[indices], variance=variance)

    def draw_noise(self, rng: np.random.Generator, draw_count: int) -> SamplingNoise:
        normal = rng.standard_normal((draw_count, self.variance.deviation_count))
        return SamplingNoise(normal, rng.random((draw_count, 1)))

    def count_degrees_of_freedom(self, mask: np.ndarray | bool = True) -> int:
        """Those of the domain in `mask`. Raises `DataError` if it has no variance estimate."""
        rows = np.flatnonzero(mask & (self.weights > 0))
        if not len(rows):
            raise DataError("Every row of the subgroup has a survey weight of 0. Widen it.")
        count = self.variance.count_degrees_of_freedom(rows)
        if count is not None and count < 1:
            raise DataError(
                f"A subgroup of {len(rows):,} {'row' if len(rows) == 1 else 'rows'} lies within "
                "one sampling unit, so the survey design gives it no variance. Merge it with "
                "another, or exclude it with where."
            )
        return min(count or self.degrees_of_freedom, self.degrees_of_freedom)

    def draw_mean_weights(self, noise: SamplingNoise, membership: np.ndarray) -> np.ndarray:
        """Weights, some of them negative, whose sum with a column is a draw of a domain's mean.

        `membership` multiplies the weights, and is shaped (draws, rows) as the result is. A draw in
        which the domain is empty gives NaN.
        """
        totals = (membership @ self.weights)[:, None]
        if not totals.any():
            return np.full(membership.shape, np.nan)
        degrees = self.count_degrees_of_freedom(membership[totals.argmax()] > 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            changes = self.variance.perturb_mean_weights(self.weights, noise.normal, membership)
            proportions = self.weights * membership / totals
            return proportions + changes * noise.compute_t_multiplier(degrees)
