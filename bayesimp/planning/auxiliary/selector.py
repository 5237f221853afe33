"""Extension of a model specification by the auxiliary variables that the data call for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesimp.data.clusters import add_measurement_levels
from bayesimp.data.table import Column, Table
from bayesimp.errors import Error
from bayesimp.formula.expression import evaluate_expr
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.auxiliary.candidates import (
    build_baseline_table,
    encode_candidate,
    get_unused_columns,
    is_identifier_or_text,
    iter_sort_keys,
    sample_rows,
)
from bayesimp.planning.auxiliary.dependence import is_function_of
from bayesimp.planning.auxiliary.eligibility import find_exclusion_reason, is_cluster_id
from bayesimp.planning.auxiliary.forward_selection import (
    MIN_OBSERVED_ROWS,
    ForwardSelection,
    Relevance,
)
from bayesimp.planning.cause_hazards import build_any_cause_outcome
from bayesimp.planning.event_causes import find_status_levels
from bayesimp.planning.measurement_error.true_values import iter_recorded_values
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.model_table import build_model_table
from bayesimp.planning.rules.partial_totals import count_partial_totals
from bayesimp.planning.survival import (
    add_survival_columns,
    format_survival_column,
    get_status_column,
)
from bayesimp.planning.triage.relations import find_linear_sources
from bayesimp.planning.triage.undeclared_skips import has_skipped_cells

MAX_AUXILIARY_COUNT = 8
# A column that does not predict missingness is taken only while there are fewer than this many.
MAX_PROXY_COUNT = 3
MIN_ROWS_PER_AUXILIARY = 15
# The number of relevant columns after which the search stops, and of those that a note lists.
MAX_EXAMINED_COUNT = 40
MAX_LISTED_COUNT = 6
MAX_TARGET_COUNT = 20
MIN_SAMPLE_SIZE = 2_000
MAX_SAMPLE_SIZE = 10_000
MAX_SAMPLED_CELLS = 2_000_000
# The cost of one regression for each target, in multiplications.
MAX_REGRESSION_COST = 5e8

EXCLUSION_NOTE_PREFIX = "Related to the missing values, but not auxiliary: "


def plan_with_auxiliaries[T](
    spec: ModelSpec, table: Table, frame: pd.DataFrame, plan_table: Callable[[ModelSpec, Table], T]
) -> T:
    """Call `plan_table` on `spec` with the selected columns, omitting any with which it raises.

    `table` is built from `spec` and `frame`. An error that no selected column causes propagates.
    """
    selector = AuxiliarySelector(spec, build_baseline_table(spec, table))
    selector.select_columns()

    def plan_extended(selected: Sequence[Relevance]) -> T:
        extended = selector.extend_spec(selected)
        is_extended = extended.columns != spec.columns
        return plan_table(extended, build_model_table(extended, frame) if is_extended else table)

    if not selector.selected:
        return plan_extended([])
    with suppress(Error):
        return plan_extended(selector.selected)
    plan_extended([])
    accepted: list[Relevance] = []
    for relevance in selector.selected:
        try:
            plan_extended([*accepted, relevance])
        except Error:
            selector.exclusion_reasons[relevance.candidate] = "it cannot be modelled as it is"
        else:
            accepted.append(relevance)
    return plan_extended(accepted)


class AuxiliarySelector:
    """Sorts the relevant columns into `selected`, `predictors` and `exclusion_reasons`."""

    def __init__(self, spec: ModelSpec, table: Table) -> None:
        self._spec = spec
        self._table = table.proxy_table
        self._recorded_values = [values for _, values in iter_recorded_values(table)]
        self.selected: list[Relevance] = []
        self.predictors: list[Relevance] = []
        self.exclusion_reasons: dict[str, str] = {}
        self._sampled_columns: list[SampledColumn] = []

    def select_columns(self) -> None:
        spec = self._spec
        table = self._table
        masks = {name: table.get_missing_mask(name) for name in sorted(spec.columns)}
        targets = sorted((n for n in masks if masks[n].any()), key=lambda n: -masks[n].sum())
        targets = targets[:MAX_TARGET_COUNT]
        if not targets or not (columns := get_unused_columns(spec, table.frame)):
            return
        sample_size = _compute_sample_size(table, len(columns), len(targets))
        rows = sample_rows(iter_sort_keys(table, columns), len(table), sample_size)
        encoded = [encode_candidate(name, series.take(rows)) for name, series in columns.items()]
        sampled = dict(filter(None, encoded))
        is_blank = np.all([mask[rows] for mask in masks.values()], axis=0)
        for values in sampled.values():
            is_blank &= np.isnan(values)
        rows = rows[~is_blank]
        candidates = {c.name: SampledColumn(c, values[~is_blank]) for c, values in sampled.items()}
        modelled = _sample_modelled_columns(spec, table, rows)
        self._sampled_columns = [*modelled, *candidates.values()]
        sampled_masks = {
            name: masks[name][rows]
            for name in targets
            if masks[name][rows].any()
            and np.isfinite(table.values[name][rows]).sum() >= MIN_OBSERVED_ROWS
        }
        groups = [clusters.codes[rows] for clusters in table.groups.values()]
        search = ForwardSelection(modelled, sampled_masks, candidates, groups)
        for _, relevance in zip(range(MAX_EXAMINED_COUNT), search, strict=False):
            name = relevance.candidate
            if self._classify_column(relevance, columns[name], rows, [*search.modelled.values()]):
                search.add_covariate(candidates[name])

    def _classify_column(
        self,
        relevance: Relevance,
        series: pd.Series,
        rows: np.ndarray,
        modelled: Sequence[SampledColumn],
    ) -> bool:
        """Check the column in every row, and return whether it joins the model."""
        name = relevance.candidate
        encoded = encode_candidate(name, series)
        if encoded is None or is_identifier_or_text(encoded[0], series, self._table):
            return False
        column, values = encoded
        try:
            table = add_measurement_levels(replace(self._table, values={name: values}), [name], {})
        except Error:
            self.exclusion_reasons[name] = "whether it varies within clusters is unclear"
            return False
        values = table.values[name]
        level = table.measurement_levels.get(name)
        cells = values[table.get_representative_mask(name)]
        candidate = SampledColumn.from_table(table, column, rows)
        target = next(each for each in modelled if each.column.name == relevance.target)
        if level is None and not column.levels and is_cluster_id(candidate, target):
            return False
        reason = (
            find_exclusion_reason(candidate, cells, modelled, self._spec)
            or self._find_proportion_reason(candidate, rows)
            or self._find_skip_reason(name)
            or self._find_partial_total_reason(candidate)
            or self._find_recording_reason(candidate, rows)
            or self._find_structural_reason(level, bool(np.isnan(cells).any()), relevance)
            or self._find_size_reason(relevance, len(cells))
        )
        if reason:
            self.exclusion_reasons[name] = reason
            return False
        if self._can_follow_outcome(level) and not relevance.is_nonlinear:
            self.selected.append(relevance)
        else:
            self.predictors.append(relevance)
        return True

    def _find_proportion_reason(self, candidate: SampledColumn, rows: np.ndarray) -> str | None:
        """A binomial response's proportion is no linear function of its successes and trials."""
        values = self._table.values
        for name, trials in self._spec.trials.items():
            proportions = values[name] / np.maximum(evaluate_expr(trials, values), 1)
            if is_function_of(candidate, [SampledColumn(Column("", "numeric"), proportions[rows])]):
                return "a function of modelled columns"
        return None

    def _find_recording_reason(self, candidate: SampledColumn, rows: np.ndarray) -> str | None:
        """A column that is computed from a recording shares its error."""
        for values in self._recorded_values:
            if is_function_of(candidate, [SampledColumn(Column("", "numeric"), values[rows])]):
                return "a function of values that are measured with error"
        return None

    def _find_partial_total_reason(self, candidate: SampledColumn) -> str | None:
        """Such a total depends on which parts are missing, and not on their values."""
        numbers = [
            each.values
            for each in self._sampled_columns
            if not each.column.levels and each.column.name != candidate.column.name
        ]
        parts = [] if candidate.column.levels else find_linear_sources(candidate.values, numbers)
        if parts and count_partial_totals(candidate.values, parts):
            return "a total of observed parts"
        return None

    def _find_skip_reason(self, name: str) -> str | None:
        if self._spec.roles.get(name) != "variable" and has_skipped_cells(name, self._table.frame):
            return "it does not apply in some rows; list it in auxiliary to take it"
        return None

    def _can_follow_outcome(self, level: str | None) -> bool:
        """A cluster-level conditional cannot read missing values that vary within its clusters."""
        table = self._table
        return self._spec.repeated is None and all(
            table.is_nested_in(level, table.measurement_levels.get(name))
            for name in self._spec.columns
            if np.isnan(table.values[name]).any()
        )

    def _find_structural_reason(
        self, level: str | None, is_incomplete: bool, relevance: Relevance
    ) -> str | None:
        if self._spec.selection:
            return "none is chosen beside a selection model"
        if self._spec.repeated and level is None:
            return "it varies between visits, so treatment or an event may affect it"
        is_adaptable = len(self._spec.adaptable_outcomes) == len(self._spec.outcomes)
        if relevance.predicts_missingness and not is_incomplete and is_adaptable:
            return None  # where it cannot be auxiliary, it can predict in the imputation models
        if not self._can_follow_outcome(level):
            return f"it is measured once for each {level}; consider it for the formula"
        # Given a column that depends on its square, a candidate is bimodal. A conditional that
        # misses that adds bias.
        return f"its effect on {relevance.target} is not linear" if relevance.is_nonlinear else None

    def _find_size_reason(self, relevance: Relevance, cell_count: int) -> str | None:
        observed_count = np.count_nonzero(
            self._table.get_representative_mask(relevance.target)
            & ~np.isnan(self._table.values[relevance.target])
        )
        max_count = min(
            MAX_AUXILIARY_COUNT if relevance.predicts_missingness else MAX_PROXY_COUNT,
            max(min(int(observed_count), cell_count) // MIN_ROWS_PER_AUXILIARY, 1),
        )
        is_full = len(self.selected) + len(self.predictors) >= max_count
        return "stronger columns were taken first" if is_full else None

    def extend_spec(self, selected: Sequence[Relevance]) -> ModelSpec:
        """The specification with `selected` as auxiliary variables, and notes that say why."""
        spec = self._spec
        names = tuple(relevance.candidate for relevance in selected)
        predictors = tuple(relevance.candidate for relevance in self.predictors)
        notes = []
        if chosen := [*selected, *self.predictors]:
            notes.append(
                f"Auxiliary variables chosen: {'; '.join(map(_describe_relevance, chosen))}. "
                "They are imputed and saved with the fit; auxiliary=[] selects none."
            )
        if self.exclusion_reasons:
            notes.append(_format_exclusion_note(self.exclusion_reasons))
        return replace(
            spec,
            columns=spec.columns + names + predictors,
            auxiliary=spec.auxiliary + names,
            automatic_auxiliaries=names + predictors,
            auxiliary_predictors=spec.auxiliary_predictors + predictors,
            notes=(*spec.notes, *notes),
            selects_auxiliary=False,
        )


def _compute_sample_size(table: Table, candidate_count: int, target_count: int) -> int:
    term_count = sum(len(column.levels) or 4 for column in table.columns.values())
    size = min(
        MAX_SAMPLED_CELLS / candidate_count, MAX_REGRESSION_COST / (target_count * term_count**2)
    )
    return int(np.clip(size, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))


def _sample_modelled_columns(
    spec: ModelSpec, table: Table, rows: np.ndarray
) -> list[SampledColumn]:
    """A survival outcome enters as its status, its time and its cumulative hazard."""
    names = set(spec.columns)
    if survival := spec.survival:
        with suppress(Error):  # planning reports it
            if levels := find_status_levels(survival, table):
                outcome = next(formula for formula in spec.outcomes if formula.survival)
                any_cause, table = build_any_cause_outcome(outcome, levels, table)
                survival = any_cause.survival or survival
            table = add_survival_columns(table, survival, survival.columns, False)
            parts = ("event", "right", "hazard")
            names.update(format_survival_column(survival.text, part) for part in parts)
            names.update(filter(None, [get_status_column(survival)]))
    categorical = spec.get_categorical_columns()
    columns = (table.columns[name] for name in sorted(names))
    return [
        SampledColumn.from_table(
            table, replace(column, kind="nominal") if column.name in categorical else column, rows
        )
        for column in columns
    ]


def _describe_relevance(relevance: Relevance) -> str:
    suffix = " and its missingness" if relevance.predicts_missingness else ""
    return f"{relevance.candidate}, which predicts {relevance.target}{suffix}"


def _format_exclusion_note(reasons: Mapping[str, str]) -> str:
    names_by_reason: dict[str, list[str]] = {}
    for name in list(reasons)[:MAX_LISTED_COUNT]:
        names_by_reason.setdefault(reasons[name], []).append(name)
    parts = [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]
    if len(reasons) > MAX_LISTED_COUNT:
        parts.append(f"and {len(reasons) - MAX_LISTED_COUNT} more")
    return f"{EXCLUSION_NOTE_PREFIX}{'; '.join(parts)}."
