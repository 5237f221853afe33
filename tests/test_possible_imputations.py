"""Every result of a fit works with the transformation family, and imputes only possible values."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly

import bayesimp as bi

ROW_COUNT = 200
# A column of each layout, as a monotone function of a normal score.
TRANSFORMS = {
    "continuous": lambda score: np.where(score < 0, 0.3 * score, 2 * score) + 3,
    "point_mass": lambda score: np.clip(3 + 2.5 * score, 1, 6),
    "discrete": lambda score: np.clip(4 + 1.2 * score, 2, 6).round() * 5,
}


class Case(NamedTuple):
    """`x` is the column of interest, and `outcome` names the formula's response."""

    layout: str
    outcome: str
    data: pd.DataFrame
    fit: bi.Fit

    def assert_possible(self, values):
        values = np.asarray(values, float)
        assert np.isfinite(values).all()
        if self.layout == "continuous":
            assert values.min() > 0
        elif self.layout == "point_mass":
            assert values.min() >= 1 and values.max() <= 6
            assert np.isin(values, [1, 6]).any()
        else:
            assert set(values) <= {10, 15, 20, 25, 30}

    def get_imputed_values(self, frames):
        return np.concatenate([frame.x[self.data.x.isna()].to_numpy(float) for frame in frames])


@pytest.fixture(
    scope="module",
    params=[(layout, outcome) for layout in TRANSFORMS for outcome in "yx"],
    ids=lambda pair: f"{pair[0]}-{'outcome' if pair[1] == 'x' else 'covariate'}",
)
def case(request):
    layout, outcome = request.param
    rng = np.random.default_rng(1)
    z = rng.normal(size=ROW_COUNT)
    x = TRANSFORMS[layout](rng.normal(0.8 * z))
    data = pd.DataFrame({"y": rng.normal(z + 0.5 * x / x.std()), "z": z, "x": x})
    data["x"] = data.x.mask(rng.random(ROW_COUNT) < 0.25)
    if layout == "discrete":
        data["x"] = data.x.astype("Int64")
    if outcome == "y":
        fit = fit_quickly("y ~ x + z", data, ess=100, family={"x": "transformation"})
    else:
        fit = fit_quickly("x ~ z", data.drop(columns="y"), ess=100)
    response = fit._draws.imputation_draws.joint.plan.responses["x"]
    assert response.family == "transformation"
    assert response.spline.is_discrete == (layout == "discrete")
    assert response.untruncated_family.has_point_mass == (layout == "point_mass")
    return Case(layout, outcome, data, fit)


def test_completed_frames_hold_possible_values_in_the_original_dtype(case):
    frames = case.fit.imputations(10)
    case.assert_possible(case.get_imputed_values(frames))
    assert {frame.x.dtype for frame in frames} == {case.data.x.dtype}
    long = case.fit.to_long(5)
    case.assert_possible(long.x[long[".imp"] > 0])
    assert long.x.dtype == case.data.x.dtype


def test_new_rows_get_possible_values(case):
    rows = case.data[case.data.x.isna()].head(10)
    frames = case.fit.impute(rows, m=10)
    case.assert_possible(pd.concat(frames).x)
    assert {frame.x.dtype for frame in frames} == {case.data.x.dtype}


@pytest.mark.slow
@pytest.mark.parametrize("outcome", [None, "x"])
def test_both_kinds_of_prediction_have_one_mean(case, outcome):
    rows = case.data[case.data.x.isna()].head(3)
    predictive = case.fit.predict(rows, "predictive", outcome=outcome)
    expected = case.fit.predict(rows, "expected", outcome=outcome)
    assert (expected["sd"] < predictive["sd"]).all()
    assert (abs(predictive["mean"] - expected["mean"]) < 0.1 * predictive["sd"]).all()
    if outcome == "x" != case.outcome and case.layout != "continuous":
        limits = predictive[["lower", "upper"]].stack()
        assert limits.between(case.data.x.min() - 1e-9, case.data.x.max() + 1e-9).all()


def test_the_marginal_mean_is_that_of_the_completed_frames(case):
    marginal = case.fit.marginal("x").iloc[0]
    expected = pd.concat(case.fit.imputations(50)).x.mean()
    assert abs(marginal["mean"] - expected) < 0.3 * marginal["sd"]


def test_the_average_effect_of_a_linear_term_is_its_coefficient(case):
    column = "x" if case.outcome == "y" else "z"
    expected = case.fit.summary().loc[column]
    actual = case.fit.effects(column).iloc[0]
    assert abs(actual["mean"] - expected["mean"]) < 0.3 * expected["sd"]


def test_the_check_passes_and_loo_is_finite(case):
    assert case.fit.check().loc["x", "verdict"] == "ok"
    assert np.isfinite(case.fit.loo().elpd)


@pytest.mark.parametrize("scale", ["units", "sd", "log"])
def test_a_delta_shifts_the_imputations(case, scale):
    before = case.get_imputed_values(case.fit.imputations(8))
    shifted = case.fit.sensitivity({"x": bi.Delta(0.5, scale=scale)})
    after = case.get_imputed_values(shifted.imputations(8))
    assert np.isfinite(shifted.summary()["mean"]).all()
    if scale == "sd":
        assert (after >= before).all()
        assert 0.1 < (after - before).mean() / before.std() < 0.6
    else:
        np.testing.assert_allclose(
            after, before + 0.5 if scale == "units" else before * np.exp(0.5)
        )


def test_a_saved_fit_gives_the_same_frames(case, tmp_path):
    case.fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.to_long(3), case.fit.to_long(3))
    pd.testing.assert_frame_equal(loaded.summary(), case.fit.summary())


@pytest.mark.slow
def test_the_report_names_the_family(case, tmp_path):
    case.fit.report(tmp_path / "report.html")
    assert "monotone spline" in (tmp_path / "report.html").read_text("utf-8")


def test_a_rounded_continuous_family_keeps_an_integer_dtype(rng):
    x = pd.Series(rng.normal(500, 30, 100).round(), dtype="Int16")
    data = pd.DataFrame({"y": rng.normal(x / 30), "x": x.mask(rng.random(100) < 0.3)})
    fit = fit_quickly("y ~ x", data, ess=100, family={"y": "gaussian"})
    assert not fit._draws.joint.plan.responses["x"].fitted_family.is_discrete
    for frame in (*fit.imputations(3), *fit.impute(data, m=3)):
        assert frame.x.dtype == "Int16"
        assert frame.x.notna().all()
    assert fit.sensitivity({"x": bi.Delta(0.5)}).imputations(1)[0].x.dtype == "Float64"
