"""Columns that are exact linear functions of their predictors, such as a total or its last part."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bayesimp.data.table import Table
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.parser import build_main_effects_formula
from bayesimp.numerics.collinearity import find_collinear_sets
from bayesimp.planning.possible_values import find_lattice_step

# The residual SD in lattice steps, at which rounding restores the relation.
STEP_FRACTION = 1 / 8
# The limits of the residual SD, as fractions of the column's SD.
SD_FRACTION_RANGE = 0.002, 0.02
# The fraction where an observed value ties missing predictors together, so that they can move.
LOOSE_SD_FRACTION = 0.1


class ExactRelation(NamedTuple):
    """`residual_sd` replaces the SD of 0, at which the conditional would have no density."""

    predictors: tuple[str, ...]
    residual_sd: float


def find_exact_relation(
    name: str, predictors: Sequence[str], categorical: Collection[str], table: Table
) -> ExactRelation | None:
    """A relation that holds in every row where its columns are observed, or None."""
    y = table.values[name]
    design = build_design(build_main_effects_formula(name, predictors, categorical), table)
    terms = [evaluate_expr(feature.expr, table.values) for feature in design.features]
    matrix = np.column_stack([*terms, y])
    complete = matrix[~np.isnan(matrix).any(axis=1)]
    if len(complete) <= matrix.shape[1] + 2:
        return None
    for *others, last in find_collinear_sets(matrix, complete, True):
        if last == len(terms) and others:
            columns = frozenset().union(*(design.features[k].expr.columns for k in others))
            members = tuple(each for each in predictors if each in columns)
            return ExactRelation(members, _choose_residual_sd(name, members, table))
    return None


def _choose_residual_sd(name: str, predictors: Sequence[str], table: Table) -> float:
    observed = np.sort(table.get_observed_values(name))
    missing_counts = np.isnan([table.values[each] for each in predictors]).sum(axis=0)
    if (missing_counts[~np.isnan(table.values[name])] > 1).any():
        return float(LOOSE_SD_FRACTION * observed.std())
    step = find_lattice_step(np.unique(observed))
    return float(np.clip(STEP_FRACTION * step, *np.multiply(SD_FRACTION_RANGE, observed.std())))
