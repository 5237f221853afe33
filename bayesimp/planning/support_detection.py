"""Where a numeric column's values seem confined, judging by those that are observed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import rankdata

from bayesimp.data.table import Table
from bayesimp.formula.expression_analysis import REAL_LINE, Interval
from bayesimp.numerics.moments import compute_skewness
from bayesimp.planning.possible_values import LATTICE_TOLERANCE, PossibleValues, find_lattice_step
from bayesimp.planning.specification_tests import (
    MIN_SPLINE_VALUES,
    compute_orthonormal_basis,
    is_right_skewed,
)

# A lattice with this few points, or within this many steps above 0, is a scale. It ends where its
# observed values end.
MAX_SCALE_POINTS = 7
MAX_SCALE_STEPS = 10
# It is a count if it starts at 0, its top is rare, and its variance is over this part of its mean.
MIN_COUNT_DISPERSION = 0.6
# An extreme value is an end if its ties pass twice its neighbour's by over this, or if it has this
# many in all and a normal tail would have several values beyond it.
MIN_TIES_AT_END = 3
MIN_EXPECTED_BEYOND_END = 2.5
# With this proportion of the column, it is one even if other columns predict values beyond it.
CERTAIN_END_PROPORTION = 0.05
# The usual maxima of rating scales and percentages.
ROUND_MAXIMA = (10.0, 100.0)
# A right tail is as long as a log-normal one if the skewness of the logs is over this.
MIN_LOG_SKEWNESS = -0.5
# Two limits are close if they are within this many SDs of each other.
NARROW_INTERVAL_SDS = 6.0
# An excluded limit is approached up to this fraction of its distance from the nearest value.
# That exceeds the tolerance of a lattice, whose point at the limit is therefore excluded too.
OPEN_LIMIT_MARGIN = 2 * LATTICE_TOLERANCE
# In a tail like the normal's, the spacing after the i-th value from the end shrinks as this power
# of i. At a sharp edge it stays the same.
TAIL_SPACING_EXPONENT = 0.75
# The log likelihood ratios that decide for an edge, and for a tail.
BOUNDARY_LOG_RATIO = 6.0
TAIL_LOG_RATIO = -4.0
# The log likelihood ratio that decides for two edges, in a column that is nearly symmetric.
FLAT_LOG_RATIO = 5.5
MAX_FLAT_SKEWNESS = 0.6
# A column can make another stop sharply if a polynomial in that one's ranks, of so many terms,
# has this R² for its ranks. Less suffices if a quarter of the incomplete rows lie outside it.
POLYNOMIAL_TERM_COUNT = 7
STRONG_PROXY_R2 = 0.9
WEAK_PROXY_R2 = 0.4
MAX_SELECTION_ROWS = 10_000
# With more other columns than this, a regression takes one for every so many observed rows.
MAX_UNSCREENED_PROXIES = 15
MIN_ROWS_PER_PROXY = 10

type _ProxyFitter = Callable[[], _ProxyRegression]


class Support(NamedTuple):
    """`natural_limits` are such as 0 or 100. `empirical_limits` also respect sharp boundaries.

    Each finite one of the `tied_ends` is an empirical limit that observed values equal. With
    `is_bounded`, the column has a sharp boundary and fills the interval between two limits.
    """

    natural_limits: Interval = REAL_LINE
    empirical_limits: Interval = REAL_LINE
    tied_ends: Interval = REAL_LINE
    possible_values: PossibleValues = PossibleValues()
    is_bounded: bool = False

    @property
    def step(self) -> float:
        return self.possible_values.step

    @property
    def is_positive(self) -> bool:
        return self.natural_limits[0] == 0 != self.tied_ends[0]

    def restrict_limits(self, bounds: Interval) -> Support:
        natural, empirical = np.clip([self.natural_limits, self.empirical_limits], *bounds).tolist()
        return self._replace(
            natural_limits=tuple(natural),
            empirical_limits=tuple(empirical),
            possible_values=self.possible_values.restrict_limits(*bounds),
        )

    def describe_values(self, is_discrete: bool) -> str:
        """What keeps the column from being normal, or nothing."""
        lower, upper = self.empirical_limits
        if is_discrete:
            lower = self.possible_values.lower
            upper = self.possible_values.upper
            is_whole = self.step == 1 and self.possible_values.origin.is_integer()
            text = "whole numbers" if is_whole else f"steps of {self.step:g}"
            text += f" from {lower:g}" if np.isfinite(lower) else ""
            return text + (f" to {upper:g}" if np.isfinite(upper) else "")
        if tied := [f"{end:g}" for end in self.tied_ends if np.isfinite(end)]:
            return f"values that are tied at {' and '.join(tied)}"
        pairs = zip(self.empirical_limits, self.natural_limits, strict=True)
        if edges := [f"{a:.3g}" for a, b in pairs if a != b]:
            return f"values that stop sharply at {' and '.join(edges)}"
        if np.isfinite(self.natural_limits[1]):
            return f"always between 0 and {upper:g}"
        return "always positive" if lower == 0 else ""


def infer_natural_limits(observed: np.ndarray) -> Interval:
    """Above 0, a proportion, or a percentage."""
    if observed.min() < 0:
        return REAL_LINE
    *_, fifth, _, _, _, largest = np.sort(np.r_[np.zeros(4), observed])
    is_near_100 = 0 < 100 - largest < 2 * (largest - fifth) and (observed > 90).mean() > 0.05
    return 0.0, 1.0 if largest <= 1 else 100.0 if largest == 100 or is_near_100 else np.inf


def infer_true_support(table: Table, name: str) -> Support:
    """For a column with measurement error, whose recordings' lattice and edges are not its own."""
    limits = (0.0, np.inf) if table.get_observed_values(name).min() > 0 else REAL_LINE
    return Support(limits, limits)


def detect_support(table: Table, name: str, detects_boundaries: bool) -> Support:
    x = table.values[name][table.get_representative_mask(name)]
    observed = x[~np.isnan(x)]
    values, counts = np.unique(observed, return_counts=True)
    if len(values) < 3:
        return Support()
    step = find_lattice_step(values)
    natural = np.array(infer_natural_limits(observed))
    if natural[1] < np.inf and _has_long_right_tail(observed) and counts[-1] < MIN_TIES_AT_END:
        natural[1] = np.inf
    maximum = natural[1]
    # Any positive column is below 1 in some units, so that counts only if its values approach 1.
    if maximum == 1:
        natural[1] = infer_natural_limits(100 * observed)[1] / 100 if values[-1] > 0.5 else np.inf
    extremes = values[[0, -1]]
    limits = natural
    if name in table.censoring_limits:
        upper = table.censoring_limits[name][1][table.get_censored_mask(name)]
        is_possible = [
            natural[0] < np.nextafter(upper.min(), -np.inf),  # censored() includes its limit
            np.isfinite(upper).all() & (natural[1] >= upper.max()),
        ]
        limits = natural = np.where(is_possible, natural, REAL_LINE)
        maximum = natural[1]
    elif detects_boundaries:
        fit_regression = cache(partial(_fit_proxy_regression, table, name))
        is_passed = _has_passed_natural_limits(fit_regression, np.array([natural[0], maximum]))
        natural = np.where(is_passed, REAL_LINE, natural)
        maximum = np.inf if is_passed[1] else maximum
        limits = np.clip(_detect_limits(fit_regression, values, counts, step, natural), *natural)
        if natural[0] == 0 and limits[1] == maximum == np.inf and not is_passed[1]:
            maximum = _find_scale_maximum(fit_regression, observed, step)
    has_edge = (limits != natural).any() or natural[1] < np.inf
    tied_ends = np.where(limits == extremes, limits, REAL_LINE)
    return Support(
        tuple(natural.tolist()),
        tuple(limits.tolist()),
        tuple(tied_ends.tolist()),
        _find_possible_values(extremes, limits != natural, natural, step).restrict_limits(
            -np.inf, maximum
        ),
        bool(has_edge and np.ptp(limits) < NARROW_INTERVAL_SDS * observed.std()),
    )


def _has_passed_natural_limits(fit_regression: _ProxyFitter, limits: np.ndarray) -> np.ndarray:
    """Whether the observed values end at each limit by chance, since missing ones lie beyond it.

    An exact 0 or ties confirm a limit, and so do residuals that lean away from it.
    """
    if not np.isfinite(limits).any():
        return np.zeros(2, bool)
    regression = fit_regression()
    is_confirmed = (regression.x == limits[:, None]).sum(axis=1) >= [1, MIN_TIES_AT_END]
    residuals = regression.x - regression.predicted[: len(regression.x)]
    is_confirmed |= np.array([1, -1]) * compute_skewness(residuals) > MAX_FLAT_SKEWNESS
    return _is_substantial(_count_predicted_beyond(regression, limits), regression) & ~is_confirmed


def _has_long_right_tail(observed: np.ndarray) -> bool:
    """Such a tail may pass a round number, and a cap on it would remove influential values."""
    return (
        is_right_skewed(observed)
        and compute_skewness(np.log(observed[observed > 0])) > MIN_LOG_SKEWNESS
    )


def _find_scale_maximum(fit_regression: _ProxyFitter, observed: np.ndarray, step: float) -> float:
    """The largest value of a score that reaches 0, or else a round number just above the values."""
    largest = observed.max()
    is_whole = step >= 1
    if is_whole and observed.min() == 0 and compute_skewness(observed) < MAX_FLAT_SKEWNESS:
        maximum = largest
    elif is_whole or not is_right_skewed(observed):
        maximum = next((m for m in ROUND_MAXIMA if m / 2 < largest <= m), np.inf)
    else:
        return np.inf
    is_passed = _has_missing_beyond_boundary(fit_regression(), np.array([-np.inf, maximum]))[1]
    return np.inf if is_passed else maximum


def _find_possible_values(
    extremes: np.ndarray, is_edge: np.ndarray, limits: np.ndarray, step: float
) -> PossibleValues:
    """Up to the extreme value at an edge, and otherwise a limit, which is open unless observed."""
    distances = np.where(is_edge, 0.0, np.abs(limits - extremes))
    is_open = distances > 0
    if step:
        distances = step * (np.ceil(distances / step - 1e-6) - is_open)
    else:
        distances = distances * (1 - OPEN_LIMIT_MARGIN * is_open)
    lattice = PossibleValues(step=step, origin=float(extremes[0]))
    lower, upper = lattice.find_nearest(extremes + np.array([-1, 1]) * distances).tolist()
    return replace(lattice, lower=lower, upper=upper)


def _detect_limits(
    fit_regression: _ProxyFitter,
    values: np.ndarray,
    counts: np.ndarray,
    step: float,
    natural: np.ndarray,
) -> np.ndarray:
    """Where the distinct `values` end: as a short scale, in ties, or sharply."""
    extremes = values[[0, -1]]
    observed = np.repeat(values, counts)
    is_count = values[0] == 0 or (values[0] == step and values[-1] > MAX_SCALE_POINTS * step)
    is_count &= counts[-1] < max(CERTAIN_END_PROPORTION * len(observed), MIN_TIES_AT_END)
    is_count &= observed.var() > MIN_COUNT_DISPERSION * step * observed.mean()
    is_scale = np.ptp(values) < (MAX_SCALE_POINTS - 0.5) * step
    is_scale |= values[0] >= 0 and values[-1] < (MAX_SCALE_STEPS + 0.5) * step
    if is_scale and not is_count:
        return extremes
    ties = counts[[0, -1]]
    is_adjacent = np.abs(values[[1, -2]] - extremes) < 1.5 * step
    neighbours = counts[[1, -2]] * is_adjacent
    distances = (np.abs(extremes - observed.mean()) + step / 2) / observed.std()
    is_abrupt = len(observed) * ndtr(-distances) > MIN_EXPECTED_BEYOND_END
    is_abrupt &= (ties >= MIN_TIES_AT_END) & (2 * ties >= neighbours)
    is_tied = is_abrupt | (ties > 2 * neighbours + MIN_TIES_AT_END)
    is_certain = is_tied & (ties >= CERTAIN_END_PROPORTION * counts.sum())
    limits = np.where(is_tied, extremes, REAL_LINE)
    if len(values) >= MIN_SPLINE_VALUES:
        inner = slice(int(is_tied[0]), len(values) - int(is_tied[1]))
        untied = _spread_ties(values[inner], counts[inner])
        edges = [
            -_detect_upper_boundary(-untied[::-1], -natural[0]),
            _detect_upper_boundary(untied, natural[1]),
        ]
        if _is_flat(observed):
            margins = np.array([-1, 1]) * np.ptp(values) / len(observed)
            edges = np.where(np.isfinite(edges), edges, extremes + margins).tolist()
        limits = np.where(is_tied, limits, edges)
    if (np.isfinite(limits) & ~is_certain).any():
        is_passed = _has_missing_beyond_boundary(fit_regression(), limits)
        limits = np.where(is_passed & ~is_certain, REAL_LINE, limits)
    return limits


def _is_flat(observed: np.ndarray) -> bool:
    """Whether a uniform distribution is much more likely than a normal one."""
    normal_width = observed.std() * np.sqrt(2 * np.pi * np.exp(1))
    log_ratio = len(observed) * np.log(normal_width / np.ptp(observed))
    return bool(log_ratio > FLAT_LOG_RATIO and abs(compute_skewness(observed)) < MAX_FLAT_SKEWNESS)


def _spread_ties(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In order, with tied values spread evenly over what they were rounded from."""
    ties = np.repeat(counts, counts)
    earlier = np.repeat(counts.cumsum() - counts, counts)
    offset = (np.arange(len(ties)) - earlier + 0.5) / ties - 0.5
    return np.sort(np.repeat(values, counts) + np.median(np.diff(values)) * offset)


def _detect_upper_boundary(ascending: np.ndarray, limit: float) -> float:
    """Where values stop sharply: just above them, or at a `limit` nearby. Otherwise infinite.

    This is a sequential probability ratio test on the spacings, from the largest value down.
    """
    spacings = -np.diff(ascending[::-1][: len(ascending) // 3]) + 1e-300
    rank = np.arange(1, len(spacings) + 1)
    ratio = (spacings * rank**TAIL_SPACING_EXPONENT).cumsum() / spacings.cumsum()
    evidence = rank * np.log(ratio) - TAIL_SPACING_EXPONENT * np.log(rank).cumsum()
    decisive = np.flatnonzero((evidence > BOUNDARY_LOG_RATIO) | (evidence < TAIL_LOG_RATIO))
    if not len(decisive) or evidence[decisive[0]] < 0:
        return np.inf
    spacing = spacings[:10].mean()
    return limit if limit < ascending[-1] + 8 * spacing else ascending[-1] + 2 * spacing


class _ProxyRegression(NamedTuple):
    """The other columns, standardised, and what a regression on them expects of a column.

    Rows in which that is observed, as `x`, come first. In the rest it is missing.
    """

    x: np.ndarray
    matrix: np.ndarray
    predicted: np.ndarray


def _select_proxies(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Indices of the columns most correlated with `x`, where all of them would overfit it."""
    max_count = max(len(x) // MIN_ROWS_PER_PROXY, 1)
    if matrix.shape[1] <= max(max_count, MAX_UNSCREENED_PROXIES):
        return np.arange(matrix.shape[1])
    strengths = np.abs((x - x.mean()) @ matrix) / (matrix.std(axis=0) + 1e-9)
    return np.argsort(-strengths, kind="stable")[:max_count]


def _standardize_rows(values: np.ndarray) -> np.ndarray:
    """Over their finite entries. The other entries, and constant rows, become 0."""
    is_finite = np.isfinite(values)
    counts = np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
    deviations = np.where(is_finite, values, 0.0)
    deviations -= deviations.sum(axis=1, keepdims=True) / counts
    deviations *= is_finite
    sds = np.sqrt(np.vecdot(deviations, deviations)[:, None] / counts)
    return deviations / np.where(sds > 0, sds, np.inf)


def _fit_proxy_regression(table: Table, name: str) -> _ProxyRegression:
    cell_mask = table.get_representative_mask(name)
    others = [n for n, c in table.columns.items() if not c.indicates]
    observed_rows, missing_rows = (
        np.flatnonzero(cell_mask & (np.isnan(table.values[name]) == is_missing))
        for is_missing in (0, 1)
    )
    observed_rows, missing_rows = (
        rows[:: len(rows) // MAX_SELECTION_ROWS + 1] for rows in (observed_rows, missing_rows)
    )
    rows = np.concatenate([observed_rows, missing_rows])
    proxies = np.array([table.values[n][rows] for n in others if n != name]).reshape(-1, len(rows))
    matrix = _standardize_rows(proxies).T
    # A long tail in another column says little about values beyond a boundary.
    x = table.values[name][observed_rows]
    clipped = np.clip(matrix, -3, 3)
    design = np.c_[np.ones(len(matrix)), clipped[:, _select_proxies(clipped[: len(x)], x)]]
    return _ProxyRegression(x, matrix, design @ np.linalg.lstsq(design[: len(x)], x, rcond=1e-7)[0])


def _count_predicted_beyond(regression: _ProxyRegression, boundaries: np.ndarray) -> np.ndarray:
    """The missing values that are predicted over two residual SDs beyond each boundary."""
    fitted, expected = np.split(regression.predicted, [len(regression.x)])
    margin = 2 * (regression.x - fitted).std()
    return np.sum([expected < boundaries[0] - margin, expected > boundaries[1] + margin], axis=1)


def _is_substantial(counts: np.ndarray, regression: _ProxyRegression) -> np.ndarray:
    return counts > 2 + 0.02 * (len(regression.predicted) - len(regression.x))


def _has_missing_beyond_boundary(
    regression: _ProxyRegression, boundaries: np.ndarray
) -> np.ndarray:
    """For each boundary, whether the other columns predict missing values beyond it.

    Then it is only where observation stops, as when a proxy determines what is missing.
    """
    x, matrix, _ = regression
    beyond_counts = _count_predicted_beyond(regression, boundaries)
    # A proxy may be any smooth function of the column, or be one only in its size.
    get_basis = cache(
        lambda: compute_orthonormal_basis(
            np.vander(2 * rankdata(x) / len(x) - 1, POLYNOMIAL_TERM_COUNT)
        )
    )
    for proxies in (matrix.T, np.abs(matrix.T)):
        at_observed, at_missing = np.split(proxies, [len(x)], axis=1)
        above_counts = (at_missing > at_observed.max(axis=1, keepdims=True)).sum(axis=1)
        below_counts = (at_missing < at_observed.min(axis=1, keepdims=True)).sum(axis=1)
        is_relevant = _is_substantial(np.maximum(above_counts, below_counts), regression)
        for index in np.flatnonzero(is_relevant):
            ranks = rankdata(at_observed[index]) - (len(x) + 1) / 2
            curve = get_basis() @ (ranks @ get_basis())
            high = curve[[x.argmin(), x.argmax()]] > 0
            outside_counts = np.where(high, above_counts[index], below_counts[index])
            is_common = outside_counts > at_missing.shape[1] / 4
            min_r2 = np.where(is_common, WEAK_PROXY_R2, STRONG_PROXY_R2)
            beyond_counts = np.maximum(
                beyond_counts, outside_counts * (curve @ curve > min_r2 * (ranks @ ranks))
            )
    return _is_substantial(beyond_counts, regression)
