"""The README, and what the documentation build cannot check about itself."""

import io
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
README_TEXT = (ROOT / "README.md").read_text("utf-8")
FRONT_MATTER = "---\nfile_format: mystnb\nkernelspec: {name: python3}\n---\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesimp.ConvergenceWarning", "error::bayesimp.Notice")
def test_the_readme_example_gives_its_output(tmp_path, monkeypatch, capsys):
    code, output = re.search(
        r"```python\n(.*?)```\n\n```text\n(.*?)```", README_TEXT, re.S
    ).groups()
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    actual = pd.read_csv(io.StringIO(capsys.readouterr().out), sep=r"\s+")
    expected = pd.read_csv(io.StringIO(output), sep=r"\s+")
    assert actual.index.equals(expected.index)
    assert actual.columns.equals(expected.columns)
    # Draws differ between processors. These are the Monte Carlo SEs at a bulk ESS of 1,000 and a
    # tail ESS of 500, in posterior SDs. Four SEs of a difference are allowed, and rounding.
    relative_errors = np.array([1000**-0.5, 1000**-0.5, 2.67 * 500**-0.5, 2.67 * 500**-0.5])
    tolerance = 4 * np.sqrt(2) * np.outer(expected["sd"], relative_errors) + 0.01
    np.testing.assert_array_less(abs(actual - expected), tolerance)
    (figure_path,) = tmp_path.iterdir()
    assert f'src="docs/_static/{figure_path.name}"' in README_TEXT


def test_the_readme_links_to_existing_files_and_headings():
    links = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]+)#?([^)"]*)', README_TEXT)
    assert links
    for name, anchor in links:
        assert (ROOT / name).exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / name).read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_notebooks_are_stored_without_outputs():
    paths = list(DOCS_DIRECTORY.glob("examples/*.ipynb"))
    assert paths
    for path in paths:
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells), path.name


def test_no_page_has_python_code_that_the_build_does_not_execute():
    paths = [path for path in DOCS_DIRECTORY.rglob("*.md") if "_build" not in path.parts]
    assert [path.name for path in paths if "```python" in path.read_text("utf-8")] == []


@pytest.mark.slow
def test_page_execution_rejects_errors_and_unexpected_warnings(tmp_path):
    warning_code = "import warnings; warnings.warn('first'); leftover = 1"
    unconverged_code = (
        "import warnings, bayesimp as bi; warnings.simplefilter('ignore')\n"
        "data = bi.datasets.airquality()\n"
        "fit = bi.Model('Temp ~ Wind', data, conditionals='linear').fit(seed=1, draws=10)"
    )
    # They run in this order in one kernel, so no page may inherit variables or warning filters.
    expected_error_by_code = {
        unconverged_code: "The fit 'fit' has not converged",
        warning_code: "without the tag 'expected-warning' warned",
        "leftover": "name 'leftover' is not defined",
        ":tags: [expected-warning]\n1": "with the tag 'expected-warning' did not warn",
    }
    paths = [tmp_path / f"page{index}.md" for index in range(len(expected_error_by_code))]
    for path, code in zip(paths, expected_error_by_code, strict=True):
        path.write_text(f"{FRONT_MATTER}```{{code-cell}}\n{code}\n```\n")
    script_path = DOCS_DIRECTORY / "_extensions/page_execution.py"
    process = subprocess.run([sys.executable, script_path, *paths], capture_output=True, text=True)
    assert process.returncode == 1
    reports = re.split(r"page\d\.md: \d+ s", process.stdout)[1:]
    for report, expected_error in zip(reports, expected_error_by_code.values(), strict=True):
        assert expected_error in report
