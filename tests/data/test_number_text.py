"""Numbers that `read` keeps as text take their type from their role in a model."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.Notice")
ROW_COUNT = 120
MONTHS = [f"{month:02}" for month in range(1, 13)]


@pytest.fixture
def read_columns(tmp_path):
    def write_and_read(**columns):
        frame = pd.DataFrame({name: np.resize(cells, ROW_COUNT) for name, cells in columns.items()})
        frame["y"] = np.random.default_rng(0).normal(size=ROW_COUNT)
        frame.to_csv(tmp_path / "data.csv", index=False)
        return bi.read(tmp_path / "data.csv")

    return write_and_read


def fit_model(formula, data):
    return bi.Model(formula, data, conditionals="linear").fit(seed=1, ess=50, progress=False)


@pytest.mark.parametrize(
    "cells",
    [MONTHS, ["07.5", "12.3", "", "09.1"], ["7.4", "7.40", "7.35", "7.5"], ["1e3", "250", "3e2"]],
)
def test_variable_gives_the_result_of_the_parsed_column(read_columns, cells):
    data = read_columns(x=cells, z=cells)
    fit = fit_model("y ~ x", data)
    expected = fit_model("y ~ x", data.astype({"x": float}))
    pd.testing.assert_frame_equal(fit.summary(), expected.summary())
    pd.testing.assert_frame_equal(fit.predict(data[:2]), expected.predict(data[:2]))
    pd.testing.assert_series_equal(fit.imputations(1)[0]["z"], data["z"])
    assert data["x"].iloc[0] == cells[0]


def test_unmodelled_column_is_a_number_after_the_fit(read_columns):
    data = read_columns(x=[1, 5, 2, 4, 3], month=MONTHS)
    fit = fit_model("y ~ x", data)
    assert "month" in fit.analyse("y ~ month", m=12).index
    expected = fit.marginal("y", where={"month": MONTHS[6:]})
    pd.testing.assert_frame_equal(fit.marginal("y", where="month > 6"), expected)
    assert bi.explore(data).columns.loc["month", "kind"] == "numeric"


@pytest.mark.parametrize("cells", [["01", "02"], ["02100", "10115"], ["1.1", "1.10"]])
@pytest.mark.parametrize("name", ["site", "x"])
def test_factor_keeps_its_labels(read_columns, name, cells):
    data = read_columns(**{name: cells})
    fit = fit_model(f"y ~ C({name})", data)
    assert f"{name}[{cells[1]}]" in fit.summary().index
    assert fit.imputations(1)[0][name].tolist() == data[name].tolist()


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("y ~ site", {"site": ["01", "02", "03"]}),
        ("y ~ x", {"x": ["02100", "10115", "80331"]}),
        (None, {"x": ["1.1", "1.10", "1.2"]}),
    ],
)
def test_identifier_is_not_parsed(read_columns, formula, columns):
    with pytest.raises(bi.DataError, match="looks numeric"):
        bi.Model(formula, read_columns(**columns))


def test_factor_with_merged_labels_is_rejected(read_columns):
    with pytest.raises(bi.DataError, match=r"'401\.1' and '401\.10'"):
        bi.Model("y ~ C(cause)", read_columns(cause=["401.1", "401.10", "410.01"]))
