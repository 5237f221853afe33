"""Compiling a model for the sampler that suits it, and creating its chains."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bayesimp.errors import ModelError
from bayesimp.inference.adaptation import DualAveragingAdaptation, RobbinsMonroAdaptation
from bayesimp.inference.backends import find_devices
from bayesimp.inference.backends.native import NativeDensity, NativeProgram
from bayesimp.inference.chain_steps import CompiledStep, InterpretedStep, StepProgram
from bayesimp.inference.chain_trace import ChainTrace
from bayesimp.inference.chains import AdaptiveKernel, Chain, SteppedChain, draw_initial_position
from bayesimp.inference.compiled_sweep import CompiledSweep
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.block_hmc import BlockHMCKernel, BlockPartition, LatentBlocks
from bayesimp.inference.kernels.nuts import NUTSKernel
from bayesimp.inference.settings import SamplerSettings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.inference.update_blocks import get_block_level
from bayesimp.numerics.allocator import release_free_memory
from bayesimp.numerics.threads import MIN_THREADED_ROWS
from bayesimp.progress.tracking import report_compilation

if TYPE_CHECKING:
    from bayesimp.inference.backends.jax.iteration import DeviceIteration

# With fewer cells in the design, steps that run in NumPy spend their time in the interpreter.
MIN_PARALLEL_CELLS = 4_000
# The steps of one native call. With more cells in the design, a single step outweighs the call.
BATCH_LENGTH = 10
MAX_BATCHED_CELLS = 100_000
# Beyond these, NUTS takes many times as long as block HMC.
MAX_NUTS_LATENTS = 1_000
MAX_NUTS_CLUSTERS = 99
MAX_BLOCK_SIZE = 100
# Between two restore points, nutpie makes this many draws divided by the cells in the design.
# That takes a fraction of a second, and about a hundred times as long as a restart.
NUTPIE_RESTORE_CELLS = 10_000_000
NUTPIE_RESTORE_INTERVAL_RANGE = 20, 1_000


@dataclass(frozen=True)
class CompiledModel:
    """What the chains share. `blocks` is None unless they take Hamiltonian steps in blocks.

    `reference_logp` is the log density at a fixed position, which identifies the coordinates.
    With a `device_iteration`, `program` evaluates only what precedes the first step. If
    `has_nuts_fallback`, a run that diverges or mixes slowly restarts with NUTS.
    """

    target: JointDensity
    program: NativeProgram
    blocks: LatentBlocks | None
    reference_logp: float
    step: StepProgram | None
    sweep: CompiledSweep | None
    device_iteration: DeviceIteration | None
    has_nuts_fallback: bool

    def switch_to_nuts(self) -> CompiledModel:
        return replace(self, blocks=None, step=None, has_nuts_fallback=False)


def compile_model(layout: StateLayout, settings: SamplerSettings) -> CompiledModel:
    if settings.gibbs_scope != "auto":
        layout = StateLayout(layout.uncentered_joint, settings.gibbs_scope)
    partition = _assign_hmc_blocks(layout, settings)
    target = JointDensity(layout, is_chunked=settings.device == "cpu")
    families = dict.fromkeys(each.response.family for each in layout.joint.plan.conditionals)
    with report_compilation(f"the model ({', '.join(families)}) for device={settings.device!r}"):
        program = NativeProgram(target.compute_logp, layout.size, target.create_inputs())
        has_gibbs_cells = bool(layout.strategies.get_masks(ImputationStrategy.GIBBS))
        sweep = CompiledSweep(target) if has_gibbs_cells and settings.device == "cpu" else None
        density = program.create_density()
        blocks = None if partition is None else LatentBlocks(target, density, partition)
        reference_logp = float(density.evaluate(np.cos(np.arange(layout.size)) / 2).logp)
        step = None
        iteration = None
        if settings.device == "cpu" and blocks is not None:
            step = StepProgram(_create_block_kernel(density, blocks))
        if settings.device != "cpu":
            devices = find_devices(settings.device)
            from bayesimp.inference.backends.jax.iteration import DeviceIteration

            iteration = DeviceIteration(target, blocks, settings.chains, devices)
    is_automatic = settings.hamiltonian_kernel == "auto"
    has_fallback = (
        is_automatic and partition is not None and _needs_nuts_fallback(layout, partition)
    )
    if len(layout.table) >= MIN_THREADED_ROWS:
        release_free_memory()  # that of the planning, which the chains' threads would not reuse
    return CompiledModel(
        target, program, blocks, reference_logp, step, sweep, iteration, has_fallback
    )


def _assign_hmc_blocks(layout: StateLayout, settings: SamplerSettings) -> BlockPartition | None:
    """The blocks of block HMC, or None for NUTS.

    By default NUTS runs where blocks are large, or shrinkage leaves the parameters far from normal.
    """
    sampler = settings.hamiltonian_kernel
    if sampler == "nuts":
        return None
    partition = _partition_rows(layout)
    if sampler == "block_hmc":
        if partition is None:
            raise ModelError(
                f"sampler={sampler!r} needs nested groups where one cluster's rows share a missing "
                f"value or a covariance, and {', '.join(layout.table.groups)} are crossed. Use "
                "sampler='nuts'."
            )
        return partition
    if partition is None or any(each.shrinkage for each in layout.joint.plan.conditionals):
        return None
    if layout.table.groups and _measure_largest_block(layout, partition) > MAX_BLOCK_SIZE:
        return None
    # A device would have to compile a second kernel for the fallback.
    return (
        None if settings.device != "cpu" and _needs_nuts_fallback(layout, partition) else partition
    )


def _partition_rows(layout: StateLayout) -> BlockPartition | None:
    """A block for each outermost cluster if those are small, and otherwise for each row."""
    table = layout.table
    by_row = BlockPartition(np.arange(len(table)), has_global_effects=True)
    if not table.groups:
        return by_row
    (outermost, clusters), *_ = table.groups.items()
    by_cluster = None
    if all(table.is_nested_in(name, outermost) for name in table.groups):
        by_cluster = BlockPartition(clusters.codes)
        if _measure_largest_block(layout, by_cluster) <= MAX_BLOCK_SIZE:
            return by_cluster
    return by_row if _has_independent_rows(layout) else by_cluster


def _measure_largest_block(layout: StateLayout, partition: BlockPartition) -> int:
    joint = layout.joint
    rows = layout.rows[partition.has_global_effects * (joint.state_size - joint.size) :]
    return int(np.bincount(partition.row_blocks[rows], minlength=1).max())


def _has_independent_rows(layout: StateLayout) -> bool:
    """Whether rows are independent given the parameters, random effects and Gibbs cells."""
    names = layout.strategies.get_masks(ImputationStrategy.LATENT, ImputationStrategy.MARGINALIZED)
    return all(get_block_level(layout.table, name) is None for name in names) and not any(
        factor.lags or factor.marker_hazard for factor in layout.joint.factors
    )


def _needs_nuts_fallback(layout: StateLayout, partition: BlockPartition) -> bool:
    """Whether the posterior may be far from normal, and NUTS costs only a few times as much."""
    table = layout.table
    if table.groups:
        clusters, *_ = table.groups.values()
        is_small = len(clusters) <= MAX_NUTS_CLUSTERS or len(table) <= 2 * MAX_NUTS_LATENTS
        return is_small or partition.has_global_effects
    has_gibbs_cells = bool(layout.strategies.get_masks(ImputationStrategy.GIBBS))
    return not has_gibbs_cells and len(layout.rows) <= MAX_NUTS_LATENTS


def create_chains(
    compiled: CompiledModel,
    traces: Sequence[ChainTrace],
    seed: int,
    target_accept: float,
    first_chain: int = 0,
) -> list[Chain]:
    """The chains of the run from the index `first_chain` on, which record in `traces`."""
    target = compiled.target
    generators = np.random.default_rng(seed).spawn(first_chain + len(traces))[first_chain:]
    if compiled.device_iteration is not None:
        from bayesimp.inference.backends.jax.chains import DeviceChains

        density = compiled.program.create_density()
        return [DeviceChains(compiled.device_iteration, density, traces, generators, target_accept)]
    lock = threading.Lock() if target.design_cell_count < MIN_PARALLEL_CELLS else nullcontext()
    batch_length = BATCH_LENGTH if target.design_cell_count <= MAX_BATCHED_CELLS else 1
    chains: list[Chain] = []
    for trace, rng in zip(traces, generators, strict=True):
        density = compiled.program.create_density()
        if compiled.blocks is None and compiled.sweep is None:
            from bayesimp.inference.backends.nutpie import NutpieChain

            initial_positions = [
                draw_initial_position(rng, density, trace.parameter_count) for _ in range(3)
            ]
            interval = NUTPIE_RESTORE_CELLS // max(target.design_cell_count, 1)
            interval = int(np.clip(interval, *NUTPIE_RESTORE_INTERVAL_RANGE))
            chains.append(
                NutpieChain(density, trace, initial_positions, rng, target_accept, interval)
            )
        else:
            sampler = _create_kernel(compiled, density, target_accept)
            chains.append(
                SteppedChain(target, compiled.sweep, sampler, trace, rng, lock, batch_length)
            )
    return chains


def _create_block_kernel(density: NativeDensity, blocks: LatentBlocks) -> BlockHMCKernel:
    return BlockHMCKernel(density, blocks, block_step_sizes=np.ones(len(blocks.block_sizes)))


def _create_kernel(
    compiled: CompiledModel, density: NativeDensity, target_accept: float
) -> AdaptiveKernel:
    """Block HMC if the model has blocks, and otherwise NUTS."""
    if compiled.blocks is not None and compiled.step is not None:
        return AdaptiveKernel(
            density,
            _create_block_kernel(density, compiled.blocks),
            RobbinsMonroAdaptation(target_accept, np.zeros(compiled.blocks.group_count)),
            CompiledStep(compiled.step, density),
        )
    step_size = density.size**-0.25
    return AdaptiveKernel(
        density,
        NUTSKernel(density, step_size),
        DualAveragingAdaptation(step_size, target_accept),
        InterpretedStep(density.size),
    )
