"""The table in which a column with measurement error holds its true values."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesimp.data.clusters import compute_cluster_ranges
from bayesimp.data.columns import encode_column, normalize_storage
from bayesimp.data.frames import get_column_levels, get_column_names, get_frame_column
from bayesimp.data.number_text import parse_number_text
from bayesimp.data.recordings import Recording
from bayesimp.data.table import Column, Table, format_number_label
from bayesimp.errors import DataError, ModelError
from bayesimp.families import FAMILIES
from bayesimp.planning.measurement_error.moments import fit_proxies
from bayesimp.planning.model_spec import ModelSpec

type ColumnReader = Callable[[str], np.ndarray]


def add_true_values(table: Table, spec: ModelSpec) -> Table:
    """Move each recording to a column of its own, and leave the true value missing."""
    for recording in spec.recordings:
        table = _add_true_column(table, recording, spec)
    return table


def _add_true_column(table: Table, recording: Recording, spec: ModelSpec) -> Table:
    name = recording.column
    recording = replace(recording, is_misclassified=_is_categorical(name, table, spec))
    _check_kind(recording, spec)
    frame = table.frame.copy(deep=False)
    frame[recording.frame_column] = get_frame_column(frame, name).array
    table = replace(table, frame=frame)

    def read_column(source: str) -> np.ndarray:
        return _encode_like(table, name, source)

    validated = np.full(len(table), np.nan)
    if recording.validation:
        validated = read_column(recording.validation)
    true_values = _fill_clusters(table, name, recording.validation or name, validated)
    _check_positive(recording, table, recording.validation or name, true_values)
    recorded = add_recorded_columns(table, recording, read_column)
    recorded = replace(recorded, values={**recorded.values, name: true_values})
    if recording.is_misclassified:
        _check_validated_levels(recording, recorded)
    else:
        recording = fit_proxies(recording, recorded, _get_declared_bounds(name, spec))
    series = _build_true_series(table, name, validated)
    frame.isetitem(get_column_names(frame).index(name), series)
    return replace(
        recorded,
        columns={**recorded.columns, name: replace(table.columns[name], recording=recording)},
        frame_missing_masks={**recorded.frame_missing_masks, name: np.isnan(validated)},
    )


def add_recorded_columns(table: Table, recording: Recording, read_column: ColumnReader) -> Table:
    """Add the derived columns. `read_column` encodes a frame's column as the true one is."""
    name = recording.column
    recordings = []
    for source in recording.recording_columns:
        label = name if source == recording.frame_column else source
        recordings.append(_fill_clusters(table, name, label, read_column(source)))
        _check_positive(recording, table, label, recordings[-1])
    row_sds: np.ndarray | float = 1.0
    if isinstance(recording.sd, str):
        is_recorded = np.isfinite(recordings).any(axis=0)
        row_sds = _fill_clusters(table, name, recording.sd, read_column(recording.sd))
        if (is_invalid := is_recorded & ~(row_sds > 0)).any():
            raise DataError(
                f"{recording.sd!r} is missing or not positive in {table.format_rows(is_invalid)}, "
                f"where {name!r} is recorded. Give each recording's SD. For an exact value, give "
                "an SD far below the others."
            )
        row_sds = np.where(is_recorded, row_sds, row_sds[is_recorded].max(initial=1e-12))
    derived = recording.summarize_rows(recordings, row_sds)
    table = table.add_derived_columns(derived)
    column = table.columns[name]
    mean_column = Column(recording.mean_column, column.kind, column.levels, derived=True)
    level = table.measurement_levels.get(name)
    return replace(
        table,
        columns={**table.columns, recording.mean_column: mean_column},
        measurement_levels={
            **table.measurement_levels,
            **(dict.fromkeys(derived, level) if level else {}),
        },
        frame_missing_masks={
            **table.frame_missing_masks,
            recording.mean_column: np.zeros(len(table), bool),
        },
    )


def iter_recorded_values(table: Table) -> Iterator[tuple[str, np.ndarray]]:
    """Each column of numeric recordings or validated values, under its name in the user's data."""
    for recording in table.recordings:
        name = recording.column
        sources = (*recording.recording_columns, *filter(None, [recording.validation]))
        for source in () if recording.is_misclassified else sources:
            label = name if source == recording.frame_column else source
            yield label, _encode_like(table, name, source)


def ignore_errors(table: Table) -> Table:
    """The table in which each first recording is taken for the true value."""
    for recording in table.recordings:
        name = recording.column
        recorded = _encode_like(table, name, recording.frame_column)
        frame = table.frame.copy(deep=False)
        series = get_frame_column(frame, recording.frame_column)
        frame.isetitem(get_column_names(frame).index(name), series)
        table = replace(
            table,
            frame=frame,
            columns={**table.columns, name: replace(table.columns[name], recording=None)},
            values={**table.values, name: _fill_clusters(table, name, name, recorded)},
            frame_missing_masks={**table.frame_missing_masks, name: np.isnan(recorded)},
        )
    return table


def _is_categorical(name: str, table: Table, spec: ModelSpec) -> bool:
    family = spec.families.get(name)
    return (
        bool(table.columns[name].levels)
        or name in spec.get_categorical_columns()
        or len(np.unique(table.get_observed_values(name))) == 2
        or (family is not None and FAMILIES[family].has_finite_support)
    )


def _check_kind(recording: Recording, spec: ModelSpec) -> None:
    name = recording.column
    if recording.is_misclassified:
        if recording.sd is not None or recording.replicates or recording.is_log:
            raise ModelError(
                f"{name!r} holds categories, so its error is misclassification. That takes "
                "validation alone: a column with the true category in some rows."
            )
    elif name in spec.families:
        family = FAMILIES[spec.families[name]]
        if family.is_discrete or family.has_point_mass:
            raise ModelError(
                f"A normal error needs a continuous true value, and {name!r} has the "
                f"{family.name} family. Choose a continuous one, or remove its measurement_error."
            )


def _get_declared_bounds(name: str, spec: ModelSpec) -> tuple[float, float]:
    lower, upper = spec.bounds.get(name, (-np.inf, np.inf))
    if name not in spec.families:
        return lower, upper
    family = FAMILIES[spec.families[name]]
    is_positive = not family.accepts_values(np.array(-1.0))
    return max(lower, 0.0 if is_positive else -np.inf), min(upper, family.support[1])


def _encode_like(table: Table, name: str, source: str) -> np.ndarray:
    """The frame's column `source`, with the codes of the column `name`."""
    levels = table.columns[name].levels
    frame = table.frame if levels else parse_number_text(table.frame, [source])
    column, values = encode_column(source, get_frame_column(frame, source), table.format_rows)
    if not levels:
        if column.levels:
            raise DataError(f"{source!r} must hold numbers, as {name!r} does. Convert it.")
        return values
    codes = np.full(len(table), np.nan)
    for value in np.unique(values[~np.isnan(values)]):
        label = column.levels[int(value)] if column.levels else format_number_label(value)
        if label not in levels:
            raise DataError(
                f"{source!r} is {label!r} in {table.format_rows(values == value)}, which is no "
                f"level of {name!r}. Use the same labels in both."
            )
        codes[values == value] = levels.index(label)
    return codes


def _fill_clusters(table: Table, name: str, source: str, values: np.ndarray) -> np.ndarray:
    """If `name` is cluster-level, each cluster's one value of `source` in all of its rows."""
    if (level := table.measurement_levels.get(name)) is None or np.isnan(values).all():
        return values
    clusters = table.groups[level]
    minimum, maximum = compute_cluster_ranges(clusters, values)
    if (is_varying := (minimum < maximum)[clusters.codes]).any():
        raise DataError(
            f"{name!r} is measured once for each {level}, but {source!r} varies within one, in "
            f"{table.format_rows(is_varying)}. Give each recording a column of its own."
        )
    return minimum[clusters.codes]


def _check_positive(recording: Recording, table: Table, source: str, values: np.ndarray) -> None:
    if recording.is_log and (is_invalid := values <= 0).any():
        raise DataError(
            f"{source!r} is {values[is_invalid][0]:g} in {table.format_rows(is_invalid)}, and an "
            'error with scale="log" needs positive values. Correct it, or use scale="units".'
        )


def _check_validated_levels(recording: Recording, table: Table) -> None:
    """The misclassification of a level would otherwise be its prior alone."""
    name = recording.column
    recorded = table.values[recording.mean_column]
    true_values = table.values[name]
    seen = np.r_[recorded, true_values]
    for code in np.setdiff1d(seen[~np.isnan(seen)], true_values[~np.isnan(recorded)]):
        levels = table.columns[name].levels
        label = levels[int(code)] if levels else format_number_label(code)
        raise DataError(
            f"{recording.validation!r} is never {label!r} where {name!r} is recorded, so the "
            "misclassification of that level is unknown. Merge levels, or validate more rows."
        )


def _build_true_series(table: Table, name: str, values: np.ndarray) -> pd.Series:
    """`values` as the frame holds them: floats, or labels in the dtype of the recording."""
    index = table.frame.index
    if not table.columns[name].levels:
        return pd.Series(values, index)
    dtype = normalize_storage(get_frame_column(table.frame, name)).dtype
    labels = pd.Series(
        get_column_levels(table, name), dtype="boolean" if dtype == "bool" else dtype
    )
    return labels.reindex(np.nan_to_num(values, nan=-1).astype(int)).set_axis(index)
