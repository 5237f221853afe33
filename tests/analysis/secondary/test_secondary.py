"""Further models and statistics of the completed data."""

import warnings
from itertools import count

import numpy as np
import pandas as pd
import pytest
from analysis.cases import assert_row, fit_chain, fit_clinic, simulate_chain
from examples import fit_quickly, get_table_means, make_clinic_data, solve_least_squares
from monte_carlo import Estimate, assert_agree

import bayesimp as bi
from bayesimp.inference.complete_data import shared_expansion
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior
from bayesimp.inference.complete_data_sampler import CHAIN_COUNT
from bayesimp.numerics import newton

pytestmark = pytest.mark.filterwarnings("error")
Z = simulate_chain().z


def get_sd_estimate(table):
    return Estimate(table.sd.to_numpy(), (table.sd / np.sqrt(table.ess_tail)).to_numpy())


def assert_same_tables(first, second):
    assert first.index.equals(second.index)
    assert_agree(get_table_means(first), get_table_means(second), first.index)
    assert_agree(get_sd_estimate(first), get_sd_estimate(second), first.index)


@pytest.mark.slow
def test_the_fits_own_formula_gives_its_posterior():
    assert_same_tables(fit_chain().analyse("y ~ x + z"), fit_chain().summary())


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ z + w + a + g", "sick ~ z + w + a"])
def test_a_small_subgroup_gets_its_exact_posterior(formula):
    """A normal approximation would miss the SDs, and the odds ratios, by a fifth or more."""
    data = simulate_chain()
    subgroup_mask = data.index < (14 if formula.startswith("y") else 40)
    table = fit_chain().analyse(formula, where=subgroup_mask)
    assert_same_tables(table, fit_quickly(formula, data[subgroup_mask], ess=2000).summary())


@pytest.mark.slow
def test_a_subgroup_and_derived_columns_follow_the_imputed_cells():
    """Against least squares in each completed data set, mixed."""
    fit = fit_chain()
    derive = {"double": "2 * x", "high": lambda d: d["double"] > 3}
    with pytest.warns(bi.Notice):
        table = fit.analyse("y ~ high", where="x > 0", derive=derive, m=100)[:2]
    frames = [frame[frame.x > 0] for frame in fit.imputations(100)]
    means, sds = np.array([solve_least_squares(f.y, f.x > 1.5) for f in frames]).transpose(1, 0, 2)
    assert_agree(get_table_means(table), means.mean(axis=0))
    assert_agree(get_sd_estimate(table), np.sqrt(means.var(axis=0) + (sds**2).mean(axis=0)))
    with pytest.warns(bi.Notice):
        equivalent = fit.analyse(
            "y ~ high",
            where={"positive": True},
            derive=lambda d: d.assign(high=d.x > 1.5, positive=d.x > 0),
            m=100,
        )
    pd.testing.assert_frame_equal(equivalent[:2], table)


@pytest.mark.parametrize(
    ("formula", "options", "note"),
    [
        ("y ~ x", {}, None),
        ("x ~ y + z", {}, None),
        ("y ~ total", {"derive": {"total": "x + z"}}, None),
        ("a ~ w", {}, None),
        ("y ~ x + w", {}, "does not include w. It imputed x"),
        ("y ~ x + v", {"derive": {"v": lambda d: d.w > 0}}, "does not include w."),
        ("y ~ x", {"where": {"g": "u"}}, "does not include g."),
        ("y ~ x * z", {}, "relation of y to x:z."),
        ("y ~ x + I(x**2)", {}, "relation of y to I(x**2)."),
        ("y ~ x", {"where": "z > 0"}, "differ in this subgroup"),
        ("y ~ z + high", {"derive": {"high": "x > 1"}}, "assume that the joint model's form"),
        ("y ~ x + square", {"derive": {"square": "x^2"}}, "relation of y to square."),
        ("y ~ high * z", {"derive": {"high": "x > 1"}}, ["relation of y to high:z.", "form"]),
        ("y ~ x", {"where": "x > 0"}, "assume that the joint model's form"),
        ("y ~ x", {"where": simulate_chain().z > 0}, None),
        ("y ~ x", {"where": simulate_chain().x.notna()}, None),
    ],
)
def test_relations_that_the_joint_model_omits_are_named(formula, options, note):
    with warnings.catch_warnings(record=True, action="always") as caught:
        notes = fit_chain().analyse(formula, m=12, **options).attrs["notes"]
    assert [(warning.category, str(warning.message)) for warning in caught] == [
        (bi.Notice, n) for n in notes
    ]
    parts = [note] if isinstance(note, str) else note or []
    assert all(part in text for part, text in zip(parts, notes, strict=True))


def test_a_subgroup_with_its_interactions_in_the_joint_model_needs_no_note():
    fit = fit_chain("y ~ x * g", rows=300)
    table = fit.analyse("y ~ x", where={"g": "u"}, m=100)
    assert_same_tables(table[1:2], fit.summary()[1:2])
    with pytest.warns(bi.Notice, match="assume that the joint model's form"):
        fit.analyse("y ~ x", where=lambda d: (d.x > 0) & (d.g == "u"), m=12)


@pytest.mark.parametrize(
    "stale",
    [lambda d: d.x > 0, lambda d: (d.x > 0) & (d.g == "u"), lambda d: ~(d.x.abs() > 1).to_numpy()],
)
def test_a_mask_computed_before_imputation_is_refused(stale):
    fit = fit_chain()
    mask = stale(simulate_chain())
    for call in (
        lambda: fit.analyse("y ~ z", where=mask),
        lambda: fit.analyse("y ~ z", where=lambda d: mask),
        lambda: fit.analyse("y ~ k", derive={"k": lambda d: np.where(mask, "a", "b")}),
        lambda: fit.analyse("y ~ k", derive=lambda d: d.assign(k=mask)),
        lambda: fit.effects("z", where=mask),
    ):
        with pytest.raises(bi.ModelError, match=r"from 'x' before imputation.*lambda d"):
            call()


@pytest.mark.slow
def test_effects_follow_a_subgroup_of_imputed_cells():
    fit = fit_chain()
    table = fit.effects({"z": [0, 1]}, "mean", where="x > 0")
    b = fit.summary()["mean"]
    x = np.mean([d.x[d.x > 0].mean() for d in fit.imputations(200)])
    assert_agree(get_table_means(table), b["Intercept"] + b["x"] * x + b["z"] * np.arange(2))
    assert fit.effects("x", where=lambda d: d.z > 0).equals(
        fit.effects("x", where=simulate_chain().z > 0)
    )


@pytest.mark.slow
def test_a_logistic_mixed_model_gets_the_fits_posterior(monkeypatch):
    rng = np.random.default_rng(8)
    subject = np.repeat(np.arange(100), 4)
    x = rng.normal(size=400)
    y = rng.logistic(size=400) < x - 1 + 1.5 * rng.normal(size=100)[subject]
    y = np.where(rng.random(400) < 0.2, np.nan, y)
    fit = fit_quickly("y ~ x + (1 | id)", pd.DataFrame({"id": subject, "x": x, "y": y}))
    assert_same_tables(fit.analyse("y ~ x + (1 | id)", m=40), fit.summary())
    fractions = fit.missing_information()
    monkeypatch.setattr(shared_expansion, "MEAN_ERROR_TOLERANCE", 0.004)
    monkeypatch.setattr(shared_expansion, "CENTROID_ERROR_TOLERANCE", 1e-4)
    np.testing.assert_allclose(fractions, fit.missing_information(), atol=0.02)


def test_chains_that_do_not_move_are_refused(monkeypatch):
    """Every proposal is lower than the one before."""
    decreasing_logp = (np.random.default_rng(k).normal(size=CHAIN_COUNT) - 1e3 * k for k in count())
    monkeypatch.setattr(newton, "backtrack_step", lambda objective, point, increment: increment)
    monkeypatch.setattr(
        CompleteDataPosterior, "logp", lambda self, unconstrained: next(decreasing_logp)
    )
    with pytest.raises(bi.SamplingError, match=r"only 0\.0% of their steps"):
        fit_chain().analyse("y ~ x", m=12)


def test_a_shifted_fit_analyses_its_shifted_data():
    shifted = fit_chain().sensitivity({"x": 1})
    assert_agree(
        get_table_means(shifted.analyse("y ~ x + z", m=60)), get_table_means(shifted.summary()[:4])
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("creat ~ weight", {}, "'weight' is still missing.*Add weight to auxiliary"),
        ("creat ~ k", {"derive": {"k": lambda d: pd.cut(d.age, [0, 1, 9])}}, "every value"),
        ("age ~ k", {"derive": {"k": lambda d: pd.qcut(d.creat, 3)}}, "fixed labels"),
        ("age ~ k", {"derive": {"k": lambda d: d.height}}, r"derive\['k'\] failed.*height"),
        ("age ~ k", {"derive": {"k": make_clinic_data(300).creat}}, "computed anew"),
        ("age ~ k", {"derive": {"k": "__import__('os')"}}, "no function"),
        ("age ~ creat", {"derive": lambda d: d[:9]}, "same rows"),
        ("age ~ creat", {"where": "creat > 99"}, "picks no row"),
        ("age ~ creat", {"where": "creat + 1"}, "True or False"),
        ("age ~ missing(creat)", {}, "no missing values"),
        ("creat ~ age", {"family": "poisson"}, "whole numbers"),
        (["creat ~ age"], {}, "one formula"),
    ],
)
def test_bad_analyses_are_refused(formula, options, message):
    with pytest.raises(bi.Error, match=message):
        fit_clinic("log(creat) ~ age").analyse(formula, m=12, **options)


def test_statistics_include_sampling_uncertainty():
    fit = fit_chain()
    data = simulate_chain()
    table = fit.statistic(lambda d: {"x": d.x.mean(), "z": d.z.mean(), "r": d.z.corr(d.y)})
    assert_same_tables(table[:1].set_axis(["mean"]), fit.marginal("x"))
    assert_row(table.loc["z"], data.z.mean(), data.z.std() / np.sqrt(len(data)), 2000)
    z, y = ((data[name] - data[name].mean()) / data[name].std(ddof=0) for name in "zy")
    r = (z * y).mean()
    influence = z * y - r * (z**2 + y**2) / 2
    assert_row(table.loc["r"], r, influence.std() / np.sqrt(len(data)), 2000)


def test_resampled_rows_keep_their_index():
    with pytest.warns(bi.Notice, match="reads the index"):
        table = fit_chain().statistic(lambda d: d.z[(Z > 0).loc[d.index].to_numpy()].mean(), m=12)
    z = Z[Z > 0]
    assert_row(table.loc["statistic"], z.mean(), z.std() / np.sqrt(len(z)), 2000)


def test_statistics_keep_their_labels():
    fit = fit_chain("y ~ x * g", rows=300)
    table = fit.statistic(lambda d: d[["x", "y"]].corr(), m=12)
    assert table.index.tolist() == [("x", "x"), ("x", "y"), ("y", "x"), ("y", "y")]
    with pytest.warns(bi.Notice, match="does not include w"):
        assert fit.statistic(lambda d: (d.x * d.w).sum(), m=12).index.tolist() == ["statistic"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("median", "Give a function"),
        (lambda d: "text", "must return a number"),
        (lambda d: d.height.mean(), "failed.*height"),
        (lambda d: d.z.max() if d.z.max() > 3.5 else np.nan, "no finite value"),
        (lambda d: np.average(d.z, weights=np.exp(np.tanh(Z))), "order of the rows"),
        (lambda d: d.z.nunique(), "gives 1000 .* about 63"),
    ],
)
def test_bad_statistics_are_refused(function, message):
    with pytest.raises(bi.ModelError, match=message):
        fit_chain().statistic(function, m=12)
