"""The density of some missing cells given all other cells and the parameters."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import RowData, RowView
from bayesimp.inference.strategies import StrategyMap, union_masks
from bayesimp.inference.update_blocks import UpdateBlock
from bayesimp.numerics.namespace import ALL, Array, Increment

# A factor is evaluated on its own copy of the rows if it needs at most this fraction of them.
MAX_SUBSET_FRACTION = 0.7


def is_subset_faster(
    factor: Factor, subset_size: int, row_count: int, max_fraction: float = MAX_SUBSET_FRACTION
) -> bool:
    """False too if the factor's rows depend on each other, so that it needs all of them."""
    is_rowwise = not (factor.lags or factor.marker_hazard)
    return is_rowwise and subset_size <= max_fraction * row_count


class MarkovBlanketDensity:
    """The sum of the factors and constraints that read any of the columns `names`, by row.

    `proposed_masks` marks the cells that are proposed from their own factor, which then cancels.
    If `is_rowwise`, no other cell changes, and each is read by its own row alone. A factor is then
    omitted in the rows where it is constant.
    """

    def __init__(
        self,
        joint: JointModel,
        strategies: StrategyMap,
        names: Collection[str],
        rows: np.ndarray,
        proposed_masks: Mapping[str, np.ndarray] | None = None,
        is_rowwise: bool = False,
    ) -> None:
        proposed_masks = proposed_masks or {}
        factors = dict.fromkeys(
            [*(joint.by_name[name] for name in names), *joint.get_children(names)]
        )
        self._masked_factors = []
        self._subset_factors = []
        for factor in factors:
            proposed_mask = proposed_masks.get(factor.name, np.False_)
            mask = (strategies.get_likelihood_mask(factor.name) & ~proposed_mask)[rows]
            if is_rowwise:
                parents = factor.parents & proposed_masks.keys()
                mask &= union_masks([proposed_masks[name][rows] for name in parents], len(rows))
            if not mask.any():
                continue
            if is_subset_faster(factor, int(mask.sum()), len(rows)):
                self._subset_factors.append((factor, np.flatnonzero(mask)))
            else:
                self._masked_factors.append((factor, None if mask.all() else mask))
        self._effects = [
            (factor, effect)
            for factor in factors
            for effect in factor.effects
            if any(expr.columns & set(names) for side in effect.centered_terms for expr, _ in side)
        ]
        self._constraints = [
            constraint
            for constraint in strategies.constraints
            if constraint.rows[rows].any() and not constraint.test.columns.isdisjoint(names)
        ]

    def _iter_terms(self, parameters: Array, rows: RowData) -> Iterator[Array]:
        for factor, mask in self._masked_factors:
            (logp,) = rows.xp.materialize(factor.logp(parameters, rows))
            yield logp if mask is None else rows.xp.where(mask, logp, 0.0)
        for factor, effect in self._effects:
            yield effect.logp(parameters, parameters[..., factor.span], rows)
        for constraint in self._constraints:
            yield constraint.compute_logp(rows.evaluate_term)

    def logp(self, parameters: np.ndarray, rows: RowView) -> np.ndarray:
        increments: list[Increment] = [(ALL, term) for term in self._iter_terms(parameters, rows)]
        for factor, indices in self._subset_factors:
            subset = rows.get_subset((self, factor), indices)
            (logp,) = rows.xp.materialize(factor.logp(parameters, subset))
            increments.append((indices, logp))
        total = rows.xp.scatter_add(len(rows.indices), increments)
        return np.where(total < np.inf, total, -np.inf)


class FullConditional:
    """The density of each cell of the column `name` in `block`, given everything else."""

    def __init__(
        self, joint: JointModel, strategies: StrategyMap, name: str, block: UpdateBlock
    ) -> None:
        self.factor = joint.by_name[name]
        self.name = name
        self.block = block
        self.bounds = strategies.get_bounds(self.factor, block.cell_rows)
        self._density = MarkovBlanketDensity(joint, strategies, [name], block.rows)

    def logp(self, parameters: np.ndarray, rows: RowView, cells: np.ndarray) -> np.ndarray:
        """Assign `cells` to `rows`, and return the log density of each."""
        self.block.assign_cells(rows, self.name, cells)
        return self.block.sum_by_block(self._density.logp(parameters, rows), rows.xp)

    def has_density(self, cells: np.ndarray) -> np.ndarray | bool:
        """False at a point mass, which only an `ImportanceResamplingKernel` can enter or leave."""
        family = self.factor.conditional.family
        if not family.has_point_mass:
            return True
        return ~family.mask_point_masses(self.factor.transform_response(cells))


def is_within_bounds(bounds: np.ndarray, transformed: np.ndarray) -> np.ndarray:
    return (transformed >= bounds[0]) & (transformed <= bounds[1])
