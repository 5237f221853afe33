"""What a screening adds to a conditional and to the plan's notes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from bayesimp.errors import format_name_list
from bayesimp.families.priors import Prior
from bayesimp.formula.parser import Formula, build_main_effects_formula
from bayesimp.planning.records import Conditional
from bayesimp.planning.screening.screen import Screening


def add_linear_predictors(
    formula: Formula, screening: Screening, categorical: Collection[str]
) -> Formula:
    if not screening.linear_predictors:
        return formula
    added = build_main_effects_formula(formula.response, screening.linear_predictors, categorical)
    terms_text = added.text.removeprefix(f"{added.left.text} ~ ")
    text = f"{formula.text} + {terms_text}".replace(" ~ 1 + ", " ~ ", not formula.written_terms)
    return replace(formula, text=text, written_terms=formula.written_terms + added.written_terms)


def record_screening(conditional: Conditional, screening: Screening) -> Conditional:
    """Note what was shrunk and omitted, and fix the residual SD of an exact relation."""
    parameters = list(conditional.parameters)
    if relation := screening.exact_relation:
        index = conditional.coefficient_count
        prior = Prior.from_arguments("Fixed", value=relation.residual_sd)
        parameters[index] = replace(
            parameters[index], prior=prior, initial_value=relation.residual_sd
        )
    shrunk_columns = tuple(sorted(screening.ridge_scales))
    notes = conditional.notes
    if shrunk_columns:
        notes += (f"Shrunk for {conditional.column}: {', '.join(shrunk_columns)}.",)
    return replace(
        conditional,
        parameters=tuple(parameters),
        notes=notes,
        shrunk_columns=shrunk_columns,
        omitted_count=screening.omitted_count,
    )


def describe_screenings(screenings: Mapping[str, Screening]) -> list[str]:
    """Notes for the plan. The first line of each says what matters, since print may cut it."""
    notes = []
    omitting = [s for s in screenings.values() if s.omitted_count > len(s.unpaired_predictors)]
    shrinking = [each for each in screenings.values() if each.ridge_scales]
    if omitting or shrinking:
        notes.append(
            f"Predictors were screened: omitted in {len(omitting):,} of the conditionals, and "
            f"shrunk in {len(shrinking):,}. Each keeps those that predict its values or where "
            "values are missing. A written conditional keeps all its terms."
        )
    unpaired: dict[tuple[str, ...], list[str]] = {}
    for name, screening in screenings.items():
        if screening.unpaired_predictors:
            unpaired.setdefault(screening.unpaired_predictors, []).append(name)
        if relation := screening.exact_relation:
            notes.append(
                f"{name!r} is an exact linear function of {format_name_list(relation.predictors)}"
                f", and is imputed with a residual SD of {relation.residual_sd:.2g}. It can differ "
                "from that function by so much, or where the function is no possible value."
            )
    notes += [
        f"Never observed together: {format_name_list(names)} with {format_name_list(predictors)}. "
        "They are imputed as independent given the other columns, which the data cannot check."
        for predictors, names in unpaired.items()
    ]
    return notes
