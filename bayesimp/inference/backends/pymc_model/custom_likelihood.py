"""The joint model, with the user's PyMC code in place of the outcomes' conditionals."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.data.table import Table
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.inference.backends.pymc_model.builder import ModelBuilder, NameFormatter, open_model
from bayesimp.inference.backends.pymc_model.tensors import to_float_tensor
from bayesimp.numerics.namespace import Array
from bayesimp.planning.records import Conditional, Plan

type Likelihood = Callable[[Mapping[str, Any]], Any]


class _LikelihoodColumns(dict[str, Any]):
    """The argument of a likelihood, with an error that says which columns exist."""

    def __missing__(self, name: str) -> Any:
        message = format_unknown_name_error("column", name, self)
        raise ModelError(f"{message} A likelihood can read the columns of the model's formula.")


def build_custom_model(
    plan: Plan, table: Table, likelihood: Likelihood, format_name: NameFormatter
) -> pm.Model:
    if not callable(likelihood):
        raise ModelError(
            "likelihood must be a function that takes the columns and adds PyMC variables, "
            f"not {type(likelihood).__name__}."
        )
    for name in plan.derived_outcomes:
        raise ModelError(
            f"The outcome {name!r} is derived, so the models of its parts are its likelihood. "
            "Remove it from derived to replace that."
        )
    earlier, later = _split_conditionals(plan)
    with open_model(plan, table, [*earlier, *later], format_name) as builder:
        builder.names.get_level_dimension(None)
        for conditional in earlier:
            builder.add_factor(conditional)
        model = builder.model
        factor_count = len(model.observed_RVs) + len(model.potentials)
        result = likelihood(_collect_columns(builder, plan, table, later))
        if len(model.observed_RVs) + len(model.potentials) == factor_count:
            raise ModelError(
                "likelihood added no observed variable and no potential. Create one in it, as in "
                "pm.Normal('y', mu, sigma, observed=columns['y']), and open no other pm.Model."
            )
        for outcome in plan.outcomes:
            children = [each.column for each in later if outcome.column in each.parents]
            if children and np.isnan(table.values[outcome.column]).any():
                builder.completed[outcome.column] = _read_completed_outcome(
                    result, outcome.column, children, plan, table
                )
        for conditional in later:
            builder.add_factor(conditional)
        builder.add_rules()
    return model


def _split_conditionals(plan: Plan) -> tuple[list[Conditional], list[Conditional]]:
    """The conditionals that depend on no outcome, and the others. Outcomes are in neither."""
    dependent = {outcome.column for outcome in plan.outcomes}
    earlier: list[Conditional] = []
    later: list[Conditional] = []
    for conditional in plan.conditionals:
        if conditional.role == "outcome":
            continue
        if dependent.isdisjoint(conditional.parents):
            earlier.append(conditional)
        else:
            later.append(conditional)
            dependent.add(conditional.column)
    return earlier, later


def _collect_columns(
    builder: ModelBuilder, plan: Plan, table: Table, later: list[Conditional]
) -> Mapping[str, Any]:
    outcomes = {outcome.column for outcome in plan.outcomes}
    excluded = {conditional.column for conditional in later}
    columns = _LikelihoodColumns()
    for name, column in table.columns.items():
        if column.derived or name in excluded:
            continue
        if name in outcomes:
            columns[name] = table.values[name].copy()
        elif name in table.rules:
            if builder.has_inputs(table.rules[name].value):
                values = builder.evaluate_rule(table.rules[name])
                columns[name] = (
                    pt.nan_to_num(values, -1).astype("int64") if column.levels else values
                )
        else:
            values = to_float_tensor(builder.completed.get(name, table.values[name]))
            columns[name] = values.astype("int64") if column.levels else values
    for group, clusters in table.groups.items():
        builder.names.get_level_dimension(group)
        columns.setdefault(group, pt.constant(clusters.codes.astype("int64")))
    return columns


def _read_completed_outcome(
    result: Any, outcome: str, children: list[str], plan: Plan, table: Table
) -> Array:
    """The outcome's data, with the tensor that the likelihood returned in its missing cells."""
    if isinstance(result, Mapping):
        result = result.get(outcome)
    elif len(plan.outcomes) > 1:
        result = None
    is_vector = isinstance(result, pt.TensorVariable) and result.ndim == 1
    if not is_vector or result.type.shape[0] not in (None, len(table)):
        expected = "it" if len(plan.outcomes) == 1 else "a dict by outcome with it"
        raise ModelError(
            f"The models of {', '.join(children)} read the incomplete outcome {outcome!r}, so "
            f"likelihood must return {expected} as a tensor of {len(table)} rows, in the column's "
            "units. A PyMC variable whose observed data contain NaN is such a tensor."
        )
    values = table.values[outcome]
    return pt.where(np.isnan(values), to_float_tensor(result), np.nan_to_num(values))
