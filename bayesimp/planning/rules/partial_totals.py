"""Totals that were computed from their observed parts alone, as pandas does by default.

Such a total says nothing about a missing part. Solving for the part would give 0, or the mean of
the others.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from bayesimp.planning.possible_values import find_lattice_step

MIN_AGREEING_FRACTION = 0.9
# The probability that true totals agree with the partial ones so often.
SIGNIFICANCE_LEVEL = 0.01


def count_partial_totals(total: np.ndarray, parts: Sequence[np.ndarray]) -> int:
    """The number of rows whose `total`, a linear function of `parts`, ignores the missing ones."""
    matrix = np.transpose(parts)[~np.isnan(total)]
    total = total[~np.isnan(total)]
    is_missing = np.isnan(matrix)
    is_complete = ~is_missing.any(axis=1)
    is_partial = ~is_complete & ~is_missing.all(axis=1)
    if not is_partial.any() or is_complete.sum() < len(parts) + 2:
        return 0
    design = np.c_[np.ones(is_complete.sum()), matrix[is_complete]]
    coefficients = np.linalg.lstsq(design, total[is_complete])[0]
    # One part is the total minus the others, which would pass the test too.
    if (coefficients[1:][is_missing[is_partial].any(axis=0)] < 0).any():
        return 0
    fit_error = np.abs(design @ coefficients - total[is_complete]).max()
    tolerance = (min(find_lattice_step(np.unique(total)), 1) + fit_error) / 2 + 1e-6 * total.std()
    # Under the null hypothesis, the complete rows would agree as often if they lacked those parts.
    masked = np.where(np.resize(is_missing[is_partial], design[:, 1:].shape), np.nan, design[:, 1:])

    def find_agreeing_rows(cells: np.ndarray, totals: np.ndarray, is_prorated: bool) -> np.ndarray:
        fill = np.nanmean(cells, axis=1, keepdims=True) if is_prorated else 0.0
        computed = coefficients[0] + np.where(np.isnan(cells), fill, cells) @ coefficients[1:]
        return np.abs(computed - totals) <= tolerance

    for is_prorated in (False, True):
        agrees = find_agreeing_rows(matrix[is_partial], total[is_partial], is_prorated)
        null_count = find_agreeing_rows(masked, total[is_complete], is_prorated).sum()
        null_rate = (null_count + 0.5) / (len(masked) + 1)
        p_value = bdtrc(agrees.sum() - 1, len(agrees), null_rate)
        if agrees.mean() >= MIN_AGREEING_FRACTION and p_value < SIGNIFICANCE_LEVEL:
            return int(agrees.sum())
    return 0
