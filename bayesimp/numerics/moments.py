"""The shape of one sample, without the overhead of `scipy.stats`. Both are NaN for a constant."""

import numpy as np


def compute_skewness(x: np.ndarray) -> float:
    deviations = x - x.mean()
    squares = deviations * deviations
    with np.errstate(all="ignore"):
        return float(squares @ deviations / len(x) / squares.mean() ** 1.5)


def compute_kurtosis(x: np.ndarray) -> float:
    """The excess over that of a normal distribution."""
    squares = (x - x.mean()) ** 2
    with np.errstate(all="ignore"):
        return float(squares @ squares / len(x) / squares.mean() ** 2 - 3)
