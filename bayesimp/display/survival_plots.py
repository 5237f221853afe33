"""The plots of survival and cumulative incidence curves."""

from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING

import pandas as pd

from bayesimp.display.plot_style import PALETTE, escape_plot_text, get_or_create_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")


def plot_survival_curves(curves: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = get_or_create_axes(ax)
    handles = []
    labels = []
    for curve, colour in zip(_iter_curves(curves), cycle(PALETTE)):
        handles.append(_draw_curve(ax, curve, colour, "solid"))
        labels.append(escape_plot_text(curve["row"].iloc[0]))
    quantity = curves.columns.name or "probability of no event"
    ax.set(xlabel="time", ylabel=quantity, ylim=(0, 1.02), xmargin=0)
    if len(handles) > 1:
        ax.legend(handles, labels, frameon=False)
    return ax


def plot_incidence_curves(curves: pd.DataFrame, ax: Axes | None) -> Axes:
    """A colour for each cause and a line style for each row. With one cause, colours are rows."""
    ax = get_or_create_axes(ax)
    cause_count = curves["cause"].nunique()
    has_several_rows = len(curves) > cause_count * curves.attrs["points"]
    handles = []
    labels = []
    for index, curve in enumerate(_iter_curves(curves)):
        style_index, colour_index = divmod(index, cause_count) if cause_count > 1 else (0, index)
        colour = PALETTE[colour_index % len(PALETTE)]
        handles.append(_draw_curve(ax, curve, colour, LINE_STYLES[style_index % len(LINE_STYLES)]))
        cause, row = curve[["cause", "row"]].iloc[0]
        row_label = row if isinstance(row, str) else f"row {row}"
        labels.append(escape_plot_text(f"{cause}, {row_label}" if has_several_rows else cause))
    ax.set(xlabel="time", ylabel=curves.columns.name, xmargin=0)
    ax.set_ylim(bottom=0)
    ax.legend(handles, labels, frameon=False, loc="upper left")
    return ax


def _iter_curves(curves: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """`curves` holds one curve after another, each with `attrs["points"]` rows."""
    for _, curve in curves.groupby(curves.index // curves.attrs["points"]):
        yield curve.drop_duplicates("time").sort_values("time")


def _draw_curve(ax: Axes, curve: pd.DataFrame, colour: str, style: str) -> Line2D:
    ax.fill_between(curve["time"], curve["lower"], curve["upper"], color=colour, alpha=0.2, lw=0)
    return ax.plot(curve["time"], curve["mean"], color=colour, linestyle=style)[0]
