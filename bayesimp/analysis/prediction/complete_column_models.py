"""Conditionals for columns that were complete in the fit, and have missing values in new rows.

Such columns come first in the joint model and were observed throughout. So the posterior of their
conditionals is independent of the fit's, and can be found afterwards from the same rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.column_roles import get_categorical_columns
from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.analysis.notices import warn_user
from bayesimp.data.table import Table
from bayesimp.errors import ConvergenceWarning, DataError, Error
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.formula.design import Feature
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.inference.complete_data_sampler import CHAIN_COUNT, CompleteDataSampler
from bayesimp.inference.initialization import initialize_sampler
from bayesimp.inference.initialization_priors import is_wide
from bayesimp.inference.settings import resolve_settings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.planning.builder import plan_model
from bayesimp.planning.model_spec import parse_model_spec
from bayesimp.planning.records import Conditional
from bayesimp.planning.term_domains import infer_domains
from bayesimp.selection.joint_model import select_conditionals
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.sampling import SamplingOptions

SAMPLING_ROUNDS = 20
DRAW_COUNT = SAMPLING_ROUNDS * CHAIN_COUNT


def check_imputable(joint: JointModel, names: Sequence[str], new_table: Table) -> None:
    """Refuse to impute an exposure, or an arm that has a separate covariance."""
    conditionals = joint.plan.conditionals
    required = {name for c in conditionals if c.offset for name in c.offset.columns}
    required -= {
        name for c in joint.plan.outcomes for f in c.all_features for name in f.expr.columns
    }
    required |= {c.serial.by for c in conditionals if c.serial and c.serial.by}
    for name in required.intersection(names):
        raise DataError(
            f"{name!r} is missing in {new_table.format_rows(np.isnan(new_table.values[name]))}, "
            "and an offset or a covariance needs it. Give it a value."
        )


def fit_added_conditionals(
    joint: JointModel,
    names: Sequence[str],
    predictors: Sequence[str],
    rng: np.random.Generator,
    given: ModelOptions | None = None,
) -> tuple[list[Conditional], np.ndarray]:
    """Coarser levels first, with draws of their parameters. `predictors` include the `names`.

    `given` has the user's `conditionals`, `family` and `bounds`, which override the defaults.
    """
    table = joint.table
    conditionals: list[Conditional] = []
    parameter_draws = []
    for level in [*table.groups, None]:
        if not (
            level_names := [name for name in names if table.measurement_levels.get(name) == level]
        ):
            continue
        level_predictors = [
            name
            for name in predictors
            if table.is_nested_in(level, table.measurement_levels.get(name))
        ]
        rows = np.flatnonzero(table.get_representative_mask(level_names[0]))
        try:
            fitted = _plan_added_conditionals(joint, level_names, level_predictors, rows, given)
        except Error as error:
            if given is not None:  # there are no new rows yet
                raise
            raise DataError(
                f"{', '.join(level_names)} had no missing values in the fit, and a model for the "
                f"new ones could not be made. Fill them in. ({error})"
            ) from None
        conditionals += fitted.plan.conditionals
        if any(map(is_wide, fitted.plan.conditionals)):
            observed_table = fitted.table.select_rows(np.arange(len(rows)))
            parameter_draws.append(_sample_with_nuts(JointModel(fitted.plan, observed_table), rng))
            continue
        observed_rows = RowView(fitted.table.values, np.arange(len(rows)))
        for factor, mode in zip(fitted.factors, initialize_sampler(fitted).modes, strict=True):
            sampler = CompleteDataSampler(mode.unconstrained, rng)
            parameter_draws.append(sampler.draw_parameters(factor, observed_rows, SAMPLING_ROUNDS))
    return conditionals, rng.permutation(np.hstack(parameter_draws))


def _sample_with_nuts(joint: JointModel, rng: np.random.Generator) -> np.ndarray:
    """`DRAW_COUNT` parameter draws, for models so wide that the mode is no useful center."""
    from bayesimp.inference.run import sample_posterior

    seed = int(rng.integers(2**32))
    settings = resolve_settings(SamplingOptions(seed=seed, ess=DRAW_COUNT, sampler="nuts"))
    with limit_blas_threads():
        result = sample_posterior(StateLayout(joint), settings)
    for problem in result.problems:
        warn_user(
            f"The model for {', '.join(joint.by_name)}, which had no missing values in the fit, "
            f"may not have converged. Fill them in to avoid it. ({problem})",
            ConvergenceWarning,
        )
    parameters = result.draws.parameters
    indices = select_spaced_draws(parameters.shape[:2], DRAW_COUNT)
    return parameters.reshape(-1, joint.size)[indices]


def _plan_added_conditionals(
    joint: JointModel,
    names: Sequence[str],
    predictors: Sequence[str],
    rows: np.ndarray,
    given: ModelOptions | None,
) -> JointModel:
    """What "auto" chooses for these columns. An appended row makes each one incomplete."""
    table = joint.table
    conditionals = joint.plan.conditionals
    data = dict[str, Any]()
    for name in (name for name in predictors if name in names or np.ptp(table.values[name][rows])):
        values = table.values[name][rows]
        if given is not None and len(names) > 2:
            # A copy of the first row for each of a whole table's columns would distort the
            # selection. Two rows that each observe one column make all of them incomplete too.
            appended = [values[0] if other == name else np.nan for other in names[:2]]
        else:
            appended = [np.nan if other == name else values[0] for other in names]
        values = np.append(values, appended)
        if (column := table.columns[name]).levels:
            codes = np.nan_to_num(values, nan=-1).astype(int)
            values = pd.Categorical.from_codes(codes, column.levels, column.kind == "ordinal")
        data[name] = values
    categorical_columns = {
        name for conditional in conditionals for name in get_categorical_columns(conditional)
    }
    domains = infer_domains((Feature("", term) for c in conditionals for term in c.terms), table)
    family = {}
    bounds = {}
    for name in (name for name in names if not table.columns[name].levels):
        if name in categorical_columns:
            family[name] = "categorical"
        elif name in domains and len(np.unique(table.values[name])) > 2:
            bounds[name] = domains[name].interval
            if domains[name].has_log_or_root and bounds[name][0] == 0 < table.values[name].min():
                family[name] = "lognormal"
    method = "auto"
    if given is not None and isinstance(given.family, dict):
        family |= {name: each for name, each in given.family.items() if name in names}
    if given is not None:
        method = str(given.conditionals)
        for name, (lower, upper) in (given.bounds or {}).items():
            if name in names:
                domain = bounds.get(name, (lower, upper))
                bounds[name] = max(lower, domain[0]), min(upper, domain[1])
    is_single_categorical = len(data) == 1 and table.columns[names[0]].levels
    formulas = [f"{quote_if_needed(names[0])} ~ 1"] if is_single_categorical else method
    options = ModelOptions.from_arguments(family=family, conditionals=formulas, bounds=bounds)
    request = parse_model_spec(options, list(data))
    return JointModel(*plan_model(request, pd.DataFrame(data), select_conditionals))
