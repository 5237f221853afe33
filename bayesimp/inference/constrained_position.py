"""A position of the sampler on the model's scale, as the density reads it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bayesimp.inference.latent_rows import LatentCoordinates
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.namespace import Array, ArrayNamespace


class ConstrainedPosition:
    """`unconstrained` and `constrained` omit the latent columns that have no bounded cell.

    Those cells are read from `position` where rows use them, which saves several passes over a
    vector that may exceed the cache. `log_jacobian` has an entry for each bounded coordinate.
    """

    def __init__(self, layout: StateLayout, xp: ArrayNamespace, position: Array) -> None:
        self._layout = layout
        self._xp = xp
        self._position = position
        self._is_stored = np.ones(layout.size, bool)
        for latents in layout.latents:
            start, stop = layout.transform.indices.searchsorted(
                [latents.span.start, latents.span.stop]
            )
            self._is_stored[latents.span] = start < stop
        self._stored_coordinates = stored = np.flatnonzero(self._is_stored)
        split = layout.joint.size
        increments = [
            (slice(split), layout.to_unconstrained(position, xp)),
            (slice(split, None), self._unwhiten_coordinates(stored[split:])),
        ]
        self.unconstrained = xp.scatter_add(len(stored), increments)
        transform = layout.transform._replace(indices=stored.searchsorted(layout.transform.indices))
        self.constrained, self.log_jacobian = transform.transform_values(
            xp, self.unconstrained, len(stored)
        )

    def _unwhiten_coordinates(self, coordinates: np.ndarray) -> Array:
        layout = self._layout
        indices = coordinates - layout.joint.size
        whitened = self._xp.gather(self._position, coordinates)
        return layout.centers[indices] + layout.scales[indices] * whitened

    def locate_latent_cells(self) -> dict[str, LatentCoordinates]:
        columns = {}
        for latents in self._layout.latents:
            coordinates = np.full(len(self._layout.table), -1, np.int32)
            gather_values: Callable[[np.ndarray], Array] = self._unwhiten_coordinates
            if self._is_stored[latents.span.start]:
                coordinates[latents.rows] = self._stored_coordinates.searchsorted(
                    latents.state_indices
                )
                gather_values = partial(self._xp.gather, self.constrained)
            else:
                coordinates[latents.rows] = latents.state_indices
            response = latents.factor.response
            columns[response.column] = LatentCoordinates(response, coordinates, gather_values)
        return columns
