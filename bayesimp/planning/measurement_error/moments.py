"""Moment estimates of a numeric column's error: its proxies, and whether its size is possible."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from bayesimp.data.recordings import Recording
from bayesimp.data.table import Table
from bayesimp.errors import DataError
from bayesimp.formula.expression_analysis import Interval

# The rows with two recordings, or with a recording and the true value, that an estimate needs.
MIN_PAIRED_ROWS = 5
# A proxy keeps at least this proportion of the recordings' variance.
MIN_PROXY_RELIABILITY = 0.05
# The level at which the recordings vary less, given the outcome, than the error alone would.
EXCESS_ERROR_LEVEL = 1e-3
MIN_ROWS_PER_PREDICTOR = 10


def _get_recorded_rows(recording: Recording, table: Table) -> np.ndarray:
    is_cell = table.get_representative_mask(recording.column)
    return is_cell & ~np.isnan(table.values[recording.mean_column])


def _get_scales(recording: Recording, table: Table) -> np.ndarray:
    return table.values.get(recording.scale_column, np.ones(len(table)))


def _get_validated_pairs(recording: Recording, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The true values and mean recordings of the rows with both, on the scale of the error."""
    true_values = table.values[recording.column]
    rows = _get_recorded_rows(recording, table) & ~np.isnan(true_values)
    true_values = np.log(true_values[rows]) if recording.is_log else true_values[rows]
    return true_values, table.values[recording.mean_column][rows]


def estimate_sigma(recording: Recording, table: Table) -> float:
    """The SD of one recording's error, or 1 if a column has each row's SD."""
    if recording.sd is not None:
        return 1.0 if isinstance(recording.sd, str) else recording.sd
    if recording.replicates:
        rows = _get_recorded_rows(recording, table)
        df = table.values[recording.df_column][rows]
        _check_pair_count(recording, int((df > 0).sum()), "a second recording")
        variance = table.values[recording.squares_column][rows].sum() / df.sum()
    else:
        true_values, means = _get_validated_pairs(recording, table)
        variance = means.var() * (1 - stats.linregress(true_values, means).rvalue ** 2)
    if variance <= 1e-12 * np.nanvar(table.values[recording.mean_column]):
        raise DataError(
            f"The measurements of {recording.column!r} agree exactly wherever there are two, so "
            "they show no error. Remove it from measurement_error, or check for a copied column."
        )
    return float(np.sqrt(variance))


def _check_pair_count(recording: Recording, count: int, other: str) -> None:
    if count < MIN_PAIRED_ROWS:
        raise DataError(
            f"Only {count} recorded values of {recording.column!r} have {other}, and estimating "
            f"the error takes {MIN_PAIRED_ROWS}. Give its sd instead."
        )


def fit_proxies(recording: Recording, table: Table, bounds: Interval) -> Recording:
    """`recording`, with proxies that have about the mean and the variance of the true values."""
    name = recording.column
    rows = _get_recorded_rows(recording, table)
    means = table.values[recording.mean_column][rows]
    if recording.validation:
        true_values, paired_means = _get_validated_pairs(recording, table)
        _check_pair_count(recording, len(true_values), f"a value in {recording.validation!r}")
        if np.ptp(true_values) == 0 or np.ptp(paired_means) == 0:
            raise DataError(
                f"{name!r} or {recording.validation!r} is constant in the rows that have both, so "
                "they show no calibration. Validate rows with different values."
            )
        line = stats.linregress(paired_means, true_values)
        centre = line.intercept + line.slope * means.mean()
        variance = line.slope**2 * means.var() + true_values.var() * (1 - line.rvalue**2)
        slope = np.copysign(np.sqrt(variance / means.var()), line.slope)
    else:
        error_sds = estimate_sigma(recording, table) * _get_scales(recording, table)[rows]
        centre = means.mean()
        slope = np.sqrt(max(1 - np.mean(error_sds**2) / means.var(), MIN_PROXY_RELIABILITY))
    intercept = centre - slope * means.mean()
    recording = replace(recording, proxy_intercept=float(intercept), proxy_slope=float(slope))
    proxies = recording.compute_proxies(table.values)
    inside = proxies[(proxies > bounds[0]) & (proxies < bounds[1])]
    if len(inside) < rows.sum() / 2:
        raise DataError(
            f"Most recordings of {name!r} are outside ({bounds[0]:g}, {bounds[1]:g}), where its "
            "bounds or its family put the true value. Check those."
        )
    return replace(recording, proxy_limits=(float(inside.min()), float(inside.max())))


def check_error_sizes(table: Table, outcomes: Collection[str]) -> None:
    for recording in table.recordings:
        if recording.sd is not None or recording.replicates:
            _check_error_size(recording, table, outcomes)


def _check_error_size(recording: Recording, table: Table, outcomes: Collection[str]) -> None:
    """Given any other columns, the recordings must vary more than their error does.

    Given `outcomes` the true value may vary little, so the deficit must then be significant. So
    must that of an outcome itself, whose true value may have no residual, as in a meta-analysis.
    """
    name = recording.column
    sigma = estimate_sigma(recording, table)
    others = [n for n, column in table.columns.items() if n != name and not column.derived]
    covariates = [other for other in others if other not in outcomes]
    own_level = EXCESS_ERROR_LEVEL if name in outcomes else None
    for predictors, level in ((), own_level), (covariates, own_level), (others, EXCESS_ERROR_LEVEL):
        ratio, df = _compute_variance_ratio(recording, table, sigma, predictors)
        sigma_df = 1e9
        if recording.sd is None:
            sigma_df = table.values[recording.df_column][table.get_representative_mask(name)].sum()
        if ratio > (1 if level is None else stats.f.ppf(level, df, sigma_df)):
            continue
        cause = f"The error SD of {name!r}, {sigma:.3g},"
        remedy = "Check that sd is an SD, not a variance, and is in the column's units"
        if isinstance(recording.sd, str):
            cause = f"The error SD of {name!r} in {recording.sd!r}"
        elif recording.sd is None:
            cause = f"The error SD of {name!r} that its replicates show, {sigma:.3g},"
            remedy = "Check that the replicates measure the same quantity in the same units"
        condition = "Given the other columns, the" if predictors else "The"
        raise DataError(
            f"{cause} is too large for the data. {condition} recordings' SD is "
            f"{np.sqrt(ratio):.0%} of what the error alone would give, which leaves no variance "
            f"for the true value. {remedy}{' on the log scale' * recording.is_log}."
        )


def _compute_variance_ratio(
    recording: Recording, table: Table, sigma: float, predictors: Sequence[str]
) -> tuple[float, int]:
    """The residual variance of the mean recordings over that of their error, and its df."""
    rows = _get_recorded_rows(recording, table)
    columns = [np.ones(rows.sum())]
    for name in predictors:
        values = table.proxy_table.values[name][rows]
        is_observed = ~np.isnan(values)
        if table.columns[name].levels:
            columns += [1.0 * (values == code) for code in np.unique(values[is_observed])[1:]]
        elif is_observed.any() and (sd := values[is_observed].std()) > 0:
            columns.append(np.nan_to_num(values - values[is_observed].mean()) / sd)
    if MIN_ROWS_PER_PREDICTOR * len(columns) > rows.sum():
        del columns[1:]
    error_sds = sigma * _get_scales(recording, table)[rows]
    design = np.transpose(columns) / error_sds[:, None]
    y = table.values[recording.mean_column][rows] / error_sds
    coefficients, _, rank, _ = np.linalg.lstsq(design, y)
    df = len(y) - int(rank)
    return float(((y - design @ coefficients) ** 2).sum() / df), df
