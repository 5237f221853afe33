"""What a shift does to variances and to random effects, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import bayesimp as bi


@pytest.mark.parametrize("delta", [-1.0, 1.0, 2.0])
def test_a_tilted_proportion_has_the_sd_of_the_delta_method(delta):
    p = 0.3
    observed_count = 500
    missing_count = 400
    ess = 4000
    y = np.r_[np.ones(150), np.zeros(350), np.full(missing_count, np.nan)]
    fit = bi.Model("y ~ 1", pd.DataFrame({"y": y})).fit(seed=1, ess=ess, progress=False)
    missing_proportion = missing_count / len(y)
    q = expit(logit(p) + delta)
    slope = 1 - missing_proportion + missing_proportion * q * (1 - q) / (p * (1 - p))
    overall = p + missing_proportion * (q - p)
    variance = slope**2 * p * (1 - p) / observed_count + (q - p) ** 2 * missing_proportion * (
        1 - missing_proportion
    ) / len(y)
    actual = fit.sensitivity({"y": delta}).summary().loc["Intercept", "sd"]
    assert actual == pytest.approx(
        variance**0.5 / (overall * (1 - overall)), rel=3 / (2 * ess) ** 0.5
    )


@pytest.mark.parametrize("sd", [0.6, 1.5])
def test_a_cluster_delta_is_attenuated_by_the_observed_row_of_the_cluster(rng, sd):
    g = np.repeat(np.arange(400), 2)
    w = rng.normal(size=400)
    y = (w + sd * rng.normal(size=400))[g] + rng.normal(size=800)
    data = pd.DataFrame({"g": g, "w": w[g], "y": y})
    data.loc[g < 20, "w"] = data.loc[0:38:2, "y"] = np.nan
    fit = bi.Model("y ~ w + (1 | g)", data).fit(seed=1, ess=200, progress=False)
    mean = fit.summary()["mean"]
    retained_proportion = mean["sigma"] ** 2 / (mean["sigma"] ** 2 + mean["sd(Intercept|g)"] ** 2)
    low, high = (fit.sensitivity({"w": d}).marginal("y")["mean"].iloc[0] for d in (-1.0, 1.0))
    assert (high - low) / 2 * 800 / 20 == pytest.approx(retained_proportion * mean["w"], rel=0.1)


def test_a_cluster_level_auxiliary_is_rejected_with_row_level_missing_values(rng):
    g = np.repeat(np.arange(30), 3)
    data = pd.DataFrame({"g": g, "a": rng.normal(size=30)[g], "y": rng.normal(size=90)})
    data.loc[:10, "y"] = np.nan
    with pytest.raises(bi.ModelError, match="cannot inform the missing values of 'y'"):
        bi.Model("y ~ 1 + (1 | g)", data, auxiliary=["a"])


def test_a_mask_of_the_given_rows_reaches_absent_visits():
    data = bi.datasets.beat_the_blues_long().dropna()
    formula = "bdi ~ visit + treatment + us(visit | patient)"
    fit = bi.Model(formula, data).fit(seed=1, ess=200, progress=False)
    by_mask, by_dict = (
        fit.sensitivity({"bdi": bi.Delta(3, where=where)}).summary()
        for where in (data["treatment"] == "TAU", {"treatment": "TAU"})
    )
    pd.testing.assert_frame_equal(by_mask, by_dict)
