from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesimp.data.frames import build_table
from bayesimp.errors import DataError, FormulaError
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import Expr, evaluate_expr, make_column, make_constant
from bayesimp.formula.parser import parse_formula

NAN = np.nan
X = np.array([1, 2, 4, NAN, 8, 9])
Z = np.array([3, 0, -1, 2, NAN, 2])
FRAME = pd.DataFrame(
    {
        "y": [1.0, 2, 3, 4, 5, 6],
        "x": X,
        "z": Z,
        "g": ["a", "b", "c", "a", None, "b"],
        "h": ["u", "v", "v", "v", "u", "u"],
        "o": pd.Categorical(list("qsqsts"), categories=list("pqrst"), ordered=True),
        "n": pd.Categorical(list("qsqsts"), categories=list("pqrst")),
        "flag": [True, False, True, True, False, False],
    },
    index=[10, 20, 30, 40, 50, 60],
)


def evaluate_design(text, frame=FRAME, reserved_names=()):
    """The design, and the values of its features by name."""
    formula = parse_formula(text, list(frame))
    table = build_table(frame, formula.columns)
    design = build_design(formula, table, reserved_names)
    return design, {f.name: evaluate_expr(f.expr, table.values) for f in design.features}


def assert_columns(text, expected):
    values = evaluate_design(text)[1]
    assert list(values) == list(expected)
    np.testing.assert_allclose(list(values.values()), list(expected.values()), atol=1e-14)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x - z - 1)", X - Z - 1),
        ("I(z / x / 2 * 3)", Z / X / 2 * 3),
        ("I(1 + 2 * x^2)", 1 + 2 * X**2),
        ("I(-x^2)", -(X**2)),
        ("I(2^z^2)", 2 ** (Z**2)),
        ("{(x + z)**-1}", 1 / (X + Z)),
        ("np.log(x)", np.log(X)),
        ("log2(x)", np.log2(X)),
        ("log10(x)", np.log10(X)),
        ("log1p(x)", np.log1p(X)),
        ("arcsinh(z)", np.log(Z + np.sqrt(Z**2 + 1))),
        ("exp(sqrt(abs(z)))", np.exp(np.sqrt(np.abs(Z)))),
        ("center(x)", X - 4.8),
        ("scale(log(x))", (np.log(X) - np.nanmean(np.log(X))) / np.nanstd(np.log(X), ddof=1)),
        ("I(x > 4)", [0, 0, 0, NAN, 1, 1]),
        ("I(x >= 4)", [0, 0, 1, NAN, 1, 1]),
        ("I(x < 2 + 2)", [1, 1, 0, NAN, 0, 0]),
        ("I(x <= 4)", [1, 1, 1, NAN, 0, 0]),
        ("I(z == -1)", [0, 0, 1, 0, NAN, 0]),
        ("I(z != 2)", [1, 1, 1, 0, NAN, 0]),
        ('I(g == "a")', [1, 0, 0, 1, NAN, 0]),
        ("I(y * (g != 'b'))", [1, 0, 3, 4, NAN, 0]),
        ("I('r' < o)", [0, 1, 0, 1, 1, 1]),
        ("I(flag == True)", [1, 0, 1, 1, 0, 0]),
    ],
)
def test_a_term_has_its_value_and_its_typed_name(term, expected):
    assert_columns(f"n ~ {term}", {term: expected})


def test_lowering_folds_constants_and_shares_parts():
    design, _ = evaluate_design("y ~ I(x / 4) + sqrt(x) + h + h:sqrt( x )")
    quarter, root, dummy, both = (f.expr for f in design.features)
    assert quarter == Expr("multiply", (make_column("x"), make_constant(0.25)))
    assert root == Expr("power", (make_column("x"), make_constant(0.5)))
    assert dummy == Expr("among", (make_column("h"),), (1.0,))
    assert both == Expr("multiply", (dummy, root))


def test_learned_state_is_reused_on_new_rows():
    design, _ = evaluate_design("y ~ center(x)")
    assert evaluate_expr(design.features[0].expr, {"x": np.array([100.0])}) == pytest.approx(95.2)
    assert design.notes == ("center(x) subtracts the observed mean, 4.8.",)


def test_response_and_offsets():
    design, values = evaluate_design("log(y) ~ offset(log(x)) + z + offset(2 * z)")
    assert list(values) == ["z"]
    assert (design.response.name, design.response.expr) == (
        "log(y)",
        Expr("log", (make_column("y"),)),
    )
    np.testing.assert_allclose(evaluate_expr(design.offset, {"x": X, "z": Z}), np.log(X) + 2 * Z)
    labelled, _ = evaluate_design("g ~ 1")
    assert (labelled.response.expr, labelled.features, labelled.offset) == (
        make_column("g"),
        (),
        None,
    )


def test_dummies_and_their_interactions():
    b, c = np.array([[0, 1, 0, 0, NAN, 1], [0, 0, 1, 0, NAN, 0]])
    log = np.log(X)
    expected = {"g[b]": b, "g[c]": c, "log(x)": log, "g[b]:log(x)": b * log, "g[c]:log(x)": c * log}
    assert_columns("y ~ g * log(x)", expected)


@pytest.mark.parametrize(
    "setting",
    [
        'ref="b"',
        "reference='b'",
        'base="b"',
        '"b"',
        'Treatment("b")',
        'Treatment(reference="b")',
        'contr.treatment(base="b")',
    ],
)
def test_reference_level(setting):
    expected = {"g[a]": [1, 0, 0, 1, NAN, 0], "g[c]": [0, 0, 1, 0, NAN, 0]}
    assert_columns(f"y ~ C(g, {setting})", expected)


def test_numbers_as_levels():
    assert_columns(
        "y ~ C(z, ref=0)",
        {"z[-1]": [0, 0, 1, 0, NAN, 0], "z[2]": [0, 0, 0, 1, NAN, 1], "z[3]": [1, 0, 0, 0, NAN, 0]},
    )


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("0 + g + h", "g[a] g[b] g[c] h[v]"),
        ("0 + x + h", "x h[u] h[v]"),
        ("0 + h + h:x + h:g", "h[u] h[v] h[u]:x h[v]:x h[u]:g[b] h[v]:g[b] h[u]:g[c] h[v]:g[c]"),
        ("h:g", "h[v] h[u]:g[b] h[v]:g[b] h[u]:g[c] h[v]:g[c]"),
        ("h / x", "h[v] h[u]:x h[v]:x"),
        ("x + h + h:x", "x h[v] h[v]:x"),
        ("x:h + x:g", "x:h[u] x:h[v] x:g[b] x:g[c]"),
        ("C(h, 'v') + x + h:x + h", "h[u] x h[u]:x"),
        ("h:poly(x,1)", "h[u]:poly(x,1)[1] h[v]:poly(x,1)[1]"),
    ],
)
def test_marginality(right, names):
    assert list(evaluate_design(f"y ~ {right}")[1]) == names.split()


GRID = pd.DataFrame(list(product("abc", "uv", "pq", [1.0, 2, 4])), columns=list("ghkx"))
GRID["y"] = np.arange(len(GRID))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from("ghkx"), min_size=1, unique=True), min_size=1, max_size=5),
    st.booleans(),
)
def test_any_terms_have_full_rank_and_span_all_their_cells(terms, intercept):
    _, values = evaluate_design(f"y ~ {int(intercept)} + " + " + ".join(map(":".join, terms)), GRID)
    constant = [np.ones(len(GRID))] * intercept
    coded = np.array([*constant, *values.values()])
    full = {name: pd.get_dummies(GRID[name]).to_numpy(float).T for name in "ghk"} | {"x": [GRID.x]}
    cells = [np.prod(parts, axis=0) for term in terms for parts in product(*map(full.get, term))]
    rank = np.linalg.matrix_rank
    assert len(coded) == rank(coded) == rank([*constant, *cells]) == rank([*coded, *cells])


def test_an_unobserved_nominal_level_is_left_out():
    design, values = evaluate_design("y ~ n")
    assert list(values) == ["n[s]", "n[t]"]
    assert design.notes[1] == "Level 'r' of 'n' is never observed, and is left out."


def test_an_unobserved_ordinal_level_joins_its_neighbour():
    design, _ = evaluate_design("y ~ 0 + o")
    codes = {f.name: f.expr.state for f in design.features}
    assert codes == {"o[q]": (0, 1, 2), "o[s]": (3,), "o[t]": (4,)}
    assert design.notes[1] == "Level 'r' of 'o' is never observed, and shares the effect of 'q'."


def test_backticks_are_kept_only_for_name_collisions():
    odd = ["blood pressure", "sigma", "Intercept", "h[v]", "log(x)"]
    frame = FRAME[["y", "x", "h"]].assign(**dict.fromkeys(odd, Z))
    _, values = evaluate_design("y ~ . + log(x) + x:sigma", frame, reserved_names={"sigma"})
    assert list(values) == [
        *("x", "h[v]", "blood pressure", "`sigma`", "`Intercept`"),
        *("`h[v]`", "`log(x)`", "log(x)", "x:`sigma`"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ log(abs(z))", r"log\(abs\(z\)\) takes the log of zero in row 20, where 'z' is 0.*1p"),
        ("y ~ log(z - 1)", "log of a negative number in row 20 and 1 more"),
        ("y ~ sqrt(z)", "root of a negative number in row 30, where 'z' is -1"),
        ("y ~ I(x / z)", "divides by zero in row 20"),
        ("y ~ exp(100 * x)", "overflows in row 50 and 1 more.*Rescale"),
        ("y ~ exp(60 * x):exp(61 * x)", r"\):exp\(61 \* x\) overflows in row 50"),
        ("y ~ I(log(x - 1) > 0)", "log of zero in row 10"),
        ("y ~ offset(log(x - 1))", "log of zero in row 10"),
        ("z ~ x:log(abs(y - 4))", "log of zero in row 40"),
        ("log(y - 1) ~ x", "log of zero in row 10"),
        ("y ~ scale(0 * x)", "two different observed values"),
        ("y ~ scale(1e200 * x)", "too large or small"),
    ],
)
def test_a_term_must_be_finite_on_observed_rows(text, message):
    with pytest.raises(DataError, match=message):
        evaluate_design(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x / z", r"x is numeric. For the ratio, write I\(x / z\)"),
        ("y ~ log(g)", "arithmetic on 'g', which holds labels"),
        ("y ~ o^2", "arithmetic on 'o'"),
        ("log(g) ~ x", "arithmetic on 'g'"),
        ("y ~ I(g == 'A')", "Did you mean 'a'"),
        ("y ~ I(g > 'a')", "needs an order"),
        ("y ~ I(o >= 'p')", "the same for every level"),
        ("y ~ I(x == 'a')", "only be compared with a labelled column"),
        ("y ~ C(n, ref='r')", "no observed level 'r'"),
        ("y ~ C(g, 'a') + x:C(g, 'b')", "two reference levels"),
        ("y ~ I(x / 0)", "constant that is not finite"),
        ("y ~ x^1000", "from -100 to 100"),
    ],
)
def test_term_must_match_its_column_types(text, message):
    with pytest.raises(FormulaError, match=message):
        evaluate_design(text)


def test_wide_design_is_rejected_before_it_is_built():
    rows = np.arange(3000)
    frame = pd.DataFrame({"y": rows, "id": rows, "a": rows % 1500, "b": rows % 1400})
    for right in ("C(id)", "C(a):C(b)", "C(a) + C(b)"):
        with pytest.raises(FormulaError, match="2,000 columns"):
            evaluate_design(f"y ~ {right}", frame)


def test_long_sums_and_the_deepest_nesting_evaluate():
    long = f"I({' + '.join(['x'] * 2000)})"
    assert_columns(f"y ~ {long}", {long: 2000 * X})
    deep = "abs(0 + 1 * " * 25 + "x" + ")" * 25
    assert_columns(f"y ~ {deep}", {deep: X})
