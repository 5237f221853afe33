"""R-hat and effective sample sizes (Vehtari and others, 2021), for many quantities at once.

The figures are ArviZ's. It loops over the quantities, which would cost more than a small fit.
Draws are shaped (quantities, chains, draws).
"""

from functools import lru_cache

import numpy as np
from scipy import fft, special


def _split_chains(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)


@lru_cache(maxsize=4)
def _compute_normal_scores(count: int) -> np.ndarray:
    """The score of each rank from 1 to `count`, in steps of a half."""
    return special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _rank_normalize(draws: np.ndarray) -> np.ndarray:
    """Normal scores, of the mean rank where draws tie. One NaN makes its quantity's all NaN."""
    flat = draws.reshape(len(draws), -1)
    count = flat.shape[-1]
    order = flat.argsort(axis=-1)
    order += count * np.arange(len(flat))[:, None]
    ordered = flat.take(order)
    is_first = np.ones(flat.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=flat.size)
    tie_scores = _compute_normal_scores(count)[2 * (starts % count) + lengths - 1]
    scores = np.empty(flat.size)
    scores[order.ravel()] = tie_scores.repeat(lengths)
    scores.reshape(flat.shape)[np.isnan(ordered[:, -1])] = np.nan
    return scores.reshape(draws.shape)


def _compute_r_hat(draws: np.ndarray) -> np.ndarray:
    length = draws.shape[-1]
    within = draws.var(axis=-1, ddof=1).mean(axis=-1)
    with np.errstate(all="ignore"):
        return np.sqrt(draws.mean(axis=-1).var(axis=-1, ddof=1) / within + (length - 1) / length)


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence over pairs of autocorrelations."""
    chain_count, length = draws.shape[-2:]
    means = draws.mean(axis=-1, keepdims=True)
    fft_size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - means, fft_size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=-2)
    covariance = fft.irfft(power, fft_size)[:, :length] / length
    variance = covariance[:, :1] + means.var(axis=-2, ddof=1)
    with np.errstate(all="ignore"):
        rho = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    rho[:, 0] = 1
    max_pairs = max((length - 1) // 2, 1)
    even = rho[:, 0 : 2 * max_pairs : 2]
    pairs = even + rho[:, 1 : 2 * max_pairs : 2]
    pair_count = np.minimum(
        np.cumprod(pairs > 0, axis=-1).sum(axis=-1, keepdims=True), max_pairs - 1
    )
    monotone = np.minimum.accumulate(pairs, axis=-1) * (np.arange(max_pairs) < pair_count)
    last = np.take_along_axis(even, pair_count, -1)[:, 0]
    last = np.where(np.take_along_axis(pairs, pair_count, -1)[:, 0] >= 0, last, np.maximum(last, 0))
    autocorrelation_time = np.maximum(
        2 * monotone.sum(axis=-1) - 1 + last, 1 / np.log10(chain_count * length)
    )
    return chain_count * length / np.where(variance[:, 0] > 0, autocorrelation_time, 1.0)


def r_hat(draws: np.ndarray) -> np.ndarray:
    """The larger of the rank-normalised split R-hats of the draws and of their spread."""
    halves = _split_chains(draws)
    folded = np.abs(halves - np.median(halves, axis=(-2, -1), keepdims=True))
    return np.fmax(_compute_r_hat(_rank_normalize(halves)), _compute_r_hat(_rank_normalize(folded)))


def ess_bulk(draws: np.ndarray) -> np.ndarray:
    return _compute_ess(_rank_normalize(_split_chains(draws)))


def ess_tail(draws: np.ndarray) -> np.ndarray:
    quantiles = np.quantile(draws, [0.05, 0.95], axis=(-2, -1), keepdims=True)
    return np.minimum(
        *(_compute_ess(_split_chains(draws <= quantile).astype(float)) for quantile in quantiles)
    )
