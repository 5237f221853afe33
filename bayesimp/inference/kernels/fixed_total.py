"""Updates of missing parts that must keep giving a recorded total."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import RowView
from bayesimp.formula.equations import solve_expr
from bayesimp.formula.rule_evaluation import Equation
from bayesimp.inference.kernels.full_conditional import MarkovBlanketDensity, is_within_bounds
from bayesimp.inference.kernels.gumbel_max import sample_gumbel_max, select_candidates
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationState
from bayesimp.inference.strategies import StrategyMap
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.rules.feasibility import project_onto_levels

LATTICE_SIZE = 8
MAX_PAIRS_PER_STEP = 4
RELATIVE_DIFFERENCE_STEP = 1e-7

type Cells = dict[str, np.ndarray]


class _Pair(NamedTuple):
    """By part, the rows in which it is proposed, and those in which it is solved for."""

    free_masks: Mapping[Factor, np.ndarray]
    solved_masks: Mapping[Factor, np.ndarray]


class FixedTotalKernel:
    """In each row, proposes one random part and solves the `equation` for another.

    On the solutions, the density of the free part is the joint density times the derivative of the
    solved part in the total. A discrete solved part needs no such Jacobian, and is chosen only
    where every part is discrete. Each pair takes two moves: a Metropolis-Hastings proposal from the
    free part's own factor, which can enter or leave a point mass, and a draw from a random lattice.
    """

    def __init__(self, joint: JointModel, strategies: StrategyMap, equation: Equation) -> None:
        self._equation = equation
        masks = np.array(list(equation.part_masks.values()))
        self._rows = np.flatnonzero(masks.sum(axis=0) > 1)
        self._factors = [joint.by_name[name] for name in equation.part_masks]
        self._is_missing = masks[:, self._rows]
        is_continuous = np.c_[[not each.distribution.is_discrete for each in self._factors]]
        self._is_solvable = self._is_missing & (
            is_continuous | ~(self._is_missing & is_continuous).any(axis=0)
        )
        self._pair_count = min(self._is_missing.sum(axis=0).max(initial=1) - 1, MAX_PAIRS_PER_STEP)
        self._bounds = {each: strategies.get_bounds(each, self._rows) for each in self._factors}
        self._density = MarkovBlanketDensity(joint, strategies, equation.part_masks, self._rows)

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        for _ in range(self._pair_count):
            pair = self._draw_pair(rng)
            self._propose_from_factors(rng, state, pair)
            self._draw_from_lattice(rng, state, pair)
        return state, ImputationInfo()

    def _draw_pair(self, rng: np.random.Generator) -> _Pair:
        indices = np.c_[: len(self._factors)]
        is_solved = indices == (rng.random(self._is_missing.shape) + self._is_solvable).argmax(0)
        is_other = self._is_missing & ~is_solved
        is_free = indices == (rng.random(self._is_missing.shape) + is_other).argmax(axis=0)
        free_masks, solved_masks = (
            {factor: mask for factor, mask in zip(self._factors, masks, strict=True) if mask.any()}
            for masks in (is_free, is_solved)
        )
        return _Pair(free_masks, solved_masks)

    def _propose_from_factors(
        self, rng: np.random.Generator, state: ImputationState, pair: _Pair
    ) -> None:
        current = RowView(state.columns, self._rows)
        shape = (*state.parameters.shape[:-1], len(self._rows))
        proposals = {}
        log_ratio = np.zeros(shape)
        for factor, mask in pair.free_masks.items():
            eta, extra = factor.compute_predictors(state.parameters, current)
            eta = np.broadcast_to(eta, (*shape[:-1], eta.shape[-2], shape[-1]))
            drawn = factor.distribution.draw_response(rng, eta, extra)
            log_ratio -= np.where(mask, factor.distribution.logp(NUMPY, drawn, eta, extra), 0.0)
            proposals[factor] = np.stack([factor.transform_response(current[factor.name]), drawn])
        is_current = np.reshape([True, False], (2, *[1] * len(shape)))
        cells, logp = self._evaluate_candidates(state, pair, proposals, is_current)
        proposed = RowView(state.columns, self._rows, {n: each[1] for n, each in cells.items()})
        for factor, mask in pair.free_masks.items():
            predictors = factor.compute_predictors(state.parameters, proposed)
            reverse_logp = factor.distribution.logp(NUMPY, proposals[factor][0], *predictors)
            log_ratio += np.where(mask, reverse_logp, 0.0)
        is_accepted = logp[1] - logp[0] + log_ratio > -rng.standard_exponential(shape)
        self._write_cells(state, cells, (is_accepted & np.isfinite(logp[0]))[None].astype(int))

    def _draw_from_lattice(
        self, rng: np.random.Generator, state: ImputationState, pair: _Pair
    ) -> None:
        current = RowView(state.columns, self._rows)
        shape = (*state.parameters.shape[:-1], len(self._rows))
        current_index = rng.integers(LATTICE_SIZE, size=shape)
        offsets = np.arange(LATTICE_SIZE).reshape(-1, *[1] * len(shape)) - current_index
        relative_spacing = 0.7 * 0.01 ** rng.random(shape) ** 2
        proposals = {}
        can_move = np.ones(shape, bool)
        for factor, mask in pair.free_masks.items():
            spacing = factor.response.scale * relative_spacing
            spacing = np.ceil(spacing) if factor.distribution.is_discrete else spacing
            transformed = factor.transform_response(current[factor.name])
            proposals[factor] = transformed + spacing * offsets
            can_move &= ~(mask & _mask_point_masses(factor, transformed))
        cells, logp = self._evaluate_candidates(state, pair, proposals, offsets == 0)
        can_move &= np.isfinite(select_candidates(logp, current_index[None]))
        choice = sample_gumbel_max(rng, np.where(can_move, logp, 0.0))
        self._write_cells(state, cells, np.where(can_move, choice, current_index))

    def _evaluate_candidates(
        self,
        state: ImputationState,
        pair: _Pair,
        proposals: Mapping[Factor, np.ndarray],
        is_current: np.ndarray,
    ) -> tuple[Cells, np.ndarray]:
        """The parts at the transformed `proposals`, and their log density, or -inf if invalid."""
        rule = self._equation.rule
        formula = self._equation.formula
        current = RowView(state.columns, self._rows)
        shape = next(iter(proposals.values())).shape
        cells = {f.name: np.broadcast_to(current[f.name], shape) for f in self._factors}
        is_valid = np.ones(shape, bool)
        for factor, transformed in proposals.items():
            is_inside = self._is_in_support(factor, transformed)
            is_new = pair.free_masks[factor] & ~is_current
            is_valid &= is_inside | ~is_new
            values = factor.inverse_transform(np.where(is_inside, transformed, 0.0))
            cells[factor.name] = np.where(is_new & is_inside, values, cells[factor.name])
        rows = RowView(state.columns, self._rows, cells)
        target = current[rule.recorded_column]
        difference_step = RELATIVE_DIFFERENCE_STEP * (np.abs(target) + rule.tolerance)
        log_jacobian = np.zeros(shape)
        for factor, mask in pair.solved_masks.items():
            solved = solve_expr(formula, factor.name, target, rows.evaluate_term)
            solved = project_onto_levels(factor.response, np.nan_to_num(solved, nan=np.inf))
            solved = np.where(is_current, cells[factor.name], solved)
            transformed = factor.transform_response(solved)
            is_inside = self._is_in_support(factor, transformed)
            is_valid &= ~mask | (is_inside & ~_mask_point_masses(factor, transformed))
            cells[factor.name] = np.where(mask & is_inside, solved, cells[factor.name])
            if not factor.distribution.is_discrete:
                lower, upper = (
                    factor.transform_response(
                        solve_expr(formula, factor.name, target + step, rows.evaluate_term)
                    )
                    for step in (-difference_step, difference_step)
                )
                log_jacobian += np.where(mask, np.log(np.abs(upper - lower)), 0.0)
        rows = RowView(state.columns, self._rows, cells)
        is_valid &= np.abs(rows.evaluate_term(formula) - target) <= rule.tolerance
        logp = self._density.logp(state.parameters, rows) + log_jacobian
        return cells, np.where(is_valid & np.isfinite(logp), logp, -np.inf)

    def _is_in_support(self, factor: Factor, transformed: np.ndarray) -> np.ndarray:
        response = factor.response
        if response.levels:
            return (transformed >= 0) & (transformed < len(response.levels))
        is_inside = np.isfinite(transformed) & is_within_bounds(self._bounds[factor], transformed)
        if possible := response.possible_values:
            values = factor.inverse_transform(transformed)
            is_inside &= values >= possible.lower - possible.step / 2
            is_inside &= values <= possible.upper + possible.step / 2
        return is_inside

    def _write_cells(self, state: ImputationState, cells: Cells, choice: np.ndarray) -> None:
        for name, candidates in cells.items():
            state.columns[name][..., self._rows] = select_candidates(candidates, choice)


def _mask_point_masses(factor: Factor, transformed: np.ndarray) -> np.ndarray:
    """Where a family that is otherwise continuous has a probability, and so no density."""
    family = factor.conditional.family
    if family.is_discrete or not family.has_point_mass:
        return np.zeros(transformed.shape, bool)
    return family.mask_point_masses(transformed)
