"""What the rows that us() appends for absent visits hold in unmodelled columns."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi


@pytest.fixture
def data():
    return bi.datasets.beat_the_blues_long().dropna(subset="bdi").reset_index(drop=True)


def get_appended_rows(data):
    model = bi.Model("bdi ~ visit * treatment + us(visit | patient)", data, conditionals="linear")
    frame = model._table.frame
    assert len(frame) > len(data)
    return frame.iloc[len(data) :]


def test_row_level_values_are_not_copied(data):
    visit_counts = data.groupby("patient")["bdi"].transform("size")
    is_first = ~data["patient"].duplicated()
    columns = {
        "event": pd.Series("yes", data.index).where(data.index % 20 == 0),
        "repeated_event": pd.Series("yes", data.index).where(data.index % 3 == 0),
        "only_visit_event": pd.Series("yes", data.index).where(visit_counts == 1),
        "dense_event": np.where(visit_counts == 1, "yes", "no"),
        "first_visit_cost": data["patient"].where(is_first),
    }
    appended = get_appended_rows(data.assign(**columns))
    assert appended[list(columns)].count().to_dict() == dict.fromkeys(columns, 0)


def test_subject_and_visit_attributes_are_copied(data):
    def add_attributes(frame):
        return frame.assign(
            study="A",
            subject_code=frame["patient"].astype(str),
            visit_code=frame["visit"].astype(str),
            consent=pd.Series("yes", frame.index).where(frame["patient"].astype(int) % 2 == 0),
        )

    appended = get_appended_rows(add_attributes(data))
    pd.testing.assert_frame_equal(appended, add_attributes(appended))
    assert appended["month"].notna().all()
