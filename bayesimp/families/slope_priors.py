"""The default prior of a predictor's slopes, invariant to units and reference levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import linalg

from bayesimp.families.parameters import Parameter, RegressionData
from bayesimp.families.priors import Prior
from bayesimp.numerics.collinearity import compute_partial_sds
from bayesimp.numerics.design_precision import (
    compute_pooling_precision,
    compute_sparse_precision,
    compute_typical_distances,
)
from bayesimp.numerics.linear_algebra import select_matrix_rows

# The prior SDs of a slope, in large effects for each SD of its term.
SLOPE_PRIOR_SCALE = 2.5
UNPAIRED_SLOPE_PRIOR_SCALE = 0.25  # for a term that is never observed with the response
# The prior SD of a rare level's effect, which is that of a balanced indicator's.
CELL_PRIOR_SCALE = 2 * SLOPE_PRIOR_SCALE
# With fewer observed rows than this for each slope, a covariate's conditional is shrunk.
MIN_ROWS_PER_SLOPE = 5
# A slope whose prior correlations are all smaller than this has an independent prior.
MIN_PRIOR_CORRELATION = 0.1


@dataclass(frozen=True)
class SlopePriors:
    """A slope for each feature, under the feature's name.

    `pooled_mask` marks the features whose slopes the data do not identify, and `pooling_sd` is the
    prior SD of an unobserved level's deviation from the others. `unpaired_mask` marks the features
    that are never observed with the response.
    """

    parameters: tuple[Parameter, ...]
    pooled_mask: np.ndarray
    pooling_sd: float
    unpaired_mask: np.ndarray
    notes: tuple[str, ...] = ()


def build_slope_priors(data: RegressionData, row_mask: np.ndarray | None = None) -> SlopePriors:
    """`row_mask` marks the observed rows that inform these slopes, by default all."""
    if data.ridge_scales:
        return _build_partly_shrunk_priors(data, row_mask)
    row_count, slope_count = data.observed.shape
    is_informative = data.observed_mask.copy()
    is_informative[data.observed_mask] = True if row_mask is None else row_mask
    is_informative |= data.censored_mask
    observed = select_matrix_rows(data.cell_features, is_informative)
    is_unpaired = np.isnan(observed).all(axis=0) & (not data.is_outcome)
    is_pooled = np.zeros(slope_count, bool)
    if data.has_shrinkage or not slope_count:
        return SlopePriors(_build_shrunk_slopes(data), is_pooled, 0.0, is_unpaired)
    if not data.is_outcome and row_count < MIN_ROWS_PER_SLOPE * slope_count and slope_count > 4:
        return _build_narrow_priors(data, observed, is_unpaired)

    precision = np.zeros((slope_count, slope_count))
    pooling_sd = 0.0
    if not (data.is_outcome or is_informative.all() or is_unpaired.all()):
        paired = np.flatnonzero(~is_unpaired)
        selected = paired if is_unpaired.any() else slice(None)  # a slice copies nothing
        precision[np.ix_(paired, paired)], is_pooled[paired] = compute_pooling_precision(
            observed[:, selected],
            data.filled_cell_features[:, selected],
            ~is_informative,
            [data.features[index].expr.columns for index in paired],
            data.is_centred,
        )
    if is_pooled.any():
        pooling_sd = _estimate_pooling_sd(data, is_pooled)
        precision /= pooling_sd**2
    # Only a linear model of uncensored values has a likelihood that bounds every effect.
    if not data.is_linear or data.censored_mask.any():
        columns = frozenset().union(*(feature.expr.columns for feature in data.features))
        filled = select_matrix_rows(data.filled_cell_features, is_informative)
        sparse_precision = compute_sparse_precision(observed, filled, data.is_centred, len(columns))
        precision += sparse_precision / (CELL_PRIOR_SCALE * data.effect_scale) ** 2

    if data.is_outcome:
        sds = compute_partial_sds(data.observed, data.filled, data.is_centred)
    elif is_pooled.any() or data.censored_mask.any():
        sds = _compute_predictor_sds(data.cell_features, data.filled_cell_features, data.is_centred)
    else:
        sds = _compute_predictor_sds(data.observed, data.filled, data.is_centred)
    scales = SLOPE_PRIOR_SCALE * data.effect_scale / sds
    if is_unpaired.any():
        scales[is_unpaired] = _compute_unpaired_scales(data)[is_unpaired]
    parameters = _build_correlated_slopes(data, scales, precision)
    return SlopePriors(parameters, is_pooled, pooling_sd, is_unpaired)


def replace_slope_priors(
    parameters: Sequence[Parameter], data: RegressionData, row_mask: np.ndarray
) -> list[Parameter]:
    """`parameters` for a first predictor that only the observed rows in `row_mask` inform."""
    replaced = list(parameters)
    slopes = build_slope_priors(data, row_mask).parameters
    for index, slope in enumerate(slopes, start=data.has_intercept):
        replaced[index] = replace(slope, name=parameters[index].name)
    return replaced


def build_decorrelation_matrix(parameters: Sequence[Parameter]) -> np.ndarray:
    """The map to values that are independent under the prior, each with its parameter's `prior`.

    A prior that the user gave is independent of the others, which keep their marginal.
    """
    correlations = np.eye(len(parameters))
    for index, parameter in enumerate(parameters):
        start = index - len(parameter.prior_correlations)
        correlations[index, start:index] = parameter.prior_correlations
    correlations += np.tril(correlations, -1).T
    is_default = np.array([parameter.has_default_prior for parameter in parameters])
    indices = np.flatnonzero(is_default & (np.count_nonzero(correlations, axis=0) > 1))
    block = np.ix_(indices, indices)
    scales = np.array([parameters[index].prior.kernel.scale for index in indices.tolist()])
    matrix = np.eye(len(parameters))
    matrix[block] = linalg.solve_triangular(
        np.linalg.cholesky(correlations[block]), np.diag(1 / scales), lower=True
    )
    matrix[indices] *= scales[:, None]
    return matrix


def _build_slopes(data: RegressionData, priors: Sequence[Prior]) -> tuple[Parameter, ...]:
    pairs = zip(data.features, priors, strict=True)
    return tuple(Parameter(feature.name, prior, True, 0.0) for feature, prior in pairs)


def _make_normal_prior(scale: float) -> Prior:
    return Prior.from_arguments("Normal", mu=0, sigma=scale)


def _build_shrunk_slopes(data: RegressionData) -> tuple[Parameter, ...]:
    sds = _compute_marginal_sds(data.filled, data.is_centred)
    if not data.is_linear:
        sds = np.maximum(sds, compute_typical_distances(data.filled) / 2)
    scales = SLOPE_PRIOR_SCALE * data.effect_scale / sds
    return _build_slopes(data, [_make_normal_prior(scale) for scale in scales])


def _build_partly_shrunk_priors(data: RegressionData, row_mask: np.ndarray | None) -> SlopePriors:
    """Ridge priors for the columns in `data.ridge_scales`, and the defaults for the others.

    A factor's levels are exchangeable, so their contrasts with the first have a correlation of 1/2.
    """
    columns = [min(feature.expr.columns, default="") for feature in data.features]
    is_default = np.array([name not in data.ridge_scales for name in columns])
    defaults = build_slope_priors(data.select_features(is_default), row_mask)
    parameters = _reindex_slopes(defaults.parameters, np.flatnonzero(is_default))
    sds = _compute_marginal_sds(data.filled_cell_features, True)
    for name in data.ridge_scales.keys() & set(columns):
        scale = data.ridge_scales[name]
        indices = [index for index, column in enumerate(columns) if column == name]
        prior = _make_normal_prior(scale * (np.sqrt(2) if indices[1:] else 1 / sds[indices[0]]))
        for position, index in enumerate(indices):
            parameters[index] = Parameter(
                data.features[index].name, prior, True, 0.0, prior_correlations=(0.5,) * position
            )
    masks = np.zeros((2, len(columns)), bool)
    masks[:, is_default] = defaults.pooled_mask, defaults.unpaired_mask
    return replace(
        defaults,
        parameters=tuple(parameters[index] for index in range(len(columns))),
        pooled_mask=masks[0],
        unpaired_mask=masks[1],
    )


def _reindex_slopes(slopes: Sequence[Parameter], indices: np.ndarray) -> dict[int, Parameter]:
    """`slopes` by their `indices`, with a prior correlation of 0 for each index that is skipped."""
    reindexed = {}
    for position, (index, slope) in enumerate(zip(indices.tolist(), slopes, strict=True)):
        lags = index - indices[position - len(slope.prior_correlations) : position]
        correlations = np.zeros(lags.max(initial=0))
        correlations[-lags] = slope.prior_correlations
        reindexed[index] = replace(slope, prior_correlations=tuple(correlations.tolist()))
    return reindexed


def _compute_unpaired_scales(data: RegressionData) -> np.ndarray:
    sds = np.maximum(
        _compute_marginal_sds(data.filled_cell_features, data.is_centred),
        compute_typical_distances(data.filled_cell_features) / 2,
    )
    return UNPAIRED_SLOPE_PRIOR_SCALE * data.effect_scale / sds


def _build_narrow_priors(
    data: RegressionData, observed: np.ndarray, is_unpaired: np.ndarray
) -> SlopePriors:
    """These pool all levels. A slope that no row informs has light tails."""
    row_count, slope_count = data.observed.shape
    sds = _compute_marginal_sds(data.filled, data.is_centred)
    scales = 1.5 * data.effect_scale / (sds * np.sqrt(slope_count))
    ranges = np.ptp(data.filled_cell_features, axis=0)
    is_pooled = (np.fmax.reduce(observed) == np.fmin.reduce(observed)) & (ranges > 0)
    priors = [Prior.from_arguments("StudentT", nu=2, mu=0, sigma=scale) for scale in scales]
    for index in np.flatnonzero(is_pooled):
        priors[index] = _make_normal_prior(data.effect_scale / ranges[index])
    for index in np.flatnonzero(is_unpaired):
        priors[index] = _make_normal_prior(_compute_unpaired_scales(data)[index])
    note = f"With {row_count} rows for {slope_count} slopes, their priors are narrow."
    parameters = _build_slopes(data, priors)
    return SlopePriors(parameters, is_pooled, data.effect_scale, is_unpaired, (note,))


def _estimate_pooling_sd(data: RegressionData, is_pooled: np.ndarray) -> float:
    """The SD between the observed levels, with one more level at a distance of a large effect."""
    if not data.is_linear:
        return data.effect_scale
    y = data.y - data.offset
    y = y - y.mean()
    variances = []
    for term in {feature.expr.columns for feature in compress(data.features, is_pooled)}:
        matrix = data.filled[:, [feature.expr.columns == term for feature in data.features]]
        matrix = (matrix - matrix.mean(axis=0)) / _compute_marginal_sds(matrix, True)
        slopes, _, rank, _ = np.linalg.lstsq(matrix, y, rcond=1e-7)
        variances.append((matrix @ slopes).var() + data.effect_scale**2 / (rank + 1))
    return float(np.sqrt(max(variances)))


def _build_correlated_slopes(
    data: RegressionData, scales: np.ndarray, precision: np.ndarray
) -> tuple[Parameter, ...]:
    """The product of independent normal priors with these `scales`, and one with `precision`."""
    identity = np.eye(len(scales))
    covariance = np.linalg.inv(identity + precision * np.outer(scales, scales))
    sds = np.sqrt(np.diag(covariance))
    correlations = covariance / np.outer(sds, sds)
    is_correlated = np.abs(correlations - identity).max(axis=0) > MIN_PRIOR_CORRELATION
    correlations *= np.outer(is_correlated, is_correlated)
    slopes = _build_slopes(data, [_make_normal_prior(scale) for scale in scales * sds])
    first = is_correlated.argmax()
    return tuple(
        replace(slope, prior_correlations=tuple(correlations[index, first:index].tolist()))
        if is_correlated[index]
        else slope
        for index, slope in enumerate(slopes)
    )


def _compute_marginal_sds(filled: np.ndarray, is_centred: bool) -> np.ndarray:
    marginal_sds = filled.std(axis=0) if is_centred else np.sqrt((filled**2).mean(axis=0))
    return np.where(
        marginal_sds > 1e-13 * np.abs(filled).max(axis=0), marginal_sds, 1 + np.abs(filled[0])
    )


def _compute_predictor_sds(
    observed: np.ndarray, filled: np.ndarray, is_centred: bool
) -> np.ndarray:
    """As `compute_partial_sds`, for predictors that may be collinear without harm."""
    marginal_sds = _compute_marginal_sds(filled, is_centred)
    if len(observed) < MIN_ROWS_PER_SLOPE * observed.shape[1]:
        return marginal_sds
    partial_sds = compute_partial_sds(observed, filled, is_centred)
    return np.where(
        partial_sds > 1e-5 * marginal_sds, np.minimum(partial_sds, marginal_sds), marginal_sds
    )
