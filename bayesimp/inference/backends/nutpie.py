"""A chain that nutpie runs on a density of the native backend.

nutpie can neither export nor restore a chain. So the chain is a sequence of nutpie runs with a
fixed length. The first includes the warm-up. Each later one starts at the last position, with the
adapted step size and metric, and with a seed that follows from its first draw index.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import nutpie
import pyarrow
from nutpie.compile_pymc import CompiledPyMCModel

from bayesimp.errors import SamplingError
from bayesimp.inference.backends.interface import StepInfo
from bayesimp.inference.backends.native.executable import NativeDensity
from bayesimp.inference.chain_trace import ChainTrace
from bayesimp.inference.chains import Chain
from bayesimp.inference.settings import DEFAULT_TUNE

_EXPAND = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 2, *[ctypes.c_void_p] * 3)
_STATISTIC_NAMES = [
    {"acceptance_rate": "mean_tree_accept"}.get(name, name) for name in StepInfo._fields
]


class NutpieChain(Chain):
    """Each run makes `restore_interval` draws, and pauses at the barrier in a callback."""

    def __init__(
        self,
        density: NativeDensity,
        trace: ChainTrace,
        initial_positions: Sequence[np.ndarray],
        rng: np.random.Generator,
        target_accept: float,
        restore_interval: int,
    ) -> None:
        super().__init__(trace)
        self._density = density
        self._initial_positions = initial_positions
        self._seed = int(rng.integers(2**62))
        self._target_accept = target_accept
        self._restore_interval = restore_interval

    def _run_steps(self) -> None:
        variables = self._trace.start.variables or self._run_warmup()
        while not self._trace.barrier.is_closed:
            self._trace.record_restore_point(variables)
            variables = self._continue_chain(variables)

    def _run_warmup(self) -> Mapping[str, np.ndarray]:
        """Run the warm-up and the first draws, and return the variables of a restore point."""
        tune = -self._trace.draw_count
        # nutpie turns down a point at which any gradient is exactly 0, and asks for another.
        initial_positions = itertools.cycle(self._initial_positions)
        position, steps = self._run_nutpie(
            lambda: next(initial_positions),
            tune=tune,
            draws=self._restore_interval,
            seed=self._seed,
            target_accept=self._target_accept,
            # In a short warm-up Adam finds the step size with a fifth fewer gradients.
            step_size_adapt_method="adam" if tune <= DEFAULT_TUNE else "dual_average",
            store_mass_matrix=True,
        )
        if self._trace.barrier.is_closed:
            return {}
        # Despite its name, this column has standard deviations. It is null where unchanged.
        last_update = np.flatnonzero(steps["mass_matrix_inv"].is_valid())[-1]
        return {
            "position": position,
            "scales": np.array(steps["mass_matrix_inv"][last_update].values),
            "step_size": np.array(steps["step_size_bar"][-1].as_py()),
        }

    def _continue_chain(self, variables: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        def get_initial_position() -> np.ndarray:
            # nutpie has no argument for the metric, but takes it from its first gradient.
            self._density.override_next_evaluation(variables["scales"] ** -2.0)
            return variables["position"].copy()

        position, _ = self._run_nutpie(
            get_initial_position,
            tune=1,  # the minimum, which is too short to change the metric
            draws=self._restore_interval - 1,
            seed=int(np.random.default_rng([self._seed, self._trace.draw_count]).integers(2**62)),
            step_size_adapt_method=repr(float(variables["step_size"])),
        )
        return {**variables, "position": position}

    def _run_nutpie(
        self, get_initial_position: Callable[[], np.ndarray], **options: Any
    ) -> tuple[np.ndarray, pyarrow.RecordBatch]:
        """Record one run, or its steps until the barrier closes. Return its end and statistics."""
        trace = self._trace
        size = self._density.size
        stop = trace.draw_count + options["tune"] + options["draws"]
        is_done = threading.Event()
        last_position = np.empty(size)
        no_gibbs_values = np.zeros(0)
        vector = ctypes.c_double * size

        def record_step(_size: int, _width: int, address: int, *_: int) -> int:
            position = np.frombuffer(vector.from_address(address))
            try:
                trace.record_step(position, no_gibbs_values)
            except Exception as error:
                trace.barrier.close(error)
            if trace.barrier.is_closed or trace.draw_count == stop:
                last_position[:] = position
                is_done.set()
            return 0

        callback = _EXPAND(record_step)
        sampler = nutpie.sample(
            _build_model(self._density, callback, get_initial_position),
            chains=1,
            progress_bar=False,
            return_raw_trace=True,
            blocking=False,
            **options,
        )
        try:
            while not is_done.wait(0.1):
                # This raises a failure, and TimeoutError while the chain runs.
                with suppress(TimeoutError):
                    _ = sampler.is_finished
            result = sampler.abort() if trace.barrier.is_closed else sampler.wait()
        except RuntimeError as error:
            raise SamplingError(f"The sampler failed: {str(error).splitlines()[0]}") from None
        steps = pyarrow.record_batch(result.get_arrow_trace()[1][0])
        columns = (steps[name].to_pylist() for name in _STATISTIC_NAMES)
        trace.record_statistics(list(zip(*columns, strict=True)))
        return last_position, steps


def _build_model(
    density: NativeDensity, callback: Any, get_initial_position: Callable[[], np.ndarray]
) -> CompiledPyMCModel:
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=density,
        # ctypes.cast would make a cycle, and keep the draws until the next full collection.
        compiled_expand_func=SimpleNamespace(
            address=ctypes.c_void_p.from_buffer(callback).value, callback=callback
        ),
        initial_point_func=lambda _: get_initial_position(),
        shared_data={},
        shared_var_keys={},
        user_data=density.table,
        n_expanded=1,
        shape_info=(["unused"], [slice(0, 1)], [()]),
        logp_func=None,
        expand_func=None,
        _n_dim=density.size,
        _shapes={},
        _coords={},
    )
