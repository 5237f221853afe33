"""The LLVM assembly of a compile unit, and of the driver that calls a program's units in turn.

A unit takes a pointer to 64-bit arguments: the iteration count, and then the address of each view,
followed by that of its indices if it has any. It returns the address after its last argument.
"""

import ctypes
from collections.abc import Collection, Iterator
from functools import cache

from scipy.special import cython_special

from bayesimp.inference.backends.native.expressions import Addressing
from bayesimp.inference.backends.native.loops import Step, Unit, Update
from bayesimp.inference.backends.native.variates import VARIATE_OPERATIONS

_INSTRUCTIONS = {
    "add": "fadd contract",
    "subtract": "fsub contract",
    "multiply": "fmul contract",
    "divide": "fdiv",
    "negative": "fneg",
    "stop_gradient": "freeze",
}
_PREDICATES = {
    "less": "olt",
    "less_equal": "ole",
    "greater": "ogt",
    "greater_equal": "oge",
    "equal": "oeq",
}
# By operation, a function of LLVM or of the C library, and its number of arguments.
_FUNCTIONS = {
    "absolute": ("llvm.fabs.f64", 1),
    "maximum": ("llvm.maximum.f64", 2),
    "floor": ("llvm.floor.f64", 1),
    "ceil": ("llvm.ceil.f64", 1),
    "rint": ("llvm.rint.f64", 1),
    "sqrt": ("llvm.sqrt.f64", 1),
    "exp": ("llvm.exp.f64", 1),
    "log": ("llvm.log.f64", 1),
    "power": ("llvm.pow.f64", 2),
    "expm1": ("expm1", 1),
    "log1p": ("log1p", 1),
    "sin": ("sin", 1),
    "tan": ("tan", 1),
    "sinh": ("sinh", 1),
    "arcsinh": ("asinh", 1),
    "erfc": ("erfc", 1),
    **{name: (name, 2) for name in VARIATE_OPERATIONS},
}
# These are called in SciPy, one element at a time.
_SPECIAL_FUNCTIONS = (
    "gammaln",
    "gammainc",
    "gammaincc",
    "gammainccinv",
    "betainc",
    "ndtr",
    "ndtri",
)
# The ufuncs, by name, that a loop can apply.
OPERATION_NAMES = frozenset([*_INSTRUCTIONS, *_PREDICATES, *_FUNCTIONS, *_SPECIAL_FUNCTIONS])
# A loop that applies one of these is not vectorized.
SCALAR_OPERATIONS = frozenset([*_SPECIAL_FUNCTIONS, *VARIATE_OPERATIONS])
# The operations that glibc's vector math library implements.
_VECTOR_OPERATIONS = (
    "exp",
    "log",
    "power",
    "expm1",
    "log1p",
    "sin",
    "tan",
    "sinh",
    "arcsinh",
    "erfc",
)

# The signature is that of nutpie's log density callback, to which 1 means a density of zero.
# `table` has the addresses of the position, the gradient, the log density and a value that is NaN
# unless both are finite. Each unit's address and arguments follow, up to a null address.
DRIVER = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define i64 @driver(i64 %size, ptr %position, ptr %gradient, ptr %logp, ptr %table) {
entry:
  %header = load [4 x ptr], ptr %table
  %position.buffer = extractvalue [4 x ptr] %header, 0
  %gradient.buffer = extractvalue [4 x ptr] %header, 1
  %logp.buffer = extractvalue [4 x ptr] %header, 2
  %check.buffer = extractvalue [4 x ptr] %header, 3
  %bytes = mul i64 %size, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %position.buffer, ptr %position, i64 %bytes, i1 false)
  %first = getelementptr i64, ptr %table, i64 4
  br label %fetch
fetch:
  %cursor = phi ptr [%first, %entry], [%next, %run]
  %unit = load ptr, ptr %cursor
  %is_end = icmp eq ptr %unit, null
  br i1 %is_end, label %exit, label %run
run:
  %arguments = getelementptr i64, ptr %cursor, i64 1
  %next = call ptr %unit(ptr %arguments)
  br label %fetch
exit:
  call void @llvm.memcpy.p0.p0.i64(ptr %gradient, ptr %gradient.buffer, i64 %bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %logp, ptr %logp.buffer, i64 8, i1 false)
  %check = load double, ptr %check.buffer
  %is_nan = fcmp uno double %check, 0.0
  %status = zext i1 %is_nan to i64
  ret i64 %status
}
"""


def _get_vector_symbol(name: str, argument_count: int) -> str:
    """The AVX2 variant of a function, for four doubles, in the vector function ABI."""
    return f"_ZGVdN4{'v' * argument_count}_{name.removeprefix('llvm.').removesuffix('.f64')}"


VECTOR_SYMBOLS = {
    operation: _get_vector_symbol(*_FUNCTIONS[operation]) for operation in _VECTOR_OPERATIONS
}


def emit_declarations(vector_operations: Collection[str]) -> str:
    """Declare every function, with a vector variant for those of `vector_operations`."""
    attributes = "nounwind willreturn memory(none)"
    lines = []
    for operation, (name, count) in _FUNCTIONS.items():
        lines.append(f"declare double @{name}({', '.join(['double'] * count)}) {attributes}")
        variant = ""
        if operation in vector_operations:
            symbol = VECTOR_SYMBOLS[operation]
            arguments = ", ".join(["<4 x double>"] * count)
            lines.append(f"declare <4 x double> @{symbol}({arguments}) {attributes}")
            variant = f'"vector-function-abi-variant"="_ZGV_LLVM_N4{"v" * count}_{name}({symbol})"'
        lines.append(f"attributes #{list(_FUNCTIONS).index(operation)} = {{ nounwind {variant} }}")
    if vector_operations:
        # This keeps the declarations until the loop vectorizer runs.
        symbols = ", ".join(f"ptr @{VECTOR_SYMBOLS[each]}" for each in vector_operations)
        lines.append(
            f"@llvm.compiler.used = appending global [{len(vector_operations)} x ptr] [{symbols}], "
            'section "llvm.metadata"'
        )
    return "\n".join(lines)


@cache
def get_special_function_address(name: str) -> int:
    """The address of the double-precision version of a function of `scipy.special`."""
    get_signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for symbol, capsule in cython_special.__pyx_capi__.items():
        is_named = symbol.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name
        if is_named and get_signature(capsule).startswith(b"double (double"):
            return get_pointer(capsule, get_signature(capsule))
    raise NotImplementedError(f"The native backend has no operation {name!r}.")


def _emit_operation(result: str, operation: str, operands: list[str]) -> Iterator[str]:
    typed_operands = ", ".join(f"double {operand}" for operand in operands)
    if operation in _INSTRUCTIONS:
        yield f"{result} = {_INSTRUCTIONS[operation]} double {', '.join(operands)}"
    elif operation in _PREDICATES:
        yield f"{result}.flag = fcmp {_PREDICATES[operation]} double {', '.join(operands)}"
        yield f"{result} = uitofp i1 {result}.flag to double"
    elif operation == "where":
        yield f"{result}.flag = fcmp une double {operands[0]}, 0.0"
        yield f"{result} = select i1 {result}.flag, double {operands[1]}, double {operands[2]}"
    elif operation == "maximum" and not operands[1].startswith("%"):
        # With a literal, one instruction propagates NaN as the intrinsic's five do.
        yield f"{result}.flag = fcmp olt double {', '.join(operands)}"
        yield f"{result} = select i1 {result}.flag, double {operands[1]}, double {operands[0]}"
    elif operation in _FUNCTIONS:
        group = list(_FUNCTIONS).index(operation)
        yield f"{result} = call double @{_FUNCTIONS[operation][0]}({typed_operands}) #{group}"
    else:
        function = f"inttoptr (i64 {get_special_function_address(operation)} to ptr)"
        yield f"{result} = call double {function}({typed_operands}, i32 0) nounwind memory(none)"


def _emit_update(target: str, update: Update, value: str) -> Iterator[str]:
    if update != "store":
        yield f"{target}.old = load double, ptr {target}"
        yield from _emit_operation(f"{target}.new", update, [f"{target}.old", value])
        value = f"{target}.new"
    yield f"store double {value}, ptr {target}"


class _UnitEmitter:
    """Sorts the lines of a unit into those before, inside and after its loop."""

    def __init__(self) -> None:
        self.parameters = ["i64 %count"]
        self.before: list[str] = []
        self.phis: list[str] = []
        self.inside: list[str] = []
        self.after: list[str] = []
        self._values: list[str] = []
        self._varying: set[str] = set()

    def _add_view(self, addressing: Addressing, is_input: bool) -> str:
        """Add a view's parameters, and return the pointer to its element in each iteration."""
        name = f"%view{len(self.parameters)}"
        self.parameters.append(f"ptr {'noalias ' * is_input}{name}")
        if addressing == "scalar":
            return name
        index = "i64 %i"
        if addressing == "indexed":
            self.parameters.append(f"ptr noalias {name}.indices")
            self.inside.append(f"{name}.entry = getelementptr i32, ptr {name}.indices, i64 %i")
            self.inside.append(f"{name}.index = load i32, ptr {name}.entry")
            index = f"i32 {name}.index"
        self.inside.append(f"{name}.element = getelementptr inbounds double, ptr {name}, {index}")
        return f"{name}.element"

    def add_step(self, step: Step) -> None:
        result = f"%value{len(self._values)}"
        if isinstance(step.detail, float):
            self._values.append(repr(step.detail))
            return
        if step.detail is not None:
            is_varying = step.detail != "scalar"
            lines = [f"{result} = load double, ptr {self._add_view(step.detail, is_input=True)}"]
        else:
            operands = [self._values[argument] for argument in step.arguments]
            is_varying = not self._varying.isdisjoint(operands)
            lines = list(_emit_operation(result, step.operation, operands))
        (self.inside if is_varying else self.before).extend(lines)
        self._values.append(result)
        if is_varying:
            self._varying.add(result)

    def add_write(self, step_index: int, addressing: Addressing, update: Update) -> None:
        value = self._values[step_index]
        target = self._add_view(addressing, is_input=False)
        if addressing == "scalar" and update == "add":
            self.phis.append(f"{target}.sum = phi double [0.0, %entry], [{target}.next, %loop]")
            self.inside.append(
                f"{target}.next = fadd reassoc contract double {target}.sum, {value}"
            )
            self.after.extend(_emit_update(target, update, f"{target}.next"))
        else:
            self.inside.extend(_emit_update(target, update, value))


def emit_unit(name: str, unit: Unit) -> str:
    """Return the function `name`, which runs at least one iteration of `unit`."""
    emitter = _UnitEmitter()
    for step in unit.steps:
        emitter.add_step(step)
    for write in unit.writes:
        emitter.add_write(*write)
    types = [parameter.split()[0] for parameter in emitter.parameters]
    arguments = ", ".join(f"{kind} %argument{index}" for index, kind in enumerate(types))
    lines = [
        f"define internal void @{name}.loop({', '.join(emitter.parameters)}) alwaysinline {{",
        "entry:",
        *emitter.before,
        "br label %loop",
        "loop:",
        "%i = phi i64 [0, %entry], [%i.next, %loop]",
        *emitter.phis,
        *emitter.inside,
        "%i.next = add nuw nsw i64 %i, 1",
        "%continues = icmp slt i64 %i.next, %count",
        "br i1 %continues, label %loop, label %exit",
        "exit:",
        *emitter.after,
        "ret void",
        "}",
        f"define ptr @{name}(ptr %table) {{",
    ]
    for index, kind in enumerate(types):
        lines.append(f"%entry{index} = getelementptr i64, ptr %table, i64 {index}")
        lines.append(f"%argument{index} = load {kind}, ptr %entry{index}")
    lines.append(f"call void @{name}.loop({arguments})")
    lines.append(f"%end = getelementptr i64, ptr %table, i64 {len(types)}")
    return "\n".join([*lines, "ret ptr %end", "}"])
