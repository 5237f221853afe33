"""The No-U-Turn sampler (Hoffman and Gelman, 2014), for chains that nutpie cannot run.

It samples each trajectory multinomially, with the generalized U-turn criterion (Betancourt, 2017).
As in Stan, that also applies across the junction of two subtrees.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesimp.errors import SamplingError
from bayesimp.inference.backends.interface import LogDensity, StepInfo
from bayesimp.inference.kernels.block_hmc import DIVERGENCE_THRESHOLD
from bayesimp.inference.kernels.interface import HamiltonianInfo

MAX_TREE_DEPTH = 10
MAX_WARMUP_TREE_DEPTH = 8


class _PhasePoint(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    gradient: np.ndarray
    energy: float


class _Tree(NamedTuple):
    """Consecutive points from `first` to `last`, in the order of integration.

    `log_weight` is the log of their total density, relative to the trajectory's initial point.
    """

    first: _PhasePoint
    last: _PhasePoint
    proposal: _PhasePoint
    momentum_sum: np.ndarray
    log_weight: float


def _is_turning(first: _PhasePoint, last: _PhasePoint, momentum_sum: np.ndarray) -> bool:
    return momentum_sum.dot(first.momentum) <= 0 or momentum_sum.dot(last.momentum) <= 0


def _makes_u_turn(old: _Tree, new: _Tree, momentum_sum: np.ndarray) -> bool:
    """Whether the union of two adjacent trees turns, or either with the other's nearest point."""
    if _is_turning(old.first, new.last, momentum_sum):
        return True
    return new.first is not new.last and (
        _is_turning(old.first, new.first, old.momentum_sum + new.first.momentum)
        or _is_turning(old.last, new.last, new.momentum_sum + old.last.momentum)
    )


class _TreeBuilder:
    """Builds the subtrees of one trajectory, and accumulates its statistics."""

    def __init__(self, density: LogDensity, rng: np.random.Generator, energy: float) -> None:
        self._density = density
        self._rng = rng
        self._initial_energy = energy
        self.step_count = 0
        self.acceptance_sum = 0.0
        self.is_divergent = False

    def build_tree(self, start: _PhasePoint, step_size: float, depth: int) -> _Tree | None:
        """The 2**`depth` points after `start`, or None if they diverge or any subtree turns."""
        if depth == 0:
            return self._take_leapfrog_step(start, step_size)
        if (old := self.build_tree(start, step_size, depth - 1)) is None:
            return None
        if (new := self.build_tree(old.last, step_size, depth - 1)) is None:
            return None
        tree, is_turning = self.join_trees(old, new, is_biased=False)
        return None if is_turning else tree

    def join_trees(self, old: _Tree, new: _Tree, is_biased: bool) -> tuple[_Tree, bool]:
        """Their union and whether it turns. If `is_biased`, its proposal favours that of `new`."""
        log_weight = float(np.logaddexp(old.log_weight, new.log_weight))
        log_ratio = new.log_weight - (old.log_weight if is_biased else log_weight)
        proposal = new.proposal if log_ratio > -self._rng.standard_exponential() else old.proposal
        momentum_sum = old.momentum_sum + new.momentum_sum
        tree = _Tree(old.first, new.last, proposal, momentum_sum, log_weight)
        return tree, _makes_u_turn(old, new, momentum_sum)

    def _take_leapfrog_step(self, start: _PhasePoint, step_size: float) -> _Tree | None:
        momentum = start.momentum + step_size / 2 * start.gradient
        position = start.position + step_size * momentum
        logp, gradient, _ = self._density.evaluate(position)
        momentum += step_size / 2 * gradient
        energy = float(momentum.dot(momentum)) / 2 - float(logp)
        log_weight = self._initial_energy - energy
        self.step_count += 1
        if not log_weight > -DIVERGENCE_THRESHOLD:
            self.is_divergent = True
            return None
        self.acceptance_sum += math.exp(min(log_weight, 0.0))
        point = _PhasePoint(position, momentum, gradient, energy)
        return _Tree(point, point, point, momentum, log_weight)


@dataclass(frozen=True)
class NUTSKernel:
    """NUTS with the identity metric.

    The coordinates are already scaled for completed data, which is what a step conditions on. The
    variance of the draws would overstate that scale.
    """

    density: LogDensity
    step_size: float
    is_tuning: bool = True

    def step(
        self, rng: np.random.Generator, position: np.ndarray
    ) -> tuple[np.ndarray, HamiltonianInfo]:
        logp, gradient, _ = self.density.evaluate(position)
        if not logp > -np.inf:
            raise SamplingError("The sampler failed: the density is zero at a chain's position.")
        momentum = rng.standard_normal(len(position))
        start = _PhasePoint(position, momentum, gradient, float(momentum.dot(momentum) / 2 - logp))
        builder = _TreeBuilder(self.density, rng, start.energy)
        tree = _Tree(start, start, start, momentum, 0.0)
        step_size = float(self.step_size)
        for depth in range(MAX_WARMUP_TREE_DEPTH if self.is_tuning else MAX_TREE_DEPTH):
            if rng.random() < 0.5:
                step_size = -step_size
                tree = tree._replace(first=tree.last, last=tree.first)
            if (extension := builder.build_tree(tree.last, step_size, depth)) is None:
                break
            tree, is_turning = builder.join_trees(tree, extension, is_biased=True)
            if is_turning:
                break
        statistics = StepInfo(
            diverging=builder.is_divergent,
            energy=tree.proposal.energy,
            n_steps=builder.step_count,
            step_size=self.step_size,
            acceptance_rate=builder.acceptance_sum / builder.step_count,
        )
        return tree.proposal.position, HamiltonianInfo(statistics)
