"""`Fit.describe` against pandas on the completed data sets."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from examples import add_blank_rows, make_clinic_data

import bayesimp as bi
from bayesimp.analysis.description.statistics import (
    compute_level_statistics,
    compute_numeric_statistics,
)
from bayesimp.cli import main

pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesimp.ConvergenceWarning",
    "error::RuntimeWarning",
    "error::pandas.errors.PerformanceWarning",
)

DATA = make_clinic_data()
DATA.attrs["labels"] = {"weight": "Weight, kg"}
IMPUTATION_COUNT = 8


def fit_briefly(formula, data, **options):
    model = bi.Model(formula, data, conditionals="linear", **options)
    return model.fit(seed=1, draws=20, tune=20, chains=2, progress=False)


@cache
def get_fit():
    return fit_briefly("score ~ weight + log(creat) + smoker + site + age", DATA)


def compute_expected(frames, group, name):
    """Each statistic of `name` in the rows where site is `group`, averaged over `frames`."""
    rows = []
    for frame in frames:
        is_member = (frame["site"] == group) | (group == "Overall")
        values = frame.loc[is_member, name]
        statistics = {"n": len(values), "mean": values.mean(), "sd": values.var()}
        statistics |= {"q1": values.quantile(0.25), "q3": values.quantile(0.75)}
        statistics["median"] = values.median()
        rows.append(statistics | {"missing": DATA.loc[is_member, name].isna().sum()})
    expected = pd.DataFrame(rows).mean()
    expected["sd"] **= 0.5
    return expected


@pytest.mark.parametrize("is_shifted", [False, True])
def test_numbers_are_averages_over_the_imputations_with_an_incomplete_by(is_shifted):
    fit = get_fit().sensitivity({"score": bi.Delta(5)}) if is_shifted else get_fit()
    frames = fit.imputations(IMPUTATION_COUNT)
    numbers = fit.describe("site", formatted=False, m=IMPUTATION_COUNT)
    assert list(numbers.index.unique("group")) == ["Overall", "east", "north", "west"]
    for group in numbers.index.unique("group"):
        for name in ("score", "creat", "age"):
            expected = compute_expected(frames, group, name)
            np.testing.assert_allclose(numbers.loc[(group, name, ""), expected.index], expected)
        expected = compute_expected(frames, group, "smoker")
        smokers = numbers.loc[group, "smoker", "1"]
        assert smokers["percent"] == pytest.approx(100 * expected["mean"])
        assert numbers.loc[group, "smoker"]["count"].sum() == pytest.approx(expected["n"])


def test_the_formatted_table_has_labels_statistics_and_missing_counts():
    table = get_fit().describe("site", labels={"age": "Age"}, kind={"creat": "median"})
    overall = table["Overall"]
    assert table.columns.name == "site"
    assert overall["n", ""] == "200"
    assert overall["Age, mean (SD)", ""] == f"{DATA.age.mean():z.2f} ({DATA.age.std():.2f})"
    count = DATA.weight.isna().sum()
    assert overall["Weight, kg, mean (SD)", "missing (imputed), n (%)"] == f"{count} ({count / 2})"
    assert overall["creat, median [Q1, Q3]", ""].endswith("]")
    assert "grouped by its imputed value" in table.attrs["notes"][1]


def test_skewness_selects_the_median():
    data = DATA.assign(cost=np.exp(2 * DATA.age))
    headings = fit_briefly("cost ~ age", data).describe().index.unique(0)
    assert list(headings) == ["n", "cost, median [Q1, Q3]", "age, mean (SD)"]


def test_unmodelled_columns_use_their_observed_values():
    numbers = get_fit().describe("dose", ["visits", "dose"], formatted=False)
    assert list(numbers.index.unique("group")) == ["Overall", "low", "middle", "high", "(missing)"]
    expected = DATA.visits[DATA.dose.isna()].mean()
    assert numbers.loc["(missing)", "visits", ""]["mean"] == pytest.approx(expected)
    row = numbers.loc["Overall", "dose", "low"]
    assert row["percent"] == pytest.approx(100 * (DATA.dose.dropna() == "low").mean())
    assert (row["n"], row["missing"]) == (DATA.dose.count(), DATA.dose.isna().sum())


def test_a_cluster_level_column_counts_once_for_each_cluster(rng):
    schools = pd.DataFrame({"size": rng.normal(size=12), "rooms": rng.normal(size=12)})
    schools.loc[:1, "size"] = np.nan
    data = schools.loc[np.repeat(np.arange(12), np.arange(3, 15))].reset_index(names="school")
    data = data.assign(y=rng.normal(size=len(data)), is_late=data.school >= 8)
    data.loc[data.school.duplicated(keep="last") & (data.school == 5), "size"] = np.nan
    fit = fit_briefly("y ~ size + (1 | school)", data)
    numbers = fit.describe("is_late", ["size", "rooms", "y"], formatted=False)
    assert numbers.loc["Overall", "size", ""][["n", "missing"]].tolist() == [12, 2]
    assert numbers.loc["True", "size", ""]["mean"] == pytest.approx(schools["size"][8:].mean())
    assert numbers.loc["Overall", "rooms", ""]["sd"] == pytest.approx(schools.rooms.std())
    assert numbers.loc["Overall", "y", ""]["n"] == len(data)
    assert fit.describe("is_late").loc["n", "clusters of school"].tolist() == ["12", "8", "4"]


def test_blank_rows_that_the_fit_left_out_are_counted(rng):
    data = add_blank_rows(pd.DataFrame(rng.normal(size=(60, 23))).add_prefix("x"))
    numbers = fit_briefly("x0 ~ .", data).describe(columns="x1", formatted=False, m=2)
    assert numbers[["n", "missing"]].to_numpy().tolist() == [[63, 3]]


def test_censored_values_are_not_counted_as_missing():
    data = DATA.assign(age=DATA.age.mask(DATA.age < -1))
    fit = fit_briefly("proxy ~ age", data, censored={"age": bi.Censored(below=-1)})
    row = fit.describe(formatted=False, m=2).loc["Overall", "age", ""]
    assert (row["missing"], row["censored"]) == (0, data.age.isna().sum())


def test_integer_weights_act_as_repeated_rows(rng):
    values = rng.normal(size=30)
    weights = rng.integers(1, 5, 30)
    repeated = np.repeat(values, weights)
    quartiles = np.quantile(repeated, [0.25, 0.5, 0.75], method="inverted_cdf")
    expected = [repeated.mean(), repeated.var() * 30 / 29, *quartiles]
    np.testing.assert_allclose(compute_numeric_statistics(values, weights / 7), expected)
    statistics = compute_level_statistics(np.array([0, 1, 1]), 3, np.array([6.0, 1, 1]))
    assert statistics.tolist() == [1, 2, 0, 75, 25, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "weight"}, "imputed as a continuous number"),
        ({"by": "age"}, "200 different values"),
        ({"by": "Site"}, "Did you mean 'site'"),
        ({"by": ["site", "site"]}, "twice"),
        ({"kind": "mode"}, "kind must be"),
        ({"kind": {"site": "mean"}}, "holds categories"),
        ({"kind": {"proxy": "mean"}}, "no described column"),
        ({"labels": {"Age": "Age"}}, "In labels"),
        ({"m": 0}, "m must be"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(bi.Error, match=message):
        get_fit().describe(**arguments)


@pytest.mark.slow
def test_flags_and_model_files_request_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    get_fit().save("fit.nc")
    flags = ["--delta", "score=1", "--describe", "age", "--describe-by", "site", "--json"]
    main(["sensitivity", "fit.nc", *flags])
    records = json.loads(capsys.readouterr().out)["describe"]
    expected = get_fit().describe("site", "age", formatted=False)
    assert [record["mean"] for record in records] == expected["mean"].tolist()
    DATA.to_csv("data.csv", index=False)
    (tmp_path / "model.toml").write_text(
        'data = "data.csv"\nformula = "proxy ~ age"\nfit = {draws = 10, tune = 10}\n'
        '[describe]\nby = "dose"\nkind = "median"\nlabels.age = "Age"\n'
    )
    main(["fit", "model.toml"])
    assert "Age, median [Q1, Q3]" in capsys.readouterr().out
    assert main(["fit", "model.toml", "--dry-run", "--describe-by", "Dose"]) == 1
    assert "Did you mean 'dose'" in capsys.readouterr().err


@pytest.mark.parametrize("otherwise", [None, 0])
def test_cells_that_do_not_apply_are_not_counted_as_missing(otherwise, rng):
    is_employed = rng.random(120) < 0.6
    data = pd.DataFrame({"employed": np.where(is_employed, "yes", "no"), "y": rng.normal(size=120)})
    data["hours"] = np.where(is_employed & (rng.random(120) < 0.8), rng.normal(35, 5, 120), np.nan)
    data.loc[:29, "employed"] = None
    applicable = {"hours": bi.Applicable(when={"employed": "yes"}, otherwise=otherwise)}
    fit = fit_briefly(None, data, applicable=applicable)
    frames = fit.imputations(IMPUTATION_COUNT)
    row = fit.describe(formatted=False, m=IMPUTATION_COUNT).loc["Overall", "hours", ""]
    applies = np.array([frame.employed == "yes" for frame in frames])
    missing_count = (applies & data.hours.isna().to_numpy()).sum(axis=1).mean()
    assert row["missing"] == pytest.approx(missing_count)
    assert row["not_applicable"] == pytest.approx((~applies).sum(axis=1).mean())
    assert row["mean"] == pytest.approx(np.mean([frame.hours.mean() for frame in frames]))
    cells = fit.describe(kind="mean", m=IMPUTATION_COUNT).loc["hours, mean (SD)", "Overall"]
    percent = 100 * missing_count / applies.sum(axis=1).mean()
    assert cells["missing (imputed), n (%)"] == f"{missing_count:.0f} ({percent:.1f})"
