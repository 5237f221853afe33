import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesimp.errors import FormulaError
from bayesimp.formula.parser import build_main_effects_formula, parse_formula
from bayesimp.formula.term_expansion import format_term

NAMES = ["y", "a", "b", "c", "Solar.R", "blood pressure"]
MANY_NAMES = [f"x{i}" for i in range(2500)]
property_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a*b*c", "a b c a:b a:c b:c a:b:c"),
        ("a:b + c + a", "c a a:b"),
        ("a + b:a + a:b + a", "a b:a"),
        ("(a + b):c", "a:c b:c"),
        ("a*b:c", "a b:c a:b:c"),
        ("(a + b + c)^2", "a b c a:b a:c b:c"),
        ("(a + b + c)**3 - a:c", "a b c a:b b:c a:b:c"),
        ("a/b/c", "a a:b a:b:c"),
        ("(a + b)/c", "a b a:b:c"),
        (". - `blood pressure` - b", "a c Solar.R"),
        ("(. - `blood pressure` - Solar.R)^2", "a b c a:b a:c b:c"),
        ("a + a^2 + I(a**2) + {a^2}", "a I(a**2)"),
        ("b:log(a)^2 + a^-1 + a^(1/2)", "I(a**-1) I(a**(1/2)) b:I(log(a)**2)"),
        ("np.log(a) + log(a)", "np.log(a)"),
        ("a +\n  b", "a b"),
        ("1", ""),
    ],
)
def test_terms_expand_in_the_order_of_r(right, terms):
    assert [
        format_term(term) for term in parse_formula(f"y ~ {right}", NAMES).terms
    ] == terms.split()


@pytest.mark.parametrize(
    ("right", "intercept"),
    [("a", True), ("0 + a", False), ("a - 1", False), ("-1 + a", False), ("0 + a + 1", True)],
)
def test_intercept(right, intercept):
    assert parse_formula(f"y ~ {right}", NAMES).intercept is intercept


def test_columns_come_in_order_of_appearance():
    formula = parse_formula(
        "I(y - c) ~ Solar.R:C(b) + offset(log(a)) + `blood pressure` + c", NAMES
    )
    assert formula.response == "y"
    assert formula.predictors == ("Solar.R", "b", "a", "blood pressure", "c")
    assert formula.columns == ("y", "c", "Solar.R", "b", "a", "blood pressure")
    assert formula.categorical_columns == {"b"}


def test_the_dot_skips_the_left_side_and_removed_columns_are_not_read():
    assert parse_formula("I(y / a) ~ . - Solar.R", NAMES).predictors == ("b", "c", "blood pressure")


def test_a_column_may_share_its_name_with_a_function():
    assert parse_formula("y ~ C + log(log) + C(I)", ["y", "C", "log", "I"]).predictors == (
        "C",
        "log",
        "I",
    )


def test_main_effects_formula_text():
    assert build_main_effects_formula("y", []).text == "y ~ 1"
    assert build_main_effects_formula("y", ["a b", "g"], {"g"}).text == "y ~ `a b` + C(g)"


@property_settings
@given(st.lists(st.text(max_size=5) | st.text("`.a1 ~\\'"), min_size=1, max_size=5, unique=True))
def test_main_effects_formula_round_trips_any_names(names):
    formula = build_main_effects_formula(names[0], names[1:], names[2:3])
    assert formula.columns == tuple(names)
    assert parse_formula(formula.text, names) == formula


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not NoneType"),
        ("y + a", "has no '~'"),
        ("~ a", "needs an outcome"),
        ("y ~", "ends after 'y ~'"),
        ("y ~ a ~ b", "unexpected '~'"),
        ("y ~ a b", "unexpected 'b' after 'y ~ a'. Put an operator"),
        ("y ~ blood pressure", "backticks"),
        ("y ~ `blood pressure", "Close the quotation"),
        ("y ~ log(a", r"'\)' is missing"),
        ("y ~ solar.r", "Did you mean 'Solar.R'"),
        ("y ~ a + log(y)", "'y' is on both sides"),
        ("y + a ~ b", "list of formulas"),
        ("C(y) ~ a", "family="),
        ("1 ~ a", "reads no column"),
        ("y ~ a - b", r"b is not among those before it.*I\(a - b\)"),
        ("y ~ a + (b - a)", "a is not among those before it"),
        ("y ~ a + 2", "2 is not a term"),
        ("y ~ 2*a", r"write I\(2\*a\)"),
        ("y ~ a / 10", r"write I\(a / 10\)"),
        ("y ~ (a - 1)^2", r"write I\(\(a - 1\)\^2\)"),
        ("y ~ (a:b)^2", "no terms to cross"),
        ("y ~ (a + b)^0.5", "whole number"),
        ("y ~ a > 1", r"write I\(a > 1\)"),
        ("y ~ I(0 < a < 1)", "chains comparisons"),
        ("y ~ I(a > 0 & b > 0)", "multiply them"),
        ("y ~ I(a | b)", "not arithmetic"),
        ("y ~ sqr(a)", "Did you mean 'sqrt'"),
        ("y ~ factor(a)", r"write C\(g\)"),
        ("y ~ log(a, 2)", r"wrong number of arguments. Write log\(x\)"),
        ("y ~ log()", "wrong number of arguments"),
        ("y ~ ns(a, degree=2)", "no argument 'degree'"),
        ("y ~ bs(a, 4, df=5)", "gives df twice"),
        ("y ~ bs(a, knots=[b])", "must list"),
        ("y ~ poly(a, 2, raw=3)", "True or False"),
        ("y ~ C(a, Sum)", "Only treatment coding"),
        ("y ~ C(a + b)", "takes a column's name"),
        ("y ~ log(bs(a))", "a separate term"),
        ("y ~ b*offset(a)", "offset in an interaction"),
    ],
)
def test_invalid_formula_error_names_the_cause(text, message):
    with pytest.raises(FormulaError, match=message):
        parse_formula(text, NAMES)


@pytest.mark.parametrize("template", ["y ~ {}", "{} ~ a", "y ~ I({})", "y ~ bs(a, df={})"])
def test_python_in_a_formula_does_not_run(template, tmp_path):
    target = tmp_path / "written"
    with pytest.raises(FormulaError):
        parse_formula(template.format(f"open({str(target)!r}, 'w')"), NAMES)
    assert not target.exists()


@pytest.mark.parametrize(
    ("right", "message"),
    [
        pytest.param("x1 + " * 30_000 + "x1", "limit is 100,000", id="length"),
        pytest.param("(" * 5000 + "x1" + ")" * 5000, "25 levels", id="brackets"),
        pytest.param("log(" * 5000 + "x1" + ")" * 5000, "25 levels", id="calls"),
        pytest.param("-" * 5000 + "x1", "25 levels", id="signs"),
        pytest.param("*".join(MANY_NAMES[1:60]), "limit is 2,000", id="product"),
        pytest.param(f"({'+'.join(MANY_NAMES[1:120])})^9", "limit is 2,000", id="crossing"),
        (".", "limit is 2,000"),
        ("bs(x1, df=1e9)", "from 1 to 200"),
        ("poly(x1, 500)", "from 1 to 20"),
    ],
)
def test_size_limits(right, message):
    with pytest.raises(FormulaError, match=message):
        parse_formula(f"x0 ~ {right}", MANY_NAMES)


def test_a_thousand_terms():
    assert parse_formula("x0 ~ " + " + ".join(MANY_NAMES[1:1001]), MANY_NAMES).predictors == tuple(
        MANY_NAMES[1:1001]
    )


TOKENS = [*"ab.012+-*/:^(),=<|[]{}`'", "I(", "C(", "bs(", "df=", "knots=", "Treatment(", "'u'"]


@property_settings
@given(st.lists(st.sampled_from(TOKENS), max_size=8))
def test_any_text_parses_or_raises_a_formula_error(tokens):
    with contextlib.suppress(FormulaError):
        parse_formula("y ~ " + " ".join(tokens), NAMES)
