"""A document as a list of blocks, and that list as plain text or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import pandas as pd

from bayesimp.display.text_formatting import wrap_text

if TYPE_CHECKING:
    from jinja2 import Environment


@dataclass(frozen=True)
class StyledParagraph:
    """A paragraph with the style of its `kind`."""

    kind: str  # heading, warning, caution, task or draft
    text: str


@dataclass(frozen=True, eq=False)
class TableBlock:
    """A table of text. Its columns hold numbers, except for those named in `text_columns`."""

    cells: pd.DataFrame
    text_columns: tuple[str, ...] = ()
    kind = "table"


@dataclass(frozen=True)
class ImageBlock:
    svg: str  # in base 64
    text: str
    kind = "image"


@dataclass(frozen=True)
class CollapsibleBlock:
    """Blocks that a page hides until the reader opens them."""

    text: str
    blocks: Sequence[Block]
    kind = "collapsible"


type Block = str | StyledParagraph | TableBlock | ImageBlock | CollapsibleBlock


def make_heading(text: str) -> StyledParagraph:
    return StyledParagraph("heading", text)


def make_warning_blocks(problems: Sequence[str]) -> list[Block]:
    return [StyledParagraph("warning", problem) for problem in problems]


def render_text(blocks: Sequence[Block]) -> str:
    lines = []
    for block in blocks:
        if isinstance(block, str):
            lines.append(wrap_text(block))
        elif isinstance(block, TableBlock):
            lines += _align_table(block)
        elif block.kind == "heading":
            lines += ["", block.text]
        else:
            lines.append(wrap_text(("WARNING: " if block.kind == "warning" else "") + block.text))
    return "\n".join(lines)


def _align_table(table: TableBlock) -> list[str]:
    cells = table.cells
    columns = []
    index_columns = [
        ("", cells.index.get_level_values(index)) for index in range(cells.index.nlevels)
    ]
    for name, values in [*index_columns, *cells.items()]:
        texts = [str(name), *map(str, values)]
        pad = str.ljust if name in ("", *table.text_columns) else str.rjust
        columns.append([pad(text, max(map(len, texts))) for text in texts])
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*columns, strict=True)]


@cache
def _get_template_environment() -> Environment:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("bayesimp.display"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_template(template: str, **values: Any) -> str:
    return _get_template_environment().get_template(template).render(values)


def render_html(blocks: Sequence[Block]) -> str:
    """A fragment for a notebook."""
    return render_template("notebook.html", blocks=blocks)
