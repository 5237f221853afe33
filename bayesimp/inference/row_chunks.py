"""The likelihood of consecutive rows, few enough for their intermediate arrays to stay in cache."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from bayesimp.inference.enumeration import EnumerationTable
from bayesimp.inference.factor_groups import FactorGroup
from bayesimp.inference.kernels.full_conditional import is_subset_faster
from bayesimp.inference.latent_rows import LatentRows
from bayesimp.inference.strategies import StrategyMap
from bayesimp.numerics.namespace import ALL, Array, ArrayNamespace, Increment

# A subset copies its data and gathers its latent cells, so it must be this small to pay.
MAX_GRADIENT_SUBSET_FRACTION = 0.5


class RowChunk:
    """Whole `blocks` of `enumeration`, whose rows are its `span`.

    The first `single_row_count` rows are in no marginalized block. For each table row, `row_counts`
    has the number of equal rows that it stands for.
    """

    def __init__(
        self,
        strategies: StrategyMap,
        enumeration: EnumerationTable,
        blocks: slice,
        row_counts: np.ndarray,
        likelihood_masks: Mapping[str, np.ndarray],
    ) -> None:
        self._constraints = strategies.constraints
        self._likelihood_masks = likelihood_masks
        copies = slice(*enumeration.copy_block.searchsorted([blocks.start, blocks.stop]))
        self.span = slice(*enumeration.copy_index.searchsorted([copies.start, copies.stop]))
        rows = enumeration.source_rows[self.span]
        single_count = int((enumeration.copy_counts[blocks] == 1).sum())
        first_block = blocks.start + single_count
        first_copy = copies.start + single_count
        copy_index = enumeration.copy_index[self.span]
        self.single_row_count = split = int((copy_index < first_copy).sum())
        # These three count from the chunk's first marginalized block and its first copy.
        self._copy_index = copy_index[split:] - first_copy
        self._copy_block = enumeration.copy_block[first_copy : copies.stop] - first_block
        self._block_starts = enumeration.block_starts[first_block : blocks.stop] - first_copy
        first_rows = split + self._copy_index.searchsorted(self._block_starts)
        # For each entry of a likelihood, the table row or the first row of its block.
        self.component_rows = np.r_[rows[:split], rows[first_rows]]
        self._weights = row_counts[rows]
        self._block_weights = self._weights[first_rows]

    def compute_likelihood(self, group: FactorGroup, state: Array, rows: LatentRows) -> Array:
        """The log density of each single row, and then of each marginalized block."""
        xp = rows.xp
        split = self.single_row_count
        weights = self._weights
        if group.is_marginalized and (weights[split:] != 1).any():
            weights = np.r_[weights[:split], np.ones(len(weights) - split)]
        row_logp = self._compute_row_likelihoods(group, weights, state, rows)
        if group.is_marginalized:
            # Only a marginalized cell can violate a constraint here: none that it reads is latent.
            for constraint in self._constraints:
                row_logp = row_logp + constraint.compute_logp(rows.data.evaluate_term)
        (row_logp,) = xp.materialize(row_logp)
        if not len(self._block_starts):
            return row_logp
        if group.is_marginalized:
            block_logp: Increment = slice(split, None), self._sum_copies(xp, row_logp[..., split:])
        else:
            # All copies of a block have the same density.
            first_rows = np.flatnonzero(np.isin(self._copy_index, self._block_starts))
            blocks = self._copy_block[self._copy_index[first_rows]]
            block_logp = split + blocks, xp.gather(row_logp, split + first_rows)
        increments = [(slice(split), row_logp[..., :split]), block_logp]
        return xp.scatter_add(len(self.component_rows), increments)

    def _compute_row_likelihoods(
        self, group: FactorGroup, weights: np.ndarray, state: Array, rows: LatentRows
    ) -> Array:
        """Each row's log density. A cluster's first row carries the prior of its random effects."""
        total = rows.xp.create_accumulator(len(weights))
        for factor in group.factors:
            is_counted = self._likelihood_masks[factor.name][rows.indices]
            if len(indices := np.flatnonzero(is_counted)) and is_subset_faster(
                factor, len(indices), len(weights), MAX_GRADIENT_SUBSET_FRACTION
            ):
                logp = factor.logp(state, rows.select_rows(factor, indices))
                # The density is vectorized only in a loop without indexed additions.
                total.add_values(indices, *rows.xp.materialize(weights[indices] * logp))
            elif len(indices):
                factor_weights = weights if is_counted.all() else is_counted * weights
                total.add_values(ALL, factor_weights * factor.logp(state, rows))
            for term in factor.effects:
                clusters = term.clusters
                is_first = clusters.first[clusters.codes[rows.indices]] == rows.indices
                if len(indices := np.flatnonzero(is_first)):
                    first_rows = rows.select_rows(term.record.group, indices)
                    total.add_values(indices, term.logp(state, state[..., factor.span], first_rows))
        return total.get_sum()

    def _sum_copies(self, xp: ArrayNamespace, row_logp: Array) -> Array:
        """From the rows of the marginalized blocks, each block's log sum over its copies."""
        blocks = self._copy_block
        copy_logp = row_logp
        if len(blocks) < len(self._copy_index):
            copy_logp = xp.scatter_add(len(blocks), [(self._copy_index, row_logp)])
        maxima = xp.segment_max(copy_logp, self._block_starts, blocks)
        # The exponentials are vectorized only in a loop without indexed additions.
        (ratios,) = xp.materialize(xp.exp(copy_logp - xp.gather(maxima, blocks)))
        sums = xp.scatter_add(len(self._block_starts), [(blocks, ratios)])
        return self._block_weights * (maxima + xp.log(sums))


def split_blocks(
    strategies: StrategyMap, enumeration: EnumerationTable, chunk_count: int
) -> list[slice]:
    """At most `chunk_count` runs of blocks, of about equal row counts and of whole subjects."""
    first_rows = enumeration.copy_starts[enumeration.block_starts]
    candidates = np.arange(len(first_rows))
    if visits := strategies.table.visits:
        candidates = candidates[visits.position[enumeration.source_rows[first_rows]] == 0]
    targets = np.linspace(0, len(enumeration.source_rows), chunk_count, endpoint=False)
    bounds = np.r_[candidates, len(first_rows)][first_rows[candidates].searchsorted(targets)]
    return [slice(*pair) for pair in pairwise(np.union1d(bounds, [len(first_rows)]).tolist())]
