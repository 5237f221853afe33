"""Draws of an analysis model given completed data, against closed forms and nominal coverage."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, expect_proportion
from scipy import stats

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.inference.complete_data.analysis_sampler import AnalysisSampler

LIMITS = [0.025, 0.975]


def draw_repeatedly(rng, formula, columns, count=4000, **options):
    """`count` draws of the parameters and of the random effects, all given `columns`."""
    model = bi.Model(formula, pd.DataFrame(columns), family="gaussian", **options)
    joint = JointModel(model.plan, model._table)
    sampler = AnalysisSampler(joint, joint.factors[0], [columns])
    return sampler.draw_state(rng, columns, count)


def test_normal_data_give_nearly_the_exact_posterior(rng):
    """The mode of sigma is 0.6 posterior SDs too low with this many terms."""
    x = rng.normal(size=(12, 200))
    y = x[0] + rng.normal(size=200)
    columns = {"y": y} | {f"x{index}": values for index, values in enumerate(x)}
    parameters, _ = draw_repeatedly(rng, f"y ~ {' + '.join(list(columns)[1:])}", columns, 2000)
    design = np.c_[np.ones(200), x.T]
    _, (squares,), *_ = np.linalg.lstsq(design, y)
    exact_sds = np.sqrt(squares / 184 * np.diag(np.linalg.inv(design.T @ design)))
    assert np.mean(parameters[:, :-1].std(axis=0) / exact_sds) == pytest.approx(1, abs=0.08)
    exact_median = np.sqrt(squares / stats.chi2.median(186))
    assert np.median(parameters[:, -1]) == pytest.approx(exact_median, rel=0.008)


def test_intervals_cover_with_heteroscedastic_residuals_in_50_rows(rng):
    """The normal model's intervals cover about 82% of the time."""
    is_covered = []
    for _ in range(150):
        x = rng.normal(size=50)
        columns = {"y": x + np.exp(0.6 * x) * rng.normal(size=50), "x": x}
        parameters, _ = draw_repeatedly(rng, "y ~ x", columns, 200)
        lower, upper = np.quantile(parameters[:, 1], LIMITS, method="weibull")
        is_covered.append(lower < 1 < upper)
    assert_agree(np.mean(is_covered), expect_proportion(0.95, len(is_covered)))


def test_ten_clusters_give_t_intervals_and_a_finite_range_for_their_sd(rng):
    g = np.repeat(np.arange(10), 8)
    y = 2 * rng.normal(size=10)[g] + 0.3 * rng.normal(size=80)
    parameters, effects = draw_repeatedly(rng, "y ~ 1 + (1 | g)", {"y": y, "g": g})
    means = y.reshape(10, 8).mean(axis=1)
    expected_width = np.ptp(stats.t.interval(0.95, 9, scale=stats.sem(means)))
    assert np.ptp(np.quantile(parameters[:, 0], LIMITS)) == pytest.approx(expected_width, rel=0.15)
    assert np.quantile(parameters[:, -1], 0.975) < 3 * means.std(ddof=1)
    np.testing.assert_allclose((parameters[:, :1] + effects).mean(axis=0), means, atol=0.05)


def test_given_priors_fix_and_bound_the_draws(rng):
    x, z = rng.normal(size=(2, 100))
    priors = {"z": 0.5, "x": {"distribution": "HalfNormal", "sigma": 1}}
    columns = {"y": 0.5 * z + rng.normal(size=100), "x": x, "z": z}
    parameters, _ = draw_repeatedly(rng, "y ~ x + z", columns, 1000, priors=priors)
    assert (parameters[:, 2] == 0.5).all()
    assert parameters[:, 1].min() > 0
    assert np.quantile(parameters[:, 1], 0.975) < 0.6


def test_the_interval_of_sigma_widens_with_the_kurtosis_of_the_residuals(rng):
    """The SD of log sigma is half the root of (kurtosis - 1) / n, which is many model SDs here."""
    y = rng.normal(size=2000) * np.where(np.arange(2000) < 40, 15, 1)
    parameters, _ = draw_repeatedly(rng, "y ~ 1", {"y": y})
    normal_width = np.ptp(stats.norm.ppf(LIMITS)) * np.sqrt((stats.kurtosis(y) + 2) / 2000) / 2
    assert 1 < np.ptp(np.log(np.quantile(parameters[:, -1], LIMITS))) / normal_width < 1.4
