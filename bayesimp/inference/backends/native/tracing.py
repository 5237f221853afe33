"""An array namespace that records array code as loops instead of running it."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from bayesimp.inference.backends.native.expressions import (
    ZERO,
    Node,
    View,
    apply_operation,
    as_node,
    broadcast_sizes,
    load_constant,
    load_view,
)
from bayesimp.inference.backends.native.loops import LoopRecorder, Write, allocate_view
from bayesimp.numerics.namespace import (
    Accumulator,
    Array,
    DifferentiableNamespace,
    Increment,
    Index,
)


class TracedArray(NDArrayOperatorsMixin):
    """A lazy array. Its last axis is a loop, and its leading axes are unrolled.

    `nodes` is an object array with the leading axes, and then an axis of length 1.
    """

    def __init__(self, xp: TracingNamespace, nodes: np.ndarray) -> None:
        self.xp = xp
        self.nodes = nodes

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.nodes.shape[:-1], broadcast_sizes(node.size for node in self.nodes.flat))

    @property
    def ndim(self) -> int:
        return self.nodes.ndim

    def __bool__(self) -> bool:
        raise TypeError("A traced array has no truth value. Use xp.where.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Array, **_: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        return self.xp.apply_elementwise(ufunc.__name__, *inputs)

    def __getitem__(self, key: tuple[Any, ...]) -> TracedArray:
        """Index `[..., leading, :]`, or a vector as `[..., index]` with optional new axes."""
        ellipsis, *indices = key
        assert ellipsis is ...
        if isinstance(indices[-1], slice) and indices[-1] == slice(None):
            return self.xp.wrap_nodes(self.nodes[key])
        view = self.xp.get_view(self)
        if indices[-1] is not None:
            *new_axes, index = indices
            return self.xp.load_vector(view.select_elements(index))[..., *new_axes, :]
        index, _ = indices
        if isinstance(index, int | np.integer):
            return self.xp.load_vector(view.select_elements(int(index)))
        scalars = [load_view(view.select_elements(i)) for i in range(view.size)[index]]
        return self.xp.wrap_nodes(np.array(scalars, object).reshape(-1, 1))

    def sum(self, axis: int, keepdims: bool = False) -> TracedArray:
        if axis != -1:
            return self._reduce_leading_axis("add", axis, keepdims)
        assert keepdims

        def sum_node(node: Node) -> Node:
            total = allocate_view(1)
            self.xp.recorder.record_writes([Write(total, node, "add")])
            return load_view(total)

        return self.xp.wrap_nodes(np.vectorize(sum_node, otypes=[object])(self.nodes))

    def max(self, axis: int) -> TracedArray:
        return self._reduce_leading_axis("maximum", axis, keepdims=False)

    def _reduce_leading_axis(self, operation: str, axis: int, keepdims: bool) -> TracedArray:
        combine_nodes = np.frompyfunc(partial(apply_operation, operation), 2, 1)
        reduced = reduce(combine_nodes, np.moveaxis(self.nodes, axis, 0))
        return self.xp.wrap_nodes(np.expand_dims(reduced, axis) if keepdims else reduced)


def convert_to_nodes(array: Array) -> np.ndarray:
    if isinstance(array, TracedArray):
        return array.nodes
    if np.ndim(array) == 0:
        return np.array([as_node(float(array))], object)
    *leading_shape, _ = array.shape
    nodes = [load_constant(array[index]) for index in np.ndindex(*leading_shape)]
    return np.array(nodes, object).reshape(*leading_shape, 1)


class _RecordingAccumulator(Accumulator):
    _xp: TracingNamespace

    def __init__(self, xp: TracingNamespace, size: int) -> None:
        super().__init__(xp, size)
        self._total = allocate_view(size)
        self._is_empty = True

    def add_values(self, index: Index, values: Array) -> None:
        (node,) = convert_to_nodes(values)
        self._xp.recorder.record_writes([Write(self._total.select_elements(index), node, "add")])
        self._is_empty = False

    def get_sum(self) -> Array:
        if self._is_empty:
            self._xp.recorder.record_writes([Write(self._total, ZERO, "add")])
        return self._xp.load_vector(self._total)


class TracingNamespace(DifferentiableNamespace):
    """Operations on NumPy arrays alone run at once, so the program does not repeat them."""

    is_traced = True
    array_class: type[TracedArray] = TracedArray

    def __init__(self) -> None:
        super().__init__(np, special)
        self._where = self._select_elements
        self.recorder = LoopRecorder()

    def wrap_nodes(self, nodes: np.ndarray) -> TracedArray:
        return self.array_class(self, nodes)

    def load_vector(self, view: View) -> TracedArray:
        return self.wrap_nodes(np.array([load_view(view)], object))

    def get_view(self, vector: Array) -> View:
        """Where `vector` is in memory, after computing it if necessary."""
        (node,) = convert_to_nodes(self.materialize(vector)[0])
        assert node.view is not None
        return node.view

    def apply_elementwise(self, operation: str, *arrays: Array) -> TracedArray:
        apply_to_nodes = np.frompyfunc(partial(apply_operation, operation), len(arrays), 1)
        return self.wrap_nodes(apply_to_nodes(*map(convert_to_nodes, arrays)))

    def _select_elements(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        if any(isinstance(array, TracedArray) for array in (condition, if_true, if_false)):
            return self.apply_elementwise("where", condition, if_true, if_false)
        return np.where(condition, if_true, if_false)

    def stop_gradient(self, array: Array) -> Array:
        if isinstance(array, TracedArray):
            return self.apply_elementwise("stop_gradient", array)
        return array

    def stack_predictors(self, arrays: Sequence[Array]) -> Array:
        nodes = np.broadcast_arrays(*map(convert_to_nodes, arrays))
        return self.wrap_nodes(np.stack(nodes, axis=-2))

    def materialize(self, *arrays: Array) -> tuple[Array, ...]:
        """Each traced array refers to its stored values from here on."""
        traced_arrays = [array for array in arrays if isinstance(array, TracedArray)]
        pending = [node for array in traced_arrays for node in array.nodes.flat if not node.view]
        views = {node: allocate_view(node.size) for node in pending}
        for size in dict.fromkeys(node.size for node in views):
            self.recorder.record_writes(
                [Write(view, node, "add") for node, view in views.items() if node.size == size]
            )
        replace_nodes = np.frompyfunc(lambda n: load_view(views[n]) if n in views else n, 1, 1)
        for array in traced_arrays if views else ():
            array.nodes = replace_nodes(array.nodes)
        return arrays

    def create_accumulator(self, size: int) -> Accumulator:
        return _RecordingAccumulator(self, size)

    def scatter_add(self, size: int, increments: Sequence[Increment]) -> Array:
        total = self.create_accumulator(size)
        for index, values in increments:
            total.add_values(index, values)
        return total.get_sum()

    def segment_max(self, vector: Array, starts: np.ndarray, segments: np.ndarray) -> Array:
        maxima = allocate_view(len(starts))
        (node,) = convert_to_nodes(self.stop_gradient(vector))
        target = maxima.select_elements(segments)
        self.recorder.record_writes([Write(target, node, "maximum")])
        return self.load_vector(maxima)
