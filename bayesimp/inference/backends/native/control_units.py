"""The units that are no loops: a jump within a table, and calls of other native functions.

Like any unit, each takes the address of its arguments and returns that of the next table entry.
"""

from typing import Literal, get_args

type ControlUnit = Literal["jump_if_zero", "evaluate_density"]

CONTROL_UNITS: tuple[ControlUnit, ...] = get_args(ControlUnit.__value__)

# jump_if_zero: a count of entries, a condition, and for a condition of 0 any further views. It
# then continues that many entries after its first argument.
# evaluate_density: the arguments of `codegen.DRIVER`. A density of zero gives minus infinity.
# run_calls is no unit. Each of its `calls` is a function's address and five integer arguments.
CONTROL_ASSEMBLY = """
define ptr @jump_if_zero(ptr %arguments) {
  %offset = load i64, ptr %arguments
  %condition.entry = getelementptr i64, ptr %arguments, i64 1
  %condition.address = load ptr, ptr %condition.entry
  %condition = load double, ptr %condition.address
  %is_zero = fcmp oeq double %condition, 0.0
  %count = select i1 %is_zero, i64 %offset, i64 2
  %next = getelementptr i64, ptr %arguments, i64 %count
  ret ptr %next
}

define ptr @evaluate_density(ptr %arguments) {
  %size = load i64, ptr %arguments
  %views.entry = getelementptr i64, ptr %arguments, i64 1
  %views = load [4 x ptr], ptr %views.entry
  %position = extractvalue [4 x ptr] %views, 0
  %gradient = extractvalue [4 x ptr] %views, 1
  %logp = extractvalue [4 x ptr] %views, 2
  %table = extractvalue [4 x ptr] %views, 3
  %status = call i64 @driver(i64 %size, ptr %position, ptr %gradient, ptr %logp, ptr %table)
  %is_valid = icmp eq i64 %status, 0
  %value = load double, ptr %logp
  %result = select i1 %is_valid, double %value, double 0xFFF0000000000000
  store double %result, ptr %logp
  %next = getelementptr i64, ptr %arguments, i64 5
  ret ptr %next
}

define void @run_calls(ptr %calls) {
entry:
  br label %fetch
fetch:
  %cursor = phi ptr [%calls, %entry], [%next, %run]
  %function = load ptr, ptr %cursor, align 1
  %is_end = icmp eq ptr %function, null
  br i1 %is_end, label %exit, label %run
run:
  %arguments.entry = getelementptr i64, ptr %cursor, i64 1
  %arguments = load [5 x i64], ptr %arguments.entry, align 1
  %a = extractvalue [5 x i64] %arguments, 0
  %b = extractvalue [5 x i64] %arguments, 1
  %c = extractvalue [5 x i64] %arguments, 2
  %d = extractvalue [5 x i64] %arguments, 3
  %e = extractvalue [5 x i64] %arguments, 4
  call void %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e)
  %next = getelementptr i64, ptr %cursor, i64 6
  br label %fetch
exit:
  ret void
}
"""
