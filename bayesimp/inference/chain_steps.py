"""A chain's Hamiltonian step as an action on its position: compiled, or else run by NumPy."""

from abc import ABC, abstractmethod
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from bayesimp.inference.backends.interface import StepInfo
from bayesimp.inference.backends.native import ForwardProcedure, ForwardProgram, NativeDensity
from bayesimp.inference.backends.native.actions import Action
from bayesimp.inference.backends.native.runtime import (
    DensitySubroutine,
    KernelGenerator,
    KernelNamespace,
    NativeRuntime,
)
from bayesimp.inference.kernels.interface import HamiltonianInfo, HamiltonianKernel
from bayesimp.numerics.namespace import ALL


def get_numeric_fields(record: Any) -> dict[str, np.ndarray]:
    """The fields of a kernel or an `Adaptation` that change in the warm-up: numbers and arrays."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {
        name: np.asarray(value)
        for name, value in values.items()
        if isinstance(value, int | float | np.ndarray)
    }


class ChainStep(ABC):
    """Each step updates `position` in place, and writes its `StepInfo` to `statistics`."""

    def __init__(self, size: int) -> None:
        self.position = np.empty(size)
        self.statistics = np.empty(len(StepInfo._fields))

    @abstractmethod
    def set_kernel(self, kernel: HamiltonianKernel) -> None:
        """Take the following steps with the tuning of `kernel`."""

    @abstractmethod
    def create_action(self, rng: np.random.Generator) -> Action:
        """What takes one step, each time that it runs."""

    @abstractmethod
    def get_info(self) -> HamiltonianInfo:
        """The info of the last step."""


class InterpretedStep(ChainStep):
    def set_kernel(self, kernel: HamiltonianKernel) -> None:
        self._kernel = kernel

    def create_action(self, rng: np.random.Generator) -> Action:
        return partial(self._take_step, rng)

    def get_info(self) -> HamiltonianInfo:
        return self._info

    def _take_step(self, rng: np.random.Generator) -> None:
        self.position[:], self._info = self._kernel.step(rng, self.position)
        self.statistics[:] = self._info.statistics


class StepProgram:
    """The step of a `kernel` that has a `runtime` and a native `density`, compiled for all chains.

    The kernel's numeric fields are inputs, so that one program serves every tuning.
    """

    def __init__(self, kernel: Any) -> None:
        xp = KernelNamespace()
        density = DensitySubroutine(xp, kernel.density)
        position = xp.store_vector(density.size)
        statistics = xp.store_vector(len(StepInfo._fields))
        self.field_sizes = {name: value.size for name, value in get_numeric_fields(kernel).items()}
        tuning = {name: xp.store_vector(size).take(ALL) for name, size in self.field_sizes.items()}
        kernel = replace(kernel, density=density, runtime=NativeRuntime(xp), **tuning)
        end, (step_info, *vectors) = kernel.step(KernelGenerator(xp), position.take(ALL))
        position[ALL] = end
        for index, value in enumerate(step_info):
            statistics[index] = value
        self.info_sizes = [vector.shape[-1] for vector in vectors]
        for vector, size in zip(vectors, self.info_sizes, strict=True):
            xp.store_vector(size)[ALL] = vector
        xp.end_loops()
        self.forward = ForwardProgram(xp)


class CompiledStep(ChainStep):
    """Runs `program` on one chain's `density`."""

    def __init__(self, program: StepProgram, density: NativeDensity) -> None:
        super().__init__(density.size)
        self._density = density  # owns the memory that its table points to
        self._tuning = {name: np.empty(size) for name, size in program.field_sizes.items()}
        self._info_vectors = [np.empty(size) for size in program.info_sizes]
        arrays = [
            *DensitySubroutine.get_bound_arrays(density),
            self.position,
            self.statistics,
            *self._tuning.values(),
            *self._info_vectors,
        ]
        self._procedure = ForwardProcedure(program.forward, arrays)

    def set_kernel(self, kernel: HamiltonianKernel) -> None:
        for name, array in self._tuning.items():
            array[:] = getattr(kernel, name)

    def create_action(self, rng: np.random.Generator) -> Action:
        return self._procedure.pack_action(rng)

    def get_info(self) -> HamiltonianInfo:
        vectors = (vector.copy() for vector in self._info_vectors)
        return HamiltonianInfo(StepInfo._make(self.statistics.tolist()), *vectors)
