"""New rows of a fit with measurement error, which have the columns of its data."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bayesimp.analysis.prediction.column_encoding import encode_new_column, get_frame_names
from bayesimp.data.frames import get_frame_column
from bayesimp.data.table import Table
from bayesimp.planning.measurement_error.true_values import add_recorded_columns


def separate_recordings(fitted_table: Table, frame: pd.DataFrame) -> pd.DataFrame:
    """`frame` with the true value under each column's name, as in completed data.

    A frame that has the recording's own column is in that form already.
    """
    for recording in fitted_table.recordings:
        names = get_frame_names(frame)
        if recording.frame_column in names:
            continue
        recorded, validated = (
            get_frame_column(frame, name).array if name in names else np.full(len(frame), np.nan)
            for name in (recording.column, recording.validation or recording.frame_column)
        )
        frame = frame.copy(deep=False)
        if recording.column in names:
            frame.isetitem(names.index(recording.column), validated)
        else:
            frame[recording.column] = validated
        frame[recording.frame_column] = recorded
    return frame


def add_new_recordings(fitted_table: Table, table: Table, held_out: Collection[str]) -> Table:
    """Add the derived columns of the recordings. One whose mean is `held_out` is not read."""

    def read_column(name: str, is_read: bool, is_categorical: bool, source: str) -> np.ndarray:
        if not is_read or source not in get_frame_names(table.frame):
            return np.full(len(table), np.nan)
        renamed = replace(table, frame=get_frame_column(table.frame, source).to_frame(name))
        return encode_new_column(fitted_table, name, renamed, is_categorical)

    for each in fitted_table.recordings:
        is_read = each.mean_column not in held_out
        reader = partial(read_column, each.column, is_read, each.is_misclassified)
        table = add_recorded_columns(table, each, reader)
    # A new row with no recording lacks the mean, like any other missing value.
    masks = table.frame_missing_masks
    means = {each.mean_column for each in fitted_table.recordings}
    return replace(table, frame_missing_masks={n: masks[n] for n in masks.keys() - means})
