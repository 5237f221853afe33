"""us() under missing at random: estimates, imputations, least-squares means and frames."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from examples import assert_same_draws, fit_quickly, get_summary_draws
from factors.repeated_measures.trials import (
    ACTIVE_COVARIANCE,
    BY_ARM,
    COVARIANCE,
    EFFECT,
    FORMULA,
    VISITS,
    assert_standard_normal,
    completed,
    covariance_in,
    fitted,
    mean_at,
    parameters,
    scores,
    trial,
    wide,
)
from monte_carlo import LIMIT, assert_agree, assert_recovers, estimate_mean

SLOPES = [f"visit[{visit}]{term}" for term in ("", ":arm[T]", ":base") for visit in VISITS]
PAIRS = list(combinations(range(4), 2))

# With `d` read from trial().dropna().to_csv(), by REML:
# nlme::gls(y ~ 0 + visit + visit:arm + visit:base, d,
#           corSymm(form = ~ match(week, c(2, 4, 8, 12)) | id), varIdent(form = ~ 1 | visit))
GLS = {
    "slopes": [
        [0.2030, 1.1789, 1.8909, 3.1656],
        [0.8607, 1.7781, 2.9926, 4.0307],
        [0.9395, 0.9139, 0.7563, 0.3493],
    ],
    "errors": [
        [0.1477, 0.1589, 0.1924, 0.2314],
        [0.2110, 0.2279, 0.2770, 0.3417],
        [0.1165, 0.1282, 0.1524, 0.1875],
    ],
    "sigma": [1.3139, 1.3515, 1.5840, 1.8532],
    "cor": [0.5034, 0.4927, 0.4178, 0.6554, 0.4603, 0.6075],
}


def covariance_rows(covariance, suffix=""):
    sds = np.sqrt(np.diag(covariance))
    rows = {f"sigma[{visit}{suffix}]": sd for visit, sd in zip(VISITS, sds, strict=True)}
    return rows | {
        f"cor[{VISITS[i]},{VISITS[j]}{suffix}]": covariance[i, j] / (sds[i] * sds[j])
        for i, j in PAIRS
    }


def assert_near(fit, estimates, sds):
    """A posterior mean is within `sds` posterior SDs of an estimate, plus Monte Carlo error."""
    table = fit.summary().loc[list(estimates)]
    distance = (table["mean"] - pd.Series(estimates)).abs() / table.sd
    assert (distance < sds + LIMIT / np.sqrt(table.ess_bulk)).all(), distance


@pytest.fixture(scope="module")
def complete():
    data = trial(dropout=0, intermittent=0)
    design = np.c_[np.ones(160), wide(data, "arm")[:, 0] == "T", wide(data, "base")[:, 0]]
    return data, fit_quickly(FORMULA, data), design


def test_complete_data_give_least_squares(complete):
    data, fit, design = complete
    slopes = np.linalg.lstsq(design, wide(data))[0]
    assert_agree(estimate_mean(get_summary_draws(fit, SLOPES)), slopes.ravel(), SLOPES)
    # Given the covariance the slopes are normal, so their variance is a mean over its draws.
    squares = (get_summary_draws(fit, SLOPES) - slopes.reshape(-1, 1, 1)) ** 2
    variances = get_summary_draws(fit, [f"sigma[{visit}]" for visit in VISITS]) ** 2
    factors = np.diag(np.linalg.inv(design.T @ design))
    expected = np.concatenate([factor * variances for factor in factors])
    assert_agree(estimate_mean(squares - expected), 0, SLOPES)


def test_complete_data_give_the_sample_covariance(complete):
    """Each visit's regression on the earlier ones has its posterior in closed form."""
    data, fit, design = complete
    residuals = wide(data) - design @ np.linalg.lstsq(design, wide(data))[0]
    sample = np.linalg.cholesky(residuals.T @ residuals)
    p = {name: draws.to_numpy().ravel() for name, draws in fit.idata.posterior.data_vars.items()}
    roots = np.linalg.cholesky(covariance_in(p, "C"))
    variances = np.diagonal(roots, 0, 1, 2).T.reshape(4, 4, -1) ** 2
    assert_agree(
        estimate_mean(variances), np.diag(sample) ** 2 / (160 - 3 + np.array([-1, 1, 2, 3]) - 2)
    )

    def slopes(root):
        whitener = np.linalg.inv(root) * np.diagonal(root, 0, -2, -1)[..., None]
        return whitener[..., *np.tril_indices(4, -1)]

    assert_agree(estimate_mean(slopes(roots).T.reshape(6, 4, -1)), slopes(sample))


def test_dropout_and_intermittent_missingness_match_gls():
    assert_near(fitted(), dict(zip(SLOPES, np.ravel(GLS["slopes"]), strict=True)), 0.05)
    rows = list(covariance_rows(COVARIANCE))
    assert_near(fitted(), dict(zip(rows[4:], GLS["cor"], strict=True)), 0.3)
    # The posterior mean of a variance lies up to 3 / n of it above the REML estimate, and dropout
    # adds as much again.
    observed_counts = (~np.isnan(wide(trial()))).sum(axis=0)
    above = np.minimum(2 * np.arange(4) + 3, 6) / np.sqrt(2 * observed_counts)
    assert_near(fitted(), dict(zip(rows[:4], GLS["sigma"], strict=True)), above)
    # gls takes the covariance as known, so its errors are a few per cent too small.
    ratios = fitted().summary().sd[SLOPES] / np.ravel(GLS["errors"])
    assert ratios.between(0.9, 1.15).all(), ratios


def test_each_arm_recovers_its_own_covariance():
    truth = covariance_rows(COVARIANCE, "|C") | covariance_rows(ACTIVE_COVARIANCE, "|T")
    max_sd = [0.075 if name.startswith("cor") else 0.13 for name in truth] + [0.22]
    assert_recovers(fit_quickly(BY_ARM, trial(1000), ess=200), truth | {EFFECT: 4}, max_sd)


@pytest.mark.parametrize("formula", [FORMULA, BY_ARM], ids=["shared", "by arm"])
def test_imputations_follow_the_normal_distribution_given_the_other_visits(formula):
    data = trial()
    fit = fitted(formula)
    groups = defaultdict(list)
    p = parameters(fit, 100)
    y = completed(fit, 100)
    for subject, missing_mask in enumerate(np.isnan(wide(data))):
        if missing_mask.any():
            arm, base = data.loc[4 * subject, ["arm", "base"]]
            z = scores(
                mean_at(p, arm == "T", base), covariance_in(p, arm), y[:, subject], missing_mask
            )
            groups[arm, *missing_mask.tolist()].append(z)
    assert_standard_normal(groups)


@pytest.fixture(scope="module")
def ragged():
    """No row for a missed visit, and the others in any order. It is the trial's own model."""
    data = trial().dropna().sample(frac=1, random_state=1)
    data["y"] = (data.y * 1e6).round().astype(int)
    return data, fit_quickly(FORMULA, data)


def test_absent_and_shuffled_rows_change_nothing(ragged):
    assert_same_draws(
        get_summary_draws(ragged[1], SLOPES) / 1e6, get_summary_draws(fitted(), SLOPES)
    )


def test_completed_frames_gain_the_absent_visits(ragged):
    data, fit = ragged
    frame = fit.imputations(1)[0]
    whole = trial()
    pd.testing.assert_frame_equal(frame[: len(data)], data.astype({"y": float}))
    added = frame[len(data) :]
    assert added.index.tolist() == [data.index.max() + 1 + index for index in range(len(added))]
    assert added.y.notna().all()
    assert added.full.isna().all()
    known = ["id", "visit", "week", "arm", "base"]
    expected = whole[whole.y.isna() & whole.id.isin(data.id)][known]
    assert added.sort_values(["id", "week"])[known].values.tolist() == expected.values.tolist()


def test_added_rows_have_no_label_in_an_index_of_text():
    data = trial(60).dropna().rename(lambda row: f"row {row}")
    index = fit_quickly(FORMULA, data, ess=50).imputations(1)[0].index
    assert index[: len(data)].equals(data.index)
    assert index[len(data) :].isna().tolist() == [True] * (4 * data.id.nunique() - len(data))


def test_a_lognormal_outcome_is_a_gaussian_one_on_the_log_scale():
    fit = fit_quickly(FORMULA, trial().assign(y=lambda d: np.exp(d.y)), family="lognormal")
    assert_same_draws(get_summary_draws(fit), get_summary_draws(fitted()))


def test_incomplete_baseline_covariates_recover_the_truth(rng):
    data = trial(400)
    sex = np.repeat(rng.integers(0, 2, 400), 4)
    lost = rng.random((2, 400)) < np.where(wide(data)[:, 0] > 0.5, 0.5, 0.1)
    data["base"] = data.base.mask(np.repeat(lost[0], 4))
    data["sex"] = pd.Series(sex).mask(np.repeat(lost[1], 4))
    data["y"] += 1.5 * sex
    fit = fit_quickly(f"{FORMULA} + sex", data, ess=200)
    max_sd = np.repeat([0.25, 0.33, 0.19, 0.21], [4, 4, 4, 1])
    truth = [0, 1, 2, 3, 1, 2, 3, 4, 1, 0.8, 0.6, 0.4]
    assert_recovers(fit, dict(zip(SLOPES, truth, strict=True)) | {"sex": 1.5}, max_sd)
    assert (fit.imputations(1)[0].groupby("id")[["base", "sex"]].nunique() == 1).all(axis=None)


def test_least_squares_means_are_contrasts_at_the_mean_baseline():
    fit = fitted()
    base = trial().base.mean()
    means = fit.means(["visit", "arm"], level=0.9)
    assert means.index.tolist() == [(visit, arm) for visit in VISITS for arm in "CT"]
    for (visit, arm), actual in means.iterrows():
        row = f"visit[{visit}]"
        weights = {row: 1, f"{row}:base": base} | ({f"{row}:arm[T]": 1} if arm == "T" else {})
        np.testing.assert_allclose(actual[:4], fit.contrast(weights, level=0.9).iloc[0, :4])


def test_least_squares_means_at_chosen_values_average_over_the_other_columns():
    actual = fitted().means({"visit": "v4", "base": [-1, 2]})["mean"]
    b = fitted().summary()["mean"]
    expected = b["visit[v4]"] + b[EFFECT] / 2 + np.array([-1, 2]) * b["visit[v4]:base"]
    np.testing.assert_allclose(actual, expected)
