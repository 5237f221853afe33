"""Design-based standard errors, beside those of a simple random sample of the same size."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from bayesimp.analysis.completed_analysis import build_survey_analysis
from bayesimp.analysis.estimands.marginals import get_marginal_rows, resolve_modelled_column
from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.data.survey_sample import SurveySample
from bayesimp.errors import ModelError
from bayesimp.factors.rows import Columns
from bayesimp.inference.complete_data.survey_analysis import SurveyAnalysis
from bayesimp.numerics.threads import map_in_threads
from bayesimp.posterior import PosteriorDraws

MAX_DATA_SETS = 200
FINITE_DIFFERENCE_STEP = 0.01  # model-based SDs

# From completed columns: each estimate, its design-based variance, that under simple random
# sampling with replacement, and its row count. Shaped (4, estimates), or (4, data sets, estimates).
type _Estimator = Callable[[Columns], np.ndarray]


def compute_design_effects(draws: PosteriorDraws, columns: Sequence[str]) -> pd.DataFrame:
    survey = draws.table.survey
    plan = draws.joint.plan
    if survey is None:
        raise ModelError("Design effects need a design. Give Model survey=bi.SurveyDesign(...).")
    selected = [resolve_modelled_column(draws, column) for column in columns]
    if plan.outcomes and not selected:
        factors = [draws.joint.by_name[conditional.column] for conditional in plan.outcomes]
        analyses = [build_survey_analysis(draws, factor) for factor in factors]
        names = [parameter.name for each in plan.outcomes for parameter in each.parameters]
        estimators: list[_Estimator] = [partial(_estimate_parameters, each) for each in analyses]
        reported = [name for name in plan.reported_names if name in names]
        complete_columns = draws.draw_model_columns
    else:
        rows = get_marginal_rows(draws)
        names = [
            label
            for column in selected or dict.fromkeys(name for name, _ in rows.values())
            for label, (name, _) in rows.items()
            if name == column
        ]
        estimators = [partial(_estimate_mean, survey, *rows[label]) for label in names]
        reported = names
        complete_columns = draws.complete_columns
    count = min(MAX_DATA_SETS, int(np.prod(draws.shape))) if draws.table.has_missing_values else 1

    def estimate_batch(batch: np.ndarray) -> np.ndarray:
        completed = complete_columns(batch)
        parts = [estimator(completed) for estimator in estimators]
        parts = [part.reshape(4, -1, part.shape[-1]) for part in parts]
        shapes = [(4, len(batch), part.shape[-1]) for part in parts]
        return np.concatenate(list(map(np.broadcast_to, parts, shapes, strict=True)), axis=-1)

    batches = draws.split_batches(select_spaced_draws(draws.shape, count))
    results = map_in_threads(estimate_batch, batches)
    estimates, within, simple, row_counts = np.concatenate(results, axis=1)
    between = estimates.var(axis=0, ddof=1) * (1 + 1 / count) if count > 1 else 0.0
    with np.errstate(invalid="ignore", divide="ignore"):
        effects = within.mean(axis=0) / simple.mean(axis=0)
        effects = np.where(np.isfinite(effects), effects, np.nan)
        table = {
            "estimate": estimates.mean(axis=0),
            "se": np.sqrt(within.mean(axis=0) + between),
            "design_effect": effects,
            "effective_size": row_counts.mean(axis=0) / effects,
            "degrees_of_freedom": survey.count_degrees_of_freedom(),
        }
    return pd.DataFrame(table, names).loc[reported]


def _estimate_mean(
    survey: SurveySample, name: str, levels: Sequence[float], columns: Columns
) -> np.ndarray:
    """A follow-up's mean is over the domain in which it has a value."""
    has_value = ~np.isnan(columns[name])
    values = (columns[name] == levels[0]) * 1.0 if levels else np.nan_to_num(columns[name])
    weights = survey.weights
    total = has_value @ weights
    mean = values @ weights / total
    residuals = (values - mean[..., None]) * has_value
    deviations = survey.variance.compute_mean_deviations(weights, residuals, has_value * 1.0)
    row_count = np.count_nonzero(has_value * weights, axis=-1)
    simple_variance = residuals**2 @ weights / total / (row_count - 1)
    variance = (deviations**2).sum(axis=-1)
    return np.array([mean, variance, simple_variance, row_count])[..., None]


def _estimate_parameters(analysis: SurveyAnalysis, columns: Columns) -> np.ndarray:
    """By the delta method from the unconstrained parameters."""
    factor = analysis.factor
    estimate = analysis.estimate_parameters(columns)
    steps = FINITE_DIFFERENCE_STEP * np.linalg.norm(estimate.covariance_factor, axis=-1)
    offsets = steps[..., None] * np.eye(factor.size)
    upper, lower = (
        factor.constrain_parameters(estimate.mode[..., None, :] + sign * offsets)
        for sign in (1, -1)
    )
    jacobian = ((upper - lower) / (2 * steps[..., None])).mT
    weights = analysis.survey.weights
    influences = jacobian @ estimate.influences * weights.sum()
    prior_variance = ((jacobian @ estimate.prior_factor) ** 2).sum(axis=-1)
    variance = ((jacobian @ estimate.deviations) ** 2).sum(axis=-1) + prior_variance
    simple_variance = influences**2 @ weights / weights.sum() / (len(weights) - 1) + prior_variance
    row_counts = np.full(variance.shape, len(weights))
    return np.array(
        [factor.constrain_parameters(estimate.mode), variance, simple_variance, row_counts]
    )
