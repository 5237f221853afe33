"""Rubin's rules for estimates, and the rules D1, D2 and D3 for tests of several at once."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from bayesimp.analysis.pooling.estimates import ImputationEstimates
from bayesimp.analysis.summaries import check_level
from bayesimp.errors import ModelError


def apply_rubins_rules(analyses: ImputationEstimates, level: float) -> pd.DataFrame:
    """For a single analysis, this only adds the interval."""
    check_level(level)
    estimates = analyses.estimates
    df = analyses.df
    m = len(analyses.estimates)
    mean = estimates.mean(axis=0)
    within = analyses.variances.mean(axis=0)
    between = (estimates - estimates[0]).var(axis=0, ddof=int(m > 1))
    added_variance = (1 + 1 / m) * between
    total = within + added_variance
    missing_fraction = added_variance / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        df = (
            _compute_barnard_rubin_df(missing_fraction**2 / (m - 1), missing_fraction, df)
            if m > 1
            else df
        )
        sd = np.sqrt(total)
        half_width = np.where(df == 0, np.inf, stdtrit(df, (1 + level) / 2) * sd)
        columns = {
            "mean": mean,
            "sd": sd,
            "lower": mean - half_width,
            "upper": mean + half_width,
            "df": df,
            "p_value": 2 * stdtr(df, -np.abs(mean / sd)),
            "fmi": missing_fraction + (1 - missing_fraction) * 2 / (df + 3),
            "riv": np.where(added_variance == 0, 0, added_variance / within),
            "lambda": missing_fraction,
            "within": within,
            "between": between,
        }
    return pd.DataFrame(columns, analyses.names)


def _compute_barnard_rubin_df(
    inverse_df: np.ndarray, missing_fraction: np.ndarray, df: np.ndarray
) -> np.ndarray:
    """Barnard and Rubin's degrees of freedom, from the inverse of those for a large sample."""
    observed_df = np.where(np.isinf(df), np.inf, (df + 1) / (df + 3) * df * (1 - missing_fraction))
    return 1 / (inverse_df + 1 / observed_df)


def compute_d1(estimates: np.ndarray, covariances: np.ndarray, df: float) -> pd.Series:
    m, k = estimates.shape
    whitened = _whiten_estimates(estimates, covariances.mean(axis=0))
    riv = (1 + 1 / m) * (whitened - whitened[0]).var(axis=0, ddof=1).mean()
    statistic = (whitened.mean(axis=0) ** 2).mean() / (1 + riv)
    return _build_test_result("D1", statistic, k, _compute_reiter_df(riv, k, m, df), riv)


def compute_wald_statistics(estimates: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Each data set's chi-squared statistic."""
    return (_whiten_estimates(estimates, covariances) ** 2).sum(axis=-1)


def compute_d2(statistics: np.ndarray, k: int) -> pd.Series:
    m = len(statistics)
    roots = np.sqrt(statistics)
    riv = (1 + 1 / m) * (roots - roots[0]).var(ddof=1)
    statistic = (statistics.mean() / k - (m + 1) / (m - 1) * riv) / (1 + riv)
    df = k ** (-3 / m) * (m - 1) * (1 + 1 / riv) ** 2 if riv else np.inf
    return _build_test_result("D2", statistic, k, df, riv)


def compute_d3(separate: np.ndarray, pooled: np.ndarray, k: int) -> pd.Series:
    """From each data set's likelihood ratio statistic, at its own estimates and the pooled ones."""
    m = len(separate)
    riv = (m + 1) / (k * (m - 1)) * (separate.mean() - pooled.mean())
    if not riv > -1:
        raise ModelError(
            "D3 fails here: the imputations differ too much for its estimate of the missing "
            "information. Use d1, or more imputations."
        )
    return _build_test_result(
        "D3", pooled.mean() / (k * (1 + riv)), k, _compute_large_sample_df(riv, k, m), riv
    )


def _whiten_estimates(estimates: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(np.linalg.cholesky(covariance), estimates[..., None])[..., 0]
    except np.linalg.LinAlgError:
        raise ModelError(
            "The covariance of the tested rows is not positive definite. Leave out any row that "
            "the others determine."
        ) from None


def _compute_large_sample_df(riv: float, k: int, m: int) -> float:
    """The degrees of freedom of Li, Raghunathan and Rubin."""
    t = k * (m - 1)
    if abs(riv) < 1e-12:
        return np.inf
    if t > 4:
        return 4 + (t - 4) * (1 + (1 - 2 / t) / riv) ** 2
    return t * (1 + 1 / k) * (1 + 1 / riv) ** 2 / 2


def _compute_reiter_df(riv: float, k: int, m: int, df: float) -> float:
    """Reiter's degrees of freedom, or outside their range Barnard and Rubin's correction."""
    t = k * (m - 1)
    large_sample_df = _compute_large_sample_df(riv, k, m)
    if np.isinf(df):
        return large_sample_df
    a = riv * t / max(t - 2, 1)
    adjusted_df = (df + 1) / (df + 3) * df
    c1 = adjusted_df - 2 * (1 + a)
    c2 = adjusted_df - 4 * (1 + a)
    if t <= 4 or c2 <= 0:
        return float(
            _compute_barnard_rubin_df(
                np.array(1 / large_sample_df), np.array(riv / (1 + riv)), np.array(df)
            )
        )
    terms = (
        c1 / ((1 + a) ** 2 * c2)
        + 8 * c1 / ((1 + a) * c2**2)
        + 4 / ((1 + a) * c2)
        + 4 / (c1 * c2)
        + 16 * c1 / c2**3
        + 8 / c2**2
    )
    return 4 + 1 / (1 / c2 + a**2 * terms / (t - 4))


def _build_test_result(name: str, statistic: float, k: int, df: float, riv: float) -> pd.Series:
    clipped = max(statistic, 0)
    p = chdtrc(k, k * clipped) if df > 1e10 else fdtrc(k, df, clipped)
    entries = {"F": statistic, "df1": k, "df2": df, "p_value": p, "riv": riv}
    return pd.Series(entries, name=name, dtype=float)
