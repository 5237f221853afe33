"""Complete data against R's survey 4.1.1. `reference.R` wrote the results in `reference.csv`."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, estimate_mean, estimate_sd, expect_proportion
from scipy import stats
from survey.survey_samples import CASES, PAIRED, simulate_paired

import bayesimp as bi

REFERENCE = pd.read_csv(Path(__file__).with_name("reference.csv"))
# R has no priors. The default ones move an estimate by less than this many SEs, and an SE by less
# than this fraction.
PRIOR_SHIFT = 0.07
PRIOR_SHRINKAGE = 0.025


def get_reference(case, kind):
    return REFERENCE[(REFERENCE["case"] == case) & (REFERENCE["kind"] == kind)]


@cache
def fit_case(case):
    simulate, design, outcome = CASES[case]
    return bi.Model(f"{outcome} ~ x + g", simulate(), survey=design).fit(seed=1, draws=500)


def assert_same_coefficients(fit, case):
    expected = get_reference(case, "model")
    table = fit.design_effects()[: len(expected)]
    shifts = (table["estimate"].to_numpy() - expected["estimate"]) / expected["se"]
    assert shifts.abs().max() < PRIOR_SHIFT
    np.testing.assert_allclose(table["se"], expected["se"], rtol=PRIOR_SHRINKAGE)
    assert list(table["degrees_of_freedom"]) == list(expected["df"])


def assert_same_means(fit, case, columns):
    expected = get_reference(case, "means")
    table = fit.design_effects(columns)[["estimate", "se", "design_effect"]]
    np.testing.assert_allclose(table, expected[["estimate", "se", "effect"]], rtol=1e-6)


def assert_follows_t(summary, estimates, errors, degrees_of_freedom, draw_count):
    """For independent draws: each limit of the interval has the right probability under R's t."""
    for limit, probability in {"lower": 0.025, "upper": 0.975}.items():
        scores = (summary[limit].to_numpy() - np.asarray(estimates)) / np.asarray(errors)
        expected = expect_proportion(np.full(len(scores), probability), draw_count)
        assert_agree(stats.t.cdf(scores, degrees_of_freedom), expected)


@pytest.mark.parametrize("case", CASES)
def test_estimates_and_standard_errors_match(case):
    assert_same_coefficients(fit_case(case), case)
    assert_same_means(fit_case(case), case, ["x", "g"])


@pytest.mark.parametrize("case", CASES)
def test_draws_are_students_t_around_the_estimates(case):
    fit = fit_case(case)
    table = fit.design_effects()[:4]
    draws = np.array([fit.idata.posterior[name] for name in table.index])
    degrees = table["degrees_of_freedom"]
    assert_agree(estimate_mean(draws), table["estimate"].to_numpy())
    assert_agree(estimate_sd(draws), (table["se"] * np.sqrt(degrees / (degrees - 2))).to_numpy())


@pytest.mark.parametrize("case", CASES)
def test_the_mean_of_a_domain_has_the_variance_of_the_full_design(case):
    expected = get_reference(case, "domain_mean")
    summary = fit_case(case).marginal("x", by="g").loc[["c"]]
    assert_follows_t(summary, expected["estimate"], expected["se"], expected["df"].item(), 2_000)


@pytest.mark.slow
def test_a_secondary_model_in_a_domain_keeps_the_clusters_that_it_lacks():
    expected = get_reference("paired", "domain_model")
    summary = fit_case("paired").analyse("y ~ x", where="h < 5 or psu == 1", m=100)[:2]
    assert_follows_t(summary, expected["estimate"], expected["se"], 15, 2_000)


@pytest.mark.slow
def test_a_statistic_matches_the_mean_and_the_total():
    expected = pd.concat([get_reference("paired", "means")[:1], get_reference("paired", "total")])
    summary = fit_case("paired").statistic(
        lambda frame: [frame["x"].mean(), frame["w"] @ frame["x"]], m=20
    )
    assert_follows_t(summary, expected["estimate"], expected["se"], 15, 2_000)


@cache
def fit_proportional_to_size():
    """Also returns the total of `y`, and its standard error for draws with replacement."""
    rng = np.random.default_rng(5)
    size = np.geomspace(1, 20_000, 40)
    data = pd.DataFrame({"w": 20_000 / size, "y": size * rng.normal(1, 0.2, 40)})
    fit = bi.Model(None, data, survey=bi.SurveyDesign(weights="w")).fit(seed=1, draws=50)
    products = data["w"] * data["y"]
    return fit, products.sum(), products.std() * np.sqrt(40)


def test_a_function_with_weights_has_the_variance_of_a_total():
    fit, total, error = fit_proportional_to_size()
    summary = fit.statistic(lambda frame, weights: weights @ frame["y"].to_numpy(), m=12)
    assert_follows_t(summary, [total], [error], 39, 2_000)


def test_a_precise_total_is_centred_on_its_estimate():
    """Its standard error is 0.2% of it, so any asymmetry of the perturbed weights shows."""
    data = pd.DataFrame({"w": 10.0, "y": np.random.default_rng(6).normal(100, 9, 2_000)})
    fit = bi.Model(None, data, survey=bi.SurveyDesign(weights="w")).fit(seed=1, draws=50)
    summary = fit.statistic(lambda frame, weights: weights @ frame["y"].to_numpy(), m=12)
    error = 10 * data["y"].std() * np.sqrt(2_000)
    assert_follows_t(summary, [10 * data["y"].sum()], [error], 1_999, 2_000)


@pytest.mark.slow
def test_weights_with_a_default_are_not_replaced():
    fit, _, _ = fit_proportional_to_size()
    summary = fit.statistic(lambda frame, weights=(1, 2): sum(weights), m=12)
    assert summary.loc["statistic", "mean"] == 3


def test_a_value_that_ignores_the_weights_is_refused():
    fit, _, _ = fit_proportional_to_size()
    with pytest.raises(bi.ModelError, match="Use weights in every value"):
        fit.statistic(lambda frame, weights: frame["y"].mean())


@pytest.mark.slow
def test_a_notice_names_the_statistic_whose_variance_is_inflated_by_rounding():
    fit, _, _ = fit_proportional_to_size()

    def compute_values(frame):
        return {"total": frame["w"] @ frame["y"], "small": (frame["y"] < 3).mean()}

    with pytest.warns(bi.Notice, match="The interval of 'total' is too wide"):
        fit.statistic(compute_values, m=12)


@pytest.mark.parametrize("method", ["adjust", "certainty"])
def test_a_stratum_with_one_cluster(method):
    data = simulate_paired().query("h > 0 or psu == 1")[["x", "w", "h", "psu"]]
    design = bi.SurveyDesign(**{**vars(PAIRED), "single_cluster": method})
    table = bi.Model(None, data, survey=design).fit(seed=1).design_effects()
    expected = get_reference(method, "means")[["estimate", "se", "df"]]
    np.testing.assert_allclose(table[["estimate", "se", "degrees_of_freedom"]], expected, rtol=1e-6)


@pytest.fixture(scope="module")
def r_data_directory(tmp_path_factory):
    """The data sets of an installed survey package."""
    directory = tmp_path_factory.mktemp("survey")
    script = (
        'data(api, nhanes, package = "survey"); '
        'for (name in c("apistrat", "apiclus1", "apiclus2", "nhanes")) '
        'write.csv(get(name), paste0(name, ".csv"), row.names = FALSE)'
    )
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    if subprocess.run(["Rscript", "-e", script], cwd=directory, capture_output=True).returncode:
        pytest.skip("R's survey package is not installed")
    return directory


R_DESIGNS = {
    "apistrat": bi.SurveyDesign(weights="pw", strata="stype", fpc="fpc"),
    "apiclus2": bi.SurveyDesign(clusters=["dnum", "snum"], fpc=["fpc1", "fpc2"]),
    "apiclus1": bi.SurveyDesign(
        weights="pw", replicate_weights="jk*", replicate_type="JK1", combined_weights=False
    ),
    "nhanes": bi.SurveyDesign(weights="WTMEC2YR", strata="SDMVSTRA", clusters="SDMVPSU"),
}


@pytest.mark.parametrize("case", R_DESIGNS)
@pytest.mark.slow
def test_the_data_sets_of_r(case, r_data_directory):
    data = pd.read_csv(r_data_directory / f"{case}.csv")
    formula = "api00 ~ ell + meals + mobility"
    columns = ["api00", "ell"]
    if case == "nhanes":
        data = data.dropna()
        formula = "HI_CHOL ~ C(race) + agecat + RIAGENDR"
        columns = ["HI_CHOL", "agecat"]
    if case == "apiclus1":
        data = data.assign(**{f"jk{k}": (data["dnum"] != k) * 15 / 14 for k in set(data["dnum"])})
    fit = bi.Model(formula, data, survey=R_DESIGNS[case]).fit(seed=1, ess=200)
    assert_same_coefficients(fit, case)
    assert_same_means(fit, case, columns)
