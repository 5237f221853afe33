"""A PyMC transform with separate bounds for each entry of a variable."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from bayesimp.inference.backends.pymc_model.tensors import PYTENSOR
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace, log_sigmoid


class ElementwiseInterval(Transform):
    """Exponential from one bound, logistic between two, and the identity with none.

    PyMC's `Interval` multiplies by an infinite bound, which can make its gradient NaN.
    """

    name = "interval"
    ndim_supp = 0

    def __init__(self, lower: np.ndarray | float, upper: np.ndarray | float) -> None:
        has_lower = np.isfinite(lower)
        has_upper = np.isfinite(upper)
        self._is_bounded = has_lower | has_upper
        self._is_two_sided = has_lower & has_upper
        self._origin = np.where(has_lower, lower, np.where(has_upper, upper, 0.0))
        direction = np.where(has_upper, -1.0, 1.0)
        self._width = np.where(self._is_two_sided, upper - self._origin, direction)

    def unconstrain_values(self, values: Array, xp: ArrayNamespace = NUMPY) -> Array:
        fraction = xp.where(self._is_bounded, (values - self._origin) / self._width, 1.0)
        unconstrained = xp.log(fraction) - xp.log1p(-xp.where(self._is_two_sided, fraction, 0.0))
        return xp.where(self._is_bounded, unconstrained, values)

    def constrain_values(self, values: Array, xp: ArrayNamespace = NUMPY) -> Array:
        log_fraction = xp.where(self._is_two_sided, log_sigmoid(xp, values), values)
        fraction = xp.exp(xp.where(self._is_bounded, log_fraction, 0.0))
        return xp.where(self._is_bounded, self._origin + self._width * fraction, values)

    def forward(self, value: Array, *inputs: Any) -> Array:
        return self.unconstrain_values(value, PYTENSOR)

    def backward(self, value: Array, *inputs: Any) -> Array:
        return self.constrain_values(value, PYTENSOR)

    def log_jac_det(self, value: Array, *inputs: Any) -> Array:
        log_slope = pt.where(self._is_two_sided, value - 2 * pt.softplus(value), value)
        return pt.where(self._is_bounded, np.log(np.abs(self._width)) + log_slope, 0.0)


class VectorInterval(ElementwiseInterval):
    """The same transform, for a variable whose entries have one joint density."""

    ndim_supp = 1

    def log_jac_det(self, value: Array, *inputs: Any) -> Array:
        return super().log_jac_det(value).sum(axis=-1)


def create_transform(lower: np.ndarray | float, upper: np.ndarray | float) -> Transform | None:
    is_bounded = np.any(np.isfinite(lower) | np.isfinite(upper))
    return ElementwiseInterval(lower, upper) if is_bounded else None


def move_inside_bounds(values: Array, lower: Array, upper: Array, scale: Array) -> np.ndarray:
    """Initial values strictly between the bounds, where a transform is finite."""
    margin = 0.01 * np.minimum(scale, upper - lower)
    inside = np.where(values <= lower, lower + margin, values)
    return np.where(inside >= upper, upper - margin, inside)
