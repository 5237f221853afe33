"""How much of each parameter's uncertainty is due to the missing values."""

import numpy as np
import pandas as pd

from bayesimp.analysis.completed_analysis import build_analysis
from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.errors import ModelError
from bayesimp.numerics.threads import map_in_threads
from bayesimp.posterior import PosteriorDraws

MAX_DRAWS = 1_000
FINITE_DIFFERENCE_STEP = 0.01  # posterior SDs


def compute_missing_information(draws: PosteriorDraws) -> pd.Series:
    """The variance between completed data sets, as a fraction of the total variance."""
    plan = draws.joint.plan
    if not plan.outcomes:
        raise ModelError("With no formula there are no coefficients. Give Model a formula.")
    draw_indices = select_spaced_draws(draws.shape, min(MAX_DRAWS, int(np.prod(draws.shape))))
    analyses = [
        build_analysis(draws, draws.joint.by_name[c.column]) for c in plan.reported_conditionals
    ]
    posterior_mean = draws.unconstrained_parameters.mean(axis=(0, 1))

    def estimate_batch(batch: np.ndarray) -> np.ndarray:
        columns = draws.draw_model_columns(batch)
        parts = []
        for analysis in analyses:
            factor = analysis.factor
            uses_sandwich = factor.name in plan.analysed_columns
            start = np.tile(posterior_mean[factor.span], (len(batch), 1))
            mode = analysis.find_mode(columns, start, uses_sandwich)
            covariance_factor = mode.sandwich_factor if uses_sandwich else mode.covariance_factor
            points = mode.unconstrained[:, None] + np.insert(
                FINITE_DIFFERENCE_STEP * covariance_factor.mT, 0, 0.0, axis=1
            )
            reported = factor.to_reported(factor.constrain_parameters(points))
            within = (((reported[:, 1:] - reported[:, :1]) / FINITE_DIFFERENCE_STEP) ** 2).sum(
                axis=1
            )
            parts.append(np.array([reported[:, 0], within]))
        return np.concatenate(parts, axis=-1)

    modes, within = np.concatenate(
        map_in_threads(estimate_batch, draws.split_batches(draw_indices)), axis=1
    )
    between = modes.var(axis=0, ddof=1)
    fractions = between * within.any(axis=0) / np.maximum(between + within.mean(axis=0), 1e-300)
    names = [
        parameter.name
        for conditional in plan.reported_conditionals
        for parameter in conditional.parameters
    ]
    reported_names = [name for name in plan.reported_names if name in names]
    return pd.Series(fractions, names, name="missing_information")[reported_names]
