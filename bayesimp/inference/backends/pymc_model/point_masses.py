"""Missing cells whose distribution has point masses beside a density.

NUTS can neither enter nor leave a point mass. So each cell is a discrete *component*, which is 0
for the density and k for the k-th point mass, and a continuous *amount*. At a point mass the amount
is unused, and has a pseudo-prior (Carlin and Chib, 1995) that integrates to 1.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.inference.backends.pymc_model.distributions import CellDistribution
from bayesimp.inference.backends.pymc_model.names import NameRegistry
from bayesimp.inference.backends.pymc_model.tensors import PYTENSOR, to_float_tensor
from bayesimp.inference.backends.pymc_model.transforms import ElementwiseInterval
from bayesimp.numerics.namespace import Array

# The least weight of the density's component. The amount's density cancels the weight exactly.
MIN_WEIGHT = 1e-12
# The pseudo-prior's scale stays above this, on the unconstrained scale.
MIN_PSEUDO_PRIOR_SCALE = 0.1


def add_point_mass_cells(
    name: str, distribution: CellDistribution, observed: np.ndarray, dims: str, names: NameRegistry
) -> Array:
    """Add the two variables, and return the cells. `observed` has the column's known values."""
    family = distribution.response.untruncated_family
    points = np.array(family.point_masses, float)
    (cell_count,) = shape = distribution.eta.type.shape[1:]
    lower, upper = np.broadcast_to(distribution.get_bounds().reshape(2, -1), (2, cell_count))
    point_logp = distribution.family.logp(
        PYTENSOR, to_float_tensor(points[:, None]), distribution.eta, distribution.extra
    )
    is_possible = (points[:, None] >= lower) & (points[:, None] <= upper)
    masses = pt.where(is_possible, pt.exp(point_logp), 0.0)
    density_weight = pt.maximum(1 - masses.sum(axis=0), MIN_WEIGHT)
    total = density_weight + masses.sum(axis=0)
    probabilities = pt.concatenate([density_weight[None], masses]) / total
    component = pm.Categorical(
        names.allocate_name(f"{name}_component"), probabilities.T, dims=dims, shape=shape
    )

    transform = ElementwiseInterval(lower, upper)
    amounts = observed[~family.mask_point_masses(observed)]
    location, scale = _fit_pseudo_prior(amounts, lower, upper, transform)

    def compute_logp(
        value: Array, eta: Array, extra: Array, component: Array, weight: Array, total: Array
    ) -> Array:
        unconstrained = transform.forward(value)
        pseudo_logp = pm.logp(pm.Logistic.dist(location, scale), unconstrained)
        pseudo_logp = pseudo_logp - transform.log_jac_det(unconstrained)
        is_amount = pt.eq(component, 0)
        logp = distribution.logp(value, eta, extra) - pt.log(weight)
        return pt.log(total) + pt.where(is_amount, logp, pseudo_logp)

    def draw_amounts(rng: Any, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        margin = 1e-8 * np.ptp(observed)
        return distribution.draw_between(rng, eta, extra, lower + margin, upper - margin)

    amount = distribution.add_custom_variable(
        names.allocate_name(f"{name}_amount"),
        compute_logp,
        draw_amounts,
        transform.constrain_values(location),
        component,
        density_weight,
        total,
        dims=dims,
        shape=shape,
        default_transform=transform,
    )
    cells = pt.where(pt.eq(component, 0), amount, to_float_tensor(np.r_[0.0, points])[component])
    return pm.Deterministic(name, cells, dims=dims)


def _fit_pseudo_prior(
    amounts: np.ndarray, lower: np.ndarray, upper: np.ndarray, transform: ElementwiseInterval
) -> tuple[np.ndarray, np.ndarray]:
    """A logistic distribution for each unconstrained cell, from the `amounts` within its bounds."""
    quantiles = np.quantile(amounts, np.linspace(0.025, 0.975, 20))[:, None]
    is_inside = (quantiles > lower) & (quantiles < upper)
    with np.errstate(all="ignore"):
        values = np.ma.masked_array(transform.unconstrain_values(quantiles), ~is_inside)
    scale = values.std(axis=0).filled(1.0) * np.sqrt(3) / np.pi
    return values.mean(axis=0).filled(0.0), np.maximum(scale, MIN_PSEUDO_PRIOR_SCALE)
