"""Every state of the marginalized cells of some blocks, as the rows of a longer table."""

import numpy as np

from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import Columns, RowView
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap


def _expand_run_lengths(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For runs of `sizes`: the start of each, and each element's run and index in that run."""
    starts = np.cumsum(sizes) - sizes
    run = np.repeat(np.arange(len(sizes)), sizes)
    return starts, run, np.arange(len(run)) - starts[run]


class EnumerationTable:
    """Each block of `rows`, which lists whole blocks in order, is copied once for each state.

    For each row of the longer table, `source_rows` is the original row and `copy_index` its copy.
    For each copy, `copy_block` is its block and `copy_starts` its first row. For each block,
    `copy_counts` counts its copies and `block_starts` is the first.
    """

    def __init__(self, joint: JointModel, strategies: StrategyMap, rows: np.ndarray) -> None:
        self.rows = rows
        table = joint.table
        first_rows = np.flatnonzero(np.diff(strategies.blocks[rows], prepend=-1))
        lengths = np.diff(first_rows, append=len(rows))
        _, self.row_block, self.row_offset = _expand_run_lengths(lengths)
        self.copy_counts = np.ones(len(first_rows), int)
        strides = {}
        masks = strategies.get_masks(ImputationStrategy.MARGINALIZED)
        for name, mask in masks.items():
            # A block's cells are the digits of its copy number, in a mixed radix.
            level_count = len(joint.by_name[name].response.levels)
            cell_indices = np.flatnonzero((mask & table.get_representative_mask(name))[rows])
            counts = np.bincount(self.row_block[cell_indices], minlength=len(first_rows))
            stride = np.ones(len(table), int)
            stride[rows[cell_indices]] = (
                self.copy_counts[self.row_block[cell_indices]]
                * level_count ** _expand_run_lengths(counts)[2]
            )
            strides[name] = stride[table.get_representative_rows(name)]
            self.copy_counts *= level_count**counts
        self.block_starts, self.copy_block, copy_number = _expand_run_lengths(self.copy_counts)
        self.copy_starts, self.copy_index, row_offset = _expand_run_lengths(
            lengths[self.copy_block]
        )
        self.source_rows = rows[first_rows[self.copy_block[self.copy_index]] + row_offset]
        self.cells = {}
        for name, mask in masks.items():
            values = joint.by_name[name].response.levels
            digit = copy_number[self.copy_index] // strides[name][self.source_rows] % len(values)
            self.cells[name] = mask[self.source_rows], np.take(values, digit)

    def expand_rows(self, columns: Columns, span: slice = slice(None)) -> RowView:
        """The rows of the longer table that are in `span`."""
        rows = RowView(columns, self.source_rows[span])
        for name, (mask, levels) in self.cells.items():
            rows[name] = np.where(mask[span], levels[span], rows[name])
        return rows
