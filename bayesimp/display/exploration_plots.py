"""Plots of missingness patterns, flux, and complete against incomplete rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesimp.display.plot_style import (
    BLUE,
    GREY,
    ORANGE,
    VariableLabels,
    get_or_create_axes,
    style_axes,
    wrap_label,
)
from bayesimp.display.text_formatting import format_count, format_list
from bayesimp.errors import DataError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PATTERNS = 25
MAX_COLUMNS = 50
SMALL_SAMPLE_SIZE = 20  # a difference that rests on fewer values shows their number
LIGHT_BLUE = "#BFDCEE"


def plot_patterns(patterns: pd.DataFrame, variable_labels: VariableLabels, ax: Axes | None) -> Axes:
    """Plot columns on the y axis, for horizontal labels, and the commonest patterns on x."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    counts = patterns.iloc[:, 0].to_numpy()
    missing_mask = patterns.iloc[:, 2:] == 0
    shown = missing_mask.iloc[:MAX_PATTERNS, -MAX_COLUMNS:].T
    row_count, column_count = shown.shape
    names = [wrap_label(variable_labels(name), 40) for name in shown.index]
    width = 1.2 + 0.07 * max(map(len, names)) + max(0.28 * column_count, 3)
    ax = get_or_create_axes(ax, (width, 1.5 + 0.22 * max(row_count, 5)))
    colours = ListedColormap([LIGHT_BLUE, ORANGE])
    ax.pcolormesh(shown.to_numpy(), cmap=colours, vmin=0, vmax=1, edgecolors="white", lw=1)
    ax.set_yticks(np.arange(row_count) + 0.5, names)
    count_labels = [f"{count:,}" for count in counts[:column_count]]
    is_rotated = column_count > 6 and counts[0] > 999
    ax.set_xticks(np.arange(column_count) + 0.5, count_labels, rotation=90 if is_rotated else 0)
    totals_axis = ax.secondary_yaxis("right")
    totals_axis.set_ticks(
        np.arange(row_count) + 0.5, [f"{counts[missing_mask[n]].sum():,}" for n in shown.index]
    )
    totals_axis.set_ylabel("missing cells", fontsize=9)
    label = ["rows with each pattern"]
    if omitted_count := len(counts) - column_count:
        omitted_rows = format_count(counts[column_count:].sum(), "row")
        label.append(f"not shown: {omitted_rows} in {omitted_count:,} more")
    if omitted_count := missing_mask.shape[1] - row_count:
        omitted_columns = format_count(omitted_count, "column")
        label.append(f"not shown: the {omitted_columns} with the fewest missing values")
    ax.set_xlabel("\n".join(label), fontsize=9)
    ax.set_ylim(row_count, 0)
    for axes in (ax, totals_axis):
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    legend_handles = [
        Patch(color=LIGHT_BLUE, label="observed"),
        Patch(color=ORANGE, label="missing"),
    ]
    ax.legend(
        handles=legend_handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False
    )
    return ax


def plot_flux(flux: pd.DataFrame, _: VariableLabels, ax: Axes | None) -> Axes:
    """Plot outflux against influx, with labels in the margin because points often coincide."""
    if flux[["influx", "outflux"]].isna().any(axis=None):
        raise DataError(
            "Flux needs both missing and observed cells, and this table lacks one kind."
        )
    names_by_point = flux.groupby([flux["outflux"].round(9), flux["influx"].round(9)]).groups
    labelled_points = sorted(names_by_point.items())[:MAX_COLUMNS]
    ax = get_or_create_axes(ax, (7.5, max(4.5, 1 + 0.16 * len(labelled_points))))
    ax.plot(flux["influx"], flux["outflux"], "o", color=BLUE, ms=5)
    ax.set(xlabel="influx", ylabel="outflux", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    step = min(0.05, 1 / len(labelled_points))
    (low, high) = ax.get_ylim()
    heights = (np.array([outflux for (outflux, _), _ in labelled_points]) - low) / (high - low)
    heights = np.maximum.accumulate(heights - step * np.arange(len(labelled_points)))
    heights = np.minimum(heights, 1 - step * (len(labelled_points) - 1))
    arrow_style = {"arrowstyle": "-", "color": "#BBBBBB", "lw": 0.5, "relpos": (0, 0.5)}
    style: dict[str, Any] = {"textcoords": "axes fraction", "fontsize": 8, "va": "center"}
    for index, ((outflux, influx), names) in enumerate(labelled_points):
        text = wrap_label(format_list(names, 3), 44)
        text_position = (1.03, heights[index] + step * index)
        ax.annotate(
            text, (influx, outflux), text_position, arrowprops=arrow_style, zorder=1, **style
        )
    if len(labelled_points) < len(names_by_point):
        ax.set_title(f"The {len(labelled_points)} points of least outflux are named", fontsize=9)
    style_axes(ax)
    return ax


def plot_comparison(
    comparison: pd.DataFrame, variable_labels: VariableLabels, ax: Axes | None
) -> Axes:
    differences = comparison["difference"][np.isfinite(comparison["difference"])]
    if differences.empty:
        raise DataError("No column varies in both complete and incomplete rows, so none is drawn.")
    shown = differences.sort_values(key=np.abs, ascending=False).head(MAX_COLUMNS)
    ax = get_or_create_axes(ax, (7, 1.2 + 0.2 * len(shown)))
    positions = np.arange(len(shown))
    ax.axvline(0, color=GREY, lw=1)
    ax.hlines(positions, 0, shown, color=LIGHT_BLUE)
    ax.plot(shown, positions, "o", color=BLUE, ms=5)
    counts = comparison.loc[shown.index, ["n_complete", "n_incomplete"]].min(axis=1)
    names = [
        wrap_label(variable_labels(name), 40) + (f", n = {n}" if n < SMALL_SAMPLE_SIZE else "")
        for name, n in counts.items()
    ]
    ax.set_yticks(positions, names)
    ax.set(xlabel="incomplete less complete rows, in pooled SDs", ylim=(len(shown) - 0.5, -0.5))
    if len(shown) < len(differences):
        ax.set_title(f"The {len(shown)} largest of {len(differences):,} differences", fontsize=9)
    style_axes(ax)
    return ax
