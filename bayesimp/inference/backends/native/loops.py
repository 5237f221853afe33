"""A program as a list of loops: those that were traced, interleaved with those of its gradient."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bayesimp.inference.backends.native.expressions import (
    COMPARISONS,
    ONE,
    ZERO,
    Addressing,
    Buffer,
    Node,
    View,
    as_node,
    broadcast_sizes,
    differentiate_nodes,
    load_view,
    sort_topologically,
)

type Update = Literal["store", "add", "maximum"]

# The gradient recomputes these operations, and loads the result of any other.
CHEAP_OPERATIONS = frozenset(
    {"load", "literal", "stop_gradient", "where", *COMPARISONS}
    | {"add", "subtract", "multiply", "divide", "negative", "absolute", "maximum"}
)


class Write(NamedTuple):
    """Each iteration updates its element of `target` with `value`. A scalar target reduces."""

    target: View
    value: Node
    update: Update


class Step(NamedTuple):
    """An operation on earlier steps, a load by its addressing, or a literal by its value."""

    operation: str
    arguments: tuple[int, ...] = ()
    detail: Addressing | float | None = None


class Unit(NamedTuple):
    """The structure of a loop without its data, which is all that its machine code depends on."""

    steps: tuple[Step, ...]
    writes: tuple[tuple[int, Addressing, Update], ...]


@dataclass(slots=True)
class Loop:
    """`saved` replaces nodes by loads of the values that an earlier loop stored."""

    size: int
    writes: list[Write]
    saved: Mapping[Node, Node] = field(default_factory=dict)

    def extract_unit(self) -> tuple[Unit, list[View]]:
        """The loop's structure, and the views that it loads and then writes, in order."""
        step_indices: dict[Node, int] = {}
        steps: list[Step] = []
        views = []
        for node in sort_topologically((write.value for write in self.writes), self.saved):
            step_indices[node] = len(steps)
            if (view := self.saved.get(node, node).view) is not None:
                views.append(view)
                steps.append(Step("load", detail=view.addressing))
            else:
                arguments = tuple(step_indices[argument] for argument in node.arguments)
                steps.append(Step(node.operation, arguments, node.value))
        writes = tuple(
            (step_indices[write.value], write.target.addressing, write.update)
            for write in self.writes
        )
        return Unit(tuple(steps), writes), views + [write.target for write in self.writes]


def allocate_view(size: int) -> View:
    """All of a new workspace buffer."""
    return View(Buffer(size), 0, size)


class _ReverseSchedule:
    """The loops on which `result` depends, each due once its targets' adjoints are complete."""

    def __init__(self, loops: Sequence[Loop], result: Buffer) -> None:
        self._loops = loops
        self._sources: dict[int, set[Buffer]] = {}
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._reader_counts = Counter({result: 0})
        # For each loop, its targets with a reader that is not yet reversed, and 1 until it has run.
        self._wait_counts = [1] * len(loops)
        for index, loop in reversed(list(enumerate(loops))):
            writes = [
                write
                for write in loop.writes
                if write.value.is_active and write.target.buffer in self._reader_counts
            ]
            for buffer in {write.target.buffer for write in writes}:
                self._writers[buffer].append(index)
                self._wait_counts[index] += self._reader_counts[buffer] > 0
            if writes:
                nodes = sort_topologically(write.value for write in writes)
                self._sources[index] = {n.view.buffer for n in nodes if n.view and n.is_active}
                self._reader_counts.update(self._sources[index])

    def iter_due_loops(self, index: int) -> Iterator[Loop]:
        """The loops to reverse after the one at `index` has run, latest first."""
        self._wait_counts[index] -= 1
        due = [-index] if index in self._sources and not self._wait_counts[index] else []
        while due:
            index = -heapq.heappop(due)
            yield self._loops[index]
            for buffer in self._sources[index]:
                self._reader_counts[buffer] -= 1
                for writer in () if self._reader_counts[buffer] else self._writers[buffer]:
                    self._wait_counts[writer] -= 1
                    if not self._wait_counts[writer]:
                        heapq.heappush(due, -writer)


class LoopRecorder:
    """Collects loops in the order of execution. A buffer is complete before any loop reads it."""

    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self._initialized: set[Buffer] = set()
        self._adjoints: dict[Buffer, Buffer] = {}

    def record_writes(self, writes: Sequence[Write], size: int | None = None) -> Loop:
        """Add a loop, after one that initializes each buffer that it is the first to update."""
        if size is None:
            size = broadcast_sizes(n for w in writes for n in (w.target.size, w.value.size))
        loop = Loop(size, [])
        for write in writes:
            buffer = write.target.buffer
            buffer.is_active |= write.value.is_active
            if buffer not in self._initialized:
                is_only_write = sum(other.target.buffer is buffer for other in writes) == 1
                covers_buffer = write.target.indices is None and write.target.size == buffer.size
                if is_only_write and covers_buffer and size == buffer.size:
                    write = write._replace(update="store")
                else:
                    self._fill_buffer(buffer, write.update)
                self._initialized.add(buffer)
            loop.writes.append(write)
        if size and writes:
            self.loops.append(loop)
        return loop

    def _fill_buffer(self, buffer: Buffer, update: Update) -> None:
        identity = as_node(-float("inf")) if update == "maximum" else ZERO
        if buffer.size:
            write = Write(View(buffer, 0, buffer.size), identity, "store")
            self.loops.append(Loop(buffer.size, [write]))

    def get_adjoint(self, view: View) -> View:
        if view.buffer not in self._adjoints:
            self._adjoints[view.buffer] = Buffer(view.buffer.size)
        return view._replace(buffer=self._adjoints[view.buffer])

    def record_gradient(self, result: View, position: View) -> View:
        """Add the loops that compute the gradient of the scalar `result` in `position`.

        Each runs as early as it can. So a term that is added to `result` is differentiated before
        the next is computed, while its intermediate buffers are in cache, and then frees them.
        """
        forward_loops = self.loops
        self.loops = []
        gradient = self.get_adjoint(position)
        self.record_writes([Write(gradient, ZERO, "add")])
        self.record_writes([Write(self.get_adjoint(result), ONE, "add")])
        schedule = _ReverseSchedule(forward_loops, result.buffer)
        for index, loop in enumerate(forward_loops):
            self.loops.append(loop)
            for due_loop in schedule.iter_due_loops(index):
                self._record_reverse_loop(due_loop)
        return gradient

    def _record_reverse_loop(self, forward: Loop) -> None:
        seeds = [
            (write.value, load_view(self.get_adjoint(write.target)))
            for write in forward.writes
            if write.value.is_active and write.target.buffer in self._adjoints
        ]
        increments = differentiate_nodes(seeds)
        writes = [Write(self.get_adjoint(view), value, "add") for view, value in increments]
        expensive = {
            node
            for node in sort_topologically(write.value for write in forward.writes)
            if node.size != 1 and node.operation not in CHEAP_OPERATIONS
        }
        saved = {}
        for node in sort_topologically((write.value for write in writes), expensive):
            if node in expensive:
                view = allocate_view(node.size)
                forward.writes.append(Write(view, node, "store"))
                saved[node] = load_view(view)
        self.record_writes(writes, forward.size).saved = saved
