"""The design variables of a survey, as predictors in every model that imputes.

Missing values are imputed without weights. That suits a weighted analysis only if the imputation
models condition on the design: the weight, the strata and the clusters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesimp.data.clusters import ROW_LEVEL, add_measurement_levels, compute_cluster_ranges
from bayesimp.data.survey_sample import SurveySample
from bayesimp.data.table import Column, Table
from bayesimp.errors import ModelError
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.parser import Formula, build_main_effects_formula
from bayesimp.formula.special_terms import IdColumns, format_group_name
from bayesimp.formula.syntax_tree import make_name_node, quote_if_needed
from bayesimp.formula.term_expansion import format_term
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.survey_design import build_sampling_units, build_survey_sample
from bayesimp.spec.survey import SurveyOptions

WEIGHT = "_weight"
LOG_WEIGHT = "_log_weight"
ZERO_WEIGHT = "_zero_weight"
STRATUM = "_stratum"
DESIGN_PREDICTORS = {
    STRATUM: "the stratum",
    ZERO_WEIGHT: "an indicator of a zero weight",
    WEIGHT: "the relative weight",
    LOG_WEIGHT: "the log weight",
}

# More or smaller strata get no coefficients. The clusters' effects, or their own, stand for them.
MAX_FIXED_STRATA = 20
MIN_ROWS_PER_FIXED_STRATUM = 25
# An outcome's terms interact with the weight if it is observed this often for each coefficient.
MIN_ROWS_PER_COEFFICIENT = 10
# A column adds nothing to others that leave less than this fraction of its SD.
SPAN_TOLERANCE = 0.02


def check_survey_model(spec: ModelSpec) -> None:
    """Refuse the models whose likelihood is no weighted sum over rows."""
    for formula in spec.outcomes:
        if formula.groups:
            raise ModelError(
                f"With a survey design, {formula.text!r} cannot have group effects or us(), which "
                "need a weight for each level. Remove them: the design's clusters already account "
                "for correlated rows."
            )
    if spec.repeated:
        raise ModelError("With a survey design, no conditional can have us(). Use (1 | subject).")
    if spec.shrinkage:
        raise ModelError(
            "shrinkage has no design-based variance. With a survey design, remove it, or give the "
            "slopes normal priors."
        )
    if spec.selection:
        raise ModelError(
            "A selection model cannot be combined with a survey design. State the departure from "
            "missing at random with fit.sensitivity."
        )
    if reserved := [name for name in DESIGN_PREDICTORS if name in spec.columns]:
        raise ModelError(f"A survey design uses the name {reserved[0]!r}. Rename that column.")


def _select_imputation_group(survey: SurveySample, frame: pd.DataFrame) -> tuple[str, ...]:
    """The id columns of the group that has a random intercept in each model that imputes."""
    table = Table(frame, {}, {})
    if survey.cluster_columns or _has_fixed_strata(table, survey.stratum_columns):
        return survey.cluster_columns
    stratum_count = len(build_sampling_units(table, survey.stratum_columns))
    return survey.stratum_columns if 1 < stratum_count <= len(table) / 2 else ()


def add_survey_design(
    spec: ModelSpec, options: SurveyOptions | None, frame: pd.DataFrame
) -> ModelSpec:
    """`spec` with the design applied to `frame`."""
    if options is None:
        return spec
    check_survey_model(spec)
    survey = build_survey_sample(options, frame)
    return replace(spec, survey=survey, survey_group=_select_imputation_group(survey, frame))


def _has_fixed_strata(table: Table, ids: Sequence[str]) -> bool:
    limit = np.clip(len(table) // MIN_ROWS_PER_FIXED_STRATUM, 5, MAX_FIXED_STRATA)
    return bool(1 < len(build_sampling_units(table, ids)) <= limit)


def add_design_predictors(spec: ModelSpec, table: Table) -> Table:
    """Add those of `DESIGN_PREDICTORS` that the complete covariates do not already span."""
    survey = table.survey
    if survey is None or not table.has_missing_values:
        return table
    responses = {formula.response for formula in spec.formulas}
    categorical = spec.get_categorical_columns()
    blocks = [
        _encode_column(table.values[name], bool(table.columns[name].levels) or name in categorical)
        for name in spec.columns
        if name in survey.columns and name not in {*responses, *spec.auxiliary}
    ]
    is_positive = survey.weights > 0
    weights = survey.weights / survey.weights[is_positive].mean()
    candidates = {
        ZERO_WEIGHT: (~is_positive).astype(float),
        WEIGHT: weights,
        LOG_WEIGHT: np.log(np.where(is_positive, weights, 1)),
    }
    columns = {name: Column(name, "numeric", derived=True) for name in candidates}
    if _has_fixed_strata(table, survey.stratum_columns):
        strata = build_sampling_units(table, survey.stratum_columns)
        candidates = {STRATUM: strata.codes.astype(float), **candidates}
        columns[STRATUM] = Column(STRATUM, "nominal", strata.labels, derived=True)
    added = {}
    for name, values in _drop_outcome_copies(candidates, spec, table).items():
        block = _encode_column(values, name == STRATUM)
        # Interactions need the weight, even where the strata determine it.
        if not _is_spanned(block, [] if name == WEIGHT else blocks):
            blocks.append(block)
            added[name] = values
    table = replace(
        table,
        columns={**table.columns, **{name: columns[name] for name in added}},
        values={**table.values, **added},
    )
    levels = {name: _find_constant_level(table, values) for name, values in added.items()}
    leveled = add_measurement_levels(table, list(added), levels)
    return replace(
        table, measurement_levels={**table.measurement_levels, **leveled.measurement_levels}
    )


def _drop_outcome_copies(
    candidates: Mapping[str, np.ndarray], spec: ModelSpec, table: Table
) -> dict[str, np.ndarray]:
    """A design variable that restates an outcome adds nothing to it, and cannot predict it.

    That is so in a case-control sample, or with a probability proportional to the outcome.
    """
    copies = set()
    for formula in spec.outcomes:
        response = evaluate_expr(build_design(formula, table).response.expr, table.values)
        if (rows := np.isfinite(response)).any():
            copies |= {
                name
                for name, values in candidates.items()
                if _is_spanned(_encode_column(values, name == STRATUM)[rows], [response[rows]])
                and np.ptp(values[rows]) > 0
            }
    if copies & {WEIGHT, LOG_WEIGHT}:
        copies |= {WEIGHT, LOG_WEIGHT}
    return {name: values for name, values in candidates.items() if name not in copies}


def _encode_column(values: np.ndarray, is_categorical: bool) -> np.ndarray:
    return (values[:, None] == np.unique(values)) * 1.0 if is_categorical else values[:, None]


def _is_spanned(block: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    basis = np.column_stack([np.ones(len(block)), *others])
    residuals = block - basis @ np.linalg.lstsq(basis, block)[0]
    limits = np.maximum(SPAN_TOLERANCE * block.std(axis=0), 1e-9)
    return bool((residuals.std(axis=0) <= limits).all())


def _find_constant_level(table: Table, values: np.ndarray) -> str:
    for group, clusters in table.groups.items():
        if len(clusters) < len(table) and np.equal(*compute_cluster_ranges(clusters, values)).all():
            return group
    return ROW_LEVEL


def list_design_predictors(table: Table) -> list[str]:
    """The design's main effects, without a weight that the strata determine."""
    if table.survey is None:
        return []
    names = [name for name in DESIGN_PREDICTORS if name in table.columns]
    if {STRATUM, WEIGHT} <= set(names):
        strata = _encode_column(table.values[STRATUM], True)
        if _is_spanned(table.values[WEIGHT][:, None], [strata]):
            names.remove(WEIGHT)
    return names


def describe_design_predictors(table: Table) -> list[str]:
    parts = [f"{n} ({text})" for n, text in DESIGN_PREDICTORS.items() if n in table.columns]
    if table.survey is None or not parts:
        return []
    return [f"Imputation is unweighted, and conditions on the design: {', '.join(parts)}."]


def add_design_terms(
    formula: Formula, table: Table, group_ids: IdColumns, is_outcome: bool
) -> Formula:
    """A formula that the user wrote, with the design's terms and an intercept for its group.

    An outcome's terms also interact with the weight, so that the model contains the weighted
    estimating equations of its analysis (Seaman, White, Copas and Li, 2012).
    """
    level = table.measurement_levels.get(formula.response)

    def can_predict(name: str) -> bool:
        return table.is_nested_in(level, table.measurement_levels.get(name))

    group = format_group_name(group_ids)
    has_intercepts = (
        group in table.groups.keys() - formula.groups.keys()
        and table.is_nested_in(level, group)
        and not table.is_nested_in(group, level)
    )
    main_effects = build_main_effects_formula(
        formula.response,
        [name for name in list_design_predictors(table) if can_predict(name)],
        groups=[group_ids] if has_intercepts else [],
    )
    terms = list(main_effects.written_terms)
    if is_outcome and WEIGHT in table.columns and can_predict(WEIGHT):
        coefficient_count = 2 * len(build_design(formula, table).features) + len(terms) + 1
        if (
            len(table.get_observed_values(formula.response))
            >= MIN_ROWS_PER_COEFFICIENT * coefficient_count
        ):
            weight = make_name_node(WEIGHT)
            terms += [] if (weight,) in terms else [(weight,)]
            terms += [(*term, weight) for term in formula.terms]
    texts = list(map(format_term, terms))
    texts += [f"(1 | {':'.join(map(quote_if_needed, g.ids))})" for g in main_effects.groupings]
    return replace(
        formula,
        text=" + ".join([formula.text, *texts]),
        written_terms=(*formula.written_terms, *terms),
        groupings=(*formula.groupings, *main_effects.groupings),
    )
