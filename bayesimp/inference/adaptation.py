"""Tuning kernels during warm-up, from the statistics of their steps."""

from dataclasses import dataclass, replace

import numpy as np

from bayesimp.inference.kernels.batch_hmc import BatchHMCKernel
from bayesimp.inference.kernels.block_hmc import (
    MAX_LATENT_TRAJECTORY_LENGTH,
    TRAJECTORY_LENGTH_RANGE,
    BlockHMCKernel,
)
from bayesimp.inference.kernels.crank_nicolson import TPCNKernel
from bayesimp.inference.kernels.interface import HamiltonianInfo
from bayesimp.inference.kernels.nuts import NUTSKernel
from bayesimp.inference.kernels.runtime import HOST, Runtime
from bayesimp.numerics.namespace import Array

# Dual averaging's gamma, t0 and kappa, with the defaults of Stan and PyMC.
DUAL_AVERAGING_SHRINKAGE = 0.05
DUAL_AVERAGING_OFFSET = 10
DUAL_AVERAGING_DECAY = 0.75
# Block HMC's rejection rate in the worst group of factors, relative to 1 - target_accept. It rises
# as the step size falls, since shorter steps then cost more gradients than they save rejections.
PARAMETER_REJECTION_RATIO_RANGE = 0.75, 2.0
REJECTION_RATE_DECAY = 0.9
TPCN_TARGET_ACCEPT = 0.3
BATCH_HMC_TARGET_ACCEPT = 0.85
BATCH_HMC_STEP_SIZE_RANGE = (0.03, 0.8)


@dataclass
class DualAveragingAdaptation:
    """Tunes the step size of NUTS by dual averaging (Hoffman and Gelman, 2014)."""

    initial_step_size: Array
    target_accept: Array
    runtime: Runtime = HOST
    mean_log_step_size: Array = 0.0
    mean_error: Array = 0.0
    step_count: Array = 0

    def update_kernel(self, kernel: NUTSKernel, info: HamiltonianInfo) -> NUTSKernel:
        xp = self.runtime.np
        self.step_count += 1
        count = self.step_count
        error = self.target_accept - info.statistics.acceptance_rate
        self.mean_error += (error - self.mean_error) / (count + DUAL_AVERAGING_OFFSET)
        shrinkage_target = xp.log(10 * self.initial_step_size)
        log_step_size = (
            shrinkage_target - self.mean_error * xp.sqrt(count) / DUAL_AVERAGING_SHRINKAGE
        )
        weight = count**-DUAL_AVERAGING_DECAY
        self.mean_log_step_size += weight * (log_step_size - self.mean_log_step_size)
        return replace(kernel, step_size=xp.exp(log_step_size))

    def finalize_kernel(self, kernel: NUTSKernel) -> NUTSKernel:
        step_size = self.runtime.np.exp(self.mean_log_step_size)
        return replace(kernel, step_size=step_size, is_tuning=False)


@dataclass
class RobbinsMonroAdaptation:
    """Tunes each step size of block HMC towards an acceptance rate near `target_accept`.

    That of the parameters follows the group with the highest of the smoothed `rejection_rates`.
    """

    target_accept: Array
    rejection_rates: Array
    runtime: Runtime = HOST
    step_count: Array = 0

    def update_kernel(self, kernel: BlockHMCKernel, info: HamiltonianInfo) -> BlockHMCKernel:
        xp = self.runtime.np
        self.step_count += 1
        learning_rate = (4 + self.step_count) ** -0.5
        # A rejection wastes a whole trajectory of the parameters, but only one step of a block.
        rejection_rates = 1 - info.group_acceptance_rates
        rejection_rate = rejection_rates[xp.argmax(self.rejection_rates)]
        lowest, highest = PARAMETER_REJECTION_RATIO_RANGE
        ratio = xp.clip(lowest / xp.sqrt(kernel.step_size), lowest, highest)
        parameter_error = ratio * (1 - self.target_accept) - rejection_rate
        self.rejection_rates = rejection_rates + REJECTION_RATE_DECAY * (
            self.rejection_rates - rejection_rates
        )
        block_errors = info.block_acceptance_rates - (self.target_accept - 0.1)
        step_size = kernel.step_size * xp.exp(learning_rate * parameter_error)
        block_step_sizes = kernel.block_step_sizes * xp.exp(learning_rate * block_errors)
        return replace(
            kernel,
            step_size=xp.minimum(step_size, TRAJECTORY_LENGTH_RANGE[1] / 2),
            block_step_sizes=xp.minimum(block_step_sizes, MAX_LATENT_TRAJECTORY_LENGTH),
        )

    def finalize_kernel(self, kernel: BlockHMCKernel) -> BlockHMCKernel:
        return replace(kernel, is_tuning=False)


def adapt_tpcn_kernel(
    kernel: TPCNKernel, positions: np.ndarray, acceptance_rate: float
) -> TPCNKernel:
    """Fit the reference distribution to one round's `positions`, and rescale the step size."""
    return replace(
        kernel,
        center=positions.mean(axis=0),
        scale=np.maximum(positions.std(axis=0), 0.5),
        step_size=float(np.clip(kernel.step_size * acceptance_rate / TPCN_TARGET_ACCEPT, 0.1, 1)),
    )


def adapt_batch_hmc_step_size(kernel: BatchHMCKernel, acceptance_rate: float) -> BatchHMCKernel:
    """Rescale the step size after one step, which had `acceptance_rate`."""
    step_size = kernel.step_size * np.exp(acceptance_rate - BATCH_HMC_TARGET_ACCEPT)
    return replace(kernel, step_size=float(np.clip(step_size, *BATCH_HMC_STEP_SIZE_RANGE)))
