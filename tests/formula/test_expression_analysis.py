import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesimp.formula.expression import (
    Expr,
    apply_operation,
    evaluate_expr,
    make_column,
    make_constant,
)
from bayesimp.formula.expression_analysis import (
    REAL_LINE,
    compute_range,
    find_domain_constraints,
    invert_expr,
    is_monotone,
    strip_affine,
)

X = make_column("x")
Z = make_column("z")
INF = np.inf


def make_operator(op):
    return lambda *args: apply_operation(
        op, *(a if isinstance(a, Expr) else make_constant(a) for a in args)
    )


add, multiply, power, log, exp, absolute, arcsinh = map(
    make_operator, ["add", "multiply", "power", "log", "exp", "abs", "arcsinh"]
)


def extend_strategy(operands):
    return st.one_of(
        st.builds(add, operands, operands | st.sampled_from([-2, 1])),
        st.builds(multiply, operands, operands | st.sampled_from([-2, 0.5])),
        st.builds(power, operands, st.sampled_from([-2, -1, -0.5, 0.5, 2, 3])),
        *(st.builds(function, operands) for function in (log, exp, absolute, arcsinh)),
    )


expressions = st.recursive(st.sampled_from([X, Z]), extend_strategy, max_leaves=4)
intervals = st.sampled_from([REAL_LINE, (0, INF), (-INF, 0), (0, 1), (-2, 1), (0.5, 2), (-2, -0.5)])


def make_grid(interval, count):
    return np.linspace(*np.clip(interval, -3, 3), count)


def evaluate_where_defined(expr, values):
    """The expression's values, with NaN wherever any subexpression is not finite."""
    cache = {}
    result = evaluate_expr(expr, values, cache) + 0 * sum(values.values())
    for part in cache.values():
        result = np.where(np.isfinite(part), result, np.nan)
    return result


@pytest.mark.parametrize(
    ("expr", "x", "expected"),
    [
        (add(multiply(-2, X), 1), (0, 3), (-5, 1)),
        (multiply(X, Z), (0, INF), (0, INF)),
        (multiply(X, Z), (-1, 2), (-4, 8)),
        (multiply(X, make_column("other")), (1, 2), REAL_LINE),
        (log(X), (0, 1), (-INF, 0)),
        (log(X), REAL_LINE, REAL_LINE),
        (exp(X), (-INF, 0), (0, 1)),
        (absolute(X), (-3, 2), (0, 3)),
        (absolute(X), (-3, -2), (2, 3)),
        (power(X, 2), (-3, 2), (0, 9)),
        (power(X, 3), (-3, 2), (-27, 8)),
        (power(X, 0.5), REAL_LINE, (0, INF)),
        (power(X, -1), (0, 2), (0.5, INF)),
        (power(X, -1), (-1, 2), REAL_LINE),
        (power(X, -2), (-1, 2), (0.25, INF)),
        (power(2, X), REAL_LINE, (0, INF)),
        (apply_operation("less", X, Z), REAL_LINE, (0, 1)),
    ],
)
def test_compute_range(expr, x, expected):
    assert compute_range(expr, {"x": x, "z": (0, 4)}) == expected


@settings(max_examples=300)
@given(expressions, intervals, intervals)
def test_range_contains_every_defined_value(expr, x, z):
    values = evaluate_where_defined(expr, {"x": make_grid(x, 25)[:, None], "z": make_grid(z, 13)})
    values = values[~np.isnan(values)]
    lower, upper = compute_range(expr, {"x": x, "z": z})
    tolerance = 1e-9 * (1 + np.abs(values))
    assert ((values >= lower - tolerance) & (values <= upper + tolerance)).all()


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (add(power(X, 2), exp(Z)), []),
        (log(add(X, 1)), [(add(X, 1), "positive")]),
        (power(X, 0.5), [(X, "nonnegative")]),
        (power(X, -0.5), [(X, "positive")]),
        (power(X, Z), [(X, "positive")]),
        (power(multiply(power(X, 2), Z), -1), [(X, "nonzero"), (Z, "nonzero")]),
        (power(log(X), 0.5), [(log(X), "nonnegative"), (X, "positive")]),
    ],
)
def test_find_domain_constraints(expr, expected):
    assert list(find_domain_constraints(expr)) == expected


@pytest.mark.parametrize(
    "expr",
    [
        X,
        log(add(X, 1)),
        add(3, multiply(X, -2)),
        power(X, 0.5),
        power(X, 2),
        power(add(1, exp(multiply(-1, X))), -1),
    ],
)
def test_inverse_recovers_the_column(expr):
    x = np.linspace(0.1, 5, 9)
    result = evaluate_expr(expr, {"x": x})
    np.testing.assert_allclose(
        evaluate_expr(invert_expr(expr, make_column("result")), {"result": result}), x
    )


@pytest.mark.parametrize("expr", [add(X, log(X)), multiply(X, Z), absolute(X), power(X, 0)])
def test_noninvertible_expression_gives_none(expr):
    assert invert_expr(expr, make_column("result")) is None


def test_strip_affine_keeps_operands_that_read_the_column():
    assert strip_affine(add(multiply(Z, log(add(X, 1))), 2), "x") == log(add(X, 1))
    assert strip_affine(multiply(X, log(X)), "x") == multiply(X, log(X))


@pytest.mark.parametrize(
    ("expr", "x", "expected"),
    [
        (multiply(X, power(Z, 2)), REAL_LINE, True),
        (exp(multiply(X, Z)), REAL_LINE, True),
        (log(add(X, 1)), (-1, INF), True),
        (power(X, 2), (0, INF), True),
        (power(X, -1), (0, INF), True),
        (power(X, 2), REAL_LINE, False),
        (power(log(X), 2), (0, INF), False),
        (power(add(X, -1), 2), (0, INF), False),
        (multiply(X, log(X)), (0, INF), False),
        (absolute(X), REAL_LINE, False),
        (apply_operation("less", X, make_constant(1)), REAL_LINE, False),
    ],
)
def test_is_monotone(expr, x, expected):
    assert is_monotone(expr, "x", {"x": x}) is expected


@settings(max_examples=300)
@given(expressions.filter(lambda expr: "x" in expr.columns), intervals, intervals)
def test_is_monotone_has_no_false_positives(expr, x, z):
    values = evaluate_where_defined(expr, {"x": make_grid(x, 49), "z": make_grid(z, 7)[:, None]})
    steps = np.diff(values)
    tolerance = 1e-9 * (1 + np.abs(values[:, 1:]))
    changes_direction = ((steps > tolerance).any(axis=1) & (steps < -tolerance).any(axis=1)).any()
    assert not (changes_direction and is_monotone(expr, "x", {"x": x, "z": z}))
