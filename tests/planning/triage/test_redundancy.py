import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi
from bayesimp.data.columns import encode_column
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.triage.relations import find_relations

ROW_COUNT = 120


@pytest.fixture
def data(rng):
    height = rng.normal(170, 10, ROW_COUNT).round(1)
    weight = rng.normal(0.45 * height, 8).round(1)
    items = {f"item{index}": rng.integers(0, 5, ROW_COUNT).astype(float) for index in range(6)}
    frame = pd.DataFrame({"height": height, "weight": weight, **items})
    return frame.mask(rng.random(frame.shape) < 0.05)


def list_relations(frame):
    columns = {name: SampledColumn(*encode_column(name, frame[name], str)) for name in frame}
    return [(each.column, each.expression or each.sources) for each in find_relations(columns)]


@pytest.mark.parametrize(
    ("expression", "digits"),
    [
        ("10000 * weight / height**2", 1),
        ("item0 + item1 + item2 + item3 + item4 + item5", 0),
        ("item0 / 3 + item1 / 3 + item2 / 3", 2),
        ("4 - item0", 0),
        ("item0 - item1", 0),
        ("height / 100", 9),
        ("log10(weight)", 12),
    ],
)
def test_the_expression_is_recovered(data, expression, digits):
    assert list_relations(data.assign(new=data.eval(expression).round(digits))) == [
        ("new", expression)
    ]


def test_a_total_is_the_function_wherever_it_stands(data):
    data.insert(0, "total", data.item0.fillna(1) + data.item1)
    assert list_relations(data) == [("total", "item0 + item1")]


def test_noisy_and_unrelated_columns_are_no_functions(data, rng):
    assert not list_relations(data.assign(reported=data.height + rng.normal(0, 0.25, ROW_COUNT)))
    assert not list_relations(pd.DataFrame(rng.normal(size=(30, 60))).add_prefix("x"))


def test_a_function_is_recomputed_in_completed_data(data):
    data = data[["height", "weight"]].assign(bmi=(1e4 * data.weight / data.height**2).round(2))
    with pytest.warns(bi.Notice, match=r"derived=\{'bmi': '10000 \* weight / height\*\*2'\}"):
        fit = fit_quickly(None, data, ess=100)
    for frame in fit.imputations(3):
        np.testing.assert_allclose(frame.bmi, 1e4 * frame.weight / frame.height**2, atol=0.0051)
    assert (
        "bmi"
        in bi.Model(None, data, conditionals="linear", roles={"bmi": "variable"}).plan.responses
    )


def test_a_whole_total_of_fractional_parts_stays_whole(data):
    data = data[["height", "weight"]].assign(total=(data.height + data.weight).round())
    with pytest.warns(bi.Notice, match="derived"):
        (frame,) = fit_quickly(None, data, ess=100).imputations(1)
    assert (frame.total % 1 == 0).all()
    np.testing.assert_allclose(frame.total, frame.height + frame.weight, atol=0.5001)


def test_a_recoding_is_not_imputed_in_silence(data):
    data["stature"] = pd.cut(data.height, [0, 165, 175, 300], labels=["short", "average", "tall"])
    with pytest.warns(bi.Notice, match="'stature' is a function of height.*may disagree"):
        bi.Model(None, data, conditionals="linear")


def test_a_dot_omits_collinear_columns(rng):
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["y", "a", "b"])
    data["sex"] = rng.choice(["f", "m"], ROW_COUNT)
    data = data.assign(total=data.a + data.b, female=(data.sex == "f").astype(int))
    plan = bi.Model("y ~ .", data, conditionals="linear").plan
    assert plan.outcomes[0].parents == {"a", "b", "sex"}
    assert [each.reason for each in plan.pass_through] == [
        "a function of a, b",
        "a function of sex",
    ]
    data.loc[:9, ["a", "total"]] = np.nan
    with pytest.warns(bi.Notice, match="derived"):
        model = bi.Model("y ~ .", data, conditionals="linear")
    assert model.plan.outcomes[0].parents == {"a", "b", "sex"}


@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_a_total_of_the_observed_parts_determines_no_missing_part(data, statistic):
    items = data.filter(like="item")
    frame = items.assign(total=items.agg(statistic, axis=1))
    with pytest.warns(bi.Notice, match="from the observed ones alone"):
        model = bi.Model(None, frame, conditionals="linear")
    assert [each.column for each in model.plan.pass_through] == ["total"]
    assert {c.column: c.missing_count for c in model.plan.conditionals} == dict(items.isna().sum())
    expression = f"({' + '.join(items)}) / {6 if statistic == 'mean' else 1}"
    with pytest.raises(bi.DataError, match="from its observed parts alone"):
        bi.Model(None, frame, conditionals="linear", derived={"total": expression})


def test_a_total_of_the_observed_parts_is_no_automatic_auxiliary(rng):
    complete = pd.DataFrame(rng.normal(5, 1, (200, 3)), columns=["a", "b", "c"])
    items = complete.mask(rng.random(complete.shape) < [0.3, 0.05, 0.05])
    frame = items.assign(total=items.sum(axis=1), y=rng.normal(size=200))
    plan = bi.Model("y ~ a", frame).plan
    assert "total" not in plan.automatic_auxiliaries
    assert any(": total (a total of observed parts)" in note for note in plan.notes)


def test_a_true_total_of_parts_that_are_mostly_zero_is_kept(rng):
    items = pd.DataFrame(rng.poisson(0.1, (300, 3)), columns=["a", "b", "c"])
    frame = items.mask(rng.random(items.shape) < 0.01).assign(total=items.sum(axis=1))
    model = bi.Model(None, frame, conditionals="linear", derived={"total": "a + b + c"})
    assert "Missing cells that the rules determine" in str(model)
