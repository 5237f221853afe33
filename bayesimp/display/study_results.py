"""The table and the plot of a simulation study."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesimp.display.document_blocks import TableBlock, make_warning_blocks, render_html
from bayesimp.display.plot_style import BLUE, GREY, create_figure, escape_plot_text
from bayesimp.display.text_formatting import wrap_paragraphs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe_study(
    heading: str,
    table: pd.DataFrame,
    measures: Sequence[str],
    level: float,
    problems: Sequence[str],
    html: bool = False,
) -> str:
    columns = {
        name: list(map(_format_with_error, table[name], table[f"{name}_se"], strict=True))
        for name in measures
    }
    cells = pd.DataFrame(columns, table.index)
    lines = [f"{heading}, {level * 100:g}% intervals. Monte Carlo errors are in brackets."]
    if html:
        return render_html([*lines, *make_warning_blocks(problems), TableBlock(cells)])
    lines += [f"WARNING: {problem}" for problem in problems]
    return f"{wrap_paragraphs(lines)}\n\n{cells.to_string()}"


def _format_with_error(value: float, error: float) -> str:
    """Rounded to the second digit of the error."""
    if np.isnan(value):
        return "-"
    if not error > 1e-9 * abs(value):
        return f"{value:.3g}"
    decimals = max(1 - int(np.floor(np.log10(error))), 0)
    return f"{value:.{decimals}f} ({error:.{decimals}f})"


def plot_study(table: pd.DataFrame, measures: Sequence[str], level: float) -> Figure:
    methods = table.index.unique("method")
    rows = table.index.unique("row")
    ideal = {"bias": 0, "coverage": level, "variance_ratio": 1}
    size = 1.6 + 2.1 * len(measures), 0.4 + len(rows) * (0.6 + 0.25 * len(methods))
    figure = create_figure(size)
    grid = figure.subplots(len(rows), len(measures), sharey=True, squeeze=False)
    positions = np.arange(len(methods))
    for row, panels in zip(rows, grid, strict=True):
        row_results = table.xs(row, level="row")
        panels[0].set_ylabel(escape_plot_text(row), fontweight="bold")
        for name, ax in zip(measures, panels, strict=True):
            ax.errorbar(
                row_results[name],
                positions,
                xerr=2 * row_results[f"{name}_se"],
                fmt="o",
                ms=4,
                color=BLUE,
            )
            ax.locator_params(axis="x", nbins=4)
            if name in ideal:
                ax.axvline(ideal[name], color=GREY, lw=1, ls="--")
    for name, ax in zip(measures, grid[0], strict=True):
        ax.set_title("RMSE" if name == "rmse" else name.replace("_", " ").capitalize())
    grid[0, 0].set_yticks(positions, [escape_plot_text(name) for name in methods])
    grid[0, 0].set_ylim(len(methods) - 0.5, -0.5)
    return figure
