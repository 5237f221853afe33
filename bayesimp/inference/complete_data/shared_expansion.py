"""Newton's method for a batch of similar data sets, which share their points of expansion.

Data sets whose modes are close take their last step from one point, each with its own gradient and
Hessian. A likelihood then evaluates what they have in common once.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bayesimp.numerics.newton import (
    MAX_CYCLING_ITERATIONS,
    MAX_ITERATIONS,
    TRUST_RADIUS,
    NewtonResult,
    NewtonStep,
)

# Bounds on the error of a last step, in posterior SDs of any one parameter: on its mean over the
# data sets that share a point, on its maximum, and on the error of their mean step.
MEAN_ERROR_TOLERANCE = 0.04
MAX_ERROR_TOLERANCE = 0.3
CENTROID_ERROR_TOLERANCE = 0.003
# Groups are split to this fraction of the tolerances, so that the next steps usually meet them.
SPLIT_MARGIN = 0.7


def find_shared_maxima[Details](
    compute_step: Callable[[np.ndarray], NewtonStep[Details]],
    start: np.ndarray,
    damp_step: Callable[[np.ndarray, NewtonStep[Details], int], np.ndarray],
    compute_error_scales: Callable[[np.ndarray, Details], np.ndarray],
) -> NewtonResult[Details]:
    """As `find_maximum`, for a `start` shaped (data sets, parameters).

    `compute_error_scales` returns, for each parameter, the error of a Newton step per squared unit.
    """
    points = np.tile(start.mean(axis=0), (len(start), 1))
    groups = [np.arange(len(start))]
    for iteration in range(MAX_ITERATIONS):
        step = compute_step(points)
        lengths = np.asarray(step.length)
        scales = compute_error_scales(points, step.details)
        pending = [group for group in groups if not _is_converged(step.increment[group], scales)]
        is_trusted = all(lengths[group].max() < TRUST_RADIUS for group in pending)
        if not pending or (is_trusted and iteration > MAX_CYCLING_ITERATIONS):
            break
        targets = points + damp_step(points, step, iteration)
        groups = list(_split_group(np.concatenate(pending), targets, scales))
        points = points.copy()
        for group in groups:
            points[group] = targets[group].mean(axis=0)
    is_trusted &= bool(np.isfinite(lengths).all())
    return NewtonResult(points, step.increment, step.details, is_trusted)


def _compute_relative_errors(steps: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """For each parameter, as a multiple of the tolerance."""
    errors = steps**2 * scales
    return np.maximum(
        errors.mean(axis=0) / MEAN_ERROR_TOLERANCE, errors.max(axis=0) / MAX_ERROR_TOLERANCE
    )


def _is_converged(steps: np.ndarray, scales: np.ndarray) -> bool:
    is_centred = (steps.mean(axis=0) ** 2 * scales).max() < CENTROID_ERROR_TOLERANCE
    return bool(is_centred and _compute_relative_errors(steps, scales).max() < 1)


def _split_group(
    group: np.ndarray, targets: np.ndarray, scales: np.ndarray
) -> Iterator[np.ndarray]:
    """Bisect at the mean of the parameter with the largest error, until all errors are small."""
    deviations = targets[group] - targets[group].mean(axis=0)
    errors = _compute_relative_errors(deviations, scales)
    is_above = deviations[:, errors.argmax()] > 0
    if errors.max() > SPLIT_MARGIN and 0 < is_above.sum() < len(group):
        yield from _split_group(group[is_above], targets, scales)
        yield from _split_group(group[~is_above], targets, scales)
    else:
        yield group
