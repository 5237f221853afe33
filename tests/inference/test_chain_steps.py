"""Compiled steps and native actions, against the same code in NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from inference.backends.test_backend_parity import SplitGenerator, build_table

import bayesimp as bi
from bayesimp.inference.backends.native import ForwardProcedure, ForwardProgram
from bayesimp.inference.backends.native.actions import pack_copy, pack_random_fill, run_actions
from bayesimp.inference.backends.native.forward import DISTRIBUTIONS
from bayesimp.inference.backends.native.runtime import KernelNamespace, NativeRuntime
from bayesimp.inference.chain_steps import CompiledStep
from bayesimp.inference.compiled_model import compile_model
from bayesimp.inference.kernels.block_hmc import BlockHMCKernel
from bayesimp.inference.kernels.runtime import HOST
from bayesimp.inference.settings import resolve_settings
from bayesimp.numerics.namespace import ALL
from bayesimp.spec.sampling import SamplingOptions


def create_host_generator(seed):
    """The numbers of `SplitGenerator`, with the derived distributions of a compiled step."""
    rng = SplitGenerator(seed)
    return SimpleNamespace(
        random=rng.random,
        standard_normal=rng.standard_normal,
        standard_exponential=rng.standard_exponential,
        uniform=lambda low, high: low + (high - low) * rng.random(),
        geometric=lambda p: 1 + rng.standard_exponential() // -np.log1p(-p),
    )


@pytest.mark.parametrize(
    "formula",
    [
        "dead ~ age",
        "score ~ weight + smoker + log(creat)",
        "score ~ weight + creat + (age | site_id)",
    ],
)
def test_a_compiled_block_hmc_step_equals_that_of_numpy(formula, rng):
    data = build_table().assign(site_id=np.arange(120) // 20)
    layout = bi.Model(formula, data, conditionals="linear")._layout
    compiled = compile_model(layout, resolve_settings(SamplingOptions(sampler="block_hmc")))
    density = compiled.program.create_density()
    step = CompiledStep(compiled.step, density)
    step.position[:] = position = rng.uniform(-0.5, 0.5, layout.size)
    for seed, step_size in enumerate([0.3, 0.1, 0.8, 1.3] * 3):
        block_step_sizes = rng.uniform(0.2, 1.2, len(compiled.blocks.block_sizes))
        kernel = BlockHMCKernel(density, compiled.blocks, block_step_sizes, step_size)
        kernel = replace(kernel, is_tuning=seed < 4)
        # A distant position makes the trajectory diverge.
        position = position + 30 * (seed == 11)
        step.position[:] = position
        step.set_kernel(kernel)
        step._procedure(SplitGenerator(seed))
        with np.errstate(all="ignore"):
            position, info = kernel.step(create_host_generator(seed), position)
        np.testing.assert_allclose(step.position, position, atol=1e-7)
        for actual, expected in zip(step.get_info(), info, strict=True):
            np.testing.assert_allclose(np.array(actual, float), expected, 1e-7, 1e-7)


def iterate_fibonacci(runtime, count, vector):
    """Nested loops whose variables swap, and which read a value from before them."""
    increment = np.sin(vector)

    def take_step(pair):
        total = runtime.run_repeatedly(count, lambda each: np.sqrt(each) + increment, pair[0])
        return pair[1], total + pair[1]

    first, second = runtime.run_repeatedly(count, take_step, (vector, vector))
    return first - 2 * second


@pytest.mark.parametrize("count", [0, 1, 4])
def test_native_loops_equal_those_of_python(count):
    xp = KernelNamespace()
    stored_count = xp.store_vector(1)
    stored = xp.store_vector(3)
    stored[ALL] = iterate_fibonacci(NativeRuntime(xp), stored_count.take(ALL), stored.take(ALL))
    xp.end_loops()
    vector = np.array([1.0, 2.0, 3.0])
    expected = iterate_fibonacci(HOST, count, vector)
    ForwardProcedure(ForwardProgram(xp), [np.array([count], float), vector])(None)
    np.testing.assert_allclose(vector, expected, rtol=1e-12)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_native_and_python_actions_run_in_order_on_one_stream(distribution):
    rng = np.random.default_rng(1)
    noise = np.empty(5)
    actual = np.empty((3, 5))
    fill = pack_random_fill(rng, distribution, noise)
    run_actions(
        [
            fill,
            pack_copy(noise, actual[0]),
            lambda: getattr(rng, distribution)(out=actual[1]),
            fill + pack_copy(noise, actual[2]),
        ]
    )
    np.testing.assert_array_equal(actual, getattr(np.random.default_rng(1), distribution)((3, 5)))
