"""The baseline methods give textbook answers."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from monte_carlo import Estimate, assert_agree
from scipy import stats
from studies import designs

import bayesimp as bi
from bayesimp.studies import baselines


@pytest.fixture
def data(rng):
    x = rng.normal(size=200)
    g = rng.choice(["a", "b", "c"], 200)
    linear = 0.5 * x + 0.5 * (g == "b")
    return pd.DataFrame(
        {
            "x": x,
            "g": g,
            "t": rng.uniform(1, 2, 200),
            "gaussian": linear + rng.normal(size=200),
            "bernoulli": np.where(linear + rng.logistic(size=200) > 0, "yes", "no"),
            "poisson": rng.poisson(np.exp(linear)),
        }
    )


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson"])
def test_regressions_match_statsmodels(data, family):
    result = baselines.full_data(f"{family} ~ x + g + offset(log(t))", family)(data, level=0.9)
    x = np.column_stack([np.ones(200), data["x"], data["g"] == "b", data["g"] == "c"])
    y = data[family] == "yes" if family == "bernoulli" else data[family]
    link = getattr(sm.families, "Binomial" if family == "bernoulli" else family.title())()
    model = sm.GLM(y.to_numpy(float), x, link, offset=np.log(data["t"].to_numpy()))
    fit = model.fit(use_t=family == "gaussian", tol=1e-13)
    expected = np.column_stack([fit.params, fit.bse, fit.conf_int(0.1)])
    np.testing.assert_allclose(result.iloc[:4, :4], expected, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_logistic_regression_gives_the_log_odds_ratio_and_woolfs_error(unit):
    counts = np.array([30, 10, 15, 25])
    data = pd.DataFrame(np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], counts, 0), columns=["x", "y"])
    slope = baselines.full_data(f"y ~ I({unit} * x)")(data).iloc[1]
    assert slope["mean"] * unit == pytest.approx(np.log(30 * 25 / (10 * 15)))
    assert slope["sd"] * unit == pytest.approx(np.sqrt((1 / counts).sum()), rel=1e-5)


def test_a_zero_count_with_a_negligible_mean_does_not_change_a_poisson_regression(data):
    method = baselines.full_data("poisson ~ x", "poisson")
    outlier = data.head(1).assign(x=-1000.0, poisson=0)
    np.testing.assert_allclose(method(pd.concat([data, outlier])), method(data), rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_perfect_poisson_fit_has_a_maximum(data):
    result = baselines.full_data("poisson ~ 0 + g", "poisson")(data.assign(poisson=3))
    np.testing.assert_allclose(result["mean"], np.log(3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
@pytest.mark.parametrize("row_count", [12, 40, 200])
def test_a_level_without_events_has_no_maximum(data, family, row_count):
    data = data.head(row_count).assign(is_exposed=np.arange(row_count) % 4 == 0)
    data["y"] = data["poisson"].clip(upper=1).where(~data["is_exposed"], 0)
    with pytest.raises(bi.DataError, match="no maximum"):
        baselines.full_data("y ~ x + is_exposed", family)(data)


@pytest.mark.parametrize(
    "formula", ["gaussian ~ g * log(t) + I(x**2) + ns(sigma, df=2)", "bernoulli ~ sigma"]
)
def test_rows_are_named_as_in_a_fit(data, rng, formula):
    data = bi.ampute(data.assign(sigma=rng.normal(size=200)), ["x", "g", "sigma"], seed=rng)
    result = baselines.mean_or_mode(formula)(data)
    assert list(result.index) == list(bi.Model(formula, data).plan.reported_names)


def test_rubins_rules():
    tables = [pd.DataFrame({"mean": [q, 5], "sd": 2.0, "df": 17}) for q in (1.0, 2.0, 3.0)]
    pooled = baselines.pool(tables)
    # Within 4 and between 1 give a total of 16/3, of which a quarter is due to nonresponse.
    df = 1 / (1 / 32 + 1 / (18 / 20 * 17 * 0.75))
    half_width = stats.t.ppf(0.975, df) * np.sqrt(16 / 3)
    np.testing.assert_allclose(
        pooled.iloc[0], [2, np.sqrt(16 / 3), 2 - half_width, 2 + half_width, df]
    )
    assert pooled.loc[1, "df"] == pytest.approx(18 / 20 * 17)
    large = baselines.pool([table.drop(columns="df") for table in tables])
    np.testing.assert_allclose(large["df"], [32, np.inf])
    assert large.loc[1, "upper"] == pytest.approx(5 + 2 * stats.norm.ppf(0.975))


def test_mean_mode_and_complete_cases():
    data = pd.DataFrame(
        {"x": [1, 2, 6, None, 3], "g": ["a", "b", None, "b", "b"], "d": [0, 1, 1, 1, None]}
    )
    means = baselines.mean_or_mode(None)(data)["mean"].to_dict()
    assert means == pytest.approx({"x": 3, "g[a]": 0.2, "g[b]": 0.8, "d": 0.8})
    assert baselines.complete_cases(None)(data).loc["x", "mean"] == 1.5
    assert baselines.complete_cases("x ~ 1")(data).loc["Intercept", "mean"] == pytest.approx(3)


IMPUTERS = {
    "hot deck": partial(baselines.hot_deck, m=3),
    "pmm": partial(baselines.pmm, m=3, iterations=2),
    "trees": partial(baselines.trees, m=3, iterations=2),
    "random forest": partial(baselines.random_forest, m=3, iterations=2, tree_count=3),
}


@pytest.mark.parametrize("name", IMPUTERS)
def test_imputers_fill_with_observed_values_and_run_no_names(data, rng, name):
    unsafe_name = "1 / 0 + raise_error()"
    data = bi.ampute(
        data.rename(columns={"x": unsafe_name}), [unsafe_name, "g", "poisson"], seed=rng
    )
    data.loc[0] = None
    before = data.copy()
    frames = []

    def analysis(frame):
        frames.append(frame)
        return baselines.full_data(f"gaussian ~ `{unsafe_name}`")(frame)

    method = IMPUTERS[name](analysis)
    first = method(data, seed=1)
    assert len(frames) == 3 and not frames[0].equals(frames[1])
    for column in data:
        assert frames[0][column].isin(data[column].dropna()).all()
    pd.testing.assert_frame_equal(frames[0].where(data.notna()), before)
    pd.testing.assert_frame_equal(data, before)
    assert first.equals(method(data, seed=1))


def generate_survey(seed, row_count=300):
    rng = np.random.default_rng(seed)
    old = rng.random(row_count) < 0.5
    smokes = rng.random(row_count) < np.where(old, 0.6, 0.2)
    return pd.DataFrame({"old": old, "smokes": np.where(smokes, "yes", "no")})


def assert_valid(study, methods):
    table = study.table.loc[methods]
    assert_agree(Estimate(table["bias"].to_numpy(), table["bias_se"].to_numpy()), 0)
    error = np.sqrt(0.95 * 0.05 / study.replications)
    assert_agree(Estimate(table["coverage"].to_numpy(), error), 0.95)
    ratio = table["variance_ratio"].to_numpy()
    assert_agree(Estimate(np.log(ratio), table["variance_ratio_se"].to_numpy() / ratio), 0)


@pytest.mark.slow
def test_proportions_under_mar_with_tied_donors():
    methods = {
        "cases": baselines.complete_cases(None),
        "hot deck": baselines.hot_deck(None, match="old", m=5),
        "pmm": baselines.pmm(None, m=5),
        "trees": baselines.trees(None, m=5),
    }
    ampute = partial(bi.ampute, patterns="smokes", share=0.4, mechanism="MAR")
    study = bi.evaluate(generate_survey, methods, {"smokes[yes]": 0.4}, ampute, 60, progress=False)
    assert_valid(study, ["hot deck", "pmm", "trees"])
    cases = study.table.loc["cases"].iloc[0]
    assert cases["bias"] < -10 * cases["bias_se"]


def test_a_slope_under_mar():
    methods = {
        "full": baselines.full_data("y ~ x"),
        "cases": baselines.complete_cases("y ~ x"),
        "pmm": baselines.pmm("y ~ x", m=5),
    }
    ampute = partial(designs.ampute_x, strength=1, share=0.3)
    study = designs.run_study(
        generate=partial(designs.generate, row_count=400),
        ampute=ampute,
        methods=methods,
        replications=60,
    )
    assert_valid(study, ["full", "pmm"])
    cases = study.table.loc["cases", "Intercept"]
    assert cases["bias"] < -10 * cases["bias_se"]


@pytest.mark.parametrize(
    ("name", "imputer_module", "module", "extra"),
    [
        ("pmm", "pmm_imputer", "statsmodels.imputation.mice", "studies"),
        ("trees", "tree_imputer", "sklearn.tree", "studies"),
        ("random_forest", "tree_imputer", "sklearn.tree", "studies"),
        ("regression", "regression_imputer", "sklearn.linear_model", "studies"),
        ("bart", "bart_imputer", "stochtree", "bart"),
        ("siims", "siims_imputer", "sklearn.linear_model", "bart"),
    ],
)
def test_absent_libraries_name_the_extra(monkeypatch, name, imputer_module, module, extra):
    monkeypatch.delitem(sys.modules, f"bayesimp.studies.{imputer_module}", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bi.Error, match=rf"pip install '.\[{extra}\]'"):
        getattr(baselines, name)("y ~ x")


@pytest.mark.parametrize(
    ("build_method", "message"),
    [
        (lambda: baselines.full_data("gaussian ~ x"), "before amputation"),
        (lambda: baselines.complete_cases("g ~ x"), "Pass a function"),
        (lambda: baselines.complete_cases("gaussian ~ x", "poisson"), "do not suit"),
        (lambda: baselines.complete_cases("gaussian ~ x", "cox"), "no baseline family"),
        (lambda: baselines.complete_cases("gaussian ~ x + (1 | g)"), "no groups"),
        (lambda: baselines.complete_cases("gaussian ~ x + I(2 * x)"), "told apart"),
        (lambda: baselines.complete_cases("late ~ t"), "no maximum"),
        (lambda: baselines.complete_cases("late ~ x + I(t > 1.8)"), "no maximum"),
        (lambda: baselines.complete_cases("gaussian ~ log(x)"), "log of a negative"),
        (lambda: baselines.complete_cases("gaussian ~ print(x)"), "print"),
        (lambda: baselines.complete_cases(["gaussian ~ x"]), "must be a formula"),
        (lambda: baselines.complete_cases(len), "columns mean and sd"),
        (lambda: baselines.hot_deck("gaussian ~ x", match="x"), "cannot be matched"),
        (lambda: baselines.pmm("gaussian ~ x", m=1), "m must be"),
        (lambda: baselines.random_forest("gaussian ~ x", tree_count=0), "tree_count must be"),
        (lambda: baselines.bart("gaussian ~ x", burn_in=-1), "burn_in must be"),
        (lambda: baselines.siims("gaussian ~ x", mse_weight=np.nan), "mse_weight must be"),
        (lambda: baselines.siims("gaussian ~ x", mse_weight="1"), "mse_weight must be"),
        (lambda: baselines.trees("gaussian ~ x", response_indicators="no"), "True or False"),
    ],
)
def test_bad_input(data, build_method, message):
    with pytest.raises(bi.Error, match=message):
        build_method()(bi.ampute(data.assign(late=data["t"] > 1.5), "x", seed=0))
