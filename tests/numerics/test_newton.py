"""The Newton solver against optima that are known in closed form."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.newton import (
    MAX_ITERATIONS,
    MAX_STEP_SIZE,
    NewtonStep,
    backtrack_step,
    compute_step_fraction,
    find_maximum,
)


def solve_step(gradient, precision):
    factor = compute_matrix_root(precision, inverse=True)
    whitened = np.vecmat(gradient, factor)
    return NewtonStep(np.matvec(factor, whitened), np.linalg.norm(whitened, axis=-1), factor)


@pytest.mark.parametrize("batch_shape", [(), (5,), (2, 3)])
def test_a_quadratic_is_maximized_in_one_step(rng, batch_shape):
    optimum = rng.normal(0, 100, (*batch_shape, 4))
    design = rng.normal(size=(*batch_shape, 10, 4))
    precision = design.mT @ design
    visited = []

    def compute_step(point):
        visited.append(point)
        return solve_step(np.matvec(precision, optimum - point), precision)

    result = find_maximum(compute_step, np.zeros_like(optimum), tolerance=1e-6)
    np.testing.assert_allclose(result.point, optimum)
    np.testing.assert_allclose(result.details @ result.details.mT, np.linalg.inv(precision))
    assert result.is_trusted
    assert len(visited) == 2


def test_each_poisson_rate_of_a_batch_reaches_its_count():
    counts = np.array([[0.5], [3.0], [1e4]])

    def compute_step(log_rate):
        return solve_step(counts - np.exp(log_rate), np.exp(log_rate)[..., None])

    result = find_maximum(
        compute_step,
        np.zeros((3, 1)),
        tolerance=1e-4,
        damp_step=lambda point, step, iteration: (
            step.increment * compute_step_fraction(step.increment)[..., None]
        ),
    )
    np.testing.assert_allclose(result.point + result.final_increment, np.log(counts), atol=1e-7)


def test_the_line_search_rescues_steps_that_diverge():
    """On -sqrt(1 + x**2) an undamped step goes from x to -x**3."""

    def compute_step(x):
        return solve_step(-x / np.sqrt(1 + x**2), (1 + x[..., None] ** 2) ** -1.5)

    result = find_maximum(
        compute_step,
        np.array([[0.5], [-4.0], [30.0]]),
        tolerance=1e-8,
        objective=lambda x: -np.sqrt(1 + x[..., 0] ** 2),
    )
    np.testing.assert_allclose(result.point, 0, atol=1e-7)


def test_rosenbrocks_function_from_a_start_with_an_indefinite_hessian():
    start = np.array([-1.2, 2.0])
    assert np.linalg.eigvalsh(rosen_hess(start)).min() < 0
    result = find_maximum(
        lambda point: solve_step(-rosen_der(point), rosen_hess(point)),
        start,
        tolerance=1e-8,
        objective=lambda point: -rosen(point),
    )
    np.testing.assert_allclose(result.point, [1, 1], atol=1e-6)


def test_an_unbounded_objective_stops_at_the_iteration_cap_and_is_not_trusted():
    result = find_maximum(
        lambda point: NewtonStep(np.ones(1), 10.0, None), np.zeros(1), tolerance=0.1
    )
    assert result.point + result.final_increment == MAX_ITERATIONS
    assert not result.is_trusted


def test_a_short_cycle_stops_before_the_iteration_cap():
    visited = []

    def compute_step(point):
        visited.append(point)
        return NewtonStep(-2 * point, 1.0, None)

    assert find_maximum(compute_step, np.ones(1), tolerance=0.1).is_trusted
    assert len(visited) < MAX_ITERATIONS


@pytest.mark.parametrize("min_iterations", [0, 2])
def test_min_iterations_defers_the_convergence_test(min_iterations):
    result = find_maximum(
        lambda point: NewtonStep(np.ones(1), 0.0, None),
        np.zeros(1),
        tolerance=0.1,
        min_iterations=min_iterations,
    )
    assert result.point == min_iterations


def test_backtracking_treats_each_problem_separately():
    increment = backtrack_step(
        lambda x: -100 * x[..., 0] ** 2, np.ones((3, 1)), np.array([[-1.0], [-6.0], [1e3]])
    )
    np.testing.assert_array_equal(increment, [[-1], [-1.5], [0]])


def test_the_step_cap_shortens_only_long_steps():
    changes = MAX_STEP_SIZE * np.array([[0.5, -0.2], [1.0, -4.0]])
    np.testing.assert_array_equal(compute_step_fraction(changes), [1, 0.25])
    assert compute_step_fraction(np.zeros(0)) == 1
