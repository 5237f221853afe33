"""Estimates and covariances from each completed data set, in whatever form they are given."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.errors import ModelError

_INPUT_FORMATS_HINT = (
    "Give a list with one entry for each completed data set: statsmodels results, tables with the "
    "columns mean and sd, or estimates together with their covariances."
)


@dataclass(frozen=True, eq=False)
class ImputationEstimates:
    """Arrays run over data sets, then rows. `df` is each row's complete-data value.

    `covariances` is None if only variances were given, and `fits` is empty unless they were.
    """

    names: pd.Index
    estimates: np.ndarray
    variances: np.ndarray
    covariances: np.ndarray | None
    df: np.ndarray
    fits: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class _SingleEstimate:
    """`covariance` is a matrix, or a vector of variances."""

    names: pd.Index
    estimates: np.ndarray
    covariance: np.ndarray
    df: Any = np.inf


def to_entry_list(value: Any, hint: str = "") -> list[Any]:
    """The entries of a list or array, or the rows of a table."""
    if isinstance(value, pd.DataFrame):
        return [row for _, row in value.iterrows()]
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ModelError(f"Cannot pool a {type(value).__name__}. {hint or _INPUT_FORMATS_HINT}")
    return list(value)


def parse_analyses(results: Any, covariances: Any = None, df: Any = None) -> ImputationEstimates:
    entries = to_entry_list(results)
    fits = ()
    if not entries:
        raise ModelError(f"There is nothing to pool. {_INPUT_FORMATS_HINT}")
    if covariances is not None:
        covariance_entries = to_entry_list(covariances)
        if len(covariance_entries) != len(entries):
            raise ModelError(
                f"There are {len(entries)} sets of estimates and {len(covariance_entries)} "
                "covariances. Give one of each for every completed data set."
            )
        parts = list(map(_parse_estimates, entries, covariance_entries, strict=True))
    elif all(isinstance(entry, pd.DataFrame) for entry in entries):
        parts = list(map(_parse_table, entries))
    elif all(hasattr(entry, "params") and hasattr(entry, "cov_params") for entry in entries):
        parts = list(map(_parse_statsmodels_result, entries))
        fits = tuple(entries)  # type: ignore[assignment]
    elif all(isinstance(entry, tuple) and len(entry) == 2 for entry in entries):
        parts = [_parse_estimates(*entry) for entry in entries]
    else:
        raise ModelError(
            f"Cannot pool a list of {type(entries[0]).__name__}. {_INPUT_FORMATS_HINT}"
        )
    names = parts[0].names
    parts = [_align_rows(part, names, number) for number, part in enumerate(parts, start=1)]
    has_matrices = all(part.covariance.ndim == 2 for part in parts)
    variances = np.array(
        [
            part.covariance.diagonal() if part.covariance.ndim == 2 else part.covariance
            for part in parts
        ]
    )
    complete_data_df = np.min([np.broadcast_to(part.df, len(names)) for part in parts], axis=0)
    if df is not None and not (isinstance(df, Real) and not isinstance(df, bool) and float(df) > 0):
        raise ModelError(f"df is the degrees of freedom with complete data, above 0; got {df!r}.")
    return ImputationEstimates(
        names,
        np.array([part.estimates for part in parts]),
        variances,
        np.array([part.covariance for part in parts]) if has_matrices else None,
        complete_data_df.astype(float) if df is None else np.full(len(names), float(df)),
        fits,
    )


def check_estimates(analyses: ImputationEstimates) -> None:
    problems = {
        "has no finite estimate": ~np.isfinite(analyses.estimates),
        "has no finite variance": ~np.isfinite(analyses.variances),
        "has a negative variance": analyses.variances < 0,
        "has no degrees of freedom": ~(analyses.df > 0)[None],
    }
    for problem, mask in problems.items():
        for index, row in np.argwhere(mask)[:1]:
            raise ModelError(
                f"Analysis {index + 1} {problem} for {analyses.names[row]!r}. Check that it "
                "converged, or use a simpler model."
            )


def _to_float_array(value: Any, description: str) -> np.ndarray:
    try:
        return np.asarray(value, float)
    except TypeError, ValueError:
        raise ModelError(f"The {description} must be numbers. {_INPUT_FORMATS_HINT}") from None


def _parse_table(table: pd.DataFrame) -> _SingleEstimate:
    if not {"mean", "sd"} <= set(table.columns):
        raise ModelError(
            "Each analysis must be a DataFrame with the columns mean and sd. If these are "
            "completed data, analyse each one first."
        )
    mean, sd, df = (_to_float_array(table.get(name, np.inf), name) for name in ("mean", "sd", "df"))
    return _SingleEstimate(table.index, mean, sd * np.abs(sd), df)


def _parse_estimates(estimates: Any, covariance: Any) -> _SingleEstimate:
    estimates, covariance = (
        pd.Series(v) if isinstance(v, Mapping) else v for v in (estimates, covariance)
    )
    values = np.atleast_1d(_to_float_array(estimates, "estimates"))
    is_labelled = isinstance(covariance, pd.Series | pd.DataFrame)
    names = pd.RangeIndex(len(values))
    if isinstance(estimates, pd.Series):
        names = estimates.index
    elif is_labelled:
        names = covariance.index
    if is_labelled and not all(
        axis.equals(names) or _is_default_index(axis) for axis in covariance.axes
    ):
        if not all(_has_same_names(axis, names) for axis in covariance.axes):
            raise ModelError(
                "The estimates and their covariances have different names. Match them."
            )
        covariance = covariance.loc[names, names] if covariance.ndim == 2 else covariance.loc[names]
    matrix = np.atleast_1d(_to_float_array(covariance, "covariances"))
    size = len(values)
    if values.ndim != 1 or len(names) != size or matrix.shape not in ((size,), (size, size)):
        raise ModelError(
            f"Estimates of shape {values.shape} do not go with covariances of shape "
            f"{matrix.shape}. For each data set give k estimates, with a k by k matrix or with k "
            "variances."
        )
    if matrix.ndim == 2:
        scale = np.sqrt(np.abs(np.outer(matrix.diagonal(), matrix.diagonal())))
        if (np.abs(matrix - matrix.T) > 1e-3 * scale).any():
            raise ModelError("A covariance matrix is not symmetric. Check how it was arranged.")
    return _SingleEstimate(names, values, matrix)


def _parse_statsmodels_result(fit: Any) -> _SingleEstimate:
    """A statsmodels result."""
    model = getattr(fit, "model", None)
    try:
        params = fit.params
        covariance = np.asarray(fit.cov_params(), float)
    except (ValueError, NotImplementedError) as error:
        raise ModelError(f"A {type(fit).__name__} gives no covariance to pool: {error}") from None
    values = np.ravel(params, order="F").astype(float)
    terms = getattr(params, "index", None)
    if terms is None:
        terms = getattr(model, "exog_names", None) or ()
        terms = terms if len(terms) == len(params) else range(len(params))
    names = list(terms)
    if np.ndim(params) == 2:  # multinomial, with a column for each level after the first
        labels = getattr(model, "_ynames_map", {})
        names = [
            f"{model.endog_names}[{labels.get(code, code)}]~{term}"  # type: ignore[union-attr]
            for code in range(1, params.shape[1] + 1)
            for term in terms
        ]
    # A mixed model's further parameters are ratios of variances, under the variances' names.
    parameter_count = len(getattr(fit, "fe_params", values))
    df = getattr(fit, "df_resid_inference", getattr(fit, "df_resid", np.inf))
    if hasattr(model, "status"):  # a Cox model has one observation for each event
        df = max(np.sum(model.status) - parameter_count, 1)  # type: ignore[union-attr]
    is_robust = hasattr(model, "cov_struct") or hasattr(model, "status")  # GEE, or Cox
    if is_robust and (groups := getattr(model, "groups", None)) is not None:
        df = min(df, len(np.unique(groups)) - 1)
    return _SingleEstimate(
        pd.Index(names[:parameter_count]),
        values[:parameter_count],
        covariance[:parameter_count, :parameter_count],
        df,
    )


def _is_default_index(axis: pd.Index) -> bool:
    return axis.equals(pd.RangeIndex(len(axis)))


def _has_same_names(first: pd.Index, second: pd.Index) -> bool:
    return first.is_unique and len(first) == len(second) and set(first) == set(second)


def _align_rows(part: _SingleEstimate, names: pd.Index, analysis_number: int) -> _SingleEstimate:
    if part.names.equals(names):
        return part
    if not _has_same_names(part.names, names):
        mismatched = [
            name for name in (*names, *part.names) if (name in names) != (name in part.names)
        ]
        raise ModelError(
            f"The analyses have different rows: 1 and {analysis_number} differ in "
            f"{mismatched[:3] or 'order'}. Return the same ones from each."
        )
    order = part.names.get_indexer(names)
    covariance = part.covariance[np.ix_(*[order] * part.covariance.ndim)]
    return _SingleEstimate(
        names, part.estimates[order], covariance, np.broadcast_to(part.df, len(order))[order]
    )
