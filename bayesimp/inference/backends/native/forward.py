"""Compiled procedures without a gradient, which draw random numbers and assign to arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import special

from bayesimp.inference.backends.native.actions import pack_call, pack_random_fill
from bayesimp.inference.backends.native.codegen import SCALAR_OPERATIONS
from bayesimp.inference.backends.native.expressions import (
    Buffer,
    Node,
    View,
    load_constant,
    load_view,
    sort_topologically,
)
from bayesimp.inference.backends.native.loops import CHEAP_OPERATIONS, Loop, Write, allocate_view
from bayesimp.inference.backends.native.numpy_arrays import ForwardArray, StoredVector
from bayesimp.inference.backends.native.tracing import TracedArray, TracingNamespace
from bayesimp.inference.backends.native.workspace import Call, LinkedCalls, Workspace
from bayesimp.numerics.namespace import Array

# The methods of a NumPy generator that fill a program's random numbers before each run.
DISTRIBUTIONS = ("random", "standard_normal", "standard_exponential")


def _find_batched_nodes(writes: Sequence[Write], batched_buffers: set[Buffer]) -> set[Node]:
    nodes: set[Node] = set()
    for node in sort_topologically(write.value for write in writes):
        is_batched_load = node.view is not None and node.view.buffer in batched_buffers
        if is_batched_load or not nodes.isdisjoint(node.arguments):
            nodes.add(node)
    return nodes


def _find_invariant_nodes(writes: Sequence[Write], batched_buffers: set[Buffer]) -> list[Node]:
    """The maximal vector subexpressions that read no batched buffer and call a function."""
    batched = _find_batched_nodes(writes, batched_buffers)
    expensive: set[Node] = set()
    for node in sort_topologically(write.value for write in writes):
        is_call = node.size != 1 and node.operation not in CHEAP_OPERATIONS
        if node not in batched and (is_call or not expensive.isdisjoint(node.arguments)):
            expensive.add(node)
    reachable = sort_topologically((write.value for write in writes), expensive)
    return [node for node in reachable if node in expensive]


def partition_loops(
    loops: Sequence[Loop], batched_inputs: set[Buffer]
) -> tuple[list[Loop], list[Loop]]:
    """The loops that run once, and those that then run for each member of the batch."""
    batched_buffers = set(batched_inputs)
    for loop in loops:
        nodes = _find_batched_nodes(loop.writes, batched_buffers)
        batched_buffers.update(write.target.buffer for write in loop.writes if write.value in nodes)
    shared_loops = []
    batched_loops = []
    for loop in loops:
        shared = [write for write in loop.writes if write.target.buffer not in batched_buffers]
        batched = [write for write in loop.writes if write.target.buffer in batched_buffers]
        saved = {}
        for node in _find_invariant_nodes(batched, batched_buffers):
            shared.append(Write(allocate_view(node.size), node, "store"))
            saved[node] = load_view(shared[-1].target)
        if shared:
            shared_loops.append(Loop(loop.size, shared))
        if batched:
            batched_loops.append(Loop(loop.size, batched, saved))
    return shared_loops, batched_loops


def _build_copy_call(source: View, target: View) -> Call:
    return Call(Loop(source.size, [Write(target, load_view(source), "store")]))


def _select_member(batch: View, member: int, size: int) -> View:
    return View(batch.buffer, batch.offset + member * size, size)


class BatchCall(NamedTuple):
    """`calls` run once for each of `member_count` members.

    `inputs` and `outputs` pair a view that the calls use with one that has a part for each member.
    """

    member_count: int
    calls: Sequence[Call]
    inputs: Sequence[tuple[View, View]]
    outputs: Sequence[tuple[View, View]]

    def iter_calls(self) -> Iterator[Call]:
        for member in range(self.member_count):
            for view, batch in self.inputs:
                yield _build_copy_call(_select_member(batch, member, view.size), view)
            yield from self.calls
            for view, batch in self.outputs:
                yield _build_copy_call(view, _select_member(batch, member, view.size))


def expand_batch_calls(calls: Sequence[Call | BatchCall]) -> list[Call]:
    """`calls` in the order of execution, with those of a batch once for each member."""
    return [
        call
        for each in calls
        for call in (each.iter_calls() if isinstance(each, BatchCall) else [each])
    ]


class ForwardNamespace(TracingNamespace):
    """Records a procedure on stored arrays, as a list of `calls`."""

    array_class = ForwardArray

    def __init__(self) -> None:
        super().__init__()
        # Without a gradient, these need no finite differences.
        self.gammainc = special.gammainc
        self.gammaincc = special.gammaincc
        self.betainc = special.betainc
        self.calls: list[Call | BatchCall] = []
        self.stored_buffers: list[Buffer] = []
        self.noise_buffers = {name: Buffer(0) for name in DISTRIBUTIONS}
        self._batch_size = 1
        # Within `map_batch`, one member's copy of each batched input, and the whole input.
        self._batched_inputs: dict[View, View] | None = None

    def apply_elementwise(self, operation: str, *arrays: Array) -> TracedArray:
        """A scalar operation gets a loop of its own, so that those around it are vectorized."""
        if operation not in SCALAR_OPERATIONS:
            return super().apply_elementwise(operation, *arrays)
        return self.materialize(super().apply_elementwise(operation, *self.materialize(*arrays)))[0]

    def store_vector(self, size: int) -> StoredVector:
        """Append an array that each `ForwardProcedure` is bound to."""
        view = allocate_view(size)
        self.stored_buffers.append(view.buffer)
        return StoredVector(self, view)

    def draw_noise(self, distribution: str, shape: Sequence[int]) -> TracedArray:
        """Random numbers, which differ between the members of any batch."""
        (size,) = shape
        buffer = self.noise_buffers[distribution]
        view = View(buffer, buffer.size, self._batch_size * size)
        buffer.size += view.size
        return self._load_input(view, size)

    def _load_input(self, view: View, size: int) -> TracedArray:
        if self._batched_inputs is None:
            return self.load_vector(view)
        member_view = allocate_view(size)
        self._batched_inputs[member_view] = view
        return self.load_vector(member_view)

    def _take_loops(self) -> list[Loop]:
        loops = self.recorder.loops
        self.recorder.loops = []
        return loops

    def end_loops(self) -> None:
        """Append the loops that were recorded to `calls`."""
        self.calls += map(Call, self._take_loops())

    def map_batch(
        self, values: np.ndarray, function: Callable[[Array], Sequence[Array]]
    ) -> list[TracedArray]:
        """The vectors that `function` returns for each of `values`, stacked on a new first axis.

        Members reuse one set of intermediate buffers, and what they all share runs once.
        """
        self.end_loops()
        self._batch_size = len(values)
        inputs: dict[View, View] = {}
        self._batched_inputs = inputs
        values_view = load_constant(values).view
        assert values_view is not None
        results = list(map(self.get_view, function(self._load_input(values_view, 1))))
        outputs = [allocate_view(len(values) * result.size) for result in results]
        shared, batched = partition_loops(self._take_loops(), {view.buffer for view in inputs})
        self._batch_size = 1
        self._batched_inputs = None
        self.calls += map(Call, shared)
        pairs = list(zip(results, outputs, strict=True))
        self.calls.append(
            BatchCall(len(values), list(map(Call, batched)), [*inputs.items()], pairs)
        )
        stacked = np.empty((len(results), len(values), 1), object)
        for index, (result, output) in enumerate(pairs):
            for member in range(len(values)):
                stacked[index, member, 0] = load_view(_select_member(output, member, result.size))
        return list(map(self.wrap_nodes, stacked))

    def try_tracing(self, trace_procedure: Callable[[], object]) -> bool:
        """Record the procedure, or else record nothing and return False."""
        call_count = len(self.calls)
        noise_sizes = {buffer: buffer.size for buffer in self.noise_buffers.values()}
        try:
            trace_procedure()
        # NumPy code can fail on traced arrays in any way. A real fault recurs when NumPy runs it.
        except Exception:
            self._take_loops()
            del self.calls[call_count:]
            self._batch_size = 1
            self._batched_inputs = None
            for buffer, size in noise_sizes.items():
                buffer.size = size
            return False
        self.end_loops()
        return True


class TracedGenerator:
    """The methods of `np.random.Generator` that a procedure can call."""

    def __init__(self, xp: ForwardNamespace) -> None:
        self._xp = xp

    def random(self, size: Sequence[int]) -> TracedArray:
        return self._xp.draw_noise("random", size)

    def standard_normal(self, size: Sequence[int]) -> TracedArray:
        return self._xp.draw_noise("standard_normal", size)

    def standard_exponential(self, size: Sequence[int]) -> TracedArray:
        return self._xp.draw_noise("standard_exponential", size)

    def integers(self, high: int, size: Sequence[int]) -> Array:
        return np.floor(high * self.random(size))  # type: ignore[operator]

    def standard_gamma(self, shape: Array, size: Sequence[int]) -> Array:
        return np.exp(self._draw_variates("draw_log_gamma", shape, size))

    def beta(self, a: Array, b: Array, size: Sequence[int]) -> Array:
        log_a, log_b = (self._draw_variates("draw_log_gamma", shape, size) for shape in (a, b))
        return 1 / (1 + np.exp(log_b - log_a))

    def standard_t(self, df: Array, size: Sequence[int]) -> Array:
        return self.standard_normal(size) * np.sqrt(df / 2 / self.standard_gamma(df / 2, size))

    def logistic(self, size: Sequence[int]) -> Array:
        return np.log(self.standard_exponential(size) / self.standard_exponential(size))

    def poisson(self, mean: Array, size: Sequence[int]) -> Array:
        return self._draw_variates("draw_poisson", mean, size)

    def negative_binomial(self, n: Array, p: Array, size: Sequence[int]) -> Array:
        return self.poisson(self.standard_gamma(n, size) * (1 - p) / p, size)

    def _draw_variates(self, operation: str, parameter: Array, size: Sequence[int]) -> Array:
        return self._xp.apply_elementwise(operation, self.random(size), parameter)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"A traced generator does not support {name}.")


class RecordedProgram:
    """What `xp` has recorded."""

    def __init__(self, xp: ForwardNamespace) -> None:
        self.calls = xp.calls
        self.stored_buffers = xp.stored_buffers
        self.noise_views = {
            name: View(buffer, 0, buffer.size)
            for name, buffer in xp.noise_buffers.items()
            if buffer.size
        }


class ForwardProgram(RecordedProgram):
    """What `xp` has recorded, compiled for any number of threads."""

    def __init__(self, xp: ForwardNamespace) -> None:
        super().__init__(xp)
        # The driver's position, gradient and log density are unused.
        header = [allocate_view(1)] * 4
        calls = expand_batch_calls(xp.calls)
        self.linked = LinkedCalls(calls, header, [*self.noise_views.values()], xp.stored_buffers)


class ForwardProcedure:
    """Runs `program` on `arrays`, one for each stored vector, without the interpreter's lock."""

    def __init__(self, program: ForwardProgram, arrays: Sequence[np.ndarray]) -> None:
        self._driver_address = program.linked.driver_address
        self._workspace = workspace = Workspace(program.linked, arrays)
        self._noise = {name: workspace.get_array(v) for name, v in program.noise_views.items()}
        self._unused = np.zeros(1)
        self._arguments = (0, *[self._unused.ctypes.data] * 3, workspace.table.ctypes.data)

    def __call__(self, rng: Any) -> None:
        for distribution, noise in self._noise.items():
            getattr(rng, distribution)(out=noise)
        self._workspace.call_driver(*self._arguments)

    def pack_action(self, rng: np.random.Generator) -> bytes:
        """The native action that equals a call with `rng`."""
        fills = [pack_random_fill(rng, name, noise) for name, noise in self._noise.items()]
        return b"".join([*fills, pack_call(self._driver_address, *self._arguments)])
