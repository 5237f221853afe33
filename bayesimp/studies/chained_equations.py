"""The loop of chained equations, for any model of one column given the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.simple_imputers import (
    build_predictor_matrix,
    get_incomplete_columns,
    impute_hot_deck,
)


@dataclass(frozen=True)
class ImputationStep:
    """The data for imputing one column.

    Attributes:
        x: a constant, and then the predictors as standard scores or level indicators.
        y: the column, with its current imputations. It has at least two distinct observed values.
        missing_mask: the rows to impute.
        other_missing_masks: the missing masks of the other incomplete columns.
        is_discrete: whether only observed values may be imputed.
        is_nominal: whether `y` holds the indices of unordered levels.
    """

    x: np.ndarray
    y: np.ndarray
    missing_mask: np.ndarray
    other_missing_masks: list[np.ndarray]
    is_discrete: bool
    is_nominal: bool

    @property
    def observed_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.missing_mask)

    @property
    def missing_rows(self) -> np.ndarray:
        return np.flatnonzero(self.missing_mask)

    def add_response_indicators(self) -> ImputationStep:
        """A copy with the other columns' missing masks among the predictors."""
        return replace(self, x=np.column_stack([self.x, *self.other_missing_masks]))


# Returns one value for each missing row.
type ColumnImputer = Callable[[ImputationStep, np.random.Generator], np.ndarray]


def get_modelled_columns(analysis: BaselineAnalysis) -> list[str]:
    """The incomplete columns that vary. The initial hot deck is exact for a constant column."""
    table = analysis.table
    return [
        name for name in get_incomplete_columns(table) if np.ptp(table.get_observed_values(name))
    ]


def build_step(
    analysis: BaselineAnalysis, imputed: ColumnValues, target: str, predictors: Iterable[str]
) -> ImputationStep:
    """The step that imputes `target` from the other columns in `predictors`."""
    table = analysis.table
    return ImputationStep(
        x=build_predictor_matrix(table, {name: imputed[name] for name in predictors}, target),
        y=imputed[target],
        missing_mask=table.get_frame_missing_mask(target),
        other_missing_masks=[
            table.get_frame_missing_mask(name)
            for name in get_incomplete_columns(table)
            if name != target
        ],
        is_discrete=target in analysis.discrete_columns,
        is_nominal=table.columns[target].kind == "nominal",
    )


def impute_by_column(
    analysis: BaselineAnalysis,
    rng: np.random.Generator,
    iterations: int,
    impute_column: ColumnImputer,
) -> ColumnValues:
    """Start from a random hot deck, and apply `impute_column` to each column `iterations` times.

    A single incomplete column has fixed predictors, so it is imputed once.
    """
    imputed = impute_hot_deck(analysis, rng)
    names = get_modelled_columns(analysis)
    for name in names * (iterations if len(names) > 1 else 1):
        step = build_step(analysis, imputed, name, analysis.table.columns)
        imputed[name][step.missing_mask] = impute_column(step, rng)
    return imputed


def draw_classes(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index of the last axis of `probabilities`, which need not be normalized."""
    cumulative = probabilities.cumsum(axis=-1)
    thresholds = rng.random(cumulative.shape[:-1]) * cumulative[..., -1]
    return (cumulative[..., :-1] <= thresholds[..., None]).sum(axis=-1)
