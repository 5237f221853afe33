"""Selecting rows of a table equals building the table from those rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesimp.data.table import Clusters, Column, Table, Visits

SUBJECT_COUNT = 5
VISIT_COUNT = 3
ROW_COUNT = SUBJECT_COUNT * VISIT_COUNT


def build_frame(seed, added_count):
    """Every attribute of a table as a column, in shuffled rows with duplicate index labels."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(rng.permutation(ROW_COUNT), VISIT_COUNT)
    numbers = rng.normal(size=(4, ROW_COUNT))
    numbers[rng.random(numbers.shape) < 0.3] = np.nan
    return pd.DataFrame(
        {
            "subject": subject,
            "site": subject // 2,
            "rater": rng.integers(4, size=ROW_COUNT),
            "visit": visit,
            "y": numbers[0],
            "lower": numbers[1],
            "upper": numbers[2],
            "withheld": numbers[3],
            "is_missing": rng.random(ROW_COUNT) < 0.5,
            "is_added": np.arange(ROW_COUNT) >= ROW_COUNT - added_count,
            "event": rng.integers(-1, VISIT_COUNT, SUBJECT_COUNT)[subject],
            "strategy": rng.integers(-1, 4, SUBJECT_COUNT)[subject],
        },
        index=rng.integers(6, size=ROW_COUNT),
    )


def build_clusters(column):
    ids = column.tolist()
    distinct = sorted(set(ids))
    return Clusters(
        codes=np.array([distinct.index(value) for value in ids], int),
        first=np.array([ids.index(value) for value in distinct], int),
        labels=tuple(map(str, distinct)),
    )


def build_table(frame):
    groups = {name: build_clusters(frame[name]) for name in ("site", "rater", "subject")}
    subjects = groups["subject"]
    rows = np.full((len(subjects), VISIT_COUNT), -1)
    for row, (code, visit) in enumerate(zip(subjects.codes, frame["visit"], strict=True)):
        rows[code, visit] = row
    visits = Visits(
        subject="subject",
        visit="visit",
        labels=("0", "1", "2"),
        position=frame["visit"].to_numpy(),
        rows=rows,
        added=frame["is_added"].sum(),
        event=frame["event"].to_numpy()[subjects.first],
        strategy=frame["strategy"].to_numpy()[subjects.first],
        withheld=frame["withheld"].to_numpy(),
    )
    return Table(
        frame=frame,
        columns={"y": Column("y", "numeric")},
        values={"y": frame["y"].to_numpy()},
        censoring_limits={"y": (frame["lower"].to_numpy(), frame["upper"].to_numpy())},
        groups=groups,
        measurement_levels={"y": "subject"},
        frame_missing_masks={"y": frame["is_missing"].to_numpy()},
        visits=visits,
    )


def get_fields(table):
    return vars(table) | {
        "frame": None,
        "groups": {name: vars(clusters) for name, clusters in table.groups.items()},
        "visits": vars(table.visits),
    }


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.frame, expected.frame)
    np.testing.assert_equal(get_fields(actual), get_fields(expected))


SEEDS = st.integers(0, 1000)


@given(SEEDS, st.integers(0, 4), st.lists(st.booleans(), min_size=ROW_COUNT, max_size=ROW_COUNT))
def test_a_mask_selects_every_field(seed, added_count, mask):
    frame = build_frame(seed, added_count)
    selected = build_table(frame).select_rows(np.array(mask))
    assert_tables_equal(selected, build_table(frame[mask]))


@given(SEEDS, st.lists(st.integers(0, ROW_COUNT - 1), unique=True))
def test_indices_select_and_reorder_every_field(seed, indices):
    frame = build_frame(seed, added_count=0)
    selected = build_table(frame).select_rows(np.array(indices, int))
    assert_tables_equal(selected, build_table(frame.iloc[indices]))


def test_added_rows_cannot_precede_recorded_rows():
    table = build_table(build_frame(0, added_count=1))
    with pytest.raises(ValueError, match="added visit rows"):
        table.select_rows(np.array([ROW_COUNT - 1, 0]))


def test_a_selection_does_not_inherit_the_source():
    table = build_table(build_frame(0, added_count=0))
    fitted = replace(table, source=(table, np.ones(ROW_COUNT, bool)))
    assert fitted.select_rows(np.arange(3)).source is None


def test_a_dropped_column_leaves_no_entry():
    table = build_table(build_frame(0, added_count=0)).drop_columns(["y"])
    assert not (table.columns or table.values or table.censoring_limits)
    assert not (table.measurement_levels or table.frame_missing_masks)
