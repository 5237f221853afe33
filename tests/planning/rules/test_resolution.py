"""What the observed cells imply under declared rules, and what is refused. Nothing is sampled."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.data.rules import RuleStatus

ROW_COUNT = 60
EMPLOYED = {"employed": "yes"}
BMI = {"bmi": "weight / (height / 100)**2"}


@pytest.fixture
def data(rng):
    """Even rows are employed."""
    is_employed = np.arange(ROW_COUNT) % 2 == 0
    frame = pd.DataFrame(
        {
            "y": rng.normal(size=ROW_COUNT),
            "age": rng.uniform(10, 60, ROW_COUNT),
            "employed": np.where(is_employed, "yes", "no"),
            "hours": np.where(is_employed, rng.integers(10, 50, ROW_COUNT), np.nan),
            "height": rng.normal(170, 9, ROW_COUNT).round(),
            "weight": rng.normal(75, 10, ROW_COUNT).round(1),
            "a": rng.integers(0, 5, ROW_COUNT).astype(float),
            "b": rng.integers(0, 5, ROW_COUNT).astype(float),
        }
    )
    return frame.assign(bmi=frame.weight / (frame.height / 100) ** 2, total=frame.a + frame.b)


def build_model(formula, data, **options):
    return bi.Model(formula, data, conditionals="linear", **options)


def build_hours_model(data, otherwise=0, formula="y ~ hours"):
    return build_model(formula, data, applicable={"hours": bi.Applicable(EMPLOYED, otherwise)})


def get_statuses(model, name):
    return model._table.values[model._table.rules[name].status_column]


def test_skipped_cells_are_not_missing_and_the_filter_is_no_predictor(data):
    data.loc[0, "hours"] = np.nan
    model = build_hours_model(data, formula="y ~ age + employed + hours")
    (hours,) = (each for each in model.plan.conditionals if each.column == "hours")
    assert (hours.formula, hours.missing_count, hours.cell_count) == ("hours ~ age", 1, 30)
    assert "hours applies where employed is yes, and is otherwise 0" in str(model)


def test_an_answer_reveals_a_chain_of_filters(data):
    data["union"] = pd.Series(np.resize(["yes", "", "no", ""], ROW_COUNT)).replace("", np.nan)
    data["dues"] = data.age.where(data.union == "yes")
    data.loc[0, ["employed", "union"]] = np.nan
    applicable = {"dues": bi.Applicable({"union": "yes"}), "union": bi.Applicable(EMPLOYED)}
    values = build_model("y ~ 1", data, applicable=applicable)._table.values
    assert (values["employed"][0], values["union"][0]) == (1, 1)
    assert np.isnan(values["dues"][2])


@pytest.mark.parametrize(
    ("skipped", "answer", "expected_filter", "expected_status"),
    [
        (0, 20, 0, RuleStatus.SKIPPED),
        (np.nan, 0, 1, RuleStatus.OPEN),
        (0, 0, np.nan, RuleStatus.EQUALS_OTHERWISE),
    ],
)
def test_otherwise_under_a_missing_filter_means_what_it_does_in_other_rows(
    data, skipped, answer, expected_filter, expected_status
):
    data["hours"] = data.hours.fillna(skipped)
    data.loc[2, "hours"] = answer
    data.loc[0, ["employed", "hours"]] = [np.nan, 0]
    model = build_hours_model(data)
    np.testing.assert_equal(model._table.values["employed"][0], expected_filter)
    assert get_statuses(model, "hours")[0] == expected_status


def test_one_missing_part_is_determined_from_a_rounded_value(data):
    expected = data.loc[0, "height"], data.loc[1, "a"]
    data["bmi"] = data.bmi.round(1)
    data.loc[0, "height"] = data.loc[1, "a"] = np.nan
    values = build_model("y ~ bmi + total", data, derived=BMI | {"total": "a + b"})._table.values
    assert (values["height"][0], values["a"][1]) == expected


def test_a_rounded_total_puts_no_part_beyond_its_range(data, rng):
    data["a"] = np.r_[0.1, 0.0, rng.gamma(2, 1, ROW_COUNT - 2).round(1)]
    data.loc[0, "weight"] = 70.3
    data["total"] = (data.a + data.weight).round()
    data.loc[0, "a"] = np.nan
    model = build_model("y ~ total", data, derived={"total": "a + weight"}, bounds={"a": (0, None)})
    assert model._table.values["a"][0] == 0


def test_a_total_computed_before_its_parts_were_rounded_is_accepted(data, rng):
    data["bmi"] = data.weight / ((data.height + rng.uniform(-0.5, 0.5, ROW_COUNT)) / 100) ** 2
    model = build_model("y ~ bmi", data, derived=BMI)
    np.testing.assert_array_equal(model._table.values["bmi"], data.bmi)


def test_bands_include_their_lower_limit_unless_right_is_given(data):
    derived = {"left": "cut(a, [1, 3], labels=['l', 'm', 'h'])", "right": "cut(a, [1], right=True)"}
    frame = build_model("y ~ left", data, derived=derived)._table.frame
    expected = pd.cut(data.a, [-1, 1, 3, 9], right=False, labels=["l", "m", "h"])
    assert frame.left.tolist() == expected.tolist()
    assert frame.right.tolist() == np.where(data.a <= 1, "<=1", ">1").tolist()


def test_neither_a_total_nor_its_part_is_selected_as_auxiliary(data):
    data.loc[:14, "weight"] = data.loc[5:19, "bmi"] = np.nan
    plan = bi.Model("y ~ weight", data[["y", "weight", "height", "bmi"]], derived=BMI).plan
    assert not plan.automatic_auxiliaries
    assert "bmi" not in plan.responses


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"hours": 12}, r"'hours' is 12 in row 1, where it does not apply.*otherwise=12"),
        ({"total": 99}, r"'total' is 99 in row 1, where its parts give"),
        ({"a": np.nan, "b": 4, "total": 1}, r"In row 1, 'total' is 1.*'a' would have to be -3"),
        ({"a": np.nan, "b": np.nan, "total": 9}, r"'total' is 9 in row 1, which no possible"),
    ],
)
def test_data_that_break_a_rule_are_refused(data, cells, message):
    data.loc[1, list(cells)] = list(cells.values())
    with pytest.raises(bi.DataError, match=message):
        build_model(
            "y ~ hours + total",
            data,
            family={"a": "ordinal", "b": "ordinal"},
            applicable={"hours": bi.Applicable(EMPLOYED, 0)},
            derived={"total": "a + b"},
        )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ hours", {"applicable": {"hours": bi.Applicable(EMPLOYED)}}, "a value for otherwise"),
        ("y ~ log(hours)", {"applicable": {"hours": bi.Applicable(EMPLOYED, 0)}}, "log of zero"),
        ("y ~ 1", {"applicable": {"hours": bi.Applicable({"employed": "Yes"})}}, "mean 'yes'"),
        ("y ~ 1", {"applicable": {"hours": bi.Applicable(EMPLOYED, "none")}}, "holds numbers"),
        ("y ~ 1", {"applicable": {"hours": bi.Applicable(lambda d: d.age > 9)}}, "must be a dict"),
        ("y ~ 1", {"applicable": {"hours": bi.Applicable("missing(age)")}}, "cannot read missing"),
        ("y ~ p", {"derived": {"p": "q + 1", "q": "p + a"}}, "form a cycle"),
        ("y ~ p", {"derived": {"p": "wieght * 2"}}, "no column 'wieght'"),
        ("y ~ p", {"derived": {"p": "__import__(age)"}}, "no function"),
        ("y ~ p", {"derived": {"p": "cut(a, [0, 2, 4], labels=['l', 'h'])"}}, "4 different labels"),
        ("y ~ bmi", {"derived": BMI, "bounds": {"bmi": (0, 90)}}, "Name its parts"),
    ],
)
def test_invalid_rules_are_refused(data, formula, options, message):
    with pytest.raises(bi.Error, match=message):
        build_model(formula, data, **options)


def test_a_recorded_value_that_cannot_be_solved_is_refused(data):
    data["gap"] = (data.a - data.b).abs()
    data.loc[3, "a"] = np.nan
    with pytest.raises(bi.DataError, match=r"recorded in row 3.*cannot be solved"):
        build_model("y ~ gap", data, derived={"gap": "abs(a - b)"})
