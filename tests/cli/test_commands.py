"""Each command gives what the same steps give in Python."""

import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sensitivity.cases import ACTIVE, EFFECT, two_arms

import bayesimp as bi
from bayesimp.cli import main
from bayesimp.cli.arguments import parse_arguments

FLAGS = "trial.csv -f 'y ~ arm' --levels arm=control,active --seed 1 --ess 200"
MODEL = """
data = "trial.csv"
formula = "y ~ arm"
levels.arm = ["control", "active"]
fit = { seed = 1, ess = 200 }
delta = { column = "y", value = -2, where = { arm = "active" } }
"""
DATA = two_arms().round(3)[["y", "arm", "site"]]


@pytest.fixture(scope="module")
def fit():
    return bi.Model("y ~ arm", DATA).fit(seed=1, ess=200, progress=False)


@pytest.fixture(scope="module")
def shifted(fit):
    return fit.sensitivity({"y": bi.Delta(-2, ACTIVE)})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("trial.csv", index=False)
    Path("model.toml").write_text(MODEL)

    def run_command(line, status=0):
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run_command


@pytest.fixture
def no_sampling(monkeypatch):
    monkeypatch.setattr(bi.Model, "fit", lambda *_, **__: pytest.fail("The model was sampled."))


def to_summary_frame(result):
    return pd.DataFrame(result["summary"]).set_index("name").rename_axis(None)


def test_inspect(run):
    assert str(bi.explore(bi.read("trial.csv"))) in run("inspect trial.csv")
    result = run("inspect model.toml --json --plot patterns.SVG")
    assert (result["rows"], result["complete_rows"]) == (400, DATA["y"].count())
    assert [record["rows"] for record in result["patterns"]] == DATA[
        "y"
    ].isna().value_counts().tolist()
    assert "<svg" in Path(result["files"]["plot"]).read_text()


def test_json_has_null_for_what_is_undefined_and_keeps_colliding_names(run):
    Path("full.csv").write_text("pattern,rows\n1,2\n3,5\n\n4,4\n")
    with pytest.warns(bi.Notice):
        bi.read("full.csv")
    result = run("inspect full.csv --json")
    assert result["flux"][0]["outflux"] is None
    assert result["patterns"] == [{"pattern_": 1, "rows_": 3, "gaps": 0, "pattern": 1, "rows": 1}]
    assert result["warnings"] == ["full.csv: Skipped 1 blank row."]


def test_flags_and_a_model_file_give_the_fit_of_the_library(run, fit, shifted):
    assert str(fit) in run(f"fit {FLAGS}")
    result = run("fit model.toml --json --marginals y --means arm")
    assert_frame_equal(to_summary_frame(result), fit.summary())
    assert_frame_equal(to_summary_frame(result["sensitivity"]), shifted.summary())
    assert (result["converged"], result["seed"]) == (True, 1)
    assert result["outcome_levels"] is None
    assert result["marginals"]["y"][0]["mean"] == fit.marginal("y")["mean"].item()
    assert [record["arm"] for record in result["means"]] == ["control", "active"]
    assert result["model"]["conditionals"][0]["family"] == "gaussian"


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("", 1),
        ("--valid-values age=999", 1),
        ("--valid-values y=-99", 1),
        ("--valid-values age=-99", 0),
        ("--valid-values 999,-99", 0),
        ("--set 'valid_values = [-99]' --valid-values age=999", 0),
    ],
)
@pytest.mark.filterwarnings("default")
def test_valid_values_flag_declares_a_sentinel_real(run, flags, status):
    ages = np.where(np.arange(400) % 20, np.linspace(20, 80, 400).round(1), -99)
    DATA.assign(age=ages).to_csv("trial.csv", index=False)
    options = "--auxiliary none --conditionals linear --dry-run --json"
    result = run(f"fit trial.csv -f 'y ~ age' {options} {flags}", status)
    if status:
        assert "'age' is -99 in 20 rows" in result["error"]
        assert "--valid-values" in result["error"]
    else:
        (conditional,) = result["model"]["conditionals"]
        assert (conditional["formula"], result["model"]["rows"]) == ("y ~ age", 400)


@pytest.mark.parametrize(("levels", "event"), [("low,high", "high"), ("high,low", "low")])
def test_json_outcome_levels_name_the_modelled_event(run, levels, event):
    data = DATA.dropna()
    is_high = data["y"] > data["y"].quantile(0.8)
    data.assign(y=np.where(is_high, "high", "low")).to_csv("trial.csv", index=False)
    result = run(f"fit trial.csv -f 'y ~ 1' --levels y={levels} --seed 1 --ess 100 --json")
    assert result["outcome_levels"] == f"y = {event} against {levels.split(',')[0]}"
    expected_log_odds = math.log(0.2 / 0.8 if event == "high" else 0.8 / 0.2)
    intercept = to_summary_frame(result).loc["Intercept"]
    assert intercept["lower"] < expected_log_odds < intercept["upper"]


def test_a_file_in_another_dialect_names_its_flags(run, fit):
    text = DATA.to_csv(index=False, sep=";", decimal=",", na_rep="-99")
    Path("trial.csv").write_text(f"Größe\n{text}", "cp1252")
    line = f"fit {FLAGS} --na-values -99,-98"
    for flag, expected_remedy in {
        "--encoding cp1252": "flag --encoding",
        "--skiprows 1": "set skiprows",
        "--sep ';'": "flag --sep",
        "--decimal ,": "flag --decimal",
    }.items():
        assert expected_remedy in run(line, status=1)
        line += f" {flag}"
    assert str(fit) in run(line)


def test_a_saved_fit_serves_the_later_commands(run, fit, shifted, request):
    run(f"fit {FLAGS} --save fit.nc")
    request.getfixturevalue("no_sampling")
    os.remove("trial.csv")
    result = run(
        f"sensitivity fit.nc --delta y=-2 --where arm=active --target {EFFECT} --grid y=-4:0:5 "
        "--threshold 0.5 --plot tip.png --json"
    )
    tipping_point = fit.tipping_point(EFFECT, {"y": range(-4, 1)}, ACTIVE, threshold=0.5)
    assert_frame_equal(to_summary_frame(result["sensitivity"]), shifted.summary())
    assert_frame_equal(pd.DataFrame(result["tipping_point"]["table"]), tipping_point.table)
    assert result["tipping_point"]["crossing"] == tipping_point.crossing
    assert Path("tip.png").read_bytes().startswith(b"\x89PNG")
    run("impute fit.nc -m 2 -o completed.parquet")
    np.testing.assert_array_equal(pd.read_parquet("completed.parquet")["y"], fit.to_long(2)["y"])
    assert "seed cannot be set" in run("impute fit.nc -o a.csv --seed 2", status=1)
    assert "names a saved fit" in run("fit fit.nc", status=1)
    shifted.save("shifted.nc")
    assert "no further deltas" in run("sensitivity shifted.nc --delta y=1", status=1)


@pytest.mark.parametrize("flag", ["", "--shifted"])
def test_impute_applies_a_model_files_deltas_only_if_asked(run, fit, shifted, flag):
    out = run(f"impute model.toml -m 3 -o completed.csv {flag}")
    assert ("without the deltas" in out) == (not flag)
    expected = (shifted if flag else fit).to_long(3)
    np.testing.assert_allclose(pd.read_csv("completed.csv")["y"], expected["y"])


def test_report(run):
    result = run(
        f"report model.toml -o r.html --target {EFFECT} --grid y=-4:0:3 --title '<A>' --json"
    )
    page = Path(result["files"]["report"]).read_text("utf-8")
    assert all(text in page for text in ("&lt;A&gt;", "delta[y]", "ipping point"))


@pytest.mark.filterwarnings("default")
def test_an_unconverged_fit_still_writes_its_files(run):
    result = run(f"impute {FLAGS} --draws 10 -m 2 -o completed.csv --json", status=3)
    assert result["problems"] == result["warnings"] != []
    assert len(pd.read_csv("completed.csv")) == 3 * 400


@pytest.mark.parametrize("source", ["trial.csv", "model.toml"])
@pytest.mark.parametrize("name", ["trial.csv", "sub/../trial.csv", "soft.csv", "hard.csv"])
def test_an_input_is_never_overwritten(run, no_sampling, source, name):
    os.mkdir("sub")
    os.symlink("trial.csv", "soft.csv")
    os.link("trial.csv", "hard.csv")
    before = Path("trial.csv").read_bytes()
    assert "would overwrite the input" in run(f"impute {source} -o {name}", status=1)
    assert Path("trial.csv").read_bytes() == before


def test_a_saved_fit_does_not_replace_its_data_unless_forced(run, fit):
    fit.save("fit.nc")
    before = Path("trial.csv").read_bytes()
    assert "add --force" in run("impute fit.nc -o trial.csv", status=1)
    assert Path("trial.csv").read_bytes() == before
    run("impute fit.nc -m 2 -o trial.csv --force")
    assert len(pd.read_csv("trial.csv")) == 3 * 400


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("inspect model.toml --plot", "a.png"),
        ("fit model.toml --save", "a.nc"),
        ("report model.toml -o", "a.html"),
        (f"sensitivity model.toml --target {EFFECT} --grid y=0:1 --plot", "a.svg"),
    ],
)
def test_an_output_that_exists_is_refused_before_sampling(run, no_sampling, line, name):
    Path(name).write_text("existing content")
    assert "add --force" in run(f"{line} {name}", status=1)
    assert Path(name).read_text() == "existing content"


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [("-m 201", "ess"), ("-m 41 --draws 10", "draws"), ("-m 41 --max-draws 10", "max_draws")],
)
def test_too_many_copies_are_refused_before_sampling(run, monkeypatch, flags, remedy):
    monkeypatch.setattr(
        "bayesimp.inference.run.sample_posterior", lambda *_: pytest.fail("Sampled.")
    )
    assert f"raise {remedy}." in run(f"impute model.toml -o out.csv {flags}", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("impute model.toml -o out.xlsx", ".parquet or .dta"),
        ("impute model.toml -o absent/out.csv", "No such file"),
        ("report model.toml -o directory.html", "a directory"),
        ("report model.toml -o link.html", "overwrite the input model.toml"),
        ("fit model.toml --save trial.csv", "must name a .nc"),
        ("fit model.toml --delta Y=1", "Did you mean 'y'"),
        ("fit model.toml --delta y=1 --where arm=Active", "Did you mean 'active'"),
        ("fit model.toml --delta y=1 --scale logit", "between 0 and 1"),
        ("fit model.toml --delta 'y=normal(0,-1)'", "must be positive"),
        ("fit model.toml --target arm[activ] --grid y=0:1", "arm[active]"),
        ("fit model.toml --grid y=0:1", "--target"),
        ("fit model.toml --strategy y=J2R --reference arm=control", "us(visit | subject)"),
        ("fit model.toml --marginals site", "auxiliary"),
        ("fit model.toml --marginals y --marginals-by Site", "Did you mean 'site'"),
        ("fit model.toml --marginals-by site", "needs marginals"),
        ("fit model.toml --means site", "no predictor 'site'"),
        ("fit model.toml --set 'curves.times = [1]'", "Surv("),
        ("sensitivity trial.csv -f 'y ~ arm'", "give --delta"),
        ("impute trial.csv -o out.csv --shifted", "needs a model file"),
    ],
)
def test_invalid_input_is_rejected_before_sampling(run, no_sampling, line, message):
    os.mkdir("directory.html")
    os.symlink("model.toml", "link.html")
    assert message in run(f"{line} --json", status=1)["error"]


def test_marginals_are_given_by_subgroup(run, fit):
    records = run(f"fit {FLAGS} --json --marginals y --marginals-by site")["marginals"]["y"]
    expected = fit.marginal("y", by="site")["mean"].to_dict()
    assert {record["site"]: record["mean"] for record in records} == expected


def test_a_dry_run_prints_the_model(run, no_sampling):
    Path("model.toml").write_text(f'shrinkage = "ridge"\n{MODEL}')
    assert str(bi.Model("y ~ arm", DATA, shrinkage="ridge")) in run("fit model.toml --dry-run")
    assert "sigma ~ HalfStudentT" in run("fit model.toml --dry-run --details")


@pytest.mark.parametrize(
    ("text", "expected"), [("auto", "auto"), ("none", []), ("auto,", ["auto"]), ("a", ["a"])]
)
def test_the_auxiliary_flag(text, expected):
    assert parse_arguments(["fit", "a.csv", "--auxiliary", text]).settings["auxiliary"] == expected


def test_flags_are_the_keys_of_a_model_file():
    line = """fit a.csv --family y=gamma x=beta --auxiliary a,b c --bounds x=0: z=-1.5:2
        --levels alc='<1,>=1' stage=2,1 ok=FALSE,TRUE zip=01,02 --na-values -9 age=98,99 --sep tab
        --delta 'alc[>=1]=0.5' 'y=between(-1,0)' --where stage=1,2 --set 'priors.a = 0'"""
    where = {"where": {"stage": [1, 2]}}
    assert parse_arguments(shlex.split(line)).settings == {
        "family": {"y": "gamma", "x": "beta"},
        "auxiliary": ["a", "b", "c"],
        "bounds": {"x": [0, np.inf], "z": [-1.5, 2]},
        "levels": {"alc": ["<1", ">=1"], "stage": [2, 1], "ok": [False, True], "zip": ["01", "02"]},
        "read": {"na_values": {"*": ["-9"], "age": ["98", "99"]}, "sep": "\t"},
        "delta": [
            {"column": "alc", "by_level": {">=1": 0.5}, **where},
            {"column": "y", "value": {"between": [-1, 0]}, **where},
        ],
        "priors": {"a": 0},
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--delta y", "pairs such as y=-2"),
        ("--delta y=lots", "takes a number"),
        ("--delta y=1 y=2", "two deltas"),
        ("--grid y=1", "FROM:TO"),
        ("--grid y=0:1:1", "from 2 to"),
        ("--where arm=active", "give one"),
        ("--set 'fromula = 1'", "Did you mean 'formula'"),
        ("--set y~x", "line of TOML"),
        ("--valid-values age=old", "--valid-values takes numbers, not 'old'"),
        ("--valid-values age=inf", "'age' in --valid-values must be a list of numbers"),
        ("--ess 1.5", "--ess must be a whole number"),
        ("--shrinkage lasso", "'ridge' or 'horseshoe'"),
        ("--bounds age=5:1", "'age' in --bounds must be a lower and a higher"),
        ("--sede 1", "bayesimp fit --help"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(shlex.split(f"fit a.csv {flags}"))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "inspect", "fit", "impute", "sensitivity", "report"])
def test_the_examples_in_the_help_are_valid(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([*command.split(), "--help"])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  bayesimp")]
    assert len([parse_arguments(shlex.split(line)[1:]) for line in lines]) >= 2


def test_inspect_needs_no_sampler_and_survives_a_closed_pipe(run):
    script = """
import sys
sys.modules.update(pymc=None, pytensor=None, numba=None, pyreadstat=None, polars=None)
from bayesimp.cli import main
sys.exit(main())
"""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", script, "inspect", "trial.csv"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
