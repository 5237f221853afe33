"""The values and the constraints that a table's rules give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesimp.data.rules import Rule, RuleStatus
from bayesimp.data.table import Table
from bayesimp.formula.equations import find_dependent_rows
from bayesimp.formula.expression import (
    ONE,
    ZERO,
    Expr,
    apply_operation,
    evaluate_expr,
    make_column,
    make_constant,
    substitute_exprs,
)

type Columns = Mapping[str, np.ndarray]

# The log density of a row that violates a constraint. It is finite, so that sums stay defined.
VIOLATION_LOGP = -1e4


class Constraint(NamedTuple):
    """`test` must be 1 in the mask `rows`. `expr` is `test` there, and 1 in every other row."""

    rule: Rule
    rows: np.ndarray
    test: Expr
    expr: Expr

    def compute_logp(self, evaluate_term: Callable[[Expr], Any]) -> Any:
        """Each row's term of the joint density."""
        return VIOLATION_LOGP * (1 - evaluate_term(self.expr))


class Equation(NamedTuple):
    """In the mask `rows`, the cells in `part_masks` must give the rule's recorded value."""

    rule: Rule
    rows: np.ndarray
    part_masks: dict[str, np.ndarray]

    @property
    def formula(self) -> Expr:
        assert self.rule.formula is not None
        return self.rule.formula


def negate_condition(condition: Expr) -> Expr:
    return apply_operation("select", condition, ZERO, ONE)


def make_status_indicator(status_column: str, *statuses: RuleStatus) -> Expr:
    return Expr("among", (make_column(status_column),), tuple(map(float, statuses)))


def build_test(rule: Rule, status: RuleStatus) -> Expr:
    """The expression that must be 1 in the rows with `status`."""
    if rule.condition is None:
        assert rule.formula is not None
        return _build_distance_test(rule.formula, make_column(rule.recorded_column), rule.tolerance)
    if status == RuleStatus.MUST_APPLY:
        return rule.condition
    if status == RuleStatus.MUST_SKIP:
        return negate_condition(rule.condition)
    return _build_distance_test(rule.value, make_constant(rule.otherwise), rule.tolerance)


def _build_distance_test(value: Expr, target: Expr, tolerance: float) -> Expr:
    negated = apply_operation("multiply", make_constant(-1), target)
    distance = apply_operation("abs", apply_operation("add", value, negated))
    return apply_operation("less_equal", distance, make_constant(tolerance))


def list_constraints(table: Table) -> list[Constraint]:
    """What observed follow-ups and classes demand of missing cells."""
    constraints = []
    for rule in table.rules.values():
        for status in (
            RuleStatus.MUST_APPLY,
            RuleStatus.MUST_SKIP,
            RuleStatus.EQUALS_OTHERWISE,
            RuleStatus.RESTRICTS,
        ):
            rows = table.values[rule.status_column] == status
            if rows.any():
                test = build_test(rule, status)
                indicator = make_status_indicator(rule.status_column, status)
                expr = apply_operation("select", indicator, test, ONE)
                constraints.append(Constraint(rule, rows, test, expr))
    return constraints


def find_missing_inputs(expr: Expr, values: Columns, rows: np.ndarray) -> dict[str, np.ndarray]:
    """By column, the missing cells in the mask `rows` on which `expr` may depend."""
    masks = {
        name: rows & np.isnan(values[name]) & find_dependent_rows(expr, name, values)
        for name in sorted(expr.columns)
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def list_equations(table: Table) -> list[Equation]:
    """What recorded totals demand of missing cells."""
    equations = []
    for rule in table.rules.values():
        rows = table.values[rule.status_column] == RuleStatus.EQUATION
        if rule.formula is not None and rows.any():
            part_masks = find_missing_inputs(rule.formula, table.values, rows)
            equations.append(Equation(rule, rows, part_masks))
    return equations


def find_constrained_cells(table: Table) -> dict[str, np.ndarray]:
    """By column, the missing cells that a constraint or an equation reads."""
    masks: dict[str, np.ndarray] = {}
    groups = [find_missing_inputs(c.test, table.values, c.rows) for c in list_constraints(table)]
    for group in (*groups, *(equation.part_masks for equation in list_equations(table))):
        for name, mask in group.items():
            cells = table.get_representative_rows(name)
            masks[name] = masks.get(name, np.False_) | np.isin(cells, cells[mask])
    return masks


def get_recorded_table(table: Table) -> Table:
    """The table as the analyst reads it, with `otherwise` where a follow-up does not apply."""
    if not table.rules:
        return table
    values = dict(table.values)
    for rule in _iter_follow_ups(table):
        statuses = table.values[rule.status_column]
        has_otherwise = table.get_skipped_mask(rule.name)
        has_otherwise = has_otherwise | (statuses == RuleStatus.EQUALS_OTHERWISE)
        values[rule.name] = np.where(has_otherwise, rule.otherwise, values[rule.name])
    return replace(table, values=values, rules={})


def _iter_follow_ups(table: Table) -> Iterator[Rule]:
    return (rule for rule in table.rules.values() if rule.condition is not None)


def expand_rules(expr: Expr, rules: Mapping[str, Rule]) -> Expr:
    """`expr` with the `value` of each rule in place of its column."""
    replacements = {make_column(name): rules[name].value for name in expr.columns & rules.keys()}
    return substitute_exprs(expr, replacements)


def update_derived_columns(table: Table, columns: Columns) -> dict[str, np.ndarray]:
    """The completed `columns`, with each incomplete derived column computed from its parts."""
    updated = dict(columns)
    cache: dict[Expr, np.ndarray] = {}
    for name, rule in table.rules.items():
        if rule.condition is None and (is_missing := np.isnan(table.values[name])).any():
            computed = evaluate_expr(rule.value, columns, cache)
            if rule.is_inferred and rule.tolerance >= 0.5:  # the data hold it as whole numbers
                computed = np.round(computed)
            updated[name] = np.where(is_missing, computed, table.values[name])
    return updated


def apply_skip_patterns(table: Table, columns: Columns) -> dict[str, np.ndarray]:
    """The completed `columns`, with `otherwise` for each potential value that does not apply."""
    updated = dict(columns)
    cache: dict[Expr, np.ndarray] = {}
    for rule in _iter_follow_ups(table):
        assert rule.condition is not None
        if np.isnan(table.values[rule.name]).any():
            is_answer = evaluate_expr(rule.condition, columns, cache) == 1
            is_answer = is_answer & (
                table.values[rule.status_column] != RuleStatus.EQUALS_OTHERWISE
            )
            updated[rule.name] = np.where(is_answer, columns[rule.name], rule.otherwise)
    return updated
