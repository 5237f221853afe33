"""Which slopes of the analysis model a ridge or a horseshoe shrinks, and on what scale."""

from dataclasses import replace

import numpy as np

from bayesimp.data.table import Table
from bayesimp.errors import ModelError
from bayesimp.families.priors import SMOOTH_SCALE
from bayesimp.families.slope_priors import SLOPE_PRIOR_SCALE
from bayesimp.formula.syntax_tree import has_dot
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.records import Conditional, Shrinkage

# For a ridge: the SD of the whole linear predictor, in large effects, about which it is learned.
RIDGE_PREDICTOR_SD = 0.5
# For a horseshoe: the narrowest part of its spike, in standard errors of a slope.
HORSESHOE_SPIKE_SCALE = 0.25


def add_default_shrinkage(spec: ModelSpec, table: Table) -> ModelSpec:
    """A ridge, where `.` takes so many columns that the data could not identify their slopes."""
    if spec.shrinkage or spec.survey or not spec.is_automatic:
        return spec
    table = table.proxy_table
    for formula in spec.outcomes:
        if formula.survival or not has_dot(formula.text):
            continue
        slope_count = sum(max(len(table.columns[n].levels) - 1, 1) for n in formula.predictors)
        row_count = len(table.get_observed_values(formula.response))
        if row_count <= slope_count + 1:
            note = (
                f"{formula.text!r} has {slope_count:,} slopes for {row_count:,} observed outcomes, "
                'so shrinkage="ridge" is applied. A slope with its own prior is not shrunk.'
            )
            return replace(spec, shrinkage="ridge", notes=(note, *spec.notes))
    return spec


def add_shrinkage_prior(conditional: Conditional, kind: str | None) -> Conditional:
    """A slope with a user prior is exempt. The others keep their default as a wide outer bound."""
    if kind is None or conditional.role != "outcome":
        return conditional
    indices = [
        index
        for index, parameter in enumerate(conditional.parameters)
        if index < conditional.predictor_count * conditional.coefficient_count
        and index % conditional.coefficient_count >= conditional.intercept
        and parameter.has_default_prior
    ]
    if not indices:
        raise ModelError(f"{conditional.formula!r} has no slope to shrink. Remove shrinkage.")
    large_effects = (
        np.array([conditional.parameters[index].prior.kernel.scale for index in indices])
        / SLOPE_PRIOR_SCALE
    )
    typical = large_effects * RIDGE_PREDICTOR_SD / np.sqrt(len(indices))
    units = typical / SMOOTH_SCALE
    if kind == "horseshoe":
        units = (
            large_effects
            * HORSESHOE_SPIKE_SCALE
            / np.sqrt(conditional.cell_count - conditional.missing_count)
        )
    record = Shrinkage(kind, tuple(indices), tuple(units.tolist()), tuple(typical.tolist()))
    note = f"The slopes with default priors are also shrunk together, by a {kind} prior."
    return replace(conditional, shrinkage=record, notes=(*conditional.notes, note))
