"""Applying several missing-value kernels in order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesimp.inference.kernels.interface import ImputationInfo, ImputationKernel, ImputationState

# One seed for each kernel of a pass.
type Seeds = Iterable[int | np.random.SeedSequence]


@dataclass(frozen=True)
class KernelSequence:
    """The composition of `kernels`, which draw from one random stream."""

    kernels: Sequence[ImputationKernel]

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        rejection_count = 0
        with np.errstate(all="ignore"):
            for kernel in self.kernels:
                state, info = kernel.step(rng, state)
                rejection_count += info.rejection_count
        return state, ImputationInfo(rejection_count)


def run_kernels(
    kernels: Sequence[ImputationKernel], seeds: Seeds, *states: ImputationState
) -> ImputationInfo:
    """Update all `states` in place, with common random numbers.

    Each kernel has its own seed, so the count of random numbers that one consumes does not affect
    those of the next.
    """
    rejection_count = 0
    with np.errstate(all="ignore"):
        for kernel, seed in zip(kernels, seeds, strict=True):
            for state in states:
                _, info = kernel.step(np.random.default_rng(seed), state)
                rejection_count += info.rejection_count
    return ImputationInfo(rejection_count)
