"""A simulated trial with four visits, and its model written out with NumPy alone."""

from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
from examples import fit_quickly
from monte_carlo import Estimate, assert_agree
from scipy.special import expit

import bayesimp as bi
from bayesimp.analysis.imputations import select_spaced_draws

VISITS = ["v1", "v2", "v3", "v4"]
MEANS = "y ~ 0 + visit + visit:arm + visit:base"
FORMULA = f"{MEANS} + us(visit | id)"
BY_ARM = f"{MEANS} + us(visit | arm / id)"
EFFECT = "visit[v4]:arm[T]"
ACTIVE = {"arm": "T"}
COVARIANCE = np.array(
    [[1, 0.6, 0.5, 0.4], [0.6, 1.5, 0.9, 0.7], [0.5, 0.9, 2, 1.3], [0.4, 0.7, 1.3, 3]]
)
# The active arm's residuals are larger, and more alike.
ACTIVE_COVARIANCE = COVARIANCE + 1


def trial(subjects=160, dropout=0.25, intermittent=0.05):
    """Rows are in order, subject by subject, and odd ids are in arm T. `full` is the complete y.

    Those with a high last score are likelier to drop out. The rest is MCAR.
    """
    rng = np.random.RandomState(1)
    active = np.arange(subjects) % 2
    base = rng.normal(size=subjects)
    roots = np.linalg.cholesky([COVARIANCE, ACTIVE_COVARIANCE])[active]
    y = np.arange(4) + np.outer(active, [1, 2, 3, 4]) + np.outer(base, [1, 0.8, 0.6, 0.4])
    y += np.matvec(roots, rng.normal(size=(subjects, 4)))
    missing_mask = np.zeros((subjects, 4), bool)
    for index in range(1, 4):
        leaves = rng.uniform(size=subjects) < dropout * expit(y[:, index - 1] - index)
        missing_mask[:, index] = missing_mask[:, index - 1] | leaves
    missing_mask |= rng.uniform(size=missing_mask.shape) < intermittent
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(subjects), 4),
            "visit": np.tile(VISITS, subjects),
            "week": np.tile([2, 4, 8, 12], subjects),
            "arm": np.repeat(np.where(active, "T", "C"), 4),
            "base": np.repeat(base, 4),
            "full": y.ravel(),
            "y": np.where(missing_mask, np.nan, y).ravel(),
        }
    )


@cache
def fitted(formula=FORMULA):
    return fit_quickly(formula, trial(), ess=600)


def reference(strategy=None):
    return bi.ReferenceBased(strategy, arm="arm", reference="C")


def wide(frame, column="y"):
    """Shaped (subjects, visits), for a frame in the order of `trial`."""
    return frame[column].to_numpy().reshape(-1, 4)


def completed(result, m):
    """Imputed outcomes shaped (draws, subjects, visits)."""
    return np.array([wide(frame) for frame in result.imputations(m)])


def dropouts(missing_mask):
    """Each subject's first visit of their final run of missing visits, or 4."""
    return np.array(
        [
            max([index + 1 for index in range(4) if not row[index]], default=0)
            for row in missing_mask
        ]
    )


def parameters(fit, m):
    """Each summary row at the draws that `imputations(m)` comes from."""
    posterior = fit.idata.posterior
    draw_indices = select_spaced_draws((posterior.sizes["chain"], posterior.sizes["draw"]), m)
    return {
        name: draws.to_numpy().ravel()[draw_indices] for name, draws in posterior.data_vars.items()
    }


def mean_at(p, active, base):
    """Shaped (draws, visits)."""
    rows = [f"visit[{visit}]" for visit in VISITS]
    return np.array([p[r] + active * p[f"{r}:arm[T]"] + base * p[f"{r}:base"] for r in rows]).T


def covariance_in(p, arm):
    """Shaped (draws, visits, visits)."""
    suffix = "" if "sigma[v1]" in p else f"|{arm}"
    sds = np.array([p[f"sigma[{visit}{suffix}]"] for visit in VISITS]).T
    correlation = np.tile(np.eye(4), (len(sds), 1, 1))
    for i, j in combinations(range(4), 2):
        correlation[:, i, j] = correlation[:, j, i] = p[f"cor[{VISITS[i]},{VISITS[j]}{suffix}]"]
    return correlation * sds[:, None] * sds[..., None]


def scores(mean, covariance, y, missing_mask):
    """The missing entries of normal vectors, standardized given the other entries."""
    slopes = covariance[:, missing_mask][..., ~missing_mask] @ np.linalg.inv(
        covariance[:, ~missing_mask][..., ~missing_mask]
    )
    residuals = (y - mean)[:, missing_mask] - np.matvec(slopes, (y - mean)[:, ~missing_mask])
    remaining = (
        covariance[:, missing_mask][..., missing_mask]
        - slopes @ covariance[:, ~missing_mask][..., missing_mask]
    )
    return np.matvec(np.linalg.inv(np.linalg.cholesky(remaining)), residuals)


def assert_standard_normal(groups):
    """Each group is a list of `scores` of one width, and has mean 0 and covariance I."""
    assert groups
    for key, parts in groups.items():
        z = np.concatenate(parts)
        unit = np.eye(z.shape[1])
        error = len(z) ** -0.5
        assert_agree(Estimate(z.mean(axis=0), error), 0, [f"mean in {key}"] * len(unit))
        actual = Estimate((z.T @ z / len(z)).ravel(), error * np.sqrt(1 + unit).ravel())
        assert_agree(actual, unit.ravel(), [f"covariance in {key}"] * unit.size)
