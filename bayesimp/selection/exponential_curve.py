"""The exponential curve in one predictor that best explains some residuals.

A natural spline is linear beyond the observed values. Where a predictor's extreme values are mostly
missing and the true curve keeps bending, a spline pushes their imputations too far out.
"""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.planning.specification_tests import is_right_skewed

# The magnitude of the rate, for each SD of the predictor.
RATE_RANGE = 0.1, 2.0


def fit_exponential_term(name: str, x: np.ndarray, basis: np.ndarray, residuals: np.ndarray) -> str:
    """The text of `exp(rate * (x - centre))` at the least-squares rate, given orthonormal `basis`.

    The curve never rises towards a long tail of `x`, where it could overflow.
    """
    scale = x.std()
    centre = round(float(x.mean()), 2 - math.floor(math.log10(scale)))
    standardized = (x - centre) / scale

    def compute_loss(rate: float) -> float:
        term = np.exp(rate * standardized)
        term -= basis @ (basis.T @ term)
        return -float((term @ residuals) ** 2 / max(term @ term, 1e-300))

    fits = [
        minimize_scalar(compute_loss, bounds=np.sort(sign * np.array(RATE_RANGE)))
        for sign in (1, -1)
        if not is_right_skewed(sign * x)
    ]
    rate = min(fits, key=lambda fit: fit.fun).x / scale
    sign = "-" if centre >= 0 else "+"
    return f"exp({rate:.4g} * ({quote_if_needed(name)} {sign} {abs(centre)}))"
