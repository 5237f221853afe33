import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bayesimp.numerics.interval_transform import IntervalTransform

LOWER, UPPER = np.array([[-np.inf, 1, -np.inf, 1, 1, -np.inf], [np.inf, np.inf, 2, 3, np.inf, 2]])
TRANSFORM = IntervalTransform.from_bounds(LOWER, UPPER, np.array([0.5, 0, 0, 0.5, 0.5, 3]))


@given(st.floats(-8, 8))
def test_the_transform_respects_its_bounds_and_has_its_inverse_and_derivatives(position):
    unconstrained = np.full(6, position)
    step = 1e-4
    values = TRANSFORM.constrain_values(unconstrained)
    assert ((values > LOWER) & (values < UPPER)).all()
    np.testing.assert_allclose(TRANSFORM.unconstrain_values(values), unconstrained, atol=1e-9)
    down, (jacobian, log_jacobian_gradient, log_jacobian_hessian), up = (
        TRANSFORM.compute_derivatives(unconstrained + sign * step) for sign in (-1, 0, 1)
    )
    difference = TRANSFORM.constrain_values(unconstrained + step) - TRANSFORM.constrain_values(
        unconstrained - step
    )
    np.testing.assert_allclose(jacobian, difference / (2 * step), rtol=1e-6)
    np.testing.assert_allclose(
        log_jacobian_gradient, np.log(up[0] / down[0]) / (2 * step), atol=1e-6
    )
    np.testing.assert_allclose(log_jacobian_hessian, (up[1] - down[1]) / (2 * step), atol=1e-6)
