"""The methods draft is prose. Most tests need only a plan, with placeholder draws."""

import re

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly, make_clinic_data

import bayesimp as bi
from bayesimp.display.report.methods_measurement_error import describe_measurement_error
from bayesimp.display.report.methods_models import (
    describe_analysis,
    describe_imputation,
    describe_priors,
)
from bayesimp.display.report.methods_paragraph import (
    build_methods_paragraphs,
    describe_missing_data,
)
from bayesimp.display.report.phrases import join_phrases
from bayesimp.display.report.report_data import AnalysisSummary, ReportData
from bayesimp.factors.factor import JointModel
from bayesimp.posterior import PosteriorDraws

DATA = make_clinic_data().assign(clinic=np.arange(200) // 10, trials=20)
DATA["second"] = (DATA.age + 0.3 * np.sin(np.arange(200))).where(DATA.index < 50)
DATA.attrs["labels"] = {"age": "age in years", "creat": "creatinine"}
# Brackets, tildes, powers, backticks, bars and calls.
FORMULA_SYNTAX = re.compile(r"[\[\]~`|^]|\*\*|(?<!Cauchy)(?<=\w)\(")


def build_report_data(formula, data=DATA, **options):
    model = bi.Model(formula, data, conditionals="linear", **options)
    joint = JointModel(model.plan, model._table)
    parameters = np.zeros((1, 2, joint.size))
    draws = PosteriorDraws(
        joint=joint, parameters=parameters, random_effects=parameters[..., :0], seed=0
    )
    analysis = AnalysisSummary(pd.DataFrame(), ())
    return ReportData(draws, {}, analysis, "", "", "", (), (), None, None)


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        (
            "score ~ I(age**2) + log(creat):site + I(age > 1)",
            {},
            "The predictors were the square of age in years, an indicator of age in years being "
            "above 1, and the interaction of the logarithm of creatinine with site.",
        ),
        (
            "sqrt(creat) ~ ns(age, knots=[0, 1]) + poly(weight, 2) + (1 + age || clinic)",
            {},
            "random intercepts and slopes on age in years for clinic (uncorrelated)",
        ),
        (
            "visits ~ C(smoker) + offset(log(share))",
            {"family": "zero_inflated_poisson", "parameter_formulas": {"psi": "age"}},
            "The offset was the logarithm of share.",
        ),
        ("p(visits, trials) ~ center(age)", {}, "visits out of the number in trials"),
        ("site ~ I((age - 1) / 10)", {}, "(age in years minus 1) divided by 10"),
        (
            "score ~ ratio + site",
            {"derived": {"ratio": "weight / creat"}},
            "The predictors were ratio and site.",
        ),
        ("dose ~ age + missing(weight)", {}, "whether weight was missing"),
        (
            "proxy ~ . - clinic - trials - score - second",
            {"auxiliary": ["share"]},
            "dose, age in years and visits.",
        ),
        (
            "Surv(share, visits > 1) ~ weight + strata(smoker)",
            {},
            "The event was defined as visits being above 1",
        ),
        (
            ["score ~ site * age", "smoker ~ age"],
            {"priors": {"score~site[west]:age": 0}},
            "We fixed the coefficient of the interaction of site being west with age in years "
            "in the model for score at 0.",
        ),
    ],
)
def test_models_and_parameters_are_described_without_formula_syntax(formula, options, expected):
    report_data = build_report_data(formula, **options)
    parts = (describe_analysis, describe_imputation, describe_priors)
    text = " ".join(sentence for describe in parts for sentence in describe(report_data))
    assert expected in text
    rows = map(report_data.phrases.describe_row, report_data.plan.parameter_names)
    assert [phrase for phrase in [text, *rows] if FORMULA_SYNTAX.search(phrase)] == []


def test_a_failed_check_is_stated_with_its_finding(rng):
    x = rng.normal(size=200)
    data = pd.DataFrame({"x": x, "y": rng.normal(x**2), "wave": 1})
    fit = fit_quickly("y ~ .", data, ess=100)
    analysis = AnalysisSummary(fit.summary(), ())
    checks = fit._result.checks
    report_data = ReportData(fit._draws, {}, analysis, "", checks, "", (), (), None, None)
    text = " ".join(build_methods_paragraphs(report_data))
    assert "The model for y failed a check: there was evidence of an omitted curve in x" in text
    assert "We neither modelled nor imputed wave (constant)." in text
    assert "found no problem" not in text


def simulate_smoking(rng):
    """`smoker` is missing in the first 90 rows, and `cigarettes` in every fifth."""
    is_smoker = rng.random(400) < 0.6
    cigarettes = np.where(is_smoker, rng.normal(15, 3, 400), 0)
    data = pd.DataFrame({"y": rng.normal(0.01 * cigarettes), "w": rng.uniform(1, 5, 400)})
    data["smoker"] = pd.Series(np.where(is_smoker, "yes", "no")).where(data.index >= 90)
    data["cigarettes"] = np.where(is_smoker & (data.index % 5 > 0), cigarettes, np.nan)
    return data, {"cigarettes": bi.Applicable({"smoker": "yes"}, otherwise=0)}


def test_a_survey_with_a_skip_pattern_is_described(rng):
    data, applicable = simulate_smoking(rng)
    design = bi.SurveyDesign(weights="w")
    report_data = build_report_data("y ~ cigarettes", data, applicable=applicable, survey=design)
    text = " ".join([*describe_missing_data(report_data), *describe_imputation(report_data)])
    assert "The counts for cigarettes include blank cells whose filter question was" in text
    assert "We modelled smoker, given the design variables, by logistic regression" in text
    assert "design variables were the relative weight and the log weight." in text
    assert "the offset" not in report_data.derived_terms


def test_a_filter_that_blanks_inform_passes_its_check(rng):
    """Its observed values include those that a follow-up reveals, so the imputed ones differ."""
    data, applicable = simulate_smoking(rng)
    fit = fit_quickly("y ~ cigarettes", data, applicable=applicable, auxiliary=[], ess=100)
    check = fit.check().loc["smoker"]
    assert check["hellinger"] > 0.25
    assert "unlike" not in check["verdict"]
    analysis = AnalysisSummary(fit.summary(), ())
    report_data = ReportData(fit._draws, {}, analysis, "", "", "", (), (), None, None)
    count = data["cigarettes"][:90].count()
    assert f"blank values of smoker ({count})" in " ".join(build_methods_paragraphs(report_data))


def test_phrases_with_commas_are_separated_by_semicolons():
    assert join_phrases(["age", "weight, kg", "sex"]) == "age; weight, kg; and sex"
    assert join_phrases(["age (3 of 9, 33%)", "sex"]) == "age (3 of 9, 33%) and sex"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"sd": 0.3}, "with a known standard deviation of 0.3."),
        ({"replicates": ["second"]}, "estimated from replicate measurements of 50 observations."),
        ({"validation": "second"}, "a validation subsample of 50 observations"),
    ],
)
def test_measurement_error_is_described(arguments, expected):
    errors = {"age": bi.MeasurementError(**arguments)}
    report_data = build_report_data("proxy ~ age", measurement_error=errors)
    parts = (describe_measurement_error, describe_imputation, describe_priors)
    text = " ".join(sentence for describe in parts for sentence in describe(report_data))
    assert "We corrected for measurement error in age in years" in text
    assert expected in text
    assert "We fixed" not in text
    assert not FORMULA_SYNTAX.search(text)
