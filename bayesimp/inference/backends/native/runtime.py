"""The arrays, control flow and random numbers of a kernel that the native backend traces."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from bayesimp.inference.backends.interface import Evaluation
from bayesimp.inference.backends.native.control_units import ControlUnit
from bayesimp.inference.backends.native.executable import NativeDensity
from bayesimp.inference.backends.native.expressions import (
    Buffer,
    View,
    load_constant,
    sort_topologically,
)
from bayesimp.inference.backends.native.forward import ForwardNamespace, TracedGenerator
from bayesimp.inference.backends.native.loops import CHEAP_OPERATIONS, allocate_view
from bayesimp.inference.backends.native.numpy_arrays import ForwardArray, store_vector
from bayesimp.inference.backends.native.tracing import TracedArray, convert_to_nodes
from bayesimp.inference.backends.native.workspace import Call, count_table_entries
from bayesimp.inference.kernels.runtime import Runtime
from bayesimp.numerics.namespace import ALL, Array


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to corresponding arrays of nested tuples, named or not."""
    first = trees[0]
    if not isinstance(first, tuple):
        return function(*trees)
    children = [map_leaves(function, *each) for each in zip(*trees, strict=True)]
    return getattr(first, "_make", tuple)(children)


class _ControlCall(Call):
    def __init__(self, unit: ControlUnit, size: int, views: Sequence[View]) -> None:
        self.size = size
        self.unit = unit
        self.views = list(views)


def _get_buffers(calls: Iterable[Call]) -> dict[Buffer, None]:
    return {view.buffer: None for call in calls for view in call.views if view.buffer.data is None}


class _Vector(ForwardArray):
    """An array without leading axes. A scalar is a vector of size 1."""

    xp: KernelNamespace

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate:
            return self.xp.load_vector(self.xp.copy_vectors(*args[0]))
        if function is np.sum:
            return self.sum(axis=-1, keepdims=True)
        return super().__array_function__(function, types, args, kwargs)


class KernelNamespace(ForwardNamespace):
    """Records a procedure that may have loops over its calls."""

    array_class = _Vector
    calls: list[Call]  # type: ignore[assignment]

    def materialize(self, *arrays: Array) -> tuple[Array, ...]:
        """`arrays` stay lazy, since a loop's body that stores one may never run."""
        copies = (each.copy() if isinstance(each, ForwardArray) else each for each in arrays)
        return super().materialize(*copies)

    def apply_elementwise(self, operation: str, *arrays: Array) -> TracedArray:
        """An expensive operation is stored at once, so that no later use repeats it."""
        result = super().apply_elementwise(operation, *arrays)
        is_cheap = result.nodes.item().operation in CHEAP_OPERATIONS
        return result if is_cheap else self.materialize(result)[0]

    def copy_vectors(self, *vectors: Array) -> View:
        """A new buffer with the concatenation of `vectors`."""
        sizes = (convert_to_nodes(vector).item().size for vector in vectors)
        bounds = list(accumulate(sizes, initial=0))
        view = allocate_view(bounds[-1])
        for vector, (start, stop) in zip(vectors, pairwise(bounds), strict=True):
            store_vector(self, view.select_elements(slice(start, stop)), vector)
        return view

    def append_control_call(self, unit: ControlUnit, size: int, *views: View) -> Call:
        self.end_loops()
        self.calls.append(_ControlCall(unit, size, views))
        return self.calls[-1]

    def assign_results(self, pairs: Sequence[tuple[Array, ...]], start: int) -> None:
        """Assign each result to its variable, as if at once. The calls from `start` computed them.

        Where those never read a variable, they write to it directly, which saves two copies.
        """
        self.end_loops()
        nodes = [convert_to_nodes(result).item() for _, result in pairs]
        used = _get_buffers(self.calls[start:])
        loaded = {node.view.buffer for node in sort_topologically(nodes) if node.view}
        outer = {*_get_buffers(self.calls[:start]), *self.stored_buffers}
        outer.update(self.noise_buffers.values())
        renamed: dict[Buffer, Buffer] = {}
        copies = []
        for (array, result), node in zip(pairs, nodes, strict=True):
            variable = self.get_view(array)
            view = node.view
            if (
                view is not None
                and view.indices is None
                and view.size == view.buffer.size == variable.size
                and view.buffer in used.keys() - outer - renamed.keys()
                and variable.buffer not in used.keys() | loaded
            ):
                renamed[view.buffer] = variable.buffer
            else:
                copies.append((variable, self.load_vector(self.copy_vectors(result))))
        self.end_loops()
        for call in self.calls[start:]:
            call.views = [v._replace(buffer=renamed.get(v.buffer, v.buffer)) for v in call.views]
        for variable, copy in copies:
            store_vector(self, variable, copy)

    def record_while(
        self, trace_condition: Callable[[], Array], trace_body: Callable[[], object]
    ) -> None:
        self.end_loops()
        start = len(self.calls)
        condition = self.copy_vectors(trace_condition())
        exit_jump = self.append_control_call("jump_if_zero", 0, condition)
        exit_index = len(self.calls) - 1
        trace_body()
        self.end_loops()
        # As arguments of the last call, the buffers from before the loop keep their memory in it.
        inner_buffers = _get_buffers(self.calls[start:])
        live_views = [
            View(buffer, 0, buffer.size)
            for buffer in _get_buffers(self.calls[:start])
            if buffer in inner_buffers
        ]
        zero = load_constant(np.zeros(1)).view
        assert zero is not None
        back_jump = self.append_control_call("jump_if_zero", 0, zero, *live_views)
        back_jump.size = (-1 - count_table_entries(self.calls[start:-1])) % 2**64
        exit_jump.size = count_table_entries(self.calls[exit_index:]) - 1


class NativeRuntime(Runtime):
    def __init__(self, xp: KernelNamespace) -> None:
        self._xp = xp

    def run_while[State](
        self, condition: Callable[[State], Array], body: Callable[[State], State], state: State
    ) -> State:
        xp = self._xp

        def copy_leaf(leaf: Array) -> Array:
            return xp.load_vector(xp.copy_vectors(leaf))

        variables = map_leaves(copy_leaf, state)

        def trace_body() -> None:
            pairs: list[tuple[Array, ...]] = []
            xp.end_loops()
            start = len(xp.calls)
            map_leaves(lambda *pair: pairs.append(pair), variables, body(variables))
            xp.assign_results(pairs, start)

        xp.record_while(partial(condition, variables), trace_body)
        return variables

    def run_repeatedly[State](
        self, count: Array, body: Callable[[State], State], state: State
    ) -> State:
        if isinstance(count, int) and count == 1:
            return body(state)
        return self.run_while(
            lambda each: each[0] >= 1, lambda each: (each[0] - 1, body(each[1])), (count, state)
        )[1]

    def select[Value](self, condition: Array, if_true: Value, if_false: Value) -> Value:
        return map_leaves(partial(self._xp.where, condition), if_true, if_false)

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        # A reduction is vectorized, and additions at indices are not.
        index = 0 if size == 1 else indices
        return self._xp.scatter_add(size, [(index, values)])

    def multiply_matrix(self, matrix: sparse.csr_array, vector: Array) -> Array:
        if isinstance(vector, np.ndarray):
            return matrix @ vector
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        return self._xp.scatter_add(matrix.shape[0], [(rows, matrix.data * vector[matrix.indices])])


class KernelGenerator(TracedGenerator):
    """The methods of `np.random.Generator` that a Hamiltonian kernel calls, outside its loops."""

    def random(self, size: Any = 1) -> TracedArray:
        return super().random([size])

    def standard_normal(self, size: Any = 1) -> TracedArray:
        return super().standard_normal([size])

    def standard_exponential(self, size: Any = 1) -> TracedArray:
        return super().standard_exponential([size])

    def uniform(self, low: Array, high: Array, size: int = 1) -> Array:
        return low + (high - low) * self.random(size)

    def geometric(self, p: float) -> Array:
        return 1 + np.floor(self.standard_exponential() / -np.log1p(-p))  # type: ignore[operator]


class DensitySubroutine:
    """A density like `template`, for which it adds the stored vectors of `get_bound_arrays`."""

    def __init__(self, xp: KernelNamespace, template: NativeDensity) -> None:
        self._xp = xp
        self.size = template.size
        arrays = self.get_bound_arrays(template)
        self._table, self._components = (xp.store_vector(len(array)) for array in arrays)

    @staticmethod
    def get_bound_arrays(density: NativeDensity) -> list[np.ndarray]:
        return [density.table.view(float), density.components]

    def evaluate(self, position: Array) -> Evaluation:
        xp = self._xp
        view = xp.get_view(position)
        assert view.size == self.size and view.indices is None
        gradient = allocate_view(self.size)
        logp = allocate_view(1)
        xp.append_control_call(
            "evaluate_density", self.size, view, gradient, logp, self._table.view
        )
        arrays: list[Array] = [*map(xp.load_vector, (logp, gradient)), self._components.take(ALL)]
        return Evaluation(*arrays)
