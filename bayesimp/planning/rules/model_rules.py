"""What the rules change in the planning of a model: its table, its terms and its checks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesimp.data.frames import build_completed_frame
from bayesimp.data.rules import RuleStatus
from bayesimp.data.table import Table
from bayesimp.errors import DataError, FormulaError, ModelError
from bayesimp.formula.design import Design, Feature
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.expression_analysis import implies_condition, iterate_subexprs
from bayesimp.formula.parser import Formula
from bayesimp.formula.rule_evaluation import Columns, get_recorded_table
from bayesimp.formula.term_expansion import FormulaTerm, format_term
from bayesimp.planning.design_reduction import drop_dependent_features
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.records import Response
from bayesimp.planning.rules.compilation import compile_rules
from bayesimp.planning.rules.resolution import (
    MAX_CODE_COUNT,
    check_constrained_cells,
    resolve_rules,
)


def add_rules(spec: ModelSpec, table: Table) -> Table:
    """`table` with the rules of `spec`, their derived columns, and the cells that they decide."""
    if not spec.rules:
        return table
    table = resolve_rules(compile_rules(spec.rules, table))
    for name in spec.rules.applicable:
        _check_follow_up(name, spec, table)
    for formula in spec.formulas:
        _check_empty_predictors(formula, table)
    for name in (name for name in spec.rules.derived if np.isnan(table.values[name]).all()):
        raise DataError(
            f"{name!r} is known in no row, since its parts are never all observed. Remove it from "
            "derived, and compute it from the completed data."
        )
    check_constrained_cells(table)
    return _write_new_columns(table, spec.rules.derived)


def _write_new_columns(table: Table, derived: Collection[str]) -> Table:
    """Give the frame the known values of each derived column that has no recorded one."""
    known = {name: table.values[name] for name in derived}
    known = {name: each for name, each in known.items() if table.frame_missing_masks[name].all()}
    masks = {name: np.isnan(values) for name, values in known.items()}
    return replace(
        table,
        frame=build_completed_frame(table, known, ()),
        frame_missing_masks={**table.frame_missing_masks, **masks},
    )


def _check_follow_up(name: str, spec: ModelSpec, table: Table) -> None:
    if np.isnan(table.values[name]).all():
        raise DataError(
            f"{name!r} has no answer in any row to which it applies: "
            f"{table.rules[name].description} Correct when, or leave the column out."
        )
    level = table.measurement_levels.get(name)
    for other in spec.rules.inputs[name]:
        if not table.is_nested_in(level, table.measurement_levels.get(other)):
            raise ModelError(
                f"{name!r} is measured once for each {level}, and its filter {other!r} varies "
                f"within one. Declare it with measured_at={{{name!r}: 'row'}}."
            )


def _check_empty_predictors(formula: Formula, table: Table) -> None:
    """A follow-up without `otherwise` can predict only where it is sure to apply."""
    own = table.rules.get(formula.response)
    for name in formula.predictors:
        rule = table.rules.get(name)
        if rule is None or rule.condition is None or not np.isnan(rule.otherwise):
            continue
        if not (own and own.condition and implies_condition(own.condition, rule.condition)):
            raise FormulaError(
                f"{formula.text!r} reads {name!r}, which is empty where it does not apply. Give "
                f"applicable[{name!r}] a value for otherwise, such as 0 or a new level, or give "
                f"{formula.response!r} the same skip pattern to analyse only those rows."
            )


def _find_matched_columns(table: Table) -> set[str]:
    """The incomplete numeric columns that a rule compares with single values."""
    return {
        inner.state[0]
        for rule in table.rules.values()
        for expr in iterate_subexprs(rule.value)
        if expr.op == "equal"
        for arg in expr.args
        if (inner := arg.args[1] if arg.op == "select" else arg).op == "column"
        and not table.columns[inner.state[0]].levels
        and np.isnan(table.values[inner.state[0]]).any()
    }


def declare_coded_filters(spec: ModelSpec, table: Table) -> ModelSpec:
    """A number that a rule compares with a code is categorical, unless it has a family."""
    families = {
        name: "categorical"
        for name in sorted(_find_matched_columns(table) - spec.fixed_distributions)
        if 2 < len(np.unique(table.get_observed_values(name))) <= MAX_CODE_COUNT
        and all(formula.response != name for formula in spec.outcomes)
    }
    return replace(spec, families={**families, **spec.families}) if families else spec


def check_coded_filters(responses: Mapping[str, Response], table: Table) -> None:
    for name in sorted(_find_matched_columns(table)):
        family = responses[name].untruncated_family
        if not (family.is_discrete or family.has_point_mass):
            raise ModelError(
                f"A rule compares {name!r} with a single value, which its {family.name} family "
                "never imputes. Compare it with < or >, or give it a discrete family, as in "
                f"family={{{name!r}: 'ordinal'}}."
            )


def select_varying_predictors(name: str, predictors: Sequence[str], table: Table) -> list[str]:
    """Those that vary in the rows to which the column `name` applies."""
    rule = table.rules.get(name)
    if rule is None or rule.condition is None:
        return list(predictors)
    rows = evaluate_expr(rule.condition, table.values) == 1
    recorded = get_recorded_table(table).select_rows(rows)
    return [each for each in predictors if len(np.unique(recorded.get_observed_values(each))) > 1]


def drop_redundant_features(name: str, design: Design, columns: Columns, table: Table) -> Design:
    """A filter and its follow-ups' `otherwise` share indicators, of which one is enough."""
    rows = np.ones(len(table), bool)
    if (rule := table.rules.get(name)) and rule.condition is not None:
        rows = evaluate_expr(rule.condition, columns) == 1
    return drop_dependent_features(design, {key: values[rows] for key, values in columns.items()})


def add_analysis_terms(formula: Formula, spec: ModelSpec) -> Formula:
    """The conditional of a derived outcome's part, with every term of that outcome's formula."""
    terms = list_analysis_terms(formula.response, spec)
    terms = [term for term in terms if term not in formula.written_terms]
    return replace(
        formula,
        text=" + ".join([formula.text, *map(format_term, terms)]),
        written_terms=(*formula.written_terms, *terms),
    )


def list_analysis_terms(name: str, spec: ModelSpec) -> list[FormulaTerm]:
    """The terms other than plain columns, of the derived outcomes of which `name` is a part."""
    terms = (
        term
        for formula in spec.outcomes
        if formula.response in spec.rules.derived
        and name in spec.rules.find_sources([formula.response])
        and name in spec.auxiliary
        for term in formula.terms
        if len(term) > 1 or term[0].kind != "name"
    )
    return list(dict.fromkeys(terms))


def list_rule_features(table: Table) -> list[Feature]:
    """The rules as terms, which must be defined for every imputed value."""
    return [Feature(f"The rule of {name}", rule.value) for name, rule in table.rules.items()]


def describe_rules(table: Table) -> Iterator[str]:
    """A note on each rule, and one on the missing cells that they determine."""
    for name, rule in table.rules.items():
        statuses = table.values[rule.status_column][table.get_representative_mask(name)]
        if rule.condition is not None:
            skipped_count = np.isin(statuses, [RuleStatus.SKIPPED, RuleStatus.MUST_SKIP]).sum()
            yield f"Skip pattern: {rule.description} Cells known not to apply: {skipped_count:,}."
            continue
        count = np.isin(statuses, [RuleStatus.RESTRICTS, RuleStatus.EQUATION]).sum()
        suffix = f" Rows in which its recorded value restricts missing parts: {count:,}."
        yield f"Derived: {rule.description}{suffix if count else ''}"
    if texts := [f"{count:,} of {name}" for name, count in count_determined_cells(table).items()]:
        yield f"Missing cells that the rules determine: {', '.join(texts)}."


def count_determined_cells(table: Table) -> dict[str, int]:
    """By column, the cells that are missing in the frame and that the rules fill in."""
    sources = {name for rule in table.rules.values() for name in rule.value.columns}
    counts = {
        name: np.count_nonzero(table.get_frame_missing_mask(name) & ~np.isnan(table.values[name]))
        for name in table.columns
        if name in sources and name not in table.measurement_levels
    }
    return {name: int(count) for name, count in counts.items() if count}
