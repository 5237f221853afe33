"""Compiled functions of a batch of draws, against the same functions in NumPy."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.inference import compiled_batch
from bayesimp.inference.backends.native import DrawProgram, draw_batches
from bayesimp.inference.compiled_batch import BatchFunction, compile_kernels
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.marginal_likelihood import MarginalLikelihoodEstimator
from bayesimp.inference.strategies import assign_gibbs_strategies
from bayesimp.inference.update_blocks import UpdateBlock

DRAW_COUNT = 7
ROW_COUNT = 40


@pytest.fixture(autouse=True)
def compiled_runs(monkeypatch):
    """Compile every batch, and list the draw count of each compiled run."""
    draw_counts = []
    run_draws = DrawProgram.run_draws

    def record_run(program, rng, arrays, draw_count):
        draw_counts.append(draw_count)
        run_draws(program, rng, arrays, draw_count)

    monkeypatch.setattr(compiled_batch, "MIN_TOTAL_ROWS", 1)
    monkeypatch.setattr(DrawProgram, "run_draws", record_run)
    return draw_counts


@pytest.fixture
def joint_and_state(rng):
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["y", "x", "z"])
    data["b"] = rng.integers(2, size=ROW_COUNT).astype(float)
    for index, name in enumerate(["x", "z", "b"]):
        data.loc[3 * index : 3 * index + 5, name] = np.nan
    layout = bi.Model("y ~ x + z + I(z**2) + b", data, conditionals="linear")._layout
    columns = dict(layout.initialization.columns)
    columns |= {name: np.tile(columns[name], (DRAW_COUNT, 1)) for name in ["x", "z", "b"]}
    unconstrained = rng.normal(0, 0.3, (DRAW_COUNT, layout.joint.size))
    return layout.joint, ImputationState(layout.joint.constrain_parameters(unconstrained), columns)


def test_compiled_kernels_give_the_same_draws(joint_and_state, compiled_runs):
    joint, state = joint_and_state
    sampler = ImputationSampler(joint, assign_gibbs_strategies(joint))
    kernels = list(dict.fromkeys(sampler.gibbs_sweep.kernels + sampler.overrelaxed_sweep.kernels))
    for kernel, compiled in zip(kernels, compile_kernels(kernels, 1), strict=True):
        with np.errstate(all="ignore"):
            (expected, expected_info), (actual, actual_info) = (
                each.step(np.random.default_rng(1), state.copy_columns(state.columns))
                for each in (kernel, compiled)
            )
        assert actual_info == expected_info
        for name, values in expected.columns.items():
            np.testing.assert_allclose(actual.columns[name], values, 1e-7)
    assert compiled_runs == [DRAW_COUNT] * len(kernels)


def test_compiled_marginal_likelihood_is_the_same(joint_and_state, compiled_runs, monkeypatch):
    joint, state = joint_and_state
    block = UpdateBlock(joint.table, "y", np.ones(ROW_COUNT, bool))
    estimator = MarginalLikelihoodEstimator(joint, assign_gibbs_strategies(joint), ["y"], block)
    estimator(0, state.parameters, state.columns)
    noise = np.linspace(-1, 1, DRAW_COUNT)[:, None]
    estimator.adapt_proposals({name: values + noise for name, values in state.columns.items()})
    actual = estimator(0, state.parameters, state.columns)
    monkeypatch.setattr(compiled_batch, "MIN_TOTAL_ROWS", np.inf)
    np.testing.assert_allclose(actual, estimator(0, state.parameters, state.columns), 1e-9)
    assert len(compiled_runs) == 2 * estimator.draw_count


def add_scaled_columns(rng, state, vector):
    rows = state.select_rows(np.arange(3))
    total = rows["x"] * state.parameters[..., 0, None] + rows["constant"] + np.exp(vector)
    return total + rng.standard_normal(total.shape)


@pytest.mark.parametrize("table_size", [1, 100, 10_000])
def test_every_draw_runs_once_on_current_constants(rng, monkeypatch, compiled_runs, table_size):
    monkeypatch.setattr(draw_batches, "TABLE_SIZE", table_size)
    function = BatchFunction(add_scaled_columns, 3, 1)
    for draw_count, constant in [(1, 1.0), (12, 1.0), (12, 2.0)]:
        columns = {"x": rng.normal(size=(draw_count, 3)), "constant": np.full(3, constant)}
        arguments = ImputationState(rng.normal(size=(draw_count, 2)), columns), rng.normal(size=3)
        expected = add_scaled_columns(np.random.default_rng(1), *arguments)
        np.testing.assert_allclose(function(np.random.default_rng(1), *arguments), expected)
    assert compiled_runs == [1, 12]


def test_an_untraceable_function_runs_in_numpy(rng, compiled_runs):
    state = ImputationState(rng.normal(size=(DRAW_COUNT, 3)), {})
    function = BatchFunction(lambda _, state: np.sort(state.parameters), 3, 1)
    np.testing.assert_array_equal(function(rng, state), np.sort(state.parameters))
    assert not compiled_runs
