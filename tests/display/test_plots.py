import io
from functools import cache
from xml.etree import ElementTree

import matplotlib
import nbformat
import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly, get_summary_draws, make_clinic_data
from matplotlib import pyplot
from nbclient import NotebookClient
from scipy.signal import find_peaks
from scipy.stats import norm

import bayesimp as bi
from bayesimp.display.model_diagram import get_parent_columns
from bayesimp.display.study_results import plot_study
from bayesimp.display.survival_plots import plot_survival_curves

SPECIAL_NAME = "$a$_b"
LABEL = r"cost in $\frac$ <b>"
DATA = make_clinic_data().rename(columns={"weight": SPECIAL_NAME})
DATA.attrs["labels"] = {"score": LABEL}


@cache
def get_fit():
    return fit_quickly(f"score ~ `{SPECIAL_NAME}` * age + site", DATA, conditionals="linear")


def extract_text(plotted):
    """What is drawn as plain text. Mathematics would come as single letters."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plotted.figure.savefig(buffer, format="svg")
    nodes = ElementTree.fromstring(buffer.getvalue()).findall(".//{*}text")
    return " ".join(node.text or "" for node in nodes)


def build_study_table():
    index = pd.MultiIndex.from_tuples([("mean", SPECIAL_NAME)], names=["method", "row"])
    return pd.DataFrame({"bias": 0.1, "bias_se": 0.01}, index)


def build_curve_table():
    table = pd.DataFrame(
        {"row": [SPECIAL_NAME, "b"], "time": 1, "mean": 0.5, "lower": 0, "upper": 1}
    )
    table.attrs["points"] = 1
    return table


PLOTS = {
    "patterns": lambda: bi.explore(DATA).plot(),
    "flux": lambda: bi.explore(DATA).plot("flux"),
    "comparison": lambda: bi.explore(DATA).plot("comparison"),
    "imputed": lambda: get_fit().plot_imputed(kind="box"),
    "scatter": lambda: get_fit().plot_imputed("site", "scatter", against=SPECIAL_NAME),
    "coefficients": lambda: get_fit().plot_coefficients(),
    "coefficient_panels": lambda: get_fit().plot_coefficients(shared=False),
    "effect": lambda: get_fit().plot_effect("site", by=SPECIAL_NAME),
    "graph": lambda: get_fit().plot_model(),
    "adjacency_matrix": lambda: bi.Model(
        None, DATA.mask(np.eye(200, 10) > 0), conditionals="linear"
    ).plot(),
    "trace": lambda: get_fit().plot_trace(SPECIAL_NAME),
    "rank": lambda: get_fit().plot_rank([SPECIAL_NAME, f"{SPECIAL_NAME}~age"]),
    "check": lambda: get_fit().plot_check(SPECIAL_NAME),
    "tipping": lambda: get_fit().tipping_point(SPECIAL_NAME, {SPECIAL_NAME: [-1, 1]}).plot(),
    "study": lambda: plot_study(build_study_table(), ["bias"], 0.95),
    "survival": lambda: plot_survival_curves(build_curve_table(), None),
}


@pytest.mark.parametrize("name", PLOTS)
@pytest.mark.filterwarnings("error")
def test_names_stay_text(name):
    assert SPECIAL_NAME in extract_text(PLOTS[name]())


def test_variable_labels_are_shown():
    assert f"{LABEL} (score)" in extract_text(get_fit().plot_imputed("score"))
    assert f"{LABEL} (score)" in extract_text(bi.explore(DATA).plot())


def test_the_plotted_imputations_are_those_returned():
    frames = get_fit().imputations(3)
    missing_mask = DATA.isna()
    strip, bars = get_fit().plot_imputed(["score", "site"], "strip", m=3).axes
    samples = [DATA.score.dropna(), *(frame.score[missing_mask.score] for frame in frames)]
    for line, sample in zip(strip.lines, samples, strict=True):
        np.testing.assert_allclose(line.get_ydata(), sample)
    imputed = pd.concat(frame.site[missing_mask.site] for frame in frames)
    proportions = [
        values.value_counts(normalize=True).sort_index() for values in (DATA.site, imputed)
    ]
    np.testing.assert_allclose([bar.get_height() for bar in bars.patches], np.ravel(proportions))


def test_a_density_has_the_mean_of_its_sample():
    x, y = get_fit().plot_imputed("score").axes[0].lines[-1].get_data()
    assert y.sum() * (x[1] - x[0]) == pytest.approx(1)
    assert np.average(x, weights=y) == pytest.approx(DATA.score.mean(), abs=0.02)


def test_the_density_of_rounded_values_is_unimodal_and_matches_their_proportions(rng):
    scores = np.repeat(np.arange(7.0), [150, 300, 500, 700, 500, 300, 150])
    data = pd.DataFrame({"score": np.r_[scores, [np.nan] * 20], "x": rng.normal(size=2620)})
    fit = fit_quickly("score ~ x", data, conditionals="linear", bounds={"score": (0, 6)})
    x, y = fit.plot_imputed("score").axes[0].lines[-1].get_data()
    assert len(find_peaks(y)[0]) == 1
    assert np.interp(0, x, y) == pytest.approx((scores == 0).mean(), rel=0.3)


def test_a_shifted_fit_draws_its_shifted_values():
    fits = get_fit(), get_fit().sensitivity({"score": bi.Delta(5)})
    before, after = (fit.plot_imputed("score", "strip").axes[0].lines[1] for fit in fits)
    np.testing.assert_allclose(after.get_ydata() - before.get_ydata(), 5)


def test_coefficients_are_plotted_beside_the_complete_cases():
    lines = get_fit().plot_coefficients("age", level=0.8).axes[0].lines
    for index, fit in enumerate([get_fit(), get_fit().complete_cases()]):
        plotted = np.r_[lines[2 * index].get_xdata(), lines[2 * index + 1].get_xdata()]
        np.testing.assert_allclose(plotted, fit.summary(0.8).loc["age", ["lower", "upper", "mean"]])


def test_the_coefficient_plot_is_a_forest_plot_of_the_slopes():
    (ax,) = get_fit().plot_coefficients(complete_cases=False).axes
    slopes = get_fit().summary().drop(["Intercept", "sigma"])
    labels = [label.get_text().replace("\\$", "$") for label in ax.get_yticklabels()]
    assert labels == list(slopes.index)
    *estimates, zero = ax.lines
    points = np.array([line.get_xydata()[0] for line in estimates[1::2]])
    np.testing.assert_allclose(points, np.c_[slopes["mean"], range(len(slopes))])
    assert list(zero.get_xdata()) == [0, 0]
    texts = [text.get_text().replace("\N{MINUS SIGN}", "-") for text in ax.texts]
    errors = [float(text.split()[0]) for text in texts] - slopes["mean"]
    assert (errors.abs() < 0.05 * slopes["sd"]).all()


def test_an_effect_is_the_fitted_outcome_at_the_given_values():
    x, y = get_fit().plot_effect("age", at={SPECIAL_NAME: 2, "site": "north"}).lines[0].get_data()
    b = get_fit().summary()["mean"]
    start = b["Intercept"] + 2 * b[SPECIAL_NAME] + b["site[north]"]
    np.testing.assert_allclose(y, start + (b["age"] + 2 * b[f"{SPECIAL_NAME}:age"]) * x)
    assert (x[0], x[-1]) == (DATA.age.min(), DATA.age.max())


def test_an_effect_on_a_bounded_outcome_is_its_mean():
    x, noise = np.random.default_rng(5).normal(size=(2, 300))
    data = pd.DataFrame({"x": x, "y": 1 + x + noise}).query("y > 0")
    fit = fit_quickly("y ~ x", data, bounds={"y": (0, None)})
    x, y = fit.plot_effect("x").lines[0].get_data()
    start, slope, sd = get_summary_draws(fit, ["Intercept", "x", "sigma"]).reshape(3, -1, 1)
    z = (start + slope * x) / sd
    np.testing.assert_allclose(y, (sd * (z + norm.pdf(z) / norm.cdf(z))).mean(axis=0), rtol=1e-3)


def test_an_effect_under_a_logit_is_an_odds_ratio():
    fit = fit_quickly("smoker ~ age + I(age**2) + proxy", DATA)
    ax = fit.plot_effect("age", at={"age": 1})
    x, y = ax.lines[0].get_data()
    slope, curvature = get_summary_draws(fit, ["age", "I(age**2)"]).reshape(2, -1, 1)
    logs = slope * (x - 1) + curvature * (x**2 - 1)
    np.testing.assert_allclose(y, np.exp(logs.mean(axis=0)))
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(np.exp(np.quantile(logs, 0.975, axis=0)).max())
    assert "odds ratio for smoker = 1, against age = 1" in ax.get_ylabel()


def test_the_diagram_follows_the_factorization():
    formula = 'Surv(time, status == "dead") ~ age + log(copper)'
    model = bi.Model(formula, bi.datasets.pbc(), auxiliary=["chol"], conditionals="linear")
    outcome = formula.partition(" ~")[0]
    assert get_parent_columns(model.plan) == {
        "copper": {"age": True},
        outcome: {"age": True, "copper": False},
        "chol": {"age": True, "copper": True, outcome: True},
    }
    assert len(model.plot().patches) == 4 + 6


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: fit.plot_imputed("age"), "no imputed column 'age'"),
        (lambda fit: fit.plot_imputed(kind="violin"), "no kind of plot"),
        (lambda fit: fit.plot_imputed(against="age"), "needs kind='scatter'"),
        (lambda fit: fit.plot_imputed(m=0), "m must be"),
        (lambda fit: fit.plot_coefficients("Age"), "Did you mean 'age'"),
        (lambda fit: fit.plot_effect("score"), "no predictor 'score'"),
        (lambda fit: fit.plot_effect("age", by="age"), "given twice"),
        (lambda fit: fit.plot_effect("age", at={"site": "south"}), "no observed level"),
        (lambda fit: fit.plot_trace("nothing"), "no row"),
    ],
)
def test_bad_arguments_leave_no_figure(draw, message):
    with pytest.raises(bi.Error, match=message):
        draw(get_fit())
    assert not pyplot.get_fignums()


@pytest.mark.slow
def test_a_notebook_shows_each_figure_once(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    cells = {
        "import bayesimp as bi; data = bi.datasets.airquality()[['Ozone', 'Wind']]": 0,
        "fit = bi.Model('Ozone ~ Wind', data, 'lognormal').fit(seed=1, ess=100)": 0,
        "fit.report('first.html')": 0,
        "fit.plot_imputed()": 1,
        "figure = fit.plot_imputed()": 1,
        "figure": 1,
        "for kind in ('box', 'strip'): fit.plot_imputed(kind=kind)": 2,
        "fit.report('second.html')": 0,
        "fit.plot_check()": 1,
        "fit.plot_trace()": 1,
        "fit.plot_effect('Wind')": 1,
        "bi.explore(data).plot();": 1,
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    figure_counts = {
        cell.source: sum("image/png" in output.get("data", ()) for output in cell.outputs)
        for cell in notebook.cells
    }
    assert figure_counts == cells
