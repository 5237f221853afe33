"""A change in the odds of a success, applied to imputed binomial counts."""

import numpy as np
from scipy import stats


def shift_successes(
    successes: np.ndarray,
    trials: np.ndarray,
    probabilities: np.ndarray,
    delta: np.ndarray,
    uniforms: np.ndarray,
) -> np.ndarray:
    """Turn failures into successes at random if `delta` is positive, and the reverse if negative.

    A binomial count with these `probabilities` becomes one whose log odds are `delta` higher. On
    the same `uniforms`, the result is monotone in `delta`.
    """
    is_increase = delta > 0
    candidate_counts = np.where(is_increase, trials - successes, successes)
    gain = np.where(is_increase, probabilities, 1 - probabilities) * np.expm1(
        np.minimum(np.abs(delta), 100)
    )
    changed_counts = np.maximum(stats.binom.ppf(uniforms, candidate_counts, gain / (1 + gain)), 0)
    return successes + np.sign(delta) * changed_counts
