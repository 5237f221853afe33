"""Chained equations with Bayesian additive regression trees (BART), by stochtree."""

from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr, softmax
from stochtree import BARTModel, OutcomeModel

from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, draw_classes, impute_by_column

# Grow-from-root sweeps (He and Hahn) that initialize the chain before its burn-in.
_WARM_START_SWEEPS = 5
_MIN_LEAF_SIZE = 5
# A weak inverse-gamma prior on the standardized residual variance. stochtree's default is
# improper, and so is its posterior if the trees can fit the column exactly.
_VARIANCE_PRIOR = {"sigma2_global_shape": 1e-3, "sigma2_global_scale": 1e-3}


def impute_with_bart(
    analysis: BaselineAnalysis,
    rng: np.random.Generator,
    iterations: int,
    tree_count: int,
    burn_in: int,
) -> ColumnValues:
    def impute_column(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
        return draw_from_bart(step, rng, step.missing_rows, 1, tree_count, burn_in)[0]

    return impute_by_column(analysis, rng, iterations, impute_column)


def draw_from_bart(
    step: ImputationStep,
    rng: np.random.Generator,
    rows: np.ndarray,
    draw_count: int,
    tree_count: int,
    burn_in: int,
) -> np.ndarray:
    """Posterior predictive draws for `rows`, shaped (draw_count, len(rows)).

    A discrete column has a probit model of each class against the rest, and the probabilities are
    normalized. Two classes need only one model.
    """
    x = step.x[step.observed_rows]
    y = step.y[step.observed_rows]

    def sample_model(target: np.ndarray) -> BARTModel:
        return _sample_model(x, target, step.x[rows], rng, draw_count, tree_count, burn_in)

    if not step.is_discrete:
        model = sample_model(y)
        return rng.normal(model.y_hat_test, np.sqrt(model.global_var_samples)).T
    classes = np.unique(y)
    if len(classes) == 2:
        eta = sample_model(y == classes[1]).y_hat_test.T
        etas = [-eta, eta]
    else:
        etas = [sample_model(y == value).y_hat_test.T for value in classes]
    return classes[draw_classes(softmax(log_ndtr(np.stack(etas, axis=-1)), axis=-1), rng)]


def estimate_response_propensity(
    step: ImputationStep, rng: np.random.Generator, draw_count: int, tree_count: int, burn_in: int
) -> np.ndarray:
    """The posterior mean of each row's probability of being observed."""
    model = _sample_model(step.x, ~step.missing_mask, None, rng, draw_count, tree_count, burn_in)
    return ndtr(model.y_hat_train).mean(axis=1)


def _sample_model(
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray | None,
    rng: np.random.Generator,
    draw_count: int,
    tree_count: int,
    burn_in: int,
) -> BARTModel:
    """A probit model if `y` is boolean, and otherwise one with normal errors."""
    options: dict[str, Any] = {"random_seed": int(rng.integers(2**31))}
    if y.dtype == bool:
        options["outcome_model"] = OutcomeModel("binary", "probit")
        options["sample_sigma2_global"] = False
    else:
        options |= _VARIANCE_PRIOR
    # The constant must not be a candidate for a split, unless there is no other predictor.
    predictors = slice(1 if x.shape[1] > 1 else 0, None)
    # stochtree requires len(y) > 2 * min_samples_leaf.
    min_leaf_size = min(_MIN_LEAF_SIZE, (len(y) - 1) // 2)
    model = BARTModel()
    model.sample(
        x[:, predictors],
        y.astype(float),
        X_test=None if x_test is None else x_test[:, predictors],
        num_gfr=_WARM_START_SWEEPS,
        num_burnin=burn_in,
        num_mcmc=draw_count,
        general_params=options,
        mean_forest_params={"num_trees": tree_count, "min_samples_leaf": min_leaf_size},
    )
    return model
