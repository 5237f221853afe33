"""The imputation strategy of each unknown cell."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from bayesimp.data.table import Table
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.formula.rule_evaluation import (
    Constraint,
    Equation,
    find_constrained_cells,
    list_constraints,
    list_equations,
)
from bayesimp.inference.update_blocks import expand_mask_to_clusters
from bayesimp.planning.initial_imputations import compute_cell_limits


class ImputationStrategy(IntEnum):
    KNOWN = 0
    ANCESTRAL = 1  # nothing known depends on it: left out of the likelihood, and drawn afterwards
    LATENT = 2  # a coordinate of the sampler
    MARGINALIZED = 3  # summed out of the likelihood, and drawn afterwards
    GIBBS = 4  # updated between the sampler's steps


@dataclass(frozen=True)
class StrategyMap:
    """An `ImputationStrategy` for every row of every modelled column."""

    codes: Mapping[str, np.ndarray]
    table: Table
    blocks: np.ndarray  # for each row, one row of the block over which its sum runs
    limits: Mapping[str, np.ndarray]  # (2, rows) transformed limits of censored columns

    @property
    def row_count(self) -> int:
        return len(self.table)

    @cached_property
    def missing_masks(self) -> dict[str, np.ndarray]:
        """A mask of the cells that are not known, for each column that has such cells."""
        return {name: codes > 0 for name, codes in self.codes.items() if codes.any()}

    @cached_property
    def constraints(self) -> list[Constraint]:
        return list_constraints(self.table)

    @cached_property
    def equations(self) -> list[Equation]:
        """Those of the table, with the cells that Gibbs updates draw."""
        equations = []
        for equation in list_equations(self.table):
            masks = {
                name: mask & (self.codes[name] == ImputationStrategy.GIBBS)
                for name, mask in equation.part_masks.items()
                if name in self.codes
            }
            if masks := {name: mask for name, mask in masks.items() if mask.any()}:
                equations.append(equation._replace(part_masks=masks))
        return equations

    def fix_equation_cells(self) -> StrategyMap:
        """The same strategies with the cells of `equations` known, for the other kernels."""
        codes = dict(self.codes)
        for equation in self.equations:
            for name, mask in equation.part_masks.items():
                codes[name] = codes[name] * ~mask
        return replace(self, codes=codes) if self.equations else self

    def get_bounds(self, factor: Factor, rows: np.ndarray) -> np.ndarray:
        """The lower and upper bound of the transformed response in each of `rows`."""
        if factor.name in self.limits:
            return self.limits[factor.name][:, rows]
        return np.broadcast_to(np.c_[list(factor.response.limits)], (2, len(rows)))

    def get_masks(self, *strategies: ImputationStrategy) -> dict[str, np.ndarray]:
        """A mask of the cells with any of `strategies`, for each column that has such cells."""
        is_selected = np.isin(list(ImputationStrategy), strategies)
        masks = {name: is_selected[codes] for name, codes in self.codes.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def get_representative_masks(self, *strategies: ImputationStrategy) -> dict[str, np.ndarray]:
        """As `get_masks`, with one row for a cell that a cluster shares."""
        return {
            name: mask & self.table.get_representative_mask(name)
            for name, mask in self.get_masks(*strategies).items()
        }

    def restrict_to_rows(self, rows: np.ndarray) -> StrategyMap:
        """The same strategies in the mask `rows`, with every other cell taken as known."""
        return replace(self, codes={name: codes * rows for name, codes in self.codes.items()})

    def get_row_mask(self, *strategies: ImputationStrategy) -> np.ndarray:
        return union_masks(self.get_masks(*strategies).values(), self.row_count)

    def get_marginalized_block_mask(self) -> np.ndarray:
        """Whether each row's block has a marginalized cell."""
        return np.isin(self.blocks, self.blocks[self.get_row_mask(ImputationStrategy.MARGINALIZED)])

    def get_likelihood_mask(self, name: str) -> np.ndarray:
        """Whether the column's conditional is part of each row's likelihood."""
        return (
            self.codes[name] != ImputationStrategy.ANCESTRAL.value
        ) & self.table.get_representative_mask(name)


def union_masks(masks: Collection[np.ndarray], row_count: int) -> np.ndarray:
    return np.logical_or.reduce([np.zeros(row_count, bool), *masks])


def assign_gibbs_strategies(
    joint: JointModel,
    known_masks: Mapping[str, np.ndarray] | None = None,
    table: Table | None = None,
) -> StrategyMap:
    """Assign GIBBS to each missing cell that is neither ancestral nor in `known_masks`.

    The missing cells are those of `table`, by default the fitted one.
    """
    table = joint.table if table is None else table
    required_masks = {factor.name: table.get_censored_mask(factor.name) for factor in joint.factors}
    for name, mask in find_constrained_cells(table).items():
        if name in required_masks:
            required_masks[name] |= mask
    codes = {}
    for factor in reversed(joint.factors):
        name = factor.name
        unknown_mask = np.isnan(table.values[name]) & ~(known_masks or {}).get(name, np.False_)
        required_mask = expand_mask_to_clusters(
            table, required_masks[name], table.measurement_levels.get(name)
        )
        required_mask = required_mask & ~table.get_skipped_mask(name)  # no term reads those
        if factor.lags:
            visits = factor.lags.visits.rows[:, ::-1]
            required_mask[visits] = np.logical_or.accumulate(
                (required_mask | ~unknown_mask)[visits], axis=1
            )
        codes[name] = (
            np.where(required_mask, ImputationStrategy.GIBBS, ImputationStrategy.ANCESTRAL)
            * unknown_mask
        ).astype(np.int8)
        for parent in factor.parents & required_masks.keys():
            required_masks[parent] |= codes[name] != ImputationStrategy.ANCESTRAL
    limits = {
        name: _transform_limits(joint.by_name[name], table) for name in table.censoring_limits
    }
    return StrategyMap(dict(reversed(codes.items())), table, np.arange(len(table)), limits)


def _transform_limits(factor: Factor, table: Table) -> np.ndarray:
    limits = np.sort(
        factor.transform_response(np.array(compute_cell_limits(factor.response, table))),
        axis=0,
    )
    lowest, highest = factor.response.limits
    return np.array([np.fmax(limits[0], lowest), np.fmin(limits[1], highest)])
