"""Sequences of native calls, which run without taking the interpreter's lock between them.

A native action is packed addresses, so whatever they point to must outlive it.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from bayesimp.inference.backends.native.compiler import compile_units
from bayesimp.inference.backends.native.variates import get_numpy_sampler_address

# Calls in the format of `run_calls` in `control_units`, or a Python function.
type Action = bytes | Callable[[], object]

_CALL_FORMAT = struct.Struct("6Q")
# By method of a generator, the function of NumPy's C API for random numbers that it calls.
_FILL_FUNCTIONS = {
    "random": "random_standard_uniform_fill",
    "standard_normal": "random_standard_normal_fill",
    "standard_exponential": "random_standard_exponential_fill",
}


def pack_call(function_address: int, *arguments: int) -> bytes:
    """A call of a C function with at most five `arguments`, each an integer or an address."""
    return _CALL_FORMAT.pack(function_address, *arguments, *[0] * (5 - len(arguments)))


def pack_copy(source: np.ndarray, target: np.ndarray) -> bytes:
    """A copy between contiguous arrays of one size."""
    assert source.flags.c_contiguous and target.flags.c_contiguous
    assert source.nbytes == target.nbytes
    address = _get_address(ctypes.memmove)
    return pack_call(address, target.ctypes.data, source.ctypes.data, source.nbytes)


def pack_random_fill(rng: np.random.Generator, distribution: str, target: np.ndarray) -> bytes:
    """The equivalent of calling the method `distribution` of `rng` with `out=target`."""
    address = get_numpy_sampler_address(_FILL_FUNCTIONS[distribution])
    state_address = rng.bit_generator.ctypes.bit_generator.value
    return pack_call(address, state_address, len(target), target.ctypes.data)


def run_actions(actions: Iterable[Action]) -> None:
    for is_native, group in groupby(actions, lambda action: isinstance(action, bytes)):
        if is_native:
            _get_call_runner()(b"".join([*group, pack_call(0)]))  # type: ignore[list-item]
        else:
            for function in group:
                function()  # type: ignore[operator]


def _get_address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


@cache
def _get_call_runner() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compile_units([]).run_calls_address)
