"""Bad input is refused by `Model`, so before any compiling, in words that name the culprit."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import make_clinic_data

import bayesimp as bi

DATA = make_clinic_data().set_axis([f"p{row}" for row in range(200)])


def get_error_message(formula, data=DATA, **options):
    with pytest.raises(bi.Error) as caught:
        bi.Model(formula, data, **options)
    return str(caught.value)


def assert_names(message, *expected_names):
    assert [
        expected_name for expected_name in expected_names if expected_name not in message
    ] == [], message


def replace_cell(column, value):
    frame = DATA.astype({column: object if isinstance(value, str) else float})
    frame.loc["p5", column] = value
    return frame


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("score ~ wieght", {}),
        ("wieght ~ age", {}),
        ("score ~ age:log(wieght)", {}),
        ("score ~ age", {"auxiliary": ["wieght"]}),
        ("score ~ weight", {"order": ["wieght"]}),
        ("score ~ weight", {"bounds": {"wieght": (-9, 9)}}),
        ("score ~ weight", {"family": {"wieght": "student"}}),
        ("score ~ weight", {"conditionals": ["wieght ~ age"]}),
        ("score ~ weight", {"priors": {"wieght": pm.Normal.dist(0, 1)}}),
    ],
)
def test_an_unknown_name_comes_with_the_nearest_one(formula, options):
    assert_names(get_error_message(formula, **options), "'wieght'", "Did you mean 'weight'")


@pytest.mark.parametrize(
    ("formula", "column", "value", "expected_names"),
    [
        ("score ~ weight", "weight", np.inf, ["infinite", "missing"]),
        ("score ~ weight", "score", -np.inf, ["infinite", "missing"]),
        ("score ~ log(creat)", "creat", 0, ["log(creat)", "zero", "log1p"]),
        ("log(creat) ~ age", "creat", 0, ["log(creat)", "zero"]),
        ("score ~ sqrt(creat)", "creat", -1, ["sqrt(creat)", "negative"]),
        ("score ~ I(age/creat)", "creat", 0, ["I(age/creat)", "zero"]),
        ("score ~ weight", "weight", "n/a", ["'n/a'", "numeric", "missing"]),
        ("score ~ site", "site", "East", ["'East'", "'east'", "case"]),
        ("score ~ site", "site", "east ", ["'east '", "'east'", "spaces"]),
    ],
)
def test_a_bad_cell_is_named_by_column_and_row(formula, column, value, expected_names):
    assert_names(
        get_error_message(formula, replace_cell(column, value)), repr(column), "p5", *expected_names
    )


@pytest.mark.parametrize(
    ("family", "column", "value"),
    [
        ("lognormal", "creat", -1),
        ("gamma", "creat", 0),
        ("beta", "share", 1),
        ("poisson", "visits", 1.5),
        ("poisson", "visits", -1),
        ("negativebinomial", "visits", -1),
    ],
)
@pytest.mark.parametrize("formula", ["{} ~ age", "score ~ {}"], ids=["outcome", "covariate"])
def test_a_value_outside_its_family(formula, family, column, value):
    data = replace_cell(column, value)
    data.loc[data.score.last_valid_index(), column] = np.nan
    message = get_error_message(formula.format(column), data, family={column: family})
    assert_names(message, repr(column), "p5", family, f"is {value}", "another family")


def test_a_value_outside_its_bounds():
    message = get_error_message(
        "score ~ creat", replace_cell("creat", 99), bounds={"creat": (0, 50)}
    )
    assert_names(message, "'creat'", "99", "p5", "50", "widen")


@pytest.mark.parametrize("column", ["score", "weight"])
@pytest.mark.parametrize(
    ("values", "fault"),
    [
        (np.nan, "missing in every row"),
        (None, "missing in every row"),
        (3.0, "constant"),
        ("same", "constant"),
        (DATA.weight * 0, "constant"),
        (pd.date_range("2020-01-01", periods=200), "dates"),
        (pd.date_range("2020-01-01", periods=200).astype(str), "dates"),
        (pd.to_timedelta(np.arange(200), "D"), "dates"),
    ],
)
def test_a_column_that_cannot_be_modelled(column, values, fault):
    assert_names(
        get_error_message("score ~ weight", DATA.assign(**{column: values})), repr(column), fault
    )


@pytest.mark.parametrize(
    ("formula", "duplicate", "expected_names"),
    [
        ("score ~ weight + age + twin", 12 * DATA.age + 1, ["twin", "age"]),
        ("score ~ weight + age + twin", DATA.weight + DATA.age, ["twin", "weight", "age"]),
        ("score ~ site + twin", DATA.site == "east", ["twin", "site[north]", "site[west]"]),
        ("score ~ weight + I(2*weight)", 0, ["I(2*weight)"]),
        ("score ~ smoker + I(smoker**2)", 0, ["I(smoker**2)"]),
        ("score ~ age + twin", 2 * DATA.score, ["score", "twin"]),
    ],
)
def test_exactly_collinear_terms(formula, duplicate, expected_names):
    assert_names(get_error_message(formula, DATA.assign(twin=duplicate)), "exact", *expected_names)


def test_an_auxiliary_that_copies_a_covariate():
    message = get_error_message(
        "score ~ weight", DATA.assign(twin=2.2 * DATA.weight), auxiliary=["twin"]
    )
    assert_names(message, "'twin'", "weight", "exact")


def test_a_level_seen_only_where_the_outcome_is_missing():
    data = DATA.assign(score=DATA.score.mask(DATA.site == "west"))
    assert_names(get_error_message("score ~ site", data), "site[west]", "cannot be estimated")


def test_duplicate_labels():
    data = pd.concat([DATA, DATA.weight], axis=1)
    assert_names(get_error_message("score ~ weight", data), "2 columns", "'weight'", "Rename")


@pytest.mark.parametrize(
    ("data", "expected_names"),
    [
        (DATA.iloc[:0], ["no rows"]),
        (DATA.dropna().iloc[:3], ["3 coefficients", "3 observed"]),
        (DATA.to_dict("list"), ["DataFrame", "dict"]),
    ],
)
def test_data_that_are_no_usable_table(data, expected_names):
    assert_names(get_error_message("score ~ weight + age", data), *expected_names)


@pytest.mark.parametrize(
    ("formula", "options", "expected_names"),
    [
        ([], {}, ["empty", "None"]),
        ("score + age", {}, ["'~'"]),
        ("score ~ score + age", {}, ["'score'", "both sides"]),
        (["score ~ age", "score ~ weight"], {}, ["'score'", "two formulas"]),
        (["score ~ weight", "weight ~ score"], {}, ["cycle", "score", "weight"]),
        ("I(score**2) ~ age", {}, ["'score'", "I(score**2)"]),
        ("I(score - share) ~ age", {}, ["'score'", "offset("]),
        ("score ~ I(age/weight)", {}, ["I(age/weight)", "'weight'", "bounds"]),
        ("dose ~ 0 + age", {}, ["cuts", "dose"]),
        ("score ~ age", {"family": "gausian"}, ["'gausian'", "gaussian"]),
        (None, {"family": "gaussian"}, ["dict"]),
        ("site ~ age", {"family": "gaussian"}, ["'site'", "categorical"]),
        ("site ~ age", {"family": "ordinal"}, ["'site'", "ordered=True"]),
        ("visits ~ age", {"family": "bernoulli"}, ["'visits'", "bernoulli"]),
        ("score ~ age", {"family": {"creat": "gamma"}}, ["'creat'", "not in the model"]),
        ("score ~ creat", {"bounds": {"creat": (9, 0)}}, ["'creat'", "(9, 0)"]),
        ("score ~ creat", {"bounds": {"creat": 0}}, ["'creat'", "(lower, upper)"]),
        ("score ~ site", {"bounds": {"site": (0, 1)}}, ["'site'", "categories"]),
        ("score ~ weight", {"auxiliary": ["weight"]}, ["'weight'", "auxiliary"]),
        ("score ~ weight", {"auxiliary": ["proxy", "proxy"]}, ["'proxy'", "twice"]),
        ("score ~ weight", {"order": ["score", "weight"]}, ["'score'", "outcome"]),
        ("score ~ weight", {"order": ["creat"]}, ["'creat'", "not in the model"]),
        ("score ~ weight", {"conditionals": "linaer"}, ["'linaer'", "'linear'"]),
        ("score ~ weight", {"conditionals": ["weight ~ score"]}, ["'score'", "outcome"]),
        (
            "score ~ weight + creat",
            {"conditionals": ["weight ~ creat"], "order": ["weight", "creat"]},
            ["cycle", "weight", "creat"],
        ),
    ],
)
def test_arguments_that_describe_no_model(formula, options, expected_names):
    assert_names(get_error_message(formula, **options), *expected_names)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_levels_of_a_column_whose_imputations_could_be_no_level(family):
    data = DATA.assign(visits=DATA.visits.clip(0, 3).where(DATA.weight.notna()))
    assert_names(
        get_error_message("score ~ C(visits)", data, family={"visits": family}), "visits", family
    )


@pytest.mark.parametrize(
    ("row", "prior", "fault"),
    [
        ("age", (0, 1), "PyMC distribution"),
        ("age", pm.Normal, "PyMC distribution"),
        ("age", pm.Normal.dist([0, 1], 1), "single"),
        ("age", pm.Normal.dist(pm.Normal.dist(0, 1), 1), "fixed"),
        ("age", pm.Normal.dist(0, -1), "positive"),
        ("age", pm.Uniform.dist(1, 0), "lower"),
        ("age", pm.Poisson.dist(1), "Poisson"),
        ("sigma", pm.Uniform.dist(-3, -1), "positive"),
    ],
)
def test_an_unusable_prior(row, prior, fault):
    assert_names(get_error_message("score ~ age", priors={row: prior}), repr(row), fault)


def test_two_priors_for_one_row():
    priors = {"I(age^2)": pm.Normal.dist(0, 1), "I(age**2)": pm.Normal.dist(0, 2)}
    assert_names(get_error_message("score ~ I(age**2)", priors=priors), "I(age**2)")


@pytest.mark.parametrize("formula", ["score ~ I({})", "I({}) ~ age", "score ~ offset({})"])
def test_a_formula_runs_no_code(formula, tmp_path):
    marker_file = tmp_path / "ran"
    assert "open" in get_error_message(formula.format(f"open({str(marker_file)!r}, 'w')"))
    assert not marker_file.exists()
