"""Draws of the missing cells of independent rows, each a function of its own row alone.

`PredictionSampler` calibrates one pass count for a chunk of rows, and draws their random numbers
from one stream. Here each row has its own coupling time and its own random numbers.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np

from bayesimp.analysis.prediction.rowwise_random import RowwiseGenerator
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.full_conditional import MarkovBlanketDensity
from bayesimp.inference.kernels.griddy_gibbs import GriddyGibbsKernel
from bayesimp.inference.kernels.interface import ImputationKernel, ImputationState
from bayesimp.inference.kernels.laplace_proposal import LaplaceProposalKernel
from bayesimp.inference.strategies import (
    ImputationStrategy,
    StrategyMap,
    assign_gibbs_strategies,
    union_masks,
)

# A row is assessed after each of these numbers of passes. It has converged once this proportion of
# the initial distance between two coupled sets of chains remains.
ASSESSED_PASS_COUNTS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
COUPLING_TOLERANCE = 0.02
# Lattice updates mix without coalescing. From this pass on, a difference counts with its initial
# sign, as in `CouplingRule`.
SIGNED_DISTANCE_PASSES = 48


class _Stream(IntEnum):
    """With a step's number and a column's index, this is the seed of one kernel's step."""

    ANCESTRAL = 0
    INITIALIZATION = 1
    JOINT_PROPOSAL = 2
    COLUMN_PROPOSAL = 3
    GIBBS = 4


class _IndependenceStep(NamedTuple):
    """Proposes the cells of `masks` from their own factors, and so can move between modes."""

    stream: _Stream
    column_index: int
    masks: Mapping[str, np.ndarray]
    rows: np.ndarray
    density: MarkovBlanketDensity


class _Sweep(NamedTuple):
    independence_steps: list[_IndependenceStep]
    gibbs_kernels: dict[str, tuple[ImputationKernel, np.ndarray]]


class RowwiseSampler:
    """Imputes the table of `joint`, which has no groups, with a chain for each row of `parameters`.

    `placeholders` has a valid value for each column. `row_keys` is as in `RowwiseGenerator`.
    After construction the chains have converged, except in the rows of `unconverged_mask`.
    """

    def __init__(
        self,
        joint: JointModel,
        parameters: np.ndarray,
        placeholders: Mapping[str, float],
        seed: int,
        row_keys: np.ndarray | None,
    ) -> None:
        self._joint = joint
        self._parameters = parameters
        self._placeholders = placeholders
        self._seed = seed
        self._row_keys = row_keys
        self._column_indices = {name: index for index, name in enumerate(joint.by_name)}
        self._strategies = assign_gibbs_strategies(joint)
        self._sampler = ImputationSampler(joint, self._strategies)
        self._gibbs_masks = self._strategies.get_masks(ImputationStrategy.GIBBS)
        self._state = self._initialize_state(0)
        self.unconverged_mask = self._run_burn_in()

    def iter_draws(self, round_count: int) -> Iterator[Mapping[str, np.ndarray]]:
        """The columns after each further pass. A later round overwrites the same arrays."""
        sweep = self._build_sweep(self._strategies)
        ancestral_masks = self._strategies.get_masks(ImputationStrategy.ANCESTRAL)
        for round_index in range(round_count):
            self._run_pass(sweep, ASSESSED_PASS_COUNTS[-1] + round_index, self._state)
            self._draw_ancestrally(ancestral_masks, _Stream.ANCESTRAL, round_index, self._state)
            yield self._state.columns

    def _create_rng(
        self, stream: _Stream, step: int, column_index: int, rows: np.ndarray
    ) -> np.random.Generator:
        row_keys = None if self._row_keys is None else self._row_keys[rows]
        generator = RowwiseGenerator([self._seed, stream, step, column_index], row_keys)
        return cast(np.random.Generator, generator)

    def _initialize_state(self, step: int) -> ImputationState:
        columns = {}
        for name, values in self._joint.table.values.items():
            is_missing = np.isnan(values)
            columns[name] = np.where(is_missing, self._placeholders[name], values)
            if is_missing.any():
                columns[name] = np.tile(columns[name], (len(self._parameters), 1))
        state = ImputationState(self._parameters, columns)
        self._draw_ancestrally(self._gibbs_masks, _Stream.INITIALIZATION, step, state)
        return state

    def _draw_ancestrally(
        self, masks: Mapping[str, np.ndarray], stream: _Stream, step: int, state: ImputationState
    ) -> None:
        for sampler in self._sampler.build_ancestral_samplers(masks, uses_inverse_cdf=True):
            column_index = self._column_indices[sampler.factor.name]
            sampler.step(self._create_rng(stream, step, column_index, sampler.block.rows), state)

    def _run_burn_in(self) -> np.ndarray:
        """Update each row until it has lost its initial state. Return those that never do."""
        active_mask = self._strategies.get_row_mask(ImputationStrategy.GIBBS)
        if not active_mask.any():
            return active_mask
        coupled = self._initialize_state(1)
        initial = self._compute_differences(coupled)
        max_distances = COUPLING_TOLERANCE * np.abs(initial).sum(axis=0)
        # Discrete chains can all start out equal, and need not stay so.
        max_distances += 1e-9
        start = 0
        for stop in ASSESSED_PASS_COUNTS:
            sweep = self._build_sweep(self._strategies.restrict_to_rows(active_mask))
            for step in range(start, stop):
                self._run_pass(sweep, step, self._state)
                self._run_pass(sweep, step, coupled)
            differences = self._compute_differences(coupled)
            signs = np.sign(differences if stop < SIGNED_DISTANCE_PASSES else initial)
            active_mask &= (differences * signs).sum(axis=0) > max_distances
            if not active_mask.any():
                break
            start = stop
        return active_mask

    def _compute_differences(self, coupled: ImputationState) -> np.ndarray:
        """Standardized, and shaped (columns * chains, rows)."""
        differences = []
        for name, mask in self._gibbs_masks.items():
            factor = self._joint.by_name[name]
            first = factor.transform_response(self._state.columns[name])
            second = factor.transform_response(coupled.columns[name])
            differences.append(np.where(mask, first - second, 0) / factor.response.scale)
        return np.nan_to_num(np.concatenate(differences))

    def _build_sweep(self, strategies: StrategyMap) -> _Sweep:
        masks = strategies.get_masks(ImputationStrategy.GIBBS)

        def build_step(stream: _Stream, index: int, names: list[str]) -> _IndependenceStep:
            proposed = {name: masks[name] for name in names}
            rows = np.flatnonzero(union_masks(proposed.values(), strategies.row_count))
            density = MarkovBlanketDensity(self._joint, strategies, names, rows, proposed)
            return _IndependenceStep(stream, index, proposed, rows, density)

        sweep = _Sweep([], {})
        if masks:
            index = len(self._column_indices)
            sweep.independence_steps.append(build_step(_Stream.JOINT_PROPOSAL, index, list(masks)))
        for target in ImputationSampler(self._joint, strategies).build_full_conditionals(masks):
            family = target.factor.conditional.family
            if family.has_point_mass or family.is_multimodal:
                index = self._column_indices[target.name] + len(self._column_indices)
                step = build_step(_Stream.COLUMN_PROPOSAL, index, [target.name])
                sweep.independence_steps.append(step)
            kernel = GriddyGibbsKernel if family.is_discrete else LaplaceProposalKernel
            sweep.gibbs_kernels[target.name] = kernel(target), target.block.rows
        return sweep

    def _run_pass(self, sweep: _Sweep, step: int, state: ImputationState) -> None:
        for independence_step in sweep.independence_steps:
            self._run_independence_step(independence_step, step, state)
        for name, (kernel, rows) in sweep.gibbs_kernels.items():
            rng = self._create_rng(_Stream.GIBBS, step, self._column_indices[name], rows)
            kernel.step(rng, state)

    def _run_independence_step(
        self, proposal: _IndependenceStep, step: int, state: ImputationState
    ) -> None:
        """A Metropolis-Hastings step, in which the proposed cells' own factors cancel."""
        stream, column_index, masks, rows, density = proposal
        current = {name: state.columns[name][:, rows] for name in masks}
        current_logp = density.logp(state.parameters, RowView(state.columns, rows))
        self._draw_ancestrally(masks, stream, step, state)
        log_ratio = density.logp(state.parameters, RowView(state.columns, rows)) - current_logp
        rng = self._create_rng(stream, step, column_index, rows)
        is_accepted = log_ratio > -rng.standard_exponential((len(state.parameters), len(rows)))
        for name, cells in current.items():
            values = state.columns[name]
            values[:, rows] = np.where(is_accepted, values[:, rows], cells)
