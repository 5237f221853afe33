"""The subgroups that `by` defines, in each completed data set."""

import math
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.column_roles import has_continuous_imputations
from bayesimp.data.frames import get_column_levels, get_frame_column
from bayesimp.data.table import Table
from bayesimp.errors import DataError, ModelError
from bayesimp.factors.rows import Columns
from bayesimp.formula.rule_evaluation import get_recorded_table
from bayesimp.posterior import PosteriorDraws
from bayesimp.spec.value_types import to_string_list

MAX_VALUES = 200
MAX_STRATA = 1_000


class Strata:
    """Every combination of the observed values of the columns `by`. With no column, one stratum.

    `rows` are those that can be averaged. A column that is not imputed must be observed in them.
    """

    def __init__(self, draws: PosteriorDraws, by: Any, rows: np.ndarray) -> None:
        table = draws.table
        self._names = to_string_list("by", by)
        if len(set(self._names)) < len(self._names):
            raise ModelError(f"by lists a column twice: {self._names}. List each once.")
        self._row_count = len(table)
        self._imputed_values: dict[str, np.ndarray] = {}
        self._fixed_codes: dict[str, np.ndarray] = {}
        self._levels = []
        for name in self._names:
            is_imputed = name in draws.joint.by_name and np.isnan(table.values[name]).any()
            if is_imputed or name in table.rules:
                self._imputed_values[name], labels = _list_imputed_levels(draws, name)
            else:
                self._fixed_codes[name], labels = _encode_fixed_column(table, name, rows)
            if len(labels) > MAX_VALUES:
                raise ModelError(
                    f"In by: {name!r} has {len(labels):,} values, and the limit is {MAX_VALUES}. "
                    "Group them in a column of the data, or select a subgroup with where."
                )
            self._levels.append(labels)
        self.count = math.prod(map(len, self._levels))
        if self.count > MAX_STRATA:
            raise ModelError(
                f"by gives {self.count:,} combinations, and the limit is {MAX_STRATA:,}. List "
                "fewer columns."
            )

    @property
    def reads_imputations(self) -> bool:
        return bool(self._imputed_values)

    def compute_codes(self, completed: Columns) -> np.ndarray:
        """Each row's stratum, shaped (rows,) or (draws, rows).

        It is -1 where a number was imputed that is never observed.
        """
        codes = np.zeros(self._row_count, np.intp)
        for name, labels in zip(self._names, self._levels, strict=True):
            if name in self._fixed_codes:
                level_codes = self._fixed_codes[name]
            else:
                values = self._imputed_values[name]
                nearest = np.searchsorted((values[1:] + values[:-1]) / 2, completed[name])
                is_observed = np.isclose(values[nearest], completed[name], rtol=1e-12, atol=0)
                level_codes = np.where(is_observed, nearest, -1)
            is_valid = (codes >= 0) & (level_codes >= 0)
            codes = np.where(is_valid, codes * len(labels) + level_codes, -1)
        return codes

    def select_occupied(self, is_occupied: np.ndarray) -> np.ndarray:
        """The strata with rows, given whether each has any in each draw: (strata, draws)."""
        is_unstable = is_occupied.any(axis=1) & ~is_occupied.all(axis=1)
        if is_unstable.any():
            (labels,) = self._build_index()[[is_unstable.argmax()]]
            pairs = zip(self._names, labels, strict=True)
            description = " and ".join(f"{name} is {label}" for name, label in pairs)
            raise ModelError(
                f"In some completed data sets there is no row in which {description}. Merge "
                "levels, list fewer columns in by, or exclude that subgroup with where."
            )
        return np.flatnonzero(is_occupied.all(axis=1))

    def prefix_index(self, strata: np.ndarray, inner: pd.Index | None) -> pd.Index:
        """The labels of `strata`, each followed by every entry of `inner`."""
        if not self._names:
            return pd.Index(["mean"]) if inner is None else inner
        repeats = 1 if inner is None else len(inner)
        indexes = [self._build_index()[strata].repeat(repeats)]
        if inner is not None:
            indexes.append(inner[np.tile(np.arange(repeats), len(strata))])
        levels = [index.get_level_values(k) for index in indexes for k in range(index.nlevels)]
        return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)

    def _build_index(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_product(self._levels, names=self._names)


def _list_imputed_levels(draws: PosteriorDraws, name: str) -> tuple[np.ndarray, list[Any]]:
    """The observed values as the table encodes them, and their labels."""
    table = get_recorded_table(draws.table)
    if has_continuous_imputations(draws.imputation_draws.joint, name):
        raise ModelError(
            f"In by: the missing values of {name!r} are imputed as continuous numbers, which have "
            f"no levels. Select a range with where, or make {name!r} categorical."
        )
    values = np.unique(table.get_observed_values(name))
    if table.columns[name].levels:
        labels = get_column_levels(table, name)
        return values, [labels[int(code)] for code in values]
    return values, [int(value) if value.is_integer() else value for value in values.tolist()]


def _encode_fixed_column(table: Table, name: str, rows: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """Each row's level, which is -1 outside `rows`, and the levels' labels."""
    column = get_frame_column(table.frame, name)
    if name in table.values and table.get_frame_missing_mask(name).any():
        # A cluster-level value is known in all rows of its cluster, from any row that has it.
        column = column.groupby(table.values[name]).transform("first")
    try:
        row_codes, labels = pd.factorize(column.iloc[rows], sort=True)
    except TypeError:
        raise DataError(f"In by: the values of {name!r} must be text or numbers.") from None
    if (row_codes < 0).any():
        is_missing = np.isin(np.arange(len(table)), rows[row_codes < 0])
        raise DataError(
            f"In by: {name!r} is missing in {table.format_rows(is_missing)}, and is not imputed. "
            "List it in auxiliary, or give those rows a level of their own."
        )
    codes = np.full(len(table), -1)
    codes[rows] = row_codes
    return codes, labels.tolist()
