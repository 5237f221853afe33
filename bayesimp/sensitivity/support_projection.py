"""The values on which other cells are conditioned, where shifted values leave a model's support."""

import numpy as np

from bayesimp.data.table import Table
from bayesimp.planning.records import Response


def project_onto_support(
    shifted: np.ndarray, unshifted: np.ndarray, response: Response, table: Table
) -> np.ndarray:
    """`shifted`, with each value near or past a bound of `response` moved to a plausible one.

    Just inside a bound the density can be arbitrarily small, which would force the row's other
    cells to extreme values. So a value beyond the two most extreme observed ones, of which one may
    be a point mass, becomes the nearest of those and its own `unshifted` value.
    """
    observed = np.unique(table.get_observed_values(response.column))
    intervals = [response.bounds, response.limits, response.fitted_family.support]
    has_lower, has_upper = np.isfinite(intervals).any(axis=0)
    projected = shifted
    for is_bounded, (outer, inner) in (has_lower, observed[:2]), (has_upper, observed[:-3:-1]):
        if is_bounded:
            nearest = np.where(np.abs(shifted - outer) < np.abs(shifted - inner), outer, inner)
            is_unshifted_nearer = np.abs(shifted - unshifted) < np.abs(shifted - nearest)
            nearest = np.where(is_unshifted_nearer, unshifted, nearest)
            projected = np.where((shifted - inner) * (outer - inner) > 0, nearest, projected)
    return projected
