"""The No-U-Turn kernel, on targets with known moments."""

from types import SimpleNamespace

import numpy as np
import pytest
from inference.backends.gaussian import MEAN, assert_moments, compute_logp, create_density
from scipy import stats

from bayesimp.errors import SamplingError
from bayesimp.inference.adaptation import DualAveragingAdaptation
from bayesimp.inference.backends.interface import Evaluation
from bayesimp.inference.kernels.nuts import MAX_TREE_DEPTH, MAX_WARMUP_TREE_DEPTH, NUTSKernel


@pytest.fixture(scope="module")
def density():
    return create_density()


def create_numpy_density(compute_logp, compute_gradient):
    return SimpleNamespace(
        evaluate=lambda x: Evaluation(compute_logp(x).sum(), compute_gradient(x), np.zeros(0))
    )


def test_the_tuned_kernel_samples_the_target(density, rng):
    kernel = NUTSKernel(density, step_size=0.01)
    adaptation = DualAveragingAdaptation(kernel.step_size, target_accept=0.8)
    position = np.zeros(len(MEAN))
    for _ in range(200):
        position, info = kernel.step(rng, position)
        kernel = adaptation.update_kernel(kernel, info)
    kernel = adaptation.finalize_kernel(kernel)
    positions = []
    acceptance_rates = []
    for _ in range(1500):
        position, info = kernel.step(rng, position)
        assert info.statistics.energy > -compute_logp(position)
        assert info.statistics.step_size == kernel.step_size
        assert not info.statistics.diverging
        positions.append(position)
        acceptance_rates.append(info.statistics.acceptance_rate)
    assert_moments(positions)
    assert 0.7 < np.mean(acceptance_rates) < 0.95


def test_steps_with_large_energy_errors_keep_a_skewed_distribution_invariant(rng):
    """Independent chains start at exact draws, so their ends are independent exact draws too."""
    target = stats.loggamma(2)
    density = create_numpy_density(lambda x: 2 * x - np.exp(x), lambda x: 2 - np.exp(x))
    kernel = NUTSKernel(density, step_size=1.0)
    positions = target.rvs((2000, 2), random_state=rng)
    for _ in range(3):
        positions = np.array([kernel.step(rng, position)[0] for position in positions])
    assert stats.kstest(positions.ravel(), target.cdf).pvalue > 1e-4


def test_a_u_turn_across_two_subtrees_ends_the_trajectory(rng):
    """Eight steps of this size take one period of a standard normal, so their sum is near 0."""
    kernel = NUTSKernel(create_numpy_density(lambda x: -(x**2) / 2, np.negative), step_size=0.8)
    infos = [kernel.step(rng, rng.normal(size=200))[1] for _ in range(50)]
    assert max(info.statistics.n_steps for info in infos) <= 7


def test_a_step_depends_only_on_its_arguments(density):
    position = np.zeros(len(MEAN))
    first, other, repeated = (
        NUTSKernel(density, 0.5).step(np.random.default_rng(seed), position) for seed in (1, 2, 1)
    )
    np.testing.assert_equal(repeated, first)
    assert not np.array_equal(other[0], first[0])
    assert not position.any()


@pytest.mark.parametrize(
    ("is_tuning", "max_tree_depth"), [(True, MAX_WARMUP_TREE_DEPTH), (False, MAX_TREE_DEPTH)]
)
def test_the_tree_depth_limits_the_step_count(density, is_tuning, max_tree_depth, rng):
    _, info = NUTSKernel(density, 1e-6, is_tuning).step(rng, MEAN + 0.1)
    assert info.statistics.n_steps == 2**max_tree_depth - 1


def test_an_excessive_step_size_is_a_divergence(density, rng):
    position, info = NUTSKernel(density, 1e3).step(rng, MEAN + 1)
    assert info.statistics.diverging
    np.testing.assert_array_equal(position, MEAN + 1)


def test_an_invalid_position_is_a_sampling_error(density, rng):
    with pytest.raises(SamplingError, match="density is zero"):
        NUTSKernel(density, 0.5).step(rng, MEAN * np.nan)
