"""A joint model of every column of a table, which imputes any new row by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.prediction.complete_column_models import DRAW_COUNT, fit_added_conditionals
from bayesimp.analysis.prediction.new_rows import find_out_of_support
from bayesimp.analysis.prediction.rowwise_random import compute_row_keys
from bayesimp.analysis.prediction.rowwise_sampler import ASSESSED_PASS_COUNTS, RowwiseSampler
from bayesimp.data.table import Column, Table
from bayesimp.errors import ConvergenceWarning
from bayesimp.factors.factor import JointModel
from bayesimp.formula.expression import evaluate_expr
from bayesimp.numerics.threads import limit_blas_threads, map_in_threads
from bayesimp.planning.records import Plan, Response
from bayesimp.spec.model import ModelOptions

# A point imputation summarizes this many chains, each after this many further passes.
POINT_CHAIN_COUNT = 32
POINT_ROUND_COUNT = 3
# Fewer chains would not show reliably whether a row has converged.
MIN_CHAIN_COUNT = 16
CHUNK_CELLS = 64_000  # rows times chains
MAX_REFERENCE_VALUES = 1_001


@dataclass(frozen=True, eq=False)
class TableImputer:
    """`plan` has a conditional for each of its columns, and `parameters` has draws for them.

    `reference_values` has sorted values that each column took in the fit, with both extremes.
    Matrices of values have a column for each of `plan.columns`, encoded as in `Table.values`.
    """

    plan: Plan
    parameters: np.ndarray
    reference_values: Mapping[str, np.ndarray]
    seed: int

    @classmethod
    def from_fit(
        cls, joint: JointModel, parameters: np.ndarray, options: ModelOptions, seed: int
    ) -> TableImputer:
        """Add conditionals for the complete columns. `parameters` is (chains, draws, size)."""
        rng = np.random.default_rng(seed)
        table = joint.table
        draw_count = parameters.shape[0] * parameters.shape[1]
        indices = select_spaced_draws(parameters.shape[:2], min(DRAW_COUNT, draw_count))
        draws = parameters.reshape(draw_count, -1)[np.resize(rng.permutation(indices), DRAW_COUNT)]
        plan = joint.plan
        if names := [name for name in table.columns if name not in joint.by_name]:
            with limit_blas_threads():
                added, added_draws = fit_added_conditionals(joint, names, names, rng, options)
            plan = replace(plan, conditionals=(*added, *plan.conditionals))
            draws = np.hstack([added_draws, draws])
        references = {name: _select_reference_values(table, name) for name in table.columns}
        return cls(plan, draws, references, seed)

    def impute_points(self, values: np.ndarray) -> np.ndarray:
        """`values` with a summary of its posterior in each missing cell."""
        return self._impute_rows(values, None)[0]

    def draw_imputations(self, values: np.ndarray, count: int) -> np.ndarray:
        """`count` copies of `values`, each completed under its own draw of the parameters."""
        return self._impute_rows(values, count)

    def _impute_rows(self, values: np.ndarray, count: int | None) -> np.ndarray:
        completed = np.tile(values, (count or 1, 1, 1))
        missing_mask = np.isnan(values)
        rows = np.flatnonzero(missing_mask.any(axis=1))
        if not len(rows):
            return completed
        # A chunk of similar rows needs fewer kernels.
        rows = rows[np.lexsort(missing_mask[rows].T)]
        row_keys = None if count is None else compute_row_keys(values)
        chain_count = POINT_CHAIN_COUNT if count is None else max(count, MIN_CHAIN_COUNT)
        parameters = self.parameters[np.arange(chain_count) % len(self.parameters)]
        placeholders = {name: each[len(each) // 2] for name, each in self.reference_values.items()}

        def impute_chunk(chunk: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                joint = JointModel(self.plan, self._build_table(values[chunk]))
                keys = None if row_keys is None else row_keys[chunk]
                sampler = RowwiseSampler(joint, parameters, placeholders, self.seed, keys)
                masks = {
                    column.name: missing_mask[chunk, index]
                    for index, column in enumerate(self.plan.columns)
                }
                rounds = [
                    {name: columns[name][..., mask] for name, mask in masks.items()}
                    for columns in sampler.iter_draws(POINT_ROUND_COUNT if count is None else 1)
                ]
            for index, column in enumerate(self.plan.columns):
                if (mask := masks[column.name]).any():
                    response = self.plan.responses[column.name]
                    cells = np.concatenate([each[column.name] for each in rounds])
                    cells = cells[:count] if count else _summarize_cells(column, response, cells)
                    completed[:, chunk[mask], index] = _round_cells(response, cells)
            return chunk[sampler.unconverged_mask]

        chunks = np.array_split(rows, min(-(-len(rows) * chain_count // CHUNK_CELLS), len(rows)))
        unconverged_rows = np.concatenate(map_in_threads(impute_chunk, chunks))
        if len(unconverged_rows):
            warn_user(
                f"The imputations of {len(unconverged_rows):,} of the rows, the first at position "
                f"{unconverged_rows.min()}, had not converged after {ASSESSED_PASS_COUNTS[-1]} "
                "sweeps, since the other cells nearly determine a function of their missing "
                "values. They may be biased: drop a column that the others determine.",
                ConvergenceWarning,
            )
        return completed

    def _build_table(self, values: np.ndarray) -> Table:
        """A value to which the model gives no density informs the others as the nearest seen."""
        columns = {column.name: column for column in self.plan.columns}
        by_name = dict(zip(columns, values.T.copy(), strict=True))
        table = Table(pd.DataFrame(index=range(len(values))), columns, by_name)
        for name, response in self.plan.responses.items():
            cells = by_name[name]
            is_invalid = find_out_of_support(response, table)
            if not response.levels:
                transformed = evaluate_expr(response.expr, by_name)
                lower, upper = response.limits
                is_invalid |= (transformed < lower) | (transformed > upper)
            if columns[name].kind == "nominal":
                cells[is_invalid] = np.nan
                continue
            references = self.reference_values[name]
            midpoints = (references[1:] + references[:-1]) / 2
            cells[is_invalid] = references[midpoints.searchsorted(cells[is_invalid])]
        return table


def _select_reference_values(table: Table, name: str) -> np.ndarray:
    distinct = np.unique(table.get_observed_values(name))
    indices = np.linspace(0, len(distinct) - 1, min(len(distinct), MAX_REFERENCE_VALUES))
    return distinct[indices.round().astype(int)]


def _summarize_cells(column: Column, response: Response, draws: np.ndarray) -> np.ndarray:
    """The mode of unordered levels, the median of other levels, and otherwise the mean."""
    if not response.levels:
        return draws.mean(axis=0)
    if response.untruncated_family.is_ordinal or (
        column.kind == "numeric" and response.is_auto_selected
    ):
        return np.quantile(draws, 0.5, axis=0, method="lower")
    counts = [(draws == level).sum(axis=0) for level in response.levels]
    return np.take(response.levels, np.argmax(counts, axis=0))


def _round_cells(response: Response, cells: np.ndarray) -> np.ndarray:
    if response.possible_values:
        return response.possible_values.find_nearest(cells)
    is_count = response.untruncated_family.is_discrete and not response.levels
    return np.rint(cells) if is_count else cells
