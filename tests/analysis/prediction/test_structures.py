"""New rows under group effects, repeated measures and survival outcomes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from analysis.cases import (
    DRAWS,
    assert_row,
    assert_sample,
    compute_mixture_moments,
    get_flat_draws,
    update_normal,
)
from examples import fit_quickly, get_summary_draws, get_table_means
from factors.repeated_measures import trials
from factors.survival import cohorts
from monte_carlo import Estimate, assert_agree, estimate_mean
from scipy import stats

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error")
PLAIN = "Surv(time, event) ~ x + g"


@cache
def schools():
    """`w` belongs to the school, and is missing in the first six."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(30), 6)
    w = rng.normal(size=30)[g]
    x = rng.normal(size=len(g))
    y = x + w + rng.normal(size=30)[g] + 0.5 * rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "w": np.where(g < 6, np.nan, w), "x": x, "y": y})
    return data, fit_quickly("y ~ x + w + (1 | g)", data, conditionals=["w ~ 1"], ess=1000)


def school(p, rows, x, w):
    """The mean and variance of another y in the school of `rows`, with w given or else unknown."""
    level = p["Intercept"] + p["w"] * w
    variance = p["sd(Intercept|g)"] ** 2
    if np.isnan(w):
        level = p["Intercept"] + p["w"] * p["w~Intercept"]
        variance = variance + (p["w"] * p["w~sigma"]) ** 2
    if len(rows):
        miss = rows.y.mean() - p["x"] * rows.x.mean() - level
        level, variance = update_normal(level, variance, miss, 1, p["sigma"] ** 2 / len(rows))
    return level + p["x"] * x, variance + p["sigma"] ** 2


def test_known_clusters_keep_their_effects_and_new_ones_draw_them():
    data, fit = schools()
    p = get_flat_draws(fit)
    w = data.w[data.g == 10].iloc[0]
    rows = {"g": [10.0, 2, 2.0, 99, np.nan], "x": 1, "w": [np.nan, np.nan, np.nan, 2, np.nan]}
    table = fit.predict(rows)
    # A known school's effect is only as well sampled as the fit.
    assert_row(table.loc[0], *compute_mixture_moments(*school(p, data[data.g == 10], 1, w)))
    assert_row(table.loc[1], *compute_mixture_moments(*school(p, data[data.g == 2], 1, np.nan)))
    assert_row(table.loc[3], *compute_mixture_moments(*school(p, data[:0], 1, 2)))
    assert_row(table.loc[4], *compute_mixture_moments(*school(p, data[:0], 1, np.nan)))
    pd.testing.assert_frame_equal(fit.predict({"g": "10", "x": 1}), fit.predict({"g": 10, "x": 1}))


def test_a_known_cluster_whose_missing_value_is_now_given_keeps_its_level():
    data, fit = schools()
    expected = compute_mixture_moments(*school(get_flat_draws(fit), data[data.g == 2], 1, 1.5))
    assert_row(fit.predict({"g": 2, "x": 1, "w": 1.5}).loc[0], *expected, draws=1000)


def test_a_loaded_fit_knows_its_clusters(tmp_path):
    _, fit = schools()
    rows = {"g": [2, 2, 10], "x": 1, "w": [1.5, np.nan, np.nan]}
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bi.load(tmp_path / "fit.nc").predict(rows), fit.predict(rows))


def test_outcomes_in_a_new_cluster_inform_its_missing_values():
    _, fit = schools()
    rows = pd.DataFrame({"g": "new", "x": [0.0] * 20 + [1], "y": [3.0] * 20 + [np.nan]})
    p = get_flat_draws(fit)
    frames = fit.impute(rows, 400)
    assert_sample(
        [f.y[20] for f in frames], *compute_mixture_moments(*school(p, rows[:20], 1, np.nan))
    )
    miss = 3 - p["Intercept"] - p["w"] * p["w~Intercept"]
    noise = p["sd(Intercept|g)"] ** 2 + p["sigma"] ** 2 / 20
    w = update_normal(p["w~Intercept"], p["w~sigma"] ** 2, miss, p["w"], noise)
    assert_sample([frame.w[0] for frame in frames], *compute_mixture_moments(*w))
    assert all(frame.w.nunique() == 1 for frame in frames)
    with pytest.raises(bi.DataError, match="other rows there disagree"):
        fit.impute({"g": "new", "w": [1, 2, np.nan]})


def test_a_mixed_model_on_few_clusters_matches_its_own_fit():
    data, fit = schools()
    actual = fit.analyse("y ~ x + w + (1 | g)", m=60)
    assert_agree(get_table_means(actual), get_table_means(fit.summary()))
    ratio = Estimate((actual.sd / fit.summary().sd).to_numpy(), actual.ess_tail.to_numpy() ** -0.5)
    assert_agree(ratio, np.ones(len(actual)))
    with pytest.warns(bi.Notice, match=r"Add \(1 \| g\)"):
        fit.analyse("y ~ x", m=12)
    np.testing.assert_allclose(fit.effects("x")["mean"], fit.summary().loc["x", "mean"], rtol=0.01)
    table = fit.statistic(lambda d: {"y": d.y.mean(), "schools": d.g.nunique()}, m=100)
    assert table.loc["schools", ["mean", "sd"]].tolist() == [30, 0]
    means = data.groupby("g").y.mean()
    assert_row(table.loc["y"], means.mean(), means.std(ddof=0) / np.sqrt(30), 2000)


def visit(p, name, arm, base):
    mean = p[f"visit[{name}]"] + p[f"visit[{name}]:base"] * base
    return mean + p[f"visit[{name}]:arm[T]"] * (arm == "T"), p[f"sigma[{name}]"]


def test_repeated_measures_follow_the_subjects_other_visits():
    fit = trials.fitted()
    data = trials.trial()
    p = get_flat_draws(fit)
    observed = data.pivot(index="id", columns="visit", values="y").notna()
    subject, *_ = observed.index[observed.v1 & (observed.sum(axis=1) == 1)]
    names = ("v1", "v4")
    first = data[data.id == subject].iloc[0]
    (before, sd_before), (after, sd) = (visit(p, name, first.arm, first.base) for name in names)
    cor = p["cor[v1,v4]"]
    means = after + cor * sd / sd_before * (first.y - before)
    variances = sd**2 * (1 - cor**2)
    rows = pd.DataFrame({"id": [subject, -1], "visit": "v4", "arm": first.arm, "base": first.base})
    table = fit.predict(rows)
    expected = fit.predict(rows, "expected")
    assert_row(table.loc[0], *compute_mixture_moments(means, variances))
    assert_row(expected.loc[0], *compute_mixture_moments(means))
    assert_row(table.loc[1], *compute_mixture_moments(after, sd**2))
    assert_row(expected.loc[1], *compute_mixture_moments(after))
    both = rows.assign(id=-1, visit=names[::-1], y=[np.nan, first.y])
    assert_sample(
        [f.y[0] for f in fit.impute(both, 300)], *compute_mixture_moments(means, variances)
    )
    with pytest.raises(bi.DataError, match="same visit again"):
        fit.predict(rows.assign(id=-1))
    with pytest.raises(bi.DataError, match="none of the fitted visits"):
        fit.predict(rows.drop(columns="visit"))


def weibull(p, time, x, b=1):
    scale = np.exp(p["Intercept"] + p["x"] * x + p["g[b]"] * b)
    return stats.weibull_min(p["shape"], scale=scale).sf(time)


def test_survival_at_given_times():
    fit = cohorts.fitted(PLAIN, "cox")
    row = {"x": 1, "g": "b"}
    times = [0.5, 1.5]
    table = fit.predict(row | {"time": 0.1, "event": 1}, times=times)
    curve = fit.survival(row, times)
    assert table.index.tolist() == [(0, 0.5), (0, 1.5)]
    for index in range(2):
        assert_row(table.iloc[index], curve["mean"][index], curve.sd[index])
    with pytest.raises(bi.ModelError, match="needs times"):
        fit.predict(row)


def test_survival_informs_and_integrates_over_a_missing_value():
    data = cohorts.cohort().assign(x=lambda d: d.x.mask(d.index % 10 == 0))
    fit = fit_quickly(PLAIN, data, family="weibull", conditionals=["x ~ 1"])
    p = get_flat_draws(fit)
    scores = np.linspace(-6, 6, 61)[:, None]
    x = p["x~Intercept"] + p["x~sigma"] * scores
    weights = stats.norm.pdf(scores)
    alive = weibull(p, 2, x) * weights / weights.sum()
    actual = fit.predict({"g": "b"}, times=2).iloc[0]
    assert_agree(Estimate(actual["mean"], actual["sd"] / DRAWS**0.5), alive.sum(axis=0).mean())
    mean, square = ((alive * x**k).sum(axis=0) / alive.sum(axis=0) for k in (1, 2))
    frames = fit.impute({"g": "b", "time": [2, np.nan], "event": [0, np.nan]}, 400)
    assert_sample(
        [frame.x[0] for frame in frames], *compute_mixture_moments(mean, square - mean**2)
    )
    assert_sample(
        [f.x[1] for f in frames], *compute_mixture_moments(p["x~Intercept"], p["x~sigma"] ** 2)
    )


def test_an_auxiliary_variable_informs_survival():
    """Against a fine grid over the event time, with the hazard that the marker is regressed on."""
    data = cohorts.cohort()
    data["marker"] = np.random.default_rng(1).normal(-data.true)
    fit = fit_quickly(PLAIN, data, family="weibull", conditionals="linear", auxiliary=["marker"])
    p = get_flat_draws(fit)
    edges = np.r_[np.linspace(0, 1, 101), np.linspace(1, data.time.max(), 101)[1:]]
    events = np.sort(data.time[data.event == 1])
    steps = np.r_[0, np.cumsum([1 / (data.time >= time).sum() for time in events])]
    hazard = steps[np.searchsorted(events, np.r_[(edges[1:] + edges[:-1]) / 2, np.inf])]
    happened = np.arange(len(edges)) < len(edges) - 1
    name = "marker~`{}(Surv(time, event))`"
    name = name if name.format("event") in p else name.replace("`", "")
    marker = p["marker~Intercept"] + p["marker~g[b]"] + np.outer(happened, p[name.format("event")])
    marker += np.outer(hazard, p[name.format("hazard")])
    weights = -np.diff(weibull(p, edges[:, None], 0), axis=0, append=0)
    weights *= stats.norm.pdf(-3, marker, p["marker~sigma"])
    expected = compute_mixture_moments(weights[100:].sum(axis=0) / weights.sum(axis=0))
    table = fit.predict({"x": 0, "g": "b", "marker": [-3, np.nan]}, times=1)
    assert_row(table.iloc[0], *expected, draws=400)
    assert_row(table.iloc[1], *compute_mixture_moments(weibull(p, 1, 0)))
    assert fit.impute({"g": ["a", "b"]}, 2)[0][["x", "marker"]].notna().all(axis=None)


def test_hazard_ratios_and_standardised_risks():
    fit = cohorts.fitted(PLAIN, "weibull")
    data = cohorts.cohort()
    assert fit.ratios().measure.tolist() == ["time ratio"] * 2
    hazards = np.exp(-get_summary_draws(fit, ["x", "g[b]"]) * get_summary_draws(fit, ["shape"]))
    np.testing.assert_allclose(fit.ratios("hazard")["mean"], hazards.mean(axis=(1, 2)))
    p = get_flat_draws(fit)
    x = data.x.to_numpy()[:, None]
    risks = (weibull(p, 1, x, 0) - weibull(p, 1, x, 1)).mean(axis=0)
    table = fit.effects("g", times=[1])
    assert table.index.tolist() == [("g[b]", 1)]
    assert_agree(get_table_means(table), estimate_mean(risks.reshape(1, 4, -1)))
    cox = cohorts.fitted(PLAIN, "cox")
    assert cox.ratios().measure.tolist() == ["hazard ratio"] * 2
    assert_agree(get_table_means(cox.analyse(PLAIN, m=40)), get_table_means(cox.summary()))
