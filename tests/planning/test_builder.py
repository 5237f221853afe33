"""Families, order and terms: what the plan decides, with nothing sampled."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import add_blank_rows, make_clinic_data
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesimp as bi
from bayesimp.io.fit_file.schema import decode_record, encode_record

DATA = make_clinic_data()
INCOMPLETE = ["weight", "creat", "smoker", "site", "dose"]


def build_plan(formula, data=DATA, **options):
    return bi.Model(formula, data, **options).plan


def terms(plan):
    return {c.column: [feature.name for feature in c.features] for c in plan.conditionals}


@pytest.mark.parametrize("conditionals", ["auto", "linear"])
@pytest.mark.parametrize(
    ("values", "family"),
    [
        ([0, 1, None], "bernoulli"),
        ([1.5, 7, None], "bernoulli"),
        ([True, False, None], "bernoulli"),
        (["no", "yes", None], "bernoulli"),
        (pd.Categorical(["a", "b", None], ordered=True), "bernoulli"),
        (pd.Categorical(["a", "b", "c", None], ordered=True), "ordinal"),
        (pd.Categorical([1, 2, 3, None]), "categorical"),
        (["a", "b", "c", None], "categorical"),
        ([0, 1, 2, None], "gaussian"),
        ([0.1, 0.25, 0.7, None], "gaussian"),
    ],
)
def test_inferred_families(values, family, conditionals):
    data = DATA.assign(v=pd.Series(values).iloc[np.arange(200) % len(values)].array)
    assert build_plan("v ~ age", data, conditionals=conditionals).responses["v"].family == family
    assert build_plan("score ~ v", data, conditionals="linear").responses["v"].family == family


@pytest.mark.parametrize(
    ("term", "family"),
    [
        ("creat", "gaussian"),
        ("exp(creat)", "gaussian"),
        ("log(creat)", "lognormal"),
        ("sqrt(creat)", "lognormal"),
        ("age:log(creat)", "lognormal"),
    ],
)
def test_a_log_or_root_makes_a_covariate_lognormal(term, family):
    assert build_plan(f"score ~ {term}", conditionals="linear").responses["creat"].family == family


def test_a_family_by_name_is_the_outcomes_and_a_dict_goes_by_column():
    def families(family):
        responses = build_plan("visits ~ creat", family=family, conditionals="linear").responses
        return responses["visits"].family, responses["creat"].family

    assert families("poisson") == ("poisson", "gaussian")
    assert families({"creat": "gamma"}) == ("gaussian", "gamma")


@pytest.mark.parametrize(
    ("outcome", "term"),
    [("share", "log(share)"), ("share", "I(1/share)"), ("visits", "C(visits)")],
)
def test_an_auxiliarys_formula_leaves_the_analysis_model_alone(outcome, term):
    formula = f"{outcome} ~ age"
    with_auxiliary = build_plan(formula, auxiliary=["proxy"], conditionals=[f"proxy ~ {term}"])
    assert with_auxiliary.reported_names == ("Intercept", "age", "sigma")
    assert with_auxiliary.responses[outcome].family == "gaussian"
    assert with_auxiliary.responses[outcome].truncation == (-np.inf, np.inf)


@settings(max_examples=15)
@given(st.permutations(INCOMPLETE))
def test_each_covariate_is_regressed_on_those_before_it(order):
    formula = "score ~ age + weight + log(creat) + smoker + site + dose"
    plan = build_plan(formula, order=order, conditionals="linear", auxiliary=["proxy"])
    sequence = [*order, "score", "proxy"]
    assert [c.column for c in plan.conditionals] == sequence
    for index, conditional in enumerate(plan.conditionals):
        assert conditional.parents == {"age", *sequence[:index]}


def test_linear_conditionals_use_the_untransformed_columns():
    formula = "score ~ I(age**2) + log(creat) * weight"
    actual = terms(build_plan(formula, order=["creat", "weight"], conditionals="linear"))
    assert (actual["creat"], actual["weight"]) == (["age"], ["age", "creat"])


def test_a_written_conditional_is_used_and_follows_its_parents():
    for first, second in [("creat", "weight"), ("weight", "creat")]:
        written = f"{second} ~ {first} + I(age**2)"
        formula = "score ~ age + weight + creat"
        actual = terms(build_plan(formula, conditionals=[written], auxiliary=[]))
        assert list(actual) == [first, second, "score"]
        assert actual[second] == [first, "I(age**2)"]


def test_an_outcome_that_predicts_another_comes_first():
    plan = build_plan(["score ~ weight", "weight ~ age"], auxiliary=[])
    assert list(terms(plan)) == ["weight", "score"]


def test_no_formula_models_every_incomplete_column():
    assert set(build_plan(None).responses) == {*INCOMPLETE, "score"}


def test_the_dot_leaves_out_the_response_and_the_auxiliaries():
    plan = build_plan("score ~ .", DATA[["score", "age", "weight", "proxy"]], auxiliary=["proxy"])
    assert plan.reported_names == ("Intercept", "age", "weight", "sigma")


@pytest.mark.parametrize(
    ("formula", "rows"),
    [
        ("score ~ site", ["Intercept", "site[north]", "site[west]", "sigma"]),
        ("score ~ dose", ["Intercept", "dose[middle]", "dose[high]", "sigma"]),
        ("score ~ C(site, ref='north')", ["Intercept", "site[east]", "site[west]", "sigma"]),
        ("score ~ 0 + smoker + I(age**2)", ["smoker", "I(age**2)", "sigma"]),
        ("score ~ smoker:log(creat)", ["Intercept", "smoker:log(creat)", "sigma"]),
        ("dose ~ age", ["age", "cut[low|middle]", "cut[middle|high]"]),
        ("site ~ 0 + age", ["site[north]~age", "site[west]~age"]),
        (["score ~ 1", "smoker ~ 0 + age"], ["score~Intercept", "score~sigma", "smoker~age"]),
    ],
)
def test_row_names(formula, rows):
    assert list(build_plan(formula).reported_names) == rows


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("score ~ age + ward", {}),
        ("score ~ I(weight/age)", {}),
        ("score ~ log(total - creat)", {}),
        ("I(score - age) ~ weight", {}),
        ("I(score > 0) ~ weight", {}),
        ("visits ~ age + offset(log(years))", {"family": "poisson"}),
    ],
)
def test_blank_rows_make_no_model_invalid(formula, options):
    data = make_clinic_data(300, missing=0)
    data = data.assign(
        ward=[f"w{row % 60}" for row in range(300)], total=data.creat + data.share, years=2.0
    )
    padded = build_plan(formula, add_blank_rows(data), **options)
    assert padded.reported_names == build_plan(formula, data, **options).reported_names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (None, {}),
        ("log(creat) ~ bs(weight, df=4) + ns(age, 3) + poly(score, 2) + site * dose", {}),
        (["dose ~ weight", "site ~ weight"], {"auxiliary": ["proxy"]}),
        (
            "visits ~ creat + offset(log(share))",
            {
                "family": "negativebinomial",
                "bounds": {"creat": (0, None)},
                "priors": {"creat": pm.TruncatedNormal.dist(0, 1, lower=0)},
            },
        ),
    ],
)
def test_the_plan_survives_json(formula, options):
    plan = build_plan(formula, **options)
    text = json.dumps(encode_record(plan))
    assert decode_record(json.loads(text)) == plan
    assert json.loads(text, parse_constant=pytest.fail)["row_count"] == 200
