"""The interface of every MCMC kernel, with the state and info records that kernels share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bayesimp.factors.rows import Columns, RowView
from bayesimp.inference.backends.interface import StepInfo
from bayesimp.inference.kernels.gumbel_max import select_candidates
from bayesimp.numerics.namespace import Array

# From a number that identifies a candidate, to arrays that describe it.
type CandidateFunction = Callable[[Array], Sequence[Array]]


class Kernel[State, Info](Protocol):
    """A Markov transition that leaves its target distribution invariant.

    A kernel holds its target and its tuning parameters, and no step changes either. An
    `Adaptation` tunes it by returning a new kernel.
    """

    def step(self, rng: np.random.Generator, state: State, /) -> tuple[State, Info]:
        """Return the next state and the step's statistics, which depend only on the arguments.

        `state` is not modified, except for the column arrays of an `ImputationState`.
        """


class Adaptation[KernelType, Info](Protocol):
    """Tunes the kernel of one chain during warm-up."""

    def update_kernel(self, kernel: KernelType, info: Info, /) -> KernelType:
        """Return the kernel for the next warm-up step, given the `info` of the last one."""

    def finalize_kernel(self, kernel: KernelType, /) -> KernelType:
        """Return the kernel for all steps after the warm-up."""


class HamiltonianInfo(NamedTuple):
    """Block HMC has a Metropolis test for each latent block, and for each group of factors."""

    statistics: StepInfo
    block_acceptance_rates: np.ndarray = np.zeros(0)
    group_acceptance_rates: np.ndarray = np.zeros(0)


@dataclass
class ImputationState:
    """Completed data at fixed parameters, for any number of independent chains.

    `parameters` is the joint model's state, shaped (..., state_size). An incomplete column is
    shaped (..., rows) and holds a valid value in every missing cell.

    Kernels overwrite those cells in place and return the same arrays, since a copy would cost
    time in proportion to the table, not to the missing cells. Call `copy_columns` to keep a state.

    A kernel that reads rows and candidates through these methods can be compiled for a chain,
    which passes a `TracedState`.
    """

    parameters: np.ndarray
    columns: Columns

    def select_rows(self, indices: np.ndarray) -> RowView:
        return RowView(self.columns, indices)

    def map_candidates(self, values: np.ndarray, function: CandidateFunction) -> Sequence[Array]:
        """The arrays that `function` returns for each of `values`, on a new first axis."""
        return function(np.reshape(values, (-1,) + (1,) * self.parameters.ndim))

    def select_best(self, scores: Array, candidates: Sequence[Array]) -> Sequence[Array]:
        """The entry of each of `candidates` at which `scores` is highest on the first axis."""
        choice = scores.argmax(axis=0, keepdims=True)
        return [select_candidates(each, choice) for each in candidates]

    def copy_columns(self, names: Iterable[str]) -> ImputationState:
        """Return a state with its own copy of the columns `names`."""
        copies = {name: self.columns[name].copy() for name in names}
        return ImputationState(self.parameters, {**self.columns, **copies})


class ImputationInfo(NamedTuple):
    """`rejection_count` is the number of cells whose Metropolis proposal was rejected."""

    rejection_count: Array = 0


# The state of a Hamiltonian kernel is the position vector that `StateLayout` describes.
type HamiltonianKernel = Kernel[np.ndarray, HamiltonianInfo]
type ImputationKernel = Kernel[ImputationState, ImputationInfo]
