"""The declaration of a design, its faults, and the models that impute under it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from survey.survey_samples import PAIRED, simulate_paired, simulate_stratified

import bayesimp as bi
from bayesimp.data.survey_sample import SamplingNoise

STRATIFIED = bi.SurveyDesign(weights="w", strata="h", fpc="size")


def remove_values(data, column="x"):
    return data.assign(**{column: data[column].mask(np.arange(len(data)) % 4 == 0)})


def get_formulas(model):
    return {each.column: each.formula for each in model.plan.imputation_plan.conditionals}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs weights, strata"),
        ({"weights": 3}, "weights must be a column's name"),
        ({"weights": "w", "mse": True}, "mse applies to replicate_weights"),
        ({"fpc": ["a", "b"]}, "more stages"),
        ({"weights": "w", "replicate_weights": "r*"}, "needs replicate_type"),
        ({"replicate_weights": "r*", "replicate_type": "BRR"}, "needs weights"),
        ({"weights": "w", "replicate_weights": "r*", "replicate_type": "Fay"}, "needs rho"),
        ({"weights": "w", "replicate_weights": "r*", "replicate_type": "JKn"}, "replicate_scales"),
        ({"weights": "w", "replicate_weights": "r*", "replicate_type": "brr"}, "mean 'BRR'"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(bi.ModelError, match=message):
        bi.SurveyDesign(**arguments)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("w", np.nan, "'w' is missing or infinite in row 7"),
        ("w", -1, "'w' is negative in row 7"),
        ("h", None, "'h' is missing in row 7"),
        ("h", "lonely", "one row only, which gives no variance: lonely"),
        ("size", 5, "must be the same throughout a stratum"),
    ],
)
def test_a_fault_in_a_design_column_names_its_row(column, value, message):
    data = simulate_stratified()
    data.loc[7, column] = value
    with pytest.raises(bi.DataError, match=message):
        bi.Model("y ~ x", data, survey=STRATIFIED)


def test_a_population_smaller_than_its_sample_is_refused():
    with pytest.raises(bi.DataError, match="where 100 units were sampled"):
        bi.Model("y ~ x", simulate_stratified().assign(size=60), survey=STRATIFIED)


def test_replicates_without_the_sampling_weight_are_detected():
    data = simulate_paired()
    data.update(data.filter(like="rep").div(data["w"], axis=0))
    design = bi.SurveyDesign(weights="w", replicate_weights="rep*", replicate_type="BRR")
    with pytest.raises(bi.DataError, match="give combined_weights=False"):
        bi.Model("y ~ x", data, survey=design)


@pytest.mark.parametrize(
    ("arguments", "scale"),
    [
        ({"replicate_type": "BRR"}, 1 / 16),
        ({"replicate_type": "JK2"}, 1),
        ({"replicate_type": "JKn", "replicate_scales": [0.5] * 16}, 0.5),
        ({"replicate_type": "bootstrap"}, 1 / 15),
        ({"replicate_type": "successive-difference"}, 4 / 16),
        ({"replicate_type": "other", "scale": 0.2}, 0.2),
    ],
)
def test_each_replicate_type_has_its_scale(arguments, scale):
    data = simulate_paired().drop(columns=["h", "psu", "g", "y", "event"])
    design = bi.SurveyDesign(weights="w", replicate_weights="rep*", **arguments)
    table = bi.Model(None, data, survey=design).fit(seed=1, ess=20).design_effects()
    means = [np.average(data["x"], weights=data[name]) for name in data.filter(like="rep")]
    assert table["se"].to_dict() == pytest.approx({"x": np.sqrt(scale * 16 * np.var(means))})


def test_rows_with_a_weight_of_zero_are_a_domain():
    data = simulate_paired()[["x", "w", "h", "psu"]]
    is_inside = (data["h"] > 4) | (data["psu"] == 1)
    zeroed = bi.Model(None, data.assign(w=data["w"] * is_inside), survey=PAIRED).fit(seed=1)
    full = bi.Model(None, data, survey=PAIRED).fit(seed=1)
    pd.testing.assert_frame_equal(zeroed.marginal("x"), full.marginal("x", where=is_inside))
    assert zeroed.describe(formatted=False)["n"].item() == is_inside.sum()
    with pytest.raises(bi.DataError, match="within one sampling unit"):
        full.marginal("x", where={"h": 0, "psu": 1})


@pytest.mark.parametrize(
    ("multiplier", "message"),
    [(1, "within one sampling unit: g = rare\\."), (0, "weight is 0 where g = rare,")],
)
def test_a_level_without_a_design_based_variance_is_named(multiplier, message):
    data = simulate_paired()
    is_rare = (data["h"] == 0) & (data["psu"] == 1) & (data.index < 20)
    data.loc[is_rare, "g"] = "rare"
    data.loc[is_rare, "w"] *= multiplier
    with pytest.warns(bi.Notice, match=message):
        bi.Model("y ~ x + g", data, survey=PAIRED)


def test_a_rare_proportion_stays_in_range():
    data = simulate_paired()[["w", "h", "psu"]]
    fit = bi.Model(None, data.assign(rare=data.index < 2), survey=PAIRED).fit(seed=1)
    draws = fit.idata.posterior.to_dataset().to_dataarray()
    assert draws.min() >= 0
    np.testing.assert_allclose(draws.sum("variable"), 1)


@pytest.mark.parametrize("degrees_of_freedom", [1, 3, 10])
def test_the_noise_has_the_interval_of_students_t(degrees_of_freedom):
    noise = SamplingNoise(np.zeros(0), (np.arange(10_000) + 0.5) / 10_000)
    limit = stats.t.ppf(0.975, degrees_of_freedom)
    probabilities = stats.norm.cdf(limit / noise.compute_t_multiplier(degrees_of_freedom))
    assert probabilities.mean() == pytest.approx(0.975, abs=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"conditionals": "linear"},
        {"conditionals": ["x ~ g"], "family": "student", "auxiliary": []},
    ],
)
def test_every_model_that_imputes_conditions_on_the_design(arguments):
    model = bi.Model("y ~ x + g", remove_values(simulate_paired()), survey=PAIRED, **arguments)
    design_terms = "_stratum + _weight + _log_weight"
    assert get_formulas(model) == {
        "x": f"x ~ g + {design_terms} + (1 | h:psu)",
        "y": f"y ~ x + g + {design_terms} + x:_weight + g:_weight + (1 | h:psu)",
    }
    assert model.plan.reported_names[:4] == ("Intercept", "x", "g[b]", "g[c]")
    assert "Survey design: weights w; 15 strata of h; 30 clusters of psu" in str(model)


def test_a_weight_that_the_strata_determine_enters_only_the_interactions():
    data = remove_values(simulate_stratified())
    assert get_formulas(bi.Model("y ~ x", data, survey=STRATIFIED, conditionals="linear")) == {
        "x": "x ~ _stratum",
        "y": "y ~ x + _stratum + _weight + x:_weight",
    }


@pytest.mark.parametrize("strata", [None, "event"])
def test_a_case_control_design_does_not_count_the_outcome_twice(strata):
    data = remove_values(simulate_stratified())
    data["w"] = np.where(data["event"], 2.0, 20.0)
    design = bi.SurveyDesign(weights="w", strata=strata)
    model = bi.Model("event ~ x", data, survey=design, conditionals="linear")
    assert get_formulas(model) == {"x": "x ~ 1", "event": "event ~ x"}


@pytest.mark.parametrize("formula", [None, "y ~ .", "y ~ x"])
def test_design_columns_are_not_variables(formula):
    data = remove_values(simulate_stratified()).drop(columns=["g", "event"])
    plan = bi.Model(formula, data, survey=STRATIFIED).plan
    assert {column.name for column in plan.columns if not column.derived} == {"x", "y"}
    assert not plan.pass_through


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ x + (1 | h)", {}, "cannot have group effects"),
        ("y ~ x", {"shrinkage": "ridge"}, "no design-based variance"),
        ("y ~ x", {"selection": "missing(x) ~ y"}, "selection model cannot"),
    ],
)
def test_models_without_a_weighted_likelihood_are_refused(formula, arguments, message):
    with pytest.raises(bi.ModelError, match=message):
        bi.Model(formula, remove_values(simulate_stratified()), survey=STRATIFIED, **arguments)
