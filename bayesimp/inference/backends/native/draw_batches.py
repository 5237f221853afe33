"""A procedure that is traced for one posterior draw, and runs on arrays with an axis of draws."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesimp.inference.backends.native.expressions import Buffer
from bayesimp.inference.backends.native.forward import (
    ForwardNamespace,
    TracedGenerator,
    expand_batch_calls,
    partition_loops,
)
from bayesimp.inference.backends.native.loops import Loop, allocate_view
from bayesimp.inference.backends.native.tracing import TracedArray
from bayesimp.inference.backends.native.workspace import (
    Call,
    LinkedCalls,
    Workspace,
    count_table_entries,
)

# One call of the driver takes as many draws as give a table of about this many entries.
TABLE_SIZE = 32_768
_HEADER_SIZE = 4


class NoiseRequest(NamedTuple):
    """A call of a generator's `method`, within a loop over `member_count` candidates."""

    method: str
    member_count: int
    size: int
    arguments: tuple[int, ...] = ()

    def draw_values(self, rng: np.random.Generator, draw_count: int) -> np.ndarray:
        """The numbers that the untraced code would draw, with a row for each draw."""
        shape = (self.member_count, draw_count, self.size)
        values = getattr(rng, self.method)(*self.arguments, size=shape)
        return np.ascontiguousarray(values.swapaxes(0, 1), float).reshape(draw_count, -1)


class DrawNamespace(ForwardNamespace):
    """Each request for random numbers gets a buffer that the caller fills."""

    def __init__(self) -> None:
        super().__init__()
        self.noise_requests: dict[Buffer, NoiseRequest] = {}

    def draw_noise(self, distribution: str, shape: Sequence[int], *arguments: int) -> TracedArray:
        (size,) = shape
        view = allocate_view(self._batch_size * size)
        request = NoiseRequest(distribution, self._batch_size, size, arguments)
        self.noise_requests[view.buffer] = request
        return self._load_input(view, size)


class DrawGenerator(TracedGenerator):
    _xp: DrawNamespace

    def integers(self, high: int, size: Sequence[int]) -> TracedArray:
        return self._xp.draw_noise("integers", size, high)


class DrawProgram:
    """What `xp` has recorded. The stored vectors at `shared_indices` have no axis of draws."""

    def __init__(self, xp: DrawNamespace, shared_indices: Collection[int]) -> None:
        bound = [*xp.stored_buffers, *xp.noise_requests]
        shared_loops: list[Loop] = []
        if not xp.calls:
            varying = {each for index, each in enumerate(bound) if index not in shared_indices}
            shared_loops, xp.recorder.loops = partition_loops(xp.recorder.loops, varying)
        xp.end_loops()
        calls = list(map(Call, shared_loops))
        self._body_start = _HEADER_SIZE + count_table_entries(calls)
        calls += expand_batch_calls(xp.calls)
        persistent = [write.target for loop in shared_loops for write in loop.writes]
        self._linked = LinkedCalls(calls, [allocate_view(1)] * _HEADER_SIZE, persistent, bound)
        self._noise_requests = list(xp.noise_requests.values())

    def run_draws(self, rng: Any, arrays: Sequence[np.ndarray], draw_count: int) -> None:
        """Run in place on `arrays`, one for each stored vector, with contiguous last axes."""
        arrays = [*arrays, *(each.draw_values(rng, draw_count) for each in self._noise_requests)]
        workspace = Workspace(self._linked, [a[0] if a.ndim > 1 else a for a in arrays])
        unused = np.zeros(1)
        run_table: Callable[[int], object] = partial(
            workspace.call_driver, 0, *[unused.ctypes.data] * 3
        )
        run_table(workspace.table.ctypes.data)  # the shared calls and the first draw
        strides = np.array([0, 0, *(a.strides[0] * (a.ndim > 1) for a in arrays)], np.uint64)
        body = workspace.table[self._body_start : -1]
        increments = strides[self._linked.regions[self._body_start : -1]]
        chunk_size = max(min(TABLE_SIZE // len(body), draw_count), 1)
        table = np.zeros(_HEADER_SIZE + chunk_size * len(body) + 1, np.uint64)
        table[:_HEADER_SIZE] = workspace.table[:_HEADER_SIZE]
        bodies = table[_HEADER_SIZE:-1].reshape(chunk_size, -1)
        bodies[:] = body + np.arange(1, chunk_size + 1, dtype=np.uint64)[:, None] * increments
        increments *= np.uint64(chunk_size)
        address = table.ctypes.data
        for start in range(1, draw_count, chunk_size):
            bodies[draw_count - start :] = 0  # a null address ends the table
            run_table(address)
            bodies += increments
