"""An analysis model's terms as its formula wrote them, and with some columns set."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bayesimp.data.rules import RuleStatus
from bayesimp.data.table import Table
from bayesimp.factors.rows import Columns, RowView
from bayesimp.families.parameters import LinearPredictor
from bayesimp.formula.design import Feature
from bayesimp.formula.expression import Expr, make_column, substitute_exprs
from bayesimp.formula.expression_analysis import iterate_subexprs
from bayesimp.planning.records import Conditional


def _substitute_terms(conditional: Conditional, replacements: Mapping[Expr, Expr]) -> Conditional:
    def rewrite_expr(expr: Expr) -> Expr:
        return substitute_exprs(expr, replacements)

    def rewrite_features(features: tuple[Feature, ...]) -> tuple[Feature, ...]:
        return tuple(Feature(feature.name, rewrite_expr(feature.expr)) for feature in features)

    def rewrite_predictors(predictors: tuple[LinearPredictor, ...]) -> tuple[LinearPredictor, ...]:
        return tuple(tuple((rewrite_expr(e), index) for e, index in each) for each in predictors)

    if not replacements:
        return conditional
    return replace(
        conditional,
        features=rewrite_features(conditional.features),
        offset=conditional.offset and rewrite_expr(conditional.offset),
        further_terms=rewrite_predictors(conditional.further_terms),
        effects=tuple(
            replace(
                each,
                terms=tuple(map(rewrite_expr, each.terms)),
                cluster_level_terms=rewrite_predictors(each.cluster_level_terms),
            )
            for each in conditional.effects
        ),
        parameter_regressions=tuple(
            replace(each, features=rewrite_features(each.features))
            for each in conditional.parameter_regressions
        ),
    )


def collapse_rules(
    conditional: Conditional, table: Table, names: Collection[str] | None = None
) -> Conditional:
    """With terms that read the columns `names` themselves, by default all, and not their rules.

    An inferred rule is always collapsed.
    """
    rules = [r for r in table.rules.values() if names is None or r.name in names or r.is_inferred]
    return _substitute_terms(conditional, {rule.value: make_column(rule.name) for rule in rules})


def collapse_free_rules(conditional: Conditional, table: Table) -> Conditional:
    """As `collapse_rules`, but a function of the formula's other columns stays one."""
    written = collapse_rules(conditional, table)
    columns = {rule.value: make_column(name) for name, rule in table.rules.items()}
    functions: dict[Expr, Expr] = {}
    for name, rule in table.rules.items():
        if rule.formula is not None and not rule.is_inferred and name in written.parents:
            others = {expr: column for expr, column in columns.items() if expr != rule.value}
            function = substitute_exprs(rule.formula, others)
            if function.columns <= written.parents:
                functions[make_column(name)] = substitute_exprs(function, functions)
    return _substitute_terms(written, functions)


def set_columns(table: Table, columns: Columns, rows: np.ndarray, settings: Columns) -> RowView:
    """The `rows` of the model's `columns`, with the values of `settings`.

    A declared rule that reads a set column is computed anew, even where its value is recorded.
    """
    replaced = {name: values for name, values in settings.items() if name not in table.rules}
    set_exprs = {
        table.rules[name].value if name in table.rules else make_column(name) for name in settings
    }
    for rule in table.rules.values():
        if rule.formula is not None and not set_exprs.isdisjoint(iterate_subexprs(rule.formula)):
            replaced[rule.status_column] = np.full(1, float(RuleStatus.OPEN))
    view = RowView(columns, rows, replaced)
    unchanged = RowView(columns, rows)
    for rule in table.rules.values():
        if rule.is_inferred and not set_exprs.isdisjoint(iterate_subexprs(rule.value)):
            view.set_term(rule.value, unchanged.evaluate_term(rule.value))
    for name in settings.keys() & table.rules.keys():
        view.set_term(table.rules[name].value, settings[name])
    return view
