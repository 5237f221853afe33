"""The expressions of the rules, built on the columns of a table."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import encode_column, format_level, normalize_storage
from bayesimp.data.frames import get_column_names, get_frame_column
from bayesimp.data.rules import Rule, RuleStatus, format_recorded_column, format_status_column
from bayesimp.data.table import Column, Table
from bayesimp.errors import DataError, FormulaError, ModelError, format_unknown_name_error
from bayesimp.formula.arithmetic import ExpressionBuilder, make_indicator
from bayesimp.formula.bands import build_band_expr, is_cut, parse_bands
from bayesimp.formula.conditions import parse_condition
from bayesimp.formula.expression import (
    ONE,
    ZERO,
    Expr,
    apply_operation,
    evaluate_expr,
    make_column,
    make_constant,
)
from bayesimp.formula.expression_analysis import is_step_function
from bayesimp.formula.function_calls import is_call, resolve_factor
from bayesimp.formula.rule_evaluation import expand_rules, make_status_indicator, negate_condition
from bayesimp.formula.syntax_tree import Node
from bayesimp.formula.where_clauses import describe_where
from bayesimp.planning.possible_values import find_lattice_step
from bayesimp.planning.rules.specification import RuleSpec
from bayesimp.spec.rules import Applicable

_CONNECTIVES = ("and", "or", "not")
# A recorded value that is not visibly rounded may still have been stored in single precision.
RELATIVE_TOLERANCE = 1e-6


def compile_rules(spec: RuleSpec, table: Table) -> Table:
    """`table` with the rules, each new level, and the recorded values of each derived column."""
    table = replace(table, frame=table.frame.copy(deep=False))
    for name in spec.inputs:
        if name in spec.derived:
            table = _add_derived_column(table, name, spec.derived[name])
        else:
            table = _add_follow_up(table, name, spec.applicable[name])
    rules = {n: replace(rule, is_inferred=n in spec.inferred) for n, rule in table.rules.items()}
    return replace(table, rules=rules)


def _add_follow_up(table: Table, name: str, applicable: Applicable) -> Table:
    when = applicable.when
    subject = f"applicable[{name!r}]"
    if isinstance(when, str):
        condition = _build_condition(parse_condition(when), subject, table)
    else:
        tests = [_match_values(column, values, subject, table) for column, values in when.items()]
        condition = reduce(_build_conjunction, (_expand_predicate(test, table) for test in tests))
    observed = table.get_observed_values(name)
    description = f"{name} applies{describe_where(when)}"
    if applicable.otherwise is None:
        otherwise = np.nan
        # Automatic conditionals read this constant, beside the filters, in the other rows.
        constant = np.quantile(observed, 0.5, method="lower")
        description += ", and is otherwise empty."
    else:
        table, otherwise = _encode_otherwise(table, name, applicable.otherwise)
        constant = otherwise
        description += f", and is otherwise {format_level(applicable.otherwise)}."
    value = apply_operation("select", condition, make_column(name), make_constant(constant))
    tolerance = min(find_lattice_step(np.unique(observed)), 1) / 2
    rule = Rule(name, description, value, condition, otherwise, tolerance=tolerance)
    return replace(table, rules={**table.rules, name: rule})


def _encode_otherwise(table: Table, name: str, value: Any) -> tuple[Table, float]:
    """A new level is the lowest of ordered categories, the last of others, and sorted in text."""
    column = table.columns[name]
    if not column.levels:
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise ModelError(
                f"{name!r} holds numbers, so otherwise cannot be {value!r}. Give a number, or omit "
                "otherwise to leave those cells empty."
            )
        return table, float(value)
    label = _format_label(value, column)
    if label in column.levels:
        return table, float(column.levels.index(label))
    series = normalize_storage(get_frame_column(table.frame, name))
    if isinstance(series.dtype, pd.CategoricalDtype):
        index = 0 if column.kind == "ordinal" else len(column.levels)
        categories = list(series.cat.categories)
        series = series.cat.set_categories([*categories[:index], value, *categories[index:]])
    else:
        index = bisect(column.levels, label)
        series = series if isinstance(series.dtype, pd.StringDtype) else series.astype(object)
    table.frame.isetitem(get_column_names(table.frame).index(name), series)
    levels = (*column.levels[:index], label, *column.levels[index:])
    codes = table.values[name]
    table = replace(
        table,
        columns={**table.columns, name: replace(column, levels=levels)},
        values={**table.values, name: codes + (codes >= index)},
    )
    return table, float(index)


def _format_label(value: Any, column: Column) -> str:
    label = format_level(value)
    is_boolean = {"False", "True"} <= set(column.levels)
    return {"0": "False", "1": "True"}.get(label, label) if is_boolean else label


def _match_values(name: str, expected: Any, subject: str, table: Table) -> Expr:
    values = list(expected) if pd.api.types.is_list_like(expected) else [expected]
    column = table.columns[name]
    if not values:
        raise ModelError(f"{subject} lists no value of {name!r}. List at least one.")
    if column.levels:
        codes = {label: float(code) for code, label in enumerate(column.levels)}
    else:
        distinct = np.unique(table.get_observed_values(name)).tolist()
        codes = {format_level(value): value for value in distinct}
        values = [int(value) if isinstance(value, bool) else value for value in values]
    labels = [_format_label(value, column) for value in values]
    for label in (label for label in labels if label not in codes):
        message = format_unknown_name_error(f"row in which {name} is", label, codes)
        raise DataError(f"In {subject}: {message} For a range, give when as text: 'age >= 18'.")
    selected = sorted({codes[label] for label in labels})
    if column.levels:
        return make_indicator(name, selected)
    tests = (apply_operation("equal", make_column(name), make_constant(v)) for v in selected)
    return reduce(_build_disjunction, tests)


def _build_conjunction(first: Expr, second: Expr) -> Expr:
    return apply_operation("select", first, second, ZERO)


def _build_disjunction(first: Expr, second: Expr) -> Expr:
    return apply_operation("select", first, ONE, second)


def _expand_predicate(predicate: Expr, table: Table) -> Expr:
    """A comparison with a follow-up is false where that is empty."""
    rules = (table.rules[name] for name in sorted(predicate.columns & table.rules.keys()))
    guards = [rule.condition for rule in rules if rule.condition and np.isnan(rule.otherwise)]
    return reduce(_build_conjunction, [*guards, expand_rules(predicate, table.rules)])


def _build_condition(node: Node, subject: str, table: Table) -> Expr:
    if node.kind in _CONNECTIVES:
        operands = [_build_condition(arg, subject, table) for arg in node.args]
        if node.kind == "not":
            return negate_condition(*operands)
        return reduce(_build_conjunction if node.kind == "and" else _build_disjunction, operands)
    if node.kind == "name":
        return _expand_predicate(_match_values(node.value, True, subject, table), table)
    if node.kind != "compare":
        raise FormulaError(
            f"In {subject}, {node.text} is not True or False in each row. Compare it with a value."
        )
    return _expand_predicate(_build_arithmetic(node, subject, table), table)


def _build_arithmetic(node: Node, subject: str, table: Table) -> Expr:
    def check_node(inner: Node) -> None:
        if inner.kind in _CONNECTIVES or is_call(inner, "cut", "C", "bs", "ns", "poly", "offset"):
            raise FormulaError(
                f"In {subject}, {inner.text} cannot be part of a number. Conditions and cut() can "
                "be derived columns of their own, and the other functions belong in a formula."
            )
        for arg in inner.args:
            check_node(arg)

    check_node(node)
    return ExpressionBuilder(subject, table).build_expr(resolve_factor(node, table.columns))


def _add_derived_column(table: Table, name: str, node: Node) -> Table:
    subject = f"derived[{name!r}]"
    for part in node.iterate_columns():
        if (rule := table.rules.get(part)) and rule.condition and np.isnan(rule.otherwise):
            raise ModelError(
                f"{subject} reads {part!r}, which is empty where it does not apply. Give "
                f"applicable[{part!r}] a value for otherwise, such as 0."
            )
    bands = parse_bands(node) if is_cut(node) else None
    column = Column(name, "ordinal", bands.labels) if bands else Column(name, "numeric")
    recorded = np.full(len(table), np.nan)
    names = get_column_names(table.frame)
    has_values = name in names and get_frame_column(table.frame, name).notna().any()
    if has_values:
        column, recorded = encode_column(
            name, get_frame_column(table.frame, name), table.format_rows
        )
    if bands:
        table, column, recorded = _align_levels(table, column, recorded, bands.labels)
        codes = [
            float(column.levels.index(label) if column.levels else label) for label in bands.labels
        ]
        source = expand_rules(_build_arithmetic(bands.source, subject, table), table.rules)
        formula = build_band_expr(source, bands, codes)
    elif node.kind in (*_CONNECTIVES, "compare"):
        formula = _build_condition(node, subject, table)
    else:
        formula = expand_rules(_build_arithmetic(node, subject, table), table.rules)
    is_flag = column.levels == ("False", "True") and is_step_function(formula)
    if column.levels and not (bands or is_flag):
        raise DataError(
            f"{subject} gives numbers, and the column {name!r} holds labels. Write it as "
            f"cut(x, [limit], labels={list(column.levels[:2])}), or drop the column from the data."
        )
    if not has_values:
        blank = pd.Categorical.from_codes([-1] * len(table), column.levels, ordered=True)
        key = table.frame.columns[names.index(name)] if name in names else name
        table.frame[key] = blank if column.levels else np.nan
    rule = Rule(
        name,
        f"{name} is computed as {node.text}.",
        _build_derived_value(name, formula, has_values),
        formula=formula,
        tolerance=_compute_tolerance(formula, recorded),
    )
    table = add_recorded_values(table, name, recorded)
    values = np.where(np.isnan(recorded), evaluate_expr(formula, table.values), recorded)
    return replace(
        table,
        columns={**table.columns, name: column},
        values={**table.values, name: values},
        frame_missing_masks={**table.frame_missing_masks, name: np.isnan(recorded)},
        measurement_levels={**table.measurement_levels, **_find_level(name, node, table)},
        rules={**table.rules, name: rule},
    )


def add_recorded_values(table: Table, name: str, recorded: np.ndarray) -> Table:
    """`table` with the columns through which a rule reads a derived column's recorded values."""
    return table.add_derived_columns(
        {
            format_status_column(name): np.where(np.isnan(recorded), 0.0, RuleStatus.RECORDED),
            format_recorded_column(name): np.nan_to_num(recorded),
        }
    )


def _find_level(name: str, node: Node, table: Table) -> Mapping[str, str]:
    """A derived column is measured at the finest level of its parts."""
    levels = {table.measurement_levels.get(part) for part in node.iterate_columns()}
    for level in sorted(filter(None, levels)):
        if all(table.is_nested_in(level, other) for other in levels):
            return {name: level}
    return {}


def _align_levels(
    table: Table, column: Column, recorded: np.ndarray, labels: tuple[str, ...]
) -> tuple[Table, Column, np.ndarray]:
    """Give a recorded class the bands as its levels, unless it has all of them as categories."""
    name = column.name
    if np.isnan(recorded).all():
        return table, column, recorded
    series = normalize_storage(get_frame_column(table.frame, name))
    cells = series.astype(object).map(format_level, na_action="ignore")
    if (is_unknown := (cells.notna() & ~cells.isin(labels)).to_numpy()).any():
        raise DataError(
            f"{name!r} is {cells[is_unknown].iloc[0]!r} in {table.format_rows(is_unknown)}, which "
            f"is none of the labels of its cut(): {', '.join(labels)}. Give those labels, or drop "
            "the column from the data."
        )
    if not column.levels and all(label.isdecimal() for label in labels):
        return table, column, recorded
    if isinstance(series.dtype, pd.CategoricalDtype) and set(labels) <= set(column.levels):
        return table, column, recorded
    categorical = pd.Categorical(cells, labels, ordered=True)
    table.frame.isetitem(get_column_names(table.frame).index(name), categorical)
    codes = np.where(categorical.codes < 0, np.nan, categorical.codes)
    return table, Column(name, "ordinal", labels), codes


def _build_derived_value(name: str, formula: Expr, has_values: bool) -> Expr:
    """A recorded value takes precedence, since it can differ from `formula` by rounding."""
    if not has_values:
        # The value of a rule must differ from every column.
        return Expr("multiply", (formula, ONE)) if formula.op == "column" else formula
    is_recorded = make_status_indicator(
        format_status_column(name), RuleStatus.RECORDED, RuleStatus.RESTRICTS, RuleStatus.EQUATION
    )
    return apply_operation(
        "select", is_recorded, make_column(format_recorded_column(name)), formula
    )


def _compute_tolerance(formula: Expr, recorded: np.ndarray) -> float:
    distinct = np.unique(recorded[~np.isnan(recorded)])
    precision = RELATIVE_TOLERANCE * float(np.abs(distinct).max(initial=1e-3))
    if is_step_function(formula) and not (distinct % 1).any():
        return precision
    return min(find_lattice_step(distinct), 1) / 2 + precision
