"""Hamiltonian steps on the parameters given the latents, and then on each row's latents.

NUTS on both at once needs more gradients a draw as the table grows. Given the other, each of these
is close to a standard normal in whitened coordinates, so a few gradients give a nearly independent
draw at any size. Each group of factors, like each block of latents, has its own Metropolis test, so
that the step size does not shrink with their number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesimp.inference.backends.interface import Evaluation, LogDensity, StepInfo
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.interface import HamiltonianInfo
from bayesimp.inference.kernels.runtime import HOST, Runtime
from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.namespace import Array

# The length of the parameters' trajectory, in radians. Beyond a right angle it overshoots their
# mean, which offsets the autocorrelation that the imputations induce.
TRAJECTORY_LENGTH_RANGE = 1.9, 2.7
# That of a block of latents overshoots too, if its acceptance rate allows so long a step.
MAX_LATENT_TRAJECTORY_LENGTH = 1.9
MAX_LEAPFROG_STEPS = 64
# Blocks of this many latents can need short steps, and then take up to this many.
MIN_LARGE_BLOCK_SIZE = 8
MAX_LATENT_STEPS = 8
# Up to this many latents take at least two steps. Where one is wider than its normal approximation,
# that moves it much further, and among so few a single slow one can hold back a parameter.
MAX_TWO_STEP_LATENTS = 1_000
DIVERGENCE_THRESHOLD = 1000.0
# The probability of each successive halving of a step size, for regions of high curvature.
STEP_HALVING_PROBABILITY = 0.1


class IntegratorState(NamedTuple):
    """`logp` has an entry for each block that has a Metropolis test.

    `position` and `gradient` cover the integrated coordinates, and `evaluation` all of them.
    """

    position: Array
    logp: Array
    gradient: Array
    evaluation: Evaluation


class _Proposal(NamedTuple):
    """The outcome of `trajectory_count` trajectories, of which only the first can be accepted.

    A second follows only if the first is rejected in some group, and keeps `end.position` alone.
    """

    end: IntegratorState
    log_acceptance_ratios: Array
    is_divergent: Array
    trajectory_count: Array


class BlockPartition(NamedTuple):
    """`row_blocks` has the block of each row of the table.

    If `has_global_effects`, the random effects count as parameters, and are in no block.
    """

    row_blocks: np.ndarray
    has_global_effects: bool = False


class LatentBlocks:
    """The latents and effects of each block, which are independent given the parameters.

    The parameters of different groups are in turn independent given the latents.
    """

    def __init__(
        self, target: JointDensity, density: LogDensity, partition: BlockPartition
    ) -> None:
        joint = target.layout.joint
        row_blocks = partition.row_blocks
        effect_groups = [
            np.full(
                effect.span.stop - effect.span.start, target.parameter_groups[factor.span.start]
            )
            for factor in joint.factors
            for effect in factor.effects
            if partition.has_global_effects
        ]
        self.parameter_groups = np.concatenate([target.parameter_groups, *effect_groups])
        self.parameter_count = len(self.parameter_groups)
        self.group_count = len(target.groups)
        latent_rows = target.layout.rows[self.parameter_count - joint.size :]
        labels, self.block_index, self.block_sizes = np.unique(
            row_blocks[latent_rows], return_inverse=True, return_counts=True
        )
        # The index after the last block collects the components that belong to none.
        row_block_index = np.where(
            np.isin(row_blocks, labels), np.searchsorted(labels, row_blocks), len(labels)
        )
        self._component_block = np.r_[row_block_index, len(labels)][target.component_rows]
        self.covariance_factor = self._estimate_covariance_factor(density)
        self.transposed_factor = self.covariance_factor.T.tocsr()
        self.large_blocks = np.flatnonzero(self.block_sizes >= MIN_LARGE_BLOCK_SIZE)

    def _estimate_covariance_factor(self, density: LogDensity) -> sparse.csr_array:
        """Perturbing one latent in every block at once gives a column of every block's Hessian."""
        order = self.block_index.argsort(kind="stable")
        starts = np.cumsum(self.block_sizes) - self.block_sizes
        hessian_columns = []
        for k in range(self.block_sizes.max(initial=0)):
            step = np.zeros(density.size)
            step[self.parameter_count + order[starts[self.block_sizes > k] + k]] = 0.5
            difference = density.evaluate(-step).gradient - density.evaluate(step).gradient
            hessian_columns.append(
                np.nan_to_num(difference[self.parameter_count :], posinf=0.0, neginf=0.0)
            )
        total = sparse.csr_array((len(order), len(order)))
        for size in np.unique(self.block_sizes):
            members = order[starts[self.block_sizes == size, None] + np.arange(size)]
            hessians = np.stack([column[members] for column in hessian_columns[:size]], axis=-1)
            precisions = (hessians + hessians.mT) / 2 + 1e-3 * np.eye(size)
            factors = compute_matrix_root(precisions, inverse=True)
            i, j = np.triu_indices(size)
            coordinates = members[:, i].ravel(), members[:, j].ravel()
            total += sparse.csr_array((factors[:, i, j].ravel(), coordinates), shape=total.shape)
        return total

    def sum_by_block(self, runtime: Runtime, by_latent: Array) -> Array:
        return runtime.sum_by_index(by_latent, self.block_index, len(self.block_sizes))

    def logp(self, runtime: Runtime, components: Array) -> Array:
        sum_count = len(self.block_sizes) + 1
        return runtime.sum_by_index(components, self._component_block, sum_count)[:-1]


def _integrate_leapfrog(
    runtime: Runtime,
    evaluate_density: Callable[[Array], IntegratorState],
    start: tuple[IntegratorState, Array],
    step_size: Array,
    step_count: Array,
) -> tuple[IntegratorState, Array]:
    """Leapfrog steps of a state and momentum, whose kick and drift are exact for N(0, I)."""
    kick = runtime.np.tan(step_size / 2)
    drift = runtime.np.sin(step_size)

    def take_step(current: tuple[IntegratorState, Array]) -> tuple[IntegratorState, Array]:
        state, momentum = current
        momentum = momentum + kick * state.gradient
        state = evaluate_density(state.position + drift * momentum)
        momentum += kick * state.gradient
        return state, momentum

    return runtime.run_repeatedly(step_count, take_step, start)


def _draw_step_multiplier(rng: np.random.Generator) -> Array:
    return 0.5 ** (rng.geometric(1 - STEP_HALVING_PROBABILITY) - 1)


@dataclass(frozen=True)
class BlockHMCKernel:
    """`step_size` is that of the parameters. While `is_tuning`, divergences are not reported."""

    density: LogDensity
    blocks: LatentBlocks
    block_step_sizes: Array
    step_size: Array = 0.5
    is_tuning: Array = True
    runtime: Runtime = HOST

    def step(self, rng: np.random.Generator, position: Array) -> tuple[Array, HamiltonianInfo]:
        latents = position[self.blocks.parameter_count :]
        parameters, evaluation, info = self._update_parameters(rng, position)
        if not len(self.blocks.block_sizes):
            return parameters, info
        latents, block_acceptance_rates = self._update_latents(rng, parameters, latents, evaluation)
        position = self.runtime.np.concatenate([parameters, latents])
        return position, info._replace(block_acceptance_rates=block_acceptance_rates)

    def _update_parameters(
        self, rng: np.random.Generator, position: Array
    ) -> tuple[Array, Evaluation, HamiltonianInfo]:
        """Return the next parameters, and the evaluation there if the position has latents."""
        runtime = self.runtime
        xp = runtime.np
        size = self.blocks.parameter_count
        groups = self.blocks.parameter_groups
        group_count = self.blocks.group_count

        def evaluate_density(parameters: Array) -> IntegratorState:
            evaluation = self.density.evaluate(xp.concatenate([parameters, position[size:]]))
            logp = evaluation.components[:group_count]
            return IntegratorState(parameters, logp, evaluation.gradient[:size], evaluation)

        start = evaluate_density(position[:size])
        momentum = rng.standard_normal(size)
        start_energies = runtime.sum_by_index(momentum**2 / 2, groups, group_count) - start.logp
        trajectory_length = rng.uniform(*TRAJECTORY_LENGTH_RANGE)
        step_size = self.step_size * _draw_step_multiplier(rng)
        step_count = xp.minimum(xp.ceil(trajectory_length / step_size), MAX_LEAPFROG_STEPS)
        step_size = xp.minimum(step_size, trajectory_length / step_count)
        # A large energy error is an ordinary rejection, unless it persists with shorter steps.
        max_trajectory_count = runtime.select(self.is_tuning, 1, 2)

        def is_unresolved(proposal: _Proposal) -> Array:
            return proposal.is_divergent & (proposal.trajectory_count < max_trajectory_count)

        def simulate_trajectory(proposal: _Proposal) -> _Proposal:
            is_first = proposal.trajectory_count == 0
            refinement = runtime.select(is_first, 1, 8)
            end, end_momentum = _integrate_leapfrog(
                runtime,
                evaluate_density,
                (start, momentum),
                step_size / refinement,
                step_count * refinement,
            )
            kinetic_energies = runtime.sum_by_index(end_momentum**2 / 2, groups, group_count)
            log_ratios = start_energies + end.logp - kinetic_energies
            log_ratios = xp.where(log_ratios < np.inf, log_ratios, -np.inf)
            return _Proposal(
                end._replace(
                    position=runtime.select(is_first, end.position, proposal.end.position)
                ),
                runtime.select(is_first, log_ratios, proposal.log_acceptance_ratios),
                xp.sum(log_ratios < -DIVERGENCE_THRESHOLD) > 0,
                proposal.trajectory_count + 1,
            )

        proposal = runtime.run_while(
            is_unresolved, simulate_trajectory, _Proposal(start, start.logp, True, 0)
        )
        acceptance_rates = xp.exp(xp.minimum(proposal.log_acceptance_ratios, 0))
        is_accepted = rng.random(group_count) < acceptance_rates
        statistics = StepInfo(
            diverging=proposal.is_divergent & (proposal.trajectory_count == 2),
            energy=xp.sum(start_energies),
            n_steps=step_count,
            step_size=step_size,
            acceptance_rate=xp.sum(acceptance_rates) / group_count,
        )
        end = proposal.end
        parameters = xp.where(runtime.gather(is_accepted, groups), end.position, start.position)
        evaluation = end.evaluation
        if len(self.blocks.block_sizes):
            evaluation = runtime.run_repeatedly(
                xp.sum(is_accepted) < group_count,
                lambda _: evaluate_density(parameters).evaluation,
                evaluation,
            )
        info = HamiltonianInfo(statistics, group_acceptance_rates=acceptance_rates)
        return parameters, evaluation, info

    def _count_latent_steps(self) -> Array:
        """Enough for 90% of the large blocks to turn by a right angle."""
        min_count = 2 if len(self.blocks.block_index) <= MAX_TWO_STEP_LATENTS else 1
        if not len(self.blocks.large_blocks):
            return min_count
        step_sizes = self.runtime.gather(self.block_step_sizes, self.blocks.large_blocks)
        rank = len(self.blocks.large_blocks) // 10
        return min_count + sum(
            1.0 * (self.runtime.np.sum(step_sizes <= np.pi / 2 / count) > rank)
            for count in range(min_count + 1, MAX_LATENT_STEPS + 1)
        )

    def _update_latents(
        self, rng: np.random.Generator, parameters: Array, latents: Array, evaluation: Evaluation
    ) -> tuple[Array, Array]:
        """Return the next `latents`, and each block's acceptance probability."""
        runtime = self.runtime
        xp = runtime.np
        blocks = self.blocks

        def build_state(offset: Array, evaluation: Evaluation) -> IntegratorState:
            gradient = evaluation.gradient[blocks.parameter_count :]
            gradient = runtime.multiply_matrix(blocks.transposed_factor, gradient)
            logp = blocks.logp(runtime, evaluation.components)
            return IntegratorState(offset, logp, gradient, evaluation)

        def move_latents(offset: Array) -> Array:
            return latents + runtime.multiply_matrix(blocks.covariance_factor, offset)

        def evaluate_density(offset: Array) -> IntegratorState:
            position = xp.concatenate([parameters, move_latents(offset)])
            return build_state(offset, self.density.evaluate(position))

        momentum = rng.standard_normal(len(blocks.block_index))
        start = build_state(xp.zeros(len(blocks.block_index)), evaluation)
        step_count = self._count_latent_steps()
        step_sizes = xp.minimum(self.block_step_sizes, MAX_LATENT_TRAJECTORY_LENGTH / step_count)
        step_sizes *= _draw_step_multiplier(rng)
        end, end_momentum = _integrate_leapfrog(
            runtime,
            evaluate_density,
            (start, momentum),
            runtime.gather(step_sizes, blocks.block_index),
            step_count,
        )
        kinetic_decrease = blocks.sum_by_block(runtime, momentum**2 - end_momentum**2) / 2
        log_ratios = end.logp - start.logp + kinetic_decrease
        log_ratios = xp.where(log_ratios < np.inf, log_ratios, -np.inf)
        is_accepted = log_ratios > -rng.standard_exponential(len(blocks.block_sizes))
        offset = xp.where(runtime.gather(is_accepted, blocks.block_index), end.position, 0.0)
        return move_latents(offset), xp.exp(xp.minimum(log_ratios, 0))
