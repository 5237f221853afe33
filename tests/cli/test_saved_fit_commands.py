"""Commands on a saved fit get the unmodelled columns from the data file, which the fit omits."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.cli import main

READ_FLAGS = "--sep ';' --na-values secret_score=-99 --columns id y x secret_name secret_score"
MODEL_FLAGS = "-f 'y ~ x' --seed 1 --ess 100 -q"


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """Holds data/secret.csv, results/fit.nc and direct.csv, imputed straight from the data."""
    directory = tmp_path_factory.mktemp("project")
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(40, 2)).round(3), columns=["y", "x"])
    data.loc[::4, "y"] = np.nan
    data.insert(0, "id", [f"P{number:03}" for number in range(40)])
    data = data.assign(secret_name=["secret_a"] * 20 + ["secret_b"] * 20, excluded="text")
    data["secret_score"] = [-99, 1, 2, 3] * 10
    for name in ("data", "results"):
        (directory / name).mkdir()
    data.to_csv(directory / "data/secret.csv", sep=";", index=False)
    flags = f"{READ_FLAGS} {MODEL_FLAGS} -m 2 -o direct.csv --save results/fit.nc"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert main(shlex.split(f"impute data/secret.csv {flags}")) == 0
    return directory


@pytest.fixture
def run(project_directory, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the project, and returns its standard error."""
    monkeypatch.chdir(shutil.copytree(project_directory, tmp_path / "moved"))

    def run_command(line, status=0):
        actual_status = main(shlex.split(line))
        stderr = capsys.readouterr().err
        assert actual_status == status, stderr
        return stderr

    return run_command


def assert_imputes_every_column(run, arguments="results/fit.nc"):
    assert "warning" not in run(f"impute {arguments} -m 2 -o out.csv --force")
    assert Path("out.csv").read_bytes() == Path("direct.csv").read_bytes()


def get_saved_columns(path):
    return list(bi.load(path).imputations(1)[0])


def test_impute_joins_the_columns_that_the_fit_omits(run):
    content = Path("results/fit.nc").read_bytes()
    assert b"secret" not in content
    assert b"P001" not in content
    assert_imputes_every_column(run)
    assert list(pd.read_csv("out.csv"))[2:] == ["id", "y", "x", "secret_name", "secret_score"]


def test_impute_never_replaces_the_recorded_data_file(run):
    assert "overwrite the input" in run("impute results/fit.nc -o data/secret.csv --force", 1)


def test_where_reads_an_omitted_column(run):
    line = "sensitivity results/fit.nc --delta y=1 --where secret_name=secret_a"
    run(line)
    Path("data/secret.csv").unlink()
    assert "--keep-columns" in run(line, status=1)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("removed", ["data/secret.csv", "results/fit.nc.source.json"])
def test_impute_without_the_data_warns_and_data_flag_restores_the_columns(run, removed):
    shutil.copyfile("data/secret.csv", "copy.csv")
    Path(removed).unlink()
    assert "--data" in run("impute results/fit.nc -m 2 -o out.csv")
    assert list(pd.read_csv("out.csv")) == [".imp", ".id", "y", "x"]
    flags = READ_FLAGS if removed.endswith(".json") else ""
    assert_imputes_every_column(run, f"results/fit.nc --data copy.csv {flags}")


def test_changed_data_file_is_joined_only_on_request(run):
    path = Path("data/secret.csv")
    path.write_text(path.read_text().replace("P001", "Q001"))
    assert "has changed" in run("impute results/fit.nc -o out.csv", status=1)
    assert not Path("out.csv").exists()
    run("sensitivity results/fit.nc --delta y=1")
    run(f"impute results/fit.nc -m 2 -o out.csv --data {path}")
    assert pd.read_csv("out.csv")["id"][1] == "Q001"


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda data: data[::-1], "column 'y' differs"), (lambda data: data[1:], "has 39 rows")],
)
def test_other_rows_are_never_joined(run, change, message):
    change(pd.read_csv("data/secret.csv", sep=";")).to_csv("other.csv", sep=";", index=False)
    assert message in run("impute results/fit.nc -o out.csv --data other.csv", status=1)


@pytest.mark.filterwarnings("default")
def test_reference_of_an_earlier_fit_is_ignored(run):
    bi.load("results/fit.nc").sensitivity({"y": 1}).save("results/fit.nc", overwrite=True)
    assert "without its unmodelled columns" in run("impute results/fit.nc -m 2 -o out.csv")


@pytest.mark.parametrize("text", ["", "[]", '{"format": "bayesimp data reference 1"}'])
def test_damaged_reference_is_an_error(run, text):
    Path("results/fit.nc.source.json").write_text(text)
    assert "source.json is damaged" in run("impute results/fit.nc -o out.csv", status=1)


def test_keep_columns_flag(run):
    run(f"fit data/secret.csv {READ_FLAGS} {MODEL_FLAGS} --save ids.nc --keep-columns id")
    assert get_saved_columns("ids.nc") == ["id", "y", "x"]
    run("impute results/fit.nc -m 2 -o out.csv --save all.nc --keep-columns all")
    assert not Path("all.nc.source.json").exists()
    Path("data/secret.csv").unlink()
    assert_imputes_every_column(run, "all.nc")


def test_keep_columns_key_of_a_model_file(run):
    Path("model.toml").write_text(
        'data = "data/secret.csv"\nkeep_columns = ["id"]\nread = { sep = ";", na_values = [-99] }'
    )
    run(f"fit model.toml {MODEL_FLAGS} --save ids.nc")
    assert get_saved_columns("ids.nc") == ["id", "y", "x"]
    run("impute ids.nc -m 1 -o out.csv --data model.toml")
    assert "excluded" in pd.read_csv("out.csv")


def test_text_flag_applies_to_the_joined_columns(run):
    run(f"fit data/secret.csv --sep ';' --text secret_score,id {MODEL_FLAGS} --save text.nc")
    run("impute text.nc -m 1 -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["secret_score"][:2]) == ["-99", "1"]


def test_saving_a_joined_fit_omits_the_columns_again(run):
    run("impute results/fit.nc -m 2 -o out.csv --save again.nc")
    assert get_saved_columns("again.nc") == ["y", "x"]
    assert_imputes_every_column(run, "again.nc")
    Path("again.nc").unlink()
    run("impute results/fit.nc -m 2 -o other.csv --save again.nc")


def test_flags_are_validated_before_sampling(run, monkeypatch):
    monkeypatch.setattr(bi.Model, "fit", lambda *_, **__: pytest.fail("The model was sampled."))
    line = f"data/secret.csv {READ_FLAGS} {MODEL_FLAGS}"
    assert "Did you mean 'id'" in run(f"fit {line} --save a.nc --keep-columns ID", status=1)
    assert "applies to a saved fit" in run(f"impute {line} -o a.csv --data direct.csv", status=1)
    with pytest.raises(SystemExit, match="2"):
        run(f"fit {line} --keep-columns id")


@pytest.mark.filterwarnings("ignore:The long form")
@pytest.mark.parametrize("kind", ["trial", "shifted", "blank", "survival"])
def test_join_with_appended_visits_blank_rows_and_deltas(run, kind):
    original = bi.load(Path(__file__).parents[1] / f"saved_fits/format-1/{kind}.nc")
    original.save("original.nc")
    table = original._draws.table
    data = (table.source or [table])[0].frame
    data = data.iloc[: len(data) - (table.visits.added if table.visits else 0)]
    labels = [f"label {number}" for number in range(len(data))]
    data.assign(label=labels).to_parquet("data.parquet", index=False)
    run(
        "impute original.nc -m 1 -o out.parquet --data data.parquet", 0 if original.converged else 3
    )
    (completed,) = (frame for m, frame in pd.read_parquet("out.parquet").groupby(".imp") if m)
    assert list(completed["label"][: len(data)]) == labels
    assert completed["label"][len(data) :].isna().all()
    expected = original.to_long(1).query("`.imp` == 1").select_dtypes("number")
    np.testing.assert_array_equal(completed[expected.columns], expected)
