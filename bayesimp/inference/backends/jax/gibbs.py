"""The stages of a `CompiledSweep`, within an iteration that JAX traces."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from bayesimp.factors.rows import Columns
from bayesimp.inference.backends.jax.interpreter import run_program
from bayesimp.inference.backends.jax.runtime import KeyGenerator, call_host
from bayesimp.inference.backends.native import RecordedProgram
from bayesimp.inference.compiled_sweep import LATTICE_PROBABILITY, CompiledSweep, Stage
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.interface import ImputationKernel, ImputationState
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import Array

# Under `vmap`, chains that chose their kind of sweep at random would each run both kinds.
LATTICE_INTERVAL = round(1 / LATTICE_PROBABILITY)


class RecordedSweep(CompiledSweep):
    """The stages of a sweep, without their native code."""

    program_class = RecordedProgram


class DeviceSweep:
    """Updates a vector of `cells`, which has the Gibbs cells of one column after another.

    Stages act on the arrays of `ChainSweep`: position, state, sampled columns and inputs.
    """

    def __init__(self, target: JointDensity) -> None:
        layout = target.layout
        self._layout = layout
        masks = layout.strategies.get_masks(ImputationStrategy.GIBBS)
        self._compiled = compiled = RecordedSweep(target) if masks else None
        self._initial_inputs = target.create_inputs()
        self._names = list(compiled.sampled_masks) if compiled else []
        self._rows = {name: np.flatnonzero(mask).astype(np.int32) for name, mask in masks.items()}
        self._boundaries = np.cumsum(list(map(len, self._rows.values())), dtype=int).tolist()
        self.initial_cells = np.concatenate(self._list_cells(layout.initialization.columns))
        is_representative = {name: layout.table.get_representative_mask(name) for name in masks}
        # A trace records only one of the cells that a cluster shares.
        self.recorded_indices = np.flatnonzero(np.concatenate(self._list_cells(is_representative)))

    def split_cells(self, cells: Array) -> list[Array]:
        """The cells of each column."""
        return [cells[start:stop] for start, stop in pairwise([0, *self._boundaries])]

    def compute_inputs(self, rng: KeyGenerator, cells: Array) -> list[Array]:
        """The inputs of the density."""
        if self._compiled is None:
            return []
        arrays = self._create_arrays(jnp.zeros(self._layout.size), cells)
        return self._run_stages(self._compiled.last_stages, rng, arrays)[2 + len(self._names) :]

    def update_cells(
        self, rng: KeyGenerator, position: Array, cells: Array, draw_index: Array
    ) -> Array:
        if (compiled := self._compiled) is None:
            return cells
        arrays = self._run_stages(compiled.first_stages, rng, self._create_arrays(position, cells))

        def finish_sweep(stages: Sequence[Stage]) -> Array:
            columns = self._run_stages(stages, rng, arrays)[2:]
            return jnp.concatenate(self._list_cells(dict(zip(self._names, columns, strict=False))))

        return jax.lax.cond(
            draw_index % LATTICE_INTERVAL == 0,
            partial(finish_sweep, compiled.lattice_stages),
            partial(finish_sweep, compiled.overrelaxed_stages),
        )

    def _list_cells(self, columns: Columns) -> list[Array]:
        return [np.zeros(0), *(columns[name][rows] for name, rows in self._rows.items())]

    def _create_arrays(self, position: Array, cells: Array) -> list[Array]:
        layout = self._layout
        columns = {name: jnp.asarray(layout.initialization.columns[name]) for name in self._names}
        for (name, rows), values in zip(self._rows.items(), self.split_cells(cells), strict=True):
            columns[name] = columns[name].at[rows].set(values, unique_indices=True)
        state = jnp.zeros(layout.joint.state_size)
        return [position, state, *columns.values(), *map(jnp.asarray, self._initial_inputs)]

    def _run_stages(
        self, stages: Sequence[Stage], rng: KeyGenerator, arrays: list[Array]
    ) -> list[Array]:
        for stage in stages:
            if isinstance(stage, RecordedProgram):
                arrays = run_program(stage, rng, arrays)
            else:
                arrays = self._call_kernel(stage, rng, arrays)
        return arrays

    def _call_kernel(
        self, kernel: ImputationKernel, rng: KeyGenerator, arrays: list[Array]
    ) -> list[Array]:
        """A kernel that cannot be traced runs on the host."""
        layout = self._layout

        def run_on_host(seed: np.ndarray, state: np.ndarray, *sampled: np.ndarray) -> np.ndarray:
            columns = {
                **layout.initialization.columns,
                **dict(zip(self._names, sampled, strict=True)),
            }
            host_rng = np.random.default_rng(seed.view(np.uint64))
            with np.errstate(all="ignore"):
                kernel.step(host_rng, ImputationState(state, columns))
            return np.concatenate(sampled)

        stop = 2 + len(self._names)
        size = len(self._names) * len(layout.table)
        updated = call_host(run_on_host, size, rng.random(2), *arrays[1:stop])
        return [*arrays[:2], *jnp.split(updated, len(self._names)), *arrays[stop:]]
