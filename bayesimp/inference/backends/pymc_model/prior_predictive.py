"""Draws from the priors of the analysis model, and of the data that they imply."""

import logging
from collections.abc import Mapping
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.compile import Mode

from bayesimp.data.table import Table
from bayesimp.inference.backends.pymc_model.builder import NameFormatter, open_model
from bayesimp.memory_check import require_memory
from bayesimp.planning.records import Conditional, Plan
from bayesimp.spec.prior_predictive import PriorPredictiveOptions


def _select_conditionals(plan: Plan) -> list[Conditional]:
    """The reported conditionals with their recordings and ancestors, or else all."""
    required = {each.column for each in plan.reported_conditionals or plan.conditionals}
    required |= {c.column for c in plan.measurement_models if not required.isdisjoint(c.parents)}
    for conditional in reversed(plan.conditionals):
        if conditional.column in required:
            required |= conditional.parents
    return [conditional for conditional in plan.conditionals if conditional.column in required]


def sample_prior_predictive(
    plan: Plan, table: Table, options: PriorPredictiveOptions, format_name: NameFormatter
) -> tuple[xr.DataTree, Mapping[str, str]]:
    """The draws, and the name of each column's observed variable in them."""
    conditionals = _select_conditionals(plan)
    # Each cell has a value as a variable and one in its completed column.
    values_per_draw = 2 * len(table) * len(conditionals) + len(plan.parameter_names)
    require_memory(
        2 * options.draws * values_per_draw,
        f"A prior predictive sample of {options.draws:,} draws",
        "Lower draws.",
    )
    with open_model(plan, table, conditionals, format_name) as builder:
        for conditional in conditionals:
            builder.add_factor(conditional)
        # Interpreting the graph and its inner graphs takes less time than compiling them would.
        with (
            np.errstate(all="ignore"),
            pytensor.config.change_flags(mode="FAST_COMPILE"),
            patch.object(logging.getLogger("pymc.sampling.forward"), "disabled", True),
        ):
            result = pm.sample_prior_predictive(
                options.draws, random_seed=options.seed, compile_kwargs={"mode": Mode("py", None)}
            )
    return result, builder.observed_names
