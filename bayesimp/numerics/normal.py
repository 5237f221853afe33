"""The standard normal distribution's constant, and its scores for ranks."""

import numpy as np
from scipy import special

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


def compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Van der Waerden's scores. Tied values share that of their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return special.ndtri((counts.cumsum() - (counts - 1) / 2) / (len(values) + 1))[inverse]
