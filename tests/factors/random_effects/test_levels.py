"""Which columns belong to a cluster, what that does to the plan, and what is refused."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.io.fit_file.schema import decode_record, encode_record

FORMULA = "y ~ x + w + (1 | g)"


@pytest.fixture
def data():
    """24 clusters `g` of 4 rows, in 6 larger ones `top`, crossed with `rater`."""
    rng = np.random.default_rng(1)
    g, t = np.divmod(np.arange(96), 4)
    return pd.DataFrame(
        {
            "top": g // 4,
            "g": [f"id{k}" for k in g],
            "rater": rng.integers(5, size=96),
            "t": t,
            "z": np.where(g // 4 == 2, np.nan, rng.normal(size=6)[g // 4]),
            "w": np.where(g < 3, np.nan, rng.normal(size=24)[g]),
            "kind": np.array(["a", "b", "c"])[g % 3],
            "dose": rng.normal(size=96),
            "x": np.where(np.arange(96) % 9 == 0, np.nan, rng.normal(size=96)),
            "y": rng.normal(size=96),
        }
    )


def conditionals(model):
    return {conditional.column: conditional for conditional in model.plan.conditionals}


def levels(model):
    return {name: conditional.level for name, conditional in conditionals(model).items()}


@pytest.mark.parametrize(
    ("bars", "rows"),
    [
        ("(1 | g)", "sd(Intercept|g)"),
        ("(t | g)", "sd(Intercept|g) sd(t|g) cor(Intercept,t|g)"),
        ("(1+t|g)", "sd(Intercept|g) sd(t|g) cor(Intercept,t|g)"),
        ("(t || g)", "sd(Intercept|g) sd(t|g)"),
        ("(0 + t | g) + (1 | g)", "sd(Intercept|g) sd(t|g)"),
        ("(0 + t | g)", "sd(t|g)"),
        ("(t - 1 | g)", "sd(t|g)"),
        ("(0 + t + I(t**2) || g)", "sd(t|g) sd(I(t**2)|g)"),
        ("(1 | g) + (0 + t + x | g)", "sd(Intercept|g) sd(t|g) sd(x|g) cor(t,x|g)"),
        ("(kind || top)", "sd(Intercept|top) sd(kind[b]|top) sd(kind[c]|top)"),
        ("(1 | top/g)", "sd(Intercept|top) sd(Intercept|top:g)"),
        ("(1 | top:kind)", "sd(Intercept|top:kind)"),
        ("(1 | g) + (1 | rater)", "sd(Intercept|rater) sd(Intercept|g)"),
    ],
)
def test_bars_give_these_rows(data, bars, rows):
    expected = ("Intercept", "dose", "sigma", *rows.split())
    assert bi.Model(f"y ~ dose + {bars}", data).plan.reported_names == expected
    assert bi.Model(f"y ~ {bars} + dose", data).plan.reported_names == expected


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + 1 | g", "go in brackets"),
        ("(1 | gg)", "Did you mean 'g'"),
        ("(0 | g)", "must list terms that vary"),
        ("(offset(t) | g)", "must list terms that vary"),
        ("(1 | )", "unexpected"),
        ("(1 | g | top)", "more than one bar"),
        ("(1 | g + top)", "must be the name of a column"),
        ("x * (1 | g)", "not a term"),
        ("(y | g)", "on both sides"),
        ("(1 | g) + (t | g)", "includes an intercept unless"),
        ("(t * x * dose | g)", "the limit is 6"),
    ],
)
def test_bad_bars_are_refused(data, right, message):
    with pytest.raises(bi.FormulaError, match=message):
        bi.Model(f"y ~ {right}", data)


def test_a_dot_leaves_out_the_id(data):
    model = bi.Model("y ~ . + (1 | g)", data[["g", "t", "y"]])
    assert model.plan.reported_names == ("Intercept", "t", "sigma", "sd(Intercept|g)")


def test_levels_are_detected_printed_and_ordered_coarsest_first(data):
    model = bi.Model("y ~ x + w + z + kind + (1 | top) + (1 | g)", data)
    assert list(levels(model).items()) == [("z", "top"), ("w", "g"), ("x", None), ("y", None)]
    for line in ("once for each top: z.", "once for each g: w, kind.", "in each row: y, x."):
        assert f"Measured {line}" in repr(model)
    counts = {name: (c.missing_count, c.cell_count) for name, c in conditionals(model).items()}
    assert counts == {"z": (1, 6), "w": (3, 24), "x": (11, 96), "y": (0, 96)}


def test_a_conditional_has_an_intercept_for_each_coarser_group(data):
    model = bi.Model("y ~ x + w + z + (1 | top) + (t | g)", data)
    actual = {name for name in model.plan.parameter_names if "~sd(" in name or "~cor(" in name}
    assert actual == {"w~sd(Intercept|top)", "x~sd(Intercept|top)", "x~sd(Intercept|g)"}


def test_a_cluster_level_conditional_sees_cluster_means_that_vary(data):
    model = bi.Model("y ~ x + w + dose + t + (1 | g)", data)
    assert [feature.name for feature in conditionals(model)["w"].features] == ["mean(dose|g)"]
    means = data.groupby("g")["dose"].transform("mean")
    np.testing.assert_allclose(model._table.values["mean(dose|g)"], means)


def test_rounding_and_a_group_called_row_do_not_hide_a_level(data):
    rounded = data.assign(w=data["w"] + 1e-13 * data["t"], row=data["g"])
    assert levels(bi.Model("y ~ w + (1 | row)", rounded))["w"] == "row"


def test_a_level_can_be_overridden(data):
    model = bi.Model(FORMULA, data, measured_at={"w": "row"})
    assert (levels(model)["w"], conditionals(model)["w"].missing_count) == (None, 12)


def test_a_value_on_some_rows_fills_the_others(data):
    partial = data.assign(w=data["w"].where(data["t"] > 1))
    assert bi.Model(FORMULA, partial).plan.conditionals == bi.Model(FORMULA, data).plan.conditionals


@pytest.mark.parametrize(("declared", "level", "missing_count"), [("g", "g", 3), ("row", None, 75)])
def test_a_column_never_recorded_twice_must_be_declared(data, declared, level, missing_count):
    once = data.assign(w=data["w"].where(data["t"] == 0))
    with pytest.raises(bi.ModelError, match=f"never recorded twice.*{{'w': '{declared}'}}"):
        bi.Model(FORMULA, once)
    actual = conditionals(bi.Model(FORMULA, once, measured_at={"w": declared}))["w"]
    assert (actual.level, actual.missing_count) == (level, missing_count)


@pytest.mark.parametrize(("name", "value"), [("w", 9.0), ("kind", "a")])
def test_two_values_in_a_declared_column_name_the_cluster(data, name, value):
    data.loc[30, name] = value
    with pytest.raises(bi.DataError, match=f"'{name}'.* g id7 has both"):
        bi.Model("y ~ w + kind + (1 | g)", data, measured_at={name: "g"})


@pytest.mark.parametrize("absent", [None, np.nan, "", "  ", "nan"])
def test_a_missing_id_names_its_row(data, absent):
    data.loc[30, "g"] = absent
    with pytest.raises(bi.DataError, match="id 'g' is missing in row 30"):
        bi.Model(FORMULA, data)


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        (FORMULA, {"g": "one"}, {}, "one cluster only"),
        (FORMULA, {"g": np.arange(96)}, {}, "Every 'g' has one row"),
        (FORMULA, {"g": ["a", "a ", "b"] * 32}, {}, "look alike"),
        (FORMULA, {}, {"measured_at": {"w": "gg"}}, "Did you mean 'g'"),
        (FORMULA, {}, {"measured_at": {"dose": "g"}}, "not in the model"),
        (FORMULA, {}, {"conditionals": ["w ~ x"]}, "'x' varies within one"),
        (FORMULA, {"g": [[k % 3] for k in range(96)]}, {}, "must be text or numbers"),
        (FORMULA, {}, {"auxiliary": ["kind"]}, "cannot inform the missing values of 'x'"),
        ("y ~ (1 | g) + (1 | top:g)", {}, {}, "the same clusters"),
        ("w ~ kind + (1 | g)", {}, {}, "Analyse one row for each g"),
    ],
)
def test_groups_that_cannot_be_modelled_are_refused(data, formula, change, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, data.assign(**change), **options)


@pytest.mark.parametrize(
    "formula",
    ["y ~ w * t + dose + (t | g)", "y ~ z + w + (x || top/g)", "kind ~ x + (t | rater)"],
)
def test_a_grouped_plan_survives_json(data, formula):
    plan = bi.Model(formula, data).plan
    assert plan.outcomes[0].effects
    assert decode_record(encode_record(plan)) == plan
