"""The iteration on a JAX device. `conftest.py` gives JAX three CPU devices."""

import os
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from examples import make_clinic_data
from monte_carlo import assert_same_posterior, get_imputed_draws, get_parameter_draws
from scipy import special, stats

import bayesimp as bi
from bayesimp.families.scipy_draws import DRAW_FUNCTIONS
from bayesimp.inference import run
from bayesimp.inference.backends.jax import devices, executable
from bayesimp.inference.backends.jax.gibbs import DeviceSweep, RecordedSweep
from bayesimp.inference.backends.jax.indexing import IndexMap
from bayesimp.inference.backends.jax.interpreter import find_operation, run_program
from bayesimp.inference.backends.jax.iteration import stack_chain_states
from bayesimp.inference.backends.native import (
    ForwardNamespace,
    ForwardProcedure,
    ForwardProgram,
    TracedGenerator,
)
from bayesimp.inference.backends.native.codegen import OPERATION_NAMES
from bayesimp.inference.backends.native.variates import VARIATE_OPERATIONS
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")

DATA = make_clinic_data(121)
OPTIONS = {"seed": 2, "progress": False, "device": "jax-cpu"}


@pytest.fixture
def compiled_models(monkeypatch):
    """The compiled model of each device. Later runs reuse it, since compiling takes most time."""
    models = {}
    compile_model = run.compile_model

    def compile_once(layout, settings):
        if settings.device not in models:
            models[settings.device] = compile_model(layout, settings)
        return models[settings.device]

    monkeypatch.setattr(run, "compile_model", compile_once)
    return models


def assert_no_host_transfer(compiled):
    iteration = compiled.device_iteration
    position = np.zeros(compiled.target.layout.size)
    chain = iteration.create_chain_state(np.ones(2, np.uint32), position, 0.8)
    state = iteration.executable.transfer_argument(stack_chain_states(-3, [chain] * 4))
    with jax.transfer_guard("disallow_explicit"):
        for _ in range(2):
            state, _ = iteration.executable.run(state)
    assert int(state.draw_index) == iteration.scan_length
    # The guard does not see callbacks.
    assert "python_cpu_callback" not in iteration.executable.compiled.as_text()


def fit_and_compare_with_native(model, sampler, compiled_models):
    """The device's fit has the native posterior, continues exactly and makes no host transfer."""
    fit = model.fit(ess=400, sampler=sampler, **OPTIONS)
    assert fit.converged
    fits = [model.fit(seed=1, ess=400, progress=False), fit]
    assert_same_posterior(*map(get_parameter_draws, fits))
    cells = (get_imputed_draws(each, "weight")[pd.isna(DATA.weight)] for each in fits)
    assert_same_posterior(*(dict(enumerate(draws)) for draws in cells))
    extended = model.fit(draws=47, sampler=sampler, **OPTIONS).extend(draws=90, progress=False)
    np.testing.assert_array_equal(extended._draws.parameters, fit._draws.parameters[:, :90])
    assert_no_host_transfer(compiled_models["jax-cpu"])
    assert not jax.config.jax_enable_x64
    return fit


@pytest.mark.slow
def test_nuts_on_one_device(compiled_models):
    model = bi.Model("score ~ weight + smoker", DATA, conditionals="linear")
    fit_and_compare_with_native(model, "nuts", compiled_models)


@pytest.mark.slow
def test_block_hmc_with_gibbs_sweeps_on_one_device_and_sharded(monkeypatch, compiled_models):
    model = bi.Model("score ~ I(weight**2) + log(creat)", DATA, conditionals="linear")
    expected = fit_and_compare_with_native(model, "block_hmc", compiled_models)._draws
    strategies = ImputationStrategy.GIBBS, ImputationStrategy.LATENT
    assert all(expected.count_cells_by_strategy()[each] for each in strategies)
    compiled_models.clear()
    monkeypatch.setattr(devices, "MIN_ROWS_PER_DEVICE", 30)
    monkeypatch.setattr(executable, "MIN_SHARDED_LENGTH", 60)
    actual = model.fit(draws=10, sampler="block_hmc", **OPTIONS)._draws
    np.testing.assert_allclose(actual.parameters, expected.parameters[:, :10], atol=1e-6)
    for name, cells in expected.cells.items():
        np.testing.assert_allclose(actual.cells[name].values, cells.values[:, :10], atol=1e-6)
    sharded = compiled_models["jax-cpu"].device_iteration.executable
    longest = max(sharded.constants, key=lambda constant: constant.shape[-1:])
    assert [shard.data.size for shard in longest.addressable_shards] == [longest.size // 3] * 3
    assert "all-reduce" in sharded.compiled.as_text()
    assert_no_host_transfer(compiled_models["jax-cpu"])


@pytest.mark.parametrize(
    "indices", [[], [3, 4, 5], [6, 2, 2, 4], [5] * 1300 + [1, 5, 3] * 7], ids=len
)
def test_index_maps_are_transposes_and_use_no_atomic_sums(indices, rng):
    indices = np.array(indices, int)
    index_map = IndexMap(indices)
    values = rng.normal(size=len(indices))
    weights = rng.normal(size=8)

    def compute_sums_and_gradients(values, weights):
        return (
            index_map.sum_values(values, 8),
            jax.grad(lambda each: index_map.gather_values(each) @ values)(weights),
            jax.grad(lambda each: index_map.sum_values(each, 8) @ weights)(values),
        )

    with jax.enable_x64(True):
        lowered = jax.jit(compute_sums_and_gradients).lower(values, weights)
        sums, gather_gradient, sum_gradient = lowered.compile()(values, weights)
    assert "stablehlo.scatter" not in lowered.as_text()
    np.testing.assert_allclose(sums, np.bincount(indices, values, 8))
    np.testing.assert_allclose(gather_gradient, np.bincount(indices, values, 8))
    np.testing.assert_allclose(sum_gradient, weights[indices])


def test_every_native_operation_has_the_same_values_in_jax():
    names = sorted(OPERATION_NAMES - {"stop_gradient", *VARIATE_OPERATIONS})
    functions = [getattr(np, name, None) or getattr(special, name) for name in names]
    arguments = np.array([[0.5, 0.7, 0.01], [0.7, 0.7, 0.9], [0.2, 0.6, 0.99]])

    def apply_operations(arguments):
        pairs = zip(names, functions, strict=True)
        return [find_operation(name)(*arguments[: function.nin]) for name, function in pairs]

    with jax.enable_x64(True):
        results = jax.jit(apply_operations)(arguments)
    for function, actual in zip(functions, results, strict=True):
        np.testing.assert_allclose(actual, function(*arguments[: function.nin]), rtol=1e-10)


def test_the_inverse_gamma_function_holds_in_both_tails():
    shapes = np.c_[[0.05, 0.3, 1, 4, 60, 5000]]
    probabilities = np.array([1e-15, 1e-6, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6])
    with jax.enable_x64(True):
        actual = jax.jit(find_operation("gammainccinv"))(shapes, probabilities)
    np.testing.assert_allclose(actual, special.gammainccinv(shapes, probabilities), rtol=1e-9)


@pytest.mark.parametrize(
    "expected",
    [
        stats.poisson(mu=np.array([0.3, 9.9, 10, 250, 1e9])),
        *(
            pytest.param(distribution, marks=pytest.mark.slow)
            for distribution in (
                stats.nbinom(n=np.array([0.4, 30]), p=np.array([0.1, 0.7])),
                stats.beta(a=np.array([0.3, 40]), b=np.array([2, 5])),
                stats.t(df=np.array([1.5, 30]), loc=np.ones(2), scale=np.full(2, 2)),
            )
        ),
    ],
    ids=lambda distribution: distribution.dist.name,
)
def test_traced_variates_have_scipys_distribution(expected, rng):
    draw_count = 20_000
    arguments = {name: np.tile(values, draw_count) for name, values in expected.kwds.items()}
    size = len(next(iter(arguments.values())))
    xp = ForwardNamespace()
    draw_values = DRAW_FUNCTIONS[expected.dist.name]
    xp.store_vector(size)[:] = draw_values(TracedGenerator(xp), (size,), **arguments)
    xp.end_loops()
    with jax.enable_x64(True):
        program = jax.jit(lambda zeros: run_program(ForwardProgram(xp), rng, [zeros]))
        device_draws = np.array(program(np.zeros(size)))
    native_draws = np.zeros(size)
    ForwardProcedure(ForwardProgram(xp), [native_draws])(rng)
    draws = np.reshape([*device_draws, native_draws], (2, draw_count, -1))
    for probability in (0.01, 0.2, 0.5, 0.8, 0.99):
        quantiles = expected.ppf(probability)
        cdf = expected.cdf(quantiles)
        errors = (draws <= quantiles).mean(axis=1) - cdf
        assert (np.abs(errors) < 4 * np.sqrt(cdf * (1 - cdf) / draw_count)).all()


@pytest.mark.slow
def test_a_kernel_that_cannot_be_traced_updates_its_cells_on_the_host():
    options = {"family": {"creat": "gamma"}, "bounds": {"creat": (None, 100)}}
    model = bi.Model("score ~ creat", DATA, conditionals="linear", **options)
    layout = StateLayout(model._layout.uncentered_joint, "all")
    target = JointDensity(layout)
    kernel = RecordedSweep(target).first_stages[-1]
    position = np.full(layout.size, 0.3)
    columns = {name: values.copy() for name, values in layout.initialization.columns.items()}
    state = ImputationState(layout.to_state(position, columns), columns)
    kernel.step(np.random.default_rng(np.full(2, 0.5).view(np.uint64)), state)
    expected = columns["creat"][layout.strategies.codes["creat"] == ImputationStrategy.GIBBS]
    sweep = DeviceSweep(target)
    sweep._compiled.overrelaxed_stages = sweep._compiled.lattice_stages = []
    rng = SimpleNamespace(random=lambda size: np.full(size, 0.5))
    with jax.enable_x64(True):
        actual = jax.jit(partial(sweep.update_cells, rng))(position, sweep.initial_cells, 1)
    assert (expected != sweep.initial_cells).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_a_computation_that_exceeds_the_free_memory_is_refused():
    statistics = {"bytes_limit": 6e9, "bytes_in_use": 2e9}
    device = SimpleNamespace(device_kind="the card", memory_stats=lambda: statistics)
    devices.require_device_memory([device], 3e9)
    with pytest.raises(bi.ModelError, match=r"about 5 GB on the card, of which .* may use 4 GB"):
        devices.require_device_memory([device], 5e9)


@pytest.mark.parametrize("value", [None, "true"])
def test_jax_starts_without_preallocation_unless_the_user_chose_it(value, monkeypatch):
    variable = devices.PREALLOCATION_VARIABLE
    monkeypatch.setattr(os, "environ", {variable: value} if value else {})
    monkeypatch.setattr(jax, "local_devices", lambda backend: [os.environ[variable]])
    assert devices.find_jax_devices("gpu") == [value or "false"]
    assert os.environ.get(variable) == value


def test_no_gpu_is_an_error():
    if jax.default_backend() == "gpu":
        pytest.skip("There is a GPU.")
    with pytest.raises(bi.ModelError, match="no GPU"):
        bi.Model("score ~ weight", make_clinic_data(), conditionals="linear").fit(device="gpu")
