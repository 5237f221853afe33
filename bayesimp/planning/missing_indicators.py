"""Missingness indicators: their columns, and what the data can say about models for them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesimp.data.frames import get_frame_column
from bayesimp.data.table import Column, Table
from bayesimp.errors import DataError, ModelError
from bayesimp.formula.expression import evaluate_expr
from bayesimp.planning.records import Plan


def add_missing_indicators(table: Table, indicators: Mapping[str, str]) -> Table:
    """Add a column of 0s and 1s for each missing(x). A censored cell is not missing."""
    columns = dict(table.columns)
    values = dict(table.values)
    levels = dict(table.measurement_levels)
    for name, source in indicators.items():
        if source in table.values:
            missing = table.get_missing_mask(source)
        else:
            missing = get_frame_column(table.frame, source).isna().to_numpy()
        if missing.all() or not missing.any():
            raise DataError(
                f"{name} is the same in every row, since {source!r} is "
                f"{'always' if missing.any() else 'never'} "
                f"missing{' (censored values do not count)' * (source in table.censoring_limits)}. "
                "Remove it."
            )
        if source in table.measurement_levels:
            levels[name] = table.measurement_levels[source]
        columns[name] = Column(name, "numeric", derived=True, indicates=source)
        values[name] = missing.astype(float)
    return replace(table, columns=columns, values=values, measurement_levels=levels)


def check_selection_models(plan: Plan, table: Table) -> None:
    """A term that is observed with only one value of the indicator needs the analyst's prior."""
    for conditional in plan.reported_conditionals[len(plan.outcomes) :]:
        indicator = table.values[conditional.column]
        unidentified = []
        slopes = conditional.parameters[conditional.intercept : conditional.coefficient_count]
        for feature, parameter in zip(conditional.features, slopes, strict=True):
            values = evaluate_expr(feature.expr, table.values)
            if np.array_equal(values, indicator) or np.array_equal(values, 1 - indicator):
                raise DataError(
                    f"In {conditional.formula!r}, {feature.name} predicts the left side exactly, "
                    "so its effect cannot be estimated. Remove the term."
                )
            if parameter.has_default_prior and len(np.unique(indicator[~np.isnan(values)])) < 2:
                unidentified.append(parameter.name)
        if unidentified:
            raise ModelError(
                f"The data cannot tell {', '.join(unidentified)}: the term is never seen where "
                f"{table.columns[conditional.column].indicates!r} is missing, so its effect would "
                "be identified only by the assumed shape of its distribution. Give a prior or a "
                f"fixed value, as in priors={{{unidentified[0]!r}: pm.Normal.dist(0.5, 0.2)}}."
            )
