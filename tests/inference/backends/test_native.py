"""The native backend against NumPy, SciPy and central differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special

from bayesimp.inference.backends.native import (
    ForwardNamespace,
    ForwardProcedure,
    ForwardProgram,
    NativeProgram,
)
from bayesimp.numerics.namespace import ALL, NUMPY, log_sigmoid


def compile_function(function, size):
    def compute_logp(xp, position, inputs):
        components = xp.materialize(function(xp, position))[0]
        return xp.scatter_add(1, [(0, components)]), components

    return NativeProgram(compute_logp, size, [])


def assert_matches_numpy(function, position):
    actual = compile_function(function, len(position)).create_density().evaluate(position)
    expected = function(NUMPY, position)
    np.testing.assert_allclose(actual.components, expected, rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(actual.logp, expected.sum(), rtol=1e-11, atol=1e-12)
    steps = 1e-6 * np.eye(len(position))
    differences = function(NUMPY, position + steps) - function(NUMPY, position - steps)
    np.testing.assert_allclose(actual.gradient, differences.sum(-1) / 2e-6, rtol=1e-5, atol=1e-6)


OPERATIONS = {
    "arithmetic": lambda xp, a, b: -(a + b) * (a - 3.0) / b,
    "powers": lambda xp, a, b: xp.power(a, b) + a**2 + b**0.5 + a**-1.5,
    "exponentials": lambda xp, a, b: xp.exp(a) * xp.expm1(-b),
    "logarithms": lambda xp, a, b: xp.log(a) * xp.log1p(b),
    "hyperbolic": lambda xp, a, b: xp.sinh(a) * xp.arcsinh(-b),
    "branches": lambda xp, a, b: xp.where(a < b, abs(a - 1), xp.maximum(b, 1.2)),
    "log_sigmoid": lambda xp, a, b: log_sigmoid(xp, 30 * (a - b)),
    "erfc": lambda xp, a, b: xp.erfc(a - b),
    "gammaln": lambda xp, a, b: xp.gammaln(a * b),
    "gammainc": lambda xp, a, b: xp.gammainc(a, b),
    "gammaincc": lambda xp, a, b: xp.gammaincc(a, b),
    "betainc": lambda xp, a, b: xp.betainc(a, b, a / (a + b)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("second", [slice(11, 22), slice(11, 12)], ids=["vector", "scalar"])
def test_operation_and_gradient(name, second, rng):
    def function(xp, x):
        return OPERATIONS[name](xp, x[..., :11], x[..., second])

    assert_matches_numpy(function, rng.uniform(0.2, 2, 22))


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(0, 20), st.integers(0, 2**32))
def test_gather_and_scatter_at_any_indices(size, count, seed):
    rng = np.random.default_rng(seed)
    sources, targets = rng.integers(size, size=(2, count))
    matrix = rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.5)

    def function(xp, x):
        mixed = xp.multiply_matrix(sparse.csr_array(matrix), x) * xp.multiply_matrix(matrix, x)
        gathered = xp.arcsinh(xp.gather(mixed, sources)) * x[..., 0, None]
        increments = [
            (targets, gathered),
            (ALL, x),
            (0, gathered),
            (slice(0, None, 2), x[..., ::2]),
        ]
        return xp.scatter_add(size, increments) ** 2

    assert_matches_numpy(function, rng.normal(size=size))


def test_log_sum_over_segments_does_not_overflow():
    starts = np.array([0, 3, 4])
    segments = np.array([0, 0, 0, 1, 2, 2])

    def function(xp, x):
        maxima = xp.segment_max(100 * x, starts, segments)
        shifted = xp.exp(100 * x - xp.gather(maxima, segments))
        return maxima + xp.log(xp.scatter_add(3, [(segments, shifted)]))

    assert_matches_numpy(function, np.array([9.0, 9.01, -9.0, -9.0, -8.0, -8.02]))


def test_branch_not_taken_does_not_spoil_gradient():
    program = compile_function(lambda xp, x: xp.where(x > 0, xp.log(x) * x**0.5, x), 2)
    evaluation = program.create_density().evaluate(np.array([-1.0, 1.0]))
    np.testing.assert_array_equal(evaluation.gradient, [1.0, 1.0])


def test_component_that_is_not_finite_leaves_the_others():
    density = compile_function(lambda xp, x: xp.log(x), 3).create_density()
    evaluation = density.evaluate(np.array([1.0, -1.0, np.e]))
    assert evaluation.logp == -np.inf
    np.testing.assert_allclose(evaluation.components, [0.0, np.nan, 1.0])
    assert density.evaluate(np.ones(3)).logp == 0


def test_each_density_has_its_own_inputs():
    def compute_logp(xp, position, inputs):
        return xp.scatter_add(1, [(0, position * inputs[0])]), position

    program = NativeProgram(compute_logp, 2, [np.array([1.0, 2.0])])
    unchanged = program.create_density()
    changed = program.create_density()
    changed.set_inputs([np.array([3.0, 4.0])])
    assert unchanged.evaluate(np.ones(2)).gradient.tolist() == [1, 2]
    assert changed.evaluate(np.ones(2)).gradient.tolist() == [3, 4]


def test_index_outside_vector_is_refused():
    with pytest.raises(IndexError, match="size 3"):
        compile_function(lambda xp, x: xp.gather(x, np.array([0, 3])), 3)


def run_compiled(function, *arguments):
    """The vector that `function` of a namespace and equally long vectors returns."""
    xp = ForwardNamespace()
    arrays = [*arguments, np.empty(len(arguments[0]))]
    *inputs, output = (xp.store_vector(len(array)) for array in arrays)
    output[ALL] = function(xp, *(each.take(ALL) for each in inputs))
    xp.end_loops()
    ForwardProcedure(ForwardProgram(xp), arrays)(None)
    return arrays[-1]


@pytest.mark.parametrize("name", ["exp", "log", "expm1", "log1p", "sinh", "arcsinh", "erfc"])
def test_vectorized_functions_match_numpy_over_the_whole_range(name):
    magnitudes = np.r_[0, np.geomspace(1e-300, 1e300, 61), np.linspace(0.1, 26, 61), np.inf]
    values = np.r_[np.nan, magnitudes, -magnitudes]
    actual = run_compiled(lambda xp, x: getattr(xp, name)(x), values)
    with np.errstate(all="ignore"):
        expected = getattr(NUMPY, name)(values)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("size", [1, 9])
def test_a_function_is_mapped_over_a_batch(size, rng):
    values = rng.normal(size=3)

    def compute_sum(xp, shared, member):
        scale = xp.exp(shared)
        return [xp.scatter_add(size, [(ALL, scale), (ALL, xp.log(scale + member**2))])]

    def combine_members(xp, shared):
        ((first, second, third),) = xp.map_batch(values, lambda v: compute_sum(xp, shared, v))
        return first + 2 * second - third

    shared = rng.normal(size=size)
    (expected,) = compute_sum(NUMPY, shared, values[:, None])
    np.testing.assert_allclose(run_compiled(combine_members, shared), [1, 2, -1] @ expected)


NUMPY_FUNCTIONS = {
    "logic": lambda a, b: ((a > 0) & ~(b > 0)) | (a != b),
    "finite": lambda a, b: np.isfinite(a) + 2.0 * np.isnan(b),
    "minimum": np.minimum,
    "fmin": np.fmin,
    "clip": lambda a, b: np.clip(a, -1, 2),
    "rounding": lambda a, b: np.round(a) + np.ceil(b) * np.floor(a),
    "nan_to_num": lambda a, b: np.nan_to_num(a, posinf=3, neginf=-4),
    "logit": lambda a, b: special.logit(a) + special.expit(b),
    "search": lambda a, b: np.where(np.isnan(a), 0, np.searchsorted((-1, 0.25, 2), a)),
    "search in a range": lambda a, b: np.where(np.isnan(a), 0, np.searchsorted((-1, 0, 1), a)),
    "cumsum": lambda a, b: np.stack([a, b, a], axis=-2).cumsum(axis=-2)[..., 2, :],
}


@pytest.mark.parametrize("name", NUMPY_FUNCTIONS)
def test_numpy_code_is_traced_with_its_special_values(name):
    values = [np.nan, -np.inf, -2.5, -1, 0, 0.25, 0.5, 1.5, np.inf]
    first, second = (each.ravel() for each in np.meshgrid(values, values))
    function = NUMPY_FUNCTIONS[name]
    with np.errstate(all="ignore"):
        expected = function(first, second)
    actual = run_compiled(lambda _, *arrays: function(*arrays), first, second)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("function", [np.asarray, np.sort, np.cos, bool, lambda a: a.any()])
def test_a_procedure_that_cannot_be_traced_records_nothing(function):
    xp = ForwardNamespace()
    stored = xp.store_vector(3)
    assert not xp.try_tracing(lambda: function(stored.take(ALL) + xp.draw_noise("random", (3,))))
    assert not xp.calls
    assert not ForwardProgram(xp).noise_views


def test_terms_that_are_accumulated_in_turn_share_their_memory():
    data = np.random.default_rng(1).normal(size=(20, 500))

    def compile_terms(term_count):
        def compute_logp(xp, position, inputs):
            total = xp.create_accumulator(1)
            for index, values in enumerate(data[:term_count]):
                (eta,) = xp.materialize(position[..., 0, None] * values[index:])
                total.add_values(0, xp.exp(eta))
            return total.get_sum(), position

        return NativeProgram(compute_logp, 1, [])

    program = compile_terms(20)
    assert program.linked.size == compile_terms(2).linked.size
    used = np.triu(data)
    expected = (used * np.exp(0.3 * used)).sum()
    np.testing.assert_allclose(program.create_density().evaluate([0.3]).gradient, [expected])
