import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import bayesimp as bi
from bayesimp.data.frames import to_pandas_frame


def test_types_and_nulls():
    polars_frame = pl.DataFrame(
        {
            "stage": pl.Series(["low", None, "high"], dtype=pl.Enum(["low", "mid", "high"])),
            "site": pl.Series(["q", None, "p"], dtype=pl.Categorical),
            "id": [1, None, 2**60 + 1],
            "ok": [True, None, False],
            "x": [0.5, None, np.nan],
            "text": ["b", None, "a"],
        }
    )
    expected = {
        "stage": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
        "site": pd.Categorical(["q", None, "p"], ["p", "q"]),
        "id": pd.array([1, None, 2**60 + 1], "Int64"),
        "ok": pd.array([True, None, False], "boolean"),
        "x": [0.5, np.nan, np.nan],
        "text": ["b", None, "a"],
    }
    for frame in (polars_frame, polars_frame.lazy()):
        assert_frame_equal(to_pandas_frame(frame), pd.DataFrame(expected), check_exact=True)


def test_model_and_amputation_match_the_pandas_frame():
    data = bi.datasets.titanic().reset_index(drop=True).head(700).iloc[::5].reset_index(drop=True)
    data[["survived", "sex"]] = data[["survived", "sex"]].astype(str)
    polars_frame = pl.from_pandas(data).cast({"passengerClass": pl.Enum(["1st", "2nd", "3rd"])})
    plans = [bi.Model(None, frame, conditionals="linear").plan for frame in (polars_frame, data)]
    assert plans[0] == plans[1]
    assert_frame_equal(bi.ampute(polars_frame, seed=1), bi.ampute(data, seed=1))
    assert_frame_equal(
        bi.ampute(data, donors=polars_frame, seed=1), bi.ampute(data, donors=data, seed=1)
    )
    with pytest.raises(bi.ModelError, match="formula comes first"):
        bi.Model(polars_frame, "age ~ sex")


def test_events():
    data = bi.datasets.beat_the_blues_long()
    events = {"patient": [2], "visit": ["4m"], "strategy": ["J2R"]}
    formula = "bdi ~ visit + us(visit | patient)"
    plans = [bi.Model(formula, data, events=k.DataFrame(events)).plan for k in (pl, pd)]
    assert plans[0] == plans[1]
    assert plans[0].outcomes[0].missing_count == data["bdi"].isna().sum() + 3
