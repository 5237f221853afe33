"""The t-preconditioned Crank-Nicolson (tpCN) kernel, for a batch of chains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class TPCNState(NamedTuple):
    """`position` is shaped (chains, size), and the other fields have one entry for each chain.

    `log_ratio` is the log density of the target less that of the reference t distribution.
    `radius` is the degrees of freedom plus the squared standardized distance from its center.
    """

    position: np.ndarray
    log_ratio: np.ndarray
    radius: np.ndarray
    log_density: np.ndarray


class TPCNInfo(NamedTuple):
    """`acceptance_rate` is the proportion of the chains that accepted their proposal."""

    acceptance_rate: float


@dataclass(frozen=True)
class TPCNKernel:
    """Metropolis steps on `log_density`, with proposals that are reversible for a t distribution.

    That reference distribution has `center`, `scale` and `degrees_of_freedom`. `step_size` is at
    most 1, which gives independent proposals.
    """

    log_density: Callable[[np.ndarray], np.ndarray]
    center: np.ndarray
    scale: np.ndarray
    degrees_of_freedom: int
    step_size: float

    def create_state(self, position: np.ndarray) -> TPCNState:
        """Evaluate `position`. The state is valid only for this density, center and scale."""
        standardized = (position - self.center) / self.scale
        radius = self.degrees_of_freedom + (standardized**2).sum(axis=1)
        exponent = (self.degrees_of_freedom + len(self.center)) / 2
        log_density = self.log_density(position)
        return TPCNState(position, log_density + exponent * np.log(radius), radius, log_density)

    def step(self, rng: np.random.Generator, state: TPCNState) -> tuple[TPCNState, TPCNInfo]:
        chain_count, size = state.position.shape
        chi_square = rng.chisquare(self.degrees_of_freedom + size, chain_count)
        noise_scale = self.step_size * np.sqrt(state.radius / chi_square)[:, None]
        position = self.center + np.sqrt(1 - self.step_size**2) * (state.position - self.center)
        position += noise_scale * self.scale * rng.standard_normal(position.shape)
        proposed = self.create_state(position)
        is_accepted = proposed.log_ratio - state.log_ratio > -rng.standard_exponential(chain_count)
        next_state = TPCNState(
            np.where(is_accepted[:, None], proposed.position, state.position),
            np.where(is_accepted, proposed.log_ratio, state.log_ratio),
            np.where(is_accepted, proposed.radius, state.radius),
            np.where(is_accepted, proposed.log_density, state.log_density),
        )
        return next_state, TPCNInfo(is_accepted.mean())
