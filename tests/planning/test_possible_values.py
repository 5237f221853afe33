import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from bayesimp.planning.possible_values import PossibleValues, find_lattice_step

STEPS = st.sampled_from([0.001, 0.05, 0.1, 0.25, 1 / 3, 0.5, 1.0, 2.5, 5.0, 100.0])
INDICES = st.integers(-50, 50)
POSITIONS = st.lists(st.floats(-200, 200), min_size=1, max_size=20).map(np.array)


@st.composite
def draw_lattice(draw):
    step = draw(STEPS)
    origin = step * draw(st.sampled_from([0, 0.5, 7]))
    lower, upper = sorted(origin + step * draw(INDICES) for _ in range(2))
    return PossibleValues(lower, upper, step, origin)


@given(draw_lattice(), POSITIONS)
def test_the_result_is_the_nearest_point_of_the_lattice(lattice, positions):
    values = lattice.step * positions
    points = np.arange(lattice.lower, lattice.upper + lattice.step / 2, lattice.step)
    nearest = lattice.find_nearest(values)
    tolerance = 1e-7 * lattice.step
    assert ((nearest >= lattice.lower) & (nearest <= lattice.upper)).all()
    assert np.abs(nearest[:, None] - points).min(axis=1).max() < tolerance
    distances = np.abs(values[:, None] - points).min(axis=1)
    np.testing.assert_allclose(np.abs(nearest - values), distances, atol=tolerance)
    np.testing.assert_allclose(lattice.find_nearest(nearest), nearest, atol=tolerance)


@given(STEPS, INDICES, st.integers(0, 20), st.sampled_from([0, 0.1, 0.5, 0.9]))
def test_restricted_limits_are_the_outermost_points_within_them(step, first, count, margin):
    lower, upper = step * first, step * (first + count)
    lattice = PossibleValues(step=step)
    restricted = lattice.restrict_limits(lower - margin * step, upper + margin * step)
    assert (restricted.lower, restricted.upper) == pytest.approx((lower, upper), abs=1e-7 * step)
    assert lattice.restrict_limits(-np.inf, np.inf) == lattice


@given(POSITIONS)
def test_with_no_step_values_are_only_clipped(values):
    np.testing.assert_array_equal(PossibleValues().find_nearest(values), values)
    np.testing.assert_array_equal(PossibleValues(-1, 3).find_nearest(values), values.clip(-1, 3))


@given(st.integers(1, 4), POSITIONS)
def test_decimal_steps_give_the_floats_that_a_file_would_hold(decimals, values):
    lattice = PossibleValues(step=1 / 10**decimals, origin=0.3)
    for value in lattice.find_nearest(values):
        assert value == float(f"{value:.{decimals}f}")


def test_zero_has_no_sign():
    assert not np.signbit(PossibleValues(step=1.0, origin=0.0).find_nearest(np.array([-0.2])))


@given(STEPS, st.floats(-50, 50), st.floats(0.01, 10), st.floats(0.01, 0.99))
def test_a_censored_value_stays_strictly_within_its_limits(step, start, width, fraction):
    lower, upper, value = step * (start + width * np.array([[0], [1], [fraction]]))
    nearest = PossibleValues(step=step).find_nearest(value, (lower, upper))
    assert lower < nearest < upper
    assert abs(nearest - value) <= step * (1 + 1e-7)
    if width > 1.001:
        assert nearest / step == pytest.approx(np.round(nearest / step), abs=1e-6)


@given(STEPS, st.sets(INDICES, min_size=1, max_size=30), INDICES)
def test_the_step_of_a_lattice_is_recovered(step, indices, first):
    indices = np.array(sorted(indices | {first, first + 1}))
    assume(len(indices) >= 3)
    assert find_lattice_step(step * indices) == pytest.approx(step)


@pytest.mark.parametrize("size", [10, 100, 1000])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9, 1e20])
def test_continuous_values_have_no_step(rng, size, unit):
    assert find_lattice_step(np.sort(unit * rng.normal(size=size))) == 0
