"""Rounding of imputed cells to the values that their columns can take."""

from collections.abc import Mapping

import numpy as np

from bayesimp.data.table import Table
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import Columns
from bayesimp.formula.rule_evaluation import find_constrained_cells
from bayesimp.planning.rules.feasibility import repair_rounding


def round_imputations(
    joint: JointModel, table: Table, columns: Columns, masks: Mapping[str, np.ndarray]
) -> None:
    """Round the cells of `columns` in `masks` in place, within their limits and rules."""
    responses = joint.plan.responses
    constrained_names = find_constrained_cells(table).keys()
    unrounded = {}
    for name, mask in masks.items():
        if possible_values := responses[name].possible_values:
            if name in constrained_names:
                unrounded[name] = columns[name].copy()
            limits = None
            if name in table.censoring_limits:
                lower, upper = table.censoring_limits[name]
                limits = lower[mask], upper[mask]
            columns[name][..., mask] = possible_values.find_nearest(
                columns[name][..., mask], limits
            )
    if unrounded:
        repair_rounding(table, columns, unrounded, responses)
