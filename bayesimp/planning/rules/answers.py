"""Whether a follow-up is answered, in the rows whose filter is missing.

Only a question that applies can have an answer, so a blank follow-up is evidence that it does not.
Ignoring that would count the rows that an answer reveals and not their counterparts, and so
overstate how often the question applies. A logistic model of an answer for each
condition removes that bias.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from bayesimp.data.rules import Rule
from bayesimp.data.table import Table
from bayesimp.families.parameters import Parameter
from bayesimp.families.priors import Prior
from bayesimp.formula.design import Design, build_design
from bayesimp.formula.expression import (
    ZERO,
    Expr,
    apply_operation,
    evaluate_expr,
    make_column,
    make_constant,
)
from bayesimp.formula.expression_analysis import implies_condition
from bayesimp.formula.parser import Formula, build_main_effects_formula
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.records import Conditional, Response

# The log odds of an answer where none is possible.
IMPOSSIBLE_LOG_ODDS = -200.0
INTERCEPT_PRIOR_SD = 2.5
SLOPE_PRIOR_SD = 1.0  # for one SD of a number, or for an indicator
MAX_SLOPE_COUNT = 10


def _format_answer_column(name: str) -> str:
    return f"answered({name})"


def format_undecided_column(name: str) -> str:
    return f"undecided({name})"


def add_answer_indicators(
    table: Table,
    recorded: Mapping[str, np.ndarray],
    fitted: Table | None,
    unread: Collection[str],
) -> Table:
    """`recorded` has the values before any was filled in. See `resolve_rules` for the others."""
    by_condition: dict[Expr, list[Rule]] = {}
    for rule in table.rules.values():
        if rule.condition is not None:
            by_condition.setdefault(rule.condition, []).append(rule)

    def list_follow_ups(condition: Expr) -> list[Rule]:
        stricter = (other for other in by_condition if implies_condition(other, condition))
        return [rule for other in stricter for rule in by_condition[other]]

    def find_answered_rows(condition: Expr) -> np.ndarray:
        masks = [
            ~np.isnan(recorded[rule.name])
            & ((recorded[rule.name] != rule.otherwise) | (rule.otherwise_meaning == "answer"))
            for rule in list_follow_ups(condition)
        ]
        return np.any(masks, axis=0)

    columns = {}
    for condition, rules in by_condition.items():
        name = rules[0].name
        rows = np.isnan(evaluate_expr(condition, recorded))
        # Where a weaker condition has no answer, its indicator accounts for this blank too.
        for weaker in by_condition:
            if implies_condition(condition, weaker) and not implies_condition(weaker, condition):
                rows &= (evaluate_expr(weaker, recorded) == 1) | find_answered_rows(weaker)
        is_answered = rows & find_answered_rows(condition)
        if fitted is None:
            # Where skipped cells are marked as such, a blank is evidence of nothing.
            is_marked = any(
                (rows & (recorded[rule.name] == rule.otherwise)).any()
                for rule in rules
                if rule.otherwise_meaning != "answer"
            )
            is_open = rows & ~is_answered & np.isnan(evaluate_expr(condition, table.values))
            is_required = is_answered.any() and is_open.any() and not is_marked
        else:
            is_required = _format_answer_column(name) in fitted.columns
            rows &= not any(rule.name in unread for rule in list_follow_ups(condition))
        if is_required:
            columns[format_undecided_column(name)] = rows.astype(float)
            # Other new rows have no indicator, so that it ties none of their cells together.
            fill_value = 0.0 if fitted is None else np.nan
            columns[_format_answer_column(name)] = np.where(rows, is_answered, fill_value)
    return table.add_derived_columns(columns)


def _select_predictors(column: str, spec: ModelSpec, table: Table) -> tuple[Formula, Design]:
    """The complete columns, outcomes first, as far as `MAX_SLOPE_COUNT` allows."""
    outcomes = {formula.response for formula in spec.outcomes}
    categorical = spec.get_categorical_columns()
    names = []
    slope_count = 0
    for name in sorted(spec.columns, key=lambda name: (name not in outcomes, name)):
        values = table.values[name]
        if name in table.rules or np.isnan(values).any() or np.ptp(values) == 0:
            continue
        has_levels = table.columns[name].levels or name in categorical
        size = len(np.unique(values)) - 1 if has_levels else 1
        if slope_count + size <= MAX_SLOPE_COUNT:
            names.append(name)
            slope_count += size
    formula = build_main_effects_formula(column, names, categorical)
    return formula, build_design(formula, table)


def _build_parameter(name: str, prior_sd: float) -> Parameter:
    return Parameter(name, Prior.from_arguments("Normal", mu=0.0, sigma=prior_sd), True, 0.0)


def plan_answer_conditionals(spec: ModelSpec, table: Table) -> Iterator[Conditional]:
    """A logistic model for each indicator that the table has."""
    for name, rule in table.rules.items():
        column = _format_answer_column(name)
        if rule.condition is None or column not in table.columns:
            continue
        undecided = format_undecided_column(name)
        is_possible = apply_operation("select", make_column(undecided), rule.condition, ZERO)
        response = Response(
            column,
            column,
            "bernoulli",
            "two values",
            Expr("position", (make_column(column),), (0.0, 1.0)),
            levels=(0.0, 1.0),
            labels=("0", "1"),
            bounds=(0.0, 1.0),
        )
        formula, design = _select_predictors(column, spec, table)
        parameters = [_build_parameter(f"{column}~Intercept", INTERCEPT_PRIOR_SD)]
        centres = []
        for feature in design.features:
            values = evaluate_expr(feature.expr, table.values)
            scale = np.ptp(values) if len(np.unique(values)) == 2 else values.std()
            prior_sd = SLOPE_PRIOR_SD / float(scale)
            parameters.append(_build_parameter(f"{column}~{feature.name}", prior_sd))
            centres.append(float(values[table.values[undecided] == 1].mean()))
        yield Conditional(
            role="answer",
            formula=formula.text,
            response=response,
            intercept=True,
            features=design.features,
            centres=tuple(centres),
            offset=apply_operation("select", is_possible, ZERO, make_constant(IMPOSSIBLE_LOG_ODDS)),
            predictor_count=1,
            parameters=tuple(parameters),
            auxiliary_count=0,
            level=None,
            cell_count=int(table.values[undecided].sum()),
            missing_count=0,
            censored_count=0,
            notes=(),
        )
