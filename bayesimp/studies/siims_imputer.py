"""Sequential imputation with integrated model selection (SIIMS; Fischer, 2023, chapter 3)."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNetCV
from sklearn.model_selection import KFold

from bayesimp.studies.bart_imputer import draw_from_bart, estimate_response_propensity
from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, build_step, get_modelled_columns
from bayesimp.studies.regression_imputer import draw_from_regression
from bayesimp.studies.siims_criteria import (
    combine_criteria,
    compute_dissimilarity,
    compute_prediction_error,
)
from bayesimp.studies.simple_imputers import impute_hot_deck
from bayesimp.studies.tree_imputer import draw_from_forest, draw_from_tree

# The settings of section 3.3.
_DRAW_COUNT = 20
_MIN_LEAF_SIZE = 5
_FOREST_TREE_COUNT = 20
_BART_TREE_COUNT = 50
_FOLD_COUNT = 5
# With this many missing values or fewer, only the prediction error is compared.
_MAX_MISSING_COUNT_WITHOUT_SIMILARITY = 10

# The grid that cross-validation searches for the elastic net.
_L1_RATIOS = (0.1, 0.5, 1.0)
_PENALTY_COUNT = 20


def impute_with_siims(
    analysis: BaselineAnalysis,
    rng: np.random.Generator,
    iterations: int,
    mse_weight: float,
    burn_in: int,
) -> ColumnValues:
    """Impute the columns in increasing order of their number of missing values.

    The first iteration predicts from the complete columns only.
    """
    table = analysis.table
    imputed = impute_hot_deck(analysis, rng)
    names = sorted(
        get_modelled_columns(analysis),
        key=lambda name: (table.get_frame_missing_mask(name).sum(), name),
    )
    predictors = [name for name in table.columns if name not in names]
    for _ in range(iterations if len(names) > 1 else 1):
        for name in names:
            step = build_step(analysis, imputed, name, predictors)
            draws = draw_from_candidates(step, rng, burn_in)
            selected_draws = draws[select_model(step, rng, draws, mse_weight, burn_in)]
            imputed[name][step.missing_mask] = selected_draws[-1, step.missing_mask]
        predictors = list(table.columns)
    return imputed


def draw_from_candidates(
    step: ImputationStep, rng: np.random.Generator, burn_in: int
) -> dict[str, np.ndarray]:
    """Each model's predictive draws, shaped (draws, rows). The last draw is its imputation."""
    rows = np.arange(len(step.y))
    return {
        "regression": draw_from_regression(_select_predictors(step, rng), rng, rows, _DRAW_COUNT),
        "tree": draw_from_tree(step, rng, rows, _DRAW_COUNT, step.observed_rows, _MIN_LEAF_SIZE),
        "forest": draw_from_forest(step, rng, rows, _DRAW_COUNT, _FOREST_TREE_COUNT),
        "bart": draw_from_bart(step, rng, rows, _DRAW_COUNT, _BART_TREE_COUNT, burn_in),
    }


def select_model(
    step: ImputationStep,
    rng: np.random.Generator,
    draws: dict[str, np.ndarray],
    mse_weight: float,
    burn_in: int,
) -> str:
    """The key in `draws` of the model with the smallest model assessment criterion."""
    criteria = np.array(
        [compute_prediction_error(step, values[:, step.observed_rows]) for values in draws.values()]
    )
    if mse_weight < 1 and len(step.missing_rows) > _MAX_MISSING_COUNT_WITHOUT_SIMILARITY:
        propensity = estimate_response_propensity(step, rng, _DRAW_COUNT, _BART_TREE_COUNT, burn_in)
        dissimilarities = [
            compute_dissimilarity(step, values[-1, step.missing_mask], propensity)
            for values in draws.values()
        ]
        criteria = combine_criteria(criteria, np.array(dissimilarities), mse_weight)
    return list(draws)[criteria.argmin()]


def _select_predictors(step: ImputationStep, rng: np.random.Generator) -> ImputationStep:
    """Keep the constant and, for a numeric column, the active set of an elastic net."""
    rows = step.observed_rows
    if step.is_discrete or step.x.shape[1] == 1 or len(rows) < _FOLD_COUNT:
        return step
    y = step.y[rows]
    folds = KFold(_FOLD_COUNT, shuffle=True, random_state=int(rng.integers(2**32)))
    model = ElasticNetCV(l1_ratio=_L1_RATIOS, alphas=_PENALTY_COUNT, cv=folds)
    # Collinear predictors converge slowly at the smallest penalties. Only the active set is used.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(step.x[rows, 1:], (y - y.mean()) / y.std())
    return replace(step, x=step.x[:, np.append(True, model.coef_ != 0)])
