"""Complete data against stored results of lme4 1.1-31, and incomplete data against the truth."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from monte_carlo import assert_recovers
from scipy.special import expit

# lme4 gives a mode with no prior, and the summary a mean with one. In posterior SDs:
COEFFICIENT_LIMIT = 0.3
COVARIANCE_LIMIT = 0.6
# A posterior SD allows for unknown variances, and lme4's standard error does not.
SD_RATIO = (0.9, 1.2)


def simulate_data():
    """120 pupils in 30 schools, each marked 8 times by one of 25 raters.

    `RandomState` gives the same numbers in every version of NumPy.
    """
    rng = np.random.RandomState(1)
    pupil, t = np.divmod(np.arange(960), 8)
    school = pupil // 4
    rater = rng.randint(25, size=960)
    w = rng.normal(size=120)[pupil]
    x = rng.normal(size=960)
    level, other = rng.normal(size=(2, 120))[:, pupil]
    slope = 0.3 * (0.5 * level + 0.75**0.5 * other)
    base = 1 + 0.5 * x + 0.8 * w + level
    noise = rng.normal(size=960)
    return pd.DataFrame(
        {
            "school": school,
            "pupil": pupil,
            "seat": pupil % 4,
            "rater": rater,
            "t": t,
            "w": w,
            "x": x,
            "growth": base + (0.4 + 0.25 * w + slope) * t + noise,
            "apart": base + (0.4 + 0.3 * other) * t + noise,
            "nested": base + rng.normal(0, 1.2, 30)[school] + noise,
            "crossed": base + rng.normal(0, 0.7, 25)[rater] + noise,
            "passed": (rng.uniform(size=960) < expit(base - 1)).astype(int),
        }
    )


# By formula, each row's estimate and standard error. With `d` read from simulated().to_csv():
LME4 = {
    # lmer(growth ~ x + w * t + (t | pupil), d)
    "growth ~ x + w * t + (t | pupil)": {
        "Intercept": (0.8689, 0.1066),
        "x": (0.5695, 0.0353),
        "w": (0.7894, 0.1010),
        "t": (0.4062, 0.0309),
        "w:t": (0.2241, 0.0293),
        "sigma": (0.9814, np.nan),
        "sd(Intercept|pupil)": (0.9795, np.nan),
        "sd(t|pupil)": (0.3023, np.nan),
        "cor(Intercept,t|pupil)": (0.5727, np.nan),
    },
    # lmer(apart ~ x + w + t + (t || pupil), d)
    "apart ~ x + w + t + (t || pupil)": {
        "Intercept": (0.8690, 0.1069),
        "x": (0.5692, 0.0358),
        "w": (0.7873, 0.0993),
        "t": (0.4218, 0.0318),
        "sigma": (0.9809, np.nan),
        "sd(Intercept|pupil)": (0.9836, np.nan),
        "sd(t|pupil)": (0.3131, np.nan),
    },
    # lmer(nested ~ x + w + (1 | school/seat), d)
    "nested ~ x + w + (1 | school/seat)": {
        "Intercept": (0.6291, 0.2092),
        "x": (0.5659, 0.0341),
        "w": (0.7062, 0.1104),
        "sigma": (0.9794, np.nan),
        "sd(Intercept|school)": (0.9954, np.nan),
        "sd(Intercept|school:seat)": (1.0810, np.nan),
    },
    # lmer(crossed ~ x + w + (1 | rater) + (1 | pupil), d)
    "crossed ~ x + w + (1 | rater) + (1 | pupil)": {
        "Intercept": (0.8793, 0.1641),
        "x": (0.5683, 0.0348),
        "w": (0.7344, 0.0963),
        "sigma": (0.9868, np.nan),
        "sd(Intercept|rater)": (0.6444, np.nan),
        "sd(Intercept|pupil)": (1.0553, np.nan),
    },
    # glmer(passed ~ x + w + (1 | pupil), d, binomial, nAGQ = 25)
    "passed ~ x + w + (1 | pupil)": {
        "Intercept": (-0.0349, 0.1266),
        "x": (0.3561, 0.0807),
        "w": (0.6773, 0.1296),
        "sd(Intercept|pupil)": (1.0992, np.nan),
    },
}


@pytest.mark.parametrize("formula", LME4)
def test_complete_data_match_lme4(formula):
    summary = fit_quickly(formula, simulate_data(), ess=2000).summary()
    stored = pd.DataFrame(LME4[formula], ["estimate", "error"]).T
    assert list(summary.index) == list(stored.index)
    distance = (summary["mean"] - stored.estimate).abs() / summary.sd
    fixed = stored.error.notna()
    assert (distance[fixed] < COEFFICIENT_LIMIT).all(), distance
    assert (distance[~fixed] < COVARIANCE_LIMIT).all(), distance
    ratio = (summary.sd / stored.error)[fixed]
    assert ratio.between(*SD_RATIO).all(), ratio


def mask_at_random(rng, values, cause):
    """Missingness is more likely where `cause` is high, so that complete cases are biased."""
    probability = expit(-1.3 + (cause - cause.mean()) / cause.std())
    return np.where(rng.random(len(values)) < probability, np.nan, values)


def simulate_incomplete_data(rng, outcome):
    """200 clusters of 6. Missingness depends on the outcome, or for `y` on time."""
    g, t = np.divmod(np.arange(1200), 6)
    b = (rng.random(200) < 0.4).astype(float)
    w = rng.normal(0.6 * b, 1)
    x = rng.normal(0.5 * w[g] + rng.normal(0, 0.7, 200)[g], 1)
    y = outcome(g, t, b[g], w[g], x)
    observed = mask_at_random(rng, y, t)
    observed[t == 0] = y[t == 0]
    first = y[t == 0]
    return pd.DataFrame(
        {
            "g": g,
            "t": t,
            "b": mask_at_random(rng, b, first)[g],
            "w": mask_at_random(rng, w, first)[g],
            "x": mask_at_random(rng, x, np.nan_to_num(observed)),
            "y": observed,
        }
    )


CONDITIONALS = {"w~b": 0.6, "w~sigma": 1, "x~w": 0.5, "x~sigma": 1, "x~sd(Intercept|g)": 0.7}


@pytest.mark.slow
def test_a_slope_on_an_incomplete_column_and_a_cross_level_interaction_are_recovered(rng):
    def outcome(g, t, b, w, x):
        level, slope = rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 0.25]], 200)[g].T
        return rng.normal(1 + level + 0.3 * t + b + 0.8 * w + (0.5 + 0.4 * w + slope) * x, 1)

    data = simulate_incomplete_data(rng, outcome)
    fit = fit_quickly(
        "y ~ t + b + w * x + (x | g)", data, ess=200, order=["b", "w"], conditionals="linear"
    )
    fixed = {"Intercept": 1, "t": 0.3, "b": 1, "w": 0.8, "x": 0.5, "w:x": 0.4, "sigma": 1}
    effects = {"sd(Intercept|g)": 1, "sd(x|g)": 0.5, "cor(Intercept,x|g)": 0.4}
    assert_recovers(fit, fixed | effects | CONDITIONALS)


def test_a_logistic_model_with_missing_values_at_both_levels_is_recovered(rng):
    def outcome(g, t, b, w, x):
        eta = -1 + rng.normal(size=200)[g] + b + 0.8 * w + 0.5 * x
        return (rng.random(len(g)) < expit(eta)).astype(float)

    data = simulate_incomplete_data(rng, outcome)
    fit = fit_quickly(
        "y ~ t + b + w + x + (1 | g)", data, ess=200, order=["b", "w"], conditionals="linear"
    )
    truth = {"Intercept": -1, "t": 0, "b": 1, "w": 0.8, "x": 0.5, "sd(Intercept|g)": 1}
    max_sd = [0.35, 0.09, 0.5, 0.25, 0.17, 0.3, 0.3, 0.1, 0.1, 0.045, 0.09]
    assert_recovers(fit, truth | CONDITIONALS, max_sd)
