"""A damped Newton solver that maximizes a batch of independent problems at once.

Points have the shape (..., parameters), with one problem at each index of the leading axes. The
caller solves the linear system, since only it knows the structure of the Hessian, and it may use
Fisher's information instead. The solver owns the iteration: damping, convergence and stopping.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MAX_ITERATIONS = 100
# The cap on a step, in the units that callers pass to `compute_step_fraction`.
MAX_STEP_SIZE = 1.0
# Within this step length of the maximum, the quadratic approximation is trusted.
TRUST_RADIUS = 3.0
# After this many iterations, short steps are checked against the objective too.
MAX_UNCHECKED_ITERATIONS = 5
# Without an objective the iterates may cycle. After this many, any trusted point is accepted.
MAX_CYCLING_ITERATIONS = 20
MAX_HALVINGS = 30


class NewtonStep[Details](NamedTuple):
    """The step from one point.

    `length` has one entry for each problem, or one for the whole batch. It is the Newton decrement,
    in standard deviations, or another norm of that order. `details` is returned to the caller.
    """

    increment: np.ndarray
    length: np.ndarray | float
    details: Details


class NewtonResult[Details](NamedTuple):
    """`details` are those of the last step that was computed.

    `final_increment` is the short step that remains from `point`. Adding it costs no evaluation.
    `is_trusted` is False if the search ended with some problem outside `TRUST_RADIUS`.
    """

    point: np.ndarray
    final_increment: np.ndarray
    details: Details
    is_trusted: bool


def find_maximum[Details](
    compute_step: Callable[[np.ndarray], NewtonStep[Details]],
    start: np.ndarray,
    *,
    tolerance: float,
    objective: Callable[[np.ndarray], np.ndarray] | None = None,
    damp_step: Callable[[np.ndarray, NewtonStep[Details], int], np.ndarray] | None = None,
    min_iterations: int = 0,
) -> NewtonResult[Details]:
    """Take Newton steps from `start` until their length is below `tolerance`.

    Parameters
    ----------
    compute_step : callable
        Returns the step from a point.
    start : ndarray of shape (..., parameters)
    tolerance : float
        The bound on the mean step length. Results are averaged over the batch, so a single problem
        may stop at three times this.
    objective : callable, optional
        Returns each problem's value at a point. If given, steps that reduce it are halved.
    damp_step : callable, optional
        Returns the increment to take, from the point, its step and the iteration's index. It is
        called only before a further iteration.
    min_iterations : int, default 0
        The number of steps to take before convergence is tested.
    """
    point = start
    for iteration in range(MAX_ITERATIONS):
        step = compute_step(point)
        increment = step.increment
        lengths = np.asarray(step.length)
        max_length = lengths.max()
        is_trusted = bool(max_length < TRUST_RADIUS)
        is_converged = max_length < 3 * tolerance and lengths.sum() < lengths.size * tolerance
        if is_converged and iteration >= min_iterations:
            break
        if damp_step is not None:
            increment = damp_step(point, step, iteration)
        if objective is None:
            if is_trusted and iteration > MAX_CYCLING_ITERATIONS:
                break
        elif not is_trusted or iteration > MAX_UNCHECKED_ITERATIONS:
            increment = backtrack_step(objective, point, increment)
            if not increment.any():
                break
        point = point + increment
    else:
        increment = np.zeros_like(point)
    return NewtonResult(point, increment, step.details, is_trusted)


def compute_step_fraction(changes: np.ndarray) -> np.ndarray:
    """The fraction of a step that keeps all `changes`, on the last axis, within `MAX_STEP_SIZE`."""
    return MAX_STEP_SIZE / np.abs(changes).max(axis=-1, initial=MAX_STEP_SIZE)


def backtrack_step(
    objective: Callable[[np.ndarray], np.ndarray], point: np.ndarray, increment: np.ndarray
) -> np.ndarray:
    """Halve each problem's `increment` until it does not reduce `objective`, or else zero it."""
    value = objective(point)
    threshold = value - 1e-9 * (1 + np.abs(value))
    for _ in range(MAX_HALVINGS):
        is_worse = objective(point + increment) < threshold
        if not is_worse.any():
            break
        increment = np.where(is_worse[..., None], increment / 2, increment)
    return np.where(is_worse[..., None], 0.0, increment)
