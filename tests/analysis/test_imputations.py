"""What completed frames keep, and where their cells come from."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly, make_clinic_data
from hypothesis import given
from hypothesis import strategies as st
from monte_carlo import Estimate, assert_agree

import bayesimp as bi
from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.inference import chain_trace

FULL = make_clinic_data(80, missing=0)
MISSING_MASK = np.arange(80) % 5 == 2
MODELLED = ["score", "weight", "creat", "smoker", "site", "dose", "visits", "proxy"]


def build_irregular_frame():
    data = make_clinic_data(120).assign(
        site=lambda d: pd.Categorical(d.site, ["west", "east", "north"]),
        proxy=lambda d: d.proxy.mask(d.age > 1),
        note=["see chart", None, "?"] * 40,
        seen=pd.date_range("2020-01-01", periods=120),
        unused=[np.inf, np.nan] * 60,
    )
    return data.set_axis(pd.Index(np.arange(120)[::-1] // 3, name="family"))


@pytest.fixture(scope="module")
def fit():
    formula = "score ~ weight + log(creat) + smoker + site + dose + visits"
    return fit_quickly(formula, build_irregular_frame(), auxiliary=["proxy"])


@pytest.fixture(scope="module")
def frames(fit):
    return fit.imputations()


def test_there_are_twenty_unless_asked(fit, frames):
    assert [len(frames), len(fit.imputations(m=1)), len(fit.imputations(m=7))] == [20, 1, 7]


def test_blanking_the_imputed_cells_gives_the_data_back(frames):
    """Index with its duplicates, row and column order, dtypes, level order and observed cells."""
    data = build_irregular_frame()
    for frame in frames:
        pd.testing.assert_frame_equal(frame.mask(data.isna().to_numpy()), data, check_exact=True)
        pd.testing.assert_series_equal(frame.dtypes, data.dtypes)


def test_modelled_columns_are_completed_and_unused_ones_are_unchanged(frames):
    unused = build_irregular_frame().drop(columns=MODELLED)
    for frame in frames:
        assert frame[MODELLED].notna().all(axis=None)
        pd.testing.assert_frame_equal(frame.drop(columns=MODELLED), unused)


def test_imputed_cells_are_possible_values_and_differ_between_frames(frames):
    stacked = pd.concat(frames)
    assert set(stacked.smoker) == {0, 1}
    assert stacked.creat.min() > 0
    missing_mask = build_irregular_frame().weight.isna().to_numpy()
    assert (
        len(np.unique([frame.weight[missing_mask] for frame in frames])) == 20 * missing_mask.sum()
    )


def test_editing_a_frame_changes_no_other(fit, frames):
    first, second = fit.imputations(m=20)[:2]
    first.iloc[:, [0, 6]] = 0.0
    pd.testing.assert_frame_equal(second, frames[1])
    pd.testing.assert_frame_equal(fit.imputations(m=20)[0], frames[0])


@pytest.mark.parametrize("m", [0, -1, 2.5, "5", 900_000])
def test_an_impossible_number_of_frames(fit, m):
    with pytest.raises(bi.Error, match=r"\bm\b"):
        fit.imputations(m=m)


@given(st.integers(1, 8), st.integers(1, 300), st.data())
def test_frames_are_spread_over_the_chains_and_along_them(chains, length, data):
    count = data.draw(st.integers(1, chains * length))
    chain, position = np.divmod(select_spaced_draws((chains, length), count), length)
    used = np.bincount(chain, minlength=chains)
    assert (len(used), used.sum()) == (chains, count)
    assert np.ptp(used) <= 1
    for chain_index in range(chains):
        assert (np.diff(position[chain == chain_index]) >= length // used.max()).all()


def test_the_cells_of_a_frame_share_one_draw_of_the_parameters(rng):
    """With 12 values seen, the mean of 300 imputed ones varies as the population's mean does."""
    data = pd.DataFrame({"y": np.r_[rng.normal(size=12), np.full(300, np.nan)]})
    fit = fit_quickly("y ~ 1", data, ess=1000)
    means = np.array([frame.y[12:].mean() for frame in fit.imputations(m=400)])
    mu, sigma = (fit.idata.posterior[name].to_numpy() for name in ("Intercept", "sigma"))
    squares = (means - mu.mean()) ** 2
    estimate = Estimate(squares.mean(), squares.std() / np.sqrt(len(squares)))
    assert_agree(estimate, mu.var() + (sigma**2).mean() / 300)


def test_the_imputed_values_of_a_row_are_drawn_jointly(rng):
    x = rng.normal(size=150)
    data = pd.DataFrame({"x": x, "y": x + rng.normal(0, 0.2, 150)})
    data["a"] = data.y + rng.normal(size=150)
    data.loc[:29, ["x", "y"]] = np.nan
    data.loc[:14, "a"] = np.nan
    for frame in fit_quickly("y ~ x", data, auxiliary=["a"]).imputations(m=10):
        assert (frame.y - frame.x)[:30].abs().max() < 6 * 0.2


@pytest.mark.parametrize(
    ("source", "dtype", "blank"),
    [
        ("weight", "float32", np.nan),
        ("weight", "Float64", pd.NA),
        ("weight", "double[pyarrow]", pd.NA),
        ("weight", "object", None),
        ("weight", "object", pd.NA),
        ("smoker", "float64", np.nan),
        ("smoker", "UInt8", pd.NA),
        ("smoker", "boolean", pd.NA),
        ("site", "string", pd.NA),
        ("site", "object", None),
        ("site", "object", np.nan),
        ("site", "category", np.nan),
    ],
)
def test_every_kind_of_blank_is_filled_and_the_dtype_kept(source, dtype, blank):
    data = FULL[["score", source]].astype({source: dtype})
    data.loc[MISSING_MASK, source] = blank
    (frame,) = fit_quickly(f"score ~ {source}", data).imputations(m=1)
    assert frame[source].notna().all()
    assert frame[source].dtype == data[source].dtype
    pd.testing.assert_frame_equal(frame[~MISSING_MASK], data[~MISSING_MASK], check_exact=True)


@pytest.mark.parametrize(("family", "dtype"), [("gaussian", "Float64"), ("poisson", "Int64")])
def test_integers_become_floats_only_under_a_continuous_family(family, dtype):
    data = FULL.assign(visits=FULL.visits.astype("Int64").mask(MISSING_MASK))
    (frame,) = fit_quickly("score ~ visits", data, family={"visits": family}).imputations(m=1)
    assert frame.visits.dtype == dtype
    assert ((frame.visits % 1 != 0) == (MISSING_MASK & (family == "gaussian"))).all()


def test_two_numbers_other_than_0_and_1_are_imputed_as_themselves():
    data = FULL.assign(sex=(FULL.smoker + 1).mask(MISSING_MASK))
    assert set(pd.concat(fit_quickly("score ~ sex", data).imputations()).sex) == {1, 2}


@pytest.mark.parametrize("formula", ["score ~ share", "score ~ log(share)", "share ~ age", None])
def test_imputations_stay_within_bounds(formula):
    data = FULL[["score", "age"]].assign(share=FULL.share.mask(MISSING_MASK))
    fit = fit_quickly(formula, data, bounds={"share": (0, data.share.max() + 0.01)})
    proportions = pd.concat(fit.imputations(m=100)).share
    assert 0 < proportions.min() < proportions.max() < data.share.max() + 0.01


@pytest.mark.slow
def test_a_flat_column_between_two_bounds_keeps_a_finite_scale(rng):
    """Far out in sigma the mass between the bounds rounds to zero, which must attract no chain."""
    data = pd.DataFrame({"y": np.r_[rng.random(80), np.full(20, np.nan)]})
    model = bi.Model("y ~ 1", data, bounds={"y": (0, 1)})
    fit = model.fit(seed=1, ess=400, chains=16, max_draws=1000, progress=False)
    assert fit.idata.posterior["sigma"].max() < 1e4
    assert fit.problems == ()


@pytest.mark.parametrize("response", ["log(creat)", "sqrt(creat)", "I(1/creat)"])
def test_a_transformed_response_is_imputed_on_its_own_side_of_zero(response):
    data = FULL.assign(creat=FULL.creat.mask(MISSING_MASK))
    assert pd.concat(fit_quickly(f"{response} ~ age", data).imputations(m=100)).creat.min() > 0


def test_a_fit_that_thins_its_imputations_stores_the_requested_number(rng, monkeypatch):
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 0)
    data = pd.DataFrame(rng.normal(size=(40, 2)), columns=["x", "y"])
    data.loc[:5, "x"] = np.nan
    model = bi.Model("y ~ x", data, conditionals="linear")
    with pytest.raises(bi.ModelError, match="fit again with that m"):
        model.fit(seed=1, progress=False).imputations(450)
    assert len(model.fit(seed=1, progress=False, m=450).imputations(450)) == 450
