"""A traced log density with its gradient, and a copy of its memory for each chain."""

import ctypes
from collections.abc import Sequence

import numpy as np

from bayesimp.inference.backends.interface import DensityFunction, Evaluation
from bayesimp.inference.backends.native.expressions import Buffer, View
from bayesimp.inference.backends.native.loops import allocate_view
from bayesimp.inference.backends.native.tracing import TracingNamespace
from bayesimp.inference.backends.native.workspace import Call, LinkedCalls, Workspace

# From the address of a unit's arguments to that of the next entry in the table.
_UNIT_TYPE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class NativeProgram:
    """`function` of a position with `size` entries, compiled. `inputs` are its initial inputs."""

    def __init__(self, function: DensityFunction, size: int, inputs: Sequence[np.ndarray]) -> None:
        xp = TracingNamespace()
        self.initial_inputs = inputs
        self.inputs = [allocate_view(len(values)) for values in inputs]
        self.position = View(Buffer(size, is_active=True), 0, size)
        logp, components = function(
            xp, xp.load_vector(self.position), [xp.load_vector(view) for view in self.inputs]
        )
        self.logp = xp.get_view(logp)
        self.components = xp.get_view(components)
        self.gradient = xp.recorder.record_gradient(self.logp, self.position)
        products = [(0, 0.0 * xp.load_vector(view)) for view in (self.logp, self.gradient)]
        self.finiteness_check = xp.get_view(xp.scatter_add(1, products))
        self.header = (self.position, self.gradient, self.logp, self.finiteness_check)
        self.linked = LinkedCalls(
            list(map(Call, xp.recorder.loops)), self.header, [*self.inputs, self.components]
        )

    def create_density(self) -> NativeDensity:
        return NativeDensity(self)


class NativeDensity:
    """Evaluates a program in its own workspace, without holding the interpreter's lock.

    C code can call `address` with `table`, as `codegen.DRIVER` describes. A caller may modify
    `inputs` in place.
    """

    def __init__(self, program: NativeProgram) -> None:
        self._program = program
        self.size = program.position.size
        self.address = program.linked.driver_address
        self._workspace = Workspace(program.linked)
        self._call_driver = self._workspace.call_driver
        self.table = self._workspace.table
        self.inputs = [self._workspace.get_array(view) for view in program.inputs]
        self._exchange = np.empty(2 * self.size + 1)
        start = self._exchange.ctypes.data
        self._pointers = (*(start + 8 * self.size * k for k in range(3)), self.table.ctypes.data)
        self.components = self._workspace.get_array(program.components)
        self._first_unit_index = len(program.header)
        self._first_unit_address = self.table[len(program.header)]
        self._override: object = None
        self.set_inputs(program.initial_inputs)

    def set_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        for array, values in zip(self.inputs, inputs, strict=True):
            array[:] = values

    def evaluate(self, position: np.ndarray) -> Evaluation:
        self._exchange[: self.size] = position
        status = self._call_driver(self.size, *self._pointers)
        logp = -np.inf if status else self._exchange[-1]
        return Evaluation(logp, self._exchange[self.size : -1].copy(), self.components.copy())

    def override_next_evaluation(self, gradient: np.ndarray) -> None:
        """Make the next evaluation alone return `gradient`, with a log density of 0."""
        # An exception in the callback would leave the driver without a valid address.
        gradient = np.asarray(gradient, float).reshape(self.size)
        program = self._program
        workspace = self._workspace
        table = self.table
        index = self._first_unit_index
        original_address = self._first_unit_address

        def write_results(_arguments: int) -> int:
            workspace.get_array(program.gradient)[:] = gradient
            workspace.get_array(program.logp)[:] = 0
            workspace.get_array(program.finiteness_check)[:] = 0
            table[index] = original_address
            return table[-1:].ctypes.data  # the null entry, at which the driver stops

        self._override = unit = _UNIT_TYPE(write_results)
        table[index] = ctypes.c_void_p.from_buffer(unit).value
