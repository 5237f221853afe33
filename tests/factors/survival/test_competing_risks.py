"""A categorical status: cause-specific hazards, cumulative incidence and missing causes."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from factors.survival.cohorts import split_follow_up
from monte_carlo import Estimate, assert_agree, assert_recovers, estimate_mean, get_parameter_draws
from scipy import integrate, stats

import bayesimp as bi
from bayesimp.analysis.column_roles import is_net_survival
from bayesimp.cli import main
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView

LEVELS = ["censored", "relapse", "death"]
FORMULA = "Surv(time, cause, missing='event') ~ x"
# By cause, the Weibull shape, the rate and the log hazard ratio of x.
HAZARDS = {"relapse": (0.8, 0.2, 0.7), "death": (2.0, 0.05, -0.5)}
TIMES = [0.5, 2.0, 4.0]


def simulate_causes(row_count=300, unknown_fraction=0.0):
    """The cause of a late event is missing twice as often as that of an early one."""
    rng = np.random.RandomState(1)
    x = rng.normal(size=row_count)
    times = [rng.uniform(1, 8, row_count)]
    times += [
        (rng.exponential(size=row_count) / (rate * np.exp(slope * x))) ** (1 / shape)
        for shape, rate, slope in HAZARDS.values()
    ]
    time = np.min(times, axis=0)
    codes = np.argmin(times, axis=0)
    is_unknown = (codes > 0) & (rng.random(row_count) < unknown_fraction * (1 + (time > 2)))
    cause = pd.Categorical.from_codes(np.where(is_unknown, -1, codes), LEVELS)
    arm = rng.choice(["a", "b"], row_count)
    site = np.arange(row_count) % 15
    return pd.DataFrame({"time": time, "cause": cause, "x": x, "arm": arm, "site": site})


@cache
def fit_weibull():
    data = simulate_causes(unknown_fraction=0.2)
    return fit_quickly(FORMULA, data, ess=200, family="weibull")


@cache
def fit_weibull_episodes():
    """The data of `fit_weibull` as episodes, with a numeric status."""
    data = simulate_causes(unknown_fraction=0.2)
    data["cause"] = data.cause.cat.codes.where(data.cause.notna())
    episodes = split_follow_up(data, [1.0], status="cause")
    formula = FORMULA.replace("time", "start, stop")
    return fit_quickly(formula, episodes, ess=100, family="weibull", id="id")


def build_distributions(draws, x):
    """Each cause's latent time, with the draws on the leading axes and `x` on the last."""
    return {
        cause: stats.weibull_min(
            draws[f"{cause}~shape"][..., None],
            scale=np.exp(
                draws[f"{cause}~Intercept"][..., None] + draws[f"{cause}~x"][..., None] * x
            ),
        )
        for cause in HAZARDS
    }


def integrate_incidence(distributions, cause, time):
    (other,) = (each for name, each in distributions.items() if name != cause)

    def compute_density(root):  # in the square root of time, which has no pole at 0
        return 2 * root * distributions[cause].pdf(root**2) * other.sf(root**2)

    return integrate.quad_vec(compute_density, 0, np.sqrt(time), epsabs=1e-6)[0]


def get_cause_labels(status, formula="Surv(time, cause) ~ x"):
    data = simulate_causes(100)
    data["cause"] = pd.Series(status).take(data.cause.cat.codes).array
    return [each.response.label for each in bi.Model(formula, data, family="weibull").plan.causes]


@pytest.mark.parametrize(
    ("status", "arguments", "expected"),
    [
        (pd.Categorical(LEVELS, [*LEVELS, "unused"]), "cause", ["relapse", "death"]),
        (["alive", "relapse", "death"], "cause", ["death", "relapse"]),
        (["none", "relapse", "death"], "event=cause, censored='none'", ["death", "relapse"]),
        ([0, 1, 2], "cause", ["1", "2"]),
        ([0, 3, 7], "C(cause)", ["3", "7"]),
        ([0, 3, 7], "cause, type='mstate'", ["3", "7"]),
        ([3, 1, 2], "cause, censored=3", ["1", "2"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_levels_of_the_status(status, arguments, expected):
    assert get_cause_labels(status, f"Surv(time, {arguments}) ~ x") == expected


@pytest.mark.parametrize(
    ("status", "arguments", "message"),
    [
        (["none", "relapse", "death"], "cause", "censored='none'"),
        (pd.Categorical(["none", "relapse", "death"]), "cause", "censored='none'"),
        (pd.Categorical(["stroke", "relapse", "death"]), "cause", "that is 'death'"),
        (["c", "b", "a"], "cause", "Name the level that means censoring"),
        (["alive", "lost", "death"], "cause", "both 'alive' and 'lost'"),
        ([1, 2, 3], "cause", "For competing risks, add censored="),
        ([0, 1, 99], "cause", "must be 0 or 1"),
        ([0, 1, 2], "cause, censored=5", "censored='5' is no level"),
        ([0, 1, 2], "cause, missing='any'", "missing can only be 'event'"),
        ([0, 1, 2], "cause > 0, censored=0", "the name of a column"),
    ],
)
def test_ambiguous_statuses_are_refused(status, arguments, message):
    with pytest.raises(bi.Error, match=re.escape(message)):
        get_cause_labels(status, f"Surv(time, {arguments}) ~ x")


def test_assumptions_about_the_status_are_announced():
    with pytest.warns(bi.Notice, match="'c', the first level"):
        get_cause_labels(pd.Categorical(["c", "b", "a"], ["c", "b", "a"]))
    with pytest.warns(bi.Notice, match="an event of unknown cause"):
        bi.Model("Surv(time, cause) ~ x", simulate_causes(100, 0.2), family="weibull")


def test_a_missing_status_that_is_evidently_no_event_is_refused():
    data = simulate_causes(100)
    episodes = split_follow_up(data, [1], status="cause", filler=np.nan)
    with pytest.raises(bi.DataError, match="follow-up continues"):
        bi.Model("Surv(start, stop, cause) ~ x", episodes, id="id")
    data = data.assign(time=data.time.clip(upper=3), cause=data.cause.mask(data.time > 3))
    with pytest.raises(bi.DataError, match="the end of the study"):
        bi.Model("Surv(time, cause) ~ x", data)


@pytest.mark.parametrize(
    ("status", "condition", "is_net"),
    [
        (["relapse", "death"], "== 'relapse'", True),
        (["relapse", "alive"], "== 'relapse'", False),
        ([1, 2], "== 1", True),
        ([1, 2], "== 2", False),
    ],
)
def test_one_other_status_can_be_a_competing_event(status, condition, is_net):
    data = simulate_causes(60).assign(cause=status * 30)
    model = bi.Model(f"Surv(time, cause {condition}) ~ x", data, family="weibull")
    assert is_net_survival(JointModel(model.plan, model._table)) == is_net


def test_results_match_coxph_and_survfit():
    reference = pd.read_csv(Path(__file__).with_name("competing_risks.csv"))
    incidence = reference.dropna(subset="time")
    coefficients = reference.drop(incidence.index)
    fit = fit_quickly("Surv(time, status) ~ age + log(bili)", bi.datasets.pbc())
    summary = fit.summary().loc[coefficients.cause + "~" + coefficients.term]
    crude_fit = fit_quickly("Surv(time, status) ~ 1", bi.datasets.pbc())
    curves = crude_fit.cumulative_incidence(
        {}, incidence.time.unique(), cause=incidence.cause.unique()
    )
    # A smooth baseline differs from a step function by a part of its standard error.
    for actual, expected, limit in ((summary, coefficients, 0.3), (curves, incidence, 0.75)):
        differences = (actual["mean"].to_numpy() - expected.estimate) / expected.error
        assert differences.abs().max() < limit
    np.testing.assert_allclose(summary["sd"], coefficients.error, rtol=0.15)


def test_incidence_equals_the_integral_of_the_hazards():
    fit = fit_weibull()
    x = np.array([-1.0, 2.0])
    distributions = build_distributions(get_parameter_draws(fit), x)
    expected = np.array(
        [
            [integrate_incidence(distributions, c, t).mean(axis=(0, 1)) for t in TIMES]
            for c in HAZARDS
        ]
    )
    expected = np.moveaxis(expected, -1, 0)
    curves = fit.cumulative_incidence({"x": x}, TIMES)
    assert list(curves.columns) == ["row", "cause", "time", "mean", "sd", "lower", "upper"]
    np.testing.assert_allclose(curves["mean"], expected.ravel(), atol=2e-5)
    survival = fit.survival({"x": x}, TIMES)["mean"]
    np.testing.assert_allclose(survival, 1 - expected.sum(axis=1).ravel(), atol=2e-5)
    risks = fit.effects({"x": list(x)}, kind="mean", times=TIMES)
    assert risks.index.names == ["term", "cause", "risk by"]
    np.testing.assert_allclose(risks["mean"], expected.ravel(), atol=1e-3)
    rows = pd.DataFrame({"x": x})
    predicted = fit.predict(rows, outcome="death", times=TIMES)
    assert predicted.columns.name == "cumulative incidence of death"
    np.testing.assert_allclose(predicted["mean"], expected[:, 1].ravel(), atol=2e-3)
    np.testing.assert_allclose(fit.predict(rows, times=TIMES)["mean"], survival, atol=2e-3)


def test_a_missing_cause_follows_the_hazards_at_its_time():
    fit = fit_weibull()
    data = simulate_causes(unknown_fraction=0.2)
    unknown = data[data.cause.isna()]
    distributions = build_distributions(get_parameter_draws(fit), unknown.x.to_numpy())
    time = unknown.time.to_numpy()
    relapse, death = (each.pdf(time) / each.sf(time) for each in distributions.values())
    expected = (death / (relapse + death)).reshape(-1, len(unknown))
    cells = fit.imputed_cells("cause")
    assert list(cells.columns) == list(HAZARDS)
    error = np.sqrt((expected * (1 - expected)).mean(axis=0) / len(expected))
    assert_agree(cells["death"].to_numpy(), Estimate(expected.mean(axis=0), error))
    (completed,) = fit.imputations(1)
    assert completed.cause.notna().all()
    assert completed.cause.drop(unknown.index).equals(data.cause.dropna())


@pytest.mark.parametrize("get_fit", [fit_weibull, fit_weibull_episodes])
def test_the_likelihood_of_an_unknown_cause_is_that_of_any_event(get_fit):
    fit = get_fit()
    data = simulate_causes(unknown_fraction=0.2)
    draws = get_parameter_draws(fit)
    for code, cause in enumerate(HAZARDS, start=1):
        draws = {name.replace(f"{code}~", f"{cause}~"): draws[name] for name in draws}
    distributions = build_distributions(draws, data.x.to_numpy())
    time = data.time.to_numpy()
    total_hazard = sum(
        each.pdf(time) / each.sf(time) * ((data.cause == cause) | data.cause.isna()).to_numpy()
        for cause, each in distributions.items()
    )
    expected = np.log(total_hazard + (data.cause == "censored").to_numpy())
    expected += sum(each.logsf(time) for each in distributions.values())
    (actual,) = fit.idata["log_likelihood"].data_vars.values()
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_a_description_counts_each_subjects_imputed_cause_once():
    data = simulate_causes(unknown_fraction=0.2)
    numbers = fit_weibull_episodes().describe(columns="cause", m=2, formatted=False)
    assert numbers["count"].sum() == len(data)
    assert numbers["count"].iloc[0] == (data.cause == "censored").sum()
    assert numbers["missing"].iloc[0] == data.cause.isna().sum()


def test_numeric_causes_have_probabilities():
    cells = fit_weibull_episodes().imputed_cells("cause")
    assert list(cells.columns) == [1, 2]
    np.testing.assert_allclose(cells[1] + cells[2], 1)


def test_an_analysis_of_baseline_columns_counts_each_subject_once():
    x = simulate_causes(unknown_fraction=0.2).x
    intercept = fit_weibull_episodes().analyse("x ~ 1", m=20).loc["Intercept"]
    assert_agree(Estimate(intercept["mean"], x.sem() / np.sqrt(intercept["ess_bulk"])), x.mean())
    assert intercept["sd"] == pytest.approx(x.sem(), rel=0.12)


def test_spline_baselines_share_a_time_scale_if_a_cause_is_missing():
    model = bi.Model(FORMULA, simulate_causes(unknown_fraction=0.2))
    rows = RowView(model._table.values, np.flatnonzero(np.isnan(model._table.values["cause"])))
    relapse, death = (
        [rows.evaluate_term(expr) for expr, _ in each.further_predictors["event_baseline"]]
        for each in model.plan.causes
    )
    np.testing.assert_array_equal(relapse, death)


@pytest.mark.parametrize(
    ("index", "row_labels"), [(["low", "high"], ["low", "high"]), ([0, 1], ["row 0", "row 1"])]
)
def test_the_plot_has_a_curve_for_each_row_and_cause(index, row_labels):
    ax = fit_weibull().plot_cumulative_incidence(pd.DataFrame({"x": [0, 1]}, index), TIMES)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == [f"{cause}, {row}" for row in row_labels for cause in HAZARDS]
    expected = fit_weibull().cumulative_incidence({"x": 1}, TIMES, cause="death")["mean"]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), expected)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("cumulative_incidence", ({"x": 0}, 1, 0.95, "dead"), "Did you mean 'death'"),
        ("effects", ("cause",), "no predictor 'cause'"),
        ("analyse", ("Surv(time, cause) ~ x",), "one hazard at a time"),
    ],
)
def test_methods_refuse_what_they_cannot_compute(method, arguments, message):
    with pytest.raises(bi.ModelError, match=message):
        getattr(fit_weibull(), method)(*arguments)


def test_a_period_without_events_names_the_cause():
    with pytest.raises(bi.DataError, match=re.escape("no event of death lies in (0, 0.02]")):
        bi.Model("Surv(time, cause) ~ tve(x, breaks=[0.02])", simulate_causes())


def test_the_status_is_predicted_one_cause_at_a_time():
    with pytest.raises(bi.ModelError, match="name one cause"):
        fit_weibull().predict({"x": 0}, outcome="cause")


@pytest.mark.slow
def test_cox_recovers_the_truth_with_missing_causes_and_covariates():
    data = simulate_causes(1000, unknown_fraction=0.25)
    is_missing = np.random.RandomState(2).random(1000) < np.where(data.time < 1, 0.5, 0.1)
    fit = fit_quickly(FORMULA, data.assign(x=data.x.mask(is_missing)), ess=200)
    assert_recovers(fit, {f"{cause}~x": each[2] for cause, each in HAZARDS.items()}, max_sd=0.12)
    distributions = {
        cause: stats.weibull_min(shape, scale=rate ** (-1 / shape))
        for cause, (shape, rate, _) in HAZARDS.items()
    }
    expected = [integrate_incidence(distributions, c, t) for c in HAZARDS for t in TIMES]
    curves = fit.cumulative_incidence({"x": 0}, TIMES)
    assert curves["sd"].max() < 0.03
    assert_agree(Estimate(curves["mean"].to_numpy(), curves["sd"].to_numpy()), np.array(expected))


@pytest.mark.slow
def test_tied_times_give_the_observed_proportions():
    """With no censoring before the end, the Aalen-Johansen estimate is a proportion."""
    data = simulate_causes(3000).query("cause != 'censored'")
    data = data.assign(
        time=np.ceil(data.time).clip(upper=4), cause=data.cause.mask(data.time > 4, "censored")
    )
    curves = fit_quickly("Surv(time, cause) ~ 1", data, ess=200).cumulative_incidence({}, [1, 2, 4])
    expected = [((data.cause == c) & (data.time <= t)).mean() for c in HAZARDS for t in (1, 2, 4)]
    assert (abs(curves["mean"] - expected) < 0.75 * curves["sd"]).all()


@pytest.mark.slow
def test_each_cause_has_its_own_strata_and_frailties():
    data = simulate_causes(200).assign(entry=0.2).query("time > entry")
    terms = "x + strata(arm) + (1 | site)"
    fit = fit_quickly(f"Surv(entry, time, cause) ~ {terms}", data, ess=100, family="weibull")
    single = fit_quickly(
        f"Surv(entry, time, cause == 'death') ~ {terms}", data, ess=100, family="weibull"
    )
    draws = get_parameter_draws(fit)
    for name, expected in get_parameter_draws(single).items():
        assert_agree(estimate_mean(draws[f"death~{name}"]), estimate_mean(expected))
    with pytest.raises(bi.ModelError, match=re.escape("Fit Surv(time, cause)")):
        single.cumulative_incidence({"x": 0, "arm": "a"})
    # With x fixed and the frailties integrated out, rows differ only by stratum.
    is_first_in_stratum = ~data["arm"].duplicated()
    risks = fit.effects({"x": [0]}, kind="mean", times=[0.1, 100], where=is_first_in_stratum)
    risks = risks["mean"]
    np.testing.assert_allclose(risks.groupby("risk by").sum(), [0, 1], atol=1e-3)


@pytest.mark.slow
def test_a_large_delta_assigns_every_unknown_event_to_one_cause():
    shifted = fit_weibull().sensitivity({"cause": 30})
    data = simulate_causes(unknown_fraction=0.2).fillna({"cause": "death"})
    assert shifted.imputations(1)[0].cause.equals(data.cause)
    expected = fit_quickly(FORMULA, data, ess=200, family="weibull").summary()
    differences = (shifted.summary()["mean"][expected.index] - expected["mean"]) / expected["sd"]
    assert differences.abs().max() < 0.4


@pytest.mark.slow
def test_a_saved_fit_gives_curves_and_a_report(tmp_path):
    fit = fit_weibull()
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    expected = fit.cumulative_incidence({"x": 0}, TIMES)
    pd.testing.assert_frame_equal(loaded.cumulative_incidence({"x": 0}, TIMES), expected)
    loaded.report(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "the cause-specific hazards of relapse and death, as competing risks" in text
    assert "as an event of unknown cause" in text


@pytest.mark.slow
def test_a_model_file_prints_the_incidence(tmp_path, capsys):
    simulate_causes(100, 0.2).to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "model.toml").write_text(
        f'data = "data.csv"\nformula = "{FORMULA}"\nfamily = "weibull"\n'
        "[fit]\nseed = 1\ness = 100\n"
        "[curves]\nrows = [{x = 0}]\ntimes = [2]\n"
    )
    assert main(["fit", str(tmp_path / "model.toml"), "--json", "--quiet"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [row["cause"] for row in results["cumulative_incidence"]] == ["death", "relapse"]
    total = sum(row["mean"] for row in (*results["curves"], *results["cumulative_incidence"]))
    assert total == pytest.approx(1)
