"""A model file prints what the same analysis gives in Python."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from sensitivity.cases import ACTIVE, CONTROL, EFFECT, two_arms

import bayesimp as bi
from bayesimp.cli import main

START = 'data = "trial.csv"\nlevels.arm = ["control", "active"]\nfit = { seed = 1, ess = 200 }\n'
FORMULA = 'formula = "y ~ arm"\n'
DELTA = FORMULA + '[[delta]]\ncolumn = "y"\n'
TIPPING = FORMULA + f'[tipping_point]\ntarget = "{EFFECT}"\n'
AXIS = '[[tipping_point.delta]]\ncolumn = "y"\n'


def make_trial_data():
    data = two_arms().round(3)
    data["smoke"] = pd.Series(np.resize(["never", "former", "current"], 400)).mask(data.index < 40)
    data["lod"] = np.where(data.index < 190, -1.5, np.nan)
    data["high"] = data.index >= 390
    return data


def fit_model(formula="y ~ arm", **options):
    return bi.Model(formula, make_trial_data(), **options).fit(seed=1, ess=200, progress=False)


@pytest.fixture
def run_model_file(tmp_path, capsys):
    def run_model_file(text, status=0):
        make_trial_data().to_csv(tmp_path / "trial.csv", index=False)
        (tmp_path / "model.toml").write_text(START + text)
        assert main(["fit", str(tmp_path / "model.toml"), "--quiet"]) == status
        return capsys.readouterr()

    return run_model_file


def test_deltas_of_every_form(run_model_file):
    out, _ = run_model_file("""
        formula = "y ~ arm + smoke"
        marginals = ["smoke"]
        [[delta]]
        column = "smoke"
        by_level = { current = 1, former = { distribution = "Uniform", lower = 0, upper = 1 } }
        [[delta]]
        column = "y"
        value = { between = [-4, 0], probability = 0.8 }
        where = { arm = "active", site = ["a", "b"] }
        [[delta]]
        column = "y"
        value = 0.5
        scale = "sd"
    """)
    expert = bi.Delta(bi.elicit(-4, 0, 0.8), {"arm": "active", "site": ["a", "b"]})
    deltas = {
        "smoke": bi.Delta({"current": 1, "former": pm.Uniform.dist(0, 1)}),
        "y": [expert, bi.Delta(0.5, scale="sd")],
    }
    assert str(fit_model("y ~ arm + smoke").sensitivity(deltas)) in out
    assert out.count("In the population: smoke") == 2


def test_a_tipping_point_and_its_plot(run_model_file, tmp_path):
    options = 'threshold = 0.5\nlevel = 0.9\nplot = "tip.png"\n'
    grid = 'value = { from = -4, to = 0, points = 5 }\nwhere = { arm = "active" }'
    out, _ = run_model_file(TIPPING + options + AXIS + grid)
    expected = fit_model().tipping_point(
        EFFECT, {"y": range(-4, 1)}, ACTIVE, threshold=0.5, level=0.9
    )
    assert str(expected) in out
    assert (tmp_path / "tip.png").read_bytes().startswith(b"\x89PNG")


def test_a_contrast_over_two_deltas(run_model_file):
    axes = [f'{AXIS}value = [-4, 0]\nwhere.arm = "{arm}"\n' for arm in ("active", "control")]
    out, _ = run_model_file(
        FORMULA + f'[tipping_point]\ntarget = {{ "{EFFECT}" = 2 }}\n' + "".join(axes)
    )
    deltas = {"y": [bi.Delta([-4, 0], arm) for arm in (ACTIVE, CONTROL)]}
    assert str(fit_model().tipping_point({EFFECT: 2}, deltas)) in out


def test_a_selection_model_and_limits(run_model_file):
    out, _ = run_model_file("""
        formula = "y ~ arm"
        selection = ["missing(y) ~ arm + y"]
        priors."missing(y)~y" = 0.5
        [[censored.y]]
        below = "lod"
        [[censored.y]]
        above = 2
        where = { high = true }
    """)
    limits = [bi.Censored("lod"), bi.Censored(above=2, where={"high": True})]
    options = {"selection": "missing(y) ~ arm + y", "priors": {"missing(y)~y": 0.5}}
    assert str(fit_model(censored={"y": limits}, **options)) in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DELTA, "needs a column, and"),
        (DELTA + "value = 1\nby_level = { a = 1 }", "needs a column, and"),
        (DELTA + "valeu = 1", "Did you mean 'value'"),
        (DELTA + 'value = "1"', "must be a number"),
        (DELTA + "value = { between = [1, 0] }", "a lower and a higher number"),
        (DELTA + "value = { from = 1 }", "both from and to"),
        (DELTA + "value = 1\nwhere = 1", "must be a table"),
        (DELTA + 'value = 1\nwhere.arm = "Active"', "Did you mean 'active'"),
        (DELTA.replace('= "y"', '= "arm"') + "value = 1", "'arm' is complete"),
        (TIPPING, "[[tipping_point.delta]]"),
        (TIPPING + AXIS + "value = { from = 0, to = 1, points = 1 }", "from 2 to"),
        (TIPPING + 'plot = "trial.csv"\n' + AXIS + "value = [0, 1]", ".png, .pdf or .svg"),
        (FORMULA + "[censored.y]\nbelwo = 1", "Did you mean 'below'"),
        (FORMULA + 'selection = "missing(y) ~ y"', "prior or a fixed value"),
    ],
)
def test_an_input_error_is_one_line(run_model_file, text, message):
    _, err = run_model_file(text, status=1)
    (line,) = (each for each in err.splitlines() if not each.startswith("bayesimp: warning"))
    assert message in line
