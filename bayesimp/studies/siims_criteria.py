"""The criteria by which SIIMS compares imputation models (Fischer, 2023, section 3.2).

Smaller values are better.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from sklearn.preprocessing import SplineTransformer

from bayesimp.studies.chained_equations import ImputationStep

_PROPENSITY_STRATUM_COUNT = 4
_SPLINE_KNOT_COUNT = 3
_DENSITY_BIN_COUNT = 1024
# The density grid extends this many bandwidths beyond the samples.
_DENSITY_MARGIN = 4


def compute_prediction_error(step: ImputationStep, draws: np.ndarray) -> float:
    """Equations 3.2 and 3.8. `draws` is shaped (draws, observed rows)."""
    y = step.y[step.observed_rows]
    if step.is_discrete:
        return float((draws != y).mean())
    return float(((draws.mean(axis=0) - y) ** 2).mean())


def compute_dissimilarity(
    step: ImputationStep, imputations: np.ndarray, propensity: np.ndarray
) -> float:
    """The distance between observed and imputed values, given the response `propensity`."""
    observed = step.y[step.observed_rows]
    observed_propensity = propensity[step.observed_rows]
    missing_propensity = propensity[step.missing_rows]
    if not step.is_discrete:
        return compute_hellinger_distance(
            _compute_spline_residuals(observed, observed_propensity),
            _compute_spline_residuals(imputations, missing_propensity),
        )
    # Equation 3.9. A stratum without observed or without missing rows has no difference.
    observed_strata = np.ceil(observed_propensity * _PROPENSITY_STRATUM_COUNT)
    missing_strata = np.ceil(missing_propensity * _PROPENSITY_STRATUM_COUNT)
    classes = np.unique(observed)
    distance = 0.0
    for stratum in np.intersect1d(observed_strata, missing_strata):
        observed_proportions = (observed[observed_strata == stratum, None] == classes).mean(axis=0)
        imputed_proportions = (imputations[missing_strata == stratum, None] == classes).mean(axis=0)
        distance += np.abs(observed_proportions - imputed_proportions).sum()
    return distance


def combine_criteria(
    prediction_errors: np.ndarray, dissimilarities: np.ndarray, mse_weight: float
) -> np.ndarray:
    """Equation 3.7: a weighted sum of the criteria, each standardized over the models."""
    prediction_scores, dissimilarity_scores = (
        (values - values.mean()) / (values.std(ddof=1) or 1.0)
        for values in (prediction_errors, dissimilarities)
    )
    return mse_weight * prediction_scores + (1 - mse_weight) * dissimilarity_scores


def compute_hellinger_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 3.3, for binned Gaussian kernel density estimates with Scott's bandwidth."""
    bandwidths = [sample.std() * len(sample) ** -0.2 for sample in (first, second)]
    margin = _DENSITY_MARGIN * max(bandwidths)
    pooled = np.concatenate([first, second])
    edges = np.histogram_bin_edges(
        pooled, _DENSITY_BIN_COUNT, (pooled.min() - margin, pooled.max() + margin)
    )
    first_masses, second_masses = (
        gaussian_filter1d(
            np.histogram(sample, edges)[0] / len(sample), max(bandwidth / (edges[1] - edges[0]), 1)
        )
        for sample, bandwidth in zip((first, second), bandwidths, strict=True)
    )
    return float(np.sqrt(max(1 - np.sqrt(first_masses * second_masses).sum(), 0)))


def _compute_spline_residuals(values: np.ndarray, propensity: np.ndarray) -> np.ndarray:
    """The residuals of a cubic regression spline in `propensity` (equations 3.4 and 3.5)."""
    residuals = values - values.mean()
    if not np.ptp(propensity):
        return residuals
    basis = SplineTransformer(n_knots=_SPLINE_KNOT_COUNT).fit_transform(propensity[:, None])
    return residuals - basis @ np.linalg.lstsq(basis, residuals)[0]
