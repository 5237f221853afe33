"""The values that a numeric column can take, to which its imputations are rounded."""

from dataclasses import dataclass, replace

import numpy as np

# A value is on a lattice if it is within this fraction of a step from one of its points.
LATTICE_TOLERANCE = 1e-3
MAX_DECIMALS = 4
# Floats above this are all whole numbers.
MAX_EXACT_INTEGER = 2.0**52


@dataclass(frozen=True)
class PossibleValues:
    """The closed interval from `lower` to `upper`, or with a `step` a lattice through `origin`."""

    lower: float = -np.inf
    upper: float = np.inf
    step: float = 0.0
    origin: float = 0.0

    def find_nearest(
        self, values: np.ndarray, limits: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """Round `values`. Each stays strictly within its `limits`, if need be unrounded."""
        nearest = self._round_values(values)
        if limits is None:
            return nearest
        lower, upper = limits
        inward = self.step * (1.0 * (nearest <= lower) - (nearest >= upper))
        nearest = self._round_values(nearest + inward)
        return np.where((nearest > lower) & (nearest < upper), nearest, values)

    def restrict_limits(self, lower: float, upper: float) -> PossibleValues:
        """The values that also lie in the closed interval from `lower` to `upper`."""
        ends = np.clip([lower, upper], self.lower, self.upper)
        inward = np.array([1, -1]) * self.step * (0.5 - LATTICE_TOLERANCE)
        lower, upper = self._round_values(ends + inward).tolist()
        return replace(self, lower=lower, upper=upper)

    def remove_limits(self) -> PossibleValues:
        return PossibleValues(step=self.step, origin=self.origin)

    def _round_values(self, values: np.ndarray) -> np.ndarray:
        if self.step:
            values = self.origin + self.step * np.round((values - self.origin) / self.step)
            if not (self.step.is_integer() and self.origin.is_integer()):
                values = values.round(8 - int(np.floor(np.log10(self.step))))
        return np.clip(values, self.lower, self.upper) + 0.0


def find_lattice_step(distinct: np.ndarray) -> float:
    """The largest step of a lattice that holds the sorted `distinct` values, or 0."""

    def is_whole(values: np.ndarray) -> bool:
        return bool(np.abs(values - values.round()).max() < LATTICE_TOLERANCE)

    if len(distinct) < 3:
        return 0.0
    offsets = distinct - distinct[0]
    for decimals in range(MAX_DECIMALS + 1):
        scaled = distinct * 10**decimals
        if np.abs(scaled).max() < MAX_EXACT_INTEGER and is_whole(scaled):
            integers = np.diff(scaled.round()).astype(np.int64)
            if integers.all():
                return int(np.gcd.reduce(integers)) / 10**decimals
    step_count = np.round(offsets[-1] / np.diff(distinct).min())
    is_lattice = step_count < 100 * len(distinct) and is_whole(offsets * step_count / offsets[-1])
    return float(offsets[-1] / step_count) if is_lattice else 0.0
