import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import bayesimp as bi


def test_complete_against_incomplete_rows():
    data = bi.datasets.pbc()
    table = bi.explore(data, "log(bili) ~ age + chol").comparison
    complete = data[data.chol.notna()]
    others = data[data.chol.isna()]
    a = complete.platelet
    b = others.platelet
    difference = (b.mean() - a.mean()) / np.sqrt((a.var() + b.var()) / 2)
    expected = [a.mean(), b.mean(), difference, a.count(), b.count()]
    np.testing.assert_allclose(table.loc["platelet"], expected)
    proportions = [(part.hepato.dropna() == "yes").mean() for part in (complete, others)]
    np.testing.assert_allclose(table.loc["hepato[yes]"].iloc[:2], proportions)
    assert np.isnan(table.loc["chol", "incomplete"])


def test_suggestions_come_from_outside_the_analysis(rng):
    x, noise = rng.normal(size=(2, 3000))
    site = rng.choice(list("abc"), 3000)
    x += 2 * (site == "b")
    cause, other = rng.normal(size=(2, 3000))
    is_missing = rng.random(3000) < np.where(cause > 0, 0.6, 0.1)
    frame = pd.DataFrame({"y": x + noise, "x": x, "cause": cause, "other": other, "site": site})
    frame = frame.assign(twin=x + 0.1 * noise, proxy=x + 0.5 * rng.normal(size=3000))
    frame.loc[is_missing, ["x", "twin"]] = np.nan
    exploration = bi.explore(frame, "y ~ x")
    assert exploration.suggested == ["proxy", "site", "cause"]
    table = exploration.auxiliary.loc["x"]
    assert table.with_values["site"] == pytest.approx(frame.x.corr(frame.site == "b"))
    assert table.with_missingness["cause"] == pytest.approx(np.corrcoef(is_missing, cause)[0, 1])
    assert bi.explore(frame, columns=["x", "y"]).suggested == exploration.suggested


def test_survival_times_belong_to_the_analysis():
    exploration = bi.explore(bi.datasets.pbc(), 'Surv(time, status == "dead") ~ log(copper)')
    assert list(exploration.flux.index) == ["time", "status", "copper"]


def test_excluded_columns_are_counted_but_not_tested(rng):
    air = bi.datasets.airquality()
    odd = {
        "row": ("identifier", rng.permutation(153)),
        "case_id": ("identifier", rng.integers(0, 9999, 153)),
        "code": ("identifier", [f"P{index}" for index in range(153)]),
        "seen": ("date", pd.date_range("2020-01-01", periods=153)),
        "remark": ("text", [f"said {index}" if index % 3 else None for index in range(153)]),
        "rows": ("constant", 1),
        "blank": ("empty", np.nan),
        "dose": ("unreadable", ["1.5", "2", "<0.1"] * 51),
        "lists": ("unreadable", [[1]] * 153),
        "ratio": ("unreadable", [np.inf, 1, 2] * 51),
    }
    frame = air.assign(**{name: values for name, (_, values) in odd.items()})
    exploration = bi.explore(frame)
    baseline = bi.explore(air)
    assert list(exploration.columns.kind[list(odd)]) == [kind for kind, _ in odd.values()]
    assert exploration.columns.missing.to_dict() == frame.isna().sum().to_dict()
    assert exploration.patterns["rows_"].sum() == 153
    for name in ("comparison", "mcar", "auxiliary"):
        pd.testing.assert_frame_equal(exploration.tables()[name], baseline.tables()[name])
    assert "Complete rows without them: 111" in " ".join(str(exploration).split())
    assert "'<0.1'" in str(exploration)
    assert bi.explore(frame, columns="row").columns.kind["row"] == "numeric"


def test_large_table_is_subsampled_with_a_note(rng, monkeypatch):
    monkeypatch.setattr("bayesimp.analysis.exploration.mcar_test.MAX_STEP_MULTIPLICATIONS", 1e5)
    frame = pd.DataFrame(rng.normal(size=(5000, 3))).mask(rng.random((5000, 3)) < 0.1)
    exploration = bi.explore(frame)
    assert exploration.mcar.rows < 1000
    assert "random" in exploration.mcar.notes[0]
    assert exploration.patterns["rows"].sum() == 5000


@settings(max_examples=40)
@given(
    arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, max_side=9),
        elements=st.sampled_from([np.nan, 0, 1, 2.5, -7]),
        fill=st.nothing(),
    )
)
@pytest.mark.filterwarnings("error")
def test_any_small_table_is_described(cells):
    exploration = bi.explore(pd.DataFrame(cells))
    assert exploration.patterns["rows"] @ exploration.patterns["gaps"] == np.isnan(cells).sum()
    assert len(exploration.patterns) == len(np.unique(np.isnan(cells), axis=0))
    assert not exploration.mcar.statistic < 0
    assert "nan" not in str(exploration)


def test_polars():
    air = bi.datasets.airquality()
    assert str(bi.explore(pl.from_pandas(air))) == str(bi.explore(air))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "ozone"}, "Did you mean 'Ozone'"),
        ({"formula": "Ozone ~ wind"}, "Did you mean 'Wind'"),
        ({"columns": []}, "No column is named"),
        ({"min_usable": 25}, "from 0 to 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(bi.Error, match=message):
        bi.explore(bi.datasets.airquality(), **options)
