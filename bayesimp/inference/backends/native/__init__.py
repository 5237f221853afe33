"""The CPU backend: array code is traced into loops, differentiated and compiled by LLVM.

Each loop is one compile unit, such as a family's density or a sum of four products. A unit takes
its data and sizes as arguments, so one copy serves every formula, data set and thread. Units
compile in milliseconds, and nothing is written to disk.
"""

from bayesimp.inference.backends.native.draw_batches import (
    DrawGenerator,
    DrawNamespace,
    DrawProgram,
)
from bayesimp.inference.backends.native.executable import NativeDensity, NativeProgram
from bayesimp.inference.backends.native.forward import (
    ForwardNamespace,
    ForwardProcedure,
    ForwardProgram,
    RecordedProgram,
    TracedGenerator,
)
from bayesimp.inference.backends.native.numpy_arrays import StoredVector

__all__ = [
    "DrawGenerator",
    "DrawNamespace",
    "DrawProgram",
    "ForwardNamespace",
    "ForwardProcedure",
    "ForwardProgram",
    "NativeDensity",
    "NativeProgram",
    "RecordedProgram",
    "StoredVector",
    "TracedGenerator",
]
