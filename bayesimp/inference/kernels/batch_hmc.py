"""Hamiltonian Monte Carlo with a diagonal metric, for a batch of chains."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A quarter period gives an independent draw from a normal target.
MEAN_TRAJECTORY_LENGTH = np.pi / 2
# Each chain's step size is multiplied by a random factor in this range. That prevents periodic
# trajectories, and lets a chain leave a region of high curvature.
STEP_SIZE_JITTER = (0.5, 1.5)


class BatchHMCState(NamedTuple):
    """`position` and `gradient` are shaped (chains, size), and `log_density` (chains,)."""

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray


class BatchHMCInfo(NamedTuple):
    """`acceptance_rate` is the proportion of the chains that accepted their proposal."""

    acceptance_rate: float


@dataclass(frozen=True)
class BatchHMCKernel:
    """Metropolis steps on `log_density`, with leapfrog trajectories as proposals.

    `scale` estimates the target's SDs, and is the unit of `step_size`. An inexact `gradient` only
    lowers the acceptance rate.
    """

    log_density: Callable[[np.ndarray], np.ndarray]
    gradient: Callable[[np.ndarray], np.ndarray]
    scale: np.ndarray
    step_size: float

    def create_state(self, position: np.ndarray) -> BatchHMCState:
        return BatchHMCState(position, self.log_density(position), self.gradient(position))

    def step(
        self, rng: np.random.Generator, state: BatchHMCState
    ) -> tuple[BatchHMCState, BatchHMCInfo]:
        chain_count = len(state.position)
        step_sizes = self.step_size * self.scale * rng.uniform(*STEP_SIZE_JITTER, (chain_count, 1))
        momentum = rng.standard_normal(state.position.shape)
        initial_energy = (momentum**2).sum(axis=1) / 2 - state.log_density
        max_squared_momentum = 100 * (state.position.shape[1] + 10)
        is_divergent = np.zeros((chain_count, 1), bool)
        position = state.position
        gradient = state.gradient
        for _ in range(math.ceil(MEAN_TRAJECTORY_LENGTH / self.step_size)):
            momentum = momentum + step_sizes * gradient / 2
            # A divergent chain stops, so that the target is not evaluated where it overflows.
            is_divergent |= ~((momentum**2).sum(axis=1, keepdims=True) < max_squared_momentum)
            position = np.where(is_divergent, state.position, position + step_sizes * momentum)
            gradient = self.gradient(position)
            momentum = momentum + step_sizes * gradient / 2
        log_density = self.log_density(position)
        energy_error = (momentum**2).sum(axis=1) / 2 - log_density - initial_energy
        is_accepted = (energy_error < rng.standard_exponential(chain_count)) & ~is_divergent[:, 0]
        next_state = BatchHMCState(
            np.where(is_accepted[:, None], position, state.position),
            np.where(is_accepted, log_density, state.log_density),
            np.where(is_accepted[:, None], gradient, state.gradient),
        )
        return next_state, BatchHMCInfo(is_accepted.mean())
