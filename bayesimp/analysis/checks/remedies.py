"""The argument of `Model` that addresses a failed check, written out for its column."""

import json
import re
from collections.abc import Set

import numpy as np

from bayesimp.analysis.checks.departures import Departure
from bayesimp.analysis.column_roles import get_survival_outcome, has_levels
from bayesimp.data.table import Table
from bayesimp.factors.factor import JointModel
from bayesimp.families import FAMILIES
from bayesimp.families.alternatives import DepartureKind, suggest_family
from bayesimp.formula.function_calls import is_call
from bayesimp.formula.syntax_tree import parse_summands, parse_syntax_tree, quote_if_needed
from bayesimp.planning.records import Conditional
from bayesimp.planning.specification_tests import CandidateTerm

CONVERGENCE_REMEDY = "fit again with a larger ess"
MEASUREMENT_REMEDY = (
    'look for gross errors in the recordings, or try another scale in measurement_error ("log" or '
    '"units")'
)


def describe_remedy(
    joint: JointModel, conditional: Conditional, departure: Departure, analysis: Conditional | None
) -> str:
    """`analysis` is the outcome's analysis model if `conditional` is its imputation model."""
    if conditional.role == "measurement":
        return MEASUREMENT_REMEDY
    if departure.term is not None:
        return _describe_term_remedy(joint, analysis or conditional, departure.term)
    if departure.kind is DepartureKind.BASELINE:
        return _format_cox_family(joint)
    if departure.kind is DepartureKind.TIME_VARYING_EFFECT:
        return _describe_proportionality_remedy(joint, conditional, departure.column)
    if departure.kind is DepartureKind.ZERO_PROBABILITY:
        return _describe_parameter_remedy(conditional, "psi", departure.column)
    if parameter := find_scale_parameter(conditional, departure):
        return _describe_parameter_remedy(conditional, parameter, departure.column)
    remedy = describe_family_remedy(conditional, departure.kind, joint.table)
    if departure.kind is not DepartureKind.HETEROSCEDASTICITY or conditional.role == "outcome":
        return remedy
    if conditional.response.is_auto_selected:
        return f"{remedy} and compare the estimates, since parameter_formulas is only for outcomes"
    return f'{remedy}, or leave it to conditionals="auto"'


def find_scale_parameter(conditional: Conditional, departure: Departure) -> str | None:
    """The parameter whose formula would model the `departure`, if that is heteroscedasticity."""
    takes_formula = conditional.role == "outcome" and not conditional.serial
    if departure.kind is not DepartureKind.HETEROSCEDASTICITY or not takes_formula:
        return None
    names = conditional.response.base_family.regressable_parameters
    return next((name for name in names if name != "psi"), None)


def _describe_parameter_remedy(conditional: Conditional, parameter: str, column: str) -> str:
    """The existing formulas stay, and that of `parameter` gains the `column`."""
    terms = {
        each.name: each.formula.partition("~")[2].strip()
        for each in conditional.parameter_regressions
    }
    terms[parameter] = " + ".join(filter(None, [terms.get(parameter), quote_if_needed(column)]))
    label = conditional.response.label
    prefix = f"{label}~" if conditional.parameters[0].name.startswith(f"{label}~") else ""
    by_key = {prefix + name: text for name, text in terms.items()}
    return f"set parameter_formulas={json.dumps(by_key, ensure_ascii=False)}"


def describe_family_remedy(conditional: Conditional, kind: DepartureKind, table: Table) -> str:
    name = conditional.column
    if conditional.family.has_trials:
        if kind is DepartureKind.UNDERDISPERSION:
            return "check that the trials are independent, or model the proportion as gaussian"
        return "add (1 | row) to its formula, where row is a column that numbers the rows"
    family = suggest_family(
        conditional.family,
        kind,
        table.get_observed_values(name),
        is_outcome=conditional.role == "outcome",
        is_transformed=conditional.response.label != name,
        has_offset=conditional.offset is not None,
    )
    remedy = _format_family(name, family)
    return (
        remedy if FAMILIES[family].is_quadratic else _allow_non_normal(conditional, remedy, table)
    )


def describe_bounds_remedy(
    conditional: Conditional, limits: tuple[float, float], table: Table
) -> str:
    lower, upper = (f"{limit:g}" if np.isfinite(limit) else "None" for limit in limits)
    remedy = f"set bounds={{{_quote_text(conditional.column)}: ({lower}, {upper})}}"
    return _allow_non_normal(conditional, remedy, table)


def _allow_non_normal(conditional: Conditional, remedy: str, table: Table) -> str:
    """us() takes only an untruncated normal response."""
    if conditional.serial is None or table.visits is None:
        return remedy
    return f"{remedy}, with (1 | {quote_if_needed(table.visits.subject)}) instead of us()"


def describe_imputation_remedy(conditional: Conditional, table: Table) -> str:
    """For imputations unlike the observed values of similar rows."""
    remedy = "add the columns that explain its missingness to auxiliary"
    if conditional.family.has_finite_support or conditional.family.has_trials:
        return remedy
    return f"{describe_family_remedy(conditional, DepartureKind.LIGHT_TAILS, table)}, or {remedy}"


def describe_imputation_model_remedy(imputation: Conditional, analysis: Conditional) -> str:
    """How to apply another remedy without losing the terms of `imputation`, or the estimand."""
    # The imputation formula lists its terms expanded, and can be entered once it is of full rank.
    summands = _list_summands(imputation)
    analysis_terms = _get_term_columns(analysis)
    for text, columns in _get_term_columns(imputation).items():
        if text.startswith("ns(") and text not in analysis_terms:
            contained = set(_list_terms_of_columns(imputation, columns)) - {text}
            summands = [each for each in summands if each not in contained]
    family = analysis.response.family
    remedy = f'after the refit, pass the original formula and family="{family}" to analyse()'
    if imputation.formula != analysis.formula:
        formula = f"{parse_syntax_tree(analysis.formula)[0].text} ~ {' + '.join(summands)}"
        remedy = f"with family or bounds, use the formula {_quote_text(formula)}, and {remedy}"
    return f"is an imputation model: {remedy}"


def _list_summands(conditional: Conditional) -> list[str]:
    return [
        f"({node.text})" if node.kind == "bar" else node.text
        for node in parse_summands(conditional.formula)
    ]


def _get_term_columns(conditional: Conditional) -> dict[str, Set[str]]:
    """The columns that each term reads. The features of a basis end in an index."""
    return {
        re.sub(r"\[\d+\]$", "", feature.name): feature.expr.columns
        for feature in conditional.features
    }


def _list_terms_of_columns(conditional: Conditional, columns: Set[str]) -> list[str]:
    """The terms that read exactly `columns`, which a spline of those replaces."""
    return [text for text, each in _get_term_columns(conditional).items() if each == columns]


def _describe_term_remedy(joint: JointModel, conditional: Conditional, term: CandidateTerm) -> str:
    replaced = _list_terms_of_columns(conditional, set(term.columns)) if term.is_spline else []
    if conditional.role in ("outcome", "competing"):
        if replaced:
            return f"replace {' + '.join(replaced)} by {term.text} in the formula"
        return f"add {term.text} to the formula"
    columns = [joint.table.columns[name] for name in conditional.parents]
    if any(column.derived and not column.indicates for column in columns):
        # Such columns, as a cluster mean, have no spelling in the analyst's formulas.
        if conditional.role == "auxiliary":
            return f"remove {_quote_text(conditional.column)} from auxiliary"
        return f"write its formula in conditionals, with {term.text} and cluster means as columns"
    summands = _list_summands(conditional)
    parts = [text for text in summands if text not in replaced]
    parts += [f"- {text}" for text in replaced if text not in summands]
    right = " ".join(text if text.startswith("-") else f"+ {text}" for text in [*parts, term.text])
    text = f"{parse_syntax_tree(conditional.formula)[0].text} ~ {right.removeprefix('+ ')}"
    argument = "selection" if conditional.role == "selection" else "conditionals"
    remedy = f"set {argument}=[{_quote_text(text)}]"
    if conditional.response.reason != "chosen":
        return remedy
    # A formula in conditionals turns off the choice of the family. A truncated one needs bounds.
    needs_bounds = conditional.family.is_always_truncated
    family = "transformation" if needs_bounds else conditional.response.family
    return f"{remedy} and {_format_family(conditional.column, family)}"


def _describe_proportionality_remedy(joint: JointModel, conditional: Conditional, name: str) -> str:
    column = quote_if_needed(name)
    summands = parse_summands(conditional.formula)
    terms = [node for node in summands if set(node.iterate_columns()) == {name}]
    term = next((node.text for node in terms if not is_call(node, "strata", "offset")), column)
    remedy = f"add tve({term}) to the formula"
    if joint.plan.hazards[0].family.is_semiparametric:
        return remedy
    if has_levels(conditional, joint.table, name):
        return f"add strata({column}) to the formula"
    return f"{remedy}, and {_format_cox_family(joint)}"


def _format_cox_family(joint: JointModel) -> str:
    survival = get_survival_outcome(joint)
    assert survival is not None
    return _format_family(next(survival.time.iterate_columns()), "cox")


def _format_family(name: str, family: str) -> str:
    return f'set family={{{_quote_text(name)}: "{family}"}}'


def _quote_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
