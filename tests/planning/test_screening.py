import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi
from bayesimp.data.frames import build_table
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.families.slope_priors import build_decorrelation_matrix
from bayesimp.formula.parser import parse_formula
from bayesimp.inference.backends.native import NativeProgram
from bayesimp.inference.complete_data.independent_likelihood import IndependentLikelihood
from bayesimp.inference.complete_data.multinomial_likelihood import MultinomialLikelihood
from bayesimp.inference.density import JointDensity
from bayesimp.inference.strategies import ImputationStrategy, assign_gibbs_strategies
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.builder import plan_model
from bayesimp.planning.choices import ConditionalChoice
from bayesimp.planning.model_spec import parse_model_spec
from bayesimp.planning.screening import screen
from bayesimp.planning.screening.regression import BlockMatrix, StepwiseRegression
from bayesimp.spec.model import ModelOptions


def make_noise(rng, row_count, column_count):
    return pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")


def plan_without_selection(data, formula=None, **options):
    """The plan and table after screening, with no triage and no choice of distributions."""
    options = ModelOptions.from_arguments(formula=formula, auxiliary=[], **options)
    return plan_model(parse_model_spec(options, list(data)), data)


def get_conditionals(data, formula=None, **options):
    plan, _ = plan_without_selection(data, formula, **options)
    return {conditional.column: conditional for conditional in plan.conditionals}


@pytest.fixture
def wide(rng):
    """`y` depends on x0 and on the square of x1, and is missing according to x2."""
    data = make_noise(rng, 200, 40)
    data["y"] = data.x0 + 0.7 * data.x1**2 + rng.normal(size=len(data))
    data["y"] = data.y.mask(data.x2 + 0.3 * rng.normal(size=len(data)) > 0.5)
    return data


def test_predictors_of_the_value_and_of_missingness_are_not_shrunk(wide):
    conditional = get_conditionals(wide)["y"]
    assert conditional.parents - set(conditional.shrunk_columns) >= {"x0", "x1", "x2"}
    assert len(conditional.shrunk_columns) > 30


def test_a_later_column_is_linked_to_the_one_whose_missingness_it_predicts(rng):
    data = make_noise(rng, 150, 60)
    data["x0"] = data.x0.mask(data.x1 > 1.1)
    data.iloc[:, 1:] = data.iloc[:, 1:].mask(rng.random((150, 59)) < 0.3)
    conditionals = get_conditionals(data)
    assert "x0" in conditionals["x1"].parents - set(conditionals["x1"].shrunk_columns)
    assert max(len(each.parents) for each in conditionals.values()) < 30


def test_many_weak_predictors_are_kept_with_more_columns_than_rows(rng):
    factor = rng.normal(size=80)
    data = make_noise(rng, 80, 120).add(0.3 * factor, axis=0)
    data["y"] = np.where(rng.random(80) < 0.3, np.nan, factor)
    assert len(get_conditionals(data)["y"].parents) == 120


def test_screening_ignores_the_order_of_rows_and_columns(wide, rng):
    data = wide.assign(site=rng.choice(list("abcd"), len(wide)))
    data = data.mask(rng.random(data.shape) < 0.03)
    shuffled = data.iloc[rng.permutation(len(data)), rng.permutation(data.shape[1])]
    first, second = (
        {name: (c.parents, c.shrunk_columns) for name, c in get_conditionals(frame).items()}
        for frame in (data, shuffled)
    )
    assert first == second


@pytest.mark.parametrize(
    ("column_count", "options"), [(15, {}), (41, {"conditionals": "linear"})], ids=str
)
def test_narrow_tables_and_linear_conditionals_are_not_screened(wide, column_count, options):
    conditional = get_conditionals(wide.iloc[:, -column_count:], **options)["y"]
    assert len(conditional.parents) == column_count - 1
    assert not conditional.shrunk_columns


def test_the_ridge_variance_is_recovered(rng):
    data = make_noise(rng, 1500, 200)
    slopes = rng.normal(0, 0.1, 200)
    y = data.to_numpy() @ slopes + rng.normal(size=len(data))
    matrix = BlockMatrix(build_table(data, list(data)), list(data), ())
    regression = StepwiseRegression(matrix, list(data), np.arange(1500), y[matrix.rows, None])
    estimate = regression.estimate_ridge(list(data))
    # The relative error is about 0.04 from the residual variance, and as much from the slopes'.
    assert estimate.variance == pytest.approx(slopes.var(), rel=0.25)
    assert estimate.log_bayes_factor > 100


def test_a_bounded_column_with_many_missing_values_does_not_come_first(rng):
    data = make_noise(rng, 300, 2).assign(score=rng.random(300))
    data.loc[:9, "x1"] = np.nan
    data.loc[:199, "score"] = np.nan
    plan, table = plan_without_selection(data)
    assert not assign_gibbs_strategies(JointModel(plan, table)).get_masks(ImputationStrategy.GIBBS)


def test_columns_that_are_never_observed_together_are_imputed_as_independent(rng):
    data = make_noise(rng, 100, 3)
    data.loc[:39, "x1"] = np.nan
    data.loc[40:, "x2"] = np.nan
    plan, _ = plan_without_selection(data)
    assert plan.conditionals[-1].parents == {"x0"}
    assert "Never observed together: x2 with x1." in " ".join(plan.notes)


def test_an_exact_relation_holds_in_imputations_without_a_rule(rng):
    data = make_noise(rng, 100, 3).mul(4).round()
    data["total"] = (data.x0 + 2 * data.x1).mask(rng.random(100) < 0.3)
    fit = fit_quickly(None, data, ess=100, roles=dict.fromkeys(data, "variable"))
    completed = pd.concat(fit.imputations(5))
    assert (completed.total == completed.x0 + 2 * completed.x1).mean() > 0.99


@pytest.mark.parametrize("family", ["skewed", "transformation"])
def test_a_constant_predictor_leaves_the_initial_values_small(rng, family):
    data = make_noise(rng, 200, 3).assign(late=np.arange(200) >= 120)
    data["x0"] = (data.x1 + rng.exponential(size=200)).mask(data.late)
    plan, _ = plan_without_selection(data, family={"x0": family})
    assert max(abs(each.initial_value) for each in plan.conditionals[0].parameters) < 10


def test_print_and_analyse_name_the_screening(wide, tmp_path):
    model = bi.Model(None, wide, family={"y": "gaussian"})
    assert "Predictors were screened" in str(model)
    fit = model.fit(seed=1, ess=100, progress=False)
    fit.save(tmp_path / "fit.nc")
    shrunk = model.plan.conditionals[0].shrunk_columns[0]
    with pytest.warns(bi.Notice, match=f"shrank the link of y with {shrunk}"):
        bi.load(tmp_path / "fit.nc").analyse(f"y ~ x0 + {shrunk}")


def test_a_dot_with_more_slopes_than_rows_gets_a_ridge(rng):
    data = make_noise(rng, 30, 40)
    plan, _ = plan_without_selection(data, "x0 ~ .")
    assert plan.outcomes[0].shrinkage.kind == "ridge"
    assert plan_without_selection(data.iloc[:, :20], "x0 ~ .")[0].outcomes[0].shrinkage is None


@pytest.fixture
def many_levels(rng):
    codes = np.arange(600) % 60
    effects = rng.normal(size=(2, 60))[:, codes] + 0.5 * rng.normal(size=(2, 600))
    data = pd.DataFrame({"job": [f"job {k}" for k in codes], "z": effects[0], "x": effects[1]})
    data["x"] = data.x.mask(rng.random(600) < 0.2)
    return data


def test_a_factor_with_many_levels_predicts_through_exchangeable_effects(many_levels):
    conditional = get_conditionals(many_levels)["x"]
    slopes = [each for each in conditional.parameters if "job" in each.name]
    assert conditional.shrunk_columns[0] == "job"
    assert slopes[2].prior_correlations == (0.5, 0.5)
    # Contrasts of 60 effects with SD 1, whose sample SD has a standard error of 0.09.
    assert slopes[0].prior.kernel.scale / np.sqrt(2) == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("kind", ["levels", "floor"])
@pytest.mark.parametrize("is_separated", [False, True])
def test_a_factor_that_separates_the_response_is_shrunk(kind, is_separated, rng):
    data = make_noise(rng, 600, 25).assign(site=np.resize(list("abcd"), 600))
    scores = rng.normal(data.x0 + (data.site == "b") - 20 * is_separated * (data.site == "a"))
    y = np.take(list("uvw"), np.digitize(scores, [0, 1])) if kind == "levels" else scores.clip(0)
    conditional = get_conditionals(data.assign(y=pd.Series(y)[20:]))["y"]
    assert "site" in conditional.parents
    assert ("site" in conditional.shrunk_columns) == is_separated


@pytest.mark.parametrize("is_separated", [False, True])
def test_a_spline_needs_every_unordered_level_in_its_tails(is_separated, rng):
    data = make_noise(rng, 1500, 28)
    is_third = (rng.random(1500) < 0.1) & (data.x0.gt(0) | (not is_separated))
    scores = rng.logistic(0.6 * data.x0 + 1.5 * np.sin(3 * data.x0))
    y = np.where(is_third, "w", np.where(scores > 0, "u", "v"))
    conditional = bi.Model(None, data.assign(y=pd.Series(y)[20:])).plan.conditionals[-1]
    assert ("ns(x0" in conditional.formula) != is_separated


def test_slopes_keep_their_prior_correlations_around_shrunk_ones(many_levels, rng, monkeypatch):
    """An interaction follows all main effects, so shrunk slopes separate it from its own."""
    data = many_levels.assign(rare=1.0 * (np.arange(600) % 100 == 1), z=many_levels.z + 3)
    data["x"] = (data.x > 0).astype(float).mask(rng.random(600) < 0.1)
    monkeypatch.setattr(
        screen._PredictorScreen,
        "select_predictors",
        lambda *_: (["rare", "z"], screen.Screening(("job",), {"job": 1.0})),
    )
    choice = ConditionalChoice(formula=parse_formula("x ~ rare * z", list(data)))
    spec = parse_model_spec(ModelOptions.from_arguments(formula=None, auxiliary=[]), list(data))
    plan, _ = plan_model(spec, data, lambda _: {"x": choice})
    shrunk = plan.conditionals[-1]
    unshrunk = get_conditionals(data.drop(columns="job"), conditionals=["x ~ rare * z"])["x"]
    kept = [index for index, each in enumerate(shrunk.parameters) if "job" not in each.name]
    expected = build_decorrelation_matrix(unshrunk.parameters)
    assert kept[-1] > 60
    assert expected[-1, 1] != 0
    actual = build_decorrelation_matrix(shrunk.parameters)
    np.testing.assert_allclose(actual[np.ix_(kept, kept)], expected, atol=1e-9)


def test_many_levels_have_the_derivatives_of_the_general_likelihood(many_levels, rng):
    data = many_levels.assign(job=many_levels.job.mask(rng.random(600) < 0.1))
    model = bi.Model(None, data, family={"x": "gaussian"})
    layout = model._layout
    factor = layout.joint.factors[-1]
    assert factor.name == "job"
    assert factor.parents == {"x", "z"}
    rows = RowView(layout.initialization.columns, np.arange(600))
    parameters = rng.normal(size=factor.size)
    actual, expected = (
        likelihood(factor, rows, np.arange(600) % 3.0).compute_derivatives(parameters)[:2]
        for likelihood in (MultinomialLikelihood, IndependentLikelihood)
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-9)

    target = JointDensity(layout)
    density = NativeProgram(target.compute_logp, layout.size, []).create_density()
    position, direction = rng.normal(size=(2, layout.size))
    below, at, above = (
        target.compute_logp(NUMPY, position + step * direction, [])[0][0]
        for step in (-1e-5, 0, 1e-5)
    )
    evaluation = density.evaluate(position)
    assert evaluation.logp == pytest.approx(at, rel=1e-10)
    assert evaluation.gradient @ direction == pytest.approx((above - below) / 2e-5, rel=1e-5)
