"""Posterior draws of the parameters, the random effects and the missing values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesimp.data.table import Table
from bayesimp.factors.centering import compute_centering_offsets, get_centering_columns
from bayesimp.factors.factor import JointModel
from bayesimp.formula.rule_evaluation import apply_skip_patterns, update_derived_columns
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.rounding import round_imputations
from bayesimp.inference.run_state import RunState
from bayesimp.inference.strategies import (
    ImputationStrategy,
    StrategyMap,
    assign_gibbs_strategies,
)
from bayesimp.inference.update_blocks import expand_mask_to_clusters, get_block_level
from bayesimp.numerics.threads import map_in_threads
from bayesimp.planning.initial_imputations import draw_initial_imputations

# Completed data sets are built in batches of about this many rows.
BATCH_ROWS = 250_000


@dataclass(frozen=True, eq=False)
class ImputedCells:
    """Draws of some of a column's missing cells, encoded as in `Table.values`.

    `rows` ascends, and has the first row for a cell that a cluster shares. `values` is shaped
    (chains, stored draws, cells).
    """

    rows: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorDraws:
    """The posterior, in terms of the model alone.

    Every `stride`th draw is a *stored* draw, which has random effects and imputed cells too. A
    *batch* is an array of indices of stored draws, counted chain after chain.

    Attributes
    ----------
    parameters
        Shaped (chains, draws, parameters), in the order of `Plan.parameter_names` and in the
        data's units.
    random_effects
        Shaped (chains, stored draws, effects), in the order of the joint model's state.
    reliabilities
        For each random effect, the proportion of a change in its cluster's mean that it absorbs.
    cells
        By column. Any other missing cell is drawn on demand from its exact conditional.
    collapsed_cells
        If not empty, fixed draws of all those other cells, on which further draws depend.
    sampled_draws
        If the plan has imputation models, the draws of its `imputation_plan`, which hold the cells.
        The analysis models' parameters and effects were drawn given each completed data set.
    statistics, gibbs_cell_count
        Diagnostics of the run, on which no estimate depends: each transition's statistics, and the
        number of `cells` that Gibbs sweeps updated.
    run_state
        What the chains need to continue. No estimate depends on it either.
    """

    joint: JointModel
    parameters: np.ndarray
    random_effects: np.ndarray
    seed: int
    reliabilities: np.ndarray = field(default_factory=lambda: np.zeros(0))
    cells: Mapping[str, ImputedCells] = field(default_factory=dict)
    collapsed_cells: Mapping[str, ImputedCells] = field(default_factory=dict)
    sampled_draws: PosteriorDraws | None = None
    stride: int = 1
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    gibbs_cell_count: int = 0
    run_state: RunState | None = None

    @property
    def table(self) -> Table:
        return self.joint.table

    @property
    def imputation_draws(self) -> PosteriorDraws:
        """The draws of the joint model from which missing values are drawn."""
        return self.sampled_draws or self

    def get_unreported_parameters(self) -> dict[str, np.ndarray]:
        """By name, the draws of each parameter that is not a row of the summary."""
        plan = self.joint.plan
        parameters = dict(
            zip(plan.parameter_names, np.moveaxis(self.reported_parameters, -1, 0), strict=True)
        )
        sampled = self.imputation_draws
        for conditional in plan.imputation_models:
            span = sampled.joint.by_name[conditional.column].span
            for index, parameter in enumerate(conditional.parameters, start=span.start):
                # With several outcomes, the analysis model's names have the same prefix.
                suffix = " (imputation)" if parameter.name in parameters else ""
                parameters[parameter.name + suffix] = sampled.reported_parameters[..., index]
        reported_names = set(plan.reported_names)
        return {name: draws for name, draws in parameters.items() if name not in reported_names}

    @cached_property
    def reported_parameters(self) -> np.ndarray:
        """`parameters` with each covariance as the SDs and correlations that the names describe."""
        return self.joint.to_reported(self.parameters)

    @cached_property
    def unconstrained_parameters(self) -> np.ndarray:
        """The inverse of `JointModel.constrain_parameters`, with 0 for a fixed parameter."""
        unconstrained = np.empty_like(self.parameters)
        for factor in self.joint.factors:
            values = self.parameters[..., factor.span] @ np.linalg.inv(factor.to_parameters).T
            unconstrained[..., factor.span] = factor.transform.unconstrain_values(values)
        return unconstrained

    @cached_property
    def strategies(self) -> StrategyMap:
        """`LATENT` for each of `cells`, and for any other missing cell how it is drawn."""
        if self.sampled_draws is not None:
            return self.sampled_draws.strategies
        table = self.table
        strategies = assign_gibbs_strategies(self.joint)
        blocks = np.arange(len(table))
        codes = {}
        for name, initial_codes in strategies.codes.items():
            is_stored = self._get_cell_mask(name, self.cells.get(name))
            is_enumerated = (initial_codes == ImputationStrategy.GIBBS) & ~is_stored
            codes[name] = initial_codes.copy()
            codes[name][is_stored] = ImputationStrategy.LATENT
            codes[name][is_enumerated] = ImputationStrategy.MARGINALIZED
            if group := get_block_level(table, name):
                clusters = table.groups[group]
                rows = expand_mask_to_clusters(table, is_enumerated, group)
                blocks[rows] = clusters.first[clusters.codes[rows]]
        return replace(strategies, codes=codes, blocks=blocks)

    def count_cells_by_strategy(self) -> dict[ImputationStrategy, int]:
        """The number of cells that the run treated in each way."""
        recorded = {recording.mean_column for recording in self.table.recordings}
        counts = {
            strategy: sum(
                int((mask & ~self.table.get_skipped_mask(name)).sum())
                for name, mask in self.strategies.get_representative_masks(strategy).items()
                if name not in recorded
            )
            for strategy in ImputationStrategy
        }
        counts[ImputationStrategy.GIBBS] = self.gibbs_cell_count
        counts[ImputationStrategy.LATENT] -= self.gibbs_cell_count
        return counts

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of stored draws in each."""
        chain_count, draw_count, _ = self.parameters.shape
        return chain_count, -(-draw_count // self.stride)

    def create_rng(self, purpose: str, batch: np.ndarray | None = None) -> np.random.Generator:
        """A generator that depends only on `seed`, `purpose` and the first index of `batch`."""
        first_index = 0 if batch is None else int(batch[0])
        return np.random.default_rng([self.seed, first_index, *purpose.encode()])

    def split_batches(self, indices: np.ndarray | None = None) -> list[np.ndarray]:
        """Batches of the stored draws at `indices`, by default all."""
        indices = np.arange(np.prod(self.shape)) if indices is None else indices
        batch_count = -(-len(indices) * len(self.table) // BATCH_ROWS)
        if batch_count > 1:
            batch_count += batch_count % 2
        return np.array_split(indices, min(batch_count, max(len(indices) // 4, 1)))

    def unravel_indices(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chain and the draw of each index."""
        chain, stored_draw = np.divmod(batch, self.shape[1])
        return chain, stored_draw * self.stride

    def get_state(self, batch: np.ndarray) -> np.ndarray:
        """The joint model's state at each index."""
        chain, draw = self.unravel_indices(batch)
        effects = self.random_effects[chain, draw // self.stride]
        return np.hstack([self.parameters[chain, draw], effects])

    def complete_columns(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """The completed columns. Those with missing values are shaped (batch, rows).

        Where a follow-up does not apply, it has its value for `otherwise`, or NaN.
        """
        return apply_skip_patterns(self.table, self.draw_model_columns(batch))

    def draw_model_columns(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """As `complete_columns`, with each follow-up's potential value, which has a density."""
        if self.sampled_draws is not None:
            return self.sampled_draws.draw_model_columns(batch)
        columns = self._fill_stored_cells(batch, self.strategies.codes)
        for name, cells in self.collapsed_cells.items():
            self._write_cells(columns[name], name, cells, batch)
        if not self.collapsed_cells:
            rng = self.create_rng("gaps", batch)  # the text is part of the seed
            self._imputation_sampler.draw_collapsed_cells(rng, self.get_state(batch), columns)
        round_imputations(self.joint, self.table, columns, self.strategies.missing_masks)
        return update_derived_columns(self.table, columns)

    def remove_centering(self, joint: JointModel) -> PosteriorDraws:
        """These draws of a partially centered version of `joint`, as draws of `joint` itself.

        An offset can depend on an enumerated cell. One exact draw of the cell then gives an exact
        draw of the effect, given which the cell is drawn again on demand.
        """
        if joint is self.joint:
            return self
        names = get_centering_columns(self.joint)
        enumerated_names = self.strategies.get_masks(ImputationStrategy.MARGINALIZED)

        def compute_offsets(batch: np.ndarray) -> np.ndarray:
            if names.isdisjoint(enumerated_names):
                columns = self._fill_stored_cells(batch, names)
            else:
                columns = self._fill_stored_cells(batch, self.strategies.codes)
                rng = self.create_rng("centering", batch)
                self._imputation_sampler.draw_collapsed_cells(rng, self.get_state(batch), columns)
            parameters = self.parameters[self.unravel_indices(batch)]
            return compute_centering_offsets(self.joint, parameters, columns)

        offsets = np.concatenate(map_in_threads(compute_offsets, self.split_batches()))
        effects = self.random_effects - offsets.reshape(self.random_effects.shape)
        return replace(self, joint=joint, random_effects=effects)

    @cached_property
    def _imputation_sampler(self) -> ImputationSampler:
        return ImputationSampler(self.joint, self.strategies)

    @cached_property
    def _initial_imputations(self) -> dict[str, np.ndarray]:
        return draw_initial_imputations(self.table, self.joint.plan.responses)

    def _get_cell_mask(self, name: str, cells: ImputedCells | None) -> np.ndarray:
        mask = np.zeros(len(self.table), bool)
        if cells is not None:
            mask[cells.rows] = True
        return mask[self.table.get_representative_rows(name)]

    def _write_cells(
        self, values: np.ndarray, name: str, cells: ImputedCells, batch: np.ndarray
    ) -> None:
        mask = self._get_cell_mask(name, cells)
        indices = cells.rows.searchsorted(self.table.get_representative_rows(name)[mask])
        values[:, mask] = cells.values[np.divmod(batch, self.shape[1])][:, indices]

    def _fill_stored_cells(
        self, batch: np.ndarray, names: Collection[str]
    ) -> dict[str, np.ndarray]:
        """The initial imputations, with an axis for `batch` and the stored cells in `names`."""
        columns = dict(self._initial_imputations)
        for name, codes in self.strategies.codes.items():
            if name not in names or not codes.any():
                continue
            columns[name] = np.tile(columns[name], (len(batch), 1))
            if name in self.cells:
                self._write_cells(columns[name], name, self.cells[name], batch)
        return columns
