"""The probability that each row gets a missingness pattern."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

from bayesimp.data.columns import encode_column, format_level
from bayesimp.data.frames import get_column_names, get_frame_column
from bayesimp.data.table import Column, Table
from bayesimp.errors import DataError, ModelError, format_unknown_name_error

MECHANISMS = ("MCAR", "MAR", "MNAR")
TAIL_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "right": np.positive,
    "left": np.negative,
    "both": np.abs,
    "middle": lambda score: -np.abs(score),
}


def validate_finite(description: str, value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and math.isfinite(value)):
        raise ModelError(f"{description} must be a finite number, not {value!r}.")
    return float(value)


def compute_weighted_score(
    data: pd.DataFrame, pattern: Sequence[str], mechanism: str, weights: Any
) -> np.ndarray:
    """The standardized weighted sum that decides which rows get the pattern."""
    if weights is None:
        terms = _build_default_terms(data, pattern, mechanism)
    elif isinstance(weights, Mapping):
        terms = {
            str(name): _build_score_term(data, str(name), weight)
            for name, weight in weights.items()
        }
    else:
        raise ModelError(
            "weights must be a dict by column, such as {'age': 1}, or a list of one for each "
            "pattern."
        )
    amputed_columns = [name for name in pattern if name in terms and terms[name].any()]
    if mechanism == "MAR" and amputed_columns:
        raise ModelError(
            f"The pattern {list(pattern)} would depend on {amputed_columns[0]!r}, which it "
            "blanks, and that is not MAR. Remove that weight, give each pattern its own weights "
            "in a list, or use mechanism='MNAR'."
        )
    total = sum(terms.values(), np.zeros(len(data)))
    if total.std() <= 1e-12 * sum(np.abs(term).max() for term in terms.values()):
        raise DataError(
            f"Nothing that varies decides which rows get the pattern {list(pattern)}. Give weights "
            "to a column that varies, or use mechanism='MCAR'."
        )
    if mechanism == "MNAR" and not amputed_columns:
        raise ModelError(
            f"The pattern {list(pattern)} depends on no column that it blanks, and that is MAR. "
            "Give one of them a weight, or use mechanism='MAR'."
        )
    return _standardize_values(total)


def calibrate_probabilities(log_odds: np.ndarray, proportion: float) -> np.ndarray:
    """Logistic probabilities, with the intercept at which their mean is `proportion`."""
    if proportion in (0, 1):
        return np.full(len(log_odds), proportion)
    bound = np.abs(log_odds).max() + 750
    return expit(
        log_odds
        + brentq(lambda intercept: expit(log_odds + intercept).mean() - proportion, -bound, bound)
    )


def _build_default_terms(
    data: pd.DataFrame, pattern: Sequence[str], mechanism: str
) -> dict[str, np.ndarray]:
    if mechanism == "MNAR":
        return {name: _build_score_term(data, name, 1) for name in pattern}
    terms = {}
    for name in (name for name in get_column_names(data) if name not in pattern):
        with suppress(DataError):  # dates and free text have no score
            terms[name] = _build_score_term(data, name, 1)
    return terms


def _build_score_term(data: pd.DataFrame, name: str, weight: Any) -> np.ndarray:
    column, values = encode_column(
        name, get_frame_column(data, name), Table(data, {}, {}).format_rows
    )
    if isinstance(weight, Mapping):
        return _weight_levels(column, values, weight)
    return validate_finite(f"The weight of {name!r}", weight) * _standardize_values(values)


def _weight_levels(column: Column, values: np.ndarray, weights: Mapping[Any, Any]) -> np.ndarray:
    codes: dict[str, float] = {level: code for code, level in enumerate(column.levels)}
    codes = codes or {format_level(value): value for value in np.unique(values[~np.isnan(values)])}
    term = np.zeros(len(values))
    for level, weight in weights.items():
        if format_level(level) not in codes:
            raise DataError(
                f"For {column.name!r}: "
                f"{format_unknown_name_error('level', format_level(level), codes)}"
            )
        term[values == codes[format_level(level)]] = validate_finite(
            f"The weight of {level!r}", weight
        )
    return term


def _standardize_values(values: np.ndarray) -> np.ndarray:
    """Standard scores, which are 0 for missing values."""
    observed = values[~np.isnan(values)]
    if not observed.size or not np.ptp(observed):
        return np.zeros(len(values))
    return np.nan_to_num((values - observed.mean()) / observed.std())
