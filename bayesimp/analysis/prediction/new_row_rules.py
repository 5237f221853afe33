"""The fit's skip patterns and derived columns, in new rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bayesimp.analysis.prediction.column_encoding import get_frame_names
from bayesimp.data.rules import RuleStatus
from bayesimp.data.table import Table
from bayesimp.errors import DataError
from bayesimp.factors.factor import JointModel
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.rule_evaluation import Columns, apply_skip_patterns, update_derived_columns
from bayesimp.planning.records import Response
from bayesimp.planning.rules.compilation import add_recorded_values
from bayesimp.planning.rules.feasibility import repair_rounding
from bayesimp.planning.rules.resolution import check_constrained_cells, resolve_rules


def find_revealing_columns(joint: JointModel, held_out: Collection[str]) -> set[str]:
    """The columns whose values would reveal those in `held_out` through a rule."""
    table = joint.table
    auxiliary = {c.column for c in joint.plan.conditionals if c.role == "auxiliary"}
    derived = joint.plan.derived_outcomes
    names = {p for name in derived if name in held_out for p in table.get_rule_inputs(name)}
    names &= auxiliary
    return names | {
        name for name in table.rules if table.get_rule_inputs(name) & {*names, *held_out}
    }


def apply_fitted_rules(joint: JointModel, table: Table, held_out: Collection[str]) -> Table:
    """Check the new rows against the rules, and add what those determine."""
    fitted = joint.table
    if not fitted.rules:
        return table
    for name, rule in fitted.rules.items():
        if rule.formula is not None:
            table = add_recorded_values(table, name, table.values[name])
    unread = {*held_out, *(fitted.columns.keys() - get_frame_names(table.frame))}
    try:
        resolved = resolve_rules(replace(table, rules=fitted.rules), fitted, unread)
    except DataError as error:
        for rule in (r for r in fitted.rules.values() if r.is_inferred):
            if rule.description in str(error):
                raise DataError(
                    f"{error} That rule was inferred from the fitted rows. If it is none, fit "
                    f"again with roles={{{rule.name!r}: 'variable'}}."
                ) from None
        raise
    table = replace(resolved, frame_missing_masks=table.frame_missing_masks)
    check_constrained_cells(table)
    # The analysis model predicts a derived outcome itself.
    outcomes = [name for name in joint.plan.derived_outcomes if name in held_out]
    return replace(
        table,
        values={**table.values, **dict.fromkeys(outcomes, np.full(len(table), np.nan))},
        rules={name: rule for name, rule in table.rules.items() if name not in outcomes},
    )


def assume_applicable(table: Table, name: str) -> Table:
    """`table` given that the column applies wherever it may."""
    rule = table.rules.get(name)
    if rule is None or rule.condition is None:
        return table
    is_undecided = np.isnan(evaluate_expr(rule.condition, table.values))
    statuses = np.where(is_undecided, RuleStatus.MUST_APPLY, table.values[rule.status_column])
    return table.add_derived_columns({rule.status_column: statuses})


def enforce_rules(
    table: Table, columns: Columns, unrounded: Columns, responses: Mapping[str, Response]
) -> dict[str, np.ndarray]:
    """The completed columns, from the model's `columns` that were rounded from `unrounded`."""
    repair_rounding(table, columns, unrounded, responses)
    return apply_skip_patterns(table, update_derived_columns(table, columns))
