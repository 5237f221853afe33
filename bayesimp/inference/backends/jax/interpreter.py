"""Replaying in JAX a procedure that the native backend has recorded as loops over buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from bayesimp.inference.backends.jax import special, variates
from bayesimp.inference.backends.jax.indexing import IndexMap
from bayesimp.inference.backends.jax.runtime import KeyGenerator
from bayesimp.inference.backends.native.expressions import Buffer, View
from bayesimp.inference.backends.native.forward import BatchCall, RecordedProgram
from bayesimp.inference.backends.native.loops import Unit, Update
from bayesimp.inference.backends.native.workspace import Call
from bayesimp.numerics.namespace import Array

# Any other operation has the name of a function of NumPy or `scipy.special`.
_OPERATIONS: Mapping[str, Callable[..., Array]] = {
    "stop_gradient": lambda values: values,
    "where": lambda condition, *branches: jnp.where(condition != 0, *branches),
    "gammainccinv": special.gammainccinv,
    "draw_log_gamma": variates.draw_log_gamma,
    "draw_poisson": variates.draw_poisson,
}


def find_operation(name: str) -> Callable[..., Array]:
    return _OPERATIONS.get(name) or getattr(jnp, name, None) or getattr(jax.scipy.special, name)


def run_program(
    program: RecordedProgram, rng: KeyGenerator, arrays: Sequence[Array]
) -> list[Array]:
    """The values that `arrays`, one for each stored vector, have after `program`."""
    memory = _Memory(dict(zip(program.stored_buffers, arrays, strict=True)))
    for distribution, view in program.noise_views.items():
        memory.buffers[view.buffer] = getattr(rng, distribution)(view.size)
    memory.run_calls(program.calls)
    return [memory.buffers[buffer] for buffer in program.stored_buffers]


def _get_index(view: View) -> slice | np.ndarray:
    if view.indices is None:
        return slice(view.offset, view.offset + view.size)
    return view.offset + view.indices


class _Memory:
    """The current value of each buffer that is not constant. An assignment replaces it."""

    def __init__(self, buffers: dict[Buffer, Array]) -> None:
        self.buffers = buffers

    def run_calls(self, calls: Iterable[Call | BatchCall]) -> None:
        for call in calls:
            if isinstance(call, BatchCall):
                self._run_batch(call)
            else:
                self._run_loop(call)

    def _run_batch(self, batch: BatchCall) -> None:
        """Members run one after another, so memory does not grow with their number."""

        def run_member(inputs: Sequence[Array]) -> list[Array]:
            memory = _Memory(dict(self.buffers))
            for (view, _), values in zip(batch.inputs, inputs, strict=True):
                memory._update_view(view, values, "store")
            memory.run_calls(batch.calls)
            return [jnp.broadcast_to(memory._load_view(v), v.size) for v, _ in batch.outputs]

        inputs = [
            jnp.reshape(self._load_view(whole), (batch.member_count, view.size))
            for view, whole in batch.inputs
        ]
        for (_, whole), values in zip(batch.outputs, jax.lax.map(run_member, inputs), strict=True):
            self._update_view(whole, values.ravel(), "store")

    def _run_loop(self, call: Call) -> None:
        assert isinstance(call.unit, Unit)
        views = iter(call.views)
        values: list[Array] = []
        for step in call.unit.steps:
            if step.operation == "literal":
                values.append(step.detail)
            elif step.operation == "load":
                values.append(self._load_view(next(views)))
            else:
                result = find_operation(step.operation)(*(values[i] for i in step.arguments))
                values.append(jnp.asarray(result, float))
        for (index, _, update), view in zip(call.unit.writes, views, strict=True):
            self._update_view(view, jnp.broadcast_to(values[index], call.size), update)

    def _load_view(self, view: View) -> Array:
        data = view.buffer.data
        if data is None:
            return self._get_buffer(view.buffer)[_get_index(view)]
        if view.size == 1:
            return data[_get_index(view)].item()
        return data if view.indices is None and view.size == len(data) else data[_get_index(view)]

    def _get_buffer(self, buffer: Buffer) -> Array:
        return (
            jnp.asarray(self.buffers[buffer]) if buffer in self.buffers else jnp.zeros(buffer.size)
        )

    def _update_view(self, view: View, values: Array, update: Update) -> None:
        """Several `values` for a `view` of one element are reduced."""
        index = _get_index(view)
        if view.size == 1 and update != "store":
            values = (jnp.sum if update == "add" else jnp.max)(values, keepdims=True)
        if update == "add" and not isinstance(index, slice):
            sums = IndexMap(index).sum_values(values, view.buffer.size)
            result = self._get_buffer(view.buffer) + sums
        elif not isinstance(index, slice):
            elements = self._get_buffer(view.buffer).at[index]
            result = elements.set(values) if update == "store" else elements.max(values)
        else:
            if update != "store":
                values = find_operation(update)(self._load_view(view), values)
            result = values
            if view.size < view.buffer.size:
                buffer = self._get_buffer(view.buffer)
                result = jnp.concatenate([buffer[: index.start], values, buffer[index.stop :]])
        self.buffers[view.buffer] = result
