"""Turns public names in single backticks in docstrings into links. Other names stay literals."""

import inspect
import re

from sphinx.application import Sphinx

import bayesimp as bi

QUOTED_NAME = re.compile(r"(?<![`:])`([\w.]+)`(?!`)")
# The members of these classes have their own pages.
LINKED_CLASSES = {"Fit": bi.Fit, "Model": bi.Model}


def resolve_name(name: str, owner_name: str) -> str | None:
    """Return the path in `bayesimp` of a top-level name or of a member of a linked class."""
    class_name, _, member_name = name.rpartition(".")
    if class_name in LINKED_CLASSES or (name in bi.__all__ and callable(getattr(bi, name))):
        return name
    if not class_name and hasattr(LINKED_CLASSES.get(owner_name), member_name):
        return f"{owner_name}.{member_name}"
    return None


def add_links(
    app: Sphinx, kind: str, full_name: str, value: object, options: object, lines: list[str]
) -> None:
    owner_name = full_name.removeprefix("bayesimp.").split(".")[0].replace("ShiftedFit", "Fit")
    has_signature = kind in ("class", "function", "method")
    parameter_names = inspect.signature(value).parameters if has_signature else {}

    def format_link(match: re.Match[str]) -> str:
        path = None if match[1] in parameter_names else resolve_name(match[1], owner_name)
        return match[0] if path is None else f":py:obj:`{match[1]} <bayesimp.{path}>`"

    for index, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[index] = QUOTED_NAME.sub(format_link, line)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", add_links)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
