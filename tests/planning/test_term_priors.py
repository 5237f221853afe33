"""One key of `priors` for all rows of a term."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi

NORMAL = {"distribution": "Normal", "mu": 0, "sigma": 0.5}
FORMULA = "y ~ x * arm + bs(z, df=3) + C(site)"


@pytest.fixture
def data(rng):
    frame = pd.DataFrame(rng.normal(size=(90, 4)), columns=["x", "y", "z", "w"])
    frame["arm"] = rng.choice(["a", "b: [0, 1]", "c"], 90)
    frame["site"] = rng.integers(3, size=90)
    return frame


def get_given_priors(formula, data, priors, **options):
    plan = bi.Model(formula, data, priors=priors, conditionals="linear", **options).plan
    parameters = [parameter for each in plan.conditionals for parameter in each.parameters]
    return {each.name: str(each.prior) for each in parameters if not each.has_default_prior}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("arm", ["arm[b: [0, 1]]", "arm[c]"]),
        ("x", ["x"]),
        ("x:arm", ["x:arm[b: [0, 1]]", "x:arm[c]"]),
        ("arm:x", ["x:arm[b: [0, 1]]", "x:arm[c]"]),
        ("bs(z,df=3)", [f"bs(z, df=3)[{index}]" for index in (1, 2, 3)]),
        ("C(site)", ["site[1]", "site[2]"]),
        ("site", ["site[1]", "site[2]"]),
    ],
)
def test_a_term_names_its_own_rows_and_no_others(key, expected, data):
    priors = get_given_priors(FORMULA, data, {key: NORMAL})
    assert priors == dict.fromkeys(expected, "Normal(0, 0.5)")


def test_a_row_takes_precedence_over_its_term_in_either_order(data):
    for priors in ({"site": NORMAL, "site[2]": 1}, {"site[2]": 1, "site": NORMAL}):
        expected = {"site[1]": "Normal(0, 0.5)", "site[2]": "Fixed(1)"}
        assert get_given_priors(FORMULA, data, priors) == expected


def test_a_term_of_a_conditional_or_of_a_categorical_outcome_has_its_prefix(data):
    data.loc[:9, "w"] = np.nan
    priors = get_given_priors("y ~ w + C(site)", data, {"w~site": NORMAL})
    assert list(priors) == ["w~site[1]", "w~site[2]"]
    data["arm"] = data["arm"].str[0]
    priors = get_given_priors("arm ~ C(site)", data, {"arm~site": NORMAL, "arm[c]~site": 0})
    assert priors == {
        **dict.fromkeys(["arm[b]~site[1]", "arm[b]~site[2]"], "Normal(0, 0.5)"),
        **dict.fromkeys(["arm[c]~site[1]", "arm[c]~site[2]"], "Fixed(0)"),
    }


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sit": NORMAL}, "Did you mean 'site'"),
        ({"site[7]": NORMAL}, "There is no row"),
        ({"x:arm": NORMAL, "arm:x": 0}, "Two keys"),
    ],
)
def test_an_unknown_or_repeated_term_is_refused(priors, message, data):
    with pytest.raises(bi.ModelError, match=message):
        get_given_priors(FORMULA, data, priors)


def test_a_term_of_a_parameter_formula_names_its_own_rows(data):
    options = {"parameter_formulas": {"sigma": "x + C(site)"}}
    priors = get_given_priors("y ~ C(site)", data, {"sigma[site]": NORMAL}, **options)
    assert list(priors) == ["sigma[site[1]]", "sigma[site[2]]"]


def test_a_prior_on_a_regressed_parameter_is_not_applied_to_its_coefficients(data):
    prior = {"distribution": "HalfNormal", "sigma": 1}
    with pytest.raises(bi.ModelError, match=r"log or log-odds scale.*sigma\[Intercept\]"):
        get_given_priors("y ~ x", data, {"sigma": prior}, parameter_formulas={"sigma": "x"})
