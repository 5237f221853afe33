"""Printed models and fits, and progress."""

import re
import threading

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import add_blank_rows, fit_quickly, make_clinic_data

import bayesimp as bi
from bayesimp.display.model_summaries import format_summary_table
from bayesimp.progress import tracking

DATA = make_clinic_data()


def collapse_whitespace(printed):
    return " ".join(str(printed).split())


@pytest.fixture(scope="module")
def model():
    return bi.Model(
        "score ~ age + weight + log(creat) + dose + site",
        DATA,
        family={"score": "student"},
        conditionals="linear",
        order=["dose", "creat", "weight", "site"],
        auxiliary=["proxy"],
        bounds={"weight": (-5, 7)},
        priors={"age": pm.Normal.dist(2, 0.25)},
    )


@pytest.mark.parametrize(
    ("formula", "family", "detail"),
    [
        ("score ~ age + weight + log(creat) + dose + site", "student", "as given"),
        ("dose ~ age", "ordinal", "low, middle, high"),
        ("creat ~ age + dose", "lognormal", "log or root"),
        ("weight ~ age + dose + creat", "gaussian", "-5, 7"),
        ("site ~ age + dose + creat + weight", "categorical", "east, north, west"),
        ("proxy ~ age + dose + creat + weight + site + score", "gaussian", "identity link"),
    ],
)
def test_a_model_shows_each_conditional(model, formula, family, detail):
    pattern = rf"{re.escape(formula)} family (\w+) (.*?) missing (\d+) of 200"
    shown, details, missing = re.search(pattern, collapse_whitespace(model)).groups()
    assert (shown, int(missing)) == (family, DATA[formula.split()[0]].isna().sum())
    assert detail in details


def test_a_model_shows_only_the_priors_that_were_given(model):
    assert re.findall(r"\S+ ~ [A-Z]\w+\([^)]*\)", str(model)) == ["age ~ Normal(2, 0.25)"]
    assert "model.priors()" in str(model)


def test_priors_lists_every_parameter(model):
    priors = model.priors()
    parameters = [p for conditional in model.plan.conditionals for p in conditional.parameters]
    assert priors["prior"].to_dict() == {p.name: str(p.prior) for p in parameters}
    assert list(priors.index[priors["source"] == "given"]) == ["age"]
    assert priors.loc["proxy~sigma", ["column", "role"]].tolist() == ["proxy", "auxiliary"]


@pytest.mark.parametrize("outcome_count", [0, 1, 12])
def test_a_large_model_fits_on_a_screen(outcome_count, capsys):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 45))).add_prefix("variable_")
    data = data.mask(rng.random(data.shape) < 0.05)
    predictors = " + ".join(data.columns[12:])
    formulas = [f"{name} ~ {predictors}" for name in data.columns[:outcome_count]]
    large = bi.Model(formulas or None, data, conditionals="linear")
    lines = str(large).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    shown_count = sum(bool(re.match(r"  variable_\d+ ~", line)) for line in lines)
    hidden_count = sum(map(int, re.findall(r"\.\.\. and (\d+) more\n", str(large))))
    assert shown_count + hidden_count == len(large.plan.conditionals)
    assert f"<summary>{len(large.plan.conditionals)} conditionals" in large._repr_html_()
    large.print_details()
    details = collapse_whitespace(capsys.readouterr().out)
    assert all(conditional.formula in details for conditional in large.plan.conditionals)


def test_details_show_every_prior_and_mark_those_given(model, capsys):
    model.print_details()
    text = collapse_whitespace(capsys.readouterr().out)
    for conditional in model.plan.conditionals:
        for parameter in conditional.parameters:
            assert f"{parameter.name.split('~')[-1]} ~ {parameter.prior}" in text
    assert re.findall(r"\S+ ~ \w+\([^)]*\)\*", text) == ["age ~ Normal(2, 0.25)*"]


def test_a_model_shows_totals_and_reference_levels_within_100_columns(model):
    missing = DATA[["score", "weight", "creat", "dose", "site"]].isna().sum().sum()
    assert f"200 rows with {missing} missing cells" in str(model)
    assert "dose=low" in collapse_whitespace(model)
    assert "site=east" in collapse_whitespace(model)
    assert max(map(len, str(model).splitlines())) <= 100


def test_a_model_counts_blank_rows():
    text = collapse_whitespace(bi.Model("score ~ age", add_blank_rows(DATA, 7)))
    assert "207 rows" in text
    assert re.search(r"Rows[^.]*\b7\b", text)


def test_a_model_says_what_becomes_of_an_unobserved_level():
    data = DATA.assign(dose=DATA.dose.mask(DATA.dose == "middle"))
    assert "'middle' of 'dose' is never observed" in collapse_whitespace(
        bi.Model("score ~ dose", data)
    )


def test_a_model_says_what_a_predictor_outside_the_analysis_assumes():
    model = bi.Model("score ~ weight", DATA, conditionals=["weight ~ proxy"])
    assert any("proxy" in note and "auxiliary" in note for note in model.plan.notes)


def test_a_fit_shows_its_formula_size_seed_and_rows():
    fit = fit_quickly("score ~ weight + site", DATA, auxiliary=[])
    head, table = str(fit).split("\n\n")
    missing = DATA[["score", "weight", "site"]].isna().sum().sum()
    for words in ["score ~ weight + site", "gaussian", "200 rows", f"{missing} missing", "seed 1"]:
        assert words in head
    assert "WARNING" not in head
    assert [line.split()[0] for line in table.splitlines()[1:]] == list(fit.summary().index)


def test_a_fit_says_when_its_outcome_is_truncated():
    assert "truncated" in str(fit_quickly("creat ~ age", DATA, bounds={"creat": (0, None)}))


def test_a_missed_target_is_in_a_warning_and_in_the_printed_fit():
    with pytest.warns(bi.ConvergenceWarning, match="(Intercept|weight|sigma).*max_draws") as caught:
        fit = bi.Model("score ~ weight", DATA).fit(seed=1, ess=5000, max_draws=50, progress=False)
    assert not fit.converged
    assert f"WARNING: {caught.pop(bi.ConvergenceWarning).message}" in collapse_whitespace(fit)


@pytest.mark.parametrize("unit", 10.0 ** np.arange(-15, 16, 3))
def test_rounding_loses_a_hundredth_of_an_sd_at_most(unit):
    values = np.array([31.41593, 1.23456, 28.98765, 33.87654]) * unit
    columns = ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]
    line = format_summary_table(pd.DataFrame([[*values, 812.3, 640.8, 1.0042]], ["b"], columns))
    shown = line.splitlines()[1].split()
    np.testing.assert_allclose(np.array(shown[1:5], float), values, rtol=0, atol=values[1] / 100)
    assert shown[5:] == ["812", "641", "1.004"]


@pytest.mark.parametrize("progress", [True, False])
def test_progress_goes_to_stderr_when_asked_for(progress, capsys):
    bi.Model("score ~ age", DATA).fit(seed=1, ess=400, progress=progress)
    out, err = capsys.readouterr()
    assert (out, "Sampling" in err) == ("", progress)


def test_long_compilation_is_announced_even_without_progress(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "COMPILE_NOTICE_SECONDS", 0)
    with tracking.report_compilation("the model"):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join(10)
    assert capsys.readouterr().err == "Compiling the model.\n"


def test_short_compilation_is_silent(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "COMPILE_NOTICE_SECONDS", 3600)
    with tracking.report_compilation("the model"):
        pass
    assert capsys.readouterr().err == ""
