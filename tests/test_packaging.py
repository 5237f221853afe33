"""The package's metadata agrees with its contents."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import bayesimp as bi

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def find_imported_packages():
    for path in ROOT.glob("bayesimp/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_imported_package_is_declared():
    extras = PROJECT["optional-dependencies"].values()
    declared = {normalize_name(r) for group in (PROJECT["dependencies"], *extras) for r in group}
    # IPython is imported only inside a running notebook.
    imported = set(find_imported_packages()) - sys.stdlib_module_names - {"bayesimp", "IPython"}
    distributions = packages_distributions()
    undeclared = {
        name for name in imported if declared.isdisjoint(map(normalize_name, distributions[name]))
    }
    assert not undeclared


def test_every_data_set_has_its_licence_text_and_is_in_the_licence_expression():
    directory = ROOT / "bayesimp/datasets"
    notice = (directory / "licenses/NOTICE.txt").read_text("utf-8")
    licences = dict(re.findall(r"^(\S+\.csv)\n.*\n +Licence: ([^,\n]+)", notice, re.M))
    assert licences.keys() == {path.name for path in directory.glob("*.csv")}
    for expression in licences.values():
        assert expression in PROJECT["license"]
        for name in re.findall(r"L?GPL-\d\.\d", expression):
            assert (directory / "licenses" / f"{name}.txt").is_file()


def test_version_is_the_projects():
    assert bi.__version__ == PROJECT["version"]
