"""The kernel interface, and the coupling rule that the imputation kernels share."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.formula.expression import make_column
from bayesimp.inference import coupled_burn_in
from bayesimp.inference.backends import compile_density
from bayesimp.inference.density import JointDensity
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.block_hmc import BlockHMCKernel, BlockPartition, LatentBlocks
from bayesimp.inference.kernels.crank_nicolson import TPCNKernel
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationState
from bayesimp.inference.kernels.laplace_proposal import LaplaceProposalKernel
from bayesimp.inference.strategies import ImputationStrategy


@pytest.fixture
def layout(rng):
    data = pd.DataFrame(rng.normal(size=(40, 3)), columns=["y", "x", "z"])
    data["b"] = rng.integers(2, size=40).astype(float)
    for index, name in enumerate(data):
        data.loc[5 * index : 5 * index + 4, name] = np.nan
    return bi.Model("y ~ x + z + I(z**2) + b", data, conditionals="linear")._layout


def convert_to_arrays(result):
    state, info = result
    return vars(state) if isinstance(state, ImputationState) else state, info


def assert_reproducible(kernel, create_state):
    first, other, repeated = (
        convert_to_arrays(kernel.step(np.random.default_rng(seed), create_state()))
        for seed in (1, 2, 1)
    )
    np.testing.assert_equal(repeated, first)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(other[0], first[0])


def test_a_block_hmc_step_depends_only_on_its_arguments(layout):
    target = JointDensity(layout)
    program = compile_density(target.compute_logp, layout.size, target.create_inputs(), "cpu")
    density = program.create_density()
    blocks = LatentBlocks(target, density, BlockPartition(np.arange(len(layout.table))))
    position = np.zeros(layout.size)
    kernel = BlockHMCKernel(density, blocks, np.ones(len(blocks.block_sizes)))
    assert_reproducible(kernel, lambda: position)
    assert not position.any()


def test_a_tpcn_step_depends_only_on_its_arguments(rng):
    kernel = TPCNKernel(lambda x: -np.abs(x).sum(axis=1), np.zeros(2), np.ones(2), 6, 0.5)
    state = kernel.create_state(rng.normal(size=(10, 2)))
    assert_reproducible(kernel, lambda: state)


def test_an_imputation_step_depends_only_on_its_arguments(layout):
    strategies = layout.strategies
    columns = {name: values.copy() for name, values in layout.initialization.columns.items()}
    parameters = layout.to_state(np.zeros(layout.size), columns)
    state = ImputationState(
        np.tile(parameters, (10, 1)),
        {name: np.tile(values, (10, 1)) for name, values in columns.items()},
    )
    sampler = ImputationSampler(layout.joint, strategies)
    latents = sampler.build_full_conditionals(strategies.get_masks(ImputationStrategy.LATENT))
    kernels = [
        *sampler.gibbs_sweep.kernels,
        *sampler.enumeration_kernels,
        *sampler.build_ancestral_samplers(strategies.get_masks(ImputationStrategy.ANCESTRAL)),
        *map(LaplaceProposalKernel, latents),
    ]
    assert len({type(kernel) for kernel in kernels}) == 5
    for kernel in kernels:
        assert_reproducible(kernel, lambda: state.copy_columns(columns))


@dataclass
class AutoregressiveKernel:
    """On common random numbers, each step multiplies a row's difference by its coefficient."""

    coefficients: np.ndarray

    def step(self, rng, state):
        x = state.columns["x"]
        x[:] = self.coefficients * x + rng.normal(size=x.shape)
        return state, ImputationInfo()


def couple_chains(coefficients, tolerance):
    shape = (4, len(coefficients))
    states = [ImputationState(np.zeros(0), {"x": np.full(shape, value)}) for value in (0.0, 1.0)]
    rule = coupled_burn_in.CouplingRule({make_column("x"): 1.0}, np.arange(shape[1]), tolerance)
    seeds = ([seed] for seed in itertools.count())
    return rule.count_passes([AutoregressiveKernel(np.array(coefficients))], states, seeds)


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [(coupled_burn_in.POOLED_TOLERANCE, 7), (coupled_burn_in.ROW_TOLERANCE, 9)],
)
def test_the_pass_count_is_the_first_within_the_tolerance(tolerance, expected):
    result = couple_chains([0.5, 0.5], tolerance)
    assert result.has_converged
    assert result.pass_count == expected


def test_one_stuck_row_fails_only_the_row_tolerance():
    coefficients = [1.0] + [0.0] * 999
    assert couple_chains(coefficients, coupled_burn_in.POOLED_TOLERANCE).pass_count == 1
    result = couple_chains(coefficients, coupled_burn_in.ROW_TOLERANCE)
    assert not result.has_converged
    assert np.flatnonzero(result.unconverged_mask).tolist() == [0]
