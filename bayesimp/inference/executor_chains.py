"""Chains whose steps run on a `concurrent.futures.Executor`, with the draws of a local run.

A task continues one chain from a restore point to the barrier's target. So workers need no state,
and any number of them can serve any number of chains.
"""

import math
import pickle
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, wait
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import cloudpickle

from bayesimp.errors import SamplingError
from bayesimp.inference.chain_trace import ChainTrace, DrawBarrier, TraceExtension, TraceOrigin
from bayesimp.inference.chains import Chain
from bayesimp.inference.compiled_model import CompiledModel, compile_model, create_chains
from bayesimp.inference.settings import SamplerSettings
from bayesimp.numerics.threads import limit_blas_threads

POLL_SECONDS = 0.1


class _ChainTask(NamedTuple):
    """`payload` is the pickled layout and settings, which compile to `reference_logp`."""

    payload: bytes
    reference_logp: float
    seed: int
    target_accept: float
    chain_index: int


def create_executor_chains(
    compiled: CompiledModel,
    traces: Sequence[ChainTrace],
    settings: SamplerSettings,
    target_accept: float,
    executor: Executor,
) -> list[Chain]:
    # The layout has its Gibbs scope already.
    kernel = "nuts" if compiled.blocks is None else "block_hmc"
    settings = replace(settings, gibbs_scope="auto", hamiltonian_kernel=kernel)
    payload = cloudpickle.dumps((compiled.target.layout, settings))
    shared = payload, compiled.reference_logp, settings.seed, target_accept
    return [
        ExecutorChain(trace, executor, _ChainTask(*shared, index))
        for index, trace in enumerate(traces)
    ]


class ExecutorChain(Chain):
    """Submits one task at a time, and appends its draws to the trace."""

    def __init__(self, trace: ChainTrace, executor: Executor, task: _ChainTask) -> None:
        super().__init__(trace)
        self._executor = executor
        self._task = task

    def _run_steps(self) -> None:
        trace = self._trace
        try:
            while True:
                # The first target is positive, so no task ends within the warm-up.
                trace.barrier.wait_at_target(max(trace.draw_count, 0))
                if trace.barrier.is_closed:
                    return
                self._run_task(trace.barrier.target_draws)
        except (BrokenExecutor, ConnectionResetError, BrokenPipeError, EOFError) as error:
            raise SamplingError(
                "A worker of executor ended abruptly. Worker processes import the calling script, "
                'so a script must call fit under `if __name__ == "__main__":`. If it does, the '
                "worker crashed or ran out of memory."
            ) from error

    def _run_task(self, stop: int) -> None:
        trace = self._trace
        future = self._executor.submit(_continue_chain, self._task, trace.get_origin(), stop)
        while not future.done():
            if trace.barrier.is_closed:
                future.cancel()
                return
            wait([future], POLL_SECONDS)
        trace.append_extension(future.result())


@lru_cache(maxsize=1)
def _compile_payload(payload: bytes) -> CompiledModel:
    return compile_model(*pickle.loads(payload))


def _continue_chain(task: _ChainTask, origin: TraceOrigin, stop: int) -> TraceExtension:
    """In a worker, make the chain's draws before the index `stop`."""
    with limit_blas_threads():
        compiled = _compile_payload(task.payload)
        if not math.isclose(compiled.reference_logp, task.reference_logp, abs_tol=1e-6):
            raise SamplingError(
                "A worker of executor gives the model another density. Install the same version "
                "of bayesimp on every worker."
            )
        barrier = DrawBarrier()
        trace = ChainTrace(barrier, *origin)
        (chain,) = create_chains(compiled, [trace], task.seed, task.target_accept, task.chain_index)
        chain.start()
        try:
            barrier.run_until(stop, [trace], lambda: None)
        finally:
            barrier.close()
            chain.join()
        return trace.export_extension(stop)
