"""`parameter_formulas`: from the option to formulas, and to the parameters that each regresses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bayesimp.errors import FormulaError, ModelError
from bayesimp.families import Family
from bayesimp.formula.parser import Formula, parse_formula
from bayesimp.formula.syntax_tree import quote_if_needed

# What bambi and brms call our parameters.
_SYNONYMS = {
    "alpha": ("shape",),
    "kappa": ("precision",),
    "phi": ("precision",),
    "sigma": ("shape", "precision"),
    "zi": ("psi",),
    "hu": ("psi",),
}


def attach_parameter_formulas(
    outcomes: Sequence[Formula], texts: Mapping[str, str], column_names: Sequence[str]
) -> tuple[Formula, ...]:
    """A key such as "sigma" applies to every outcome, and one such as "y~sigma" to that outcome."""
    if texts and not outcomes:
        raise ModelError("parameter_formulas applies to an outcome. Give a formula, or remove it.")
    by_outcome: dict[str, dict[str, Formula]] = {outcome.response: {} for outcome in outcomes}
    for key, text in texts.items():
        label, _, name = (part.strip() for part in key.rpartition("~"))
        selected = [f for f in outcomes if label in ("", f.response, f.left.text)]
        if not selected:
            raise ModelError(
                f"parameter_formulas has the key {key!r}, and {label!r} is no outcome. Choose from "
                f"{', '.join(by_outcome)}."
            )
        for outcome in selected:
            if name in by_outcome[outcome.response]:
                raise ModelError(
                    f"parameter_formulas gives {name} of {outcome.response!r} two formulas. "
                    "Keep one of them."
                )
            by_outcome[outcome.response][name] = _parse_terms(outcome, name, text, column_names)
    return tuple(
        replace(outcome, parameter_formulas=tuple(by_outcome[outcome.response].items()))
        for outcome in outcomes
    )


def _parse_terms(outcome: Formula, name: str, text: str, column_names: Sequence[str]) -> Formula:
    """`text` is a right side, with or without `name ~` or `~` before it."""
    if outcome.survival:
        raise ModelError(
            "parameter_formulas does not apply to Surv(). For a baseline hazard in each level of "
            "a column, add strata(column) to the formula."
        )
    if outcome.repeated:
        raise ModelError(
            "parameter_formulas does not apply to us(), which has an SD for each visit. For a "
            "covariance in each arm, write us(visit | arm / subject)."
        )
    left, tilde, right = text.partition("~")
    terms = right.strip() if tilde and left.strip() in ("", name) else text.strip()
    if "~" in terms and "`" not in terms:
        raise FormulaError(
            f"In parameter_formulas, {name} takes a right side such as 'age + sex', not {text!r}."
        )
    dot_columns = [c for term in outcome.terms for node in term for c in node.iterate_columns()]
    formula = parse_formula(
        f"{quote_if_needed(outcome.response)} ~ {terms}",
        column_names,
        list(dict.fromkeys(dot_columns)),
    )
    formula = replace(formula, text=f"{name} ~ {terms}")
    if formula.groups or formula.offsets:
        raise FormulaError(
            f"{formula.text!r} in parameter_formulas can have no group effect and no offset. "
            "Use the column as an ordinary term, such as C(site) or log(exposure)."
        )
    if not (formula.intercept or formula.terms):
        raise FormulaError(f"{formula.text!r} has no coefficient. Add a term, or remove it.")
    if outcome.response in formula.missing_indicators.values():
        raise ModelError(
            f"In {formula.text!r}, the data cannot tell how missing values of "
            f"{outcome.response!r} differ from observed ones. Remove that indicator."
        )
    return formula


def select_regressed_parameters(
    family: Family, column: str, outcomes: Sequence[Formula]
) -> tuple[str, ...]:
    """The auxiliary parameters that get a linear predictor, in the family's order."""
    outcome = next((formula for formula in outcomes if formula.response == column), None)
    if outcome is None:
        return family.conditional_predictors
    names = dict(outcome.parameter_formulas)
    for name in names:
        if name not in family.regressable_parameters:
            raise ModelError(_format_unknown_parameter_error(family, column, name))
    return tuple(name for name in family.regressable_parameters if name in names)


def _format_unknown_parameter_error(family: Family, column: str, name: str) -> str:
    available = family.regressable_parameters
    problem = f"parameter_formulas names {name!r}, but {column!r} has the {family.name} family"
    if name == "mu":
        return "The model's formula has the terms of mu. Remove mu from parameter_formulas."
    if not available:
        return f"{problem}, in which no other parameter takes a formula. Choose another family."
    message = f"{problem}, in which these take a formula: {', '.join(available)}."
    for synonym in set(_SYNONYMS.get(name, ())).intersection(available):
        note = f", which is 1 - {name}" if synonym == "psi" else ""
        message += f" Use {synonym}{note}."
    return message
