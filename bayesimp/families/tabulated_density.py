"""Any continuous density as plain numbers, which every backend evaluates and a file can hold.

A value is mapped to the real line, as a parameter with the same bounds would be, and then through
an inverse hyperbolic sine. There the log density is a piecewise polynomial. Beyond the pieces it
is linear in the unconstrained value, which is exact for a power law at a bound.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import integrate, special

from bayesimp.numerics.namespace import HUGE, NUMPY, Array, ArrayNamespace

_TINY = 1e-300
_QUADRATURE_POINT_COUNT = 40_001
# The quadrature covers this much of the unconstrained scale beyond the pieces, towards a bound.
_BOUND_MARGIN = 500


@dataclass(frozen=True)
class DensityCoordinates:
    """`center` and `scale` standardize the unconstrained value."""

    lower: float
    upper: float
    center: float = 0.0
    scale: float = 1.0

    def standardize_values(self, xp: ArrayNamespace, values: Array) -> Array:
        logs = [
            sign * xp.log(xp.maximum(sign * (values - bound), _TINY))
            for sign, bound in ((1.0, self.lower), (-1.0, self.upper))
            if np.isfinite(bound)
        ]
        unconstrained = sum(logs[1:], logs[0]) if logs else values
        return (unconstrained - self.center) / self.scale

    def restore_values(self, standardized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `standardize_values`, and the log of its derivative."""
        free = self.center + self.scale * standardized
        log_scale = np.log(self.scale)
        width = self.upper - self.lower
        if np.isfinite(width):
            log_slopes = np.log(width) + special.log_expit(free) + special.log_expit(-free)
            values = np.where(
                free < 0,
                self.lower + width * special.expit(free),
                self.upper - width * special.expit(-free),
            )
            return values, log_scale + log_slopes
        if np.isfinite(self.lower):
            return self.lower + np.exp(free), log_scale + free
        if np.isfinite(self.upper):
            return self.upper - np.exp(-free), log_scale - free
        return free, np.full_like(free, log_scale)


@dataclass(frozen=True)
class TabulatedDensity:
    """A normalized density, with its `label` for printouts.

    Attributes
    ----------
    breaks
        The ends of the pieces, as the arcsinh of standardized values.
    coefficients
        For each piece, its polynomial on (-1, 1) in increasing powers.
    tail_slopes
        The derivatives in the standardized value, before the first and after the last piece.
    """

    coordinates: DensityCoordinates
    breaks: tuple[float, ...]
    coefficients: tuple[tuple[float, ...], ...]
    tail_slopes: tuple[float, float]
    label: str = ""

    def logp(self, xp: ArrayNamespace, value: Array) -> Array:
        """The log density inside the support. The last axis of `value` has length 1."""
        return self._evaluate_pieces(xp, self.coordinates.standardize_values(xp, value))

    def quantile(self, probability: np.ndarray) -> np.ndarray:
        points, cumulative = self._cumulative_masses
        standardized = np.sinh(np.interp(probability * cumulative[-1], cumulative, points))
        return self.coordinates.restore_values(standardized)[0]

    @property
    def total_mass(self) -> float:
        return float(self._cumulative_masses[1][-1])

    def _evaluate_pieces(self, xp: ArrayNamespace, standardized: Array) -> Array:
        breaks = np.array(self.breaks)
        first, last = np.sinh(breaks[[0, -1]]).tolist()
        is_below = standardized < first
        is_above = standardized > last
        clipped = xp.where(is_below, first, xp.where(is_above, last, standardized))
        tails = xp.where(is_below, *self.tail_slopes) * (standardized - clipped)
        point, tails = xp.materialize(xp.arcsinh(clipped), tails)
        local = (2 * point - (breaks[:-1] + breaks[1:])) / np.diff(breaks)
        *others, polynomials = np.ascontiguousarray(np.transpose(self.coefficients))
        for coefficients in reversed(others):
            polynomials = local * polynomials + coefficients
        is_before = point < np.r_[-HUGE, breaks[1:-1]]
        is_within = point < np.r_[breaks[1:-1], HUGE]
        selected = xp.where(is_before, 0.0, xp.where(is_within, polynomials, 0.0))
        return selected.sum(axis=-1, keepdims=True) + tails

    @cached_property
    def _cumulative_masses(self) -> tuple[np.ndarray, np.ndarray]:
        """A grid on the scale of `breaks`, and the probability below each of its points."""
        coordinates = self.coordinates
        margins = np.isfinite([coordinates.lower, coordinates.upper]) * np.array([-1, 1])
        breaks = np.array(self.breaks)
        start, stop = np.arcsinh(
            np.sinh(breaks[[0, -1]]) + _BOUND_MARGIN / coordinates.scale * margins
        )
        points = np.union1d(np.linspace(start, stop, _QUADRATURE_POINT_COUNT), breaks)
        standardized = np.sinh(points)
        batches = np.array_split(standardized[:, None], 40)
        logp = np.concatenate([self._evaluate_pieces(NUMPY, batch)[:, 0] for batch in batches])
        with np.errstate(over="ignore"):
            densities = np.exp(logp + coordinates.restore_values(standardized)[1]) * np.cosh(points)
        return points, integrate.cumulative_trapezoid(densities, points, initial=0)
