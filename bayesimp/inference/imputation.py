"""Drawing missing values given the parameters and the known cells."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from bayesimp.errors import SamplingError
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import ChainColumns, Columns
from bayesimp.formula.expression import Expr
from bayesimp.inference.compiled_batch import compile_kernels
from bayesimp.inference.coupled_burn_in import POOLED_TOLERANCE, CouplingResult, CouplingRule
from bayesimp.inference.kernels.ancestral import AncestralSampler
from bayesimp.inference.kernels.enumeration import EnumerationKernel
from bayesimp.inference.kernels.fixed_total import FixedTotalKernel
from bayesimp.inference.kernels.full_conditional import FullConditional
from bayesimp.inference.kernels.griddy_gibbs import GriddyGibbsKernel
from bayesimp.inference.kernels.importance_resampling import ImportanceResamplingKernel
from bayesimp.inference.kernels.interface import ImputationKernel, ImputationState
from bayesimp.inference.kernels.laplace_proposal import LaplaceProposalKernel
from bayesimp.inference.kernels.sequence import KernelSequence, run_kernels
from bayesimp.inference.rounding import round_imputations
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap, union_masks
from bayesimp.inference.strategy_selection import MAX_JOINT_GIBBS_COLUMNS
from bayesimp.inference.update_blocks import UpdateBlock, iter_update_blocks

# Where the cells hold most of the information on a parameter, it moves only as far as they do.
# Steps of both with a negative correlation then keep their direction, and mix several times faster.
OVERRELAXATION = -0.8
# About how often a `ConditionalImputer` runs each kernel, over all passes, batches and shifts.
EXPECTED_PASSES = 12


class ImputationSampler:
    """Builds and runs the kernels for the missing cells that `strategies` describes.

    A fit runs compiled sweeps between its steps, and calls `draw_collapsed_cells` on its draws.
    Sensitivity analyses, prediction and marginal likelihoods take their kernels from here too.
    """

    def __init__(self, joint: JointModel, strategies: StrategyMap) -> None:
        self.joint = joint
        self.strategies = strategies

    def _iter_blocks(self, masks: Mapping[str, np.ndarray]) -> Iterator[tuple[str, UpdateBlock]]:
        for name, mask in masks.items():
            for block in iter_update_blocks(self.joint.table, name, mask):
                yield name, block

    def build_full_conditionals(self, masks: Mapping[str, np.ndarray]) -> list[FullConditional]:
        """One target for each update block of the cells in `masks`."""
        return [
            FullConditional(self.joint, self.strategies, name, block)
            for name, block in self._iter_blocks(masks)
        ]

    def build_ancestral_samplers(
        self, masks: Mapping[str, np.ndarray], uses_inverse_cdf: bool = False
    ) -> list[AncestralSampler]:
        """One sampler for each update block of the cells in `masks`."""
        return [
            AncestralSampler(self.joint.by_name[name], block, uses_inverse_cdf)
            for name, block in self._iter_blocks(masks)
        ]

    def get_response_scales(self, names: Iterable[str]) -> dict[Expr, float]:
        """The transformed response of each column with its scale, for a `CouplingRule`."""
        responses = (self.joint.by_name[name].response for name in names)
        return {response.expr: response.scale for response in responses}

    @cached_property
    def gibbs_sweep(self) -> KernelSequence:
        """Joint updates of the Gibbs cells at each measurement level, then of each column."""
        masks = self.strategies.fix_equation_cells().get_masks(ImputationStrategy.GIBBS)
        kernels = self._build_joint_kernels(masks)
        kernels += map(GriddyGibbsKernel, self.build_full_conditionals(masks))
        kernels += [
            FixedTotalKernel(self.joint, self.strategies, equation)
            for equation in self.strategies.equations
        ]
        return KernelSequence(kernels)

    def _build_joint_kernels(self, masks: Mapping[str, np.ndarray]) -> list[ImputationKernel]:
        """With many columns, joint proposals rarely succeed, and few columns need them."""
        table = self.joint.table
        strategies = self.strategies.fix_equation_cells()
        # A rule can tie cells together, so that none can move alone.
        tied_names = {name for each in strategies.constraints for name in each.test.columns}
        if len(masks) > MAX_JOINT_GIBBS_COLUMNS:
            masks = {
                name: mask
                for name, mask in masks.items()
                if name in tied_names or self.joint.by_name[name].conditional.family.has_point_mass
            }
        kernels: list[ImputationKernel] = []
        for level in dict.fromkeys(map(table.measurement_levels.get, masks)):
            names = [name for name in masks if table.measurement_levels.get(name) == level]
            mask = union_masks([masks[name] for name in names], len(table))
            kernels += [
                ImportanceResamplingKernel(self.joint, strategies, names, block)
                for block in iter_update_blocks(table, names[0], mask)
            ]
        return kernels

    @cached_property
    def overrelaxed_sweep(self) -> KernelSequence:
        """`gibbs_sweep`, with overrelaxed steps instead of lattices for the continuous columns."""
        return KernelSequence(
            [
                LaplaceProposalKernel(kernel.target, OVERRELAXATION)
                if isinstance(kernel, GriddyGibbsKernel)
                and not kernel.target.factor.distribution.is_discrete
                else kernel
                for kernel in self.gibbs_sweep.kernels
            ]
        )

    @cached_property
    def enumeration_kernels(self) -> list[EnumerationKernel]:
        if not self.strategies.get_masks(ImputationStrategy.MARGINALIZED):
            return []
        return [EnumerationKernel(self.joint, self.strategies)]

    @cached_property
    def _collapsed_kernel(self) -> KernelSequence:
        masks = self.strategies.get_masks(ImputationStrategy.ANCESTRAL)
        return KernelSequence([*self.enumeration_kernels, *self.build_ancestral_samplers(masks)])

    def run_gibbs_sweep(
        self, rng: np.random.Generator, parameters: np.ndarray, columns: Columns
    ) -> None:
        """Update the Gibbs cells of `columns` once, in place."""
        self.gibbs_sweep.step(rng, ImputationState(parameters, columns))

    def draw_collapsed_cells(
        self, rng: np.random.Generator, parameters: np.ndarray, columns: Columns
    ) -> None:
        """Draw the marginalized and ancestral cells of `columns` exactly, in place."""
        self._collapsed_kernel.step(rng, ImputationState(parameters, columns))


class ConditionalImputer:
    """Draws all missing cells again, including latent ones, after known cells have changed.

    One seed gives each kernel the same random numbers, so draws vary smoothly with the known cells.
    `parameters` and `columns` are a few posterior draws, on which the pass count is calibrated.
    Raises `SamplingError` if that exceeds `max_passes`, by default the coupling's own limit.
    """

    def __init__(
        self,
        joint: JointModel,
        strategies: StrategyMap,
        parameters: np.ndarray,
        columns: Columns,
        max_passes: int | None = None,
    ) -> None:
        self._joint = joint
        self.strategies = strategies
        sampler = ImputationSampler(joint, strategies)
        latents = sampler.build_full_conditionals(strategies.get_masks(ImputationStrategy.LATENT))
        one_pass = compile_kernels(
            [
                *sampler.enumeration_kernels,
                *sampler.gibbs_sweep.kernels,
                *map(LaplaceProposalKernel, latents),
            ],
            EXPECTED_PASSES,
        )
        self._kernels = list(one_pass)
        if strategies.get_masks(ImputationStrategy.LATENT, ImputationStrategy.GIBBS):
            draws = ImputationState(parameters, columns)
            coupling = _couple_draws(sampler, one_pass, draws, max_passes)
            self._kernels *= coupling.pass_count
            if coupling.rejection_count:
                # Laplace proposals alone can fail to return from a tail that is not normal.
                lattice_pass = [
                    *one_pass,
                    *compile_kernels(map(GriddyGibbsKernel, latents), EXPECTED_PASSES),
                ]
                self._kernels = [*lattice_pass, *lattice_pass, *self._kernels, *one_pass]
        self._kernels += sampler.build_ancestral_samplers(
            strategies.get_masks(ImputationStrategy.ANCESTRAL), uses_inverse_cdf=True
        )

    def __call__(self, seed: int, parameters: np.ndarray, columns: Columns) -> None:
        """Overwrite the missing cells of `columns`."""
        seeds = np.random.SeedSequence(seed).spawn(len(self._kernels))
        run_kernels(self._kernels, seeds, ImputationState(parameters, columns))
        round_imputations(
            self._joint, self.strategies.table, columns, self.strategies.missing_masks
        )


def _couple_draws(
    sampler: ImputationSampler,
    kernels: list[ImputationKernel],
    draws: ImputationState,
    max_passes: int | None,
) -> CouplingResult:
    """Couple a chain from each draw's imputations with one from those of the previous draw."""
    masks = sampler.strategies.get_masks(
        ImputationStrategy.LATENT, ImputationStrategy.GIBBS, ImputationStrategy.MARGINALIZED
    )
    varying_names = [name for name, values in draws.columns.items() if values.ndim > 1]
    first, second = (
        ImputationState(draws.parameters, ChainColumns(draws.columns, varying_names))
        for _ in range(2)
    )
    for name, mask in masks.items():
        second.columns[name][:, mask] = np.roll(first.columns[name][:, mask], 1, axis=0)
    rows = np.flatnonzero(union_masks(masks.values(), sampler.strategies.row_count))
    rule = CouplingRule(sampler.get_response_scales(masks), rows, POOLED_TOLERANCE)
    seeds = (np.random.SeedSequence(seed).spawn(len(kernels)) for seed in itertools.count(1))
    result = rule.count_passes(kernels, (first, second), seeds, max_passes)
    if not result.has_converged:
        raise SamplingError(
            f"The missing values in {', '.join(map(repr, masks))} are tied together too closely "
            "to be drawn again after a shift. Leave out a column that the others nearly "
            "determine, or use a selection model."
        )
    return result
