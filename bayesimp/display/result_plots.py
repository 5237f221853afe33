"""Selects the rows or columns of a result that a plot shows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayesimp.analysis.complete_cases import find_complete_rows
from bayesimp.analysis.estimands.group_effects import summarize_group_effects
from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.posterior_cache import FitResult
from bayesimp.display.chain_plots import plot_chains
from bayesimp.display.check_plots import plot_checks
from bayesimp.display.coefficient_plots import plot_coefficients
from bayesimp.display.group_effect_plots import plot_group_effects
from bayesimp.display.plot_style import MAX_PANELS, VariableLabels
from bayesimp.errors import DataError, ModelError, format_unknown_name_error
from bayesimp.inference.diagnostics import r_hat
from bayesimp.planning.records import Plan
from bayesimp.planning.user_priors import find_row_index
from bayesimp.sensitivity.shifted_result import ShiftedResult
from bayesimp.spec.value_types import to_string_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Names = str | Sequence[str] | None


def plot_result_coefficients(
    result: FitResult, rows: Names, *, complete_cases: bool, shared: bool, level: float
) -> Figure:
    summary = result.build_summary(level)
    names = list(summary.index)
    default_names = (_list_slopes(result.plan) if shared else []) or names
    selected_names = _select_row_names(rows, names) or default_names[:MAX_PANELS]
    if not selected_names:
        raise ModelError("This model's summary has no rows to draw.")
    complete_count = int(find_complete_rows(result.plan, result.draws.table).sum())
    row_count = result.plan.row_count + result.plan.copied_row_count
    suffix = ", shifted" if isinstance(result, ShiftedResult) else ""
    summaries = {f"all {row_count:,} rows{suffix}": summary}
    has_measurement_error = bool(result.draws.table.recordings)
    if complete_cases and (complete_count < row_count or has_measurement_error):
        label = f"{complete_count:,} complete rows"
        if has_measurement_error:
            label += ", uncorrected"
        try:
            summaries[label] = result.fit_complete_cases().build_summary(level)
        except DataError as error:
            warn_user(f"The complete cases are not drawn. {error}")
    remark = f"Means and {level * 100:g}% intervals"
    if not rows and selected_names != default_names:
        remark += f", for {len(selected_names)} of {len(default_names)} rows"
    labels = VariableLabels(result.draws.table.frame)
    return plot_coefficients(summaries, selected_names, labels, shared, remark)


def _list_slopes(plan: Plan) -> list[str]:
    """The coefficients of the formulas' terms, without intercepts, cuts or scale parameters."""
    names = []
    for outcome in plan.outcomes:
        starts = [index * outcome.coefficient_count for index in range(outcome.predictor_count)]
        regressions = [(start + outcome.intercept, len(outcome.features)) for start in starts]
        regressions += [
            (each.first_parameter + each.intercept, len(each.features))
            for each in outcome.parameter_regressions
        ]
        for start, count in regressions:
            names += [parameter.name for parameter in outcome.parameters[start : start + count]]
    return names


def plot_result_group_effects(
    result: FitResult, group: str | None, terms: Names, level: float
) -> Figure:
    effects = summarize_group_effects(result.draws, group, level)
    labels = VariableLabels(result.draws.table.frame)
    return plot_group_effects(effects, to_string_list("terms", terms), labels, level)


def plot_result_chains(result: FitResult, kind: str, rows: Names) -> Figure:
    """`kind` is "trace" or "rank". Of too many rows, those of largest R-hat are plotted."""
    draws = result.draws
    stride = 1 if result.plan.outcomes else draws.stride
    parameters = draws.get_unreported_parameters()
    chains = {name: each[:, ::stride] for name, each in parameters.items()} | result.draws_by_row
    names = _select_row_names(rows, list(chains)) or list(result.draws_by_row)
    varying_names = [name for name in names if np.ptp(chains[name]) > 0]
    if not varying_names:
        raise ModelError("These rows are the same in every draw, so they have no chains.")
    r_hats = r_hat(np.array([chains[name] for name in varying_names]))
    selected_names = [varying_names[index] for index in sorted(np.argsort(-r_hats)[:MAX_PANELS])]
    remark = ""
    if len(selected_names) < len(varying_names):
        remark = f"The {len(selected_names)} of {len(varying_names)} with the largest R-hat"
    labels = VariableLabels(draws.table.frame)
    labelled_chains = {labels(name): chains[name] for name in selected_names}
    return plot_chains(kind, labelled_chains, draws.statistics.get("diverging"), remark)


def plot_result_checks(result: FitResult, columns: Names) -> Figure:
    checks = {check.name: check for check in result.checks}
    names = to_string_list("columns", columns) or list(checks)
    for name in names or [""]:
        if name not in checks:
            raise ModelError(format_unknown_name_error("checked column", name, checks))
    return plot_checks([checks[name] for name in names])


def _select_row_names(rows: Names, names: Sequence[str]) -> list[str]:
    matches = (names[find_row_index(row, names)] for row in to_string_list("rows", rows))
    selected_names = list(dict.fromkeys(matches))
    if len(selected_names) > MAX_PANELS:
        raise ModelError(f"A figure holds at most {MAX_PANELS} rows. Draw them in parts.")
    return selected_names
