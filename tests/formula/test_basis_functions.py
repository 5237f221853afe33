import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesimp.data.frames import build_table
from bayesimp.errors import Error
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.parser import parse_formula

X = np.array([0.3, 0.9, 1.4, 2.2, 2.5, np.nan, 3.1, 4.0, 4.4, 5.9, 7.3, 8.8, 12.5])

# predict(<term>, <point>) in R, with the splines package and the observed values of X.
R_BASIS_VALUES = {
    "bs(x)": {
        1: [0.15294507, 0.00930969993, 0.000188892462],
        7: [0.334843555, 0.407900331, 0.165632256],
    },
    "bs(x, df=5)": {
        1: [0.57615697, 0.124636304, 0.00291043003, 0, 0],
        7: [0, 0.177661478, 0.504800486, 0.296441211, 0.0210968253],
    },
    "bs(x, df=4, degree=2)": {
        1: [0.504830918, 0.0507246377, 0, 0],
        7: [0, 0.394085461, 0.529564123, 0.0763504155],
    },
    "bs(x, knots=c(2, 6), degree=1)": {1: [0.411764706, 0, 0], 7: [0, 0.846153846, 0.153846154]},
    "ns(x)": {-2: [-0.151155948], 3.5: [0.210303928], 15: [0.96608367]},
    "ns(x, 2)": {
        -2: [-0.356338712, 0.205547626],
        3.5: [0.433120645, -0.210763149],
        15: [0.105401742, 1.29381082],
    },
    "ns(x, df=3)": {
        -2: [0.343384834, -0.799725205, 0.456340371],
        3.5: [-0.0182574863, 0.62467408, -0.353474313],
        15: [-0.603010189, 0.417536887, 1.1854733],
    },
    "ns(x, df=5)": {
        -2: [0, 0, 0.570987544, -1.43163665, 0.860649109],
        3.5: [0.609502613, 0.357907355, -0.00156059861, 0.021478452, -0.0129120825],
        15: [0, 0, -0.73251358, 0.468017625, 1.26449595],
    },
    "ns(x, knots=c(2, 6))": {
        -2: [0.281123685, -0.735246562, 0.454122876],
        3.5: [-0.00134920085, 0.592479382, -0.361216257],
        15: [-0.621744054, 0.472253681, 1.14949037],
    },
    "poly(x, 3)": {
        -2: [-0.536863035, 1.13295126, -2.50905193],
        3.5: [-0.0784806248, -0.180867201, 0.278481132],
        15: [0.879955324, 1.46413918, 2.78760072],
    },
    "poly(x, 2, raw=TRUE)": {-2: [-2, 4], 3.5: [3.5, 12.25], 15: [15, 225]},
}


def build_test_design(term, x=X):
    table = build_table(pd.DataFrame({"y": np.arange(len(x)), "x": x}), ["y", "x"])
    return build_design(parse_formula(f"y ~ {term}", ["y", "x"]), table)


def evaluate_basis(term, points_x, x=X):
    values = {"x": np.array(points_x, dtype=float)}
    return np.column_stack(
        [evaluate_expr(f.expr, values) for f in build_test_design(term, x).features]
    )


@pytest.mark.parametrize("term", R_BASIS_VALUES)
def test_bases_match_r(term):
    points, rows = zip(*R_BASIS_VALUES[term].items(), strict=True)
    np.testing.assert_allclose(evaluate_basis(term, points), rows, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(("end", "step"), [(0.3, -1.0), (12.5, 1.0)])
def test_b_splines_continue_along_their_tangent(end, step):
    inside, edge, near, far = evaluate_basis(
        "bs(x, df=5)", end + step * np.array([-1e-7, 0, 1, 50])
    )
    slope = (edge - inside) / 1e-7
    np.testing.assert_allclose(near - edge, slope, atol=1e-6)
    np.testing.assert_allclose(far - edge, 50 * (near - edge), atol=1e-10)


def test_columns_are_numbered_and_the_knots_are_noted():
    built_design = build_test_design("ns(x, df=2)")
    assert [f.name for f in built_design.features] == ["ns(x, df=2)[1]", "ns(x, df=2)[2]"]
    assert built_design.notes == (
        "ns(x, df=2) has inner knots at 3.55, and is linear below 0.3 and above 12.5.",
    )


def test_spellings_of_one_spline_give_equal_expressions():
    terms = ["bs(x, knots=[2, 6])", "bs(x, knots=(6, 2))", "bs(x, 5, c(2, 6), 3)"]
    assert len({tuple(f.expr for f in build_test_design(term).features) for term in terms}) == 1


def test_a_basis_of_a_transform_learns_from_the_transformed_values():
    np.testing.assert_allclose(
        evaluate_basis("ns(log(x), 3)", X), evaluate_basis("ns(x, 3)", np.log(X), np.log(X))
    )


@pytest.mark.parametrize("term", ["bs(x, df=6)", "ns(x, df=4)", "poly(x, 4)"])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1e6), (0, 1e-6), (1e6, 1)])
def test_bases_do_not_depend_on_units(term, shift, scale):
    rescaled = shift + scale * X
    np.testing.assert_allclose(
        evaluate_basis(term, rescaled, rescaled), evaluate_basis(term, X), atol=1e-8
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(1, 8))
def test_polynomials_are_orthonormal_and_centred(seed, degree):
    x = np.random.default_rng(seed).gamma(3, 10, size=60)
    columns = np.column_stack([np.full(60, 60**-0.5), evaluate_basis(f"poly(x, {degree})", x, x)])
    np.testing.assert_allclose(columns.T @ columns, np.eye(degree + 1), atol=1e-8)


@pytest.mark.parametrize(
    ("term", "x", "message"),
    [
        ("bs(x, df=2)", X, "at least the degree, 3"),
        ("bs(x, df=9, knots=[2])", X, "knots make df 4"),
        ("ns(x, knots=[2, 40])", X, "inside the observed 0.3 to 12.5"),
        ("ns(x, knots=[2, 2])", X, "knots must differ"),
        ("ns(x, df=3)", [0, 0, 0, 0, 0, 0, 1, 2, 3, 4], "tied values.*Lower df"),
        ("poly(x, 3)", [1, 2, 3, 1, 2, 3], "at least 4 different observed values, and has 3"),
        ("poly(x, 20, raw=True)", 1e20 * np.arange(30), "overflows"),
    ],
)
def test_basis_with_too_few_distinct_values_is_rejected(term, x, message):
    with pytest.raises(Error, match=message):
        build_test_design(term, x)
