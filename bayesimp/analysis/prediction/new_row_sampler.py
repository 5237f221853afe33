"""Independent draws of the missing cells of new rows, one for each draw of the parameters.

A cell on which nothing observed depends is drawn from its factor. The others are initialized that
way, and then take as many passes of the MCMC kernels as the coupling rule requires.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.prediction.clusters import NEW_CLUSTER
from bayesimp.analysis.prediction.imputation_inputs import PredictionContext
from bayesimp.analysis.prediction.random_effect_scores import bind_score_columns
from bayesimp.analysis.prediction.survival_outcomes import EventTimeKernel, get_hazard_columns
from bayesimp.errors import ConvergenceWarning
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import ChainColumns
from bayesimp.formula.expression import make_column
from bayesimp.formula.rule_evaluation import find_constrained_cells
from bayesimp.inference import coupled_burn_in
from bayesimp.inference.compiled_batch import compile_kernels
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.griddy_gibbs import GriddyGibbsKernel
from bayesimp.inference.kernels.interface import ImputationKernel, ImputationState
from bayesimp.inference.kernels.laplace_proposal import LaplaceProposalKernel
from bayesimp.inference.kernels.sequence import Seeds, run_kernels
from bayesimp.inference.strategies import ImputationStrategy, assign_gibbs_strategies
from bayesimp.inference.update_blocks import iter_update_blocks
from bayesimp.numerics.threads import map_in_threads
from bayesimp.planning.survival import format_survival_column
from bayesimp.posterior import PosteriorDraws

BATCH_CELLS = 100_000
# Single-site passes are tried first. A Gibbs sweep, which can move between modes, costs more.
MAX_SINGLE_SITE_PASSES = 24
SWEEP_COST = 4
# The pass count is calibrated on about `TRIAL_CELLS` rows in all, within these counts of chains.
TRIAL_CELLS = 2_000
MIN_TRIALS = 12
MAX_TRIALS = 128
BURN_IN_PASSES = 4


class PredictionSampler:
    """Imputes the `rows` of `context`.

    `unconverged_mask` marks the rows for which the longest run was too short. `cost` is about the
    number of single-site passes that an average row takes.
    """

    def __init__(
        self, context: PredictionContext, rows: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.context = context
        self.rows = rows
        self.rng = rng
        self.table = context.table.select_rows(rows)
        self.joint = JointModel(context.plan, self.table)
        for factor in self.joint.factors:
            bind_score_columns(factor, self.table)
            for association in factor.conditional.associations:
                marker = self.joint.by_name[association.marker]
                factor.parents |= marker.parents - marker.conditional.parents  # its score columns
        fitted_masks = {
            name: context.get_fitted_cluster_mask(name)[rows] for name in context.cluster_draws
        }
        self.strategies = assign_gibbs_strategies(self.joint, fitted_masks)
        ancestral_masks = self.strategies.get_masks(ImputationStrategy.ANCESTRAL)
        for name, excluded_mask in context.excluded_masks.items():
            self.strategies.codes[name][excluded_mask[rows]] = ImputationStrategy.ANCESTRAL
            if name in ancestral_masks:
                ancestral_masks[name] &= ~excluded_mask[rows]
        self.imputation_sampler = ImputationSampler(self.joint, self.strategies)
        hazard_columns = get_hazard_columns(self.joint)
        self.ancestral_samplers = self.imputation_sampler.build_ancestral_samplers(
            {
                name: mask
                for name, mask in ancestral_masks.items()
                if name in context.required_columns and name not in hazard_columns
            }
        )
        self._incomplete_columns = [
            name for name in self.joint.by_name if np.isnan(self.table.values[name]).any()
        ]
        self.event_time_kernels: list[EventTimeKernel] = []
        if (outcome := context.survival_column) and context.unknown_event_mask[rows].any():
            self._incomplete_columns += hazard_columns
            self.event_time_kernels = [
                EventTimeKernel(self.joint, self.strategies, context.fitted_table, block)
                for block in iter_update_blocks(
                    self.table, outcome, context.unknown_event_mask[rows]
                )
            ]
        self._gibbs_masks = self.strategies.get_masks(ImputationStrategy.GIBBS)
        self._constrained_masks = find_constrained_cells(self.table)
        self._initializers = self.imputation_sampler.build_ancestral_samplers(self._gibbs_masks)
        self.kernels: list[ImputationKernel] = [*self.event_time_kernels]
        self.unconverged_mask = np.zeros(len(rows), bool)
        self.cost = 0.0
        self._pass_count = 1
        if self._gibbs_masks:
            self._select_kernels()

    def _select_kernels(self) -> None:
        masks = self.strategies.fix_equation_cells().get_masks(ImputationStrategy.GIBBS)
        targets = self.imputation_sampler.build_full_conditionals(masks)
        discrete = [GriddyGibbsKernel(t) for t in targets if t.factor.distribution.is_discrete]
        continuous = [
            LaplaceProposalKernel(t) for t in targets if not t.factor.distribution.is_discrete
        ]
        result = None
        pass_cost = 1
        has_point_mass = any(target.factor.conditional.family.has_point_mass for target in targets)
        if not (has_point_mass or self._constrained_masks):
            self.kernels = [*self.event_time_kernels, *discrete, *continuous]
            result = self._calibrate_pass_count(MAX_SINGLE_SITE_PASSES)
        if result is None or not result.has_converged:
            sweep = self.imputation_sampler.gibbs_sweep
            self.kernels = [*self.event_time_kernels, sweep, *continuous]
            result = self._calibrate_pass_count(coupled_burn_in.MAX_PASSES)
            pass_cost = SWEEP_COST
        self._pass_count = result.pass_count
        self.unconverged_mask = result.unconverged_mask
        gibbs_proportion = self.strategies.get_row_mask(ImputationStrategy.GIBBS).mean()
        self.cost = pass_cost * result.pass_count * gibbs_proportion

    def _calibrate_pass_count(self, max_passes: int) -> coupled_burn_in.CouplingResult:
        """Couple new chains with chains whose burn-in is at least as long as the coupling time."""
        scales = self.imputation_sampler.get_response_scales(self._gibbs_masks)
        for kernel in self.event_time_kernels:
            for factor in kernel.factors:
                scales[make_column(format_survival_column(factor.name, "hazard"))] = 1.0
        rule = coupled_burn_in.CouplingRule(
            scales, np.arange(len(self.rows)), coupled_burn_in.ROW_TOLERANCE
        )
        trial_count = np.clip(TRIAL_CELLS // len(self.rows), MIN_TRIALS, MAX_TRIALS)
        draw_indices = self.rng.integers(len(self.context.parameters), size=trial_count)
        reference = self._initialize_state(draw_indices)
        burn_in = BURN_IN_PASSES
        self._run_passes(self.kernels, reference, burn_in)
        while True:
            states = reference, self._initialize_state(draw_indices)
            result = rule.count_passes(self.kernels, states, self._iter_seeds(), max_passes)
            if not result.has_converged or result.pass_count <= burn_in:
                return result
            burn_in += result.pass_count

    def _iter_seeds(self) -> Iterator[Seeds]:
        while True:
            yield self.rng.integers(2**63, size=len(self.kernels))

    def _run_passes(
        self, kernels: list[ImputationKernel], state: ImputationState, pass_count: int
    ) -> None:
        for seeds in itertools.islice(self._iter_seeds(), pass_count):
            run_kernels(kernels, seeds, state)

    def _initialize_state(self, draw_indices: np.ndarray) -> ImputationState:
        context = self.context
        initial = {name: values[self.rows] for name, values in context.initial_imputations.items()}
        columns = initial | {
            name: np.tile(initial[name], (len(draw_indices), 1))
            for name in self._incomplete_columns
        }
        for name, (cells, cell_indices) in context.cluster_draws.items():
            fitted_rows = np.flatnonzero(cell_indices[self.rows] != NEW_CLUSTER)
            if fitted_rows.size:
                selection = np.ix_(draw_indices, cell_indices[self.rows[fitted_rows]])
                columns[name][:, fitted_rows] = cells[selection]
        state = ImputationState(
            context.parameters[draw_indices], ChainColumns(columns, self._incomplete_columns)
        )
        for sampler in self._initializers:
            state, _ = sampler.step(self.rng, state)
            name = sampler.factor.name
            mask = self.table.get_censored_mask(name) | self._constrained_masks.get(name, False)
            state.columns[name][:, mask] = initial[name][mask]
        return state

    def draw_batches(
        self, draw_indices: np.ndarray, uniforms: np.ndarray | None = None, width: int = 1
    ) -> Iterator[ImputationState]:
        """Yield the completed rows at `draw_indices` of the context's parameters, in batches.

        `uniforms` has a number for each of the `ancestral_samplers` and each draw. All rows then
        use the same ones, which is valid only if each row is summarized separately. `width` is the
        number of values that the caller computes for each row and draw.
        """
        batch_size = max(BATCH_CELLS // (len(self.rows) * width), 16 // width, 1)
        starts = range(0, len(draw_indices), batch_size)
        kernels = compile_kernels(self.kernels, self._pass_count * len(starts))
        for start in starts:
            batch = slice(start, start + batch_size)
            state = self._initialize_state(draw_indices[batch])
            self._run_passes(kernels, state, self._pass_count)
            for index, sampler in enumerate(self.ancestral_samplers):
                if uniforms is None:
                    state, _ = sampler.step(self.rng, state)
                else:
                    sampler.draw_from_uniform(uniforms[index, batch, None], state)
            yield state


def map_chunks(
    draws: PosteriorDraws,
    purpose: str,
    context: PredictionContext,
    chunk_size: int,
    compute_chunk: Callable[[PredictionSampler], np.ndarray],
) -> np.ndarray:
    """Concatenate the results of `compute_chunk` on the first axis, in the order of the rows."""

    def process_chunk(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            sampler = PredictionSampler(context, rows, draws.create_rng(purpose, rows))
            return compute_chunk(sampler), sampler.unconverged_mask

    chunks = context.split_independent_chunks(chunk_size)
    order = np.argsort(np.concatenate(chunks))
    results, unconverged_masks = zip(*map_in_threads(process_chunk, chunks), strict=True)
    unconverged_mask = np.concatenate(unconverged_masks)[order]
    if unconverged_mask.any():
        warn_user(
            f"The missing values of {context.table.format_rows(unconverged_mask)} had not "
            f"converged after {coupled_burn_in.MAX_PASSES:,} sweeps, since the other cells nearly "
            "determine a function of them. Their draws may be biased: fill one of them in.",
            ConvergenceWarning,
        )
    return np.concatenate(results)[order]
