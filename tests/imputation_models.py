"""Models whose outcomes have a given imputation model, whatever "auto" would select."""

from dataclasses import replace

import bayesimp as bi

REASON = "The test requires it."


def build_model(formula, data, imputation_formula=None, imputation_family=None, **options):
    """`imputation_formula` has one outcome. By default it is `formula`."""
    options = {"conditionals": "linear", **options}
    model = bi.Model(formula, data, **options)
    richer_options = options | {"family": imputation_family, "priors": None}
    (outcome,) = bi.Model(imputation_formula or formula, data, **richer_options).plan.outcomes
    prefix = f"{outcome.response.label}~"
    imputation_model = replace(
        outcome,
        response=replace(outcome.response, reason="chosen", is_auto_selected=True),
        parameters=tuple(replace(p, name=prefix + p.name) for p in outcome.parameters),
        notes=(REASON, *outcome.notes),
    )
    model.plan = replace(model.plan, imputation_models=(imputation_model,))
    return model
