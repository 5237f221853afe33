"""A view of a fit's draws in which random effects respond to a shift of cluster-level values."""

from dataclasses import dataclass, fields

import numpy as np

from bayesimp.factors.centering import build_centered_model, compute_centering_offsets
from bayesimp.posterior import PosteriorDraws


@dataclass(frozen=True, eq=False, kw_only=True)
class _CenteredDraws(PosteriorDraws):
    source: PosteriorDraws

    def draw_model_columns(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        return self.source.draw_model_columns(batch)

    def get_state(self, batch: np.ndarray) -> np.ndarray:
        state = self.source.get_state(batch)
        parameters, effects = np.hsplit(state, [self.joint.size])
        effects += compute_centering_offsets(self.joint, parameters, self.draw_model_columns(batch))
        return state


def center_random_effects(draws: PosteriorDraws) -> PosteriorDraws:
    """`draws` with each effect centered by its reliability.

    While that state is held constant, an effect absorbs as much of a shift as a refit would.
    """
    joint = build_centered_model(draws.joint, draws.reliabilities)
    if joint is draws.joint:
        return draws
    values = {field.name: getattr(draws, field.name) for field in fields(PosteriorDraws)}
    values["joint"] = joint
    return _CenteredDraws(**values, source=draws)
