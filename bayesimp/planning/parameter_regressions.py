"""The coefficients that replace an auxiliary parameter when it gets a linear predictor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesimp.families import Family
from bayesimp.families.links import LOGIT
from bayesimp.families.parameters import (
    LinearPredictor,
    Parameter,
    ParameterLayout,
    RegressionData,
)
from bayesimp.families.priors import Prior
from bayesimp.families.slope_priors import build_slope_priors
from bayesimp.formula.design import Design
from bayesimp.formula.expression import ONE
from bayesimp.planning.identifiability import check_identifiability
from bayesimp.planning.records import Conditional, ParameterRegression

INTERCEPT_PRIOR_SD = 2.5
# A large effect on the log of a scale or a shape. On log odds it is 1.
LOG_EFFECT_SCALE = 0.5


class ParameterDesign(NamedTuple):
    """The matrices have a column for each feature, and a row for each cell of the response."""

    name: str
    formula: str  # empty where the terms are the conditional's own
    design: Design
    cell_features: np.ndarray
    filled_cell_features: np.ndarray


def add_parameter_regressions(
    layout: ParameterLayout,
    family: Family,
    auxiliary_names: Sequence[str],
    designs: Sequence[ParameterDesign],
    data: RegressionData,
) -> tuple[ParameterLayout, tuple[ParameterRegression, ...]]:
    """`layout` has the `auxiliary_names` as constants, and the result is that of `family`."""
    if not designs:
        return layout, ()
    removed = [data.coefficient_count + auxiliary_names.index(each.name) for each in designs]
    kept = [index for index in range(len(layout.parameters)) if index not in removed]
    parameters = [layout.parameters[index] for index in kept]
    predictors: list[LinearPredictor] = [
        tuple((expr, None if index is None else kept.index(index)) for expr, index in terms)
        for terms in layout.further_predictors
    ]
    regressions = []
    notes = list(layout.notes)
    for each, index in zip(designs, removed, strict=True):
        design = each.design
        link = family.predictors[each.name].link
        centre = float(link.apply(np.asarray(layout.parameters[index].initial_value)))
        effect_scale = 1.0 if link is LOGIT else LOG_EFFECT_SCALE
        if not design.intercept:
            effect_scale = float(np.hypot(2 * effect_scale, centre))
        regression_data = _replace_design(data, each, effect_scale)
        regressions.append(
            ParameterRegression(
                each.name,
                each.formula,
                design.intercept,
                design.features,
                regression_data.centres,
                len(parameters),
            )
        )
        exprs = [ONE] * design.intercept + [feature.expr for feature in design.features]
        predictors.append(tuple((expr, k) for k, expr in enumerate(exprs, len(parameters))))
        informative_mask = family.mask_informative_rows(each.name, data.y)
        parameters += [
            replace(coefficient, name=f"{data.prefix}{each.name}[{coefficient.name}]")
            for coefficient in _build_coefficients(regression_data, centre, informative_mask)
        ]
        notes += design.notes
    layout = replace(
        layout,
        parameters=tuple(parameters),
        auxiliary_count=layout.auxiliary_count - len(removed),
        further_predictors=tuple(predictors),
        notes=tuple(notes),
    )
    return layout, tuple(regressions)


def describe_auxiliary_rows(conditional: Conditional) -> list[str]:
    """A sentence for each auxiliary parameter whose rows in the summary need an explanation."""
    family = conditional.family
    sentences = []
    for name in conditional.response.base_family.auxiliaries:
        meaning = family.describe_parameter(name)
        if name in family.predictors:
            scale = "log odds" if family.predictors[name].link is LOGIT else "log"
            subject = ", ".join(filter(None, [name, meaning]))
            sentences.append(f"The {name}[...] rows are for the {scale} of {subject}.")
        elif meaning:
            sentences.append(
                f"{name} is {meaning}. It is the same in all rows, unless parameter_formulas "
                "gives it predictors."
            )
    return sentences


def _replace_design(
    data: RegressionData, source: ParameterDesign, effect_scale: float
) -> RegressionData:
    design = source.design
    filled = source.filled_cell_features[data.observed_mask]
    return replace(
        data,
        formula=source.formula,
        has_shrinkage=False,
        has_intercept=design.intercept,
        features=design.features,
        centres=tuple((filled.mean(axis=0) * design.intercept).tolist()),
        observed=source.cell_features[data.observed_mask],
        filled=filled,
        effect_scale=effect_scale,
        is_centred=design.intercept,
        is_linear=False,
        cell_features=source.cell_features,
        filled_cell_features=source.filled_cell_features,
    )


def _build_coefficients(
    data: RegressionData, centre: float, informative_mask: np.ndarray
) -> list[Parameter]:
    """Their initial values make the predictor equal `centre` in every row, if they can."""
    if data.is_outcome:
        check_identifiability(
            data.formula,
            [feature.name for feature in data.features],
            data.observed[informative_mask],
            data.filled[informative_mask],
            data.has_intercept,
        )
    slopes = build_slope_priors(data, informative_mask).parameters
    if data.has_intercept:
        prior = Prior.from_arguments("Normal", mu=centre, sigma=INTERCEPT_PRIOR_SD)
        return [Parameter("Intercept", prior, True, centre), *slopes]
    initial_values = np.linalg.lstsq(data.filled, np.full(len(data.y), centre))[0].tolist()
    pairs = zip(slopes, initial_values, strict=True)
    return [replace(slope, initial_value=value) for slope, value in pairs]
