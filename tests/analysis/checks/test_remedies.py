"""A verdict's remedy is an argument that `Model` takes, and clusters raise no false alarm."""

import ast
import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi
from bayesimp.analysis.checks import conditionals
from bayesimp.analysis.checks.remedies import describe_imputation_model_remedy, describe_remedy
from bayesimp.families.alternatives import DepartureKind


def parse_remedy(verdict):
    """The first `set argument=value` of a verdict, as keyword arguments."""
    name, value = re.search(r"set (\w+)=(\[.*?\]|\{.*?\})", verdict).groups()
    return {name: ast.literal_eval(value)}


@pytest.mark.parametrize(
    ("draw_covariate", "problem", "expected"),
    [
        (lambda r, z: r.normal(z**2), "curve", {"conditionals": ["x ~ z + I(z**2)"]}),
        (lambda r, z: r.normal(2 * np.sin(2 * z)), "curve", {"conditionals": ["x ~ ns(z, df=8)"]}),
        (lambda r, z: z + r.exponential(2, len(z)), "skewed", {"family": {"x": "skewed"}}),
        (
            lambda r, z: z + r.choice([-4, 4], len(z)) + r.normal(z),
            "modes",
            {"family": {"x": "mixture"}},
        ),
    ],
)
def test_the_remedy_for_a_covariate_removes_the_problem(rng, draw_covariate, problem, expected):
    z = rng.uniform(-3, 3, 400)
    x = draw_covariate(rng, z)
    data = pd.DataFrame({"y": rng.normal(x + z), "z": z, "x": x})
    data["x"] = data.x.mask(rng.random(400) < 0.2)

    def get_verdict(**options):
        fit = fit_quickly("y ~ x + z", data, ess=200, **{"conditionals": "linear", **options})
        return fit.check().loc["x", "verdict"]

    verdict = get_verdict()
    assert problem in verdict
    assert parse_remedy(verdict) == expected
    assert problem not in get_verdict(**expected)


def test_the_remedy_for_a_heteroscedastic_rounded_covariate_is_a_comparison(rng):
    group = rng.choice(["a", "b"], 600)
    x = np.clip(np.round(rng.normal(14, np.where(group == "a", 2, 5))), 0, 16)
    data = pd.DataFrame({"y": rng.normal(x), "group": group, "x": x})
    data["x"] = data.x.mask(rng.random(600) < 0.1)
    model = bi.Model("y ~ x + group", data, family="gaussian")
    conditional = model.plan.conditionals[0]
    departure = mock.Mock(kind=DepartureKind.HETEROSCEDASTICITY, term=None, column="group")
    remedy = describe_remedy(mock.Mock(table=model._table), conditional, departure, None)
    assert conditional.response.family == "transformation"
    assert "compare the estimates" in remedy


def test_the_remedies_for_an_outcome(rng):
    z = rng.uniform(-3, 3, 400)
    data = pd.DataFrame({"z": z, "wave": rng.normal(2 * np.sin(2 * z))})
    data["count"] = rng.poisson(rng.gamma(5, 4, 400))
    data["amount"] = np.where(rng.random(400) < 0.3, np.nan, rng.exponential(size=400))
    families = {"wave": "gaussian", "count": "poisson", "amount": "gaussian"}
    formulas = [f"{name} ~ z" for name in families]
    verdicts = fit_quickly(formulas, data, family=families, conditionals="linear").check().verdict
    assert "replace z by ns(z, df=8) in the formula" in verdicts["wave"]
    assert 'set family={"count": "negativebinomial"}' in verdicts["count"]
    assert 'set bounds={"amount": (0, None)}' in verdicts["amount"]


def test_slopes_that_vary_between_clusters_are_no_interaction(rng):
    """Taken as independent, the rows would show an interaction of `t` and `w` in most samples."""
    site = np.repeat(np.arange(20), 60)
    p_values = []
    for _ in range(6):
        t = rng.normal(size=len(site))
        intercepts, slopes, w = rng.normal(size=(3, 20))[:, site]
        y = rng.normal(intercepts + slopes * t, 0.3)
        data = pd.DataFrame({"y": y, "t": t, "w": w, "site": site})
        fit = fit_quickly("y ~ t + w + (1 | site)", data, ess=100, conditionals="linear")
        p_values.append(fit.check().loc["y", "terms"])
    assert min(p_values) > 0.01


def test_the_remedy_for_an_imputation_model_keeps_its_terms(rng):
    z = rng.uniform(-3, 3, 400)
    y = 4 * np.sin(2 * z) + rng.normal(size=400)
    data = pd.DataFrame({"y": np.where(rng.random(400) < 0.2, np.nan, y), "z": z})
    data["w"] = rng.normal(size=400)
    plan = bi.Model("y ~ z * w", data).plan
    remedy = describe_imputation_model_remedy(plan.imputation_models[0], plan.outcomes[0])
    formula = re.search(r'use the formula "(.*?)"', remedy).group(1)
    fit = fit_quickly(formula, data, ess=100, family="student")
    assert fit.summary().loc["sigma", "mean"] == pytest.approx(1, abs=0.25)


def test_the_verdict_on_an_imputation_model_keeps_the_estimand(rng):
    z, w = rng.uniform(-3, 3, (2, 400))
    y = z**2 + rng.normal(size=400) * np.exp(w / 2)
    data = pd.DataFrame({"y": np.where(rng.random(400) < 0.2, np.nan, y), "z": z, "w": w})
    fit = fit_quickly("y ~ z + w", data, ess=100)
    assert "analyse()" not in fit.check().loc["y", "verdict"]
    with mock.patch.object(conditionals, "SIGNIFICANCE_LEVEL", np.inf):
        verdict = conditionals.run_checks(fit._draws)[0].table_row["verdict"]
    assert "set family" in verdict
    assert 'pass the original formula and family="gaussian" to analyse()' in verdict


def test_the_term_remedy_keeps_a_chosen_family(rng):
    z = rng.uniform(-3, 3, 400)
    x = z + rng.exponential(2, 400)
    data = pd.DataFrame({"y": rng.normal(x + z), "z": z, "x": x})
    data["x"] = data.x.mask(rng.random(400) < 0.2)
    fit = fit_quickly("y ~ x + z", data, ess=100)
    with mock.patch.object(conditionals, "SIGNIFICANCE_LEVEL", np.inf):
        row = conditionals.run_checks(fit._draws)[0].table_row
    remedies = re.search(r"set conditionals=[^;]*", row["verdict"]).group().split(" and ")
    options = parse_remedy(remedies[0]) | parse_remedy(remedies[1])
    refitted = bi.Model("y ~ x + z", data, **options).plan.conditionals[0]
    assert refitted.response.family == row["family"] != "gaussian"


def test_a_saturated_conditional_is_not_reported_as_too_small(rng):
    arm, flag = rng.integers(2, size=(2, 200))
    data = pd.DataFrame({"y": rng.normal(arm + flag), "arm": arm, "flag": flag})
    data["flag"] = data.flag.mask(rng.random(200) < 0.2)
    fit = fit_quickly("y ~ arm + flag", data, ess=200, conditionals="linear")
    assert fit.check().loc["flag", "verdict"] == "ok"
