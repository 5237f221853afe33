"""For each recipient row, a random donor row that resembles it."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from bayesimp.data.table import Column, Table
from bayesimp.errors import DataError


def encode_coordinates(column: Column, values: np.ndarray) -> np.ndarray:
    """A complete column as a matrix: indicators of unordered levels, or else standard scores."""
    if column.kind == "nominal":
        return (values[:, None] == np.unique(values)).astype(float)
    return ((values - values.mean()) / (values.std() or 1.0))[:, None]


def build_matching_matrix(table: Table, match: Sequence[str]) -> np.ndarray:
    """Each row as a point, by the columns to match on."""
    for name in match:
        if np.isnan(table.values[name]).any():
            raise DataError(
                f"{name!r} has missing values, so rows cannot be matched on it. Leave it out."
            )
    parts = [encode_coordinates(table.columns[name], table.values[name]) for name in match]
    return np.hstack(parts) if parts else np.zeros((len(table), 1))


def draw_donors(
    recipients: np.ndarray, donors: np.ndarray, neighbour_count: int, rng: np.random.Generator
) -> np.ndarray:
    """One of the nearest donors for each recipient. Ties with the furthest are included."""
    points, point_indices, counts = np.unique(
        recipients, axis=0, return_inverse=True, return_counts=True
    )
    tree = KDTree(donors)
    radii = tree.query(points, [min(neighbour_count, len(donors))])[0][:, 0]
    pools = (
        tree.query_ball_point(point, radius + 1e-9, return_sorted=True)
        for point, radius in zip(points, radii, strict=True)
    )
    donor_indices = np.empty(len(recipients), np.intp)
    donor_indices[np.argsort(point_indices.ravel(), kind="stable")] = np.concatenate(
        [rng.choice(pool, count) for pool, count in zip(pools, counts, strict=True)]
    )
    return donor_indices
