"""`ampute`: introduce missing values into a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import normalize_storage
from bayesimp.data.frames import build_table, get_column_names, get_frame_column, to_pandas_frame
from bayesimp.errors import DataError, ModelError, format_unknown_name_error
from bayesimp.progress.display import add_progress
from bayesimp.spec.value_types import to_string_list, validate_integer
from bayesimp.studies.donor_matching import build_matching_matrix, draw_donors
from bayesimp.studies.missingness_mechanisms import (
    MECHANISMS,
    TAIL_TRANSFORMS,
    calibrate_probabilities,
    compute_weighted_score,
    validate_finite,
)

DEFAULT_PROPORTION = 0.3
DONOR_NEIGHBOUR_COUNT = 10

type MissingMasks = dict[str, np.ndarray]


@add_progress
def ampute(
    data: pd.DataFrame,
    patterns: str | Sequence[Any] | Mapping[Any, float] | None = None,
    share: float | None = None,
    mechanism: str | None = None,
    weights: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    strength: float | None = None,
    tail: str | None = None,
    donors: pd.DataFrame | None = None,
    match: str | Sequence[str] | None = None,
    seed: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Make values of a table missing, by pattern or by copying the patterns of donor rows.

    Each row is a candidate for one pattern, and gets it with a probability that is logistic in a
    weighted sum of its standardized columns. Values that are already missing stay missing.

    Parameters
    ----------
    data : DataFrame
        A pandas or Polars table. It is never modified.
    patterns : str, list or dict, optional
        A list in which each item is a column, or a list of columns that go missing together; or a
        dict of such patterns and their relative frequencies. By default each column is a pattern.
    share : float, optional
        The expected proportion of rows that get a pattern, from 0 to 1. By default 0.3.
    mechanism : {"MCAR", "MAR", "MNAR"}, optional
        By default "MCAR", which takes no `weights`, `strength` or `tail`.
    weights : dict or list of dict, optional
        By column, a number or a dict by level; or a list of such dicts, one for each pattern. By
        default 1 for the columns that a pattern keeps (MAR) or removes (MNAR).
    strength : float, optional
        The log odds ratio for one SD of the weighted sum. By default 1.
    tail : {"right", "left", "both", "middle"}, optional
        The part of the weighted sum's distribution with most missing values. By default "right".
    donors : DataFrame, optional
        An incomplete table. Each row takes the pattern of a random row of it, in the columns that
        the two tables share. It excludes the six arguments above.
    match : str or list of str, optional
        Complete columns of both tables. The donor is then one of the ten nearest rows.
    seed : int or numpy.random.Generator, optional
        Makes the result reproducible.

    Returns
    -------
    pandas.DataFrame
        The incomplete copy. NumPy integer and boolean columns of a pattern get pandas' nullable
        dtypes.

    Raises
    ------
    ModelError
        If an argument has no effect with the others.

    Examples
    --------
    >>> import bayesimp as bi
    >>> data = bi.datasets.airquality().dropna()
    >>> incomplete = bi.ampute(data, "Ozone", mechanism="MAR", weights={"Temp": 1}, seed=1)
    >>> list(incomplete.columns[incomplete.isna().any()])
    ['Ozone']
    """
    data = to_pandas_frame(data)
    donors = to_pandas_frame(donors)
    names = get_column_names(data)
    if not (seed is None or isinstance(seed, np.random.Generator)):
        seed = validate_integer("seed", seed, 0, 2**63 - 1)
    rng = np.random.default_rng(seed)
    score_options = {"weights": weights, "strength": strength, "tail": tail}
    if donors is not None:
        _reject_unused_arguments(
            {"patterns": patterns, "share": share, "mechanism": mechanism, **score_options},
            "donors",
        )
        return _apply_missing_masks(
            data, _copy_donor_masks(data, donors, to_string_list("match", match), rng)
        )
    if match is not None:
        raise ModelError("match chooses among donors. Give donors, or use weights.")
    mechanism_name = "MCAR" if mechanism is None else str(mechanism).upper()
    if mechanism_name not in MECHANISMS:
        raise ModelError(format_unknown_name_error("mechanism", mechanism, MECHANISMS))
    if mechanism_name == "MCAR":
        _reject_unused_arguments(score_options, "the mechanism MCAR")
    share = DEFAULT_PROPORTION if share is None else validate_finite("share", share)
    if not 0 <= share <= 1:
        raise ModelError(f"share is a proportion from 0 to 1, such as 0.3; got {share:g}.")
    parsed_patterns, frequencies = _parse_patterns(patterns, names)
    log_odds = np.zeros((len(parsed_patterns), len(data)))
    if mechanism_name != "MCAR":
        log_odds = _compute_log_odds(data, parsed_patterns, mechanism_name, weights, strength, tail)
    pattern_indices = rng.choice(len(parsed_patterns), len(data), p=frequencies)
    uniforms = rng.random(len(data))
    missing_masks: MissingMasks = {}
    for index, pattern in enumerate(parsed_patterns):
        is_amputed = (pattern_indices == index) & (
            uniforms < calibrate_probabilities(log_odds[index], share)
        )
        missing_masks |= {name: missing_masks.get(name, False) | is_amputed for name in pattern}
    return _apply_missing_masks(data, missing_masks)


def _reject_unused_arguments(arguments: Mapping[str, Any], cause: str) -> None:
    if unused := [name for name, value in arguments.items() if value is not None]:
        raise ModelError(f"{unused[0]} has no effect with {cause}. Change one or the other.")


def _parse_patterns(patterns: Any, names: list[str]) -> tuple[list[list[str]], np.ndarray]:
    specification = names if patterns is None else patterns
    items = list(specification) if pd.api.types.is_list_like(specification) else [specification]
    parsed_patterns = [
        [str(name) for name in (item if pd.api.types.is_list_like(item) else [item])]
        for item in items
    ]
    if (
        isinstance(specification, set | frozenset | pd.DataFrame)
        or not parsed_patterns
        or not all(parsed_patterns)
    ):
        raise ModelError("patterns must list columns to blank, as in ['x', ['x', 'z']].")
    for name in (name for pattern in parsed_patterns for name in pattern if name not in names):
        raise DataError(format_unknown_name_error("column", name, names))
    counts = np.ones(len(parsed_patterns))
    if isinstance(specification, Mapping):
        counts = np.array(
            [validate_finite(f"The frequency of {key!r}", n) for key, n in specification.items()]
        )
    if counts.min() < 0 or not counts.any():
        raise ModelError("The frequencies of patterns cannot be negative or all be zero.")
    return parsed_patterns, counts / counts.sum()


def _compute_log_odds(
    data: pd.DataFrame,
    patterns: list[list[str]],
    mechanism: str,
    weights: Any,
    strength: float | None,
    tail: str | None,
) -> np.ndarray:
    slope = 1.0 if strength is None else validate_finite("strength", strength)
    tail = "right" if tail is None else str(tail)
    if tail not in TAIL_TRANSFORMS:
        raise ModelError(format_unknown_name_error("tail", tail, TAIL_TRANSFORMS))
    weights_by_pattern = weights if isinstance(weights, list | tuple) else [weights] * len(patterns)
    if len(weights_by_pattern) != len(patterns):
        raise ModelError(
            f"weights has {len(weights_by_pattern)} items for {len(patterns)} patterns. Give one "
            "dict for all, or one for each."
        )
    scores = [
        compute_weighted_score(data, pattern, mechanism, pattern_weights)
        for pattern, pattern_weights in zip(patterns, weights_by_pattern, strict=True)
    ]
    return slope * TAIL_TRANSFORMS[tail](np.array(scores))


def _copy_donor_masks(
    data: pd.DataFrame, donors: pd.DataFrame, match: list[str], rng: np.random.Generator
) -> MissingMasks:
    shared = [name for name in get_column_names(donors) if name in get_column_names(data)]
    for name in (name for name in match if name not in shared):
        raise DataError(
            f"In match: {format_unknown_name_error('column of both tables', name, shared)}"
        )
    missing_masks = {name: get_frame_column(donors, name).isna().to_numpy() for name in shared}
    missing_masks = {name: mask for name, mask in missing_masks.items() if mask.any()}
    if not missing_masks:
        raise DataError(
            "The donors have no missing values in any column that the data have too. Check the "
            "column names."
        )
    points = np.zeros((len(data) + len(donors), 1))
    if match:
        stacked = {
            name: pd.concat(
                [get_frame_column(frame, name) for frame in (data, donors)], ignore_index=True
            )
            for name in match
        }
        points = build_matching_matrix(build_table(pd.DataFrame(stacked), match, match), match)
    donor_indices = draw_donors(
        points[: len(data)], points[len(data) :], DONOR_NEIGHBOUR_COUNT, rng
    )
    return {name: mask[donor_indices] for name, mask in missing_masks.items()}


def _apply_missing_masks(data: pd.DataFrame, missing_masks: MissingMasks) -> pd.DataFrame:
    frame = data.copy()
    names = get_column_names(data)
    for name, mask in missing_masks.items():
        series = normalize_storage(get_frame_column(data, name))
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iub":
            series = series.convert_dtypes()
        frame.isetitem(names.index(name), series.mask(mask))
    return frame
