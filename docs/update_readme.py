"""Runs the README's example, and stores its output in the README and its figure in _static."""

import io
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parent
README_PATH = DOCS_DIRECTORY.parent / "README.md"


def main() -> None:
    text = README_PATH.read_text("utf-8")
    match = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
    with chdir(DOCS_DIRECTORY / "_static"), redirect_stdout(io.StringIO()) as output:
        exec(match[1], {})
    start, end = match.span(2)
    README_PATH.write_text(text[:start] + output.getvalue() + text[end:], "utf-8")


if __name__ == "__main__":
    main()
