"""The model-based chained-equation baselines, and the criteria of SIIMS."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from monte_carlo import Estimate, assert_agree, assert_follows, expect_proportion
from scipy import stats
from scipy.special import expit

import bayesimp as bi
from bayesimp.studies import baselines, siims_criteria, siims_imputer
from bayesimp.studies.chained_equations import ImputationStep
from bayesimp.studies.regression_imputer import draw_linear_model
from bayesimp.studies.tree_imputer import draw_from_forest

pytestmark = pytest.mark.filterwarnings("error")

METHODS = {
    "regression": baselines.regression,
    "offsets": partial(baselines.regression, response_offsets=True),
    "indicators": partial(baselines.trees, response_indicators=True),
    "random forest": baselines.random_forest,
    "random indicator": baselines.random_indicator,
    "bart": partial(baselines.bart, tree_count=20, burn_in=10),
    "siims": partial(baselines.siims, burn_in=0),
}


def collect_imputations(name, data, m=2, iterations=1):
    frames = []

    def record_frame(frame):
        frames.append(frame)
        return pd.DataFrame({"mean": [0.0], "sd": 1.0})

    METHODS[name](record_frame, m=m, iterations=iterations)(data, seed=1)
    return frames


def create_step(x, y, missing_mask, is_discrete=False):
    design = np.column_stack([np.ones(len(y)), x])
    return ImputationStep(design, y, missing_mask, [], is_discrete, is_discrete)


@pytest.mark.parametrize("name", METHODS)
def test_mixed_columns_are_completed(name, rng):
    data = pd.DataFrame(
        {
            "x": rng.normal(size=50),
            "nominal": pd.Categorical(rng.choice(["a", "b", "c"], 50), ["unused", "a", "b", "c"]),
            "binary": rng.choice([3.0, 7.0], 50),
            "constant": 2.0,
        }
    )
    data = data.mask(rng.random(data.shape) < 0.1)
    data.loc[0] = None
    first, second = collect_imputations(name, data)
    assert first.notna().all(axis=None)
    assert not first.equals(second)
    pd.testing.assert_frame_equal(first.where(data.notna()), data)
    for column in ["nominal", "binary", "constant"]:
        assert first[column].isin(data[column].dropna()).all()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("predictor_count", "observed_count"), [(0, 3), (4, 3), (1, 2)])
def test_few_observed_values_give_reproducible_imputations(
    name, predictor_count, observed_count, rng
):
    data = pd.DataFrame(rng.normal(size=(15, predictor_count))).add_prefix("x")
    data["y"] = np.where(np.arange(15) < observed_count, np.arange(15), np.nan)
    imputed = collect_imputations(name, data)[0]
    assert np.isfinite(imputed["y"]).all()
    pd.testing.assert_frame_equal(imputed, collect_imputations(name, data)[0], check_exact=True)


@pytest.mark.parametrize("name", ["random forest", "bart", "siims"])
def test_a_nonlinear_mean_and_the_residual_scale_are_imputed_in_any_units(name, rng):
    x = rng.uniform(-2, 2, 400)
    is_missing = rng.random(400) < expit(x - 1)
    y = 1e-6 * rng.normal(1e4 + x**2, 0.5)
    data = pd.DataFrame({"x": 1e9 * x, "y": np.where(is_missing, np.nan, y)})
    imputed = collect_imputations(name, data)[0]["y"]
    residuals = (1e6 * imputed - 1e4 - x**2)[is_missing]
    # The error of the mean is from the fit and from the draws. A linear model has an SD of 1.3.
    assert_agree(Estimate(residuals.mean(), 0.5 * np.sqrt(2 / is_missing.sum())), 0)
    assert 0.35 < residuals.std() < 0.75


@pytest.mark.parametrize("name", ["regression", "random forest", "bart"])
@pytest.mark.parametrize("level_count", [2, 3])
def test_levels_are_imputed_with_their_conditional_proportions(name, level_count, rng):
    group = np.arange(1200) % 2
    codes = np.where(rng.random(1200) < 0.6, group, rng.integers(level_count, size=1200))
    levels = pd.Series(np.array(["a", "b", "c"])[codes]).mask(np.arange(1200) >= 800)
    imputed = pd.concat(collect_imputations(name, pd.DataFrame({"x": group, "y": levels})))
    imputed = imputed[imputed.index >= 800]
    proportions = pd.crosstab(imputed["x"], imputed["y"], normalize="index").to_numpy().ravel()
    expected = pd.crosstab(group, levels, normalize="index").to_numpy().ravel()
    # Each group has 400 imputed values, and two posterior draws from 400 observed rows.
    assert_agree(proportions, expect_proportion(expected, 1 / (1 / 400 + 1 / 800)))


def test_linear_draws_follow_the_posterior_despite_collinearity(rng):
    x = np.column_stack([np.ones(8), rng.normal(3, 1, size=(8, 2))])
    y = rng.normal(x.sum(axis=1))
    fit = sm.OLS(y, x).fit()
    collinear_x = np.column_stack([x, x[:, 1] + 1])
    draws = [draw_linear_model(collinear_x, y, rng) for _ in range(2000)]
    np.testing.assert_allclose(collinear_x @ draws[0].estimates, fit.fittedvalues)
    means = np.array([collinear_x[0] @ draw.coefficients for draw in draws])
    posterior = stats.t(5, fit.fittedvalues[0], fit.get_prediction().se_mean[0])
    assert_follows(means, posterior.cdf, posterior.ppf([0.02, 0.2, 0.5, 0.8, 0.98]))


def test_every_observed_row_is_a_donor_in_a_forest(rng):
    step = create_step(np.zeros(11), np.arange(11.0), np.arange(11) == 10)
    draws = draw_from_forest(step, rng, step.missing_rows, 2000, tree_count=2)
    proportions = np.bincount(draws.ravel().astype(int)) / 2000
    assert_agree(proportions, expect_proportion(np.full(10, 0.1), 2000))


def test_response_indicators_reduce_the_bias_in_fischers_mnar_design(rng):
    covariance = [[1, 0.3, 0.4], [0.3, 1, 0.3], [0.4, 0.3, 1]]
    x1, x2, x3 = rng.multivariate_normal(np.zeros(3), covariance, 6000, method="cholesky").T
    data = pd.DataFrame(
        {
            "x1": np.where(rng.random(6000) < expit(2 * x2 + 0.5 * x3), x1, np.nan),
            "x2": np.where(rng.random(6000) < expit(2 * x1 + 0.5 * x3), x2, np.nan),
            "x3": x3,
        }
    )
    # The bias and the SD of the slope of x2 in 1,000 rows, from his Table 4.1 at strength 2.
    published = {"regression": (0.189, 0.056), "offsets": (0, 0.052), "indicators": (-0.098, 0.112)}
    for name, (bias, sd) in published.items():
        slope = METHODS[name]("x1 ~ x2 + x3", m=3)(data, seed=1).loc["x2", "mean"]
        assert_agree(Estimate(slope - 0.18 / 0.91, sd / np.sqrt(6)), bias)


def test_offsets_need_complete_rows(rng):
    data = pd.DataFrame(rng.normal(size=(20, 2)), columns=["x", "y"])
    with pytest.raises(bi.DataError, match="more than 2 complete rows"):
        METHODS["offsets"]("y ~ x")(data.mask(np.tile(np.eye(2, dtype=bool), (10, 1))))


def test_random_indicators_match_mice():
    quantiles = stats.norm.ppf(np.arange(1, 1001) / 1001)
    y = quantiles + quantiles[np.arange(1000) * 377 % 1000]
    is_observed = np.arange(1000) * 0.754877666 % 1 < expit(0.5 + y)
    data = pd.DataFrame({"x": quantiles, "y": np.where(is_observed, y, np.nan)})
    frames = collect_imputations("random indicator", data, m=30)
    means = np.array([frame["y"].mean() for frame in frames])
    # The mean and the SD of the column's mean over 400 imputations by mice.impute.ri 3.15.0.
    mice_mean, mice_sd = 0.508, 0.175
    assert_agree(Estimate(means.mean(), mice_sd * np.sqrt(1 / 30 + 1 / 400)), mice_mean)
    assert_agree(Estimate(np.log(means.std(ddof=1) / mice_sd), np.sqrt(1 / 58 + 1 / 798)), 0)


def test_the_hellinger_distance_matches_that_of_normal_distributions():
    sample = stats.norm.ppf(np.arange(1, 5001) / 5001)
    distance = partial(siims_criteria.compute_hellinger_distance, sample)
    assert distance(sample) == pytest.approx(0, abs=1e-6)
    assert distance(2 * sample) == pytest.approx(np.sqrt(1 - np.sqrt(4 / 5)), abs=0.005)
    assert distance(sample + 100) == 1
    assert siims_criteria.compute_hellinger_distance(np.zeros(3), np.zeros(5)) < 1e-6


def test_discrete_criteria_match_a_manual_calculation():
    y = np.array([0, 0, 1, 1, 1, 0, 0, 0, 0], float)
    step = create_step(np.zeros(9), y, np.arange(9) >= 5, is_discrete=True)
    draws = np.array([[0, 0, 1, 1, 1], [1, 0, 0, 0, 1]])
    assert siims_criteria.compute_prediction_error(step, draws) == 0.3
    propensity = np.array([0.1, 0.1, 0.2, 0.2, 0.9, 0.1, 0.2, 0.4, 0.8])
    distance = siims_criteria.compute_dissimilarity(step, np.array([0, 0, 1, 1]), propensity)
    assert distance == 1


@pytest.mark.parametrize(
    ("mse_weight", "missing_count", "expected"),
    [(0.75, 100, "accurate"), (0.25, 100, "similar"), (0, 10, "accurate")],
)
def test_siims_selects_by_the_weighted_criteria(mse_weight, missing_count, expected, rng):
    x = rng.normal(size=300)
    step = create_step(x, rng.normal(x), np.arange(300) < missing_count)
    draws = {
        "accurate": np.where(step.missing_mask, 0.1 * x, step.y)[None],
        "similar": rng.normal(x, size=(20, 300)),
    }
    assert siims_imputer.select_model(step, rng, draws, mse_weight, burn_in=0) == expected


def test_siims_starts_from_the_complete_columns_and_the_fewest_missing_values(monkeypatch, rng):
    steps = []

    def record_step(step, rng, burn_in):
        steps.append((len(step.missing_rows), step.x.shape[1] - 1))
        return {"current": step.y[None]}

    monkeypatch.setattr(siims_imputer, "draw_from_candidates", record_step)
    data = pd.DataFrame(rng.normal(size=(20, 3)), columns=["a", "b", "c"])
    collect_imputations("siims", data.mask(np.arange(20)[:, None] < [5, 2, 0]), iterations=2)
    assert steps[:4] == [(2, 1), (5, 1), (2, 2), (5, 2)]
