"""Every backend gives the density of the native one, which other tests check by brute force."""

import jax
import numpy as np
import pandas as pd
import pytest
from brute_force import assert_independent_groups, compile_model_density
from examples import make_clinic_data

import bayesimp as bi
from bayesimp.inference.backends.jax.interpreter import run_program
from bayesimp.inference.backends.native import (
    ForwardNamespace,
    ForwardProcedure,
    ForwardProgram,
    NativeProgram,
    TracedGenerator,
)
from bayesimp.inference.compiled_sweep import ChainSweep, CompiledSweep
from bayesimp.inference.density import JointDensity
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import NUMPY

RARE = {"score": "student", "creat": "gamma", "share": "beta", "visits": "poisson"}
MODELS = {
    "common": ("score ~ weight * smoker + log(creat) + site + dose", {}),
    "rare": (
        ["score ~ creat", "share ~ weight", "visits ~ weight", "count ~ weight"],
        {"family": RARE | {"count": "negativebinomial"}},
    ),
    "hurdle": ("count ~ weight", {"family": "hurdle_poisson", "parameter_formulas": {"psi": "."}}),
    "shaped": ("score ~ weight + creat", {"family": {"weight": "mixture", "creat": "skewed"}}),
    "links": (
        ["p(count, 20) ~ weight", "dead ~ weight", "dose ~ weight"],
        {"link": {"count": "log", "dead": "cloglog", "dose": "probit"}},
    ),
    "truncated": ("score ~ weight", {"bounds": {"weight": (-5, 5)}}),
    "truncated gamma": (
        "score ~ creat",
        {"family": {"creat": "gamma"}, "bounds": {"creat": (None, 100)}},
    ),
    "splines": (
        "score ~ bs(weight, df=5) + I(creat > 1) + I(creat**1.5)",
        {"family": {"weight": "transformation"}},
    ),
    "bounded": ("score ~ weight", {"family": {"weight": "bounded"}, "bounds": {"weight": (-5, 5)}}),
    "horseshoe": ("score ~ weight + age", {"shrinkage": "horseshoe"}),
    "groups": ("score ~ weight + smoker + (age | id)", {}),
    "visits": ("score ~ age + us(visit | id)", {}),
    "cox": ("Surv(time, dead) ~ weight + smoker", {}),
    "weibull": ("Surv(time, dead) ~ weight + smoker", {"family": "weibull"}),
}
MODELS_WITH_SCIPY_DRAWS = {"truncated gamma"}


def build_table(row_count=120):
    rng = np.random.default_rng(2)
    return make_clinic_data(row_count).assign(
        id=np.arange(row_count) // 3,
        visit=np.arange(row_count) % 3,
        time=rng.exponential(size=row_count),
        dead=rng.integers(2, size=row_count),
        count=rng.poisson(3, row_count),
    )


def build_model(name):
    formula, options = MODELS[name]
    return bi.Model(formula, build_table(), conditionals="linear", **options)


def evaluate_natively(model, rng):
    density = compile_model_density(model)
    position = rng.uniform(-0.5, 0.5, density.size)
    evaluation = density.evaluate(position)
    assert np.isfinite(evaluation.logp)
    return position, evaluation


@pytest.mark.parametrize("name", MODELS)
def test_numpy_gives_the_same_density(name, rng):
    model = build_model(name)
    position, expected = evaluate_natively(model, rng)
    target = JointDensity(model._layout)
    logp, components = target.compute_logp(NUMPY, position, target.create_inputs())
    np.testing.assert_allclose(logp, expected.logp, rtol=1e-10)
    np.testing.assert_allclose(components, expected.components, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_groups_of_factors_are_independent(name, rng):
    assert_independent_groups(build_model(name), rng)


@pytest.mark.parametrize("name", ["common", "splines", "truncated", "groups", "visits", "cox"])
def test_chunks_of_rows_give_the_same_density(name, rng, monkeypatch):
    model = build_model(name)
    position, expected = evaluate_natively(model, rng)
    component_rows = JointDensity(model._layout).component_rows
    monkeypatch.setattr("bayesimp.inference.density.CHUNK_ROWS", 25)
    chunked = JointDensity(model._layout)
    assert len(chunked._chunks) > 3
    np.testing.assert_array_equal(chunked.component_rows, component_rows)
    for actual, values in zip(
        compile_model_density(model).evaluate(position), expected, strict=True
    ):
        np.testing.assert_allclose(actual, values, rtol=1e-9, atol=1e-9)


class SplitGenerator(TracedGenerator):
    """A stream for each distribution, so that draws made in advance equal those made on demand."""

    def __init__(self, seed):
        self._other_generator = np.random.default_rng(seed)
        uniform, normal, exponential = np.random.default_rng(seed).spawn(3)
        self.random = uniform.random
        self.standard_normal = normal.standard_normal
        self.standard_exponential = exponential.standard_exponential

    def integers(self, high, size):
        return np.floor(high * self.random(size)).astype(int)

    def _draw_variates(self, operation, parameter, size):
        uniform, parameter = np.broadcast_arrays(self.random(size), parameter)
        xp = ForwardNamespace()
        values = xp.apply_elementwise(operation, uniform.ravel(), parameter.ravel())
        xp.store_vector(uniform.size)[:] = values
        xp.end_loops()
        variates = np.empty(uniform.size)
        ForwardProcedure(ForwardProgram(xp), [variates])(None)
        return variates.reshape(size)

    def __getattr__(self, name):
        return getattr(self._other_generator, name)


def assert_sweeps_equal_those_of_numpy(layout, rng):
    target = JointDensity(layout)
    compiled = CompiledSweep(target)
    inputs = target.create_inputs()
    sweep = ChainSweep(compiled, inputs)
    expected_columns = {column: values.copy() for column, values in sweep.columns.items()}
    expected_inputs = target.create_inputs()
    sampler = ImputationSampler(layout.joint, layout.strategies)
    for uses_lattices in (True, False, False):
        seed = rng.integers(2**32)
        position = rng.uniform(-0.5, 0.5, layout.size)
        state = ImputationState(layout.to_state(position, expected_columns), expected_columns)
        with np.errstate(all="ignore"):
            sweep.run_steps(SplitGenerator(seed), position, uses_lattices)
        kernels = sampler.gibbs_sweep if uses_lattices else sampler.overrelaxed_sweep
        kernels.step(SplitGenerator(seed), state)
        target.update_inputs(expected_inputs, state.select_rows)
        for column, values in expected_columns.items():
            np.testing.assert_allclose(sweep.columns[column], values, atol=1e-7)
        for actual, expected in zip(inputs, expected_inputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-7)
    return compiled


@pytest.mark.parametrize("name", MODELS)
def test_compiled_gibbs_sweeps_equal_those_of_numpy(name, rng):
    layout = StateLayout(build_model(name)._layout.uncentered_joint, "all")
    compiled = assert_sweeps_equal_those_of_numpy(layout, rng)
    assert len(compiled.lattice_stages) == len(compiled.overrelaxed_stages) == 1
    is_all_compiled = len(compiled.first_stages) == 1
    assert is_all_compiled == (name not in MODELS_WITH_SCIPY_DRAWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("count", {"family": {"count": "twopart"}}),
        ("count", {"family": {"count": "transformation"}}),
        ("count", {"family": {"count": "zero_inflated_poisson"}}),
        ("creat", {"family": {"creat": "varying"}}),
        ("creat", {"family": {"creat": "lognormal"}}),
        ("dose", {"link": {"dose": "probit"}}),
        ("smoker", {"link": {"smoker": "cloglog"}}),
        ("weight", {"measurement_error": {"weight": bi.MeasurementError(sd=0.3)}}),
    ],
)
def test_sweeps_of_other_conditionals_equal_those_of_numpy(column, options, rng):
    data = build_table()
    data["count"] = (data["count"] - 1).clip(0).mask(data.index % 7 == 0)
    model = bi.Model(f"score ~ {column} + age", data, conditionals="linear", **options)
    assert_sweeps_equal_those_of_numpy(StateLayout(model._layout.uncentered_joint, "all"), rng)


def test_a_column_whose_levels_skip_some_numbers_has_a_compiled_sweep(rng):
    x = rng.choice([1.0, 2.0, 5.0, 7.0], 60)
    data = pd.DataFrame({"y": rng.normal(x), "x": np.where(np.arange(60) < 10, np.nan, x)})
    model = bi.Model("y ~ x", data, family={"x": "ordinal"}, conditionals="linear")
    assert model.plan.responses["x"].inverse_transform(np.arange(4.0)).tolist() == [1, 2, 5, 7]
    layout = StateLayout(model._layout.uncentered_joint, "all")
    assert len(assert_sweeps_equal_those_of_numpy(layout, rng).first_stages) == 1


def test_a_compiled_sweep_reads_the_latent_cells_of_the_position(rng, monkeypatch):
    monkeypatch.setattr("bayesimp.inference.density.CHUNK_ROWS", 50)
    formula = "score ~ I(weight**2) + log(creat)"
    layout = bi.Model(formula, build_table(), conditionals="linear")._layout
    for strategy in (ImputationStrategy.LATENT, ImputationStrategy.GIBBS):
        assert layout.strategies.get_masks(strategy)
    assert_sweeps_equal_those_of_numpy(layout, rng)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_jax_gives_the_same_density_and_gradient(name, rng, monkeypatch):
    monkeypatch.setattr("bayesimp.inference.latent_rows.MAX_UNROLLED_PRODUCTS", 2)
    model = build_model(name)
    position, evaluation = evaluate_natively(model, rng)
    traced = compile_model_density(model, "jax-cpu").evaluate(position)
    for actual, expected in zip(traced, evaluation, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("name", ["groups"])
@pytest.mark.slow
def test_jax_replays_the_compiled_sweep(name, rng):
    layout = StateLayout(build_model(name)._layout.uncentered_joint, "all")
    target = JointDensity(layout)
    sweep = CompiledSweep(target)
    stages = [*sweep.first_stages, *sweep.lattice_stages, *sweep.overrelaxed_stages]
    programs = [each for each in (*stages, *sweep.last_stages) if isinstance(each, ForwardProgram)]
    arrays = [
        rng.uniform(-0.5, 0.5, layout.size),
        np.zeros(layout.joint.state_size),
        *(layout.initialization.columns[column].copy() for column in sweep.sampled_masks),
        *target.create_inputs(),
    ]

    def replay_programs(arrays):
        generator = np.random.default_rng(1)
        for program in programs:
            arrays = run_program(program, generator, arrays)
        return arrays

    with jax.enable_x64(True):
        replayed = jax.device_get(jax.jit(replay_programs)(jax.tree.map(np.copy, arrays)))
    generator = np.random.default_rng(1)
    for program in programs:
        ForwardProcedure(program, arrays)(generator)
    for actual, expected in zip(replayed, arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)


def list_units(formula, data, **options):
    target = JointDensity(bi.Model(formula, data, conditionals="linear", **options)._layout)
    program = NativeProgram(target.compute_logp, target.layout.size, target.create_inputs())
    return {call.unit for call in program.linked.calls}


def test_other_data_priors_and_bounds_need_no_new_unit():
    laplace = {"distribution": "Laplace", "mu": 0, "b": 1}
    first = list_units("score ~ weight + age", build_table(), bounds={"weight": (-5, 5)})
    second = list_units(
        "score ~ weight + age",
        build_table(300),
        bounds={"weight": (-7, 9)},
        priors={"age": laplace},
    )
    assert second == first


def test_combining_families_needs_no_new_density_unit():
    """Only the units that add up products and move values differ between formulas."""
    data = build_table()
    outcomes = {"score": "student", "count": "negativebinomial", "dead": "bernoulli"}
    separate = set().union(
        *(list_units(f"{name} ~ weight", data, family=family) for name, family in outcomes.items())
    )
    combined = list_units([f"{name} ~ weight" for name in outcomes], data, family=outcomes)
    operations = {step.operation for unit in combined - separate for step in unit.steps}
    assert operations <= {"load", "literal", "add", "multiply"}
