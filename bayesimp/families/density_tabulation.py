"""Building a `TabulatedDensity` from a log density function, with its support and its errors."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from bayesimp.families.tabulated_density import DensityCoordinates, TabulatedDensity
from bayesimp.numerics.namespace import NUMPY

type LogDensityFunction = Callable[[np.ndarray], np.ndarray]

DEGREE = 7
MAX_PIECE_COUNT = 400
# A *drop* is how far the log density is below its median over the sample.
# A piece is halved while its error exceeds this times one plus its drop.
TOLERANCE = 1e-7
# The pieces end at this drop.
MAX_DROP = 1e5
# Beyond this drop the function's own rounding errors can exceed the tolerance.
NEGLIGIBLE_DROP = 15
MIN_WIDTH = 1e-7
MIN_NEGLIGIBLE_WIDTH = 0.03
# The limit on the error of the total mass, and on the mean error of the sample's log densities.
MAX_ACCEPTED_ERROR = 0.005

# Distances on the scale of `TabulatedDensity.breaks`, up to 7e11 interquartile ranges.
_DISTANCES = np.linspace(0, 28, 561)
_NODES = -np.cos(np.linspace(0, np.pi, 2 * DEGREE + 1))
# Every other node is interpolated, and the rest measure the error.
_POWERS = np.vander(_NODES, DEGREE + 1, increasing=True)


class TabulationError(ValueError):
    """Its message completes a sentence about the distribution."""


def locate_sample(logp: LogDensityFunction, point: float) -> np.ndarray:
    """Approximate quantiles of a distribution that has no sampler, from a grid around `point`."""
    distances = np.geomspace(1e-12, 1e12, 5_000)
    grid = np.unique(np.r_[point - distances, point + distances, -distances, distances])
    values = logp(grid)
    is_valid = np.isfinite(values)
    if not is_valid.any():
        raise TabulationError("has no positive density")
    weights = special.softmax((values + np.log(np.gradient(grid)))[is_valid])
    return grid[is_valid][weights.cumsum().searchsorted(np.linspace(0.001, 0.999, 999))]


def tabulate_density(logp: LogDensityFunction, sample: np.ndarray) -> TabulatedDensity:
    """`logp` maps a vector to its normalized log densities. `sample` locates the distribution."""
    with np.errstate(all="ignore"):
        sample = np.sort(sample[np.isfinite(logp(sample))])
        if not len(sample) or _measure_spread(sample) == 0:
            raise TabulationError("has no continuous density")
        typical_logp = float(np.median(logp(sample)))
        lower, upper = (_find_bound(logp, sample, sign, typical_logp) for sign in (-1, 1))
        coordinates = DensityCoordinates(lower, upper)
        free = coordinates.standardize_values(NUMPY, sample)
        coordinates = replace(
            coordinates, center=float(np.median(free)), scale=_measure_spread(free)
        )
        density = _fit_pieces(logp, coordinates, sample, typical_logp)
        is_resolved = _is_resolved(coordinates, sample)
        errors = density.logp(NUMPY, sample[is_resolved, None])[:, 0] - logp(sample[is_resolved])
        if not abs(density.total_mass - 1) < MAX_ACCEPTED_ERROR:
            raise TabulationError("has a point mass, or a density that does not integrate to 1")
        if not np.abs(errors).mean() < MAX_ACCEPTED_ERROR:
            raise TabulationError("has a density that is too irregular")
    return density


def _measure_spread(sample: np.ndarray) -> float:
    return float(np.ptp(np.quantile(sample, [0.25, 0.75])))


def _find_bound(
    logp: LogDensityFunction, sample: np.ndarray, sign: int, typical_logp: float
) -> float:
    """The end of the support below the sorted `sample` if `sign` is -1, and above it if 1."""
    extreme = sample[0] if sign < 0 else sample[-1]
    points = extreme + sign * _measure_spread(sample) * np.sinh(_DISTANCES)
    is_valid = np.isfinite(logp(points))
    if is_valid.all():
        return sign * np.inf
    zero_tolerance = 1e-14 * abs(points[is_valid.argmin()] - extreme)
    for _ in range(10):
        index = max(int(is_valid.argmin()), 1)
        points = np.linspace(points[index - 1], points[index], 65)
        is_valid = np.isfinite(logp(points)) & (points != points[-1])
    bound = float(points[is_valid.argmin()])
    if abs(bound) <= zero_tolerance:
        return 0.0
    if np.isclose(bound, rounded := float(f"{bound:.6g}"), rtol=1e-12, atol=0):
        return rounded
    # A density that underflows ends at an arbitrary number, and is negligible well before it.
    drop = typical_logp - logp(np.array([bound + 0.1 * (extreme - bound)]))[0]
    return sign * np.inf if drop > NEGLIGIBLE_DROP else bound


def _is_resolved(coordinates: DensityCoordinates, values: np.ndarray) -> np.ndarray:
    """Whether each value's distance to the bounds has at least seven significant digits."""
    distances = np.minimum(values - coordinates.lower, coordinates.upper - values)
    return distances > np.maximum(1e-8 * np.abs(values), 1e-100)


def _trim_tails(breaks: np.ndarray, is_invalid: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Halve the innermost invalid piece of each tail, and remove all beyond its middle."""
    middles = (breaks[:-1] + breaks[1:])[is_invalid] / 2
    if ((middles > knots[0]) & (middles < knots[-1])).any():
        raise TabulationError("has a support that is not one interval")
    first = max(middles[middles <= knots[0]], default=breaks[0])
    last = min(middles[middles >= knots[-1]], default=breaks[-1])
    return np.unique(np.clip(breaks, first, last))


def _fit_pieces(
    logp: LogDensityFunction,
    coordinates: DensityCoordinates,
    sample: np.ndarray,
    typical_logp: float,
) -> TabulatedDensity:
    def restore_values(points: np.ndarray) -> np.ndarray:
        return coordinates.restore_values(np.sinh(points))[0]

    def evaluate_points(points: np.ndarray) -> np.ndarray:
        return logp(restore_values(points.ravel())).reshape(points.shape)

    def find_end(points: np.ndarray) -> float:
        is_valid = evaluate_points(points) > typical_logp - MAX_DROP
        is_valid &= _is_resolved(coordinates, restore_values(points))
        return points[max(np.r_[is_valid, False].argmin() - 1, 0)]

    resolved = sample[_is_resolved(coordinates, sample)]
    if len(resolved) < len(sample) / 10:
        raise TabulationError("is too narrow for floating-point numbers")
    quantiles = np.quantile(resolved, np.linspace(0, 1, 9))
    knots = np.arcsinh(coordinates.standardize_values(NUMPY, quantiles))
    ends = [find_end(knots[0] - _DISTANCES), find_end(knots[-1] + _DISTANCES)]
    breaks = np.union1d(knots, ends)
    while True:
        widths = np.diff(breaks)
        values = evaluate_points(breaks[:-1, None] + widths[:, None] * (_NODES + 1) / 2)
        is_invalid = ~np.isfinite(values).all(axis=1)
        if is_invalid.any():
            breaks = _trim_tails(breaks, is_invalid, knots)
            continue
        coefficients = np.linalg.solve(_POWERS[::2], values[:, ::2].T).T
        errors = np.abs(coefficients @ _POWERS.T - values).max(axis=1)
        drops = np.maximum(typical_logp - values.max(axis=1), 0)
        min_widths = np.where(drops > NEGLIGIBLE_DROP, MIN_NEGLIGIBLE_WIDTH, MIN_WIDTH)
        is_split = (errors > TOLERANCE * (1 + drops)) & (widths > min_widths)
        if not is_split.any() or len(widths) + is_split.sum() > MAX_PIECE_COUNT:
            break
        breaks = np.union1d(breaks, (breaks[:-1] + widths / 2)[is_split])
    # Secants of the outermost pieces. Towards infinity they decrease, whatever the rounding errors.
    nodes = np.sinh(breaks[:-1, None] + widths[:, None] * (_NODES + 1) / 2)
    lower_slope = float(np.diff(values[0, :2])[0] / np.diff(nodes[0, :2])[0])
    upper_slope = float(np.diff(values[-1, -2:])[0] / np.diff(nodes[-1, -2:])[0])
    lower_slope = lower_slope if np.isfinite(coordinates.lower) else abs(lower_slope)
    upper_slope = upper_slope if np.isfinite(coordinates.upper) else -abs(upper_slope)
    return TabulatedDensity(
        coordinates,
        tuple(breaks.tolist()),
        tuple(map(tuple, coefficients.tolist())),
        (lower_slope, upper_slope),
    )
