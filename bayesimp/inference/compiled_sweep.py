"""What a chain does between its Hamiltonian steps, compiled so that chains run in parallel.

That is to take the parameters and latent cells from the position, to update the Gibbs cells, and to
recompute the density's inputs. A kernel that cannot be traced runs in NumPy, on the same arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, cast

import numpy as np

from bayesimp.factors.rows import ChainColumns
from bayesimp.inference.backends.native import (
    ForwardNamespace,
    ForwardProcedure,
    ForwardProgram,
    RecordedProgram,
    TracedGenerator,
)
from bayesimp.inference.backends.native.actions import Action, pack_copy
from bayesimp.inference.density import JointDensity
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.interface import ImputationKernel, ImputationState
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.inference.traced_state import TracedState
from bayesimp.numerics.namespace import ALL

# The proportion of a chain's sweeps that use lattices, which also reach other modes.
LATTICE_PROBABILITY = 0.25

type Stage = RecordedProgram | ImputationKernel


class _Tracer:
    """A namespace with the arrays of a chain, in the order in which `ChainSweep` binds them."""

    def __init__(self, sweep: CompiledSweep) -> None:
        layout = sweep.target.layout
        self._sweep = sweep
        self.xp = xp = ForwardNamespace()
        self.position = xp.store_vector(layout.size)
        self.parameters = xp.store_vector(layout.joint.state_size)
        self.columns = {name: xp.store_vector(len(layout.table)) for name in sweep.sampled_masks}
        self.inputs = [xp.store_vector(size) for size in sweep.input_sizes]

    def create_state(self) -> TracedState:
        parameters = self.xp.load_vector(self.parameters.view)
        sweep = self._sweep
        return TracedState(self.xp, parameters, self.columns, sweep.sampled_masks, sweep.constants)

    def trace_position(self) -> None:
        layout = self._sweep.target.layout
        position = self.xp.load_vector(self.position.view)
        self.parameters[ALL] = layout.to_state(position, self.columns, self.xp)

    def trace_kernel(self, kernel: ImputationKernel) -> None:
        rng: Any = TracedGenerator(self.xp)
        kernel.step(rng, self.create_state())

    def trace_inputs(self) -> None:
        self._sweep.target.update_inputs(self.inputs, self.create_state().select_rows)


class CompiledSweep:
    """The programs that the chains of `target` share."""

    program_class: type[RecordedProgram] = ForwardProgram

    def __init__(self, target: JointDensity) -> None:
        layout = target.layout
        self.target = target
        self.sampled_masks = layout.strategies.get_masks(
            ImputationStrategy.LATENT, ImputationStrategy.GIBBS
        )
        self.constants = ChainColumns(layout.initialization.columns, varying_names=())
        self.input_sizes = [len(values) for values in target.create_inputs()]
        sampler = ImputationSampler(layout.joint, layout.strategies)
        pairs = list(
            zip(sampler.gibbs_sweep.kernels, sampler.overrelaxed_sweep.kernels, strict=True)
        )
        common = [kernel for kernel, _ in takewhile(lambda pair: pair[0] is pair[1], pairs)]
        lattices = sampler.gibbs_sweep.kernels[len(common) :]
        overrelaxed = sampler.overrelaxed_sweep.kernels[len(common) :]
        with np.errstate(all="ignore"):
            self.first_stages = self._compile_stages(common, _Tracer.trace_position)
            self.lattice_stages = self._compile_stages(lattices)
            self.overrelaxed_stages = self._compile_stages(overrelaxed)
            self.last_stages = self._compile_stages([], _Tracer.trace_inputs)

    def _compile_stages(
        self, kernels: Sequence[ImputationKernel], start: Callable[[_Tracer], None] | None = None
    ) -> list[Stage]:
        stages: list[Stage] = []
        tracer = _Tracer(self)
        if start is not None:
            start(tracer)
            tracer.xp.end_loops()
        for kernel in kernels:
            if not tracer.xp.try_tracing(partial(tracer.trace_kernel, kernel)):
                stages += [self.program_class(tracer.xp), kernel]
                tracer = _Tracer(self)
        stages.append(self.program_class(tracer.xp))
        return [s for s in stages if not isinstance(s, RecordedProgram) or s.calls]


class ChainSweep:
    """One chain's `columns`, and the sweeps that update them and the density's `inputs`."""

    def __init__(self, compiled: CompiledSweep, inputs: Sequence[np.ndarray]) -> None:
        layout = compiled.target.layout
        self._compiled = compiled
        self._inputs = inputs
        self._position = np.empty(layout.size)
        self.columns = ChainColumns(layout.initialization.columns, compiled.sampled_masks)
        self._state = ImputationState(np.empty(layout.joint.state_size), self.columns)
        first = self._bind_stages(compiled.first_stages)
        last = self._bind_stages(compiled.last_stages)
        self._lattice_steps = [*first, *self._bind_stages(compiled.lattice_stages), *last]
        self._overrelaxed_steps = [*first, *self._bind_stages(compiled.overrelaxed_stages), *last]
        self._last_steps = last

    def _bind_stages(self, stages: Sequence[Stage]) -> list[Callable[[Any], object]]:
        sampled = [self.columns[name] for name in self._compiled.sampled_masks]
        arrays = [self._position, self._state.parameters, *sampled, *self._inputs]
        return [
            ForwardProcedure(stage, arrays)
            if isinstance(stage, ForwardProgram)
            else partial(self._run_kernel, cast(ImputationKernel, stage))
            for stage in stages
        ]

    def _run_kernel(self, kernel: ImputationKernel, rng: np.random.Generator) -> None:
        kernel.step(rng, self._state)

    def restore_inputs(self, position: np.ndarray) -> None:
        """Make the inputs agree with the Gibbs cells that the caller has assigned."""
        self._compiled.target.layout.to_state(position, self.columns)
        for step in self._last_steps:
            step(None)

    def iter_sweeps(self, rng: np.random.Generator, position: np.ndarray) -> Iterator[list[Action]]:
        """The actions of each sweep, which read `position` when they run.

        Most sweeps are overrelaxed, since the parameters move too.
        """

        def bind_step(step: Callable[[Any], object]) -> Action:
            if isinstance(step, ForwardProcedure):
                return step.pack_action(rng)
            return partial(step, rng)

        lattice, overrelaxed = (
            [pack_copy(position, self._position), *map(bind_step, steps)]
            for steps in (self._lattice_steps, self._overrelaxed_steps)
        )
        while True:
            yield lattice if rng.random() < LATTICE_PROBABILITY else overrelaxed

    def run_steps(
        self, rng: np.random.Generator, position: np.ndarray, uses_lattices: bool
    ) -> None:
        self._position[:] = position
        for step in self._lattice_steps if uses_lattices else self._overrelaxed_steps:
            step(rng)
