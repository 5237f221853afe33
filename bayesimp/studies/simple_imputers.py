"""Simple imputation methods. Each returns one completed copy of a table's values."""

from collections.abc import Sequence

import numpy as np

from bayesimp.data.table import Table
from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.donor_matching import build_matching_matrix, draw_donors, encode_coordinates


def get_incomplete_columns(table: Table) -> list[str]:
    return [name for name in table.columns if table.get_frame_missing_mask(name).any()]


def build_predictor_matrix(table: Table, values: ColumnValues, target: str) -> np.ndarray:
    """A constant, and then every column of `values` but `target`, as numbers of a similar size."""
    parts = [
        encode_coordinates(column, values[name])
        for name, column in table.columns.items()
        if name != target and name in values
    ]
    return np.hstack([np.ones((len(table), 1)), *parts])


def impute_mean_or_mode(analysis: BaselineAnalysis, rng: np.random.Generator) -> ColumnValues:
    table = analysis.table
    imputed = dict(analysis.table.values)
    for name in get_incomplete_columns(table):
        observed, counts = np.unique(table.get_observed_values(name), return_counts=True)
        fill_value = (
            observed[counts.argmax()]
            if name in analysis.discrete_columns
            else observed @ counts / sum(counts)
        )
        imputed[name] = np.where(table.get_frame_missing_mask(name), fill_value, imputed[name])
    return imputed


def impute_hot_deck(
    analysis: BaselineAnalysis,
    rng: np.random.Generator,
    match: Sequence[str] = (),
    neighbours: int = 1,
    resampled: bool = False,
) -> ColumnValues:
    """Resampling the donors first is the approximate Bayesian bootstrap."""
    table = analysis.table
    imputed = dict(analysis.table.values)
    points = build_matching_matrix(table, match)
    for name in get_incomplete_columns(table):
        missing_mask = table.get_frame_missing_mask(name)
        donors = np.flatnonzero(~missing_mask)
        donors = rng.choice(donors, len(donors)) if resampled else donors
        selected_donors = donors[draw_donors(points[missing_mask], points[donors], neighbours, rng)]
        imputed[name] = imputed[name].copy()
        imputed[name][missing_mask] = imputed[name][selected_donors]
    return imputed
