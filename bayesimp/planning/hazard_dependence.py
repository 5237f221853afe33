"""A score test of whether a cause-specific hazard depends on incomplete covariates.

The score of a covariate is its product with the martingale residuals, summed over all rows. A
regression on every exit's indicator and cumulative hazard predicts it where it is missing, so that
missingness may depend on the time and the cause of exit.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import chdtrc

from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum

STEP_TOLERANCE = 0.01
# The precision of a normal prior on each whitened coefficient, which keeps it finite.
RIDGE_PRECISION = 0.1


def compute_dependence_p_values(
    time: np.ndarray,
    entry: np.ndarray,
    is_event: np.ndarray,
    exit_masks: Mapping[str, np.ndarray],
    complete_terms: Sequence[np.ndarray],
    incomplete_terms: Sequence[Sequence[np.ndarray]],
) -> dict[str, float]:
    """For each exit, the least p-value over the sets of `incomplete_terms`, times their number."""
    design = _whiten_columns(np.reshape(complete_terms, (-1, len(time))).T)
    indicators = np.array([is_event, *exit_masks.values()], float)
    expected = np.array([_fit_expected_counts(time, entry, each, design) for each in indicators])
    predictors = _whiten_columns(np.c_[design, indicators.T, expected.T])
    predictors = np.c_[np.ones(len(time)), predictors]
    null_design = np.c_[np.ones(len(time)), design]
    p_values = dict.fromkeys(exit_masks, 1.0)
    for terms in incomplete_terms:
        values = np.transpose(terms)
        is_observed = np.isfinite(values).all(axis=1)
        if is_observed.sum() <= 2 * predictors.shape[1]:
            continue
        observed = _whiten_columns(values[is_observed])
        inverse = np.linalg.pinv(predictors[is_observed], rtol=1e-7)
        fitted = predictors @ (inverse @ observed)
        errors = observed - fitted[is_observed]
        for name, counts, means in zip(exit_masks, indicators[1:], expected[1:], strict=True):
            residuals = counts - means
            weighted = null_design.T * means
            slopes = np.linalg.lstsq(weighted @ null_design, weighted @ fitted)[0]
            scores = (fitted - null_design @ slopes) * residuals[:, None]
            scores[is_observed] += errors * (residuals @ predictors @ inverse)[:, None]
            # The squared norm of this projection is the score statistic, with a robust variance.
            solution, _, rank, _ = np.linalg.lstsq(scores, np.ones(len(scores)), rcond=1e-7)
            p_value = chdtrc(rank, (scores @ solution).sum()) if rank else 1.0
            p_values[name] = min(p_values[name], float(p_value))
    return {name: p_value * len(incomplete_terms) for name, p_value in p_values.items()}


def _whiten_columns(matrix: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of mean 0 and variance 1, with the span of the centred `matrix`."""
    matrix = matrix[:, np.ptp(matrix, axis=0) > 0]
    standardized = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)
    left, singular, _ = np.linalg.svd(standardized, full_matrices=False)
    return left[:, singular > 1e-7 * np.sqrt(len(matrix))] * np.sqrt(len(matrix))


def _fit_expected_counts(
    time: np.ndarray, entry: np.ndarray, counts: np.ndarray, design: np.ndarray
) -> np.ndarray:
    """Each row's cumulative hazard under a Cox model with Breslow's baseline."""
    event_times, event_counts = np.unique(time[counts > 0], return_counts=True)
    start, stop = (np.searchsorted(event_times, each, "right") for each in (entry, time))
    size = len(event_times) + 1

    def compute_step(coefficients: np.ndarray) -> NewtonStep[np.ndarray]:
        risk = np.exp(np.clip(design @ coefficients, -15, 15))
        at_risk = np.cumsum(np.bincount(start, risk, size) - np.bincount(stop, risk, size))[:-1]
        baseline = np.r_[0, np.cumsum(event_counts / np.maximum(at_risk, risk.min()))]
        expected = risk * (baseline[stop] - baseline[start])
        centred = design - expected @ design / expected.sum()
        gradient = centred.T @ (counts - expected) - RIDGE_PRECISION * coefficients
        information = (centred.T * expected) @ centred + RIDGE_PRECISION * np.eye(len(gradient))
        increment = np.linalg.solve(information, gradient)
        fraction = compute_step_fraction(centred @ increment)
        return NewtonStep(fraction * increment, np.sqrt(abs(gradient @ increment)), expected)

    return find_maximum(compute_step, np.zeros(design.shape[1]), tolerance=STEP_TOLERANCE).details
