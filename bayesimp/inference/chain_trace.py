"""Storage for the draws of running chains, and the barrier at which they wait."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesimp.inference.run_state import RestorePoint

# Cells are stored for every draw until a fit holds this many numbers, and are then thinned.
MAX_STORED_CELLS = 25_000_000
# A chain stays within this many draws of the slowest, to which a checkpoint is truncated.
MAX_LEAD_DRAWS = 500


class StorageLimit(NamedTuple):
    """`cells_per_step` is for all chains, and the draw counts for one.

    The run makes at least `planned_draws` draws, so it starts with the stride that those need.
    """

    cells_per_step: int
    min_stored_draws: int
    planned_draws: int

    def compute_stride(self, draw_count: int, stride: int = 1) -> int:
        """Double `stride` until the cells of `draw_count` draws are within the limit."""
        stored_count = -(-max(draw_count, self.planned_draws) // stride)
        is_too_large = stored_count * self.cells_per_step > MAX_STORED_CELLS
        if is_too_large and stored_count >= 2 * self.min_stored_draws:
            return self.compute_stride(draw_count, 2 * stride)
        return stride


class DrawBarrier:
    """Lets each chain run to `target_draws`, and blocks it there."""

    def __init__(self) -> None:
        self.target_draws = 0
        self.is_closed = False
        self.failure: BaseException | None = None
        # A `KeyboardInterrupt` in the Python code of `Condition.__enter__` would leave it locked.
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)

    def wait_at_target(self, draw_count: int) -> None:
        """Called by a chain that has made `draw_count` draws."""
        if draw_count < self.target_draws or self.is_closed:
            return
        with self._lock:
            self._condition.notify_all()
            self._condition.wait_for(lambda: self.is_closed or draw_count < self.target_draws)

    def run_until(
        self, target_draws: int, traces: Sequence[ChainTrace], poll: Callable[[], None]
    ) -> None:
        """Return when every trace has `target_draws` draws, calling `poll` in the meantime."""

        def count_draws() -> int:
            return min(trace.committed_draws for trace in traces)

        while not self.is_closed and count_draws() < target_draws:
            with self._lock:
                self.target_draws = min(max(count_draws(), 0) + MAX_LEAD_DRAWS, target_draws)
                self._condition.notify_all()
            poll()
            with self._lock:
                self._condition.wait_for(
                    lambda: self.is_closed or count_draws() >= self.target_draws, timeout=0.1
                )
        if self.failure is not None:
            raise self.failure

    def close(self, failure: BaseException | None = None) -> None:
        with self._lock:
            self.is_closed = True
            self.failure = self.failure or failure
            self._condition.notify_all()


class TraceSegment(NamedTuple):
    """Consecutive draws of one chain. `cells` has the stored draws' values by draw index."""

    positions: list[np.ndarray]
    cells: Mapping[int, np.ndarray]


class TraceOrigin(NamedTuple):
    """The arguments of a trace that continues another, after its barrier."""

    parameter_count: int
    start: RestorePoint
    first_draw: int
    limit: StorageLimit | None


class TraceExtension(NamedTuple):
    """The contents of a trace that ends before the draw `stop`, where its statistics end too."""

    stop: int
    stride: int
    positions: Mapping[int, np.ndarray]
    cells: Mapping[int, np.ndarray]
    statistics: Sequence[Sequence[float]]
    restore_points: Sequence[RestorePoint]


class ChainTrace:
    """One chain's draws: the parameters' positions at each, and the cells at every `stride`th.

    The chain starts at `start`, and its draws before `first_draw` are repetitions that are not
    stored. Warm-up steps have negative draw indices. Without a `limit`, no cells are thinned.
    """

    def __init__(
        self,
        barrier: DrawBarrier,
        parameter_count: int,
        start: RestorePoint,
        first_draw: int = 0,
        limit: StorageLimit | None = None,
    ) -> None:
        self.barrier = barrier
        self.parameter_count = parameter_count
        self.start = start
        self.draw_count = start.draw_index
        self.committed_draws = start.draw_index
        self.stride = 1
        self._limit = limit
        self._lock = threading.Lock()
        self._first_draw = first_draw
        self._positions: dict[int, np.ndarray] = {}
        self._cells: dict[int, np.ndarray] = {}
        self._statistics: list[Sequence[float]] = []
        self._restore_points = [start]

    @property
    def logged_draws(self) -> int:
        """The number of committed draws whose statistics have been recorded too."""
        return min(self.committed_draws, self.start.draw_index + len(self._statistics))

    @property
    def needs_cells(self) -> bool:
        """Whether the next draw may be stored with its cells."""
        return self.draw_count >= self._first_draw and self.draw_count % self.stride == 0

    def commit_draws(self) -> None:
        """Count the recorded draws towards the barrier's target."""
        self.committed_draws = self.draw_count

    def record_step(self, position: np.ndarray, gibbs_values: np.ndarray) -> None:
        """Store the state after a step, once the barrier allows another draw.

        The sampler has now logged the previous step's statistics, so that step is committed.
        Only the concatenation of the arguments matters, and unless `needs_cells` only its start.
        """
        index = self.draw_count
        self.commit_draws()
        self.barrier.wait_at_target(index)
        if self.barrier.is_closed:
            return
        if index >= self._first_draw:
            with self._lock:
                self._store_draw(index, position, gibbs_values)
        self.draw_count += 1

    def _store_draw(self, index: int, position: np.ndarray, gibbs_values: np.ndarray) -> None:
        stride = self._limit.compute_stride(index + 1, self.stride) if self._limit else 1
        self._thin_cells(stride)
        self._positions[index] = position[: self.parameter_count].copy()
        if index % stride == 0:
            self._cells[index] = np.concatenate([position[self.parameter_count :], gibbs_values])

    def _thin_cells(self, stride: int) -> None:
        if stride > self.stride:
            self.stride = stride
            self._cells = {key: cells for key, cells in self._cells.items() if key % stride == 0}

    def get_origin(self) -> TraceOrigin:
        """Where another trace starts, to make the draws that follow these."""
        with self._lock:
            start = self._restore_points[-1]
        first_draw = max(self._first_draw, self.draw_count)
        return TraceOrigin(self.parameter_count, start, first_draw, self._limit)

    def export_extension(self, stop: int) -> TraceExtension:
        """For a chain that has ended at the draw `stop`."""
        statistics = self.get_statistics(self.start.draw_index, stop)
        return TraceExtension(
            stop, self.stride, self._positions, self._cells, statistics, self._restore_points
        )

    def append_extension(self, extension: TraceExtension) -> None:
        """Add the draws of a trace that started at `get_origin`."""
        with self._lock:
            self._thin_cells(extension.stride)
            self._positions.update(extension.positions)
            self._cells.update(extension.cells)
            last_index = self._restore_points[-1].draw_index
            points = extension.restore_points
            self._restore_points += [point for point in points if point.draw_index > last_index]
        self.record_statistics(extension.statistics[self.draw_count - extension.stop :])
        self.draw_count = extension.stop
        self.commit_draws()

    def record_statistics(self, rows: Iterable[Sequence[float]]) -> None:
        """Append the fields of `StepInfo` for the next steps."""
        self._statistics.extend(rows)

    def record_restore_point(self, variables: Mapping[str, np.ndarray]) -> None:
        """Record the chain's state before its next draw."""
        with self._lock:
            self._restore_points.append(RestorePoint(self.draw_count, variables))

    def get_segment(self, start: int, stop: int) -> TraceSegment:
        with self._lock:
            cells = {key: self._cells[key] for key in range(start, stop) if key in self._cells}
            return TraceSegment([self._positions[key] for key in range(start, stop)], cells)

    def get_statistics(self, start: int, stop: int) -> Sequence[Sequence[float]]:
        return self._statistics[start - self.start.draw_index : stop - self.start.draw_index]

    def discard_draws(self, stop: int) -> None:
        """Free the positions and cells before the draw `stop`."""
        with self._lock:
            self._positions = {key: each for key, each in self._positions.items() if key >= stop}
            self._cells = {key: each for key, each in self._cells.items() if key >= stop}

    def select_restore_point(self, draw_index: int) -> RestorePoint:
        """Return the last restore point up to `draw_index`, and free the earlier ones."""
        with self._lock:
            points = self._restore_points
            while len(points) > 1 and points[1].draw_index <= draw_index:
                del points[0]
            return points[0]
