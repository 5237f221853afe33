"""Draws from one factor's posterior given completed data, without compilation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesimp.errors import SamplingError
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.inference.adaptation import adapt_batch_hmc_step_size, adapt_tpcn_kernel
from bayesimp.inference.complete_data.mixed_methods import has_shared_expansion
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior, PosteriorMode
from bayesimp.inference.diagnostics import ess_bulk
from bayesimp.inference.kernels.batch_hmc import BatchHMCKernel
from bayesimp.inference.kernels.crank_nicolson import TPCNKernel

CHAIN_COUNT = 20
WARMUP_ROUNDS = 3
STEPS_PER_WARMUP_ROUND = 15
# A posterior counts as normal if its log density differs from the quadratic by less than this SD.
NORMALITY_TOLERANCE = 0.15
# tpCN is used if its acceptance rate times its squared step size reaches `MIN_SQUARED_JUMP`. Where
# the SD above exceeds `NEAR_NORMALITY_TOLERANCE`, rejections can also mean that its reference
# distribution misses a part of the posterior, so `MIN_NON_NORMAL_SQUARED_JUMP` applies.
NEAR_NORMALITY_TOLERANCE = 1.0
MIN_SQUARED_JUMP = 0.15
MIN_NON_NORMAL_SQUARED_JUMP = 0.45
# tpCN underexplores the tails, at any acceptance rate, if the mean is more SDs of the normal
# approximation than this from the mode. That is typical of a scale with few residual degrees of
# freedom.
MAX_TPCN_MEAN_SHIFT = 1.5
# The limit on the row count times the tpCN steps for one draw. One step is always allowed.
MAX_ROW_STEPS = 20_000
# HMC adapts in windows of these lengths. After each from `FIRST_ASSESSED_WINDOW` on, it runs for as
# many steps again, and warm-up ends if they span `MIN_AUTOCORRELATION_TIMES`.
HMC_WINDOW_LENGTHS = (15, 20, 50, 100, 200)
FIRST_ASSESSED_WINDOW = 2
MIN_AUTOCORRELATION_TIMES = 10
# The limit on the draws that are discarded after a change of data set.
MAX_BURN_IN_DRAWS = 8
# Sampling fails if the acceptance rate over at least `MIN_ASSESSED_STEPS` is below this.
MIN_ACCEPTANCE_RATE = 0.05
MIN_ASSESSED_STEPS = 10


@dataclass(frozen=True)
class _StandardizedPosterior:
    """`posterior` in coordinates where its normal approximation at `mode` is standard."""

    posterior: CompleteDataPosterior
    mode: PosteriorMode

    def to_unconstrained(self, position: np.ndarray) -> np.ndarray:
        return self.mode.unconstrained + position @ self.mode.covariance_factor.T

    def logp(self, position: np.ndarray) -> np.ndarray:
        return self.posterior.logp(self.to_unconstrained(position))

    def compute_gradient(self, position: np.ndarray) -> np.ndarray:
        gradient = self.posterior.compute_gradient(self.to_unconstrained(position))
        return gradient @ self.mode.covariance_factor


class CompleteDataSampler:
    """Chains that continue from one completed data set to the next.

    Their positions are standardized by the normal approximation at each data set's mode. On that
    scale the posteriors are nearly equal, so a few steps suffice for each. Warm-up on the first
    data set selects the cheapest adequate method: that approximation itself, tpCN, or HMC.
    """

    def __init__(self, initial_mode: np.ndarray, rng: np.random.Generator) -> None:
        self._initial_mode = initial_mode
        # With many clusters, a variational mode lies several SDs from the mode of `logp`.
        self._mode_bias = np.zeros_like(initial_mode)
        self._rng = rng
        self._position = rng.standard_normal((CHAIN_COUNT, len(initial_mode)))
        self._kernel: TPCNKernel | BatchHMCKernel | None = None
        self._state: Any = None  # the kernel's state after the latest step
        self._steps_per_draw = 0  # while it is 0, draws come from the normal approximation
        self._acceptance_rates: list[float] = []

    def draw_parameters(self, factor: Factor, rows: RowView, rounds: int = 1) -> np.ndarray:
        """Return `rounds * CHAIN_COUNT` draws of the parameters, in the user's units."""
        posterior = CompleteDataPosterior(factor, rows)
        mode = self._find_mode(posterior)
        if self._kernel is None:
            self._initial_mode = mode.unconstrained
            if has_shared_expansion(factor):
                accurate = self._find_mode(CompleteDataPosterior(factor, rows, quadrature=True))
                self._mode_bias = mode.unconstrained - accurate.unconstrained
        mode = mode._replace(unconstrained=mode.unconstrained - self._mode_bias)
        target = _StandardizedPosterior(posterior, mode)
        with np.errstate(all="ignore"):
            if self._kernel is None:
                self._kernel = self._warm_up(target, len(rows.indices))
            if thinning := self._steps_per_draw:
                kernel = replace(self._kernel, log_density=target.logp)
                if isinstance(kernel, BatchHMCKernel):
                    kernel = replace(kernel, gradient=target.compute_gradient)
                state = kernel.create_state(self._position)
                burn_in = thinning * _count_burn_in_draws(self._state, state)
                trace, acceptance_rates = self._run_chains(
                    kernel, burn_in + rounds * thinning, state
                )
                self._acceptance_rates += acceptance_rates
                positions = np.concatenate(trace[burn_in + thinning - 1 :: thinning])
            else:
                positions = self._rng.standard_normal((rounds * CHAIN_COUNT, factor.size))
        self._check_acceptance_rate(factor)
        return factor.constrain_parameters(target.to_unconstrained(positions))

    def _find_mode(self, posterior: CompleteDataPosterior) -> PosteriorMode:
        mode = posterior.find_mode(self._initial_mode)
        if np.isfinite(mode.unconstrained).all() and np.isfinite(mode.covariance_factor).all():
            return mode
        raise SamplingError(
            f"{posterior.factor.conditional.formula!r} cannot be fitted to the completed data. "
            "Check its family, or remove terms."
        )

    def _check_acceptance_rate(self, factor: Factor) -> None:
        if len(self._acceptance_rates) < MIN_ASSESSED_STEPS:
            return
        if (acceptance_rate := np.mean(self._acceptance_rates)) < MIN_ACCEPTANCE_RATE:
            raise SamplingError(
                f"The chains for {factor.conditional.formula!r} on the completed data accept only "
                f"{acceptance_rate:.1%} of their steps. Remove terms, or fit it as a separate "
                "Model."
            )

    def _warm_up(
        self, target: _StandardizedPosterior, row_count: int
    ) -> TPCNKernel | BatchHMCKernel:
        """Return the tuned kernel, and set the steps per draw."""
        size = self._position.shape[1]
        kernel = TPCNKernel(
            target.logp,
            center=np.zeros(size),
            scale=np.ones(size),
            degrees_of_freedom=max(size, 6),
            step_size=1.0,
        )
        log_ratio_sd = (target.logp(self._position) + (self._position**2).sum(axis=1) / 2).std()
        if log_ratio_sd < NORMALITY_TOLERANCE:
            return kernel
        for _ in range(WARMUP_ROUNDS):
            trace, acceptance_rates = self._run_chains(kernel, STEPS_PER_WARMUP_ROUND)
            acceptance_rate = float(np.mean(acceptance_rates))
            mean_squared_jump = acceptance_rate * kernel.step_size**2
            positions = np.concatenate(trace[STEPS_PER_WARMUP_ROUND // 3 :])
            kernel = adapt_tpcn_kernel(kernel, positions, acceptance_rate)
        is_near_normal = log_ratio_sd < NEAR_NORMALITY_TOLERANCE
        min_squared_jump = MIN_SQUARED_JUMP if is_near_normal else MIN_NON_NORMAL_SQUARED_JUMP
        mean_shift = np.abs(kernel.center).max()
        if mean_squared_jump < min_squared_jump or mean_shift > MAX_TPCN_MEAN_SHIFT:
            return self._warm_up_hmc(target)
        max_steps = max(MAX_ROW_STEPS // row_count, 1)
        self._steps_per_draw = min(math.ceil(1.2 / mean_squared_jump), max_steps)
        return kernel

    def _warm_up_hmc(self, target: _StandardizedPosterior) -> BatchHMCKernel:
        """Adapt until the chains mix, and set the steps per draw by their autocorrelation time."""
        scale = np.ones(self._position.shape[1])
        kernel = BatchHMCKernel(target.logp, target.compute_gradient, scale, step_size=0.3)
        for index, length in enumerate(HMC_WINDOW_LENGTHS):
            trace = []
            step_sizes = []
            for _ in range(length):
                positions, (acceptance_rate,) = self._run_chains(kernel, 1)
                kernel = adapt_batch_hmc_step_size(kernel, acceptance_rate)
                self._acceptance_rates.append(acceptance_rate)
                trace += positions
                step_sizes.append(kernel.step_size)
                if len(trace) == 2 * length // 3:
                    scale = np.concatenate(trace[length // 6 :]).std(axis=0)
                    kernel = replace(kernel, scale=np.maximum(scale, 0.1))
            self._check_acceptance_rate(target.posterior.factor)
            if index < FIRST_ASSESSED_WINDOW:
                continue
            kernel = replace(kernel, step_size=float(np.median(step_sizes[-length // 4 :])))
            trace, _ = self._run_chains(kernel, length)
            autocorrelation_time = _estimate_autocorrelation_time(target, trace)
            if MIN_AUTOCORRELATION_TIMES * autocorrelation_time <= length:
                # Successive draws then have a correlation of about exp(-1) at most.
                self._steps_per_draw = max(round(autocorrelation_time / 2), 1)
                return kernel
        raise SamplingError(
            f"The chains for {target.posterior.factor.conditional.formula!r} on the completed data "
            f"do not converge: their autocorrelation time is {autocorrelation_time:.0f} steps or "
            "more. Remove terms, use more rows, or fit it as a separate Model."
        )

    def _run_chains(
        self, kernel: TPCNKernel | BatchHMCKernel, step_count: int, state: Any = None
    ) -> tuple[list[np.ndarray], list[float]]:
        """Return the positions after each step, and each step's acceptance rate."""
        state = state or kernel.create_state(self._position)
        trace = []
        acceptance_rates = []
        for _ in range(step_count):
            state, info = kernel.step(self._rng, state)
            trace.append(state.position)
            acceptance_rates.append(info.acceptance_rate)
        self._position = state.position
        self._state = state
        return trace, acceptance_rates


def _count_burn_in_draws(previous: Any, current: Any) -> int:
    """The draws to discard, given the states at the same positions on successive data sets.

    The SD of the log importance weights measures how far the chains are from the new posterior.
    That distance decays geometrically, and is negligible below 1.
    """
    log_weight_sd = np.std(current.log_density - previous.log_density)
    if not np.isfinite(log_weight_sd):
        return MAX_BURN_IN_DRAWS
    return min(math.ceil(2 * math.log(max(log_weight_sd, 1))), MAX_BURN_IN_DRAWS)


def _estimate_autocorrelation_time(
    target: _StandardizedPosterior, trace: list[np.ndarray]
) -> float:
    """The largest over the parameters and their absolute deviations, in steps."""
    draws = target.to_unconstrained(np.array(trace)).T
    deviations = np.abs(draws - np.median(draws, axis=(1, 2), keepdims=True))
    return float(draws[0].size / ess_bulk(np.concatenate([draws, deviations])).min())
