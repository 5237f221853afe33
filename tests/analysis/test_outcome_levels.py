"""Every result says which level of the outcome it is about."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.planning.outcome_levels import describe_levels

EXPECTED = "status = control against case"


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    status = np.where(rng.random(300) < 1 / (1 + np.exp(-x)), "case", "control")
    data = pd.DataFrame({"status": status, "x": x})
    data.loc[:29, "status"] = None
    return bi.Model("status ~ x", data, conditionals="linear")


@pytest.fixture(scope="module")
def fit(model):
    return model.fit(seed=1, ess=100, progress=False)


def test_text_and_html_name_the_level(model, fit, tmp_path):
    tipping = fit.tipping_point("x", {"status": [-1, 1]})
    for result in (model, fit, fit.sensitivity({"status": 1}), tipping):
        assert EXPECTED in " ".join(str(result).split())
        assert EXPECTED in result._repr_html_()
    fit.report(tmp_path / "report.html")
    assert EXPECTED in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_tables_name_the_level_and_keep_their_row_names(fit):
    analysed = fit.analyse("status ~ x", m=10)
    for table in (fit.summary(), fit.contrast({"x": 2}), fit.means({"x": [0]}), analysed):
        assert EXPECTED in table.to_string()
        assert table.columns[0] == "mean"
    assert fit.summary().index.tolist() == ["Intercept", "x"]
    for table in (fit.effects(), fit.predict({"x": 1})):
        assert "P(status = control)" in table.to_string()


def test_ratios_name_the_level_that_they_are_for(fit):
    assert fit.ratios().loc["x", "measure"] == "odds ratio of control against case"
    assert fit.ratios().loc["x", "upper"] < 1
    assert fit.ratios("risk")["measure"].tolist() == ["marginal risk ratio of control"]


def test_plots_name_the_level(fit):
    assert EXPECTED in fit.plot_coefficients(complete_cases=False).get_supxlabel()
    assert EXPECTED in fit.tipping_point("x", {"status": [-1, 1]}).plot().get_ylabel()
    assert "control" in fit.plot_effect("x").get_ylabel()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], "y = 2 against 1"),
        (["b", "a", "c"], "each y against a"),
        (
            pd.Categorical(["lo", "mid", "hi"], ["lo", "mid", "hi"], True),
            "a higher y (lo < mid < hi)",
        ),
        ([0.5, 1.5, 4.0], ""),
    ],
)
def test_each_kind_of_outcome_is_described(values, expected):
    data = pd.DataFrame({"y": values}).sample(60, replace=True, random_state=0, ignore_index=True)
    model = bi.Model("y ~ 1", data)
    assert describe_levels(model.plan.outcomes[0]) == expected
    assert expected in " ".join(str(model).split())
