"""The factor of each column's recordings, given its true value."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from bayesimp.data.frames import get_frame_column
from bayesimp.data.recordings import Recording
from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import ModelError
from bayesimp.families.parameters import Parameter
from bayesimp.families.priors import Prior
from bayesimp.families.slope_priors import SLOPE_PRIOR_SCALE
from bayesimp.formula.design import Feature, build_design
from bayesimp.formula.expression import (
    ONE,
    Expr,
    apply_operation,
    evaluate_expr,
    make_column,
    make_constant,
)
from bayesimp.formula.parser import build_main_effects_formula
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.planning.conditional_parameters import (
    INTERCEPT_PRIOR_SCALE,
    FeatureEvaluator,
    plan_conditional,
)
from bayesimp.planning.measurement_error.moments import MIN_PAIRED_ROWS, estimate_sigma
from bayesimp.planning.records import Conditional, Response

# The level of the tests that replicates differ by a mean of 0, and by a constant variance.
REPLICATE_TEST_LEVEL = 1e-3


def get_true_term(recording: Recording) -> Feature:
    """The true value on the scale of the error."""
    label = quote_if_needed(recording.column)
    column = make_column(recording.column)
    if recording.is_log:
        return Feature(f"log({label})", apply_operation("log", column))
    return Feature(label, column)


def plan_recording_response(recording: Recording, table: Table) -> Response:
    name = recording.mean_column
    column = make_column(name)
    observed = table.get_observed_values(name)
    if not recording.is_misclassified:
        reason = _describe_source(recording)
        scale = float(observed.std())
        return Response(name, name, "recording", reason, column, inverse=column, scale=scale)
    values = tuple(np.unique(observed).tolist())
    levels = table.columns[name].levels
    return Response(
        name,
        name,
        "bernoulli" if len(values) == 2 else "categorical",
        _describe_source(recording),
        Expr("position", (column,), values),
        levels=values,
        labels=tuple(levels[int(v)] if levels else format_number_label(v) for v in values),
        bounds=(values[0], values[-1]),
    )


def _describe_source(recording: Recording) -> str:
    parts = []
    if recording.sd is not None:
        is_column = isinstance(recording.sd, str)
        parts.append(f"known SDs in {recording.sd}" if is_column else f"known SD {recording.sd:g}")
    if recording.replicates:
        parts.append(f"replicates in {', '.join(recording.replicates)}")
    if recording.validation:
        parts.append(f"true values in {recording.validation}")
    return "; ".join(parts)


def plan_recording(
    recording: Recording,
    responses: Mapping[str, Response],
    evaluator: FeatureEvaluator,
    prior_names: Collection[str],
) -> Conditional:
    """A known SD is a fixed parameter, and is a summary row only if it is in `prior_names`."""
    table = evaluator.table
    response = responses[recording.mean_column]
    if recording.is_misclassified:
        formula = build_main_effects_formula(
            response.column,
            [recording.column],
            () if table.columns[recording.column].levels else [recording.column],
        )
        design = replace(build_design(formula, table), notes=())
        conditional = plan_conditional(
            formula, design, response, evaluator, role="measurement", is_prefixed=True
        )
        return replace(conditional, formula=formula.text.replace("`", "", 2), missing_count=0)
    term = get_true_term(recording)
    if recording.is_log and responses[recording.column].bounds[0] < 0:
        raise ModelError(
            f'With scale="log", the true value of {recording.column!r} must be positive. Write '
            f'{term.name} as the outcome, or give it family="lognormal" or "gamma".'
        )
    cell_mask = table.get_representative_mask(recording.column)
    true_values = evaluate_expr(term.expr, evaluator.initial_values)[cell_mask]
    parameters = []
    if recording.validation:
        parameters += _plan_calibration(response, term, true_values, table)
    sigma = estimate_sigma(recording, table)
    name = f"{response.label}~sigma"
    prior = Prior.from_arguments("HalfStudentT", nu=3, sigma=2.5 * response.scale)
    if recording.sd is not None:
        prior = Prior.from_arguments("Fixed", value=sigma)
    is_reported = recording.sd is None or name in prior_names
    parameters.append(Parameter(name, prior, True, sigma, is_reported))
    defaults = {
        recording.scale_column: ONE,
        recording.df_column: make_constant(0),
        recording.squares_column: make_constant(0),
    }
    is_calibrated = recording.validation is not None
    return Conditional(
        role="measurement",
        formula=f"{response.label} ~ {term.name if is_calibrated else f'0 + offset({term.name})'}",
        response=response,
        intercept=is_calibrated,
        features=(term,) if is_calibrated else (),
        centres=(float(true_values.mean()),) if is_calibrated else (),
        offset=None if is_calibrated else term.expr,
        predictor_count=1,
        parameters=tuple(parameters),
        auxiliary_count=1,
        level=table.measurement_levels.get(recording.column),
        cell_count=int(cell_mask.sum()),
        missing_count=0,
        censored_count=0,
        notes=tuple(_describe_replicate_departures(recording, table)),
        further_terms=tuple(
            ((make_column(column) if column in table.columns else default, None),)
            for column, default in defaults.items()
        ),
    )


def _plan_calibration(
    response: Response, term: Feature, true_values: np.ndarray, table: Table
) -> list[Parameter]:
    """The default priors of a linear regression."""
    centre = float(table.get_observed_values(response.column).mean())
    intercept_sd = INTERCEPT_PRIOR_SCALE * response.scale
    slope_sd = SLOPE_PRIOR_SCALE * response.scale / float(true_values.std())
    intercept_prior = Prior.from_arguments("Normal", mu=centre, sigma=intercept_sd)
    slope_prior = Prior.from_arguments("Normal", mu=0, sigma=slope_sd)
    return [
        Parameter(f"{response.label}~Intercept", intercept_prior, True, centre),
        Parameter(f"{response.label}~{term.name}", slope_prior, True, 0.0),
    ]


def _describe_replicate_departures(recording: Recording, table: Table) -> Iterator[str]:
    """The model takes every recording to have the same mean, and an error of one size."""
    is_cell = table.get_representative_mask(recording.column)
    first, *replicates = (
        pd.to_numeric(get_frame_column(table.frame, name), errors="coerce").to_numpy(
            float, na_value=np.nan
        )[is_cell]
        for name in recording.recording_columns
    )
    for name, values in zip(recording.replicates, replicates, strict=True):
        pairs = np.array([first, values])[:, ~np.isnan(first + values)]
        pairs = np.log(pairs) if recording.is_log else pairs
        differences = pairs[1] - pairs[0]
        if len(differences) < MIN_PAIRED_ROWS or np.ptp(differences) == 0:
            continue
        if stats.ttest_1samp(differences, 0).pvalue < REPLICATE_TEST_LEVEL:
            yield (
                f"{name} differs from {recording.column} by {differences.mean():.3g} on average"
                f"{' on the log scale' * recording.is_log}. That is expected if the first value "
                "decided which rows were measured again. Otherwise subtract the shift, which "
                "would count as error."
            )
        sums = pairs.sum(axis=0)
        if isinstance(recording.sd, str) or np.ptp(sums) == 0:
            continue
        trend = stats.kendalltau(sums, np.abs(differences))
        if trend.pvalue < REPLICATE_TEST_LEVEL and (trend.statistic > 0) != recording.is_log:
            yield (
                f"The size of the difference between {name} and {recording.column} changes with "
                f'their level. Consider scale="{"units" if recording.is_log else "log"}" in '
                "measurement_error."
            )


def describe_recording(recording: Recording) -> str:
    kind = "measured with multiplicative error" if recording.is_log else "measured with error"
    return (
        f"{recording.column} is {'misclassified' if recording.is_misclassified else kind} "
        f"({_describe_source(recording)}). Results and completed data have its true value, and "
        f"{recording.frame_column} keeps the recording."
    )
