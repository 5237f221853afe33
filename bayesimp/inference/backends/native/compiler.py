"""Machine code for compile units, kept for the life of the process."""

import ctypes
import threading
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from bayesimp.inference.backends.native.codegen import (
    DRIVER,
    VECTOR_SYMBOLS,
    emit_declarations,
    emit_unit,
)
from bayesimp.inference.backends.native.control_units import (
    CONTROL_ASSEMBLY,
    CONTROL_UNITS,
    ControlUnit,
)
from bayesimp.inference.backends.native.loops import Unit
from bayesimp.inference.backends.native.variates import (
    NUMPY_SAMPLERS,
    VARIATE_ASSEMBLY,
    get_numpy_sampler_address,
)


def _link_vector_functions() -> list[str]:
    """The operations that glibc's libmvec vectorizes on this processor. Others run as scalars."""
    if not llvm.get_host_cpu_features().get("avx2"):
        return []
    try:
        library = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return []
    symbols = {name: symbol for name, symbol in VECTOR_SYMBOLS.items() if hasattr(library, symbol)}
    for symbol in symbols.values():
        llvm.add_symbol(symbol, ctypes.cast(library[symbol], ctypes.c_void_p).value)
    return list(symbols)


class UnitCompiler:
    """An LLVM just-in-time compiler for this processor."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._declarations = emit_declarations(_link_vector_functions())
        self._context = llvm.create_context()
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        for name in NUMPY_SAMPLERS:
            llvm.add_symbol(name, get_numpy_sampler_address(name))
        module = self._parse_module(DRIVER + CONTROL_ASSEMBLY + VARIATE_ASSEMBLY)
        self._engine = llvm.create_mcjit_compiler(module, self._machine)
        self._engine.finalize_object()
        self.driver_address: int = self._engine.get_function_address("driver")
        self.run_calls_address: int = self._engine.get_function_address("run_calls")
        self.unit_addresses: dict[Unit | ControlUnit, int] = {
            unit: self._engine.get_function_address(unit) for unit in CONTROL_UNITS
        }

    def _parse_module(self, assembly: str) -> llvm.ModuleRef:
        module = llvm.parse_assembly(assembly, self._context)
        module.triple = self._machine.triple
        module.data_layout = str(self._machine.target_data)
        module.verify()
        return module

    def compile_units(self, units: Iterable[Unit | ControlUnit]) -> None:
        """Add those of `units` that `unit_addresses` lacks."""
        new_units = [
            unit
            for unit in dict.fromkeys(units)
            if unit not in self.unit_addresses and isinstance(unit, Unit)
        ]
        if not new_units:
            return
        names = {unit: f"unit{len(self.unit_addresses) + i}" for i, unit in enumerate(new_units)}
        functions = [emit_unit(name, unit) for unit, name in names.items()]
        module = self._parse_module("\n".join([self._declarations, *functions]))
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.loop_interleaving = False
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._machine, options)
        builder.getModulePassManager().run(module, builder)
        self._engine.add_module(module)
        self._engine.finalize_object()
        for unit, name in names.items():
            self.unit_addresses[unit] = self._engine.get_function_address(name)


_LOCK = threading.Lock()
_get_compiler = cache(UnitCompiler)


def compile_units(units: Iterable[Unit | ControlUnit]) -> UnitCompiler:
    """Return the compiler of the process, with the addresses of all `units`."""
    with _LOCK:
        compiler = _get_compiler()
        compiler.compile_units(units)
        return compiler
