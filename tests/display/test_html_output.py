import base64
import re
from functools import cache
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from examples import add_blank_rows, fit_quickly, make_clinic_data
from matplotlib import pyplot

import bayesimp as bi
from bayesimp.display.document_blocks import ImageBlock
from bayesimp.display.model_summaries import format_summary_cells
from bayesimp.display.report.sections import _describe_coding
from bayesimp.studies.study import Study

SPECIAL_NAME = "<script>$a$_b & {{ 6*7 }}"
DATA = make_clinic_data().rename(columns={"weight": SPECIAL_NAME})
GUIDELINE = [
    "Amount of missing data",
    "Reasons for missingness",
    "Differences between complete and incomplete data",
    "Method used to account for missing data",
    "Software",
    "Number of imputed datasets",
    "Imputation model",
    "Derived variables",
    "Diagnostics",
    "Pooling",
    "Listwise deletion",
    "Sensitivity analysis",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.parts = []
        self.feed(html)
        self.text = " ".join(self.parts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.parts += filter(None, [data.strip()])

    def get_text_after(self, title):
        return self.text.partition(title)[2]


@cache
def build_model():
    formula = f"score ~ `{SPECIAL_NAME}` + log(creat) + site"
    return bi.Model(formula, DATA, auxiliary=["proxy"], conditionals="linear")


@cache
def get_fit():
    return build_model().fit(seed=3, ess=400, progress=False)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "out.html"
    fit = get_fit()
    shifted = [fit.sensitivity({SPECIAL_NAME: bi.Delta(value)}) for value in (-1, 1)]
    tipping = fit.tipping_point(SPECIAL_NAME, {"score": [-1, 1]})
    open_figures = pyplot.get_fignums()
    fit.report(path, shifted, tipping, reasons="<i>Scales</i> broke.", title="<u>Mine</u>")
    assert pyplot.get_fignums() == open_figures
    return Page(path.read_text("utf-8"))


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    """The text of a report, without the time that its images take."""
    monkeypatch.setattr(
        "bayesimp.display.report.sections._render_plot", lambda _, t: ImageBlock("", t)
    )

    def write(fit, **options):
        fit.report(tmp_path / "out.html", **options)
        return Page((tmp_path / "out.html").read_text("utf-8"))

    return write


def test_every_item_of_the_guideline_has_a_section(page):
    for number, item in enumerate(GUIDELINE, start=1):
        assert f"{number}. {item}" in page.parts
    assert "Warning" not in page.text


def test_the_page_fetches_nothing_and_runs_nothing(page):
    assert not {tag for tag, _ in page.tags} & {"script", "i", "u", "iframe", "object"}
    for _, attributes in page.tags:
        assert attributes.get("src", attributes.get("href", "#")).startswith(("#", "data:"))
    assert not re.search(r"url\(|@import", page.text)
    assert {SPECIAL_NAME, "<u>Mine</u>", "<i>Scales</i> broke."} <= set(page.parts)


def test_images_are_well_formed_and_keep_names_as_text(page):
    sources = [attributes["src"].partition(",")[2] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) == 7
    for source in sources:
        image = ElementTree.fromstring(base64.b64decode(source))
        assert SPECIAL_NAME in " ".join(node.text or "" for node in image.findall(".//{*}text"))


def test_the_methods_are_those_of_the_fit(page):
    methods = page.get_text_after("A draft")
    summary = get_fit().summary()
    complete = len(DATA.dropna(subset=["score", SPECIAL_NAME, "creat", "site"]))
    for phrase in [
        f"creat ({DATA.creat.isna().sum()} of 200",
        f"In all, {complete} observations",
        "missing at random",
        "by log-normal regression",
        "by multinomial logistic regression",
        "proxy by linear regression",
        "the logarithm of creat",
        "recomputed from each imputation",
        f"kept {get_fit().idata.posterior.sizes['draw']} draws from each after warm-up",
        "(random seed 3)",
        f"largest R-hat was {summary.r_hat.max():.3f}",
        f"imputed values of {SPECIAL_NAME} by -1 unit.",
        f"With the varied shift at zero, the coefficient of {SPECIAL_NAME} was",
    ]:
        assert phrase in methods.partition("The reporting guideline")[0]
    assert "Reference levels: site = east." in page.text


def test_the_report_has_a_table_1(page, write_report):
    cell = get_fit().describe().loc[("score, mean (SD)", ""), "Overall"]
    assert f"score, mean (SD) {cell}" in page.get_text_after("Description of the data")
    assert "Overall east north west" in write_report(get_fit(), describe={"by": "site"}).text
    assert "Description of the data" not in write_report(get_fit(), describe=False).text


def test_comparisons_give_the_numbers_of_their_fits(page):
    others = {
        "11. Listwise": get_fit().complete_cases(),
        "12. Sensitivity": get_fit().sensitivity({SPECIAL_NAME: bi.Delta(1)}),
    }
    for title, other in others.items():
        row = format_summary_cells(other.summary()).loc[SPECIAL_NAME]
        assert f"{row['mean']} ({row.lower}, {row.upper})" in page.get_text_after(title)
    assert "The conclusion does not change" in page.get_text_after("12. Sensitivity")


def test_a_failure_to_converge_comes_first(write_report):
    with pytest.warns(bi.ConvergenceWarning):
        fit = build_model().fit(seed=1, draws=10, progress=False)
    text = write_report(fit).text
    assert text.index(fit.problems[0]) < text.index("Results")
    assert "did not meet its convergence criteria (R-hat exceeded 1.01" in text
    assert fit.problems[0] in Page(fit._repr_html_()).text


def test_a_selection_model_is_not_called_missing_at_random(write_report):
    options = {"selection": "missing(score) ~ score", "priors": {"missing(score)~score": 0.5}}
    text = write_report(fit_quickly("score ~ age", DATA, **options)).text
    assert "assumed to be missing at random" not in text
    assert (
        "fixed the coefficient of score in the model for whether score was missing at 0.5" in text
    )
    assert "None was given for this page" in text


def test_a_table_with_no_missing_values_claims_no_imputation(write_report):
    text = write_report(fit_quickly("proxy ~ age", DATA)).text
    assert "Nothing was imputed" in text
    assert "missing at random" not in text
    assert "complete cases" not in text


def test_blank_rows_that_the_fit_left_out_are_counted(write_report, rng):
    data = add_blank_rows(pd.DataFrame(rng.normal(size=(60, 23))).add_prefix("x"))
    text = write_report(fit_quickly("x0 ~ .", data, ess=100)).text
    assert "The data comprised 63 observations" in text
    assert "In all, 60 observations" in text
    assert "with no recorded value (3) were left out of the fit" in text


def test_a_shifted_fit_reports_itself_beside_its_origin(write_report):
    page = write_report(get_fit().sensitivity({"score": bi.Delta(3)}))
    main = format_summary_cells(get_fit().summary()).loc["Intercept", "mean"]
    assert f"Intercept {main}" in page.text.partition("Methods")[0]
    assert "Scenario 1. delta[score] = 3" in page.text


def test_a_failed_report_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    (path := tmp_path / "out.html").write_text("old")
    monkeypatch.setattr("bayesimp.display.report.writer.render_report", fail)
    with pytest.raises(KeyboardInterrupt):
        get_fit().report(path, overwrite=True)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_a_report_replaces_an_earlier_report(tmp_path, monkeypatch):
    get_fit().report(path := tmp_path / "out.html")
    monkeypatch.setattr("bayesimp.display.report.writer.render_report", lambda *_: "second")
    get_fit().report(path)
    assert path.read_text().startswith("second<!-- bayesimp")


def test_invalid_report_arguments_write_nothing(tmp_path):
    fit = get_fit()
    other = fit_quickly("score ~ age", DATA)
    path = tmp_path / "out.html"
    requests = [
        ("must end in .html", lambda: fit.report(tmp_path / "data.csv")),
        ("Cannot write", lambda: fit.report(tmp_path / "absent" / "out.html")),
        ("result of fit.sensitivity", lambda: fit.report(path, {"score": 1})),
        ("another model", lambda: fit.report(path, other.sensitivity({"score": 1}))),
        (
            "another model",
            lambda: fit.report(path, None, other.tipping_point("age", {"score": [0, 1]})),
        ),
        ("In describe", lambda: fit.report(path, describe={"group": "site"})),
        ("came from", lambda: fit.complete_cases().report(path)),
    ]
    for message, request in requests:
        with pytest.raises(bi.Error, match=message):
            request()
    assert not list(tmp_path.iterdir())


def build_study():
    runs = [{"mean": {"estimates": [[v, 1, v - 2, v + 2]], "converged": True}} for v in (0, 1, 3)]
    return Study(runs, ["mean"], {SPECIAL_NAME: 1}, 1, 0.95)


@pytest.mark.parametrize(
    "create_result",
    [
        build_model,
        get_fit,
        build_study,
        lambda: bi.explore(DATA),
        lambda: get_fit().sensitivity({SPECIAL_NAME: bi.Delta(1)}),
        lambda: get_fit().tipping_point(
            SPECIAL_NAME, {SPECIAL_NAME: np.arange(2), "score": np.arange(2)}
        ),
    ],
)
def test_notebook_reprs_escape_names(create_result):
    page = Page(create_result()._repr_html_())
    tags = [tag for tag, _ in page.tags]
    assert SPECIAL_NAME in page.text
    assert "table" in tags
    assert "script" not in tags
    assert "mathjax_ignore" in page.tags[0][1]["class"]


def test_every_reference_level_is_named():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({name: rng.choice(["no", "yes"], 60) for name in ("smoker", "ex_smoker")})
    data = data.assign(y=rng.normal(size=60), x=rng.normal(size=60), c=rng.integers(1, 4, 60))
    fit = fit_quickly("y ~ C(smoker, 'yes') + ex_smoker + x:ex_smoker + C(c)", data, ess=50)
    text = _describe_coding(fit._draws.joint.plan.outcomes[0], fit._draws.table)
    assert re.findall(r"\w+ = \w+", text) == ["smoker = yes", "ex_smoker = no", "c = 1"]
