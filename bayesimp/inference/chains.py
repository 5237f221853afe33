"""A Markov chain that runs in the background, and the one that takes a kernel's steps."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from bayesimp.errors import SamplingError
from bayesimp.factors.rows import Columns
from bayesimp.inference.backends.interface import LogDensity
from bayesimp.inference.backends.native import NativeDensity
from bayesimp.inference.backends.native.actions import Action, pack_copy, run_actions
from bayesimp.inference.chain_steps import ChainStep, get_numeric_fields
from bayesimp.inference.chain_trace import ChainTrace
from bayesimp.inference.compiled_sweep import ChainSweep, CompiledSweep
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.interface import Adaptation, HamiltonianInfo, HamiltonianKernel
from bayesimp.inference.strategies import ImputationStrategy

# The number of draws between the restore points of a `SteppedChain`.
RESTORE_INTERVAL = 20


class Chain(ABC):
    """Runs in a thread from `trace.start`, and records in `trace` until its barrier closes."""

    def __init__(self, trace: ChainTrace) -> None:
        self._trace = trace
        self._thread = threading.Thread(target=self._run_chain, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def join(self) -> None:
        """After the barrier has closed, wait until the trace has every step's statistics."""
        if self._thread.is_alive():
            self._thread.join()

    def _run_chain(self) -> None:
        try:
            self._run_steps()
        except BaseException as error:  # a panic in nutpie is no Exception
            self._trace.barrier.close(error)

    @abstractmethod
    def _run_steps(self) -> None: ...


class AdaptiveKernel(NamedTuple):
    """An untuned kernel on `density`, with the adaptation that tunes it and what runs its steps."""

    density: NativeDensity
    kernel: HamiltonianKernel
    adaptation: Adaptation[Any, HamiltonianInfo]
    step: ChainStep


def draw_initial_position(
    rng: np.random.Generator, density: LogDensity, parameter_count: int
) -> np.ndarray:
    """An overdispersed position, shrunk towards the initial fit until its density is positive."""
    position = rng.uniform(-1, 1, density.size)
    position[:parameter_count] *= 2
    minimum_logp = density.evaluate(0 * position).logp - 10 * (density.size + 10)
    for _ in range(30):
        if density.evaluate(position).logp > minimum_logp:
            return position
        position /= 2
    raise SamplingError(
        "The model gives the data a density of zero. Look for extreme values, and for priors or "
        "bounds that contradict the data."
    )


def _get_rng_state(rng: np.random.Generator) -> np.ndarray:
    """The state of a PCG64 generator as 64-bit words."""
    state = rng.bit_generator.state
    words = [*divmod(state["state"]["state"], 2**64), *divmod(state["state"]["inc"], 2**64)]
    return np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)


def _set_rng_state(rng: np.random.Generator, words: np.ndarray) -> None:
    state_high, state_low, increment_high, increment_low, has_uint32, uinteger = words.tolist()
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {
            "state": state_high << 64 | state_low,
            "inc": increment_high << 64 | increment_low,
        },
        "has_uint32": has_uint32,
        "uinteger": uinteger,
    }


def _restore_kernel(kernel: Any, variables: Mapping[str, np.ndarray]) -> HamiltonianKernel:
    arrays = {name: variables[name] for name in get_numeric_fields(kernel)}
    values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    return replace(kernel, **values)


class _StepBatch:
    """Runs up to `length` steps, and keeps the values that `arrays` have after each."""

    def __init__(
        self, arrays: Sequence[np.ndarray], length: int, lock: AbstractContextManager
    ) -> None:
        self._lock = lock
        self._records = [np.empty((length, len(array))) for array in arrays]
        self._copies = [
            b"".join(map(pack_copy, arrays, rows, strict=True))
            for rows in zip(*self._records, strict=True)
        ]

    def run_steps(self, steps: Sequence[Sequence[Action]]) -> list[np.ndarray]:
        """For each of the arrays, its values by step, which the next call overwrites."""
        pairs = zip(steps, self._copies, strict=False)
        actions = [action for step, copy in pairs for action in (*step, copy)]
        with self._lock if any(map(callable, actions)) else nullcontext():
            run_actions(actions)
        return [record[: len(steps)] for record in self._records]


class SteppedChain(Chain):
    """Alternates a step on the parameters and latent cells with a Gibbs sweep over other cells.

    After the warm-up, `batch_length` steps run in one native call. It divides `RESTORE_INTERVAL`.
    A batch that needs the interpreter holds `lock`, which can keep chains from contending for it.
    """

    def __init__(
        self,
        target: JointDensity,
        sweep: CompiledSweep | None,
        sampler: AdaptiveKernel,
        trace: ChainTrace,
        rng: np.random.Generator,
        lock: AbstractContextManager,
        batch_length: int,
    ) -> None:
        super().__init__(trace)
        strategies = target.layout.strategies
        self._gibbs_rows = strategies.get_masks(ImputationStrategy.GIBBS)
        self._recorded_masks = strategies.get_representative_masks(ImputationStrategy.GIBBS)
        self._sweep = sweep
        self._sampler = sampler
        self._rng = rng
        (self._kernel_rng,) = rng.spawn(1)
        self._lock = lock
        self._batch_length = batch_length

    @np.errstate(all="ignore")
    def _run_steps(self) -> None:
        trace = self._trace
        density, kernel, adaptation, step = self._sampler
        sweep = ChainSweep(self._sweep, density.inputs) if self._sweep else None
        if trace.start.variables:
            kernel = _restore_kernel(kernel, trace.start.variables)
            self._restore_state(trace.start.variables, sweep)
        else:
            step.position[:] = draw_initial_position(self._rng, density, trace.parameter_count)
        columns = sweep.columns if sweep else {}
        arrays = [step.position, step.statistics, *(columns[name] for name in self._recorded_masks)]
        batch = _StepBatch(arrays, self._batch_length, self._lock)
        kernel_action = step.create_action(self._kernel_rng)
        sweeps = sweep.iter_sweeps(self._rng, step.position) if sweep else repeat([])

        def advance_chain(step_count: int) -> None:
            steps = [[kernel_action, *next(sweeps)] for _ in range(step_count)]
            self._record_steps(*batch.run_steps(steps))

        while trace.draw_count < 0 and not trace.barrier.is_closed:
            step.set_kernel(kernel)
            advance_chain(1)
            kernel = adaptation.update_kernel(kernel, step.get_info())
        if not trace.start.variables:
            kernel = adaptation.finalize_kernel(kernel)
        step.set_kernel(kernel)
        while not trace.barrier.is_closed:
            if trace.draw_count % RESTORE_INTERVAL == 0:
                trace.record_restore_point(self._export_state(columns) | get_numeric_fields(kernel))
            trace.commit_draws()
            trace.barrier.wait_at_target(trace.draw_count)
            if not trace.barrier.is_closed:
                advance_chain(self._batch_length)

    def _record_steps(
        self, positions: np.ndarray, statistics: np.ndarray, *columns: np.ndarray
    ) -> None:
        masks = self._recorded_masks.values()
        cells = [values.compress(mask, axis=1) for values, mask in zip(columns, masks, strict=True)]
        self._trace.record_statistics(statistics.tolist())
        gibbs_values = np.concatenate([positions[:, :0], *cells], axis=1)
        for position, values in zip(positions, gibbs_values, strict=True):
            self._trace.record_step(position, values)

    def _export_state(self, columns: Columns) -> dict[str, np.ndarray]:
        return {
            "position": self._sampler.step.position.copy(),
            "kernel_rng": _get_rng_state(self._kernel_rng),
            "gibbs_rng": _get_rng_state(self._rng),
            **{
                f"gibbs_cells_{index}": columns[name][mask]
                for index, (name, mask) in enumerate(self._gibbs_rows.items())
            },
        }

    def _restore_state(self, variables: Mapping[str, np.ndarray], sweep: ChainSweep | None) -> None:
        self._sampler.step.position[:] = variables["position"]
        _set_rng_state(self._kernel_rng, variables["kernel_rng"])
        _set_rng_state(self._rng, variables["gibbs_rng"])
        if sweep:
            for index, (name, mask) in enumerate(self._gibbs_rows.items()):
                sweep.columns[name][mask] = variables[f"gibbs_cells_{index}"]
            sweep.restore_inputs(variables["position"])
