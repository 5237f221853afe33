"""Gamma and Poisson variates in compiled loops, by the samplers of NumPy's C API.

Each is a pure function of a uniform variate and a parameter. The uniform variate seeds a SplitMix64
generator (Steele, Lea and Flood, 2014), from which the sampler takes as many numbers as it needs.
"""

import ctypes
from functools import cache

import numpy as np

VARIATE_OPERATIONS = ("draw_log_gamma", "draw_poisson")
NUMPY_SAMPLERS = ("random_standard_gamma", "random_standard_exponential", "random_poisson")
# Above this mean, rounding errors could make every proposal fail. The result is then NaN.
MAX_POISSON_MEAN = 1e15

# %generator is NumPy's bitgen_t, followed by its state. A sampler need not end for an invalid
# parameter, so that gives NaN. A gamma variate with a small shape a would underflow, so its log is
# that of one with the shape a + 1, less an exponential variate over a.
VARIATE_ASSEMBLY = f"""
%generator = type {{ ptr, ptr, ptr, ptr, ptr, i64 }}
declare double @random_standard_gamma(ptr, double)
declare double @random_standard_exponential(ptr)
declare i64 @random_poisson(ptr, double)
declare double @llvm.log.f64(double)

define internal i64 @next_integer(ptr %state) {{
  %previous = load i64, ptr %state
  %count = add i64 %previous, u0x9E3779B97F4A7C15
  store i64 %count, ptr %state
  %count.high = lshr i64 %count, 30
  %count.mixed = xor i64 %count, %count.high
  %first = mul i64 %count.mixed, u0xBF58476D1CE4E5B9
  %first.high = lshr i64 %first, 27
  %first.mixed = xor i64 %first, %first.high
  %second = mul i64 %first.mixed, u0x94D049BB133111EB
  %second.high = lshr i64 %second, 31
  %result = xor i64 %second, %second.high
  ret i64 %result
}}

define internal double @next_uniform(ptr %state) {{
  %integer = call i64 @next_integer(ptr %state)
  %mantissa = lshr i64 %integer, 11
  %value = uitofp i64 %mantissa to double
  %result = fmul double %value, {2.0**-53!r}
  ret double %result
}}

define internal void @seed_generator(ptr %generator, double %uniform) {{
  %seed = bitcast double %uniform to i64
  %state = getelementptr %generator, ptr %generator, i64 0, i32 5
  store %generator {{ ptr null, ptr @next_integer, ptr null, ptr @next_uniform, ptr null, i64 0 }},
    ptr %generator
  store ptr %state, ptr %generator
  store i64 %seed, ptr %state
  ret void
}}

define double @draw_log_gamma(double %uniform, double %shape) {{
entry:
  %generator = alloca %generator
  %is_positive = fcmp ogt double %shape, 0.0
  %is_finite = fcmp olt double %shape, 1.0e300
  %is_valid = and i1 %is_positive, %is_finite
  br i1 %is_valid, label %draw, label %fail
draw:
  call void @seed_generator(ptr %generator, double %uniform)
  %larger_shape = fadd double %shape, 1.0
  %gamma = call double @random_standard_gamma(ptr %generator, double %larger_shape)
  %exponential = call double @random_standard_exponential(ptr %generator)
  %log = call double @llvm.log.f64(double %gamma)
  %correction = fdiv double %exponential, %shape
  %result = fsub double %log, %correction
  ret double %result
fail:
  ret double 0x7FF8000000000000
}}

define double @draw_poisson(double %uniform, double %mean) {{
entry:
  %generator = alloca %generator
  %is_nonnegative = fcmp oge double %mean, 0.0
  %is_small = fcmp ole double %mean, {MAX_POISSON_MEAN:.1f}
  %is_valid = and i1 %is_nonnegative, %is_small
  br i1 %is_valid, label %draw, label %fail
draw:
  call void @seed_generator(ptr %generator, double %uniform)
  %count = call i64 @random_poisson(ptr %generator, double %mean)
  %result = sitofp i64 %count to double
  ret double %result
fail:
  ret double 0x7FF8000000000000
}}
"""


@cache
def get_numpy_sampler_address(name: str) -> int:
    """The address of a function of NumPy's C API for random numbers."""
    function = ctypes.CDLL(np.random._generator.__file__)[name]
    return ctypes.c_void_p.from_buffer(function).value or 0
