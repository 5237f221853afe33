"""Sphinx configuration. CONTRIBUTING.md has the build commands."""

import sys
from pathlib import Path

import bayesimp

DOCS_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS_DIRECTORY / "_extensions"))
# `bayesimp.baselines` is an attribute of the package, and autodoc needs an importable module.
sys.modules["bayesimp.baselines"] = bayesimp.baselines

project = "bayesimp"
author = "The bayesimp developers"
copyright = author
release = bayesimp.__version__

extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_copybutton",
    "sphinx_design",
    "sphinxcontrib.bibtex",
    # These are in _extensions.
    "command_line_reference",
    "docstring_links",
    "notebook_gallery",
    "page_execution",
]
exclude_patterns = ["_build", "_templates", "**/.ipynb_checkpoints"]
templates_path = ["_templates"]
nitpicky = True
# Docstrings quote Python strings, which must keep their straight quotes.
smartquotes = False
# A page that was not executed has no language metadata.
suppress_warnings = ["myst-nb.lexer"]

myst_enable_extensions = ["colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 4
nb_merge_streams = True
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div:not(.output) > div.highlight pre"

bibtex_bibfiles = sorted(map(str, DOCS_DIRECTORY.glob("references/*.bib")))
bibtex_reference_style = "author_year"

# Docstrings put parameter names in single backticks.
default_role = "literal"
autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_sourcelink_suffix = ""
html_sidebars = {"index": []}
html_theme_options = {
    "footer_start": ["copyright"],
    "footer_end": [],
    "logo": {"text": project},
    "navbar_align": "left",
    "secondary_sidebar_items": {"**": ["page-toc", "sourcelink"], "index": []},
}
