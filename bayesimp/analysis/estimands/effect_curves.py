"""The linear predictor along one column, with the others held fixed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.column_roles import get_mean_features, has_levels
from bayesimp.analysis.estimands.expectation import compute_expectation, with_derived_response
from bayesimp.analysis.estimands.least_squares_means import get_outcome_factor
from bayesimp.analysis.estimands.ratios import get_ratio_measure
from bayesimp.analysis.rule_terms import collapse_free_rules
from bayesimp.analysis.summaries import compute_estimates
from bayesimp.data.table import Table
from bayesimp.data.value_encoding import encode_value
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.families.links import IDENTITY
from bayesimp.formula.expression import make_column
from bayesimp.formula.rule_evaluation import get_recorded_table
from bayesimp.planning.records import Conditional
from bayesimp.planning.trials import with_single_trial
from bayesimp.posterior import PosteriorDraws

GRID_POINTS = 100
MAX_CURVES = 7


@dataclass(frozen=True, eq=False)
class EffectCurves:
    """`curves` are tables of mean, sd, lower and upper over the `grid`, by name.

    With a `reference`, they are differences from that value of the column.
    """

    conditional: Conditional
    outcome_label: str  # the scale of the curves
    column: str
    grid: np.ndarray
    tick_labels: list[str]  # empty for a continuous column
    curves: dict[str, pd.DataFrame]
    reference: str | None
    fixed_values: dict[str, str]
    specified_columns: tuple[str, ...]  # the fixed columns that `at` names
    level: float


def compute_effect_curves(
    draws: PosteriorDraws, column: str, by: str | None, at: Any, outcome: str | None, level: float
) -> EffectCurves:
    if not draws.joint.plan.outcomes:
        raise ModelError("With no formula there are no effects. Give Model a formula.")
    factor = get_outcome_factor(draws, outcome)
    table = get_recorded_table(draws.table)
    conditional = collapse_free_rules(factor.conditional, draws.table)
    terms = [
        *(feature.expr for feature in get_mean_features(conditional)),
        *filter(None, [conditional.offset]),
    ]
    names = [name for name in table.columns if any(name in term.columns for term in terms)]
    if not isinstance(at := {} if at is None else at, Mapping):
        raise ModelError("at is a dict of columns and the values to hold them at.")
    for name in (name for name in [column, *filter(None, [by]), *at] if name not in names):
        raise ModelError(format_unknown_name_error("predictor", name, names))
    if by in (column, *at):
        raise ModelError(f"{by!r} is given twice. Choose another column for by.")
    categorical_columns = {name for name in names if has_levels(conditional, table, name)}
    fixed_codes = {
        name: _get_typical_value(table, name, name in categorical_columns, name == column)
        for name in names
    }
    fixed_codes |= {
        name: encode_value(table, name, value, name in categorical_columns)
        for name, value in at.items()
    }
    observed = np.unique(table.get_observed_values(column))
    grid = (
        observed
        if column in categorical_columns
        else np.union1d(np.linspace(observed[0], observed[-1], GRID_POINTS), fixed_codes[column])
    )
    mean_factor = _build_response_mean_factor(conditional, table)
    is_relative = mean_factor is None and conditional.family.link is not IDENTITY
    parameters = draws.parameters[..., factor.span].reshape(-1, factor.size)
    factor = Factor(conditional, table, 0, factor.size)
    curves = {}
    labels = conditional.response.labels[0 if mean_factor else 1 :]
    levels = [f"{conditional.column} = {label}" for label in labels]
    for title, setting in _select_by_values(table, by, by in categorical_columns).items():
        columns = {
            name: np.full(len(grid), value) for name, value in (fixed_codes | setting).items()
        }
        rows = RowView({**columns, column: grid}, np.arange(len(grid)))
        eta = factor.compute_fixed_eta(parameters, rows)
        if not np.isfinite(eta).all():
            raise ModelError(f"A term of {conditional.formula!r} is undefined here. Change at.")
        if mean_factor:
            eta = compute_expectation(
                mean_factor,
                mean_factor.append_predictors(eta, parameters, rows),
                parameters[:, mean_factor.auxiliary_span, None],
            )
        elif is_relative:
            eta = eta - eta[..., grid == fixed_codes[column]]
        for k, part in enumerate(np.moveaxis(eta, 0, -1)):
            name = ", ".join(filter(None, [levels[k] if eta.shape[1] > 1 else "", title]))
            curves[name] = pd.DataFrame(compute_estimates(part, level))
    if len(curves) > 3 * MAX_CURVES:
        raise ModelError(f"That would be {len(curves)} curves. Merge levels, or use contrast.")
    fixed_labels = {
        name: _format_value(table, name, value) for name, value in fixed_codes.items() if name != by
    }
    reference = fixed_labels.pop(column)
    ticks = (
        [_format_value(table, column, value) for value in grid]
        if column in categorical_columns
        else []
    )
    # Differences depend only on the columns that share a term with this one.
    interacting_columns = {
        name for term in terms if column in term.columns for name in term.columns
    }
    fixed_labels = {
        name: text
        for name, text in fixed_labels.items()
        if name in interacting_columns or not is_relative
    }
    return EffectCurves(
        conditional=conditional,
        outcome_label=mean_factor.name if mean_factor else conditional.response.label,
        column=column,
        grid=grid,
        tick_labels=ticks,
        curves=curves,
        reference=reference if is_relative else None,
        fixed_values=fixed_labels,
        specified_columns=tuple(at),
        level=level,
    )


def _build_response_mean_factor(conditional: Conditional, table: Table) -> Factor | None:
    """The outcome's factor, if its mean is not the linear predictor and no ratio describes it."""
    response = conditional.response
    is_composite = conditional.family.has_composite_mean and response.expr == make_column(
        response.column
    )
    lacks_ratio = (
        response.link is not None
        and conditional.family.link is not IDENTITY
        and get_ratio_measure(conditional)[0] is None
    )
    if is_composite or lacks_ratio or np.isfinite(response.truncation).any():
        return Factor(with_single_trial(with_derived_response(conditional, table)), table, 0, 0)
    return None


def _get_observed_values(table: Table, name: str) -> np.ndarray:
    values = table.proxy_table.values[name][table.get_representative_mask(name)]
    return values[~np.isnan(values)]


def _compute_rounded_quantile(values: np.ndarray, probability: float) -> float:
    """Rounded, so that a short label is exact."""
    value = float(np.quantile(values, probability))
    scale = min(values.std() or 1, abs(value) or 1)
    return float(
        np.clip(round(value, 2 - int(np.floor(np.log10(scale)))), values.min(), values.max())
    )


def _get_typical_value(table: Table, name: str, is_categorical: bool, is_varied: bool) -> float:
    """The median, or the mode of a categorical column. The varied column gets its first level."""
    if not is_categorical:
        return _compute_rounded_quantile(_get_observed_values(table, name), 0.5)
    levels, counts = np.unique(_get_observed_values(table, name), return_counts=True)
    return float(levels[0 if is_varied else counts.argmax()])


def _select_by_values(
    table: Table, by: str | None, is_categorical: bool
) -> dict[str, dict[str, float]]:
    if by is None:
        return {"": {}}
    values = _get_observed_values(table, by)
    by_values = np.unique(
        values
        if is_categorical
        else [_compute_rounded_quantile(values, p) for p in (0.1, 0.5, 0.9)]
    )
    if len(by_values) > MAX_CURVES:
        raise ModelError(
            f"{by!r} has {len(by_values)} levels, and by takes {MAX_CURVES}. Choose one with at."
        )
    return {f"{by} = {_format_value(table, by, value)}": {by: value} for value in by_values}


def _format_value(table: Table, name: str, value: float) -> str:
    levels = table.columns[name].levels
    return levels[int(value)] if levels else f"{value:.12g}"
