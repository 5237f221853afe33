"""Every column of a frame as numbers or levels, or with the reason why it is neither."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesimp.data.column_kinds import infer_excluded_kind
from bayesimp.data.columns import encode_column, normalize_storage
from bayesimp.data.missing_codes import describe_undeclared_codes
from bayesimp.data.number_text import parse_number_text
from bayesimp.data.table import Table
from bayesimp.errors import DataError


@dataclass(frozen=True, eq=False)
class Variable:
    """`values` are as `Table.values` holds them, or None for an excluded column."""

    kind: str
    missing_mask: np.ndarray
    values: np.ndarray | None = None
    levels: tuple[str, ...] = ()
    note: str = ""

    def encode_numeric(self, max_indicator_count: int) -> list[np.ndarray]:
        """Numbers as they are, ordered levels as positions, and others as indicators.

        Only the `max_indicator_count` most frequent levels get an indicator.
        """
        assert self.values is not None
        if self.kind == "nominal":
            counts = np.bincount(self.values[~self.missing_mask].astype(int))
            frequent_levels = np.argsort(-counts, kind="stable")[
                : min(max_indicator_count, np.count_nonzero(counts))
            ]
            if np.count_nonzero(counts) > 2:
                return [
                    np.where(self.missing_mask, np.nan, self.values == level)
                    for level in frequent_levels
                ]
        return [self.values]


type Variables = Mapping[str, Variable]


def filter_usable(variables: Variables) -> dict[str, Variable]:
    return {name: variable for name, variable in variables.items() if variable.values is not None}


def build_variable(name: str, series: pd.Series, is_named: bool) -> Variable:
    """If `is_named`, the user chose the column, so it is never inferred to be an identifier."""
    series = normalize_storage(series)
    if isinstance(series.dtype, pd.StringDtype):
        series = parse_number_text(series.to_frame(name), [name])[name]
    is_missing = np.asarray(series.array.isna())
    if is_missing.all():
        return Variable("empty", is_missing)
    if series.dtype.kind in "mM" or isinstance(series.dtype, pd.PeriodDtype):
        return Variable("date", is_missing)
    if not is_named and (kind := infer_excluded_kind(name, series)):
        return Variable(kind, is_missing)
    try:
        column, values = encode_column(name, series, Table(series.to_frame(), {}, {}).format_rows)
    except DataError as error:
        return Variable("unreadable", is_missing, note=str(error))
    if np.ptp(values[~is_missing]) == 0:
        return Variable("constant", is_missing)
    return Variable(
        column.kind, is_missing, values, column.levels, describe_undeclared_codes(name, series)
    )


def build_table_variables(table: Table) -> dict[str, Variable]:
    """The frame's columns as a model reads them."""
    return {
        name: Variable(column.kind, np.isnan(table.values[name]), table.values[name], column.levels)
        for name, column in table.columns.items()
        if not column.derived
    }


def standardize_columns(scores: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """A column for each score, with mean 0 and variance 1 where observed, or else all 0."""
    matrix = np.zeros((len(rows), len(scores)), order="F")
    for index, score in enumerate(scores):
        values = score[rows]
        observed = values[~np.isnan(values)]
        has_variance = len(observed) and np.ptp(observed) > 0
        matrix[:, index] = (
            (values - observed.mean()) / observed.std() if has_variance else values * 0
        )
    return matrix


def subsample_rows(row_count: int, max_row_count: float) -> np.ndarray:
    """All rows or, if there are more than `max_row_count`, a fixed random sample."""
    if row_count <= max_row_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, int(max_row_count), replace=False))
