"""Functions of an `ImputationState` that run compiled on large batches of posterior draws.

The compiled code consumes the same random numbers as NumPy, so both agree up to rounding, except in
draws that NumPy makes by rejection. NumPy runs small batches, and any function that is untraceable.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayesimp.factors.rows import ChainColumns, Columns
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationKernel, ImputationState
from bayesimp.inference.kernels.sequence import KernelSequence
from bayesimp.numerics.namespace import ALL, Array

if TYPE_CHECKING:
    from bayesimp.inference.backends.native import DrawProgram

# Below this many rows in all draws and repeats, tracing costs more than it saves.
MIN_TOTAL_ROWS = 40_000
# NumPy's overhead makes fewer rows cost as much as this many.
OVERHEAD_ROWS = 16


class _Compilation(NamedTuple):
    """`constants` are the columns without an axis of draws, whose values are in the `program`."""

    program: DrawProgram
    constants: Columns
    result_size: int


class BatchFunction:
    """`function(rng, state, *vectors)` returns a vector for each draw, and reads `row_count` rows.

    It may assign to the columns of `state`. All draws share the `vectors`. `repeat_count` is the
    expected number of calls.
    """

    def __init__(self, function: Callable[..., Array], row_count: int, repeat_count: int) -> None:
        self._function = function
        self._rows_per_draw = max(row_count, OVERHEAD_ROWS) * repeat_count
        self._compilations: dict[tuple, _Compilation | None] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again, since machine code belongs to this process."""
        return vars(self) | {"_compilations": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(self, rng: Any, state: ImputationState, *vectors: np.ndarray) -> np.ndarray:
        varying = {name: values for name, values in state.columns.items() if values.ndim > 1}
        compilation = self._find_compilation(state, varying, vectors)
        if compilation is None:
            return self._function(rng, state, *vectors)
        result = np.empty((len(state.parameters), compilation.result_size))
        inputs = [np.ascontiguousarray(each, float) for each in (*vectors, state.parameters)]
        compilation.program.run_draws(rng, [*inputs, *varying.values(), result], len(result))
        return result

    def _find_compilation(
        self, state: ImputationState, varying: Columns, vectors: tuple[np.ndarray, ...]
    ) -> _Compilation | None:
        draw_count = len(state.parameters) if state.parameters.ndim == 2 else 0
        if draw_count * self._rows_per_draw < MIN_TOTAL_ROWS:
            return None
        if not all(_is_bindable(values, draw_count) for values in varying.values()):
            return None
        key = (*varying, *(each.shape[-1] for each in (state.parameters, *vectors)))
        with self._lock:
            if key not in self._compilations:
                self._compilations[key] = self._compile_function(state, varying, vectors)
        compilation = self._compilations[key]
        if compilation is None or not all(
            values is state.columns[name] or np.array_equal(values, state.columns[name], True)
            for name, values in compilation.constants.items()
        ):
            return None
        return compilation

    def _compile_function(
        self, state: ImputationState, varying: Columns, vectors: tuple[np.ndarray, ...]
    ) -> _Compilation | None:
        from bayesimp.inference.backends.native import DrawGenerator, DrawNamespace, DrawProgram
        from bayesimp.inference.traced_state import TracedState

        xp = DrawNamespace()
        *traced_vectors, parameters = (
            xp.load_vector(xp.store_vector(each.shape[-1]).view)
            for each in (*vectors, state.parameters)
        )
        columns = {name: xp.store_vector(values.shape[-1]) for name, values in varying.items()}
        masks = {name: np.ones(values.shape[-1], bool) for name, values in varying.items()}
        constants = {name: values for name, values in state.columns.items() if name not in varying}
        traced_state = TracedState(xp, parameters, columns, masks, ChainColumns(constants, ()))
        try:
            with np.errstate(all="ignore"):
                result = self._function(DrawGenerator(xp), traced_state, *traced_vectors)
            (result_size,) = np.shape(result) or (1,)
            xp.store_vector(result_size)[ALL] = result
        # NumPy code can fail on traced arrays in any way. A real fault recurs when NumPy runs it.
        except Exception:
            return None
        return _Compilation(DrawProgram(xp, range(len(vectors))), constants, result_size)


def _is_bindable(values: np.ndarray, draw_count: int) -> bool:
    has_layout = values.shape[:-1] == (draw_count,) and values.shape[-1] > 1
    return has_layout and values.dtype == np.float64 and values.flags.c_contiguous


def _count_rejections(
    kernel: ImputationKernel, rng: np.random.Generator, state: ImputationState
) -> Array:
    return kernel.step(rng, state)[1].rejection_count


class BatchKernel:
    """`kernel`, which reads `row_count` rows, as a `BatchFunction`."""

    def __init__(self, kernel: ImputationKernel, row_count: int, repeat_count: int) -> None:
        self._count_rejections = BatchFunction(
            partial(_count_rejections, kernel), row_count, repeat_count
        )

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        return state, ImputationInfo(int(np.sum(self._count_rejections(rng, state))))


def compile_kernels(
    kernels: Iterable[ImputationKernel], repeat_count: int
) -> list[ImputationKernel]:
    """Equivalent kernels, of which those that update an `UpdateBlock` can run compiled."""
    compiled: list[ImputationKernel] = []
    for kernel in kernels:
        block = getattr(getattr(kernel, "target", kernel), "block", None)
        if isinstance(kernel, KernelSequence):
            compiled.append(KernelSequence(compile_kernels(kernel.kernels, repeat_count)))
        elif block is None:
            compiled.append(kernel)
        else:
            compiled.append(BatchKernel(kernel, len(block.rows), repeat_count))
    return compiled
