"""From a model specification and a table to a plan."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from bayesimp.data.missing_codes import refuse_sentinels
from bayesimp.data.table import Table
from bayesimp.errors import Error, ModelError
from bayesimp.families import AUXILIARY_NAMES, FAMILIES
from bayesimp.formula.design import Design, build_design
from bayesimp.memory_check import require_memory
from bayesimp.numerics.threads import map_by_table_size
from bayesimp.planning.auxiliary.selector import plan_with_auxiliaries
from bayesimp.planning.choices import ConditionalChoice, plan_final_response
from bayesimp.planning.conditional_parameters import FeatureEvaluator, plan_conditional
from bayesimp.planning.design_reduction import drop_dependent_features
from bayesimp.planning.draft import ModelDraft, draft_model
from bayesimp.planning.identifiability import collect_identification_notes
from bayesimp.planning.joint_models.associations import (
    attach_associations,
    describe_associations,
    drop_marker_proxies,
)
from bayesimp.planning.measurement_error.factors import (
    describe_recording,
    plan_recording,
    plan_recording_response,
)
from bayesimp.planning.missing_indicators import check_selection_models
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.model_table import build_model_table, find_sentinel_errors
from bayesimp.planning.records import Conditional, Plan, Response
from bayesimp.planning.rules.answers import plan_answer_conditionals
from bayesimp.planning.rules.model_rules import (
    check_coded_filters,
    describe_rules,
    drop_redundant_features,
    list_rule_features,
)
from bayesimp.planning.screening.conditionals import (
    add_linear_predictors,
    describe_screenings,
    record_screening,
)
from bayesimp.planning.screening.screen import NO_SCREENING
from bayesimp.planning.shrinkage import add_default_shrinkage, add_shrinkage_prior
from bayesimp.planning.survey_terms import describe_design_predictors
from bayesimp.planning.term_domains import (
    check_domains,
    compute_value_ranges,
)
from bayesimp.planning.unknown_causes import add_unknown_causes, bind_unknown_causes
from bayesimp.planning.user_priors import apply_user_priors
from bayesimp.planning.visit_schedule import describe_schedule

MAX_PARAMETERS = 50_000
# Columns, with levels counted apart, that may get a conditional for the sake of blank rows alone.
MAX_BLANK_ROW_COLUMNS = 20

type Selector = Callable[[ModelDraft], Mapping[str, ConditionalChoice]]


def plan_model(
    spec: ModelSpec, frame: pd.DataFrame, select: Selector = lambda _: {}
) -> tuple[Plan, Table]:
    """The plan, and the table to fit. `select` chooses what replaces linear conditionals."""

    def plan_checked_table(spec: ModelSpec, table: Table) -> tuple[Plan, Table]:
        with refuse_sentinels(find_sentinel_errors(spec, table)):
            return _plan_table(spec, table, select)

    table = build_model_table(spec, frame)
    spec = add_default_shrinkage(spec, table)
    if spec.selects_auxiliary:
        return plan_with_auxiliaries(spec, table, frame, plan_checked_table)
    return plan_checked_table(spec, table)


def _plan_table(spec: ModelSpec, table: Table, select: Selector) -> tuple[Plan, Table]:
    """A blank row makes every column incomplete, so that each needs a conditional.

    Where that is impossible or large, blank rows stay out of the table, and each is imputed as a
    copy of another completed row.
    """

    def plan_rows(rows: Table) -> tuple[Plan, Table]:
        draft = draft_model(spec, rows)
        _check_model_size(draft.designs, draft.responses, len(rows))
        return drop_marker_proxies(build_plan(draft, select(draft)), draft.table)

    blank = _find_blank_rows(table)
    if spec.missing_indicators or spec.rules or spec.groups or spec.survey or not blank.any():
        return plan_rows(table)
    only_blank = [
        column
        for name, column in table.columns.items()
        if (table.get_frame_missing_mask(name) == blank).all()
    ]
    if sum(max(len(column.levels) - 1, 1) for column in only_blank) <= MAX_BLANK_ROW_COLUMNS:
        with suppress(Error):
            return plan_rows(table)
    respondents = replace(table.select_rows(~blank), source=(table, ~blank))
    plan, respondents = plan_rows(respondents)
    return replace(plan, copied_row_count=int(blank.sum())), respondents


def build_plan(draft: ModelDraft, choices: Mapping[str, ConditionalChoice]) -> Plan:
    """An outcome keeps its analysis model, and a choice for it makes its imputation model."""
    spec = draft.spec
    table = draft.table
    responses = {name: plan_final_response(draft, name, choices.get(name)) for name in draft.roles}
    responses |= {r.mean_column: plan_recording_response(r, table) for r in table.recordings}
    incomplete = [name for name in table.values if name in responses]
    incomplete = [name for name in incomplete if np.isnan(table.values[name]).any()]
    check_coded_filters(responses, table)
    terms = chain(*draft.terms.values(), list_rule_features(table))
    check_domains(terms, compute_value_ranges(responses, table), incomplete)
    evaluator = FeatureEvaluator(table, responses)

    def plan_column(name: str) -> tuple[Conditional, Conditional | None]:
        """The column's conditional, and its imputation model if it has one."""
        choice = choices.get(name, ConditionalChoice())
        if draft.roles[name] != "outcome":
            return _plan_choice(draft, choice, responses[name], evaluator), None
        imputation_model = None
        if choice.formula or (spec.survey and name not in spec.rules.derived):
            imputation_model = _plan_choice(draft, choice, responses[name], evaluator)
        conditional = plan_conditional(
            *draft.build_analysis_design(name),
            draft.responses[name] if choice.formula else responses[name],
            evaluator,
            role="outcome",
            is_prefixed=len(spec.outcomes) > 1,
            has_shrinkage=spec.shrinkage is not None,
        )
        return conditional, imputation_model

    planned = map_by_table_size(plan_column, list(draft.roles), len(table))
    conditionals = [conditional for conditional, _ in planned]
    imputation_models = [model for _, model in planned if model is not None]
    conditionals += [plan_recording(r, responses, evaluator, spec.priors) for r in table.recordings]
    conditionals += plan_answer_conditionals(spec, table)
    conditionals = add_unknown_causes(conditionals, spec.outcomes, table)
    conditionals = attach_associations(conditionals, spec, table)
    plan = Plan(
        len(table),
        tuple(table.columns.values()),
        tuple(
            add_shrinkage_prior(c, spec.shrinkage)
            for c in apply_user_priors(conditionals, spec.priors)
        ),
        (
            *describe_screenings(draft.screenings),
            *_build_plan_notes(spec, table, set(responses)),
            *collect_identification_notes(conditionals, table.proxy_table),
            *_describe_caps(responses, incomplete, table),
        ),
        groups=tuple((name, len(clusters)) for name, clusters in table.groups.items()),
        automatic_auxiliaries=spec.automatic_auxiliaries,
        pass_through=spec.pass_through,
        imputation_models=tuple(bind_unknown_causes(imputation_models, spec.outcomes)),
        derived_outcomes=tuple(name for name in draft.roles if name in spec.rules.derived),
        survey=spec.survey.description if spec.survey else "",
    )
    check_selection_models(plan, table)
    if repeated := [name for name, count in Counter(plan.parameter_names).items() if count > 1]:
        raise ModelError(
            f"Two parameters would be named {repeated[0]!r}. Rename a column or level."
        )
    return plan


def _plan_choice(
    draft: ModelDraft, choice: ConditionalChoice, response: Response, evaluator: FeatureEvaluator
) -> Conditional:
    """An outcome's imputation model is planned as a covariate's conditional is."""
    name = response.column
    role = draft.roles[name]
    design = draft.designs[name]
    screening = draft.screenings.get(name, NO_SCREENING)
    formula = add_linear_predictors(
        choice.formula or draft.formulas[name], screening, draft.spec.get_categorical_columns()
    )
    if formula is not draft.formulas[name]:
        design = build_design(formula, draft.table, AUXILIARY_NAMES)
    if draft.table.rules and all(f.response != name for f in draft.spec.conditionals):
        design = drop_redundant_features(name, design, evaluator.initial_values, draft.table)
    elif role == "outcome":
        design = drop_dependent_features(design, evaluator.initial_values)
    reasons = choice.reasons
    if role == "outcome" and draft.spec.survey:
        reasons = ("the survey design", *reasons)
    if reasons:
        note = f"Chosen for {name}: {'; '.join(reasons)}."
        design = replace(design, notes=(note, *design.notes))
    scale_design = choice.scale_formula and build_design(choice.scale_formula, draft.table)
    conditional = plan_conditional(
        formula,
        design,
        response,
        evaluator,
        role="covariate" if role == "outcome" else role,
        is_prefixed=True,
        scale_features=scale_design.features if scale_design else (),
        screening=screening,
    )
    return replace(record_screening(conditional, screening), role=role)


def _describe_caps(
    responses: Mapping[str, Response], incomplete: Sequence[str], table: Table
) -> list[str]:
    """Those that are less than the observed range above the observed values."""
    caps = []
    for name in incomplete:
        observed = table.get_observed_values(name)
        possible = responses[name].possible_values
        if possible and possible.upper < observed.max() + np.ptp(observed):
            caps.append(f"{name} at {possible.upper:.3g}")
    return (
        [f"Imputations are capped at an apparent upper limit: {', '.join(caps)}."] if caps else []
    )


def _check_model_size(
    designs: Mapping[str, Design], responses: Mapping[str, Response], row_count: int
) -> None:
    count = 0
    for name, response in responses.items():
        predictors = FAMILIES[response.family].count_predictors(len(response.levels))
        count += predictors * (len(designs[name].features) + 1)
    if count > MAX_PARAMETERS:
        raise ModelError(
            f"The joint model would have {count:,} coefficients, and the limit is "
            f"{MAX_PARAMETERS:,}. Use fewer columns or levels, or shorter formulas in conditionals."
        )
    terms = max((len(design.features) for design in designs.values()), default=0)
    require_memory(
        8 * row_count * terms,
        f"A model of {terms:,} terms in {row_count:,} rows",
        "Use fewer of either.",
    )


def _find_blank_rows(table: Table) -> np.ndarray:
    names = [name for name, column in table.columns.items() if not column.derived]
    return np.all([table.get_missing_mask(name) for name in names], axis=0) & bool(names)


def _build_plan_notes(spec: ModelSpec, table: Table, modelled: set[str]) -> list[str]:
    notes = [*map(describe_recording, table.recordings), *describe_rules(table), *spec.notes]
    notes += describe_design_predictors(table)
    notes[:0] = describe_schedule(spec, table)
    blank = _find_blank_rows(table).sum()
    if blank:
        notes.append(f"Rows with no modelled value: {blank}. They are counted and imputed.")
    mentioned = dict.fromkeys([*spec.order, *spec.families, *spec.links, *spec.bounds])
    if complete := [name for name in mentioned if name not in modelled]:
        notes.append(f"Complete, and so not modelled: {', '.join(complete)}.")
    if len({table.measurement_levels.get(name) for name in spec.order}) > 1:
        notes.append("Coarser levels come first, and order holds within each level.")
    for group in table.groups:
        if once := [n for n in spec.columns if table.measurement_levels.get(n) == group]:
            notes.append(f"Measured once for each {group}: {', '.join(once)}.")
    if table.groups and (varying := [n for n in spec.columns if n not in table.measurement_levels]):
        notes.append(f"Measured in each row: {', '.join(varying)}.")
    if (visits := table.visit_layout) is not None and visits.withheld is not None:
        count = np.isfinite(visits.withheld).sum()
        notes.append(f"Outcomes observed after an event, and left out of the fit: {count}.")
    analysed = {n for formula in spec.outcomes for n in spec.rules.find_sources(formula.columns)}
    outside = [
        name
        for name in spec.columns
        if name not in {*analysed, *spec.auxiliary, *spec.auxiliary_predictors}
    ]
    if analysed and outside:
        notes.append(
            f"Only in conditionals: {', '.join(outside)}. This assumes no link to the outcome "
            "given its terms; a column in auxiliary needs no such assumption."
        )
    if spec.time:
        notes += describe_associations(spec)
    elif len(spec.outcomes) > 1 and not all(formula.survival for formula in spec.outcomes):
        notes.append("Given their terms, outcomes are linked only by any imputation models.")
    return notes
