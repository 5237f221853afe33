"""Forest plots: the estimates of one or more analyses, with a line for each."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesimp.display.plot_style import (
    GREY,
    PALETTE,
    VariableLabels,
    add_top_legend,
    create_figure,
    style_axes,
    wrap_label,
)
from bayesimp.display.text_formatting import choose_number_format
from bayesimp.planning.outcome_levels import format_coefficient_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches: the height of one interval, and that of an x axis with its tick labels.
INTERVAL_HEIGHT = 0.16
AXIS_HEIGHT = 0.25


def plot_coefficients(
    summaries: Mapping[str, pd.DataFrame],
    rows: Sequence[str],
    variable_labels: VariableLabels,
    shared: bool,
    remark: str,
) -> Figure:
    """Unless the x axis is `shared`, each row has its own, which suits rows in different units."""
    count = len(summaries)
    panels = [list(rows)] if shared else [[row] for row in rows]
    height = 0.9 + len(rows) * INTERVAL_HEIGHT * (count + 1) + AXIS_HEIGHT * len(panels)
    figure = create_figure((7.5, height))
    axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    offsets = (np.arange(count) + 1) / (count + 1) - 0.5
    largest_sds = (
        pd.concat([summary["sd"] for summary in summaries.values()]).groupby(level=0).max()
    )
    legend_handles = {}
    for ax, panel_rows in zip(axes, panels, strict=True):
        styles = zip(summaries.items(), offsets, cycle(PALETTE), cycle("osD^v"))
        for (name, summary), offset, colour, marker in styles:
            for index, row in enumerate(panel_rows):
                if row in summary.index:
                    estimate = summary.loc[row]
                    position = index + offset
                    ax.plot([estimate["lower"], estimate["upper"]], [position] * 2, color=colour)
                    (legend_handles[name],) = ax.plot(
                        estimate["mean"], position, marker=marker, ms=4.5, color=colour
                    )
                    _annotate_estimate(ax, estimate, largest_sds[row], position, colour)
        _style_forest_axes(ax, [wrap_label(variable_labels(row), 32, 2) for row in panel_rows])
    if label := format_coefficient_label(next(iter(summaries.values()))):
        figure.supxlabel(wrap_label(label, 70, 4), fontsize=9)
    add_top_legend(figure, legend_handles, remark)
    return figure


def _annotate_estimate(
    ax: Axes, estimate: pd.Series, sd: float, position: float, colour: str
) -> None:
    """Write the mean and the interval to the right of `ax`, rounded to two digits of `sd`."""
    format_spec = choose_number_format(sd, 2)
    mean, lower, upper = (format(estimate[key], format_spec) for key in ("mean", "lower", "upper"))
    ax.annotate(
        f"{mean} ({lower}, {upper})".replace("-", "\N{MINUS SIGN}"),
        (1, position),
        (8, 0),
        xycoords=ax.get_yaxis_transform(),
        textcoords="offset points",
        verticalalignment="center",
        fontsize=8,
        color=colour,
    )


def _style_forest_axes(ax: Axes, labels: Sequence[str]) -> None:
    style_axes(ax)
    ax.spines["left"].set_visible(False)
    ax.set_yticks(range(len(labels)), labels)
    ax.tick_params(axis="y", length=0, labelsize=9)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.ticklabel_format(axis="x", useOffset=False)
    for index in range(1, len(labels), 2):
        ax.axhspan(index - 0.5, index + 0.5, color=GREY, alpha=0.07, linewidth=0, zorder=0)
    low, high = ax.get_xlim()
    # An axis of several rows always shows 0. That of one row does so if 0 is near its intervals.
    if len(labels) > 1 or low - (high - low) / 2 < 0 < high + (high - low) / 2:
        ax.axvline(0, color=GREY, lw=1, ls="--", zorder=1)
