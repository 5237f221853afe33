"""Joint updates of all the Gibbs cells of a row, by iterated sampling importance resampling."""

from collections.abc import Sequence

import numpy as np

from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import RowView
from bayesimp.inference.kernels.full_conditional import (
    MarkovBlanketDensity,
    is_subset_faster,
    is_within_bounds,
)
from bayesimp.inference.kernels.gumbel_max import add_gumbel_noise
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationState
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap
from bayesimp.inference.update_blocks import UpdateBlock
from bayesimp.numerics.namespace import Array

# The number of candidates for a row, including its current values.
CANDIDATE_COUNT = 8


class ImportanceResamplingKernel:
    """Updates the columns `names` together in `block`, and so can move between modes.

    Candidates are drawn from the cells' own factors, so their weight is the density of the row's
    other cells. The current values are the first candidate.
    """

    def __init__(
        self, joint: JointModel, strategies: StrategyMap, names: list[str], block: UpdateBlock
    ) -> None:
        self.block = block
        in_block = np.zeros(strategies.row_count, bool)
        in_block[block.cell_rows] = True
        masks = {
            name: mask
            for name in names
            if (mask := (strategies.codes[name] == ImputationStrategy.GIBBS) & in_block).any()
        }
        # For each column, the indices of the blocks in which it has a Gibbs cell.
        self._cell_indices = {
            joint.by_name[name]: np.flatnonzero(mask[block.cell_rows])
            for name, mask in masks.items()
        }
        self._bounds = {
            factor: strategies.get_bounds(factor, block.cell_rows[indices])
            for factor, indices in self._cell_indices.items()
        }
        self._density = MarkovBlanketDensity(
            joint,
            strategies,
            masks,
            block.rows,
            proposed_masks=masks,
            is_rowwise=block.is_row_level,
        )
        # A candidate for several continuous cells is less likely to fall in a mode.
        continuous_count = sum(not factor.distribution.is_discrete for factor in self._cell_indices)
        self._candidate_count = 2 * CANDIDATE_COUNT if continuous_count > 1 else CANDIDATE_COUNT

    def _draw_cells(
        self,
        rng: np.random.Generator,
        factor: Factor,
        parameters: np.ndarray,
        rows: RowView,
        leading_shape: Sequence[int],
    ) -> tuple[Array, ...]:
        """Candidates for the factor's Gibbs cells, and a mask of the valid ones."""
        indices = self._cell_indices[factor]
        if self.block.is_row_level and is_subset_faster(factor, len(indices), len(rows.indices)):
            eta, extra = factor.compute_predictors(parameters, rows.get_subset(factor, indices))
        else:
            eta, extra = (
                values if values.shape[-1] == 1 else values.take(indices, axis=-1)
                for values in map(
                    self.block.select_cells, factor.compute_predictors(parameters, rows)
                )
            )
        eta = np.broadcast_to(eta, (*leading_shape, eta.shape[-2], len(indices)))
        (transformed,) = rows.xp.materialize(factor.distribution.draw_candidate(rng, eta, extra))
        cells = factor.inverse_transform(transformed)
        is_valid = is_within_bounds(self._bounds[factor], transformed)
        # An extreme value can round to a bound of its range, where the transform is infinite.
        is_valid &= np.isfinite(factor.transform_response(cells))
        return rows.xp.materialize(cells, is_valid)

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        block = self.block
        rows = state.select_rows(block.rows)
        names = [factor.name for factor in self._cell_indices]

        def score_candidate(index: Array) -> list[Array]:
            leading_shape = np.broadcast_shapes(index.shape[:-1], state.parameters.shape[:-1])
            shape = (*leading_shape, len(block.cell_rows))
            is_eligible = np.ones_like(index, bool, shape=shape)
            candidates = []
            for factor, indices in self._cell_indices.items():
                drawn, is_valid = self._draw_cells(
                    rng, factor, state.parameters, rows, leading_shape
                )
                is_eligible[..., indices] &= is_valid | (index == 0)
                cells = np.broadcast_to(block.select_cells(rows[factor.name]), shape).copy()
                cells[..., indices] = np.where(is_valid & (index > 0), drawn, cells[..., indices])
                block.assign_cells(rows, factor.name, cells)
                candidates.append(cells)
            log_weights = block.sum_by_block(self._density.logp(state.parameters, rows), rows.xp)
            return [add_gumbel_noise(rng, np.where(is_eligible, log_weights, -np.inf)), *candidates]

        scores, *candidates = state.map_candidates(
            np.arange(self._candidate_count), score_candidate
        )
        for name, cells in zip(names, state.select_best(scores, candidates), strict=True):
            block.write_cells(state.columns, name, cells)
        return state, ImputationInfo()
