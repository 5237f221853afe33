"""Several steps of all chains as one function: `lax.scan` over steps and `vmap` over chains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesimp.inference.adaptation import DualAveragingAdaptation, RobbinsMonroAdaptation
from bayesimp.inference.backends.interface import LogDensity, StepInfo
from bayesimp.inference.backends.jax.density import TracedDensity, trace_density
from bayesimp.inference.backends.jax.devices import select_devices
from bayesimp.inference.backends.jax.executable import DeviceExecutable
from bayesimp.inference.backends.jax.gibbs import DeviceSweep
from bayesimp.inference.backends.jax.runtime import JaxRuntime, KeyGenerator
from bayesimp.inference.chain_steps import get_numeric_fields
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.block_hmc import BlockHMCKernel, LatentBlocks
from bayesimp.numerics.namespace import Array

# The steps of one call. Each divides `RESTORE_INTERVAL`.
SCAN_LENGTHS = 10, 5, 2, 1
# A scan is shortened until it records no more numbers than this.
MAX_RECORDED_CELLS = 50_000_000


class ChainState(NamedTuple):
    """`kernel` and `adaptation` have the numeric fields of those objects."""

    key_data: Array
    position: Array
    gibbs_cells: Array
    kernel: Mapping[str, Array]
    adaptation: Mapping[str, Array]


class IterationState(NamedTuple):
    """The state before the draw `draw_index`. The arrays of `chains` have a leading axis."""

    draw_index: Array
    chains: ChainState


class StepRecord(NamedTuple):
    """`cells` has the coordinates after the parameters, and then the recorded Gibbs cells."""

    parameters: Array
    statistics: Array
    cells: Array


class DeviceIteration:
    """Block HMC on `blocks`, or NUTS if that is None, with its adaptation and the Gibbs sweep."""

    def __init__(
        self,
        target: JointDensity,
        blocks: LatentBlocks | None,
        chain_count: int,
        devices: Sequence[Any],
    ) -> None:
        self._layout = layout = target.layout
        self._blocks = blocks
        self._runtime = JaxRuntime()
        self.sweep = DeviceSweep(target)
        self._evaluator = trace_density(target.compute_logp, layout.size, target.create_inputs())
        recorded_count = chain_count * (layout.size + len(self.sweep.recorded_indices))
        self.scan_length = next(
            (length for length in SCAN_LENGTHS if length * recorded_count <= MAX_RECORDED_CELLS), 1
        )
        chain = self.create_chain_state(np.zeros(2, np.uint32), np.zeros(layout.size), 0.5)
        self.executable = DeviceExecutable(
            self._run_scan,
            [stack_chain_states(0, [chain] * chain_count)],
            select_devices(devices, len(layout.table)),
        )

    def create_chain_state(
        self, key_data: np.ndarray, position: np.ndarray, target_accept: float
    ) -> ChainState:
        """The state before the warm-up, on the host."""
        kernel, adaptation = self._create_kernel(self._create_density([]), target_accept)
        fields = get_numeric_fields(kernel), get_numeric_fields(adaptation)
        return ChainState(key_data, position, self.sweep.initial_cells, *fields)

    def _create_density(self, inputs: Sequence[Array]) -> LogDensity:
        return TracedDensity(self._evaluator, self._layout.size, inputs)

    def _create_kernel(self, density: LogDensity, target_accept: Array) -> tuple[Any, Any]:
        runtime = self._runtime
        if self._blocks is not None:
            step_sizes = np.ones(len(self._blocks.block_sizes))
            kernel = BlockHMCKernel(density, self._blocks, step_sizes, runtime=runtime)
            rejection_rates = np.zeros(self._blocks.group_count)
            return kernel, RobbinsMonroAdaptation(target_accept, rejection_rates, runtime)
        from bayesimp.inference.backends.jax.nuts import BlackJAXKernel

        step_size = density.size**-0.25
        adaptation = DualAveragingAdaptation(step_size, target_accept, runtime)
        return BlackJAXKernel(density, step_size), adaptation

    def _step_chain(self, state: ChainState, draw_index: Array) -> tuple[ChainState, StepRecord]:
        key = jax.random.wrap_key_data(state.key_data, impl="threefry2x32")
        rng = KeyGenerator(jax.random.fold_in(key, draw_index))
        density = self._create_density(self.sweep.compute_inputs(rng, state.gibbs_cells))
        kernel, adaptation = self._create_kernel(density, state.adaptation["target_accept"])
        kernel = replace(kernel, **state.kernel)
        adaptation = replace(adaptation, **state.adaptation)
        position, info = kernel.step(rng, state.position)
        cells = self.sweep.update_cells(rng, position, state.gibbs_cells, draw_index)

        def read_fields(record: Any, names: Mapping[str, Array]) -> dict[str, Array]:
            return {name: getattr(record, name) for name in names}

        select = self._runtime.select
        tuned = adaptation.update_kernel(kernel, info)
        final_fields = read_fields(adaptation.finalize_kernel(tuned), state.kernel)
        tuned_fields = select(draw_index == -1, final_fields, read_fields(tuned, state.kernel))
        next_state = ChainState(
            state.key_data,
            position,
            cells,
            select(draw_index < 0, tuned_fields, state.kernel),
            read_fields(adaptation, state.adaptation),
        )
        split = self._layout.joint.size
        recorded_cells = self._runtime.gather(cells, self.sweep.recorded_indices)
        return next_state, StepRecord(
            position[:split],
            jnp.array(info.statistics, float),
            jnp.concatenate([position[split:], recorded_cells]),
        )

    def _run_scan(self, state: IterationState) -> tuple[IterationState, list[StepRecord]]:
        """Step to the next multiple of `scan_length`. Records before the first step are zeros."""

        def step_chains(state: IterationState) -> tuple[IterationState, StepRecord]:
            step = jax.vmap(self._step_chain, in_axes=(0, None))
            chains, record = step(state.chains, state.draw_index)
            return IterationState(state.draw_index + 1, chains), record

        def skip_step(state: IterationState) -> tuple[IterationState, StepRecord]:
            split = self._layout.joint.size
            cell_count = self._layout.size - split + len(self.sweep.recorded_indices)
            widths = split, len(StepInfo._fields), cell_count
            return state, StepRecord(*(jnp.zeros((len(state.chains.position), n)) for n in widths))

        def visit_offset(state: IterationState, offset: Array) -> tuple[IterationState, StepRecord]:
            is_due = state.draw_index % self.scan_length == offset
            return jax.lax.cond(is_due, step_chains, skip_step, state)

        offsets = range(self.scan_length)
        state, records = jax.lax.scan(visit_offset, state, jnp.arange(self.scan_length))
        # As separate arrays, the cells of a step are transferred only if its draw is stored.
        return state, [StepRecord(*(field[offset] for field in records)) for offset in offsets]


def stack_chain_states(draw_index: int, chains: Sequence[ChainState]) -> IterationState:
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *chains)
    return IterationState(np.array(draw_index), stacked)
