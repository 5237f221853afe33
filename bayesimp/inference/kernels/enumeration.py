"""Exact draws of the marginalized cells."""

import numpy as np

from bayesimp.factors.factor import JointModel
from bayesimp.inference.enumeration import EnumerationTable
from bayesimp.inference.kernels.full_conditional import MarkovBlanketDensity
from bayesimp.inference.kernels.gumbel_max import add_gumbel_noise
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationState
from bayesimp.inference.strategies import StrategyMap
from bayesimp.inference.update_blocks import sort_rows_by_block


class EnumerationKernel:
    """Draws the marginalized cells of each block jointly, by enumerating their states."""

    def __init__(self, joint: JointModel, strategies: StrategyMap) -> None:
        blocks = strategies.blocks
        row_mask = strategies.get_marginalized_block_mask()
        rows = sort_rows_by_block(joint.table, np.flatnonzero(row_mask), blocks)
        self._enumeration = EnumerationTable(joint, strategies, rows)
        self._density = MarkovBlanketDensity(
            joint, strategies, self._enumeration.cells, self._enumeration.source_rows
        )

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        table = self._enumeration
        rows = table.expand_rows(state.columns)
        logp = self._density.logp(state.parameters, rows)
        if len(table.copy_starts) < len(table.source_rows):
            logp = np.add.reduceat(logp, table.copy_starts, axis=-1)
        scores = add_gumbel_noise(rng, np.maximum(logp, -1e300))
        max_scores = np.maximum.reduceat(scores, table.block_starts, axis=-1)
        starts = np.where(scores == max_scores[..., table.copy_block], table.copy_starts, 0)
        chosen_starts = np.maximum.reduceat(starts, table.block_starts, axis=-1)
        indices = chosen_starts[..., table.row_block] + table.row_offset
        for name in table.cells:
            state.columns[name][..., table.rows] = np.take_along_axis(rows[name], indices, -1)
        return state, ImputationInfo()
