"""What brms and bambi accept, and bayesimp does not, gets an error that names the equivalent."""

import inspect
import re

import pytest
from examples import make_clinic_data

import bayesimp as bi
from bayesimp.families import FAMILIES
from bayesimp.spec.equivalents import EQUIVALENTS
from bayesimp.spec.model_file import validate_settings


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("smoker | trials(visits) ~ age", "p(successes, trials)"),
        ("cbind(smoker, visits) ~ age", "p(successes, trials)"),
        ("score | cens(smoker) ~ age", "censored(y, status)"),
        ("score | resp_trunc(lb = 0) + mi() ~ age", "bounds="),
        ("score | mi() ~ age", "conditionals="),
        ("score ~ mi(weight)", "Write the column alone"),
        ("score ~ age:mi(weight)", "Write the column alone"),
        ("bf(score ~ age, sigma ~ age)", "parameter_formulas="),
        (["score ~ age", "sigma ~ age"], "parameter_formulas="),
        ("score ~ s(age, k = 5)", "ns(x, df=4)"),
        ("score ~ ar(time = age, gr = site)", "us(visit | subject)"),
        ("truncated(score, lb=0) ~ age", "bounds="),
        ("site['north'] ~ age", "I(y == 'level')"),
    ],
)
def test_formulas(formula, remedy):
    with pytest.raises(bi.FormulaError, match=re.escape(remedy)):
        bi.Model(formula, make_clinic_data())


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"prior": {}}, "priors="),
        ({"dropna": True}, "fit.complete_cases()"),
        ({"categorical": "site"}, "C(column)"),
        ({"iter": 2000}, "draws="),
        ({"chains": 2}, "Give it to fit()"),
        ({"auxilary": []}, "Did you mean 'auxiliary'?"),
        ({"family": "t"}, 'family="student"'),
        ({"family": "cumulative"}, 'family="ordinal"'),
        ({"family": "negbinomial"}, 'family="negativebinomial"'),
        ({"family": "bernoulli(link='probit')"}, 'link="probit"'),
        ({"link": {"mu": "log"}}, "link='log'"),
    ],
)
def test_arguments_of_the_model(options, remedy):
    with pytest.raises(bi.ModelError, match=re.escape(remedy)):
        bi.Model("score ~ age", make_clinic_data(), **options)


@pytest.mark.parametrize(
    ("name", "remedy"), [("warmup", "tune="), ("cores", "chains="), ("random_seed", "seed=")]
)
def test_arguments_of_fit_in_python_and_in_a_model_file(name, remedy):
    model = bi.Model("age ~ visits", make_clinic_data())
    with pytest.raises(bi.ModelError, match=remedy):
        model.fit(**{name: 1})
    with pytest.raises(bi.ModelError, match=remedy):
        validate_settings({"fit": {name: 1}})


def test_a_column_named_like_a_parameter_is_an_outcome():
    data = make_clinic_data().rename(columns={"age": "sigma"})
    assert bi.Model("sigma ~ visits", data).plan.outcomes[0].column == "sigma"


def test_every_remedy_names_arguments_and_families_that_exist():
    text = " ".join(remedy for remedies in EQUIVALENTS.values() for remedy in remedies.values())
    arguments = {
        *inspect.signature(bi.Model).parameters,
        *inspect.signature(bi.Model.fit).parameters,
    }
    assert set(re.findall(r"(?<!, )\b(\w+)=(?!=)", text)) <= arguments
    assert set(re.findall(r'family="(\w+)"', text)) <= FAMILIES.keys()
    assert FAMILIES.keys().isdisjoint(EQUIVALENTS["family"])
