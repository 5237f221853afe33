"""The rows that `where` selects in each draw, as weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.imputations import (
    get_fitted_row_mask,
    get_incomplete_table,
    iter_batch_frames,
)
from bayesimp.analysis.secondary.derived_columns import Derivation
from bayesimp.data.table import Table
from bayesimp.data.value_encoding import encode_value
from bayesimp.errors import ModelError
from bayesimp.factors.rows import Columns
from bayesimp.formula.rule_evaluation import get_recorded_table
from bayesimp.formula.where_clauses import build_where_mask
from bayesimp.posterior import PosteriorDraws


class Subgroup:
    """`rows` indexes those of the `candidates` that can belong to it in some draw.

    `derivation` is set if membership has to be computed from each completed frame.
    """

    def __init__(
        self, draws: PosteriorDraws, where: Any, candidates: np.ndarray | None = None
    ) -> None:
        self.draws = draws
        table = draws.table
        self.required_codes, where = _split_imputed_columns(table, where)
        self.derivation: Derivation | None = None
        if where is not None and not isinstance(where, Mapping):
            full_table = get_incomplete_table(draws)
            batch = np.zeros(1, int)
            (first,) = iter_batch_frames(
                draws, full_table, draws.complete_columns(batch), 1, draws.create_rng("donors")
            )
            derivation = Derivation(full_table, first, None, where)
            if any(
                full_table.get_frame_missing_mask(name).any()
                for name in derivation.subgroup_columns & full_table.values.keys()
            ):
                self.derivation = derivation
                where = None
            else:
                where = derivation.compute_subgroup_mask(first)[get_fitted_row_mask(table)]
        candidates = np.ones(len(table), bool) if candidates is None else candidates
        self._mask = build_where_mask(table, where, candidates)
        self.rows = np.flatnonzero(self._mask)

    def restrict_weights(
        self, weights: np.ndarray, batch: np.ndarray, completed: Columns
    ) -> np.ndarray:
        """`weights`, shaped (draws, rows), with 0 for the rows outside the subgroup."""
        weights = weights * self._mask
        for name, codes in self.required_codes.items():
            weights = weights * np.isin(completed[name], codes)
        if derivation := self.derivation:
            draws = self.draws
            rng = self.draws.create_rng("donors", batch)
            frames = iter_batch_frames(draws, derivation.table, completed, len(batch), rng)
            masks = np.array([derivation.compute_subgroup_mask(frame) for frame in frames])
            weights = weights * masks[:, get_fitted_row_mask(draws.table)]
        if not weights.any(axis=1).all():
            raise ModelError("where picks no row in some completed data sets. Widen it.")
        return weights


def _split_imputed_columns(table: Table, where: Any) -> tuple[dict[str, list[float]], Any]:
    """The required codes of columns that have imputed cells, and the rest of `where`."""
    if not isinstance(where, Mapping):
        return {}, where
    codes = {
        name: [
            encode_value(get_recorded_table(table), name, value, observed=True)
            for value in (values if pd.api.types.is_list_like(values) else [values])
        ]
        for name, values in where.items()
        if name in table.values
        and (np.isnan(table.values[name]) | table.get_frame_missing_mask(name)).any()
    }
    return codes, {name: values for name, values in where.items() if name not in codes}
