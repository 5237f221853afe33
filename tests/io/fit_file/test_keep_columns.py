"""A saved fit holds the model's columns and `keep_columns`, and nothing else of the data frame."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from saved_fits import archive

import bayesimp as bi

ROW_COUNT = 48
SECRETS = [f"secret {number}" for number in range(ROW_COUNT)]


def make_data():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["y", "x"])
    data.loc[::5, "y"] = np.nan
    return data.assign(id=np.arange(ROW_COUNT) + 700, secret_name=SECRETS)


def fit_model(data, formula="y ~ x", **options):
    model = bi.Model(formula, data, conditionals="linear", **options)
    with warnings.catch_warnings(action="ignore", category=bi.ConvergenceWarning):
        return model.fit(seed=1, chains=2, draws=30, progress=False)


@pytest.fixture(scope="module")
def fit():
    data = make_data().set_axis(pd.Index(SECRETS, name="secret_index"))
    data.attrs = {"labels": {"x": "Dose", "secret_name": "secret"}, "notes": {"x": "secret"}}
    return fit_model(data)


@pytest.fixture
def save_and_load(tmp_path):
    """Also asserts that the text "secret" is nowhere in the file."""

    def save_and_load(fit, **options):
        fit.save(tmp_path / "fit.nc", overwrite=True, **options)
        assert b"secret" not in (tmp_path / "fit.nc").read_bytes()
        return bi.load(tmp_path / "fit.nc")

    return save_and_load


def test_default_omits_columns_index_and_attrs(fit, save_and_load):
    loaded = save_and_load(fit)
    (frame,) = loaded.imputations(1)
    pd.testing.assert_frame_equal(frame, fit.imputations(1)[0][["y", "x"]].reset_index(drop=True))
    assert frame.attrs == {"labels": {"x": "Dose"}, "columns_omitted": True}
    assert str(loaded) == str(fit)
    assert list(fit.imputations(1)[0]["secret_name"]) == SECRETS


@pytest.mark.parametrize("keep_columns", [["id"], "id", pd.Index(["id", "x"])])
def test_keep_columns_adds_only_the_named_columns(fit, save_and_load, keep_columns):
    (frame,) = save_and_load(fit, keep_columns=keep_columns).imputations(1)
    assert list(frame) == ["y", "x", "id"]
    assert list(frame["id"]) == list(make_data()["id"])


@pytest.mark.parametrize(
    ("keep_columns", "message"), [(["ID"], "Did you mean 'id'"), (True, "list of column names")]
)
def test_invalid_keep_columns_writes_nothing(fit, tmp_path, keep_columns, message):
    with pytest.raises(bi.Error, match=f"keep_columns.*{message}"):
        fit.save(tmp_path / "fit.nc", keep_columns=keep_columns)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::bayesimp.Notice")
@pytest.mark.parametrize("index_name", [None, "row"])
def test_filtered_row_numbers_are_saved(save_and_load, index_name):
    data = make_data().rename_axis(index_name).query("x > -1")
    assert save_and_load(fit_model(data)).imputations(1)[0].index.equals(data.index)


@pytest.mark.parametrize(("name", "start"), [("record", 5), (None, 4_000_000)])
def test_numeric_identifiers_in_the_index_need_keep_columns(save_and_load, name, start):
    index = pd.Index(start + 2 * np.arange(ROW_COUNT), name=name)
    fit = fit_model(make_data().set_axis(index))
    with pytest.warns(bi.Notice, match="index is replaced.*keep_columns"):
        assert list(save_and_load(fit).to_long(1)[".id"]) == [*range(ROW_COUNT)] * 2
    loaded = save_and_load(fit, keep_columns=[name or "index"])
    pd.testing.assert_index_equal(loaded.imputations(1)[0].index, index)


@pytest.mark.parametrize("names", [["id"], ["id", "site"]])
def test_index_levels_are_saved_by_name_without_unused_labels(save_and_load, names):
    data = make_data().assign(site=pd.Categorical(["secret site", *"a" * (ROW_COUNT - 1)]))
    data = data.set_index(["id", "secret_name", "site"]).iloc[1:]
    index = save_and_load(fit_model(data), keep_columns=names).imputations(1)[0].index
    assert list(index) == list(data.reset_index().set_index(names).index)


def test_categorical_column_index_omits_the_dropped_names(save_and_load):
    data = make_data()
    data.columns = pd.CategoricalIndex(data.columns)
    assert list(save_and_load(fit_model(data)).imputations(1)[0]) == ["y", "x"]


@pytest.mark.parametrize("arrow", [False, True])
def test_cluster_ids_are_saved_without_unused_categories(save_and_load, arrow):
    ward = pd.Categorical([*"abcdef"] * 8, ["secret ward", *"abcdef"])
    if arrow:
        import pyarrow as pa

        ward = pd.arrays.ArrowExtensionArray(pa.array(ward))
    fit = fit_model(make_data().assign(ward=ward), "y ~ x + (1 | ward)")
    rows = pd.DataFrame({"x": 0.0, "ward": ["b", "e"]})
    pd.testing.assert_frame_equal(save_and_load(fit).predict(rows), fit.predict(rows))


@pytest.mark.parametrize("numeric", [[], ["ward"]])
def test_stata_codes_are_saved_for_modelled_columns_only(save_and_load, tmp_path, numeric):
    data = make_data().assign(female=[0, 1] * 24, ward=[*range(6)] * 8)
    value_labels = {
        "female": {0: "male", 1: "female"},
        "ward": {**{n: f"secret {n}" if numeric else f"ward {n}" for n in range(6)}, 9: "secret"},
        "id": {700 + n: text for n, text in enumerate(SECRETS)},
    }
    data.to_stata(tmp_path / "in.dta", write_index=False, value_labels=value_labels)
    fit = fit_model(bi.read(tmp_path / "in.dta", numeric=numeric), "y ~ female + (1 | ward)")
    save_and_load(fit).export(tmp_path / "out.dta", m=1)
    exported = pd.read_stata(tmp_path / "out.dta", convert_categoricals=False)
    for name in ("female", "ward"):
        assert list(exported[name]) == list(data[name]) * 2


def test_missingness_indicator_does_not_save_its_column(save_and_load):
    data = make_data().assign(note=[*SECRETS[:30], *[None] * 18])
    data = data.assign(time=np.exp(data["x"]), event=np.arange(ROW_COUNT) % 4 > 0)
    fit = fit_model(data, "Surv(time, event) ~ missing(note)", family="weibull")
    loaded = save_and_load(fit)
    rows = pd.DataFrame({"note": ["a", None], "time": np.nan})
    assert list(loaded.imputations(1)[0]) == ["time", "event"]
    pd.testing.assert_frame_equal(loaded.predict(rows, times=[1]), fit.predict(rows, times=[1]))


def test_events_and_cumulative_where_clause_are_redacted(save_and_load):
    subject, visit = np.divmod(np.arange(ROW_COUNT), 2)
    data = make_data().assign(id=subject, visit=visit, arm=subject % 2)
    data["secret_name"] = np.take(SECRETS, subject)
    events = pd.DataFrame({"id": [1], "visit": [1], "strategy": ["MAR"], "reason": ["secret"]})
    fit = fit_model(data.iloc[:-1], "y ~ arm + us(visit | id)", events=events)
    delta = bi.Delta(1, where={"secret_name": SECRETS[:9]}, cumulative=True)
    assert "in selected rows, once for each visit" in " ".join(
        str(save_and_load(fit.sensitivity({"y": delta}))).split()
    )


def test_where_clause_is_redacted_only_for_omitted_columns(fit, save_and_load):
    shifted = fit.sensitivity(
        {"y": [bi.Delta(1, where={"secret_name": SECRETS[:9]}), bi.Delta(2, where={"id": 710})]}
    )
    loaded = save_and_load(shifted, keep_columns=["id"])
    pd.testing.assert_frame_equal(loaded.summary(), shifted.summary())
    np.testing.assert_array_equal(loaded.to_long(2)["y"], shifted.to_long(2)["y"])
    assert re.search(r"2 missing y in selected rows.*where id is 710", str(loaded), re.DOTALL)


@pytest.mark.parametrize(
    "use_column",
    [
        lambda fit: fit.analyse("y ~ id"),
        lambda fit: fit.analyse("y ~ x", where="id > 710"),
        lambda fit: fit.analyse("y ~ z", derive={"z": lambda frame: frame["id"]}),
        lambda fit: fit.statistic(lambda frame: frame.id.mean()),
        lambda fit: fit.sensitivity({"y": bi.Delta(1, where={"id": 700})}),
        lambda fit: fit.sensitivity({"y": 1}).analyse("y ~ x", where={"id": 700}),
        lambda fit: fit.tipping_point("x", {"y": [0, 1]}, where={"id": 700}),
    ],
)
def test_omitted_column_error_names_keep_columns(fit, save_and_load, use_column):
    with pytest.raises(bi.Error, match=r"'id'.*keep_columns"):
        use_column(save_and_load(save_and_load(fit)))


def test_unknown_column_error_of_an_unsaved_fit_does_not_name_keep_columns(fit):
    with pytest.raises(bi.Error, match="no column 'z'") as error:
        fit.analyse("y ~ z")
    assert "keep_columns" not in str(error.value)


def test_report_holds_no_unmodelled_data(fit, tmp_path):
    fit.report(tmp_path / "report.html", fit.sensitivity({"y": 1}))
    assert "secret" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore:These frames keep the outcomes")
@pytest.mark.parametrize("kind", archive.read_numbers(1))
def test_default_save_preserves_the_results_of_every_model_kind(kind, save_and_load):
    original = bi.load(archive.get_directory(1) / f"{kind}.nc")
    loaded = save_and_load(original)
    assert str(loaded) == str(original)
    (frame,) = loaded.imputations(1)
    (expected,) = original.imputations(1)
    pd.testing.assert_frame_equal(frame, expected[frame.columns].set_axis(frame.index))
