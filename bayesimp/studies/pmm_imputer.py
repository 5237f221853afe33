"""Chained equations with predictive mean matching, by statsmodels."""

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.imputation.mice import MICEData

from bayesimp.data.table import Table
from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.simple_imputers import build_predictor_matrix, get_incomplete_columns

_TIE_BREAK_JITTER = 1e-7


def impute_with_pmm(
    analysis: BaselineAnalysis, rng: np.random.Generator, iterations: int, neighbours: int
) -> ColumnValues:
    table = analysis.table
    chain = _PMMChain(table, rng)
    chain.k_pmm = min(neighbours, *(len(table.get_observed_values(name)) for name in table.columns))
    chain.update_all(iterations if len(get_incomplete_columns(table)) > 1 else 1)
    return chain.get_imputed_values()


class _PMMChain(MICEData):
    """Takes its regressors as matrices, since statsmodels would run column names as code."""

    def __init__(self, table: Table, rng: np.random.Generator) -> None:
        self._table = table
        self._names = {f"v{index}": name for index, name in enumerate(table.columns)}
        columns = {alias: table.values[name] for alias, name in self._names.items()}
        # Without a complete column, statsmodels drops the rows that are wholly missing.
        super().__init__(pd.DataFrame({**columns, "constant": 1.0}), rng=rng)

    def get_imputed_values(self) -> ColumnValues:
        return {name: self.data[alias].to_numpy() for alias, name in self._names.items()}

    def _build_regressors(self, alias: str) -> np.ndarray:
        """An orthogonal basis over the observed rows, with the constant first."""
        x = build_predictor_matrix(self._table, self.get_imputed_values(), self._names[alias])
        observed_rows = self.ix_obs[alias]
        centred = x - x[observed_rows].mean(axis=0)
        _, singular_values, axes = np.linalg.svd(
            centred[observed_rows] / np.sqrt(len(observed_rows)), full_matrices=False
        )
        components = np.flatnonzero(singular_values > 1e-8)[: max(len(observed_rows) - 2, 0)]
        return np.hstack([x[:, :1], centred @ axes[components].T / singular_values[components]])

    def get_fitting_data(self, vname: str) -> tuple[Any, ...]:
        observed_rows = self.ix_obs[vname]
        self._design = self._build_regressors(vname)
        return self.data[vname].to_numpy()[observed_rows], self._design[observed_rows], {}, {}

    def get_split_data(self, vname: str) -> tuple[Any, ...]:
        """Donors and recipients, just after `get_fitting_data`.

        statsmodels predicts both from one draw of the coefficients, which leaves too little
        variance between imputations, so the donors are resampled. It also gives all tied
        recipients the same few donors, so ties are broken at random.
        """
        observed_rows = self.ix_obs[vname]
        donor_rows = self.rng.choice(observed_rows, len(observed_rows))
        donors = self._design[donor_rows]
        recipients = self._design[self.ix_miss[vname]]
        for x in (donors, recipients):
            varying = x[:, 1:] if x.shape[1] > 1 else x
            varying += _TIE_BREAK_JITTER * self.rng.standard_normal(varying.shape)
        return self.data[vname].to_numpy()[donor_rows], donors, recipients, {}, {}
