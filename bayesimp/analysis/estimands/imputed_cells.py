"""The posterior of each missing cell."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from bayesimp.analysis.estimands.marginals import get_level_labels, resolve_modelled_column
from bayesimp.analysis.imputations import (
    draw_source_rows,
    get_fitted_row_mask,
    get_incomplete_table,
)
from bayesimp.analysis.summaries import check_level, summarize_draws
from bayesimp.memory_check import require_memory
from bayesimp.numerics.threads import map_in_threads
from bayesimp.planning.unknown_causes import get_status_conditional
from bayesimp.posterior import PosteriorDraws

# Diagnostics hold several copies of their input, so they run on this many values at a time.
MAX_SUMMARY_CELLS = 2_000_000


def find_missing_rows(draws: PosteriorDraws) -> dict[str, np.ndarray]:
    """By modelled column, the positions of its missing cells in the data, if it has any."""
    table = get_incomplete_table(draws)
    rows = {
        column.name: np.flatnonzero(
            table.get_frame_missing_mask(column.name) & ~table.get_skipped_mask(column.name)
        )
        for column in draws.joint.plan.columns
        if not column.derived
    }
    return {name: each for name, each in rows.items() if len(each)}


def compute_imputed_cells(draws: PosteriorDraws, names: Collection[str]) -> dict[str, np.ndarray]:
    """The cells of `find_missing_rows`, shaped (chains, stored draws, cells). Levels are codes."""
    missing_rows = find_missing_rows(draws)
    is_fitted = get_fitted_row_mask(draws.table)

    def select_batch(batch: np.ndarray) -> list[np.ndarray]:
        columns = draws.complete_columns(batch)
        rng = draws.create_rng("donors", batch)
        source_rows = np.array([draw_source_rows(rng, is_fitted) for _ in batch])
        return [
            np.take_along_axis(np.atleast_2d(columns[name]), source_rows[:, missing_rows[name]], 1)
            for name in names
        ]

    parts = zip(*map_in_threads(select_batch, draws.split_batches()), strict=True)
    return {
        name: np.concatenate(batches).reshape(*draws.shape, -1)
        for name, batches in zip(names, parts, strict=True)
    }


def summarize_imputed_cells(draws: PosteriorDraws, column: str, level: float) -> pd.DataFrame:
    """The summary of each cell or, for a column with levels, each level's probability."""
    check_level(level)
    name = resolve_modelled_column(draws, column)
    rows = find_missing_rows(draws).get(name, np.zeros(0, int))
    index = get_incomplete_table(draws).frame.index[rows]
    value_count = len(rows) * int(np.prod(draws.shape))
    require_memory(2 * value_count, f"The draws of {len(rows):,} cells", "Use imputations().")
    cells = np.zeros((0, *draws.shape))
    if len(rows):
        cells = np.moveaxis(compute_imputed_cells(draws, [name])[name], -1, 0)
    if levels := get_level_labels(draws, name):
        if (status := get_status_conditional(draws.joint.plan)) and status.column == name:
            levels = {code: levels[code] for code in status.response.levels}  # never censored
        probabilities = np.column_stack([(cells == code).mean(axis=(1, 2)) for code in levels])
        return pd.DataFrame(probabilities, index, pd.Index(list(levels.values()), name=name))
    if np.isnan(cells).any():
        return _summarize_applicable_cells(cells, level).set_axis(index)
    parts = np.array_split(cells, value_count // MAX_SUMMARY_CELLS + 1)
    tables = [summarize_draws(range(len(part)), part, level) for part in parts]
    return pd.concat(tables).set_axis(index)


def _summarize_applicable_cells(cells: np.ndarray, level: float) -> pd.DataFrame:
    """Each cell given that it applies, which it does in the draws that are not NaN."""
    frame = pd.DataFrame(cells.reshape(len(cells), -1).T)
    return pd.DataFrame(
        {
            "mean": frame.mean(),
            "sd": frame.std(),
            "lower": frame.quantile((1 - level) / 2),
            "upper": frame.quantile((1 + level) / 2),
            "applies": frame.notna().mean(),
        }
    )
