"""What a grouped fit gives back: completed frames, marginals and deltas."""

import numpy as np
import pandas as pd
import pytest
from examples import assert_same_draws, fit_quickly, get_summary_draws, get_table_means
from monte_carlo import LIMIT, Estimate, assert_agree
from scipy.special import expit

import bayesimp as bi

FORMULA = "y ~ x + w + kind + (1 | g)"
# A refit's SD comes from the model and a shifted fit's from a sandwich, so they only roughly agree.
SD_RATIO = (0.8, 1.25)


def simulate_data():
    """80 clusters of 1 to 9 rows, incomplete at both levels. `w` is also blank on some rows."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(80), 1 + np.arange(80) % 9)
    w = rng.normal(size=80)[g]
    kind = rng.integers(3, size=80)[g]
    x = rng.normal(size=len(g))
    eta = 0.5 * x + 0.8 * w + 0.5 * kind + rng.normal(size=80)[g] - 0.5
    data = pd.DataFrame(
        {
            "g": g,
            "w": w,
            "kind": pd.Categorical.from_codes(kind, list("abc")),
            "x": x,
            "y": rng.normal(eta, 1),
            "passed": (rng.random(len(g)) < expit(eta)).astype(float),
        }
    )
    for name, rate in {"w": 0.1, "x": 0.1, "y": 0.25, "passed": 0.25}.items():
        data[name] = data[name].mask(rng.random(len(g)) < rate)
    return data.assign(w=data["w"].mask(g % 5 == 0), kind=data["kind"].mask(g % 7 == 0))


@pytest.fixture(scope="module")
def data():
    return simulate_data()


@pytest.fixture(scope="module")
def fit(data):
    return fit_quickly(FORMULA, data)


@pytest.fixture(scope="module")
def shuffled(data):
    return data.assign(g=[f"clinic {k}" for k in data["g"]]).sample(frac=1, random_state=1)


@pytest.fixture(scope="module")
def shuffled_fit(shuffled):
    return fit_quickly(FORMULA, shuffled)


def test_text_ids_and_shuffled_rows_give_the_same_posterior(fit, shuffled_fit):
    assert_same_draws(get_summary_draws(fit), get_summary_draws(shuffled_fit))


@pytest.mark.parametrize("deltas", [None, {"w": bi.Delta(1.0), "kind": bi.Delta({"c": 1.0})}])
def test_completed_frames_are_constant_within_clusters(shuffled, shuffled_fit, deltas):
    frames = (shuffled_fit.sensitivity(deltas) if deltas else shuffled_fit).imputations(5)
    filled = shuffled.groupby("g")["w"].transform("first")
    for frame in frames:
        assert frame[["w", "kind", "x", "y"]].notna().all(axis=None)
        assert (frame.groupby("g")[["w", "kind"]].nunique() == 1).all(axis=None)
        pd.testing.assert_frame_equal(frame.mask(shuffled.isna()), shuffled)
        pd.testing.assert_series_equal(frame["w"].where(filled.notna()), filled)
    assert (frames[0]["w"] != frames[1]["w"])[filled.isna()].all()


@pytest.mark.parametrize("name", ["y", "w"])
def test_marginal_resamples_clusters_and_counts_a_shared_value_once(rng, name):
    data = simulate_data().dropna()
    actual = fit_quickly("y ~ w + (1 | g)", data, ess=2000).marginal(name)
    rows = data.drop_duplicates("g") if name == "w" else data
    clusters = rows.groupby("g")[name].agg(["sum", "count"])
    weights = rng.dirichlet(np.ones(len(clusters)), 50_000)
    means = weights @ clusters["sum"] / (weights @ clusters["count"])
    assert_agree(get_table_means(actual), Estimate(means.mean(), means.std() / np.sqrt(len(means))))
    error = means.std() * np.sqrt(0.5 / actual["ess_bulk"].to_numpy() + 0.5 / len(means))
    assert_agree(Estimate(actual["sd"].to_numpy(), error), means.std())


def test_a_zero_delta_returns_the_fit(fit):
    rows = fit.summary()
    shifted = fit.sensitivity({"y": bi.Delta(0.0)}).summary()
    pd.testing.assert_frame_equal(shifted.loc[rows.index], rows, rtol=1e-6)


def test_a_delta_moves_a_whole_cluster_but_no_filled_value(data, fit):
    unknown = data.groupby("g")["w"].transform("count") == 0
    after = fit.sensitivity({"w": bi.Delta(2.0)}).imputations(3)
    for old, new in zip(fit.imputations(3), after, strict=True):
        np.testing.assert_allclose(new["w"] - old["w"], 2.0 * unknown, atol=1e-9)


def test_a_cluster_s_effect_absorbs_part_of_a_delta_on_its_missing_value(rng):
    """With one outcome observed, the other moves by the residual's proportion of the variance."""
    g = np.repeat(np.arange(400), 2)
    w = rng.normal(size=400)
    data = pd.DataFrame({"g": g, "w": w[g], "y": rng.normal(rng.normal(w, 0.8)[g], 1)})
    hidden = (g < 20) & (data.index % 2 == 1)
    data = data.assign(w=data["w"].mask(g < 20), y=data["y"].mask(hidden))
    fit = fit_quickly("y ~ w + (1 | g)", data)
    pairs = zip(fit.imputations(), fit.sensitivity({"w": bi.Delta(1.0)}).imputations(), strict=True)
    moves = np.array([(new["y"] - old["y"])[hidden].mean() for old, new in pairs])
    slope, sigma, sd = get_summary_draws(fit, ["w", "sigma", "sd(Intercept|g)"])
    expected = slope * sigma**2 / (sigma**2 + sd**2)
    assert abs(moves.mean() - expected.mean()) < 2 * expected.std()


@pytest.mark.parametrize(
    ("outcome", "name", "delta"), [("y", "y", 2.0), ("y", "w", 3.0), ("passed", "passed", 3.0)]
)
@pytest.mark.slow
def test_a_delta_agrees_with_refits_to_the_shifted_data(data, outcome, name, delta):
    formula = f"{outcome} ~ x + w + (1 | g)"
    fit = fit_quickly(formula, data, ess=1000)
    shifted = fit.sensitivity({name: bi.Delta(delta)})
    before = fit.summary()
    actual = shifted.summary().loc[before.index]
    refits = [fit_quickly(formula, frame, ess=200).summary() for frame in shifted.imputations(16)]
    means, sds = (np.array([refit[part] for refit in refits]) for part in ("mean", "sd"))
    pooled = Estimate(means.mean(axis=0), means.std(axis=0, ddof=1) / np.sqrt(len(refits)))
    assert_agree(get_table_means(actual), pooled, before.index)
    ratio = actual["sd"] / np.sqrt((sds**2).mean(axis=0) + means.var(axis=0, ddof=1))
    assert ratio.between(*SD_RATIO).all(), ratio
    moved = (before["mean"] - pooled.value).abs() / pooled.error
    assert moved.max() > 2 * LIMIT, "the delta is too small to test anything"


@pytest.mark.slow
def test_other_grouped_formulas_give_finite_estimates(data):
    more = data.assign(top=data["g"] // 4, rater=np.arange(len(data)) % 12, size=np.exp(data["y"]))
    more["grade"] = pd.cut(data["y"], [-np.inf, -1, 1, np.inf], labels=list("abc"))
    for formula, family in [
        ("y ~ w * x + (x | g)", None),
        ("size ~ w + (x || g) + (1 | rater)", "lognormal"),
        ("passed ~ kind + (1 | top/g)", None),
        ("grade ~ w + (0 + x | g)", None),
        ("grade ~ w + (1 | g)", "categorical"),
    ]:
        with pytest.warns(bi.ConvergenceWarning):
            short = bi.Model(formula, more, family).fit(1, draws=10, tune=20, progress=False)
        assert np.isfinite(short.summary()["mean"]).all()
