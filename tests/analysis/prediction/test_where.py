"""`where` in each form and method, and new rows with renamed columns."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.cli.flag_settings import convert_flags_to_settings
from bayesimp.data.frames import build_table
from bayesimp.formula.where_clauses import build_where_mask

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.Notice")
ROW_COUNT = 800


@pytest.fixture(scope="module")
def complete_data():
    rng = np.random.default_rng(0)
    age = rng.normal(50, 12, ROW_COUNT)
    return pd.DataFrame(
        {
            "y": 0.1 * age + rng.normal(size=ROW_COUNT),
            "age": age,
            "sex": rng.choice(["f", "m"], ROW_COUNT),
            "z": (age - 50) / 12 + rng.normal(size=ROW_COUNT),
            "site": rng.choice(list("abcd"), ROW_COUNT),
        }
    )


@pytest.fixture(scope="module")
def data(complete_data):
    probability = np.where(complete_data["y"] > 5.5, 0.8, 0.1)
    age = complete_data["age"].mask(np.random.default_rng(1).random(ROW_COUNT) < probability)
    rng = np.random.default_rng(3)
    weight = rng.normal(45 + complete_data["age"] / 2, 9)
    height = rng.normal(1.7, 0.08, ROW_COUNT)
    return complete_data.assign(age=age, decades=age / 10, weight=weight, height=height)


@pytest.fixture(scope="module")
def fit(data):
    model = bi.Model("y ~ age + sex + z", data, conditionals="linear")
    return model.fit(seed=1, ess=100, progress=False)


def select_rows(where, strict=True):
    times = pd.date_range("2020-01-01", periods=4)
    frame = pd.DataFrame(
        {
            "x": [1, 2, 3, np.nan],
            "g": ["a", "b", "c", "a"],
            "flag": [True, False, None, True],
            "blood pressure": [0, 1, 0, 1],
            "dose": np.float32([0.1, 0.2, 0.1, 0.2]),
            "id": 900000000000000000 + np.arange(4),
            "time": times,
            "date": times.date,
            "date_text": times.strftime("%Y-%m-%d"),
        }
    )
    return np.flatnonzero(
        build_where_mask(build_table(frame, ["x"]), where, np.ones(4, bool), strict)
    ).tolist()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("g == 'a'", [0, 3]),
        ("x > 2 or g == 'a'", [0, 2, 3]),
        ("x > 1 & g != 'a'", [1, 2]),
        ("(x + 1) * 2 > 5 and not missing(x)", [1, 2]),
        ("g == 'b' | g == 'c' && x > 2", [1, 2]),
        ("~(g in ['a', 'b'])", [2]),
        ("g not in ('a', 'c')", [1]),
        ("(g == 'a') * (`blood pressure` == 1)", [3]),
        ("`blood pressure`", [1, 3]),
        ("flag or missing(flag)", [0, 2, 3]),
        ("dose == 0.1", [0, 2]),
        ("dose <= 0.1", [0, 2]),
        ("0.1 < dose", [1, 3]),
        ("id in [900000000000000001, 900000000000000003]", [1, 3]),
        ("id > 900000000000000001", [2, 3]),
        ("time >= '2020-01-03'", [2, 3]),
        ("time == '2020-01-02'", [1]),
        ("date < '2020-01-03'", [0, 1]),
        ("date_text < '2020-01-03'", [0, 1]),
    ],
)
def test_conditions_pick_the_expected_rows(condition, expected):
    assert select_rows(condition) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x > 1", "row 3, in which 'x' is missing"),
        (lambda d: d["x"] > 1, "row 3, in which 'x' is missing"),
        ("g = 'a'", "single '='"),
        ("g == 'z'", "no level 'z'"),
        ("xx > 1", "Did you mean 'x'"),
        ("time > '01/02/2020'", "YYYY-MM-DD"),
        ("x", "not True or False"),
        ("0 < x < 2", "chains comparisons"),
        ("(x > 1 or flag) + 1 > 1", "arithmetic on the condition"),
        ("", "condition ends"),
        ("(" * 200 + "flag" + ")" * 200, "levels deep"),
        ("print(x)", "no function 'print'"),
        ("x) ~ (x", "unexpected"),
    ],
)
def test_bad_where_names_the_cause(where, message):
    with pytest.raises(bi.Error, match=message):
        select_rows(where)


METHODS = {
    "analyse": lambda fit, where: fit.analyse("y ~ age", where, m=12),
    "effects": lambda fit, where: fit.effects("sex", "mean", where=where),
    "marginal": lambda fit, where: fit.marginal("age", where=where),
    "statistic": lambda fit, where: fit.statistic(lambda d: d["age"].mean(), where=where, m=12),
    "delta": lambda fit, where: fit.sensitivity({"age": bi.Delta(5, where)}).marginal("age"),
    "tipping": lambda fit, where: fit.tipping_point("age", {"age": [0, 5]}, where).table,
}


def list_equivalent_forms(data):
    return [{"sex": "m"}, "sex == 'm'", lambda d: d["sex"] == "m", data["sex"] == "m"]


# `statistic` reads where as `analyse` does, and takes seconds for each call.
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"statistic"}))
def test_forms_agree_in_each_method(fit, data, method):
    expected, *others = (METHODS[method](fit, where) for where in list_equivalent_forms(data))
    for table in others:
        pd.testing.assert_frame_equal(table, expected)


def test_forms_agree_in_censored(data):
    is_low = data["age"].isna() & (data["sex"] == "m")
    frame = data.assign(low=is_low)
    for where in ({"low": True}, "low", "missing(age) and sex == 'm'", lambda d: d["low"], is_low):
        model = bi.Model(
            "y ~ age",
            frame,
            conditionals="linear",
            censored={"age": bi.Censored(below=90, where=where)},
        )
        assert model.plan.conditionals[0].censored_count == is_low.sum()


@pytest.mark.slow
def test_condition_on_an_incomplete_column_recovers_the_complete_data_mean(fit, complete_data):
    where = "age > 50 or sex == 'm'"
    expected = complete_data.query(where)["y"].mean()
    for table in (
        fit.analyse("y ~ 1", where, m=40),
        fit.marginal("y", where=where),
        fit.statistic(lambda d: d["y"].mean(), where=where, m=40),
    ):
        assert abs(table["mean"].iloc[0] - expected) < table["sd"].iloc[0]


@pytest.mark.parametrize(
    "compute_mask",
    [
        lambda d: d["age"] > 50,
        lambda d: d["age"] >= d["age"].nlargest(3).min(),
        lambda d: (d["age"] > 50) | (d["sex"] == "m"),
        lambda d: (d["age"] < 25) | (d["sex"] == "m"),
        lambda d: (d["decades"] > 5) | (d["site"] == "a"),
        lambda d: ((d["age"] - 50).abs() > 10) | (d["z"] > 1),
        lambda d: (d["age"] > 50) ^ (d["site"] == "a"),
        lambda d: (d["age"] > 50) & (d["sex"] == "m") | (d["site"] == "a"),
        lambda d: (d["age"] + 5 * d["z"] > 50) | (d["sex"] == "m"),
    ],
)
def test_mask_from_an_incomplete_column_is_refused(fit, data, compute_mask):
    mask = compute_mask(data)
    for method in ("analyse", "effects", "marginal", "statistic"):
        for where in (mask, mask.to_numpy(), lambda _: mask):
            with pytest.raises(bi.ModelError, match="'age'"):
                METHODS[method](fit, where)


@pytest.mark.parametrize(
    "compute_mask",
    [
        lambda d: d["y"] > 5,
        lambda d: (d["z"] > 0) | (d["sex"] == "m"),
        lambda d: d["z"].between(-1, 1) & d["site"].isin(["a", "c"]),
        lambda d: d["z"] + d["y"] > 5,
        lambda d: d["y"] / np.exp(d["z"]) > 5,
        lambda d: d["z"] ** 2 + (d["y"] - 5) ** 2 < 2,
        lambda d: d["weight"] / d["height"] ** 2 > 25,
        lambda d: d["age"].notna() & (d["sex"] == "m"),
        lambda d: d.index < 400,
        lambda d: np.random.default_rng(2).random(len(d)) < 0.5,
    ],
)
def test_mask_from_complete_columns_is_accepted(fit, data, compute_mask):
    mask = compute_mask(data)
    result = fit.marginal("y", where=mask).iloc[0]
    assert abs(result["mean"] - data["y"][mask].mean()) < result["sd"] / 2


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["arm=active", "dose=>=1"], {"arm": ["active"], "dose": [">=1"]}),
        (["age>=50"], "age>=50"),
        (["arm == 'a'", "not flag"], "(arm == 'a') and (not flag)"),
    ],
)
def test_where_flag_takes_pairs_or_conditions(texts, expected):
    assert (
        convert_flags_to_settings({"delta": ["y=1"], "where": texts})["delta"][0]["where"]
        == expected
    )


@pytest.mark.parametrize("name", ["age_years", "AGE", "Alter"])
def test_renamed_predictor_is_refused(fit, name):
    rows = pd.DataFrame({name: [30, 70], "sex": "m", "z": 0})
    for method in (fit.predict, fit.impute):
        with pytest.raises(bi.DataError, match=f"have '{name}' and lack 'age'"):
            method(rows)


def test_absent_and_extra_columns_are_accepted_when_unambiguous(fit):
    rows = pd.DataFrame({"sex": ["m"], "z": 0})
    expected = fit.predict(rows)
    pd.testing.assert_frame_equal(fit.predict(rows.assign(age=np.nan, record=7)), expected)
    assert fit.impute(rows.assign(age=50, record=7), m=1)[0]["y"].notna().all()
