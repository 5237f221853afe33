"""Where a program's buffers lie, and each thread's memory with the table that the driver reads."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from bayesimp.inference.backends.native.compiler import compile_units
from bayesimp.inference.backends.native.control_units import ControlUnit
from bayesimp.inference.backends.native.expressions import Buffer, View
from bayesimp.inference.backends.native.loops import Loop, Unit

DRIVER_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)
# Buffers start at multiples of this many doubles, which is one cache line.
_ALIGNMENT = 8
# An entry of a table is a number, or an offset into the workspace or into a bound array after it.
_ABSOLUTE_REGION = 0
_WORKSPACE_REGION = 1


class Call:
    """A loop's iteration count, its unit and the unit's arguments. A program may repeat it."""

    def __init__(self, loop: Loop) -> None:
        self.size = loop.size
        self.unit: Unit | ControlUnit
        self.unit, self.views = loop.extract_unit()


def count_table_entries(calls: Iterable[Call]) -> int:
    """The length of the calls' part of a table."""
    return sum(2 + sum(1 + (view.indices is not None) for view in call.views) for call in calls)


def _get_capacity(buffer: Buffer) -> int:
    """Buffers of similar sizes share memory. The padding spreads them over the cache's sets."""
    if buffer.size <= _ALIGNMENT:
        return _ALIGNMENT
    return (1 << (buffer.size - 1).bit_length()) + _ALIGNMENT


def _assign_offsets(
    calls: Sequence[Call], persistent: Iterable[Buffer], bound: Iterable[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the total size. After its last use, a buffer's memory is reused."""
    offsets: dict[Buffer, int] = {}
    free_offsets: dict[int, list[int]] = defaultdict(list)
    end = 0

    def allocate_buffer(buffer: Buffer) -> None:
        nonlocal end
        capacity = _get_capacity(buffer)
        if free_offsets[capacity]:
            offsets[buffer] = free_offsets[capacity].pop()
        else:
            offsets[buffer] = end
            end += capacity

    excluded = {*bound}
    for buffer in persistent:
        if buffer.data is None and buffer not in excluded:
            allocate_buffer(buffer)
            excluded.add(buffer)
    last_indices = {call: index for index, call in enumerate(calls)}
    buffers_by_call = {
        call: [v.buffer for v in call.views if v.buffer.data is None and v.buffer not in excluded]
        for call in last_indices
    }
    last_uses: dict[Buffer, int] = {}
    for call, index in last_indices.items():
        for buffer in buffers_by_call[call]:
            last_uses[buffer] = max(index, last_uses.get(buffer, 0))
    released = defaultdict(list)
    for buffer, index in last_uses.items():
        released[index].append(buffer)
    for index, call in enumerate(calls):
        for buffer in buffers_by_call.pop(call, ()):
            if buffer not in offsets:
                allocate_buffer(buffer)
        for buffer in released.get(index, ()):
            free_offsets[_get_capacity(buffer)].append(offsets[buffer])
    return offsets, end


class LinkedCalls:
    """`calls`, compiled, with a layout of their buffers that all threads share.

    `header` has the views that `codegen.DRIVER` reads. Those, and the `persistent` views, keep
    their values between runs. Each `Workspace` supplies an array for every `bound` buffer.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        header: Sequence[View],
        persistent: Sequence[View] = (),
        bound: Sequence[Buffer] = (),
    ) -> None:
        self.calls = calls  # the table points into their constants and indices
        self._header = header
        compiler = compile_units(call.unit for call in dict.fromkeys(calls))
        self.driver_address = compiler.driver_address
        self.bound_sizes = [buffer.size for buffer in bound]
        self.offsets, self.size = _assign_offsets(
            calls, [view.buffer for view in (*header, *persistent)], bound
        )
        self._regions = {buffer: _WORKSPACE_REGION + 1 + i for i, buffer in enumerate(bound)}
        entries_by_call = {}
        for call in dict.fromkeys(calls):
            entries = [compiler.unit_addresses[call.unit], _ABSOLUTE_REGION]
            entries += [call.size, _ABSOLUTE_REGION]
            for view in call.views:
                entries += self._locate_view(view)
                if view.indices is not None:
                    entries += [view.indices.ctypes.data, _ABSOLUTE_REGION]
            entries_by_call[call] = np.array(entries, np.uint64)
        first = np.array([self._locate_view(view) for view in header], np.uint64).ravel()
        parts = [first, *map(entries_by_call.__getitem__, calls), np.zeros(2, np.uint64)]
        self.entries, self.regions = np.concatenate(parts).reshape(-1, 2).T

    def _locate_view(self, view: View) -> tuple[int, int]:
        """The byte offset of `view` in its region, and that region."""
        buffer = view.buffer
        if buffer.data is not None:
            return buffer.data.ctypes.data + 8 * view.offset, _ABSOLUTE_REGION
        if buffer in self._regions:
            return 8 * view.offset, self._regions[buffer]
        return 8 * (self.offsets[buffer] + view.offset), _WORKSPACE_REGION


class Workspace:
    """One thread's memory for `linked`, and the `table` argument of `codegen.DRIVER`."""

    def __init__(self, linked: LinkedCalls, bound_arrays: Sequence[np.ndarray] = ()) -> None:
        for array, size in zip(bound_arrays, linked.bound_sizes, strict=True):
            if array.shape != (size,) or array.dtype != np.float64 or not array.flags.c_contiguous:
                raise ValueError(f"A bound array must be a contiguous vector of {size} doubles.")
        self._linked = linked
        self._bound_arrays = bound_arrays
        memory = np.empty(linked.size + _ALIGNMENT)
        self._memory = memory[-memory.ctypes.data // 8 % _ALIGNMENT :]
        addresses = [0, *(array.ctypes.data for array in (self._memory, *bound_arrays))]
        self.table = linked.entries + np.array(addresses, np.uint64)[linked.regions]
        self.call_driver = DRIVER_TYPE(linked.driver_address)

    def get_array(self, view: View) -> np.ndarray:
        """The elements of a persistent `view`."""
        start = self._linked.offsets[view.buffer] + view.offset
        return self._memory[start : start + view.size]
