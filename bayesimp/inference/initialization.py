"""A cheap first fit, for the initial state, the scaling and the imputation strategies.

Nothing here changes the posterior, and nothing here depends on the seed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesimp.factors.centering import build_centered_model, split_by_term
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import ChainColumns, Columns, RowView
from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.families.priors import PriorKernel
from bayesimp.formula.expression_analysis import REAL_LINE
from bayesimp.inference.complete_data.mixed_likelihood import MixedLikelihood
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior, PosteriorMode
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.initialization_priors import build_initialization_prior
from bayesimp.inference.kernels.full_conditional import FullConditional
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.kernels.laplace_proposal import LaplaceProposalKernel
from bayesimp.inference.random_effect_approximation import (
    RandomEffectApproximation,
    approximate_random_effects,
)
from bayesimp.inference.settings import GibbsScope
from bayesimp.inference.strategies import (
    ImputationStrategy,
    StrategyMap,
    assign_gibbs_strategies,
    union_masks,
)
from bayesimp.inference.strategy_selection import select_strategies
from bayesimp.inference.update_blocks import expand_mask_to_clusters, sort_rows_by_block
from bayesimp.numerics.threads import map_by_table_size
from bayesimp.planning.initial_imputations import draw_initial_imputations

SWEEPS_PER_ROUND = 2
# The further sweeps of the first round, which starts from hot-deck values.
BURN_IN_SWEEPS = 2
# A long table takes fewer sweeps, since the chains' warm-up refines its imputations at less cost.
MAX_SWEPT_ROWS_PER_ROUND = 500_000
# A large table is imputed in parallel, in chunks of at least this many rows.
CHUNK_ROWS = 50_000
# EM may stop once its error should have contracted to this fraction.
EM_TOLERANCE = 0.01


@dataclass(frozen=True)
class Initialization:
    """`latents` gives each column's latent cells on the unconstrained scale, and an SD for each.

    `centering_weights` and `reliabilities` have an entry for each random effect.
    """

    columns: Columns
    modes: tuple[PosteriorMode, ...]
    strategies: StrategyMap
    latents: dict[str, np.ndarray]
    effect_approximations: dict[RandomEffectTerm, RandomEffectApproximation]
    centering_weights: np.ndarray
    reliabilities: np.ndarray


class InitialFit(NamedTuple):
    """`state` is that of the model with these `centering_weights`, at the `modes`."""

    columns: dict[str, np.ndarray]
    modes: list[PosteriorMode]
    state: np.ndarray
    effect_approximations: dict[RandomEffectTerm, RandomEffectApproximation]
    centering_weights: np.ndarray


def run_stochastic_em(
    joint: JointModel, round_count: int = 1, start: Columns | None = None
) -> InitialFit:
    """Alternate between imputing the cells that inform the fit and finding each factor's mode.

    It takes `round_count` rounds, unless it converges sooner. `start` has the columns of an earlier
    run to continue. Without that, a family may ask for more rounds.
    """
    table = joint.table
    strategies = assign_gibbs_strategies(joint)
    columns = ChainColumns(
        draw_initial_imputations(table, joint.plan.responses) if start is None else start,
        (name for name, values in table.values.items() if np.isnan(values).any()),
    )
    if start is None:
        round_count = max([round_count, *map(_count_refit_rounds, joint.factors)])
        initial_masks = [_select_initial_rows(factor, strategies) for factor in joint.factors]
    else:
        initial_masks = [strategies.get_likelihood_mask(factor.name) for factor in joint.factors]
    state = np.zeros(joint.state_size)
    approximations: dict[RandomEffectTerm, RandomEffectApproximation] = {}
    weights = np.zeros(joint.state_size - joint.size)
    priors = {factor: build_initialization_prior(factor.conditional) for factor in joint.factors}

    def fit_factor(
        factor: Factor, row_mask: np.ndarray, unconstrained: np.ndarray
    ) -> PosteriorMode:
        if factor.lags:
            row_mask = expand_mask_to_clusters(table, row_mask, factor.lags.visits.subject)
        row_view = RowView(
            columns, sort_rows_by_block(table, np.flatnonzero(row_mask), strategies.blocks * 0)
        )
        if factor.marker_hazard:  # given the modes of the markers, which precede it
            hazard = build_centered_model(joint, weights).by_name[factor.name].marker_hazard
            assert hazard is not None
            row_view = hazard.expand_episodes(state, columns, row_view.indices)
        if factor.effects:
            unconstrained = _fit_fixed_effects(factor, priors[factor], row_view, unconstrained)
        posterior = CompleteDataPosterior(factor, row_view, prior=priors[factor])
        mode = posterior.find_mode(unconstrained)
        state[factor.span] = factor.constrain_parameters(mode.unconstrained)
        if isinstance(posterior.likelihood, MixedLikelihood):
            approximations.update(_approximate_effects(posterior.likelihood, mode, joint))
            for term, weight in split_by_term(joint, weights).items():
                if term in factor.effects:
                    weight[:] = _select_centering_weight(
                        term, approximations[term].reliability, mode
                    )
                    state[term.span] = _center_effects(
                        term, weight, posterior.likelihood, mode, columns
                    )
        return mode

    def fit_factors(
        row_masks: Iterable[np.ndarray], starts: Iterable[np.ndarray]
    ) -> list[PosteriorMode]:
        tasks = list(zip(joint.factors, row_masks, starts, strict=True))
        return map_by_table_size(lambda task: fit_factor(*task), tasks, len(table))

    modes = fit_factors(
        initial_masks,
        (build_initial_parameters(factor, priors[factor]) for factor in joint.factors),
    )
    if strategies.get_masks(ImputationStrategy.GIBBS) or table.visits is not None:
        chunks = _split_strategies(strategies)
        generators = [np.random.default_rng(index) for index in range(len(chunks))]
        samplers = [ImputationSampler(joint, chunk) for chunk in chunks]

        def impute_chunk(sweep_count: int, index: int) -> None:
            for _ in range(sweep_count):
                samplers[index].run_gibbs_sweep(generators[index], state, columns)
            if table.visits is not None:
                samplers[index].draw_collapsed_cells(generators[index], state, columns)

        fractions = [_compute_imputed_fraction(factor, strategies) for factor in joint.factors]
        for round_index in range(round_count):
            if (centered := build_centered_model(joint, weights.copy())) is not samplers[0].joint:
                samplers = [ImputationSampler(centered, chunk) for chunk in chunks]
            sweep_count = SWEEPS_PER_ROUND + BURN_IN_SWEEPS * (start is None and not round_index)
            sweep_count = min(sweep_count, max(MAX_SWEPT_ROWS_PER_ROUND // len(table), 1))
            impute_chunks = partial(impute_chunk, sweep_count)
            map_by_table_size(impute_chunks, range(len(chunks)), len(table), len(chunks))
            previous = modes
            modes = fit_factors(
                (strategies.get_likelihood_mask(factor.name) for factor in joint.factors),
                (mode.unconstrained for mode in modes),
            )
            has_converged = partial(_has_converged, round_index + 1)
            if all(map(has_converged, previous, modes, fractions, strict=True)):
                break
    return InitialFit(dict(columns), modes, state, approximations, weights)


def initialize_sampler(joint: JointModel, gibbs_scope: GibbsScope = "auto") -> Initialization:
    table = joint.table
    columns, modes, state, approximations, weights = run_stochastic_em(joint)
    centered = build_centered_model(joint, weights)
    strategies = select_strategies(
        centered, assign_gibbs_strategies(joint), state, columns, gibbs_scope
    )
    latent_masks = strategies.get_masks(ImputationStrategy.LATENT)
    latents = {name: np.empty((2, len(table))) for name in latent_masks}

    def estimate_latents(target: FullConditional) -> None:
        estimate = LaplaceProposalKernel(target).estimate_location_scale(
            ImputationState(state, columns)
        )
        latents[target.name][:, target.block.cell_rows] = estimate

    targets = ImputationSampler(centered, strategies).build_full_conditionals(latent_masks)
    map_by_table_size(estimate_latents, targets, len(table))
    latents = {
        name: latents[name][:, mask]
        for name, mask in strategies.get_representative_masks(ImputationStrategy.LATENT).items()
    }
    reliabilities = np.zeros_like(weights)
    for term, reliability in split_by_term(joint, reliabilities).items():
        reliability[:] = approximations[term].reliability
    return Initialization(
        columns, tuple(modes), strategies, latents, approximations, weights, reliabilities
    )


def _split_strategies(strategies: StrategyMap) -> list[StrategyMap]:
    """The cells of chunks of rows, which are independent given the parameters and effects."""
    table = strategies.table
    chunk_count = len(table) // CHUNK_ROWS
    outermost = next(iter(table.groups), None)
    if chunk_count < 2 or not all(table.is_nested_in(name, outermost) for name in table.groups):
        return [strategies]
    units = np.arange(len(table)) if outermost is None else table.groups[outermost].codes
    chunks = units.astype(int) * chunk_count // (int(units.max()) + 1)
    return [strategies.restrict_to_rows(chunks == index) for index in range(chunk_count)]


def _compute_imputed_fraction(factor: Factor, strategies: StrategyMap) -> float:
    """Of the factor's rows, those that read an imputed cell. Serial rows all count as such."""
    table = strategies.table
    is_used = strategies.get_likelihood_mask(factor.name)
    if factor.lags or not is_used.any():
        return 1.0
    names = {factor.name, *factor.parents, *table.get_rule_inputs(factor.name)}
    is_imputed = union_masks([np.isnan(table.values[name]) for name in names], len(table))
    return float(is_imputed[is_used].mean())


def _has_converged(
    round_count: int, previous: PosteriorMode, mode: PosteriorMode, imputed_fraction: float
) -> bool:
    """EM's error contracts by the fraction of missing information in each round.

    That seldom exceeds `imputed_fraction`. Where it does, some parameter moves by more posterior
    SDs than the noise of the imputations explains.
    """
    steps = np.abs(mode.unconstrained - previous.unconstrained)
    limits = (1 + 4 * np.sqrt(imputed_fraction)) * np.linalg.norm(mode.covariance_factor, axis=-1)
    return imputed_fraction**round_count < EM_TOLERANCE and bool((steps <= limits).all())


def _count_refit_rounds(factor: Factor) -> int:
    is_truncated = factor.response.truncation != REAL_LINE
    return factor.conditional.family.count_refit_rounds(is_truncated)


def _select_initial_rows(factor: Factor, strategies: StrategyMap) -> np.ndarray:
    """The complete rows if there are enough, since random imputations attenuate every slope."""
    table = strategies.table
    missing_masks = [np.isnan(table.values[name]) for name in (factor.name, *factor.parents)]
    incomplete_mask = union_masks(missing_masks, len(table))
    representative_mask = table.get_representative_mask(factor.name)
    complete_mask = representative_mask & ~expand_mask_to_clusters(
        table, incomplete_mask, factor.lags.visits.subject if factor.lags else None
    )
    has_enough_rows = complete_mask.sum() >= 2 * factor.size + 5
    return (
        complete_mask
        if has_enough_rows and not factor.effects
        else representative_mask & ~np.isnan(table.proxy_table.values[factor.name])
    )


def build_initial_parameters(factor: Factor, prior: PriorKernel) -> np.ndarray:
    initial_values = [parameter.initial_value for parameter in factor.conditional.parameters]
    constrained = np.linalg.solve(factor.to_centred, initial_values)
    lower = factor.lower
    upper = factor.upper
    margin = np.minimum(prior.scale, upper - lower) / 2
    constrained = np.where(
        constrained <= lower,
        lower + margin,
        np.where(constrained >= upper, upper - margin, constrained),
    )
    return factor.transform.unconstrain_values(constrained)


def _fit_fixed_effects(
    factor: Factor, prior: PriorKernel, rows: RowView, unconstrained: np.ndarray
) -> np.ndarray:
    """Improve initial values by a fit without random effects, which converges more reliably."""
    if not np.array_equal(unconstrained, build_initial_parameters(factor, prior)):
        return unconstrained
    posterior = CompleteDataPosterior(factor, rows, grouped=False, prior=prior)
    fitted = posterior.find_mode(unconstrained).unconstrained
    effects_start = factor.effects[0].record.first_parameter
    return np.concatenate([fitted[:effects_start], unconstrained[effects_start:]])


def _compute_centered_parameters(factor: Factor, mode: PosteriorMode) -> np.ndarray:
    return factor.transform.constrain_values(mode.unconstrained) @ factor.to_centred.T


def _approximate_effects(
    mixed: MixedLikelihood, mode: PosteriorMode, joint: JointModel
) -> dict[RandomEffectTerm, RandomEffectApproximation]:
    observed_mask = ~np.isnan(joint.table.proxy_table.values[mixed.factor.name])
    parameters = _compute_centered_parameters(mixed.factor, mode)
    with np.errstate(all="ignore"):
        return approximate_random_effects(mixed, parameters, observed_mask)


def _select_centering_weight(
    term: RandomEffectTerm, reliability: np.ndarray, mode: PosteriorMode
) -> np.ndarray:
    """The reliability, where the data outweigh the prior even at the smallest plausible SD.

    Elsewhere 0, because centering fixes the missing values as the SD goes to 0.
    """
    sd_rows = mode.covariance_factor[term.record.parameter_slice][: term.size]
    log_sd_errors = np.linalg.norm(sd_rows, axis=1)
    return reliability * (reliability * np.exp(-6 * log_sd_errors)[:, None] > 1 - reliability)


def _center_effects(
    term: RandomEffectTerm,
    weight: np.ndarray,
    mixed: MixedLikelihood,
    mode: PosteriorMode,
    columns: Columns,
) -> np.ndarray:
    """The term's entries of the centered model's state, at the mode."""
    parameters = _compute_centered_parameters(mixed.factor, mode)
    first_rows = RowView(columns, term.clusters.first)
    effects = mixed.get_random_effects()[term].copy()
    for index, side in enumerate(term.centered_terms):
        effects[index] += weight[index] * first_rows.evaluate_predictor(side, parameters)
    return effects.ravel()
