import numpy as np
import pandas as pd
import pytest
from monte_carlo import Estimate, assert_agree, expect_proportion
from scipy import optimize, stats

import bayesimp as bi


def compute_statistic_directly(frame):
    """Little's statistic and df, with the likelihood maximised directly and not by EM."""
    x = ((frame - frame.mean()) / frame.std()).to_numpy()
    size = frame.shape[1]
    is_observed = ~np.isnan(x)
    parts = [
        (pattern, x[(is_observed == pattern).all(axis=1)][:, pattern])
        for pattern in np.unique(is_observed, axis=0)
        if pattern.any()
    ]

    def unpack_parameters(vector):
        covariance_factor = np.eye(size)
        covariance_factor[np.tril_indices(size)] += vector[size:]
        return vector[:size], covariance_factor @ covariance_factor.T

    def compute_loss(vector):
        mean, covariance = unpack_parameters(vector)
        return -sum(
            stats.multivariate_normal(mean[pattern], covariance[pattern][:, pattern])
            .logpdf(rows)
            .sum()
            for pattern, rows in parts
        )

    mean, covariance = unpack_parameters(
        optimize.minimize(compute_loss, np.zeros(size * (size + 3) // 2)).x
    )
    deviations = [
        (len(rows), rows.mean(axis=0) - mean[pattern], covariance[pattern][:, pattern])
        for pattern, rows in parts
    ]
    statistic = sum(
        n * deviation @ np.linalg.solve(block, deviation) for n, deviation, block in deviations
    )
    return statistic, sum(pattern.sum() for pattern, _ in parts) - size


def simulate_correlated_frame(rng, rows, names="abc", missing=0.25):
    x = rng.normal(size=(rows, len(names))) + rng.normal(size=(rows, 1))
    return pd.DataFrame(x, columns=list(names)).mask(rng.random(x.shape) < missing)


def test_the_published_value():
    test = bi.explore(bi.datasets.airquality()).mcar
    assert (round(test.statistic, 1), test.df, test.patterns) == (35.1, 14, 4)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 14))


def test_em_agrees_with_an_optimizer(rng):
    frame = simulate_correlated_frame(rng, 120)
    frame.loc[frame.a > 0.8, "b"] = np.nan
    frame.iloc[:2] = np.nan
    test = bi.explore(frame * [1e-6, 1, 1e9] + [0, 1e6, 0]).mcar
    assert (test.statistic, test.df) == pytest.approx(compute_statistic_directly(frame), rel=1e-3)


def test_levels_count_as_indicators_whatever_their_order(rng):
    frame = simulate_correlated_frame(rng, 200, "ab")
    site = pd.Series(rng.choice(list("pqr"), 200)).mask(rng.random(200) < 0.2)
    dummies = pd.get_dummies(site, drop_first=True, dtype=float).mask(site.isna(), axis=0)
    test, coded = (bi.explore(f).mcar for f in (frame.assign(site=site), frame.join(dummies)))
    assert (test.statistic, test.df) == pytest.approx((coded.statistic, coded.df), rel=1e-4)


def test_type_one_error_rate_is_nominal(rng):
    def run_test():
        return bi.explore(
            simulate_correlated_frame(rng, 300).assign(g=rng.choice(list("pqr"), 300))
        ).mcar

    p_values = np.array([run_test().p_value for _ in range(120)])
    assert_agree(np.array([(p_values < 0.1).mean()]), expect_proportion(0.1, len(p_values)))
    assert_agree(np.array([p_values.mean()]), Estimate(0.5, (12 * len(p_values)) ** -0.5))


def test_a_column_that_others_determine_is_left_out(rng):
    frame = simulate_correlated_frame(rng, 200)
    baseline, test = (bi.explore(f).mcar for f in (frame, frame.assign(total=frame.a + frame.b)))
    assert (test.statistic, test.df) == pytest.approx((baseline.statistic, baseline.df), rel=1e-3)
    assert "total" in test.notes[0]


def test_where_there_is_no_test_the_reason_is_given(rng):
    disjoint = pd.DataFrame({"a": [1, 2, 4, None, None, None], "b": [None, None, None, 3, 5, 6]})
    long = bi.datasets.beat_the_blues_long()
    cases = {
        "two patterns": bi.explore(disjoint),
        "one of them incomplete": bi.explore(simulate_correlated_frame(rng, 30, missing=0)),
        "share a patient": bi.explore(long, "bdi ~ month + (1 | patient)"),
    }
    for reason, exploration in cases.items():
        assert np.isnan(exploration.mcar.p_value)
        assert reason in exploration.mcar.notes[-1]
