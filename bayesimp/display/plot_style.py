"""Colours, labels and figure layout for all plots."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
BLUE = "#0072B2"
ORANGE = "#D55E00"
GREEN = "#009E73"
GREY = "#555555"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MAX_PANELS = 48


def escape_plot_text(text: object) -> str:
    """Text that Matplotlib shows as it is, where it would read `$...$` as mathematics."""
    return re.sub(r"[\x00-\x09\x0b-\x1f]", " ", str(text)).replace("$", r"\$")


def wrap_label(text: object, width: int, max_lines: int = 1) -> str:
    """Escape and wrap `text`. Long text is cut in the middle, as names differ at their ends."""
    full_text = " ".join(str(text).split())
    length = min(len(full_text), width * max_lines)
    while True:
        truncated = (
            full_text
            if length == len(full_text)
            else f"{full_text[: length // 2]}…{full_text[1 - length // 2 :]}"
        )
        if len(parts := textwrap.wrap(truncated, width)) <= max_lines:
            return escape_plot_text("\n".join(parts))
        length -= 1


class VariableLabels:
    """Names with the variable labels that a frame keeps in `attrs["labels"]`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        labels = frame.attrs.get("labels")
        pairs = labels.items() if isinstance(labels, Mapping) else ()
        self.labels = {str(name): str(text) for name, text in pairs if text and text != name}

    def __call__(self, name: str) -> str:
        """`Age in years (age)` for a column, and likewise for a row such as `sex[male]`."""
        column = name if name in self.labels or not name.endswith("]") else name.rpartition("[")[0]
        return f"{self.labels[column]} ({name})" if column in self.labels else name


def create_figure(size: tuple[float, float]) -> Figure:
    from matplotlib import pyplot

    from bayesimp.display.notebook_figure import NotebookFigure

    return pyplot.figure(figsize=size, layout="constrained", FigureClass=NotebookFigure)


def get_or_create_axes(ax: Axes | None, size: tuple[float, float] = (7, 4.5)) -> Axes:
    """The given axes, or those of a new figure."""
    return create_figure(size).subplots() if ax is None else ax


def compute_grid_shape(count: int) -> tuple[int, int]:
    column_count = 2 if count == 4 else min(count, 3 if count < 10 else 4)
    return -(-count // column_count), column_count


def create_panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    """A grid of small axes, with room for a legend above."""
    row_count, column_count = compute_grid_shape(count)
    figure = create_figure((max(2.7 * column_count, 5.5), height * row_count + 0.6))
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for ax in axes:
        style_axes(ax)
        ax.locator_params(axis="x", nbins=4)
        ax.locator_params(axis="y", nbins=6)
    return figure, axes


def style_axes(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=8)
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_offset_text().set_fontsize(8)


def set_level_ticks(ax: Axes, labels: Sequence[str], width: int) -> None:
    """Label levels at 0, 1, ... on an x axis `width` characters wide, skipping some if many."""
    step = -(-len(labels) * 3 // width)
    texts = [wrap_label(label, 12, 2 if len(labels) * 5 < width else 1) for label in labels[::step]]
    is_rotated = (
        max(len(line) + 1 for text in texts for line in text.split("\n")) * len(texts) > width
    )
    ax.set_xticks(range(0, len(labels), step), texts, rotation=90 if is_rotated else 0)
    ax.set_xlim(-0.6, len(labels) - 0.4)


def add_top_legend(figure: Figure, legend_handles: Mapping[str, Any], remark: str = "") -> None:
    texts = [wrap_label(text, 44) for text in legend_handles]
    column_count = max(int(12 * figure.get_figwidth()) // (max(map(len, texts)) + 6), 1)
    figure.legend(
        list(legend_handles.values()),
        texts,
        loc="outside upper center",
        ncols=min(column_count, len(legend_handles)),
        frameon=False,
        fontsize=9,
        title=escape_plot_text(remark) or None,
        title_fontsize=9,
    )
